//! Which nodes the default policy ejects, on a fake clock, with many concurrent requests.

use std::collections::VecDeque;
use std::sync::{Arc, Barrier, Mutex};

use compact_ketama::{
    Change, Health, Kind, Member, Needs, Outcome, Policy, Ring, Router, Unavailable,
};

use crate::faults::balancers::{Balancer, Envoy, Ketama};
use crate::faults::fleet::{RouterActivity, SECOND, Scenario};
use crate::faults::simulation::{SimulationStats, simulate};
use crate::support::*;

fn find_scenario(name: &str) -> Scenario {
    crate::faults::scenarios::create_scenarios()
        .into_iter()
        .find(|scenario| scenario.name == name)
        .unwrap()
}

fn run_scenario<B: Balancer>(scenario: &Scenario) -> SimulationStats {
    simulate::<B>(scenario, RouterActivity::Steady, 7)
}

#[test]
fn a_hot_key_ejects_only_one_node_of_a_healthy_fleet() {
    let hot_key_scenario = find_scenario("hot key for 10 s").with_duration(40);
    let ketama_stats = run_scenario::<Ketama>(&hot_key_scenario);
    let envoy_stats = run_scenario::<Envoy>(&hot_key_scenario);
    assert!(
        ketama_stats.failed_request_count <= envoy_stats.failed_request_count * 21 / 20,
        "failed requests: {} with the router, {} with Envoy",
        ketama_stats.failed_request_count,
        envoy_stats.failed_request_count
    );
    assert_eq!(ketama_stats.max_ejected_count, 1);
}

#[test]
fn a_rolling_restart_of_two_nodes_fails_no_request() {
    assert_eq!(
        run_scenario::<Ketama>(&find_scenario("class of 2, restart, 503s")).failed_request_count,
        0
    );
}

#[test]
fn a_hot_bad_url_does_not_keep_a_node_ejected() {
    let scenario = find_scenario("refuses 5 s, hot bad URL").with_duration(60);
    let (ejection_delays, return_delays) =
        run_scenario::<Ketama>(&scenario).compute_delays(&scenario);
    assert!(ejection_delays[0] < 3 * SECOND, "{ejection_delays:?}");
    assert!(matches!(return_delays[..], [delay] if delay < 11 * SECOND), "{return_delays:?}");
}

#[test]
fn a_fleet_wide_fault_causes_few_needless_failovers() {
    for name in
        ["origin out", "all refuse", "all slow 3 s", "bad URLs 20%", "hot bad URL, no retry"]
    {
        let stats = run_scenario::<Ketama>(&find_scenario(name).with_duration(120));
        assert!(
            stats.needless_failover_count <= stats.request_count / 50,
            "{name}: {} of {}",
            stats.needless_failover_count,
            stats.request_count
        );
    }
}

#[test]
fn a_node_that_fails_or_hangs_is_ejected_in_seconds_and_restored_soon_after_it_recovers() {
    for (name, max_ejection_seconds) in [
        ("refuses", 1),
        ("hangs", 3),
        ("fails 100%, no retry", 1),
        ("fails 30%, bad URLs 5%", 10),
        ("hangs 60%", 12),
        ("2 nodes, hangs", 3),
    ] {
        let scenario = find_scenario(name).with_duration(130);
        let stats = run_scenario::<Ketama>(&scenario);
        let (ejection_delays, _) = stats.compute_delays(&scenario);
        assert!(ejection_delays[0] <= max_ejection_seconds * SECOND, "{name}: {ejection_delays:?}");
        // An intermittently failing node may be up when its fault ends, so check its last recovery.
        let last_return = stats.ejection_periods[&0].last().unwrap().end;
        assert!(
            last_return <= scenario.faults[0].period.end + 11 * SECOND,
            "{name}: {last_return}"
        );
    }
}

const FAULTY_NODE: &str = "10.0.0.1:80";

/// A ring and a policy, with a log of ejections and recoveries.
struct Fleet {
    ring: Ring,
    policy: Policy,
    log: Arc<Mutex<Vec<(String, Health)>>>,
}

