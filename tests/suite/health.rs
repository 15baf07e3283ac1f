//! Backoff, trials and drains, on a fake clock. Most of these tests use a single node, for which
//! every reported failure counts. `ejection.rs` tests the default policy on larger fleets.

use std::time::Duration;

use compact_ketama::{Attempts, Change, Health, Kind, Policy, Ring, Router, Unavailable};

use crate::support::*;

fn start_request(ring: &Ring, now: Duration) -> Result<Attempts<&Ring>, Unavailable> {
    let mut attempts = ring.attempts("a", Policy::default().failing_fast());
    attempts.acquire(now)?;
    Ok(attempts)
}

fn create_ejected_ring(now: Duration) -> Ring {
    let ring = create_ring(Kind::V1, 1);
    for _ in 0..5 {
        assert_eq!(ring.nodes()[0].health(), Health::Up);
        start_request(&ring, now).unwrap().failed(now);
    }
    assert_eq!(ring.nodes()[0].health(), Health::Ejected);
    ring
}

#[test]
fn when_one_of_eight_nodes_fails_an_eighth_of_keys_move_and_no_request_fails() {
    for kind in list_all_kinds() {
        let healthy_ring = create_ring(kind, 8);
        let failed_node = "10.0.0.3:80";
        let router = Router::new(healthy_ring.clone());
        let mut moved_count = 0;
        let mut failed_attempt_count = 0;
        for (key, now) in generate_keys(20_000).zip((0..).map(from_millis)) {
            let mut attempts = router.route(&key).attempts(Policy::default());
            while attempts.acquire(now).unwrap().name() == failed_node {
                attempts.failed(now);
                failed_attempt_count += 1;
            }
            attempts.succeeded(now);
            let has_moved = attempts.node().unwrap().name() != get_owner_name(&healthy_ring, &key);
            assert_eq!(has_moved, get_owner_name(&healthy_ring, &key) == failed_node);
            if has_moved {
                moved_count += 1;
            }
        }
        assert_near(f64::from(moved_count) / 20_000.0, 0.125, 0.03);
        // Five failures eject the node, and trials fail after 1, 3, 7 and 15 seconds.
        assert_eq!(failed_attempt_count, 9);
    }
}

#[test]
fn the_backoff_of_a_flapping_node_doubles_up_to_the_maximum() {
    let ring = create_ejected_ring(from_millis(0));
    let mut now = 0;
    let mut measure_ejection_seconds = |healthy_millis| {
        let ejected_at = now;
        now = (now..)
            .step_by(500)
            .find(|&now| {
                start_request(&ring, from_millis(now))
                    .map(|mut trial| trial.succeeded(from_millis(now)))
                    .is_ok()
            })
            .unwrap();
        let ejection_seconds = (now - ejected_at) / 1000;
        now += healthy_millis;
        for _ in 0..5 {
            start_request(&ring, from_millis(now)).unwrap().failed(from_millis(now));
        }
        ejection_seconds
    };
    let seconds: Vec<_> = (0..40).map(|_| measure_ejection_seconds(9_999)).collect();
    assert_eq!(seconds[..8], [1, 2, 4, 8, 10, 10, 10, 10]);
    assert_eq!(seconds[39], 10);
    assert_eq!([measure_ejection_seconds(10_000), measure_ejection_seconds(0)], [10, 1]);
}

#[test]
fn only_one_trial_runs_and_an_abandoned_one_does_not_block_recovery() {
    // The clock may also count from the Unix epoch.
    let start = Duration::from_secs(1_800_000_000);
    let ring = create_ejected_ring(start);
    assert_eq!(start_request(&ring, start + from_millis(999)).err(), Some(Unavailable::AllDown));
    let abandoned_trial = start_request(&ring, start + from_millis(1000)).unwrap();
    assert_eq!(start_request(&ring, start + from_millis(10_999)).err(), Some(Unavailable::AllDown));
    let second_trial = start_request(&ring, start + from_millis(11_000)).unwrap();
    // Dropping an expired trial has no effect. Dropping the current one allows another at once.
    drop(abandoned_trial);
    assert_eq!(start_request(&ring, start + from_millis(11_000)).err(), Some(Unavailable::AllDown));
    drop(second_trial);
    start_request(&ring, start + from_millis(11_000))
        .unwrap()
        .succeeded(start + from_millis(11_000));
    assert_eq!(ring.nodes()[0].health(), Health::Up);
    assert_eq!(ring.nodes()[0].in_flight(), 0);
}

