//! A balancer for HTTP and gRPC.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, pin::Pin, time::Duration};

use compact_ketama::Outcome;
use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use tower::Service;

use super::body::{BodySettings, LeasedBody};
use super::exchange::{HttpExchange, Transport};
use super::{classify, replay::RequestBody, slot::Slot};
use crate::{balance::Balance, error::Error, future::ResponseFuture};

const DEFAULT_MAX_REPLAY_BYTES: usize = 64 * 1024;

/// A [`Balance`] that understands HTTP and gRPC, from [`Balance::for_http`]. Its backends are
/// services of type `S`, and its requests have bodies of type `B`.
pub struct HttpBalance<S: Service<Request<B>>, B> {
    balance: Balance<S, Request<B>>,
    body_settings: BodySettings,
    max_replay_bytes: usize,
    transport: Transport,
}

impl<S, B: RequestBody, C: 'static, K> Balance<S, Request<B>, K>
where
    S: Service<Request<B>, Response = Response<C>, Error: 'static>,
{
    /// Makes a balancer for HTTP or gRPC. It needs the feature `http`, `axum` or `grpc`.
    ///
    /// - A response's body counts as load until it ends, and as a failure if it ends in an error.
    /// - A 5xx or one of gRPC's server errors, in headers or trailers, is a failure, unless you set
    ///   [`failing_on`](Self::failing_on).
    /// - A 429 or `RESOURCE_EXHAUSTED` means busy, unless you set [`busy_on`](Self::busy_on).
    /// - A request that its backend is known not to have processed goes to the next, if at most
    ///   64 KiB of its body had been sent.
    /// - A request's `grpc-timeout` is one deadline for all of its attempts.
    /// - A response has an [`Attempt`](crate::Attempt) in its extensions.
    ///
    /// ```
    /// use compact_ketama::{Kind, Needs};
    /// use compact_ketama_tower::{Attempt, Balance, Handle};
    /// use http::{Request, Response};
    /// use tower::{BoxError, ServiceExt, discover::ServiceList, service_fn};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), BoxError> {
    /// let echo = service_fn(async |request: Request<String>| {
    ///     Ok::<_, BoxError>(Response::new(request.into_body()))
    /// });
    /// let handle = Handle::new(Kind::Smooth { point_multiple: 160 })?;
    /// let balance = Balance::new(&handle, ServiceList::new([echo]), |request: &Request<String>| {
    ///     (request.uri().path().as_bytes().into(), Needs::NONE)
    /// });
    /// let response = balance.for_http().oneshot(Request::new("hello".into())).await?;
    /// assert_eq!(response.extensions().get::<Attempt>().unwrap().number, 1);
    /// # Ok(()) }
    /// ```
    pub fn for_http(self) -> HttpBalance<S, B> {
        let checks_trailers = self.settings.is_failure.is_none();
        let balance = self.edit_settings(|settings| {
            settings.is_failure.get_or_insert(Arc::new(classify::is_failure));
            settings.is_busy.get_or_insert(Arc::new(classify::is_busy));
        });
        HttpBalance {
            balance: Balance::from_settings(balance.settings),
            body_settings: BodySettings { idle_timeout: None, checks_trailers },
            max_replay_bytes: DEFAULT_MAX_REPLAY_BYTES,
            transport: Transport::from_error_type::<S::Error>(),
        }
    }
}

impl<S: Service<Request<B>>, B> HttpBalance<S, B> {
    /// Retries a request on the next backend after a failure or a busy response, up to `max_count`
    /// times. A streaming body is buffered up to `max_body_bytes`, and a longer one is not retried.
    ///
    /// Use it only if every request is safe to process twice. Of gRPC's statuses, it retries
    /// `UNAVAILABLE` and `RESOURCE_EXHAUSTED`, if no message came first, and obeys a server's
    /// pushback.
    #[must_use]
    pub fn with_retries(self, max_count: u32, max_body_bytes: usize) -> Self {
        let balance = self.balance.edit_settings(|settings| {
            settings.max_retry_count = max_count;
            settings.copy_request = None;
        });
        Self { balance, max_replay_bytes: max_body_bytes, ..self }
    }

    /// Fails a response's body when its reader has waited `timeout` for data, with
    /// [`ErrorKind::Timeout`](crate::ErrorKind::Timeout). That counts against its backend.
    ///
    /// It raises the policy's [trial timeout](compact_ketama::Policy::with_trial_timeout) if
    /// necessary, so that a trial whose body stalls fails before it can pass.
    #[must_use]
    pub fn with_idle_timeout(self, timeout: Duration) -> Self {
        let balance = self.balance.edit_settings(|settings| {
            let attempt_timeout = settings.attempt_timeout.unwrap_or_default();
            // Allow for the response head and a stalled frame, with one more `timeout` as margin.
            let min_trial_timeout = attempt_timeout.saturating_add(timeout.saturating_mul(2));
            let policy = settings.policy;
            settings.policy = policy
                .with_trial_timeout(min_trial_timeout.max(policy.trial_timeout()))
                .unwrap_or(policy);
        });
        let body_settings = BodySettings { idle_timeout: Some(timeout), ..self.body_settings };
        Self { balance, body_settings, ..self }
    }
}

impl<S, B: RequestBody, C: Body> Service<Request<B>> for HttpBalance<S, B>
where
    S: Service<Request<B>, Response = Response<C>> + Clone,
{
    type Response = Response<LeasedBody<C, S>>;
    type Error = Error;
    type Future = HttpFuture<S, B>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.balance.poll_ready(context)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let is_connect = request.method() == Method::CONNECT;
        let exchange = HttpExchange::new(&request, self.max_replay_bytes, self.transport.clone());
        let inner = self.balance.start_call(request, Some(Box::new(exchange)));
        HttpFuture { inner, body_settings: self.body_settings, is_connect }
    }
}

pin_project_lite::pin_project! {
    /// The response of an [`HttpBalance`].
    pub struct HttpFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        inner: ResponseFuture<S, Request<B>>,
        body_settings: BodySettings,
        is_connect: bool,
    }
}

impl<S, B, C: Body> Future for HttpFuture<S, B>
where
    S: Service<Request<B>, Response = Response<C>> + Clone,
{
    type Output = Result<Response<LeasedBody<C, S>>, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let result = ready!(this.inner.as_mut().poll_result(context));
        let call = this.inner.call_mut();
        let mut slot = call.take_lease().map(|(lease, started_at)| {
            Slot::new(lease, started_at, call.settings.reporter.clone())
        });
        let mut response = result?;

        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS
            || *this.is_connect && response.status().is_success();
        if let Some(slot) = slot.take_if(|_| response.body().is_end_stream() && !is_upgrade) {
            slot.release(Outcome::Success);
        }
        let request_context = response.extensions_mut().remove().unwrap_or_default();
        Poll::Ready(Ok(
            response.map(|body| LeasedBody::new(body, slot, request_context, *this.body_settings))
        ))
    }
}

impl<S: Service<Request<B>>, B> Clone for HttpBalance<S, B> {
    fn clone(&self) -> Self {
        Self { balance: self.balance.clone(), transport: self.transport.clone(), ..*self }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for HttpBalance<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.balance.fmt(f)
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for HttpFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
