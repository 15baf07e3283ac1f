//! Turns what happens to one attempt into events for its node's outlier detection.

use std::sync::atomic::Ordering::Relaxed;

use super::cause::EjectionCause;
use super::clock::Millis;
use super::detector::{Event, State, Status};
use super::node_state::NodeState;
use super::outcome::Outcome;
use super::peers::PeerSummary;
use super::rules::{MAX_PENALTY, Rules};
use super::slab::StateRef;
use crate::node::Profile;

/// An attempt that is cancelled within `unresponsive_timeout_ms / EARLY_CANCEL_DIVISOR` does not
/// count against its node.
const EARLY_CANCEL_DIVISOR: u32 = 20;

/// One request on one node.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    /// The time at which the response started or, until then, the time at which the attempt
    /// started.
    pub(crate) updated_at: Millis,
    /// If the attempt is a trial, the deadline that identifies it.
    trial_deadline: Option<u32>,
    epoch: u8,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Pending,
    Responding,
    Finished,
}

/// The nodes that a failing node is compared with: a sample of those that could have served the
/// request. They are read only when an attempt fails or is overdue.
pub(crate) trait PeerSource: Copy {
    fn iter_states(&self) -> impl Iterator<Item = &NodeState>;
}

/// A node's outlier detection, under one request's rules.
#[derive(Clone, Copy)]
pub(crate) struct Monitor<'a> {
    pub(crate) node: &'a Profile,
    pub(crate) state: &'a StateRef,
    pub(crate) rules: &'a Rules,
}

