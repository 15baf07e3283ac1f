//! The write path of a router: from a node list and a control state to a published snapshot.

use std::collections::HashMap;
use std::sync::{Arc, MutexGuard, PoisonError, Weak};

use super::Router;
use super::applied::Applied;
use super::control::ControlState;
use super::inputs::{Inputs, Listing};
use super::rings::{Draft, RingDraft, Rings};
use super::side::{PerSide, Side};
use super::snapshot::Snapshot;
use crate::error::BuildError;
use crate::health::registry::Registry;
use crate::node::{Node, Profile};
use crate::placement::any::BuildMethod;
use crate::ring::member::Member;

/// The target state of a router.
pub(crate) struct Revision<T> {
    pub(crate) listing: Listing<T>,
    pub(crate) state: ControlState,
    /// For each ring, the nodes whose payloads replace the serving ones at the same address.
    pub(crate) new_payloads: PerSide<Vec<Node<T>>>,
    /// The sorted names of the nodes that have no address, so that their new payload implies a new
    /// address.
    pub(crate) moved_names: Vec<String>,
    /// The serving ring whose payloads the current ring takes.
    pub(crate) kept_side: Side,
}

impl<T> Revision<T> {
    pub(crate) fn new(listing: Listing<T>, state: ControlState) -> Self {
        let new_payloads = PerSide::default();
        Self { listing, state, new_payloads, moved_names: Vec::new(), kept_side: Side::Current }
    }
}

/// Nodes by name. A lookup is faster than a ring's own search, which parses each name it compares.
pub(crate) type NodeIndex<'a, T> = HashMap<&'a str, &'a Node<T>>;

pub(super) fn index_nodes<'a, T>(nodes: impl IntoIterator<Item = &'a Node<T>>) -> NodeIndex<'a, T> {
    nodes.into_iter().map(|node| (node.name(), node)).collect()
}

/// Finds the node with the name of `node` in `indexes`. It prefers the first match with the same
/// address, and otherwise returns the first match.
pub(crate) fn find_node_by_name<'a, T>(
    indexes: &[NodeIndex<'a, T>],
    node: &Profile,
) -> Option<&'a Node<T>> {
    let candidates = indexes.iter().filter_map(|index| index.get(node.name()).copied());
    candidates.min_by_key(|old| old.addr() != node.addr())
}

/// Holds the router's write lock. It publishes all of a change or none.
pub(crate) struct Writer<'a, T> {
    router: &'a Router<T>,
    pub(super) inputs: MutexGuard<'a, Inputs<T>>,
    pub(super) serving: Arc<Snapshot<T>>,
}

impl<'a, T> Writer<'a, T> {
    pub(crate) fn lock(router: &'a Router<T>) -> Self {
        // The inputs change only after the user's callbacks have run, so a panic leaves them
        // consistent, and poisoning can be ignored.
        let inputs = router.inputs.lock().unwrap_or_else(PoisonError::into_inner);
        Self { router, inputs, serving: router.snapshot() }
    }

    pub(super) fn get_control_state(&self) -> ControlState {
        self.inputs.get_control_state(&self.serving.rings)
    }

    /// An index for each serving ring, the current one first.
    pub(crate) fn index_serving_nodes(&self) -> Vec<NodeIndex<'_, T>> {
        let rings = self.serving.rings();
        rings.map(|(_, ring)| index_nodes(ring.nodes().iter().map(Member::node))).collect()
    }

    pub(super) fn publish(self, rings: Rings<T>) {
        self.router.retired.record_replaced(&self.serving.rings, &rings);
        let kept_out = self.inputs.list_kept_out().map(Box::from).collect();
        let snapshot =
            Snapshot::new(rings, self.router.site.as_deref(), kept_out, Some(&self.serving));
        self.router.snapshot.store(snapshot.clone());

        let old_rings = &self.serving.rings;
        let new_rings = &snapshot.rings;
        let has_same_rings = old_rings
            .iter()
            .map(|(_, ring)| ring.serial)
            .eq(new_rings.iter().map(|(_, ring)| ring.serial));
        let retirements = if has_same_rings {
            Vec::new()
        } else {
            Registry::update_retirement(
                old_rings.iter_members().map(Member::as_registered),
                new_rings.iter_members().map(Member::as_registered),
            )
        };

        // Release the write lock first, because listeners may update the router.
        drop(self.inputs);
        for entry in retirements {
            entry.state.notify_listener(entry.node.name());
        }
        let listeners =
            self.router.listeners.lock().unwrap_or_else(PoisonError::into_inner).clone();
        listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener());
    }
}

