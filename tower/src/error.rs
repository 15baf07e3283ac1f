//! Errors for a request that got no response, or whose response body failed.

use std::{error::Error as StdError, fmt, io};

use compact_ketama::Unavailable;
use tower::BoxError;

/// Why a request failed, and on which backend.
///
/// With the feature `grpc`, tonic reports it as the matching `Status`. With `axum`, a handler can
/// return it.
///
/// ```
/// use compact_ketama::{Kind, Needs, Unavailable};
/// use compact_ketama_tower::{Balance, ErrorKind, Handle};
/// use tower::{BoxError, ServiceExt, discover::ServiceList, service_fn};
///
/// # #[tokio::main] async fn main() -> Result<(), BoxError> {
/// let backends = ServiceList::new([service_fn(async |()| Ok::<_, BoxError>(()))]);
/// let handle = Handle::new(Kind::V1)?;
/// let balance = Balance::new(&handle, backends, |()| (b"key".into(), Needs::new(["gpu"])));
/// let error = balance.oneshot(()).await.unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Unavailable(Unavailable::NoEligibleNode));
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    backend: Option<String>,
    message: String,
    source: BoxError,
}

/// The category of an error, from [`Error::kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The router had no backend for the request.
    Unavailable(Unavailable),
    /// No backend had a free slot, and the queue was at its maximum length.
    QueueFull,
    /// No backend had a free slot within the queue's timeout.
    QueueTimeout,
    /// The backend did not receive the request, or refused it before processing it.
    NotDelivered,
    /// The backend or its connection failed, and it may have processed the request.
    Backend,
    /// The backend did not respond within the attempt timeout, or its body stalled for the idle
    /// timeout.
    Timeout,
    /// The request's own gRPC deadline passed.
    DeadlineExceeded,
    /// The request was invalid, or its own body failed or stalled.
    Request,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, backend: Option<&str>, cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        let message = format_message(kind, backend, &*cause);
        #[cfg(feature = "grpc")]
        let cause = to_status(kind, &message, cause).into();
        Self(Box::new(Details { kind, backend: backend.map(Into::into), message, source: cause }))
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The name of the backend on which the request failed, if one was selected.
    pub fn backend(&self) -> Option<&str> {
        self.0.backend.as_deref()
    }

    /// The first error of type `E` among this one's causes, such as a backend's own error.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        iter_causes(self).find_map(<dyn StdError>::downcast_ref)
    }

    /// The status that a gateway should give its client. It needs the `http` feature.
    #[cfg(feature = "http")]
    pub fn http_status(&self) -> http::StatusCode {
        use http::StatusCode;
        match self.kind() {
            ErrorKind::Unavailable(Unavailable::Overloaded)
            | ErrorKind::QueueFull
            | ErrorKind::QueueTimeout => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::NotDelivered | ErrorKind::Backend => StatusCode::BAD_GATEWAY,
            ErrorKind::Timeout | ErrorKind::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            ErrorKind::Request => StatusCode::BAD_REQUEST,
        }
    }
}

/// Yields `error` and then its chain of sources.
pub(crate) fn iter_causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&cause| cause.source())
}

pub(crate) fn create_timeout_error(message: String) -> BoxError {
    io::Error::new(io::ErrorKind::TimedOut, message).into()
}

/// Includes the root cause, which is usually the most specific: "Connection refused" rather than
/// "transport error".
fn format_message(
    kind: ErrorKind,
    backend: Option<&str>,
    cause: &(dyn StdError + 'static),
) -> String {
    let summary = match kind {
        ErrorKind::Unavailable(_) => "no backend is available",
        ErrorKind::QueueFull => "the queue is full",
        ErrorKind::QueueTimeout => "the request timed out in the queue",
        ErrorKind::NotDelivered => "the request was not delivered",
        ErrorKind::Backend => "the request failed",
        ErrorKind::Timeout => "the request timed out",
        ErrorKind::DeadlineExceeded => "the request's deadline passed",
        ErrorKind::Request => "the client's request was invalid or incomplete",
    };
    let root_cause = iter_causes(cause).last().unwrap_or(cause);
    match backend {
        Some(backend) => format!("{summary} (backend {backend:?}): {root_cause}"),
        None => format!("{summary}: {root_cause}"),
    }
}

/// tonic reports the first `Status` among an error's causes.
#[cfg(feature = "grpc")]
fn to_status(kind: ErrorKind, message: &str, mut cause: BoxError) -> tonic::Status {
    use tonic::{Code, Status};
    let code = match kind {
        ErrorKind::Unavailable(Unavailable::Overloaded)
        | ErrorKind::QueueFull
        | ErrorKind::QueueTimeout => Code::ResourceExhausted,
        ErrorKind::Unavailable(_) | ErrorKind::NotDelivered => Code::Unavailable,
        ErrorKind::Timeout | ErrorKind::DeadlineExceeded => Code::DeadlineExceeded,
        ErrorKind::Request => Code::Cancelled,
        // tonic knows the codes for HTTP/2's resets. Any other broken connection is UNAVAILABLE.
        ErrorKind::Backend => match Status::try_from_error(cause) {
            Ok(status) => return status,
            Err(error) => {
                cause = error;
                Code::Unavailable
            }
        },
    };
    let mut status = Status::new(code, message);
    status.set_source(cause.into());
    status
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0.source)
    }
}

#[cfg(feature = "grpc")]
impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        Self::from_error(error.0.source)
    }
}

/// The response has [`Error::http_status`] and no body, since the message names backends.
#[cfg(feature = "axum")]
impl axum_core::response::IntoResponse for Error {
    fn into_response(self) -> axum_core::response::Response {
        self.http_status().into_response()
    }
}
