//! The router, which serves requests while its rings are replaced.

pub(crate) mod applied;
pub(crate) mod control;
mod counters;
pub(crate) mod dial;
mod discovery;
pub(crate) mod error;
pub(crate) mod handle;
mod inputs;
#[cfg(feature = "prometheus")]
mod metrics;
mod operator;
pub(crate) mod overrides;
pub(crate) mod reader;
pub(crate) mod removal_guard;
mod retired;
pub(crate) mod rings;
pub(crate) mod route;
mod sanitize;
pub(crate) mod settings;
mod shards;
pub(crate) mod side;
pub(crate) mod snapshot;
pub(crate) mod status;
pub(crate) mod writer;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use arc_swap::ArcSwap;
use counters::Counters;
use inputs::Inputs;
use reader::Reader;
use retired::RetiredRings;
use rings::Rings;
use route::Route;
use side::Side;
use snapshot::{Snapshot, SnapshotGuard};

use crate::health::events::HealthEvent;
use crate::key::Key;
use crate::ring::{
    Ring,
    needs::{NO_NEEDS, Needs},
};

/// Routes keys while the ring changes, and moves them to a new ring a share at a time.
///
/// Share it between threads. A request takes no lock and never waits for a writer. Writers are
/// serialized, and each publishes all of its change or none. A ring is freed when the last route on
/// it is dropped.
///
/// A key's side depends only on the key and the dial: it is the same in every process, and never
/// flips back while the percentage rises.
///
/// ```
/// use compact_ketama::{Change, Kind, Node, Percent, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b"].map(Node::new))?);
/// router.begin(Kind::V1, [Change::add(Node::new("c"))])?;
/// for percent in [1.0, 10.0, 50.0, 100.0] {
///     router.set_percent(Percent::new(percent)?)?;
///     assert!(router.route("/logo.png").owner().is_some());
/// }
/// router.commit()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("load balancer", "LoadBalancer"))]
pub struct Router<T = ()> {
    snapshot: Arc<ArcSwap<Snapshot<T>>>,
    counters: Counters,
    site: Option<Box<str>>,
    /// This lock serializes writers. With a compare-and-swap, each retry would repeat a rebuild.
    inputs: Mutex<Inputs<T>>,
    has_removal_guard: bool,
    retired: RetiredRings,
    listeners: Mutex<Vec<Weak<dyn Fn() + Send + Sync>>>,
}

impl<T> Router<T> {
    /// A router with no site. It takes part only in migrations that apply everywhere.
    pub fn new(ring: Ring<T>) -> Self {
        Self::with_site(ring, None)
    }

    /// A router in the data centre `site`, for [`set_sites`](Self::set_sites).
    pub fn at_site(ring: Ring<T>, site: &str) -> Self {
        Self::with_site(ring, Some(site))
    }

    pub(crate) fn with_site(ring: Ring<T>, site: Option<&str>) -> Self {
        Self {
            snapshot: ArcSwap::new(Snapshot::new(
                Rings::from_ring(ring),
                site,
                Arc::default(),
                None,
            ))
            .into(),
            counters: Counters::default(),
            site: site.map(Box::from),
            inputs: Mutex::default(),
            has_removal_guard: false,
            retired: RetiredRings::default(),
            listeners: Mutex::default(),
        }
    }

    /// Makes [`set_nodes`](Self::set_nodes) refuse a list that looks truncated: one that removes
    /// several nodes, with over a tenth of the weight, that are not drained, ejected or staged.
    ///
    /// ```
    /// use compact_ketama::{Kind, Node, Ring, Router};
    ///
    /// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
    /// let router = Router::new(ring).with_removal_guard();
    /// assert!(router.set_nodes([]).is_err());
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    #[must_use]
    pub fn with_removal_guard(self) -> Self {
        Self { has_removal_guard: true, ..self }
    }

    /// Routes a request that any node may serve.
    #[inline(always)]
    pub fn route(&self, key: impl Key) -> Route<T> {
        self.route_needing(key, NO_NEEDS)
    }

    /// Routes a request that only nodes with some capabilities may serve.
    #[inline(always)]
    pub fn route_needing(&self, key: impl Key, needs: &Needs) -> Route<T> {
        // Look up the counter before loading the snapshot. After the load's atomic swap, the lookup
        // stalls the processor and doubles the time of a route.
        let increment_count = self.counters.get_incrementer();
        let route = Route::new(SnapshotGuard(self.snapshot.load()), &key, needs);
        increment_count(route.side());
        route
    }

    /// Creates a [`Reader`], which one thread keeps in order to route faster.
    pub fn reader(&self) -> Reader<T> {
        Reader {
            source: self.snapshot.clone(),
            cache: None,
            counts: self.counters.get_for_reader(),
        }
    }

    /// The rings and the dial as they are now. Route on it to see one state for many keys.
    pub fn snapshot(&self) -> Arc<Snapshot<T>> {
        self.snapshot.load_full()
    }

    /// Calls `listener` after each change, until the listener is dropped. No lock is held during
    /// the call, so the listener may update the router.
    pub fn on_change(&self, listener: Weak<dyn Fn() + Send + Sync>) {
        let mut listeners = self.listeners.lock().unwrap_or_else(PoisonError::into_inner);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }

    /// Calls `listener` whenever a node is ejected or returns. [`HealthEvent`] has an example.
    ///
    /// It is called as [`Ring::on_health_change`] describes, but replaces no other listener.
    pub fn on_health_change(&self, listener: impl Fn(HealthEvent<'_>) + Send + Sync + 'static) {
        self.snapshot().current().registry().fleet.add_subscriber(Arc::new(listener));
    }

    /// The number of routes to `side` since this router was created. A commit does not reset it.
    pub fn requests(&self, side: Side) -> u64 {
        self.counters.sum(side)
    }

    /// The size in bytes of replaced rings that routes or snapshots still keep alive.
    pub fn retired_memory_usage(&self) -> usize {
        self.retired.memory_usage()
    }
}

impl<T> fmt::Debug for Router<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router")
            .field("site", &self.site)
            .field("snapshot", &self.snapshot())
            .finish_non_exhaustive()
    }
}
