//! A [`Status`] in one atomic word.
//!
//! ```text
//! | timestamp: 32 | score or pass_count: 16 | cause: 2 | epoch: 6 |
//! | backoff_level: 5 | is_flaky: 1 | tag: 2 |
//! ```

use super::atomic::AtomicU64;
use super::atomic::Ordering::{AcqRel, Acquire};
use super::cause::EjectionCause::{ConnectFailures, Failures, Probes, Unresponsive};
use super::clock::Millis;
use super::detector::{EPOCH_COUNT, Event, MAX_BACKOFF_LEVEL, State, Status};
use super::rules::Rules;

const HEALTHY: u64 = 0;
const EJECTED: u64 = 1;
const HALF_OPEN: u64 = 2;
const HALF_OPEN_RESPONDED: u64 = 3;
const TAG_MASK: u64 = 3;

const FLAKY_SHIFT: u32 = 2;
const BACKOFF_SHIFT: u32 = 3;
const EPOCH_SHIFT: u32 = 8;
const CAUSE_SHIFT: u32 = 14;
const COUNTER_SHIFT: u32 = 16;
const TIMESTAMP_SHIFT: u32 = 32;

#[inline]
fn pack(status: Status) -> u64 {
    let (tag, counter, timestamp) = match status.state {
        State::Healthy { score, relapse_deadline } => (HEALTHY, score, relapse_deadline),
        State::Ejected { trial_at, pass_count } => (EJECTED, pass_count.into(), trial_at),
        State::HalfOpen { deadline, pass_count, has_responded } => {
            let tag = if has_responded { HALF_OPEN_RESPONDED } else { HALF_OPEN };
            (tag, pass_count.into(), deadline)
        }
    };
    tag | u64::from(status.is_flaky) << FLAKY_SHIFT
        | u64::from(status.backoff_level) << BACKOFF_SHIFT
        | u64::from(status.epoch) << EPOCH_SHIFT
        | (status.cause as u64) << CAUSE_SHIFT
        | u64::from(counter) << COUNTER_SHIFT
        | u64::from(timestamp) << TIMESTAMP_SHIFT
}

#[inline]
fn unpack(word: u64) -> Status {
    let counter = (word >> COUNTER_SHIFT) as u16;
    let timestamp = (word >> TIMESTAMP_SHIFT) as u32;
    let state = match word & TAG_MASK {
        HEALTHY => State::Healthy { score: counter, relapse_deadline: timestamp },
        EJECTED => State::Ejected { trial_at: timestamp, pass_count: counter as u8 },
        tag => State::HalfOpen {
            deadline: timestamp,
            pass_count: counter as u8,
            has_responded: tag == HALF_OPEN_RESPONDED,
        },
    };
    // `causes` must be in declaration order, because `pack` stores the discriminant.
    let causes = [Failures, ConnectFailures, Unresponsive, Probes];
    Status {
        state,
        epoch: (word >> EPOCH_SHIFT) as u8 % EPOCH_COUNT,
        cause: causes[(word >> CAUSE_SHIFT) as usize % causes.len()],
        backoff_level: (word >> BACKOFF_SHIFT) as u8 & MAX_BACKOFF_LEVEL,
        is_flaky: word >> FLAKY_SHIFT & 1 == 1,
    }
}

/// A change of status. Only the thread whose compare-exchange made the change receives it.
#[derive(Clone, Copy)]
pub(crate) struct Transition {
    pub(crate) before: Status,
    pub(crate) after: Status,
}

pub(crate) struct AtomicStatus(AtomicU64);

impl Default for AtomicStatus {
    fn default() -> Self {
        Self(AtomicU64::new(pack(Status::INITIAL)))
    }
}

impl AtomicStatus {
    #[inline]
    pub(crate) fn load(&self) -> Status {
        unpack(self.0.load(Acquire))
    }

    /// Returns `None` if the status is no longer in `epoch`, or if `event` changes nothing.
    pub(crate) fn apply(
        &self,
        epoch: u8,
        event: Event,
        rules: &Rules,
        now: Millis,
    ) -> Option<Transition> {
        let mut word = self.0.load(Acquire);
        loop {
            let before = unpack(word);
            let after = before.apply(event, rules, now);
            if before.epoch != epoch || after == before {
                return None;
            }
            match self.0.compare_exchange(word, pack(after), AcqRel, Acquire) {
                Ok(_) => return Some(Transition { before, after }),
                Err(current_word) => word = current_word,
            }
        }
    }
}
