//! A plain HTTP backend.

use std::task::{Context, Poll};
use std::{fmt, time::Duration};

use http::uri::{Authority, InvalidUri, PathAndQuery, Scheme};
use http::{Request, Response, Uri, Version, header::HOST};
use http_body::Body;
use hyper::body::Incoming;
use hyper_util::client::legacy::{self, Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower::{BoxError, Service};

/// Allows one retransmission of a lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends requests with bodies of type `B` to one address, over HTTP/1.1 with no TLS. It pools its
/// connections, and has a connect timeout of two seconds.
///
/// ```
/// let backend = compact_ketama_tower::HttpBackend::<String>::new("10.0.0.1:8000")?;
/// # Ok::<(), http::uri::InvalidUri>(())
/// ```
pub struct HttpBackend<B> {
    client: Client<HttpConnector, B>,
    authority: Authority,
}

impl<B: Body<Data: Send> + Send> HttpBackend<B> {
    /// Creates a backend for `addr`, which connects on its first request.
    ///
    /// # Errors
    ///
    /// If `addr` is not a host, with or without a port.
    pub fn new(addr: &str) -> Result<Self, InvalidUri> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let client =
            Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
        Ok(Self { client, authority: addr.parse()? })
    }
}

impl<B> Service<Request<B>> for HttpBackend<B>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    type Response = Response<Incoming>;
    type Error = legacy::Error;
    type Future = legacy::ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), legacy::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let mut parts = std::mem::take(request.uri_mut()).into_parts();
        // A request that came over HTTP/2 has its host only in its URI.
        if let Some(host) = parts.authority.and_then(|authority| authority.as_str().parse().ok()) {
            request.headers_mut().entry(HOST).or_insert(host);
        }
        parts.scheme = Some(Scheme::HTTP);
        parts.authority = Some(self.authority.clone());
        parts.path_and_query.get_or_insert(PathAndQuery::from_static("/"));
        *request.uri_mut() = Uri::from_parts(parts).expect("the URI has all three of its parts");
        *request.version_mut() = Version::HTTP_11;
        self.client.request(request)
    }
}

impl<B> Clone for HttpBackend<B> {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), authority: self.authority.clone() }
    }
}

impl<B> fmt::Debug for HttpBackend<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HttpBackend").field(&self.authority).finish()
    }
}