impl<T: Clone> Writer<'_, T> {
    pub(super) fn get_listing(&self) -> Listing<T> {
        self.inputs.get_listing(self.serving.current())
    }

    /// Resolves, builds and publishes `revision`, unless it changes nothing. `make_payload` is
    /// called for a node that has no payload in a serving ring or in the listing. If it returns
    /// `None`, the node is left out.
    pub(crate) fn apply(
        mut self,
        revision: Revision<T>,
        make_payload: impl FnMut(&Node) -> Option<T>,
    ) -> Result<Applied, (Side, BuildError)> {
        let (draft, missing_names) = self.create_draft(&revision, make_payload);
        let serving = &self.serving.rings;
        let mut applied = Applied::from_difference(serving, &draft);
        let rings = if applied.is_empty() {
            serving.clone()
        } else {
            let rings = draft.build(serving)?;
            applied.build_method = rings
                .iter()
                .map(|(_, ring)| ring.build_method)
                .fold(BuildMethod::Reused, BuildMethod::max);
            rings
        };

        *self.inputs = Inputs::new(revision.listing, revision.state, &missing_names);
        if !applied.is_empty() || !self.inputs.list_kept_out().eq(self.serving.kept_out()) {
            self.publish(rings);
        }
        applied.faults =
            missing_names.into_iter().map(|node| BuildError::MissingPayload { node }).collect();
        Ok(applied)
    }

    /// Returns the draft of `revision`, and the sorted names of the nodes that are left out for
    /// lack of a payload.
    fn create_draft(
        &self,
        revision: &Revision<T>,
        mut make_payload: impl FnMut(&Node) -> Option<T>,
    ) -> (Draft<T>, Vec<String>) {
        let Revision { listing, state, new_payloads, .. } = revision;
        let listed_nodes = index_nodes(listing);
        let serving = self.index_serving_nodes();
        let profiles = state.resolve(listing.iter().map(|node| &node.profile));

        let mut missing_names = Vec::new();
        let mut created_payloads: HashMap<(String, String), Option<T>> = HashMap::new();
        let mut attach_payloads = |profiles: Vec<Profile>,
                                   replacements: &[Node<T>],
                                   serving_side: Side| {
            let replacements = index_nodes(replacements);
            let sources = [&replacements]
                .into_iter()
                .chain(serving.get(serving_side as usize))
                .chain(&serving);
            let mut nodes = Vec::with_capacity(profiles.len());
            for profile in profiles {
                let (name, addr) = (profile.name(), profile.addr());
                let existing_node = sources
                    .clone()
                    .filter_map(|index| index.get(name))
                    .find(|node| node.addr() == addr);
                let get_listed_payload =
                    || listed_nodes.get(name).filter(|node| node.addr() == addr)?.payload().clone();
                let payload = existing_node
                    .map(|node| node.payload().clone())
                    .or_else(get_listed_payload)
                    .or_else(|| {
                        let make = || make_payload(&Node::from_parts(profile.clone(), ()));
                        created_payloads
                            .entry((name.into(), addr.into()))
                            .or_insert_with(make)
                            .clone()
                    });
                match payload {
                    Some(payload) => nodes.push(Node::from_parts(profile, payload)),
                    None => missing_names.push(name.to_owned()),
                }
            }
            nodes
        };
        let current = attach_payloads(profiles.current, &new_payloads.current, revision.kept_side);
        let next = attach_payloads(profiles.next, &new_payloads.next, Side::Next);
        missing_names.sort_unstable();
        missing_names.dedup();

        let replaced_nodes = new_payloads.current.iter().chain(&new_payloads.next);
        let draft = Draft {
            current: RingDraft { scheme: state.scheme, nodes: current },
            next: state
                .migration
                .clone()
                .map(|(scheme, dial)| (RingDraft { scheme, nodes: next }, dial)),
            point_limit: state.point_limit,
            replaced_names: replaced_nodes.map(|node| node.name().into()).collect(),
            moved_names: revision.moved_names.clone(),
        };
        (draft, missing_names)
    }
}
