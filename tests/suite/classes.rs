//! Routing within a class: the nodes that have the capabilities that a request needs.

use compact_ketama::{BuildError, Change, Kind, Needs, Node, Ring, Router};

use crate::model::order::list_names;
use crate::support::*;

#[test]
fn every_class_of_a_large_ring_routes_like_a_dedicated_ring() {
    // Each pair is a capability and the interval between the nodes that have it. Some capabilities
    // get a dedicated ring, one exceeds the memory budget, and one is too common to get one.
    let capabilities =
        [("one", 200), ("few", 20), ("some", 7), ("third", 3), ("half", 2), ("all", 1)];
    let labelled_nodes = (0..200).map(|number| {
        let node_capabilities = capabilities.iter().filter(|(_, interval)| number % interval == 0);
        create_node(number)
            .with_weight(1 + number % 9)
            .with_capabilities(node_capabilities.map(|(name, _)| name))
    });
    let ring = Ring::new(get_compact_kind(160), labelled_nodes.clone()).unwrap();
    // Bit i selects `capabilities[i]`. This covers every third mask, and each capability alone.
    for class_mask in (0..64).step_by(3).chain([1, 2, 4, 8, 16, 32]) {
        let needed_names: Vec<_> = (0..6)
            .filter(|bit| class_mask >> bit & 1 == 1)
            .map(|bit| capabilities[bit].0)
            .collect();
        let is_eligible = |node: &Node| {
            needed_names
                .iter()
                .all(|name| node.capabilities().any(|capability| capability == *name))
        };
        let dedicated_ring =
            Ring::new(get_compact_kind(160), labelled_nodes.clone().filter(is_eligible)).unwrap();
        let class = ring.class(&Needs::new(&needed_names));
        for key in generate_keys(200) {
            assert_eq!(class.owner(&key).unwrap().name(), get_owner_name(&dedicated_ring, &key));
            assert_eq!(
                list_names(class.walk(&key).take(6)),
                list_names(dedicated_ring.walk(&key).take(6))
            );
        }
    }
}

#[test]
fn dedicated_rings_stay_within_the_memory_budget() {
    let create_fleet = || create_nodes(100).map(|node| node.with_weight(50));
    let unlabelled_ring = Ring::new(get_v2_kind(160), create_fleet()).unwrap();
    let measure_memory_ratio = |class_count: u32, nodes_per_class: u32| {
        let labelled_nodes = (0..).zip(create_fleet()).map(|(number, node): (u32, _)| {
            let node_capabilities =
                (0..class_count).filter(|class| (number + class) % 100 < nodes_per_class);
            node.with_capabilities(node_capabilities.map(|class| class.to_string()))
        });
        let (ring, table_action) = rebuild_ring(&unlabelled_ring, labelled_nodes);
        assert_eq!(table_action, "reused");
        ring.memory_usage() as f64 / unlabelled_ring.memory_usage() as f64
    };
    assert_near(measure_memory_ratio(5, 70), 1.0, 0.01);
    assert_near(measure_memory_ratio(1, 10), 1.1, 0.01);
    assert_near(measure_memory_ratio(64, 2), 1.17, 0.02);
}

#[test]
fn a_small_ring_builds_a_dedicated_ring_for_up_to_60_percent_of_its_nodes() {
    let measure_bytes = |labelled_count: u32| {
        let label_node = |(number, node): (u32, Node)| {
            node.with_capabilities((number < labelled_count).then_some("eu"))
        };
        Ring::new(Kind::V1, (0..).zip(create_nodes(100)).map(label_node)).unwrap().memory_usage()
    };
    let dedicated_ring_bytes = 60 * V1_BYTES_PER_NODE;
    assert!(measure_bytes(60) > measure_bytes(0) + dedicated_ring_bytes);
    assert!(measure_bytes(61) < measure_bytes(0) + dedicated_ring_bytes / 10);
}

#[test]
fn a_ring_has_64_capabilities_and_a_request_may_need_them_all() {
    let generate_labels = |count| (0..count).map(|number| format!("c{number}"));
    let ring = Ring::new(
        Kind::V1,
        [
            create_node(0).with_capabilities(generate_labels(63)),
            create_node(1).with_capabilities(generate_labels(64)),
        ],
    )
    .unwrap();
    assert_eq!(list_names(ring.class(&Needs::new(generate_labels(64))).walk("a")), ["10.0.0.1:80"]);
    assert!(ring.class(&Needs::new(generate_labels(65))).owner("a").is_none());
    assert_eq!(ring.class(&Needs::default()).nodes().count(), 2);
    let result = ring.update([Change::relabel("10.0.0.1:80", generate_labels(65))]);
    assert!(matches!(result, Err(BuildError::TooManyCapabilities { limit: 64, .. })));
}

#[test]
fn needs_match_after_capabilities_are_added_and_removed() {
    let router = Router::new(create_ring(Kind::V1, 4));
    let eu_needs = Needs::new(["eu"]);
    let list_eligible_names = || list_names(router.route_needing("a", &eu_needs).walk()).join(" ");
    assert_eq!(list_eligible_names(), "");
    for round in 0..100 {
        let transient_label = format!("build-{round}");
        let name = create_node(round % 4).name().to_owned();
        router.update([Change::relabel(&name, [" EU ", &transient_label])]).unwrap();
        assert_eq!(list_eligible_names(), name);
        router.update([Change::relabel(&name, [&transient_label])]).unwrap();
        assert_eq!(list_eligible_names(), "");
    }
}

#[cfg(feature = "v2")]
#[test]
fn one_eligible_node_with_one_point_is_found_from_every_position() {
    let heavy_nodes = [("a", "x"), ("b", "y")]
        .map(|(name, capability)| Node::new(name).with_weight(500).with_capabilities([capability]));
    let nodes = heavy_nodes.into_iter().chain([Node::new("light").with_capabilities(["x", "y"])]);
    let ring = Ring::new(get_compact_kind(1), nodes.clone()).unwrap();
    let now = std::time::Duration::ZERO;
    for point in crate::model::order::Model::new(get_compact_kind(1), nodes).points {
        let key = compact_ketama::KeyHash::from_crc32(point.hash);
        assert_eq!(ring.class(&Needs::new(["x", "y"])).owner(key).unwrap().name(), "light");
        let mut attempts = ring.attempts(key, Default::default());
        assert_eq!(attempts.acquire_if(now, |node| node.weight() == 1).unwrap().name(), "light");
    }
}

#[test]
fn the_intersection_of_two_common_capabilities_routes_like_a_dedicated_ring() {
    let heavy_nodes = create_nodes(40)
        .zip(["x", "y"].into_iter().cycle())
        .map(|(node, capability)| node.with_weight(300).with_capabilities([capability]));
    let light_capabilities = [&["x", "y"][..], &["x", "y", "z"], &["x", "y"]];
    let light_nodes = (100..)
        .zip(light_capabilities)
        .map(|(number, capabilities)| create_node(number).with_capabilities(capabilities));
    let ring =
        Ring::new(get_compact_kind(100), heavy_nodes.clone().chain(light_nodes.clone())).unwrap();
    let dedicated_ring = Ring::new(get_compact_kind(100), light_nodes).unwrap();
    let needs_both = Needs::new(["x", "y"]);
    for key in generate_keys(300) {
        assert_eq!(
            ring.class(&needs_both).owner(&key).unwrap().name(),
            get_owner_name(&dedicated_ring, &key)
        );
    }
    assert!(ring.with_nodes(heavy_nodes).unwrap().class(&needs_both).owner("a").is_none());
}
