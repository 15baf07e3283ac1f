//! Each node's score for each partition.

use super::permutation::{Domain, RoundKeys};
use crate::digest::mix;
use crate::node::Profile;
use crate::placement::score::{Score, WeightedScorer, compute_seed};
use crate::placement::{NodeFilter, NodeId};

/// Returns the partition of `hash`. The `count` partitions are equal ranges of hashes, in ascending
/// order.
#[inline]
pub(crate) fn find_partition(hash: u32, count: u32) -> u32 {
    ((u64::from(hash) * u64::from(count)) >> 32) as u32
}

/// Every node's score for every partition, computed on demand.
pub(super) struct Scores {
    pub(super) count: u32,
    pub(super) domain: Domain,
    /// The number of draw values that one rank covers.
    pub(super) draws_per_rank: u32,
    /// Indexed by node ID.
    pub(super) node_parameters: Box<[NodeParameters]>,
    pub(super) scorer: WeightedScorer,
}

/// The constants from which one node's draws are computed.
#[derive(Clone, Copy)]
pub(super) struct NodeParameters {
    pub(super) keys: RoundKeys,
    /// The node's offset within a rank's draws, in `0..draws_per_rank`. It breaks ties between
    /// equal ranks without a bias towards any name.
    pub(super) offset: u32,
}

impl Scores {
    pub(super) fn new(nodes: &[&Profile], count: u32) -> Self {
        let draws_per_rank = u32::MAX / count;
        let derive_parameters = |seed| NodeParameters {
            keys: RoundKeys::new(seed),
            offset: find_partition(mix(seed) as u32, draws_per_rank),
        };
        let node_parameters =
            nodes.iter().map(|node| derive_parameters(compute_seed(node))).collect();
        Self {
            count,
            domain: Domain::new(count),
            draws_per_rank,
            node_parameters,
            scorer: WeightedScorer::new(nodes),
        }
    }

    #[inline]
    pub(super) fn compute_draw(&self, node: NodeId, rank: u32) -> u32 {
        rank * self.draws_per_rank + self.node_parameters[node.index()].offset
    }

    #[inline]
    pub(super) fn get_rank(&self, node: NodeId, partition: u32) -> u32 {
        self.domain.get_rank(self.node_parameters[node.index()].keys, partition)
    }

    #[inline]
    pub(super) fn iter_draws(
        &self,
        partition: u32,
        filter: impl NodeFilter,
    ) -> impl Iterator<Item = (NodeId, u32)> {
        let candidates = filter.iter_included(self.node_parameters.len());
        candidates.map(move |node| (node, self.compute_draw(node, self.get_rank(node, partition))))
    }

    #[inline]
    pub(super) fn score_rank(&self, node: NodeId, rank: u32) -> Score {
        self.scorer.score(node, self.compute_draw(node, rank))
    }

    #[inline]
    pub(super) fn score_partition(&self, node: NodeId, partition: u32) -> Score {
        self.score_rank(node, self.get_rank(node, partition))
    }
}