impl Fleet {
    fn new(count: u32) -> Self {
        Self::from_ring(create_ring(Kind::V1, count))
    }

    fn from_ring(ring: Ring) -> Self {
        let fleet = Self { ring, policy: Policy::default(), log: Arc::default() };
        let log = fleet.log.clone();
        fleet
            .ring
            .on_health_change(move |name, health| log.lock().unwrap().push((name.into(), health)));
        fleet
    }

    fn start_request(&self, key: &str, now: u64) -> compact_ketama::Attempts<&Ring> {
        let mut attempts = self.ring.attempts(key, self.policy);
        attempts.acquire(from_millis(now)).unwrap();
        attempts
    }

    fn list_events(&self) -> Vec<Health> {
        self.log.lock().unwrap().iter().map(|&(_, health)| health).collect()
    }

    fn list_ejected_names(&self) -> Vec<String> {
        let log = self.log.lock().unwrap();
        log.iter()
            .filter(|(_, health)| *health == Health::Ejected)
            .map(|(name, _)| name.clone())
            .collect()
    }

    fn find_owned_keys(&self, name: &str) -> Vec<String> {
        generate_keys(2000).filter(|key| get_owner_name(&self.ring, key) == name).collect()
    }

    fn eject_faulty_node(&self, now: u64) {
        for key in self.find_owned_keys(FAULTY_NODE).iter().take(5) {
            self.start_request(key, now).failed(from_millis(now));
        }
    }
}

#[test]
fn failed_streams_eject_their_node_only_if_streams_succeed_on_other_nodes() {
    for fails_everywhere in [false, true] {
        // Only four nodes have the capability. The others are healthy but ineligible.
        let labelled_nodes = (0..40)
            .map(|number| create_node(number).with_capabilities((number < 4).then_some("video")));
        let fleet = Fleet::from_ring(Ring::new(Kind::V1, labelled_nodes).unwrap());
        let class = fleet.ring.class(&Needs::new(["video"]));
        let mut streams = VecDeque::new();
        for (key, now) in generate_keys(400).zip((0..).map(from_millis)) {
            let mut attempts = class.attempts(&key, Policy::default());
            attempts.acquire(now).unwrap();
            attempts.succeeded(now);
            streams.push_front(attempts.into_lease().unwrap());
            for mut lease in streams.drain(50.min(streams.len())..) {
                if fails_everywhere || lease.node().name() == FAULTY_NODE {
                    lease.failed(now);
                }
            }
        }
        let expected = if fails_everywhere { vec![] } else { vec![FAULTY_NODE] };
        assert_eq!(fleet.list_ejected_names(), expected);
    }
}

#[test]
fn client_disconnects_eject_a_node_only_if_the_clients_waited() {
    for (wait_millis, expected) in [(0, Health::Up), (500, Health::Ejected)] {
        let policy = Policy::default().with_unresponsive_timeout(from_millis(2000)).unwrap();
        let fleet = Fleet { policy, ..Fleet::new(3) };
        let owned_keys = fleet.find_owned_keys(FAULTY_NODE);
        let other_key = &fleet.find_owned_keys("10.0.0.0:80")[0];
        let clients: Vec<_> =
            owned_keys[..20].iter().map(|key| fleet.start_request(key, 0)).collect();
        fleet.start_request(other_key, wait_millis).succeeded(from_millis(wait_millis));
        drop(clients);
        fleet.start_request(&owned_keys[20], 3000).succeeded(from_millis(3000));
        assert_eq!(fleet.ring.node(FAULTY_NODE).unwrap().health(), expected);
    }
}

#[test]
fn slow_requests_and_a_caller_who_never_reports_eject_no_node() {
    for (reports_outcomes, key_count) in [(true, 5000), (false, 5000), (false, 1)] {
        let fleet = Fleet::new(8);
        let mut in_flight = VecDeque::new();
        // Each request takes 30 seconds.
        for (key, now) in generate_keys(key_count).cycle().zip((0..2_500_000).step_by(500)) {
            in_flight.push_front(fleet.start_request(&key, now));
            let completed_requests = in_flight.drain(60.min(in_flight.len())..);
            for mut request in completed_requests {
                if reports_outcomes {
                    request.succeeded(from_millis(now));
                }
            }
        }
        assert_eq!(fleet.list_ejected_names(), [""; 0]);
    }
}

