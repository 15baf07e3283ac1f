//! The result of an attempt, and its classification.

use std::{error::Error, time::Duration};

use compact_ketama::Outcome;
use tokio::time::Instant;

use crate::{attempt::Attempt, error::ErrorKind};

/// How an attempt ended.
pub(crate) enum AttemptResult<'a, T> {
    /// A response, and its outcome according to `failing_on` and `busy_on`.
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only HTTP reads the response"))]
    Response(&'a T, Outcome),
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only HTTP reads the error"))]
    Error(&'a (dyn Error + 'static)),
    Timeout,
}

/// Whether a request may be sent to another backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resend {
    Never,
    /// The backend did not process the request, so a resend is safe and does not count as a retry.
    Unprocessed,
    /// The request may have been processed, so this uses one of the retries that the user allowed.
    Retry {
        delay: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Verdict {
    pub(crate) outcome: Outcome,
    pub(crate) resend: Resend,
    /// If the attempt ended in an error, its kind. `DeadlineExceeded` also replaces a response.
    pub(crate) error_kind: ErrorKind,
}

impl Verdict {
    /// The verdict for a request that has no `Exchange`.
    #[inline]
    pub(crate) fn from_attempt_result<T>(attempt_result: &AttemptResult<'_, T>) -> Self {
        let (outcome, error_kind) = match attempt_result {
            AttemptResult::Response(_, outcome) => (*outcome, ErrorKind::Backend),
            AttemptResult::Error(_) => (Outcome::Failure, ErrorKind::Backend),
            AttemptResult::Timeout => (Outcome::Failure, ErrorKind::Timeout),
        };
        let resend = match outcome {
            Outcome::Success => Resend::Never,
            _ => Resend::Retry { delay: Duration::ZERO },
        };
        Self { outcome, resend, error_kind }
    }
}

/// Protocol-specific handling of one request of type `R`, whose response is a `T`.
pub(crate) trait Exchange<R, T>: Send + Sync {
    /// When the request expires, over all of its attempts.
    fn deadline(&self) -> Option<Instant>;

    /// The timeout from which the deadline was computed.
    fn timeout(&self) -> Option<Duration>;

    /// Prepares `request` for an attempt. `retry_count` excludes resends of an unprocessed request.
    fn prepare_request(&mut self, request: &mut R, retry_count: u32);

    fn classify(&self, attempt_result: &AttemptResult<'_, T>) -> Verdict;

    fn annotate_response(&self, response: &mut T, attempt: Attempt);

    /// The request that was last prepared, unless its body was too long to keep.
    fn replay_request(&mut self) -> Option<R>;
}
