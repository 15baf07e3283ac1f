//! A model of one node's outlier detection, as `docs/routing.md` describes it, with plain fields in
//! place of atomics. Times are in milliseconds, and scores in units of 1/32.

use std::time::Duration;

use compact_ketama::{Health, Outcome, Policy};

const FAILURE_THRESHOLD: u8 = 2;
const INITIAL_BACKOFF: u64 = 10;
const MAX_BACKOFF: u64 = 70;
const TRIAL_TIMEOUT: u64 = 25;
const GRACE_PERIOD: u64 = 1000;
const SCORE_UNIT: u32 = 32;
const MAX_PENALTY: u32 = 4 * SCORE_UNIT;
const MAX_FAILURE_RATE: u32 = 65_535;
/// Each outcome has a weight of 1/8 in the moving average.
const FAILURE_RATE_DIVISOR: u32 = 8;
const FLAKY_TRIAL_COUNT: u32 = 3;
const EJECTION_SCORE: u32 = MAX_PENALTY * FAILURE_THRESHOLD as u32;

pub fn create_policy(fails_fast: bool) -> Policy {
    let [initial_backoff, max_backoff, trial_timeout] =
        [INITIAL_BACKOFF, MAX_BACKOFF, TRIAL_TIMEOUT].map(Duration::from_millis);
    let policy = if fails_fast { Policy::default().failing_fast() } else { Policy::default() };
    let policy = policy.with_ejection_after(FAILURE_THRESHOLD).unwrap();
    policy
        .with_backoff(initial_backoff, max_backoff)
        .unwrap()
        .with_trial_timeout(trial_timeout)
        .unwrap()
}

#[derive(Clone, Copy)]
pub struct Attempt {
    epoch: u32,
    trial_deadline: Option<u64>,
    has_responded: bool,
    updated_at: u64,
}

#[derive(Clone, Debug, Default)]
pub struct NodeState {
    pub fails_fast: bool,
    pub is_drained: bool,
    pub may_be_warming: bool,
    /// Incremented at each ejection and return, to identify attempts from an earlier epoch.
    epoch: u32,
    score: u32,
    /// A moving average, in which `MAX_FAILURE_RATE` means that every request fails.
    failure_rate: u32,
    /// Whether the node had successes between its failures, and so must pass three trials.
    is_flaky: bool,
    pass_count: u32,
    /// `Some` while the node is ejected.
    next_trial_at: Option<u64>,
    is_trial_open: bool,
    has_trial_responded: bool,
    backoff: u64,
    returned_at: Option<u64>,
    responded_at: Option<u64>,
    last_failed_key: u32,
}

impl NodeState {
    pub fn new(fails_fast: bool, may_be_warming: bool) -> Self {
        Self { fails_fast, may_be_warming, ..Self::default() }
    }

    pub fn health(&self) -> Health {
        match self {
            Self { is_drained: true, .. } => Health::Drained,
            Self { next_trial_at: Some(_), .. } => Health::Ejected,
            _ => Health::Up,
        }
    }

    pub fn is_ejected(&self) -> bool {
        self.next_trial_at.is_some()
    }

    pub fn is_available(&self, key: u32, is_retry: bool, now: u64) -> bool {
        let is_due = |due_at| {
            if self.fails_fast {
                now >= due_at
            } else if key == self.last_failed_key {
                // The key may have caused the failure, so it waits for one more backoff period.
                !is_retry && now >= due_at + self.backoff
            } else {
                !is_retry && now >= due_at
            }
        };
        !self.is_drained && self.next_trial_at.is_none_or(is_due)
    }

    pub fn start_attempt(&mut self, is_last_resort: bool, now: u64) -> Attempt {
        if !is_last_resort && self.has_trial_responded {
            self.pass_trial(now);
        }
        let is_trial = !is_last_resort && self.is_ejected();
        let trial_deadline = if is_trial { Some(self.open_trial(now)) } else { None };
        Attempt { epoch: self.epoch, trial_deadline, has_responded: false, updated_at: now }
    }

    /// `peers` are the other eligible nodes that are not drained.
    pub fn record_outcome(
        &mut self,
        attempt: &mut Attempt,
        outcome: Outcome,
        key: u32,
        peers: &[Self],
        now: u64,
    ) {
        match outcome {
            Outcome::Success => self.record_success(attempt, now),
            Outcome::Failure | Outcome::ConnectFailure => {
                self.record_failure(attempt, outcome == Outcome::ConnectFailure, key, peers, now);
            }
            Outcome::Busy => {
                self.responded_at = Some(now);
                if attempt.trial_deadline.is_some() {
                    self.back_off(self.backoff, now);
                }
            }
            _ => self.end_attempt(attempt, now),
        }
    }

    /// Ends an attempt that succeeded, was cancelled or was never reported.
    pub fn end_attempt(&mut self, attempt: &Attempt, last_request_time: u64) {
        let now = last_request_time.max(attempt.updated_at);
        if attempt.epoch != self.epoch || attempt.trial_deadline.is_none() {
            return;
        }
        if attempt.has_responded {
            self.pass_trial(now);
        } else if self.is_trial_open && self.next_trial_at == attempt.trial_deadline {
            self.close_trial(now);
        }
    }

