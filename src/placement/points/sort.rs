//! Generates points in sorted order, with no second array of them.
//!
//! The hash range is divided into equal parts, each small enough to sort in the CPU cache.
//! Generating a point is cheaper than storing it, so every node's points are generated twice: once
//! to count the points in each part, and once to scatter them to their part's range of the final
//! table. Each part is then sorted in place.

use std::ops::Range;

use smallvec::SmallVec;

use super::index::get_slot_start;
use super::layout::{Layout, Point};
use super::store::Store;
use crate::placement::NodeId;

/// The target size of a part is 2¹⁴ points, which fit in the cache with their two scratch copies.
const TARGET_PART_SIZE_BITS: u32 = 14;
/// With fewer than 2⁶ parts, the scratch buffers would add much to peak memory.
const MIN_PART_BITS: u32 = 6;
/// With more than 2¹⁰ parts, scattering would thrash the cache.
const MAX_PART_BITS: u32 = 10;
/// A part needs 2⁶ points to amortize its fixed costs. This overrides `MIN_PART_BITS`.
const MIN_PART_SIZE_BITS: u32 = 6;
const MAX_DIGIT_BITS: u32 = 11;

/// One node's points.
pub(super) trait Source: Copy {
    fn len(self) -> usize;
    fn for_each(self, visit: impl FnMut(u32));
}

impl Source for &[u32] {
    fn len(self) -> usize {
        <[u32]>::len(self)
    }

    #[inline]
    fn for_each(self, visit: impl FnMut(u32)) {
        self.iter().copied().for_each(visit);
    }
}

/// Fills `store`, whose length must equal the total length of `sources`. The sources must be in the
/// order in which they win ties, with ascending IDs. `edit_part` is called on each sorted part
/// before the part is stored.
pub(super) fn fill<L: Layout, S: Source>(
    store: &mut Store<L>,
    sources: impl Iterator<Item = (NodeId, S)> + Clone,
    edit_part: impl Fn(&mut [Point]),
) {
    let len_bits = store.len().max(1).ilog2();
    let target_part_bits =
        len_bits.saturating_sub(TARGET_PART_SIZE_BITS).clamp(MIN_PART_BITS, MAX_PART_BITS);
    // A scattered point is packed with its part as its slot, so the layout's minimum applies last.
    let part_bits = target_part_bits
        .min(len_bits.saturating_sub(MIN_PART_SIZE_BITS))
        .max(L::MIN_SLOT_BITS.max(1));
    // Two radix digits distinguish about 64 times as many values as a part has points.
    let digit_bits = ((len_bits + 7).saturating_sub(part_bits) / 2).min(MAX_DIGIT_BITS);

    let parts = Parts::scatter(store, sources, part_bits);
    let max_part_len =
        (0..1 << part_bits).map(|part| parts.positions(part).len()).max().unwrap_or(0);
    let mut scratch: SmallVec<Point, 512> = SmallVec::from_elem(Point::default(), 2 * max_part_len);
    let mut cursors: SmallVec<u32, 256> = SmallVec::from_elem(0, 2 << digit_bits);
    for part in 0..1 << part_bits {
        let positions = parts.positions(part);
        let (points, buffer) = scratch[..2 * positions.len()].split_at_mut(positions.len());
        parts.gather(store, part, points);
        sort_part(points, buffer, &mut cursors, 32 - part_bits - 2 * digit_bits);
        edit_part(points);
        store.write(positions.start, points);
    }
    store.seal();
}

/// Points that are in the right part of the table, but not yet in order.
///
/// A part acts as a very wide slot, so a scattered point stores more hash bits than a sorted one,
/// and may have room for only the low bits of its node ID. The high bits are recovered from its
/// position: nodes are scattered in ID order, so those with the same high bits form one contiguous
/// batch in each part.
struct Parts {
    /// The number of top hash bits that select a part.
    part_bits: u32,
    /// One row for each batch, with the batch's start position in every part. A last row has the
    /// end position of every part.
    boundaries: Vec<u32>,
}

impl Parts {
    fn scatter<L: Layout, S: Source>(
        store: &mut Store<L>,
        sources: impl Iterator<Item = (NodeId, S)> + Clone,
        part_bits: u32,
    ) -> Self {
        let mut cursors: SmallVec<u32, 64> = SmallVec::from_elem(0, 1 << part_bits);
        let mut pass = RadixPass { cursors: &mut cursors, shift: 32 - part_bits };
        let get_batch_index =
            |node: NodeId| (u64::from(node.0) >> L::node_bits(part_bits)) as usize;
        let mut batch_count = 1;
        for (node, source) in sources.clone() {
            source.for_each(|hash| pass.count(hash));
            batch_count = get_batch_index(node) + 1;
        }
        pass.convert_counts_to_positions();

        let mut boundaries = Vec::with_capacity((batch_count + 1) << part_bits);
        let (heads, tails) = (&mut *store.heads, &mut *store.tails);
        let tails = &mut tails[..heads.len()];
        for (node, source) in sources {
            while boundaries.len() >> part_bits <= get_batch_index(node) {
                boundaries.extend_from_slice(pass.cursors);
            }
            let truncated_id = NodeId(node.0 & ((1u64 << L::node_bits(part_bits)) - 1) as u32);
            source.for_each(|hash| {
                let position = pass.take_position(hash);
                (heads[position], tails[position]) =
                    L::pack(Point::new(hash, truncated_id), part_bits);
            });
        }
        boundaries.extend_from_slice(pass.cursors);
        Self { part_bits, boundaries }
    }

