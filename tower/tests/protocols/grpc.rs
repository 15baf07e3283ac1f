//! gRPC through tonic's client.

#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/grpc_client.rs"]
mod example;

use std::sync::{Arc, Mutex};
use std::{convert::Infallible, net::SocketAddr, time::Duration};

use compact_ketama::{Change, Health, Kind, Node, Policy};
use compact_ketama_tower::{Backend, Balance, Handle, HttpBalance};
use futures_util::future::join_all;
use hyper::{HeaderMap, Request, Response};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tonic::transport::{Channel, Endpoint, Server, server::TcpIncoming};
use tonic::{Code, body::Body};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{ServiceExt, service_fn, util::BoxCloneSyncService, util::MapFutureLayer};

use crate::support::*;

fn connect_to(addr: SocketAddr) -> Channel {
    Endpoint::from_shared(format!("http://{addr}")).unwrap().connect_lazy()
}

/// A tonic server whose handler takes `delay`. It shuts down gracefully when the sender is dropped.
async fn start_tonic(server: Server, delay: Duration) -> (SocketAddr, oneshot::Sender<()>) {
    let (listener, addr) = bind_listener().await;
    let (sender, receiver) = oneshot::channel();
    let delay_layer = MapFutureLayer::new(move |response| async move {
        sleep(delay).await;
        response.await
    });
    let router = server.layer(delay_layer).add_service(tonic_health::server::health_reporter().1);
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    tokio::spawn(router.serve_with_incoming_shutdown(incoming, async { _ = receiver.await }));
    (addr, sender)
}

async fn call_health_check<S>(
    balance: &HttpBalance<S, Body>,
    key: impl ToString,
    timeout: Option<Duration>,
) -> Code
where
    S: tower::Service<Request<Body>, Response = Response<Body>> + Clone + Send + Sync + 'static,
{
    let mut request = tonic::Request::new(HealthCheckRequest::default());
    request.metadata_mut().insert("x-session", key.to_string().parse().unwrap());
    if let Some(timeout) = timeout {
        request.set_timeout(timeout);
    }
    HealthClient::new(balance.clone())
        .check(request)
        .await
        .map_or_else(|status| status.code(), |_| Code::Ok)
}

type MockBackend = BoxCloneSyncService<Request<Body>, Response<Body>, Infallible>;
type RequestLog = Arc<Mutex<Vec<HeaderMap>>>;

/// Three backends that respond after `delay` with only `headers`.
fn create_mocks(
    delay: Duration,
    headers: &[(&'static str, &str)],
) -> (Handle<MockBackend>, RequestLog) {
    let headers: HeaderMap = headers
        .iter()
        .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
        .collect();
    let log = RequestLog::default();
    let shared_log = log.clone();
    let backend = BoxCloneSyncService::new(service_fn(move |request: Request<Body>| {
        shared_log.lock().unwrap().push(request.headers().clone());
        let mut response = Response::new(Body::empty());
        *response.headers_mut() = headers.clone();
        async move {
            http_body_util::BodyExt::collect(request).await.unwrap();
            sleep(delay).await;
            Ok(response)
        }
    }));
    (create_handle(vec![backend; 3]), log)
}

/// Makes 200 calls over a healthy tonic server and the server at `addr`. Returns the failure count
/// and the health of the server at `addr`.
async fn make_calls(addr: SocketAddr) -> (usize, Health) {
    make_calls_with(addr, true).await
}

async fn make_calls_with(addr: SocketAddr, uses_default_predicate: bool) -> (usize, Health) {
    let (listener, healthy_addr) = bind_listener().await;
    let server =
        tonic::transport::Server::builder().add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))));

    let handle = Handle::<Channel>::new(Kind::V1).unwrap();
    let nodes = [("healthy", healthy_addr), ("other", addr)].map(|(name, addr)| {
        let channel = Endpoint::from_shared(format!("http://{addr}")).unwrap().connect_lazy();
        Change::add(Node::new(name).with_payload(Backend::new(channel)))
    });
    handle.router().update(nodes).unwrap();
    let balance = Balance::without_discovery(&handle, get_session);
    let balance = if uses_default_predicate { balance } else { balance.failing_on(|_| false) };
    let mut client = HealthClient::new(balance.for_http());
    let mut failure_count = 0;
    for number in 0..200 {
        let mut request = tonic::Request::new(HealthCheckRequest::default());
        request.metadata_mut().insert("x-session", number.into());
        if client.check(request).await.is_err() {
            failure_count += 1;
        }
    }
    (failure_count, get_health(&handle, "other"))
}

