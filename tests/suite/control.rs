//! A router's control state, through restarts and from a flag service.

use std::sync::Arc;

use compact_ketama::{
    BuildError, Change, ControlState, Dial, Kind, MigrationError, Node, Percent, Policy, Ring,
    Router, Sites,
};

use crate::support::*;

/// Simulates a restart of `router`. The first returned router receives `list` and then the control
/// state, and the second receives them in the opposite order.
fn restart_router(router: &Router, list: &[Node]) -> [Router; 2] {
    let routers = [(); 2].map(|()| Router::new(create_ring(Kind::V1, 0)));
    routers[0].set_nodes(list.to_vec()).unwrap();
    for restarted_router in &routers {
        restarted_router.apply_control_state(router.export_control_state()).unwrap();
    }
    routers[1].set_nodes(list.to_vec()).unwrap();
    routers
}

#[test]
fn a_router_that_restarts_after_a_rollback_agrees_with_one_that_did_not() {
    let router = Router::new(create_ring(Kind::V1, 10));
    router.begin(Kind::V1, [Change::add(create_node(10))]).unwrap();
    let list: Vec<_> = create_nodes(11).collect();
    router.set_nodes(list.clone()).unwrap();
    router.roll_back().unwrap();
    for restarted_router in restart_router(&router, &list) {
        assert_eq!(restarted_router.snapshot().fingerprint(), router.snapshot().fingerprint());
        let get_owner = |router: &Router, key| router.route(key).owner().unwrap().name().to_owned();
        assert!((0..2000).all(|key| get_owner(&restarted_router, key) == get_owner(&router, key)));
    }
}

#[test]
fn fill_sources_do_not_depend_on_earlier_percentages() {
    let router = Router::new(create_ring(Kind::V1, 8));
    router.begin(Kind::Rendezvous, []).unwrap();
    for percent in [to_percent(50.0), Percent::ZERO] {
        router.set_percent(percent).unwrap();
    }
    let list_sources = |router: &Router| -> Vec<_> {
        let find_source = |key: String| {
            let mut attempts = router.route(&key).attempts(Policy::default());
            attempts.acquire(from_millis(0)).unwrap();
            attempts.peer().map(|peer| peer.name().to_owned())
        };
        generate_keys(2000).map(find_source).collect()
    };
    let sources = list_sources(&router);
    assert_near(sources.iter().flatten().count() as f64 / 2000.0, 7.0 / 8.0, 0.03);
    for restarted_router in restart_router(&router, &Vec::from_iter(create_nodes(8))) {
        assert_eq!(list_sources(&restarted_router), sources);
    }
}

#[test]
fn one_call_adds_a_site_at_its_own_percentage() {
    let router = Arc::new(Router::at_site(create_ring(Kind::V1, 2), "lhr"));
    router.begin(Kind::Rendezvous, []).unwrap();
    let dial = Dial::new(to_percent(50.0)).with_sites(Sites::only(["ams"]));
    router.set_dial(dial.clone()).unwrap();
    let error = router.set_site_percent("lhr", Some(to_percent(5.0))).unwrap_err();
    assert!(matches!(error, MigrationError::ExcludedSite(_)));
    assert!(error.to_string().contains("\"lhr\""));

    let (sender, published_percents) = std::sync::mpsc::channel();
    let observed_router = router.clone();
    let listener: Arc<dyn Fn() + Send + Sync> =
        Arc::new(move || sender.send(observed_router.snapshot().percent_here()).unwrap());
    router.on_change(Arc::downgrade(&listener));
    let dial =
        dial.with_sites(Sites::only(["ams", "lhr"])).with_site_percent("lhr", to_percent(5.0));
    router.set_dial(dial.unwrap()).unwrap();
    assert_eq!(Vec::from_iter(published_percents.try_iter()), [to_percent(5.0)]);
}

#[test]
fn a_dial_applies_while_discovery_lists_an_invalid_entry() {
    let router = Router::new(create_ring(Kind::V1, 0));
    assert_eq!(router.set_nodes(create_weighted_nodes(&[1, 0, 1])).unwrap().faults.len(), 1);
    for percent in [to_percent(30.0), Percent::ZERO] {
        let state =
            ControlState::new(Kind::V1).with_migration(Kind::Rendezvous, Dial::new(percent), []);
        assert!(router.apply_control_state(state).unwrap().dial_changed);
        assert_eq!(router.snapshot().percent_here(), percent);
    }
}

#[test]
fn the_removal_guard_refuses_an_empty_or_truncated_list_but_not_a_planned_removal() {
    let router = Router::new(create_ring(Kind::V1, 10)).with_removal_guard();
    for node_count in [0, 5] {
        let error = router.set_nodes(create_nodes(node_count)).unwrap_err();
        assert!(matches!(error, BuildError::MassRemoval { .. }), "{error}");
        assert_eq!(router.snapshot().current().nodes().len(), 10);
    }
    router.set_nodes(create_nodes(9)).unwrap();
    router.update((5..9).map(|number| Change::drain(create_node(number).name()))).unwrap();
    assert_eq!(router.set_nodes(create_nodes(5)).unwrap().removed.len(), 4);
}

