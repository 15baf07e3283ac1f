//! v3's layout: a point stores only the hash bits that its slot does not determine.
//!
//! With 2¹⁹ slots, the slot determines the top 19 bits of each point's hash. The other 13 bits and
//! an 11-bit node ID make a 3-byte word:
//!
//! ```text
//! |  rest of the hash  |   node    |
//! |        head: 16 bits   | tail  |
//! ```
//!
//! Heads and tails lie in two arrays, so that one vector comparison covers sixteen points.

use std::hint::black_box;
use std::marker::PhantomData;

use bytemuck::Pod;
use wide::i16x16;

use super::index::Estimate;
use super::layout::{Arrays, Layout, Packed, Point};
use crate::placement::NodeId;

const LANES: u32 = 16;

impl Estimate {
    /// Returns the position half a vector before the estimate, clamped to the start of the slot.
    #[inline(always)]
    pub(super) fn window_start(self) -> u32 {
        self.position.saturating_sub(LANES / 2).max(self.start)
    }
}

/// The layout whose words are a 16-bit head and a tail of type `T`.
pub(crate) struct Planes<T>(PhantomData<fn() -> T>);

/// Defines how a word is split into a head and a tail.
pub(crate) trait Tail: Pod {
    const BITS: u32 = 8 * size_of::<Self>() as u32;
    const PADDING_LEN: usize = 0;

    fn split(word: u32, slot_bits: u32) -> (i16, Self);

    /// The inverse of [`split`](Self::split).
    fn join(packed: (i16, Self), slot_bits: u32) -> u32;

    /// Loads the top 16 bits of the 16 words from position `start`, converted by [`to_signed`].
    #[inline(always)]
    fn load_window(
        heads: &[i16],
        _tails: &[Self],
        start: usize,
        _slot_bits: u32,
    ) -> Option<i16x16> {
        Some((*heads.get(start..)?.first_chunk()?).into())
    }
}

macro_rules! impl_tail_as_low_bits {
    ($($tail:ty),*) => {$(
        impl Tail for $tail {
            #[inline]
            fn split(word: u32, _: u32) -> (i16, Self) {
                (to_signed(word >> Self::BITS), word as Self)
            }

            #[inline]
            fn join((head, tail): (i16, Self), _: u32) -> u32 {
                u32::from((head ^ i16::MIN) as u16) << Self::BITS | u32::from(tail)
            }
        }
    )*};
}
impl_tail_as_low_bits!(u8, u16);

/// Flips the top bit of `head`. SIMD comparisons are signed, and this makes them give the unsigned
/// order.
#[inline]
fn to_signed(head: u32) -> i16 {
    head as i16 ^ i16::MIN
}

impl<T: Tail> Layout for Planes<T> {
    type Head = i16;
    type Tail = T;

    const MIN_SLOT_BITS: u32 = 16 - T::BITS;
    const PADDING_LEN: usize = T::PADDING_LEN;

    #[inline]
    fn node_bits(slot_bits: u32) -> u32 {
        slot_bits - Self::MIN_SLOT_BITS
    }

    #[inline]
    fn pack(point: Point, slot_bits: u32) -> Packed<Self> {
        // The left shift drops the slot bits. The right shift aligns the rest to the top of the
        // word, which leaves `node_bits` zero bits for the node ID.
        T::split(point.hash() << slot_bits >> Self::MIN_SLOT_BITS | point.node().0, slot_bits)
    }

    #[inline]
    fn unpack_hash(packed: Packed<Self>, slot_start: u32, slot_bits: u32) -> u32 {
        slot_start | T::join(packed, slot_bits) >> Self::node_bits(slot_bits)
    }

    #[inline]
    fn unpack_node(packed: Packed<Self>, slot_bits: u32) -> NodeId {
        NodeId(T::join(packed, slot_bits) & ((1 << Self::node_bits(slot_bits)) - 1))
    }

    #[inline(always)]
    fn search_near(
        (heads, tails): Arrays<'_, Self>,
        hash: u32,
        estimate: Estimate,
    ) -> Option<usize> {
        // Heads from different slots are not comparable, so the result is clamped to this slot's
        // end.
        let start = estimate.window_start();
        let window = T::load_window(heads, tails, start as usize, estimate.slot_bits)?;
        // The result's tail is near the estimate. Reading it now overlaps the two cache misses.
        black_box(*tails.get(estimate.position as usize)?);

        let head = to_signed(hash << estimate.slot_bits >> 16);
        let below_mask = window.simd_lt(i16x16::splat(head)).to_bitmask();
        let below_count = below_mask.trailing_ones().min(estimate.end - start);
        // With few slots, a head holds only some of the remaining hash bits, so an equal head is
        // inconclusive.
        let is_conclusive = *window.as_array().get(below_count as usize)? != head;
        // True if no point of the window is below `hash` and the slot has points before the window.
        // The bitwise OR avoids a branch.
        let may_be_earlier = below_count | u32::from(start == estimate.start) == 0;
        (is_conclusive && !may_be_earlier).then_some((start + below_count) as usize)
    }
}
