//! Corrects a list from discovery, so that one invalid entry does not block the others.

use std::collections::{HashMap, HashSet};

use super::rings::Rings;
use super::writer::{NodeIndex, find_node_by_name};
use crate::error::BuildError;
use crate::node::{Node, Profile, normalize_labels};
use crate::ring::needs::MAX_CAPABILITIES;

/// Sorts `nodes` by name, and returns the errors that were corrected.
/// [`Router::set_nodes`](crate::Router::set_nodes) documents each correction.
pub(super) fn sanitize_nodes<T, U>(
    nodes: &mut Vec<Node<U>>,
    rings: &Rings<T>,
    serving: &[NodeIndex<'_, T>],
) -> Vec<BuildError> {
    let mut faults = Vec::new();
    nodes.retain(|node| {
        let Err(fault) = node.profile.check() else { return true };
        faults.push(fault);
        false
    });
    remove_duplicates(nodes, &mut faults);
    limit_capabilities(nodes, serving, &mut faults);
    if let Some(partition_count) =
        rings.iter().filter_map(|(_, ring)| ring.kind().partitions()).min()
    {
        remove_invalid_pins(nodes, partition_count, serving, &mut faults);
    }
    limit_weights(nodes, rings, serving, &mut faults);
    faults
}

/// Sorts `nodes` by name, and keeps the entry with the largest weight for each name.
fn remove_duplicates<U>(nodes: &mut Vec<Node<U>>, faults: &mut Vec<BuildError>) {
    nodes.sort_by(|a, b| a.name().cmp(b.name()).then(b.weight().cmp(&a.weight())));
    nodes.dedup_by(|node, previous| {
        let is_duplicate = node.name() == previous.name();
        if is_duplicate {
            faults.push(BuildError::DuplicateName { node: node.name().into() });
        }
        is_duplicate
    });
}

fn limit_capabilities<T, U>(
    nodes: &mut [Node<U>],
    serving: &[NodeIndex<'_, T>],
    faults: &mut Vec<BuildError>,
) {
    let all_names: HashSet<_> = nodes.iter().flat_map(Node::capabilities).collect();
    if all_names.len() <= MAX_CAPABILITIES {
        return;
    }
    // Accept the capabilities that are in service first, so that a new node displaces none of them.
    let mut accepted_names: HashSet<Box<str>> = HashSet::new();
    for node in &*nodes {
        let old_names = find_node_by_name(serving, &node.profile)
            .map_or(&[][..], |old| old.profile.capabilities());
        accepted_names.extend(
            node.profile.capabilities().iter().filter(|name| old_names.contains(name)).cloned(),
        );
    }
    for Node { profile, .. } in nodes {
        for name in profile.capabilities().to_vec() {
            if accepted_names.len() < MAX_CAPABILITIES || accepted_names.contains(&name) {
                accepted_names.insert(name);
                continue;
            }
            profile.edit_details(|details| {
                details.capabilities =
                    normalize_labels(details.capabilities.iter().filter(|&other| *other != name));
            });
            faults.push(BuildError::TooManyCapabilities {
                node: profile.name().into(),
                capability: name.into(),
                limit: MAX_CAPABILITIES,
            });
        }
    }
}

fn remove_invalid_pins<T, U>(
    nodes: &mut [Node<U>],
    partition_count: u32,
    serving: &[NodeIndex<'_, T>],
    faults: &mut Vec<BuildError>,
) {
    // Claim the pins that are in service first, so that a new node takes none of them.
    let mut pin_owners = HashMap::new();
    for node in nodes.iter().filter(|node| !node.pins().is_empty()) {
        let old_pins = find_node_by_name(serving, &node.profile).map_or(&[][..], Node::pins);
        let kept_pins = old_pins.iter().filter(|pin| node.pins().binary_search(pin).is_ok());
        pin_owners.extend(kept_pins.map(|&pin| (pin, node.name().to_owned())));
    }
    for Node { profile, .. } in nodes {
        if let Err(fault) = profile.register_pins(partition_count, &mut pin_owners) {
            profile.edit_details(|details| details.pins = Box::default());
            faults.push(fault);
        }
    }
}

/// If `nodes` exceed the point limit, each node that alone needs over half of the limit keeps its
/// serving weight, or is removed if it is new.
fn limit_weights<T, U>(
    nodes: &mut Vec<Node<U>>,
    rings: &Rings<T>,
    serving: &[NodeIndex<'_, T>],
    faults: &mut Vec<BuildError>,
) {
    let check_points = |nodes: &[&Profile], limit| {
        rings.iter().try_for_each(|(_, ring)| ring.kind().check_points(nodes, limit))
    };
    let point_limit = rings.current.point_limit;
    if check_points(&Vec::from_iter(nodes.iter().map(|node| &node.profile)), point_limit).is_ok() {
        return;
    }
    nodes.retain_mut(|Node { profile, .. }| {
        let Err(fault) = check_points(&[profile], point_limit / 2) else { return true };
        faults.push(fault);
        let Some(old) = find_node_by_name(serving, profile) else { return false };
        profile.weight = old.weight();
        true
    });
}
