//! The state machine of one request: backend selection, queueing, readiness and response.

mod retry;
mod waiting;

use std::task::{Context, Poll, ready};
use std::{ops::ControlFlow, pin::Pin, sync::Arc};

use compact_ketama::{Failover, Lease, Member, Outcome};
use event_listener::EventListener;
use tokio::time::Instant;
use tower::{BoxError, Service};

use crate::attempt::Attempt;
use crate::clock::to_router_time;
use crate::error::{Error, ErrorKind, create_timeout_error};
use crate::selector::{BackendAttempts, Selector};
use crate::timer::{Timer, get_earlier};
use crate::verdict::{AttemptResult, Exchange, Verdict};
use crate::{backend::Backend, settings::Settings};
use crate::{discovery::DiscoveryState, queue::Ticket};

enum Phase<S> {
    Selecting,
    /// A backend has asked for a delay before the retry.
    Delayed,
    Queued {
        ticket: Ticket,
        expiry: Option<Instant>,
    },
    /// `version` is the discovery version that was read before `service` was cloned.
    AwaitingReadiness {
        service: S,
        version: u64,
    },
    AwaitingResponse,
    Finished,
}

/// Why an attempt got no response.
enum Fault {
    Error(BoxError),
    Timeout,
}

pub(crate) type CallResult<S, R> = Result<<S as Service<R>>::Response, Error>;
/// Either the call's result, or a new phase to poll.
type Step<S, R> = ControlFlow<CallResult<S, R>>;

pub(crate) struct Call<S: Service<R>, R> {
    pub(crate) settings: Arc<Settings<S, R>>,
    phase: Phase<S>,
    /// `None` while the queue owns the selector.
    selector: Option<Selector<S>>,
    /// The unsent request, or after sending, the copy that `copy_request` made for a retry.
    request: Option<R>,
    exchange: Option<Box<dyn Exchange<R, S::Response>>>,
    /// When the current attempt started. `None` once its end has been reported.
    started_at: Option<Instant>,
    /// The latest attempt's result, which the caller gets if no further attempt is possible.
    last_result: Option<Box<CallResult<S, R>>>,
    attempt_count: u32,
    retry_count: u32,
    restart_count: u8,
    /// Whether a backend refused the request unprocessed. See `MAX_RESTART_COUNT`.
    may_restart: bool,
    /// The state of discovery just before the latest route was made.
    discovery_state: DiscoveryState,
    timer: Timer,
    change_listener: Option<EventListener>,
}

impl<S: Service<R> + Clone, R> Call<S, R> {
    #[inline]
    pub(crate) fn new(
        settings: Arc<Settings<S, R>>,
        request: R,
        exchange: Option<Box<dyn Exchange<R, S::Response>>>,
    ) -> Self {
        let discovery_state = settings.discovery.get_state();
        Self {
            selector: Some(Selector {
                attempts: settings.route_request(&request),
                tried_node_ids: Vec::new(),
            }),
            settings,
            phase: Phase::Selecting,
            request: Some(request),
            exchange,
            started_at: None,
            last_result: None,
            attempt_count: 0,
            retry_count: 0,
            restart_count: 0,
            may_restart: false,
            discovery_state,
            timer: Timer::default(),
            change_listener: None,
        }
    }

