//! Bounded loads.

use std::collections::VecDeque;
use std::time::Duration;

use compact_ketama::{Attempts, Change, Class, Kind, Needs, Policy, Ring, Unavailable};

use crate::model::order::list_names;
use crate::support::*;

fn create_load_policy() -> Policy {
    Policy::default().with_load_factor(1.25).unwrap()
}

fn create_exact_load_policy(factor: f64) -> Policy {
    Policy::default().with_exact_load_factor(factor).unwrap()
}

fn start_request<'a>(class: impl Into<Class<'a>>, key: &str, policy: Policy) -> Attempts<&'a Ring> {
    let mut attempts = class.into().attempts(key, policy);
    attempts.acquire(Duration::ZERO).unwrap();
    attempts
}

fn list_loads(ring: &Ring) -> Vec<u32> {
    ring.nodes().iter().map(|node| node.in_flight()).collect()
}

#[test]
fn the_bound_spreads_zipf_traffic_with_one_very_hot_key() {
    let ring = create_ring(Kind::V1, 8);
    let measure_peak_load = |policy| {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut requests = VecDeque::new();
        let mut peak_load = 0;
        for _ in 0..20_000 {
            // Half of the requests use key 0. For the rest, key k has a probability near 1 / k.
            let key = if rng.bool() { 0 } else { 10_000f64.powf(rng.f64()) as u32 };
            requests.truncate(399);
            requests.push_front(start_request(&ring, &key.to_string(), policy));
            peak_load = list_loads(&ring).into_iter().fold(peak_load, u32::max);
        }
        peak_load
    };
    assert!(measure_peak_load(Policy::default()) > 200);
    assert_eq!(measure_peak_load(create_exact_load_policy(1.25)), 63);
    assert_eq!(list_loads(&ring), [0; 8]);
}

#[test]
fn overflow_skips_an_ineligible_node() {
    let unlabelled_ring = create_ring(Kind::V1, 3);
    let [owner_name, _, third_name] = list_names(unlabelled_ring.walk("hot"))[..] else {
        panic!("three nodes")
    };
    let ring = unlabelled_ring
        .update([owner_name, third_name].map(|name| Change::relabel(name, ["eu"])))
        .unwrap();
    let requests = [(); 2].map(|()| {
        start_request(ring.class(&Needs::new(["eu"])), "hot", create_exact_load_policy(1.0))
    });
    assert_eq!(list_names(requests.iter().flat_map(Attempts::node)), [owner_name, third_name]);
}

#[test]
fn traffic_on_other_nodes_does_not_raise_the_bound_of_a_small_class() {
    let labelled_nodes = create_nodes(4)
        .zip(["eu", "eu", "us", "us"])
        .map(|(node, capability)| node.with_capabilities([capability]));
    let ring = Ring::new(Kind::V1, labelled_nodes).unwrap();
    let start_requests = |capability, count| -> Vec<_> {
        (0..count)
            .map(|_| {
                start_request(
                    ring.class(&Needs::new([capability])),
                    "hot",
                    create_exact_load_policy(1.0),
                )
            })
            .collect()
    };
    let _requests = (start_requests("us", 1000), start_requests("eu", 10));
    assert_eq!(list_loads(&ring), [5, 5, 500, 500]);
}

#[test]
fn shares_follow_the_weights_of_the_healthy_nodes() {
    let ring = Ring::new(Kind::V1, create_weighted_nodes(&[1, 3, 6])).unwrap();
    ring.nodes()[2].drain();
    let _requests: Vec<_> =
        (0..100).map(|_| start_request(&ring, "hot", create_exact_load_policy(1.0))).collect();
    assert_eq!(list_loads(&ring), [25, 75, 0]);
}

#[test]
fn a_request_finds_capacity_after_busy_nodes_are_relabelled() {
    let old = create_ring(Kind::V1, 2);
    let _requests: Vec<_> =
        (0..20).map(|_| start_request(&old, "hot", create_exact_load_policy(1.0))).collect();
    let new = old.with_nodes(create_nodes(2).map(|node| node.with_capabilities(["eu"]))).unwrap();
    let _more_requests: Vec<_> =
        (0..10).map(|_| start_request(&new, "hot", create_exact_load_policy(1.0))).collect();
    assert_eq!(list_loads(&new), [15, 15]);
}

#[test]
fn without_failover_a_full_owner_means_overloaded() {
    let ring = create_ring(Kind::V1, 2);
    let policy = create_exact_load_policy(1.0).without_failover();
    let _first = start_request(&ring, "hot", policy);
    let mut second = ring.attempts("hot", policy);
    assert_eq!(second.acquire(Duration::ZERO).err(), Some(Unavailable::Overloaded));
}

#[test]
fn the_bound_holds_between_threads() {
    let ring = create_ring(Kind::V1, 8);
    let send_requests = || {
        let mut requests = VecDeque::new();
        for _ in 0..20_000 {
            requests.truncate(3);
            requests.push_front(start_request(&ring, "hot", create_exact_load_policy(1.0)));
            // The four threads have at most 16 requests in flight, which is 2 for each node.
            assert!(requests[0].node().unwrap().in_flight() <= 2);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(send_requests);
        }
    });
    assert_eq!(list_loads(&ring), [0; 8]);
}

