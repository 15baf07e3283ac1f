//! Key sampling, for rings whose keys do not move in ranges of hashes.

use super::holders::sum_serving_weight;
use crate::digest::mix;
use crate::key::hasher::KeyHasher;
use crate::placement::kind::Kind;
use crate::ring::class::Class;

/// The number of rendezvous scores that one sample may compute.
const SCORE_BUDGET: u64 = 1 << 29;
/// The bounds on a sample size that is derived from a budget.
const MIN_KEY_COUNT: u64 = 1 << 14;
const MAX_KEY_COUNT: u64 = 1 << 22;
/// The maximum sample size when the rings have different hashers, so each key is hashed twice.
const MAX_REHASHED_KEY_COUNT: u64 = 1 << 20;
/// On a smooth ring with fewer points, some keys find no point that draws 0, so the shares cannot
/// be computed from the points.
const MIN_EXACT_SMOOTH_POINT_COUNT: u64 = 256;

/// A larger ring does not fit the processor's cache, and a lookup takes about four times as long.
const MAX_CACHED_POINT_COUNT: usize = 1 << 20;

/// The sample size and error of a figure that is an estimate.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, analysis::Balance};
///
/// let ring = Ring::new(Kind::Rendezvous, ["a", "b"].map(Node::new))?;
/// assert!(Balance::of(&ring)?.sampling.unwrap().error < 0.001);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Sampling {
    /// The number of keys sampled.
    pub keys: u64,
    /// For a diff, the standard error of `moved`. For a balance, the imbalance that sampling alone
    /// would show on a perfectly even ring.
    pub error: f64,
}

/// A deterministic set of keys, whose size is a power of two.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) key_count: u64,
    hashers: [KeyHasher; 2],
}

impl Sample {
    /// Returns the sample that estimates the nodes' shares, or `None` if they can be computed
    /// exactly.
    pub(super) fn choose_for_shares<T>(class: Class<'_, T>, copy_count: usize) -> Option<Self> {
        let kind = class.ring.kind();
        let point_count = sum_serving_weight(class) * u64::from(kind.point_multiple().unwrap_or(0));
        if copy_count <= 1 && point_count >= MIN_EXACT_SMOOTH_POINT_COUNT {
            return None;
        }
        Self::choose_for_diff([class; 2], copy_count, u64::MAX)
    }

    /// Returns the sample that compares two rings, with at most `max_key_count` keys, or `None` if
    /// they can be compared exactly.
    pub(super) fn choose_for_diff<T>(
        classes: [Class<'_, T>; 2],
        copy_count: usize,
        max_key_count: u64,
    ) -> Option<Self> {
        let hashers = classes.map(|class| class.ring.scheme().hasher);
        // Each reason for sampling sets a limit on the sample size, and the lowest applies.
        let rendezvous_limit = classes
            .iter()
            .filter(|class| class.ring.kind() == Kind::Rendezvous)
            .map(|&class| compute_rendezvous_key_limit(class, copy_count))
            .min();
        let rehash_limit = (hashers[0] != hashers[1]).then_some(MAX_REHASHED_KEY_COUNT);
        let smooth_limit = classes
            .iter()
            .filter(|class| class.ring.kind().is_smooth())
            .map(|&class| compute_smooth_key_limit(class, copy_count))
            .min();
        let limit = [rendezvous_limit, rehash_limit, smooth_limit].into_iter().flatten().min()?;
        // Round down to a power of two, so that `key_count` divides the hash space evenly.
        Some(Self { key_count: 1 << max_key_count.clamp(1, limit).ilog2(), hashers })
    }

    /// The number of hashes that each sampled key represents.
    pub(super) fn hashes_per_key(self) -> u64 {
        (1 << 32) / self.key_count
    }

    /// Yields each key's hash in the old ring and in the new ring.
    pub(super) fn iter_hashes(self) -> impl Iterator<Item = [u32; 2]> {
        let mut key = Vec::new();
        (0..self.key_count).map(move |key_index| {
            if self.hashers[0] == self.hashers[1] {
                // Stratified sampling: one pseudo-random hash from each of `key_count` equal
                // ranges.
                let start = key_index * self.hashes_per_key();
                let offset = u64::from(mix(start) as u32) % self.hashes_per_key();
                return [(start + offset) as u32; 2];
            }
            // Each key contains the hash tags of both rings, since tagged keys are the most likely
            // to move.
            key.clear();
            let tags = self.hashers.iter().filter_map(|hasher| hasher.tag()).chain([*b"<>"]);
            for (tag_index, [open, close]) in (0..).zip(tags) {
                // A key has at most three tags, so each pair of indices gives a distinct seed.
                let letters =
                    mix(4 * key_index + tag_index).to_le_bytes().map(|byte| b'A' + byte % 26);
                key.extend([open].into_iter().chain(letters).chain([close]));
            }
            self.hashers.map(|hasher| hasher.hash(&key).0)
        })
    }
}

/// Returns the number of keys that fit [`SCORE_BUDGET`] on a rendezvous ring.
fn compute_rendezvous_key_limit<T>(class: Class<'_, T>, copy_count: usize) -> u64 {
    let node_count = class.ring.nodes().len() as u64;
    let scores_per_key = node_count * node_count.min(copy_count as u64);
    (SCORE_BUDGET / scores_per_key.max(1)).clamp(MIN_KEY_COUNT, MAX_KEY_COUNT)
}

/// Returns the number of keys that take about half a second to look up on a smooth ring.
fn compute_smooth_key_limit<T>(class: Class<'_, T>, copy_count: usize) -> u64 {
    let point_count = class.ring.placement.as_points().map_or(0, |points| points.len());
    let is_cached = point_count <= MAX_CACHED_POINT_COUNT;
    let lookup_budget = if is_cached { 1 << 23 } else { 1 << 21 };
    let copy_count = copy_count.min(class.ring.nodes().len()).max(1) as u64;
    (lookup_budget / copy_count).clamp(MIN_KEY_COUNT, MAX_KEY_COUNT)
}
