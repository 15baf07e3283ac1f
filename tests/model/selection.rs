//! A naive model of node selection: tiers, spillover, candidates and the exact load bound.

use compact_ketama::{KeyHash, Node, Unavailable};

use super::health::NodeState;

/// The fixed-point value of a tier share of 1.
const FULL_SHARE: u64 = 32_768;
const OVERPROVISIONING_PERCENT: u64 = 140;
/// Each tier's draw is salted with its index, so the fallback's salt is above every index.
const FALLBACK_SALT: u64 = 16;

/// A node in a key's order.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub node: &'a Node,
    pub state: &'a NodeState,
    pub in_flight_count: u64,
    pub tier: usize,
    /// Whether the caller allows the node, and the request has not tried it.
    pub is_allowed: bool,
}

pub struct Query {
    pub key: KeyHash,
    pub now: u64,
    pub tier_count: usize,
    pub candidate_count: usize,
    pub is_retry: bool,
    pub is_bounded: bool,
    pub has_failover: bool,
    pub fails_fast: bool,
}

pub struct Choice<'a> {
    pub node: &'a Node,
    pub is_last_resort: bool,
    /// The usable nodes in the tier of `node`, in order.
    pub alternatives: Vec<&'a Node>,
}

impl Query {
    pub fn select<'a>(&self, order: &[Entry<'a>]) -> Result<Choice<'a>, Unavailable> {
        let owner = order.first().ok_or(Unavailable::NoEligibleNode)?;
        let start_tier = if self.has_failover { self.find_start_tier(order) } else { owner.tier };
        // A tier before `start_tier` still gets the request if its first node is due for a trial.
        let skipped_tier_count = if self.has_failover { start_tier } else { 0 };
        for tier in 0..skipped_tier_count {
            let first = order.iter().find(|entry| entry.tier == tier && !entry.node.is_drained());
            if let Some(entry) =
                first.filter(|entry| entry.state.is_ejected() && self.is_usable(entry, false))
            {
                return Ok(Choice {
                    node: entry.node,
                    is_last_resort: false,
                    alternatives: vec![entry.node],
                });
            }
        }

        // The second pass admits ejected nodes as a last resort.
        let passes: &[bool] = if self.fails_fast { &[false] } else { &[false, true] };
        for &is_last_resort in passes {
            let first_tier = if is_last_resort && self.has_failover { 0 } else { start_tier };
            let tiers = (first_tier..self.tier_count).chain(0..first_tier);
            for tier in tiers.take(if self.has_failover { usize::MAX } else { 1 }) {
                let is_usable =
                    |entry: &&Entry| entry.tier == tier && self.is_usable(entry, is_last_resort);
                let usable_entries: Vec<_> = order.iter().filter(is_usable).collect();
                let has_capacity =
                    |entry: &&&Entry| !self.is_bounded || is_within_bound(entry, &usable_entries);
                let chosen_entry = if self.has_failover {
                    // Every weight (1, 2, 3 or 20) divides 60, so the division is exact.
                    let candidates =
                        usable_entries.iter().take(self.candidate_count).filter(has_capacity);
                    let least_loaded = candidates.min_by_key(|entry| {
                        60 * entry.in_flight_count / u64::from(entry.node.weight())
                    });
                    least_loaded.or(usable_entries.iter().find(has_capacity))
                } else {
                    let usable_owner = usable_entries.iter().find(|entry| entry.node == owner.node);
                    if usable_owner.is_some_and(|entry| !has_capacity(&entry)) {
                        return Err(Unavailable::Overloaded);
                    }
                    usable_owner
                };
                if let Some(entry) = chosen_entry {
                    let alternatives = usable_entries.iter().map(|entry| entry.node).collect();
                    return Ok(Choice { node: entry.node, is_last_resort, alternatives });
                }
            }
        }
        Err(if self.is_retry { Unavailable::AllTried } else { Unavailable::AllDown })
    }

    fn is_usable(&self, entry: &Entry, is_last_resort: bool) -> bool {
        let is_in_pool = if is_last_resort {
            !entry.state.is_drained
        } else {
            entry.state.is_available(self.key.0, self.is_retry, self.now)
        };
        is_in_pool && entry.is_allowed && !entry.node.is_drained()
    }

    /// The rule under "Tiers" in `docs/design.md`.
    fn find_start_tier(&self, order: &[Entry]) -> usize {
        // A tier's share is 1.4 times the healthy fraction of its weight, up to `FULL_SHARE`.
        let compute_share = |tier| {
            let members = order.iter().filter(|entry| entry.tier == tier);
            let is_up = |entry: &&Entry| {
                !entry.node.is_drained() && !entry.state.is_drained && !entry.state.is_ejected()
            };
            let total_weight: u64 =
                members.clone().map(|entry| u64::from(entry.node.weight())).sum();
            let healthy_weight: u64 =
                members.filter(is_up).map(|entry| u64::from(entry.node.weight())).sum();
            (healthy_weight * OVERPROVISIONING_PERCENT * FULL_SHARE)
                .div_ceil(100 * total_weight.max(1))
                .min(FULL_SHARE)
        };
        let shares: Vec<_> = (0..self.tier_count).map(compute_share).collect();
        // Returns a value below `limit` that depends only on the key and `salt`.
        let draw = |salt: u64, limit: u64| {
            ((super::order::mix((salt + 1) << 32 | u64::from(self.key.0)) >> 32) * limit) >> 32
        };
        let fallback_draw = draw(FALLBACK_SALT, shares.iter().sum());
        (0..shares.len())
            .find(|&tier| draw(tier as u64, FULL_SHARE) < shares[tier])
            .or((0..shares.len()).find(|&tier| fallback_draw < shares[..=tier].iter().sum()))
            .unwrap_or(0)
    }
}

/// Whether `entry` is below 1.25 times its weighted share of the load, the new request included.
fn is_within_bound(entry: &Entry, usable_entries: &[&Entry]) -> bool {
    let total_weight: u64 = usable_entries.iter().map(|entry| u64::from(entry.node.weight())).sum();
    let total_in_flight_count: u64 = usable_entries.iter().map(|entry| entry.in_flight_count).sum();
    entry.in_flight_count
        < (5 * u64::from(entry.node.weight()) * (total_in_flight_count + 1))
            .div_ceil(4 * total_weight)
}
