//! Finds another node that probably has a key cached.

use crate::health::{clock::Millis, events::Health};
use crate::placement::NodeId;
use crate::ring::class::{Class, ClassCursor};
use crate::ring::{member::Member, walk::Walk};

/// One day. A key that has not been requested for that long since a node arrived is unlikely to be
/// cached on another node.
const MAX_ARRIVAL_AGE_MS: u32 = 24 * 60 * 60 * 1000;

/// See [`Attempts::peer`](crate::Attempts::peer).
pub(super) struct PeerSearch<'a, T, I> {
    pub(super) class: Class<'a, T>,
    pub(super) hash: u32,
    /// The node that is serving the request. A preferred node may be in the other ring.
    pub(super) serving_node: &'a Member<T>,
    /// The nodes of the request's earlier attempts.
    pub(super) tried_ids: I,
    pub(super) is_on_next_ring: bool,
    pub(super) warm_up_ms: u32,
    pub(super) now: Millis,
}

impl<'a, T, I: Iterator<Item = NodeId> + Clone> PeerSearch<'a, T, I> {
    pub(super) fn find_peer(&self, other_order: Option<Walk<'a, T>>) -> Option<&'a Member<T>> {
        let skipped_node = self.find_skipped_node();
        // An owner that was skipped for being full has the key cached. A drained owner may have
        // been drained before the key migrated to the next ring, so there the other ring's owner
        // takes precedence.
        skipped_node
            .filter(|node| node.health() == Health::Up || !self.is_on_next_ring)
            .or_else(|| self.find_owner_in(other_order?))
            .or(skipped_node)
            .or_else(|| self.find_predecessor())
    }

    fn may_have_key(&self, id: NodeId) -> bool {
        let node = self.class.ring.get_member(id);
        !node.state.is_ejected()
            && self.tried_ids.clone().all(|other| other != id)
            && node.admits_key(self.hash, self.warm_up_ms, self.warm_up_ms, self.now)
    }

    fn find_first(&self, filter: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        self.class.find(self.hash, &mut ClassCursor::default(), &filter)
    }

    /// A node that may have the key, and precedes the serving node in the key's order.
    fn find_skipped_node(&self) -> Option<&'a Member<T>> {
        let is_serving = |id| self.class.ring.get_member(id).id() == self.serving_node.id();
        let first_id = self.find_first(|id| is_serving(id) || self.may_have_key(id))?;
        if is_serving(first_id) { None } else { Some(self.class.ring.get_member(first_id)) }
    }

    fn find_owner_in(&self, Walk { class, hash, .. }: Walk<'a, T>) -> Option<&'a Member<T>> {
        let is_not_ejected = |id| !class.ring.get_member(id).state.is_ejected();
        let owner =
            class.ring.get_member(class.find(hash, &mut ClassCursor::default(), is_not_ejected)?);
        // A node has a different `NodeId` in each ring, so compare member IDs.
        let mut used_nodes = self
            .tried_ids
            .clone()
            .map(|id| self.class.ring.get_member(id))
            .chain([self.serving_node]);
        used_nodes.all(|node| node.id() != owner.id()).then_some(owner)
    }

    /// If the serving node arrived recently, the first node in the key's order that arrived
    /// earlier.
    fn find_predecessor(&self) -> Option<&'a Member<T>> {
        let get_age_ms = |id| self.class.ring.get_member(id).state.arrival.get_age_ms(self.now);
        let serving_age_ms = self.serving_node.state.arrival.get_age_ms(self.now);
        if serving_age_ms > MAX_ARRIVAL_AGE_MS {
            return None;
        }
        let id = self.find_first(|id| get_age_ms(id) > serving_age_ms && self.may_have_key(id))?;
        Some(self.class.ring.get_member(id))
    }
}
