//! Node lists from service discovery, in every phase of a migration.

use std::sync::Arc;

use compact_ketama::{Change, Health, Kind, Node, Percent, Ring, Router};

use crate::support::*;

/// Parses a list such as "a b:5 c:drained", where a suffix is a weight or the drained flag.
fn parse_nodes(text: &str) -> Vec<Node> {
    let parse_node = |word: &str| match word.split_once(':') {
        Some((name, "drained")) => Node::new(name).with_drained(true),
        Some((name, weight)) => Node::new(name).with_weight(weight.parse().unwrap()),
        None => Node::new(word),
    };
    text.split_whitespace().map(parse_node).collect()
}

fn create_router_with_staged_change(change: Change) -> Router {
    let router = Router::new(Ring::new(Kind::V1, parse_nodes("a b")).unwrap());
    router.begin(Kind::V1, [change]).unwrap();
    router
}

fn complete_migration(router: &Router) {
    router.set_percent(Percent::FULL).unwrap();
    router.commit().unwrap();
}

/// For each step, applies the node list and asserts the nodes of each of the router's rings.
#[track_caller]
fn assert_rings_after_lists(router: &Router, steps: &[(&str, &[&str])]) {
    for &(node_list, expected) in steps {
        router.set_nodes(parse_nodes(node_list)).unwrap();
        let list_ring_nodes =
            |(_, ring): (_, &Ring)| ring.nodes().iter().map(|node| node.node().clone()).collect();
        let rings: Vec<Vec<_>> = router.snapshot().rings().map(list_ring_nodes).collect();
        assert_eq!(
            rings,
            Vec::from_iter(expected.iter().map(|ring| parse_nodes(ring))),
            "after {node_list:?}"
        );
    }
}

fn join_kept_out_names(router: &Router) -> String {
    router.snapshot().kept_out().collect()
}

#[test]
fn a_staged_join_has_no_keys_at_0_percent_whatever_is_listed() {
    let router = create_router_with_staged_change(Change::add(Node::new("c")));
    let rings = &["a b", "a b c"][..];
    assert_rings_after_lists(
        &router,
        &[("a b", rings), ("a b c", rings), ("a b", rings), ("a b c", rings)],
    );
    assert!(generate_keys(500).all(|key| router.route(&key).owner().unwrap().name() != "c"));
}

#[test]
fn a_rolled_back_join_stays_out_until_it_is_added_or_dropped() {
    let router = create_router_with_staged_change(Change::add(Node::new("c")));
    router.roll_back().unwrap();
    assert_rings_after_lists(&router, &[("a b c", &["a b"]), ("a c:2", &["a"])]);
    assert_eq!(join_kept_out_names(&router), "c");
    router.update([Change::add(Node::new("c"))]).unwrap();
    assert_rings_after_lists(&router, &[("a c", &["a c"])]);
    assert_eq!(join_kept_out_names(&router), "");
}

#[test]
fn a_committed_removal_stays_out_until_discovery_drops_it() {
    let router = create_router_with_staged_change(Change::remove("b"));
    assert_rings_after_lists(&router, &[("a", &["a", "a"]), ("a b", &["a b", "a"])]);
    complete_migration(&router);
    assert_rings_after_lists(&router, &[("a b", &["a"]), ("a b", &["a"]), ("a", &["a"])]);
    assert_eq!(join_kept_out_names(&router), "");
    assert_rings_after_lists(&router, &[("a b", &["a b"])]);
}

#[test]
fn a_committed_join_stays_in_until_it_has_been_listed_and_dropped() {
    let router = create_router_with_staged_change(Change::add(Node::new("c").with_weight(3)));
    complete_migration(&router);
    assert_rings_after_lists(
        &router,
        &[("a b", &["a b c:3"]), ("a b c", &["a b c:3"]), ("a b", &["a b"])],
    );
}

#[test]
fn a_staged_weight_follows_the_dial_and_persists_across_stale_lists() {
    let router = create_router_with_staged_change(Change::reweight("b", 5));
    let rings = &["a b", "a b:5"][..];
    assert_rings_after_lists(
        &router,
        &[("a b:5", rings), ("a", &["a", "a"]), ("a b:5", rings), ("a b", rings)],
    );
    complete_migration(&router);
    // Once discovery lists the committed weight, later lists control the weight again.
    assert_rings_after_lists(
        &router,
        &[("a b", &["a b:5"]), ("a b:5", &["a b:5"]), ("a b", &["a b"])],
    );

    let router = create_router_with_staged_change(Change::reweight("b", 5));
    router.roll_back().unwrap();
    assert_rings_after_lists(
        &router,
        &[("a b:5", &["a b"]), ("a b:5", &["a b"]), ("a b:2", &["a b:2"])],
    );
}

#[test]
fn an_operators_drain_persists_across_lists_and_discoverys_own_does_not() {
    let router = Router::new(Ring::new(Kind::V1, parse_nodes("a b")).unwrap());
    assert_rings_after_lists(&router, &[("a:drained b", &["a:drained b"]), ("a b", &["a b"])]);
    router.update([Change::drain("b")]).unwrap();
    assert_rings_after_lists(&router, &[("a b", &["a b:drained"]), ("a:2 b", &["a:2 b:drained"])]);
    router.update([Change::resume("b")]).unwrap();
    assert_rings_after_lists(&router, &[("a b", &["a b"])]);
}

