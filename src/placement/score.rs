//! Weighted rendezvous scores, in integers only.
//!
//! Each node draws a uniform `u` for the key, and the lowest cost `-log(1 - u) / weight` wins. The
//! costs are exponentially distributed with the weights as rates, so a node wins in proportion to
//! its weight.

use super::{NodeFilter, NodeId, Ranking};
use crate::digest::Digest;
use crate::node::Profile;

/// The number of searches after which a cursor sorts the rest of the order.
const SEARCHES_BEFORE_SORTING: u32 = 8;
/// The logarithm is interpolated linearly over 2¹⁰ segments.
const SEGMENT_BITS: u32 = 10;

/// The cost of a node of weight 1 whose draw is `u = 0.5`.
pub(super) const MEDIAN_UNIT_COST: u64 = 1 << 58;

/// log₂(1 + i / 1024), in fixed point with 32 fractional bits.
static LOG2: [u64; (1 << SEGMENT_BITS) + 1] = {
    let mut table = [1 << 32; (1 << SEGMENT_BITS) + 1];
    let mut segment = 0;
    while segment < 1 << SEGMENT_BITS {
        // Squaring `value` doubles its logarithm, which moves the next fractional bit into the
        // integer part. `value` is in [1, 2), with 62 fractional bits.
        let mut value = ((1 << SEGMENT_BITS) + segment as u128) << (62 - SEGMENT_BITS);
        let mut log = 0;
        let mut bit = 0;
        while bit < 32 {
            value = (value * value) >> 62;
            let carry = value >> 63;
            log = log << 1 | carry as u64;
            value >>= carry;
            bit += 1;
        }
        table[segment] = log;
        segment += 1;
    }
    table
};

/// Returns -log₂(1 - `draw` / 2³²), with 32 fractional bits. It is non-decreasing in `draw`.
#[inline]
fn compute_exponential_variate(draw: u32) -> u64 {
    // With `complement = 2^exponent * (1 + fraction / 2³²)`, the result is
    // `32 - exponent - log₂(1 + fraction / 2³²)`.
    let complement = (1 << 32) - u64::from(draw);
    let exponent = complement.ilog2();
    let fraction = ((complement << (63 - exponent)) >> 31) as u32;
    let segment = (fraction >> (32 - SEGMENT_BITS)) as usize;
    let (low, high) = (LOG2[segment], LOG2[segment + 1]);
    let segment_offset = ((high - low) * u64::from(fraction << SEGMENT_BITS)) >> 32;
    (u64::from(32 - exponent) << 32) - low - segment_offset
}

/// A node's cost (64 bits), draw (32 bits) and ID (32 bits), from the top bit down. The lowest
/// score wins. Among equal weights, the draws alone give the same order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Score(u128);

impl Score {
    pub(super) fn cost(self) -> u64 {
        (self.0 >> 64) as u64
    }

    pub(super) fn node(self) -> NodeId {
        NodeId(self.0 as u32)
    }
}

/// Returns the seed of the draws of `node`, which is a hash of its name.
pub(crate) fn compute_seed(node: &Profile) -> u64 {
    Digest::default().add_text(node.name()).0
}

/// Ranks nodes by their draws and weights.
pub(super) struct WeightedScorer {
    reciprocal_weights: Box<[u64]>,
    has_equal_weights: bool,
}

impl WeightedScorer {
    pub(super) fn has_equal_weights(&self) -> bool {
        self.has_equal_weights
    }

    pub(super) fn new(nodes: &[&Profile]) -> Self {
        let compute_reciprocal = |node: &&Profile| u64::MAX / u64::from(node.weight);
        Self {
            reciprocal_weights: nodes.iter().map(compute_reciprocal).collect(),
            has_equal_weights: nodes.windows(2).all(|pair| pair[0].weight == pair[1].weight),
        }
    }

    #[inline]
    pub(super) fn score(&self, node: NodeId, draw: u32) -> Score {
        let reciprocal = self.reciprocal_weights[node.index()];
        // The product is under 2¹⁰², so the shift makes it fit in 64 bits.
        let cost = (u128::from(compute_exponential_variate(draw)) * u128::from(reciprocal)) >> 38;
        Score(cost << 64 | u128::from(pack_draw_and_node(node, draw)))
    }

    /// Returns the node with the lowest score among those that `filter` includes.
    #[inline]
    pub(super) fn find_best(
        &self,
        draws: impl Iterator<Item = (NodeId, u32)>,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        // An excluded node's score is set to all ones. Scoring it anyway costs less than a
        // mispredicted branch.
        let best_id = if self.has_equal_weights {
            let compute_sort_key = |(node, draw)| {
                pack_draw_and_node(node, draw) | u64::from(!filter.includes(node)).wrapping_neg()
            };
            draws.map(compute_sort_key).fold(u64::MAX, u64::min) as u32
        } else {
            let compute_sort_key = |(node, draw)| {
                self.score(node, draw).0 | u128::from(!filter.includes(node)).wrapping_neg()
            };
            draws.map(compute_sort_key).fold(u128::MAX, u128::min) as u32
        };
        (best_id != u32::MAX).then_some(NodeId(best_id))
    }

    /// Like [`find_best`](Self::find_best), but sorts the nodes after `SEARCHES_BEFORE_SORTING`
    /// searches, so that iterating over the whole order takes O(n log n) time.
    pub(super) fn find(
        &self,
        ranking: &mut Ranking,
        draws: impl Iterator<Item = (NodeId, u32)>,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        ranking.search_count = ranking.search_count.saturating_add(1);
        if ranking.search_count <= SEARCHES_BEFORE_SORTING {
            return self.find_best(draws, filter);
        }
        if ranking.search_count == SEARCHES_BEFORE_SORTING + 1 {
            let candidates = draws.filter(|&(node, _)| filter.includes(node));
            let mut scores: Vec<_> =
                candidates.map(|(node, draw)| self.score(node, draw)).collect();
            scores.sort_unstable();
            ranking.queue = scores.into_iter().rev().map(Score::node).collect();
        }
        ranking.pop_included(filter)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.reciprocal_weights)
    }
}

#[inline]
fn pack_draw_and_node(node: NodeId, draw: u32) -> u64 {
    u64::from(draw) << 32 | u64::from(node.0)
}

#[cfg(test)]
mod tests {
    use super::compute_exponential_variate;

    #[test]
    fn logarithm_is_accurate_and_non_decreasing() {
        let segment_ends = (1..1024).map(|segment| (segment << 21) - 1);
        let powers = (1..32).map(|bit| u32::MAX - (1 << bit));
        for draw in (0..u32::MAX).step_by(65_521).chain(segment_ends).chain(powers) {
            let expected = -(1.0 - f64::from(draw) / 2f64.powi(32)).log2();
            let variate = compute_exponential_variate(draw);
            assert!((variate as f64 / 2f64.powi(32) - expected).abs() < 1e-6, "{draw}");
            assert!(variate <= compute_exponential_variate(draw + 1), "{draw}");
        }
    }
}
