//! The public types that describe a node's health.

use std::time::Duration;

use super::cause::EjectionCause;

/// The health state of a node.
///
/// ```
/// use compact_ketama::{Health, Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, [Node::new("a")])?;
/// assert_eq!(ring.nodes()[0].health(), Health::Up);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Health {
    /// The node is healthy.
    Up,
    /// The node is out of rotation, for an [`EjectionCause`]. It gets a trial request after each
    /// backoff, and any request that no other node can serve.
    Ejected,
    /// An operator took the node out of service. It gets no new request.
    Drained,
}

/// Why and when a node was ejected, from [`NodeStatus::ejection`](crate::NodeStatus::ejection).
///
/// ```
/// use std::time::Duration;
/// use compact_ketama::{EjectionCause, Kind, Node, Policy, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
/// for _ in 0..3 {
///     router.snapshot().current().nodes()[0].report_probe(false);
/// }
/// let status = router.get_status(Policy::default(), Duration::ZERO);
/// assert_eq!(status.nodes[0].ejection.unwrap().cause, EjectionCause::Probes);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Ejection {
    /// The cause of the ejection.
    pub cause: EjectionCause,
    /// The time of the ejection, on the caller's clock. For [`EjectionCause::Probes`], it is the
    /// `now` of the last request before the ejection.
    #[cfg_attr(feature = "serde", serde(with = "humantime_serde"))]
    pub ejected_at: Duration,
}

/// An ejection or a recovery, as passed to the listener of
/// [`Router::on_health_change`](crate::Router::on_health_change).
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
/// router.on_health_change(|event| match event.cause {
///     Some(cause) => eprintln!("{:?} is ejected: {}", event.node, cause.as_str()),
///     None => eprintln!("{:?} has recovered", event.node),
/// });
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HealthEvent<'a> {
    /// The node's name.
    pub node: &'a str,
    /// `Ejected` or `Up`.
    pub health: Health,
    /// The cause of the ejection, or `None` if `health` is `Up`.
    pub cause: Option<EjectionCause>,
}
