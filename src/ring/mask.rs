//! Sets of capabilities, as bits.

/// A set of one ring's capabilities, a bit for each. The rarest has the lowest bit.
pub(crate) type Mask = u64;
