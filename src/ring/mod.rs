//! The public [`Ring`] type, which combines a list of nodes with a placement.

pub(crate) mod batch;
pub(crate) mod build;
pub(crate) mod change;
pub(crate) mod class;
pub(crate) mod classes;
pub(crate) mod domains;
pub(crate) mod eligibility;
pub(crate) mod mask;
pub(crate) mod member;
pub(crate) mod membership;
pub(crate) mod needs;
pub(crate) mod node_set;
pub(crate) mod tiers;
pub(crate) mod walk;

use std::{fmt, sync::Arc};

use classes::Classes;
use member::Member;
use membership::Membership;

use crate::digest::Fingerprint;
use crate::health::{events::Health, registry::Registry};
use crate::heap::measure_arc_bytes;
use crate::key::{Key, KeyHash};
use crate::node::NodeSortKey;
use crate::placement::any::{BuildMethod, Placement};
use crate::placement::kind::{Kind, Scheme};
use crate::placement::partitions::{find_partition, get_partition_start};
use crate::placement::{NodeId, enumerate_nodes};

/// A fixed assignment of keys to weighted nodes.
///
/// A change gives a new ring and leaves this one as it is. Cloning takes constant time. To change
/// rings while serving, put one in a [`Router`](crate::Router).
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let nodes = [("cache-a", 8081), ("cache-b", 8082)];
/// let ring = Ring::new(Kind::V1, nodes.map(|(name, port)| Node::new(name).with_payload(port)))?;
/// let owner = ring.owner("/logo.png").unwrap();
/// assert!(nodes.contains(&(owner.name(), *owner.payload())));
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[doc(alias("ring hash", "upstream", "cluster", "ketama"))]
pub struct Ring<T = ()> {
    pub(crate) placement: Placement,
    /// A separate ring for each of the rarest capabilities, indexed by capability bit.
    capability_rings: Arc<[Placement]>,
    members: Arc<[Member<T>]>,
    pub(crate) membership: Arc<Membership>,
    /// An id that is unique in the process, and shared by clones of this ring.
    pub(crate) serial: u64,
    scheme: Scheme,
    pub(crate) point_limit: u32,
    /// Whether `placement` was reused, merged or built.
    pub(crate) build_method: BuildMethod,
    /// Whether any node is drained. If none is, lookups skip that check.
    pub(crate) has_drained_nodes: bool,
}

impl<T> Ring<T> {
    /// Groups the nodes by zone or by host, with the same rule that spreads replicas.
    ///
    /// ```
    /// use compact_ketama::{Kind, Node, Ring, Spread};
    ///
    /// let names = ["10.0.0.1:80", "10.0.0.1:81", "10.0.0.2:80"];
    /// let ring = Ring::new(Kind::V1, names.map(Node::new))?;
    /// assert_eq!(ring.group_nodes(Spread::Host).len(), 2);
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    pub fn group_nodes(&self, spread: domains::Spread) -> Vec<Vec<&Member<T>>> {
        let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (id, node) in enumerate_nodes(&self.members) {
            groups.entry(self.classes().get_domain_id(id, spread)).or_default().push(node);
        }
        groups.into_values().collect()
    }

    /// Calls `listener` with a node's name and health whenever one is ejected or returns. A node's
    /// events alternate, and the last is its latest state. An ejected node that a router drops is
    /// reported as up.
    ///
    /// The listener applies to this ring and every ring derived from it, including in a router, and
    /// replaces any earlier listener. It runs on a thread that reported an outcome, so it should
    /// return quickly. No lock is held during the call, so it may update the router.
    pub fn on_health_change(&self, listener: impl Fn(&str, Health) + Send + Sync + 'static) {
        self.registry()
            .fleet
            .set_listener(Arc::new(move |event| listener(event.node, event.health)));
    }

