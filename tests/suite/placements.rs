//! Rendezvous, partitions and jump hash.

use std::num::NonZeroU32;

use compact_ketama::analysis::{Balance, Copies, Diff, moved_copies};
use compact_ketama::{Change, KeyHash, Kind, Needs, Node, Ring, jump_hash};

use crate::model::order::{Model, list_names};
use crate::model::scores::compute_score;
use crate::support::*;

fn list_moved_partitions<'a>(
    old: &'a Ring,
    new: &'a Ring,
    copies: Copies,
) -> impl Iterator<Item = u32> {
    moved_copies(old, new, copies).unwrap().map(|range| range.partition.unwrap())
}

#[test]
fn jump_hash_matches_the_published_test_vectors() {
    for (key, bucket_count, expected_bucket) in [
        (1, 100, 55),
        (2, 100, 62),
        (10_863_919_174_838_991, 11, 6),
        (2_016_238_256_797_177_309, 11, 3),
        (2, 100_001, 80_343),
        (2201, 100_001, 22_152),
        (1, 18, 17),
        (0xdead_beef, 17, 16),
        (0x0ddc_0ffe_ebad_f00d, 15, 2),
        (0x0ddc_0ffe_ebad_f00d, 16, 15),
    ] {
        assert_eq!(jump_hash(key, NonZeroU32::new(bucket_count).unwrap()), expected_bucket);
    }
}

#[test]
fn jump_hash_agrees_with_jumpch() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let key = rng.u64(..);
        let bucket_count = (rng.u32(..) >> rng.u32(..32)).max(1);
        assert_eq!(
            jump_hash(key, NonZeroU32::new(bucket_count).unwrap()),
            jumpch::hash(key, bucket_count)
        );
    }
}

#[test]
fn shares_follow_the_weights() {
    for kind in [Kind::Rendezvous, Kind::Partitions { count: 100_000 }] {
        for weights in [&[1, 2, 3, 10, 24][..], &[u32::MAX, 1 << 31, 1 << 31], &[7, 7]] {
            let ring = Ring::new(kind, create_weighted_nodes(weights)).unwrap();
            let total_weight: f64 = weights.iter().copied().map(f64::from).sum();
            let owners: Vec<_> =
                generate_keys(60_000).map(|key| get_owner_name(&ring, &key)).collect();
            for node in ring.nodes() {
                let share =
                    owners.iter().filter(|&&name| name == node.name()).count() as f64 / 60_000.0;
                assert_near(share, f64::from(node.weight()) / total_weight, 0.008);
            }
        }
    }
}

/// With ten or more nodes, the ring scores only the nodes whose random draw is below a threshold.
#[test]
fn weighted_rendezvous_gives_the_order_of_scoring_every_node() {
    let mut rng = fastrand::Rng::with_seed(5);
    for (node_count, max_weight) in [(10, 3), (40, 100), (300, 2), (25, u32::MAX)] {
        let weights: Vec<_> = (0..node_count).map(|_| rng.u32(1..=max_weight)).collect();
        let ring = Ring::new(Kind::Rendezvous, create_weighted_nodes(&weights)).unwrap();
        for key in generate_keys(1000) {
            let hash = crc32fast::hash(key.as_bytes());
            let mut scored_nodes: Vec<_> = (ring.nodes().iter())
                .map(|node| (compute_score(Kind::Rendezvous, node.node(), hash), node.name()))
                .collect();
            scored_nodes.sort_by(|a, b| a.partial_cmp(b).unwrap());
            let expected: Vec<_> = scored_nodes[..3].iter().map(|&(_, name)| name).collect();
            assert_eq!(get_owner_name(&ring, &key), expected[0]);
            assert_eq!(list_names(ring.walk(&key).take(3)), expected);
        }
    }
}

#[test]
fn reweighting_one_node_moves_keys_only_to_it() {
    for kind in list_all_kinds() {
        let old = create_ring(kind, 10);
        let new = old.update([Change::reweight("10.0.0.4:80", 3)]).unwrap();
        let moved_keys: Vec<_> = generate_keys(5000)
            .filter(|key| get_owner_name(&old, key) != get_owner_name(&new, key))
            .collect();
        assert!(moved_keys.len() > 500);
        assert!(moved_keys.iter().all(|key| get_owner_name(&new, key) == "10.0.0.4:80"));
    }
}

