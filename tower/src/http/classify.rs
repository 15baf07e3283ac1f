//! Classifies the result of an HTTP or gRPC attempt: its outcome, and whether to resend.

use std::{error::Error, io, time::Duration};

use compact_ketama::Outcome;
use http::{HeaderMap, Response, StatusCode};

use super::grpc;
use super::replay::UploadState;
use crate::error::{ErrorKind, iter_causes};
use crate::verdict::{AttemptResult, Resend, Verdict};

/// The state of the request when an attempt ends.
pub(super) struct RequestState {
    pub(super) has_expired: bool,
    pub(super) upload: UploadState,
    /// Whether the transport is known not to have written the request.
    pub(super) is_unsent: bool,
}

/// Classifies both a response's head and the end of its body. The first matching arm applies.
pub(super) fn classify(
    attempt_result: &AttemptResult<'_, HeaderMap>,
    request: &RequestState,
) -> Verdict {
    let has_cause = |test: fn(&(dyn Error + 'static)) -> bool| match attempt_result {
        AttemptResult::Error(error) => iter_causes(*error).any(test),
        AttemptResult::Response(..) | AttemptResult::Timeout => false,
    };
    let is_timeout =
        matches!(attempt_result, AttemptResult::Timeout) || has_cause(is_channel_timeout);
    let retry = Resend::Retry { delay: Duration::ZERO };

    let (outcome, resend, error_kind) = match *attempt_result {
        AttemptResult::Response(_, Outcome::Success) => {
            (Outcome::Success, Resend::Never, ErrorKind::Backend)
        }
        _ if request.has_expired => {
            (Outcome::Cancelled, Resend::Never, ErrorKind::DeadlineExceeded)
        }
        _ if request.upload == UploadState::Failed
            || request.upload == UploadState::AwaitingClient && is_timeout
            || has_cause(is_invalid_request) =>
        {
            (Outcome::Cancelled, Resend::Never, ErrorKind::Request)
        }
        AttemptResult::Response(headers, outcome) => {
            (outcome, get_resend(headers), ErrorKind::Backend)
        }
        _ if has_cause(is_connect_error) => {
            (Outcome::ConnectFailure, Resend::Unprocessed, ErrorKind::NotDelivered)
        }
        // A healthy server refuses streams when it restarts or rotates a connection.
        _ if has_cause(is_refusal) => (Outcome::Busy, Resend::Unprocessed, ErrorKind::NotDelivered),
        _ if is_timeout && request.is_unsent => {
            (Outcome::Failure, Resend::Unprocessed, ErrorKind::Timeout)
        }
        _ if is_timeout => (Outcome::Failure, retry, ErrorKind::Timeout),
        _ => (Outcome::Failure, retry, ErrorKind::Backend),
    };
    Verdict { outcome, resend, error_kind }
}

/// The default for `failing_on`.
pub(super) fn is_failure<B>(response: &Response<B>) -> bool {
    response.status().is_server_error() || grpc::has_server_error(response.headers())
}

/// The default for `busy_on`.
pub(super) fn is_busy<B>(response: &Response<B>) -> bool {
    response.status() == StatusCode::TOO_MANY_REQUESTS
        || grpc::get_status(response.headers()) == Some(grpc::RESOURCE_EXHAUSTED)
}

/// Of the gRPC statuses, only `UNAVAILABLE` and `RESOURCE_EXHAUSTED` are retryable.
fn get_resend(headers: &HeaderMap) -> Resend {
    let is_retryable = grpc::get_status(headers)
        .is_none_or(|status| [grpc::UNAVAILABLE, grpc::RESOURCE_EXHAUSTED].contains(&status));
    match grpc::get_retry_delay(headers) {
        Some(delay) if is_retryable => Resend::Retry { delay },
        _ => Resend::Never,
    }
}

fn is_connect_error(error: &(dyn Error + 'static)) -> bool {
    #[cfg(feature = "grpc")]
    if error.is::<tonic::ConnectError>() {
        return true;
    }
    error.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
        || error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused)
}

/// hyper cancels only a request that it has not written. h2 gives a peer's GOAWAY only to streams
/// past the last one that the peer processed. RFC 9113, section 8.7, covers that and
/// REFUSED_STREAM.
fn is_refusal(error: &(dyn Error + 'static)) -> bool {
    let is_refused_stream = |error: &h2::Error| {
        error.is_remote()
            && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    };
    error.downcast_ref().is_some_and(hyper::Error::is_canceled)
        || error.downcast_ref().is_some_and(is_refused_stream)
}

/// hyper's user errors that have a source are about a body or a lost connection task.
fn is_invalid_request(error: &(dyn Error + 'static)) -> bool {
    error.downcast_ref().is_some_and(hyper::Error::is_user) && error.source().is_none()
}

/// A tonic channel has a timeout of its own, and also enforces the request's deadline.
fn is_channel_timeout(_error: &(dyn Error + 'static)) -> bool {
    std::cfg_select! {
        feature = "grpc" => _error.is::<tonic::TimeoutExpired>(),
        _ => false,
    }
}
