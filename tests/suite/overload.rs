//! In-flight caps, busy nodes and warm-up in an overloaded fleet.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use compact_ketama::{Change, Failover, Health, Kind, Member, Policy, Ring, Router, Unavailable};

use crate::support::*;

fn list_policies() -> [Policy; 3] {
    let policy = Policy::default();
    [policy, policy.with_load_factor(1.25).unwrap(), policy.with_exact_load_factor(1.0).unwrap()]
}

#[test]
fn a_fleet_accepts_requests_up_to_its_caps_and_is_then_overloaded() {
    for (kind, policy) in
        list_all_kinds().into_iter().flat_map(|kind| list_policies().map(|policy| (kind, policy)))
    {
        let ring = Ring::new(
            kind,
            (0..6).map(|number| create_node(number).with_max_in_flight(1 + 7 * number)),
        )
        .unwrap();
        let mut requests = Vec::new();
        let error = loop {
            let mut attempts = ring.attempts("hot", policy);
            let has_alternative = attempts.has_alternative(from_millis(0));
            let error = attempts.acquire(from_millis(0)).err();
            assert_eq!(has_alternative, error.is_none());
            match error {
                None => requests.push(attempts),
                Some(error) => break error,
            }
        };
        assert_eq!(error, Unavailable::Overloaded);
        assert!(ring.nodes().iter().all(|node| Some(node.in_flight()) == node.max_in_flight()));
    }
}

#[test]
fn racing_threads_cannot_exceed_a_cap() {
    let nodes =
        create_nodes(2).map(|node| node.with_max_in_flight(1).with_payload(AtomicU32::new(0)));
    let ring = Ring::new(Kind::V1, nodes).unwrap();
    let send_requests = || {
        let is_served = |_: &u32| {
            let mut attempts = ring.attempts("hot", Policy::default());
            attempts.acquire(from_millis(0)).is_ok_and(|node| {
                assert_eq!(node.payload().fetch_add(1, SeqCst), 0);
                node.payload().fetch_sub(1, SeqCst) == 1
            })
        };
        (0..100_000).filter(is_served).count()
    };
    let served_counts = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(send_requests)).map(|thread| thread.join().unwrap())
    });
    assert!(served_counts.iter().sum::<usize>() > 0);
}

#[test]
fn a_busy_node_causes_a_failover_and_is_not_ejected() {
    let ring = Ring::new(
        Kind::V1,
        (0..8).map(|number| create_node(number).with_payload(4 + 8 * (number % 2))),
    )
    .unwrap();
    let mut in_flight = VecDeque::new();
    // Each payload is a server's concurrency limit. The limits total 64.
    for (key, now) in generate_keys(1600).zip((0..).step_by(20).map(from_millis)) {
        in_flight.truncate(59);
        let mut attempts = ring.attempts(&key, Policy::default());
        while attempts.acquire(now).map(|node| node.in_flight() > *node.payload()).unwrap() {
            attempts.busy(now);
        }
        attempts.succeeded(now);
        in_flight.push_front(attempts);
        assert!(ring.nodes().iter().all(|node| node.health() == Health::Up));
    }
}

#[test]
fn trying_every_node_costs_about_one_walk() {
    for kind in list_all_kinds() {
        // The number of calls to the filter, for each fleet size.
        let [small_fleet_call_count, large_fleet_call_count] = [100, 1000].map(|node_count| {
            let ring = create_ring(kind, node_count);
            let call_count = Cell::new(0);
            let mut attempts = ring.attempts("a", Policy::default());
            let is_allowed = |_: &Member| {
                call_count.set(call_count.get() + 1);
                true
            };
            let mut tried_count = 0;
            while attempts.acquire_if(from_millis(0), is_allowed).is_ok() {
                attempts.failed(from_millis(0));
                tried_count += 1;
            }
            assert_eq!(tried_count, node_count);
            call_count.get()
        });
        assert!(
            large_fleet_call_count < 20 * small_fleet_call_count,
            "{kind}: {large_fleet_call_count} filter calls, against {small_fleet_call_count}"
        );
    }
}

