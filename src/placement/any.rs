//! A placement whose kind is chosen at run time. Only this module dispatches on the type of table.

use std::sync::{Arc, Weak};

use super::kind::{Family, Kind};
use super::partitions::Partitions;
use super::points::{Points, chain::Chain};
use super::rendezvous::Rendezvous;
use super::{Cursor, NodeFilter, NodeId};
use crate::error::BuildError;
use crate::heap::measure_arc_bytes;
use crate::node::Profile;

/// How a ring's table was produced, in ascending order of cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BuildMethod {
    /// The table is shared with an earlier ring.
    Reused,
    /// The changed nodes' points were merged into a copy of an earlier ring's table.
    Merged,
    /// The table was built from scratch.
    Built,
}

#[derive(Clone)]
pub(crate) enum Placement {
    Points(Arc<Points>),
    Rendezvous(Arc<Rendezvous>),
    Partitions(Arc<Partitions>),
}

impl Placement {
    /// `nodes` must have passed [`Kind::check`], and be in the ring's order.
    pub(crate) fn new(kind: Kind, nodes: &[&Profile]) -> Result<Self, BuildError> {
        let packing = || kind.packing().expect("a kind with points has a packing");
        Ok(match kind.family() {
            Family::Chains(multiple) => {
                Points::from_chains(packing(), Chain::from_nodes(nodes, multiple))?.into()
            }
            #[cfg(feature = "memcached")]
            Family::Memcached(client) => {
                Points::from_lists(packing(), &client.generate_points(nodes))?.into()
            }
            Family::Rendezvous => Self::Rendezvous(Arc::new(Rendezvous::new(nodes))),
            Family::Partitions(count) => Self::Partitions(Arc::new(Partitions::new(nodes, count)?)),
        })
    }

    /// Like [`new`](Self::new), but builds incrementally from `self`. Returns `None` unless that is
    /// faster. `old_ids` has each node's ID in `self`, or `None` for a new node.
    pub(crate) fn merge(
        &self,
        kind: Kind,
        nodes: &[&Profile],
        old_ids: &[Option<NodeId>],
    ) -> Result<Option<Self>, BuildError> {
        let (Some(points), Some(multiple), Some(packing)) =
            (self.as_points(), kind.point_multiple(), kind.packing())
        else {
            return Ok(None);
        };
        Ok(points.merge(packing, Chain::from_nodes(nodes, multiple), old_ids)?.map(Self::from))
    }

    #[inline(always)]
    pub(crate) fn as_points(&self) -> Option<&Arc<Points>> {
        match self {
            Self::Points(points) => Some(points),
            Self::Rendezvous(_) | Self::Partitions(_) => None,
        }
    }

    /// The first node in the order of `hash`; `None` only if there are no nodes.
    #[inline(always)]
    pub(crate) fn first(&self, hash: u32) -> Option<NodeId> {
        match self {
            Self::Points(points) => points.first(hash),
            Self::Rendezvous(rendezvous) => rendezvous.first(hash),
            Self::Partitions(partitions) => partitions.first(hash),
        }
    }

    /// The first node in the order of `hash` that `filter` includes.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        hash: u32,
        cursor: &mut Cursor,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        match self {
            Self::Points(points) => points.find(hash, cursor, filter),
            Self::Rendezvous(rendezvous) => rendezvous.find(hash, cursor, filter),
            Self::Partitions(partitions) => partitions.find(hash, cursor, filter),
        }
    }

    /// Returns the first `N` nodes in the order of `hash`, possibly with repeats, if the table can
    /// supply them without a scan.
    ///
    /// A caller that selects among these without a branch avoids the mispredicted loop exit of
    /// `find`.
    #[inline(always)]
    pub(crate) fn peek_nodes<const N: usize>(&self, hash: u32) -> Option<[NodeId; N]> {
        match self {
            Self::Points(points) => points.peek_nodes(hash),
            Self::Partitions(partitions) => partitions.peek_nodes(hash),
            Self::Rendezvous(_) => None,
        }
    }

    /// Returns a weak reference to the table.
    pub(crate) fn downgrade(&self) -> Weak<dyn Send + Sync> {
        match self {
            Self::Points(points) => Arc::downgrade(points) as _,
            Self::Rendezvous(rendezvous) => Arc::downgrade(rendezvous) as _,
            Self::Partitions(partitions) => Arc::downgrade(partitions) as _,
        }
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        match self {
            Self::Points(points) => measure_arc_bytes(points) + points.heap_bytes(),
            Self::Rendezvous(rendezvous) => measure_arc_bytes(rendezvous) + rendezvous.heap_bytes(),
            Self::Partitions(partitions) => measure_arc_bytes(partitions) + partitions.heap_bytes(),
        }
    }
}

impl From<Points> for Placement {
    fn from(points: Points) -> Self {
        Self::Points(Arc::new(points))
    }
}
