//! The capability index, which lets one ring serve every combination of capabilities.
//!
//! A lookup walks the shared ring to the first eligible node. If one node in 100 has a capability,
//! it skips about 100 points. So the rarest capabilities get small rings of their own, within a
//! budget of points.

use std::{collections::BTreeMap, sync::Arc};

use super::domains::{Domains, Spread};
use super::mask::Mask;
use super::needs::{Capability, MAX_CAPABILITIES, Needs, hash_capability};
use super::{eligibility::Eligibility, tiers::TierList};
use crate::bits;
use crate::error::BuildError;
use crate::node::Profile;
use crate::placement::{NodeId, any::Placement};

/// A capability on more than this percentage of the weight gets no ring of its own, because a walk
/// of the shared ring finds it quickly.
const MAX_RARE_WEIGHT_PERCENT: usize = 60;
/// Together, the capability rings may have `1 / POINT_BUDGET_DIVISOR` of the shared ring's point
/// count, or [`MIN_POINT_BUDGET`] points if that is more.
const POINT_BUDGET_DIVISOR: usize = 6;
const MIN_POINT_BUDGET: usize = 1 << 16;
/// The maximum number of zones or hosts that are counted. With more domains than this, a replica
/// search seldom exhausts them.
const MAX_TRACKED_DOMAIN_COUNT: usize = 16;
/// The maximum number of nodes that [`Classes::sample_nodes`] yields.
const MAX_SAMPLE_SIZE: u32 = 256;

/// An entry of [`Classes::bits`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct CapabilitySlot {
    id: u64,
    /// The capability's bit, or 0 if the slot is free.
    mask: Mask,
}

/// The capabilities and failure domains of one ring's nodes.
pub(crate) struct Classes {
    /// An open-addressed hash table from a capability's id to its bit.
    pub(crate) bits: Box<[CapabilitySlot]>,
    /// Each node's capabilities; empty if no node has any.
    masks: Box<[Mask]>,
    /// The transpose of `masks`: for each group of 64 nodes, one bitset word for each capability.
    node_bitsets: Box<[u64]>,
    capability_count: usize,
    node_count: usize,
    domains: Domains,
    /// The union of the capabilities in each zone; `None` if there are more than
    /// [`MAX_TRACKED_DOMAIN_COUNT`] zones.
    zone_masks: Option<Box<[Mask]>>,
    /// As `zone_masks`, for hosts.
    host_masks: Option<Box<[Mask]>>,
}

impl Classes {
    pub(super) fn new(nodes: &[&Profile]) -> Result<Self, BuildError> {
        let capabilities = list_capabilities_by_rarity(nodes)?;
        // At most a quarter of the slots are used, so probing is short and always ends.
        let slot_count = (4 * capabilities.len()).next_power_of_two();
        let mut bit_table = vec![CapabilitySlot::default(); slot_count];
        for (bit, name) in capabilities.iter().enumerate() {
            let id = hash_capability(name);
            let slot = find_slot(&bit_table, id);
            bit_table[slot] = CapabilitySlot { id, mask: 1 << bit };
        }
        let compute_mask = |node: &&Profile| {
            let ids = node.capabilities().iter().map(|name| hash_capability(name));
            ids.fold(0, |mask, id| mask | bit_table[find_slot(&bit_table, id)].mask)
        };
        let masks: Box<[Mask]> = if capabilities.is_empty() {
            Box::default()
        } else {
            nodes.iter().map(compute_mask).collect()
        };

        let word_count = nodes.len().div_ceil(64);
        let mut node_bitsets = vec![0; word_count * capabilities.len()];
        for (node_index, &mask) in masks.iter().enumerate() {
            let row = &mut node_bitsets[node_index / 64 * capabilities.len()..];
            for capability in bits::iter_set_bits(mask) {
                row[capability] |= 1 << (node_index % 64);
            }
        }
        let domains = Domains::new(nodes);
        Ok(Self {
            zone_masks: collect_domain_masks(nodes, &domains, &masks, Spread::Zone),
            host_masks: collect_domain_masks(nodes, &domains, &masks, Spread::Host),
            domains,
            bits: bit_table.into(),
            masks,
            node_bitsets: node_bitsets.into(),
            capability_count: capabilities.len(),
            node_count: nodes.len(),
        })
    }