#[test]
fn a_rolling_replacement_under_warm_up_overloads_no_node() {
    let warm_up_policy = Policy::default().with_warm_up(from_millis(60_000)).unwrap();
    for is_bounded in [true, false] {
        let policy = if is_bounded {
            warm_up_policy.with_load_factor(1.25).unwrap()
        } else {
            warm_up_policy
        };
        let router = Router::new(create_ring(get_compact_kind(1600), 10));
        let mut in_flight = VecDeque::new();
        let mut keys = generate_keys(usize::MAX);
        for step in 0..9 {
            router
                .update([
                    Change::remove(create_node(step).name()),
                    Change::add(create_node(10 + step)),
                ])
                .unwrap();
            let mut request_counts = std::collections::HashMap::new();
            for now in (3000 * u64::from(step)..).take(3000).map(from_millis) {
                in_flight.truncate(199);
                let mut attempts = router.route(&keys.next().unwrap()).detach().attempts(policy);
                let node = attempts.acquire(now).unwrap();
                assert!(!is_bounded || node.in_flight() <= 35, "{}", node.in_flight());
                *request_counts.entry(node.id()).or_insert(0) += 1;
                attempts.succeeded(now);
                in_flight.push_front(attempts);
            }
            // An old node has weight 1. A new node gains 1/20 per step, evaluated at mid-step.
            let new_weight: f64 = (0..=step).map(|age| (f64::from(age) + 0.5) / 20.0).sum();
            let ramped_share = 1.0 / (f64::from(9 - step) + new_weight);
            // A key goes to the first node that admits it, which favours warm nodes by up to 30%.
            let max_count = if is_bounded { 690.0 } else { 1.35 * 3000.0 * ramped_share };
            assert!(
                request_counts.values().all(|&count| f64::from(count) < max_count),
                "{request_counts:?}"
            );
        }
    }
}

#[test]
fn an_attempt_reports_its_failover_reason() {
    let ring = create_ring(Kind::V1, 3);
    let owner = ring.owner("a").unwrap().node().clone();
    let get_failover_reason = |ring: &Ring, is_owner_allowed: bool| {
        let mut attempts =
            ring.attempts("a", Policy::default().with_warm_up(from_millis(60_000)).unwrap());
        attempts
            .acquire_if(from_millis(0), |node| is_owner_allowed || node.name() != owner.name())
            .unwrap();
        let first_reason = attempts.failover();
        attempts.acquire(from_millis(0)).unwrap();
        assert_eq!(attempts.failover(), Some(Failover::Retry));
        first_reason.map(Failover::as_str)
    };
    let replace_node = |node| ring.update([Change::replace(node)]).unwrap();
    assert_eq!(
        [get_failover_reason(&ring, true), get_failover_reason(&ring, false)],
        [None, Some("excluded")]
    );
    assert_eq!(
        get_failover_reason(&replace_node(owner.clone().with_drained(true)), true),
        Some("drained")
    );
    assert_eq!(
        get_failover_reason(&replace_node(owner.clone().with_max_in_flight(0)), true),
        Some("full")
    );
    assert_eq!(
        get_failover_reason(&replace_node(owner.clone().with_addr("elsewhere:80")), true),
        Some("warming")
    );
    report_probes(ring.owner("a").unwrap(), false);
    assert_eq!(get_failover_reason(&ring, true), Some("ejected"));
}

#[test]
fn has_alternative_counts_an_ejected_node_only_if_the_policy_may_use_it() {
    let ring = create_ring(Kind::V1, 2);
    report_probes(ring.walk("a").last().unwrap(), false);
    let default_policy = Policy::default();
    for (policy, expected) in [
        (default_policy, true),
        (default_policy.failing_fast(), false),
        (default_policy.without_failover(), false),
    ] {
        let mut attempts = ring.attempts("a", policy);
        attempts.acquire(from_millis(0)).unwrap();
        assert_eq!(
            [attempts.has_alternative(from_millis(0)), attempts.acquire(from_millis(0)).is_ok()],
            [expected; 2]
        );
    }
}
