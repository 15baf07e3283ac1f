//! The ketama ring: a key goes to the first point at or above its hash.

pub(crate) mod chain;
#[cfg(feature = "v3")]
mod fine_index;
mod index;
pub(crate) mod layout;
#[cfg(feature = "v3")]
mod low_bits;
mod merge;
#[cfg(feature = "v3")]
mod planes;
#[cfg(feature = "v3")]
mod smooth;
mod sort;
pub(crate) mod store;
mod v1;
#[cfg(feature = "v2")]
mod v2;

use std::ops::RangeInclusive;

use chain::Chain;
use index::get_slot;
use layout::{Packing, Point};
#[cfg(feature = "v3")]
use smooth::DrawParameters;
use sort::Source;
use store::{AnyStore, Shape, with_store};

use super::{Cursor, NodeFilter, NodeId, Scan, enumerate_nodes};
use crate::error::BuildError;

/// The number of points that a search scans before it checks whether the filter includes any node.
const SHORT_SCAN_LEN: usize = 64;
/// Rings with fewer points stay in the CPU cache, so prefetching does not help them.
const MIN_PREFETCH_POINT_COUNT: usize = 1 << 19;

/// Every node's points, sorted. Points with equal hashes are all kept, the tie's winner first, so
/// that skipping a node is equivalent to removing it.
pub(crate) struct Points {
    store: AnyStore,
    shape: Shape,
    /// Indexed by node ID.
    chains: Box<[Chain]>,
    /// Whether `chains` can regenerate the points. If false, the points came from explicit lists,
    /// and only the `len` of each chain is valid.
    is_chained: bool,
}

/// The progress of one ring in [`Points::build_subsets`].
#[derive(Clone, Default)]
struct SubsetOutput {
    written_count: usize,
    /// The subset's points in the current window, which have not been written yet.
    pending_points: Vec<Point>,
}

fn count_points(sources: impl Iterator<Item = impl Source>) -> usize {
    sources.map(Source::len).sum()
}

impl Points {
    pub(super) fn from_chains(packing: Packing, chains: Box<[Chain]>) -> Result<Self, BuildError> {
        let mut points = Self::zeroed(packing, chains)?;
        let sources = enumerate_nodes(&points.chains).map(|(node, &chain)| (node, chain));
        with_store!(&mut points.store, store => sort::fill(store, sources, |_| ()));
        Ok(points)
    }

    /// Builds a ring from explicit lists of hashes. `lists` must be in the order in which their
    /// nodes win ties.
    #[cfg(feature = "memcached")]
    pub(super) fn from_lists(
        packing: Packing,
        lists: &[(NodeId, Vec<u32>)],
    ) -> Result<Self, BuildError> {
        let mut chains = vec![Chain { first: 0, len: 0 }; lists.len()];
        for (node, list) in lists {
            chains[node.index()].len = list.len() as u32;
        }
        let mut points = Self { is_chained: false, ..Self::zeroed(packing, chains.into())? };

        // During the sort, a point carries its index in `lists` instead of its node ID, so that
        // ties are ordered as `lists` is.
        let sources = enumerate_nodes(lists).map(|(list_index, (_, list))| (list_index, &**list));
        let renumber = |points: &mut [Point]| {
            for point in points {
                *point = Point::new(point.hash(), lists[point.node().index()].0);
            }
        };
        with_store!(&mut points.store, store => sort::fill(store, sources, renumber));
        Ok(points)
    }

    fn zeroed(packing: Packing, chains: Box<[Chain]>) -> Result<Self, BuildError> {
        let len = count_points(chains.iter().copied());
        let shape = Shape::new(packing, len, chains.len());
        Ok(Self { store: AnyStore::zeroed(shape, len)?, shape, chains, is_chained: true })
    }

    pub(crate) fn len(&self) -> usize {
        with_store!(&self.store, store => store.len())
    }

    /// Returns the number of points that `node` has.
    pub(crate) fn count(&self, node: NodeId) -> usize {
        self.chains[node.index()].len()
    }

