//! The example gateway's balancer beside two rivals, in front of eight mock model servers, on a
//! paused clock. Each cell has the errors, the prefix cache's hit rate, and the 99th percentile of
//! the time to a response's head.

mod balancers;
#[expect(dead_code, reason = "only its balancer is used")]
#[path = "../../examples/gateway.rs"]
mod example;
mod server;

use std::{ops::Range, time::Duration};

use balancers::{Balancer, Ours, P2c, Rendezvous, ResponseFuture};
use compact_ketama::Policy;
use http_body_util::BodyExt;
use server::{CacheHit, Condition, Server};
use tokio::time::{Instant, sleep_until, timeout};

const SERVER_COUNT: usize = 8;
const SESSION_COUNT: u32 = 800;
const REQUESTS_PER_SECOND: f64 = 60.0;
/// In seconds. The caches warm up before this period starts.
const MEASURED_PERIOD: Range<f64> = 60.0..180.0;
const EVENT_START: f64 = 80.0;
/// A request that exceeds this timeout is cancelled and counts as an error.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
const SEEDS: Range<u64> = 0..10;

#[derive(Clone, Copy, PartialEq)]
enum Scenario {
    Steady,
    /// Four times the traffic, for two seconds.
    Burst,
    /// One server is in this condition for this many seconds.
    Fault(Condition, f64),
    /// A quarter of the requests are one session's.
    HotSession,
    Drain,
    /// Two servers join.
    ScaleOut,
}

const SCENARIOS: [(&str, Scenario); 9] = [
    ("Steady", Scenario::Steady),
    ("A burst", Scenario::Burst),
    ("A hang", Scenario::Fault(Condition::Hung, 60.0)),
    ("A stall", Scenario::Fault(Condition::Stalled, 60.0)),
    ("A slow server", Scenario::Fault(Condition::Slow, 60.0)),
    ("A restart", Scenario::Fault(Condition::Down, 10.0)),
    ("A hot session", Scenario::HotSession),
    ("A drain", Scenario::Drain),
    ("A scale-out", Scenario::ScaleOut),
];

type BalancerFactory<'a> = &'a dyn Fn() -> Box<dyn Balancer>;

/// A request that got its whole response.
struct Success {
    is_hit: bool,
    time_to_head: Duration,
}

fn main() {
    let bounded_policy = Policy::default().with_load_factor(1.25).unwrap();
    let exact_policy = Policy::default().with_exact_load_factor(1.25).unwrap();
    let contenders: [(&str, BalancerFactory); _] = [
        ("Ours", &|| Box::new(Ours::new())),
        ("Rendezvous", &|| Box::new(Rendezvous::default())),
        ("p2c", &|| Box::new(P2c::new())),
        ("Ours, with a load factor", &|| Box::new(Ours::with_policy(bounded_policy))),
        ("Ours, with an exact one", &|| Box::new(Ours::with_policy(exact_policy))),
    ];
    println!("| | {} | Target |", contenders.map(|(name, _)| name).join(" | "));
    println!("|---|---|{}", "---|".repeat(contenders.len()));
    for (name, scenario) in SCENARIOS {
        let summaries = contenders.map(|(_, create)| {
            Summary::new(SEEDS.flat_map(|seed| run_scenario(scenario, seed, create)).collect())
        });
        // The last two entries are variants of ours, and have no target.
        let [ours, rivals @ .., _, _] = &summaries;
        let is_target_met = rivals.iter().all(|rival| {
            ours.error_count <= rival.error_count && ours.hit_percent >= rival.hit_percent - 1.0
        });
        let cells = summaries.map(|Summary { error_count, hit_percent, p99 }| {
            format!("{error_count}; {hit_percent:.1}%; {:.1} s", p99.as_secs_f64())
        });
        println!(
            "| {name} | {} | {} |",
            cells.join(" | "),
            if is_target_met { "met" } else { "missed" }
        );
    }
}

struct Summary {
    error_count: usize,
    hit_percent: f64,
    p99: Duration,
}

impl Summary {
    fn new(results: Vec<Option<Success>>) -> Self {
        let mut times: Vec<_> =
            results.iter().flatten().map(|success| success.time_to_head).collect();
        times.sort();
        let hit_count = results.iter().flatten().filter(|success| success.is_hit).count();
        Self {
            error_count: results.len() - times.len(),
            hit_percent: 100.0 * hit_count as f64 / times.len() as f64,
            p99: times[times.len() * 99 / 100],
        }
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn run_scenario(
    scenario: Scenario,
    seed: u64,
    create_balancer: BalancerFactory<'_>,
) -> Vec<Option<Success>> {
    let mut balancer = create_balancer();
    let servers = [(); SERVER_COUNT].map(|()| Server::new());
    for (index, server) in servers.iter().enumerate() {
        balancer.add_server(index, server.clone());
    }
    let mut rng = fastrand::Rng::with_seed(seed);
    let first_session = rng.u32(..1 << 30);
    let start = Instant::now();
    let mut requests = Vec::new();
    let mut time = 0.0;
    while time < MEASURED_PERIOD.end {
        let is_burst =
            scenario == Scenario::Burst && (EVENT_START..EVENT_START + 2.0).contains(&time);
        let rate = if is_burst { 4.0 * REQUESTS_PER_SECOND } else { REQUESTS_PER_SECOND };
        let previous_time = time;
        // Poisson arrivals: the intervals are exponentially distributed, with mean `1 / rate`.
        time -= (1.0 - rng.f64()).ln() / rate;
        sleep_until(start + Duration::from_secs_f64(time)).await;

        let has_just_passed = |moment: f64| (previous_time..time).contains(&moment);
        match scenario {
            Scenario::Fault(condition, _) if has_just_passed(EVENT_START) => {
                servers[0].set_condition(condition)
            }
            Scenario::Fault(_, duration) if has_just_passed(EVENT_START + duration) => {
                servers[0].set_condition(Condition::Healthy);
            }
            Scenario::Drain if has_just_passed(EVENT_START) => balancer.drain_server(0),
            Scenario::ScaleOut if has_just_passed(EVENT_START) => {
                balancer.add_server(SERVER_COUNT, Server::new());
                balancer.add_server(SERVER_COUNT + 1, Server::new());
            }
            _ => {}
        }
        let is_hot = scenario == Scenario::HotSession && rng.f64() < 0.25;
        let session = first_session + if is_hot { 0 } else { rng.u32(..SESSION_COUNT) };
        let request =
            tokio::spawn(timeout(CLIENT_TIMEOUT, read_response(balancer.send_request(session))));
        if MEASURED_PERIOD.contains(&time) {
            requests.push(request);
        }
    }
    let results = futures_util::future::join_all(requests).await;
    results.into_iter().map(|result| result.unwrap().ok().flatten()).collect()
}

async fn read_response(response: ResponseFuture) -> Option<Success> {
    let start = Instant::now();
    let response = response.await.ok()?;
    let time_to_head = start.elapsed();
    let &CacheHit(is_hit) = response.extensions().get()?;
    response.collect().await.ok()?;
    Some(Success { is_hit, time_to_head })
}
