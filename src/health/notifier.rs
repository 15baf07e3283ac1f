//! Delivers one node's health events in order, with no lock.
//!
//! One thread at a time delivers. Other threads only set `HAS_CHANGED`, which makes the delivering
//! thread read the node's health again. So ejection and recovery events alternate, and the last
//! event matches the node's latest state.

use super::atomic::AtomicU8;
use super::atomic::Ordering::{AcqRel, Acquire};

const IS_DELIVERING: u8 = 1;
const HAS_CHANGED: u8 = 2;
const WAS_REPORTED_EJECTED: u8 = 4;

#[derive(Default)]
pub(crate) struct Notifier(AtomicU8);

impl Notifier {
    /// Call this after each change. If the node has been ejected or has returned since the last
    /// delivery, it calls `deliver` with the cause of the ejection, or with `None`. `deliver` may
    /// call this again.
    pub(crate) fn notify<C>(&self, get_cause: impl Fn() -> Option<C>, deliver: impl Fn(Option<C>)) {
        if self.0.fetch_or(IS_DELIVERING | HAS_CHANGED, AcqRel) & IS_DELIVERING != 0 {
            return;
        }
        loop {
            let mut flags = self.0.fetch_and(!HAS_CHANGED, AcqRel) & !HAS_CHANGED;
            let cause = get_cause();
            if cause.is_some() != (flags & WAS_REPORTED_EJECTED != 0) {
                self.0.fetch_xor(WAS_REPORTED_EJECTED, AcqRel);
                flags ^= WAS_REPORTED_EJECTED;
                let guard = UnwindGuard(self);
                deliver(cause);
                std::mem::forget(guard);
            }
            if self.0.compare_exchange(flags, flags & !IS_DELIVERING, AcqRel, Acquire).is_ok() {
                return;
            }
        }
    }
}

/// Clears [`IS_DELIVERING`] if a listener panics, so that later events are delivered.
struct UnwindGuard<'a>(&'a Notifier);

impl Drop for UnwindGuard<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_and(!IS_DELIVERING, AcqRel);
    }
}
