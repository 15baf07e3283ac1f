//! Bad input gets an error that names the cause.

use std::time::Duration;

use compact_ketama::{BuildError, Change, Kind, Node, Percent, Policy, Ring};

use crate::support::*;

fn get_build_error(kind: Kind, nodes: impl IntoIterator<Item = Node>) -> String {
    Ring::new(kind, nodes).unwrap_err().to_string()
}

/// `tests/process.rs` checks that nothing large is allocated first.
#[test]
fn huge_weights_are_refused() {
    for weights in [&[26_843_546][..], &[1 << 27], &[1, u32::MAX], &[1 << 31, 1 << 31]] {
        let heaviest_node = create_weighted_nodes(weights).last().unwrap();
        let expected = BuildError::TooManyPoints {
            node: heaviest_node.name().into(),
            weight: heaviest_node.weight(),
            points: weights.iter().map(|&weight| 160 * u128::from(weight)).sum(),
            limit: 1 << 28,
        };
        for kind in [Kind::V1, get_v2_kind(160), get_compact_kind(160)] {
            assert_eq!(Ring::new(kind, create_weighted_nodes(weights)).unwrap_err(), expected);
        }
    }
}

#[test]
fn the_point_limit_is_inclusive_and_passes_to_later_rings() {
    let ring = Ring::with_point_limit(Kind::V1, create_nodes(2), 320).unwrap();
    assert_eq!(
        ring.update([Change::reweight("10.0.0.0:80", 2)]).unwrap_err().to_string(),
        "the ring would have 480 points, over the limit of 320; \
         the heaviest node is \"10.0.0.0:80\", with weight 2"
    );
}

#[test]
fn an_invalid_node_is_named_in_the_error() {
    for kind in list_all_kinds() {
        assert_eq!(
            get_build_error(kind, create_weighted_nodes(&[1, 0])),
            "node \"10.0.0.1:80\" has weight 0; it must be at least 1, \
             and `drained` takes a node out"
        );
        assert_eq!(
            get_build_error(kind, ["a", "b", "a"].map(Node::new)),
            r#"duplicate node name "a""#
        );
        assert_eq!(get_build_error(kind, [Node::new("")]), "a node has an empty name");
    }
    let error = create_ring(Kind::V1, 1).update([Change::remove("a\x1b")]).unwrap_err();
    assert_eq!(error.to_string(), r#"no node is named "a\u{1b}""#);
}

#[test]
fn an_invalid_partition_count_or_pin_is_named_in_the_error() {
    let create_kind = |count| Kind::Partitions { count };
    let create_pinned_node = |name, pin| Node::new(name).with_pins([pin]);
    assert_eq!(
        get_build_error(create_kind(0), create_nodes(1)),
        "partitions is 0; it must be from 1 to 16777216"
    );
    assert!(
        get_build_error(create_kind((1 << 24) + 1), create_nodes(1))
            .starts_with("partitions is 16777217")
    );
    assert!(
        get_build_error(create_kind(8), [create_pinned_node("a", 8)])
            .starts_with(r#"node "a" pins partition 8, but there are only 8"#)
    );
    assert_eq!(
        get_build_error(create_kind(8), [create_pinned_node("a", 7), create_pinned_node("b", 7)]),
        r#"nodes "a" and "b" both pin partition 7"#
    );
}

#[test]
fn kinds_with_two_byte_node_indexes_accept_at_most_65536_nodes() {
    let mut kinds = vec![Kind::Partitions { count: 2 }];
    if cfg!(feature = "v2") {
        kinds.push(get_v2_kind(1));
    }
    for kind in kinds {
        assert_eq!(
            get_build_error(kind, create_nodes(65_537)),
            "65537 nodes are over this kind of ring's limit of 65536"
        );
        let ring =
            Ring::new(kind, create_nodes(65_535).chain([Node::new("last").with_pins([0, 1])]))
                .unwrap();
        let last_node_point =
            crate::model::order::generate_points(&Node::new("last")).next().unwrap();
        assert_eq!(
            ring.owner(compact_ketama::KeyHash::from_crc32(last_node_point)).unwrap().name(),
            "last"
        );
    }
}

#[test]
fn v1_routes_to_a_65537th_node() {
    let ring = create_ring(Kind::V1, 65_537);
    let last_node = create_node(65_536);
    let point_hashes = crate::model::order::generate_points(&last_node)
        .take(160)
        .map(compact_ketama::KeyHash::from_crc32);
    assert!(
        point_hashes.filter(|&point| ring.owner(point).unwrap().name() == last_node.name()).count()
            > 150
    );
}

#[cfg(feature = "v2")]
#[test]
fn a_zero_multiple_is_refused() {
    assert_eq!(
        get_build_error(get_compact_kind(0), create_nodes(1)),
        "point_multiple must be at least 1, got 0"
    );
}

#[test]
fn percentages_are_whole_hundredths() {
    for hundredths in 0..=10_000 {
        let value = f64::from(hundredths) / 100.0;
        assert_eq!(f64::from(to_percent(value)), value);
    }
    let nearest = [33.333, 0.005, -1.0, 250.0, f64::NAN].map(Percent::nearest);
    assert_eq!(nearest.map(f64::from), [33.33, 0.01, 0.0, 100.0, 0.0]);
    for value in [-0.01, 100.01, 0.005, 33.333, f64::NAN, f64::INFINITY] {
        assert!(Percent::new(value).is_err(), "{value}");
    }
}

#[test]
fn policy_settings_are_checked() {
    let policy = Policy::default();
    let one_second = Duration::from_secs(1);
    assert!(policy.with_ejection_after(1).is_err());
    assert!(policy.with_ejection_after(2).is_ok());
    assert!(policy.with_load_factor(0.999).is_err());
    assert!(policy.with_load_factor(f64::NAN).is_err());
    assert_ne!(policy.with_load_factor(1.001), policy.with_load_factor(1.0));
    assert!(policy.with_backoff(2 * one_second, one_second).is_err());
    assert!(policy.with_backoff(one_second, one_second).is_ok());
    assert!(policy.with_backoff(Duration::ZERO, one_second).is_err());
    assert!(policy.with_trial_timeout(86_400 * one_second).is_ok());
    assert!(policy.with_trial_timeout(86_401 * one_second).is_err());
}