    /// Builds a ring for each of the rarest capabilities, indexed by bit. `previous` holds the
    /// classes and capability rings of a ring with the same `placement`, if there is one; its rings
    /// are reused if no node's capabilities changed.
    pub(super) fn build_capability_rings(
        &self,
        placement: &Placement,
        previous: Option<(&Self, &Arc<[Placement]>)>,
    ) -> Result<Arc<[Placement]>, BuildError> {
        let Some(points) = placement.as_points() else { return Ok(Arc::default()) };
        let mut remaining_budget = (points.len() / POINT_BUDGET_DIVISOR).max(MIN_POINT_BUDGET);
        let mut ring_count = 0;
        for capability in 0..self.capability_count {
            let ids = self.iter_nodes(1 << capability, self.masks.len());
            let point_count: usize = ids.map(|id| points.count(id)).sum();
            let is_rare =
                point_count as u64 * 100 <= points.len() as u64 * MAX_RARE_WEIGHT_PERCENT as u64;
            if !is_rare || point_count > remaining_budget {
                break;
            }
            remaining_budget -= point_count;
            ring_count += 1;
        }

        if ring_count == 0 {
            return Ok(Arc::default());
        }
        if let Some((classes, rings)) = previous
            && classes.masks == self.masks
        {
            return Ok(rings.clone());
        }
        Ok(points
            .build_subsets(&self.masks, ring_count)?
            .into_iter()
            .map(Placement::from)
            .collect())
    }

    /// Returns at most [`MAX_SAMPLE_SIZE`] evenly spaced nodes among those with the capabilities
    /// in `required_mask`, and the number of nodes that each one represents.
    pub(crate) fn sample_nodes(&self, required_mask: Mask) -> (impl Iterator<Item = NodeId>, u32) {
        let words = self.iter_words(required_mask, self.node_count);
        let step = words.clone().map(u64::count_ones).sum::<u32>().div_ceil(MAX_SAMPLE_SIZE).max(1);
        (bits::iter_every_nth_set_bit(words, step).map(|index| NodeId(index as u32)), step)
    }

    #[inline(always)]
    pub(crate) fn resolve_needs(&self, needs: &Needs) -> Eligibility {
        let Some(required_mask) = self.resolve_mask(needs.capabilities()) else {
            return Eligibility::NONE;
        };
        match needs.tiers() {
            None => Eligibility::from_mask(required_mask),
            Some(tiers) => Eligibility::from_tiers(required_mask, self.resolve_tiers(tiers)),
        }
    }

    /// A tier that names a capability that no node has is left out.
    #[inline(never)]
    fn resolve_tiers(&self, tiers: &[Box<[Capability]>]) -> TierList {
        TierList::new(tiers.iter().filter_map(|tier| self.resolve_mask(tier)))
    }

    /// `None` if no node has one of the capabilities.
    #[inline(always)]
    fn resolve_mask(&self, capabilities: &[Capability]) -> Option<Mask> {
        capabilities.iter().try_fold(0, |mask, capability| {
            let bit = self.bits[find_slot(&self.bits, capability.id)].mask;
            (bit != 0).then_some(mask | bit)
        })
    }