    #[inline(always)]
    pub(crate) fn first(&self, hash: u32) -> Option<NodeId> {
        match &self.store {
            #[cfg(feature = "v3")]
            AnyStore::Smooth(store) => store.find_first_drawn(hash),
            any_store => {
                with_store!(any_store, store => {
                    store.node(store.position(hash)).or_else(|| store.node(0))
                })
            }
        }
    }

    #[inline(always)]
    pub(super) fn find(
        &self,
        hash: u32,
        cursor: &mut Cursor,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        let mut scan = match *cursor {
            Cursor::Scanning(scan) => scan,
            Cursor::Start | Cursor::Scored(_) => {
                Scan { position: self.position(self.get_start_hash(hash)), scanned_count: 0 }
            }
        };
        let (found_node, scan) = match self.scan(hash, &mut scan, SHORT_SCAN_LEN, filter) {
            None => self.find_sparse(hash, scan, filter),
            found_node => (found_node, scan),
        };
        *cursor = Cursor::Scanning(scan);
        found_node
    }

    /// Returns the nodes of the first `N` points in the order of `hash`, or `None` if the ring
    /// wraps within them.
    #[inline(always)]
    pub(super) fn peek_nodes<const N: usize>(&self, hash: u32) -> Option<[NodeId; N]> {
        match &self.store {
            #[cfg(feature = "v3")]
            AnyStore::Smooth(store) => store.peek_drawn_nodes(hash),
            any_store => with_store!(any_store, store => store.nodes(store.position(hash))),
        }
    }

    /// Returns the hash at which the search for a key with `hash` starts.
    #[inline(always)]
    fn get_start_hash(&self, hash: u32) -> u32 {
        match self.store {
            #[cfg(feature = "v3")]
            AnyStore::Smooth(_) => DrawParameters::from_hash(hash).position,
            _ => hash,
        }
    }

    /// Brings the points for a batch of hashes into the cache.
    ///
    /// A lookup on a large ring waits for the index, and then for the points. Here each kind of
    /// read has its own tight loop, in which the processor overlaps dozens of cache misses.
    pub(crate) fn prefetch(&self, hashes: impl Iterator<Item = u32>) {
        if self.len() >= MIN_PREFETCH_POINT_COUNT {
            with_store!(&self.store, store => {
                store.prefetch(hashes.map(|hash| self.get_start_hash(hash)))
            });
        }
    }

    /// The position of the first point at or above `hash`, or the length if there is none.
    #[inline]
    pub(crate) fn position(&self, hash: u32) -> usize {
        with_store!(&self.store, store => store.position(hash))
    }

    /// Scans up to `limit` points, wrapping at the end of the ring. Returns the first node that
    /// `filter` includes, and leaves `scan` just after its point.
    #[cfg_attr(not(feature = "v3"), expect(unused_variables, reason = "only a smooth ring draws"))]
    #[inline(always)]
    fn scan(
        &self,
        hash: u32,
        scan: &mut Scan,
        limit: usize,
        filter: impl NodeFilter,
    ) -> Option<NodeId> {
        #[cfg(feature = "v3")]
        if let AnyStore::Smooth(store) = &self.store {
            return store.scan_drawn(hash, scan, limit, filter);
        }
        for _ in 0..limit {
            let node = self.node(scan.position).or_else(|| {
                scan.position = 0;
                self.node(0)
            })?;
            scan.position += 1;
            if filter.includes(node) {
                return Some(node);
            }
        }
        None
    }

    #[inline(always)]
    fn node(&self, position: usize) -> Option<NodeId> {
        with_store!(&self.store, store => store.node(position))
    }