    /// `response` is where a backend's future is pinned.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        mut response: Pin<&mut Option<S::Future>>,
        context: &mut Context<'_>,
    ) -> Poll<CallResult<S, R>> {
        // Read the clock only once per poll.
        let now = Instant::now();
        loop {
            let step = match self.phase {
                Phase::Selecting => self.select_backend(now),
                Phase::Delayed => {
                    ready!(self.timer.poll_expired(context));
                    self.selector_mut().attempts = self.route_again();
                    self.phase = Phase::Selecting;
                    continue;
                }
                Phase::Queued { ticket, expiry } => {
                    ready!(self.poll_queue(ticket, expiry, now, context))
                }
                Phase::AwaitingReadiness { .. } => {
                    ready!(self.poll_readiness(response.as_mut(), now, context))
                }
                Phase::AwaitingResponse => {
                    ready!(self.poll_response(response.as_mut(), now, context))
                }
                Phase::Finished => panic!("the response future was polled after it completed"),
            };
            if let ControlFlow::Break(result) = step {
                self.phase = Phase::Finished;
                return Poll::Ready(result);
            }
        }
    }

    #[inline(always)]
    fn select_backend(&mut self, now: Instant) -> Step<S, R> {
        if self.has_expired(now) {
            return ControlFlow::Break(Err(self.create_deadline_error(None)));
        }
        let reporter = &self.settings.reporter;
        // Offer any free slots to queued requests first.
        reporter.offer_slots(None);
        let selector = self.selector.as_mut().expect("the request is not queued");
        let previous_id = selector.get_node_id();
        let result = selector.acquire(to_router_time(now));
        if previous_id.is_some() {
            reporter.offer_slots(previous_id);
        }
        match result {
            Ok(()) => self.start_attempt(now),
            Err(reason) => self.handle_no_backend(reason, now),
        }
    }

    #[inline]
    fn start_attempt(&mut self, now: Instant) -> Step<S, R> {
        self.attempt_count += 1;
        self.started_at = Some(now);
        self.last_result = None;
        let selector = self.selector();
        tracing::debug!(
            node = selector.node().name(),
            ring = selector.attempts.route().side().as_str(),
            number = self.attempt_count,
            reason = self.get_failover_reason().map_or("owner", Failover::as_str),
            "attempt"
        );
        let service = selector.node().payload().clone_service();
        self.phase = Phase::AwaitingReadiness { service, version: self.discovery_state.version };
        self.set_timer(self.settings.attempt_timeout.and_then(|timeout| now.checked_add(timeout)));
        ControlFlow::Continue(())
    }

    #[inline]
    fn poll_readiness(
        &mut self,
        mut response: Pin<&mut Option<S::Future>>,
        now: Instant,
        context: &mut Context<'_>,
    ) -> Poll<Step<S, R>> {
        let Phase::AwaitingReadiness { service, version } = &mut self.phase else {
            unreachable!("the caller has matched the phase")
        };
        let fault = match service.poll_ready(context) {
            Poll::Ready(Ok(())) => {
                let mut request = self.request.take().expect("an attempt has a request");
                if self.retry_count < self.settings.max_retry_count {
                    self.request =
                        self.settings.copy_request.as_ref().and_then(|copy| copy(&request));
                }
                if let Some(exchange) = &mut self.exchange {
                    exchange.prepare_request(&mut request, self.retry_count);
                }
                response.set(Some(service.call(request)));
                self.phase = Phase::AwaitingResponse;
                self.change_listener = None;
                return Poll::Ready(ControlFlow::Continue(()));
            }
            Poll::Ready(Err(error)) => Fault::Error((self.settings.box_error)(error)),
            Poll::Pending if self.timer.poll_expired(context).is_ready() => Fault::Timeout,
            Poll::Pending => {
                let version = *version;
                return self.poll_node_change(version, context);
            }
        };
        Poll::Ready(self.end_attempt(Err(fault), now))
    }

    /// While a backend is not ready, discovery may replace its service, or remove it.
    #[cold]
    fn poll_node_change(
        &mut self,
        known_version: u64,
        context: &mut Context<'_>,
    ) -> Poll<Step<S, R>> {
        let settings = self.settings.clone();
        settings.discovery.watch(&mut self.change_listener, context);
        let version = settings.discovery.get_state().version;
        let node = self.selector().node();
        let snapshot = settings.discovery.handle.router().snapshot();
        let mut nodes_with_same_name =
            snapshot.rings().filter_map(|(_, ring)| ring.node(node.name()));
        if nodes_with_same_name.all(|other_node| other_node.id() != node.id()) {
            self.report_end(Outcome::Cancelled);
            self.selector_mut().attempts = self.route_again();
            self.phase = Phase::Selecting;
            return Poll::Ready(ControlFlow::Continue(()));
        }
        if version != known_version {
            self.phase =
                Phase::AwaitingReadiness { service: node.payload().clone_service(), version };
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    #[inline]
    fn poll_response(
        &mut self,
        mut response: Pin<&mut Option<S::Future>>,
        now: Instant,
        context: &mut Context<'_>,
    ) -> Poll<Step<S, R>> {
        let future = response.as_mut().as_pin_mut().expect("the request has been sent");
        let result = match future.poll(context) {
            Poll::Ready(result) => {
                result.map_err(|error| Fault::Error((self.settings.box_error)(error)))
            }
            Poll::Pending => {
                ready!(self.timer.poll_expired(context));
                Err(Fault::Timeout)
            }
        };
        response.set(None);
        Poll::Ready(self.end_attempt(result, now))
    }

    #[inline]
    fn end_attempt(&mut self, mut result: Result<S::Response, Fault>, now: Instant) -> Step<S, R> {
        let attempt_result = match &result {
            Ok(response) => AttemptResult::Response(response, self.settings.get_outcome(response)),
            Err(Fault::Error(error)) => AttemptResult::Error(&**error),
            Err(Fault::Timeout) => AttemptResult::Timeout,
        };
        let verdict = match &self.exchange {
            Some(exchange) => exchange.classify(&attempt_result),
            None => Verdict::from_attempt_result(&attempt_result),
        };
        self.selector_mut().attempts.report_outcome(verdict.outcome, to_router_time(now));
        if let (Some(exchange), Ok(response)) = (&self.exchange, &mut result) {
            exchange.annotate_response(response, self.describe_attempt());
        }
        match result {
            // The attempt keeps its slot until the response is released, and is reported then.
            Ok(response) if verdict.outcome == Outcome::Success => ControlFlow::Break(Ok(response)),
            result => self.handle_failure(result, verdict, now),
        }
    }

    fn route_again(&mut self) -> BackendAttempts<S> {
        self.discovery_state = self.settings.discovery.get_state();
        self.settings.route_request(self.request.as_ref().expect("the request is yet to be sent"))
    }

    fn describe_attempt(&self) -> Attempt {
        Attempt {
            node: self.selector().node().name().to_owned(),
            ring: self.selector().attempts.route().side(),
            number: self.attempt_count,
            reason: self.get_failover_reason(),
        }
    }

    fn get_failover_reason(&self) -> Option<Failover> {
        if self.attempt_count > 1 {
            Some(Failover::Retry)
        } else {
            self.selector().attempts.failover()
        }
    }

    fn create_deadline_error(&self, backend: Option<&str>) -> Error {
        let timeout =
            self.exchange.as_ref().and_then(|exchange| exchange.timeout()).unwrap_or_default();
        let message = format!("no response within the request's grpc-timeout of {timeout:?}");
        Error::new(ErrorKind::DeadlineExceeded, backend, create_timeout_error(message))
    }

    /// The timer also expires at the request's deadline.
    #[inline]
    fn set_timer(&mut self, expiry: Option<Instant>) {
        self.timer.set(get_earlier(expiry, self.deadline()));
    }

    #[inline]
    fn deadline(&self) -> Option<Instant> {
        self.exchange.as_ref()?.deadline()
    }

    #[inline]
    fn has_expired(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| now >= deadline)
    }
}

