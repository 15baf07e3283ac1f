//! Finds the nodes that hold each range of hashes. The hash space is read one window at a time, so
//! that memory use stays constant.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::copies::Copies;
use crate::error::BuildError;
use crate::placement::partitions::{find_partition, get_partition_start};
use crate::placement::points::{Points, layout::Point};
use crate::placement::{NodeId, any::Placement, table::Table};
use crate::ring::{class::Class, walk::Walk};

/// The size of the 32-bit hash space.
pub(super) const HASH_COUNT: f64 = (1u64 << 32) as f64;

const SPANS_PER_WINDOW: usize = 2048;

/// Splits the hash space into a power-of-two number of equal windows, sized for a ring with
/// `span_count` spans.
pub(super) fn iter_windows(span_count: usize) -> impl Iterator<Item = RangeInclusive<u32>> {
    let index_bits = (span_count / SPANS_PER_WINDOW).max(1).ilog2();
    let window_len = 1u64 << (32 - index_bits);
    (0..1u64 << index_bits).map(move |index| {
        let start = index * window_len;
        start as u32..=(start + window_len - 1) as u32
    })
}

/// Returns the total weight of the nodes of `class` that are not drained.
pub(super) fn sum_serving_weight<T>(class: Class<'_, T>) -> u64 {
    class.iter_serving_ids().map(|id| u64::from(class.ring.get_member(id).weight())).sum()
}

/// The spans that make up a window. A span is a run of hashes that the same nodes hold.
#[derive(Default)]
pub(super) struct Spans {
    /// Each span's last hash. A point that lost a tie gives an empty span.
    pub(super) last_hashes: Vec<u32>,
    /// The holders of all spans, concatenated: `copy_count` entries for each span.
    nodes: Vec<NodeId>,
    copy_count: usize,
    /// On a ring of points, the window's points that belong to the class.
    pub(super) points: Vec<Point>,
}

impl Spans {
    #[inline]
    pub(super) fn get_nodes(&self, span_index: usize) -> &[NodeId] {
        &self.nodes[span_index * self.copy_count..][..self.copy_count]
    }
}

/// The nodes of a class that hold keys' copies.
pub(super) struct Holders<'a, T> {
    pub(super) class: Class<'a, T>,
    /// The number of copies of each key, capped at the number of serving nodes.
    pub(super) copy_count: usize,
    copies: Copies,
    /// Whether the serving nodes cover at least `copy_count` distinct failure domains.
    has_enough_domains: bool,
    /// Each node's failure domain. Without a spread, every node is its own domain.
    domain_ids: Vec<u64>,
    is_serving: Vec<bool>,
    /// The owner of each partition among the serving nodes. It is set only for a single copy on a
    /// partition ring where some nodes are not serving.
    primary_table: Option<Table<u16>>,
}

impl<'a, T> Holders<'a, T> {
    pub(super) fn new(class: Class<'a, T>, copies: Copies) -> Result<Self, BuildError> {
        let members = class.ring.nodes();
        let mut is_serving = vec![false; members.len()];
        for id in class.iter_serving_ids() {
            is_serving[id.index()] = true;
        }
        let get_domain = |id: NodeId| match copies.spread {
            Some(spread) => class.ring.classes().get_domain_id(id, spread),
            None => id.0.into(),
        };
        let domain_ids: Vec<_> = NodeId::all(members.len()).map(get_domain).collect();
        let serving_count = class.iter_serving_ids().count();
        let copy_count = copies.count.min(serving_count);
        let serving_domains: HashSet<_> =
            class.iter_serving_ids().map(|id| domain_ids[id.index()]).collect();
        let has_enough_domains = serving_domains.len() >= copy_count;

        let primary_table = match &class.ring.placement {
            Placement::Partitions(partitions)
                if copy_count == 1 && serving_count < members.len() =>
            {
                let nodes: Vec<_> = members.iter().map(|member| &member.profile).collect();
                Some(
                    partitions
                        .compute_primaries_among(&nodes, |id: NodeId| is_serving[id.index()])?,
                )
            }
            Placement::Partitions(_) | Placement::Points(_) | Placement::Rendezvous(_) => None,
        };
        Ok(Self {
            class,
            copy_count,
            copies,
            has_enough_domains,
            domain_ids,
            is_serving,
            primary_table,
        })
    }

    /// Returns the approximate number of spans in the whole hash space.
    pub(super) fn estimate_span_count(&self) -> usize {
        match self.class.placement() {
            Placement::Points(points) => points.len(),
            Placement::Partitions(partitions) => partitions.count() as usize,
            Placement::Rendezvous(_) => 0,
        }
    }

