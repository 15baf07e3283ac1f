//! Zones and hosts: the failure domains that replicas are spread over.

use std::collections::HashMap;

use crate::digest::Digest;
use crate::node::Profile;
use crate::placement::NodeId;

/// The failure domain that replicas must not share.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, Spread};
///
/// let ring = Ring::new(Kind::V1, ["10.0.0.1:80", "10.0.0.1:81"].map(Node::new))?;
/// assert!(ring.walk("/a").replicas(2).spread(Spread::Host).strict().is_err());
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Spread {
    /// A zone. Nodes without one might be anywhere, so they count as sharing one.
    Zone,
    /// A host. Nodes without one share a host if their names, or their addresses, are on the same
    /// machine.
    Host,
    /// As `Zone`, but once every zone has a replica, each may take another, and so on. Five
    /// replicas over three zones are two, two and one, if each zone has the nodes.
    EvenZones,
}

/// Hashes of each node's zone and host, so that a request compares no strings. The list is empty if
/// no node has a zone and no two nodes share a host.
pub(super) struct Domains(Box<[DomainIds]>);

struct DomainIds {
    /// 0 if the node has no zone.
    zone_id: u64,
    host_id: u64,
}

impl Domains {
    /// Two nodes share a zone, or a host, if they have the same id under that `spread`.
    #[inline]
    pub(super) fn get_id(&self, node: NodeId, spread: Spread) -> u64 {
        let default_ids = DomainIds { zone_id: 0, host_id: node.0.into() };
        let ids = self.0.get(node.index()).unwrap_or(&default_ids);
        if spread == Spread::Host { ids.host_id } else { ids.zone_id }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    pub(super) fn new(nodes: &[&Profile]) -> Self {
        let hash_name = |name: &str| Digest::default().add_lowercase_text(name).0;
        let mut aliases = HostAliases::default();
        let mut domain_ids = Vec::with_capacity(nodes.len());
        for node in nodes {
            let host_id = hash_name(node.host().unwrap_or_else(|| node.parse_host_from_name()));
            if node.host().is_none()
                && let Some(canonical_host) = node.get_canonical_host()
            {
                aliases.union(host_id, hash_name(&canonical_host));
            }
            domain_ids.push(DomainIds { zone_id: node.zone().map_or(0, hash_name), host_id });
        }
        for ids in &mut domain_ids {
            ids.host_id = aliases.find_root(ids.host_id);
        }

        let mut host_ids: Vec<_> = domain_ids.iter().map(|ids| ids.host_id).collect();
        host_ids.sort_unstable();
        let has_zones = domain_ids.iter().any(|ids| ids.zone_id != 0);
        let has_distinct_hosts = host_ids.is_sorted_by(|a, b| a < b);
        if !has_zones && has_distinct_hosts {
            // The default ids in `get_id` are equivalent.
            return Self(Box::default());
        }
        Self(domain_ids.into())
    }
}

/// A union-find structure over hashed host names, with one set for each machine. It maps a name to
/// its parent; a root has no entry.
#[derive(Default)]
struct HostAliases(HashMap<u64, u64>);

impl HostAliases {
    fn find_root(&mut self, mut name: u64) -> u64 {
        while let Some(&parent) = self.0.get(&name) {
            // Path halving keeps later searches short.
            let grandparent = self.0.get(&parent).copied().unwrap_or(parent);
            self.0.insert(name, grandparent);
            name = grandparent;
        }
        name
    }

    fn union(&mut self, first: u64, second: u64) {
        let first_root = self.find_root(first);
        let second_root = self.find_root(second);
        if first_root != second_root {
            self.0.insert(first_root, second_root);
        }
    }
}
