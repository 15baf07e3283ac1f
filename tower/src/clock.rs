//! The clock of every balancer.

use std::{sync::LazyLock, time::Duration};

use tokio::time::Instant;

/// The time that balancers give to the router. Pass it to calls such as
/// [`Router::get_status`](compact_ketama::Router::get_status).
///
/// It follows Tokio's clock, and so does not advance under `tokio::time::pause`.
///
/// ```
/// use compact_ketama::{Kind, Policy};
/// use compact_ketama_tower::{Handle, now};
///
/// let status = Handle::<()>::new(Kind::V1)?.router().get_status(Policy::default(), now());
/// assert!(status.nodes.is_empty());
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
pub fn now() -> Duration {
    to_router_time(Instant::now())
}

#[inline]
pub(crate) fn to_router_time(instant: Instant) -> Duration {
    // A paused runtime's clock can be behind the real one, so the origin is a day in the past.
    static ORIGIN: LazyLock<Instant> = LazyLock::new(|| {
        let start = Instant::from_std(std::time::Instant::now());
        start.checked_sub(Duration::from_hours(24)).unwrap_or(start)
    });
    instant.duration_since(*ORIGIN)
}
