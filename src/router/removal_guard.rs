//! Detects a truncated list of nodes by how much weight it removes.

use super::snapshot::Snapshot;
use crate::error::BuildError;
use crate::health::events::Health;
use crate::ring::member::Member;

/// A list may remove this percentage of the total weight without draining or staging it first.
const MAX_REMOVED_PERCENT: u64 = 10;

/// Fails if `is_removed` matches two or more nodes that are not drained, ejected or staged, and
/// that together have over [`MAX_REMOVED_PERCENT`] of the weight.
pub(crate) fn check_removals<T>(
    serving: &Snapshot<T>,
    is_removed: impl Fn(&str) -> bool,
) -> Result<(), BuildError> {
    let is_abruptly_removed = |node: &&Member<T>| {
        is_removed(node.name())
            && node.health() == Health::Up
            && serving.rings().all(|(_, ring)| ring.node(node.name()).is_some())
    };
    let nodes = serving.current().nodes();
    let removed_nodes: Vec<_> = nodes.iter().filter(is_abruptly_removed).collect();
    let removed_weight: u64 = removed_nodes.iter().map(|node| u64::from(node.weight())).sum();
    let total_weight: u64 = nodes.iter().map(|node| u64::from(node.weight())).sum();
    if removed_nodes.len() < 2 || 100 * removed_weight <= MAX_REMOVED_PERCENT * total_weight {
        return Ok(());
    }
    Err(BuildError::MassRemoval {
        node: removed_nodes[0].name().into(),
        node_count: removed_nodes.len(),
        weight_percent: (100.0 * removed_weight as f64 / total_weight as f64).round() as u32,
    })
}
