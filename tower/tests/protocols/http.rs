//! HTTP/1.1 and HTTP/2 through hyper's client.

use std::sync::{Arc, Mutex, atomic::Ordering::SeqCst};
use std::{convert::Infallible, io, net::SocketAddr, time::Duration};

use axum::body::Body;
use compact_ketama::{Failover, Health, Kind, Node, Outcome, Policy};
use compact_ketama_tower::{Attempt, Balance, ErrorKind, Handle, HttpBackend, upgrade};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::{HeaderMap, Request, Response, server::conn};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tower::{ServiceExt, discover::ServiceList, service_fn};

use crate::support::*;

fn create_post<B>(key: &str, body: B) -> Request<B> {
    Request::post("/").header("x-session", key).body(body).unwrap()
}

fn connect_to(addr: SocketAddr) -> HttpBackend<Body> {
    HttpBackend::new(&addr.to_string()).unwrap()
}

/// A body that sends `chunks`, and then stays open if `stalls`.
fn create_stream(chunks: &[&'static str], stalls: bool) -> Body {
    let chunks = stream::iter(chunks.to_vec()).map(Ok::<_, Infallible>);
    // `take(0)` ends at once, and `take(1)` waits forever for its item.
    Body::from_stream(chunks.chain(stream::pending().take(stalls.into())))
}

#[tokio::test]
async fn an_unsent_stream_fails_over_a_sent_one_is_not_repeated_and_each_attempt_is_logged() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let log = Arc::new(file.reopen().unwrap());
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    subscriber.with_ansi(false).with_writer(log).init();

    let (_socket, refusing_addr) = create_refusing_addr();
    let hung_server = start_server(Behavior::Hangs).await;
    let live_server = start_server(Behavior::Streams).await;
    let client = Client::builder(TokioExecutor::new()).build_http();
    let backends = [refusing_addr, hung_server.addr, live_server.addr, refusing_addr].map(|addr| {
        let client = client.clone();
        tower::service_fn(move |mut request: Request<UnsyncBoxBody<Bytes, _>>| {
            *request.uri_mut() = format!("http://{addr}/").parse().unwrap();
            client.request(request)
        })
    });
    let handle = Handle::new(Kind::V1).unwrap();
    let mut balance = Balance::new(&handle, ServiceList::new(backends), get_session)
        // The last node has weight 0, which is invalid and must be logged.
        .with_nodes(|&number| Node::new(number.to_string()).with_weight((number < 3).into()))
        .with_attempt_timeout(Duration::from_millis(500))
        .for_http();
    balance.ready().await.unwrap();
    let post = |order: [&str; 2]| {
        let has_order = |key: &String| {
            handle.router().route(key).walk().take(2).map(|node| node.name()).eq(order)
        };
        let key = (0..100).map(|number| number.to_string()).find(has_order).unwrap();
        let body = Full::new(Bytes::from("hi")).boxed_unsync();
        balance.clone().oneshot(Request::post("/").header("x-session", key).body(body).unwrap())
    };

    let response = post(["0", "2"]).await.unwrap();
    let Attempt { node, number, reason, .. } = response.extensions().get().cloned().unwrap();
    assert_eq!(node, "2");
    assert_eq!(number, 2);
    assert_eq!(reason, Some(Failover::Retry));
    let get_in_flight = || handle.router().snapshot().current().node("2").unwrap().in_flight();
    let (_head, mut body) = response.into_parts();
    assert_eq!(get_in_flight(), 1);
    assert_eq!((&mut body).collect().await.unwrap().to_bytes(), "hihihi");
    assert_eq!(get_in_flight(), 0);
    drop(post(["2", "0"]).await.unwrap());
    assert_eq!(get_in_flight(), 0, "the client has left");

    let error = post(["1", "2"]).await.unwrap_err();
    assert_eq!(error.downcast_ref().map(io::Error::kind), Some(io::ErrorKind::TimedOut));
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(error.backend(), Some("1"));
    assert_eq!(live_server.request_count.load(SeqCst), 2);

    for _ in 0..3 {
        handle.router().snapshot().current().node("2").unwrap().report_probe(false);
    }
    let text = std::fs::read_to_string(file).unwrap();
    assert!(text.contains(r#"node="2" ring="current" number=2 reason="retry""#));
    assert!(text.contains(r#"attempt ended node="0" outcome="connect_failure""#), "{text}");
    assert!(text.contains(r#"attempt ended node="2" outcome="cancelled""#), "{text}");
    assert!(text.contains(r#"backend ejected node="2" cause="probes""#), "{text}");
    assert!(text.contains("WARN"));
    assert!(text.contains("weight 0"));
}

#[tokio::test]
async fn backends_that_refuse_are_all_ejected_and_a_failed_upload_ejects_none() {
    let sockets = [create_refusing_addr(), create_refusing_addr(), create_refusing_addr()];
    let http1_server = start_server(Behavior::Hangs).await;
    let http2_server = start_server(Behavior::Grpc { status: 0, is_in_headers: true }).await;
    for (addrs, is_http2, expected) in [
        (sockets.each_ref().map(|(_, addr)| *addr).to_vec(), false, Health::Ejected),
        (vec![http1_server.addr], false, Health::Up),
        (vec![http2_server.addr], true, Health::Up),
    ] {
        let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http();
        let create_backend = |addr: SocketAddr| {
            let client = client.clone();
            tower::service_fn(move |mut request: Request<UnsyncBoxBody<Bytes, io::Error>>| {
                *request.uri_mut() = format!("http://{addr}/").parse().unwrap();
                client.request(request)
            })
        };
        let handle = Handle::new(Kind::V1).unwrap();
        let backends = ServiceList::new(addrs.into_iter().map(create_backend).collect::<Vec<_>>());
        let policy = compact_ketama::Policy::default();
        let policy = if expected == Health::Up { policy.failing_fast() } else { policy };
        let balance = Balance::new(&handle, backends, get_session).with_policy(policy).for_http();
        for _ in 0..8 {
            let frames = [Ok(Frame::data(Bytes::from("half"))), Err(io::Error::other("cut"))];
            let frames = stream::iter(frames).then(|frame| async {
                sleep(Duration::from_millis(5)).await;
                frame
            });
            let request = Request::post("/")
                .header("x-session", "a")
                .body(StreamBody::new(frames).boxed_unsync())
                .unwrap();
            assert!(balance.clone().oneshot(request).await.is_err());
        }
        let snapshot = handle.router().snapshot();
        assert!(
            snapshot.current().nodes().iter().all(|node| node.health() == expected),
            "{is_http2}"
        );
    }
}

#[tokio::test]
async fn a_request_to_a_host_that_drops_syns_fails_over() {
    let (_sockets, black_hole) = create_black_hole().await;
    let live_server = start_server(Behavior::Streams).await;
    let timeout = Duration::from_millis(200);

    let handle = create_handle([black_hole, live_server.addr].map(connect_to));
    let balance = Balance::without_discovery(&handle, get_session).with_attempt_timeout(timeout);
    let request = create_post(&find_key(&handle, &["0"]), create_stream(&["h", "i"], false));
    let response = balance.for_http().oneshot(request).await.unwrap();
    assert_eq!(response.collect().await.unwrap().to_bytes(), "hihihi");

    // Reads of an in-memory body are not tracked, so this relies on hyper's connection reports.
    let handle = create_handle(
        [black_hole, live_server.addr].map(|addr| HttpBackend::new(&addr.to_string()).unwrap()),
    );
    let balance =
        Balance::without_discovery(&handle, get_session).with_attempt_timeout(timeout).for_http();
    for owner in ["1", "0"] {
        let request = create_post(&find_key(&handle, &[owner]), String::from("hi"));
        assert_eq!(balance.clone().oneshot(request).await.unwrap().status(), 200);
    }
    assert_eq!(live_server.request_count.load(SeqCst), 3);
}

#[tokio::test]
async fn a_refused_stream_is_replayed_in_full_and_is_not_a_backend_failure() {
    let (listener, refusing_addr) = bind_listener().await;
    tokio::spawn(async move {
        let mut connection =
            h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        while let Some(Ok((request, mut responder))) = connection.accept().await {
            tokio::spawn(async move {
                let mut body = request.into_body();
                body.data().await;
                responder.send_reset(h2::Reason::REFUSED_STREAM);
            });
        }
    });
    let (listener, echo_addr) = bind_listener().await;
    tokio::spawn(async move {
        let stream = TokioIo::new(listener.accept().await.unwrap().0);
        let echo = async |request: Request<Incoming>| {
            Ok::<_, Infallible>(Response::new(request.into_body()))
        };
        conn::http2::Builder::new(TokioExecutor::new())
            .serve_connection(stream, hyper::service::service_fn(echo))
            .await
    });
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    let handle = create_handle([refusing_addr, echo_addr].map(|addr| {
        let client = client.clone();
        service_fn(move |mut request: Request<Body>| {
            *request.uri_mut() = format!("http://{addr}/").parse().unwrap();
            client.request(request)
        })
    }));
    let balance = Balance::without_discovery(&handle, get_session)
        .with_policy(Policy::default().failing_fast())
        .for_http();
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 7.into())]);
    for _ in 0..8 {
        let frames = [
            Frame::data("h".into()),
            Frame::data(Bytes::from("i")),
            Frame::trailers(trailers.clone()),
        ];
        let body = Body::new(StreamBody::new(stream::iter(frames).map(Ok::<_, Infallible>)));
        let response =
            balance.clone().oneshot(create_post(&find_key(&handle, &["0"]), body)).await.unwrap();
        let echo = response.collect().await.unwrap();
        assert_eq!(echo.trailers(), Some(&trailers));
        assert_eq!(echo.to_bytes(), "hi");
    }
    assert_eq!(get_health(&handle, "0"), Health::Up);
}

#[tokio::test]
async fn a_streaming_body_is_retried_up_to_the_stated_size() {
    let hung_server = start_server(Behavior::Hangs).await;
    let live_server = start_server(Behavior::Streams).await;
    for (max_body_bytes, expected) in
        [(4, Ok("abcd".repeat(3).into())), (3, Err(ErrorKind::Timeout))]
    {
        let handle = create_handle([hung_server.addr, live_server.addr].map(connect_to));
        let balance = Balance::without_discovery(&handle, get_session)
            .with_attempt_timeout(Duration::from_millis(200))
            .for_http()
            .with_retries(1, max_body_bytes);
        let request = create_post(&find_key(&handle, &["0"]), create_stream(&["ab", "cd"], false));
        let result =
            async { Ok(balance.oneshot(request).await?.collect().await?.to_bytes()) }.await;
        assert_eq!(result.map_err(|error: compact_ketama_tower::Error| error.kind()), expected);
    }
}

#[tokio::test]
async fn a_stalled_upload_is_not_a_backend_failure() {
    let handle = create_handle([connect_to(start_server(Behavior::Streams).await.addr)]);
    let balance = Balance::without_discovery(&handle, get_session)
        .with_policy(Policy::default().failing_fast())
        .with_attempt_timeout(Duration::from_millis(100))
        .for_http();
    for _ in 0..6 {
        let error = balance
            .clone()
            .oneshot(create_post("a", create_stream(&["half"], true)))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Request);
        assert_eq!(error.http_status().as_u16(), 400);
    }
    assert_eq!(get_health(&handle, "0"), Health::Up);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_stalls_times_out_and_ejects_its_backend_but_a_slow_reader_does_not() {
    let handle = create_handle([true, false].map(|stalls| {
        service_fn(move |_: Request<Body>| {
            std::future::ready(Ok::<_, Infallible>(Response::new(create_stream(
                &["a", "b"],
                stalls,
            ))))
        })
    }));
    let outcomes = Arc::new(Mutex::new(Vec::new()));
    let hook_outcomes = outcomes.clone();
    let balance = Balance::without_discovery(&handle, get_session)
        .on_attempt_end(move |node, outcome, duration| {
            hook_outcomes.lock().unwrap().push((node.to_owned(), outcome, duration.as_secs()))
        })
        .for_http()
        .with_idle_timeout(Duration::from_secs(5));

    let request = create_post(&find_key(&handle, &["1"]), Body::empty());
    let mut body = balance.clone().oneshot(request).await.unwrap().into_body();
    while let Some(frame) = body.frame().await {
        frame.unwrap();
        sleep(Duration::from_secs(60)).await;
    }
    assert_eq!(*outcomes.lock().unwrap(), [("1".into(), Outcome::Success, 120)]);

    let mut stall_count = 0;
    for key in 0..100 {
        let response =
            balance.clone().oneshot(create_post(&key.to_string(), Body::empty())).await.unwrap();
        if let Err(error) = response.collect().await {
            assert_eq!(error.kind(), ErrorKind::Timeout);
            assert_eq!(error.backend(), Some("0"));
            assert_eq!(outcomes.lock().unwrap().last(), Some(&("0".into(), Outcome::Failure, 5)));
            stall_count += 1;
        }
    }
    assert!((1..15).contains(&stall_count), "{stall_count}");
    assert_eq!(get_health(&handle, "0"), Health::Ejected);
    assert_eq!(outcomes.lock().unwrap().len(), 101);
    assert_eq!(count_in_flight(&handle), 0);
}

#[tokio::test]
async fn upgraded_connections_count_as_load() {
    let (listener, addr) = bind_listener().await;
    let switch_to_echo = async |request: Request<Incoming>| {
        tokio::spawn(async {
            let (mut reader, mut writer) =
                tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await.unwrap()));
            tokio::io::copy(&mut reader, &mut writer).await
        });
        Response::builder().status(101).header("upgrade", "echo").body(String::new())
    };
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = hyper::service::service_fn(switch_to_echo);
            tokio::spawn(
                conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades(),
            );
        }
    });
    let handle = create_handle([connect_to(addr)]);
    let balance = Balance::without_discovery(&handle, get_session).for_http();
    let mut connections = Vec::new();
    for expected_load in 1..=5 {
        let request = Request::get("/").header("x-session", "a").header("upgrade", "echo");
        let mut response =
            balance.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(count_in_flight(&handle), expected_load);
        let mut connection = upgrade(&mut response).await.unwrap();
        connection.write_u8(7).await.unwrap();
        assert_eq!(connection.read_u8().await.unwrap(), 7);
        connections.push(connection);
    }
    assert_eq!(count_in_flight(&handle), 5);
    connections.clear();
    assert_eq!(count_in_flight(&handle), 0);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_times_out_unread_on_an_unknown_transport_is_not_sent_again() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let backend = service_fn(move |_: Request<Body>| {
        sender.send(()).unwrap();
        std::future::pending::<Result<Response<Body>, Infallible>>()
    });
    let balance = Balance::without_discovery(&create_handle(vec![backend; 2]), get_session)
        .with_attempt_timeout(Duration::from_secs(1));
    let request = create_post("a", create_stream(&["hi"], false));
    let error = balance.for_http().oneshot(request).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(receiver.try_iter().count(), 1);
}

#[tokio::test]
async fn a_failed_response_with_no_alternative_backend_keeps_its_upload_and_its_slot() {
    let echo = service_fn(async |request: Request<Body>| {
        Response::builder().status(503).body(request.into_body())
    });
    let handle = create_handle([echo]);
    let balance =
        Balance::without_discovery(&handle, get_session).with_queue(1, Duration::from_secs(1));
    let request = create_post("a", create_stream(&["hi"], false));
    let response = balance.for_http().with_retries(1, 1024).oneshot(request).await.unwrap();
    assert_eq!(count_in_flight(&handle), 1);
    assert_eq!(response.collect().await.unwrap().to_bytes(), "hi");
}
