//! Lists the hash ranges and partitions whose nodes change, for a rebalancer to copy.

use std::ops::{Range, RangeInclusive};
use std::{error::Error, fmt};

use smallvec::SmallVec;

use super::{copies::Copies, overlay::Overlay, sampling::Sample};
use crate::error::BuildError;
use crate::key::KeyHash;
use crate::placement::NodeId;
use crate::placement::partitions::{find_partition, get_partition_start};
use crate::ring::{class::Class, member::Member};

/// Keys whose set of nodes changes, from [`moved_copies`].
#[derive(Debug)]
#[non_exhaustive]
pub struct MovedRange<'a, T = ()> {
    /// The keys' hashes.
    pub hashes: RangeInclusive<KeyHash>,
    /// The partition that `hashes` covers, if both rings have the same number of partitions.
    pub partition: Option<u32>,
    /// The nodes that hold the keys in the old ring, best first.
    pub holders: Vec<&'a Member<T>>,
    /// The nodes of the new ring that need a copy.
    pub gaining: Vec<&'a Member<T>>,
    /// The holders that may delete their copy afterwards.
    pub losing: Vec<&'a Member<T>>,
}

/// The error returned by [`moved_copies`], which has an example.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RangeError {
    /// A ring is smooth or rendezvous, or the two hash keys differently, so keys do not move in
    /// ranges.
    NoRanges,
    /// A memory allocation failed.
    Build(BuildError),
}

impl fmt::Display for RangeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRanges => f.write_str(
                "keys do not move in ranges under rendezvous, a smooth ring or a new key hash",
            ),
            Self::Build(error) => error.fmt(f),
        }
    }
}

impl Error for RangeError {}

/// Every range of hashes, or partition, whose set of nodes differs between two `&Ring`s or
/// [`Class`]es, in ascending order.
///
/// Pass the [`Copies`] and the class that you route with. The result is exact, and takes constant
/// memory. Nodes are matched as in a [`Diff`](super::Diff).
///
/// ```
/// use compact_ketama::analysis::{Copies, RangeError, moved_copies};
/// use compact_ketama::{Change, Kind, Node, Ring};
///
/// let old = Ring::new(Kind::Partitions { count: 64 }, ["a", "b", "c"].map(Node::new))?;
/// let new = old.update([Change::add(Node::new("d"))])?;
/// for range in moved_copies(&old, &new, Copies::new(2))? {
///     assert_eq!(range.holders.len(), 2);
///     assert_eq!(range.gaining[0].name(), "d");
/// }
///
/// let rendezvous_ring = Ring::new(Kind::Rendezvous, [Node::new("a")])?;
/// let error = moved_copies(&old, &rendezvous_ring, Copies::ONE).err();
/// assert_eq!(error, Some(RangeError::NoRanges));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// If keys do not move in ranges, or a memory allocation fails.
pub fn moved_copies<'a, T: 'a>(
    old: impl Into<Class<'a, T>>,
    new: impl Into<Class<'a, T>>,
    copies: Copies,
) -> Result<impl Iterator<Item = MovedRange<'a, T>>, RangeError> {
    let old = old.into().get_owning_tier();
    let new = new.into().get_owning_tier();
    if Sample::choose_for_diff([old, new], copies.count, 1).is_some() {
        return Err(RangeError::NoRanges);
    }
    let overlay = Overlay::new(old, new, copies).map_err(RangeError::Build)?;
    let partition_count =
        old.ring.kind().partitions().filter(|_| old.ring.kind() == new.ring.kind());

    let windows = overlay.iter_windows();
    let mut spans = Default::default();
    let find_moved_segments = move |window| {
        let mut segments = Vec::new();
        overlay.visit_ranges(window, &mut spans, |hashes, old_ids, new_ids| {
            let get_successor = |id: &NodeId| overlay.successors[id.index()];
            let is_retained =
                |id: &NodeId| get_successor(id).is_some_and(|id| new_ids.contains(&id));
            if hashes.is_empty()
                || (old_ids.len() == new_ids.len() && old_ids.iter().all(is_retained))
            {
                return;
            }
            let is_gaining =
                |id: &NodeId| !old_ids.iter().any(|old_id| get_successor(old_id) == Some(*id));
            let nodes = SegmentNodes {
                holders: old_ids.into(),
                gaining: new_ids.iter().copied().filter(is_gaining).collect(),
                losing: old_ids.iter().copied().filter(|id| !is_retained(id)).collect(),
            };
            for (hashes, partition) in split_at_partitions(hashes, partition_count) {
                segments.push(Segment { hashes, partition, nodes: nodes.clone() });
            }
        });
        segments
    };

    let mut segments = windows.flat_map(find_moved_segments).peekable();
    Ok(std::iter::from_fn(move || {
        let mut segment = segments.next()?;
        while let Some(next) = segments.next_if(|next| segment.is_continued_by(next)) {
            segment.hashes.end = next.hashes.end;
        }
        let to_members = |class: Class<'a, T>, ids: &[NodeId]| {
            ids.iter().map(|&id| class.ring.get_member(id)).collect()
        };
        let to_key_hash = |hash: u64| KeyHash::new(hash as u32, old.ring.scheme().hasher);
        let SegmentNodes { holders, gaining, losing } = &segment.nodes;
        Some(MovedRange {
            hashes: to_key_hash(segment.hashes.start)..=to_key_hash(segment.hashes.end - 1),
            partition: segment.partition,
            holders: to_members(old, holders),
            gaining: to_members(new, gaining),
            losing: to_members(old, losing),
        })
    }))
}

/// A [`MovedRange`], or the part of one that lies in one window.
struct Segment {
    hashes: Range<u64>,
    partition: Option<u32>,
    nodes: SegmentNodes,
}

/// The ids of the nodes in the [`MovedRange`] fields of the same names.
#[derive(Clone, PartialEq)]
struct SegmentNodes {
    holders: SmallVec<NodeId, 4>,
    gaining: SmallVec<NodeId, 4>,
    losing: SmallVec<NodeId, 4>,
}

impl Segment {
    fn is_continued_by(&self, next: &Self) -> bool {
        self.hashes.end == next.hashes.start
            && self.partition == next.partition
            && self.nodes == next.nodes
    }
}

/// Splits `hashes` at partition boundaries, or yields it whole if `partition_count` is `None`.
fn split_at_partitions(
    mut hashes: Range<u64>,
    partition_count: Option<u32>,
) -> impl Iterator<Item = (Range<u64>, Option<u32>)> {
    std::iter::from_fn(move || {
        if hashes.is_empty() {
            return None;
        }
        let start = hashes.start;
        let partition = partition_count.map(|count| find_partition(start as u32, count));
        let partition_end = partition
            .zip(partition_count)
            .map(|(index, count)| get_partition_start(index + 1, count));
        hashes.start = partition_end.map_or(hashes.end, |end| end.min(hashes.end));
        Some((start..hashes.start, partition))
    })
}
