//! A load guard for a request that no longer needs its ring.

use std::{fmt, sync::Arc, time::Duration};

use super::{bound, policy::Policy};
use crate::health::{attempt::Attempt, outcome::Outcome};
use crate::ring::membership::{Membership, Peers};
use crate::ring::{mask::Mask, member::Member};

/// The final node of a request, from [`Attempts::into_lease`](crate::Attempts::into_lease).
///
/// It counts as the node's load until it is dropped. It has its own clone of the payload, and keeps
/// no ring alive.
///
/// ```
/// use std::time::Duration;
/// use compact_ketama::{Kind, Node, Policy, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
/// let mut attempts = router.route("/events").attempts(Policy::default());
/// attempts.acquire(Duration::ZERO)?;
/// attempts.succeeded(Duration::ZERO);
///
/// let lease = attempts.into_lease().unwrap();
/// drop(router);
/// assert_eq!(lease.node().name(), "a");
/// assert_eq!(lease.node().in_flight(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Lease<T = ()> {
    pub(super) node: Member<T>,
    pub(super) attempt: Attempt,
    pub(super) hash: u32,
    /// The nodes that could have served the request. Outlier detection compares `node` with them.
    pub(super) membership: Arc<Membership>,
    pub(super) required_mask: Mask,
    pub(super) policy: Policy,
}

impl<T> Lease<T> {
    /// The node that serves the request.
    pub fn node(&self) -> &Member<T> {
        &self.node
    }

    /// As [`Attempts::report_outcome`](crate::Attempts::report_outcome).
    pub fn report_outcome(&mut self, outcome: Outcome, now: Duration) {
        let peers = Peers { membership: &self.membership, required: self.required_mask };
        let monitor = self.node.create_monitor(&self.policy.health);
        monitor.record_outcome(&mut self.attempt, outcome, Some(self.hash), peers, now.into());
    }

    /// Reports [`Outcome::Success`].
    pub fn succeeded(&mut self, now: Duration) {
        self.report_outcome(Outcome::Success, now);
    }

    /// Reports [`Outcome::Failure`].
    pub fn failed(&mut self, now: Duration) {
        self.report_outcome(Outcome::Failure, now);
    }

    /// Reports [`Outcome::Busy`].
    pub fn busy(&mut self, now: Duration) {
        self.report_outcome(Outcome::Busy, now);
    }
}

/// Ends an attempt, and frees its load slot.
#[inline(always)]
pub(super) fn release<T>(node: &Member<T>, attempt: &Attempt, policy: &Policy) {
    node.state.load.finish();
    if policy.bound.is_some() {
        bound::adjust_open_count(-1);
    }
    node.create_monitor(&policy.health).end_attempt(attempt);
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        release(&self.node, &self.attempt, &self.policy);
    }
}

impl<T> fmt::Debug for Lease<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("node", &self.node.name()).finish_non_exhaustive()
    }
}
