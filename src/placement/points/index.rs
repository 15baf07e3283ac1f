//! Estimates the position of a hash among the sorted points, with one memory read.

use std::ops::Range;

use crate::error::BuildError;
use crate::placement::table::{self, Table};

/// Divides the hashes into equal slots, and holds the position where each slot's points start.
pub(super) struct Index {
    /// The position of each slot's first point, followed by the total point count.
    pub(super) starts: Table<u32>,
    pub(super) slot_bits: u32,
}

/// The estimated position of a hash, and the bounds of its slot.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "v3"), expect(dead_code, reason = "only v3 needs more than the position"))]
pub(crate) struct Estimate {
    pub(super) position: u32,
    /// The position of the slot's first point.
    pub(super) start: u32,
    /// The position of the next slot's first point.
    pub(super) end: u32,
    pub(super) slot_bits: u32,
}

impl Index {
    pub(super) fn zeroed(slot_bits: u32) -> Result<Self, BuildError> {
        Ok(Self { starts: table::zeroed((1 << slot_bits) + 1)?, slot_bits })
    }

    /// Interpolates the position of `hash` within its slot. Points are uniform, so a hash a third
    /// of the way through the slot is about a third of the way through the slot's points.
    #[inline(always)]
    pub(super) fn estimate(&self, hash: u32) -> Estimate {
        // The high half of `scaled_hash` is the slot, and the low half is the fraction of the
        // slot, in units of 2⁻³².
        let scaled_hash = u64::from(hash) << self.slot_bits;
        let slot = (scaled_hash >> 32) as usize;
        let fraction = scaled_hash as u32;
        let bounds = &self.starts[slot..slot + 2];
        let (start, end) = (bounds[0], bounds[1]);
        let position = start + ((u64::from(fraction) * u64::from(end - start)) >> 32) as u32;
        Estimate { position, start, end, slot_bits: self.slot_bits }
    }

    /// Returns the positions of the points in `slots`.
    pub(super) fn positions(&self, slots: Range<usize>) -> Range<usize> {
        self.starts[slots.start] as usize..self.starts[slots.end] as usize
    }

    /// Sets the end of each empty slot, which no write has set, to the end of the previous slot.
    pub(super) fn fill_empty_slots(&mut self) {
        let mut max_start = 0;
        for start in &mut *self.starts {
            max_start = max_start.max(*start);
            *start = max_start;
        }
    }

    pub(super) fn predict_bytes(slot_bits: u32) -> u64 {
        ((1 << slot_bits) + 1) * size_of::<u32>() as u64
    }
}

/// Returns the number of slot bits that makes a search fastest. Smaller slots give better
/// estimates, but on a large ring their index no longer fits in the CPU cache.
pub(super) fn choose_slot_bits(point_count: usize) -> u32 {
    let min_points_per_slot = if point_count < 1_000_000 { 12 } else { 22 };
    (point_count / min_points_per_slot).max(1).ilog2()
}

/// Returns the top `slot_bits` bits of `hash`. The shifts are 64-bit so that `slot_bits` may be 0.
#[inline]
pub(super) fn get_slot(hash: u32, slot_bits: u32) -> usize {
    (u64::from(hash) << slot_bits >> 32) as usize
}

/// Returns the lowest hash in `slot`.
#[inline]
pub(super) fn get_slot_start(slot: usize, slot_bits: u32) -> u32 {
    ((slot as u64) << 32 >> slot_bits) as u32
}
