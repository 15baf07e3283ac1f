//! Balance, diff and plan, against published figures and counted keys.

use compact_ketama::analysis::{Balance, Copies, Diff, Plan, moved_copies};
use compact_ketama::{KeyHash, Kind, Node, Ring};

use crate::support::*;

fn average_over_fleets(
    fleet_count: u32,
    measure: impl Fn(&dyn Fn(u32) -> Vec<Node>) -> f64,
) -> f64 {
    let measure_fleet = |fleet| {
        measure(&|node_count| {
            (0..node_count).map(|number| Node::new(format!("f{fleet}-{number}"))).collect()
        })
    };
    (0..fleet_count).map(measure_fleet).sum::<f64>() / f64::from(fleet_count)
}

#[test]
fn a_hundred_nodes_have_99_percent_imbalance_at_one_point_and_8_at_160() {
    let plan = Plan::new([1; 100]).unwrap();
    for (multiple, published_cv, tolerance) in [(1, 0.99, 0.1), (160, 0.08, 0.004)] {
        assert_near(plan.forecast(multiple).unwrap().cv, published_cv, 0.002);
        if cfg!(feature = "v2") || multiple == 160 {
            let measure_cv = |seed| {
                let mut rng = fastrand::Rng::with_seed(seed);
                let ring = Ring::new(
                    get_compact_kind(multiple),
                    (0..100).map(|_| Node::new(rng.u64(..).to_string())),
                );
                Balance::of(&ring.unwrap()).unwrap().cv
            };
            assert_near((0..30).map(measure_cv).sum::<f64>() / 30.0, published_cv, tolerance);
        }
    }
}

#[test]
fn a_ninth_node_moves_11_percent_where_modulo_moves_89() {
    let hashes: Vec<_> = generate_keys(10_000).map(KeyHash::of).collect();
    let measure_moved_share = |is_moved: &dyn Fn(KeyHash) -> bool| {
        hashes.iter().filter(|&&key| is_moved(key)).count() as f64 / 10_000.0
    };
    assert_near(measure_moved_share(&|key| key.0 % 8 != key.0 % 9), 0.89, 0.01);
    let moved_share = average_over_fleets(10, |create_fleet| {
        let [old, new] = [8, 9].map(|count| Ring::new(Kind::V1, create_fleet(count)).unwrap());
        let diff = Diff::between(&old, &new).unwrap();
        assert_near(diff.least, 1.0 / 9.0, 1e-12);
        assert_near(
            measure_moved_share(&|key| {
                old.owner(key).unwrap().name() != new.owner(key).unwrap().name()
            }),
            diff.moved,
            0.012,
        );
        diff.moved
    });
    assert_near(moved_share, 0.11, 0.01);
}

#[test]
fn a_diff_between_any_two_kinds_agrees_with_counted_keys_and_with_the_balances() {
    let kinds = [get_compact_kind(400), Kind::Rendezvous, Kind::Partitions { count: 10_000 }];
    let old_rings = kinds.map(|kind| Ring::new(kind, create_weighted_nodes(&[9, 18, 27])).unwrap());
    let new_rings =
        kinds.map(|kind| Ring::new(kind, create_weighted_nodes(&[9, 18, 9, 18])).unwrap());
    for (old, new) in
        [(0, 0), (0, 2), (1, 0), (1, 1)].map(|(old, new)| (&old_rings[old], &new_rings[new]))
    {
        let diff = Diff::between(old, new).unwrap();
        let moved_count = generate_keys(30_000)
            .filter(|key| get_owner_name(old, key) != get_owner_name(new, key))
            .count();
        assert_near(diff.moved, moved_count as f64 / 30_000.0, 0.012);
        assert_near(diff.least, 1.0 / 3.0, 1e-12);
        let is_sampled = old.kind() == Kind::Rendezvous;
        assert_eq!(diff.sampling.is_some(), is_sampled);
        assert_eq!(moved_copies(old, new, Copies::ONE).is_err(), is_sampled);
        if !is_sampled {
            let [before, after] = [old, new].map(|ring| Balance::of(ring).unwrap().nodes);
            for (index, node) in diff.nodes.iter().enumerate() {
                let before = before.get(index).map_or(0.0, |node| node.share);
                assert_eq!(before + node.gained - node.lost, after[index].share);
            }
        }
    }
}

#[test]
fn sampling_is_deterministic_and_reports_its_error() {
    let ring = create_ring(Kind::Rendezvous, 12);
    let balance = Balance::of(&ring).unwrap();
    assert_eq!(balance, Balance::of(&ring).unwrap());
    // Rendezvous has no imbalance, so any deviation in the sample is sampling error.
    assert_eq!(balance.cv, 0.0);
    assert!(balance.sampling.unwrap().error > 0.0);
    assert!(balance.nodes.iter().all(|node| node.load() == 1.0));
}

#[test]
fn ties_are_counted_and_their_losers_own_nothing() {
    let ring = Ring::new(Kind::V1, ["a", "a:"].map(Node::new)).unwrap();
    let balance = Balance::of(&ring).unwrap();
    assert_eq!(balance.tied_share, 1.0);
    assert_eq!(balance.twins, [["a", "a:"]]);
    let extremes = [balance.most_loaded(), balance.least_loaded()]
        .map(|node| node.map(|node| (node.name, node.load())));
    assert_eq!(balance.ties, 160);
    assert_eq!(balance.cv, 1.0);
    assert_eq!(extremes, [Some(("a", 2.0)), Some(("a:", 0.0))]);
}

