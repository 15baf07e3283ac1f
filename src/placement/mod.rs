//! A placement turns a key's hash into an order of distinct nodes. Everything else filters that
//! order.
//!
//! Each kind of placement has two operations: `first` returns the first node in the order, and
//! `find` returns the first node that a filter includes. Placements are immutable, and identify
//! nodes only by [`NodeId`].

pub(crate) mod any;
pub(crate) mod jump;
pub(crate) mod kind;
#[cfg(feature = "memcached")]
pub(crate) mod memcached;
pub(crate) mod partitions;
pub(crate) mod points;
pub(crate) mod rendezvous;
pub(crate) mod score;
pub(crate) mod table;

use smallvec::SmallVec;

/// The number of keys that a batch lookup processes together in each step.
pub(crate) const BATCH_LEN: usize = 64;

/// The number of values that a point of a smooth ring can draw. A key first considers only the
/// points that draw 0, which are one in this many.
pub(crate) const DRAW_VALUE_COUNT: u16 = 16;

/// A node's index in its ring's list of nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub(crate) u32);

impl NodeId {
    /// Returns the IDs of a ring with `count` nodes. [`Kind::check`](kind::Kind::check) ensures
    /// that `count` fits in a `u32`.
    #[inline]
    pub(crate) fn all(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count as u32).map(Self)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Pairs each element of `values`, which has one for each node, with the node's ID.
pub(crate) fn enumerate_nodes<V>(values: &[V]) -> impl Iterator<Item = (NodeId, &V)> + Clone {
    NodeId::all(values.len()).zip(values)
}

/// The set of nodes that a search may return.
pub(crate) trait NodeFilter: Copy {
    fn includes(self, node: NodeId) -> bool;

    /// Returns the included nodes of a ring with `count` nodes, in ascending order of ID.
    fn iter_included(self, count: usize) -> impl Iterator<Item = NodeId> + Clone {
        NodeId::all(count).filter(move |&node| self.includes(node))
    }
}

impl<F: Fn(NodeId) -> bool + Copy> NodeFilter for F {
    #[inline(always)]
    fn includes(self, node: NodeId) -> bool {
        self(node)
    }
}

/// The progress of a search through one key's order.
///
/// Given the same cursor again, `find` resumes where it stopped. That is correct as long as every
/// node that the filter excluded stays excluded.
#[derive(Clone, Debug, Default)]
pub(crate) enum Cursor {
    #[default]
    Start,
    /// The progress on a ring of points.
    Scanning(Scan),
    /// The progress on a placement that scores nodes.
    Scored(Ranking),
}

/// The progress of a scan around a ring of points.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scan {
    /// The position of the next point to examine.
    position: usize,
    /// The number of points scanned so far, over all passes around the ring.
    #[cfg_attr(not(feature = "v3"), expect(dead_code, reason = "only a smooth ring reads it"))]
    scanned_count: usize,
}

/// The state that one key's searches share on a placement that scores nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ranking {
    search_count: u32,
    /// The nodes that come next, best last.
    queue: SmallVec<NodeId, 8>,
}

impl Ranking {
    #[inline]
    fn pop_included(&mut self, filter: impl NodeFilter) -> Option<NodeId> {
        std::iter::from_fn(|| self.queue.pop()).find(|&node| filter.includes(node))
    }
}

impl Cursor {
    /// Returns the cursor's ranking, after replacing any other state with an empty one.
    #[inline]
    fn get_or_insert_ranking(&mut self) -> &mut Ranking {
        if !matches!(self, Self::Scored(_)) {
            *self = Self::Scored(Ranking::default());
        }
        let Self::Scored(ranking) = self else {
            unreachable!("the cursor was set to Scored above")
        };
        ranking
    }
}
