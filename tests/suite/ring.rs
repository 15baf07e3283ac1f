//! The ring's search, walk and updates, at sizes and edge cases that random scenarios miss.

use compact_ketama::{Change, KeyHash, Kind, Node, Ring};

use crate::model::order::{Model, list_names};
use crate::support::*;

/// Asserts that each point's node owns both ends of its range: the hash after the previous point,
/// and the point itself.
fn assert_matches_model(ring: &Ring) {
    let model = Model::new(ring.kind(), ring.nodes().iter().map(|member| member.node().clone()));
    let find_owner_name = |hash| ring.owner(KeyHash::from_crc32(hash)).unwrap().name();
    let mut previous_hash = model.points.last().unwrap().hash;
    for tied_points in model.points.chunk_by(|a, b| a.hash == b.hash) {
        let winner = tied_points[0];
        assert_eq!(
            [find_owner_name(previous_hash.wrapping_add(1)), find_owner_name(winner.hash)],
            [ring.nodes()[winner.node_index].name(); 2]
        );
        previous_hash = winner.hash;
    }
}

#[test]
fn every_point_of_a_large_ring_is_found_before_and_after_a_merge() {
    for kind in [get_v2_kind(160), get_compact_kind(160)] {
        let ring = Ring::new(kind, create_nodes(75).map(|node| node.with_weight(100))).unwrap();
        let kept_nodes = create_nodes(75).filter(|node| node.name() != "10.0.0.7:80");
        let added_node = Node::new("9.0.0.0:1").with_weight(3);
        let (merged_ring, table_action) =
            rebuild_ring(&ring, kept_nodes.map(|node| node.with_weight(100)).chain([added_node]));
        assert_eq!(table_action, "merged");
        assert_matches_model(&merged_ring);
    }
}

#[cfg(feature = "v3")]
#[test]
fn v3_merges_across_every_width_and_slot_size() {
    // One heavy node has 3-byte points in few slots. Adding light nodes widens the node index.
    let mut ring = Ring::new(get_compact_kind(1), create_weighted_nodes(&[40_000])).unwrap();
    let mut point_sizes = Vec::new();
    let node_counts = [2, 3, 4, 5, 9, 17, 33, 65, 1025, 8193, 16_385, 32_769];
    for node_count in node_counts.into_iter().chain(node_counts.into_iter().rev().skip(1)) {
        let table_action;
        (ring, table_action) = rebuild_ring(
            &ring,
            create_weighted_nodes(&[40_000]).chain((1..node_count).map(create_node)),
        );
        assert_eq!(table_action, "merged");
        assert_matches_model(&ring);
        let plan =
            compact_ketama::analysis::Plan::new(ring.nodes().iter().map(|node| node.weight()));
        point_sizes.push(
            plan.unwrap().memory_bytes(ring.kind()).unwrap() / u64::from(40_000 + node_count - 1),
        );
    }
    assert!([3, 4].iter().all(|bytes| point_sizes.contains(bytes)), "{point_sizes:?}");
    assert_matches_model(&create_ring(get_compact_kind(1), 65_537));
}

#[test]
fn long_runs_of_ties_keep_their_order_through_a_merge() {
    // These spellings of one socket all have the same points, which leaves most slots empty.
    let format_socket_name = |case_mask: u32| {
        let apply_case = |(bit, letter): (u32, char)| {
            if case_mask >> bit & 1 == 1 { letter.to_ascii_uppercase() } else { letter }
        };
        (0..).zip("unix".chars()).map(apply_case).collect::<String>() + ":a"
    };
    let scoped_nodes =
        (1..40).map(|scope| Node::from_addr(format!("[fe80::1%{scope}]:80").parse().unwrap()));
    let fleet: Vec<_> =
        (0..16).map(format_socket_name).map(Node::new).chain(scoped_nodes).collect();
    for kind in [Kind::V1, get_v2_kind(160), get_compact_kind(160), get_compact_kind(3000)] {
        let ring = Ring::new(kind, fleet[1..].to_vec()).unwrap().with_nodes(fleet.clone()).unwrap();
        let model = Model::new(kind, fleet.clone());
        assert_matches_model(&ring);
        assert!(
            generate_keys(20)
                .map(KeyHash::of)
                .all(|key| list_names(ring.walk(key)) == model.list_names(key))
        );
    }
}

#[test]
fn a_batch_lookup_matches_single_lookups() {
    let keys: Vec<_> = generate_keys(333).collect();
    for kind in list_all_kinds() {
        let create_labelled_node = |number: u32| {
            create_node(number).with_weight(600).with_capabilities([(number % 3).to_string()])
        };
        let ring = Ring::new(kind, (0..9).map(create_labelled_node))
            .unwrap()
            .update([Change::drain("10.0.0.3:80")])
            .unwrap();
        for needs in [&[][..], &["0"], &["unknown"]].map(compact_ketama::Needs::new) {
            let class = ring.class(&needs);
            let get_id = compact_ketama::Member::id;
            let single_lookup_ids = keys.iter().map(|key| class.owner(key).map(get_id));
            assert!(class.owner_of_each(&keys).map(|node| node.map(get_id)).eq(single_lookup_ids));
        }
    }
}

