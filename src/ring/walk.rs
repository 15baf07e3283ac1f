//! A key's order of distinct nodes.

use std::{fmt, hint::select_unpredictable, iter::FusedIterator};

use super::class::{Class, ClassCursor};
use super::{Ring, member::Member, node_set::NodeSet};
use crate::key::Key;
use crate::placement::{NodeFilter, NodeId};

/// The number of points that [`Walk::peek`] reads. With eight nodes, they include three distinct
/// nodes 99% of the time.
const PEEKED_POINT_COUNT: usize = 6;

/// Every eligible node that is not drained, once, in a key's order of preference.
///
/// Each node is the one that would own the key if those before it were removed, which makes this
/// the order to fail over in. The first four allocate nothing.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?;
/// assert_eq!(ring.walk("/logo.png").count(), 3);
///
/// // With a health checker of your own:
/// let is_up = |name: &str| name == "c";
/// assert_eq!(ring.walk("/logo.png").find(|node| is_up(node.name())).unwrap().name(), "c");
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
pub struct Walk<'a, T = ()> {
    pub(crate) class: Class<'a, T>,
    pub(crate) hash: u32,
    pub(crate) state: WalkState,
}

/// The position of a walk. It borrows nothing, so it can be stored in the struct that owns the
/// ring.
#[derive(Clone, Debug, Default)]
pub(crate) struct WalkState {
    pub(crate) cursor: ClassCursor,
    pub(crate) seen: NodeSet,
}

impl WalkState {
    /// Returns the next node that is not yet visited, not drained, and included by `filter`.
    #[inline(always)]
    pub(crate) fn next<T>(
        &mut self,
        class: Class<'_, T>,
        hash: u32,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        let seen = &self.seen;
        let is_candidate =
            move |id| !seen.contains(id) && !class.is_drained(id) && filter.includes(id);
        let id = class.find(hash, &mut self.cursor, is_candidate)?;
        self.seen.insert(id);
        Some(id)
    }
}

impl<T> Ring<T> {
    /// Every node once, in the key's order of preference.
    #[inline]
    pub fn walk(&self, key: impl Key) -> Walk<'_, T> {
        Class::from(self).walk(key)
    }
}

impl<'a, T> Class<'a, T> {
    /// As [`Ring::walk`], among the eligible nodes.
    #[inline]
    pub fn walk(self, key: impl Key) -> Walk<'a, T> {
        let (class, hash) = self.resolve_key(&key);
        Walk::new(class, hash)
    }
}

impl<'a, T> Walk<'a, T> {
    #[inline]
    pub(crate) fn new(class: Class<'a, T>, hash: u32) -> Self {
        Self { class, hash, state: WalkState::default() }
    }

    /// Returns the next `count` nodes, padded to `N` with the first, or `None` if the next
    /// [`PEEKED_POINT_COUNT`] points do not determine them. Testing all of those points without
    /// branching is faster than iterating.
    #[inline(always)]
    pub(crate) fn peek<const N: usize>(&self, count: usize) -> Option<[&'a Member<T>; N]> {
        if count > N || !self.state.seen.is_empty() || self.class.ring.has_drained_nodes {
            return None;
        }
        let candidates: [NodeId; PEEKED_POINT_COUNT] =
            self.class.get_dedicated_placement()?.peek_nodes(self.hash)?;
        let mut ids = [candidates[0]; N];
        for index in 1..count {
            let is_new =
                |id| ids[..index].iter().fold(true, |is_new, &other| is_new & (other != id));
            // Select the earliest candidate that is not in `ids` yet. `candidates[0]` is already in
            // `ids`, so it serves as the "not found" value.
            let id = candidates[index..]
                .iter()
                .rfold(candidates[0], |later, &id| select_unpredictable(is_new(id), id, later));
            if id == candidates[0] {
                return None;
            }
            ids[index] = id;
        }
        Some(std::array::from_fn(|index| self.class.ring.get_member(ids[index])))
    }
}

impl<'a, T> Iterator for Walk<'a, T> {
    type Item = &'a Member<T>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let id = self.state.next(self.class, self.hash, |_| true)?;
        Some(self.class.ring.get_member(id))
    }
}

impl<T> FusedIterator for Walk<'_, T> {}

impl<T> Clone for Walk<'_, T> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Walk<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Walk").field("hash", &self.hash).finish_non_exhaustive()
    }
}
