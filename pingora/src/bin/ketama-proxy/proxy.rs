//! The public listener: routes each request to a cache, and retries it on failure.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use compact_ketama::{Attempts, Lease, Member, Outcome, Route, Unavailable};
use http::{Version, header};
use pingora_core::ErrorType::{
    BindError, ConnectTimedout, HTTPStatus, ReadTimedout, SocketError, WriteTimedout,
};
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorSource, OkOrErr, Result, RetryType};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{ProxyHttp, Session};

use crate::store::{Position, Purge};
use crate::{destination::Destination, endpoint::SharedEndpoint, headers, process::RequestGuard};
use crate::{purge::Delivery, rules::Url, shared::Shared};

/// The host of an HTTP/1.0 request that names none, as in nginx's `server_name _`.
const DEFAULT_HOST: &str = "_";
/// The size of Pingora's retry buffer.
const MAX_BUFFERED_BODY_BYTES: u64 = 64 * 1024;

pub struct Proxy {
    shared: Arc<Shared>,
}

#[derive(Default)]
pub struct RequestContext {
    started_at: Duration,
    /// Set until a response header has been accepted.
    attempts: Option<Attempts<Route<SharedEndpoint>>>,
    /// Replaces `attempts` once a response header is accepted, so that a long response does not
    /// keep a ring in memory.
    lease: Option<Lease<SharedEndpoint>>,
    destination: Option<Arc<Destination>>,
    /// Whether the next attempt is on the same node: on a new connection, or at its next address.
    stays_on_node: bool,
    /// A closed idle connection is not a node failure, so the proxy reconnects. It does so only
    /// once, because a node that closes the connection on every request gives the same error.
    has_reconnected: bool,
    /// How many of the current node's addresses were unreachable.
    unreachable_address_count: usize,
    /// Whether the request has already failed on a node. A request that fails on two nodes may be
    /// the cause of the failures, so it is not sent to a third.
    has_failed: bool,
    /// Whether the latest failure was a timeout.
    has_timed_out: bool,
    _guard: RequestGuard,
}

impl RequestContext {
    fn get_attempts(&mut self) -> Result<&mut Attempts<Route<SharedEndpoint>>> {
        self.attempts.as_mut().or_err(HTTPStatus(500), "the request was not routed")
    }

    fn report_outcome(&mut self, outcome: Outcome, now: Duration) {
        if let Some(attempts) = &mut self.attempts {
            attempts.report_outcome(outcome, now);
        } else if let Some(lease) = &mut self.lease {
            lease.report_outcome(outcome, now);
        }
    }
}

fn is_retryable(session: &Session) -> bool {
    session.req_header().method.is_idempotent() && !session.as_ref().retry_buffer_truncated()
}

fn get_url(session: &Session) -> Result<Url<'_>> {
    Url::from_request(session.req_header())
        .or_err(HTTPStatus(400), "the request has no host or no path")
}

/// Whether the body fits the retry buffer, and the client does not wait for `100 Continue`.
fn has_small_body(request: &RequestHeader) -> bool {
    let length = request
        .headers
        .get(header::CONTENT_LENGTH)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    length.is_some_and(|length| (1..=MAX_BUFFERED_BODY_BYTES).contains(&length))
        && !request.headers.contains_key(header::EXPECT)
}

