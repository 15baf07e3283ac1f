//! A node's state through changes of membership, and the events that announce its health.

use std::sync::{Arc, Barrier, Mutex};

use compact_ketama::{Change, Health, Kind, Node, Outcome, Policy, Ring, Router, Unavailable};

use crate::support::*;

fn record_events(ring: &Ring) -> Arc<Mutex<Vec<Health>>> {
    let events = Arc::<Mutex<Vec<_>>>::default();
    let sink = events.clone();
    ring.on_health_change(move |_, health| sink.lock().unwrap().push(health));
    events
}

fn get_health(router: &Router, name: &str) -> Health {
    router.snapshot().current().node(name).unwrap().health()
}

fn send_request(router: &Router, now: u64) {
    router.route("/").attempts(Policy::default()).acquire(from_millis(now)).unwrap();
}

#[test]
fn a_cap_holds_when_its_node_is_missing_from_a_list_or_changes_address_and_back() {
    let capped_node = Node::new("a").with_addr("10.0.0.1:80").with_max_in_flight(4);
    for interim_nodes in [vec![], vec![capped_node.clone().with_addr("10.0.0.2:80")]] {
        let router = Router::new(Ring::new(Kind::V1, [capped_node.clone()]).unwrap());
        let open_stream = |now| {
            let mut attempts = router.route("/").attempts(Policy::default());
            attempts.acquire(from_millis(now))?;
            Ok(attempts.into_lease().unwrap())
        };
        let _streams = [0; 4].map(|now| open_stream(now).unwrap());
        router.set_nodes(interim_nodes).unwrap();
        // In-flight requests keep the node's state alive, however long the node is absent.
        drop([0, 3_600_000].map(open_stream));
        router.set_nodes([capped_node.clone()]).unwrap();
        assert_eq!(open_stream(3_600_000).err(), Some(Unavailable::Overloaded));
    }
}

#[test]
fn a_node_keeps_its_ejection_drain_and_warmth_for_five_minutes() {
    let policy = Policy::default().with_warm_up(from_millis(60_000)).unwrap();
    for (absence_millis, is_remembered) in [(290_000, true), (310_000, false)] {
        let router = Router::new(create_ring(Kind::V1, 4));
        let events = record_events(router.snapshot().current());
        report_probes(&router.snapshot().current().nodes()[1], false);
        router.snapshot().current().nodes()[2].drain();
        router.set_nodes(create_nodes(1)).unwrap();
        // The absence is timed from the first request after the removal, however late that is.
        let now = 3_600_000 + absence_millis;
        for now in [3_600_000, now] {
            send_request(&router, now);
        }
        router.set_nodes(create_nodes(4)).unwrap();

        let health = [1, 2].map(|number| get_health(&router, create_node(number).name()));
        let is_on_last_node = |key: &String| {
            router.route(key).attempts(policy).acquire(from_millis(now)).unwrap().name()
                == create_node(3).name()
        };
        assert_eq!(generate_keys(200).any(|key| is_on_last_node(&key)), is_remembered);
        if is_remembered {
            assert_eq!(health, [Health::Ejected, Health::Drained]);
            assert_eq!(*events.lock().unwrap(), [Health::Ejected, Health::Up, Health::Ejected]);
        } else {
            assert_eq!(health, [Health::Up; 2]);
        }
    }
}

#[test]
fn memory_is_bounded_under_endless_churn_with_or_without_requests() {
    for has_requests in [false, true] {
        let router = Router::new(create_ring(Kind::Rendezvous, 50));
        let replace_all_nodes = |rounds: std::ops::Range<u32>| {
            for round in rounds {
                router.set_nodes((50 * round..50 * round + 50).map(create_node)).unwrap();
                if has_requests {
                    send_request(&router, round.into());
                }
            }
        };
        replace_all_nodes(1..100);
        let growth_bytes =
            allocation_counter::measure(|| replace_all_nodes(100..400)).bytes_current;
        assert!(growth_bytes < 10_000, "{growth_bytes} bytes");
    }
}