#[test]
fn without_failover_an_owner_within_its_bound_is_used_after_a_relabel() {
    let old = create_ring(Kind::V1, 2);
    let _requests: Vec<_> =
        (0..20).map(|_| start_request(&old, "hot", create_exact_load_policy(1.0))).collect();
    let new = old.with_nodes(create_nodes(2).map(|node| node.with_capabilities(["eu"]))).unwrap();
    assert_eq!(
        start_request(&new, "hot", create_exact_load_policy(1.0).without_failover())
            .node()
            .unwrap()
            .in_flight(),
        11
    );
}

#[test]
fn the_bound_is_exact_for_a_decimal_factor() {
    let ring = create_ring(Kind::V1, 2);
    for (factor, request_count, max_load) in
        [(1.1, 100, 55), (1.001, 2000, 1001), (1.25, 2000, 1250)]
    {
        let _requests: Vec<_> = (0..request_count)
            .map(|_| start_request(&ring, "hot", create_exact_load_policy(factor)))
            .collect();
        assert_eq!(ring.owner("hot").unwrap().in_flight(), max_load, "{factor}");
    }
}

#[test]
fn by_default_at_most_one_percent_of_uniform_traffic_fails_over_at_any_load() {
    for (node_count, in_flight_count) in [1, 50, 80, 300, 1000, 3000, 7000, 30_000]
        .map(|in_flight_count| (100, in_flight_count))
        .into_iter()
        .chain([(3, 9), (2048, 20_000)])
    {
        let ring = create_ring(Kind::V1, node_count);
        let mut rng = fastrand::Rng::with_seed(2);
        let mut requests = Vec::new();
        let mut failover_count = 0;
        let request_count = 20_000 + 2 * in_flight_count;
        for key in generate_keys(request_count) {
            if requests.len() == in_flight_count {
                drop(requests.swap_remove(rng.usize(..in_flight_count)));
            }
            let request = start_request(&ring, &key, create_load_policy());
            if request.node().unwrap().name() != get_owner_name(&ring, &key) {
                failover_count += 1;
            }
            requests.push(request);
        }
        assert!(
            100 * failover_count <= request_count,
            "{failover_count} of {request_count}, with {in_flight_count} in flight"
        );
    }
}

#[test]
fn by_default_a_hot_key_is_held_near_the_factor_once_the_fleet_is_busy() {
    for (node_count, requests_per_node, max_load_ratio) in
        [(8, 200, 1.26), (100, 50, 1.42), (1000, 150, 1.3)]
    {
        let ring = create_ring(Kind::V1, node_count);
        let traffic = generate_keys(requests_per_node * node_count as usize).enumerate();
        let traffic =
            traffic.map(|(number, key)| if number % 20 == 0 { "hot".into() } else { key });
        let _requests: Vec<_> =
            traffic.map(|key| start_request(&ring, &key, create_load_policy())).collect();
        let peak_load = list_loads(&ring).into_iter().max().unwrap();
        assert!(
            f64::from(peak_load) <= max_load_ratio * requests_per_node as f64,
            "{peak_load} on {node_count} nodes"
        );
    }
}

#[test]
fn the_bound_tightens_as_soon_as_a_busy_fleet_becomes_idle() {
    let ring = create_ring(Kind::V1, 10);
    drop(
        generate_keys(5000)
            .map(|key| start_request(&ring, &key, create_load_policy()))
            .collect::<Vec<_>>(),
    );
    let _hot_requests: Vec<_> =
        (0..100).map(|_| start_request(&ring, "hot", create_load_policy())).collect();
    assert!(ring.owner("hot").unwrap().in_flight() <= 21, "{:?}", list_loads(&ring));
}

#[test]
fn a_hot_key_is_bounded_among_the_nodes_that_pass_the_filter() {
    for (policy, max_load) in [(create_exact_load_policy(1.25), 25), (create_load_policy(), 34)] {
        let ring = create_ring(Kind::V1, 6);
        let is_busy = |node: &compact_ketama::Member| node.name() < "10.0.0.3";
        let start_hot_request = |targets_busy_nodes| {
            let mut attempts = ring.attempts("hot", policy);
            attempts
                .acquire_if(Duration::ZERO, |node| is_busy(node) == targets_busy_nodes)
                .unwrap();
            attempts
        };
        let _requests: Vec<_> = (0..660).map(|number| start_hot_request(number < 600)).collect();
        assert!(
            list_loads(&ring)[3..].iter().all(|&load| load <= max_load),
            "{:?}",
            list_loads(&ring)
        );
    }
}

#[test]
fn a_lease_keeps_its_slot_and_its_payload_and_nothing_else() {
    let payloads = [(); 2].map(std::sync::Arc::new);
    let nodes =
        create_nodes(2).zip(payloads.clone()).map(|(node, payload)| node.with_payload(payload));
    let router = compact_ketama::Router::new(Ring::new(Kind::V1, nodes).unwrap());
    let mut attempts = router.route("a").detach().attempts(create_load_policy());
    let name = attempts.acquire(Duration::ZERO).unwrap().name().to_owned();
    let lease = attempts.into_lease().unwrap();
    router.update([Change::reweight(&name, 2)]).unwrap();
    // `payloads` and the serving ring each hold both payloads, and the lease holds one.
    assert_eq!(payloads.iter().map(std::sync::Arc::strong_count).sum::<usize>(), 5);
    let get_in_flight = || router.snapshot().current().node(&name).unwrap().in_flight();
    assert_eq!(get_in_flight(), 1);
    drop(lease);
    assert_eq!(get_in_flight(), 0);
}
