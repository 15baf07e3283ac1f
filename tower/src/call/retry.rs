//! Decides whether to resend a request after an unsuccessful attempt.

use std::{ops::ControlFlow, time::Duration};

use compact_ketama::Outcome;
use tokio::time::Instant;
use tower::Service;

use super::{Call, CallResult, Fault, Phase, Step};
use crate::clock::to_router_time;
use crate::error::{Error, ErrorKind, create_timeout_error};
use crate::selector::Selector;
use crate::verdict::{Resend, Verdict};

/// A response that asks for a longer retry delay is returned to the caller.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

impl<S: Service<R> + Clone, R> Call<S, R> {
    #[cold]
    pub(super) fn handle_failure(
        &mut self,
        result: Result<S::Response, Fault>,
        verdict: Verdict,
        now: Instant,
    ) -> Step<S, R> {
        self.report_end(verdict.outcome);
        let result = self.to_call_result(result, verdict.error_kind);
        let was_sent = matches!(self.phase, Phase::AwaitingResponse);
        self.phase = Phase::Selecting;
        let resend = if was_sent { verdict.resend } else { Resend::Unprocessed };
        let may_continue = match resend {
            _ if verdict.outcome == Outcome::Cancelled => false,
            Resend::Never => false,
            Resend::Unprocessed => {
                self.may_restart |= verdict.outcome == Outcome::Busy;
                self.recover_request()
            }
            Resend::Retry { delay } => self.prepare_retry(result.is_ok(), delay, now),
        };
        if !may_continue {
            return ControlFlow::Break(result);
        }
        self.last_result = Some(Box::new(result));
        ControlFlow::Continue(())
    }

    /// Returns whether there is a request to send again.
    fn recover_request(&mut self) -> bool {
        if self.request.is_none() {
            self.request = self.exchange.as_mut().and_then(|exchange| exchange.replay_request());
        }
        self.request.is_some()
    }

    /// Returns whether the request is to be retried.
    fn prepare_retry(&mut self, has_response: bool, delay: Duration, now: Instant) -> bool {
        let settings = &self.settings;
        let is_allowed = self.retry_count < settings.max_retry_count
            && (self.request.is_some() || settings.copy_request.is_none());
        // If no other backend is left, return the response: it needs its slot until its body ends.
        let has_backend = !has_response || self.has_untried_backend(now);
        if delay > MAX_RETRY_DELAY {
            return false;
        }
        let retry_at = now + delay;
        if !is_allowed || !has_backend || self.has_expired(retry_at) || !self.recover_request() {
            return false;
        }
        self.retry_count += 1;
        if !delay.is_zero() {
            // A new route frees the slot during the delay.
            let freed_node_id = self.selector().get_node_id();
            self.selector_mut().attempts = self.route_again();
            self.settings.reporter.offer_slots(freed_node_id);
            self.set_timer(Some(retry_at));
            self.phase = Phase::Delayed;
        }
        true
    }

    /// With a queue, a backend at its cap also counts, because the request can wait for it.
    fn has_untried_backend(&self, now: Instant) -> bool {
        let Selector { attempts, tried_node_ids } = self.selector();
        if self.settings.reporter.queue.is_none() {
            return attempts.has_alternative(to_router_time(now));
        }
        attempts
            .route()
            .walk()
            .any(|node| !node.is_drained() && !tried_node_ids.contains(&node.id()))
    }

    fn to_call_result(
        &self,
        result: Result<S::Response, Fault>,
        kind: ErrorKind,
    ) -> CallResult<S, R> {
        let backend = Some(self.selector().node().name());
        match result {
            _ if kind == ErrorKind::DeadlineExceeded => Err(self.create_deadline_error(backend)),
            Ok(response) => Ok(response),
            Err(Fault::Error(error)) => Err(Error::new(kind, backend, error)),
            Err(Fault::Timeout) => {
                let timeout = self.settings.attempt_timeout.unwrap_or_default();
                let cause = create_timeout_error(format!(
                    "no response within the attempt timeout of {timeout:?}"
                ));
                Err(Error::new(kind, backend, cause))
            }
        }
    }
}
