//! The calls that a load balancer makes, in the middle of a migration.

mod common;

use std::collections::VecDeque;
use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Duration;

use common::*;
use compact_ketama::{Kind, Needs, Policy, Ring, Route, Router};

const NOW: Duration = Duration::ZERO;

fn main() {
    print_header();
    let keys = generate_default_keys();
    for fleet in FLEETS.into_iter().filter(|fleet| is_selected(fleet.name)) {
        compare_migration(fleet, &keys);
        compare_replicas(fleet, &keys);
        measure_discovery(fleet);
    }
    if is_selected("kinds") {
        compare_kinds(&generate_keys(500_000, 10..=150));
    }
    if is_selected("policies") {
        compare_policies(&keys);
    }
}

/// The time for each key, while two threads each route all of them.
fn create_two_thread_job<'a>(keys: Keys, route_all: impl Fn() + Sync + 'a) -> Job<'a> {
    Job::per_operation(2 * keys.len(), move || {
        std::thread::scope(|scope| {
            scope.spawn(&route_all);
            route_all();
        })
    })
}

fn compare_migration(fleet: Fleet, keys: Keys) {
    let servers = fleet.servers();
    let format_label = |case| format!("{} at 50%: {case}", fleet.name);
    let get_target = |ratio| (fleet.name != TINY.name).then_some(ratio);
    let v1 = create_ring(Kind::V1, &scale_to_v1_multiple(&servers, fleet.multiple));
    let router = start_migration(v1, v3(fleet.multiple), &servers);
    let peer = PeerMigration::new(&servers, fleet.multiple);
    let snapshot = router.snapshot();

    compare_jobs(
        &format_label("a reader"),
        &create_reader_route_job(&router, keys),
        &[create_peer_cached_route_job(&peer, keys)],
        get_target(2.3),
    );
    let bare_lookup_job = create_lookup_job(&snapshot.migration().unwrap().next, keys);
    compare_jobs(
        &format_label("a reader, beside our bare lookup"),
        &create_reader_route_job(&router, keys),
        &[bare_lookup_job],
        None,
    );
    let peer_job = create_peer_route_job(&peer, keys);
    compare_jobs(
        &format_label("`Router::route`"),
        &create_route_job(&router, keys),
        &[peer_job],
        get_target(2.0),
    );

    let mut reader = router.reader();
    let two_part_job = Job::per_key(keys, |key| {
        let (host, path) = key.split_at(8 + usize::from(key[0] % 12));
        reader.route([host, path]).owner().map(|node| *node.payload())
    });
    compare_jobs(
        &format_label("two parts, beside a whole key"),
        &two_part_job,
        &[create_reader_route_job(&router, keys)],
        get_target(0.67),
    );

    let two_thread_job = create_two_thread_job(keys, || {
        keys.iter().for_each(|key| _ = black_box(router.route(key).owner().map(|n| *n.payload())));
    });
    compare_jobs(
        &format_label("two threads, beside one"),
        &two_thread_job,
        &[create_route_job(&router, keys)],
        Some(1.8),
    );
}

fn compare_kinds(keys: Keys) {
    let servers = Fleet { nodes: 37, weight: 3, ..TINY }.servers();
    let peer = PeerMigration::new(&servers, 160);
    for kind in [v2(160), smooth(5), Kind::Partitions { count: 4096 }, Kind::Rendezvous] {
        let router = start_migration(create_ring(Kind::V1, &servers), kind, &servers);
        let name = format!("37 nodes, from v1 to {kind}: a reader");
        compare_jobs(
            &name,
            &create_reader_route_job(&router, keys),
            &[create_peer_cached_route_job(&peer, keys)],
            Some(2.0),
        );
    }
}

