//! The smooth ring: each key considers its own pseudorandom subset of one point in 16.
//!
//! A point then owns a fraction of many gaps between points instead of one whole gap, which evens
//! out the shares. `docs/design.md` has the exact rule.

use bytemuck::cast;
use wide::{i8x16, i16x8, i16x16};

use super::index::get_slot;
use super::low_bits::{LowBits, WINDOW_LEN};
use super::planes::Planes;
use super::store::Store;
use crate::bits::iter_set_bits;
use crate::digest::mix;
use crate::placement::{DRAW_VALUE_COUNT, NodeFilter, NodeId, Scan};

const DRAW_SHIFT: u32 = u16::BITS - DRAW_VALUE_COUNT.ilog2();

/// A key's start position on the ring, and the coefficients that give each point's draw for that
/// key.
#[derive(Clone, Copy)]
pub(super) struct DrawParameters {
    pub(super) position: u32,
    multiplier: u16,
    addend: u16,
}

impl DrawParameters {
    #[inline(always)]
    pub(super) fn from_hash(hash: u32) -> Self {
        let mixed_hash = mix(hash.into());
        // An odd multiplier makes the map from a point's low bits a bijection.
        let multiplier = mixed_hash as u16 | 1;
        let addend = (mixed_hash >> 16) as u16;
        Self { position: (mixed_hash >> 32) as u32, multiplier, addend }
    }

    #[inline(always)]
    fn draw(self, low_bits: u16) -> u16 {
        self.multiplier.wrapping_mul(low_bits).wrapping_add(self.addend) >> DRAW_SHIFT
    }

    /// Returns the sort key of `point`: its draw, and then its clockwise distance from `position`.
    #[inline(always)]
    pub(super) fn rank(self, point: u32) -> u64 {
        u64::from(self.draw(point as u16)) << 32 | u64::from(point.wrapping_sub(self.position))
    }
}

impl Store<Planes<LowBits>> {
    /// Returns the first node in the order of `hash`. With a fine index, few points lie between the
    /// start of the key's slot and the key. So the first point from there that draws 0 is nearly
    /// always the result, and no search is needed.
    #[inline(always)]
    pub(super) fn find_first_drawn(&self, hash: u32) -> Option<NodeId> {
        let parameters = DrawParameters::from_hash(hash);
        if let Some(positions) = self.fine_index.get_slot_positions(parameters.position) {
            let zero_mask = self.match_draw(0, parameters, positions.start);
            let match_position = positions.start + zero_mask.trailing_zeros() as usize;
            if zero_mask != 0 && match_position < self.len() {
                // The point is valid if it is past the slot or at or above the key's position.
                // Setting bit 32 for the first case tests both with one branch.
                let is_past_slot = u64::from(match_position >= positions.end);
                let point = self
                    .get_hash(match_position, get_slot(parameters.position, self.index.slot_bits));
                if is_past_slot << 32 | u64::from(point) >= u64::from(parameters.position) {
                    return self.node(match_position);
                }
            }
        }
        self.find_first_by_search(hash)
    }

    /// The draws are computed from the start of the search window, slightly before the key's
    /// position, so that they do not depend on the search's result.
    #[inline(never)]
    fn find_first_by_search(&self, hash: u32) -> Option<NodeId> {
        let parameters = DrawParameters::from_hash(hash);
        let window_start = self.index.estimate(parameters.position).window_start() as usize;
        let zero_mask = self.match_draw(0, parameters, window_start);
        let start = self.position(parameters.position);
        // Discard the bits of the points before `start`. If `start` is outside the window, none
        // remain.
        match zero_mask.unbounded_shr(start.wrapping_sub(window_start) as u32) {
            0 => self.find_first_by_scan(hash, start),
            zero_mask => self.get_node_wrapping(start + zero_mask.trailing_zeros() as usize),
        }
    }

    /// Handles a key for which the first window has no point that draws 0. If the whole ring fits
    /// in one window, that window contains the lowest draw, so no scan is needed.
    #[cold]
    fn find_first_by_scan(&self, hash: u32, start: usize) -> Option<NodeId> {
        if self.len() > WINDOW_LEN {
            let mut scan = Scan { position: start, scanned_count: 0 };
            return self.scan_drawn(hash, &mut scan, usize::MAX, |_| true);
        }
        let parameters = DrawParameters::from_hash(hash);
        let window = self.tails[start..][..WINDOW_LEN].iter();
        // A rank is `draw * WINDOW_LEN + offset`, so the minimum is the nearest of the lowest
        // draws.
        let ranks = window.zip(0..).map(|(&low_bits, offset)| {
            (parameters.draw(low_bits as u16) * WINDOW_LEN as u16 + offset) as i16
        });
        self.get_node_wrapping(start + ranks.fold(i16::MAX, i16::min) as usize % WINDOW_LEN)
    }