    /// Continues a search when included points are rare. Returns the node and the updated `scan`.
    ///
    /// If k of the ring's n points are included, a scan passes about n / k points to reach one. So
    /// if k is under √n, generating all k points is faster than scanning.
    #[cold]
    fn find_sparse(
        &self,
        hash: u32,
        mut scan: Scan,
        filter: impl NodeFilter,
    ) -> (Option<NodeId>, Scan) {
        let candidates =
            filter.iter_included(self.chains.len()).filter(|&node| self.count(node) > 0);
        // The fold stops as soon as the candidates' points exceed the budget of √n.
        let subtract_points = |budget: usize, node| budget.checked_sub(self.count(node));
        let has_few_points = self.is_chained
            && candidates.clone().try_fold(self.len().isqrt(), subtract_points).is_some();
        let found_node = match self.store {
            _ if !has_few_points => self.scan(hash, &mut scan, self.len(), filter),
            #[cfg(feature = "v3")]
            AnyStore::Smooth(_) => self.find_by_generating(candidates, |point| {
                DrawParameters::from_hash(hash).rank(point)
            }),
            _ => self.find_by_generating(candidates, |point| point.wrapping_sub(hash)),
        };
        (found_node, scan)
    }

    /// Generates every point of `nodes`, and returns the node of the point with the lowest `rank`.
    fn find_by_generating<R: Ord + Copy>(
        &self,
        nodes: impl Iterator<Item = NodeId>,
        rank: impl Fn(u32) -> R,
    ) -> Option<NodeId> {
        nodes.min_by_key(|node| {
            let chain = self.chains[node.index()];
            let mut best = rank(chain.first);
            chain.for_each(|point| best = best.min(rank(point)));
            best
        })
    }

    /// Returns the node at `position`, and the position of the next point with a different hash.
    /// That position wraps to 0 at the end of the ring.
    #[inline]
    pub(crate) fn get_node_and_next_position(&self, position: usize) -> Option<(NodeId, usize)> {
        with_store!(&self.store, store => {
            let node = store.node(position)?;
            let next =
                (position + 1..store.len()).find(|&next| !store.has_same_hash_as_previous(next));
            Some((node, next.unwrap_or(0)))
        })
    }

    /// Replaces the contents of `points` with the points whose hashes are in `hashes`.
    pub(crate) fn read(&self, hashes: RangeInclusive<u32>, points: &mut Vec<Point>) {
        let slot = |hash: &u32| get_slot(*hash, self.store.index().slot_bits);
        self.store.read(slot(hashes.start())..slot(hashes.end()) + 1, points);
        points.truncate(points.partition_point(|point| point.hash() <= *hashes.end()));
        points.drain(..points.partition_point(|point| point.hash() < *hashes.start()));
    }

    /// Returns one ring for each of the low `subset_count` bits, with the nodes whose entry in
    /// `masks` has that bit set. Nodes keep their IDs. One pass over the points builds every ring.
    pub(crate) fn build_subsets(
        &self,
        masks: &[u64],
        subset_count: usize,
    ) -> Result<Vec<Self>, BuildError> {
        let allocate_subset = |bit: usize| {
            let filter_chain = |(chain, mask): (&Chain, &u64)| Chain {
                len: if mask >> bit & 1 == 1 { chain.len } else { 0 },
                ..*chain
            };
            let chains = self.chains.iter().zip(masks).map(filter_chain).collect();
            Ok(Self { is_chained: self.is_chained, ..Self::zeroed(self.shape.packing, chains)? })
        };
        let mut subsets = (0..subset_count).map(allocate_subset).collect::<Result<Vec<_>, _>>()?;

        let subset_mask = ((1u128 << subset_count) - 1) as u64;
        let mut window = Vec::new();
        let mut outputs = vec![SubsetOutput::default(); subset_count];
        for slots in self.store.windows() {
            self.store.read(slots, &mut window);
            for &point in &window {
                for bit in crate::bits::iter_set_bits(masks[point.node().index()] & subset_mask) {
                    outputs[bit].pending_points.push(point);
                }
            }
            for (subset, output) in subsets.iter_mut().zip(&mut outputs) {
                subset.store.write(output.written_count, &output.pending_points);
                output.written_count += output.pending_points.len();
                output.pending_points.clear();
            }
        }
        for subset in &mut subsets {
            subset.store.seal();
        }
        Ok(subsets)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        with_store!(&self.store, store => store.heap_bytes()) + size_of_val(&*self.chains)
    }
}
