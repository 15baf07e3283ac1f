//! The part of a ring that a [`Lease`](crate::Lease) keeps alive. It has no table and no payloads.

use super::{classes::Classes, mask::Mask};
use crate::health::{attempt::PeerSource, node_state::NodeState, registry::Registry};

/// A ring's capability index and node states. Leases write its `Arc` reference count, so the
/// alignment gives that count its own cache line.
#[repr(align(64))]
pub(crate) struct Membership {
    pub(crate) classes: Classes,
    pub(crate) registry: Registry,
}

/// A node's peers: evenly spaced nodes among those that have a request's capabilities.
#[derive(Clone, Copy)]
pub(crate) struct Peers<'a> {
    pub(crate) membership: &'a Membership,
    pub(crate) required: Mask,
}

impl PeerSource for Peers<'_> {
    fn iter_states(&self) -> impl Iterator<Item = &NodeState> {
        let (ids, _) = self.membership.classes.sample_nodes(self.required);
        ids.filter_map(|id| self.membership.registry.get_peer_state(id.index()))
    }
}
