//! Builds a ring, reusing the tables and node states of earlier rings where possible.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{net::SocketAddr, sync::Arc};

use super::{Ring, classes::Classes, member::Member, membership::Membership};
use crate::error::BuildError;
use crate::health::registry::{Registration, Registry};
use crate::health::slab::StateRef;
use crate::node::{Node, NodeSortKey, Profile};
use crate::placement::any::{BuildMethod, Placement};
use crate::placement::kind::{DEFAULT_POINT_LIMIT, Kind, Scheme};
use crate::placement::{NodeId, enumerate_nodes};

/// The rings from which a new ring can inherit its table, and its nodes' health and load.
pub(crate) struct Predecessors<'a, T> {
    /// The rings that are serving. The first is the one that the new ring replaces, if any is.
    pub(crate) serving: &'a [&'a Ring<T>],
    /// The ring just built for the other side of the same migration.
    pub(crate) sibling: Option<&'a Ring<T>>,
    /// The sorted names of the nodes whose address changed in a way that only their payloads show.
    pub(crate) moved: &'a [String],
}

impl<'a, T> Predecessors<'a, T> {
    pub(super) fn from_serving(serving: &'a [&'a Ring<T>]) -> Self {
        Self { serving, sibling: None, moved: &[] }
    }
}

/// One of the [`Predecessors`], and the id that each of the new ring's nodes has in it.
struct Source<'a, T> {
    ring: &'a Ring<T>,
    ids: Vec<Option<NodeId>>,
}

impl<T> Ring<T> {
    /// Builds a ring, in time linear in its points. The order of the nodes does not matter.
    ///
    /// # Errors
    ///
    /// If a node is invalid, a limit is exceeded, or a memory allocation fails.
    pub fn new(
        scheme: impl Into<Scheme>,
        nodes: impl IntoIterator<Item = Node<T>>,
    ) -> Result<Self, BuildError> {
        Self::with_point_limit(scheme, nodes, DEFAULT_POINT_LIMIT)
    }

    /// As [`new`](Self::new), with a limit other than [`DEFAULT_POINT_LIMIT`]. Rings made from
    /// this one keep the limit.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub fn with_point_limit(
        scheme: impl Into<Scheme>,
        nodes: impl IntoIterator<Item = Node<T>>,
        point_limit: u32,
    ) -> Result<Self, BuildError> {
        Self::build(
            scheme.into(),
            nodes.into_iter().collect(),
            point_limit,
            Predecessors::from_serving(&[]),
        )
    }

    /// As [`update`](Self::update), for when you have the whole new list and not its changes.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub fn with_nodes(&self, nodes: impl IntoIterator<Item = Node<T>>) -> Result<Self, BuildError> {
        let nodes = nodes.into_iter().collect();
        Self::build(self.scheme, nodes, self.point_limit, Predecessors::from_serving(&[self]))
    }

    pub(crate) fn build(
        scheme: Scheme,
        nodes: Vec<Node<T>>,
        point_limit: u32,
        predecessors: Predecessors<'_, T>,
    ) -> Result<Self, BuildError> {
        let nodes = validate_and_sort_nodes(nodes)?;
        let profiles: Vec<_> = nodes.iter().map(|node| &node.profile).collect();
        scheme.kind.check(&profiles, point_limit)?;
        let classes = Classes::new(&profiles)?;

        let sources = predecessors.serving.iter().copied().chain(predecessors.sibling);
        let sources: Vec<_> =
            sources.map(|ring| Source { ring, ids: ring.find_ids(&profiles) }).collect();
        let reusable_ring = sources
            .iter()
            .map(|source| source.ring)
            .find(|ring| ring.has_table_for(scheme.kind, &profiles));
        let (placement, build_method) = match reusable_ring {
            Some(ring) => (ring.placement.clone(), BuildMethod::Reused),
            None => merge_or_build_placement(scheme.kind, &profiles, &sources)?,
        };
        let previous = reusable_ring.map(|ring| (ring.classes(), &ring.capability_rings));
        let capability_rings = classes.build_capability_rings(&placement, previous)?;

        let has_drained_nodes = profiles.iter().any(|node| node.is_drained);
        let (registry, states) = register_nodes(&profiles, &predecessors, &sources);
        let members =
            nodes.into_iter().zip(states).map(|(node, state)| Member { node, state }).collect();

        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        Ok(Self {
            placement,
            capability_rings,
            members,
            membership: Arc::new(Membership { classes, registry }),
            serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            scheme,
            point_limit,
            build_method,
            has_drained_nodes,
        })
    }

    /// Whether this ring's table is identical to one built from `kind` and `nodes`.
    fn has_table_for(&self, kind: Kind, nodes: &[&Profile]) -> bool {
        self.kind() == kind
            && self.members.len() == nodes.len()
            && self
                .members
                .iter()
                .zip(nodes)
                .all(|(member, node)| member.profile.has_same_placement(node))
    }

    /// Returns the id in this ring of each of `nodes`, which must be sorted as the members are.
    fn find_ids(&self, nodes: &[&Profile]) -> Vec<Option<NodeId>> {
        let mut members = enumerate_nodes(&self.members).peekable();
        let find_id = |node: &&Profile| {
            let is_before = |name: &str| {
                name != node.name()
                    && NodeSortKey::from_name(name) < NodeSortKey::from_name(node.name())
            };
            // Both lists are sorted, so one pass over the members is enough.
            while members.next_if(|(_, member)| is_before(member.name())).is_some() {}
            members.next_if(|(_, member)| member.name() == node.name()).map(|(id, _)| id)
        };
        nodes.iter().map(find_id).collect()
    }
}

