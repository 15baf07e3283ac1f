//! Builds a ring incrementally from an old ring that has most of the same points.
//!
//! Only the changed nodes' points are generated. A slot that contains none of them is copied, with
//! its node IDs renumbered. Every other slot is unpacked, edited and packed again.

use std::{any::Any, ops::Range};

use super::chain::Chain;
use super::index::{get_slot, get_slot_start};
use super::layout::{Layout, Packing, Point};
use super::sort::{self, Source};
use super::store::{AnyStore, Shape, Store, with_store};
use super::v1::PointV1;
use super::{Points, count_points};
use crate::bits;
use crate::error::BuildError;
use crate::placement::{NodeId, enumerate_nodes};

/// The placeholder for the new ID of a node that has been removed.
const REMOVED_ID: NodeId = NodeId(u32::MAX);

impl Points {
    /// Returns the ring of `chains`, or `None` if so many points differ that a full build is
    /// faster. `old_ids` has each new node's ID in `self`, or `None` for a node that is not in
    /// `self`.
    pub(in crate::placement) fn merge(
        &self,
        packing: Packing,
        chains: Box<[Chain]>,
        old_ids: &[Option<NodeId>],
    ) -> Result<Option<Self>, BuildError> {
        // A reweighted node counts as removed and added.
        let mut new_ids = vec![REMOVED_ID; self.chains.len()];
        let mut added_chains = Vec::new();
        for ((id, &chain), &old_id) in enumerate_nodes(&chains).zip(old_ids) {
            match old_id.filter(|old_id| self.chains.get(old_id.index()) == Some(&chain)) {
                Some(old_id) => new_ids[old_id.index()] = id,
                None => added_chains.push((id, chain)),
            }
        }
        let removed_chains = self.chains.iter().zip(&new_ids).filter(|&(_, &id)| id == REMOVED_ID);
        let removed_chains = removed_chains.map(|(&chain, _)| chain);
        let changed_chains = added_chains.iter().map(|&(_, chain)| chain).chain(removed_chains);
        let len = count_points(chains.iter().copied());
        if count_points(changed_chains.clone()) > len / 2 || len == 0 || !self.is_chained {
            return Ok(None);
        }

        let added_points = generate_sorted_points(&added_chains)?;
        let shape = Shape::new(packing, len, chains.len());
        let mut merger = Merger {
            old: &self.store,
            new: AnyStore::zeroed(shape, len)?,
            written_count: 0,
            new_ids: &new_ids,
            shift: IdShift::detect(&new_ids),
            added_points: &added_points,
            old_points: Vec::new(),
            merged_points: Vec::new(),
        };
        let slot_count = 1 << self.store.index().slot_bits;
        if shape == self.shape && count_points(changed_chains.clone()) < slot_count {
            let mut next_slot = 0;
            for slot in find_occupied_slots(changed_chains, self.store.index().slot_bits) {
                merger.copy_slots(next_slot..slot);
                merger.merge_slots(slot..slot + 1);
                next_slot = slot + 1;
            }
            merger.copy_slots(next_slot..slot_count);
        } else {
            self.store.windows().for_each(|slots| merger.merge_slots(slots));
        }
        merger.new.seal();
        Ok(Some(Self { store: merger.new, shape, chains, is_chained: true }))
    }
}

fn generate_sorted_points(chains: &[(NodeId, Chain)]) -> Result<Vec<Point>, BuildError> {
    let len = count_points(chains.iter().map(|&(_, chain)| chain));
    let mut store = Store::<PointV1>::zeroed(len, 0)?;
    let mut points = Vec::new();
    let bytes = len as u64 * size_of::<Point>() as u64;
    points.try_reserve_exact(len).map_err(|_| BuildError::OutOfMemory { bytes })?;
    sort::fill(&mut store, chains.iter().copied(), |_| ());
    store.read(0..1, &mut points);
    Ok(points)
}

/// Returns the slots that contain a point of any of `chains`, in ascending order.
fn find_occupied_slots(
    chains: impl Iterator<Item = Chain>,
    slot_bits: u32,
) -> impl Iterator<Item = usize> {
    let mut words = vec![0u64; (1usize << slot_bits).div_ceil(64)];
    for chain in chains {
        chain.for_each(|hash| bits::set(&mut words, get_slot(hash, slot_bits)));
    }
    bits::iter_set_bits_in_words(words.into_iter())
}

/// The common renumbering, when nodes are added or removed at one index: every ID from `first_id`
/// on changes by `delta`. Unlike a table lookup, this compiles to vector instructions.
#[derive(Clone, Copy)]
struct IdShift {
    first_id: i32,
    delta: i32,
}

