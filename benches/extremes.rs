//! Fleets, keys and failures far from the usual ones.

mod common;

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use common::*;
use compact_ketama::{Change, Needs, Policy, Ring, Router, Spread};

fn main() {
    print_header();
    let keys = generate_keys(500_000, 24..=96);
    compare_during_swaps(&keys);
    pin_to_one_core();

    let create_equal_servers =
        |node_count, weight| Fleet { nodes: node_count, weight, ..TINY }.servers();
    // The weights form a geometric series from 1 to 10,000.
    let mixed_servers: Vec<_> = (0..100)
        .map(|n| (create_addr(n), 10_000f64.powf(f64::from(n) / 99.0).round() as u32))
        .collect();
    for (name, servers) in [
        ("1 node", create_equal_servers(1, 1)),
        ("3 nodes", create_equal_servers(3, 1)),
        ("10 × tiny", create_equal_servers(80, 1)),
        ("10 × small", create_equal_servers(1000, 1)),
        ("10 × large", create_equal_servers(10_000, 10)),
        ("65,536 nodes", create_equal_servers(65_536, 1)),
        ("weights 1 to 10,000", mixed_servers),
    ] {
        compare_fleet(name, &servers, &keys);
    }
    let sequential_keys =
        Vec::from_iter((0..500_000).map(|n| format!("user:{n}").leak().as_bytes()));
    compare_fleet("small, sequential keys", &SMALL.servers(), &sequential_keys);
    compare_light_class(&keys);
    compare_mostly_down(&keys[..50_000]);
    compare_half_replaced();
}

fn compare_fleet(name: &str, servers: &[Server], keys: Keys) {
    let peers = create_peer_lookup_jobs(servers, 160, keys);
    for kind in [v3(160), smooth(5)] {
        compare_jobs(
            &format!("{name}, lookup, {kind}"),
            &create_lookup_job(&create_ring(kind, servers), keys),
            &peers,
            None,
        );
    }
    let peers = create_peer_build_jobs(servers, 160);
    compare_jobs(
        &format!("{name}, build"),
        &Job::per_call(|| create_ring(v3(160), servers)),
        &peers,
        None,
    );
    if servers.len() > 3 {
        let ring_without_node = create_ring(v3(160), &servers[1..]);
        let ours =
            Job::per_call(|| ring_without_node.update([Change::add(create_node(&servers[0]))]));
        compare_jobs(&format!("{name}, node added"), &ours, &peers, None);
    }
}

/// One node of weight 1 in the dc fleet, selected by a unique capability or by two common ones.
fn compare_light_class(keys: &[&[u8]]) {
    let light_server = (create_addr(9999), 1);
    let halves = DC.servers().into_iter().zip(["a", "b"].into_iter().cycle());
    let nodes = halves.map(|(server, half)| create_node(&server).with_capabilities([half]));
    let ring = Ring::new(
        v3(16),
        nodes.chain([create_node(&light_server).with_capabilities(["a", "b", "own"])]),
    )
    .unwrap();
    let peer = Peer::v2(&[light_server], 16).build();
    let rival = [Job::per_key(keys, |key| peer.node(key))];
    for (name, needs) in
        [("its own capability", &["own"][..]), ("two common capabilities", &["a", "b"])]
    {
        let name = format!("dc, a class of one light node, by {name}");
        let needs = Needs::new(needs);
        let ours = Job::per_key(&keys[..20_000], |key| {
            ring.class(&needs).owner(key).map(|node| *node.payload())
        });
        compare_jobs(&name, &ours, &rival, None);
    }
}

