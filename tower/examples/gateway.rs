//! An axum gateway for model servers. `X-Session` keeps a session on one server, and `X-Model`
//! names the capability that the server needs. Responses stream, and `/metrics` has the fleet's
//! state.
//!
//! ```sh
//! cargo run -p compact-ketama-tower --all-features --example gateway \
//!     127.0.0.1:8080 examples/fleets/models.toml
//! ```

use std::{borrow::Cow, path::Path, time::Duration};

use axum::extract::{Request, State};
use axum::{Router, body::Body, response::Response, routing::get};
use compact_ketama::{Kind, Needs, Policy};
use compact_ketama_tower::{Balance, Error, Handle, HttpBackend, HttpBalance};
use compact_ketama_tower::{follow_fleet_file, now};
use prometheus::{IntCounterVec, TextEncoder, core::Collector, opts};
use tower::{BoxError, Service, ServiceExt};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().init();
    let [addr, fleet_path] = <[_; 2]>::try_from(Vec::from_iter(std::env::args().skip(1)))
        .map_err(|_| "usage: gateway LISTEN_ADDRESS FLEET_FILE")?;
    let app = create_app(fleet_path.as_ref(), Duration::from_secs(10))?;
    Ok(axum::serve(tokio::net::TcpListener::bind(addr).await?, app).await?)
}

/// `timeout` limits the wait for a response's head, and then for each frame of its body.
pub fn create_app(fleet_path: &Path, timeout: Duration) -> Result<Router, BoxError> {
    let handle = Handle::new(Kind::V1)?;
    follow_fleet_file(&handle, fleet_path, HttpBackend::new)?;
    let attempts = IntCounterVec::new(opts!("attempts_total", "Attempts."), &["node", "outcome"])?;
    let balance = create_balancer(&handle, timeout, attempts.clone());

    let get_metrics = async move || {
        let counters = TextEncoder::new().encode_to_string(&attempts.collect()).unwrap_or_default();
        handle.router().get_status(Policy::default(), now()).to_prometheus() + &counters
    };
    Ok(Router::new().route("/metrics", get(get_metrics)).fallback(forward).with_state(balance))
}

/// Each server's cap is its `max_in_flight` in the fleet file.
pub fn create_balancer<
    S: Service<Request, Response = Response<B>, Error: Into<BoxError> + 'static>,
    B: 'static,
>(
    handle: &Handle<S>,
    timeout: Duration,
    attempts: IntCounterVec,
) -> HttpBalance<S, Body> {
    Balance::without_discovery(handle, get_session_and_model)
        .with_attempt_timeout(timeout)
        .with_queue(1000, 2 * timeout)
        .on_attempt_end(move |node, outcome, _| {
            attempts.with_label_values(&[node, outcome.as_str()]).inc()
        })
        .for_http()
        .with_retries(2, 1 << 20)
        .with_idle_timeout(timeout)
}

fn get_session_and_model(request: &Request) -> (Cow<'_, [u8]>, Needs) {
    let get_header = |name| request.headers().get(name)?.to_str().ok();
    let session = get_header("x-session").unwrap_or_default();
    (session.as_bytes().into(), Needs::new(get_header("x-model")))
}

async fn forward(
    State(balance): State<HttpBalance<HttpBackend<Body>, Body>>,
    request: Request,
) -> Result<Response, Error> {
    Ok(balance.oneshot(request).await?.map(Body::new))
}
