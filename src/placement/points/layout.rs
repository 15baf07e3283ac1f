//! How a point is stored. Sorting, merging and searching are written once, over [`Layout`].

use bytemuck::Pod;

use super::index::Estimate;
use crate::placement::NodeId;

/// A hash on the ring, and the node that it belongs to. Points sort by hash and then by node ID, so
/// the winner of a tie comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Point(u64);

impl Point {
    #[inline]
    pub(crate) fn new(hash: u32, node: NodeId) -> Self {
        Self(u64::from(hash) << 32 | u64::from(node.0))
    }

    #[inline]
    pub(crate) fn hash(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    pub(crate) fn node(self) -> NodeId {
        NodeId(self.0 as u32)
    }
}

/// The layout, or family of layouts, that a kind of ring uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    V1,
    V2,
    /// The layout that takes the least memory for the ring's point count and node count.
    #[cfg(feature = "v3")]
    V3,
    #[cfg(feature = "v3")]
    Smooth,
}

/// A storage format for points: an array of heads and an array of tails. A search compares heads. A
/// layout that stores the whole point in the head has `()` as its tail type.
///
/// The top `slot_bits` of a hash choose its slot in the index, so a layout need not store them.
pub(crate) trait Layout: 'static {
    type Head: Pod;
    type Tail: Pod;

    /// With fewer slot bits, the remaining bits of a hash would not fit in a packed point.
    const MIN_SLOT_BITS: u32 = 0;

    /// The number of extra entries after the last tail. They repeat the first tails, so that a
    /// vector load can wrap around the ring.
    const PADDING_LEN: usize = 0;

    /// Only the smooth ring's layout has padding.
    #[cfg(feature = "v3")]
    const IS_SMOOTH: bool = Self::PADDING_LEN > 0;

    /// Returns the number of bits available for a node ID.
    fn node_bits(slot_bits: u32) -> u32;

    /// Packs `point`, whose node ID must fit in [`node_bits`](Self::node_bits) bits.
    fn pack(point: Point, slot_bits: u32) -> Packed<Self>;

    /// Unpacks a point's hash. `slot_start` is the lowest hash of the point's slot.
    fn unpack_hash(packed: Packed<Self>, slot_start: u32, slot_bits: u32) -> u32;

    /// Unpacks a point's node ID.
    fn unpack_node(packed: Packed<Self>, slot_bits: u32) -> NodeId;

    /// Returns the position of the first point at or above `hash`, or `None` if it is not near
    /// `estimate`. An implementation must not branch on the points that it reads, except to return
    /// `None`.
    fn search_near(arrays: Arrays<'_, Self>, hash: u32, estimate: Estimate) -> Option<usize>;
}

pub(crate) type Packed<L> = (<L as Layout>::Head, <L as Layout>::Tail);
pub(crate) type Arrays<'a, L> = (&'a [<L as Layout>::Head], &'a [<L as Layout>::Tail]);

/// A point that stores all 32 bits of its hash.
pub(crate) trait WholePoint: Pod {
    const NODE_BITS: u32;

    fn new(hash: u32, node: NodeId) -> Self;
    fn hash(self) -> u32;
    fn node(self) -> NodeId;
}

/// The number of points searched around the estimate, in two rounds of three probes.
const WINDOW_LEN: usize = 15;

impl<P: WholePoint> Layout for P {
    type Head = P;
    type Tail = ();

    fn node_bits(_: u32) -> u32 {
        P::NODE_BITS
    }

    #[inline]
    fn pack(point: Point, _: u32) -> (P, ()) {
        (P::new(point.hash(), point.node()), ())
    }

    #[inline]
    fn unpack_hash((point, ()): (P, ()), _: u32, _: u32) -> u32 {
        point.hash()
    }

    #[inline]
    fn unpack_node((point, ()): (P, ()), _: u32) -> NodeId {
        point.node()
    }

    #[inline(always)]
    fn search_near((points, _): (&[P], &[()]), hash: u32, estimate: Estimate) -> Option<usize> {
        let window_start = estimate.position.wrapping_sub(WINDOW_LEN as u32 / 2) as usize;
        let window = points.get(window_start..window_start.wrapping_add(WINDOW_LEN))?;
        // Three probes at a time, so that their cache lines are fetched together.
        let count_below = |probes: [usize; 3]| -> usize {
            probes.into_iter().map(|index| usize::from(window[index].hash() < hash)).sum()
        };
        let quarter_start = 4 * count_below([3, 7, 11]);
        let below_count =
            quarter_start + count_below([quarter_start, quarter_start + 1, quarter_start + 2]);
        // If none or all of the window's points are below `hash`, the answer may be outside the
        // window.
        (1..WINDOW_LEN).contains(&below_count).then_some(window_start + below_count)
    }
}
