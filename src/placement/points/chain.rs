//! The sequence of one node's points.
//!
//! Each point is the CRC-32 of the node's name and the previous point. Computed directly, every
//! point would hash the name again and depend on the result before it.
//!
//! But a CRC is affine: changing part of the input changes the result by an amount that does not
//! depend on the rest. Let `S` be the step that feeds a CRC register four zero bytes. Then
//! `point[n + i] = Sⁱ(point[n]) ^ point[i]`, counting from 1. So a table of the powers of `S` gives
//! a block of sixteen points from the one before the block, with no need of the name.

use std::array;

use super::sort::Source;
use crate::key::polynomial::crc_shift;
use crate::node::Profile;

const BLOCK_LEN: usize = 16;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Block([u32; BLOCK_LEN]);

/// The result of [`compute_powers`] for each value of each of a point's eight nibbles.
static POWERS: [[Block; 16]; 8] = {
    let mut table = [[Block([0; BLOCK_LEN]); 16]; 8];
    let mut entry = 0;
    while entry < 8 * 16 * BLOCK_LEN {
        let nibble = entry % 8;
        let value = entry / 8 % 16;
        let index = entry / (8 * 16);
        table[nibble][value].0[index] = crc_shift((value as u32) << (4 * nibble), 32 * (index + 1));
        entry += 1;
    }
    table
};

/// Returns the node's first point, from which all of its other points are derived.
pub(crate) fn compute_first_point(node: &Profile) -> u32 {
    let (host, port) = node.split_host_and_port();
    let mut crc = crc32fast::Hasher::new();
    for part in [host.as_bytes(), b"\0", port.as_bytes(), &0u32.to_le_bytes()] {
        crc.update(part);
    }
    crc.finalize()
}

/// One node's points, described by the first point's hash and the number of points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chain {
    pub(super) first: u32,
    pub(super) len: u32,
}

impl Chain {
    /// Returns one chain for each node. `weight * multiple` cannot overflow, because the nodes have
    /// been checked against the point limit.
    pub(crate) fn from_nodes(nodes: &[&Profile], multiple: u32) -> Box<[Self]> {
        let to_chain = |node: &&Profile| Self {
            first: compute_first_point(node),
            len: node.weight * multiple,
        };
        nodes.iter().map(to_chain).collect()
    }
}

impl Source for Chain {
    fn len(self) -> usize {
        self.len as usize
    }

    #[inline]
    fn for_each(self, mut visit: impl FnMut(u32)) {
        let mut first_block = [self.first; BLOCK_LEN];
        for (index, power) in (1..BLOCK_LEN).zip(compute_powers(self.first)) {
            first_block[index] = first_block[index - 1] ^ power;
        }
        let mut block = first_block;
        let len = self.len as usize;
        for _ in 0..len / BLOCK_LEN {
            let next_block = xor_blocks(compute_powers(block[BLOCK_LEN - 1]), first_block);
            block.iter().copied().for_each(&mut visit);
            block = next_block;
        }
        block[..len % BLOCK_LEN].iter().copied().for_each(visit);
    }
}

/// Returns `S¹(point)` to `S¹⁶(point)`. `S` is linear, so this is the XOR of one table row for each
/// nibble.
#[inline(always)]
fn compute_powers(point: u32) -> [u32; BLOCK_LEN] {
    let get_row = |nibble: usize| POWERS[nibble][point as usize >> (4 * nibble) & 15].0;
    (0..8).map(get_row).fold([0; BLOCK_LEN], xor_blocks)
}

#[inline(always)]
fn xor_blocks(a: [u32; BLOCK_LEN], b: [u32; BLOCK_LEN]) -> [u32; BLOCK_LEN] {
    array::from_fn(|index| a[index] ^ b[index])
}
