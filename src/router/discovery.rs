//! Whole lists of nodes, as service discovery gives them.

use super::inputs::Listing;
use super::side::PerSide;
use super::writer::{Revision, Writer, find_node_by_name, index_nodes};
use super::{Router, applied::Applied, removal_guard::check_removals, sanitize::sanitize_nodes};
use crate::error::BuildError;
use crate::node::Node;

impl<T: Clone> Router<T> {
    /// Takes a whole list of nodes, as discovery gives it, and says what changed. A list that
    /// changes nothing publishes nothing.
    ///
    /// No list undoes what an operator has decided:
    ///
    /// | After this | A list |
    /// |---|---|
    /// | A change is staged | Leaves it staged, whether or not it shows the change. |
    /// | A join is rolled back, or a node removed | Leaves the node [out](crate::Snapshot::kept_out). |
    /// | A node is added, or its join committed | Leaves the node in, until it has been listed and dropped. |
    /// | Another change is made, committed or rolled back | Is ignored where it repeats the setting that was replaced. |
    /// | A node is drained | Leaves it drained, even if it drops the node for a while. |
    /// | A [`ControlState`](crate::ControlState) that was built or written by hand is applied | Changes nothing that it says. |
    ///
    /// A node keeps its payload while it has the same [address](Node::with_addr). If it was given
    /// none, it keeps its payload while the listed one is equal.
    ///
    /// An invalid entry does not block the others. [`Applied::faults`] names it:
    ///
    /// | An entry with | Is |
    /// |---|---|
    /// | Weight 0, or no name | Left out. |
    /// | The name of another | Taken once, at the larger weight. |
    /// | A capability past the limit, or a pin that it cannot have | Taken without that capability, or without pins. |
    /// | Over half of the point limit, in a list that exceeds it | Kept at its present weight, or left out if it is new. |
    ///
    /// # Errors
    ///
    /// If the list as a whole exceeds a limit or fails the
    /// [removal guard](Self::with_removal_guard), or an allocation fails.
    pub fn set_nodes(&self, nodes: impl IntoIterator<Item = Node<T>>) -> Result<Applied, BuildError>
    where
        T: PartialEq,
    {
        self.set_owned_nodes(nodes, |_| true)
    }

    /// As [`set_nodes`](Self::set_nodes), but removes an unlisted node only if `is_owned` is true
    /// for its name.
    pub(super) fn set_owned_nodes(
        &self,
        nodes: impl IntoIterator<Item = Node<T>>,
        is_owned: impl Fn(&str) -> bool,
    ) -> Result<Applied, BuildError>
    where
        T: PartialEq,
    {
        let keeps_payload = |listed: &Node<T>, old: &Node<T>| {
            old.profile.given_addr().is_some() || old.payload() == listed.payload()
        };
        self.apply_list(nodes, is_owned, keeps_payload, |node, _, _| Some(node.payload().clone()))
    }

    /// As [`set_nodes`](Self::set_nodes), but every listed node gets its listed payload.
    pub(super) fn replace_nodes(
        &self,
        nodes: impl IntoIterator<Item = Node<T>>,
    ) -> Result<Applied, BuildError> {
        self.apply_list(nodes, |_| true, |_, _| false, |node, _, _| Some(node.payload().clone()))
    }

