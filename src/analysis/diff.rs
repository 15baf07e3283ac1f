//! Measures the keys that move when one ring replaces another.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, marker::PhantomData};

use super::holders::{HASH_COUNT, sum_serving_weight};
use super::sampling::{Sample, Sampling};
use super::{balance::ShareCounts, copies::Copies, overlay::Overlay};
use crate::error::BuildError;
use crate::placement::kind::Kind;
use crate::placement::{NodeId, any::Placement};
use crate::ring::class::Class;

/// Up to this many changed nodes, it is faster to test first whether any of them holds a key. See
/// [`build_move_prefilter`].
const MAX_PREFILTER_CHANGE_COUNT: usize = 64;

/// The keys whose nodes differ between two rings.
///
/// Nodes match by name. But where an [address](crate::Node::with_addr) passes from one name to
/// another, the keys of both count as moved.
///
/// ```
/// use compact_ketama::{Change, Kind, Node, Ring, analysis::Diff};
///
/// let old = Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?;
/// let new = old.update([Change::remove("c")])?;
/// let diff = Diff::between(&old, &new)?;
/// assert_eq!(diff.moved, diff.nodes[2].lost);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
pub struct Diff<'a, T = ()> {
    /// The fraction of the keys whose set of nodes changes.
    pub moved: f64,
    /// The fraction that would move if both rings were perfectly even, and moved no key needlessly.
    /// It is computed from weights alone, so copies that must be spread may need more.
    pub least: f64,
    /// Set if the fractions are estimates.
    pub sampling: Option<Sampling>,
    /// The eligible nodes of both rings, by name.
    pub nodes: Vec<NodeMove<'a>>,
    /// The names that are in both rings but refer to a different machine, because an address has
    /// passed between them and another name.
    pub displaced: Vec<&'a str>,
    rings: PhantomData<&'a T>,
}

/// One node's part in a [`Diff`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct NodeMove<'a> {
    /// The node's name.
    pub name: &'a str,
    /// The fraction of all keys that moves to this node.
    pub gained: f64,
    /// The fraction of all keys that moves off this node.
    pub lost: f64,
}

impl<'a, T> Diff<'a, T> {
    /// Compares the owners in two `&Ring`s or [`Class`]es, of any kinds.
    ///
    /// # Errors
    ///
    /// As [`Balance::of`](super::Balance::of).
    pub fn between(
        old: impl Into<Class<'a, T>>,
        new: impl Into<Class<'a, T>>,
    ) -> Result<Self, BuildError> {
        Self::between_copies(old, new, Copies::ONE)
    }

    /// As [`between`](Self::between), for keys that have several copies.
    /// [`moved_copies`](super::moved_copies) lists the ranges to copy.
    ///
    /// # Errors
    ///
    /// As [`Balance::of`](super::Balance::of).
    pub fn between_copies(
        old: impl Into<Class<'a, T>>,
        new: impl Into<Class<'a, T>>,
        copies: Copies,
    ) -> Result<Self, BuildError> {
        Self::between_with_sample_limit(u64::MAX, old.into(), new.into(), copies)
    }