/// Validates the nodes, and sorts them so that the node with the lower id wins a tie.
fn validate_and_sort_nodes<T>(mut nodes: Vec<Node<T>>) -> Result<Vec<Node<T>>, BuildError> {
    nodes.iter().try_for_each(|node| node.profile.check())?;
    // `Ok` sorts before `Err`, so names that are socket addresses come first. The list is usually
    // sorted already, or nearly.
    let parse_addr = |node: &Node<T>| node.name().parse::<SocketAddr>().map_err(drop);
    let mut keyed_nodes: Vec<_> = nodes.drain(..).map(|node| (parse_addr(&node), node)).collect();
    keyed_nodes.sort_by(|(a_addr, a_node), (b_addr, b_node)| {
        a_addr.cmp(b_addr).then_with(|| a_node.name().cmp(b_node.name()))
    });
    nodes.extend(keyed_nodes.into_iter().map(|(_, node)| node));
    match nodes.windows(2).find(|pair| pair[0].name() == pair[1].name()) {
        Some(pair) => Err(BuildError::DuplicateName { node: pair[0].name().into() }),
        None => Ok(nodes),
    }
}

/// Merges the changes into the placement of the first source that is similar enough, or else builds
/// a placement from scratch.
fn merge_or_build_placement<T>(
    kind: Kind,
    nodes: &[&Profile],
    sources: &[Source<'_, T>],
) -> Result<(Placement, BuildMethod), BuildError> {
    for Source { ring, ids } in sources {
        if ring.kind().family() == kind.family()
            && let Some(merged_placement) = ring.placement.merge(kind, nodes, ids)?
        {
            return Ok((merged_placement, BuildMethod::Merged));
        }
    }
    Ok((Placement::new(kind, nodes)?, BuildMethod::Built))
}

/// Creates the new ring's registry, and returns it with each node's state.
fn register_nodes<'a, T>(
    nodes: &[&Profile],
    predecessors: &Predecessors<'_, T>,
    sources: &[Source<'a, T>],
) -> (Registry, Vec<StateRef>) {
    let (serving_sources, sibling_sources) = sources.split_at(predecessors.serving.len());
    let mut registrations = Vec::with_capacity(nodes.len());
    for (index, &node) in nodes.iter().enumerate() {
        let find_predecessor = |sources: &[Source<'a, T>]| {
            let members = sources
                .iter()
                .filter_map(|source| source.ids[index].map(|id| source.ring.get_member(id)));
            // Prefer a member that has the same address.
            members.min_by_key(|old| old.addr() != node.addr()).map(Member::as_registered)
        };
        let serving = find_predecessor(serving_sources);
        let sibling = find_predecessor(sibling_sources);
        let has_moved =
            predecessors.moved.binary_search_by(|name| (**name).cmp(node.name())).is_ok();
        registrations.push(Registration { node, sibling, serving, has_moved });
    }
    let registries: Vec<_> = sources.iter().map(|source| source.ring.registry()).collect();
    let serving_nodes = serving_sources.iter().flat_map(|source| source.ring.nodes());
    Registry::new(&registrations, &registries, serving_nodes.map(Member::as_registered))
}
