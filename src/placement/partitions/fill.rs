//! Finds every partition's primary node without scoring every (node, partition) pair.
//!
//! A cost ceiling rises in rounds. In each round, every node is a candidate for the partitions
//! where its cost is at most the ceiling. A partition is final after the first round in which it
//! has a candidate. In late rounds most candidates are for partitions that are already final, so
//! the last few partitions score all nodes instead.

use std::ops::Range;

use super::scores::Scores;
use crate::bits;
use crate::error::BuildError;
use crate::node::Profile;
use crate::placement::table::{self, Table};
use crate::placement::{NodeFilter, NodeId, enumerate_nodes, score::MEDIAN_UNIT_COST};

/// The number of rounds in which the unassigned partitions halve. With more rounds, fewer
/// partitions have several candidates in one round.
const ROUNDS_PER_HALVING: u64 = 4;
/// The number of partitions generated before any is assigned, so that their cache misses overlap.
const BATCH_LEN: usize = 256;

impl Scores {
    /// Returns each partition's primary among the nodes that `filter` includes, with pins applied.
    /// The table is empty if `filter` includes no node.
    pub(super) fn compute_primaries(
        &self,
        nodes: &[&Profile],
        filter: impl NodeFilter,
    ) -> Result<Table<u16>, BuildError> {
        let candidates = || enumerate_nodes(nodes).filter(move |&(id, _)| filter.includes(id));
        let table_len = if candidates().next().is_some() { self.count as usize } else { 0 };
        let mut primaries = table::zeroed(table_len)?;
        let total_weight = candidates().map(|(_, node)| u64::from(node.weight)).sum();
        fill_primaries(&mut primaries, self, total_weight, filter)?;
        for (id, node) in candidates() {
            for &partition in node.pins() {
                primaries[partition as usize] = id.0 as u16;
            }
        }
        Ok(primaries)
    }
}

/// Writes each partition's best node to `primaries`. `total_weight` is the sum of the weights of
/// the nodes that `filter` includes.
fn fill_primaries(
    primaries: &mut [u16],
    scores: &Scores,
    total_weight: u64,
    filter: impl NodeFilter,
) -> Result<(), BuildError> {
    let word_count = primaries.len().div_ceil(64);
    let mut finalized_bits = table::zeroed(word_count)?;
    let mut assigned_bits = table::zeroed(word_count)?;
    let node_count = scores.node_parameters.len();
    let mut next_ranks = vec![0; node_count];
    let mut unassigned_count = primaries.len() as u64;
    let mut ceiling = 0u64;

    // Stop once scoring every node for every unassigned partition takes at most two scores per
    // partition of the table.
    while unassigned_count * node_count as u64 > 2 * u64::from(scores.count) {
        // A partition's lowest cost has a median of `MEDIAN_UNIT_COST / total_weight`, so each
        // rise of that size halves the unassigned partitions.
        ceiling =
            ceiling.saturating_add((MEDIAN_UNIT_COST / ROUNDS_PER_HALVING).div_ceil(total_weight));
        let mut round = Round {
            scores,
            primaries,
            finalized_bits: &finalized_bits,
            assigned_bits: &mut assigned_bits,
        };
        let candidates = NodeId::all(node_count).zip(&mut next_ranks);
        for (node, next_rank) in candidates.filter(|&(node, _)| filter.includes(node)) {
            let end = find_first_rank_above(scores, node, *next_rank, ceiling);
            unassigned_count -= round.assign_partitions(node, *next_rank..end);
            *next_rank = end;
        }
        finalized_bits.copy_from_slice(&assigned_bits);
    }

    for (partition, primary) in (0..).zip(primaries) {
        if !bits::is_set(&finalized_bits, partition as usize)
            && let Some(node) =
                scores.scorer.find_best(scores.iter_draws(partition, filter), |_| true)
        {
            *primary = node.0 as u16;
        }
    }
    Ok(())
}

/// Returns the first rank from `rank` on at which the cost of `node` exceeds `ceiling`, or the
/// partition count if there is none. It uses exponential search, because a round advances a node by
/// only a few ranks.
pub(super) fn find_first_rank_above(
    scores: &Scores,
    node: NodeId,
    mut rank: u32,
    ceiling: u64,
) -> u32 {
    let is_within_ceiling =
        |rank| rank < scores.count && scores.score_rank(node, rank).cost() <= ceiling;
    let mut stride = 1;
    while is_within_ceiling(rank + stride - 1) {
        rank += stride;
        stride *= 2;
    }
    while stride > 1 {
        stride /= 2;
        if is_within_ceiling(rank + stride - 1) {
            rank += stride;
        }
    }
    rank
}

struct Round<'a> {
    scores: &'a Scores,
    primaries: &'a mut [u16],
    /// A bit for each partition that was assigned in an earlier round.
    finalized_bits: &'a [u64],
    /// A bit for each partition that was assigned in this round or an earlier one.
    assigned_bits: &'a mut [u64],
}

impl Round<'_> {
    /// Assigns to `node` the partitions that it has at `ranks`, except those that are final or have
    /// a better node. Returns the number of partitions that were unassigned before.
    fn assign_partitions(&mut self, node: NodeId, ranks: Range<u32>) -> u64 {
        let domain = self.scores.domain;
        let keys = self.scores.node_parameters[node.index()].keys;
        let mut newly_assigned_count = 0;
        for start in ranks.clone().step_by(BATCH_LEN) {
            let mut batch = [0; BATCH_LEN];
            let mut len = 0;
            for rank in start..ranks.end.min(start + BATCH_LEN as u32) {
                let partition = domain.get_partition(keys, rank);
                // Branch-free filter: always store, but advance only if the partition is not final.
                // The modulo never wraps; it removes the bounds check.
                batch[len % BATCH_LEN] = partition;
                len += usize::from(!bits::is_set(self.finalized_bits, partition as usize));
            }
            for &partition in &batch[..len] {
                let primary = &mut self.primaries[partition as usize];
                let score = |node| self.scores.score_partition(node, partition);
                if !bits::is_set(self.assigned_bits, partition as usize) {
                    bits::set(self.assigned_bits, partition as usize);
                    newly_assigned_count += 1;
                    *primary = node.0 as u16;
                } else if score(node) < score(NodeId((*primary).into())) {
                    *primary = node.0 as u16;
                }
            }
        }
        newly_assigned_count
    }
}
