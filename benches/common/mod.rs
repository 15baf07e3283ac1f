//! Helpers for the benchmarks. Each benchmark uses only some of them.
#![allow(dead_code, unused_imports)]

mod harness;
mod inputs;
mod workloads;

use std::net::SocketAddr;

use compact_ketama::{Kind, Node, Ring, Scheme};
pub use harness::*;
pub use inputs::*;
use pingora_ketama as peer;
pub use workloads::*;

pub type Keys<'a> = &'a [&'a [u8]];

pub fn create_node(&(addr, weight): &Server) -> Node<SocketAddr> {
    Node::from_addr(addr).with_weight(weight).with_payload(addr)
}

pub fn v2(point_multiple: u32) -> Kind {
    Kind::V2 { point_multiple }
}

pub fn v3(point_multiple: u32) -> Kind {
    Kind::V3 { point_multiple }
}

pub fn smooth(point_multiple: u32) -> Kind {
    Kind::Smooth { point_multiple }
}

pub fn create_ring(kind: impl Into<Scheme>, servers: &[Server]) -> Ring<SocketAddr> {
    Ring::new(kind, servers.iter().map(create_node)).unwrap()
}

/// The input of one of pingora-ketama's rings.
pub struct Peer {
    buckets: Vec<peer::Bucket>,
    version: peer::Version,
}

impl Peer {
    pub fn v1(servers: &[Server]) -> Self {
        let buckets = servers.iter().map(|&(addr, weight)| peer::Bucket::new(addr, weight));
        Self { buckets: buckets.collect(), version: peer::Version::V1 }
    }

    pub fn v2(servers: &[Server], point_multiple: u32) -> Self {
        Self { version: peer::Version::V2 { point_multiple }, ..Self::v1(servers) }
    }

    pub fn build(&self) -> peer::Continuum {
        peer::Continuum::new_with_version(&self.buckets, self.version)
    }
}

/// Both of pingora-ketama's rings, at equal point counts.
pub fn create_peers(servers: &[Server], multiple: u32) -> [Peer; 2] {
    [Peer::v1(&scale_to_v1_multiple(servers, multiple)), Peer::v2(servers, multiple)]
}

/// Makes the comparison fair: pingora-ketama's v2 otherwise sorts on every available core.
pub fn pin_to_one_core() {
    let cores = core_affinity::get_core_ids().unwrap();
    core_affinity::set_for_current(*cores.last().unwrap());
}
