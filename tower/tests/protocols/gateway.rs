//! The example gateway.

#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/gateway.rs"]
mod example;

use std::collections::{HashMap, HashSet};
use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use hyper::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::sleep;
use tower::ServiceExt;

use crate::support::*;

#[tokio::test]
async fn the_gateway_serves_hot_sessions_despite_full_hung_and_aborting_servers() {
    use Behavior::*;
    let servers = join_all(
        [Full, Hangs, Breaks, Streams, Streams, Streams, Streams, Streams].map(start_server),
    )
    .await;
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("fleet.toml");
    let write_fleet = |model| {
        let format_node = |(number, server): (usize, &Server)| {
            let models = if number == 7 { model } else { "small" };
            format!(
                "[[nodes]]\nname = 's{number}'\naddr = '{}'\n\
                 capabilities = ['small', '{models}']\nmax_in_flight = 8\n",
                server.addr
            )
        };
        let nodes: String = servers.iter().enumerate().map(format_node).collect();
        std::fs::write(&file, format!("ring = {{ kind = 'smooth' }}\n{nodes}")).unwrap();
    };
    write_fleet("small");
    let (listener, addr) = bind_listener().await;
    let app = example::create_app(&file, Duration::from_millis(300)).unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());

    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let send_request = async |session: usize, model| {
        let request = Request::post(format!("http://{addr}/")).header("x-model", model);
        let response =
            client.request(request.header("x-session", session).body("hi".into()).unwrap());
        let (head, body) = response.await.ok()?.into_parts();
        let is_complete = body.collect().await.ok()?.to_bytes() == "hihihi";
        Some((head.status.as_u16(), head.headers.get("x-server").filter(|_| is_complete).cloned()))
    };
    // Even numbers map to session 0, so half of the requests belong to it.
    let sessions = (0..1600).map(|number| number % 2 * (number % 199));
    let responses: Vec<_> = stream::iter(sessions)
        .map(|n| send_request(n, "small"))
        .buffer_unordered(24)
        .collect()
        .await;
    let aborted_count = responses.iter().filter(|response| response.is_none()).count();
    assert!(responses.iter().flatten().all(|response| matches!(response, (200, Some(_)))));
    assert!((1..50).contains(&aborted_count), "{aborted_count}");
    assert!((1..50).contains(&servers[1].request_count.load(SeqCst)));
    assert!(servers[0].request_count.load(SeqCst) > 100, "the full server was blamed");
    // The cap is 8, but a server releases a stream slightly after the gateway reads its end.
    assert!(servers[3..].iter().all(|server| server.max_concurrency.load(SeqCst) <= 9));

    let mut servers_by_session = HashMap::<_, HashSet<_>>::new();
    for session in (0..20).cycle().take(60) {
        servers_by_session
            .entry(session)
            .or_default()
            .extend(send_request(session, "small").await.and_then(|response| response.1));
    }
    assert!(
        servers_by_session.values().all(|servers| servers.len() == 1),
        "{servers_by_session:?}"
    );

    assert_eq!(send_request(1, "large").await.unwrap().0, 503);
    write_fleet("large");
    sleep(Duration::from_millis(1000)).await;
    assert_eq!(send_request(1, "large").await.unwrap().1.unwrap(), servers[7].addr.to_string());
}

#[tokio::test]
async fn the_gateway_gives_each_error_its_status_counts_attempts_and_keeps_the_last_good_fleet() {
    let hung_server = start_server(Behavior::Hangs).await;
    let (_socket, refusing_addr) = create_refusing_addr();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("fleet.toml");
    let error = example::create_app(&path, Duration::ZERO).unwrap_err();
    assert!(error.to_string().contains("fleet.toml"), "{error}");

    let write_node =
        |node: String| std::fs::write(&path, format!("[[nodes]]\nname = 'a'\n{node}")).unwrap();
    write_node(format!("addr = '{}'", hung_server.addr));
    let app = example::create_app(&path, Duration::from_millis(100)).unwrap();
    let get = async |uri| {
        app.clone().oneshot(Request::get(uri).body(String::new()).unwrap()).await.unwrap()
    };
    assert_eq!(get("/").await.status(), 504);
    let page = get("/metrics").await.collect().await.unwrap().to_bytes();
    let page = std::str::from_utf8(&page).unwrap();
    assert!(page.contains(r#"attempts_total{node="a",outcome="failure"} 1"#), "{page}");
    assert!(page.contains(r#"ketama_node_in_flight{node="a"} 0"#), "{page}");

    for (node, expected_status) in [
        ("weight = 'heavy'".to_owned(), 504),
        (format!("addr = '{refusing_addr}'"), 502),
        (format!("addr = '{refusing_addr}'\ndrained = true"), 503),
    ] {
        write_node(node);
        sleep(Duration::from_secs(1)).await;
        assert_eq!(get("/").await.status(), expected_status);
    }
}
