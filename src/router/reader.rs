//! One thread's view of a router.

use std::{fmt, sync::Arc};

use arc_swap::{ArcSwap, Cache};

use super::{counters::Counts, route::Route, snapshot::Snapshot};
use crate::{
    key::Key,
    ring::needs::{NO_NEEDS, Needs},
};

type SharedSnapshot<T> = Arc<ArcSwap<Snapshot<T>>>;

/// The fastest way to route: a view of a [`Router`](crate::Router) that one thread keeps.
///
/// A route through it takes no atomic read-modify-write, sees every change that was published
/// before the call, and is counted by the router. The route borrows the reader, so
/// [`detach`](Route::detach) it if it must outlive the next call.
///
/// ```
/// use compact_ketama::{Change, Kind, Node, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
/// let mut reader = router.reader();
/// assert_eq!(reader.route("/logo.png").owner().unwrap().name(), "a");
///
/// router.update([Change::remove("a"), Change::add(Node::new("b"))])?;
/// assert_eq!(reader.route("/logo.png").owner().unwrap().name(), "b");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Reader<T = ()> {
    pub(super) source: SharedSnapshot<T>,
    pub(super) cache: Option<Cache<SharedSnapshot<T>, Arc<Snapshot<T>>>>,
    pub(super) counts: Arc<Counts>,
}

impl<T> Reader<T> {
    /// As [`Router::route`](crate::Router::route).
    #[inline(always)]
    pub fn route(&mut self, key: impl Key) -> Route<T, &Arc<Snapshot<T>>> {
        self.route_needing(key, NO_NEEDS)
    }

    /// As [`Router::route_needing`](crate::Router::route_needing).
    #[inline(always)]
    pub fn route_needing(&mut self, key: impl Key, needs: &Needs) -> Route<T, &Arc<Snapshot<T>>> {
        let cache = self.cache.get_or_insert_with(|| Cache::new(self.source.clone()));
        let route = Route::new(cache.load(), &key, needs);
        self.counts.increment_exclusively(route.side());
        route
    }

    /// Releases the cached snapshot, which otherwise keeps its rings in memory until the next
    /// route. Call this when the thread becomes idle.
    pub fn release(&mut self) {
        self.cache = None;
    }
}

impl<T> fmt::Debug for Reader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