    /// As [`between_copies`](Self::between_copies), but samples at most `max_key_count` keys if it
    /// must sample. A smaller sample is faster and less accurate.
    ///
    /// # Errors
    ///
    /// As [`Balance::of`](super::Balance::of).
    pub fn between_with_sample_limit(
        max_key_count: u64,
        old: Class<'a, T>,
        new: Class<'a, T>,
        copies: Copies,
    ) -> Result<Self, BuildError> {
        let old = old.get_owning_tier();
        let new = new.get_owning_tier();
        let overlay = Overlay::new(old, new, copies)?;
        let sample = Sample::choose_for_diff([old, new], copies.count, max_key_count);
        let mut counts = MoveCounts::new(&overlay);
        match sample {
            Some(sample) => counts.add_sample(&overlay, sample, copies),
            None => counts.add_all_ranges(&overlay),
        }
        let has_exact_shares = |class| Sample::choose_for_shares(class, copies.count).is_none();
        if sample.is_some() && copies.count == 1 && has_exact_shares(old) && has_exact_shares(new) {
            let old_counts = ShareCounts::from_spans(&overlay.old).hash_counts;
            let new_counts = ShareCounts::from_spans(&overlay.new).hash_counts;
            counts.calibrate(old_counts, new_counts);
        }
        let MoveCounts { moved_count, lost_counts, gained_counts, .. } = counts;

        let mut nodes: BTreeMap<&str, NodeMove> = BTreeMap::new();
        let mut fair_gains: BTreeMap<&str, f64> = BTreeMap::new();
        for (class, hash_counts, is_new) in
            [(old, &lost_counts, false), (new, &gained_counts, true)]
        {
            let total_weight = sum_serving_weight(class) as f64;
            for id in class.iter_serving_ids() {
                let member = class.ring.get_member(id);
                let name = member.name();
                let node = nodes.entry(name).or_insert(NodeMove { name, gained: 0.0, lost: 0.0 });
                let fraction = hash_counts[id.index()] as f64 / HASH_COUNT;
                let fair_share = f64::from(member.weight()) / total_weight;
                let fair_gain = fair_gains.entry(name).or_default();
                if is_new {
                    node.gained = fraction;
                    *fair_gain += fair_share;
                } else {
                    node.lost = fraction;
                    *fair_gain -= fair_share;
                }
            }
        }
        // The total gain and the total loss of fair share differ only if one ring has no nodes.
        let total_gain = fair_gains.values().fold(0.0, |sum, &gain| sum + gain.max(0.0));
        let total_loss = fair_gains.values().fold(0.0, |sum, &gain| sum + (-gain).max(0.0));

        let mut moved = moved_count as f64 / HASH_COUNT;
        let copy_count = overlay.old.copy_count.max(overlay.new.copy_count);
        let least = (total_gain.max(total_loss) * copy_count as f64).min(1.0);
        // A sample can miss a small change. Rendezvous is perfectly even, so at least the
        // fraction `least` of the keys moves.
        let is_rendezvous = [old, new].iter().all(|class| class.ring.kind() == Kind::Rendezvous);
        if moved_count == 0 && is_rendezvous && copies.count == 1 {
            moved = least;
        }
        let sampling = sample.map(|sample| {
            // The standard error of a binomial proportion.
            let error = (moved * (1.0 - moved) / sample.key_count as f64).sqrt();
            Sampling { keys: sample.key_count, error }
        });
        let mut displaced = Vec::new();
        for (node, successor) in old.ring.nodes().iter().zip(&overlay.successors) {
            if successor.is_none() && new.ring.node(node.name()).is_some() {
                displaced.push(node.name());
            }
        }
        Ok(Self {
            moved,
            least,
            sampling,
            nodes: nodes.into_values().collect(),
            displaced,
            rings: PhantomData,
        })
    }
}

/// The number of hashes that move: in total, off each old node, and to each new node.
struct MoveCounts {
    moved_count: u64,
    lost_counts: Vec<u64>,
    gained_counts: Vec<u64>,
    /// Each old node's index in `gained_counts`. Nodes without a successor share one extra entry at
    /// its end.
    successor_indices: Vec<usize>,
    /// For each new node, the value of `range_count` at the last range that it held. It gives a
    /// constant-time membership test that needs no clearing between ranges.
    last_held_range: Vec<u64>,
    range_count: u64,
}

impl MoveCounts {
    fn new<T>(overlay: &Overlay<'_, T>) -> Self {
        let node_count = overlay.new.class.ring.nodes().len();
        let successor_indices: Vec<_> =
            overlay.successors.iter().map(|id| id.map_or(node_count, NodeId::index)).collect();
        Self {
            moved_count: 0,
            lost_counts: vec![0; successor_indices.len()],
            gained_counts: vec![0; node_count + 1],
            successor_indices,
            last_held_range: vec![0; node_count + 1],
            range_count: 0,
        }
    }

    /// Records a range of `hash_count` hashes with its old and new holders. Whether a range moves
    /// is unpredictable, so the code does not branch on it.
    #[inline(always)]
    fn add(&mut self, hash_count: u64, old_ids: &[NodeId], new_ids: &[NodeId]) {
        if let ([old_id], [new_id]) = (old_ids, new_ids) {
            let moved_count =
                hash_count * u64::from(self.successor_indices[old_id.index()] != new_id.index());
            self.moved_count += moved_count;
            self.lost_counts[old_id.index()] += moved_count;
            self.gained_counts[new_id.index()] += moved_count;
            return;
        }
        // Credit every new holder, then cancel the credit of those that already held the range.
        self.range_count += 1;
        for node in new_ids {
            self.last_held_range[node.index()] = self.range_count;
            self.gained_counts[node.index()] += hash_count;
        }
        let mut has_moved = old_ids.len() != new_ids.len();
        for node in old_ids {
            let successor_index = self.successor_indices[node.index()];
            let is_retained = self.last_held_range[successor_index] == self.range_count;
            self.gained_counts[successor_index] -= hash_count * u64::from(is_retained);
            self.lost_counts[node.index()] += hash_count * u64::from(!is_retained);
            has_moved |= !is_retained;
        }
        if has_moved {
            self.moved_count += hash_count;
        }
    }