#[test]
fn a_late_success_in_a_report_undoes_no_ejection() {
    let fleet = Fleet::new(3);
    fleet.eject_faulty_node(0);
    let faulty_node = fleet.ring.node(FAULTY_NODE).unwrap();
    fleet.ring.report(Policy::default(), from_millis(10), [(faulty_node, true)]);
    assert_eq!(faulty_node.health(), Health::Ejected);
    fleet.ring.report(Policy::default(), from_millis(1000), [(faulty_node, true)]);
    assert_eq!(faulty_node.health(), Health::Up);
}

#[test]
fn a_trial_passes_when_its_response_completes_and_not_at_its_header() {
    for (final_outcome, expected) in [
        (None, Health::Up),
        (Some(Outcome::Failure), Health::Ejected),
        (Some(Outcome::Cancelled), Health::Ejected),
    ] {
        let fleet = Fleet::new(2);
        fleet.eject_faulty_node(0);
        let mut trial = fleet.start_request(&fleet.find_owned_keys(FAULTY_NODE)[9], 1000);
        trial.succeeded(from_millis(1000));
        let mut lease = trial.into_lease().unwrap();
        assert_eq!(lease.node().name(), FAULTY_NODE);
        assert_eq!(lease.node().health(), Health::Ejected);
        if let Some(outcome) = final_outcome {
            lease.report_outcome(outcome, from_millis(5000));
        }
        drop(lease);
        assert_eq!(fleet.ring.node(FAULTY_NODE).unwrap().health(), expected, "{final_outcome:?}");
    }
}

#[test]
fn a_trial_that_streams_passes_after_the_trial_timeout() {
    let fleet = Fleet::new(2);
    fleet.eject_faulty_node(0);
    let owned_keys = fleet.find_owned_keys(FAULTY_NODE);
    let mut stream = fleet.start_request(&owned_keys[9], 1000);
    stream.succeeded(from_millis(1000));
    assert_ne!(fleet.start_request(&owned_keys[10], 10_999).node().unwrap().name(), FAULTY_NODE);
    assert_eq!(fleet.start_request(&owned_keys[10], 11_000).node().unwrap().name(), FAULTY_NODE);
    assert_eq!(fleet.list_events(), [Health::Ejected, Health::Up]);
}

#[test]
fn a_node_whose_response_bodies_fail_is_ejected_once_and_stays_ejected() {
    let fleet = Fleet::new(4);
    for (key, now) in generate_keys(10_000).zip((0..).step_by(10)) {
        let mut attempts = fleet.start_request(&key, now);
        attempts.succeeded(from_millis(now));
        if attempts.node().unwrap().name() == FAULTY_NODE {
            attempts.failed(from_millis(now));
        }
    }
    assert_eq!(fleet.list_events(), [Health::Ejected]);
}

#[test]
fn healthy_nodes_that_answer_slowly_are_never_ejected() {
    for name in ["LLM, healthy", "LLM, bursts of 8", "30 nodes, all slow 3 s"] {
        let stats = run_scenario::<Ketama>(&find_scenario(name));
        assert!(stats.request_count > 5000, "{name}");
        assert_eq!(stats.max_ejected_count, 0, "{name}");
        assert_eq!(stats.needless_failover_count, 0, "{name}");
    }
}

#[test]
fn nodes_that_refuse_connections_are_ejected_without_a_limit() {
    let stats =
        run_scenario::<Ketama>(&find_scenario("90 of 100 refuse, never retry").with_duration(120));
    assert_eq!(stats.max_ejected_count, 90);
    // Each node fails five requests, then a trial after 1, 2, 4 and 8 seconds, then one every 10.
    assert!(stats.failed_request_count <= 90 * 16, "{}", stats.failed_request_count);
}

