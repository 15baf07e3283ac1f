//! What happened to an attempt.

/// What happened to an attempt, for [`Attempts::report_outcome`](crate::Attempts::report_outcome).
///
/// ```
/// use std::time::Duration;
/// use compact_ketama::{Health, Kind, Node, Outcome, Policy, Ring};
///
/// let ring = Ring::new(Kind::V1, [Node::new("a")])?;
/// for _ in 0..5 {
///     let mut attempts = ring.attempts("/logo.png", Policy::default());
///     attempts.acquire(Duration::ZERO)?;
///     attempts.report_outcome(Outcome::ConnectFailure, Duration::ZERO);
/// }
/// assert_eq!(ring.nodes()[0].health(), Health::Ejected);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// A good response has started. `Failure` or `Cancelled` may follow, if it does not complete.
    Success,
    /// A 5xx, a reset or a timeout. The node, the origin or the request may be at fault, so it
    /// counts against the node only as far as other nodes do better.
    Failure,
    /// No connection was made. It counts in full, whatever other nodes do.
    ConnectFailure,
    /// The node answered that it had no capacity, as with a 429. It does not count against the
    /// node.
    Busy,
    /// The client disconnected, or its own body or deadline failed. It does not count against the
    /// node. An attempt that is dropped with no report is cancelled too.
    Cancelled,
}

impl Outcome {
    /// The variant's name in snake case, for a log or a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failure => "failure",
            Self::ConnectFailure => "connect_failure",
            Self::Busy => "busy",
            Self::Cancelled => "cancelled",
        }
    }
}

/// `true` is a success, and `false` a failure.
impl From<bool> for Outcome {
    fn from(is_success: bool) -> Self {
        if is_success { Self::Success } else { Self::Failure }
    }
}
