//! How far a node has warmed up, and when it last took over keys from other nodes.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::clock::Millis;
use crate::digest::mix;

/// The sentinel of a [`Ramp`] whose node is fully warm.
const NO_RAMP: u64 = u64::MAX;
/// The sentinel of a [`Ramp`] that starts with the next request.
const NOT_STARTED: u64 = u64::MAX - 1;
/// If `now` is over this many milliseconds before a stored time, the clock has stepped back.
const CLOCK_STEP_MS: u64 = 1000;

/// The start time of a node's warm-up. Each request's policy gives the warm-up period.
pub(crate) struct Ramp(AtomicU64);

impl Default for Ramp {
    fn default() -> Self {
        Self(AtomicU64::new(NO_RAMP))
    }
}

impl Ramp {
    /// The ramp will start with the next request, since the caller does not know the time.
    pub(super) fn schedule(&self) {
        self.0.store(NOT_STARTED, Relaxed);
    }

    pub(super) fn restart(&self, now: Millis) {
        self.0.store(now.0, Relaxed);
    }

    #[inline]
    pub(super) fn start_if_scheduled(&self, now: Millis) {
        if self.0.load(Relaxed) == NOT_STARTED {
            let _ = self.0.compare_exchange(NOT_STARTED, now.0, Relaxed, Relaxed);
        }
    }

    /// The milliseconds that the ramp has run, up to `period_ms`, at which the node is warm.
    #[inline]
    pub(crate) fn get_progress_ms(&self, period_ms: u32, now: Millis) -> u32 {
        match self.0.load(Relaxed) {
            NOT_STARTED => 0,
            // The node counts as warm if the clock has stepped back, or `started_at` is `NO_RAMP`.
            started_at if now.0 + CLOCK_STEP_MS < started_at => period_ms,
            started_at => now.0.saturating_sub(started_at).min(period_ms.into()) as u32,
        }
    }
}

/// How far into a ramp of `period_ms` a node starts to take a key. It is uniform and fixed for each
/// pair of a key and a node, so a node keeps each key that it has taken.
pub(crate) fn get_admission_ms(key_hash: u32, node_seed: u64, period_ms: u32) -> u32 {
    // `fraction` ÷ 2³² is uniform in [0, 1), so the result is in `0..period_ms`.
    let fraction = mix(node_seed ^ !u64::from(key_hash)) >> 32;
    ((fraction * u64::from(period_ms)) >> 32) as u32
}

/// The timestamp at which a node last joined, returned or gained weight. It is 0 for a node that
/// has done none of those since its first ring was built.
#[derive(Default)]
pub(crate) struct Arrival(AtomicU32);

impl Arrival {
    pub(crate) fn record(&self, now: Millis) {
        // Timestamp 0 is reserved for "no arrival".
        self.0.store(now.to_timestamp().max(1), Relaxed);
    }

    pub(super) fn timestamp(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// The milliseconds since the arrival, or `u32::MAX` if there was none.
    pub(crate) fn get_age_ms(&self, now: Millis) -> u32 {
        match self.timestamp() {
            0 => u32::MAX,
            timestamp if now.is_before(timestamp, CLOCK_STEP_MS as u32) => 0,
            timestamp => now.to_timestamp().wrapping_sub(timestamp),
        }
    }
}
