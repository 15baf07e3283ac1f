//! Requests that could cost a scan of all nodes, each compared with a similar easy case.

mod common;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use common::*;
use compact_ketama::{Attempts, Class, Kind, Needs, Policy, Ring, Spread};

const NOW: Duration = Duration::ZERO;
/// The hard case may cost five times the easy one.
const TARGET: Option<f64> = Some(0.2);

fn main() {
    pin_to_one_core();
    print_header();
    let keys = generate_keys(200_000, 24..=96);
    measure_affinity(&keys);
    for node_count in [2048, 65_536] {
        let servers = Fleet { nodes: node_count, ..TINY }.servers();
        compare_owner_down(&servers, &keys);
        compare_under_load(&servers, &keys);
        compare_capabilities(&servers, &keys);
        compare_replicas(&servers, &keys);
    }
}

fn compare_cases(servers: &[Server], label: &str, [easy, hard]: [Job; 2], target: Option<f64>) {
    compare_jobs(&format!("{} nodes: {label}", servers.len()), &hard, &[easy], target);
}

fn create_bounded_policy() -> Policy {
    Policy::default().with_load_factor(1.25).unwrap()
}

fn start_request<'a>(
    class: Class<'a, SocketAddr>,
    key: &[u8],
    policy: Policy,
) -> Attempts<&'a Ring<SocketAddr>> {
    let mut attempts = class.attempts(key, policy);
    std::hint::black_box(attempts.acquire(NOW).is_ok());
    attempts
}

fn create_attempt_job<'a>(ring: &'a Ring<SocketAddr>, keys: Keys<'a>, policy: Policy) -> Job<'a> {
    Job::per_key(keys, move |key| start_request(ring.into(), key, policy))
}

/// Measures the share of requests that stay on their owner under each load bound, with no hot key.
fn measure_affinity(keys: Keys) {
    let ring = create_ring(smooth(160), &TINY.servers());
    let exact_policy = Policy::default().with_exact_load_factor(1.25).unwrap();
    for (label, policy) in [("bound", create_bounded_policy()), ("exact bound", exact_policy)] {
        let owner_percentages = [4, 16, 64].map(|in_flight_count| {
            let mut requests = VecDeque::new();
            let is_on_owner = |key: &&&[u8]| {
                requests.truncate(in_flight_count - 1);
                requests.push_front(start_request((&ring).into(), key, policy));
                requests[0].failover().is_none()
            };
            format!(
                "{:.1}%",
                100.0 * keys.iter().filter(is_on_owner).count() as f64 / keys.len() as f64
            )
        });
        print_value(
            &format!("8 nodes, {label}: on their owners, of 4, 16 and 64 in flight"),
            owner_percentages.join(", "),
        );
    }
}

fn compare_owner_down(servers: &[Server], keys: Keys) {
    let ring = create_ring(v3(160), servers);
    let repeated_key = vec![keys[0]; 20_000];
    ring.owner(keys[0]).unwrap().drain();
    let [easy, hard] = [Policy::default(), Policy::default().without_failover()]
        .map(|policy| create_attempt_job(&ring, &repeated_key, policy));
    compare_cases(servers, "owner down, without failover", [easy, hard], TARGET);
}

fn compare_under_load(servers: &[Server], keys: Keys) {
    let [idle_ring, busy_ring] = [(); 2].map(|()| create_ring(v3(160), servers));
    let background_keys = generate_keys(10 * servers.len(), 20..=23);
    let mut open_requests = Vec::new();
    for (label, open_count) in [
        ("half as many requests as nodes", servers.len() / 2),
        ("ten requests a node", background_keys.len()),
    ] {
        open_requests.extend(
            background_keys[open_requests.len()..open_count]
                .iter()
                .map(|key| start_request((&busy_ring).into(), key, create_bounded_policy())),
        );
        compare_cases(
            servers,
            label,
            [
                create_attempt_job(&idle_ring, keys, create_bounded_policy()),
                create_attempt_job(&busy_ring, keys, create_bounded_policy()),
            ],
            TARGET,
        );
    }
    let exact_policy = Policy::default().with_exact_load_factor(1.25).unwrap();
    let few_keys = &keys[..200];
    compare_cases(
        servers,
        "the same, exact bound",
        [
            create_attempt_job(&idle_ring, few_keys, exact_policy),
            create_attempt_job(&busy_ring, few_keys, exact_policy),
        ],
        None,
    );

    let no_failover_policy = create_bounded_policy().without_failover();
    let repeated_key = vec![keys[0]; 20_000];
    open_requests
        .extend((0..100).map(|_| start_request((&busy_ring).into(), keys[0], no_failover_policy)));
    let [easy, hard] = [&idle_ring, &busy_ring]
        .map(|ring| create_attempt_job(ring, &repeated_key, no_failover_policy));
    compare_cases(servers, "owner full, without failover", [easy, hard], TARGET);
}

fn compare_capabilities(servers: &[Server], keys: Keys) {
    let mut rng = fastrand::Rng::with_seed(1);
    let names = Vec::from_iter((0..20).map(|n| n.to_string()));
    let mut create_labelled_ring = |kind| {
        let create_labelled_node =
            |server| create_node(server).with_capabilities(names.iter().filter(|_| rng.bool()));
        Ring::new(kind, servers.iter().map(create_labelled_node)).unwrap()
    };
    let ring = create_labelled_ring(v3(160));
    let table = create_labelled_ring(Kind::Partitions { count: 65_536 });
    let needs: Vec<_> = names.iter().map(|name| Needs::new([name])).collect();
    let start_class_request = |key: &[u8], policy| {
        start_request(ring.class(&needs[usize::from(key[0]) % 20]), key, policy)
    };
    let create_job = |policy| Job::per_key(keys, move |key| start_class_request(key, policy));
    compare_cases(
        servers,
        "20 random capabilities, with a bound",
        [create_job(Policy::default()), create_job(create_bounded_policy())],
        TARGET,
    );
    let background_keys = generate_keys(10 * servers.len(), 20..=23);
    let _open_requests: Vec<_> = background_keys
        .iter()
        .map(|key| start_class_request(key, create_bounded_policy()))
        .collect();
    compare_cases(
        servers,
        "the same, ten requests a node",
        [create_job(Policy::default()), create_job(create_bounded_policy())],
        TARGET,
    );

    let table = &table;
    let create_class_job = |needs: Needs| {
        Job::per_key(keys, move |key| table.class(&needs).owner(key).map(|node| *node.payload()))
    };
    compare_cases(
        servers,
        "partitions, a capability on half the nodes",
        [create_class_job(Needs::NONE), create_class_job(needs[0].clone())],
        TARGET,
    );
}

fn compare_replicas(servers: &[Server], keys: Keys) {
    let servers_with_zones = servers.iter().zip(["a", "b"].into_iter().cycle());
    let ring = &Ring::new(
        v3(160),
        servers_with_zones.map(|(server, zone)| create_node(server).with_zone(zone)),
    )
    .unwrap();
    let create_replica_job = |replica_count| {
        Job::per_key(keys, move |key| {
            ring.walk(key).replicas(replica_count).spread(Spread::Zone).best_effort().len()
        })
    };
    compare_cases(
        servers,
        "two zones, three replicas",
        [create_replica_job(2), create_replica_job(3)],
        TARGET,
    );
}
