//! Explanations, status, events and metrics.

use std::sync::mpsc::channel;

use compact_ketama::{
    Change, EjectionCause, Health, Kind, Needs, Node, Outcome, Policy, Ring, Router, Side,
};

use crate::support::*;

fn report_five_outcomes(router: &Router, name: &str, outcome: Outcome, now: u64) {
    let snapshot = router.snapshot();
    let node = snapshot.current().node(name).unwrap();
    for _ in 0..5 {
        snapshot.current().report(Policy::default(), from_millis(now), [(node, outcome)]);
    }
}

#[test]
fn an_explanation_names_each_skipped_node_and_claims_no_trial() {
    let router = Router::new(create_ring(Kind::V1, 4));
    let order: Vec<_> = router.route("/").walk().map(|member| member.node().clone()).collect();
    let [drained_name, full_name, ejected_name, healthy_name] =
        [0, 1, 2, 3].map(|index| order[index].name());
    router
        .update([
            Change::drain(drained_name),
            Change::replace(order[1].clone().with_max_in_flight(0)),
        ])
        .unwrap();
    report_five_outcomes(&router, ejected_name, Outcome::ConnectFailure, 0);

    let route = router.route("/");
    assert_eq!(
        route.explain_selection(Policy::default(), from_millis(500)).to_string(),
        format!(
            "{healthy_name:?}; skipped {drained_name:?} (drained), {full_name:?} (full), \
             {ejected_name:?} (ejected)"
        )
    );
    for _ in 0..3 {
        let selected_node =
            route.explain_selection(Policy::default(), from_millis(1000)).selected.unwrap();
        assert_eq!(selected_node.name(), ejected_name);
        assert_eq!(selected_node.in_flight(), 0);
    }
    assert_eq!(
        route.attempts(Policy::default()).acquire(from_millis(1000)).unwrap().name(),
        ejected_name
    );
}

#[test]
fn events_and_the_status_carry_the_cause_and_time_of_each_ejection() {
    let router = Router::new(create_ring(Kind::V1, 8));
    let (sender, events) = channel();
    for sender in [sender.clone(), sender] {
        router.on_health_change(move |event| sender.send(event.cause).unwrap());
    }
    let policy = Policy::default().with_unresponsive_timeout(from_millis(2000)).unwrap();
    let start_request = |now| {
        let mut attempts =
            router.route("/").attempts(policy).with_preferred_node(create_node(2).name());
        attempts.acquire(from_millis(now)).unwrap();
        attempts
    };
    let _hung_requests = [0; 5].map(start_request);
    report_five_outcomes(&router, create_node(0).name(), Outcome::Failure, 1000);
    report_five_outcomes(&router, create_node(1).name(), Outcome::ConnectFailure, 2000);
    drop(start_request(3000));
    report_probes(&router.snapshot().current().nodes()[3], false);

    use EjectionCause::{ConnectFailures, Failures, Probes, Unresponsive};
    let expected =
        [(Failures, 1000), (ConnectFailures, 2000), (Unresponsive, 3000), (Probes, 3000)];
    assert!(events.try_iter().eq(expected.iter().flat_map(|&(cause, _)| [Some(cause); 2])));
    let status = router.get_status(policy, from_millis(60_000));
    let ejections = status.nodes.iter().filter_map(|node| node.ejection);
    assert!(
        ejections
            .map(|ejection| (ejection.cause, ejection.ejected_at))
            .eq(expected.map(|(cause, now)| (cause, from_millis(now))))
    );
    assert_eq!(status.nodes[2].in_flight, 5);
}

#[test]
fn the_time_of_an_ejection_stays_right_for_months() {
    const DAY_MILLIS: u64 = 24 * 60 * 60 * 1000;
    let router = Router::new(create_ring(Kind::V1, 2));
    report_five_outcomes(&router, create_node(0).name(), Outcome::ConnectFailure, 60 * DAY_MILLIS);
    for day in [61, 90, 400] {
        let status = router.get_status(Policy::default(), from_millis(day * DAY_MILLIS));
        assert_eq!(status.nodes[0].ejection.unwrap().ejected_at, from_millis(60 * DAY_MILLIS));
    }
}