fn compare_mostly_down(keys: &[&[u8]]) {
    for fleet in [SMALL, DC] {
        let servers = fleet.servers();
        let is_up: Vec<_> = (0..servers.len()).map(|number| number % 100 == 0).collect();
        let name = format!("{}, 99% of nodes down", fleet.name);
        let peers = create_peers(&servers, fleet.multiple).map(|peer| {
            let peer = peer.build();
            let is_up = &is_up;
            let get_index = |addr: &std::net::SocketAddr| match addr.ip() {
                std::net::IpAddr::V4(ip) => usize::from(ip.to_bits() as u16),
                std::net::IpAddr::V6(_) => 0,
            };
            Job::per_key(keys, move |key| {
                peer.node_iter(key).find(|addr| is_up[get_index(addr)]).copied()
            })
        });
        let ring = create_ring(v3(fleet.multiple), &servers);
        for (node, &is_up) in ring.nodes().iter().zip(&is_up) {
            if !is_up {
                node.drain();
            }
        }
        let ours = Job::per_key(keys, |key| {
            *ring.attempts(key, Policy::default()).acquire(Duration::ZERO).unwrap().payload()
        });
        compare_jobs(&name, &ours, &peers, None);

        let name = format!("{}, three replicas on distinct hosts", fleet.name);
        let select_replicas =
            |key: &[u8]| ring.walk(key).replicas(3).spread(Spread::Host).best_effort().len();
        print_time(&name, Job::per_key(keys, select_replicas));
        let name = format!("{}, a walk over all nodes", fleet.name);
        print_time(&name, Job::per_key(&keys[..100], |key| ring.walk(key).count()));
    }
}

fn compare_half_replaced() {
    let old_ring = create_ring(v3(160), &LARGE.servers());
    let new_servers: Vec<_> =
        (500..1500).map(|number| (create_addr(number), LARGE.weight)).collect();
    let name = "large, half the fleet replaced";
    let ours = Job::per_call(|| old_ring.with_nodes(new_servers.iter().map(create_node)));
    let peers = create_peer_build_jobs(&new_servers, 160);
    compare_jobs(name, &ours, &peers, None);
}

/// Both writers swap every 50 ms. The rival's ring sits in an `ArcSwap`, as in Pingora.
fn compare_during_swaps(keys: &[&[u8]]) {
    for fleet in [SMALL, LARGE] {
        let servers = fleet.servers();
        let router = Router::new(create_ring(v3(160), &servers));
        let route = |key: &[u8]| router.route(key).owner().map(|node| *node.payload());
        let ours = measure_latency(keys, route, |first_index| {
            router.set_nodes(servers[first_index..].iter().map(create_node)).unwrap();
        });
        let peer = ArcSwap::from_pointee(Peer::v1(&servers).build());
        let rival = measure_latency(
            keys,
            |key| peer.load().node(key),
            |first_index| peer.store(Arc::new(Peer::v1(&servers[first_index..]).build())),
        );
        for (statistic, ours, rival) in [
            ("mean", ours.mean_nanos, rival.mean_nanos),
            ("p99.9", ours.p999_nanos, rival.p999_nanos),
        ] {
            let name = format!(
                "{} route while a writer swaps, {statistic}, with the clock read",
                fleet.name
            );
            print_comparison(&name, ours, rival, None);
        }
    }
}

struct Latency {
    mean_nanos: f64,
    p999_nanos: f64,
}

/// Times `route` while another thread calls `swap` with the index of the first server to keep.
fn measure_latency<R>(
    keys: &[&[u8]],
    route: impl Fn(&[u8]) -> R,
    swap: impl Fn(usize) + Sync,
) -> Latency {
    const SWAP_INTERVAL: Duration = Duration::from_millis(50);
    let is_done = AtomicBool::new(false);
    let mut nanos: Vec<f64> = std::thread::scope(|scope| {
        scope.spawn(|| {
            for first_index in [1, 0].into_iter().cycle().take_while(|_| !is_done.load(Relaxed)) {
                let start = Instant::now();
                swap(first_index);
                std::thread::sleep(SWAP_INTERVAL.saturating_sub(start.elapsed()));
            }
        });
        let time_route = |key: &&[u8]| {
            let start = Instant::now();
            black_box(route(key));
            start.elapsed().as_nanos() as f64
        };
        let nanos = keys.iter().cycle().take(5_000_000).map(time_route).collect();
        is_done.store(true, Relaxed);
        nanos
    });
    nanos.sort_by(f64::total_cmp);
    Latency {
        mean_nanos: nanos.iter().sum::<f64>() / nanos.len() as f64,
        p999_nanos: nanos[nanos.len() * 999 / 1000],
    }
}
