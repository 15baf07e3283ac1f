//! The queue, with backends in memory.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use compact_ketama::{Change, Kind, Needs, Node, Unavailable};
use compact_ketama_tower::{Backend, Balance, Error, ErrorKind, Handle};
use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, sleep};
use tower::{Service, ServiceExt, service_fn, util::BoxCloneSyncService};

#[derive(Clone, Copy, Default)]
struct Job {
    key: u32,
    duration_ms: u64,
    capability: Option<&'static str>,
    /// The name of the backend on which this job fails.
    fails_on: Option<&'static str>,
}

type Worker = BoxCloneSyncService<Job, &'static str, &'static str>;

const LONG_TIMEOUT: Duration = Duration::from_secs(60);

fn create_job(duration_ms: u64) -> Job {
    Job { duration_ms, ..Job::default() }
}

fn get_key(job: &Job) -> (Cow<'_, [u8]>, Needs) {
    (job.key.to_le_bytes().to_vec().into(), Needs::new(job.capability))
}

/// Returns a change that adds a backend with one slot, and with `name` as its capability.
fn create_add_change(name: &'static str) -> Change<Backend<Worker>> {
    let service = service_fn(move |job: Job| async move {
        sleep(Duration::from_millis(job.duration_ms)).await;
        if job.fails_on == Some(name) { Err("reset") } else { Ok(name) }
    });
    let node = Node::new(name).with_capabilities([name]).with_max_in_flight(1);
    Change::add(node.with_payload(Backend::new(Worker::new(service))))
}

