//! Rendezvous, jump and partitions beside their rivals.

mod common;

use std::num::NonZeroU32;

use common::*;
use compact_ketama::analysis::Balance;
use compact_ketama::{KeyHash, Kind, Node, Ring, jump_hash};
use rendezvous_hash::{Capacity, IdNode, RendezvousNodes, WeightedNode};

fn main() {
    pin_to_one_core();
    print_header();
    let keys = generate_default_keys();
    if is_selected("rendezvous") {
        compare_rendezvous(&keys[..100_000]);
    }
    if is_selected("others") {
        compare_jump(&keys);
        measure_evenness();
        compare_partitions(&keys);
    }
}

fn compare_rendezvous(keys: &[&[u8]]) {
    for node_count in [8, 32, 1000] {
        // A lookup is linear in `node_count`, so use proportionally fewer keys.
        let keys = &keys[..keys.len() * 8 / node_count as usize];
        let name = format!("rendezvous, {node_count} equal nodes, beside rendezvous_hash");
        let equal_ring =
            create_ring(Kind::Rendezvous, &Fleet { nodes: node_count, ..TINY }.servers());
        let mut rival = RendezvousNodes::default();
        rival.extend((0..node_count).map(IdNode::new));
        let ours = Job::per_key(keys, |key| equal_ring.owner(key).map(|node| *node.payload()));
        let rival = Job::per_key(keys, |key| rival.calc_candidates(&key).next().is_some());
        compare_jobs(&name, &ours, &[rival], Some(3.0));

        let name = format!("rendezvous, {node_count} weighted nodes, beside rendezvous_hash");
        let weighted_ring = create_ring(
            Kind::Rendezvous,
            &(0..node_count).map(|n| (create_addr(n), n + 1)).collect::<Vec<_>>(),
        );
        let mut rival = RendezvousNodes::default();
        rival
            .extend((0..node_count).map(|n| {
                WeightedNode::new(IdNode::new(n), Capacity::new((n + 1).into()).unwrap())
            }));
        let ours = Job::per_key(keys, |key| weighted_ring.owner(key).map(|node| *node.payload()));
        let rival = Job::per_key(keys, |key| rival.calc_candidates(&key).next().is_some());
        compare_jobs(&name, &ours, &[rival], Some(3.0));
    }
}

fn read_u64(key: &[u8]) -> u64 {
    u64::from_le_bytes(*key.first_chunk().unwrap())
}

fn compare_jump(keys: &[&[u8]]) {
    for bucket_count in [10, 1000, 1_000_000] {
        let name = format!("jump, {bucket_count} buckets, beside jumpch");
        let opaque_count = std::hint::black_box(NonZeroU32::new(bucket_count).unwrap());
        let ours = Job::per_key(keys, |key| jump_hash(read_u64(key), opaque_count));
        let rival = Job::per_key(keys, |key| jumpch::hash(read_u64(key), opaque_count.get()));
        compare_jobs(&name, &ours, &[rival], Some(1.0));
    }
}

/// The coefficient of variation: the standard deviation divided by the mean.
fn compute_cv(counts: &[u32]) -> f64 {
    let mean = f64::from(counts.iter().sum::<u32>()) / counts.len() as f64;
    let squares = counts.iter().map(|&count| (f64::from(count) / mean - 1.0).powi(2));
    (squares.sum::<f64>() / counts.len() as f64).sqrt()
}

/// The baseline is `Kind::Rendezvous`, with one key looked up for each partition.
fn measure_evenness() {
    for node_count in [8, 32, 120] {
        let mut partitions_cv_sum = 0.0;
        let mut rendezvous_cv_sum = 0.0;
        for fleet_index in 0..1000 {
            let fleet = (0..node_count)
                .map(|number| Node::new(format!("{fleet_index}-{number}")).with_payload(number));
            partitions_cv_sum +=
                Balance::of(&Ring::new(Kind::Partitions { count: 1024 }, fleet.clone()).unwrap())
                    .unwrap()
                    .cv;
            let rendezvous = Ring::new(Kind::Rendezvous, fleet).unwrap();
            let mut counts = vec![0; node_count];
            for key in 0..1024 {
                counts[*rendezvous.owner(KeyHash::from_crc32(key)).unwrap().payload()] += 1;
            }
            rendezvous_cv_sum += compute_cv(&counts);
        }
        let name =
            format!("1,024 partitions on {node_count} nodes, imbalance over plain rendezvous's");
        print_value(&name, format!("{:.2}×", partitions_cv_sum / rendezvous_cv_sum));
    }
}

fn compare_partitions(keys: &[&[u8]]) {
    let kind = Kind::Partitions { count: 1 << 23 };
    let servers = DC.servers();
    let table = create_ring(kind, &servers);
    let imbalance = 100.0 * Balance::of(&table).unwrap().cv;
    let megabytes = table.memory_usage() as f64 / 1e6;
    print_value(
        "dc at 2²³ partitions, imbalance and memory",
        format!("{imbalance:.2}%, {megabytes:.1} MB"),
    );

    let name = "dc at 2²³ partitions, lookup";
    let ours = Job::per_key(keys, |key| table.owner(key).map(|node| *node.payload()));
    let peers = create_peer_lookup_jobs(&servers, DC.multiple, keys);
    compare_jobs(name, &ours, &peers, Some(15.0));

    let name = "small at 1,024 partitions, lookup, beside the same with the safe hash";
    let small_table = create_ring(Kind::Partitions { count: 1024 }, &SMALL.servers());
    let find_owner = |hash| small_table.owner(hash).map(|node| *node.payload());
    let ours = Job::per_key(keys, |key| find_owner(KeyHash::of(key)));
    let safe_hash_job =
        Job::per_key(keys, |key| find_owner(KeyHash::from_crc32(crc32fast::hash(key))));
    compare_jobs(name, &ours, &[safe_hash_job], None);

    let name = "dc at 2²³ partitions, build";
    let ours = Job::per_call(|| create_ring(kind, &servers));
    let peer = Peer::v2(&servers, DC.multiple);
    let rival = Job::per_call(|| peer.build());
    compare_jobs(name, &ours, &[rival], Some(1.0));

    for count in [1024, 65_536, 100_003, 1 << 23] {
        let name = format!("dc at {count} partitions, a primary and two backups");
        let kind = Kind::Partitions { count };
        let zoned_nodes = (0..)
            .zip(&servers)
            .map(|(n, server): (u32, _)| create_node(server).with_zone((n % 3).to_string()));
        let table = Ring::new(kind, zoned_nodes.clone()).unwrap();
        let build_job = Job::per_call(|| Ring::new(kind, zoned_nodes.clone()));
        let keys = &keys[..if count <= 65_536 { 500_000 } else { 10_000 }];
        let plain_job = Job::per_key(keys, |key| table.walk(key).replicas(3).best_effort().len());
        let spread_job = Job::per_key(keys, |key| {
            table.walk(key).replicas(3).spread(compact_ketama::Spread::Zone).best_effort().len()
        });
        let [plain_time, spread_time, build_time] =
            [plain_job, spread_job, build_job].map(|job| format_nanos(job.measure_median()));
        let kilobytes = table.memory_usage() / 1000;
        print_value(
            &name,
            format!(
                "{plain_time}; in three zones {spread_time}; {kilobytes} kB, built in {build_time}"
            ),
        );
    }
}