    /// Sets `nodes` to the holders of `hash`, as [`Replicas`](crate::Replicas) chooses them.
    pub(super) fn find_holders(&self, hash: u32, nodes: &mut [NodeId]) {
        if let [owner] = nodes {
            *owner = self.class.find_owner_id(hash).unwrap_or_default();
            return;
        }
        let mut replicas = Walk::new(self.class, hash).replicas(self.copy_count);
        if let Some(spread) = self.copies.spread {
            replicas = replicas.spread(spread);
        }
        let chosen_members = replicas.best_effort();
        for (node, &member) in nodes.iter_mut().zip(chosen_members.iter()) {
            *node = NodeId(self.class.ring.nodes().element_offset(member).unwrap_or(0) as u32);
        }
    }

    /// Replaces `spans` with the spans of `window`. A rendezvous ring has no spans, and must be
    /// sampled instead.
    pub(super) fn read_spans(&self, window: RangeInclusive<u32>, spans: &mut Spans) {
        spans.copy_count = self.copy_count;
        spans.last_hashes.clear();
        spans.points.clear();
        match self.class.placement() {
            _ if self.copy_count == 0 => spans.last_hashes.push(*window.end()),
            Placement::Points(points) => self.read_point_spans(points, window, spans),
            Placement::Partitions(partitions) => {
                self.read_partition_spans(partitions.count(), window, spans)
            }
            Placement::Rendezvous(_) => {
                unreachable!("a rendezvous ring has no spans and must be sampled")
            }
        }
    }

    fn read_partition_spans(
        &self,
        partition_count: u32,
        window: RangeInclusive<u32>,
        spans: &mut Spans,
    ) {
        let partitions = find_partition(*window.start(), partition_count)
            ..=find_partition(*window.end(), partition_count);
        let get_last_hash = |partition| {
            ((get_partition_start(partition + 1, partition_count) - 1) as u32).min(*window.end())
        };
        spans.last_hashes.extend(partitions.map(get_last_hash));
        spans.nodes.resize(spans.last_hashes.len() * self.copy_count, NodeId::default());
        for (&last_hash, nodes) in
            spans.last_hashes.iter().zip(spans.nodes.chunks_mut(self.copy_count))
        {
            match &self.primary_table {
                Some(table) => {
                    nodes[0] =
                        NodeId(table[find_partition(last_hash, partition_count) as usize].into())
                }
                None => self.find_holders(last_hash, nodes),
            }
        }
    }

    /// Looks up the holders of the last span only, and derives the rest backwards: a span's holders
    /// are its own point's node, followed by the next span's holders outside that node's failure
    /// domain. The derivation is invalid if some copies must share a zone or host, so then every
    /// span is looked up.
    fn read_point_spans(&self, points: &Points, window: RangeInclusive<u32>, spans: &mut Spans) {
        let last_hash = *window.end();
        let copy_count = self.copy_count;
        points.read(window, &mut spans.points);
        if self.class.get_dedicated_placement().is_none() || self.class.ring.has_drained_nodes {
            spans.points.retain(|point| self.is_serving[point.node().index()]);
        }
        let points =
            &spans.points[..spans.points.partition_point(|point| point.hash() < last_hash)];
        spans.last_hashes.extend(points.iter().map(|point| point.hash()).chain([last_hash]));
        spans.nodes.resize(spans.last_hashes.len() * copy_count, NodeId::default());
        self.find_holders(last_hash, &mut spans.nodes[points.len() * copy_count..]);
        if copy_count == 1 {
            for (node, point) in spans.nodes.iter_mut().zip(points) {
                *node = point.node();
            }
            return;
        }

        for (span_index, point) in points.iter().enumerate().rev() {
            let (nodes, next_nodes) =
                spans.nodes[span_index * copy_count..].split_at_mut(copy_count);
            if !self.has_enough_domains {
                self.find_holders(point.hash(), nodes);
                continue;
            }
            let domain_id = self.domain_ids[point.node().index()];
            // The holders in `next_nodes` are in distinct domains, so at most one is skipped.
            // The skip is added to `source_index` to keep the loop free of branches.
            let mut source_index = 0;
            nodes[0] = point.node();
            for node in &mut nodes[1..] {
                source_index +=
                    usize::from(self.domain_ids[next_nodes[source_index].index()] == domain_id);
                *node = next_nodes[source_index];
                source_index += 1;
            }
        }
    }
}