fn create_balancer(names: &[&'static str]) -> (Handle<Worker>, Balance<Worker, Job>) {
    let handle = Handle::new(Kind::V1).unwrap();
    handle.router().update(names.iter().copied().map(create_add_change)).unwrap();
    let balance = Balance::without_discovery(&handle, get_key);
    (handle, balance)
}

type TimedResult = (Result<&'static str, ErrorKind>, u128);

/// Spawns `jobs` in order, and returns the result and completion time in milliseconds of each.
async fn run_jobs(balance: &Balance<Worker, Job>, jobs: &[Job]) -> Vec<TimedResult> {
    let start = Instant::now();
    let mut tasks = Vec::new();
    for &job in jobs {
        let response = balance.clone().oneshot(job);
        let to_timed = move |result: Result<_, Error>| {
            (result.map_err(|error| error.kind()), start.elapsed().as_millis())
        };
        tasks.push(tokio::spawn(response.map(to_timed)));
        tokio::task::yield_now().await;
    }
    join_all(tasks).await.into_iter().map(Result::unwrap).collect()
}

#[tokio::test(start_paused = true)]
async fn requests_wait_in_order_up_to_the_queues_length_and_timeout() {
    let balance = create_balancer(&["a"]).1.with_queue(3, Duration::from_millis(20));
    let expected = [
        (Ok("a"), 7),
        (Ok("a"), 14),
        (Ok("a"), 21),
        (Err(ErrorKind::QueueTimeout), 20),
        (Err(ErrorKind::QueueFull), 0),
    ];
    assert_eq!(run_jobs(&balance, &[create_job(7); 5]).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_for_one_capability_does_not_block_another() {
    let balance = create_balancer(&["a", "b"]).1.with_queue(10, LONG_TIMEOUT);
    let slow_job = Job { capability: Some("a"), ..create_job(1000) };
    let fast_job = Job { capability: Some("b"), ..create_job(7) };
    let expected = [(Ok("a"), 1000), (Ok("b"), 7), (Ok("a"), 2000), (Ok("b"), 14)];
    assert_eq!(run_jobs(&balance, &[slow_job, fast_job, slow_job, fast_job]).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_too_and_with_no_queue_reports_the_overload() {
    let (handle, balance) = create_balancer(&["a", "b"]);
    let balance = balance.with_retries(1, |&job| Some(job));
    let jobs = [
        Job { capability: Some("b"), ..create_job(30) },
        Job { fails_on: Some("a"), ..create_job(7) },
    ];
    let overloaded = ErrorKind::Unavailable(Unavailable::Overloaded);
    assert_eq!(run_jobs(&balance, &jobs).await, [(Ok("b"), 30), (Err(overloaded), 7)]);
    assert_eq!(
        run_jobs(&balance.with_queue(1, LONG_TIMEOUT), &jobs).await,
        [(Ok("b"), 30), (Ok("b"), 37)]
    );
    assert!(handle.router().snapshot().current().nodes().iter().all(|node| node.in_flight() == 0));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_leaves_frees_its_position_and_any_slot_that_it_was_given() {
    let mut balance = create_balancer(&["a"]).1.with_queue(2, LONG_TIMEOUT);
    let mut start_request = || {
        let mut response = Box::pin(balance.call(create_job(7)));
        assert!((&mut response).now_or_never().is_none());
        response
    };
    let [running, granted, waiting] = [(); 3].map(|()| start_request());
    drop(waiting);
    let last = tokio::spawn(start_request());
    tokio::task::yield_now().await;

    let start = Instant::now();
    drop(running);
    drop(granted);
    last.await.unwrap().unwrap();
    assert_eq!(start.elapsed(), Duration::from_millis(7));
}

#[tokio::test(start_paused = true)]
async fn queued_requests_follow_changes_of_backends() {
    let (handle, balance) = create_balancer(&[]);
    let balance = balance.with_queue(10, Duration::from_millis(100));
    let no_backend = ErrorKind::Unavailable(Unavailable::NoEligibleNode);
    assert_eq!(run_jobs(&balance, &[create_job(0)]).await, [(Err(no_backend), 100)]);

    let change_fleet = async {
        for changes in [
            vec![create_add_change("a")],
            vec![create_add_change("b")],
            vec![Change::drain("a"), Change::drain("b")],
        ] {
            sleep(Duration::from_millis(7)).await;
            handle.router().update(changes).unwrap();
        }
    };
    let jobs = [create_job(1000); 3];
    let (results, ()) = tokio::join!(run_jobs(&balance, &jobs), change_fleet);
    let all_down = ErrorKind::Unavailable(Unavailable::AllDown);
    assert_eq!(results, [(Ok("a"), 1007), (Ok("b"), 1014), (Err(all_down), 21)]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_gets_the_slot_of_a_lease_that_the_user_drops() {
    let leases = Arc::new(Mutex::new(Vec::new()));
    let hook_leases = leases.clone();
    let balance = create_balancer(&["a"])
        .1
        .with_queue(1, LONG_TIMEOUT)
        .with_lease(move |_, lease| hook_leases.lock().unwrap().push(lease));
    let drop_lease = async {
        sleep(Duration::from_millis(990)).await;
        leases.lock().unwrap().clear();
    };
    let jobs = [create_job(0); 2];
    let (results, ()) = tokio::join!(run_jobs(&balance, &jobs), drop_lease);
    assert_eq!(results, [(Ok("a"), 0), (Ok("a"), 1000)]);
}

/// Tokio's timer is never driven here, so a waiter's periodic check cannot mask a lost wake-up.
#[test]
fn no_wake_up_is_lost_and_no_cap_is_exceeded_between_threads() {
    let active_count = Arc::new(AtomicU32::new(0));
    let service = service_fn(move |_: Job| {
        let active_count = active_count.clone();
        async move {
            assert!(active_count.fetch_add(1, SeqCst) < 2);
            std::thread::yield_now();
            active_count.fetch_sub(1, SeqCst);
            Ok("a")
        }
    });
    let (handle, balance) = create_balancer(&[]);
    let node =
        Node::new("a").with_max_in_flight(2).with_payload(Backend::new(Worker::new(service)));
    handle.router().update([Change::add(node)]).unwrap();
    let balance = balance.with_queue(8, LONG_TIMEOUT);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    for _ in 0..8 {
        let balance = balance.clone();
        let runtime = runtime.handle().clone();
        let sender = sender.clone();
        std::thread::spawn(move || {
            for number in 0..3000 {
                let response = balance.clone().oneshot(create_job(0));
                if number % 5 == 0 {
                    runtime.block_on(async { drop(response.now_or_never()) });
                } else {
                    runtime.block_on(response).unwrap();
                }
            }
            sender.send(()).unwrap();
        });
    }
    drop(sender);
    for _ in 0..8 {
        receiver.recv_timeout(LONG_TIMEOUT).unwrap();
    }
    assert_eq!(handle.router().snapshot().current().nodes()[0].in_flight(), 0);
}
