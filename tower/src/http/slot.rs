//! The lease that a response holds on its backend.

use compact_ketama::{Lease, Outcome};
use tokio::time::Instant;

use crate::{backend::Backend, clock::now, reporter::Reporter};

/// Dropping a `Slot` releases its lease and offers the freed capacity to the queue.
pub(super) struct Slot<S> {
    /// `None` only during the drop.
    lease: Option<Lease<Backend<S>>>,
    /// When the attempt started. `None` if its end has already been reported.
    started_at: Option<Instant>,
    /// Reported on drop. It starts as `Cancelled`, because a response that the client abandons is
    /// no evidence of the backend's health.
    pub(super) outcome: Outcome,
    reporter: Reporter<S>,
}

impl<S> Slot<S> {
    pub(super) fn new(
        lease: Lease<Backend<S>>,
        started_at: Option<Instant>,
        reporter: Reporter<S>,
    ) -> Self {
        Self { lease: Some(lease), started_at, outcome: Outcome::Cancelled, reporter }
    }

    pub(super) fn get_backend_name(&self) -> Option<&str> {
        self.lease.as_ref().map(|lease| lease.node().name())
    }

    pub(super) fn release(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl<S> Drop for Slot<S> {
    fn drop(&mut self) {
        let Some(mut lease) = self.lease.take() else { return };
        if let Some(started_at) = self.started_at {
            lease.report_outcome(self.outcome, now());
            self.reporter.report_end(lease.node(), self.outcome, started_at);
        }
        let freed_node_id = lease.node().id();
        drop(lease);
        self.reporter.offer_slots(Some(freed_node_id));
    }
}