    /// The partition that a key is in; `None` unless the kind is [`Kind::Partitions`].
    ///
    /// ```
    /// use compact_ketama::{Kind, Node, Ring};
    ///
    /// let ring = Ring::new(Kind::Partitions { count: 64 }, ["a", "b"].map(Node::new))?;
    /// let partition = ring.partition("order:17").unwrap();
    /// let primary = ring.owner(ring.partition_key(partition).unwrap()).unwrap();
    /// assert_eq!(primary.name(), ring.owner("order:17").unwrap().name());
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    pub fn partition(&self, key: impl Key) -> Option<u32> {
        let hash = key.position(self.scheme.hasher)?;
        let partition_count = self.kind().partitions()?;
        Some(find_partition(hash, partition_count))
    }

    /// A key that belongs to `partition`, for looking up the partition's nodes; `None` if there is
    /// no such partition.
    pub fn partition_key(&self, partition: u32) -> Option<KeyHash> {
        let count = self.kind().partitions().filter(|&count| partition < count)?;
        Some(KeyHash::new(get_partition_start(partition, count) as u32, self.scheme.hasher))
    }

    /// The nodes: those named for a socket address in address order, then the others by name.
    #[inline]
    pub fn nodes(&self) -> &[Member<T>] {
        &self.members
    }

    /// The node of this name, in O(log n).
    pub fn node(&self, name: &str) -> Option<&Member<T>> {
        self.find_id(name).map(|id| self.get_member(id))
    }

    /// How this ring hashes and places keys.
    #[inline]
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The kind in its [`scheme`](Self::scheme).
    pub fn kind(&self) -> Kind {
        self.scheme.kind
    }

    /// The bytes that this ring has allocated, apart from whatever payloads point to. Memory that
    /// it shares with a clone or an earlier ring counts in full.
    pub fn memory_usage(&self) -> usize {
        let profile_bytes: usize =
            self.members.iter().map(|member| member.profile.heap_bytes()).sum();
        let node_bytes =
            measure_arc_bytes(&self.members) + profile_bytes + self.registry().heap_bytes();
        let table_bytes: usize =
            self.capability_rings.iter().chain([&self.placement]).map(Placement::heap_bytes).sum();
        let class_bytes = measure_arc_bytes(&self.membership) + self.classes().heap_bytes();
        // An empty `Arc<[_]>` is a shared static, and allocates nothing.
        let capability_ring_bytes = if self.capability_rings.is_empty() {
            0
        } else {
            measure_arc_bytes(&self.capability_rings)
        };
        table_bytes + capability_ring_bytes + class_bytes + node_bytes
    }

    /// A hash of everything that determines where keys go: the scheme, and the nodes' names,
    /// weights, pins and drains. Labels and payloads are excluded. At the same point multiple, v1,
    /// v2 and v3 route identically and have the same fingerprint.
    pub fn fingerprint(&self) -> Fingerprint {
        let placement_digest =
            self.kind().digest(self.members.iter().map(|member| &member.profile));
        let drained_members =
            enumerate_nodes(&self.members).filter(|(_, member)| member.profile.is_drained);
        let digest = drained_members
            .fold(placement_digest, |digest, (id, _)| digest.add_text("drained").add_number(id.0));
        Fingerprint(self.scheme.hasher.digest(digest).0)
    }

    #[inline(always)]
    pub(crate) fn get_member(&self, id: NodeId) -> &Member<T> {
        &self.members[id.index()]
    }

    #[inline(always)]
    pub(crate) fn classes(&self) -> &Classes {
        &self.membership.classes
    }

    #[inline(always)]
    pub(crate) fn registry(&self) -> &Registry {
        &self.membership.registry
    }

    pub(crate) fn find_id(&self, name: &str) -> Option<NodeId> {
        let sort_key = NodeSortKey::from_name(name);
        let index = self
            .members
            .binary_search_by(|member| NodeSortKey::from_name(member.name()).cmp(&sort_key));
        index.ok().map(|index| NodeId(index as u32))
    }
}

impl<T> Clone for Ring<T> {
    fn clone(&self) -> Self {
        Self {
            placement: self.placement.clone(),
            capability_rings: self.capability_rings.clone(),
            members: self.members.clone(),
            membership: self.membership.clone(),
            ..*self
        }
    }
}

impl<T> fmt::Debug for Ring<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring")
            .field("scheme", &self.scheme)
            .field("nodes", &self.members.len())
            .finish_non_exhaustive()
    }
}
