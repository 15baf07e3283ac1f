//! The settings of failover, health and bounded load.

use std::{error::Error, fmt, time::Duration};

use crate::health::rules::{Rules, Tolerance};

/// Load factors are held in thousandths, so that the bound is exact.
pub(super) const FACTOR_SCALE: u32 = 1000;
pub(super) const MAX_CANDIDATE_COUNT: usize = 64;
const MAX_FACTOR: f64 = 1000.0;
const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

/// How [`Attempts`](crate::Attempts) chooses nodes and judges their health.
///
/// By default a request fails over, and load is counted but not bounded. A node that refuses
/// connections, or fails far more than its peers, is ejected for 1 second. The backoff doubles up
/// to 10 seconds. No request is refused while a node that is not drained is left to try.
///
/// With the `serde` feature it is written as a table, whose fields are all optional:
///
/// ```toml
/// failover = true
/// fail_fast = false
/// load_factor = 1.25       # or exact_load_factor; default: no bound
/// candidate_count = 1
/// warm_up = "30s"          # default: none
/// ejection_after = 5
/// backoff = ["1s", "10s"]
/// trial_timeout = "10s"
/// unresponsive_timeout = "2s"  # default: none
/// ```
///
/// ```
/// use std::time::Duration;
///
/// let policy = compact_ketama::Policy::default()
///     .with_load_factor(1.25)?
///     .with_warm_up(Duration::from_secs(30))?
///     .with_backoff(Duration::from_millis(500), Duration::from_secs(30))?;
/// # Ok::<(), compact_ketama::PolicyError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub(super) failover: bool,
    pub(super) candidate_count: u8,
    pub(super) bound: Option<LoadBound>,
    /// 0 disables warm-up.
    pub(super) warm_up_ms: u32,
    pub(super) health: Rules,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LoadBound {
    /// The load factor, multiplied by [`FACTOR_SCALE`].
    pub(super) factor: u32,
    pub(super) is_exact: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            failover: true,
            candidate_count: 1,
            bound: None,
            warm_up_ms: 0,
            health: Rules::DEFAULT,
        }
    }
}

impl Policy {
    /// Uses only a key's owner, as a data store must if no other node has the data.
    #[must_use]
    pub fn without_failover(self) -> Self {
        Self { failover: false, ..self }
    }

    /// Acts as a circuit breaker: every reported failure counts against its node, whatever other
    /// nodes do, and a request that only ejected nodes could serve is refused.
    #[must_use]
    pub fn failing_fast(self) -> Self {
        Self { health: Rules { tolerance: Tolerance::FAIL_FAST, ..self.health }, ..self }
    }

    /// Skips nodes that are overloaded. 1.25 is a common `factor`.
    ///
    /// A node's *fair load* is its share of the requests in flight: a tenth of them, if it has a
    /// tenth of the weight. Nodes that the request cannot use are left out of both sums. A node is
    /// overloaded at `factor` times its fair load, but not below fair + 2.5 √fair + 2, which random
    /// variation can explain. So evenly spread keys stay with their owners, however light the
    /// traffic.
    ///
    /// # Errors
    ///
    /// Unless `factor` is from 1 to 1,000. It is rounded down to a thousandth.
    #[doc(alias("hash_balance_factor", "hash-balance-factor", "bounded loads"))]
    pub fn with_load_factor(self, factor: f64) -> Result<Self, PolicyError> {
        self.with_bound(factor, false)
    }

    /// As [`with_load_factor`](Self::with_load_factor), with no allowance for variation: a node
    /// never has more than ⌈`factor` × its fair load⌉, counting the new request.
    ///
    /// This is the bound of Mirrokni, Thorup and Zadimoghaddam. Unless its node is idle, a request
    /// reads every eligible node's load.
    ///
    /// # Errors
    ///
    /// As [`with_load_factor`](Self::with_load_factor).
    pub fn with_exact_load_factor(self, factor: f64) -> Result<Self, PolicyError> {
        self.with_bound(factor, true)
    }

