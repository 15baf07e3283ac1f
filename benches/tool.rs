//! `ketama` as a whole process, and the fleet file.

mod common;

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use common::*;
use compact_ketama::Router;
use compact_ketama::config::{self, Format};

const LOG_LINE_COUNT: usize = 3_000_000;

fn format_fleet_file(header: &str, servers: &[Server]) -> String {
    let format_node =
        |(addr, weight): &Server| format!("[[nodes]]\naddr = '{addr}'\nweight = {weight}\n");
    format!("{header}\n{}", servers.iter().map(format_node).collect::<String>())
}

fn run_ketama(directory: &Path, args: &str) {
    let keys = File::open(directory.join("keys")).unwrap();
    let mut command = Command::new(directory.join("bin/ketama"));
    command.args(args.split(' ')).current_dir(directory).stdin(keys).stdout(Stdio::null());
    assert!(command.status().unwrap().success());
}

fn main() {
    print_header();
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--locked", "--features=cli", "--path=..", "--root"]).arg(directory);
    assert!(install.status().unwrap().success());
    let write = |name: &str, content: &[u8]| fs::write(directory.join(name), content).unwrap();
    let keys = generate_default_keys();
    let dc_servers = DC.servers();
    let v3_header = "ring = { kind = 'v3', point_multiple = 16 }";
    let format_v3_migration = |percent| {
        format!(
            "{v3_header}\nmigration = {{ to = {{ kind = 'v3', point_multiple = 8 }}, percent = \
             {percent} }}"
        )
    };
    write("keys", &keys.join(&b'\n'));
    // A Zipf distribution: the probability of key k is about proportional to 1 / k.
    let mut rng = fastrand::Rng::with_seed(1);
    let log = (0..LOG_LINE_COUNT).map(|_| keys[1e6f64.powf(rng.f64()) as usize]);
    write("log", &log.collect::<Vec<_>>().join(&b'\n'));
    let migration_header = "migration = { to = { kind = 'v3', point_multiple = 16 } }";
    write("small-to-16.toml", format_fleet_file(migration_header, &SMALL.servers()).as_bytes());
    write("small.toml", format_fleet_file("", &SMALL.servers()).as_bytes());
    write("dc.toml", format_fleet_file(v3_header, &dc_servers).as_bytes());
    write("dc-less-one.toml", format_fleet_file(v3_header, &dc_servers[1..]).as_bytes());
    write("dc-to-8.toml", format_fleet_file(&format_v3_migration(0), &dc_servers).as_bytes());
    let format_rendezvous_fleet = |missing_count: usize| {
        let list_capabilities =
            |first_index| Vec::from_iter((first_index..34).map(|number| format!("c{number}")));
        let format_node = |n| {
            format!(
                "[[nodes]]\nname = 'n{n}'\ncapabilities = {:?}\n",
                list_capabilities(if n == 0 { missing_count } else { 0 })
            )
        };
        format!(
            "ring = {{ kind = 'rendezvous' }}\n{}",
            (0..2048).map(format_node).collect::<String>()
        )
    };
    write("labelled.toml", format_rendezvous_fleet(0).as_bytes());
    write("unlabelled.toml", format_rendezvous_fleet(34).as_bytes());
    write(
        "65536.toml",
        format_fleet_file(v3_header, &Fleet { nodes: 65_536, ..TINY }.servers()).as_bytes(),
    );

    for args in [
        "route small.toml",
        "route small.toml --json",
        "route small.toml --replicas 3 --spread host",
        "route dc.toml",
        "inspect small.toml --keys log",
        "inspect dc.toml --keys log",
        "diff small-to-16.toml --keys log",
        "diff dc-to-8.toml --keys log",
    ] {
        let line_count = if args.ends_with("log") { LOG_LINE_COUNT } else { keys.len() };
        let nanos = Job::per_operation(line_count, || run_ketama(directory, args)).measure_median();
        print_value(&format!("`{args}`"), format!("{:.1}M keys a second", 1e3 / nanos));
    }
    for (args, kinds) in [
        ("inspect dc.toml", &[v3(16)][..]),
        ("diff dc.toml dc-less-one.toml", &[v3(16), v3(16)]),
        ("diff dc-to-8.toml", &[v3(16), v3(8)]),
        ("diff dc.toml dc-less-one.toml --replicas 3 --spread host", &[v3(16), v3(16)]),
        ("diff dc-to-8.toml --replicas 3", &[v3(16), v3(8)]),
    ] {
        let build_rings =
            || kinds.iter().map(|&kind| create_ring(kind, &dc_servers)).collect::<Vec<_>>();
        let build_job = Job::per_call(build_rings);
        let process_job = Job::per_call(|| run_ketama(directory, args));
        compare_jobs(
            &format!("`{args}`, beside building its rings"),
            &process_job,
            &[build_job],
            Some(if args.contains("replicas") { 0.25 } else { 0.5 }),
        );
    }
    for args in ["plan dc.toml", "inspect 65536.toml", "diff labelled.toml unlabelled.toml"] {
        print_time(&format!("`{args}`"), Job::per_call(|| run_ketama(directory, args)));
    }

    let mut versions = [10, 20]
        .map(|percent| format_fleet_file(&format_v3_migration(percent), &dc_servers))
        .into_iter()
        .cycle();
    let mut parse_next_version =
        || config::Fleet::parse(versions.next().unwrap(), Format::Toml).unwrap();
    let router: Router<String> = parse_next_version().router(None).unwrap();
    let name = "dc file with a new percentage, parsed and applied";
    print_time(name, Job::per_call(|| parse_next_version().apply(&router)));
}