#[test]
fn nodes_that_fail_their_probes_stay_ejected_regardless_of_request_outcomes() {
    let fleet = Fleet::new(2);
    for (key, now) in generate_keys(3000).zip((0..).step_by(10)) {
        let outcome = if now < 1000 { Outcome::ConnectFailure } else { Outcome::Failure };
        fleet.start_request(&key, now).report_outcome(outcome, from_millis(now));
        if now > 500 {
            for node in fleet.ring.nodes() {
                node.report_probe(false);
            }
        }
    }
    for key in generate_keys(50) {
        fleet.start_request(&key, 60_000).succeeded(from_millis(60_000));
    }
    assert_eq!(fleet.list_events(), [Health::Ejected; 2]);
}

#[test]
fn attempts_leases_and_reports_eject_after_the_same_failure_count() {
    let count_failures = |report: &dyn Fn(&Fleet, &str)| {
        let fleet = Fleet::new(12);
        // Fail requests on six other nodes first, so that each later failure has less weight.
        for number in 2..8 {
            fleet
                .start_request(&fleet.find_owned_keys(create_node(number).name())[0], 0)
                .failed(from_millis(0));
        }
        for number in 2..8 {
            fleet
                .start_request(&fleet.find_owned_keys(create_node(number).name())[1], 0)
                .failed(from_millis(0));
        }
        let is_up = |_: &&String| fleet.ring.node(FAULTY_NODE).unwrap().health() == Health::Up;
        fleet
            .find_owned_keys(FAULTY_NODE)
            .iter()
            .take_while(is_up)
            .map(|key| report(&fleet, key))
            .count()
    };
    let failure_counts = [
        count_failures(&|fleet, key| fleet.start_request(key, 0).failed(from_millis(0))),
        count_failures(&|fleet, key| {
            fleet.start_request(key, 0).into_lease().unwrap().failed(from_millis(0))
        }),
        count_failures(&|fleet, key| {
            fleet.ring.report(
                fleet.policy,
                from_millis(0),
                [(fleet.ring.owner(key).unwrap(), Outcome::Failure)],
            );
        }),
    ];
    assert_eq!(failure_counts, [10; 3]);
}

#[test]
fn probes_count_consecutively_and_end_only_their_own_ejections() {
    let fleet = Fleet::new(3);
    let faulty_node = fleet.ring.node(FAULTY_NODE).unwrap();
    for (probes, health) in [
        ("--+--+", Health::Up),
        ("---", Health::Ejected),
        ("++-++", Health::Ejected),
        ("+", Health::Up),
    ] {
        for result in probes.chars() {
            faulty_node.report_probe(result == '+');
        }
        assert_eq!(faulty_node.health(), health, "{probes}");
    }

    // The faulty node fails every request, and passes a probe each second.
    for (key, now) in generate_keys(30_000).zip((0..).step_by(10)) {
        let mut attempts = fleet.start_request(&key, now);
        match attempts.node().unwrap().name() {
            FAULTY_NODE => attempts.failed(from_millis(now)),
            _ => attempts.succeeded(from_millis(now)),
        }
        if now % 1000 == 0 {
            faulty_node.report_probe(true);
        }
    }
    assert_eq!(fleet.list_events(), [Health::Ejected, Health::Up, Health::Ejected]);
}

#[test]
fn an_ejection_ends_with_an_event_when_its_node_is_replaced_or_removed() {
    let replacement = Change::replace(create_node(1).with_addr("10.0.0.99:80"));
    for (case, change) in [("replaced", replacement), ("removed", Change::remove(FAULTY_NODE))] {
        let fleet = Fleet::new(3);
        let mut late_request = fleet.start_request(&fleet.find_owned_keys(FAULTY_NODE)[9], 0);
        fleet.eject_faulty_node(0);
        let router = Router::new(fleet.ring.clone());
        router.begin(Kind::Rendezvous, []).unwrap();
        router.update([change]).unwrap();
        late_request.failed(from_millis(0));
        assert_eq!(fleet.list_events(), [Health::Ejected, Health::Up], "{case}");
    }
}

