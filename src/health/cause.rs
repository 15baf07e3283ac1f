//! The cause of a node's ejection.

/// The cause of a node's ejection.
///
/// ```
/// assert_eq!(compact_ketama::EjectionCause::ConnectFailures.as_str(), "connect_failures");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum EjectionCause {
    /// The node failed far more requests than its peers did.
    Failures,
    /// No connection to the node could be made.
    ConnectFailures,
    /// The node sent no response for the
    /// [unresponsive timeout](crate::Policy::with_unresponsive_timeout).
    Unresponsive,
    /// The node failed its active health checks.
    Probes,
}

impl EjectionCause {
    /// The variant's name in snake case, for a log or a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Failures => "failures",
            Self::ConnectFailures => "connect_failures",
            Self::Unresponsive => "unresponsive",
            Self::Probes => "probes",
        }
    }
}
