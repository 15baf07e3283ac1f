//! Every kind of placement beside other crates that do the same job: time, memory, evenness, and
//! the keys that move when a node joins. A lookup gives a node's number.

mod common;

use std::any::Any;
use std::hash::{BuildHasher, Hasher};
use std::num::NonZeroU32;

use common::*;
use compact_ketama::{KeyHash, Kind, Node, Ring, jump_hash};
use foldhash::quality::FixedState;
use maglev::ConsistentHasher;

fn main() {
    pin_to_one_core();
    println!("| | Lookup | Memory | Imbalance | Keys moved |\n|---|---|---|---|---|");
    let keys = generate_default_keys();
    if is_selected("equal") {
        compare_equal_nodes(&keys);
    }
    if is_selected("weighted") {
        compare_weighted_nodes(&keys);
    }
}

/// The last weight in `all` belongs to the node that joins.
struct Weights {
    all: Vec<u32>,
    sample_count: u32,
}

fn create_indexed_ring(kind: Kind, weights: &[u32]) -> Ring<u32> {
    let nodes = (0..)
        .zip(weights)
        .map(|(n, &weight)| Node::from_addr(create_addr(n)).with_weight(weight).with_payload(n));
    Ring::new(kind, nodes).unwrap()
}

fn print_kind(kind: Kind, weights: &Weights, keys: Keys) {
    let build = |weights: &[u32]| create_indexed_ring(kind, weights);
    print_placement(&kind.to_string(), weights, keys, build, |ring, key| {
        *ring.owner(key).unwrap().payload()
    });
}

/// A rival that is generic over its hasher is given a fast one.
fn compare_equal_nodes(keys: Keys) {
    let weights = &Weights { all: vec![1; 101], sample_count: 10_000_000 };
    let partitions = [1024, 65_536].map(|count| Kind::Partitions { count });
    for kind in [smooth(160), smooth(5), Kind::V1, v2(160), v3(160), Kind::Rendezvous]
        .into_iter()
        .chain(partitions)
    {
        print_kind(kind, weights, keys);
    }
    let count_nodes = |weights: &[u32]| NonZeroU32::new(weights.len() as u32).unwrap();
    print_placement("jump", weights, keys, count_nodes, |&count, key| {
        jump_hash(KeyHash::of(key).0.into(), count)
    });
    print_placement("modulo", weights, keys, count_nodes, |&count, key| KeyHash::of(key).0 % count);
    print_placement("fliphash", weights, keys, count_nodes, |&count, key| {
        fliphash::fliphash_xxh3_64(key, ..=u64::from(count.get() - 1)) as u32
    });
    print_placement("consistent-choose-k", weights, keys, count_nodes, |&count, key| {
        let mut hasher = FixedState::default().build_hasher();
        hasher.write(key);
        consistent_choose_k::ConsistentHasher::new(hasher).into_prev(count.get() as usize).unwrap()
            as u32
    });

    let build = |weights: &[u32]| {
        let builder = anchorhash::Builder::with_hasher(FixedState::default());
        builder.with_resources(0..weights.len() as u32).build::<u64>(128)
    };
    print_placement("anchorhash, 128 buckets", weights, keys, build, |anchor, key| {
        *anchor.get_resource(FixedState::default().hash_one(key)).unwrap()
    });
    let build = |weights: &[u32]| {
        let ring = mpchash::HashRing::new();
        (0..weights.len() as u32).for_each(|number| ring.add(number));
        ring
    };
    print_placement("mpchash", weights, &keys[..100_000], build, |ring, key| {
        *ring.node(&key).unwrap()
    });
    let build = |weights: &[u32]| maglev::Maglev::with_capacity(0..weights.len() as u32, 65_537);
    print_placement("maglev, 65,537 slots", weights, keys, build, |table, key| {
        *table.get(key).unwrap()
    });
    let build = |weights: &[u32]| {
        let mut ring = hashring::HashRing::new();
        let points = (0..weights.len() as u32)
            .flat_map(|n| (0..160u32).map(move |point| (create_addr(n), n, point)));
        ring.batch_add(points.collect());
        ring
    };
    print_placement("hashring, 160 points a node", weights, keys, build, |ring, key| {
        ring.get(&key).unwrap().1
    });
}

