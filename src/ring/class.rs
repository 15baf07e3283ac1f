//! A view of the nodes of a ring that are eligible for a request. Every lookup goes through a
//! [`Class`] to reach a placement.

use std::fmt;

use super::batch::prefetch_in_batches;
use super::eligibility::Eligibility;
use super::{Ring, member::Member, membership::Peers, needs::Needs};
use super::{classes::Classes, mask::Mask};
use super::{domains::Spread, tiers::TierList};
use crate::key::Key;
use crate::placement::{Cursor, NodeFilter, NodeId, any::Placement};

/// The number of points that a filtered lookup tests at once, without branching.
const LOOKAHEAD_POINT_COUNT: usize = 4;

/// The nodes of a [`Ring`] that have some capabilities, from [`Ring::class`].
///
/// Lookups return exactly what a ring built from those nodes alone would return, but a class is
/// only a view: any combination of capabilities works without being declared, and takes no memory
/// of its own. With [tiers](Needs::with_tiers), a key's order is its order in the first tier, then
/// among the remaining nodes of the second, and so on.
///
/// ```
/// use compact_ketama::{Kind, Needs, Node, Ring};
///
/// let eu = ["a", "b"].map(|name| Node::new(name).with_capabilities(["eu"]));
/// let everywhere = Ring::new(Kind::V1, eu.iter().cloned().chain([Node::new("c")]))?;
/// let dedicated = Ring::new(Kind::V1, eu)?;
///
/// let class = everywhere.class(&Needs::new(["eu"]));
/// assert!(class.walk("/a").map(|n| n.name()).eq(dedicated.walk("/a").map(|n| n.name())));
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
pub struct Class<'a, T = ()> {
    pub(crate) ring: &'a Ring<T>,
    pub(crate) eligibility: Eligibility,
}

/// The position of a search through one key's node order in a [`Class`]. See [`Cursor`].
#[derive(Clone, Debug, Default)]
pub(crate) struct ClassCursor {
    tier_index: u8,
    within_tier: Cursor,
}

impl<T> Ring<T> {
    /// The node that a key belongs to, whatever its health; `None` if there is none.
    ///
    /// Like every lookup, this skips [drained](crate::Node::with_drained) nodes.
    #[inline(always)]
    pub fn owner(&self, key: impl Key) -> Option<&Member<T>> {
        Class::from(self).owner(key)
    }

    /// The [`owner`](Self::owner) of each key, in order.
    ///
    /// It reads a few dozen keys ahead, so that their cache misses overlap. On a ring too large for
    /// the cache, that is much faster than one lookup after another.
    ///
    /// ```
    /// use compact_ketama::{Kind, Node, Ring};
    ///
    /// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
    /// let owners: Vec<_> = ring.owner_of_each(["/1", "/2"]).flatten().collect();
    /// assert_eq!(owners[1].name(), ring.owner("/2").unwrap().name());
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    #[inline]
    pub fn owner_of_each<K: Key>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Iterator<Item = Option<&Member<T>>> {
        Class::from(self).owner_of_each(keys)
    }

    /// The nodes that have all the capabilities in `needs`, as a view that behaves like a ring.
    #[inline]
    pub fn class(&self, needs: &Needs) -> Class<'_, T> {
        Class { ring: self, eligibility: self.classes().resolve_needs(needs) }
    }
}

