//! A response's body that counts as load.

use std::task::{Context, Poll, ready};
use std::{fmt, pin::Pin, time::Duration};

use compact_ketama::Outcome;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;
use tower::BoxError;

use super::{classify::classify, exchange::RequestContext, grpc, slot::Slot};
use crate::error::{Error, create_timeout_error};
use crate::{timer::Timer, verdict::AttemptResult};

/// The settings of an [`HttpBalance`](crate::HttpBalance) that concern a response's body.
#[derive(Clone, Copy)]
pub(super) struct BodySettings {
    pub(super) idle_timeout: Option<Duration>,
    /// False if the user has set `failing_on`, because that predicate cannot inspect trailers.
    pub(super) checks_trailers: bool,
}

pin_project_lite::pin_project! {
    /// A body `B` from a backend `S`. It counts as that backend's load until it ends or is dropped.
    /// It counts as a failure if it yields an error, stalls for the idle timeout or, by default,
    /// ends with one of gRPC's server errors.
    pub struct LeasedBody<B, S> {
        #[pin]
        body: B,
        monitor: BodyMonitor<S>,
    }
}

struct BodyMonitor<S> {
    /// `None` once the body has ended.
    slot: Option<Slot<S>>,
    request: RequestContext,
    settings: BodySettings,
    timer: Timer,
    /// Whether the reader is waiting for a frame. Time that it spends elsewhere is not idle time.
    is_waiting: bool,
}

impl<B, S> LeasedBody<B, S> {
    pub(super) fn new(
        body: B,
        slot: Option<Slot<S>>,
        request: RequestContext,
        settings: BodySettings,
    ) -> Self {
        let monitor =
            BodyMonitor { slot, request, settings, timer: Timer::default(), is_waiting: false };
        Self { body, monitor }
    }

    pub(super) fn take_slot(&mut self) -> Option<Slot<S>> {
        self.monitor.slot.take()
    }
}

impl<S> BodyMonitor<S> {
    fn poll_idle_timeout(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        let Some(timeout) = self.settings.idle_timeout else { return Poll::Pending };
        if !self.is_waiting {
            self.is_waiting = true;
            self.timer.set(Instant::now().checked_add(timeout));
        }
        ready!(self.timer.poll_expired(context));
        let cause = create_timeout_error(format!("no data within the idle timeout of {timeout:?}"));
        Poll::Ready(self.end_with_error(true, cause))
    }

    fn end_with_error(&mut self, is_timeout: bool, cause: BoxError) -> Error {
        let attempt_result =
            if is_timeout { AttemptResult::Timeout } else { AttemptResult::Error(&*cause) };
        let verdict = classify(&attempt_result, &self.request.get_state());
        let backend = self.slot.as_ref().and_then(Slot::get_backend_name);
        let error = Error::new(verdict.error_kind, backend, cause);
        self.end(verdict.outcome);
        error
    }

    fn end_with_trailers(&mut self, trailers: &HeaderMap) {
        let is_success = !self.settings.checks_trailers || !grpc::has_server_error(trailers);
        let attempt_result = AttemptResult::Response(trailers, is_success.into());
        self.end(classify(&attempt_result, &self.request.get_state()).outcome);
    }

    fn end(&mut self, outcome: Outcome) {
        if let Some(slot) = self.slot.take() {
            slot.release(outcome);
        }
    }
}

impl<B: Body<Error: Into<BoxError>>, S> Body for LeasedBody<B, S> {
    type Data = B::Data;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, Error>>> {
        let mut this = self.project();
        let monitor = this.monitor;
        let Poll::Ready(frame) = this.body.as_mut().poll_frame(context) else {
            return monitor.poll_idle_timeout(context).map(|error| Some(Err(error)));
        };
        monitor.is_waiting = false;
        match &frame {
            Some(Ok(frame)) if let Some(trailers) = frame.trailers_ref() => {
                monitor.end_with_trailers(trailers)
            }
            Some(Ok(_)) if this.body.is_end_stream() => monitor.end(Outcome::Success),
            None => monitor.end(Outcome::Success),
            Some(_) => {}
        }
        Poll::Ready(
            frame.map(|frame| frame.map_err(|error| monitor.end_with_error(false, error.into()))),
        )
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B, S> fmt::Debug for LeasedBody<B, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = self.monitor.slot.as_ref().and_then(Slot::get_backend_name);
        f.debug_struct("LeasedBody").field("backend", &backend).finish_non_exhaustive()
    }
}
