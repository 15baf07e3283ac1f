//! The balancer's behaviour as a tower `Service`, with backends in memory.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use compact_ketama::{Change, Kind, Lease, Needs, Node, Percent, Unavailable};
use compact_ketama_tower::{Backend, Balance, Handle};
use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedSender;
use tower::buffer::Buffer;
use tower::discover::{self, ServiceList};
use tower::{BoxError, Service, ServiceExt, limit::ConcurrencyLimit, service_fn};

fn get_key_and_needs(request: &String) -> (std::borrow::Cow<'_, [u8]>, Needs) {
    (request.as_bytes().into(), Needs::new(request.starts_with("gpu").then_some("gpu")))
}

fn count_in_flight<S>(handle: &Handle<S>) -> u32 {
    handle.router().snapshot().current().nodes().iter().map(|node| node.in_flight()).sum()
}

fn find_key_owned_by<S>(handle: &Handle<S>, name: &str) -> String {
    let mut keys = (0..100).map(|number| number.to_string());
    keys.find(|key| handle.router().route(key).owner().unwrap().name() == name).unwrap()
}

#[tokio::test]
async fn the_balancer_is_ready_once_discovery_has_a_backend() {
    let (change_sender, discover) = create_discovery();
    let handle = Handle::new(Kind::V1).unwrap();
    let mut balance = Balance::new(&handle, discover, get_key_and_needs);
    assert!(balance.ready().now_or_never().is_none());

    let echo = service_fn(async |request: String| Ok::<_, BoxError>(request));
    change_sender.send(Ok(discover::Change::Insert("a", echo))).unwrap();
    assert_eq!(balance.ready().await.unwrap().call("hello".into()).await.unwrap(), "hello");
    let error = balance.ready().await.unwrap().call("gpu".into()).await.unwrap_err();
    assert_eq!(error.downcast_ref(), Some(&Unavailable::NoEligibleNode));

    // A backend with an invalid name does not stop the others from serving.
    change_sender.send(Ok(discover::Change::Insert("", echo))).unwrap();
    assert!(balance.ready().await.unwrap().call("hello".into()).await.is_ok());
    assert!(handle.last_error().is_some());
}

#[tokio::test]
async fn a_backend_that_is_not_ready_blocks_only_its_own_keys() {
    let create_backend =
        |limit| ConcurrencyLimit::new(service_fn(async |_: String| Ok::<_, BoxError>(())), limit);
    let handle = Handle::new(Kind::V1).unwrap();
    let mut balance = Balance::new(
        &handle,
        ServiceList::new([create_backend(0), create_backend(1)]),
        get_key_and_needs,
    );
    balance.ready().await.unwrap();
    let mut blocked_request = Box::pin(balance.call(find_key_owned_by(&handle, "0")));
    assert!((&mut blocked_request).now_or_never().is_none());

    balance.ready().await.unwrap().call(find_key_owned_by(&handle, "1")).await.unwrap();
    assert_eq!(count_in_flight(&handle), 1);
    drop(blocked_request);
    assert_eq!(count_in_flight(&handle), 0);
}

#[tokio::test]
async fn only_cloned_requests_are_retried_and_the_last_response_is_returned() {
    let sent_requests = Arc::new(Mutex::new(Vec::new()));
    let create_backend = |_| {
        let sent_requests = sent_requests.clone();
        service_fn(move |request: String| {
            sent_requests.lock().unwrap().push(request);
            std::future::ready(Ok::<_, BoxError>(500))
        })
    };
    for (backend_count, request, expected_attempt_count) in
        [(5, "get", 3), (5, "post", 1), (2, "get", 2)]
    {
        let balance = Balance::new(
            &Handle::new(Kind::V1).unwrap(),
            ServiceList::new(Vec::from_iter((0..backend_count).map(create_backend))),
            get_key_and_needs,
        )
        .failing_on(|&status| status == 500)
        .with_retries(2, |request| (request == "get").then(|| request.clone()));
        assert_eq!(balance.oneshot(request.into()).await.unwrap(), 500);
        assert_eq!(
            std::mem::take(&mut *sent_requests.lock().unwrap()),
            vec![request; expected_attempt_count]
        );
    }
}

