//! Applies discovery changes to the router, and wakes the tasks that wait for a change.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Wake, Waker};

use compact_ketama::HealthEvent;
use event_listener::{Event, EventListener};

use crate::{backend::Handle, listing::ListingReader};

/// The waker that both the discovery stream and the router notify.
#[derive(Default)]
struct ChangeSignal {
    /// Whether there has been no wake-up since the last refresh.
    is_up_to_date: AtomicBool,
    /// Counts the wake-ups.
    version: AtomicU64,
    event: Event,
}

impl Wake for ChangeSignal {
    fn wake(self: Arc<Self>) {
        self.is_up_to_date.store(false, SeqCst);
        self.version.fetch_add(1, SeqCst);
        self.event.notify(usize::MAX);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DiscoveryState {
    /// A counter that changes whenever the nodes may have changed.
    pub(crate) version: u64,
    pub(crate) awaits_backend: bool,
}

pub(crate) struct Discovery<S> {
    pub(crate) handle: Handle<S>,
    /// `None` if all nodes come through the router.
    listing: Mutex<Option<Box<dyn ListingReader<S>>>>,
    signal: Arc<ChangeSignal>,
    awaits_backend: AtomicBool,
    /// Keeps the callback alive, because the router holds only a weak reference.
    _on_change: Arc<dyn Fn() + Send + Sync>,
}

impl<S> Discovery<S> {
    pub(crate) fn new(handle: &Handle<S>, listing: Option<Box<dyn ListingReader<S>>>) -> Self {
        let signal = Arc::<ChangeSignal>::default();
        let waker = Waker::from(signal.clone());
        let on_change: Arc<dyn Fn() + Send + Sync> = Arc::new(move || waker.wake_by_ref());
        handle.router().on_change(Arc::downgrade(&on_change));
        handle.router().on_health_change(log_health_change);
        Self {
            handle: handle.clone(),
            listing: listing.into(),
            signal,
            awaits_backend: true.into(),
            _on_change: on_change,
        }
    }

    /// Whether, at the last refresh, there was no backend and one could still come.
    #[inline]
    pub(crate) fn awaits_backend(&self) -> bool {
        self.awaits_backend.load(SeqCst)
    }

    #[inline]
    pub(crate) fn get_state(&self) -> DiscoveryState {
        DiscoveryState {
            version: self.signal.version.load(SeqCst),
            awaits_backend: self.awaits_backend(),
        }
    }

    /// Applies any changes that are waiting. If there are none, it takes no lock.
    #[inline]
    pub(crate) fn refresh(&self) {
        // With no backend, the lock makes this wait for a refresh that is in progress elsewhere.
        if !self.signal.is_up_to_date.load(SeqCst) || self.awaits_backend() {
            self.read_changes();
        }
    }

    /// Refreshes, and registers the task to be woken by the next change. The caller must keep
    /// `listener` alive until then.
    pub(crate) fn watch(&self, listener: &mut Option<EventListener>, context: &mut Context<'_>) {
        // A notified listener that is dropped unpolled would pass its notification on to the next.
        listener.take_if(|listener| Pin::new(listener).poll(context).is_ready());
        listener.get_or_insert_with(|| self.signal.event.listen());
        self.refresh();
        if listener.take_if(|listener| Pin::new(listener).poll(context).is_ready()).is_some() {
            // The stream may have woken the signal only to yield, so defer to the next poll.
            context.waker().wake_by_ref();
        }
    }

    #[cold]
    fn read_changes(&self) {
        let mut listing = self.listing.lock().unwrap_or_else(PoisonError::into_inner);
        let waker = Waker::from(self.signal.clone());
        self.signal.is_up_to_date.store(true, SeqCst);
        if let Some(listing) = &mut *listing
            && listing.read_changes(&self.handle, &mut Context::from_waker(&waker))
        {
            waker.wake();
        }
        let is_empty = self.handle.router().snapshot().current().nodes().is_empty();
        let may_grow = listing.as_ref().is_none_or(|listing| listing.awaits_backend());
        self.awaits_backend.store(is_empty && may_grow, SeqCst);
    }
}

fn log_health_change(event: HealthEvent<'_>) {
    match event.cause {
        Some(cause) => tracing::warn!(node = event.node, cause = cause.as_str(), "backend ejected"),
        None => tracing::info!(node = event.node, "backend returned"),
    }
}
