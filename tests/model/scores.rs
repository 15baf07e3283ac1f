//! A naive model of rendezvous hashing and partitions, which scores every node in floating point.

use compact_ketama::{Kind, Node};

/// One step of SplitMix64.
fn mix(value: u64) -> u64 {
    let steps = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];
    let start = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    steps
        .into_iter()
        .fold(start, |value, (shift, multiplier)| (value ^ value >> shift).wrapping_mul(multiplier))
}

fn compute_seed(name: &str) -> u64 {
    let to_word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word * 256 + u64::from(byte));
    name.as_bytes().chunks(8).fold(mix(name.len() as u64), |seed, bytes| mix(seed ^ to_word(bytes)))
}

/// Returns the partition at `rank` in a node's order of preference. Permutes the values below a
/// power of two until the result is below `partition_count` (cycle walking).
fn get_partition_at_rank(seed: u64, partition_count: u32, rank: u32) -> u32 {
    let size = partition_count.next_power_of_two();
    let permute = |&value: &u32| {
        let rounds = (1..).zip([0x2C1B_3C6D, 0x297A_2D39, 0x85EB_CA6B, 0xC2B2_AE35]);
        Some(rounds.fold(value, |value, (round, multiplier)| {
            let value = (value ^ mix(seed ^ round) as u32).wrapping_mul(multiplier) % size;
            value ^ value >> size.ilog2().div_ceil(2)
        }))
    };
    std::iter::successors(Some(rank), permute)
        .skip(1)
        .find(|&value| value < partition_count)
        .unwrap()
}

/// -log₂(1 - draw / 2³²), interpolated linearly between 1,024 knots per power of two.
fn to_exponential(draw: u32) -> f64 {
    let complement = 2f64.powi(32) - f64::from(draw);
    let exponent = complement.log2().floor();
    let knot_position = (complement / exponent.exp2() - 1.0) * 1024.0;
    let [low, high] =
        [0.0, 1.0].map(|offset| (1.0 + (knot_position.floor() + offset) / 1024.0).log2());
    32.0 - exponent - low - (high - low) * knot_position.fract()
}

/// Returns the score of `node` for `hash`, and its draw to break ties. The lowest score wins.
pub fn compute_score(kind: Kind, node: &Node, hash: u32) -> (f64, u32) {
    let seed = compute_seed(node.name());
    let draw = match kind.partitions() {
        None => (mix(seed ^ mix(hash.into())) >> 32) as u32,
        Some(partition_count) => {
            let scale =
                |value: u32, limit: u32| ((u64::from(value) * u64::from(limit)) >> 32) as u32;
            let partition = scale(hash, partition_count);
            let draws_per_rank = u32::MAX / partition_count;
            if node.pins().contains(&partition) {
                // Every other score is at least 0, so a pin always wins.
                return (-1.0, 0);
            }
            let rank = (0..partition_count)
                .find(|&rank| get_partition_at_rank(seed, partition_count, rank) == partition)
                .unwrap();
            rank * draws_per_rank + scale(mix(seed) as u32, draws_per_rank)
        }
    };
    (to_exponential(draw) / f64::from(node.weight()), draw)
}
