//! The tier at which a key starts, given how much of each tier is healthy.
//!
//! A tier takes min(1, 1.4 × the healthy share of its weight) of the keys that reach it, as Envoy's
//! priority levels do. Health changes rarely, so each thread caches those shares.

use std::cell::RefCell;

use crate::digest::mix;
use crate::ring::class::Class;
use crate::ring::eligibility::Eligibility;
use crate::ring::tiers::{MAX_TIER_CAPABILITIES, TierList};

/// A healthy node is assumed to have capacity for this percentage of its usual load.
const OVERPROVISIONING_PERCENT: u128 = 140;
/// The fixed-point share that represents all keys.
const FULL_SHARE: u16 = 1 << 15;
/// The salt for drawing the tier of a key that no tier takes. Each tier's own draw uses its index
/// as the salt.
const REMAINDER_SALT: usize = 16;
const CACHE_LEN: usize = 32;

/// For each tier, the share that it takes of the keys that reach it, up to [`FULL_SHARE`].
type Shares = [u16; MAX_TIER_CAPABILITIES];

/// The inputs that determine the tiers' shares.
#[derive(PartialEq)]
struct CacheKey {
    ring_serial: u64,
    health_generation: u32,
    eligibility: Eligibility,
}

struct CachedShares {
    key: CacheKey,
    shares: Shares,
}

thread_local! {
    static CACHE: [RefCell<Option<CachedShares>>; CACHE_LEN] =
        const { [const { RefCell::new(None) }; CACHE_LEN] };
}

/// The index of the tier that takes the key. It depends only on the key and on the tiers' shares,
/// and a key that has spilled stays spilled as its tier loses more weight.
#[inline]
pub(super) fn find_start_tier<T>(class: Class<'_, T>, hash: u32) -> usize {
    let Some((required_mask, tiers)) = class.eligibility.as_tiered() else { return 0 };
    let ring_serial = class.ring.serial;
    let health_generation = class.ring.registry().fleet.generation();
    let index = mix(tiers.digest() ^ required_mask ^ ring_serial << 40) as usize % CACHE_LEN;
    CACHE.with(|cache| {
        let key = CacheKey { ring_serial, health_generation, eligibility: class.eligibility };
        let mut entry = cache[index].borrow_mut();
        let cached_shares = match &mut *entry {
            Some(cached_shares) if cached_shares.key == key => cached_shares,
            stale_entry => {
                stale_entry.insert(CachedShares { key, shares: compute_shares(class, tiers) })
            }
        };
        if cached_shares.shares[0] == FULL_SHARE {
            0
        } else {
            draw_tier(&cached_shares.shares, hash)
        }
    })
}

#[cold]
fn compute_shares<T>(class: Class<'_, T>, tiers: TierList) -> Shares {
    let mut total_weights = [0; MAX_TIER_CAPABILITIES];
    let mut healthy_weights = [0; MAX_TIER_CAPABILITIES];
    for id in class.iter_ids() {
        let Some(tier) = tiers.find_tier(class.ring.classes().get_mask(id)) else { continue };
        let node = class.ring.get_member(id);
        total_weights[tier] += u128::from(node.weight());
        if !node.profile.is_drained && node.state.is_up() {
            healthy_weights[tier] += u128::from(node.weight());
        }
    }
    std::array::from_fn(|tier| {
        let capacity = healthy_weights[tier] * OVERPROVISIONING_PERCENT * u128::from(FULL_SHARE);
        capacity.div_ceil(100 * total_weights[tier].max(1)).min(FULL_SHARE.into()) as u16
    })
}

fn draw_tier(shares: &Shares, hash: u32) -> usize {
    // Each draw is uniform below `limit`, and independent of the key's owner and cohort.
    let draw = |salt: usize, limit: u32| {
        let fraction = mix((salt as u64 + 1) << 32 | u64::from(hash)) >> 32;
        ((fraction * u64::from(limit)) >> 32) as u32
    };
    let takes_key =
        |(tier, &share): (usize, &u16)| share > 0 && draw(tier, FULL_SHARE.into()) < share.into();
    if let Some(tier) = shares.iter().enumerate().position(takes_key) {
        return tier;
    }
    // Every tier is degraded. The keys that none takes are divided in proportion to their shares.
    let total_share = shares.iter().map(|&share| u32::from(share)).sum();
    let point = draw(REMAINDER_SALT, total_share);
    let mut cumulative_share = 0;
    let covers_point = |&share: &u16| {
        cumulative_share += u32::from(share);
        point < cumulative_share
    };
    shares.iter().position(covers_point).unwrap_or(0)
}
