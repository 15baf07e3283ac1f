//! Why an attempt did not go to the key's owner.

/// Why an attempt is not a first try of the key's owner, from
/// [`Attempts::failover`](crate::Attempts::failover).
///
/// ```
/// use std::time::Duration;
/// use compact_ketama::{Failover, Kind, Node, Policy, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
/// ring.owner("/logo.png").unwrap().drain();
/// let mut attempts = ring.attempts("/logo.png", Policy::default());
/// attempts.acquire(Duration::ZERO)?;
/// assert_eq!(attempts.failover().map(Failover::as_str), Some("drained"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Failover {
    /// The owner is ejected.
    Ejected,
    /// The node that would be the owner is drained.
    Drained,
    /// The owner is warming up, and does not take this key yet.
    Warming,
    /// The owner is at its load bound or its cap.
    Full,
    /// The caller excluded the owner, in [`acquire_if`](crate::Attempts::acquire_if).
    Excluded,
    /// The request has made an attempt already.
    Retry,
    /// The owner's [tier](crate::Needs::with_tiers) has lost too much healthy weight to take this
    /// key.
    Spilled,
    /// The owner has more load than another [candidate](crate::Policy::with_candidate_count).
    MoreLoaded,
    /// The request has a [preferred node](crate::Attempts::with_preferred_node).
    Preferred,
}

impl Failover {
    /// The variant's name in snake case, for a log or a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ejected => "ejected",
            Self::Drained => "drained",
            Self::Warming => "warming",
            Self::Full => "full",
            Self::Excluded => "excluded",
            Self::Retry => "retry",
            Self::Spilled => "spilled",
            Self::MoreLoaded => "more_loaded",
            Self::Preferred => "preferred",
        }
    }
}
