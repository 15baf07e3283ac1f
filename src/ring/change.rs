//! Changes of membership.

use std::collections::BTreeMap;

use super::Ring;
use crate::error::BuildError;
use crate::node::{Labels, Node, normalize_labels};

/// One change to a ring's nodes, for [`Ring::update`] and
/// [`Router::update`](crate::Router::update).
///
/// ```
/// use compact_ketama::{Change, Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
/// let ring = ring.update([Change::remove("a"), Change::add(Node::new("c"))])?;
/// assert!(ring.nodes().iter().map(|node| node.name()).eq(["b", "c"]));
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Change<T = ()> {
    pub(crate) name: String,
    pub(crate) edit: Edit<T>,
}

#[derive(Clone, Debug)]
pub(crate) enum Edit<T> {
    Add(Node<T>),
    Replace(Node<T>),
    Drain(bool),
    Reweight(u32),
    Relabel(Labels),
    Remove,
}

impl<T> Change<T> {
    /// Adds a node, whose name must be new.
    pub fn add(node: Node<T>) -> Self {
        Self { name: node.name().into(), edit: Edit::Add(node) }
    }

    /// Removes a node. If it is added back within five minutes, it recovers its health and load.
    pub fn remove(name: impl Into<String>) -> Self {
        Self { name: name.into(), edit: Edit::Remove }
    }

    /// Sets a node's weight.
    pub fn reweight(name: impl Into<String>, weight: u32) -> Self {
        Self { name: name.into(), edit: Edit::Reweight(weight) }
    }

    /// Sets a node's capabilities.
    pub fn relabel(
        name: impl Into<String>,
        capabilities: impl IntoIterator<Item: AsRef<str>>,
    ) -> Self {
        Self { name: name.into(), edit: Edit::Relabel(normalize_labels(capabilities)) }
    }

    /// Replaces the node that has the same name. It keeps its health and load, unless its
    /// [address](Node::with_addr) changes.
    pub fn replace(node: Node<T>) -> Self {
        Self { name: node.name().into(), edit: Edit::Replace(node) }
    }

    /// [Drains](Node::with_drained) a node. Nothing is rebuilt.
    pub fn drain(name: impl Into<String>) -> Self {
        Self { name: name.into(), edit: Edit::Drain(true) }
    }

    /// Ends a node's drain. Nothing is rebuilt.
    pub fn resume(name: impl Into<String>) -> Self {
        Self { name: name.into(), edit: Edit::Drain(false) }
    }
}

impl<T> Ring<T> {
    /// Returns a new ring with `changes` applied in order. It routes exactly as a fresh build does.
    ///
    /// A change that affects points copies the table once, and sorts only the changed nodes'
    /// points.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and if a change names an unknown node.
    pub fn update(&self, changes: impl IntoIterator<Item = Change<T>>) -> Result<Self, BuildError>
    where
        T: Clone,
    {
        let changed_nodes = apply_changes(&[self], changes)?;
        let unchanged_members =
            self.nodes().iter().filter(|member| !changed_nodes.contains_key(member.name()));
        let mut nodes: Vec<_> = unchanged_members.map(|member| member.node().clone()).collect();
        nodes.extend(changed_nodes.into_values().flatten().flatten());
        self.with_nodes(nodes)
    }
}

/// For each name that a change mentions, its node in each ring.
pub(crate) type ChangedNodes<T> = BTreeMap<String, Vec<Option<Node<T>>>>;

/// Computes the nodes that `changes` produce in each of `rings`. A new node is added to every ring;
/// any other change applies to the rings that have the node.
pub(crate) fn apply_changes<T: Clone>(
    rings: &[&Ring<T>],
    changes: impl IntoIterator<Item = Change<T>>,
) -> Result<ChangedNodes<T>, BuildError> {
    let mut changed_nodes = ChangedNodes::new();
    for Change { name, edit } in changes {
        let node_per_ring = changed_nodes.entry(name.clone()).or_insert_with(|| {
            rings.iter().map(|ring| ring.node(&name).map(|member| member.node().clone())).collect()
        });
        let exists = node_per_ring.iter().any(Option::is_some);
        let existing_nodes = node_per_ring.iter_mut().flatten();
        match edit {
            Edit::Add(_) if exists => return Err(BuildError::DuplicateName { node: name }),
            Edit::Add(node) => node_per_ring.fill(Some(node)),
            _ if !exists => return Err(BuildError::UnknownNode { node: name }),
            Edit::Replace(node) => {
                for old_node in existing_nodes {
                    *old_node = node.clone();
                }
            }
            Edit::Drain(is_drained) => {
                for node in existing_nodes {
                    node.profile.is_drained = is_drained;
                }
            }
            Edit::Reweight(weight) => {
                for node in existing_nodes {
                    node.profile.weight = weight;
                }
            }
            Edit::Relabel(names) => {
                for node in existing_nodes {
                    node.profile.edit_details(|details| details.capabilities = names.clone());
                }
            }
            Edit::Remove => node_per_ring.fill(None),
        }
    }
    Ok(changed_nodes)
}
