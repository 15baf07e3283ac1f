//! A ring's sorted points and their index, in any layout.

use std::hint::black_box;
use std::ops::Range;

#[cfg(feature = "v3")]
use super::fine_index::FineIndex;
use super::index::{Index, choose_slot_bits, get_slot, get_slot_start};
use super::layout::{Layout, Packed, Packing, Point};
#[cfg(feature = "v3")]
use super::planes::Planes;
use super::v1::PointV1;
#[cfg(feature = "v2")]
use super::v2::PointV2;
use crate::error::BuildError;
use crate::placement::{
    BATCH_LEN, NodeId,
    table::{self, Table},
};

pub(super) struct Store<L: Layout> {
    pub(super) heads: Table<L::Head>,
    pub(super) tails: Table<L::Tail>,
    pub(super) index: Index,
    #[cfg(feature = "v3")]
    pub(super) fine_index: FineIndex,
}

/// A [`Store`] whose layout is chosen at run time.
pub(super) enum AnyStore {
    V1(Store<PointV1>),
    #[cfg(feature = "v2")]
    V2(Store<PointV2>),
    #[cfg(feature = "v3")]
    ThreeBytes(Store<Planes<u8>>),
    #[cfg(feature = "v3")]
    FourBytes(Store<Planes<u16>>),
    #[cfg(feature = "v3")]
    Smooth(Store<Planes<super::low_bits::LowBits>>),
}

/// Binds `$store` to the typed [`Store`] inside `$any`, and evaluates `$value`.
macro_rules! with_store {
    ($any:expr, $store:ident => $value:expr) => {
        match $any {
            AnyStore::V1($store) => $value,
            #[cfg(feature = "v2")]
            AnyStore::V2($store) => $value,
            #[cfg(feature = "v3")]
            AnyStore::ThreeBytes($store) => $value,
            #[cfg(feature = "v3")]
            AnyStore::FourBytes($store) => $value,
            #[cfg(feature = "v3")]
            AnyStore::Smooth($store) => $value,
        }
    };
}
pub(super) use with_store;

/// The layout and the slot size of one ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(super) packing: Packing,
    point_bytes: u64,
    slot_bits: u32,
}

impl Shape {
    /// Chooses the shape of a ring with `point_count` points and `node_count` nodes.
    #[cfg_attr(not(feature = "v3"), expect(unused_variables, reason = "only v3 counts nodes"))]
    pub(crate) fn new(packing: Packing, point_count: usize, node_count: usize) -> Self {
        let slot_bits = choose_slot_bits(point_count);
        let with_point_bytes = |point_bytes| Self { packing, point_bytes, slot_bits };
        #[cfg(feature = "v3")]
        let node_bits = node_count.next_power_of_two().ilog2();
        match packing {
            Packing::V1 => with_point_bytes(8),
            Packing::V2 => with_point_bytes(6),
            #[cfg(feature = "v3")]
            Packing::Smooth => {
                Self { slot_bits: slot_bits.max(node_bits).min(16), ..with_point_bytes(4) }
            }
            #[cfg(feature = "v3")]
            Packing::V3 => {
                // Doubling the slot count frees one bit of each point's hash for the node ID.
                let layouts = [(3, Planes::<u8>::MIN_SLOT_BITS), (4, Planes::<u16>::MIN_SLOT_BITS)];
                let packed_shapes = layouts.map(|(point_bytes, min_slot_bits)| Self {
                    slot_bits: slot_bits.max(min_slot_bits + node_bits),
                    ..with_point_bytes(point_bytes)
                });
                let shapes = [with_point_bytes(8)]
                    .into_iter()
                    .chain(packed_shapes)
                    .filter(|shape| shape.slot_bits < u32::BITS);
                shapes.min_by_key(|shape| shape.bytes(point_count)).unwrap_or(with_point_bytes(8))
            }
        }
    }

    /// Returns the size in bytes of `point_count` points and their indexes.
    pub(crate) fn bytes(self, point_count: usize) -> u64 {
        let bytes = self.point_bytes * point_count as u64 + Index::predict_bytes(self.slot_bits);
        #[cfg(feature = "v3")]
        if self.packing == Packing::Smooth {
            return bytes + FineIndex::predict_bytes(point_count, self.slot_bits);
        }
        bytes
    }
}