impl Proxy {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared }
    }

    fn find_pending_purge(&self, destination: &Destination, session: &Session) -> Option<Position> {
        self.shared.purger.log.find_pending(destination, || Url::from_request(session.req_header()))
    }

    /// Whether `node` has a destination with no pending purge of the request's URL.
    fn is_safe_to_fill_from(&self, node: &Member<SharedEndpoint>, session: &Session) -> bool {
        let destination = node.payload().get_destination();
        destination
            .is_some_and(|destination| self.find_pending_purge(&destination, session).is_none())
    }

    fn refuse_request(&self, status: u16, cause: impl ToString) -> Box<Error> {
        self.shared.metrics.unavailable.inc();
        Error::explain(HTTPStatus(status), cause.to_string())
    }

    fn acquire_next_node(&self, session: &Session, request: &mut RequestContext) -> Result<()> {
        let Shared { settings, router, rules, metrics, .. } = &*self.shared;
        let attempts = match &mut request.attempts {
            Some(attempts) => attempts,
            none => none.insert(rules.route(router, &get_url(session)?).attempts(settings.policy)),
        };
        let is_retry = attempts.node().is_some();
        let now = if is_retry { self.shared.started_at.elapsed() } else { request.started_at };
        let retry_timeout = 2 * settings.timeouts.node;
        if now - request.started_at > retry_timeout {
            return Err(
                self.refuse_request(504, format!("no node responded within {retry_timeout:?}"))
            );
        }
        let side = attempts.route().side();
        match attempts.acquire(now) {
            Ok(node) => metrics.get_request_counters(node)[side as usize].inc(),
            Err(cause @ Unavailable::AllTried) => {
                return Err(
                    self.refuse_request(if request.has_timed_out { 504 } else { 502 }, cause)
                );
            }
            Err(cause @ Unavailable::NoEligibleNode) => {
                let needs = rules.get_needs(&get_url(session)?);
                return Err(self.refuse_request(503, format!("{cause}: the request needs {needs}")));
            }
            Err(cause) => return Err(self.refuse_request(503, cause)),
        }
        if let Some(reason) = attempts.failover() {
            metrics.failovers.with_label_values(&[reason.as_str()]).inc();
        }
        request.has_reconnected = false;
        request.unreachable_address_count = 0;
        Ok(())
    }
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = RequestContext;

    fn new_ctx(&self) -> RequestContext {
        RequestContext::default()
    }

    async fn request_filter(
        &self,
        session: &mut Session,
        request: &mut RequestContext,
    ) -> Result<bool> {
        let header = session.req_header_mut();
        // The caches trust a purge that comes from this proxy.
        if header.method.as_str().eq_ignore_ascii_case("PURGE") {
            return Error::e_explain(HTTPStatus(405), "purges go to the admin listener");
        }
        if header.version == Version::HTTP_10
            && header.uri.host().is_none()
            && !header.headers.contains_key(header::HOST)
        {
            header.insert_header(header::HOST, DEFAULT_HOST)?;
        }
        // Buffer the body first, so that a slow client does not consume the node's timeout.
        if has_small_body(header) {
            session.enable_retry_buffering();
            while session.read_request_body().await.map_err(Error::into_down)?.is_some() {}
        }
        request.started_at = self.shared.started_at.elapsed();
        Ok(false)
    }

    async fn upstream_peer(
        &self,
        session: &mut Session,
        request: &mut RequestContext,
    ) -> Result<Box<HttpPeer>> {
        let Shared { settings, purger, .. } = &*self.shared;
        loop {
            if !std::mem::take(&mut request.stays_on_node) {
                self.acquire_next_node(session, request)?;
            }
            let node = request
                .get_attempts()?
                .node()
                .or_err(HTTPStatus(500), "the request has no node")?;
            let destination = node.payload().get_destination();
            let peer = destination
                .as_ref()
                .and_then(|destination| destination.create_peer(&settings.timeouts));
            let (Some(destination), Some(mut peer)) = (destination, peer) else {
                request.report_outcome(Outcome::ConnectFailure, self.shared.started_at.elapsed());
                continue;
            };
            if let Some(id) = self.find_pending_purge(&destination, session) {
                let purge = Purge::from(&get_url(session)?);
                let result = purger
                    .with_timeout(purger.deliver(node.name(), &destination, id, &purge))
                    .await;
                if !result.is_ok_and(|delivery| delivery != Delivery::Refused) {
                    request.report_outcome(Outcome::Failure, self.shared.started_at.elapsed());
                    continue;
                }
            }
            // Pingora's read timeout also runs during an upload, so add the client timeout.
            if !session.is_body_done() {
                peer.options.read_timeout = Some(settings.timeouts.node + settings.timeouts.client);
            }
            request.destination = Some(destination);
            return Ok(peer);
        }
    }

    async fn upstream_request_filter(
        &self,
        session: &mut Session,
        header: &mut RequestHeader,
        request: &mut RequestContext,
    ) -> Result<()> {
        let is_read = matches!(header.method, http::Method::GET | http::Method::HEAD);
        let peer = request
            .get_attempts()?
            .peer()
            .filter(|peer| is_read && self.is_safe_to_fill_from(peer, session));
        let client = session.client_addr().and_then(|addr| Some(addr.as_inet()?.ip()));
        headers::rewrite_request(header, client, peer.map(|peer| &peer.payload().addr_header))
    }

    /// A 5xx from the origin is not a node failure. A 5xx from a cache that cannot reach the origin
    /// is one, but is not retried, because the origin may have received the request. Any other 500,
    /// 502, 503 or 504 is a node failure and is retried once.
    async fn upstream_response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        request: &mut RequestContext,
    ) -> Result<()> {
        let now = self.shared.started_at.elapsed();
        let status = response.status.as_u16();
        // An informational response is not an outcome, unless it switches protocols.
        if status < 200 && status != 101 {
            return Ok(());
        }
        let Some(attempts) = &mut request.attempts else { return Ok(()) };
        let source = response.headers.get(headers::CACHE_ANSWER);
        if let Some(source) = source {
            self.shared.metrics.count_answer(source.as_bytes());
        }
        if matches!(status, 500 | 502 | 503 | 504) && source.is_none_or(|source| source == "error")
        {
            attempts.failed(now);
            if source.is_none()
                && !request.has_failed
                && is_retryable(session)
                && attempts.has_alternative(now)
            {
                return Err(Error::explain(HTTPStatus(status), "asking another node").into_up());
            }
        } else {
            attempts.succeeded(now);
        }
        self.shared.metrics.latency.observe((now - request.started_at).as_secs_f64());
        request.lease = request.attempts.take().and_then(Attempts::into_lease);
        Ok(())
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        _: &mut RequestContext,
    ) -> Result<()> {
        headers::rewrite_response(response);
        // Pingora enabled keep-alive when the request arrived, with no idle timeout.
        if session.get_keepalive().is_some() {
            let idle_seconds = self.shared.settings.timeouts.idle.as_secs().max(1);
            let keepalive = if crate::process::is_stopping() { None } else { Some(idle_seconds) };
            session.set_keepalive(keepalive);
        }
        Ok(())
    }

    async fn logging(&self, session: &mut Session, _: Option<&Error>, _: &mut RequestContext) {
        if let Some(response) = session.response_written() {
            self.shared.metrics.count_response(response.status);
        }
    }

    /// Nothing was sent, so any request may be retried.
    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        request: &mut RequestContext,
        mut error: Box<Error>,
    ) -> Box<Error> {
        // Running out of local descriptors or ports is not a node failure.
        let is_local_error = matches!(error.root_etype(), SocketError | BindError);
        error.set_retry(!is_local_error);
        request.has_timed_out = *error.etype() == ConnectTimedout;
        if !is_local_error
            && let Some(node) = request.attempts.as_ref().and_then(Attempts::node)
            && let Some(destination) = &request.destination
        {
            node.payload().skip_destination(destination);
            request.unreachable_address_count += 1;
            request.stays_on_node =
                request.unreachable_address_count < node.payload().count_destinations();
        }
        if !request.stays_on_node {
            let outcome = if is_local_error { Outcome::Cancelled } else { Outcome::ConnectFailure };
            request.report_outcome(outcome, self.shared.started_at.elapsed());
        }
        error
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        mut error: Box<Error>,
        request: &mut RequestContext,
        is_reused: bool,
    ) -> Box<Error> {
        request.stays_on_node =
            is_reused && error.retry == RetryType::ReusedOnly && !request.has_reconnected;
        request.has_reconnected |= request.stays_on_node;
        request.has_timed_out = matches!(error.etype(), ReadTimedout | WriteTimedout);
        let has_responded = request.lease.is_some();
        // A read timeout is not a node failure during an upload, or in an idle event stream.
        let is_idle_timeout =
            *error.etype() == ReadTimedout && (has_responded || !session.is_body_done());
        let is_node_at_fault = *error.esource() == ErrorSource::Upstream && !is_idle_timeout;
        let now = self.shared.started_at.elapsed();
        let may_retry = if request.stays_on_node && !has_responded {
            true
        } else if is_node_at_fault {
            request.report_outcome(Outcome::Failure, now);
            if has_responded {
                false
            } else {
                let is_first_failure = !request.has_failed;
                request.has_failed = true;
                is_first_failure
            }
        } else {
            request.report_outcome(Outcome::Cancelled, now);
            false
        };
        error.set_retry(may_retry && is_retryable(session));
        error
    }
}
