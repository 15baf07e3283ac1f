//! The few nodes that rank highest for a partition, found without scoring the others.
//!
//! Choose a cost ceiling such that about two dozen nodes are under it in a typical partition. For
//! each node, the ceiling gives a cutoff rank: the node is under the ceiling in the partitions that
//! it ranks before the cutoff. A partition's shortlist is the nodes under the ceiling, which
//! are a prefix of the partition's order.

use smallvec::SmallVec;

use super::fill::find_first_rank_above;
use super::permutation::{KeyBlock, LANES};
use super::scores::{NodeParameters, Scores};
use crate::error::BuildError;
use crate::placement::score::{MEDIAN_UNIT_COST, Score};
use crate::placement::{
    NodeFilter, NodeId, enumerate_nodes,
    table::{self, Table},
};

/// Tables of up to this many partitions store their shortlists.
const MAX_STORED_PARTITION_COUNT: u32 = 1 << 16;
/// The number of nodes in a stored shortlist. With three zones, 16 nodes include all three with a
/// probability of 99.5%.
const STORED_LEN: usize = 16;
/// The mean length of a stored shortlist before it is truncated to `STORED_LEN`.
const MEAN_STORED_LEN: u64 = 24;
/// The mean length of a shortlist that is computed on demand.
const MEAN_COMPUTED_LEN: u64 = 12;

pub(super) enum Shortlists {
    /// A row of `len` nodes for each partition. A shorter list is padded with its first node.
    Stored { rows: Table<u16>, len: usize },
    /// The permutation keys and the cutoffs of the nodes, in blocks of sixteen that are ranked
    /// together.
    Computed(Box<[(KeyBlock, [u32; LANES])]>),
}

/// An entry in the linked list of one partition's candidate nodes.
struct ListEntry {
    node: u16,
    /// The partition's rank in the permutation of `node`.
    rank: u16,
    next_index: u32,
}

impl Shortlists {
    pub(super) fn new(
        scores: &Scores,
        primaries: &[u16],
        total_weight: u64,
    ) -> Result<Self, BuildError> {
        if scores.count <= MAX_STORED_PARTITION_COUNT {
            let cutoffs = compute_cutoffs(scores, total_weight, MEAN_STORED_LEN);
            return Self::build_stored(scores, primaries, &cutoffs);
        }
        let cutoffs = compute_cutoffs(scores, total_weight, MEAN_COMPUTED_LEN);
        let blocks = scores.node_parameters.chunks(LANES).zip(cutoffs.chunks(LANES));
        let build_block = |(node_parameters, cutoffs): (&[NodeParameters], &[u32])| {
            let keys = KeyBlock::new(node_parameters.iter().map(|parameters| parameters.keys));
            (keys, std::array::from_fn(|lane| cutoffs.get(lane).copied().unwrap_or(0)))
        };
        Ok(Self::Computed(blocks.map(build_block).collect()))
    }

    fn build_stored(
        scores: &Scores,
        primaries: &[u16],
        cutoffs: &[u32],
    ) -> Result<Self, BuildError> {
        // Each partition's candidates form a linked list. `list_heads` has the index of each list's
        // first entry.
        const END_OF_LIST: u32 = u32::MAX;
        let mut list_heads = vec![END_OF_LIST; primaries.len()];
        let mut entries = Vec::new();
        for ((node, parameters), &cutoff) in enumerate_nodes(&scores.node_parameters).zip(cutoffs) {
            for rank in 0..cutoff {
                let head =
                    &mut list_heads[scores.domain.get_partition(parameters.keys, rank) as usize];
                let next_index = std::mem::replace(head, entries.len() as u32);
                entries.push(ListEntry { node: node.0 as u16, rank: rank as u16, next_index });
            }
        }

        let len = STORED_LEN.min(cutoffs.len()).max(1);
        let mut rows = table::zeroed(len * primaries.len())?;
        let mut candidates = Vec::new();
        for ((row, &primary), &head) in rows.chunks_mut(len).zip(primaries).zip(&list_heads) {
            let get_entry = |index: u32| entries.get(index as usize);
            let list = std::iter::successors(get_entry(head), |entry| get_entry(entry.next_index));
            let backups = list.filter(|entry| entry.node != primary);
            candidates.clear();
            candidates.extend(
                backups
                    .map(|entry| scores.score_rank(NodeId(entry.node.into()), entry.rank.into())),
            );
            candidates.sort_unstable();
            row.fill(primary);
            for (backup, score) in row[1..].iter_mut().zip(&candidates) {
                *backup = score.node().0 as u16;
            }
        }
        Ok(Self::Stored { rows, len })
    }

    /// Returns the shortlist of `partition`, primary first, or `None` if shortlists are not stored.
    #[inline]
    pub(super) fn get_row(&self, partition: u32) -> Option<&[u16]> {
        match self {
            Self::Stored { rows, len } => rows.get(partition as usize * len..)?.get(..*len),
            Self::Computed(_) => None,
        }
    }

    /// Returns the best few nodes of the shortlist of `partition` that `filter` includes, best
    /// last. The result is empty if shortlists are stored.
    pub(super) fn compute(
        &self,
        scores: &Scores,
        partition: u32,
        filter: impl NodeFilter,
    ) -> SmallVec<NodeId, 8> {
        let Self::Computed(blocks) = self else { return SmallVec::new() };
        let mut best_scores: SmallVec<Score, 8> = SmallVec::new();
        scores.domain.visit_ranks_under_cutoffs(blocks, partition, |node, rank| {
            let node = NodeId(node as u32);
            if filter.includes(node) {
                let score = scores.score_rank(node, rank);
                let index = best_scores.partition_point(|&other| other < score);
                if index < best_scores.capacity() {
                    best_scores.truncate(best_scores.capacity() - 1);
                    best_scores.insert(index, score);
                }
            }
        });
        best_scores.into_iter().rev().map(Score::node).collect()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Stored { rows, .. } => size_of_val(&**rows),
            Self::Computed(blocks) => size_of_val(&**blocks),
        }
    }
}

/// Returns each node's cutoff rank, for a ceiling at which shortlists have at least `mean_len`
/// nodes on average, or all nodes if there are fewer.
fn compute_cutoffs(scores: &Scores, total_weight: u64, mean_len: u64) -> Vec<u32> {
    let mut cutoffs = vec![0; scores.node_parameters.len()];
    let target_entry_count = mean_len.min(cutoffs.len() as u64) * u64::from(scores.count);
    let mut ceiling = (MEDIAN_UNIT_COST / total_weight.max(1)).max(1) * mean_len;
    while cutoffs.iter().copied().map(u64::from).sum::<u64>() < target_entry_count {
        ceiling = ceiling.saturating_add(ceiling / 4);
        for (node, cutoff) in NodeId::all(scores.node_parameters.len()).zip(&mut cutoffs) {
            *cutoff = find_first_rank_above(scores, node, *cutoff, ceiling);
        }
    }
    cutoffs
}