    fn record_success(&mut self, attempt: &mut Attempt, now: u64) {
        self.responded_at = Some(now);
        self.failure_rate -= self.failure_rate.div_ceil(FAILURE_RATE_DIVISOR);
        attempt.has_responded = true;
        if self.is_ejected() {
            if !self.has_trial_responded {
                self.open_trial(now);
            }
            self.has_trial_responded = true;
            self.last_failed_key = 0;
            attempt.trial_deadline = self.next_trial_at;
        } else if self.score > 0 {
            self.score = self.score.saturating_sub(SCORE_UNIT);
            self.is_flaky = self.score > 0;
        }
    }

    fn record_failure(
        &mut self,
        attempt: &Attempt,
        is_refused: bool,
        key: u32,
        peers: &[Self],
        now: u64,
    ) {
        let is_trial = attempt.trial_deadline.is_some();
        if self.is_ejected() && !is_trial {
            return;
        }
        let is_repeated_key = !is_refused && self.last_failed_key == key;
        if !is_refused {
            self.last_failed_key = key;
        }
        let penalty = if self.fails_fast { MAX_PENALTY } else { compute_penalty(peers) };
        if is_trial {
            // A low penalty means that the peers fail too, so the node may not be at fault.
            return match penalty {
                ..8 if !is_refused => self.restore(now),
                0 => self.back_off(0, now),
                1..SCORE_UNIT => self.back_off(self.backoff, now),
                _ => self.back_off(self.get_doubled_backoff(), now),
            };
        }

        let is_in_grace_period = !is_refused
            && !self.fails_fast
            && self.responded_at.is_some_and(|responded_at| now < responded_at + GRACE_PERIOD);
        if is_in_grace_period && is_repeated_key {
            return;
        }
        if !is_refused {
            self.failure_rate += (MAX_FAILURE_RATE - self.failure_rate) / FAILURE_RATE_DIVISOR;
        }
        self.score =
            EJECTION_SCORE.min(self.score + if is_refused { MAX_PENALTY } else { penalty });
        let ejected_count = peers.iter().filter(|peer| peer.is_ejected()).count();
        // Nodes that still respond are ejected only up to a tenth of the fleet, or one node.
        let is_capped = is_in_grace_period && ejected_count >= ((peers.len() + 1) / 10).max(1);
        if self.score == EJECTION_SCORE && !is_capped {
            let has_returned_recently =
                self.returned_at.is_some_and(|returned_at| now < returned_at + MAX_BACKOFF);
            self.back_off(
                if has_returned_recently { self.get_doubled_backoff() } else { INITIAL_BACKOFF },
                now,
            );
            self.epoch += 1;
        }
    }

    fn get_doubled_backoff(&self) -> u64 {
        (2 * self.backoff).clamp(INITIAL_BACKOFF, MAX_BACKOFF)
    }

    fn open_trial(&mut self, now: u64) -> u64 {
        self.is_trial_open = true;
        *self.next_trial_at.insert(now + TRIAL_TIMEOUT)
    }

    fn close_trial(&mut self, next_trial_at: u64) {
        self.next_trial_at = Some(next_trial_at);
        self.is_trial_open = false;
        self.has_trial_responded = false;
    }

    fn back_off(&mut self, backoff: u64, now: u64) {
        self.close_trial(now + backoff);
        self.backoff = backoff;
        self.pass_count = 0;
    }

    fn pass_trial(&mut self, now: u64) {
        self.close_trial(now);
        self.pass_count += 1;
        if self.fails_fast || !self.is_flaky || self.pass_count == FLAKY_TRIAL_COUNT {
            self.restore(now);
        }
    }

    fn restore(&mut self, now: u64) {
        *self = Self {
            epoch: self.epoch + 1,
            returned_at: Some(now),
            backoff: self.backoff,
            is_drained: self.is_drained,
            responded_at: self.responded_at,
            last_failed_key: self.last_failed_key,
            ..Self::new(self.fails_fast, true)
        };
    }
}

/// Returns log₂((1 + mean) / (2 × mean)) in score units, up to `MAX_PENALTY`, where `mean` is the
/// mean failure rate of the `peers` that are not ejected. A higher `mean` gives a lower penalty.
fn compute_penalty(peers: &[NodeState]) -> u32 {
    let rates: Vec<_> =
        peers.iter().filter(|peer| !peer.is_ejected()).map(|peer| peer.failure_rate).collect();
    if rates.is_empty() {
        return 0;
    }
    let mean = rates.iter().sum::<u32>() as f32 / rates.len() as f32 / MAX_FAILURE_RATE as f32;
    ((((1.0 + mean) / (2.0 * mean)).log2() * SCORE_UNIT as f32) as u32).min(MAX_PENALTY)
}
