//! Outlier detection, as a pure state machine.
//!
//! A healthy node has a score. A failure adds a penalty to the score, a success subtracts 1, and at
//! the threshold the node is ejected. After a backoff the node is half-open: one request at a time
//! is a trial.
//!
//! ```text
//! Healthy ── score reaches the threshold ──▶ Ejected ── a trial is claimed ──▶ HalfOpen
//!    ▲                                          ▲                                 │
//!    │                                          ╰─ it fails, or is cancelled ─────┤
//!    ╰──────────────────────────────────────────── it passes ─────────────────────╯
//! ```

use super::cause::EjectionCause;
use super::clock::Millis;
use super::rules::{Rules, SCORE_UNIT};

pub(crate) const MAX_BACKOFF_LEVEL: u8 = 31;
pub(crate) const EPOCH_COUNT: u8 = 64;
/// A failed trial's penalty is below this only if the node's peers fail nearly as often.
const NEGLIGIBLE_PENALTY: u16 = SCORE_UNIT / 4;

/// The times in a state are [timestamps](Millis::to_timestamp).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// An ejection before `relapse_deadline` doubles the backoff.
    Healthy {
        score: u16,
        relapse_deadline: u32,
    },
    Ejected {
        trial_at: u32,
        pass_count: u8,
    },
    /// At `deadline`, the trial passes if `has_responded` is set, and is otherwise replaced.
    HalfOpen {
        deadline: u32,
        pass_count: u8,
        has_responded: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    pub(crate) state: State,
    /// Counts ejections and returns, modulo [`EPOCH_COUNT`]. An outcome counts only in the epoch in
    /// which its attempt started. Otherwise a slow request from before an ejection would count as a
    /// trial.
    pub(crate) epoch: u8,
    pub(crate) backoff_level: u8,
    /// Whether the score rose in spite of successes, so that one successful trial does not show
    /// recovery.
    pub(crate) is_flaky: bool,
    /// The cause of the latest ejection.
    pub(crate) cause: EjectionCause,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// A good response has started.
    Success,
    Failure {
        penalty: u16,
        may_eject: bool,
        cause: EjectionCause,
    },
    /// Attempts are overdue, and `penalty` is their total. It can eject the node, but is not added
    /// to the score, since the attempts may still be answered.
    Unresponsive {
        penalty: u16,
    },
    /// A request has reached a node that is not healthy, and tries to claim its trial.
    TrialRequested,
    /// A trial's response has completed.
    TrialCompleted,
    /// The backoff counts from `started_at`, so that a trial that hung does not make it longer.
    TrialFailed {
        penalty: u16,
        is_connect_failure: bool,
        started_at: Millis,
    },
    /// The node answered a trial with `Outcome::Busy`.
    TrialRejected,
    /// The `deadline` identifies the trial.
    TrialCancelled {
        deadline: u32,
    },
}

impl Status {
    pub(crate) const INITIAL: Self = Self {
        state: State::Healthy { score: 0, relapse_deadline: 0 },
        epoch: 0,
        backoff_level: 0,
        is_flaky: false,
        cause: EjectionCause::Failures,
    };

    #[inline]
    pub(crate) fn is_healthy(self) -> bool {
        matches!(self.state, State::Healthy { .. })
    }

    /// Whether a trial has been due for `delay_ms`.
    pub(crate) fn is_trial_due(self, delay_ms: u32, rules: &Rules, now: Millis) -> bool {
        let (due_at, max_wait_ms) = match self.state {
            State::Healthy { .. } => return false,
            State::Ejected { trial_at, .. } => (trial_at, rules.max_backoff_ms),
            State::HalfOpen { deadline, .. } => (deadline, rules.trial_timeout_ms),
        };
        !now.is_before(due_at.wrapping_add(delay_ms), max_wait_ms + delay_ms)
    }

    /// The transition function. An event that does not apply to the state changes nothing.
    pub(crate) fn apply(self, event: Event, rules: &Rules, now: Millis) -> Self {
        match self.state {
            State::Healthy { score, relapse_deadline } => {
                self.apply_while_healthy(score, relapse_deadline, event, rules, now)
            }
            State::Ejected { pass_count, .. } | State::HalfOpen { pass_count, .. } => {
                self.apply_while_ejected(pass_count, event, rules, now)
            }
        }
    }

