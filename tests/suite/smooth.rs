//! The smooth ring has its predicted balance for any pattern of node names and keys.

use compact_ketama::analysis::{Balance, Diff, Plan};
use compact_ketama::{Change, KeyHash, Kind, Node, Ring};

use crate::model::order::{Model, list_names};
use crate::support::*;

fn get_smooth_kind(point_multiple: u32) -> Kind {
    Kind::Smooth { point_multiple }
}

fn create_indexed_ring(
    multiple: u32,
    node_count: usize,
    format_name: impl Fn(usize) -> String,
) -> Ring<usize> {
    Ring::new(
        get_smooth_kind(multiple),
        (0..node_count).map(|number| Node::new(format_name(number)).with_payload(number)),
    )
    .unwrap()
}

fn compute_root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let value_count = values.len() as f64;
    (values.map(|value| value * value).sum::<f64>() / value_count).sqrt()
}

#[test]
fn similar_names_and_two_nodes_give_the_predicted_imbalance() {
    let patterns: [fn(usize, usize) -> String; 4] = [
        |fleet, number| format!("10.{fleet}.0.{number}:80"),
        |fleet, number| format!("10.0.0.{fleet}:{}", 8000 + number),
        |fleet, number| format!("cache-{number:03}.pop{fleet}.example.com:443"),
        |fleet, number| (1000 * fleet + number).to_string(),
    ];
    for format_name in patterns {
        for (node_count, fleet_count, multiple) in [(2, 250, 160), (9, 100, 160), (100, 20, 50)] {
            let measure_cv = |fleet| {
                Balance::of(&create_indexed_ring(multiple, node_count, |number| {
                    format_name(fleet, number)
                }))
                .unwrap()
                .cv
            };
            // The smooth ring has 1/31 of the variance of a plain ring with as many points.
            let expected = ((1.0 - 1.0 / node_count as f64) / 31.0 / f64::from(multiple)).sqrt();
            let ratio = compute_root_mean_square((0..fleet_count).map(measure_cv)) / expected;
            assert!(
                (0.87..1.13).contains(&ratio),
                "{ratio} for {node_count} nodes named like {}",
                format_name(0, 0)
            );
            let plan = Plan::new(vec![1; node_count]).unwrap().smooth();
            assert_near(plan.forecast(multiple).unwrap().cv / expected, 1.0, 0.01);
        }
    }
}

#[test]
fn patterned_keys_match_the_computed_shares() {
    const KEY_COUNT: u32 = 400_000;
    let patterns: [fn(u32) -> KeyHash; 5] = [
        |number| compact_ketama::KeyHasher::CRC32.hash(u64::from(number)),
        KeyHash::from_crc32,
        |number| KeyHash::of(number.to_be_bytes()),
        |number| KeyHash::of(format!("/v/{:04}/segment-{:03}.ts", number / 500, number % 500)),
        |number| KeyHash::of(format!("user:{number}")),
    ];
    for (node_count, max_noise) in [(2, 3.5), (50, 1.4)] {
        let ring = create_indexed_ring(160, node_count, |number| format!("cache-{number}"));
        let balance = Balance::of(&ring).unwrap();
        for (pattern, hash_key) in patterns.into_iter().enumerate() {
            let mut key_counts = vec![0.0; node_count];
            for number in 0..KEY_COUNT {
                key_counts[*ring.owner(hash_key(number)).unwrap().payload()] += 1.0;
            }
            let deviations = balance.nodes.iter().map(|node| {
                let expected = node.share * f64::from(KEY_COUNT);
                (key_counts[*ring.node(node.name).unwrap().payload()] - expected) / expected.sqrt()
            });
            let noise = compute_root_mean_square(deviations);
            assert!(
                noise < max_noise,
                "pattern {pattern} on {node_count} nodes: {noise} times the sampling noise"
            );
        }
    }
}

#[test]
fn rings_of_every_size_match_the_model() {
    let sizes = [(1, 1), (3, 1), (63, 1), (64, 1), (65, 1), (13, 10), (40, 160), (300, 3000)];
    for (node_count, multiple) in sizes {
        let ring = create_ring(get_smooth_kind(multiple), node_count);
        let model = Model::new(get_smooth_kind(multiple), create_nodes(node_count));
        for key in generate_keys((500_000 / (node_count * multiple) as usize).clamp(4, 2000))
            .map(KeyHash::of)
        {
            let expected = model.list_names(key);
            assert_eq!(ring.owner(key).unwrap().name(), expected[0]);
            assert_eq!(list_names(ring.walk(key)), expected);
        }
    }
}

#[test]
fn a_diff_finds_one_node_among_thousands() {
    let old_ring = create_ring(get_smooth_kind(64), 3000);
    let get_share = |ring: &Ring, number| {
        let balance = Balance::of(ring).unwrap();
        let name = create_addr(number).to_string();
        balance.nodes.iter().find(|node| node.name == name).unwrap().share
    };
    let grown_ring = old_ring.update([Change::add(create_node(3000))]).unwrap();
    assert_near(
        Diff::between(&old_ring, &grown_ring).unwrap().moved / get_share(&grown_ring, 3000),
        1.0,
        0.1,
    );
    assert_near(
        Diff::between(&grown_ring, &old_ring).unwrap().moved / get_share(&grown_ring, 3000),
        1.0,
        0.1,
    );
    assert_near(get_share(&grown_ring, 3000) * 3001.0, 1.0, 0.1);

    let smooth_ring = create_ring(get_smooth_kind(160), 10);
    let v1_ring = create_ring(Kind::V1, 10);
    assert_near(Diff::between(&v1_ring, &smooth_ring).unwrap().moved, 0.9, 0.01);
}

#[test]
fn exceeding_the_node_limit_gives_an_error_that_states_the_limit() {
    let full_ring = create_ring(get_smooth_kind(1), 65_536);
    assert!(
        generate_keys(1000).any(|key| get_owner_name(&full_ring, &key).starts_with("10.0.255."))
    );
    let message = full_ring.update([Change::add(create_node(65_536))]).unwrap_err().to_string();
    assert!(message.contains("65536") || message.contains("65,536"), "{message}");
}