impl<'a, T> Class<'a, T> {
    /// As [`Ring::owner`], among the eligible nodes.
    #[inline(always)]
    pub fn owner(self, key: impl Key) -> Option<&'a Member<T>> {
        self.find_owner(key.position(self.ring.scheme.hasher)?)
    }

    /// As [`Ring::owner_of_each`], among the eligible nodes.
    #[inline]
    pub fn owner_of_each<K: Key>(
        self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Iterator<Item = Option<&'a Member<T>>> {
        let hashes = keys.into_iter().map(move |key| key.position(self.ring.scheme.hasher));
        let prefetch =
            move |hashes: &[Option<u32>]| self.prefetch(hashes.iter().flatten().copied());
        prefetch_in_batches(hashes, prefetch).map(move |hash| self.find_owner(hash?))
    }

    /// The eligible nodes, drained ones included, in the order of [`Ring::nodes`].
    pub fn nodes(self) -> impl Iterator<Item = &'a Member<T>> + Clone {
        self.iter_ids().map(|id| self.ring.get_member(id))
    }

    /// Returns the class to search and the key's hash. If `key` is a hash made by a different
    /// hasher, the returned class has no eligible nodes.
    #[inline(always)]
    pub(crate) fn resolve_key(self, key: &impl Key) -> (Self, u32) {
        match key.position(self.ring.scheme.hasher) {
            Some(hash) => (self, hash),
            None => (Self { eligibility: Eligibility::FOREIGN_HASH, ..self }, 0),
        }
    }

    #[inline(always)]
    pub(crate) fn find_owner(self, hash: u32) -> Option<&'a Member<T>> {
        self.find_owner_id(hash).map(|id| self.ring.get_member(id))
    }

    /// The first eligible node that is not drained.
    #[inline(always)]
    pub(crate) fn find_owner_id(self, hash: u32) -> Option<NodeId> {
        let id = self.first(hash)?;
        if self.is_drained(id) { self.find_first_undrained(hash) } else { Some(id) }
    }

    /// The first eligible node, drained or not.
    #[inline(always)]
    pub(crate) fn first(self, hash: u32) -> Option<NodeId> {
        match self.eligibility.untiered_mask() {
            Some(0) => self.ring.placement.first(hash),
            Some(mask) => Self::find_first_with_mask(self.ring, mask, hash),
            None => {
                let (required_mask, tiers) = self.eligibility.as_tiered()?;
                Self::find_first_in_tiers(self.ring, required_mask, tiers, hash)
            }
        }
    }

    #[inline(always)]
    fn find_first_undrained(self, hash: u32) -> Option<NodeId> {
        #[inline(never)]
        fn search<T>(class: Class<'_, T>, hash: u32) -> Option<NodeId> {
            class.find(hash, &mut ClassCursor::default(), |id| !class.is_drained(id))
        }
        // Rebuild the class from its fields, so that it is spilled to the stack only on this path.
        search(Self { ring: self.ring, eligibility: self.eligibility }, hash)
    }

    // The next four functions take the fields of a class as separate arguments. Passing the struct
    // would spill it to the stack even on paths that do not call them.

    /// Returns the first node that has the capabilities in `required_mask`.
    #[inline(always)]
    fn find_first_with_mask(ring: &'a Ring<T>, required_mask: Mask, hash: u32) -> Option<NodeId> {
        let class = Self { ring, eligibility: Eligibility::from_mask(required_mask) };
        match class.get_dedicated_placement() {
            Some(placement) => placement.first(hash),
            None => Self::find_first_on_shared_ring(ring, required_mask, hash),
        }
    }

    #[inline(never)]
    fn find_first_in_tiers(
        ring: &'a Ring<T>,
        required_mask: Mask,
        tiers: TierList,
        hash: u32,
    ) -> Option<NodeId> {
        tiers.iter().find_map(|mask| Self::find_first_with_mask(ring, required_mask | mask, hash))
    }

    /// As [`Self::find_first_with_mask`], on a placement that also contains ineligible nodes. It
    /// tests the next [`LOOKAHEAD_POINT_COUNT`] points before it falls back to a search.
    #[inline]
    fn find_first_on_shared_ring(
        ring: &'a Ring<T>,
        required_mask: Mask,
        hash: u32,
    ) -> Option<NodeId> {
        let class = Self { ring, eligibility: Eligibility::from_mask(required_mask) };
        if let Some(candidates) = class.placement().peek_nodes::<LOOKAHEAD_POINT_COUNT>(hash) {
            // Bit i of `eligible_bits` is set if `candidates[i]` is eligible. If none is,
            // `trailing_zeros` returns 32, which is out of bounds.
            let push_bit = |bits: u32, &id: &NodeId| {
                bits << 1 | u32::from(ring.classes().has_capabilities(id, required_mask))
            };
            let eligible_bits = candidates.iter().rfold(0, push_bit);
            if let Some(&id) = candidates.get(eligible_bits.trailing_zeros() as usize) {
                return Some(id);
            }
        }
        Self::find_first_by_search(ring, required_mask, hash)
    }

    #[inline(never)]
    fn find_first_by_search(ring: &'a Ring<T>, required_mask: Mask, hash: u32) -> Option<NodeId> {
        let class = Self { ring, eligibility: Eligibility::from_mask(required_mask) };
        class.find(hash, &mut ClassCursor::default(), |_| true)
    }

    /// The next eligible node that `filter` includes, drained or not. See [`Cursor`].
    #[inline(always)]
    pub(crate) fn find(
        self,
        hash: u32,
        cursor: &mut ClassCursor,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        if self.eligibility.as_tiered().is_some() {
            return self.find_in_tiers(hash, cursor, &|id| filter.includes(id));
        }
        self.placement().find(hash, &mut cursor.within_tier, self.restrict_filter(filter)?)
    }

    /// Searches each tier in turn. A node that is in several tiers needs no special handling:
    /// `filter` either accepts it in the first of them, or rejects it in all of them.
    #[inline(never)]
    fn find_in_tiers(
        self,
        hash: u32,
        cursor: &mut ClassCursor,
        filter: &dyn Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        while usize::from(cursor.tier_index) < self.count_tiers() {
            let tier = self.get_tier(cursor.tier_index.into());
            let found_id =
                tier.placement().find(hash, &mut cursor.within_tier, tier.restrict_filter(filter)?);
            if found_id.is_some() {
                return found_id;
            }
            *cursor = ClassCursor { tier_index: cursor.tier_index + 1, within_tier: Cursor::Start };
        }
        None
    }

    /// Whether the node is eligible, drained or not.
    pub(crate) fn contains(self, id: NodeId) -> bool {
        self.iter_words()
            .nth(id.index() / 64)
            .is_some_and(|word| word >> (id.index() % 64) & 1 == 1)
    }

    /// Returns the number of tiers, which is 1 for a class without tiers.
    #[inline(always)]
    pub(crate) fn count_tiers(self) -> usize {
        self.eligibility.as_tiered().map_or(1, |(_, tiers)| tiers.iter().count())
    }

    /// The eligible nodes that have one tier's capabilities, as a class with no tiers.
    #[inline(always)]
    pub(crate) fn get_tier(self, index: usize) -> Self {
        let Some((required_mask, tiers)) = self.eligibility.as_tiered() else { return self };
        let eligibility = match tiers.iter().nth(index) {
            Some(mask) => Eligibility::from_mask(required_mask | mask),
            None => Eligibility::NONE,
        };
        Self { eligibility, ..self }
    }

    /// The index of the first tier that an eligible node is in.
    pub(crate) fn find_tier(self, id: NodeId) -> usize {
        let Some((_, tiers)) = self.eligibility.as_tiered() else { return 0 };
        tiers.find_tier(self.ring.classes().get_mask(id)).unwrap_or(0)
    }

    /// Returns the tier that owns the keys: the first one with a node that is not drained.
    pub(crate) fn get_owning_tier(self) -> Self {
        let mut tiers = (0..self.count_tiers()).map(|index| self.get_tier(index));
        tiers.find(|tier| tier.iter_serving_ids().next().is_some()).unwrap_or(self.get_tier(0))
    }

    /// The eligible nodes among those that `filter` includes; `None` if no node is eligible.
    /// The class must have no tiers.
    #[inline(always)]
    pub(crate) fn restrict_filter<F: NodeFilter>(
        self,
        filter: F,
    ) -> Option<impl NodeFilter + use<'a, T, F>> {
        Some(ClassFilter {
            classes: self.ring.classes(),
            required_mask: self.eligibility.required_mask()?,
            filter,
        })
    }

    #[inline(always)]
    pub(crate) fn is_drained(self, id: NodeId) -> bool {
        self.ring.has_drained_nodes && self.ring.get_member(id).profile.is_drained
    }

    /// The smallest placement that contains all eligible nodes.
    #[inline(always)]
    pub(crate) fn placement(self) -> &'a Placement {
        self.get_capability_ring().unwrap_or(&self.ring.placement)
    }

    /// Returns the ring of the rarest required capability, if one was built. That capability is the
    /// mask's lowest bit.
    #[inline(always)]
    fn get_capability_ring(self) -> Option<&'a Placement> {
        let mask = self.eligibility.untiered_mask()?;
        self.ring.capability_rings.get(mask.trailing_zeros() as usize)
    }

    /// A placement of the eligible nodes and no others, if there is one.
    #[inline(always)]
    pub(crate) fn get_dedicated_placement(self) -> Option<&'a Placement> {
        match self.eligibility.untiered_mask()? {
            0 => Some(&self.ring.placement),
            mask => self.get_capability_ring().filter(|_| mask.is_power_of_two()),
        }
    }

    /// Prefetches the memory that lookups of `hashes` will read.
    #[inline]
    pub(crate) fn prefetch(self, hashes: impl Iterator<Item = u32>) {
        if let Some(points) = self.placement().as_points() {
            points.prefetch(hashes);
        }
    }

    /// Yields the bitset of eligible nodes, 64 nodes in each word.
    pub(crate) fn iter_words(self) -> impl Iterator<Item = u64> + Clone + use<'a, T> {
        let classes = self.ring.classes();
        let node_count = self.ring.nodes().len();
        let get_tier_word = move |tier, word_index| {
            let mask = self.get_tier(tier).eligibility.required_mask();
            mask.map_or(0, |mask| classes.get_word(mask, word_index, node_count))
        };
        (0..node_count.div_ceil(64)).map(move |word_index| {
            (0..self.count_tiers()).fold(0, |word, tier| word | get_tier_word(tier, word_index))
        })
    }

    pub(crate) fn iter_ids(self) -> impl Iterator<Item = NodeId> + Clone + use<'a, T> {
        crate::bits::iter_set_bits_in_words(self.iter_words()).map(|index| NodeId(index as u32))
    }

    /// The eligible nodes that are not drained.
    pub(crate) fn iter_serving_ids(self) -> impl Iterator<Item = NodeId> + Clone + use<'a, T> {
        self.iter_ids().filter(move |&id| !self.is_drained(id))
    }

    /// The nodes that outlier detection compares a failing node with.
    #[inline(always)]
    pub(crate) fn get_peers(self) -> Peers<'a> {
        let required_mask = self.eligibility.required_mask().unwrap_or(0);
        Peers { membership: &self.ring.membership, required: required_mask }
    }

    /// Returns an upper bound on the number of replicas that can be in distinct failure domains.
    #[inline]
    pub(crate) fn count_domains(self, spread: Spread) -> usize {
        self.eligibility
            .required_mask()
            .map_or(0, |required_mask| self.ring.classes().count_domains(required_mask, spread))
    }
}

/// Restricts `filter` to the nodes that have the capabilities in `required_mask`.
#[derive(Clone, Copy)]
struct ClassFilter<'a, F> {
    classes: &'a Classes,
    required_mask: Mask,
    filter: F,
}

impl<F: NodeFilter> NodeFilter for ClassFilter<'_, F> {
    #[inline(always)]
    fn includes(self, node: NodeId) -> bool {
        self.classes.has_capabilities(node, self.required_mask) && self.filter.includes(node)
    }

    fn iter_included(self, node_count: usize) -> impl Iterator<Item = NodeId> + Clone {
        self.classes
            .iter_nodes(self.required_mask, node_count)
            .filter(move |&node| self.filter.includes(node))
    }
}

impl<'a, T> From<&'a Ring<T>> for Class<'a, T> {
    /// All of the ring's nodes.
    #[inline]
    fn from(ring: &'a Ring<T>) -> Self {
        Self { ring, eligibility: Eligibility::ALL }
    }
}

impl<T> Clone for Class<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Class<'_, T> {}

impl<T> fmt::Debug for Class<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Class").field("nodes", &self.iter_ids().count()).finish_non_exhaustive()
    }
}
