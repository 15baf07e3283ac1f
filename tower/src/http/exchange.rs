//! One HTTP request, over all of its attempts.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{any::TypeId, sync::Arc};

use http::{Request, Response, request::Parts};
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use tokio::time::Instant;

use super::classify::{RequestState, classify};
use super::grpc;
use super::replay::{Replayer, RequestBody, UploadProgress, UploadState};
use crate::attempt::Attempt;
use crate::verdict::{AttemptResult, Exchange, Verdict};

/// The request state that is needed to classify the end of the response body.
#[derive(Clone, Default)]
pub(super) struct RequestContext {
    deadline: Option<Instant>,
    upload: Option<Arc<UploadProgress>>,
}

impl RequestContext {
    pub(super) fn get_state(&self) -> RequestState {
        let upload = self.upload.as_ref().map(|upload| upload.get()).unwrap_or_default();
        let has_expired = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        RequestState { has_expired, upload, is_unsent: false }
    }
}

/// The HTTP client that a balancer's backends use, detected from their error type.
#[derive(Clone)]
pub(super) enum Transport {
    /// hyper-util's client, which reports each request's connection through an extension.
    /// Middleware could drop the extension, so a missing report means "not connected" only once
    /// `has_reported` is set.
    HyperClient {
        has_reported: Arc<AtomicBool>,
    },
    Unknown,
}

impl Transport {
    pub(super) fn from_error_type<E: 'static>() -> Self {
        if TypeId::of::<E>() == TypeId::of::<hyper_util::client::legacy::Error>() {
            Self::HyperClient { has_reported: Arc::default() }
        } else {
            Self::Unknown
        }
    }
}

pub(super) struct HttpExchange<B> {
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    max_replay_bytes: usize,
    /// The head and the body of the request that was last prepared.
    recorded_request: Option<(Parts, Replayer<B>)>,
    /// Whether the next request to be prepared is a replay, and so recorded already.
    is_replaying: bool,
    connection: Option<CaptureConnection>,
    transport: Transport,
    is_grpc: bool,
}

impl<B> HttpExchange<B> {
    pub(super) fn new(request: &Request<B>, max_replay_bytes: usize, transport: Transport) -> Self {
        let timeout = grpc::parse_timeout(request.headers());
        Self {
            timeout,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            max_replay_bytes,
            recorded_request: None,
            is_replaying: false,
            connection: None,
            transport,
            is_grpc: grpc::is_grpc(request.headers()),
        }
    }

    fn get_context(&self) -> RequestContext {
        let upload =
            self.recorded_request.as_ref().and_then(|(_, replayer)| replayer.upload.clone());
        RequestContext { deadline: self.deadline, upload }
    }
}

impl<B: RequestBody, C> Exchange<Request<B>, Response<C>> for HttpExchange<B> {
    fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn prepare_request(&mut self, request: &mut Request<B>, retry_count: u32) {
        if !std::mem::take(&mut self.is_replaying) {
            self.recorded_request =
                Some((clone_head(request), request.body_mut().record(self.max_replay_bytes)));
        }
        let headers = request.headers_mut();
        if let Some(deadline) = self.deadline
            && let Some(timeout) = grpc::format_timeout(deadline.duration_since(Instant::now()))
        {
            headers.insert(grpc::TIMEOUT_HEADER, timeout);
        }
        if retry_count > 0 && self.is_grpc {
            headers.insert(grpc::PREVIOUS_ATTEMPTS_HEADER, retry_count.into());
        }
        self.connection = Some(capture_connection(request));
    }

    fn classify(&self, attempt_result: &AttemptResult<'_, Response<C>>) -> Verdict {
        let is_connected =
            self.connection.as_ref().is_some_and(|capture| capture.connection_metadata().is_some());
        let mut state = self.get_context().get_state();
        let is_unread = state.upload == UploadState::Unread;
        state.is_unsent = !is_connected
            && match &self.transport {
                Transport::HyperClient { has_reported } => is_unread || has_reported.load(Relaxed),
                // A gRPC server cannot act on a call before it has a message.
                Transport::Unknown => is_unread && self.is_grpc,
            };
        if let Transport::HyperClient { has_reported } = &self.transport
            && is_connected
            && !has_reported.load(Relaxed)
        {
            has_reported.store(true, Relaxed);
        }
        let attempt_result = match *attempt_result {
            AttemptResult::Response(response, outcome) => {
                AttemptResult::Response(response.headers(), outcome)
            }
            AttemptResult::Error(error) => AttemptResult::Error(error),
            AttemptResult::Timeout => AttemptResult::Timeout,
        };
        classify(&attempt_result, &state)
    }

    fn annotate_response(&self, response: &mut Response<C>, attempt: Attempt) {
        response.extensions_mut().insert(attempt);
        response.extensions_mut().insert(self.get_context());
    }

    fn replay_request(&mut self) -> Option<Request<B>> {
        let (head, replayer) = self.recorded_request.as_ref()?;
        let body = (replayer.replay)()?;
        self.is_replaying = true;
        Some(Request::from_parts(head.clone(), body))
    }
}

fn clone_head<B>(request: &Request<B>) -> Parts {
    let (mut head, ()) = Request::new(()).into_parts();
    head.method = request.method().clone();
    head.uri = request.uri().clone();
    head.version = request.version();
    head.headers = request.headers().clone();
    head.extensions = request.extensions().clone();
    head
}
