//! Records the outcomes of requests that selected their nodes without `Attempts`.

use std::time::Duration;

use smallvec::SmallVec;

use super::policy::Policy;
use crate::health::{outcome::Outcome, rules::Rules};
use crate::ring::{Ring, member::Member, membership::Peers};

impl<T> Ring<T> {
    /// Reports the outcome of one operation, such as a write to replicas or a batch, on each node
    /// that it used.
    ///
    /// Each outcome is an [`Outcome`], or `true` for a success and `false` for a failure. A node
    /// counts once, however often it is listed, and has succeeded if any of its outcomes is a
    /// success. If several nodes were used and none succeeded, the operation may be at fault, so
    /// only connect failures count. An ejected node's outcome counts only if its trial is due or in
    /// progress.
    ///
    /// ```
    /// use std::time::Duration;
    /// use compact_ketama::{Health, Kind, Node, Policy, Ring};
    ///
    /// let ring = Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?;
    /// let policy = Policy::default();
    /// let now = Duration::ZERO;
    /// for order in 0..50 {
    ///     let copies = ring.walk(order).replicas(2).healthy(policy, now).strict()?;
    ///     ring.report(policy, now, copies.iter().map(|&node| (node, node.name() != "c")));
    /// }
    /// assert_eq!(ring.node("c").unwrap().health(), Health::Ejected);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn report<'a>(
        &'a self,
        policy: Policy,
        now: Duration,
        outcomes: impl IntoIterator<Item = (&'a Member<T>, impl Into<Outcome>)>,
    ) {
        let mut outcomes: SmallVec<(_, Outcome), 8> =
            outcomes.into_iter().map(|(node, outcome)| (node, outcome.into())).collect();
        // `Success` sorts first, so deduplication keeps a node's success if it has one.
        outcomes.sort_unstable_by_key(|&(node, outcome)| (node.id(), outcome as u8));
        outcomes.dedup_by_key(|(node, _)| node.id());
        let is_operation_at_fault = policy.health.tolerance.may_blame_request
            && outcomes.len() > 1
            && outcomes.iter().all(|&(_, outcome)| outcome != Outcome::Success);

        let now = now.into();
        self.registry().start_request(now);
        let peers = Peers { membership: &self.membership, required: 0 };
        // These attempts never incremented the unanswered count, so they must not decrement it.
        let rules = Rules { unresponsive_timeout_ms: 0, ..policy.health };
        for (node, mut outcome) in outcomes {
            if outcome == Outcome::Failure && is_operation_at_fault {
                outcome = Outcome::Cancelled;
            }
            let monitor = node.create_monitor(&rules);
            if let Some(mut attempt) = monitor.presume_attempt(now) {
                monitor.record_outcome(&mut attempt, outcome, None, peers, now);
                monitor.end_attempt(&attempt);
            }
        }
    }
}
