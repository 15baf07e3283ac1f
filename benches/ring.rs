//! `Ring` and `Continuum` beside the faster of pingora-ketama's two rings.

mod common;

use std::hint::black_box;

use common::*;
use compact_ketama::{Bucket, Continuum, KeyHash, Kind, Version};

/// The target speedups over pingora-ketama.
struct Targets {
    lookup: f64,
    batch: Option<f64>,
    v3_build: Option<f64>,
    v2_build: Option<f64>,
    update: Option<f64>,
}

const TARGETS: [(Fleet, Targets); 4] = [
    (TINY, Targets { lookup: 2.0, batch: None, v3_build: None, v2_build: None, update: None }),
    (
        SMALL,
        Targets { lookup: 2.5, batch: None, v3_build: None, v2_build: None, update: Some(7.0) },
    ),
    (
        LARGE,
        Targets {
            lookup: 7.0,
            batch: Some(7.0),
            v3_build: Some(2.0),
            v2_build: Some(2.0),
            update: Some(20.0),
        },
    ),
    (
        DC,
        Targets {
            lookup: 10.0,
            batch: Some(14.0),
            v3_build: Some(2.5),
            v2_build: Some(3.0),
            update: Some(30.0),
        },
    ),
];

fn main() {
    pin_to_one_core();
    print_header();
    let keys = generate_default_keys();
    if is_selected("keys") {
        compare_key_lengths();
    }
    for (fleet, targets) in TARGETS.into_iter().filter(|(fleet, _)| is_selected(fleet.name)) {
        compare_lookups(fleet, &targets, &keys);
        compare_builds(fleet, &targets);
    }
}

fn compare_key_lengths() {
    let ring = create_ring(v3(160), &SMALL.servers());
    for (lengths, key_count, target) in [
        (4..=4, 1_000_000, 2.0),
        (8..=24, 1_000_000, 2.0),
        (24..=96, 1_000_000, 2.0),
        (130..=270, 200_000, 2.0),
        (2048..=2048, 20_000, 1.5),
    ] {
        let format_label = |case| format!("keys of {lengths:?} bytes: {case}");
        let keys = &generate_keys(key_count, lengths.clone());
        let peers = create_peer_lookup_jobs(&SMALL.servers(), 160, keys);
        compare_jobs(
            &format_label("lookup on small"),
            &create_lookup_job(&ring, keys),
            &peers,
            Some(target),
        );

        let ours = Job::per_key(keys, |key| KeyHash::of(key));
        compare_jobs(
            &format_label("hash, beside crc32fast"),
            &ours,
            &[Job::per_key(keys, crc32fast::hash)],
            None,
        );
        let crc_fast = Job::per_key(keys, crc_fast::crc32_iso_hdlc);
        compare_jobs(&format_label("hash, beside crc-fast"), &ours, &[crc_fast], None);
    }
}

fn compare_lookups(fleet: Fleet, targets: &Targets, keys: Keys) {
    let servers = fleet.servers();
    let format_label = |case: &str| format!("{}: {case}", fleet.name);
    let peers = create_peer_lookup_jobs(&servers, fleet.multiple, keys);
    let v1 = create_ring(Kind::V1, &scale_to_v1_multiple(&servers, fleet.multiple));
    compare_jobs(&format_label("lookup, v1"), &create_lookup_job(&v1, keys), &peers, None);
    compare_jobs(
        &format_label("lookup, v2"),
        &create_lookup_job(&create_ring(v2(fleet.multiple), &servers), keys),
        &peers,
        None,
    );
    let ring = create_ring(v3(fleet.multiple), &servers);
    compare_jobs(
        &format_label("lookup, v3"),
        &create_lookup_job(&ring, keys),
        &peers,
        Some(targets.lookup),
    );

    let buckets: Vec<_> = servers.iter().map(|&(addr, weight)| Bucket::new(addr, weight)).collect();
    let continuum =
        Continuum::new_with_version(&buckets, Version::V2 { point_multiple: fleet.multiple });
    let ours = Job::per_key(keys, |key| continuum.node(key));
    compare_jobs(&format_label("lookup, Continuum"), &ours, &peers, Some(targets.lookup));

    let batch_job = Job::per_operation(keys.len(), || {
        let owners = keys.chunks(100).flat_map(|batch| ring.owner_of_each(batch.iter().copied()));
        owners.for_each(|owner| _ = black_box(owner.map(|node| *node.payload())));
    });
    compare_jobs(&format_label("lookup in batches of 100"), &batch_job, &peers, targets.batch);

    let few_keys = &keys[..200_000];
    let peers = common::create_peers(&servers, fleet.multiple).map(|peer| peer.build());
    let peers = peers.map(|peer| Job::latency(few_keys, move |key| peer.node(key).unwrap().port()));
    let ours = Job::latency(few_keys, |key| ring.owner(key).unwrap().payload().port());
    compare_jobs(&format_label("lookup that waits on the last"), &ours, &peers, None);
}

fn compare_builds(fleet: Fleet, targets: &Targets) {
    let servers = fleet.servers();
    let format_label = |case: &str| format!("{}: {case}", fleet.name);
    let peers = create_peer_build_jobs(&servers, fleet.multiple);
    for (kind, target) in
        [(v3(fleet.multiple), targets.v3_build), (v2(fleet.multiple), targets.v2_build)]
    {
        let ours = create_build_job(kind, &servers);
        compare_jobs(&format_label(&format!("build, {kind}")), &ours, &peers, target);
        print_value(
            &format_label(&format!("bytes, {kind}")),
            create_ring(kind, &servers).memory_usage(),
        );
    }
    let peer_allocations = allocation_counter::measure(|| {
        std::mem::forget(Peer::v2(&servers, fleet.multiple).build())
    });
    print_value(&format_label("bytes, the peer's v2"), peer_allocations.bytes_current);

    let ours = create_update_job(v3(fleet.multiple), &servers);
    compare_jobs(&format_label("node added, beside a rebuild"), &ours, &peers, targets.update);
}
