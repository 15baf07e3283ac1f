//! The nodes that one pass of a search may choose from: a tier, in one state of health.

use crate::placement::NodeId;
use crate::ring::{class::Class, tiers::TierList};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pool {
    /// The nodes that are healthy, or due for a trial.
    Healthy,
    /// All nodes that are not drained, including ejected ones.
    LastResort,
}

pub(super) struct Scope<'a, T> {
    /// The nodes that have the tier's capabilities, as a class without tiers.
    pub(super) class: Class<'a, T>,
    pub(super) pool: Pool,
    /// For a tier after the first, the tier list and this tier's index. They exclude the nodes of
    /// earlier tiers.
    later_tier: Option<(TierList, usize)>,
}

impl<'a, T> Scope<'a, T> {
    /// A class with no tiers has just tier 0.
    #[inline(always)]
    pub(super) fn new(class: Class<'a, T>, tier: usize, pool: Pool) -> Self {
        let later_tier = match class.eligibility.as_tiered() {
            Some((_, tiers)) if tier > 0 => Some((tiers, tier)),
            _ => None,
        };
        Self { class: class.get_tier(tier), pool, later_tier }
    }

    /// Whether a node of [`class`](Self::class) is in this tier, and in no earlier one.
    #[inline(always)]
    pub(super) fn contains(&self, id: NodeId) -> bool {
        let is_in_tier = |(tiers, tier): (TierList, usize)| {
            tiers.find_tier(self.class.ring.classes().get_mask(id)) == Some(tier)
        };
        self.later_tier.is_none_or(is_in_tier)
    }

    /// Returns a cache key that distinguishes the scopes of one class.
    #[inline(always)]
    pub(super) fn get_cache_key(&self) -> u64 {
        // The lowest bit distinguishes the pools, so `tier` is shifted past it.
        let tier_key =
            self.later_tier.map_or(0, |(tiers, tier)| tiers.digest() ^ (tier as u64) << 1);
        tier_key ^ u64::from(self.pool == Pool::LastResort)
    }
}

impl<T> Clone for Scope<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Scope<'_, T> {}
