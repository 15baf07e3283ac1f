//! A node's requests in flight.

use super::atomic::AtomicU32;
use super::atomic::Ordering::{AcqRel, Acquire};

/// Both counts only rise, and wrap. So a reader that loads many nodes' started counts first, and
/// their finished counts afterwards, never sees more requests than there were at one moment.
#[derive(Default)]
pub(crate) struct Load {
    started_count: AtomicU32,
    finished_count: AtomicU32,
}

impl Load {
    #[inline]
    pub(crate) fn started_count(&self) -> u32 {
        self.started_count.load(Acquire)
    }

    #[inline]
    pub(crate) fn finished_count(&self) -> u32 {
        self.finished_count.load(Acquire)
    }

    /// The number of requests in flight at one moment. Retries if one finishes between the loads.
    #[inline]
    pub(crate) fn in_flight(&self) -> u32 {
        loop {
            let finished_count = self.finished_count();
            let started_count = self.started_count();
            if finished_count == self.finished_count() {
                return started_count.wrapping_sub(finished_count);
            }
        }
    }

    /// Counts one more request, if `has_room` accepts the number in flight before it. That number
    /// is never too low, so racing threads cannot exceed a limit.
    #[inline(always)]
    pub(crate) fn try_start(&self, has_room: impl Fn(u32) -> bool) -> bool {
        loop {
            let finished_count = self.finished_count();
            let started_count = self.started_count();
            if !has_room(started_count.wrapping_sub(finished_count)) {
                return false;
            }
            let next_count = started_count.wrapping_add(1);
            if self
                .started_count
                .compare_exchange(started_count, next_count, AcqRel, Acquire)
                .is_ok()
            {
                return true;
            }
        }
    }

    #[inline]
    pub(crate) fn finish(&self) {
        self.finished_count.fetch_add(1, AcqRel);
    }
}