    fn apply_while_healthy(
        self,
        score: u16,
        relapse_deadline: u32,
        event: Event,
        rules: &Rules,
        now: Millis,
    ) -> Self {
        let with_score = |score| Self { state: State::Healthy { score, relapse_deadline }, ..self };
        let reaches_threshold = |penalty| score.saturating_add(penalty) >= rules.ejection_score();
        let eject = |cause| {
            let is_relapse = now.is_before(relapse_deadline, rules.max_backoff_ms);
            let level = if is_relapse { self.backoff_level + 1 } else { 1 };
            Self {
                epoch: (self.epoch + 1) % EPOCH_COUNT,
                cause,
                ..self.back_off(level, rules, now)
            }
        };
        match event {
            Event::Success => {
                let score = score.saturating_sub(SCORE_UNIT);
                Self { is_flaky: score > 0, ..with_score(score) }
            }
            Event::Unresponsive { penalty } if reaches_threshold(penalty) => {
                eject(EjectionCause::Unresponsive)
            }
            Event::Failure { penalty, may_eject: true, cause } if reaches_threshold(penalty) => {
                eject(cause)
            }
            Event::Failure { penalty, .. } => {
                with_score((score + penalty).min(rules.ejection_score()))
            }
            _ => self,
        }
    }

    fn apply_while_ejected(self, pass_count: u8, event: Event, rules: &Rules, now: Millis) -> Self {
        let has_responded = matches!(self.state, State::HalfOpen { has_responded: true, .. });
        let open_trial = |has_responded| {
            let deadline = now.to_deadline(rules.trial_timeout_ms);
            Self { state: State::HalfOpen { deadline, pass_count, has_responded }, ..self }
        };
        let is_open_trial = |trial_deadline| match self.state {
            State::HalfOpen { deadline, .. } => deadline == trial_deadline,
            _ => false,
        };
        match event {
            Event::Success if !has_responded => open_trial(true),
            Event::TrialRequested if self.is_trial_due(0, rules, now) => {
                if has_responded {
                    self.pass_trial(pass_count, rules, now).apply(event, rules, now)
                } else {
                    open_trial(false)
                }
            }
            Event::TrialCompleted => self.pass_trial(pass_count, rules, now),
            // The node's peers fail nearly as much, as they do when the origin is down.
            Event::TrialFailed {
                penalty: ..NEGLIGIBLE_PENALTY, is_connect_failure: false, ..
            } => self.restore(rules, now),
            Event::TrialFailed { penalty, started_at, .. } => {
                let level = match penalty {
                    // No peer is healthy. With no backoff, a whole fleet returns together.
                    0 => 0,
                    1..SCORE_UNIT => self.backoff_level,
                    _ => self.backoff_level + 1,
                };
                self.back_off(level, rules, started_at)
            }
            Event::TrialRejected => self.back_off(self.backoff_level, rules, now),
            Event::TrialCancelled { deadline } if is_open_trial(deadline) => {
                self.allow_trial(pass_count, now)
            }
            _ => self,
        }
    }

    fn back_off(self, level: u8, rules: &Rules, started_at: Millis) -> Self {
        let backoff_level = level.min(MAX_BACKOFF_LEVEL);
        let trial_at = started_at.to_deadline(rules.get_backoff_ms(backoff_level));
        Self { state: State::Ejected { trial_at, pass_count: 0 }, backoff_level, ..self }
    }

    fn allow_trial(self, pass_count: u8, now: Millis) -> Self {
        Self { state: State::Ejected { trial_at: now.to_timestamp(), pass_count }, ..self }
    }

    fn pass_trial(self, pass_count: u8, rules: &Rules, now: Millis) -> Self {
        if self.is_flaky && pass_count + 1 < rules.tolerance.flaky_trial_count {
            self.allow_trial(pass_count + 1, now)
        } else {
            self.restore(rules, now)
        }
    }

    fn restore(self, rules: &Rules, now: Millis) -> Self {
        let relapse_deadline = now.to_deadline(rules.max_backoff_ms);
        Self {
            state: State::Healthy { score: 0, relapse_deadline },
            epoch: (self.epoch + 1) % EPOCH_COUNT,
            is_flaky: false,
            ..self
        }
    }
}
