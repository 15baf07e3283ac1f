//! The smooth ring's layout: v3's four-byte words, split so that computing a draw reads only the
//! tails.

use bytemuck::cast;
use wide::{i16x16, u16x16};

use super::planes::Tail;

/// The number of points whose draws are computed together. For 98% of keys, one of them draws 0.
pub(super) const WINDOW_LEN: usize = 64;

/// A tail that holds the low 16 bits of a point's hash. The head holds the hash bits between those
/// and the slot bits, followed by the node ID. There are therefore at most 16 slot bits.
pub(super) type LowBits = i16;

impl Tail for LowBits {
    const PADDING_LEN: usize = 2 * WINDOW_LEN;

    #[inline]
    fn split(word: u32, slot_bits: u32) -> (i16, Self) {
        // From its top bit, `word` is: 16 - `slot_bits` high hash bits, the 16 low hash bits, and
        // `slot_bits` bits of node ID.
        let node_mask = (1 << slot_bits) - 1;
        ((word >> 16 & !node_mask | word & node_mask) as i16, (word >> slot_bits) as i16)
    }

    #[inline]
    fn join((head, low_bits): (i16, Self), slot_bits: u32) -> u32 {
        let head = u32::from(head as u16);
        let node_mask = (1 << slot_bits) - 1;
        (head & !node_mask) << 16 | u32::from(low_bits as u16) << slot_bits | head & node_mask
    }

    #[inline(always)]
    fn load_window(heads: &[i16], tails: &[Self], start: usize, slot_bits: u32) -> Option<i16x16> {
        let load =
            |plane: &[i16]| Some(cast::<[i16; 16], u16x16>(*plane.get(start..)?.first_chunk()?));
        // Replace each head's node ID with the top bits of its tail. Then flip the sign bit,
        // because the comparison is signed.
        let high_bits = load(heads)? & u16x16::splat((u32::MAX << slot_bits) as u16);
        Some(cast((high_bits | load(tails)? >> (16 - slot_bits)) ^ u16x16::splat(0x8000)))
    }
}