impl IdShift {
    /// Returns the shift that is equivalent to `new_ids`, if there is one.
    fn detect(new_ids: &[NodeId]) -> Option<Self> {
        let kept_ids = (0..i32::try_from(new_ids.len()).ok()?)
            .zip(new_ids)
            .filter(|&(_, &id)| id != REMOVED_ID);
        let mut deltas = kept_ids
            .map(|(old_id, new_id)| (old_id, (new_id.0 as i32).wrapping_sub(old_id)))
            .skip_while(|&(_, delta)| delta == 0);
        let (first_id, delta) = deltas.next().unwrap_or_default();
        deltas.all(|(_, other_delta)| other_delta == delta).then_some(Self { first_id, delta })
    }
}

/// Reads the old ring's slots in order, and writes the new ring.
struct Merger<'a> {
    old: &'a AnyStore,
    new: AnyStore,
    /// The number of points written to `new` so far.
    written_count: usize,
    /// Each node's new ID, indexed by its old ID. Nodes keep their relative order from ring to
    /// ring, so renumbering keeps points sorted.
    new_ids: &'a [NodeId],
    shift: Option<IdShift>,
    /// The added points that have not been written yet, in ascending order.
    added_points: &'a [Point],
    /// Scratch buffers for `merge_slots`, kept to reuse their allocations.
    old_points: Vec<Point>,
    merged_points: Vec<Point>,
}

impl Merger<'_> {
    /// Writes the points of `slots`, without the removed points and with the added ones.
    fn merge_slots(&mut self, slots: Range<usize>) {
        let Self { old_points, merged_points, .. } = self;
        self.old.read(slots.clone(), old_points);
        // The slot after the last would start at 2³², which wraps to 0.
        let last_hash = get_slot_start(slots.end, self.old.index().slot_bits).wrapping_sub(1);
        let added_count =
            self.added_points.iter().take_while(|point| point.hash() <= last_hash).count();
        let (mut added_points, later_points) = self.added_points.split_at(added_count);
        self.added_points = later_points;

        merged_points.clear();
        for point in old_points.iter() {
            let point = Point::new(point.hash(), self.new_ids[point.node().index()]);
            if point.node() == REMOVED_ID {
                continue;
            }
            while let [first, rest @ ..] = added_points
                && *first < point
            {
                merged_points.push(*first);
                added_points = rest;
            }
            merged_points.push(point);
        }
        merged_points.extend_from_slice(added_points);
        self.new.write(self.written_count, merged_points);
        self.written_count += merged_points.len();
    }

    /// Copies the points of `slots`. Both rings must have the same shape, and `slots` must contain
    /// no added or removed point.
    fn copy_slots(&mut self, slots: Range<usize>) {
        let position = self.written_count;
        self.written_count += with_store!(&mut self.new, new => {
            let old = with_store!(self.old, old => old as &dyn Any).downcast_ref();
            let old = old.expect("rings with the same shape have the same layout");
            copy_points(old, slots, new, position, self.new_ids, self.shift)
        });
    }
}

/// Copies the points of `slots` from `old` to `position` in `new`, renumbers their nodes and
/// updates the index. Returns the number of points copied.
fn copy_points<L: Layout>(
    old: &Store<L>,
    slots: Range<usize>,
    new: &mut Store<L>,
    position: usize,
    new_ids: &[NodeId],
    shift: Option<IdShift>,
) -> usize {
    let source = old.index.positions(slots.clone());
    let slot_bits = old.index.slot_bits;
    let destination = position..position + source.len();
    let (heads, tails) = (&mut new.heads[destination.clone()], &mut new.tails[destination]);
    heads.copy_from_slice(&old.heads[source.clone()]);
    tails.copy_from_slice(&old.tails[source.clone()]);
    match shift {
        Some(IdShift { delta: 0, .. }) => {}
        Some(IdShift { first_id, delta }) if size_of::<L::Tail>() > 0 => {
            renumber_nodes::<L>(heads, tails, slot_bits, |NodeId(id)| {
                NodeId(id.wrapping_add_signed(if id as i32 >= first_id { delta } else { 0 }))
            })
        }
        _ => renumber_nodes::<L>(heads, tails, slot_bits, |id| new_ids[id.index()]),
    }

    let ends = slots.start + 1..slots.end + 1;
    // The points may move in either direction, so the offset is modulo 2³².
    let offset = position.wrapping_sub(source.start) as u32;
    for (end, old_end) in new.index.starts[ends.clone()].iter_mut().zip(&old.index.starts[ends]) {
        *end = old_end.wrapping_add(offset);
    }
    source.len()
}

#[inline]
fn renumber_nodes<L: Layout>(
    heads: &mut [L::Head],
    tails: &mut [L::Tail],
    slot_bits: u32,
    get_new_id: impl Fn(NodeId) -> NodeId,
) {
    for (head, tail) in heads.iter_mut().zip(tails) {
        let packed = (*head, *tail);
        let point = Point::new(
            L::unpack_hash(packed, 0, slot_bits),
            get_new_id(L::unpack_node(packed, slot_bits)),
        );
        (*head, *tail) = L::pack(point, slot_bits);
    }
}
