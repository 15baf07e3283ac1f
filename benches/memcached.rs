//! Compares the memcached kind with libmemcached and the `ketama` crate, and times each key hash.
//! Requires a C compiler and libmemcached's headers.

mod common;

use std::fs::{self, File};
use std::process::Command;

use common::*;
use compact_ketama::{KeyHasher, Kind, MemcachedClient};

/// Nanoseconds for one operation.
struct LibmemcachedTimes {
    build: f64,
    md5_lookup: f64,
    fnv1a_lookup: f64,
}

/// Compiles and runs `libmemcached.c`.
fn run_libmemcached(servers: &[Server], keys: &[&[u8]]) -> LibmemcachedTimes {
    let directory = tempfile::tempdir().unwrap();
    let program_path = directory.path().join("libmemcached-bench");
    let keys_path = directory.path().join("keys");
    let status = Command::new("cc")
        .args(["-O2", "libmemcached.c", "-lmemcached", "-lm", "-o"])
        .arg(&program_path)
        .status()
        .unwrap();
    assert!(status.success(), "cc failed to compile libmemcached.c: {status}");

    fs::write(&keys_path, keys.join(&b'\n')).unwrap();
    let output = Command::new(program_path)
        .args(servers.iter().map(|(addr, _)| addr.ip().to_string()))
        .stdin(File::open(keys_path).unwrap())
        .output()
        .unwrap();
    assert!(output.status.success(), "libmemcached-bench failed: {output:?}");
    let stdout = String::from_utf8(output.stdout).unwrap();
    let times: Vec<f64> = stdout.split_whitespace().map(|time| time.parse().unwrap()).collect();
    let [build, md5_lookup, fnv1a_lookup] = times.try_into().unwrap();
    LibmemcachedTimes { build, md5_lookup, fnv1a_lookup }
}

fn main() {
    pin_to_one_core();
    print_header();
    let servers = SMALL.servers();
    let kind = Kind::Memcached { client: MemcachedClient::Libmemcached };
    let names: Vec<_> = servers.iter().map(|(addr, _)| addr.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();

    let build_job = Job::per_call(|| create_ring(kind, &servers));
    let baseline_jobs = [
        Job::new(|| run_libmemcached(&servers, &[b"key"]).build),
        Job::per_call(|| ketama::Ring::build(&names)),
    ];
    compare_jobs("Build", &build_job, &baseline_jobs, Some(2.0));

    let ketama_ring = ketama::Ring::build(&names);
    for (lengths, keys) in
        [("8 to 24", generate_keys(1_000_000, 8..=24)), ("24 to 96", generate_default_keys())]
    {
        let create_hasher_job = |hasher: KeyHasher| {
            let ring = create_ring(kind.hashed_with(hasher), &servers);
            Job::per_key(&keys, move |key| ring.owner(key).map(|node| *node.payload()))
        };
        let compare_hasher = |label, hasher, baseline_jobs: &[Job], target_speedup| {
            let label = format!("Keys of {lengths} bytes, {label}");
            compare_jobs(&label, &create_hasher_job(hasher), baseline_jobs, target_speedup);
        };
        let fnv1a_job = Job::new(|| run_libmemcached(&servers, &keys).fnv1a_lookup);
        compare_hasher("`fnv1a_64`", KeyHasher::FNV1A_64, &[fnv1a_job], Some(2.0));
        let md5_jobs = [
            Job::new(|| run_libmemcached(&servers, &keys).md5_lookup),
            Job::per_key(&keys, |key| ketama_ring.route(key)),
        ];
        compare_hasher("`md5`", KeyHasher::MD5, &md5_jobs, None);
        let hash_only_job = Job::per_key(&keys, |key| KeyHasher::MD5.hash(key));
        compare_hasher("`md5` beside the hash alone", KeyHasher::MD5, &[hash_only_job], None);
        let crc32_job = create_hasher_job(KeyHasher::CRC32);
        compare_hasher("`xxh3` beside `crc32`", KeyHasher::XXH3, &[crc32_job], Some(0.83));
    }
}