#[test]
fn a_state_applies_atomically_and_an_equal_state_publishes_nothing() {
    let router = Router::new(create_ring(Kind::V1, 4));
    let state = ControlState::new(Kind::V1).with_changes([Change::drain(create_node(0).name())]);
    router.apply_control_state(state.clone()).unwrap();
    let snapshot = router.snapshot();

    let staged_changes = [Change::reweight(create_node(1).name(), 0)];
    let invalid_state = ControlState::new(Kind::Rendezvous).with_migration(
        Kind::V1,
        Dial::default(),
        staged_changes,
    );
    assert!(matches!(
        router.apply_control_state(invalid_state),
        Err(BuildError::ZeroWeight { .. })
    ));
    assert_eq!(router.export_control_state(), state);
    assert!(router.apply_control_state(state).unwrap().is_empty());
    assert!(router.set_nodes(create_nodes(4)).unwrap().is_empty());
    assert!(Arc::ptr_eq(&snapshot, &router.snapshot()));
}

#[test]
fn no_list_changes_a_state_that_was_built_in_code() {
    let changes =
        [Change::remove(create_node(3).name()), Change::reweight(create_node(0).name(), 5)];
    let state = ControlState::new(Kind::V1).with_changes(changes);
    let router = Router::new(create_ring(Kind::V1, 0));
    router.apply_control_state(state.clone()).unwrap();
    for weights in [&[1, 1, 1, 1][..], &[5, 1, 1], &[], &[2, 1, 1, 1]] {
        router.set_nodes(create_weighted_nodes(weights)).unwrap();
        assert_eq!(router.export_control_state(), state);
    }
    assert_eq!(
        Vec::from_iter(router.snapshot().current().nodes().iter().map(|node| node.weight())),
        [5, 1, 1]
    );
}

#[test]
fn an_operators_drain_persists_after_a_list_that_drops_the_node() {
    let router = Router::new(create_ring(Kind::V1, 2));
    router.update([Change::drain(create_node(1).name())]).unwrap();
    for count in [1, 2] {
        router.set_nodes(create_nodes(count)).unwrap();
    }
    assert!(router.snapshot().current().nodes()[1].is_drained());
}

#[test]
fn an_added_node_waits_for_its_payload_and_a_removed_one_releases_it() {
    let payload = Arc::new(7);
    let router = Router::new(Ring::new(Kind::V1, []).unwrap());
    let state = ControlState::new(Kind::V1).with_changes([Change::add(Node::new("a"))]);
    let applied = router.apply_control_state(state).unwrap();
    assert_eq!(applied.faults, [BuildError::MissingPayload { node: "a".into() }]);
    router.set_nodes([Node::new("a").with_payload(payload.clone())]).unwrap();
    assert_eq!(router.route("/").owner().unwrap().payload(), &payload);
    router.update([Change::remove("a")]).unwrap();
    assert_eq!(Arc::strong_count(&payload), 1);
}

#[test]
fn a_staged_payload_persists_across_other_changes_and_is_committed() {
    let router = Router::new(Ring::new(Kind::V1, [create_node(0).with_payload("old")]).unwrap());
    router.begin(Kind::V1, [Change::replace(create_node(0).with_payload("new"))]).unwrap();
    router.update([Change::add(create_node(1).with_payload("other"))]).unwrap();
    let list_payloads =
        || Vec::from_iter(router.snapshot().rings().map(|(_, ring)| *ring.nodes()[0].payload()));
    assert_eq!(list_payloads(), ["old", "new"]);
    router.set_percent(Percent::FULL).unwrap();
    router.commit().unwrap();
    assert_eq!(list_payloads(), ["new"]);
}

#[cfg(feature = "serde")]
#[test]
fn the_manuals_state_parses_and_an_invalid_state_names_its_error() {
    let manual = include_str!("../../docs/control.md");
    let text = manual.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    let state: ControlState = toml::from_str(text).unwrap();
    assert_eq!(toml::from_str(&toml::to_string(&state).unwrap()), Ok(state.clone()));
    let router = Router::new(Ring::new(Kind::V1, ["a", "b", "c", "d"].map(Node::new)).unwrap());
    router.apply_control_state(state).unwrap();
    let describe_node = |node: &compact_ketama::Member| {
        format!("{}:{}:{}", node.name(), node.weight(), node.is_drained())
    };
    let rings: Vec<Vec<_>> = router
        .snapshot()
        .rings()
        .map(|(_, ring)| ring.nodes().iter().map(describe_node).collect())
        .collect();
    assert_eq!(rings, [&["a:1:true", "b:1:false"][..], &["a:1:true", "b:3:false", "c:1:false"]]);

    for (text, cause) in [
        ("version = 2\nring = {}", "version must be 1, got 2"),
        ("ring = {}", "missing field `version`"),
        ("version = 1\nring = {}\nnodes.a.set.wieght = 2", "unknown field `wieght`"),
        ("version = 1\nring = {}\nnodes.a.stage = 'joining'", "there is no migration"),
        (
            "version = 1\nring = {}\nmigration = { sites = [], site_percent.ams = 5 }",
            "\"ams\" is not in `sites`",
        ),
    ] {
        let error = toml::from_str::<ControlState>(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
