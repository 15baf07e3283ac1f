//! The attempts that a node has left unanswered, under a policy with an unresponsive timeout.

use std::sync::atomic::{AtomicU16, AtomicU32, Ordering::Relaxed};

use super::clock::Millis;

/// The attempts since the node's latest response that have not failed, and when the first started.
///
/// Racing threads may lose an update. The next response corrects that, so no request pays for an
/// atomic read-modify-write.
#[derive(Default)]
pub(super) struct Unanswered {
    first_started_at: AtomicU32,
    count: AtomicU16,
}

impl Unanswered {
    #[inline]
    pub(super) fn increment(&self, now: Millis) {
        let count = self.count.load(Relaxed);
        if count == 0 {
            self.first_started_at.store(now.to_timestamp(), Relaxed);
        }
        self.count.store(count.saturating_add(1), Relaxed);
    }

    pub(super) fn decrement(&self) {
        self.count.store(self.count.load(Relaxed).saturating_sub(1), Relaxed);
    }

    #[inline]
    pub(super) fn clear(&self) {
        self.count.store(0, Relaxed);
    }

    /// Returns `count` if the first attempt has waited for `timeout_ms`, and otherwise 0.
    #[inline]
    pub(super) fn count_overdue(&self, timeout_ms: u32, now: Millis) -> u16 {
        let waited_ms = now.elapsed_since(self.first_started_at.load(Relaxed));
        if waited_ms >= timeout_ms as i32 { self.count.load(Relaxed) } else { 0 }
    }
}