#[test]
fn an_update_whose_result_is_dropped_has_no_effect() {
    let ring = create_ring(Kind::V1, 3);
    let events = record_events(&ring);
    let order: Vec<_> = ring.walk("/").collect();
    report_probes(order[2], false);
    let readdressed_node = order[2].node().clone().with_addr("10.9.9.9:80");
    drop(
        ring.update([Change::reweight(order[0].name(), 9), Change::replace(readdressed_node)])
            .unwrap(),
    );

    let mut attempts = ring.attempts("/", Policy::default());
    attempts.acquire(from_millis(0)).unwrap();
    assert!(attempts.peer().is_none(), "the owner counts as new");
    assert_eq!(*events.lock().unwrap(), [Health::Ejected]);
    report_probes(order[2], true);
    assert_eq!(*events.lock().unwrap(), [Health::Ejected, Health::Up]);
}

#[test]
fn is_drained_shows_either_kind_of_drain_and_a_local_one_changes_no_route() {
    let ring = create_ring(Kind::V1, 2);
    let fingerprint = ring.fingerprint();
    let member = ring.owner("/").unwrap();
    member.drain();
    assert!(member.is_drained());
    assert_eq!(ring.fingerprint(), fingerprint);
    assert_eq!(ring.owner("/").unwrap().id(), member.id());
    member.resume();
    assert!(!member.is_drained());
    assert!(
        ring.update([Change::drain(member.name())])
            .unwrap()
            .node(member.name())
            .unwrap()
            .is_drained()
    );
}

#[test]
fn listeners_may_update_the_router() {
    let router = Arc::new(Router::new(create_ring(Kind::V1, 3)));
    let weak_router = Arc::downgrade(&router);
    router.snapshot().current().on_health_change(move |name, health| {
        let change = match health {
            Health::Ejected => Change::remove(name),
            _ => Change::add(Node::new(format!("replacement of {name}"))),
        };
        weak_router.upgrade().unwrap().update([change]).unwrap();
    });
    let weak_router = Arc::downgrade(&router);
    let on_change: Arc<dyn Fn() + Send + Sync> = Arc::new(move || {
        let router = weak_router.upgrade().unwrap();
        if router.snapshot().current().node("spare").is_none() {
            router.update([Change::add(Node::new("spare"))]).unwrap();
        }
    });
    router.on_change(Arc::downgrade(&on_change));

    report_probes(&router.snapshot().current().nodes()[0], false);
    let snapshot = router.snapshot();
    let names = crate::model::order::list_names(snapshot.current().nodes());
    assert_eq!(names, ["10.0.0.1:80", "10.0.0.2:80", "replacement of 10.0.0.0:80", "spare"]);
}

#[test]
fn events_from_six_threads_alternate_and_end_with_the_latest_state() {
    let ring = create_ring(Kind::V1, 1);
    let events = record_events(&ring);
    let policy = Policy::default().with_ejection_after(2).unwrap();
    let report_outcomes = || {
        for round in 0..30_000 {
            let mut attempts = ring.attempts("/", policy);
            attempts.acquire(from_millis(round)).unwrap();
            let outcome = if round % 4 == 0 { Outcome::Success } else { Outcome::ConnectFailure };
            attempts.report_outcome(outcome, from_millis(round));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(report_outcomes);
        }
    });
    let events = events.lock().unwrap();
    assert!(events.len() > 100);
    assert!(events.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(events.last(), Some(&ring.nodes()[0].health()));
}

#[test]
fn only_one_of_two_racing_replica_selections_claims_a_trial() {
    let ring = create_ring(Kind::V1, 3);
    let policy = Policy::default();
    let owner = ring.owner("/").unwrap();
    for _ in 0..5 {
        ring.report(policy, from_millis(0), [(owner, false)]);
    }
    // Both threads have seen that the trial is due before either claims it.
    let barrier = Barrier::new(2);
    let choose_replica = || {
        let wait_at_owner = |node: &compact_ketama::Member| {
            if node.id() == owner.id() {
                barrier.wait();
            }
            true
        };
        let replicas = ring.walk("/").replicas(1).healthy(policy, from_millis(1000));
        replicas.among(&wait_at_owner).strict().unwrap()[0].id()
    };
    let chosen_ids = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(choose_replica)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(chosen_ids.iter().filter(|&&id| id == owner.id()).count(), 1);
}

#[test]
fn an_empty_ring_of_any_kind_has_no_replicas() {
    for kind in list_all_kinds() {
        assert!(create_ring(kind, 0).walk("/1").replicas(1).best_effort().is_empty(), "{kind}");
    }
}
