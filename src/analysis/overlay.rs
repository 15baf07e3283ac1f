//! Reads the spans of an old and a new ring together, to compare their holders.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::ops::{Range, RangeInclusive};

use super::copies::Copies;
use super::holders::{Holders, Spans, iter_windows};
use crate::error::BuildError;
use crate::placement::{NodeId, enumerate_nodes};
use crate::ring::{Ring, class::Class, member::Member};

/// The holders of two rings, and the mapping between their nodes.
pub(super) struct Overlay<'a, T> {
    pub(super) old: Holders<'a, T>,
    pub(super) new: Holders<'a, T>,
    /// Each old node's id in the new ring, if the same machine is there under the same name.
    pub(super) successors: Vec<Option<NodeId>>,
}

impl<'a, T> Overlay<'a, T> {
    pub(super) fn new(
        old: Class<'a, T>,
        new: Class<'a, T>,
        copies: Copies,
    ) -> Result<Self, BuildError> {
        let successors = find_successors(old.ring, new.ring);
        Ok(Self { old: Holders::new(old, copies)?, new: Holders::new(new, copies)?, successors })
    }

    pub(super) fn iter_windows(&self) -> impl Iterator<Item = RangeInclusive<u32>> + use<T> {
        iter_windows(self.old.estimate_span_count().max(self.new.estimate_span_count()))
    }

    /// Calls `visit` with each range of hashes in `window` whose holders are constant in both
    /// rings, and with its old and new holders. A range may be empty. `old_spans` and `new_spans`
    /// are scratch buffers.
    #[inline]
    pub(super) fn visit_ranges(
        &self,
        window: RangeInclusive<u32>,
        [old_spans, new_spans]: &mut [Spans; 2],
        mut visit: impl FnMut(Range<u64>, &[NodeId], &[NodeId]),
    ) {
        self.old.read_spans(window.clone(), old_spans);
        self.new.read_spans(window.clone(), new_spans);
        let mut start = u64::from(*window.start());
        let mut old_index = 0;
        let mut new_index = 0;
        while let (Some(old_last_hash), Some(new_last_hash)) =
            (old_spans.last_hashes.get(old_index), new_spans.last_hashes.get(new_index))
        {
            let end = u64::from(*old_last_hash.min(new_last_hash)) + 1;
            visit(start..end, old_spans.get_nodes(old_index), new_spans.get_nodes(new_index));
            start = end;
            // Advance past each span that ends here. Which one ends is unpredictable, so do not
            // branch on it.
            old_index += usize::from(old_last_hash <= new_last_hash);
            new_index += usize::from(new_last_hash <= old_last_hash);
        }
    }
}

/// Maps each old node to the new node of the same name. A node whose address changed is assumed to
/// be the same machine, unless an address passed from one name to another: then the keys of both
/// names are on a different machine, and neither has a successor.
fn find_successors<T>(old: &Ring<T>, new: &Ring<T>) -> Vec<Option<NodeId>> {
    let normalize_addr = |node: &Member<T>| match node.addr().parse::<SocketAddr>() {
        Ok(addr) => addr.to_string(),
        Err(_) => node.addr().to_ascii_lowercase(),
    };
    let new_ids_by_name: HashMap<_, _> =
        enumerate_nodes(new.nodes()).map(|(id, node)| (node.name(), id)).collect();
    let mut addr_sets = None;
    let find_successor = |old_node: &Member<T>| {
        let id = *new_ids_by_name.get(old_node.name())?;
        let new_node = new.get_member(id);
        if old_node.addr() == new_node.addr()
            || normalize_addr(old_node) == normalize_addr(new_node)
        {
            return Some(id);
        }
        let collect_addrs =
            |ring: &Ring<T>| ring.nodes().iter().map(normalize_addr).collect::<HashSet<_>>();
        let [old_addrs, new_addrs] = addr_sets.get_or_insert_with(|| [old, new].map(collect_addrs));
        let is_addr_reassigned = old_addrs.contains(&normalize_addr(new_node))
            || new_addrs.contains(&normalize_addr(old_node));
        if is_addr_reassigned { None } else { Some(id) }
    };
    old.nodes().iter().map(find_successor).collect()
}
