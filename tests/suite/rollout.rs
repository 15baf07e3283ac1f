//! Which keys a migration moves, and when.

use std::collections::HashSet;

use compact_ketama::{Change, Kind, MigrationError, Percent, Router, Side, Sites};

use crate::model::order::list_names;
use crate::support::*;

fn create_migrating_router(kind: Kind) -> Router {
    let router = Router::at_site(create_ring(kind, 8), "ams");
    router.begin(kind, (8..12).map(create_node).map(Change::add)).unwrap();
    router
}

fn find_moved_keys(router: &Router, percent: f64) -> HashSet<String> {
    router.set_percent(to_percent(percent)).unwrap();
    generate_keys(40_000).filter(|key| router.route(key).side() == Side::Next).collect()
}

#[test]
fn five_percent_comes_evenly_from_all_nodes() {
    for kind in list_all_kinds() {
        let router = create_migrating_router(kind);
        let current_ring = create_ring(kind, 8);
        let moved_keys = find_moved_keys(&router, 5.0);
        for node in current_ring.nodes() {
            let is_owned = |key: &String| get_owner_name(&current_ring, key) == node.name();
            let owned_keys: HashSet<_> = generate_keys(40_000).filter(is_owned).collect();
            let moved_count = owned_keys.intersection(&moved_keys).count();
            assert_near(moved_count as f64 / owned_keys.len() as f64, 0.05, 0.012);
        }
    }
}

#[test]
fn the_set_of_moved_keys_is_monotonic_in_the_percentage() {
    let router = create_migrating_router(Kind::V1);
    let moved_at_ten_percent = find_moved_keys(&router, 10.0);
    assert!(moved_at_ten_percent.is_subset(&find_moved_keys(&router, 20.0)));
    router.update([Change::remove("10.0.0.3:80")]).unwrap();
    assert_eq!(find_moved_keys(&router, 10.0), moved_at_ten_percent);
    assert_eq!(find_moved_keys(&router, 0.0).len(), 0);
    assert_eq!(find_moved_keys(&router, 100.0).len(), 40_000);
}

#[test]
fn a_commit_needs_all_of_this_sites_keys() {
    let router = create_migrating_router(Kind::V1);
    router.set_percent(to_percent(99.99)).unwrap();
    let error = router.commit().unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot commit with 99.99% of this site's keys on the next ring; a commit requires 100%"
    );
    router.set_percent(Percent::FULL).unwrap();
    router.set_sites(Sites::only(["lhr"])).unwrap();
    assert_eq!(router.commit(), Err(MigrationError::Incomplete { percent_here: Percent::ZERO }));
    assert_eq!(router.begin(Kind::V1, []), Err(MigrationError::AlreadyMigrating));
    router.set_sites(Sites::EVERYWHERE).unwrap();
    router.commit().unwrap();
    assert_eq!(router.snapshot().current().nodes().len(), 12);
}

#[test]
fn a_purge_at_100_percent_reaches_the_owner_that_a_rollback_returns_to() {
    let router = create_migrating_router(Kind::V1);
    router.set_percent(Percent::FULL).unwrap();
    let purge_routes: Vec<_> = generate_keys(500).map(|key| router.route(&key).detach()).collect();
    router.roll_back().unwrap();
    for (key, route) in generate_keys(500).zip(purge_routes) {
        assert_eq!(list_names(route.owners())[0], router.route(&key).owner().unwrap().name());
    }
}

#[test]
fn an_update_in_mid_migration_merges_both_rings() {
    let router = Router::new(create_ring(Kind::V1, 20));
    router.begin(get_compact_kind(16), [Change::remove("10.0.0.1:80")]).unwrap();
    let applied = router.set_nodes(create_nodes(20).chain([create_node(99)])).unwrap();
    assert_eq!(applied.to_string(), "nodes added: 1 (tables merged)");
}

#[test]
fn set_nodes_keeps_staged_changes_and_applies_new_payloads() {
    let router = Router::new(
        compact_ketama::Ring::new(Kind::V1, [create_node(0).with_payload("old")]).unwrap(),
    );
    router.begin(Kind::V1, [Change::reweight("10.0.0.0:80", 5)]).unwrap();
    let apply_listed_weight = |weight| {
        router.set_nodes([create_node(0).with_weight(weight).with_payload("new")]).unwrap();
        let describe_only_node = |(_, ring): (_, &compact_ketama::Ring<_>)| {
            (ring.nodes()[0].weight(), *ring.nodes()[0].payload())
        };
        router.snapshot().rings().map(describe_only_node).collect::<Vec<_>>()
    };
    assert_eq!(apply_listed_weight(1), [(1, "new"), (5, "new")]);
    assert_eq!(apply_listed_weight(2), [(2, "new"), (5, "new")]);
}

#[test]
fn a_snapshot_routes_many_keys_as_the_router_did() {
    let router = create_migrating_router(get_compact_kind(160));
    router.set_percent(to_percent(40.0)).unwrap();
    let keys: Vec<_> = generate_keys(300).collect();
    let expected: Vec<_> = keys.iter().map(|key| router.route(key).owner().unwrap().id()).collect();
    let snapshot = router.snapshot();
    router.roll_back().unwrap();
    assert!(snapshot.owner_of_each(&keys).map(|node| node.unwrap().id()).eq(expected.clone()));
    assert!(keys.iter().map(|key| snapshot.route(key).owner().unwrap().id()).eq(expected.clone()));
    // A node has the same ID in both rings, so grouping keys by ID gives one group per node.
    assert_eq!(HashSet::<_>::from_iter(expected).len(), 12);
}