#[test]
fn a_list_reports_what_changed_and_a_bad_one_changes_nothing() {
    let router = Router::new(Ring::new(Kind::V1, parse_nodes("a b c")).unwrap());
    let applied = router.set_nodes(parse_nodes("a b:2 d")).unwrap();
    assert_eq!([applied.added, applied.removed, applied.changed], [["d"], ["c"], ["b"]]);
    let before = router.snapshot();
    assert!(router.set_nodes(parse_nodes("d b:2 a")).unwrap().is_empty());
    assert!(router.set_nodes(parse_nodes("a a b:2 d")).unwrap().is_empty());
    assert!(router.set_nodes(parse_nodes("a:800000 b:800000 d:800000")).is_err());
    assert!(Arc::ptr_eq(&before, &router.snapshot()));
}

#[test]
fn node_state_resets_when_the_address_changes() {
    let router = Router::new(Ring::new(Kind::V1, []).unwrap());
    let apply_and_get_state = |node: Node, payload| {
        router.set_nodes([node.with_payload(payload)]).unwrap();
        let snapshot = router.snapshot();
        let node = &snapshot.current().nodes()[0];
        let state = (*node.payload(), node.health());
        report_probes(node, false);
        state
    };
    let create_node_at = |addr| Node::new("a").with_addr(addr);
    assert_eq!(apply_and_get_state(create_node_at("x"), 1), (1, Health::Up));
    assert_eq!(apply_and_get_state(create_node_at("x").with_weight(2), 2), (1, Health::Ejected));
    assert_eq!(apply_and_get_state(create_node_at("y"), 3), (3, Health::Up));
    // For a node with no address, only a changed payload shows that the backend changed.
    assert_eq!(apply_and_get_state(Node::new("a"), 4), (4, Health::Up));
    assert_eq!(apply_and_get_state(Node::new("a"), 4), (4, Health::Ejected));
    assert_eq!(apply_and_get_state(Node::new("a"), 5), (5, Health::Up));
}

#[test]
fn no_payload_is_created_for_a_node_that_is_kept_out() {
    let router = create_router_with_staged_change(Change::add(Node::new("c")));
    router.roll_back().unwrap();
    for _ in 0..2 {
        router
            .set_nodes_with(parse_nodes("a b c"), |node, _| {
                panic!("unexpected payload creation for {node:?}")
            })
            .unwrap();
    }
    assert_eq!(join_kept_out_names(&router), "c");
}

#[test]
fn one_invalid_entry_is_named_and_the_rest_of_the_list_applies() {
    let create_labelled_node =
        |number: u32| create_node(number).with_capabilities([number.to_string()]);
    for kind in list_all_kinds() {
        let has_points = kind.point_multiple().is_some();
        let mut cases = vec![
            (create_labelled_node(5).with_weight(0), "10.0.0.5:80\" has weight 0", 63),
            (Node::new(""), "empty name", 63),
            (create_labelled_node(7).with_weight(2), "duplicate node name \"10.0.0.7:80", 63),
            (create_node(0).with_capabilities(["0", "a", "b"]), "capability \"b\" of node", 64),
        ];
        if has_points {
            cases.push((create_node(99).with_weight(u32::MAX), "10.0.0.99:80", 63));
        }
        if kind.partitions().is_some() {
            cases.push((create_node(99).with_pins([9999]), "pins partition", 64));
        }
        for (invalid_node, cause, expected_count) in cases {
            let router = Router::new(Ring::new(kind, (1..=64).map(create_labelled_node)).unwrap());
            let valid_nodes = (1..64).map(create_labelled_node).map(|node| match node.name() {
                "10.0.0.1:80" => node.with_capabilities(["0"]),
                _ => node,
            });
            let applied = router.set_nodes([invalid_node].into_iter().chain(valid_nodes)).unwrap();
            assert_eq!(applied.removed, ["10.0.0.64:80"]);
            assert_eq!(applied.faults.len(), 1);
            assert!(applied.faults[0].to_string().contains(cause), "{}", applied.faults[0]);
            assert_eq!(router.snapshot().current().nodes().len(), expected_count, "{cause}");
        }
    }
}

#[test]
fn a_serving_node_leaves_at_weight_0_and_keeps_its_weight_if_the_new_one_is_too_large() {
    let router = Router::new(create_ring(Kind::V1, 3));
    let applied = router.set_nodes(create_weighted_nodes(&[0, u32::MAX, 2])).unwrap();
    assert_eq!(applied.faults.len(), 2);
    assert_eq!(
        Vec::from_iter(router.snapshot().current().nodes().iter().map(|node| node.weight())),
        [1, 2]
    );
}

#[test]
fn with_no_discovery_the_names_kept_out_are_bounded() {
    let create_pod = |number: u32| Node::new(format!("pod-{number}"));
    let router = Router::new(Ring::new(Kind::V1, [create_pod(0)]).unwrap());
    for number in 0..500 {
        let swap = [Change::remove(create_pod(number).name()), Change::add(create_pod(number + 1))];
        router.begin(Kind::V1, swap).unwrap();
        router.set_percent(Percent::FULL).unwrap();
        router.commit().unwrap();
        let snapshot = router.snapshot();
        assert!(snapshot.kept_out().len() <= 64);
        assert!(snapshot.kept_out().any(|name| name == create_pod(number).name()));
    }
}
