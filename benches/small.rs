//! Small fleets, and thousands of routers, beside pingora-ketama's v2 ring behind `arc-swap`.

mod common;

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Duration;

use arc_swap::ArcSwap;
use common::*;
use compact_ketama::{Kind, Policy, Router};
use pingora_ketama::Continuum;

fn main() {
    pin_to_one_core();
    print_header();
    let keys = generate_default_keys();
    if is_selected("memory") {
        compare_memory(9, 6000, MemoryTargets { v3: 1.0, smooth: 2.5 });
        compare_memory(110, 1000, MemoryTargets { v3: 1.15, smooth: 4.5 });
    }
    if is_selected("routers") {
        compare_many_routers(&keys);
    }
    if is_selected("smooth") {
        for (node_count, multiple, target) in [(9, 160, 1.2), (110, 160, 1.45), (110, 5, 1.65)] {
            let servers = create_servers(0, node_count, 1);
            let name = format!("{node_count} nodes, smooth at {multiple}: lookup");
            let ours = create_ring(smooth(multiple), &servers);
            compare_jobs(
                &name,
                &create_lookup_job(&ours, &keys),
                &create_peer_lookup_jobs(&servers, 160, &keys),
                Some(target),
            );
        }
    }
    if is_selected("migration") {
        let servers = create_servers(0, 110, 1);
        let router = start_migration(create_ring(Kind::V1, &servers), v3(160), &servers);
        let peer = PeerMigration::new(&servers, 160);
        compare_jobs(
            "110 nodes at 50%: a reader",
            &create_reader_route_job(&router, &keys),
            &[create_peer_cached_route_job(&peer, &keys)],
            Some(2.0),
        );
        compare_jobs(
            "110 nodes at 50%: the router",
            &create_route_job(&router, &keys),
            &[create_peer_route_job(&peer, &keys)],
            Some(2.0),
        );
    }
    if is_selected("build") {
        for (node_count, weight, multiple, target) in [(900, 11, 160, 2.0), (2000, 640, 16, 3.0)] {
            let servers = create_servers(0, node_count, weight);
            let name = format!("{node_count} nodes of weight {weight}, v2 at {multiple}: build");
            compare_jobs(
                &name,
                &create_build_job(v2(multiple), &servers),
                &create_peer_build_jobs(&servers, multiple),
                Some(target),
            );
        }
    }
}

/// Each service has its own addresses.
fn create_servers(service: u32, node_count: u32, weight: u32) -> Vec<Server> {
    (0..node_count).map(|number| (create_addr(service * node_count + number), weight)).collect()
}

/// Returns a router that has served one request, so that its lazy allocations are counted.
fn create_router(kind: Kind, servers: &[Server]) -> Router<SocketAddr> {
    let router = Router::new(create_ring(kind, servers));
    router.route("/").detach().attempts(Policy::default()).acquire(Duration::ZERO).unwrap();
    router
}

fn create_peer(servers: &[Server]) -> ArcSwap<Continuum> {
    ArcSwap::from_pointee(Peer::v2(servers, 160).build())
}

/// Returns the growth in resident memory per value, including malloc's headers and fragmentation.
/// The values are leaked, so that no later measurement reuses their memory. Linux only.
fn measure_resident_bytes<V>(count: u32, create: impl Fn(u32) -> V) -> f64 {
    let read_resident_bytes = || {
        let status = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
        1024.0 * line.trim_end_matches("kB").trim().parse::<f64>().unwrap()
    };
    // The first batch fills whatever the allocator had free.
    Vec::from_iter((0..count).map(&create)).leak();
    let before = read_resident_bytes();
    black_box(Vec::from_iter((0..count).map(&create)).leak());
    (read_resident_bytes() - before) / f64::from(count)
}

/// The minimum ratio of the peer's memory to ours, for each kind.
struct MemoryTargets {
    v3: f64,
    smooth: f64,
}

fn compare_memory(node_count: u32, router_count: u32, targets: MemoryTargets) {
    let list_servers = |service| create_servers(service, node_count, 1);
    let peer_bytes =
        measure_resident_bytes(router_count, |service| create_peer(&list_servers(service)));
    for (kind, target) in [(v3(160), targets.v3), (smooth(5), targets.smooth)] {
        let bytes = measure_resident_bytes(router_count, |service| {
            create_router(kind, &list_servers(service))
        });
        let cells = [bytes, peer_bytes].map(|bytes| format!("{bytes:.0} B"));
        print_row(
            &format!("{node_count} nodes, {kind}: memory"),
            cells,
            peer_bytes / bytes,
            Some(target),
        );
    }
}

fn compare_many_routers(keys: Keys) {
    const ROUTER_COUNT: u32 = 6000;
    // A multiplicative hash of the first 8 bytes, scaled to `0..ROUTER_COUNT`.
    let choose_router = |key: &[u8]| {
        let bytes = u64::from_le_bytes(*key.first_chunk().unwrap());
        let hash = bytes.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        ((hash * u64::from(ROUTER_COUNT)) >> 32) as usize
    };
    let peers: Vec<_> =
        (0..ROUTER_COUNT).map(|service| create_peer(&create_servers(service, 9, 1))).collect();
    let rival = [Job::per_key(keys, |key| peers[choose_router(key)].load().node(key))];
    for (kind, target) in [(v3(160), 2.0), (smooth(5), 3.0)] {
        let routers: Vec<_> = (0..ROUTER_COUNT)
            .map(|service| create_router(kind, &create_servers(service, 9, 1)))
            .collect();
        let ours = Job::per_key(keys, |key| {
            routers[choose_router(key)].route(key).owner().map(|node| *node.payload())
        });
        compare_jobs(
            &format!("a random one of 6,000 routers, {kind}: route"),
            &ours,
            &rival,
            Some(target),
        );
    }
}