#[test]
fn a_plan_predicts_mixed_weights_and_memory() {
    let weights: Vec<_> = [1, 4, 20].into_iter().cycle().take(300).collect();
    let forecast = Plan::new(weights.iter().copied()).unwrap().forecast(160).unwrap();
    let ring = Ring::new(get_v2_kind(160), create_weighted_nodes(&weights)).unwrap();
    assert_near(Balance::of(&ring).unwrap().cv / forecast.cv, 1.0, 0.15);
    assert_near(forecast.lightest_cv, 160f64.powf(-0.5), 0.001);
    if cfg!(feature = "v2") {
        let node_table_bytes = create_ring(get_v2_kind(1), 300).memory_usage();
        assert_near(
            forecast.memory_bytes as f64,
            (ring.memory_usage() - node_table_bytes) as f64,
            2000.0,
        );
    }
}

#[test]
fn a_plan_predicts_that_more_points_can_increase_imbalance() {
    let plan = Plan::new([625; 2048]).unwrap();
    assert_near(plan.forecast(16).unwrap().cv, 0.0101, 0.0001);
    assert_near(plan.forecast(160).unwrap().cv, 0.0141, 0.0001);
    // 209 is the largest multiple within the default limit of 2²⁸ points.
    let forecast_cv = |multiple| plan.forecast(multiple).unwrap().lightest_cv;
    assert_eq!(
        plan.most_even_multiple(),
        (1..=209).min_by(|&a, &b| forecast_cv(a).total_cmp(&forecast_cv(b)))
    );
    for target in [0.5, 0.02, 0.008, 0.001] {
        assert_eq!(
            plan.smallest_multiple(target),
            (1..=209).find(|&multiple| forecast_cv(multiple) <= target)
        );
    }
    assert_eq!([plan.forecast(0), plan.forecast(210)], [None, None]);
    assert_eq!(plan.with_point_limit(1000).most_even_multiple(), None);
    assert_eq!([Plan::new([]), Plan::new([1, 0])], [None, None]);
}

#[test]
fn a_plan_predicts_the_keys_that_another_multiple_moves() {
    let weights = [40, 40, 80, 20, 60];
    let old_kind = get_compact_kind(160);
    for multiple in [16, 160, 640].into_iter().filter(|_| cfg!(feature = "v2")) {
        let [old_ring, new_ring] = [old_kind, get_compact_kind(multiple)]
            .map(|kind| Ring::new(kind, create_weighted_nodes(&weights)).unwrap());
        let moved_share = Diff::between(&old_ring, &new_ring).unwrap().moved;
        assert_near(Plan::new(weights).unwrap().moved(old_kind, multiple), moved_share, 0.015);
    }
    assert_eq!(Plan::new([1]).unwrap().moved(Kind::Rendezvous, 16), 0.0);
}

#[test]
fn a_diff_counts_copies_with_the_spread_that_routing_uses() {
    let create_zoned_nodes = |count, rezoned_count| {
        let get_zone_number = move |number| if number < rezoned_count { 3 } else { number % 3 };
        (0..count)
            .map(move |number| create_node(number).with_zone(get_zone_number(number).to_string()))
    };
    let copies = Copies::new(3).spread(compact_ketama::Spread::Zone);
    for kind in list_all_kinds() {
        let old = Ring::new(kind, create_zoned_nodes(8, 0)).unwrap();
        for new in [create_zoned_nodes(9, 0), create_zoned_nodes(8, 3)]
            .map(|nodes| old.with_nodes(nodes).unwrap())
        {
            let get_replica_ids = |ring: &Ring, key: &str| {
                let nodes =
                    ring.walk(key).replicas(3).spread(compact_ketama::Spread::Zone).best_effort();
                std::collections::BTreeSet::from_iter(nodes.iter().map(|node| node.id()))
            };
            let moved_count = generate_keys(10_000)
                .filter(|key| get_replica_ids(&old, key) != get_replica_ids(&new, key))
                .count();
            let diff = Diff::between_copies(&old, &new, copies).unwrap();
            assert_near(diff.moved, moved_count as f64 / 10_000.0, 0.02);
            assert!(diff.moved > 0.2);
        }
    }
}

#[test]
fn keys_move_when_an_address_passes_to_another_name() {
    let build_ring = |addrs: [&str; 3]| {
        let nodes = ["a", "b", "c"].into_iter().zip(addrs);
        Ring::new(Kind::V1, nodes.map(|(name, addr)| Node::new(name).with_addr(addr))).unwrap()
    };
    let old = build_ring(["x:1", "y:1", "z:1"]);
    let [node_a, node_b, _] = Balance::of(&old).unwrap().nodes[..] else { panic!("three nodes") };
    for (addrs, expected_moved) in [
        (["new:1", "Y:1", "z:1"], 0.0),
        (["y:1", "x:1", "z:1"], node_a.share + node_b.share),
        (["x:1", "x:1", "z:1"], node_b.share),
    ] {
        assert_eq!(
            Diff::between(&old, &build_ring(addrs)).unwrap().moved,
            expected_moved,
            "{addrs:?}"
        );
    }
}
