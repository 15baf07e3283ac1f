//! Real hyper servers and a tonic client on loopback, with backends added and stopped under load.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{sync::Arc, time::Duration};

use compact_ketama::{Health, Kind, Needs};
use compact_ketama_tower::{Balance, Handle};
use http_body_util::{BodyExt, Empty, Full};
use hyper::{Request, Response, body::Bytes, server::conn::http1};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tonic::transport::{Endpoint, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{ServiceExt, buffer::Buffer, discover::Change};

const CLIENT_COUNT: usize = 4;
const KEY_COUNT: usize = 100;

/// A server with its own runtime, so that dropping it closes its connections.
struct Server {
    addr: SocketAddr,
    runtime: Option<Runtime>,
}

impl Server {
    fn start<F: Future<Output = ()> + Send + 'static>(serve: fn(TcpListener) -> F) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let addr = listener.local_addr().unwrap();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        runtime.spawn(async move { serve(TcpListener::from_std(listener).unwrap()).await });
        Self { addr, runtime: Some(runtime) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

#[derive(Default)]
struct RequestCounts {
    success_count: AtomicUsize,
    failure_count: AtomicUsize,
}

/// Starts three servers. Under load, adds a fourth and then stops the first. `send_request` returns
/// the address that served a key, or `None` if the request failed. Returns the number of failures.
async fn run_churn_scenario<S, F, A>(
    handle: &Handle<S>,
    serve: fn(TcpListener) -> F,
    add_backend: impl Fn(SocketAddr),
    send_request: impl Fn(String) -> A + Clone + Send + 'static,
) -> usize
where
    F: Future<Output = ()> + Send + 'static,
    A: Future<Output = Option<String>> + Send,
{
    let mut servers = Vec::from_iter((0..4).map(|_| Server::start(serve)));
    for server in &servers[..3] {
        add_backend(server.addr);
    }
    let [stopped_name, added_name] = [0, 3].map(|number| servers[number].addr.to_string());
    let counts = Arc::new(RequestCounts::default());
    let spawn_client = |first_number: usize| {
        let send_request = send_request.clone();
        let counts = counts.clone();
        tokio::spawn(async move {
            for number in (first_number..first_number + 100_000).step_by(7) {
                let has_failed = send_request(format!("/{}", number % KEY_COUNT)).await.is_none();
                let counter =
                    if has_failed { &counts.failure_count } else { &counts.success_count };
                counter.fetch_add(1, Relaxed);
            }
        })
    };
    let clients = Vec::from_iter((0..CLIENT_COUNT).map(spawn_client));
    let wait_for_successes = async || {
        let target_count = counts.success_count.load(Relaxed) + 800;
        while counts.success_count.load(Relaxed) < target_count {
            assert!(!clients[0].is_finished(), "the load ended early");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };

    wait_for_successes().await;
    add_backend(servers[3].addr);
    wait_for_successes().await;
    assert_eq!(counts.failure_count.load(Relaxed), 0);
    drop(servers.remove(0));
    wait_for_successes().await;
    for client in &clients {
        client.abort();
    }

    let snapshot = handle.router().snapshot();
    let get_health = |name| snapshot.current().node(name).unwrap().health();
    assert_eq!([get_health(&stopped_name), get_health(&added_name)], [Health::Ejected, Health::Up]);
    for key in (0..KEY_COUNT).map(|number| format!("/{number}")) {
        let owner = snapshot.current().owner(&key).unwrap().name();
        assert!(owner == stopped_name || send_request(key).await.as_deref() == Some(owner));
    }
    counts.failure_count.load(Relaxed)
}

#[tokio::test]
async fn no_http_request_fails_while_hyper_servers_start_and_stop() {
    let serve = |listener: TcpListener| async move {
        let name = Bytes::from(listener.local_addr().unwrap().to_string());
        while let Ok((stream, _)) = listener.accept().await {
            let name = name.clone();
            let respond = move |_| {
                std::future::ready(Ok::<_, Infallible>(Response::new(Full::new(name.clone()))))
            };
            let service = hyper::service::service_fn(respond);
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    };
    let (change_sender, mut change_receiver) = mpsc::unbounded_channel::<Result<_, Infallible>>();
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let add_backend = |addr: SocketAddr| {
        let client = client.clone();
        let get = move |path: String| client.get(format!("http://{addr}{path}").parse().unwrap());
        change_sender.send(Ok(Change::Insert(addr, tower::service_fn(get)))).ok().unwrap();
    };

    let handle = Handle::new(Kind::V3 { point_multiple: 160 }).unwrap();
    let discover = futures_util::stream::poll_fn(move |context| change_receiver.poll_recv(context));
    let balance =
        Balance::new(&handle, discover, |path: &String| (path.as_bytes().into(), Needs::NONE));
    let balance = Buffer::new(balance.with_retries(1, |path| Some(path.clone())), 16);
    let send_request = move |path| {
        let response = balance.clone().oneshot(path);
        async {
            String::from_utf8(response.await.ok()?.collect().await.ok()?.to_bytes().into()).ok()
        }
    };
    assert_eq!(run_churn_scenario(&handle, serve, add_backend, send_request).await, 0);
}

#[tokio::test]
async fn a_tonic_client_with_no_retries_soon_stops_using_a_dead_server() {
    let serve = |listener: TcpListener| async move {
        let name: hyper::header::HeaderValue =
            listener.local_addr().unwrap().to_string().parse().unwrap();
        let add_server_header =
            tower::util::MapResponseLayer::new(move |mut response: Response<_>| {
                response.headers_mut().insert("x-server", name.clone());
                response
            });
        let mut server = tonic::transport::Server::builder().layer(add_server_header);
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        server
            .add_service(tonic_health::server::health_reporter().1)
            .serve_with_incoming(incoming)
            .await
            .unwrap();
    };
    let (change_sender, mut change_receiver) = mpsc::unbounded_channel::<Result<_, Infallible>>();
    let add_backend = |addr: SocketAddr| {
        let channel = Endpoint::from_shared(format!("http://{addr}")).unwrap().connect_lazy();
        change_sender.send(Ok(Change::Insert(addr, channel))).ok().unwrap();
    };

    let handle = Handle::new(Kind::V3 { point_multiple: 160 }).unwrap();
    let discover = futures_util::stream::poll_fn(move |context| change_receiver.poll_recv(context));
    let balance = Balance::new(&handle, discover, |request: &Request<tonic::body::Body>| {
        (request.headers()["x-user"].as_bytes().into(), Needs::NONE)
    });
    let client = HealthClient::new(Buffer::new(balance, 16));
    let send_request = move |user: String| {
        let mut client = client.clone();
        let mut request = tonic::Request::new(HealthCheckRequest::default());
        request.metadata_mut().insert("x-user", user.parse().unwrap());
        async move {
            Some(
                client.check(request).await.ok()?.metadata().get("x-server")?.to_str().ok()?.into(),
            )
        }
    };
    // Without ejection, the stopped server would fail about 200 of the last 800 requests.
    let failure_count = run_churn_scenario(&handle, serve, add_backend, send_request).await;
    assert!((1..40).contains(&failure_count), "{failure_count}");
}
