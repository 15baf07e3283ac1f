//! Keyed, invertible permutations of the partitions. Each node's permutation is its order of
//! preference.

use crate::digest::mix;

/// With only three rounds, the nodes' permutations are correlated enough to lose half of the gain
/// in balance.
const ROUND_COUNT: usize = 4;
const MULTIPLIERS: [u32; ROUND_COUNT] = [0x2C1B_3C6D, 0x297A_2D39, 0x85EB_CA6B, 0xC2B2_AE35];

/// The multipliers' inverses modulo 2³², by Newton's method. An odd number is its own inverse in
/// the low 3 bits, and each iteration doubles the correct bits, so four iterations suffice.
const INVERSES: [u32; ROUND_COUNT] = {
    let mut inverses = MULTIPLIERS;
    let mut step = 0;
    while step < 4 * ROUND_COUNT {
        let round = step % ROUND_COUNT;
        let inverse = inverses[round];
        let correction = 2u32.wrapping_sub(MULTIPLIERS[round].wrapping_mul(inverse));
        inverses[round] = inverse.wrapping_mul(correction);
        step += 1;
    }
    inverses
};

/// The round keys that select one permutation of a [`Domain`].
#[derive(Clone, Copy)]
pub(super) struct RoundKeys([u32; ROUND_COUNT]);

impl RoundKeys {
    pub(super) fn new(seed: u64) -> Self {
        Self([1, 2, 3, 4].map(|round| mix(seed ^ round) as u32))
    }
}

pub(super) const LANES: usize = 16;

/// Sixteen nodes' keys, laid out for vector instructions.
pub(super) struct KeyBlock([[u32; LANES]; ROUND_COUNT]);

impl KeyBlock {
    pub(super) fn new(keys: impl Iterator<Item = RoundKeys>) -> Self {
        let mut block = [[0; LANES]; ROUND_COUNT];
        for (lane, keys) in keys.enumerate() {
            for (row, key) in block.iter_mut().zip(keys.0) {
                row[lane] = key;
            }
        }
        Self(block)
    }

    #[inline]
    fn get_lane(&self, lane: usize) -> RoundKeys {
        RoundKeys(std::array::from_fn(|round| self.0[round][lane]))
    }
}

/// The integers in `0..count`, with a family of invertible permutations of them.
#[derive(Clone, Copy)]
pub(super) struct Domain {
    count: u32,
    /// `count.next_power_of_two() - 1`.
    mask: u32,
    /// At least half of the bits in `mask`, so that `x ^ x >> shift` is its own inverse.
    shift: u32,
}

impl Domain {
    pub(super) fn new(count: u32) -> Self {
        let size = count.next_power_of_two();
        Self { count, mask: size - 1, shift: size.ilog2().div_ceil(2) }
    }

    /// Returns the partition at `rank` in the permutation of `keys`. Rank 0 is the most preferred.
    #[inline]
    pub(super) fn get_partition(self, keys: RoundKeys, rank: u32) -> u32 {
        self.walk_cycle(rank, |value| {
            (0..ROUND_COUNT).fold(value, |value, round| {
                let value = (value ^ keys.0[round]).wrapping_mul(MULTIPLIERS[round]) & self.mask;
                value ^ value >> self.shift
            })
        })
    }

    /// The inverse of [`get_partition`](Self::get_partition).
    #[inline]
    pub(super) fn get_rank(self, keys: RoundKeys, partition: u32) -> u32 {
        self.walk_cycle(partition, |value| self.permute_inverse(keys, value))
    }

    /// Applies the inverse permutation of the enclosing power of two once. The result may be
    /// outside the domain.
    #[inline(always)]
    fn permute_inverse(self, keys: RoundKeys, value: u32) -> u32 {
        (0..ROUND_COUNT).rfold(value, |value, round| {
            let value = (value ^ value >> self.shift).wrapping_mul(INVERSES[round]);
            (value ^ keys.0[round]) & self.mask
        })
    }

    /// Calls `visit(node_index, rank)` for each node whose [rank](Self::get_rank) of `partition` is
    /// under its cutoff.
    ///
    /// The first inverse step is vectorized over each block. Nodes whose result is outside the
    /// domain are collected and stepped again in rounds, because a loop per node would be
    /// mispredicted.
    pub(super) fn visit_ranks_under_cutoffs(
        self,
        blocks: &[(KeyBlock, [u32; LANES])],
        partition: u32,
        mut visit: impl FnMut(usize, u32),
    ) {
        const BLOCKS_PER_CHUNK: usize = 16;
        // Each entry is (node offset in the chunk, value to permute again).
        let mut out_of_domain = [(0, 0); BLOCKS_PER_CHUNK * LANES];
        for (first_node, blocks) in
            (0..).step_by(BLOCKS_PER_CHUNK * LANES).zip(blocks.chunks(BLOCKS_PER_CHUNK))
        {
            let mut pending_count = 0;
            for (node_offset, (keys, cutoffs)) in (0..).step_by(LANES).zip(blocks) {
                let ranks: [u32; LANES] = std::array::from_fn(|lane| {
                    self.permute_inverse(keys.get_lane(lane), partition)
                });
                // Ranks and cutoffs are under 2²⁵, so the top bit of a difference is set exactly
                // when the rank is under the cutoff.
                let differences = (0..LANES).map(|lane| ranks[lane].wrapping_sub(cutoffs[lane]));
                if differences.fold(0, |bits, difference| bits | difference) >> 31 == 1 {
                    let lanes_under_cutoff = (0..LANES).filter(|&lane| ranks[lane] < cutoffs[lane]);
                    lanes_under_cutoff
                        .for_each(|lane| visit(first_node + node_offset + lane, ranks[lane]));
                }
                // If `count` is a power of two, no rank is outside the domain. Otherwise filter
                // without a branch: always store, but advance only for a rank that is outside.
                for lane in (0..LANES).filter(|_| self.count <= self.mask) {
                    out_of_domain[pending_count % out_of_domain.len()] =
                        ((node_offset + lane) as u32, ranks[lane]);
                    pending_count += usize::from(ranks[lane] >= self.count);
                }
            }
            while pending_count > 0 {
                for read_index in 0..std::mem::take(&mut pending_count) {
                    let (node_offset, value) = out_of_domain[read_index];
                    let (keys, cutoffs) = &blocks[node_offset as usize / LANES];
                    let lane = node_offset as usize % LANES;
                    let rank = self.permute_inverse(keys.get_lane(lane), value);
                    if rank < cutoffs[lane] {
                        visit(first_node + node_offset as usize, rank);
                    }
                    out_of_domain[pending_count % out_of_domain.len()] = (node_offset, rank);
                    pending_count += usize::from(rank >= self.count);
                }
            }
        }
    }

    /// Cycle walking: applies `permute`, a permutation of the enclosing power of two, until the
    /// result is in the domain.
    #[inline]
    fn walk_cycle(self, mut value: u32, permute: impl Fn(u32) -> u32) -> u32 {
        loop {
            value = permute(value);
            if value < self.count {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Domain, RoundKeys};

    #[test]
    fn get_rank_inverts_get_partition() {
        for count in (1..70).chain([1000, 1024, 1025, 1 << 24]) {
            let domain = Domain::new(count);
            let keys = RoundKeys::new(count.into());
            for rank in 0..count.min(2000) {
                let partition = domain.get_partition(keys, rank);
                assert!(partition < count);
                assert_eq!(domain.get_rank(keys, partition), rank);
            }
        }
    }
}
