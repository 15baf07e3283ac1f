//! The load bound, which distinguishes overload from random variation in load.
//!
//! A node's load is compared with the total load of all the nodes that the request could use. There
//! is no shared total, because every request would write its cache line. Instead, a request that
//! needs the total sums the nodes' own counters, and caches the sum in its thread.

use std::cell::Cell;

use smallvec::SmallVec;

use super::policy::{FACTOR_SCALE, LoadBound};
use super::scope::Scope;
use crate::health::clock::Millis;
use crate::placement::{NodeFilter, NodeId};
use crate::ring::class::Class;

/// With evenly spread keys, a node's load is nearly Poisson-distributed. Under 1% of requests find
/// it above its mean by more than this many standard deviations plus [`LOAD_MARGIN`].
const STANDARD_DEVIATION_COUNT: f64 = 2.5;
/// The requests in flight that an inexact bound allows in addition to those standard deviations.
const LOAD_MARGIN: u32 = 2;

/// A cached sum expires after this many uses.
const MAX_CACHE_USE_COUNT: u32 = 512;
/// A cached sum expires at this age.
const MAX_CACHE_AGE_MS: u64 = 10;
/// The number of sums that a thread caches. The usual capability masks, which are 0 and the 64
/// single bits, all have different remainders modulo this number, so they do not collide.
const CACHE_LEN: usize = 67;
/// The offset between the cache indexes of rings with consecutive serial numbers.
const RING_STRIDE: u64 = 29;

thread_local! {
    static SUM_CACHE: [Cell<CachedSum>; CACHE_LEN] =
        const { [const { Cell::new(CachedSum::EMPTY) }; CACHE_LEN] };
    /// The number of bounded requests that this thread has started, minus the number that it has
    /// ended. It wraps, because a request may end on another thread.
    static OPEN_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// Records that a bounded request has started (`change` is 1) or ended (`change` is -1).
#[inline]
pub(super) fn adjust_open_count(change: i32) {
    // `LocalKey::set` is not inlined.
    OPEN_COUNT.with(|count| count.set(count.get().wrapping_add_signed(change)));
}

impl LoadBound {
    /// Whether a node with `load` requests in flight is within the bound, whatever the loads of the
    /// other nodes are.
    #[inline(always)]
    pub(super) fn always_admits(self, load: u32) -> bool {
        load <= if self.is_exact { 0 } else { LOAD_MARGIN }
    }
}

/// The total weight and load of a set of nodes, or of a sample of it.
#[derive(Clone, Copy)]
struct LoadSum {
    weight: u64,
    in_flight: u64,
    /// The number of nodes that each sampled node represents. It is 1 for a complete sum.
    sample_step: u32,
}

/// Identifies the set of nodes that a cached sum covers.
#[derive(Clone, Copy, PartialEq)]
struct CacheKey {
    ring_serial: u64,
    required_mask: u64,
    scope_key: u64,
    health_generation: u32,
}

#[derive(Clone, Copy)]
struct CachedSum {
    key: CacheKey,
    sum: LoadSum,
    computed_at: Millis,
    remaining_use_count: u32,
    /// The value of [`OPEN_COUNT`] when the sum was computed.
    open_count: u32,
    /// The sum expires once [`OPEN_COUNT`] differs from `open_count` by more than this, so a burst
    /// of requests invalidates it immediately.
    max_drift: u32,
}

impl CachedSum {
    const EMPTY: Self = Self {
        key: CacheKey { ring_serial: 0, required_mask: 0, scope_key: 0, health_generation: 0 },
        sum: LoadSum { weight: 0, in_flight: 0, sample_step: 1 },
        computed_at: Millis(0),
        remaining_use_count: 0,
        open_count: 0,
        max_drift: 0,
    };
}

/// How accurate a load sum must be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Precision {
    /// A recent sum may be reused, because the request can use the same nodes as any other request
    /// of its class.
    Cached,
    /// The sum is computed now, over a sample of the nodes.
    Sampled,
    /// The sum is computed now, over all the nodes.
    Complete,
}

/// The load bound for one request. It computes the load sum lazily, since a lightly loaded node is
/// admitted without it.
pub(super) struct Bound<'a, T, F> {
    limit: LoadBound,
    class: Class<'a, T>,
    scope_key: u64,
    node_filter: F,
    precision: Precision,
    now: Millis,
    /// Not a `OnceCell`, whose initializer is compiled as cold code.
    sum: Cell<Option<LoadSum>>,
}

impl<'a, T, F: NodeFilter> Bound<'a, T, F> {
    #[inline]
    pub(super) fn new(
        limit: LoadBound,
        scope: &Scope<'a, T>,
        node_filter: F,
        precision: Precision,
        now: Millis,
    ) -> Self {
        let precision = if limit.is_exact { Precision::Complete } else { precision };
        Self {
            limit,
            class: scope.class,
            scope_key: scope.get_cache_key(),
            node_filter,
            precision,
            now,
            sum: Cell::new(None),
        }
    }

