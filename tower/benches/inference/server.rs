//! A mock model server, with a prefix cache and a queue of its own.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::{convert::Infallible, io, time::Duration};

use axum::{body::Body, extract::Request, response::Response};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use tokio::{sync::Semaphore, time::sleep};

/// A server's concurrency limit. Further requests wait in its queue.
pub const SLOT_COUNT: u32 = 16;
const CACHED_SESSION_COUNT: usize = 150;
const PREFILL_ON_HIT: Duration = Duration::from_millis(100);
const PREFILL_ON_MISS: Duration = Duration::from_millis(800);
const CHUNK_COUNT: u32 = 5;
const CHUNK_INTERVAL: Duration = Duration::from_millis(200);

/// A response extension: whether the session was in the prefix cache.
#[derive(Clone, Copy)]
pub struct CacheHit(pub bool);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Condition {
    #[default]
    Healthy,
    /// The server accepts requests and never responds.
    Hung,
    /// Responses stop after their first chunk.
    Stalled,
    /// Everything takes four times as long.
    Slow,
    /// The server refuses connections, and its open responses break.
    Down,
}

#[derive(Default)]
struct State {
    condition: Condition,
    /// The most recently used session is last.
    cache: VecDeque<String>,
}

#[derive(Clone)]
pub struct Server {
    state: Arc<Mutex<State>>,
    slots: Arc<Semaphore>,
}

impl Server {
    pub fn new() -> Self {
        Self { state: Arc::default(), slots: Semaphore::new(SLOT_COUNT as usize).into() }
    }

    pub fn set_condition(&self, condition: Condition) {
        let mut state = self.state.lock().unwrap();
        state.condition = condition;
        if condition == Condition::Down {
            state.cache.clear();
        }
    }

    fn get_condition(&self) -> Condition {
        self.state.lock().unwrap().condition
    }

    /// Returns whether the session was cached.
    fn touch_session(&self, session: String) -> bool {
        let cache = &mut self.state.lock().unwrap().cache;
        let index = cache.iter().position(|cached| *cached == session);
        if index.is_some() || cache.len() == CACHED_SESSION_COUNT {
            cache.remove(index.unwrap_or(0));
        }
        cache.push_back(session);
        index.is_some()
    }

    async fn simulate_work(&self, duration: Duration) -> io::Result<()> {
        sleep(if self.get_condition() == Condition::Slow { 4 * duration } else { duration }).await;
        match self.get_condition() {
            Condition::Down => Err(io::ErrorKind::ConnectionReset.into()),
            _ => Ok(()),
        }
    }

    async fn respond(self, session: String) -> io::Result<Response> {
        match self.get_condition() {
            Condition::Down => return Err(io::ErrorKind::ConnectionRefused.into()),
            Condition::Hung => match std::future::pending::<Infallible>().await {},
            _ => {}
        }
        let slot = Arc::new(self.slots.clone().acquire_owned().await.unwrap());
        let is_hit = self.touch_session(session);
        self.simulate_work(if is_hit { PREFILL_ON_HIT } else { PREFILL_ON_MISS }).await?;
        let chunks = stream::iter(0..CHUNK_COUNT).then(move |index| {
            let server = self.clone();
            let slot = slot.clone();
            async move {
                let _slot = slot;
                if index > 0 && server.get_condition() == Condition::Stalled {
                    std::future::pending::<()>().await;
                }
                server.simulate_work(CHUNK_INTERVAL).await.map(|()| "tokens")
            }
        });
        Ok(Response::builder().extension(CacheHit(is_hit)).body(Body::from_stream(chunks)).unwrap())
    }
}

impl tower::Service<Request> for Server {
    type Response = Response;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let session = request.headers()["x-session"].to_str().unwrap().to_owned();
        self.clone().respond(session).boxed()
    }
}