    /// As [`set_nodes`](Self::set_nodes), for payloads such as connection pools, which are costly
    /// to make and cannot be compared.
    ///
    /// `make` is called only for a node with a new name or [address](Node::with_addr), and sees the
    /// payload that the name had before. `make` must not change this router.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use compact_ketama::{Kind, Node, Ring, Router};
    ///
    /// struct Pool(String);
    ///
    /// let router = Router::new(Ring::new(Kind::V1, [])?);
    /// let mut pool_count = 0;
    /// for addr in ["10.0.0.1:80", "10.0.0.1:80", "10.0.0.2:80"] {
    ///     router.set_nodes_with([Node::new("cache-a").with_addr(addr)], |node, _old| {
    ///         pool_count += 1;
    ///         Arc::new(Pool(node.addr().into()))
    ///     })?;
    /// }
    /// assert_eq!(pool_count, 2);
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`set_nodes`](Self::set_nodes).
    pub fn set_nodes_with<U>(
        &self,
        nodes: impl IntoIterator<Item = Node<U>>,
        mut make: impl FnMut(&Node<U>, Option<&T>) -> T,
    ) -> Result<Applied, BuildError> {
        let make_unless_kept_out = |node: &Node<U>, old: Option<&T>, is_kept_out: bool| {
            if is_kept_out { None } else { Some(make(node, old)) }
        };
        self.apply_list(nodes, |_| true, |_, _| true, make_unless_kept_out)
    }

    /// `keeps_payload` decides whether a node whose address is unchanged keeps its payload too.
    /// `make_payload` receives the node, the previous payload of its name, and whether it is kept
    /// out.
    fn apply_list<U>(
        &self,
        nodes: impl IntoIterator<Item = Node<U>>,
        is_owned: impl Fn(&str) -> bool,
        keeps_payload: impl Fn(&Node<U>, &Node<T>) -> bool,
        mut make_payload: impl FnMut(&Node<U>, Option<&T>, bool) -> Option<T>,
    ) -> Result<Applied, BuildError> {
        let writer = Writer::lock(self);
        let rings = &writer.serving.rings;
        let serving = writer.index_serving_nodes();
        let mut nodes = Vec::from_iter(nodes);
        let mut faults = sanitize_nodes(&mut nodes, rings, &serving);
        // If the point limit left no node, fail instead of emptying the ring.
        if let ([], Some(fault @ BuildError::TooManyPoints { .. })) = (&*nodes, faults.last()) {
            return Err(fault.clone());
        }

        let previous_state = writer.get_control_state();
        let mut listing = Listing::with_capacity(nodes.len());
        let mut replaced_nodes = Vec::new();
        let mut unchanged_count = 0;
        for node in nodes {
            let old = find_node_by_name(&serving, &node.profile);
            let shadowed_node = writer.inputs.find_shadowed(node.name());
            let has_override = previous_state.overrides.contains_key(node.name());
            let previous_profile = match shadowed_node {
                Some(shadowed_node) => Some(&shadowed_node.profile),
                None => old.filter(|_| !has_override).map(|old| &old.profile),
            };
            if previous_profile == Some(&node.profile) {
                unchanged_count += 1;
            }

            let is_kept_out = has_override && previous_state.overrides[node.name()].is_kept_out;
            let has_same_addr = |addr: &str| addr == node.addr();
            let payload = match old {
                Some(old) if has_same_addr(old.addr()) && keeps_payload(&node, old) => {
                    Some(old.payload().clone())
                }
                Some(old) if has_same_addr(old.addr()) => {
                    let payload = make_payload(&node, Some(old.payload()), false);
                    if let Some(payload) = &payload {
                        replaced_nodes
                            .push(Node::from_parts(node.profile.clone(), payload.clone()));
                    }
                    payload
                }
                _ => {
                    // The node serves at another address, or not at all. Its shadowed entry may
                    // still have a payload for the listed address.
                    let shadowed_payload = shadowed_node
                        .filter(|old| has_same_addr(old.addr()))
                        .and_then(|old| old.payload().clone());
                    let reusable_payload = shadowed_payload.filter(|payload| {
                        keeps_payload(
                            &node,
                            &Node::from_parts(node.profile.clone(), payload.clone()),
                        )
                    });
                    reusable_payload
                        .or_else(|| make_payload(&node, old.map(Node::payload), is_kept_out))
                }
            };
            listing.push(node.with_payload(payload));
        }
        drop(serving);

        let is_same_list = unchanged_count == listing.len()
            && unchanged_count == writer.inputs.count_listed(&rings.current);
        if !is_same_list {
            let listed_nodes = index_nodes(&listing);
            let is_foreign = |name: &str| !listed_nodes.contains_key(name) && !is_owned(name);
            let mut foreign_nodes = writer.get_listing();
            foreign_nodes.retain(|node| is_foreign(node.name()));
            listing.extend(foreign_nodes);
            listing.sort_by(|a, b| a.name().cmp(b.name()));
        }
        let find_listed = |name: &str| {
            let index = listing.binary_search_by(|node| node.name().cmp(name)).ok()?;
            Some(&listing[index].profile)
        };
        let mut state = previous_state.clone();
        state.expire_overrides(find_listed);
        if is_same_list
            && replaced_nodes.is_empty()
            && state == previous_state
            && !writer.inputs.lacks_payloads()
        {
            return Ok(Applied { faults, ..Applied::unchanged() });
        }
        if self.has_removal_guard {
            let is_added =
                |name: &str| state.overrides.get(name).is_some_and(|entry| entry.is_added);
            check_removals(&writer.serving, |name| find_listed(name).is_none() && !is_added(name))?;
        }

        let moved_nodes = replaced_nodes
            .iter()
            .filter(|node| !node.profile.is_named_for_addr && node.profile.given_addr().is_none());
        let revision = Revision {
            moved_names: moved_nodes.map(|node| node.name().to_owned()).collect(),
            new_payloads: PerSide { current: replaced_nodes.clone(), next: replaced_nodes },
            ..Revision::new(listing, state)
        };
        let applied = writer.apply(revision, |_| None).map_err(|(_, error)| error)?;
        faults.extend(applied.faults);
        Ok(Applied { faults, ..applied })
    }
}
