//! The manual's rule for a cache client in a migration, against real memcached.
#![cfg(all(unix, feature = "serde"))]

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use compact_ketama::config::{Fleet, Format};
use compact_ketama::{Member, Percent, Router};

const KEY_COUNT: usize = 300;

struct Memcached {
    process: Child,
    connection: BufReader<UnixStream>,
}

impl Memcached {
    fn start(socket: &std::path::Path) -> Self {
        let mut child = Command::new("memcached")
            .args(["-u", "root", "-t", "1", "-s"])
            .arg(socket)
            .spawn()
            .unwrap();
        let sleep_before_retry = |_| std::thread::sleep(std::time::Duration::from_millis(20));
        let Some(stream) =
            (0..500).map(sleep_before_retry).find_map(|()| UnixStream::connect(socket).ok())
        else {
            panic!("memcached did not start: {:?}", child.kill().and_then(|()| child.wait()));
        };
        Self { process: child, connection: BufReader::new(stream) }
    }

    /// Sends `command` and returns the response lines, without the terminating status line.
    fn send_command(&mut self, command: &str) -> Vec<String> {
        self.connection.get_mut().write_all(format!("{command}\r\n").as_bytes()).unwrap();
        let lines = (&mut self.connection).lines().map(Result::unwrap);
        let status_lines = ["END", "STORED", "NOT_STORED", "DELETED", "NOT_FOUND"];
        lines
            .inspect(|line| assert!(!line.contains("ERROR") && !line.contains("BUSY"), "{line}"))
            .take_while(|line| !status_lines.contains(&&**line))
            .collect()
    }
}

impl Drop for Memcached {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

struct Cluster {
    servers: HashMap<String, Memcached>,
    clients: [Router<String>; 2],
    /// The latest value written for each key. A deleted key has no entry.
    expected_values: HashMap<String, u32>,
    rng: fastrand::Rng,
    stale_read_count: usize,
    miss_count: usize,
    _socket_directory: tempfile::TempDir,
}

/// Parses a fleet file with one node for each letter of `current` and `next`.
/// If `percent` is `None`, there is no migration and `next` is ignored.
fn parse_fleet(current: &str, next: &str, percent: Option<f64>) -> Fleet {
    let format_node =
        |name: char| match (current.contains(name), next.contains(name) || percent.is_none()) {
            (true, true) => Some(format!("{{ name = '{name}' }}")),
            (true, false) => Some(format!("{{ name = '{name}', stage = 'leaving' }}")),
            (false, is_next) => percent
                .filter(|_| is_next)
                .map(|_| format!("{{ name = '{name}', stage = 'joining' }}")),
        };
    let nodes = Vec::from_iter("abcd".chars().filter_map(format_node)).join(", ");
    let migration =
        percent.map(|percent| format!("migration = {{ percent = {percent} }}")).unwrap_or_default();
    Fleet::parse(format!("nodes = [{nodes}]\n{migration}"), Format::Toml).unwrap()
}

impl Cluster {
    fn new(seed: u64) -> Self {
        let socket_directory = tempfile::tempdir().unwrap();
        let start_server =
            |name: &str| (name.to_owned(), Memcached::start(&socket_directory.path().join(name)));
        Self {
            servers: ["a", "b", "c", "d"].map(start_server).into(),
            clients: [(); 2].map(|()| parse_fleet("abc", "", None).router(None).unwrap()),
            expected_values: HashMap::new(),
            rng: fastrand::Rng::with_seed(seed),
            stale_read_count: 0,
            miss_count: 0,
            _socket_directory: socket_directory,
        }
    }

    fn send_command(&mut self, node: &str, command: &str) -> Vec<String> {
        self.servers.get_mut(node).unwrap().send_command(command)
    }

    /// Sets `key` on the route's `owner` and `previous`, and deletes it on its other `owners`.
    /// If `value` is `None`, deletes it on all `owners`.
    fn write_key(&mut self, client: usize, key: &str, value: Option<u32>) {
        let route = self.clients[client].route(key);
        let write_target_ids = [route.owner(), route.previous()].map(|node| node.map(Member::id));
        for node in route.owners() {
            let command = match value.filter(|_| write_target_ids.contains(&Some(node.id()))) {
                Some(value) => format!("set {key} 0 0 10\r\n{value:010}"),
                None => format!("delete {key}"),
            };
            self.send_command(node.name(), &command);
        }
        self.expected_values.remove(key);
        if let Some(value) = value {
            self.expected_values.insert(key.to_owned(), value);
        }
    }

