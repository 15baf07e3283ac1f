//! The smooth ring: its evenness, and its speed beside plain rings that are as even.

mod common;

use std::net::SocketAddr;
use std::time::Duration;

use common::*;
use compact_ketama::analysis::Balance;
use compact_ketama::{Kind, Needs, Node, Policy, Ring};

fn main() {
    pin_to_one_core();
    print_header();
    let keys = generate_default_keys();
    if is_selected("evenness") {
        measure_evenness();
        measure_busiest_node();
    }
    if is_selected("peer") {
        compare_with_peer(&keys);
    }
    if is_selected("v3") {
        compare_with_v3(SMALL, 160, 5, &keys);
        compare_with_v3(LARGE, 160, 5, &keys);
        compare_with_v3(DC, 31, 1, &keys);
    }
}

fn measure_evenness() {
    for (node_count, multiple) in [(9, 160), (110, 160), (900, 55), (2000, 640)] {
        let compute_variance = |fleet_index| {
            let nodes =
                (0..node_count).map(|n| Node::new(format!("cache-{n}.pop{fleet_index}:80")));
            Balance::of(&Ring::new(smooth(multiple), nodes).unwrap()).unwrap().cv.powi(2)
        };
        let cv = ((0..100).map(compute_variance).sum::<f64>() / 100.0).sqrt();
        // The formula predicts an imbalance of 1 / sqrt(31 * multiple).
        let ratio = cv * f64::from(31 * multiple).sqrt();
        print_value(
            &format!("imbalance of {node_count} × {multiple}, over 100 fleets"),
            format!("{:.2}%, or {ratio:.2} of the formula's", 100.0 * cv),
        );
    }
}

fn measure_busiest_node() {
    const KEY_COUNT: u32 = 50_000_000;
    let nodes = (0..5000).map(|n| Node::from_addr(create_addr(n)).with_payload(n as usize));
    let ring = Ring::new(smooth(256), nodes).unwrap();
    let mut counts = [0u32; 5000];
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..KEY_COUNT {
        counts[*ring.owner(&rng.u128(..).to_le_bytes()).unwrap().payload()] += 1;
    }
    let max_load = f64::from(counts.into_iter().max().unwrap()) / f64::from(KEY_COUNT / 5000);
    print_value(
        "5,000 × 256, the busiest node over the mean (target 1.065)",
        format!("{max_load:.3}"),
    );
}

fn compare_with_peer(keys: Keys) {
    for (fleet, multiple, lookup_target, build_target) in [
        (TINY, 160, 1.4, None),
        (SMALL, 160, 1.8, None),
        (SMALL, 5, 1.8, None),
        (LARGE, 5, 8.0, None),
        (DC, 1, 14.0, Some(30.0)),
    ] {
        let format_label =
            |case| format!("{} at {multiple}, the peer at {}: {case}", fleet.name, fleet.multiple);
        let servers = fleet.servers();
        let [ours, v2_ring] =
            [smooth(multiple), v2(fleet.multiple)].map(|kind| create_ring(kind, &servers));
        let [smooth_summary, v2_summary] = [&ours, &v2_ring].map(|ring| {
            let imbalance = 100.0 * Balance::of(ring).unwrap().cv;
            format!("{imbalance:.2}% in {} bytes", ring.memory_usage())
        });
        print_value(&format_label("imbalance"), format!("{smooth_summary}; v2 has {v2_summary}"));

        let peers = create_peer_lookup_jobs(&servers, fleet.multiple, keys);
        compare_jobs(
            &format_label("lookup"),
            &create_lookup_job(&ours, keys),
            &peers,
            Some(lookup_target),
        );
        let build_job = create_build_job(smooth(multiple), &servers);
        compare_jobs(
            &format_label("build"),
            &build_job,
            &create_peer_build_jobs(&servers, fleet.multiple),
            build_target,
        );
    }
}

/// The target is at most twice v3's time.
fn compare_with_v3(fleet: Fleet, v3_multiple: u32, smooth_multiple: u32, keys: Keys) {
    let create_labelled_ring = |kind: Kind| {
        let create_labelled_node = |(number, server): (usize, _)| {
            let steps = [2, 10, 100].into_iter().filter(|step| number % step == 0);
            create_node(server).with_capabilities(steps.map(|step| format!("one in {step}")))
        };
        Ring::new(kind, fleet.servers().iter().enumerate().map(create_labelled_node)).unwrap()
    };
    let smooth_ring = create_labelled_ring(smooth(smooth_multiple));
    let v3_ring = create_labelled_ring(v3(v3_multiple));
    let compare_case = |case: &str,
                        create_job: &dyn for<'a> Fn(&'a Ring<SocketAddr>, Keys<'a>) -> Job<'a>,
                        keys| {
        let name =
            format!("{} at {smooth_multiple}, beside v3 at {v3_multiple}: {case}", fleet.name);
        compare_jobs(
            &name,
            &create_job(&smooth_ring, keys),
            &[create_job(&v3_ring, keys)],
            Some(0.5),
        );
    };
    for capability in ["one in 2", "one in 10", "one in 100"] {
        let create_job: &dyn for<'a> Fn(&'a Ring<SocketAddr>, Keys<'a>) -> Job<'a> =
            &|ring, keys| {
                let needs = Needs::new([capability]);
                Job::per_key(keys, move |key| {
                    ring.class(&needs).owner(key).map(|node| *node.payload())
                })
            };
        compare_case(&format!("a capability on {capability}"), create_job, keys);
    }
    compare_case(
        "three replicas",
        &|ring, keys| Job::per_key(keys, |key| ring.walk(key).replicas(3).best_effort().len()),
        keys,
    );
    for ring in [&smooth_ring, &v3_ring] {
        for (index, node) in ring.nodes().iter().enumerate() {
            if index % 100 != 0 {
                node.drain();
            }
        }
    }
    compare_case(
        "99% of nodes down",
        &|ring, keys| {
            Job::per_key(keys, |key| {
                *ring.attempts(key, Policy::default()).acquire(Duration::ZERO).unwrap().payload()
            })
        },
        &keys[..50_000],
    );
}