impl AnyStore {
    /// Allocates `len` points. The caller must [`write`](Self::write) them in order, and then call
    /// [`seal`](Self::seal).
    pub(super) fn zeroed(shape: Shape, len: usize) -> Result<Self, BuildError> {
        let Shape { point_bytes, slot_bits, .. } = shape;
        Ok(match point_bytes {
            #[cfg(feature = "v2")]
            6 => Self::V2(Store::zeroed(len, slot_bits)?),
            #[cfg(feature = "v3")]
            3 => Self::ThreeBytes(Store::zeroed(len, slot_bits)?),
            #[cfg(feature = "v3")]
            4 if shape.packing == Packing::Smooth => Self::Smooth(Store::zeroed(len, slot_bits)?),
            #[cfg(feature = "v3")]
            4 => Self::FourBytes(Store::zeroed(len, slot_bits)?),
            _ => Self::V1(Store::zeroed(len, slot_bits)?),
        })
    }

    pub(super) fn index(&self) -> &Index {
        with_store!(self, store => &store.index)
    }

    /// See [`Store::read`].
    pub(super) fn read(&self, slots: Range<usize>, points: &mut Vec<Point>) {
        with_store!(self, store => store.read(slots, points));
    }

    /// See [`Store::write`].
    pub(super) fn write(&mut self, position: usize, points: &[Point]) {
        with_store!(self, store => store.write(position, points));
    }

    /// See [`Store::seal`].
    pub(super) fn seal(&mut self) {
        with_store!(self, store => store.seal());
    }

    /// Returns consecutive ranges of slots that cover the ring, each with few enough points to fit
    /// in the CPU cache.
    pub(super) fn windows(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        const SLOTS_PER_WINDOW: usize = 32;
        let slot_count = 1 << self.index().slot_bits;
        (0..slot_count)
            .step_by(SLOTS_PER_WINDOW)
            .map(move |start| start..slot_count.min(start + SLOTS_PER_WINDOW))
    }
}

impl<L: Layout> Store<L> {
    pub(super) fn zeroed(len: usize, slot_bits: u32) -> Result<Self, BuildError> {
        let heads = table::zeroed(len)?;
        let tails = table::zeroed(len + L::PADDING_LEN)?;
        Ok(Self {
            heads,
            tails,
            index: Index::zeroed(slot_bits)?,
            #[cfg(feature = "v3")]
            fine_index: FineIndex::default(),
        })
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.heads.len()
    }

    /// The position of the first point at or above `hash`, or the length if there is none.
    ///
    /// On a large ring, every instruction here waits on a cache miss and delays later lookups. To
    /// keep the fast path short, one slow path handles the ends of the ring and a wrong estimate.
    #[inline(always)]
    pub(super) fn position(&self, hash: u32) -> usize {
        let position = L::search_near((&self.heads, &self.tails), hash, self.index.estimate(hash));
        position.unwrap_or_else(|| self.search_slot(hash))
    }

    /// Loads the points near each of the first `BATCH_LEN` hashes into the CPU cache.
    pub(super) fn prefetch(&self, hashes: impl Iterator<Item = u32>) {
        let mut positions = [0; BATCH_LEN];
        let store_estimate =
            |(position, hash): (&mut _, _)| *position = self.index.estimate(hash).position;
        let len = positions.iter_mut().zip(hashes).map(store_estimate).count();
        let (heads, tails) = (&*self.heads, &*self.tails);
        for &position in &positions[..len] {
            // A search reads up to 16 heads around `position`, which may span cache lines.
            let neighbors = [position.saturating_sub(8), position + 7];
            black_box(neighbors.map(|index| heads.get(index as usize).copied()));
            black_box(tails.get(position as usize).copied());
        }
    }

    /// The slow path of [`position`](Self::position): a binary search of the slot of `hash`.
    #[cold]
    fn search_slot(&self, hash: u32) -> usize {
        let slot = get_slot(hash, self.index.slot_bits);
        let Range { mut start, mut end } = self.index.positions(slot..slot + 1);
        while start < end {
            let middle = start.midpoint(end);
            if self.get_hash(middle, slot) < hash { start = middle + 1 } else { end = middle }
        }
        start
    }

    #[inline(always)]
    fn get_packed(&self, position: usize) -> Option<Packed<L>> {
        let head = *self.heads.get(position)?;
        let has_tails = size_of::<L::Tail>() > 0;
        let tail =
            if has_tails { *self.tails.get(position)? } else { bytemuck::Zeroable::zeroed() };
        Some((head, tail))
    }