#[test]
fn racing_threads_lose_no_ejection_and_no_return() {
    let fleet = Fleet::new(4);
    let barrier = Barrier::new(4);
    let owned_keys = fleet.find_owned_keys(FAULTY_NODE);
    let run_thread = |thread_index: usize| {
        for now in (0..300).map(|round| 30_000 * round) {
            let keys = owned_keys[2 * thread_index..][..2].iter();
            let mut requests: Vec<_> = keys.map(|key| fleet.start_request(key, now)).collect();
            barrier.wait();
            for request in &mut requests {
                request.failed(from_millis(now));
            }
            barrier.wait();
            fleet
                .start_request(&owned_keys[20 + thread_index], now + 15_000)
                .succeeded(from_millis(now + 15_000));
            barrier.wait();
        }
    };
    std::thread::scope(|scope| {
        for thread_index in 0..4 {
            scope.spawn(move || run_thread(thread_index));
        }
    });
    assert_eq!(fleet.list_events(), [Health::Ejected, Health::Up].repeat(300));
}

#[test]
fn ejected_nodes_are_a_last_resort_in_order_but_a_drain_is_obeyed() {
    let ring = create_ring(Kind::V1, 3);
    let order: Vec<_> = ring.walk("a").collect();
    for node in &order {
        report_probes(node, false);
    }
    order[0].drain();
    let mut attempts = ring.attempts("a", Policy::default());
    let tried_ids = [(); 3].map(|()| attempts.acquire(from_millis(0)).map(Member::id));
    assert_eq!(tried_ids, [Ok(order[1].id()), Ok(order[2].id()), Err(Unavailable::AllTried)]);
    let mut fail_fast_attempts = ring.attempts("a", Policy::default().failing_fast());
    assert_eq!(
        fail_fast_attempts.acquire(from_millis(3_600_000)).err(),
        Some(Unavailable::AllDown)
    );

    report_probes(order[0], true);
    assert_eq!(order[0].health(), Health::Drained);
    order[0].resume();
    assert_eq!(order[0].health(), Health::Up);
}

#[test]
fn replicas_give_an_ejected_node_its_trial_and_a_failed_batch_is_one_failure() {
    let ring = create_ring(Kind::V1, 4);
    let policy = Policy::default();
    let faulty_node = ring.node(FAULTY_NODE).unwrap();
    let healthy_node = &ring.nodes()[0];
    for _ in 0..5 {
        assert_eq!(faulty_node.health(), Health::Up);
        ring.report(
            policy,
            from_millis(0),
            [(faulty_node, false); 50].into_iter().chain([(healthy_node, true)]),
        );
    }
    let count_sets_with_faulty_node = |replica_count, now| {
        let sets = generate_keys(100).map(|key| {
            ring.walk(&key)
                .replicas(replica_count)
                .healthy(policy, from_millis(now))
                .strict()
                .unwrap()
        });
        sets.filter(|set| set.iter().any(|node| node.name() == FAULTY_NODE)).count()
    };
    assert_eq!(count_sets_with_faulty_node(3, 999), 0);
    assert_eq!(count_sets_with_faulty_node(4, 999), 100);
    assert_eq!(count_sets_with_faulty_node(3, 1000), 1);
    ring.report(policy, from_millis(1000), [(faulty_node, true)]);
    for _ in 0..50 {
        ring.report(policy, from_millis(1000), ring.nodes().iter().map(|node| (node, false)));
    }
    assert!(ring.nodes().iter().all(|node| node.health() == Health::Up));
}

#[test]
fn without_failover_a_node_is_ejected_only_if_its_peers_are_healthy_and_is_still_used() {
    for all_fail in [false, true] {
        let fleet = Fleet::new(5);
        for (number, key) in generate_keys(300).enumerate() {
            let mut attempts = fleet.ring.attempts(&key, Policy::default().without_failover());
            let is_faulty = attempts.acquire(from_millis(0)).unwrap().name() == FAULTY_NODE;
            if number > 50 && (is_faulty || all_fail) {
                attempts.failed(from_millis(0))
            } else {
                attempts.succeeded(from_millis(0))
            }
        }
        let expected = if all_fail { vec![] } else { vec![FAULTY_NODE] };
        assert_eq!(fleet.list_ejected_names(), expected);
    }
}