    /// Sends one multi-get to each `owner`. Below 100%, missed keys are then read from `previous`,
    /// and the values found there are added to `owner`.
    fn read_keys(&mut self, client: usize, keys: &[String]) {
        let snapshot = self.clients[client].snapshot();
        let mut found_values = HashMap::<String, u32>::new();
        for is_fallback in [false, true] {
            if is_fallback && snapshot.percent_here() >= Percent::FULL {
                break;
            }
            let mut batches = HashMap::<_, String>::new();
            for key in keys.iter().filter(|&key| !found_values.contains_key(key)) {
                let route = snapshot.route(key);
                if let Some(node) = if is_fallback { route.previous() } else { route.owner() } {
                    *batches.entry(node.name().to_owned()).or_default() += &format!(" {key}");
                }
            }
            for (node, batch) in batches {
                for [header, value] in
                    self.send_command(&node, &format!("get{batch}")).as_chunks().0
                {
                    let key = header.split(' ').nth(1).unwrap();
                    found_values.insert(key.into(), value.parse().unwrap());
                    if is_fallback {
                        self.send_command(
                            snapshot.route(key).owner().unwrap().name(),
                            &format!("add {key} 0 0 10\r\n{value}"),
                        );
                    }
                }
            }
        }
        for key in keys {
            let expected_value = self.expected_values.get(key);
            match found_values.get(key) {
                Some(value) if Some(value) != expected_value => self.stale_read_count += 1,
                None if expected_value.is_some() => self.miss_count += 1,
                _ => {}
            }
        }
    }

    /// Applies `fleet` to the two clients in random order. Both send traffic after each step, so
    /// some requests run while the clients disagree.
    fn publish_fleet(&mut self, fleet: &Fleet) {
        let first_client = self.rng.usize(..2);
        for updated_client in [first_client, 1 - first_client] {
            fleet.apply(&self.clients[updated_client]).unwrap();
            for _ in 0..300 {
                let client = self.rng.usize(..2);
                let random_value = self.rng.u32(..);
                let keys = [(); 5].map(|()| self.rng.usize(..KEY_COUNT).to_string());
                match random_value % 4 {
                    0 => self.write_key(client, &keys[0], Some(random_value)),
                    1 => self.write_key(client, &keys[0], None),
                    _ => self.read_keys(client, &keys),
                }
            }
        }
    }

    /// Deletes from each server the keys that it does not own.
    fn delete_unowned_keys(&mut self) {
        for node in ["a", "b", "c", "d"] {
            for line in self.send_command(node, "lru_crawler metadump hash") {
                let key = line.split(['=', ' ']).nth(1).unwrap();
                if self.clients[0].route(key).owner().unwrap().name() != node {
                    self.send_command(node, &format!("delete {key}"));
                }
            }
        }
    }

    /// Adds a fourth node and rolls back, adds it and commits, and removes it.
    fn run_migrations(&mut self, deletes_unowned_keys: bool) {
        for (current, next, should_commit) in
            [("abc", "abcd", false), ("abc", "abcd", true), ("abcd", "abc", true)]
        {
            self.publish_fleet(&parse_fleet(current, "", None));
            for percent in [0.0, 1.0, 50.0, 0.0, 50.0, 99.99] {
                self.publish_fleet(&parse_fleet(current, next, Some(percent)));
            }
            // Stay just below 100% until every key has been read, and so copied to its new owner.
            self.read_keys(0, &Vec::from_iter((0..KEY_COUNT).map(|key| key.to_string())));
            self.publish_fleet(&parse_fleet(
                current,
                next,
                Some(if should_commit { 100.0 } else { 0.0 }),
            ));
            self.publish_fleet(&parse_fleet(if should_commit { next } else { current }, "", None));
            if deletes_unowned_keys {
                self.delete_unowned_keys();
            }
        }
    }
}

#[test]
#[ignore = "needs memcached; scripts/test runs it"]
fn two_clients_migrate_and_roll_back_with_no_stale_read_and_no_miss() {
    for seed in 0..3 {
        let mut cluster = Cluster::new(seed);
        cluster.run_migrations(true);
        assert_eq!(cluster.stale_read_count, 0);
        assert_eq!(cluster.miss_count, 0);
    }
    let mut cluster_without_cleanup = Cluster::new(0);
    cluster_without_cleanup.run_migrations(false);
    assert!(cluster_without_cleanup.stale_read_count > 0);
}
