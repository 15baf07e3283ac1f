//! One node's load, health and warm-up.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::time::Duration;

use super::cause::EjectionCause;
use super::clock::Millis;
use super::events::Ejection;
use super::load::Load;
use super::notifier::Notifier;
use super::rules::Rules;
use super::status_word::AtomicStatus;
use super::unanswered::Unanswered;
use super::warm_up::{Arrival, Ramp};

const CONSECUTIVE_PROBE_THRESHOLD: u8 = 3;
/// The failure rate is a moving average that weights the latest outcome 1 ÷ `FAILURE_RATE_WINDOW`.
const FAILURE_RATE_WINDOW: u16 = 8;

// The bits of `NodeState::flags`.
const IS_DRAINED: u8 = 1;
const IS_FAILING_PROBES: u8 = 2;
const IS_RETIRED: u8 = 4;
/// The top bits count the consecutive probes that contradict [`IS_FAILING_PROBES`].
const PROBE_COUNT_UNIT: u8 = 64;

#[derive(Default)]
pub(crate) struct NodeState {
    pub(crate) load: Load,
    pub(super) status: AtomicStatus,
    pub(crate) ramp: Ramp,
    pub(crate) arrival: Arrival,
    pub(super) unanswered: Unanswered,
    /// The timestamp at which the grace period of the latest response ends.
    pub(super) grace_deadline: AtomicU32,
    /// The time of the latest ejection, in full, since an ejection can outlast a 32-bit timestamp.
    pub(super) ejected_at: AtomicU64,
    /// The hash of the key that failed most recently, or 0 for none.
    pub(super) last_failed_key: AtomicU32,
    /// The recent failure rate, where `u16::MAX` is 100%. Racing threads may lose an update, which
    /// an average tolerates.
    failure_rate: AtomicU16,
    flags: AtomicU8,
    pub(super) notifier: Notifier,
}

// With its `Arc` or slab, a node's state should take about one cache line.
const _: () = assert!(size_of::<NodeState>() <= 64);

impl NodeState {
    /// Whether the node is neither ejected nor drained.
    #[inline]
    pub(crate) fn is_up(&self) -> bool {
        !self.has_flag(IS_DRAINED | IS_FAILING_PROBES) && self.status.load().is_healthy()
    }

    #[inline]
    pub(crate) fn is_ejected(&self) -> bool {
        self.is_failing_probes() || !self.status.load().is_healthy()
    }

    /// `None` unless the node is ejected.
    pub(super) fn get_ejection_cause(&self) -> Option<EjectionCause> {
        let status = self.status.load();
        if self.is_failing_probes() {
            return Some(EjectionCause::Probes);
        }
        (!status.is_healthy()).then_some(status.cause)
    }

    pub(crate) fn get_ejection(&self) -> Option<Ejection> {
        let cause = self.get_ejection_cause()?;
        let ejected_at = Duration::from_millis(self.ejected_at.load(Relaxed));
        Some(Ejection { cause, ejected_at })
    }

    #[inline]
    pub(crate) fn is_drained(&self) -> bool {
        self.has_flag(IS_DRAINED)
    }

    #[inline]
    pub(super) fn is_failing_probes(&self) -> bool {
        self.has_flag(IS_FAILING_PROBES)
    }

    /// Whether the node has left its router, after which another node may reuse its name.
    pub(super) fn is_retired(&self) -> bool {
        self.has_flag(IS_RETIRED)
    }

    /// Whether the node is up, or due for a trial that a request for `key_hash` may make.
    #[inline]
    pub(crate) fn is_available(&self, key_hash: u32, rules: &Rules, now: Millis) -> bool {
        if self.has_flag(IS_DRAINED | IS_FAILING_PROBES) {
            return false;
        }
        let status = self.status.load();
        if status.is_healthy() {
            return true;
        }
        // The key that failed last may be the cause, so other keys get the first chance.
        let is_suspect_key =
            rules.tolerance.may_blame_request && key_hash == self.last_failed_key.load(Relaxed);
        let delay_ms = if is_suspect_key { rules.get_backoff_ms(status.backoff_level) } else { 0 };
        status.is_trial_due(delay_ms, rules, now)
    }

    /// Whether an attempt has been unanswered for the unresponsive timeout, if there is one.
    #[inline]
    pub(crate) fn has_overdue_attempts(&self, rules: &Rules, now: Millis) -> bool {
        let timeout_ms = rules.unresponsive_timeout_ms;
        timeout_ms != 0 && self.unanswered.count_overdue(timeout_ms, now) > 0
    }

    #[inline]
    pub(super) fn failure_rate(&self) -> u16 {
        self.failure_rate.load(Relaxed)
    }

    pub(super) fn raise_failure_rate(&self, failure_count: u16) {
        let mut rate = self.failure_rate();
        // After five windows of failures, `rate` is within 1% of its maximum.
        for _ in 0..failure_count.min(5 * FAILURE_RATE_WINDOW) {
            rate += (u16::MAX - rate) / FAILURE_RATE_WINDOW;
        }
        self.failure_rate.store(rate, Relaxed);
    }

    pub(super) fn lower_failure_rate(&self) {
        let rate = self.failure_rate();
        self.failure_rate.store(rate - rate.div_ceil(FAILURE_RATE_WINDOW), Relaxed);
    }

    /// Resets the failure rate and the unanswered count when the node recovers.
    pub(super) fn clear_failures(&self) {
        self.failure_rate.store(0, Relaxed);
        self.unanswered.clear();
    }

    /// Returns whether the flag changed.
    pub(super) fn set_drained(&self, is_drained: bool) -> bool {
        self.set_flag(IS_DRAINED, is_drained)
    }

    /// Returns whether the flag changed.
    pub(super) fn set_retired(&self, is_retired: bool) -> bool {
        self.set_flag(IS_RETIRED, is_retired)
    }

    /// Records a probe's result, and returns whether it toggled [`IS_FAILING_PROBES`].
    pub(super) fn update_probe_flags(&self, has_passed: bool) -> bool {
        let apply_probe = |flags: u8| {
            let other_flags = flags % PROBE_COUNT_UNIT;
            let contradicts_flag = has_passed == (flags & IS_FAILING_PROBES != 0);
            if !contradicts_flag {
                other_flags
            } else if flags / PROBE_COUNT_UNIT + 1 < CONSECUTIVE_PROBE_THRESHOLD {
                flags + PROBE_COUNT_UNIT
            } else {
                other_flags ^ IS_FAILING_PROBES
            }
        };
        let old_flags = self.flags.update(AcqRel, Acquire, apply_probe);
        (old_flags ^ apply_probe(old_flags)) & IS_FAILING_PROBES != 0
    }

    #[inline]
    fn has_flag(&self, mask: u8) -> bool {
        self.flags.load(Acquire) & mask != 0
    }

    fn set_flag(&self, flag: u8, is_set: bool) -> bool {
        let old_flags = if is_set {
            self.flags.fetch_or(flag, AcqRel)
        } else {
            self.flags.fetch_and(!flag, AcqRel)
        };
        (old_flags & flag != 0) != is_set
    }
}
