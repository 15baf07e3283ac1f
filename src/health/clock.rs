//! The caller's clock.

use std::time::Duration;

/// The largest difference between two threads' readings of the clock.
const MAX_SKEW_MS: u32 = 100;

/// A time on the caller's clock, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Millis(pub(crate) u64);

/// Most times are stored as timestamps: their low 32 bits, which wrap every 49 days.
impl Millis {
    #[inline]
    pub(crate) fn to_timestamp(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    pub(crate) fn to_deadline(self, delay_ms: u32) -> u32 {
        self.to_timestamp().wrapping_add(delay_ms)
    }

    /// The milliseconds since `timestamp`, which are negative if it is in the future.
    #[inline]
    pub(crate) fn elapsed_since(self, timestamp: u32) -> i32 {
        self.to_timestamp().wrapping_sub(timestamp) as i32
    }

    /// Whether `deadline` is in the future. A deadline over `max_delay_ms` (plus skew) away counts
    /// as passed: either the timestamp has wrapped, or the clock has stepped back.
    #[inline]
    pub(crate) fn is_before(self, deadline: u32, max_delay_ms: u32) -> bool {
        let remaining_ms = deadline.wrapping_sub(self.to_timestamp());
        (1..=max_delay_ms + MAX_SKEW_MS).contains(&remaining_ms)
    }
}

impl From<Duration> for Millis {
    #[inline]
    fn from(now: Duration) -> Self {
        // The modulus keeps the product well below `u64::MAX` and `u64::MAX - 1`, which are
        // sentinels.
        Self(now.as_secs() % (1 << 50) * 1000 + u64::from(now.subsec_millis()))
    }
}
