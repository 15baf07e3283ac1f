//! The set of nodes that one request has visited.

use crate::bits;
use crate::placement::NodeId;

const INLINE_CAPACITY: usize = 4;
/// Marks an unused inline slot. No node has this id.
const EMPTY_SLOT: NodeId = NodeId(u32::MAX);

/// A set that allocates only when it outgrows [`INLINE_CAPACITY`] nodes.
#[derive(Clone, Debug)]
pub(crate) struct NodeSet {
    /// The most recently inserted nodes, newest first.
    recent: [NodeId; INLINE_CAPACITY],
    /// A bitset of the nodes that no longer fit in `recent`.
    spilled: Vec<u64>,
}

impl NodeSet {
    #[inline]
    pub(crate) fn contains(&self, id: NodeId) -> bool {
        // Scalar comparisons, because a vector load would stall on the separate stores that wrote
        // the array.
        let [first, second, third, fourth] = self.recent;
        id == first
            || id == second
            || id == third
            || id == fourth
            || bits::is_set(&self.spilled, id.index())
    }

    #[inline]
    pub(crate) fn insert(&mut self, id: NodeId) {
        let [first, second, third, oldest] = self.recent;
        self.recent = [id, first, second, third];
        if oldest != EMPTY_SLOT {
            self.spill(oldest);
        }
    }

    /// Undoes the latest [`insert`](Self::insert).
    pub(crate) fn remove_latest(&mut self) {
        let [_, second, third, oldest] = self.recent;
        self.recent = [second, third, oldest, EMPTY_SLOT];
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = NodeId> + Clone {
        let spilled = bits::iter_set_bits_in_words(self.spilled.iter().copied())
            .map(|index| NodeId(index as u32));
        self.recent.into_iter().filter(|&id| id != EMPTY_SLOT).chain(spilled)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.recent[0] == EMPTY_SLOT && self.spilled.is_empty()
    }

    #[cold]
    fn spill(&mut self, id: NodeId) {
        let word_count = id.index() / 64 + 1;
        if self.spilled.len() < word_count {
            self.spilled.resize(word_count, 0);
        }
        bits::set(&mut self.spilled, id.index());
    }
}

impl Default for NodeSet {
    #[inline]
    fn default() -> Self {
        Self { recent: [EMPTY_SLOT; INLINE_CAPACITY], spilled: Vec::new() }
    }
}
