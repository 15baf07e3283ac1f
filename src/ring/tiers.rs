//! A request's tiers, packed as masks of one ring's capability bits.

use super::mask::Mask;
use crate::bits;

/// The maximum total number of capabilities in the tiers of one [`Needs`](crate::Needs). A tier
/// without capabilities counts as one.
pub const MAX_TIER_CAPABILITIES: usize = 8;

/// Set in an entry that has a bit index. It is clear only for a tier without capabilities.
const HAS_CAPABILITY: u8 = 0x80;
/// Set in the last entry of each tier.
const ENDS_TIER: u8 = 0x40;
const BIT_INDEX_MASK: u8 = 0x3F;

/// The masks of some tiers, best first. Each byte is one capability's bit index, with two flags,
/// and a zero byte ends the list. It is inline so that a route allocates nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TierList(pub(super) u64);

impl TierList {
    /// `masks` must have at most [`MAX_TIER_CAPABILITIES`] bits in total, where an empty mask
    /// counts as one.
    #[inline]
    pub(super) fn new(masks: impl DoubleEndedIterator<Item = Mask>) -> Self {
        // Packing in reverse order makes every shift a constant, which is fastest.
        let mut packed_entries = 0;
        for mask in masks.rev() {
            let first_entry =
                if mask == 0 { 0 } else { HAS_CAPABILITY | mask.trailing_zeros() as u8 };
            packed_entries = packed_entries << 8 | u64::from(ENDS_TIER | first_entry);
            for bit_index in bits::iter_set_bits(mask).skip(1) {
                packed_entries = packed_entries << 8 | u64::from(HAS_CAPABILITY | bit_index as u8);
            }
        }
        Self(packed_entries)
    }

    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = Mask> + Clone {
        let mut packed_entries = self.0;
        std::iter::from_fn(move || {
            let mut mask = 0;
            while packed_entries != 0 {
                let entry = packed_entries as u8;
                packed_entries >>= 8;
                mask |= u64::from(entry & HAS_CAPABILITY != 0) << (entry & BIT_INDEX_MASK);
                if entry & ENDS_TIER != 0 {
                    return Some(mask);
                }
            }
            None
        })
    }

    /// The index of the first tier that a node with the capabilities in `offered_mask` is in.
    #[inline]
    pub(crate) fn find_tier(self, offered_mask: Mask) -> Option<usize> {
        self.iter().position(|mask| mask & !offered_mask == 0)
    }

    /// A multiplicative hash of the list, for indexing a cache.
    #[inline]
    pub(crate) fn digest(self) -> u64 {
        self.0.wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }
}