    fn with_bound(self, factor: f64, is_exact: bool) -> Result<Self, PolicyError> {
        if !(1.0..=MAX_FACTOR).contains(&factor) {
            return Err(PolicyError(format!(
                "load_factor must be from 1 to {MAX_FACTOR}, got {factor}"
            )));
        }
        // The epsilon keeps 1.001, which is stored as slightly less, from losing its last digit.
        let factor = (factor * f64::from(FACTOR_SCALE) + 1e-6) as u32;
        Ok(Self { bound: Some(LoadBound { factor, is_exact }), ..self })
    }

    /// Sends each request to the node with the least load for its weight, among the first `count`
    /// usable nodes in its key's order. The earlier node wins a tie.
    ///
    /// That spreads a hot key over `count` nodes, and confines a tenant to them while any has room.
    /// Under load, every key is cached on `count` nodes. Without failover it has no effect.
    ///
    /// ```
    /// use std::time::Duration;
    /// use compact_ketama::{Kind, Node, Policy, Ring};
    ///
    /// let ring = Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?;
    /// let policy = Policy::default().with_candidate_count(2)?;
    /// let [mut first, mut second] = [(); 2].map(|()| ring.attempts("hot", policy));
    /// assert_ne!(first.acquire(Duration::ZERO)?.id(), second.acquire(Duration::ZERO)?.id());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Unless `count` is from 1 to 64.
    #[doc(alias("least request", "power of two choices", "shuffle sharding"))]
    pub fn with_candidate_count(self, count: usize) -> Result<Self, PolicyError> {
        if !(1..=MAX_CANDIDATE_COUNT).contains(&count) {
            return Err(PolicyError(format!(
                "candidate_count must be from 1 to {MAX_CANDIDATE_COUNT}, got {count}"
            )));
        }
        Ok(Self { candidate_count: count as u8, ..self })
    }

    /// Gives a node that has joined, or returned from an ejection, its keys gradually.
    ///
    /// A node's weight ramps up evenly over `period`, from the first request after it joins. A key
    /// that it does not take yet goes on to the next node, and a key that it has taken stays with
    /// it. Nodes that a router starts with do not warm up, and nor does any node without failover.
    ///
    /// # Errors
    ///
    /// Unless `period` is from a millisecond to a day.
    #[doc(alias("slow start", "slow_start", "slowstart"))]
    pub fn with_warm_up(self, period: Duration) -> Result<Self, PolicyError> {
        Ok(Self { warm_up_ms: to_millis("warm_up", period)?, ..self })
    }

    /// Ejects a node after `failures` consecutive failures while its peers are healthy. More are
    /// needed if the peers fail too, or if the node succeeds in between: four successes offset one
    /// failure.
    ///
    /// # Errors
    ///
    /// If `failures` is under 2: one failure may be the request's fault.
    #[doc(alias("outlier detection", "max_fails", "consecutive_5xx", "passive health check"))]
    pub fn with_ejection_after(self, failures: u8) -> Result<Self, PolicyError> {
        if failures < 2 {
            return Err(PolicyError(format!("ejection_after must be at least 2, got {failures}")));
        }
        Ok(Self { health: Rules { failure_threshold: failures, ..self.health }, ..self })
    }

    /// Ejects a node for `first`, and doubles that backoff each time that it fails again, up to
    /// `max`. Once the node has served for `max`, the backoff resets to `first`.
    ///
    /// # Errors
    ///
    /// Unless both are from a millisecond to a day, and `first` is at most `max`.
    #[doc(alias("base_ejection_time", "fail_timeout"))]
    pub fn with_backoff(self, first: Duration, max: Duration) -> Result<Self, PolicyError> {
        if first > max {
            return Err(PolicyError(format!(
                "the first backoff must be at most the cap of {max:?}, got {first:?}"
            )));
        }
        let initial_backoff_ms = to_millis("backoff", first)?;
        let max_backoff_ms = to_millis("backoff", max)?;
        Ok(Self { health: Rules { initial_backoff_ms, max_backoff_ms, ..self.health }, ..self })
    }

