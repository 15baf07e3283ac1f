//! Tiers and candidates, each beside a request that uses neither.

mod common;

use std::collections::VecDeque;
use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Duration;

use common::*;
use compact_ketama::{Needs, Policy, Ring, Router};

const ZONES: [&str; 3] = ["local", "remote", "backup"];

fn main() {
    pin_to_one_core();
    print_header();
    let keys = generate_keys(200_000, 24..=96);
    let tiers = Needs::NONE.with_tiers(ZONES.map(|zone| Needs::new([zone])));
    let default_policy = Policy::default();
    let two_candidate_policy = Policy::default().with_candidate_count(2).unwrap();
    for node_count in [8, 128, 2048] {
        let servers = Fleet { nodes: node_count, ..TINY }.servers();
        let servers_with_zones = servers.iter().zip(ZONES.iter().cycle());
        let nodes =
            servers_with_zones.map(|(server, zone)| create_node(server).with_capabilities([zone]));
        let router = Router::new(Ring::new(v3(160), nodes).unwrap());
        let compare_with_plain = |case: &str,
                                  needs: &Needs,
                                  policy: Policy,
                                  open_count: usize,
                                  target: Option<f64>| {
            let ours = create_open_request_job(&router, &keys, needs, policy, open_count);
            let plain_job =
                create_open_request_job(&router, &keys, &Needs::NONE, default_policy, open_count);
            compare_jobs(
                &format!("{node_count} nodes: {case}, beside a plain request"),
                &ours,
                &[plain_job],
                target,
            );
        };
        compare_with_plain("three tiers", &tiers, default_policy, 1, Some(1.0 / 1.3));
        compare_with_plain(
            "two candidates, four requests a node",
            &Needs::NONE,
            two_candidate_policy,
            4 * node_count as usize,
            Some(0.5),
        );
        // Every third node is in the first tier, so every sixth is half of that tier.
        let snapshot = router.snapshot();
        snapshot.current().nodes().iter().step_by(6).for_each(|node| node.drain());
        compare_with_plain("three tiers, half of the first down", &tiers, default_policy, 1, None);
    }
}

/// Keeps `open_count` requests open, and ends the oldest for each new one.
fn create_open_request_job<'a>(
    router: &'a Router<SocketAddr>,
    keys: Keys<'a>,
    needs: &Needs,
    policy: Policy,
    open_count: usize,
) -> Job<'a> {
    let needs = needs.clone();
    Job::per_operation(keys.len(), move || {
        let mut requests = VecDeque::with_capacity(open_count);
        for key in keys {
            requests.truncate(open_count - 1);
            let mut attempts = router.route_needing(key, &needs).detach().attempts(policy);
            black_box(*attempts.acquire(Duration::ZERO).unwrap().payload());
            attempts.succeeded(Duration::ZERO);
            requests.push_front(attempts);
        }
    })
}
