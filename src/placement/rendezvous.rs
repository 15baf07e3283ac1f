//! Weighted rendezvous hashing: every node draws a number for the key, and the best score wins.

use super::score::{Score, WeightedScorer, compute_seed};
use super::{Cursor, NodeFilter, NodeId, enumerate_nodes};
use crate::digest::mix;
use crate::node::Profile;

pub(crate) struct Rendezvous {
    seeds: Box<[u64]>,
    scorer: WeightedScorer,
    /// `None` if all weights are equal, or there are fewer than `MIN_THRESHOLD_NODE_COUNT` nodes.
    thresholds: Option<Thresholds>,
}

/// With fewer nodes, scoring them all is as fast.
const MIN_THRESHOLD_NODE_COUNT: usize = 10;
/// The mean number of nodes that draw under their thresholds. For 2% of keys, no node does.
const MEAN_CANDIDATE_COUNT: f64 = 4.0;
const MAX_CANDIDATE_COUNT: usize = 16;

/// A weighted score needs a logarithm, but a node can win only with a draw that is low for its
/// weight. So only the nodes that draw under a threshold, the candidates, are scored.
struct Thresholds {
    /// Each node's threshold, indexed by node ID.
    draws: Box<[u32]>,
    /// No node that draws at or over its threshold has a lower cost than this.
    min_excluded_cost: u64,
}

impl Thresholds {
    /// Rounding here affects only speed, since `min_excluded_cost` is exact for any thresholds.
    fn new(nodes: &[&Profile], scorer: &WeightedScorer) -> Self {
        let total_weight: f64 = nodes.iter().map(|node| f64::from(node.weight)).sum();
        let compute_threshold = |node: &&Profile| {
            // The threshold is the draw at which `-ln(1 - u)` equals `rate`, so `u = 1 - e^-rate`.
            let rate = MEAN_CANDIDATE_COUNT * f64::from(node.weight) / total_weight;
            (-(-rate).exp_m1() * f64::from(u32::MAX)).ceil() as u32
        };
        let draws: Box<[_]> = nodes.iter().map(compute_threshold).collect();
        let costs = enumerate_nodes(&draws).map(|(node, &draw)| scorer.score(node, draw).cost());
        Self { min_excluded_cost: costs.min().unwrap_or(0), draws }
    }
}

#[inline]
fn compute_draw(seed: u64, key: u64) -> u32 {
    (mix(seed ^ key) >> 32) as u32
}

impl Rendezvous {
    pub(super) fn new(nodes: &[&Profile]) -> Self {
        let scorer = WeightedScorer::new(nodes);
        let has_thresholds = nodes.len() >= MIN_THRESHOLD_NODE_COUNT && !scorer.has_equal_weights();
        let thresholds = has_thresholds.then(|| Thresholds::new(nodes, &scorer));
        Self { seeds: nodes.iter().map(|node| compute_seed(node)).collect(), scorer, thresholds }
    }

    #[inline]
    fn iter_draws(&self, hash: u32) -> impl Iterator<Item = (NodeId, u32)> {
        let key = mix(hash.into());
        enumerate_nodes(&self.seeds).map(move |(node, &seed)| (node, compute_draw(seed, key)))
    }

    pub(super) fn first(&self, hash: u32) -> Option<NodeId> {
        self.find_best_candidate(hash, |_| true)
            .or_else(|| self.scorer.find_best(self.iter_draws(hash), |_| true))
    }

    /// Returns the best candidate that `filter` includes. Returns `None` if a node that is not a
    /// candidate could have a better score, or if the candidates overflow the buffer.
    #[inline]
    fn find_best_candidate(&self, hash: u32, filter: impl NodeFilter) -> Option<NodeId> {
        let thresholds = self.thresholds.as_ref()?;
        let key = mix(hash.into());
        let mut candidates = [0; MAX_CANDIDATE_COUNT];
        let mut candidate_count = 0;
        // Branch-free filter: always store, but advance `candidate_count` only for a candidate.
        for (index, (&seed, &threshold)) in self.seeds.iter().zip(&thresholds.draws).enumerate() {
            candidates[candidate_count % MAX_CANDIDATE_COUNT] = index as u32;
            candidate_count += usize::from(compute_draw(seed, key) < threshold);
        }
        // If `candidate_count` reached the buffer's length, a later store may have overwritten the
        // first entry.
        let candidates = candidates[..MAX_CANDIDATE_COUNT - 1]
            .get(..candidate_count)?
            .iter()
            .copied()
            .map(NodeId);
        let compute_score =
            |node: NodeId| self.scorer.score(node, compute_draw(self.seeds[node.index()], key));
        let best_score = candidates.filter(|&node| filter.includes(node)).map(compute_score).min();
        best_score.filter(|score| score.cost() < thresholds.min_excluded_cost).map(Score::node)
    }

    pub(super) fn find(
        &self,
        hash: u32,
        cursor: &mut Cursor,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        let is_first_search = matches!(cursor, Cursor::Start);
        let ranking = cursor.get_or_insert_ranking();
        if is_first_search && let Some(node) = self.find_best_candidate(hash, filter) {
            return Some(node);
        }
        self.scorer.find(ranking, self.iter_draws(hash), filter)
    }

    /// Whether fewer than `count` included nodes come before `node` in the order of `hash`. For
    /// most nodes, one of the first few others has a better score, so this is far faster than a
    /// search.
    pub(crate) fn is_among_first(
        &self,
        node: NodeId,
        hash: u32,
        count: usize,
        filter: impl NodeFilter,
    ) -> bool {
        let node_score =
            self.scorer.score(node, compute_draw(self.seeds[node.index()], mix(hash.into())));
        let is_better = |&(other, draw): &_| {
            filter.includes(other) && self.scorer.score(other, draw) < node_score
        };
        self.iter_draws(hash).filter(is_better).take(count).count() < count
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let threshold_bytes =
            self.thresholds.as_ref().map_or(0, |thresholds| size_of_val(&*thresholds.draws));
        threshold_bytes + size_of_val(&*self.seeds) + self.scorer.heap_bytes()
    }
}