#[test]
fn a_ring_grown_and_shrunk_node_by_node_matches_the_model() {
    let mut ring = create_ring(get_compact_kind(37), 0);
    let order = (0..40).map(|number| number * 7 % 40);
    let removals = order.clone().skip(1).map(|number| Change::remove(create_node(number).name()));
    for change in order.map(create_node).map(Change::add).chain(removals) {
        ring = ring.update([change]).unwrap();
        assert_matches_model(&ring);
    }
}

#[test]
fn replacing_most_of_a_fleet_rebuilds_the_table() {
    let ring = create_ring(Kind::V1, 20);
    assert_eq!(rebuild_ring(&ring, (4..24).map(create_node)).1, "merged");
    assert_eq!(rebuild_ring(&ring, (10..30).map(create_node)).1, "built");
}

#[test]
fn a_node_that_leaves_only_loses_keys_and_one_that_joins_only_gains_keys() {
    for kind in list_all_kinds() {
        let full_ring = Ring::new(kind, create_weighted_nodes(&[1, 2, 3])).unwrap();
        for removed_node in full_ring.nodes() {
            let reduced_ring = full_ring.update([Change::remove(removed_node.name())]).unwrap();
            for key in generate_keys(2000) {
                assert_eq!(
                    get_owner_name(&full_ring, &key) != get_owner_name(&reduced_ring, &key),
                    get_owner_name(&full_ring, &key) == removed_node.name()
                );
            }
        }
    }
}

#[test]
fn the_lower_address_wins_a_tie_and_the_other_is_next_in_the_walk() {
    let [winner, loser] = ["10.0.0.217:80", "10.0.0.230:80"];
    for kind in [Kind::V1, get_compact_kind(160)] {
        for order in [[winner, loser, "10.0.0.1:80"], ["10.0.0.1:80", loser, winner]] {
            let ring = Ring::new(kind, order.map(Node::new)).unwrap();
            for key in [KeyHash::of("key-263"), KeyHash::from_crc32(4_218_070_947)] {
                assert_eq!(list_names(ring.walk(key).take(2)), [winner, loser]);
            }
            assert_eq!(
                get_owner_name(&ring.update([Change::remove(winner)]).unwrap(), "key-263"),
                loser
            );
        }
    }
}

#[test]
fn the_empty_key_is_hashed_like_any_other() {
    let expected = Model::new(Kind::V1, create_nodes(8));
    assert_eq!(
        list_names(create_ring(Kind::V1, 8).walk("")),
        expected.list_names(KeyHash::from_crc32(0))
    );
}

#[test]
fn an_empty_ring_owns_nothing() {
    for kind in list_all_kinds() {
        let ring = create_ring(kind, 0);
        assert!(ring.owner("a").is_none());
        assert!(ring.walk("a").next().is_none());
    }
}

#[test]
fn a_walk_finds_light_nodes_among_heavy_ones() {
    for weights in [&[100, 1, 1][..], &[3000, 1, 2, 1, 3000], &[900, 9, 9, 9, 9, 9, 9, 9]] {
        let ring = Ring::new(get_compact_kind(1), create_weighted_nodes(weights)).unwrap();
        let model = Model::new(get_compact_kind(1), create_weighted_nodes(weights));
        for key in generate_keys(30).map(KeyHash::of) {
            assert_eq!(list_names(ring.walk(key)), model.list_names(key));
        }
    }
}

#[test]
fn a_long_walk_gives_every_node_once() {
    for kind in list_all_kinds() {
        let ring = create_ring(kind, 300);
        let mut walked_names = list_names(ring.walk("a"));
        assert_eq!(
            walked_names[40],
            get_owner_name(
                &ring.update(walked_names[..40].iter().copied().map(Change::remove)).unwrap(),
                "a"
            )
        );
        walked_names.sort_unstable();
        assert_eq!(walked_names.len(), 300);
        assert!(walked_names.is_sorted_by(|a, b| a < b));
    }
}

#[test]
fn hash_tags_follow_redis_cluster() {
    for (key, hashed_part) in [
        ("{user1000}.following", "user1000"),
        ("foo{}{bar}", "foo{}{bar}"),
        ("foo{{bar}}zap", "{bar"),
        ("foo{bar}{zap}", "bar"),
        ("}a{", "}a{"),
        ("", ""),
    ] {
        assert_eq!(KeyHash::of_tag(key), KeyHash::of(hashed_part), "{key}");
    }
}
