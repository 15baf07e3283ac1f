//! Routes captured from libmemcached, twemproxy and spymemcached.

use compact_ketama::analysis::{Balance, Diff};
use compact_ketama::config::Fleet;
use compact_ketama::{Change, Kind, MemcachedClient, Needs, Ring};
use serde_json::{Value, json};

use crate::model::order::list_names;
use crate::support::*;

const TWEMPROXY: Kind = Kind::Memcached { client: MemcachedClient::Twemproxy };

#[test]
fn every_captured_route_matches() {
    let directory =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/memcached-routes"));
    let paths = directory.unwrap().map(|entry| entry.unwrap().path());
    let mut checked_count = 0;
    for path in paths.filter(|path| path.extension().unwrap() == "json") {
        let file: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let settings = &file["settings"];
        let servers = &file["servers"];
        let ring = json!({
            "kind": "memcached",
            "client": settings["client"],
            "key_hash": settings["hash"],
            "hash_tag": settings["hash_tag"],
        });
        let fleet: Fleet =
            serde_json::from_value(json!({ "ring": ring, "nodes": servers })).unwrap();
        let router = fleet.router::<String>(None).unwrap();
        let tied_keys = settings["tied_keys"].as_array().cloned().unwrap_or_default();
        for (key, server_index) in file["routes"].as_object().unwrap() {
            // Clients other than twemproxy break a tie by the order of their server lists.
            let may_lose_tie = tied_keys.contains(&json!(key)) && settings["client"] != "twemproxy";
            let route = router.route(key);
            let addr = &servers[server_index.as_u64().unwrap() as usize]["addr"];
            let candidate_count = if may_lose_tie { 2 } else { 1 };
            let mut candidates = route.walk().take(candidate_count);
            assert!(candidates.any(|node| addr == node.payload()), "{path:?}: {key:?}");
            checked_count += 1;
        }
        let snapshot = router.snapshot();
        assert!(tied_keys.is_empty() || Balance::of(snapshot.current()).unwrap().tied_share > 0.0);
    }
    // There are 9 capture files, of 300 routes each.
    assert_eq!(checked_count, 9 * 300);
}

#[test]
fn a_change_moves_keys_between_other_nodes_and_an_update_equals_a_fresh_build() {
    let old = create_ring(TWEMPROXY, 26);
    let new = old.update([Change::remove(create_node(25).name())]).unwrap();
    assert_eq!(Diff::between(&new, &create_ring(TWEMPROXY, 25)).unwrap().moved, 0.0);
    let diff = Diff::between(&old, &new).unwrap();
    let removed_node_share =
        diff.nodes.iter().find(|node| node.name == "10.0.0.25:80").unwrap().lost;
    assert_near(diff.moved - removed_node_share, 0.024, 0.01);
}

#[test]
fn a_node_with_no_points_is_named_and_gets_no_keys() {
    let ring = Ring::new(TWEMPROXY, create_weighted_nodes(&[1000, 1])).unwrap();
    assert_eq!(Balance::of(&ring).unwrap().without_points, ["10.0.0.1:80"]);
    assert_eq!(list_names(ring.walk("a")), ["10.0.0.0:80"]);
}

#[test]
fn a_class_walks_the_whole_ring_and_skips_ineligible_nodes() {
    let labelled_nodes =
        (0..40).map(|number| create_node(number).with_capabilities([(number % 13).to_string()]));
    let ring = Ring::new(TWEMPROXY, labelled_nodes).unwrap();
    for key in generate_keys(200) {
        let filtered_walk = ring.walk(&key).filter(|node| node.capabilities().eq(["3"]));
        assert_eq!(
            list_names(ring.class(&Needs::new(["3"])).walk(&key)),
            list_names(filtered_walk)
        );
    }
}
