//! A router's two inputs: the latest node list and the control state. Only the parts that cannot be
//! recovered from the rings are stored.

use super::control::{ControlState, Overrides};
use super::rings::Rings;
use crate::node::Node;
use crate::ring::Ring;

/// A node list from discovery. The payload is `None` if it was released while the node was out of
/// service.
pub(crate) type Listing<T> = Vec<Node<Option<T>>>;

pub(super) struct Inputs<T> {
    overrides: Overrides,
    /// The listed nodes that have an override or lack a payload, sorted by name. The current ring
    /// has every other listed node just as it was listed.
    shadowed: Box<[Node<Option<T>>]>,
    lacks_payloads: bool,
}

impl<T> Inputs<T> {
    /// `missing_names` holds the sorted names of the nodes that lack a payload.
    pub(super) fn new(
        mut listing: Listing<T>,
        state: ControlState,
        missing_names: &[String],
    ) -> Self {
        listing.retain(|node| {
            state.overrides.contains_key(node.name())
                || missing_names.binary_search_by(|name| name.as_str().cmp(node.name())).is_ok()
        });
        listing.sort_unstable_by(|a, b| a.name().cmp(b.name()));
        Self {
            overrides: state.overrides,
            shadowed: listing.into(),
            lacks_payloads: !missing_names.is_empty(),
        }
    }

    pub(super) fn get_control_state(&self, rings: &Rings<T>) -> ControlState {
        ControlState {
            scheme: rings.current.scheme(),
            point_limit: rings.current.point_limit,
            migration: rings
                .migration
                .as_ref()
                .map(|migration| (migration.next.scheme(), migration.dial.clone())),
            overrides: self.overrides.clone(),
        }
    }

    pub(super) fn get_listing(&self, current: &Ring<T>) -> Listing<T>
    where
        T: Clone,
    {
        let members = current.nodes().iter().filter(|node| {
            !self.overrides.contains_key(node.name()) && self.find_shadowed(node.name()).is_none()
        });
        let member_entries = members
            .map(|node| Node::from_parts(node.profile.clone(), Some(node.payload().clone())));
        member_entries.chain(self.shadowed.iter().cloned()).collect()
    }

    pub(super) fn find_shadowed(&self, name: &str) -> Option<&Node<Option<T>>> {
        let index = self.shadowed.binary_search_by(|node| node.name().cmp(name)).ok()?;
        Some(&self.shadowed[index])
    }

    pub(super) fn count_listed(&self, current: &Ring<T>) -> usize {
        let overridden_count =
            self.overrides.keys().filter(|name| current.node(name).is_some()).count();
        // An overridden member counts only through `shadowed`, which has it if it is listed.
        current.nodes().len() - overridden_count + self.shadowed.len()
    }

    /// Whether a node has been left out of the rings for lack of a payload.
    pub(super) fn lacks_payloads(&self) -> bool {
        self.lacks_payloads
    }

    /// The names of the nodes that are kept out, in alphabetical order.
    pub(super) fn list_kept_out(&self) -> impl Iterator<Item = &str> {
        self.overrides.iter().filter(|(_, entry)| entry.is_kept_out).map(|(name, _)| &**name)
    }
}

impl<T> Default for Inputs<T> {
    fn default() -> Self {
        Self { overrides: Overrides::new(), shadowed: Box::default(), lacks_payloads: false }
    }
}