/// 2,000 nodes whose weights are from 100 to 1,000.
fn compare_weighted_nodes(keys: Keys) {
    let mut rng = fastrand::Rng::with_seed(6);
    let weights = &Weights {
        all: (0..2001).map(|_| rng.u32(100..=1000)).collect(),
        sample_count: 100_000_000,
    };
    for kind in [smooth(1), v3(16)] {
        print_kind(kind, weights, keys);
    }
    for slot_count in [65_537, 655_373] {
        let name = format!("weighted Maglev, {slot_count} slots");
        print_placement(
            &name,
            weights,
            keys,
            |weights| fill_maglev_table(weights, slot_count),
            |table, key| table[KeyHash::of(key).0 as usize % table.len()].into(),
        );
    }
}

/// The `maglev` crate has no weights, so this is our own table, by the paper's rule. The nodes take
/// turns in proportion to their weights, and each claims the next free slot of its permutation.
fn fill_maglev_table(weights: &[u32], slot_count: usize) -> Box<[u16]> {
    const FREE: u16 = u16::MAX;
    let hash = |number: usize, salt: u8| {
        FixedState::default().hash_one((create_addr(number as u32), salt)) as usize
    };
    let mut positions: Vec<_> =
        (0..weights.len()).map(|number| hash(number, 0) % slot_count).collect();
    // `slot_count` is prime, so any step from 1 to `slot_count - 1` visits every slot.
    let steps: Vec<_> =
        (0..weights.len()).map(|number| hash(number, 1) % (slot_count - 1) + 1).collect();
    let max_weight = *weights.iter().max().unwrap();
    let mut credits = vec![max_weight / 2; weights.len()];
    let mut table = vec![FREE; slot_count];
    let mut free_count = slot_count;
    for number in (0..weights.len()).cycle() {
        credits[number] += weights[number];
        if credits[number] < max_weight {
            continue;
        }
        credits[number] -= max_weight;
        while table[positions[number]] != FREE {
            positions[number] = (positions[number] + steps[number]) % slot_count;
        }
        table[positions[number]] = number as u16;
        free_count -= 1;
        if free_count == 0 {
            break;
        }
    }
    table.into()
}

fn print_placement<P: 'static>(
    name: &str,
    weights: &Weights,
    keys: Keys,
    build: impl Fn(&[u32]) -> P,
    find_owner: impl Fn(&P, &[u8]) -> u32,
) {
    let (_, old_weights) = weights.all.split_last().unwrap();
    let mut old_placement = None;
    let heap_bytes =
        allocation_counter::measure(|| old_placement = Some(build(old_weights))).bytes_current;
    let old_placement = old_placement.unwrap();
    let new_placement = build(&weights.all);
    // Our large tables are memory maps, which `allocation_counter` does not see.
    let our_ring = (&old_placement as &dyn Any).downcast_ref::<Ring<u32>>();
    let bytes = our_ring.map_or(heap_bytes as usize, Ring::memory_usage);
    let nanos = Job::per_key(keys, |key| find_owner(&old_placement, key)).measure_median();

    let mut counts = vec![0u32; old_weights.len()];
    let mut moved_count = 0;
    let mut rng = fastrand::Rng::with_seed(9);
    for key in (0..weights.sample_count).map(|_| rng.u128(..).to_le_bytes()) {
        let owner = find_owner(&old_placement, &key);
        counts[owner as usize] += 1;
        if owner != find_owner(&new_placement, &key) {
            moved_count += 1;
        }
    }
    let keys_per_weight =
        f64::from(weights.sample_count) / f64::from(old_weights.iter().sum::<u32>());
    let squared_errors = counts.iter().zip(old_weights).map(|(&count, &weight)| {
        (f64::from(count) / (keys_per_weight * f64::from(weight)) - 1.0).powi(2)
    });
    let imbalance = 100.0 * (squared_errors.sum::<f64>() / counts.len() as f64).sqrt();
    let moved_percent = 100.0 * f64::from(moved_count) / f64::from(weights.sample_count);
    println!(
        "| {name} | {} | {} kB | {imbalance:.1}% | {moved_percent:.2}% |",
        format_nanos(nanos),
        bytes / 1000
    );
}