#[test]
fn the_filled_table_equals_scoring_every_node() {
    for (count, weights) in
        [(1000, [1, 1, 1]), (4096, [1, 30, 10_000]), (70_001, [1, 2, 3]), (3, [5, 1, 1])]
    {
        let fleet = create_nodes(40)
            .zip(weights.into_iter().cycle())
            .map(|(node, weight)| node.with_weight(weight));
        let filled_ring = Ring::new(Kind::Partitions { count }, fleet).unwrap();
        // With every partition pinned to one node, the second node of a walk is found by scoring.
        let scored_ring =
            filled_ring.update([Change::add(Node::new("pinned").with_pins(0..count))]).unwrap();
        for key in (0..count).map(|partition| filled_ring.partition_key(partition).unwrap()) {
            assert_eq!(
                list_names(scored_ring.walk(key).take(2)),
                ["pinned", filled_ring.owner(key).unwrap().name()]
            );
        }
    }
}

#[test]
fn partitions_are_more_even_than_plain_rendezvous() {
    for (node_count, count) in [(8, 1024), (32, 1024), (120, 1024), (32, 1100)] {
        let measure_variance = |fleet| {
            let nodes = (0..node_count).map(|number| Node::new(format!("{fleet}-{number}")));
            Balance::of(&Ring::new(Kind::Partitions { count }, nodes).unwrap()).unwrap().cv.powi(2)
        };
        let fleet_count = 4000 / node_count;
        let mean_variance =
            (0..fleet_count).map(measure_variance).sum::<f64>() / f64::from(fleet_count);
        // Independent draws make each node's count binomial.
        let binomial_variance = f64::from(node_count - 1) / f64::from(count);
        assert!(
            (mean_variance / binomial_variance).sqrt() <= 0.75,
            "{node_count} nodes: {}",
            (mean_variance / binomial_variance).sqrt()
        );
    }
}

#[test]
fn partitions_cover_the_hashes_in_order() {
    let ring = create_ring(Kind::Partitions { count: 1000 }, 2);
    for partition in 1..1000 {
        let first_key = ring.partition_key(partition).unwrap();
        assert_eq!(
            [ring.partition(KeyHash::from_crc32(first_key.0 - 1)), ring.partition(first_key)],
            [Some(partition - 1), Some(partition)]
        );
    }
    assert_eq!(ring.partition(KeyHash::from_crc32(u32::MAX)), Some(999));
    assert_eq!(ring.partition_key(1000), None);
    assert_eq!(create_ring(Kind::V1, 2).partition("a"), None);
}

#[test]
fn a_pin_moves_one_partition_and_is_ignored_if_its_node_is_ineligible() {
    let unpinned_ring = Ring::new(
        Kind::Partitions { count: 64 },
        create_nodes(5).map(|node| node.with_capabilities(["eu"])),
    )
    .unwrap();
    let key = unpinned_ring.partition_key(17).unwrap();
    let mut order = list_names(unpinned_ring.walk(key));
    let pinned_ring =
        unpinned_ring.update([Change::replace(Node::new(order[4]).with_pins([17]))]).unwrap();
    assert_eq!(list_names(pinned_ring.class(&Needs::new(["eu"])).walk(key)), order[..4]);
    order.rotate_right(1);
    assert_eq!(list_names(pinned_ring.walk(key)), order);
    assert_eq!(
        Vec::from_iter(list_moved_partitions(&unpinned_ring, &pinned_ring, Copies::new(3))),
        [17]
    );
    assert_eq!(Diff::between(&unpinned_ring, &pinned_ring).unwrap().moved, 1.0 / 64.0);
    assert_ne!(unpinned_ring.fingerprint(), pinned_ring.fingerprint());
}

#[test]
fn moved_partitions_are_those_that_a_new_node_has_a_copy_of() {
    let kind = Kind::Partitions { count: 300 };
    let old = create_ring(kind, 8);
    let new = create_ring(kind, 9);
    for copy_count in [1, 3] {
        let has_copy = |&partition: &u32| {
            list_names(new.walk(new.partition_key(partition).unwrap()).take(copy_count))
                .contains(&"10.0.0.8:80")
        };
        assert!(
            list_moved_partitions(&old, &new, Copies::new(copy_count))
                .eq((0..300).filter(has_copy))
        );
    }
    let resized_ring = create_ring(Kind::Partitions { count: 301 }, 8);
    assert!(
        moved_copies(&old, &resized_ring, Copies::ONE)
            .unwrap()
            .all(|range| range.partition.is_none())
    );
}

#[test]
fn shortlists_stored_or_computed_give_the_order_of_scoring_every_node() {
    for (count, key_count) in [(500, 60), (65_536, 2), (65_537, 3), (1 << 17, 2)] {
        let weights = [1, 1, 2, 50].into_iter().cycle();
        let fleet = create_nodes(70).zip(weights).map(|(node, weight)| node.with_weight(weight));
        let kind = Kind::Partitions { count };
        let ring = Ring::new(kind, fleet.clone()).unwrap();
        let model = Model::new(kind, fleet);
        for key in generate_keys(key_count).map(KeyHash::of) {
            assert_eq!(list_names(ring.walk(key)), model.list_names(key), "{count}");
        }
    }
}