    #[inline(always)]
    pub(super) fn node(&self, position: usize) -> Option<NodeId> {
        Some(L::unpack_node(self.get_packed(position)?, self.index.slot_bits))
    }

    /// Returns the nodes of `N` consecutive points from `position`, or `None` if fewer remain.
    #[inline(always)]
    pub(super) fn nodes<const N: usize>(&self, position: usize) -> Option<[NodeId; N]> {
        let heads: &[_; N] = self.heads.get(position..)?.first_chunk()?;
        let tails: &[_; N] = match size_of::<L::Tail>() {
            0 => &[bytemuck::Zeroable::zeroed(); N],
            _ => self.tails.get(position..)?.first_chunk()?,
        };
        Some(std::array::from_fn(|index| {
            L::unpack_node((heads[index], tails[index]), self.index.slot_bits)
        }))
    }

    /// Returns the hash of the point at `position`, given that it is in `slot`.
    #[inline]
    pub(super) fn get_hash(&self, position: usize, slot: usize) -> u32 {
        let packed = (self.heads[position], self.tails[position]);
        let slot_bits = self.index.slot_bits;
        L::unpack_hash(packed, get_slot_start(slot, slot_bits), slot_bits)
    }

    /// Whether the point at `position` has the same hash as the one before it.
    #[inline]
    pub(super) fn has_same_hash_as_previous(&self, position: usize) -> bool {
        // Points in different slots can have equal stored bits but different hashes.
        let is_slot_start = || self.index.starts.binary_search(&(position as u32)).is_ok();
        self.get_hash(position, 0) == self.get_hash(position - 1, 0) && !is_slot_start()
    }

    /// Replaces the contents of `points` with the points of `slots`.
    pub(super) fn read(&self, slots: Range<usize>, points: &mut Vec<Point>) {
        let (heads, tails) = (&*self.heads, &*self.tails);
        let slot_bits = self.index.slot_bits;
        let unpack = |positions: Range<usize>, slot| {
            let packed = heads[positions.clone()].iter().zip(&tails[positions]);
            packed.map(move |(&head, &tail)| {
                let hash = L::unpack_hash((head, tail), get_slot_start(slot, slot_bits), slot_bits);
                Point::new(hash, L::unpack_node((head, tail), slot_bits))
            })
        };
        points.clear();
        if size_of::<L::Tail>() == 0 {
            // A layout without tails stores whole hashes, so the slot does not matter.
            points.extend(unpack(self.index.positions(slots), 0));
            return;
        }
        for slot in slots {
            points.extend(unpack(self.index.positions(slot..slot + 1), slot));
        }
    }

    /// Stores the sorted `points` from `position` on, and records the ends of their slots in the
    /// index.
    pub(super) fn write(&mut self, position: usize, points: &[Point]) {
        let positions = position..position + points.len();
        let slot_bits = self.index.slot_bits;
        let entries = self.heads[positions.clone()].iter_mut().zip(&mut self.tails[positions]);
        for ((head, tail), &point) in entries.zip(points) {
            (*head, *tail) = L::pack(point, slot_bits);
        }
        let ends = &mut self.index.starts[1..];
        for (offset, point) in points.iter().enumerate() {
            ends[get_slot(point.hash(), slot_bits)] = (position + offset + 1) as u32;
        }
    }

    /// Completes the indexes and the padding, once every point is written.
    pub(super) fn seal(&mut self) {
        self.index.fill_empty_slots();
        // On a ring shorter than the padding, later iterations copy padding written earlier.
        for index in 0..L::PADDING_LEN {
            self.tails[self.heads.len() + index] = self.tails[index];
        }
        #[cfg(feature = "v3")]
        if L::IS_SMOOTH {
            let slot_bits = self.index.slot_bits;
            let store = &*self;
            let hashes = (0..1 << slot_bits).flat_map(|slot| {
                let positions = store.index.positions(slot..slot + 1);
                positions.map(move |position| store.get_hash(position, slot))
            });
            self.fine_index = FineIndex::new(hashes, self.len(), slot_bits);
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let bytes = size_of_val(&*self.heads)
            + size_of_val(&*self.tails)
            + size_of_val(&*self.index.starts);
        #[cfg(feature = "v3")]
        let bytes = bytes + self.fine_index.heap_bytes();
        bytes
    }
}
