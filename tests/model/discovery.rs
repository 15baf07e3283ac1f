//! A model of service discovery, and the invariants that hold after each `Router::set_nodes`.

use std::collections::BTreeSet;
use std::sync::Arc;

use compact_ketama::{Node, Router};

use super::inputs::{AnyNode, Nodes, index_by_name};

pub struct Discovery {
    list: Nodes,
    /// The names that discovery lists but an operator has removed.
    kept_out_names: BTreeSet<String>,
    /// The names that an operator has changed, whose settings may differ from the list's.
    overridden_names: BTreeSet<String>,
}

impl Discovery {
    pub fn new(list: Nodes) -> Self {
        Self { list, kept_out_names: BTreeSet::new(), overridden_names: BTreeSet::new() }
    }

    pub fn iter_listed(&self) -> impl Iterator<Item = Node> {
        self.list.values().cloned()
    }

    /// Removes one node for each set bit of `removal_mask`, and then inserts or replaces `node`.
    pub fn edit_list(&mut self, mut removal_mask: u16, node: Option<AnyNode>) {
        self.list.retain(|_, _| {
            removal_mask = removal_mask.rotate_left(1);
            removal_mask & 1 == 0
        });
        self.list.extend(index_by_name(node.map(AnyNode::to_node)));
    }

    /// Records an operator's change, given the nodes of each ring `before` and `after` it.
    pub fn record_operator_change(&mut self, before: &[Nodes], after: &[Nodes]) {
        let contains_name =
            |rings: &[Nodes], name| rings.iter().any(|nodes| nodes.contains_key(name));
        for name in before.iter().chain(after).flat_map(Nodes::keys) {
            if before.iter().chain(after).any(|nodes| nodes.get(name) != before[0].get(name)) {
                self.overridden_names.insert(name.clone());
            }
            if contains_name(after, name) {
                self.kept_out_names.remove(name);
            } else if after.len() < before.len() || self.list.contains_key(name) {
                self.kept_out_names.insert(name.clone());
            }
        }
    }

    /// Gives the list to `router`, checks the result, and returns each ring's nodes afterwards.
    pub fn publish_list(&mut self, router: &Router, before: &[Nodes]) -> Vec<Nodes> {
        let applied = router.set_nodes(self.list.values().cloned()).unwrap();
        let snapshot = router.snapshot();
        let get_nodes = |ring: &compact_ketama::Ring| {
            index_by_name(ring.nodes().iter().map(|node| node.node().clone()))
        };
        let after: Vec<_> = snapshot.rings().map(|(_, ring)| get_nodes(ring)).collect();
        assert_eq!(applied.is_empty(), before == after);
        assert!(router.set_nodes(self.list.values().cloned()).unwrap().is_empty());
        assert!(Arc::ptr_eq(&snapshot, &router.snapshot()), "the same list was published twice");

        self.kept_out_names.retain(|name| self.list.contains_key(name));
        assert!(snapshot.kept_out().eq(&self.kept_out_names));
        for name in before.iter().chain(&after).chain([&self.list]).flat_map(Nodes::keys) {
            let [old, new] = [before, &after]
                .map(|rings| [&rings[0], rings.last().unwrap()].map(|nodes| nodes.get(name)));
            self.check_node(name, old, new);
        }
        after
    }

    /// `old` and `new` each hold the node as it is in the current ring and in the next ring.
    fn check_node(&self, name: &str, old: [Option<&Node>; 2], new: [Option<&Node>; 2]) {
        let listed_node = self.list.get(name);
        match (old, listed_node) {
            _ if self.kept_out_names.contains(name) => assert_eq!(new, [None; 2]),
            _ if !self.overridden_names.contains(name) => assert_eq!(new, [listed_node; 2]),
            ([None, Some(_)], _) => assert_eq!(new, old, "a staged join changed"),
            ([Some(_), None], _) => {
                assert_eq!(new.map(|node| node.is_some()), [listed_node.is_some(), false])
            }
            ([Some(current), Some(next)], Some(_)) if current.weight() != next.weight() => {
                let [current_weight, staged_weight] = new.map(|node| node.unwrap().weight());
                assert_eq!(staged_weight, next.weight(), "a staged weight changed");
                assert_ne!(current_weight, staged_weight, "a staged weight changed");
            }
            (_, Some(_)) => assert!(new[0].is_some()),
            (_, None) => assert!(new == old || new == [None; 2]),
        }
    }
}