impl Monitor<'_> {
    /// Starts an attempt. On an ejected node, claims the trial unless `is_last_resort` is set.
    /// Returns `None` if the trial is not due or another request has claimed it.
    #[inline(always)]
    pub(crate) fn start_attempt(self, is_last_resort: bool, now: Millis) -> Option<Attempt> {
        let state: &NodeState = self.state;
        let status = state.status.load();
        let attempt = if status.is_healthy() || is_last_resort {
            Attempt {
                updated_at: now,
                trial_deadline: None,
                epoch: status.epoch,
                phase: Phase::Pending,
            }
        } else {
            self.claim_trial(now)?
        };
        state.ramp.start_if_scheduled(now);
        if self.rules.unresponsive_timeout_ms != 0 {
            state.unanswered.increment(now);
        }
        Some(attempt)
    }

    /// Returns an ordinary attempt if the node is healthy. Otherwise claims its trial, and returns
    /// `None` if that fails.
    #[cold]
    pub(crate) fn claim_trial(self, now: Millis) -> Option<Attempt> {
        let status = self.state.status.load();
        if status.is_healthy() {
            return Some(Attempt::from_status(status, now));
        }
        let status = self.apply_event(status.epoch, Event::TrialRequested, now)?;
        Some(Attempt::from_status(status, now))
    }

    /// Creates the attempt for a request that did not call `start_attempt`. Returns `None` if the
    /// node is ejected and no trial is open or due, since the request must then predate the
    /// ejection.
    pub(crate) fn presume_attempt(self, now: Millis) -> Option<Attempt> {
        let status = self.state.status.load();
        match status.state {
            State::HalfOpen { .. } => Some(Attempt::from_status(status, now)),
            _ => self.claim_trial(now),
        }
    }

    /// Records the `outcome` of `attempt`. `key_hash` is `None` unless the request had exactly one
    /// key.
    #[inline(always)]
    pub(crate) fn record_outcome(
        self,
        attempt: &mut Attempt,
        outcome: Outcome,
        key_hash: Option<u32>,
        peers: impl PeerSource,
        now: Millis,
    ) {
        match (attempt.phase, outcome) {
            (Phase::Finished, _) | (Phase::Responding, Outcome::Success) => return,
            (Phase::Pending, Outcome::Success) => return self.record_success(attempt, now),
            (_, Outcome::Failure | Outcome::ConnectFailure) => {
                self.record_failure(*attempt, outcome, key_hash, peers, now);
            }
            (_, Outcome::Busy) => self.record_rejection(*attempt, now),
            (_, Outcome::Cancelled) => self.record_cancellation(*attempt, now),
        }
        attempt.phase = Phase::Finished;
    }

    /// Ends an attempt. One that has responded is complete, and one that has not is cancelled.
    #[inline(always)]
    pub(crate) fn end_attempt(self, attempt: &Attempt) {
        let is_unanswered =
            attempt.phase == Phase::Pending && self.rules.unresponsive_timeout_ms != 0;
        if is_unanswered || attempt.trial_deadline.is_some() {
            self.end_monitored_attempt(*attempt);
        }
    }

    /// Counts overdue attempts as failures, and returns whether that ejected the node.
    #[cold]
    pub(crate) fn eject_if_unresponsive(self, peers: impl PeerSource, now: Millis) -> bool {
        let Some((epoch, event)) = self.check_unresponsive(peers, now) else { return false };
        self.apply_event(epoch, event, now).is_some()
    }

    /// If the overdue attempts are enough to eject the node, returns the current epoch and the
    /// event that would eject it.
    pub(crate) fn check_unresponsive(
        self,
        peers: impl PeerSource,
        now: Millis,
    ) -> Option<(u8, Event)> {
        let timeout_ms = self.rules.unresponsive_timeout_ms;
        let overdue_count = self.state.unanswered.count_overdue(timeout_ms, now);
        let status = self.state.status.load();
        let to_event =
            |penalty| Event::Unresponsive { penalty: overdue_count.saturating_mul(penalty) };
        // If even the maximum penalty would not eject the node, skip reading the peers.
        if status.apply(to_event(MAX_PENALTY), self.rules, now) == status {
            return None;
        }
        // A peer that is halfway to its own timeout counts as failing.
        let get_failure_rate = |peer: &NodeState| {
            let is_overdue = peer.unanswered.count_overdue(timeout_ms / 2, now) > 0;
            if is_overdue { u16::MAX } else { peer.failure_rate() }
        };
        let peers = PeerSummary::new(self.state, peers.iter_states(), get_failure_rate);
        let event = to_event(peers.compute_penalty());
        (status.apply(event, self.rules, now) != status).then_some((status.epoch, event))
    }

    #[inline(always)]
    fn record_success(self, attempt: &mut Attempt, now: Millis) {
        let state: &NodeState = self.state;
        let timeout_ms = self.rules.unresponsive_timeout_ms;
        let is_late = timeout_ms != 0 && now.0 >= attempt.updated_at.0 + u64::from(timeout_ms);
        let has_zero_score = matches!(state.status.load().state, State::Healthy { score: 0, .. });
        if is_late || !has_zero_score || state.failure_rate() != 0 {
            attempt.trial_deadline = self.record_recovery(attempt.epoch, is_late, now);
        }
        self.record_response(state, now);
        attempt.phase = Phase::Responding;
        attempt.updated_at = now;
    }

    #[inline(always)]
    fn record_response(self, state: &NodeState, now: Millis) {
        let grace_period_ms = self.rules.tolerance.grace_period_ms.into();
        state.grace_deadline.store(now.to_deadline(grace_period_ms), Relaxed);
        state.unanswered.clear();
    }

    /// Applies a success to the node's failure rate and status. Returns the trial's deadline if the
    /// node is ejected: even a last-resort attempt becomes a trial once the node has responded.
    #[inline(never)]
    fn record_recovery(self, epoch: u8, is_late: bool, now: Millis) -> Option<u32> {
        if is_late {
            // A late response raises the failure rate that other nodes are compared with, once for
            // each overdue attempt that it clears. So a fleet that is slow throughout ejects no
            // node.
            let timeout_ms = self.rules.unresponsive_timeout_ms;
            let overdue_count = self.state.unanswered.count_overdue(timeout_ms, now);
            self.state.raise_failure_rate(overdue_count.max(1));
        } else {
            self.state.lower_failure_rate();
        }
        self.apply_event(epoch, Event::Success, now);
        let status = self.state.status.load();
        if status.epoch != epoch || status.is_healthy() {
            return None;
        }
        self.state.last_failed_key.store(0, Relaxed);
        Attempt::from_status(status, now).trial_deadline
    }

    #[cold]
    fn record_failure(
        self,
        attempt: Attempt,
        outcome: Outcome,
        key_hash: Option<u32>,
        peers: impl PeerSource,
        now: Millis,
    ) {
        let state: &NodeState = self.state;
        let tolerance = self.rules.tolerance;
        if attempt.phase == Phase::Pending && self.rules.unresponsive_timeout_ms != 0 {
            state.unanswered.decrement();
        }
        let status = state.status.load();
        let is_trial = attempt.trial_deadline.is_some();
        if status.epoch != attempt.epoch || !(status.is_healthy() || is_trial) {
            return;
        }

        // Neither the request nor the origin can cause a connect failure, so it always counts in
        // full.
        let is_connect_failure = outcome == Outcome::ConnectFailure;
        let is_repeated_key = !is_connect_failure
            && key_hash.is_some_and(|hash| state.last_failed_key.swap(hash, Relaxed) == hash);
        let is_in_grace_period = tolerance.grace_period_ms > 0
            && now.is_before(state.grace_deadline.load(Relaxed), tolerance.grace_period_ms.into());
        let summarize_peers =
            || PeerSummary::new(state, peers.iter_states(), NodeState::failure_rate);

        let event = if is_trial {
            let penalty = summarize_peers().compute_penalty().max(tolerance.min_penalty);
            Event::TrialFailed { penalty, is_connect_failure, started_at: attempt.updated_at }
        } else if is_connect_failure {
            Event::Failure {
                penalty: MAX_PENALTY,
                may_eject: true,
                cause: EjectionCause::ConnectFailures,
            }
        } else if is_repeated_key && is_in_grace_period {
            return;
        } else {
            state.raise_failure_rate(1);
            let peers = summarize_peers();
            // An overloaded node fails some requests while it answers others, and ejecting it would
            // overload the next node. An interrupted response is no sign of overload.
            let may_be_overloaded = is_in_grace_period && attempt.phase == Phase::Pending;
            Event::Failure {
                penalty: peers.compute_penalty().max(tolerance.min_penalty),
                may_eject: !(may_be_overloaded && peers.is_ejection_cap_reached()),
                cause: EjectionCause::Failures,
            }
        };
        self.apply_event(attempt.epoch, event, now);
    }

    #[cold]
    fn record_rejection(self, attempt: Attempt, now: Millis) {
        self.record_response(self.state, now);
        if attempt.trial_deadline.is_some() {
            self.apply_event(attempt.epoch, Event::TrialRejected, now);
        }
    }

    #[cold]
    fn record_cancellation(self, attempt: Attempt, now: Millis) {
        // If the client waited, the attempt stays unanswered. So a node that hangs is ejected even
        // if no client waits for its own timeout.
        let waited_ms = now.0.saturating_sub(attempt.updated_at.0);
        let early_limit_ms = self.rules.unresponsive_timeout_ms.div_ceil(EARLY_CANCEL_DIVISOR);
        if attempt.phase == Phase::Pending && waited_ms < early_limit_ms.into() {
            self.state.unanswered.decrement();
        }
        if let Some(deadline) = attempt.trial_deadline {
            self.apply_event(attempt.epoch, Event::TrialCancelled { deadline }, now);
        }
    }

    #[cold]
    fn end_monitored_attempt(self, attempt: Attempt) {
        let now = self.state.fleet().last_request_time().max(attempt.updated_at);
        match attempt.phase {
            Phase::Pending => self.record_cancellation(attempt, now),
            Phase::Responding => _ = self.apply_event(attempt.epoch, Event::TrialCompleted, now),
            Phase::Finished => {}
        }
    }

    /// Returns the new status, if this call changed it.
    fn apply_event(self, epoch: u8, event: Event, now: Millis) -> Option<Status> {
        let state = self.state;
        let transition = state.status.apply(epoch, event, self.rules, now)?;
        if transition.before.is_healthy() != transition.after.is_healthy() {
            if transition.after.is_healthy() {
                state.clear_failures();
                state.ramp.restart(now);
                state.arrival.record(now);
            } else if !state.is_failing_probes() {
                state.ejected_at.store(now.0, Relaxed);
            }
            state.fleet().advance_generation();
            state.notify_listener(self.node.name());
        }
        Some(transition.after)
    }
}

impl Attempt {
    /// Creates a pending attempt, which is the trial if `status` is half-open.
    fn from_status(status: Status, now: Millis) -> Self {
        let trial_deadline = match status.state {
            State::HalfOpen { deadline, .. } => Some(deadline),
            _ => None,
        };
        Self { updated_at: now, trial_deadline, epoch: status.epoch, phase: Phase::Pending }
    }
}