    #[inline(always)]
    fn get_node_wrapping(&self, position: usize) -> Option<NodeId> {
        self.node(position).or_else(|| self.node(position.checked_rem(self.len())?))
    }

    /// Returns the nodes of the first `N` points that draw 0 within two windows. If fewer points
    /// draw 0, the last node repeats. Returns `None` if no point does.
    #[inline]
    pub(super) fn peek_drawn_nodes<const N: usize>(&self, hash: u32) -> Option<[NodeId; N]> {
        let parameters = DrawParameters::from_hash(hash);
        if self.len() == 0 {
            return None;
        }
        let start = self.position(parameters.position);
        let match_zeros = |window_start| u128::from(self.match_draw(0, parameters, window_start));
        let mut zero_mask = match_zeros(start) | match_zeros(start + WINDOW_LEN) << WINDOW_LEN;
        if zero_mask == 0 {
            return None;
        }
        let mut position = start;
        Some(std::array::from_fn(|_| {
            position =
                if zero_mask == 0 { position } else { start + zero_mask.trailing_zeros() as usize };
            zero_mask &= zero_mask.wrapping_sub(1);
            self.get_node_wrapping(position).unwrap_or_default()
        }))
    }

    /// Scans the ring once for each draw value, in ascending order. Stops just after a point that
    /// `filter` includes, or after about `limit` points that have the current draw.
    #[inline]
    pub(super) fn scan_drawn(
        &self,
        hash: u32,
        scan: &mut Scan,
        limit: usize,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        let parameters = DrawParameters::from_hash(hash);
        let len = self.len();
        let draw_count = usize::from(DRAW_VALUE_COUNT);
        let end = scan
            .scanned_count
            .saturating_add(limit.saturating_mul(draw_count))
            .min(len.saturating_mul(draw_count));
        while scan.scanned_count < end {
            let start = if scan.position == len { 0 } else { scan.position };
            let draw = if scan.scanned_count < len { 0 } else { scan.scanned_count / len };
            // A step ends at the end of the window, of the point array, or of this draw's pass.
            let span_len = WINDOW_LEN.min(len - start).min((draw + 1) * len - scan.scanned_count);
            let match_mask = self.match_draw(draw as u16, parameters, start)
                & u64::MAX >> (WINDOW_LEN - span_len);
            let node_and_step = iter_set_bits(match_mask).find_map(|offset| {
                self.node(start + offset)
                    .filter(|&node| filter.includes(node))
                    .zip(Some(offset + 1))
            });
            let step = node_and_step.map_or(span_len, |(_, step)| step);
            *scan = Scan { position: start + step, scanned_count: scan.scanned_count + step };
            if let Some((node, _)) = node_and_step {
                return Some(node);
            }
        }
        None
    }

    /// Returns a mask whose bit `i` is set if the point at `start + i` has `draw`.
    #[inline(always)]
    fn match_draw(&self, draw: u16, parameters: DrawParameters, start: usize) -> u64 {
        let window = self.tails[start..][..WINDOW_LEN].as_chunks::<8>().0;
        // Offset the addend so that `draw` maps to the lowest signed values. One signed comparison
        // with `upper_bound` then tests for it.
        let addend =
            i16x8::splat(parameters.addend.wrapping_sub(draw << DRAW_SHIFT) as i16 ^ i16::MIN);
        let multiplier = parameters.multiplier as i16;
        let upper_bound = i16::MIN + (1 << DRAW_SHIFT);
        let has_draw = |chunk_index: usize| {
            (i16x8::from(window[chunk_index]) * i16x8::splat(multiplier) + addend)
                .simd_lt(i16x8::splat(upper_bound))
        };
        let mut mask = 0;
        for pair_index in (0..WINDOW_LEN / 16).rev() {
            let chunk_pair: i16x16 = cast([has_draw(2 * pair_index), has_draw(2 * pair_index + 1)]);
            mask = (mask << 16) + u64::from(i8x16::from_i16x16_saturate(chunk_pair).to_bitmask());
        }
        mask
    }
}