    /// Corrects sampled counts with the exact number of hashes that each node holds in each ring.
    ///
    /// Those numbers give each node's gain minus its loss. Only the smaller of the gain and the
    /// loss is then taken from the sample, and that is 0 when a single node changes.
    fn calibrate(&mut self, old_counts: Vec<u64>, mut new_counts: Vec<u64>) {
        // Add the entry for nodes without a successor. The loop subtracts the retained hashes from
        // `new_counts`, which leaves the gains.
        new_counts.push(0);
        for ((lost_count, old_count), &successor_index) in
            self.lost_counts.iter_mut().zip(old_counts).zip(&self.successor_indices)
        {
            let retained_count = if new_counts[successor_index] > old_count {
                old_count.saturating_sub(*lost_count)
            } else {
                new_counts[successor_index].saturating_sub(self.gained_counts[successor_index])
            };
            *lost_count = old_count - retained_count;
            new_counts[successor_index] -= retained_count;
        }
        self.moved_count = new_counts.iter().sum::<u64>().max(self.lost_counts.iter().sum());
        self.gained_counts = new_counts;
    }

    fn add_all_ranges<T>(&mut self, overlay: &Overlay<'_, T>) {
        let mut spans = Default::default();
        for window in overlay.iter_windows() {
            overlay.visit_ranges(window, &mut spans, |range, old_ids, new_ids| {
                self.add(range.end - range.start, old_ids, new_ids)
            });
        }
    }

    fn add_sample<T>(&mut self, overlay: &Overlay<'_, T>, sample: Sample, copies: Copies) {
        let mut old_ids = vec![NodeId::default(); overlay.old.copy_count];
        let mut new_ids = vec![NodeId::default(); overlay.new.copy_count];
        let prefilter = build_move_prefilter(overlay, copies);
        for [old_hash, new_hash] in sample.iter_hashes() {
            if prefilter.as_ref().is_none_or(|may_move| may_move(old_hash)) {
                overlay.old.find_holders(old_hash, &mut old_ids);
                overlay.new.find_holders(new_hash, &mut new_ids);
                self.add(sample.hashes_per_key(), &old_ids, &new_ids);
            }
        }
    }
}

/// Returns a predicate that is false for a hash that cannot move, or `None` if no such test
/// applies.
///
/// Between two rendezvous rings, a key can move only if a changed node is among its holders in one
/// of them. Ruling that out is much faster than finding the key's holders.
fn build_move_prefilter<T>(
    overlay: &Overlay<'_, T>,
    copies: Copies,
) -> Option<impl Fn(u32) -> bool> {
    let old = overlay.old.class;
    let new = overlay.new.class;
    let (Placement::Rendezvous(old_rendezvous), Placement::Rendezvous(new_rendezvous)) =
        (&old.ring.placement, &new.ring.placement)
    else {
        return None;
    };
    let mut unmatched_new_ids: BTreeSet<_> = new.iter_serving_ids().collect();
    let mut changed_nodes = Vec::new();
    for id in old.iter_serving_ids() {
        let weight = old.ring.get_member(id).weight();
        let unchanged_successor =
            overlay.successors[id.index()].filter(|&id| new.ring.get_member(id).weight() == weight);
        if !unchanged_successor.is_some_and(|id| unmatched_new_ids.remove(&id)) {
            changed_nodes.push((old, old_rendezvous, id));
        }
    }
    changed_nodes.extend(unmatched_new_ids.into_iter().map(|id| (new, new_rendezvous, id)));

    let is_applicable = old.ring.scheme() == new.ring.scheme() && copies.spread.is_none();
    if !is_applicable || changed_nodes.len() > MAX_PREFILTER_CHANGE_COUNT {
        return None;
    }
    Some(move |hash| {
        changed_nodes.iter().any(|&(class, rendezvous, id)| {
            let serving_filter = class.restrict_filter(move |id| !class.is_drained(id));
            serving_filter
                .is_some_and(|filter| rendezvous.is_among_first(id, hash, copies.count, filter))
        })
    })
}

impl<T> fmt::Debug for Diff<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Diff")
            .field("moved", &self.moved)
            .field("least", &self.least)
            .field("sampling", &self.sampling)
            .finish_non_exhaustive()
    }
}
