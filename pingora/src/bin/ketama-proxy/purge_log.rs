//! Appends to the purge log, and indexes each URL's latest purge.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, PoisonError, RwLock, mpsc};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use crate::destination::Destination;
use crate::rules::Url;
use crate::store::{Position, Purge, Store};

const FILTER_LEN: usize = 1 << 18;
const READ_BATCH_LEN: u32 = 10_000;

type AppendRequest = (Purge, oneshot::Sender<Result<Position>>);

pub struct PurgeLog {
    pub store: Store,
    /// The highest purge ID that this process has read.
    head: AtomicI64,
    /// Indexed by URL hash: an upper bound on the ID of the URL's latest purge. It lets nearly
    /// every request skip the lock on `latest_ids`.
    filter: Box<[AtomicI64]>,
    /// The ID of each URL's latest purge, keyed by its 64-bit hash.
    latest_ids: RwLock<HashMap<u64, Position>>,
    hasher: RandomState,
    writer: mpsc::Sender<AppendRequest>,
}

impl PurgeLog {
    /// Creates the log and starts its writer thread.
    pub fn start(store: Store) -> Arc<Self> {
        let (writer, receiver) = mpsc::channel();
        let log = Arc::new(Self {
            store,
            head: AtomicI64::default(),
            filter: (0..FILTER_LEN).map(|_| AtomicI64::default()).collect(),
            latest_ids: RwLock::default(),
            hasher: RandomState::new(),
            writer,
        });
        let shared_log = log.clone();
        std::thread::spawn(move || shared_log.write_batches(&receiver));
        log
    }

    pub fn head(&self) -> Position {
        self.head.load(SeqCst)
    }

    /// The purge is on disk when this returns.
    pub async fn append(&self, purge: Purge) -> Result<Position> {
        let (sender, receiver) = oneshot::channel();
        self.writer.send((purge, sender))?;
        receiver.await?
    }

    /// Group commit: the purges that arrive during one transaction are written in the next.
    fn write_batches(&self, receiver: &mpsc::Receiver<AppendRequest>) {
        while let Ok(first) = receiver.recv() {
            let (purges, senders): (Vec<_>, Vec<_>) =
                [first].into_iter().chain(receiver.try_iter()).unzip();
            let result = self.store.append(&purges, self.head());
            let result = result.and_then(|last_id| self.refresh().map(|()| last_id));
            // The IDs of a batch are consecutive and end at `last_id`.
            for (distance_from_last, sender) in (0..).zip(senders.into_iter().rev()) {
                // The send fails only if the client has disconnected.
                let _ = sender.send(match &result {
                    Ok(last_id) => Ok(last_id - distance_from_last),
                    Err(error) => Err(anyhow!("{error:#}")),
                });
            }
        }
    }

    /// Reads the purges that any process has appended. Blocks the calling thread.
    pub fn refresh(&self) -> Result<()> {
        loop {
            let purges = self.store.list_purges_after(self.head(), READ_BATCH_LEN)?;
            let Some(&(last_id, _)) = purges.last() else { return Ok(()) };
            let first_id = self.store.list_purges_after(0, 1)?.first().map_or(0, |&(id, _)| id);
            let mut latest_ids = self.latest_ids.write().unwrap_or_else(PoisonError::into_inner);
            // Before the map grows, remove the purges that were trimmed from the log.
            if latest_ids.len() + purges.len() > latest_ids.capacity() {
                latest_ids.retain(|_, id| *id >= first_id);
                let len = latest_ids.len();
                latest_ids.reserve(len / 8);
            }
            for (id, purge) in &purges {
                let hash = self.hash_url(&purge.host, &purge.target);
                let latest_id = latest_ids.entry(hash).or_default();
                *latest_id = (*latest_id).max(*id);
                self.filter[hash as usize % FILTER_LEN].fetch_max(*id, SeqCst);
            }
            self.head.fetch_max(last_id, SeqCst);
        }
    }

    /// Returns the ID of the purge that `destination` must confirm before it serves the URL, if
    /// any.
    pub fn find_pending<'a>(
        &self,
        destination: &Destination,
        get_url: impl Fn() -> Option<Url<'a>>,
    ) -> Option<Position> {
        let position = destination.position();
        if position >= self.head() {
            return None;
        }
        let url = get_url()?;
        let hash = self.hash_url(&url.host, url.target);
        if self.filter[hash as usize % FILTER_LEN].load(SeqCst) <= position {
            return None;
        }
        let id = *self.latest_ids.read().unwrap_or_else(PoisonError::into_inner).get(&hash)?;
        (!destination.has_confirmed(id)).then_some(id)
    }

    fn hash_url(&self, host: &str, target: &[u8]) -> u64 {
        self.hasher.hash_one((host, target))
    }
}
