//! Counts the requests in a `--keys` file per node, and finds the hottest keys.

use std::collections::HashMap;
use std::{fmt, path::Path};

use anyhow::Result;
use compact_ketama::{Class, Member, MemberId, Needs, Snapshot};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::output::{self, escape_and_truncate, format_percent};
use crate::{args, keys};

/// The maximum number of keys tracked at once. A key's count is underestimated by at most
/// `2 * request_count / MAX_TRACKED_KEYS`.
const MAX_TRACKED_KEYS: usize = 1 << 14;
const MAX_REPORTED_KEYS: usize = 10;
const MAX_STORED_KEY_BYTES: usize = 1024;

#[derive(Serialize)]
pub struct Traffic<'a> {
    requests: u64,
    hottest: Vec<HotKey<'a>>,
}

#[derive(Serialize)]
struct HotKey<'a> {
    key: String,
    requests: u64,
    share: f64,
    /// The key's owner in the current ring.
    node: Option<&'a str>,
}

/// Calls `visit` with each key's index in `keys` and its replica nodes.
pub fn for_each_replica_set<'a>(
    class: Class<'a, String>,
    copies: &args::ReplicaOptions,
    keys: &[&[u8]],
    mut visit: impl FnMut(usize, &[&'a Member<String>]),
) {
    // With several replicas `owner` is unused, but the batch lookup prefetches each key's points.
    for (index, owner) in class.owner_of_each(keys.iter().copied()).enumerate() {
        match copies.replicas.get() {
            1 => visit(index, owner.as_slice()),
            _ => visit(index, &copies.select_replicas(class.walk(keys[index])).best_effort()),
        }
    }
}

/// Reads the keys at `path`. Returns a summary and, for each ring, the request count of each
/// eligible node that is not drained.
pub fn count_requests_by_node<'a>(
    path: &Path,
    snapshot: &'a Snapshot<String>,
    needs: &Needs,
    copies: &args::ReplicaOptions,
) -> Result<(Traffic<'a>, Vec<Vec<u64>>)> {
    let classes: Vec<_> = snapshot.rings().map(|(_, ring)| ring.class(needs)).collect();
    let mut counts = vec![foldhash::HashMap::<MemberId, u64>::default(); classes.len()];
    let mut counter = HotKeyCounter::default();
    let request_count = keys::read_file(path, |keys| {
        for (&class, counts) in classes.iter().zip(&mut counts) {
            for_each_replica_set(class, copies, keys, |_, nodes| {
                for node in nodes {
                    *counts.entry(node.id()).or_default() += 1;
                }
            });
        }
        for key in keys {
            counter.record_request(key, |key| classes[0].owner(key).map(|node| node.name()));
        }
    })?;

    let order_by_node = |(class, counts): (&Class<'_, _>, &HashMap<_, _, _>)| {
        let nodes = class.nodes().filter(|node| !node.is_drained());
        nodes.map(|node| counts.get(&node.id()).copied().unwrap_or(0)).collect()
    };
    let counts = classes.iter().zip(&counts).map(order_by_node).collect();
    Ok((Traffic { requests: request_count, hottest: counter.into_hottest(request_count) }, counts))
}

/// Finds the most frequent keys in bounded memory, by lossy counting: whenever the table is full,
/// the less frequent half of its keys is evicted.
#[derive(Default)]
struct HotKeyCounter<'a> {
    /// Keyed by the hash of the key.
    tracked_keys: foldhash::HashMap<u64, TrackedKey<'a>>,
    /// An upper bound on the request count of any evicted key.
    max_evicted_count: u64,
}

struct TrackedKey<'a> {
    count: u64,
    /// `max_evicted_count` when the key was inserted: an upper bound on its uncounted requests.
    max_error: u64,
    /// The key and its owner. Most keys occur only once, so this is set on the second occurrence.
    key_and_owner: Option<(String, Option<&'a str>)>,
}

impl<'a> HotKeyCounter<'a> {
    fn record_request(&mut self, key: &[u8], find_owner: impl FnOnce(&[u8]) -> Option<&'a str>) {
        if self.tracked_keys.len() == MAX_TRACKED_KEYS {
            let mut upper_bounds: Vec<_> =
                self.tracked_keys.values().map(|key| key.count + key.max_error).collect();
            let (_, median, _) = upper_bounds.select_nth_unstable(MAX_TRACKED_KEYS / 2);
            self.max_evicted_count = *median;
            self.tracked_keys.retain(|_, key| key.count + key.max_error > self.max_evicted_count);
        }
        let new_entry =
            TrackedKey { count: 0, max_error: self.max_evicted_count, key_and_owner: None };
        let entry = self.tracked_keys.entry(xxh3_64(key)).or_insert(new_entry);
        entry.count += 1;
        if entry.count == 2 {
            let text = String::from_utf8_lossy(&key[..key.len().min(MAX_STORED_KEY_BYTES)]);
            entry.key_and_owner = Some((text.into(), find_owner(key)));
        }
    }

    fn into_hottest(self, request_count: u64) -> Vec<HotKey<'a>> {
        let to_hot_key = |TrackedKey { count, key_and_owner, .. }| {
            key_and_owner.map(|(key, node)| HotKey {
                key,
                requests: count,
                share: count as f64 / request_count as f64,
                node,
            })
        };
        let mut keys: Vec<_> = self.tracked_keys.into_values().filter_map(to_hot_key).collect();
        keys.sort_by(|a, b| (b.requests, &a.key).cmp(&(a.requests, &b.key)));
        keys.truncate(MAX_REPORTED_KEYS);
        keys
    }
}

impl fmt::Display for Traffic<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Shares are of {} requests.", self.requests)?;
        if self.hottest.is_empty() {
            return writeln!(f, "No key stands out.");
        }
        let format_row = |hot_key: &HotKey| {
            [
                escape_and_truncate(&hot_key.key),
                hot_key.requests.to_string(),
                format_percent(hot_key.share),
                escape_and_truncate(hot_key.node.unwrap_or("-")),
            ]
        };
        let header = ["hottest keys", "requests", "share", "owner"];
        writeln!(f, "{}", output::format_table(header, 1..3, self.hottest.iter().map(format_row)))
    }
}
