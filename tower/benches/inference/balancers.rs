//! The balancers under comparison. All have the same response head timeout, and two retries.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::{convert::Infallible, time::Duration};

use axum::{body::Body, extract::Request, response::Response};
use compact_ketama::{Change, Kind, Needs, Node, Policy};
use compact_ketama_tower::{Backend, Balance, Handle, HttpBalance};
use futures_util::{FutureExt, future::BoxFuture};
use http_body_util::BodyExt;
use prometheus::{IntCounterVec, opts};
use tower::{BoxError, Service, ServiceExt, balance::p2c, discover, load::Load};

use crate::example;
use crate::server::{SLOT_COUNT, Server};

const TIMEOUT: Duration = Duration::from_secs(10);
const ATTEMPT_COUNT: usize = 3;

pub type ResponseFuture = BoxFuture<'static, Result<Response, BoxError>>;

pub trait Balancer {
    fn add_server(&mut self, index: usize, server: Server);
    fn drain_server(&mut self, index: usize);
    fn send_request(&self, session: u32) -> ResponseFuture;
}

fn create_request(session: u32) -> Request {
    Request::post("/").header("x-session", session).body(Body::empty()).unwrap()
}

pub struct Ours {
    handle: Handle<Server>,
    balance: HttpBalance<Server, Body>,
}

impl Ours {
    /// As the example configures it.
    pub fn new() -> Self {
        let handle = Handle::new(Kind::Smooth { point_multiple: 160 }).unwrap();
        let attempts = IntCounterVec::new(opts!("attempts", "Attempts."), &["node", "outcome"]);
        Self { balance: example::create_balancer(&handle, TIMEOUT, attempts.unwrap()), handle }
    }

    /// As `new`, but with `policy`.
    pub fn with_policy(policy: Policy) -> Self {
        let handle = Self::new().handle;
        let balance = Balance::without_discovery(&handle, |request: &Request| {
            (request.headers()["x-session"].as_bytes().into(), Needs::NONE)
        });
        let balance =
            balance.with_policy(policy).with_attempt_timeout(TIMEOUT).with_queue(1000, 2 * TIMEOUT);
        Self {
            balance: balance.for_http().with_retries(2, 1 << 20).with_idle_timeout(TIMEOUT),
            handle,
        }
    }
}

impl Balancer for Ours {
    fn add_server(&mut self, index: usize, server: Server) {
        let node = Node::new(index.to_string()).with_max_in_flight(SLOT_COUNT);
        self.handle
            .router()
            .update([Change::add(node.with_payload(Backend::new(server)))])
            .unwrap();
    }

    fn drain_server(&mut self, index: usize) {
        self.handle.router().update([Change::drain(index.to_string())]).unwrap();
    }

    fn send_request(&self, session: u32) -> ResponseFuture {
        let response = self.balance.clone().oneshot(create_request(session));
        async { Ok(response.await?.map(Body::new)) }.boxed()
    }
}

/// A server whose requests count as its load until their bodies end.
#[derive(Clone)]
struct CountedServer {
    server: Server,
    in_flight_count: Arc<AtomicU32>,
}

struct LoadGuard(Arc<AtomicU32>);

impl Drop for LoadGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Load for CountedServer {
    type Metric = u32;

    fn load(&self) -> u32 {
        self.in_flight_count.load(Relaxed)
    }
}

impl Service<u32> for CountedServer {
    type Response = Response;
    type Error = BoxError;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, session: u32) -> ResponseFuture {
        self.in_flight_count.fetch_add(1, Relaxed);
        let guard = LoadGuard(self.in_flight_count.clone());
        let response = tokio::time::timeout(TIMEOUT, self.server.call(create_request(session)));
        let hold_guard = move |frame| {
            let _guard = &guard;
            frame
        };
        async { Ok(response.await??.map(|body| Body::new(body.map_frame(hold_guard)))) }.boxed()
    }
}

/// tower's power of two choices.
pub struct P2c {
    changes: tokio::sync::mpsc::UnboundedSender<discover::Change<usize, CountedServer>>,
    balance: tower::buffer::Buffer<u32, BoxFuture<'static, Result<Response, BoxError>>>,
}

impl P2c {
    pub fn new() -> Self {
        let (changes, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let discover = futures_util::stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|change| change.map(Ok::<_, Infallible>))
        });
        let rng =
            tower::util::rng::HasherRng::with_hasher(BuildHasherDefault::<DefaultHasher>::new());
        let balance = p2c::Balance::from_rng(discover, rng).boxed();
        Self { changes, balance: tower::buffer::Buffer::new(balance, 1024) }
    }
}

impl Balancer for P2c {
    fn add_server(&mut self, index: usize, server: Server) {
        let server = CountedServer { server, in_flight_count: Arc::default() };
        assert!(self.changes.send(discover::Change::Insert(index, server)).is_ok());
    }

    fn drain_server(&mut self, index: usize) {
        assert!(self.changes.send(discover::Change::Remove(index)).is_ok());
    }

    fn send_request(&self, session: u32) -> ResponseFuture {
        let balance = self.balance.clone();
        send_with_retries(move || balance.clone().oneshot(session).boxed()).boxed()
    }
}

/// Rendezvous hashing. When the owner is full, and for a retry, it takes the least loaded server.
#[derive(Default)]
pub struct Rendezvous(Arc<Mutex<Vec<(usize, CountedServer)>>>);

impl Balancer for Rendezvous {
    fn add_server(&mut self, index: usize, server: Server) {
        self.0
            .lock()
            .unwrap()
            .push((index, CountedServer { server, in_flight_count: Arc::default() }));
    }

    fn drain_server(&mut self, index: usize) {
        self.0.lock().unwrap().retain(|&(other, _)| other != index);
    }

    fn send_request(&self, session: u32) -> ResponseFuture {
        let servers = self.0.clone();
        let mut tried_indexes = Vec::new();
        let send = move || {
            let servers = servers.lock().unwrap();
            let hasher = BuildHasherDefault::<DefaultHasher>::new();
            let owner = servers.iter().max_by_key(|(index, _)| hasher.hash_one((index, session)));
            let untried_servers =
                servers.iter().filter(|(index, _)| !tried_indexes.contains(index));
            let (index, server) = owner
                .filter(|(_, server)| tried_indexes.is_empty() && server.load() < SLOT_COUNT)
                .or(untried_servers.min_by_key(|(_, server)| server.load()))
                .unwrap();
            tried_indexes.push(*index);
            server.clone().call(session)
        };
        send_with_retries(send).boxed()
    }
}

async fn send_with_retries(mut send: impl FnMut() -> ResponseFuture) -> Result<Response, BoxError> {
    for _ in 1..ATTEMPT_COUNT {
        if let Ok(response) = send().await {
            return Ok(response);
        }
    }
    send().await
}
