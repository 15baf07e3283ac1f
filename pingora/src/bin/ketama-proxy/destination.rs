//! One socket address, and which purges it has confirmed.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{net::SocketAddr, time::Duration};

use pingora_core::upstreams::peer::HttpPeer;
use tokio::sync::Semaphore;

use crate::settings::Timeouts;
use crate::store::{Interval, Position};

/// The concurrency limit for purges to one destination. Purges that block a request are exempt.
pub const MAX_CONCURRENT_PURGES: usize = 16;
/// A position that has yet to be read from the store.
const UNKNOWN_POSITION: Position = -1;
/// Shorter than nginx's `keepalive_timeout` of 75 seconds, so that the proxy closes an idle
/// connection first.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The maximum length of `Progress::refused`. An entry is needed only while its client waits.
const MAX_RECORDED_REFUSALS: usize = 1024;

pub struct Destination {
    /// `IP:PORT` or `unix:PATH`.
    pub address: String,
    socket_addr: Option<SocketAddr>,
    /// Every purge after `progress.start` and up to this ID is confirmed. Requests read it without
    /// a lock.
    position: AtomicI64,
    progress: Mutex<Progress>,
    pub purge_permits: Semaphore,
    /// Whether the last catch-up failed. A persistent error is logged only once.
    pub is_failing: AtomicBool,
}

#[derive(Default)]
struct Progress {
    start: Position,
    /// The confirmed purge IDs above `Destination::position`.
    confirmed: BTreeSet<Position>,
    /// The latest refused purge IDs. They count as confirmed, so that `position` can advance.
    refused: BTreeSet<Position>,
}

impl Destination {
    /// Returns the one destination that this process has for `address`.
    pub fn get_or_create(address: String) -> Arc<Self> {
        static REGISTRY: Mutex<Option<HashMap<String, Weak<Destination>>>> = Mutex::new(None);
        let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
        let registry = registry.get_or_insert_default();
        if let Some(existing) = registry.get(&address).and_then(Weak::upgrade) {
            return existing;
        }
        // Removing dead entries only before the map grows amortizes the cost.
        if registry.len() == registry.capacity() {
            registry.retain(|_, destination| destination.strong_count() > 0);
        }
        let destination = Arc::new(Self {
            socket_addr: address.parse().ok(),
            address: address.clone(),
            position: UNKNOWN_POSITION.into(),
            progress: Mutex::default(),
            purge_permits: Semaphore::new(MAX_CONCURRENT_PURGES),
            is_failing: false.into(),
        });
        registry.insert(address, Arc::downgrade(&destination));
        destination
    }

    /// Returns `None` if `address` is an invalid Unix socket path.
    pub fn create_peer(&self, timeouts: &Timeouts) -> Option<Box<HttpPeer>> {
        let mut peer = Box::new(match self.socket_addr {
            Some(addr) => HttpPeer::new(addr, false, String::new()).ok()?,
            None => {
                HttpPeer::new_uds(self.address.strip_prefix("unix:")?, false, String::new()).ok()?
            }
        });
        peer.options.connection_timeout = Some(timeouts.connect);
        peer.options.read_timeout = Some(timeouts.node);
        peer.options.write_timeout = Some(timeouts.node);
        peer.options.idle_timeout = Some(POOL_IDLE_TIMEOUT);
        Some(peer)
    }

    /// Returns 0 until `load_interval` has run.
    pub fn position(&self) -> Position {
        self.position.load(SeqCst).max(0)
    }

    pub fn get_interval(&self) -> Interval {
        let progress = self.lock_progress();
        Interval { start: progress.start, position: self.position() }
    }

    pub fn has_confirmed(&self, id: Position) -> bool {
        let progress = self.lock_progress();
        id <= self.position() || progress.confirmed.contains(&id)
    }

    pub fn has_refused(&self, id: Position) -> bool {
        self.lock_progress().refused.contains(&id)
    }

    pub fn record_refusal(&self, id: Position) {
        let refused = &mut self.lock_progress().refused;
        refused.insert(id);
        if refused.len() > MAX_RECORDED_REFUSALS {
            refused.pop_first();
        }
    }

    /// Counts the IDs in `(position, head]`, except those that were confirmed out of order.
    pub fn count_pending(&self, head: Position) -> Position {
        let progress = self.lock_progress();
        (head - self.position() - progress.confirmed.len() as Position).max(0)
    }

    /// Returns whether `id` was not confirmed before.
    pub fn confirm(&self, id: Position) -> bool {
        let mut progress = self.lock_progress();
        let is_new = id > self.position() && progress.confirmed.insert(id);
        self.set_position(&mut progress, self.position.load(SeqCst));
        is_new
    }

    /// Skips the purges up to `id`, and returns how many of them were unconfirmed.
    pub fn skip_to(&self, id: Position) -> Position {
        let mut progress = self.lock_progress();
        let position = self.position();
        let confirmed_count = progress.confirmed.range(..=id).count() as Position;
        self.set_position(&mut progress, position.max(id));
        (id - position - confirmed_count).max(0)
    }

    /// The first call sets the interval to `stored`. Later calls can only lower its ends.
    pub fn load_interval(&self, stored: Interval) {
        let mut progress = self.lock_progress();
        let mut position = self.position.load(SeqCst);
        if position == UNKNOWN_POSITION {
            progress.start = stored.start;
            position = stored.position;
        }
        progress.start = progress.start.min(stored.position);
        self.set_position(&mut progress, position.min(stored.position));
    }

    /// If the confirmed interval starts after `position`, marks every purge after `position` as
    /// pending.
    pub fn extend_back_to(&self, position: Position) {
        let mut progress = self.lock_progress();
        if progress.start > position {
            progress.start = position;
            self.set_position(&mut progress, position.min(self.position()));
        }
    }

    /// Stores `position`, advanced over the confirmed purges that directly follow it.
    fn set_position(&self, progress: &mut Progress, mut position: Position) {
        while let Some(&id) = progress.confirmed.first()
            && id <= position + 1
        {
            progress.confirmed.pop_first();
            position = position.max(id);
        }
        self.position.store(position, SeqCst);
    }

    fn lock_progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