/// Responds with its name and a slot for a lease. If it has no name, `poll_ready` fails.
#[derive(Clone)]
struct NamedService(Option<&'static str>);

impl Service<String> for NamedService {
    type Response = (&'static str, Option<Lease<Backend<Self>>>);
    type Error = &'static str;
    type Future = std::future::Ready<Result<Self::Response, &'static str>>;

    fn poll_ready(
        &mut self,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Result<(), &'static str>> {
        std::task::Poll::Ready(match self.0 {
            Some(_) => Ok(()),
            None => Err("the service has no name"),
        })
    }

    fn call(&mut self, _: String) -> Self::Future {
        std::future::ready(Ok((self.0.expect("called before it was ready"), None)))
    }
}

#[tokio::test]
async fn an_unsent_request_fails_over_and_a_lease_keeps_it_in_flight() {
    let handle = Handle::new(Kind::V1).unwrap();
    let mut balance = Balance::new(
        &handle,
        ServiceList::new([NamedService(None), NamedService(Some("b"))]),
        get_key_and_needs,
    )
    .with_lease(|response, lease| response.1 = Some(lease));
    let response =
        balance.ready().await.unwrap().call(find_key_owned_by(&handle, "0")).await.unwrap();
    assert_eq!(response.0, "b");
    assert_eq!(count_in_flight(&handle), 1);
    drop(response);
    assert_eq!(count_in_flight(&handle), 0);
}

#[tokio::test]
async fn the_handle_migrates_and_drains_regardless_of_discovery() {
    let handle = Handle::new(Kind::V1).unwrap();
    let new_node = Node::new("node-1").with_payload(Backend::new(NamedService(Some("b"))));
    handle.router().begin(Kind::V1, [Change::add(new_node)]).unwrap();
    let mut balance = Balance::new(
        &handle,
        ServiceList::new([NamedService(Some("a")), NamedService(Some("b"))]),
        get_key_and_needs,
    )
    .with_nodes(|number| Node::new(format!("node-{number}")));
    let mut get_used_backends = async || {
        let mut names = std::collections::BTreeSet::new();
        for number in 0..50 {
            names.insert(balance.ready().await.unwrap().call(number.to_string()).await.unwrap().0);
        }
        names.into_iter().collect::<String>()
    };
    assert_eq!(get_used_backends().await, "a");
    handle.router().set_percent(Percent::FULL).unwrap();
    assert_eq!(get_used_backends().await, "ab");
    handle.router().update([Change::drain("node-0")]).unwrap();
    assert_eq!(get_used_backends().await, "b");
}

#[tokio::test]
async fn a_waiting_request_survives_backend_replacement_and_readiness_is_never_revoked() {
    let (change_sender, discover) = create_discovery();
    let insert_backend = |name, concurrency_limit, response: u8| {
        let service = service_fn(move |_: String| std::future::ready(Ok::<_, BoxError>(response)));
        let service = ConcurrencyLimit::new(service, concurrency_limit);
        change_sender.send(Ok(discover::Change::Insert(name, service))).unwrap();
    };
    let handle = Handle::new(Kind::V1).unwrap();
    let mut balance = Balance::new(&handle, discover, get_key_and_needs)
        .with_nodes(|&name| Node::new(name).with_addr(format!("{name}:80")));
    insert_backend("a", 0, 1);
    insert_backend("b", 1, 2);
    balance.ready().await.unwrap();
    let pending_request = tokio::spawn(balance.call(find_key_owned_by(&handle, "a")));
    tokio::task::yield_now().await;
    assert!(!pending_request.is_finished());

    insert_backend("a", 1, 3);
    assert_eq!(
        balance.ready().await.unwrap().call(find_key_owned_by(&handle, "a")).await.unwrap(),
        3
    );
    let pending_request = tokio::time::timeout(std::time::Duration::from_secs(10), pending_request);
    assert_eq!(pending_request.await.unwrap().unwrap().unwrap(), 3);

    balance.ready().await.unwrap();
    for name in ["a", "b"] {
        change_sender.send(Ok(discover::Change::Remove(name))).unwrap();
    }
    assert!(balance.ready().now_or_never().unwrap().unwrap().call("key".into()).await.is_err());
    assert!(balance.ready().now_or_never().is_none());
}

fn create_add_change(name: &'static str) -> Change<Backend<NamedService>> {
    Change::add(Node::new(name).with_payload(Backend::new(NamedService(Some(name)))))
}

type ChangeSender<S> = UnboundedSender<Result<discover::Change<&'static str, S>, Infallible>>;

fn create_discovery<S: Send>() -> (
    ChangeSender<S>,
    impl discover::Discover<Key = &'static str, Service = S, Error = Infallible> + Send,
) {
    let (change_sender, mut change_receiver) = tokio::sync::mpsc::unbounded_channel();
    (
        change_sender,
        futures_util::stream::poll_fn(move |context| change_receiver.poll_recv(context)),
    )
}

async fn join_within_timeout<T>(task: tokio::task::JoinHandle<T>) -> T {
    tokio::time::timeout(std::time::Duration::from_secs(10), task).await.unwrap().unwrap()
}

#[tokio::test]
async fn nodes_from_the_router_wake_the_balancer_and_discovery_removes_only_its_own() {
    let handle = Handle::new(Kind::V1).unwrap();
    let (change_sender, discover) = create_discovery();
    let balance = Balance::new(&handle, discover, get_key_and_needs);
    let early_request = tokio::spawn(Buffer::new(balance.clone(), 1).oneshot("key".into()));
    tokio::task::yield_now().await;
    handle.router().update([create_add_change("own")]).unwrap();
    assert_eq!(join_within_timeout(early_request).await.unwrap().0, "own");

    change_sender.send(Ok(discover::Change::Insert("found", NamedService(Some("found"))))).unwrap();
    balance.clone().ready().await.unwrap();
    assert_eq!(handle.router().snapshot().current().nodes().len(), 2);
    change_sender.send(Ok(discover::Change::Remove("found"))).unwrap();
    drop(change_sender);
    assert_eq!(balance.oneshot(find_key_owned_by(&handle, "found")).await.unwrap().0, "own");
    assert_eq!(handle.router().snapshot().current().nodes().len(), 1);
}

#[tokio::test]
async fn a_single_buffered_request_fails_over_when_its_backend_is_removed_or_times_out() {
    for times_out in [false, true] {
        let handle = Handle::new(Kind::V1).unwrap();
        let (change_sender, discover) = create_discovery();
        for (name, limit) in [("stuck", 0), ("free", 1)] {
            let service = service_fn(move |_: String| std::future::ready(Ok::<_, BoxError>(name)));
            change_sender
                .send(Ok(discover::Change::Insert(name, ConcurrencyLimit::new(service, limit))))
                .unwrap();
        }
        let timeout = std::time::Duration::from_millis(if times_out { 50 } else { 60_000 });
        let mut balance =
            Balance::new(&handle, discover, get_key_and_needs).with_attempt_timeout(timeout);
        balance.ready().await.unwrap();
        let request_task =
            tokio::spawn(Buffer::new(balance, 1).oneshot(find_key_owned_by(&handle, "stuck")));
        let start = std::time::Instant::now();
        while count_in_flight(&handle) == 0 && !request_task.is_finished() {
            assert!(start.elapsed().as_secs() < 10, "the request acquired no backend in 10 s");
            tokio::task::yield_now().await;
        }
        if !times_out {
            change_sender.send(Ok(discover::Change::Remove("stuck"))).unwrap();
        }
        assert_eq!(join_within_timeout(request_task).await.unwrap(), "free");
    }
}

#[tokio::test]
async fn hooks_may_capture_and_load_persists_when_a_backend_is_reinserted() {
    let handle = Handle::new(Kind::V1).unwrap();
    let (change_sender, discover) = create_discovery();
    let leases = Arc::new(Mutex::new(Vec::new()));
    let failure_text = String::from("bad");
    let hook_leases = leases.clone();
    let non_retryable_request = failure_text.clone();
    let balance = Balance::new(&handle, discover, get_key_and_needs)
        .failing_on(move |response: &<NamedService as Service<String>>::Response| {
            response.0 == failure_text
        })
        .with_retries(1, move |request| {
            (*request != non_retryable_request).then(|| request.clone())
        })
        .with_lease(move |_, lease| hook_leases.lock().unwrap().push(lease));
    for (response, expected_in_flight) in [("first", 10), ("second", 20)] {
        change_sender
            .send(Ok(discover::Change::Insert("a", NamedService(Some(response)))))
            .unwrap();
        for _ in 0..10 {
            assert_eq!(balance.clone().oneshot("key".into()).await.unwrap().0, response);
        }
        assert_eq!(count_in_flight(&handle), expected_in_flight);
    }
    leases.lock().unwrap().clear();
    assert_eq!(count_in_flight(&handle), 0);

    change_sender.send(Ok(discover::Change::Insert("b", NamedService(Some("bad"))))).unwrap();
    balance.clone().ready().await.unwrap();
    let retried_response = balance.oneshot(find_key_owned_by(&handle, "b")).await.unwrap();
    assert_eq!(retried_response.0, "second");
}

#[tokio::test]
async fn requests_with_no_key_are_spread() {
    let handle = Handle::new(Kind::Smooth { point_multiple: 160 }).unwrap();
    handle.router().update(["a", "b", "c"].map(create_add_change)).unwrap();
    let balance = Balance::without_discovery(&handle, get_key_and_needs);
    let mut counts = std::collections::BTreeMap::from([("a", 0), ("b", 0), ("c", 0)]);
    for _ in 0..3000 {
        let name = balance.clone().oneshot(String::new()).await.unwrap().0;
        *counts.entry(name).or_default() += 1;
    }
    assert!(counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
}

#[test]
fn a_stream_that_keeps_yielding_does_not_block_the_thread() {
    let yielding_stream = futures_util::stream::poll_fn(|context| {
        context.waker().wake_by_ref();
        std::task::Poll::<Option<Result<discover::Change<u8, NamedService>, Infallible>>>::Pending
    });
    let mut balance =
        Balance::new(&Handle::new(Kind::V1).unwrap(), yielding_stream, get_key_and_needs);
    assert!(balance.ready().now_or_never().is_none());
}

#[tokio::test]
async fn tiers_candidates_and_a_preferred_node_all_apply() {
    const NAMES: [&str; 4] = ["local-0", "local-1", "remote-2", "remote-3"];
    let needs = Needs::NONE.with_tiers([Needs::new(["local"]), Needs::NONE]);
    let handle = Handle::new(Kind::V1).unwrap();
    let backends = ServiceList::new(NAMES.map(|name| NamedService(Some(name))));
    let (sender, leases) = std::sync::mpsc::channel();
    let balance = Balance::new(&handle, backends, move |_: &String| (b"hot".into(), needs.clone()))
        .with_nodes(|&index| {
            Node::new(NAMES[index]).with_capabilities(NAMES[index].split('-').next())
        })
        .with_policy(compact_ketama::Policy::default().with_candidate_count(2).unwrap())
        .with_preferred_node(|request: &String| request.strip_prefix("cookie="))
        .with_lease(move |_, lease| sender.send(lease).unwrap());
    for request in ["", "", "", "cookie=unknown", "cookie=remote-3"] {
        balance.clone().oneshot(request.into()).await.unwrap();
    }
    let snapshot = handle.router().snapshot();
    assert_eq!(
        Vec::from_iter(snapshot.current().nodes().iter().map(|node| node.in_flight())),
        [2, 2, 0, 1]
    );
    drop(leases);
}

#[tokio::test]
async fn an_error_from_discovery_leaves_the_known_backends_serving() {
    let insert = |name| Ok(discover::Change::Insert(name, NamedService(Some(name))));
    let changes = [Err("lookup failed"), insert("a"), Err("lookup failed"), insert("b")];
    let handle = Handle::new(Kind::V1).unwrap();
    let balance = Buffer::new(
        Balance::new(&handle, futures_util::stream::iter(changes), get_key_and_needs),
        1,
    );
    for _ in 0..3 {
        balance.clone().oneshot("key".into()).await.unwrap();
    }
    assert_eq!(handle.router().snapshot().current().nodes().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_policy_keeps_the_handles_warm_up_which_follows_tokios_clock() {
    let period = std::time::Duration::from_secs(600);
    let handle = Handle::new(Kind::V1).unwrap().with_warm_up(period).unwrap();
    handle.router().update([create_add_change("old")]).unwrap();
    let balance =
        Balance::without_discovery(&handle, get_key_and_needs).with_policy(Default::default());
    balance.clone().oneshot("key".into()).await.unwrap();
    handle.router().update([create_add_change("new")]).unwrap();
    for expected in ["old", "new"] {
        assert_eq!(
            balance.clone().oneshot(find_key_owned_by(&handle, "new")).await.unwrap().0,
            expected
        );
        tokio::time::sleep(period).await;
    }
}

#[tokio::test]
async fn a_request_whose_only_backend_is_replaced_before_it_is_ready_goes_to_the_new_one() {
    let create_node = |name, limit| {
        let service = service_fn(move |_: String| std::future::ready(Ok::<_, BoxError>(name)));
        Node::new(name).with_payload(Backend::new(ConcurrencyLimit::new(service, limit)))
    };
    let handle = Handle::new(Kind::V1).unwrap();
    handle.router().update([Change::add(create_node("old", 0))]).unwrap();
    let mut response =
        Box::pin(Balance::without_discovery(&handle, get_key_and_needs).oneshot("key".into()));
    assert!((&mut response).now_or_never().is_none());
    handle.router().update([Change::remove("old"), Change::add(create_node("new", 1))]).unwrap();
    assert_eq!(response.await.unwrap(), "new");
}