    /// Whether a node with this `load` and `weight` may take one more request.
    #[inline]
    pub(super) fn has_room(&self, load: u32, weight: u32) -> bool {
        if self.limit.always_admits(load) {
            return true;
        }
        let sum = self.sum.get().unwrap_or_else(|| self.get_sum());
        self.sum.set(Some(sum));
        // The bound is load + 1 ≤ ⌈x⌉, where
        // x = factor × weight × (sum.in_flight + 1) ÷ sum.weight.
        // For an integer load, that is load < x. Cross-multiplying keeps the comparison exact.
        let scaled_load =
            u128::from(u64::from(load) * u64::from(FACTOR_SCALE)) * u128::from(sum.weight);
        let scaled_weight = u128::from(u64::from(self.limit.factor) * u64::from(weight));
        scaled_load < scaled_weight * u128::from(sum.in_flight + 1)
            || self.is_random_variation(load, weight, sum)
    }

    /// Whether the bound is inexact and `load` is within random variation. The caller has checked
    /// [`LoadBound::always_admits`], so subtracting [`LOAD_MARGIN`] cannot underflow.
    fn is_random_variation(&self, load: u32, weight: u32, sum: LoadSum) -> bool {
        let fair_load = f64::from(weight) * (sum.in_flight + 1) as f64 / sum.weight as f64;
        !self.limit.is_exact
            && f64::from(load - LOAD_MARGIN)
                < fair_load + STANDARD_DEVIATION_COUNT * fair_load.sqrt()
    }

    /// Returns the load sum, from this thread's cache if the precision allows it.
    #[inline]
    fn get_sum(&self) -> LoadSum {
        if self.precision != Precision::Cached {
            return self.compute_sum();
        }
        let ring = self.class.ring;
        let required_mask = self.class.eligibility.required_mask().unwrap_or(0);
        let key = CacheKey {
            ring_serial: ring.serial,
            required_mask,
            scope_key: self.scope_key,
            health_generation: ring.registry().fleet.generation(),
        };
        let open_count = OPEN_COUNT.get();
        let class_offset = (required_mask ^ self.scope_key) % CACHE_LEN as u64;
        let index = ((class_offset + ring.serial * RING_STRIDE) % CACHE_LEN as u64) as usize;
        SUM_CACHE.with(|cache| {
            let mut entry = cache[index].get();
            let is_fresh = entry.key == key
                && entry.remaining_use_count > 0
                && entry.computed_at.0.abs_diff(self.now.0) <= MAX_CACHE_AGE_MS
                && (open_count.wrapping_sub(entry.open_count) as i32).unsigned_abs()
                    <= entry.max_drift;
            if !is_fresh {
                let sum = self.compute_sum();
                // This much drift changes a node's fair load by 3%, or by a sixteenth of a request.
                let total_load = sum.in_flight * u64::from(sum.sample_step);
                let max_drift = (total_load / 32).max(ring.nodes().len() as u64 / 16).max(1) as u32;
                entry = CachedSum {
                    key,
                    sum,
                    computed_at: self.now,
                    remaining_use_count: MAX_CACHE_USE_COUNT,
                    open_count,
                    max_drift,
                };
            }
            cache[index]
                .set(CachedSum { remaining_use_count: entry.remaining_use_count - 1, ..entry });
            entry.sum
        })
    }

    #[inline(never)]
    fn compute_sum(&self) -> LoadSum {
        match (self.precision, self.class.eligibility.required_mask()) {
            (Precision::Complete, _) | (_, None) => self.sum_loads(self.class.iter_ids(), 1),
            (_, Some(required_mask)) => {
                let (ids, sample_step) = self.class.ring.classes().sample_nodes(required_mask);
                self.sum_loads(ids, sample_step)
            }
        }
    }

    /// Reads every started count before any finished count, so that a request that moves between
    /// two nodes is not counted on both.
    fn sum_loads(&self, ids: impl Iterator<Item = NodeId>, sample_step: u32) -> LoadSum {
        let mut loads = SmallVec::<_, 256>::new();
        let mut weight = 0;
        let mut started_count = 0u32;
        ids.filter(|&id| self.node_filter.includes(id)).for_each(|id| {
            let node = self.class.ring.get_member(id);
            weight += u64::from(node.weight());
            started_count = started_count.wrapping_add(node.state.load.started_count());
            loads.push(&node.state.load);
        });
        let in_flight = loads
            .iter()
            .fold(started_count, |count, load| count.wrapping_sub(load.finished_count()));
        // Requests that start and finish between the two passes can make the difference negative.
        LoadSum { weight, in_flight: (in_flight as i32).max(0) as u64, sample_step }
    }
}
