//! v2's point, in six bytes.

use bytemuck::{Pod, Zeroable};

use super::layout::WholePoint;
use crate::placement::NodeId;

/// A 4-byte hash followed by a 2-byte node ID. A struct of a `u32` and a `u16` would be padded to
/// eight bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct PointV2([u8; 6]);

impl WholePoint for PointV2 {
    const NODE_BITS: u32 = 16;

    #[inline]
    fn new(hash: u32, node: NodeId) -> Self {
        let mut bytes = [0; 6];
        bytes[..4].copy_from_slice(&hash.to_ne_bytes());
        bytes[4..].copy_from_slice(&(node.0 as u16).to_ne_bytes());
        Self(bytes)
    }

    #[inline]
    fn hash(self) -> u32 {
        u32::from_ne_bytes([self.0[0], self.0[1], self.0[2], self.0[3]])
    }

    #[inline]
    fn node(self) -> NodeId {
        NodeId(u16::from_ne_bytes([self.0[4], self.0[5]]).into())
    }
}
