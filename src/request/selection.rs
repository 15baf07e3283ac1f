//! Starts an attempt on the node that a search has found.

use super::{bound, failover::Failover, policy::Policy, scope::Pool, selector::Claim};
use crate::health::{attempt::Attempt, clock::Millis};
use crate::placement::NodeId;
use crate::ring::class::Class;

/// An attempt, and the node that it is on.
#[derive(Clone, Copy)]
pub(super) struct Selection {
    pub(super) node_id: NodeId,
    /// Only a preferred node can be in the other ring of a migration.
    pub(super) is_in_other_ring: bool,
    pub(super) attempt: Attempt,
    pub(super) failover: Option<Failover>,
}

/// A [`Claim`] that takes a load slot on the node and, if the node is ejected, its trial.
pub(super) struct AttemptStarter<'a, T> {
    pub(super) class: Class<'a, T>,
    pub(super) policy: &'a Policy,
    pub(super) now: Millis,
}

impl<T> Claim for AttemptStarter<'_, T> {
    type Output = Selection;

    /// Fails if the node turns out to be unresponsive, or another request has taken its last slot
    /// or its trial.
    #[inline(always)]
    fn claim(&self, id: NodeId, pool: Pool, has_room: impl Fn(u32) -> bool) -> Option<Selection> {
        let node = self.class.ring.get_member(id);
        let monitor = node.create_monitor(&self.policy.health);
        if node.state.has_overdue_attempts(monitor.rules, self.now)
            && monitor.eject_if_unresponsive(self.class.get_peers(), self.now)
        {
            return None;
        }
        // Take the load slot first, because other requests would observe a trial that is claimed
        // and then released.
        if !node.state.load.try_start(has_room) {
            return None;
        }
        let Some(attempt) = monitor.start_attempt(pool == Pool::LastResort, self.now) else {
            node.state.load.finish();
            return None;
        };
        if self.policy.bound.is_some() {
            bound::adjust_open_count(1);
        }
        Some(Selection { node_id: id, is_in_other_ring: false, attempt, failover: None })
    }
}
