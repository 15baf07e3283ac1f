//! Builds, updates, lookups, routes and requests under criterion, for its baselines and reports.
//!
//! Usage: `cargo bench`, or `cargo bench -- lookup/smooth` for some of them.

mod common;

use std::sync::LazyLock;
use std::time::Duration;

use common::*;
use compact_ketama::{Kind, Needs, Policy};
use criterion::{BenchmarkId, Criterion, SamplingMode};

static KEYS: LazyLock<Vec<&[u8]>> = LazyLock::new(|| generate_keys(200_000, 24..=96));

fn main() {
    pin_to_one_core();
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    for fleet in [TINY, SMALL, LARGE] {
        measure_fleet(&mut criterion, fleet);
    }
    criterion.final_summary();
}

fn measure_fleet(criterion: &mut Criterion, fleet: Fleet) {
    let servers = fleet.servers();
    let mut measure = |workload: &str, implementation: &str, job: &Job| {
        let mut group = criterion.benchmark_group(workload);
        group.sampling_mode(SamplingMode::Flat);
        let id = BenchmarkId::new(implementation, fleet.name);
        group.bench_function(id, |bencher| bencher.iter_custom(|count| job.time_operations(count)));
    };

    // At multiple 5, a smooth ring is as even as the others are at 160.
    for (name, kind) in [("v1", Kind::V1), ("v2", v2(160)), ("v3", v3(160)), ("smooth", smooth(5))]
    {
        measure("build", name, &create_build_job(kind, &servers));
        measure("update", name, &create_update_job(kind, &servers));
        measure("lookup", name, &create_lookup_job(&create_ring(kind, &servers), &KEYS));
        let router = start_migration(create_ring(Kind::V1, &servers), kind, &servers);
        measure("route", name, &create_route_job(&router, &KEYS));
        let policy = Policy::default().with_load_factor(1.25).unwrap();
        measure("request", name, &create_request_job(&router, &KEYS, Needs::NONE, policy));
    }

    let peer_jobs = create_peer_build_jobs(&servers, 160)
        .into_iter()
        .zip(create_peer_lookup_jobs(&servers, 160, &KEYS));
    for (name, (build_job, lookup_job)) in
        ["pingora-ketama v1", "pingora-ketama v2"].into_iter().zip(peer_jobs)
    {
        measure("build", name, &build_job);
        // pingora-ketama has no incremental update, so an update is a rebuild.
        measure("update", name, &build_job);
        measure("lookup", name, &lookup_job);
    }
    // The peer tracks neither health nor load, so its request is only a route.
    let migration = PeerMigration::new(&servers, 160);
    for workload in ["route", "request"] {
        measure(workload, "pingora-ketama", &create_peer_route_job(&migration, &KEYS));
    }
}
