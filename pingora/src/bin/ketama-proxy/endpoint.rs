//! The payload of each node: its address, and the destinations that it resolves to.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arc_swap::ArcSwap;
use compact_ketama::{Member, Snapshot, config::Address};
use http::HeaderValue;
use prometheus::IntCounter;

use crate::destination::Destination;

pub type Resolver = dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>>;

pub fn resolve_with_system(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}

pub type SharedEndpoint = Arc<Endpoint>;

pub struct Endpoint {
    address: Address,
    /// The first destination is the active one. An IP or Unix address has exactly one, and a host
    /// name has any number.
    destinations: ArcSwap<Vec<Arc<Destination>>>,
    /// The fleet file's `addr`, verbatim, as a header value.
    pub addr_header: HeaderValue,
    /// This node's request counters, indexed by `Side`. Cached to avoid a lookup per request.
    pub request_counters: OnceLock<[IntCounter; 2]>,
}

impl Endpoint {
    /// A host name that does not resolve is not an error: the node is treated as down.
    pub fn new(addr: &str, resolver: &Resolver) -> Result<SharedEndpoint> {
        let address = addr.parse()?;
        let fixed_address = match &address {
            Address::Ip(addr) => Some(addr.to_string()),
            Address::Unix(path) => Some(format!("unix:{}", path.display())),
            _ => None,
        };
        let endpoint = Self {
            address,
            destinations: ArcSwap::from_pointee(Vec::from_iter(
                fixed_address.map(Destination::get_or_create),
            )),
            addr_header: addr.parse()?,
            request_counters: OnceLock::new(),
        };
        endpoint.resolve(resolver);
        Ok(Arc::new(endpoint))
    }

    /// `None` until a host name has resolved.
    pub fn get_destination(&self) -> Option<Arc<Destination>> {
        self.destinations.load().first().cloned()
    }

    pub fn count_destinations(&self) -> usize {
        self.destinations.load().len()
    }

    /// If `failed_destination` is the active destination, makes the next one active.
    pub fn skip_destination(&self, failed_destination: &Arc<Destination>) {
        self.destinations.rcu(|destinations| {
            let mut destinations = Vec::clone(destinations);
            if destinations.first().is_some_and(|first| Arc::ptr_eq(first, failed_destination)) {
                destinations.rotate_left(1);
            }
            destinations
        });
    }

    /// Returns whether the active destination changed. It is kept while the host name still
    /// resolves to it, and also when resolution fails.
    fn resolve(&self, resolver: &Resolver) -> bool {
        let Address::Host(host, port) = &self.address else { return false };
        let addrs = resolver(host, *port).unwrap_or_else(|error| {
            log::warn!("cannot resolve {host}: {error}");
            Vec::new()
        });
        if addrs.is_empty() {
            return false;
        }
        let resolved: Vec<_> =
            addrs.iter().map(|addr| Destination::get_or_create(addr.to_string())).collect();
        let find_active = |current: &[Arc<Destination>]| {
            let active = current.first()?;
            resolved.iter().position(|destination| Arc::ptr_eq(destination, active))
        };
        // `rcu` keeps a concurrent `skip_destination` from being undone.
        let previous = self.destinations.rcu(|current| {
            let mut destinations = resolved.clone();
            destinations.rotate_left(find_active(current).unwrap_or(0));
            destinations
        });
        find_active(&previous).is_none()
    }
}

/// Yields the nodes of both rings, without duplicates.
pub fn iter_nodes(
    snapshot: &Snapshot<SharedEndpoint>,
) -> impl Iterator<Item = &Member<SharedEndpoint>> {
    let mut seen = std::collections::HashSet::new();
    snapshot.rings().flat_map(|(_, ring)| ring.nodes()).filter(move |node| seen.insert(node.id()))
}

/// Resolves every node's host name again. Blocks the calling thread.
pub fn resolve_names(snapshot: &Snapshot<SharedEndpoint>, resolver: &Resolver) {
    for node in iter_nodes(snapshot) {
        if node.payload().resolve(resolver)
            && let Some(destination) = node.payload().get_destination()
        {
            log::info!("node {:?} now resolves to {}", node.name(), destination.address);
        }
    }
}

#[cfg(test)]
mod tests {
    use compact_ketama::{Kind, Node, Ring, Router};

    use super::*;

    fn create_resolver(
        last_octets: &'static [u8],
    ) -> impl Fn(&str, u16) -> io::Result<Vec<SocketAddr>> {
        move |_, port| match last_octets {
            [] => Err(io::Error::other("no such name")),
            _ => Ok(last_octets
                .iter()
                .map(|&octet| SocketAddr::from(([127, 0, 0, octet], port)))
                .collect()),
        }
    }

    #[test]
    fn resolution_updates_the_destination_and_a_failure_keeps_it() {
        let endpoint = Endpoint::new("cache:80", &create_resolver(&[])).unwrap();
        let router = Router::new(
            Ring::new(Kind::V1, [Node::new("a").with_payload(endpoint.clone())]).unwrap(),
        );
        assert!(endpoint.get_destination().is_none());

        for (last_octets, expected) in [(&[1][..], 1), (&[2, 1], 1), (&[], 1), (&[2], 2)] {
            resolve_names(&router.snapshot(), &create_resolver(last_octets));
            assert_eq!(
                endpoint.get_destination().unwrap().address,
                format!("127.0.0.{expected}:80")
            );
        }
    }

    #[test]
    fn requests_that_fail_together_skip_only_one_address() {
        let endpoint = Endpoint::new("cache:80", &create_resolver(&[1, 2, 3])).unwrap();
        let failed_destination = endpoint.get_destination().unwrap();
        endpoint.skip_destination(&failed_destination);
        endpoint.skip_destination(&failed_destination);
        assert_eq!(endpoint.get_destination().unwrap().address, "127.0.0.2:80");
    }
}