    /// Limits a trial to `timeout`, which is 10 seconds by default. At the timeout, a trial whose
    /// response is still streaming passes, and one with no response is replaced by another.
    ///
    /// # Errors
    ///
    /// Unless `timeout` is from a millisecond to a day.
    pub fn with_trial_timeout(self, timeout: Duration) -> Result<Self, PolicyError> {
        let trial_timeout_ms = to_millis("trial_timeout", timeout)?;
        Ok(Self { health: Rules { trial_timeout_ms, ..self.health }, ..self })
    }

    /// Counts attempts as failures once a node has answered none for `timeout`. That ejects a node
    /// that hangs before its requests time out. It is off by default, since only you know how long
    /// a healthy node may take. If all nodes are slow, none is ejected.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let timeout = Duration::from_secs(2);
    /// let cache_policy = compact_ketama::Policy::default().with_unresponsive_timeout(timeout)?;
    /// # Ok::<(), compact_ketama::PolicyError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Unless `timeout` is from a millisecond to a day.
    pub fn with_unresponsive_timeout(self, timeout: Duration) -> Result<Self, PolicyError> {
        let unresponsive_timeout_ms = to_millis("unresponsive_timeout", timeout)?;
        Ok(Self { health: Rules { unresponsive_timeout_ms, ..self.health }, ..self })
    }
}

impl Policy {
    /// Whether a request may use nodes other than its key's owner.
    pub fn has_failover(&self) -> bool {
        self.failover
    }

    /// Whether the policy is [failing fast](Self::failing_fast).
    pub fn fails_fast(&self) -> bool {
        self.health.tolerance == Tolerance::FAIL_FAST
    }

    /// The factor of [`with_load_factor`](Self::with_load_factor), if that is the bound.
    pub fn load_factor(&self) -> Option<f64> {
        self.bound.filter(|bound| !bound.is_exact).map(LoadBound::to_factor)
    }

    /// The factor of [`with_exact_load_factor`](Self::with_exact_load_factor), if that is the
    /// bound.
    pub fn exact_load_factor(&self) -> Option<f64> {
        self.bound.filter(|bound| bound.is_exact).map(LoadBound::to_factor)
    }

    /// The number of nodes that a request chooses among.
    pub fn candidate_count(&self) -> usize {
        self.candidate_count.into()
    }

    /// The length of a warm-up, if there is one.
    pub fn warm_up(&self) -> Option<Duration> {
        (self.warm_up_ms != 0).then(|| to_duration(self.warm_up_ms))
    }

    /// The number of consecutive failures that eject a node whose peers are healthy.
    pub fn ejection_after(&self) -> u8 {
        self.health.failure_threshold
    }

    /// The initial backoff and the maximum backoff.
    pub fn backoff(&self) -> (Duration, Duration) {
        (to_duration(self.health.initial_backoff_ms), to_duration(self.health.max_backoff_ms))
    }

    /// The maximum duration of a trial.
    pub fn trial_timeout(&self) -> Duration {
        to_duration(self.health.trial_timeout_ms)
    }

    /// The [unresponsive timeout](Self::with_unresponsive_timeout), if there is one.
    pub fn unresponsive_timeout(&self) -> Option<Duration> {
        let timeout_ms = self.health.unresponsive_timeout_ms;
        (timeout_ms != 0).then(|| to_duration(timeout_ms))
    }
}

impl LoadBound {
    fn to_factor(self) -> f64 {
        f64::from(self.factor) / f64::from(FACTOR_SCALE)
    }
}

fn to_duration(millis: u32) -> Duration {
    Duration::from_millis(millis.into())
}

fn to_millis(setting: &str, duration: Duration) -> Result<u32, PolicyError> {
    if (Duration::from_millis(1)..=MAX_DURATION).contains(&duration) {
        Ok(duration.as_millis() as u32)
    } else {
        Err(PolicyError(format!("{setting} must be from a millisecond to a day, got {duration:?}")))
    }
}

/// A setting of a [`Policy`] is out of range.
///
/// ```
/// let error = compact_ketama::Policy::default().with_load_factor(0.5).unwrap_err();
/// assert_eq!(error.to_string(), "load_factor must be from 1 to 1000, got 0.5");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyError(pub(super) String);

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for PolicyError {}
