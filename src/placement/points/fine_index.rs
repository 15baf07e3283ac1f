//! A second index for a small smooth ring, with one or two points per slot.

use std::ops::Range;

use super::index::get_slot;

/// A ring with more points has no fine index, because the index would evict the points from the CPU
/// cache.
const MAX_POINT_COUNT: usize = 1 << 15;

/// The position of each slot's first point, followed by the total point count.
#[derive(Default)]
pub(super) struct FineIndex(Box<[u16]>);

impl FineIndex {
    /// `hashes` are the hashes of the ring's points, in ascending order. The main index has
    /// `main_slot_bits` slot bits, and each fine slot lies within one of its slots.
    pub(super) fn new(
        hashes: impl Iterator<Item = u32>,
        point_count: usize,
        main_slot_bits: u32,
    ) -> Self {
        let Some(slot_bits) = get_slot_bits(point_count, main_slot_bits) else {
            return Self::default();
        };
        let mut starts = vec![0; (1 << slot_bits) + 1];
        for hash in hashes {
            starts[get_slot(hash, slot_bits) + 1] += 1;
        }
        for slot in 1..starts.len() {
            starts[slot] += starts[slot - 1];
        }
        Self(starts.into())
    }

    /// The positions of the points in the slot of `hash`; `None` if the ring has no fine index.
    #[inline(always)]
    pub(super) fn get_slot_positions(&self, hash: u32) -> Option<Range<usize>> {
        let slot_count = self.0.len().checked_sub(1)?;
        let slot = ((u64::from(hash) * slot_count as u64) >> 32) as usize;
        let [start, end] = *self.0.get(slot..)?.first_chunk()?;
        Some(start.into()..end.into())
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    /// Returns the heap size that the fine index of a ring with `point_count` points would have.
    pub(super) fn predict_bytes(point_count: usize, main_slot_bits: u32) -> u64 {
        let slot_bits = get_slot_bits(point_count, main_slot_bits);
        slot_bits.map_or(0, |bits| ((1 << bits) + 1) * size_of::<u16>() as u64)
    }
}

/// Returns the fine index's slot bits, or `None` if the ring is empty or too large to have one.
fn get_slot_bits(point_count: usize, main_slot_bits: u32) -> Option<u32> {
    let is_small = (1..=MAX_POINT_COUNT).contains(&point_count);
    is_small.then(|| point_count.ilog2().max(main_slot_bits))
}
