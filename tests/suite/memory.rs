//! Heap usage. `tests/process.rs` covers the tables that are memory-mapped.

use std::hint::black_box;
use std::time::Duration;

use allocation_counter::measure;
use compact_ketama::{Change, Needs, Policy, Ring, Router, Spread};

use crate::support::*;

fn create_labelled_nodes() -> impl Iterator<Item = compact_ketama::Node> {
    (0..60).map(|number| {
        let capabilities = [("half", 2), ("tenth", 10), ("all", 1)]
            .into_iter()
            .filter(move |(_, interval)| number % interval == 0);
        let node = create_node(number).with_capabilities(capabilities.map(|(name, _)| name));
        node.with_zone(format!("zone-{}", number % 7))
            .with_host(format!("h{number}"))
            .with_pins([number])
    })
}

#[test]
fn requests_allocate_nothing() {
    let keys: Vec<_> = generate_keys(500).collect();
    let classes = [&[][..], &["half"], &["tenth", "all"], &["all"], &["unknown"]].map(Needs::new);
    let policy = Policy::default().with_load_factor(1.25).unwrap();
    for kind in list_all_kinds() {
        let router = Router::new(Ring::new(kind, create_labelled_nodes()).unwrap());
        router.begin(get_compact_kind(16), [Change::add(create_node(99))]).unwrap();
        router.set_percent(to_percent(50.0)).unwrap();
        // A thread's first route allocates to register the thread, so do it before measuring.
        drop(router.route("a"));
        let allocated = measure(|| {
            for (key, needs) in keys.iter().zip(classes.iter().cycle()) {
                let route = router.route_needing(key, needs).detach();
                black_box((route.owner(), route.previous(), route.walk().nth(3)));
                black_box(route.walk().replicas(3).best_effort());
                black_box(route.walk().replicas(4).spread(Spread::Zone).best_effort());
                let mut attempts = route.attempts(policy);
                black_box(attempts.acquire(Duration::ZERO).is_ok());
                attempts.succeeded(Duration::ZERO);
            }
        });
        assert_eq!(allocated.count_total, 0, "{kind}");
    }
}

#[test]
fn memory_usage_is_what_is_allocated() {
    for kind in list_all_kinds() {
        let mut ring = None;
        let allocated = measure(|| ring = Some(Ring::new(kind, create_labelled_nodes()).unwrap()));
        assert_eq!(ring.unwrap().memory_usage() as i64, allocated.bytes_current, "{kind}");
    }
}

#[cfg(feature = "v2")]
#[test]
fn v2_stays_within_its_bytes_per_point_and_peak_memory() {
    // At a multiple of 1, each of the 8 nodes has one 6-byte point.
    let node_table_bytes = create_ring(get_v2_kind(1), 8).memory_usage() - 8 * 6;
    for point_count in
        [1280, 2048, 16_000, 32_768, 131_072, 999_992, 1_000_000, 1_441_792, 2_883_584]
    {
        let mut ring = None;
        let allocated = measure(|| ring = Some(create_ring(get_v2_kind(point_count / 8), 8)));
        let bytes = ring.unwrap().memory_usage();
        let max_bytes_per_point = if point_count < 1_000_000 { 6.6 } else { 6.25 };
        assert!(
            (bytes - node_table_bytes) as f64 <= max_bytes_per_point * f64::from(point_count),
            "{point_count}"
        );
        let transient_bytes = allocated.bytes_max as f64 - allocated.bytes_current as f64;
        assert!(
            transient_bytes <= 0.1 * bytes as f64,
            "{point_count}: {transient_bytes} over {bytes}"
        );
    }
}

#[cfg(feature = "v3")]
#[test]
fn v3_stays_within_its_bytes_per_point() {
    use compact_ketama::analysis::Plan;

    let heavy_among_light: Vec<_> = [3000].into_iter().chain([1; 500]).collect();
    let fleets = [(&[1; 100][..], 4.4), (&[10; 1000], 3.7), (&[1; 63], 4.7), (&[1; 2049], 4.7)];
    for (weights, max_bytes_per_point) in
        fleets.into_iter().chain([(&heavy_among_light[..], 4.7), (&[63], 4.7)])
    {
        let measure_bytes =
            |kind| Ring::new(kind, create_weighted_nodes(weights)).unwrap().memory_usage() as f64;
        let get_planned_bytes =
            |kind| Plan::new(weights.to_vec()).unwrap().memory_bytes(kind).unwrap() as f64;
        let node_table_bytes = measure_bytes(get_v2_kind(1)) - get_planned_bytes(get_v2_kind(1));
        assert_eq!(
            measure_bytes(get_compact_kind(160)) - node_table_bytes,
            get_planned_bytes(get_compact_kind(160))
        );
        let point_count = 160.0 * f64::from(weights.iter().sum::<u32>());
        assert!(
            get_planned_bytes(get_compact_kind(160)) <= max_bytes_per_point * point_count,
            "{} nodes",
            weights.len()
        );
    }
    // The plan matched the real rings above, so check larger rings by their plan alone.
    let get_bytes_per_point = |node_count, weight: u32, multiple| {
        let bytes =
            Plan::new(vec![weight; node_count]).unwrap().memory_bytes(get_compact_kind(multiple));
        bytes.unwrap() as f64 / (node_count as f64 * f64::from(weight * multiple))
    };
    assert!(get_bytes_per_point(2048, 625, 16) <= 3.2);
    assert!(get_bytes_per_point(2048, 625, 160) <= 3.2);
    assert!(
        (63..5000).chain([65_537]).all(|node_count| get_bytes_per_point(node_count, 1, 160) <= 4.7)
    );
}

/// Returns the heap bytes of a router after one request, counting a 16-byte header per allocation.
#[cfg(feature = "v3")]
fn measure_router_bytes(kind: compact_ketama::Kind, node_count: u32) -> i64 {
    let create_router = || {
        let nodes =
            (0..node_count).map(|number| create_node(number).with_payload(create_addr(number)));
        let router = Box::new(Router::new(Ring::new(kind, nodes).unwrap()));
        router.route("/").detach().attempts(Policy::default()).acquire(Duration::ZERO).unwrap();
        router
    };
    // A thread's first route allocates to register the thread, so do it before measuring.
    drop(create_router());
    let mut router = None;
    let allocated = measure(|| router = Some(create_router()));
    allocated.bytes_current + 16 * allocated.count_current
}

#[cfg(feature = "v3")]
#[test]
fn a_whole_router_is_no_larger_than_pingora_ketamas_v2_ring() {
    // pingora-ketama stores 160 six-byte points and a 32-byte address for each node. Its `Arc` and
    // allocation headers add 104 bytes.
    let get_pingora_bytes = |node_count: u32| i64::from(node_count) * (160 * 6 + 32) + 104;
    for node_count in (9..210).step_by(3).chain([1000]) {
        let bytes = measure_router_bytes(get_compact_kind(160), node_count);
        assert!(bytes <= get_pingora_bytes(node_count), "{node_count} nodes: {bytes} bytes");
    }
    let smooth_kind = compact_ketama::Kind::Smooth { point_multiple: 5 };
    assert!(measure_router_bytes(smooth_kind, 9) * 5 <= get_pingora_bytes(9) * 2);
    assert!(measure_router_bytes(smooth_kind, 110) * 9 <= get_pingora_bytes(110) * 2);
}