#[test]
fn the_status_has_each_node_once_with_its_rings_and_warmth() {
    let router = Router::at_site(create_ring(Kind::V1, 2), "ams");
    router
        .begin(
            Kind::Rendezvous,
            [Change::remove(create_node(0).name()), Change::add(create_node(2))],
        )
        .unwrap();
    router.set_percent(to_percent(100.0)).unwrap();
    let policy = Policy::default().with_warm_up(from_millis(1000)).unwrap();
    router.route("/").attempts(policy).acquire(from_millis(0)).unwrap();

    let status = router.get_status(policy, from_millis(250));
    let nodes: Vec<_> =
        status.nodes.iter().map(|node| (&node.sides[..], node.warmth, node.health)).collect();
    let both_sides = [Side::Current, Side::Next];
    assert_eq!(
        nodes,
        [
            (&both_sides[..1], 1.0, Health::Up),
            (&both_sides[..], 1.0, Health::Up),
            (&both_sides[1..], 0.25, Health::Up)
        ]
    );
    #[cfg(feature = "serde")]
    {
        let json = serde_json::to_value(&status).unwrap();
        assert_eq!(json["fingerprint"], router.snapshot().fingerprint().to_string());
        assert_eq!(json["dial"]["percent"], 100.0);
        assert_eq!(json["nodes"][0]["health"], "up");
        assert_eq!(json["rings"][1]["scheme"]["kind"], "rendezvous");
        assert_eq!(json["rings"][1]["route_count"], 1);
    }
}

#[cfg(feature = "prometheus")]
#[test]
fn a_nodes_name_stays_one_label_value() {
    let router = Router::new(Ring::new(Kind::V1, [Node::new("a\"} 1\nevil")]).unwrap());
    report_probes(&router.snapshot().current().nodes()[0], false);
    let page = router.get_status(Policy::default(), from_millis(0)).to_prometheus();
    assert!(
        page.contains(r#"ketama_node_ejected{cause="probes",node="a\"} 1\nevil"} 1"#),
        "{page}"
    );
    assert!(page.lines().all(|line| line.starts_with("ketama_") || line.starts_with('#')));
}

#[test]
fn needs_print_their_names_and_a_mistyped_one_is_named() {
    let needs = Needs::new(["SSD", "eu"]).with_tiers([Needs::new(["asm"]), Needs::NONE]);
    assert_eq!(format!("{needs:?}"), r#"Needs(["eu", "ssd"] in the tiers [["asm"], []])"#);
    let node = Node::new("a").with_capabilities(["ams", "eu", "ssd"]);
    let snapshot = Router::new(Ring::new(Kind::V1, [node]).unwrap()).snapshot();
    assert!(snapshot.check_needs(&needs).unwrap_err().to_string().contains(r#"capability "asm""#));
    assert_eq!(snapshot.check_needs(&Needs::new(["eu"])), Ok(()));
}

#[cfg(feature = "serde")]
#[test]
fn a_policy_round_trips() {
    let text = "failover = false\nfail_fast = true\nexact_load_factor = 1.001\nwarm_up = '30s'\n\
        candidate_count = 3\nejection_after = 7\nbackoff = ['5ms', '1m']\ntrial_timeout = '3s'\n\
        unresponsive_timeout = '2s'";
    let custom_policy: Policy = toml::from_str(text).unwrap();
    assert_eq!(custom_policy.candidate_count(), 3);
    assert_eq!(custom_policy.backoff(), (from_millis(5), from_millis(60_000)));
    for policy in
        [custom_policy, Policy::default(), Policy::default().with_load_factor(1.25).unwrap()]
    {
        assert_eq!(toml::from_str(&toml::to_string(&policy).unwrap()), Ok(policy));
    }
}
