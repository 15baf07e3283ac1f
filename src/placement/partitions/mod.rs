//! A fixed number of partitions, each of which ranks the nodes by weighted rendezvous.
//!
//! A node's draws are not independent: they are its own permutation of the partitions. Every node
//! therefore has the same number of low draws, which evens out the shares, while each score still
//! depends on only one node and one partition.

mod fill;
mod permutation;
mod scores;
mod shortlist;

use scores::Scores;
pub(crate) use scores::find_partition;
use shortlist::Shortlists;

use super::{Cursor, NodeFilter, NodeId, table::Table};
use crate::error::BuildError;
use crate::node::Profile;

/// Returns the lowest hash of `partition`, or 2³² if `partition` equals `count`.
pub(crate) fn get_partition_start(partition: u32, count: u32) -> u64 {
    (u64::from(partition) << 32).div_ceil(count.into())
}

pub(crate) struct Partitions {
    /// Each partition's primary; empty if there are no nodes.
    primaries: Table<u16>,
    shortlists: Shortlists,
    scores: Scores,
}

impl Partitions {
    pub(super) fn new(nodes: &[&Profile], count: u32) -> Result<Self, BuildError> {
        let scores = Scores::new(nodes, count);
        let primaries = scores.compute_primaries(nodes, |_| true)?;
        let total_weight = nodes.iter().map(|node| u64::from(node.weight)).sum();
        Ok(Self {
            shortlists: Shortlists::new(&scores, &primaries, total_weight)?,
            primaries,
            scores,
        })
    }

    pub(crate) fn count(&self) -> u32 {
        self.scores.count
    }

    /// Returns each partition's first node that `filter` includes. This is far faster than one
    /// search per partition.
    pub(crate) fn compute_primaries_among(
        &self,
        nodes: &[&Profile],
        filter: impl NodeFilter,
    ) -> Result<Table<u16>, BuildError> {
        self.scores.compute_primaries(nodes, filter)
    }

    #[inline]
    pub(super) fn first(&self, hash: u32) -> Option<NodeId> {
        let partition = find_partition(hash, self.scores.count);
        self.primaries.get(partition as usize).map(|&node| NodeId(node.into()))
    }

    #[inline]
    pub(super) fn peek_nodes<const N: usize>(&self, hash: u32) -> Option<[NodeId; N]> {
        let row = self.shortlists.get_row(find_partition(hash, self.scores.count))?;
        Some(row.first_chunk()?.map(|node| NodeId(node.into())))
    }

    #[inline]
    pub(super) fn find(
        &self,
        hash: u32,
        cursor: &mut Cursor,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        // The primary is first in the order, even if it was chosen by a pin and not by its score.
        let partition = find_partition(hash, self.scores.count);
        let primary = self.primaries.get(partition as usize..)?.get(..1)?;
        let shortlist = self.shortlists.get_row(partition).unwrap_or(primary);
        let stored_node =
            shortlist.iter().map(|&node| NodeId(node.into())).find(|&id| filter.includes(id));
        stored_node.or_else(|| self.find_by_scoring(partition, cursor, filter))
    }

    /// Continues a search when no stored node of `partition` is included: first through the
    /// computed shortlist, and then by scoring every included node.
    #[cold]
    fn find_by_scoring(
        &self,
        partition: u32,
        cursor: &mut Cursor,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        let scores = &self.scores;
        let ranking = cursor.get_or_insert_ranking();
        if ranking.search_count == 0 {
            ranking.search_count = 1;
            ranking.queue = self.shortlists.compute(scores, partition, filter);
        }
        let queued_node = ranking.pop_included(filter);
        queued_node
            .or_else(|| scores.scorer.find(ranking, scores.iter_draws(partition, filter), |_| true))
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let score_bytes =
            size_of_val(&*self.scores.node_parameters) + self.scores.scorer.heap_bytes();
        size_of_val(&*self.primaries) + self.shortlists.heap_bytes() + score_bytes
    }
}