#[test]
fn requests_from_before_an_ejection_do_not_count_as_the_trial() {
    let ring = create_ring(Kind::V1, 1);
    let mut slow_requests: Vec<_> =
        (0..12).map(|_| start_request(&ring, from_millis(0)).unwrap()).collect();
    for request in &mut slow_requests[..6] {
        request.failed(from_millis(0));
    }
    slow_requests[6].succeeded(from_millis(0));
    assert_eq!(ring.nodes()[0].health(), Health::Ejected);
    start_request(&ring, from_millis(1000)).unwrap().succeeded(from_millis(1000));
    for request in &mut slow_requests[7..] {
        request.failed(from_millis(1000));
    }
    assert_eq!(ring.nodes()[0].health(), Health::Up);
}

#[test]
fn one_attempt_is_one_failure_however_often_it_is_reported() {
    let ring = create_ring(Kind::V1, 1);
    let mut attempts = start_request(&ring, from_millis(0)).unwrap();
    for _ in 0..10 {
        attempts.failed(from_millis(0));
    }
    assert_eq!(ring.nodes()[0].health(), Health::Up);
}

#[test]
fn without_failover_a_down_owner_means_unavailable() {
    let ring = create_ring(Kind::V1, 3);
    ring.owner("a").unwrap().drain();
    let mut attempts = ring.attempts("a", Policy::default().without_failover());
    assert_eq!(attempts.acquire(from_millis(0)).err(), Some(Unavailable::AllDown));
}

#[test]
fn a_drain_and_the_load_survive_a_change_of_weight() {
    let router = Router::new(create_ring(Kind::V1, 1));
    let mut attempts = router.route("a").attempts(Policy::default());
    attempts.acquire(from_millis(0)).unwrap().drain();
    router.update([Change::reweight("10.0.0.0:80", 5)]).unwrap();
    let snapshot = router.snapshot();
    let node = &snapshot.current().nodes()[0];
    assert_eq!(node.weight(), 5);
    assert_eq!(node.health(), Health::Drained);
    assert_eq!(node.in_flight(), 1);
    drop(attempts);
    assert_eq!(node.in_flight(), 0);
}

#[test]
fn a_change_of_health_allocates_nothing() {
    let ring = create_ring(Kind::V1, 1000);
    let allocated = allocation_counter::measure(|| {
        for now in (0..400).map(|round| from_millis(25 * round)) {
            let owner = ring.owner("a").unwrap();
            owner.drain();
            assert_ne!(start_request(&ring, now).unwrap().node().unwrap().name(), owner.name());
            owner.resume();
            assert_eq!(start_request(&ring, now).unwrap().node().unwrap().name(), owner.name());
        }
    });
    assert_eq!(allocated.count_total, 0);
}

#[test]
fn an_expired_trial_is_ignored_after_the_node_recovers() {
    let ring = create_ejected_ring(from_millis(0));
    let mut abandoned_trials: Vec<_> = (0..5)
        .map(|trial| start_request(&ring, from_millis(1000 + 10_000 * trial)).unwrap())
        .collect();
    start_request(&ring, from_millis(51_000)).unwrap().succeeded(from_millis(51_000));
    for trial in &mut abandoned_trials {
        trial.failed(from_millis(51_000));
    }
    assert_eq!(ring.nodes()[0].health(), Health::Up);
}

#[test]
fn the_backoff_and_its_cap_can_be_set() {
    let ring = create_ring(Kind::V1, 1);
    let policy =
        Policy::default().failing_fast().with_backoff(from_millis(10), from_millis(25)).unwrap();
    let try_failing_request = |&now: &u64| {
        let mut attempts = ring.attempts("a", policy);
        let was_sent = attempts.acquire(from_millis(now)).is_ok();
        attempts.failed(from_millis(now));
        was_sent
    };
    assert_eq!(
        (0..100).filter(try_failing_request).collect::<Vec<_>>(),
        [0, 1, 2, 3, 4, 14, 34, 59, 84]
    );
}

#[test]
fn a_trial_is_allowed_at_the_maximum_clock_value() {
    assert!(
        start_request(&create_ejected_ring(Duration::MAX - from_millis(1000)), Duration::MAX)
            .is_ok()
    );
}

#[test]
fn a_backward_clock_step_delays_a_trial_by_at_most_the_maximum_backoff() {
    for step_millis in [1000u64, 9000, 59_000, 3_600_000] {
        let ring = create_ejected_ring(from_millis(3_600_000));
        let now = 3_600_000 - step_millis;
        let is_tried = |wait_millis| start_request(&ring, from_millis(now + wait_millis)).is_ok();
        assert!((0..=10_100).step_by(100).any(is_tried), "{step_millis}");
    }
}
