//! Replica placement when there are more replicas than zones.

use std::time::Duration;

use compact_ketama::{Change, Kind, Node, Policy, Ring, Spread};

use crate::model::order::list_names;
use crate::support::*;

#[test]
fn five_copies_over_three_zones_are_even_and_only_an_added_node_gains_any() {
    let create_zoned_node = |number: u32| create_node(number).with_zone((number % 3).to_string());
    for kind in list_all_kinds() {
        let original_ring = Ring::new(kind, (0..12).map(create_zoned_node)).unwrap();
        let added_nodes = [create_zoned_node(12), create_node(13).with_zone("new")];
        let grown_rings =
            added_nodes.clone().map(|node| original_ring.update([Change::add(node)]).unwrap());
        for key in generate_keys(1000) {
            let select_replicas = |ring| {
                Ring::walk(ring, &key).replicas(5).spread(Spread::EvenZones).strict().unwrap()
            };
            let old_replicas = select_replicas(&original_ring);
            let count_in_zone =
                |zone| old_replicas.iter().filter(|node| node.zone() == Some(zone)).count();
            assert!(["0", "1", "2"].map(count_in_zone).iter().all(|count| (1..=2).contains(count)));
            for (grown_ring, added_node) in grown_rings.iter().zip(&added_nodes) {
                let old_names = list_names(old_replicas.iter().copied());
                assert!(select_replicas(grown_ring).iter().all(|node| {
                    old_names.contains(&node.name()) || node.name() == added_node.name()
                }));
            }
        }
    }
}

#[test]
fn ejected_nodes_that_complete_a_replica_set_are_spread_evenly_over_zones() {
    let nodes =
        (0..9).map(|number| Node::new(format!("n{number}")).with_zone((number / 3).to_string()));
    let ring = Ring::new(Kind::V1, nodes).unwrap();
    for node in &ring.nodes()[3..] {
        report_probes(node, false);
    }
    for key in generate_keys(200) {
        let replicas = ring.walk(&key).replicas(5).spread(Spread::EvenZones);
        let copies = replicas.healthy(Policy::default(), Duration::ZERO).strict().unwrap();
        let count_in_zone = |zone| copies.iter().filter(|node| node.zone() == Some(zone)).count();
        assert_eq!(["0", "1", "2"].map(count_in_zone), [3, 1, 1]);
    }
}