    fn positions(&self, part: usize) -> Range<usize> {
        let last_row_start = self.boundaries.len() - (1 << self.part_bits);
        self.boundaries[part] as usize..self.boundaries[last_row_start + part] as usize
    }

    /// Unpacks the points of `part` into `points`, and restores the high bits of their node IDs.
    fn gather<L: Layout>(&self, store: &Store<L>, part: usize, points: &mut [Point]) {
        let positions = self.positions(part);
        let part_bits = self.part_bits;
        let packed = store.heads[positions.clone()].iter().zip(&store.tails[positions.clone()]);
        for (point, (&head, &tail)) in points.iter_mut().zip(packed) {
            let hash = L::unpack_hash((head, tail), get_slot_start(part, part_bits), part_bits);
            *point = Point::new(hash, L::unpack_node((head, tail), part_bits));
        }
        let boundaries = self.boundaries[part..].iter().step_by(1 << part_bits);
        let boundaries = boundaries.map(|&boundary| boundary as usize - positions.start);
        let batch_bounds = boundaries.clone().zip(boundaries.skip(1));
        // Batch 0 is skipped, because the high bits of its node IDs are zero.
        for (batch, (start, end)) in (0u64..).zip(batch_bounds).skip(1) {
            let high_bits = (batch << L::node_bits(part_bits)) as u32;
            for point in &mut points[start..end] {
                *point = Point::new(point.hash(), NodeId(point.node().0 | high_bits));
            }
        }
    }
}

/// Sorts `part` with two radix passes, which are stable and so keep tied points in node order. The
/// low `unsorted_bits` bits are not covered by either pass, and are sorted last.
fn sort_part(part: &mut [Point], buffer: &mut [Point], cursors: &mut [u32], unsorted_bits: u32) {
    cursors.fill(0);
    let (low_cursors, high_cursors) = cursors.split_at_mut(cursors.len() / 2);
    let digit_bits = low_cursors.len().ilog2();
    let mut high_pass = RadixPass { cursors: high_cursors, shift: unsorted_bits + digit_bits };
    let mut low_pass = RadixPass { cursors: low_cursors, shift: unsorted_bits };
    for point in &*part {
        low_pass.count(point.hash());
        high_pass.count(point.hash());
    }
    low_pass.distribute(part, buffer);
    high_pass.distribute(buffer, part);
    sort_unsorted_runs(part, unsorted_bits);
}

/// One pass of a radix sort. Each cursor first counts the points with one value of the digit, and
/// then holds the output position of the next such point.
struct RadixPass<'a> {
    /// The length is a power of two.
    cursors: &'a mut [u32],
    shift: u32,
}

impl RadixPass<'_> {
    #[inline]
    fn cursor_mut(&mut self, hash: u32) -> &mut u32 {
        &mut self.cursors[(hash >> self.shift) as usize & (self.cursors.len() - 1)]
    }

    #[inline]
    fn count(&mut self, hash: u32) {
        *self.cursor_mut(hash) += 1;
    }

    /// Converts the counts to start positions, by an exclusive prefix sum.
    #[inline]
    fn convert_counts_to_positions(&mut self) {
        let mut start = 0;
        for cursor in &mut *self.cursors {
            start += std::mem::replace(cursor, start);
        }
    }

    /// Returns the output position for `hash`, and advances its cursor.
    #[inline]
    fn take_position(&mut self, hash: u32) -> usize {
        let cursor = self.cursor_mut(hash);
        std::mem::replace(cursor, *cursor + 1) as usize
    }

    #[inline]
    fn distribute(&mut self, source: &[Point], destination: &mut [Point]) {
        self.convert_counts_to_positions();
        for point in source {
            destination[self.take_position(point.hash())] = *point;
        }
    }
}

/// Sorts the few runs of points that differ only in their `unsorted_bits` and are out of order.
fn sort_unsorted_runs(mut points: &mut [Point], unsorted_bits: u32) {
    while let Some(index) = find_first_descent(points) {
        let prefix = points[index].hash() >> unsorted_bits;
        let is_in_run = |point: &&Point| point.hash() >> unsorted_bits == prefix;
        let start = index - points[..index].iter().rev().take_while(is_in_run).count();
        let end = index + points[index..].iter().take_while(is_in_run).count();
        points[start..end].sort_unstable();
        points = &mut points[end..];
    }
}

/// Returns the index of the first point that is less than its predecessor. Not inlined, because it
/// then compiles to a tighter loop.
#[inline(never)]
fn find_first_descent(points: &[Point]) -> Option<usize> {
    let mut previous = Point::default();
    points.iter().position(|&point| std::mem::replace(&mut previous, point) > point)
}
