//! Queues, restarts or fails a request for which no backend is available.

use std::task::{Context, Poll};
use std::{ops::ControlFlow, time::Duration};

use compact_ketama::Unavailable;
use tokio::time::Instant;
use tower::Service;

use super::{Call, Phase, Step};
use crate::error::{Error, ErrorKind};
use crate::queue::{Queue, Ticket};
use crate::{selector::Selector, timer::get_earlier};

/// How often a waiter polls for slots that become free without a notification: a trial is due, a
/// drain has ended, or the user has dropped a lease.
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How many times a request may restart after trying every backend, if one of them only refused a
/// stream or closed a connection. A new connection to that backend is likely to succeed.
const MAX_RESTART_COUNT: u8 = 2;

impl<S: Service<R> + Clone, R> Call<S, R> {
    #[cold]
    pub(super) fn handle_no_backend(&mut self, reason: Unavailable, now: Instant) -> Step<S, R> {
        if let Some(queue) = self.settings.reporter.queue.clone()
            && self.should_wait(reason)
        {
            let selector = self.selector.take().expect("the request is not queued");
            let Some(ticket) = queue.push(selector) else {
                return self.end_without_backend(ErrorKind::QueueFull, reason);
            };
            self.phase = Phase::Queued { ticket, expiry: now.checked_add(queue.timeout) };
            return ControlFlow::Continue(());
        }
        if self.may_restart && self.restart_count < MAX_RESTART_COUNT {
            self.may_restart = false;
            self.restart_count += 1;
            self.selector =
                Some(Selector { attempts: self.route_again(), tried_node_ids: Vec::new() });
            self.phase = Phase::Selecting;
            return ControlFlow::Continue(());
        }
        self.end_without_backend(ErrorKind::Unavailable(reason), reason)
    }

    fn should_wait(&self, reason: Unavailable) -> bool {
        reason == Unavailable::Overloaded
            || reason == Unavailable::NoEligibleNode && self.discovery_state.awaits_backend
    }

    /// Ends the call with the most informative result: the last response, else an overload error,
    /// else the last attempt's error, else `reason`.
    fn end_without_backend(&mut self, kind: ErrorKind, reason: Unavailable) -> Step<S, R> {
        let is_overloaded = reason == Unavailable::Overloaded;
        ControlFlow::Break(match self.last_result.take() {
            Some(result) if result.is_ok() || !is_overloaded => *result,
            _ if is_overloaded => Err(Error::new(kind, None, reason)),
            _ => Err(Error::new(ErrorKind::Unavailable(reason), None, reason)),
        })
    }

    #[cold]
    pub(super) fn poll_queue(
        &mut self,
        ticket: Ticket,
        expiry: Option<Instant>,
        now: Instant,
        context: &mut Context<'_>,
    ) -> Poll<Step<S, R>> {
        let settings = self.settings.clone();
        let queue: &Queue<S> = settings.reporter.queue.as_ref().expect("the request is queued");
        // Poll discovery here, because there may be no other request to do so.
        settings.discovery.watch(&mut self.change_listener, context);
        let is_stale = self.discovery_state != settings.discovery.get_state();
        let result = queue.retry(ticket, is_stale.then(|| self.route_again()));

        if self.has_expired(now) {
            self.leave_queue(ticket);
            return Poll::Ready(ControlFlow::Break(Err(self.create_deadline_error(None))));
        }
        if let Poll::Ready(selector) = queue.poll_slot(ticket, context.waker()) {
            self.selector = Some(selector);
            self.change_listener = None;
            return Poll::Ready(self.start_attempt(now));
        }
        if let Err(reason) = result
            && (!self.should_wait(reason) || expiry.is_some_and(|expiry| now >= expiry))
        {
            self.leave_queue(ticket);
            return Poll::Ready(self.end_without_backend(ErrorKind::QueueTimeout, reason));
        }
        self.set_timer(get_earlier(expiry, Some(now + QUEUE_CHECK_INTERVAL)));
        if self.timer.poll_expired(context).is_ready() {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}