impl<S: Service<R>, R> Call<S, R> {
    /// Returns the finished call's lease, and `started_at` unless `report_end` has taken it.
    pub(crate) fn take_lease(&mut self) -> Option<(Lease<Backend<S>>, Option<Instant>)> {
        let selector = self.selector.take()?;
        let lease = selector.attempts.into_lease()?;
        Some((lease, self.started_at.take()))
    }

    /// Reports the end of the current attempt, unless it has already been reported.
    #[inline(always)]
    pub(crate) fn report_end(&mut self, outcome: Outcome) {
        let Some(started_at) = self.started_at.take() else { return };
        let selector = self.selector.as_mut().expect("an attempt has a selector");
        self.settings.reporter.report_end(selector.node(), outcome, started_at);
        if outcome != Outcome::Success {
            selector.tried_node_ids.push(selector.node().id());
        }
    }

    /// Frees the call's slot, or its position in the queue.
    #[inline(always)]
    pub(crate) fn release(&mut self) {
        if let Phase::Queued { ticket, .. } = self.phase {
            self.leave_queue(ticket);
            return;
        }
        let freed_node_id = self.selector.as_ref().and_then(Selector::get_node_id);
        self.selector = None;
        if freed_node_id.is_some() {
            self.settings.reporter.offer_slots(freed_node_id);
        }
    }

    #[cold]
    fn leave_queue(&mut self, ticket: Ticket) {
        self.selector =
            self.settings.reporter.queue.as_ref().and_then(|queue| queue.remove(ticket));
        self.phase = Phase::Finished;
        self.release();
    }

    pub(crate) fn get_node(&self) -> Option<&Member<Backend<S>>> {
        self.selector.as_ref()?.attempts.node()
    }

    #[inline]
    fn selector(&self) -> &Selector<S> {
        self.selector.as_ref().expect("the request is not queued")
    }

    #[inline]
    fn selector_mut(&mut self) -> &mut Selector<S> {
        self.selector.as_mut().expect("the request is not queued")
    }
}

impl<S: Service<R>, R> Drop for Call<S, R> {
    #[inline]
    fn drop(&mut self) {
        self.report_end(Outcome::Cancelled);
        self.release();
    }
}