#[tokio::test]
async fn a_call_to_a_lazy_channel_that_is_down_fails_over() {
    let (_socket, refusing_addr) = create_refusing_addr();
    assert_eq!(make_calls(refusing_addr).await, (0, Health::Ejected));
}

#[tokio::test]
async fn a_custom_failure_predicate_disables_the_trailer_check() {
    let server = start_server(Behavior::Grpc { status: 14, is_in_headers: false }).await;
    let (failure_count, health) = make_calls_with(server.addr, false).await;
    assert!(failure_count > 50, "{failure_count}");
    assert_eq!(health, Health::Up, "{failure_count}");
}

#[tokio::test]
async fn grpc_server_errors_are_failures_in_headers_and_trailers_and_other_statuses_are_not() {
    let [unavailable, exhausted, not_found] = [14, 8, 5];
    for is_in_headers in [true, false] {
        let (failure_count, health) = make_calls(
            start_server(Behavior::Grpc { status: unavailable, is_in_headers }).await.addr,
        )
        .await;
        assert!(failure_count < 20, "{failure_count}");
        assert_eq!(health, Health::Ejected, "{failure_count}");
    }
    for status in [exhausted, not_found] {
        let (failure_count, health) =
            make_calls(start_server(Behavior::Grpc { status, is_in_headers: true }).await.addr)
                .await;
        assert!(failure_count > 50, "{failure_count}");
        assert_eq!(health, Health::Up, "{failure_count}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_call_fails_while_servers_rotate_connections_and_one_shuts_down_gracefully() {
    let create_server = || Server::builder().max_connection_age(Duration::from_millis(30));
    let delay = Duration::from_millis(1);
    let (first, shutdown) = start_tonic(create_server(), delay).await;
    let (second, _shutdown_sender) = start_tonic(create_server(), delay).await;
    let handle = create_handle([first, second].map(connect_to));
    let balance = Balance::without_discovery(&handle, get_session).for_http();
    let make_calls = async |client_index: u32| {
        for number in 0..120 {
            assert_eq!(
                call_health_check(&balance, client_index * 1000 + number, None).await,
                Code::Ok
            );
        }
    };
    let shut_down = async {
        make_calls(0).await;
        drop(shutdown);
    };
    let make_more_calls = async |client_index| {
        make_calls(client_index).await;
        make_calls(client_index).await;
    };
    tokio::join!(shut_down, join_all((1..32).map(make_more_calls)));
    assert_eq!([get_health(&handle, "0"), get_health(&handle, "1")], [Health::Ejected, Health::Up]);
}

#[tokio::test]
async fn a_call_to_a_host_that_drops_syns_fails_over() {
    let (_sockets, black_hole) = create_black_hole().await;
    let (live_addr, _shutdown_sender) = start_tonic(Server::builder(), Duration::ZERO).await;
    let handle = create_handle([black_hole, live_addr].map(connect_to));
    let balance = Balance::without_discovery(&handle, get_session)
        .with_attempt_timeout(Duration::from_millis(300));
    assert_eq!(
        call_health_check(&balance.for_http(), find_key(&handle, &["0"]), None).await,
        Code::Ok
    );
}

#[tokio::test]
async fn a_servers_own_timeout_is_its_failure_and_a_clients_short_deadline_is_not() {
    let short_timeout = Duration::from_millis(5);
    for (server, deadline, expected_code, expected_health) in [
        (Server::builder().timeout(short_timeout), None, Code::Cancelled, Health::Ejected),
        (Server::builder(), Some(short_timeout), Code::DeadlineExceeded, Health::Up),
    ] {
        let (addr, _shutdown_sender) = start_tonic(server, Duration::from_secs(60)).await;
        let handle = create_handle([connect_to(addr)]);
        let balance = Balance::without_discovery(&handle, get_session)
            .with_policy(Policy::default().failing_fast())
            .for_http();
        for key in 0..5 {
            assert_eq!(call_health_check(&balance, key, deadline).await, expected_code);
        }
        assert_eq!(get_health(&handle, "0"), expected_health);
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_share_one_deadline_and_propagate_the_remaining_time() {
    let (handle, log) = create_mocks(Duration::from_millis(80), &[("grpc-status", "14")]);
    let balance = Balance::without_discovery(&handle, get_session).for_http().with_retries(5, 1024);
    let start = Instant::now();
    assert_eq!(
        call_health_check(&balance, "a", Some(Duration::from_millis(200))).await,
        Code::DeadlineExceeded
    );
    assert_eq!(start.elapsed(), Duration::from_millis(200));

    let log = log.lock().unwrap();
    let get_values = |name| {
        Vec::from_iter(
            log.iter().map(|headers| headers.get(name).map(|value| value.to_str().unwrap())),
        )
    };
    assert_eq!(get_values("grpc-timeout"), [Some("200000u"), Some("120000u"), Some("40000000n")]);
    assert_eq!(get_values("grpc-previous-rpc-attempts"), [None, Some("1"), Some("2")]);
}

#[tokio::test(start_paused = true)]
async fn only_two_statuses_are_retried_and_pushback_is_obeyed() {
    for (code, pushback, attempt_count, elapsed_ms) in [
        (Code::Unavailable, "0", 3, 0),
        (Code::ResourceExhausted, "250", 3, 500),
        (Code::Unavailable, "-1", 1, 0),
        (Code::Unavailable, "5000", 1, 0),
        (Code::Internal, "0", 1, 0),
        (Code::Unimplemented, "0", 1, 0),
    ] {
        let status = (code as u8).to_string();
        let (handle, log) = create_mocks(
            Duration::ZERO,
            &[("grpc-status", &status), ("grpc-retry-pushback-ms", pushback)],
        );
        let balance =
            Balance::without_discovery(&handle, get_session).for_http().with_retries(2, 1024);
        let start = Instant::now();
        assert_eq!(call_health_check(&balance, "a", Some(Duration::from_secs(1))).await, code);
        assert_eq!(log.lock().unwrap().len(), attempt_count);
        assert_eq!(start.elapsed().as_millis(), elapsed_ms);
        assert_eq!(count_in_flight(&handle), 0);
    }
}

#[tokio::test]
async fn the_balancers_errors_map_to_grpc_statuses() {
    let (addr, _shutdown_sender) = start_tonic(Server::builder(), Duration::from_secs(60)).await;
    let handle = Handle::new(Kind::V1).unwrap();
    let node = Node::new("a").with_max_in_flight(1).with_payload(Backend::new(connect_to(addr)));
    handle.router().update([Change::add(node)]).unwrap();
    let balance = Balance::without_discovery(&handle, get_session)
        .with_attempt_timeout(Duration::from_millis(200))
        .for_http();
    let codes = join_all([0, 1].map(|key| call_health_check(&balance, key, None))).await;
    assert_eq!(codes, [Code::DeadlineExceeded, Code::ResourceExhausted]);
    handle.router().update([Change::drain("a")]).unwrap();
    assert_eq!(call_health_check(&balance, 0, None).await, Code::Unavailable);

    let (_socket, refusing_addr) = create_refusing_addr();
    let balance =
        Balance::without_discovery(&create_handle([connect_to(refusing_addr)]), get_session);
    let request = Request::post("/").header("x-session", "a").body(Body::empty()).unwrap();
    let status = tonic::Status::from(balance.for_http().oneshot(request).await.unwrap_err());
    assert_eq!(status.code(), Code::Unavailable);
    assert!(status.message().contains("(backend \"0\"): Connection refused"), "{status}");
}

#[tokio::test]
async fn the_example_client_fails_over_from_an_unavailable_server() {
    let unavailable_server = start_server(Behavior::Grpc { status: 14, is_in_headers: true }).await;
    let (healthy_addr, _shutdown_sender) = start_tonic(Server::builder(), Duration::ZERO).await;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("fleet.toml");
    let fleet = format!(
        "nodes = [{{ addr = '{}' }}, {{ addr = '{healthy_addr}' }}]",
        unavailable_server.addr
    );
    std::fs::write(&path, fleet).unwrap();
    let mut client = example::create_client(&path).unwrap();
    for user in 0..40 {
        assert_eq!(
            example::check_health(&mut client, &user.to_string()).await.unwrap(),
            healthy_addr.to_string()
        );
    }
    assert!(unavailable_server.request_count.load(std::sync::atomic::Ordering::SeqCst) > 0);
}
