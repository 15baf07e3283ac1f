//! v1's point, in eight bytes.

use super::layout::WholePoint;
use crate::placement::NodeId;

/// `[hash, node ID]`. A struct would need bytemuck's derive macro, which the default features do
/// not enable.
pub(super) type PointV1 = [u32; 2];

impl WholePoint for PointV1 {
    const NODE_BITS: u32 = 32;

    #[inline]
    fn new(hash: u32, node: NodeId) -> Self {
        [hash, node.0]
    }

    #[inline]
    fn hash(self) -> u32 {
        self[0]
    }

    #[inline]
    fn node(self) -> NodeId {
        NodeId(self[1])
    }
}
