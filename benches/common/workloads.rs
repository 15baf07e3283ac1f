//! The workloads for this crate and for pingora-ketama (the peer). The criterion benchmarks and the
//! ratio tables share them.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Duration;

use arc_swap::{ArcSwap, Cache};
use compact_ketama::{Change, Kind, Needs, Percent, Policy, Ring, Router};
use pingora_ketama::Continuum;

use super::{Job, Keys, Peer, Server, create_node, create_peers, create_ring};

pub fn create_build_job(kind: Kind, servers: &[Server]) -> Job<'_> {
    Job::per_call(move || create_ring(kind, servers))
}

/// The peer can only rebuild, so these jobs also measure its cost of an update.
pub fn create_peer_build_jobs(servers: &[Server], multiple: u32) -> [Job<'static>; 2] {
    create_peers(servers, multiple).map(|peer| Job::per_call(move || peer.build()))
}

/// Adds a node in the middle, so that half of the others are renumbered.
pub fn create_update_job(kind: Kind, servers: &[Server]) -> Job<'static> {
    let middle_node = create_node(&servers[servers.len() / 2]);
    let ring_without_node =
        create_ring(kind, servers).update([Change::remove(middle_node.name())]).unwrap();
    Job::per_call(move || ring_without_node.update([Change::add(middle_node.clone())]))
}

pub fn create_lookup_job<'a>(ring: &'a Ring<SocketAddr>, keys: Keys<'a>) -> Job<'a> {
    Job::per_key(keys, |key| ring.owner(key).map(|node| *node.payload()))
}

pub fn create_peer_lookup_jobs<'a>(
    servers: &[Server],
    multiple: u32,
    keys: Keys<'a>,
) -> [Job<'a>; 2] {
    let rings = create_peers(servers, multiple).map(|peer| peer.build());
    rings.map(|ring| Job::per_key(keys, move |key| ring.node(key)))
}

/// Returns a router that is migrating to a ring of `servers` at 50%, the slowest percentage.
pub fn start_migration(
    current: Ring<SocketAddr>,
    next: Kind,
    servers: &[Server],
) -> Router<SocketAddr> {
    let router = Router::new(current);
    let reweight = |&(addr, weight): &Server| Change::reweight(addr.to_string(), weight);
    router.begin(next, servers.iter().map(reweight)).unwrap();
    router.set_percent(Percent::new(50.0).unwrap()).unwrap();
    router
}

/// What a user of pingora-ketama would put behind `arc-swap` to do a router's job.
pub struct PeerMigration {
    rings: [Continuum; 2],
    threshold: u32,
}

impl PeerMigration {
    /// Creates a migration from pingora-ketama's v1 ring to its v2 ring, at 50%.
    pub fn new(servers: &[Server], multiple: u32) -> ArcSwap<Self> {
        let rings = create_peers(servers, multiple).each_ref().map(Peer::build);
        ArcSwap::from_pointee(Self { rings, threshold: black_box(1 << 31) })
    }

    /// The peer does not accept a precomputed hash, so choosing the ring costs a second hash.
    fn find_node(&self, key: &[u8]) -> Option<SocketAddr> {
        let is_on_next = crc32fast::hash(key).wrapping_mul(2_654_435_769) < self.threshold;
        self.rings[usize::from(is_on_next)].node(key)
    }
}

pub fn create_route_job<'a>(router: &'a Router<SocketAddr>, keys: Keys<'a>) -> Job<'a> {
    Job::per_key(keys, |key| router.route(key).owner().map(|node| *node.payload()))
}

pub fn create_peer_route_job<'a>(peer: &'a ArcSwap<PeerMigration>, keys: Keys<'a>) -> Job<'a> {
    Job::per_key(keys, |key| peer.load().find_node(key))
}

pub fn create_reader_route_job<'a>(router: &Router<SocketAddr>, keys: Keys<'a>) -> Job<'a> {
    let mut reader = router.reader();
    Job::per_key(keys, move |key| reader.route(key).owner().map(|node| *node.payload()))
}

pub fn create_peer_cached_route_job<'a>(
    peer: &'a ArcSwap<PeerMigration>,
    keys: Keys<'a>,
) -> Job<'a> {
    let mut cache = Cache::new(peer);
    Job::per_key(keys, move |key| cache.load().find_node(key))
}

/// Times a whole request: `route_needing`, `acquire`, `succeeded` and the drop.
pub fn create_request_job<'a>(
    router: &'a Router<SocketAddr>,
    keys: Keys<'a>,
    needs: Needs,
    policy: Policy,
) -> Job<'a> {
    Job::per_key(keys, move |key| {
        let mut attempts = router.route_needing(key, &needs).attempts(policy);
        black_box(*attempts.acquire(Duration::ZERO).unwrap().payload());
        attempts.succeeded(Duration::ZERO);
    })
}
