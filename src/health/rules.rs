//! The parameters of outlier detection.

/// Scores are fixed-point numbers. `SCORE_UNIT` is 1.0, the amount that a success subtracts.
pub(crate) const SCORE_UNIT: u16 = 32;
/// The penalty of a failure for which only the node can be at fault.
pub(crate) const MAX_PENALTY: u16 = 4 * SCORE_UNIT;

/// The settings of a [`Policy`](crate::Policy) that concern one node's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rules {
    /// The number of failures at [`MAX_PENALTY`] that eject a node.
    pub(crate) failure_threshold: u8,
    pub(crate) initial_backoff_ms: u32,
    pub(crate) max_backoff_ms: u32,
    pub(crate) trial_timeout_ms: u32,
    /// 0 disables the detection of unresponsive nodes.
    pub(crate) unresponsive_timeout_ms: u32,
    pub(crate) tolerance: Tolerance,
}

/// The safeguards against ejecting a node for failures that it did not cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tolerance {
    /// The minimum penalty of a failure, however much other nodes fail.
    pub(crate) min_penalty: u16,
    /// The period after a response in which repeated failures of one key are ignored, and
    /// ejections are capped.
    pub(crate) grace_period_ms: u16,
    /// The number of trials that a node must pass if it was ejected in spite of some successes.
    pub(crate) flaky_trial_count: u8,
    /// Whether a request may be the cause of its own failure. If so, a retry is never used as a
    /// trial.
    pub(crate) may_blame_request: bool,
    /// Whether ejected nodes are used when no healthy node is left.
    pub(crate) has_last_resort: bool,
}

impl Tolerance {
    pub(crate) const DEFAULT: Self = Self {
        min_penalty: 0,
        grace_period_ms: 1000,
        flaky_trial_count: 3,
        may_blame_request: true,
        has_last_resort: true,
    };

    pub(crate) const FAIL_FAST: Self = Self {
        min_penalty: MAX_PENALTY,
        grace_period_ms: 0,
        flaky_trial_count: 1,
        may_blame_request: false,
        has_last_resort: false,
    };
}

impl Rules {
    pub(crate) const DEFAULT: Self = Self {
        failure_threshold: 5,
        initial_backoff_ms: 1_000,
        max_backoff_ms: 10_000,
        trial_timeout_ms: 10_000,
        unresponsive_timeout_ms: 0,
        tolerance: Tolerance::DEFAULT,
    };

    pub(crate) fn ejection_score(&self) -> u16 {
        u16::from(self.failure_threshold) * MAX_PENALTY
    }

    /// Level 0 is no backoff, level 1 is the initial one, and each further level doubles it.
    pub(crate) fn get_backoff_ms(&self, level: u8) -> u32 {
        let Some(doubling_count) = level.checked_sub(1) else { return 0 };
        let uncapped_ms = u64::from(self.initial_backoff_ms) << doubling_count;
        uncapped_ms.min(self.max_backoff_ms.into()) as u32
    }
}
