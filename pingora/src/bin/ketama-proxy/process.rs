//! Resource limits, signals and graceful shutdown.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use pingora_core::apps::{HttpServerApp, HttpServerOptions, ReusedHttpStream};
use pingora_core::protocols::http::ServerSession;
use pingora_core::server::ShutdownWatch;
use pingora_core::services::background::{
    BackgroundService, GenBackgroundService, background_service,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

use crate::settings::Timeouts;

/// How long a connection that is idle at shutdown may still send one more request.
const IDLE_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The number of requests in flight on both listeners.
static ACTIVE_REQUEST_COUNT: AtomicUsize = AtomicUsize::new(0);
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

pub fn is_stopping() -> bool {
    IS_STOPPING.load(Relaxed)
}

/// Operators send SIGHUP to reload, but the fleet is reloaded automatically. The signal handler
/// stays installed after the runtime is dropped.
pub fn ignore_sighup() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    Ok(runtime.block_on(async { signal(SignalKind::hangup()).map(drop) })?)
}

/// Raises the soft limit on file descriptors to the hard limit, and returns the resulting limit.
pub fn raise_descriptor_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the current limit stays in effect.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Adds client timeouts and graceful shutdown to a listener's application. By default, Pingora
/// closes idle connections as soon as it stops, which races with their clients' next requests, and
/// then waits for its whole grace period.
pub struct GracefulApp<A> {
    pub app: Arc<A>,
    pub timeouts: Timeouts,
}

#[async_trait]
impl<A: HttpServerApp + Send + Sync + 'static> HttpServerApp for GracefulApp<A> {
    async fn process_new_http(
        self: &Arc<Self>,
        mut session: ServerSession,
        shutdown: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let timeouts = &self.timeouts;
        session.set_keepalive(Some(timeouts.idle.as_secs().max(1)));
        session.set_read_timeout(Some(timeouts.client));
        session.set_write_timeout(Some(timeouts.client));
        self.app.process_new_http(session, shutdown).await
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        self.app.server_options()
    }

    /// Runs once the listener has stopped accepting.
    async fn http_cleanup(&self) {
        IS_STOPPING.store(true, Relaxed);
        tokio::time::sleep(IDLE_GRACE_PERIOD).await;
        self.app.http_cleanup().await;
        while ACTIVE_REQUEST_COUNT.load(Relaxed) > 0 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        log::info!("every request has ended; exiting");
        std::process::exit(0);
    }
}

/// Creates a service that runs `task` on a dedicated thread, so `task` may block.
pub fn create_background_service(
    name: &str,
    task: impl Future<Output = ()> + Send + 'static,
) -> GenBackgroundService<BackgroundTask> {
    background_service(name, BackgroundTask(Mutex::new(Some(Box::pin(task)))))
}

pub struct BackgroundTask(Mutex<Option<BoxFuture<'static, ()>>>);

#[async_trait]
impl BackgroundService for BackgroundTask {
    async fn start(&self, _: ShutdownWatch) {
        if let Some(task) = self.0.lock().await.take() {
            task.await;
        }
    }
}

/// Delays the exit of the process until the request has ended.
pub struct RequestGuard(());

impl Default for RequestGuard {
    fn default() -> Self {
        ACTIVE_REQUEST_COUNT.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        ACTIVE_REQUEST_COUNT.fetch_sub(1, Relaxed);
    }
}
