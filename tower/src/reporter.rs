//! Reports the end of an attempt to the log, the user's hook and the queue.

use std::{sync::Arc, time::Duration};

use compact_ketama::{Member, MemberId, Outcome};
use tokio::time::Instant;

use crate::{backend::Backend, queue::Queue};

type Hook = Arc<dyn Fn(&str, Outcome, Duration) + Send + Sync>;

pub(crate) struct Reporter<S> {
    pub(crate) queue: Option<Arc<Queue<S>>>,
    pub(crate) on_attempt_end: Option<Hook>,
}

impl<S> Reporter<S> {
    /// Must be called exactly once for each attempt.
    #[inline]
    pub(crate) fn report_end(
        &self,
        node: &Member<Backend<S>>,
        outcome: Outcome,
        started_at: Instant,
    ) {
        tracing::debug!(
            node = node.name(),
            outcome = outcome.as_str(),
            duration = ?started_at.elapsed(),
            "attempt ended"
        );
        if let Some(hook) = &self.on_attempt_end {
            hook(node.name(), outcome, started_at.elapsed());
        }
    }

    /// Offers free slots to the queue. `freed_node_id` is the backend that just freed one, if any.
    #[inline]
    pub(crate) fn offer_slots(&self, freed_node_id: Option<MemberId>) {
        if let Some(queue) = &self.queue
            && queue.has_waiters()
        {
            queue.grant_slots(freed_node_id);
        }
    }
}

impl<S> Clone for Reporter<S> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), on_attempt_end: self.on_attempt_end.clone() }
    }
}