    /// A node's capabilities.
    #[inline(always)]
    pub(crate) fn get_mask(&self, node: NodeId) -> Mask {
        self.masks.get(node.index()).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub(super) fn has_capabilities(&self, node: NodeId, required_mask: Mask) -> bool {
        // `masks` is empty only if no node has a capability, and then `required_mask` is 0.
        self.masks.get(node.index()).is_none_or(|offered_mask| required_mask & !offered_mask == 0)
    }

    /// Yields the bitset of the nodes that have the capabilities in `required_mask`, 64 nodes in
    /// each word.
    pub(super) fn iter_words(
        &self,
        required_mask: Mask,
        node_count: usize,
    ) -> impl Iterator<Item = u64> + Clone {
        (0..node_count.div_ceil(64))
            .map(move |word_index| self.get_word(required_mask, word_index, node_count))
    }

    /// Returns the word at `word_index` of [`iter_words`](Self::iter_words).
    #[inline]
    pub(super) fn get_word(
        &self,
        required_mask: Mask,
        word_index: usize,
        node_count: usize,
    ) -> u64 {
        // A bit for each node that exists: the last word may cover fewer than 64.
        let all_nodes = u64::MAX >> (64 - (node_count - 64 * word_index).min(64));
        let row = &self.node_bitsets[word_index * self.capability_count..];
        bits::iter_set_bits(required_mask)
            .fold(all_nodes, |nodes, capability| nodes & row[capability])
    }

    pub(super) fn iter_nodes(
        &self,
        required_mask: Mask,
        node_count: usize,
    ) -> impl Iterator<Item = NodeId> + Clone {
        bits::iter_set_bits_in_words(self.iter_words(required_mask, node_count))
            .map(|index| NodeId(index as u32))
    }

    /// See [`Domains::get_id`].
    #[inline]
    pub(crate) fn get_domain_id(&self, node: NodeId, spread: Spread) -> u64 {
        self.domains.get_id(node, spread)
    }

    /// Returns an upper bound on the number of replicas that can be in distinct failure domains:
    /// `usize::MAX` if there are too many domains to track.
    #[inline]
    pub(super) fn count_domains(&self, required_mask: Mask, spread: Spread) -> usize {
        let count_eligible = |masks: &[Mask]| {
            masks.iter().filter(|&offered_mask| required_mask & !offered_mask == 0).count()
        };
        let domain_masks = if spread == Spread::Host { &self.host_masks } else { &self.zone_masks };
        domain_masks.as_deref().map_or(usize::MAX, count_eligible)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let domain_mask_count: usize =
            self.zone_masks.iter().chain(&self.host_masks).map(|masks| masks.len()).sum();
        let word_count = self.masks.len() + self.node_bitsets.len() + domain_mask_count;
        self.domains.heap_bytes() + size_of_val(&*self.bits) + word_count * size_of::<u64>()
    }
}

/// Returns the slot of `table` that holds `id`, or the free slot where it would be inserted. The
/// length of `table` must be a power of two.
#[inline]
fn find_slot(table: &[CapabilitySlot], id: u64) -> usize {
    let mut slot = id as usize;
    loop {
        slot &= table.len() - 1;
        if table[slot].id == id || table[slot].mask == 0 {
            return slot;
        }
        slot += 1;
    }
}

/// Returns every capability, in ascending order of the total weight of the nodes that have it.
fn list_capabilities_by_rarity<'a>(nodes: &[&'a Profile]) -> Result<Vec<&'a str>, BuildError> {
    let mut weights = BTreeMap::new();
    for node in nodes {
        for name in node.capabilities() {
            *weights.entry(&**name).or_insert(0) += u64::from(node.weight);
            if weights.len() > MAX_CAPABILITIES {
                return Err(BuildError::TooManyCapabilities {
                    node: node.name().into(),
                    capability: name.to_string(),
                    limit: MAX_CAPABILITIES,
                });
            }
        }
    }
    let mut capabilities: Vec<_> = weights.keys().copied().collect();
    capabilities.sort_by_key(|name| weights[name]);
    Ok(capabilities)
}

/// Returns the union of the capabilities of the undrained nodes in each failure domain, or `None`
/// if there are more than [`MAX_TRACKED_DOMAIN_COUNT`] domains.
fn collect_domain_masks(
    nodes: &[&Profile],
    domains: &Domains,
    masks: &[Mask],
    spread: Spread,
) -> Option<Box<[Mask]>> {
    let mut domain_ids = [0; MAX_TRACKED_DOMAIN_COUNT];
    let mut domain_masks = [0; MAX_TRACKED_DOMAIN_COUNT];
    let mut domain_count = 0;
    for (node_index, node) in nodes.iter().enumerate() {
        if node.is_drained {
            continue;
        }
        let id = domains.get_id(NodeId(node_index as u32), spread);
        let index = domain_ids[..domain_count]
            .iter()
            .position(|&other| other == id)
            .unwrap_or(domain_count);
        if index == MAX_TRACKED_DOMAIN_COUNT {
            return None;
        }
        domain_ids[index] = id;
        domain_masks[index] |= masks.get(node_index).unwrap_or(&0);
        domain_count = domain_count.max(index + 1);
    }
    Some(domain_masks[..domain_count].into())
}
