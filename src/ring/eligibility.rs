//! The nodes that a request may use, as masks of one ring's capability bits.

use super::{mask::Mask, tiers::TierList};

/// A [`Needs`](crate::Needs) resolved against one ring.
///
/// It is two words rather than an enum so that it stays in registers. With an enum, a request took
/// 15% longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Eligibility {
    /// The capabilities that a node needs in any tier.
    required_mask: Mask,
    /// 0 for no tiers, a packed [`TierList`], or the sentinel of [`Self::NONE`] or
    /// [`Self::FOREIGN_HASH`]. The low byte is nonzero in a list, and 0 in a sentinel.
    tiers: u64,
}

impl Eligibility {
    pub(crate) const ALL: Self = Self::from_mask(0);
    /// No node is eligible, because none has a required capability.
    pub(crate) const NONE: Self = Self { required_mask: 0, tiers: 1 << 8 };
    /// The key is a hash that was made for another ring, so no node is eligible.
    pub(crate) const FOREIGN_HASH: Self = Self { required_mask: 0, tiers: 2 << 8 };

    /// The nodes that have all of these capabilities.
    #[inline(always)]
    pub(super) const fn from_mask(required_mask: Mask) -> Self {
        Self { required_mask, tiers: 0 }
    }

    /// The nodes that have the capabilities in `required_mask` and are in one of `tiers`.
    #[inline(always)]
    pub(super) fn from_tiers(required_mask: Mask, tiers: TierList) -> Self {
        if tiers.0 == 0 { Self::NONE } else { Self { required_mask, tiers: tiers.0 } }
    }

    /// The capabilities that a node needs in any tier; `None` if no node is eligible.
    #[inline(always)]
    pub(crate) fn required_mask(self) -> Option<Mask> {
        (self.tiers == 0 || self.tiers as u8 != 0).then_some(self.required_mask)
    }

    /// As [`required_mask`](Self::required_mask), but also `None` if there are tiers.
    #[inline(always)]
    pub(super) fn untiered_mask(self) -> Option<Mask> {
        (self.tiers == 0).then_some(self.required_mask)
    }

    /// The required capabilities and the tiers, if there are tiers.
    #[inline(always)]
    pub(crate) fn as_tiered(self) -> Option<(Mask, TierList)> {
        (self.tiers as u8 != 0).then_some((self.required_mask, TierList(self.tiers)))
    }

    #[inline(always)]
    pub(crate) fn is_foreign_hash(self) -> bool {
        self.tiers == Self::FOREIGN_HASH.tiers
    }
}