fn compare_policies(keys: Keys) {
    let servers = SMALL.servers();
    let mut rng = fastrand::Rng::with_seed(3);
    let create_labelled_node = |server| {
        create_node(server).with_capabilities(["eu", "ssd"].into_iter().filter(|_| rng.f64() < 0.7))
    };
    let v1 = Ring::new(Kind::V1, servers.iter().map(create_labelled_node)).unwrap();
    let router = start_migration(v1, v3(160), &servers);
    let eu_needs = Needs::new(["eu"]);
    let policy = Policy::default().with_load_factor(1.25).unwrap();

    // Both sides keep the same number of requests open, and end the oldest for each new one.
    for open_count in [0, 1000] {
        let detach_if_open = |route: Route<_>| if open_count > 0 { route.detach() } else { route };
        let run_plain_requests = || {
            run_requests(keys, open_count, |key| {
                let route = router.route(key);
                black_box(route.owner().map(|node| *node.payload()));
                detach_if_open(route)
            });
        };
        let run_policy_requests = || {
            run_requests(keys, open_count, |key| {
                let mut attempts =
                    detach_if_open(router.route_needing(key, &eu_needs)).attempts(policy);
                black_box(*attempts.acquire(NOW).unwrap().payload());
                attempts.succeeded(NOW);
                attempts
            });
        };
        let name = format!("small at 50%, {open_count} in flight: all policies");
        let [policy_job, plain_job] = [
            Job::per_operation(keys.len(), run_policy_requests),
            Job::per_operation(keys.len(), run_plain_requests),
        ];
        compare_jobs(&format!("{name}, beside none"), &policy_job, &[plain_job], Some(0.5));
        let two_thread_job = create_two_thread_job(keys, run_policy_requests);
        compare_jobs(
            &format!("{name}, two threads beside one"),
            &two_thread_job,
            &[policy_job],
            Some(1.0),
        );
    }

    let mut reader = router.reader();
    let policy_job = Job::per_key(keys, |key| {
        let mut attempts = reader.route_needing(key, &eu_needs).attempts(policy);
        black_box(*attempts.acquire(NOW).unwrap().payload());
        attempts.succeeded(NOW);
    });
    compare_jobs(
        "small at 50%: all policies on a reader, beside none",
        &policy_job,
        &[create_reader_route_job(&router, keys)],
        None,
    );
}

/// Starts a request for each key, and keeps the latest `open_count` of them open.
fn run_requests<R>(keys: Keys, open_count: usize, start: impl Fn(&[u8]) -> R) {
    if open_count == 0 {
        return keys.iter().for_each(|key| drop(start(key)));
    }
    let mut requests = VecDeque::with_capacity(open_count);
    for key in keys {
        if requests.len() == open_count {
            requests.pop_front();
        }
        requests.push_back(start(key));
    }
}

fn compare_replicas(fleet: Fleet, keys: Keys) {
    let peers = create_peers(&fleet.servers(), fleet.multiple).map(|peer| {
        let peer = peer.build();
        Job::per_key(keys, move |key| {
            let mut nodes = peer.node_iter(key).copied();
            let mut find_unseen =
                |seen_nodes: &[SocketAddr]| nodes.find(|node| !seen_nodes.contains(node)).unwrap();
            let first = find_unseen(&[]);
            let second = find_unseen(&[first]);
            [first, second, find_unseen(&[first, second])]
        })
    });
    let ring = create_ring(v3(fleet.multiple), &fleet.servers());
    let ours = Job::per_key(keys, |key| {
        let replicas = ring.walk(key).replicas(3).strict().unwrap();
        [0, 1, 2].map(|replica| *replicas[replica].payload())
    });
    compare_jobs(&format!("{}: three replicas", fleet.name), &ours, &peers, Some(2.0));
}

fn measure_discovery(fleet: Fleet) {
    let servers = fleet.servers();
    let router = Router::new(create_ring(v3(fleet.multiple), &servers));
    let reapply_job = Job::per_call(|| router.set_nodes(servers.iter().map(create_node)));
    print_time(&format!("{}: listed again, unchanged", fleet.name), reapply_job);
    let list_job = Job::per_call(|| Vec::from_iter(servers.iter().map(create_node)));
    print_time(&format!("{}: of that, building the list", fleet.name), list_job);
    let state = router.export_control_state();
    let reapply_job = Job::per_call(|| router.apply_control_state(state.clone()));
    print_time(&format!("{}: an equal control state", fleet.name), reapply_job);
}
