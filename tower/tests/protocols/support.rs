//! Mock servers that stream, reject requests, hang, abort responses or refuse connections.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{borrow::Cow, io, net::SocketAddr, sync::Arc, time::Duration};

use compact_ketama::{Change, Health, Kind, Needs, Node};
use compact_ketama_tower::{Backend, Handle};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{HeaderMap, Request, Response, server::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::{sync::Semaphore, time::sleep};

/// More than any test uses. The permits in use give the number of concurrent requests.
const PERMIT_COUNT: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Behavior {
    Streams,
    /// Responds with 429 beyond two concurrent requests.
    Full,
    Hangs,
    /// Aborts the response body after its first frame.
    Breaks,
    /// Responds with a gRPC status, in the headers or else in the trailers.
    Grpc {
        status: u8,
        is_in_headers: bool,
    },
}

pub struct Server {
    pub addr: SocketAddr,
    pub request_count: Arc<AtomicUsize>,
    pub max_concurrency: Arc<AtomicUsize>,
}

pub async fn bind_listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addr = listener.local_addr().unwrap();
    (listener, addr)
}

/// An address that refuses connections for as long as the socket is kept.
pub fn create_refusing_addr() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let addr = socket.local_addr().unwrap();
    (socket, addr)
}

/// A response echoes the request's body three times, 10 ms apart.
pub async fn start_server(behavior: Behavior) -> Server {
    let (listener, addr) = bind_listener().await;
    let slots = Arc::new(Semaphore::new(PERMIT_COUNT));
    let server = Server { addr, request_count: Arc::default(), max_concurrency: Arc::default() };
    let request_count = server.request_count.clone();
    let max_concurrency = server.max_concurrency.clone();
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let slots = slots.clone();
        let request_count = request_count.clone();
        let max_concurrency = max_concurrency.clone();
        async move {
            let Ok(request_body) = request.collect().await.map(|body| body.to_bytes()) else {
                return std::future::pending().await;
            };
            let mut slot = slots.clone().try_acquire_owned().ok();
            let active_count = PERMIT_COUNT - slots.available_permits();
            request_count.fetch_add(1, SeqCst);
            max_concurrency.fetch_max(active_count, SeqCst);
            let mut head = Response::builder().header("x-server", addr.to_string());
            let mut frames = Vec::new();
            match behavior {
                Behavior::Hangs => std::future::pending().await,
                Behavior::Full if active_count > 2 => head = head.status(429),
                Behavior::Grpc { status, is_in_headers: true } => {
                    head = head.header("grpc-status", u16::from(status))
                }
                Behavior::Grpc { status, is_in_headers: false } => {
                    let status = (
                        hyper::header::HeaderName::from_static("grpc-status"),
                        u16::from(status).into(),
                    );
                    frames.push(Ok(Frame::trailers(HeaderMap::from_iter([status]))));
                }
                Behavior::Breaks => {
                    frames = vec![Ok(Frame::data(request_body)), Err(io::Error::other("cut"))]
                }
                _ => frames.extend((0..3).map(|_| Ok(Frame::data(request_body.clone())))),
            }
            if frames.is_empty() {
                slot = None;
            }
            let frames = stream::iter(frames).then(move |frame| {
                let _slot = &slot;
                async {
                    sleep(Duration::from_millis(10)).await;
                    frame
                }
            });
            head.body(StreamBody::new(frames))
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            let stream = TokioIo::new(stream);
            let service = service.clone();
            match behavior {
                Behavior::Grpc { .. } => tokio::spawn(
                    conn::http2::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, service),
                ),
                _ => tokio::spawn(conn::http1::Builder::new().serve_connection(stream, service)),
            };
        }
    });
    server
}

pub fn get_session<B>(request: &Request<B>) -> (Cow<'_, [u8]>, Needs) {
    (request.headers()["x-session"].as_bytes().into(), Needs::NONE)
}

pub fn get_health<S>(handle: &Handle<S>, name: &str) -> Health {
    handle.router().snapshot().current().node(name).unwrap().health()
}

pub fn count_in_flight<S>(handle: &Handle<S>) -> u32 {
    handle.router().snapshot().current().nodes().iter().map(|node| node.in_flight()).sum()
}

/// The backends are named "0", "1" and so on.
pub fn create_handle<S>(services: impl IntoIterator<Item = S>) -> Handle<S> {
    let handle = Handle::new(Kind::V1).unwrap();
    let add_node = |(index, service): (usize, S)| {
        Change::add(Node::new(index.to_string()).with_payload(Backend::new(service)))
    };
    handle.router().update(services.into_iter().enumerate().map(add_node)).unwrap();
    handle
}

/// Returns a key whose failover order starts with `names`.
pub fn find_key<S>(handle: &Handle<S>, names: &[&str]) -> String {
    let has_order = |key: &String| {
        let route = handle.router().route(key);
        route.walk().take(names.len()).map(|node| node.name()).eq(names.iter().copied())
    };
    (0..1000).map(|number| number.to_string()).find(has_order).unwrap()
}

/// An address that drops SYNs, since its accept queue is full, for as long as the sockets are kept.
pub async fn create_black_hole() -> ((TcpListener, Vec<TcpStream>), SocketAddr) {
    let (socket, addr) = create_refusing_addr();
    let listener = socket.listen(1).unwrap();
    let mut streams = Vec::new();
    for _ in 0..16 {
        match tokio::time::timeout(Duration::from_millis(200), TcpStream::connect(addr)).await {
            Ok(stream) => streams.push(stream.unwrap()),
            Err(_) => return ((listener, streams), addr),
        }
    }
    panic!("the accept queue never filled");
}
