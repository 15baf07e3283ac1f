//! Counts the requests in a `--keys` file that a change moves.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use compact_ketama::{Class, Member, MemberId, Percent};

use super::{Comparison, PercentPair, report::Report};
use crate::{keys, traffic};

type MemberRef<'a> = &'a Member<String>;

#[derive(Clone, Default)]
struct MoveCounts<'a> {
    moved_count: u64,
    nodes: foldhash::HashMap<MemberId, NodeMoveCounts<'a>>,
}

#[derive(Clone)]
struct NodeMoveCounts<'a> {
    name: &'a str,
    gained_count: u64,
    lost_count: u64,
}

/// The replica nodes of a batch of keys in one ring, concatenated in key order.
#[derive(Default)]
struct ReplicaBatch<'a> {
    nodes: Vec<MemberRef<'a>>,
    /// The number of nodes per key, which is the same for every key.
    replica_count: usize,
}

impl<'a> ReplicaBatch<'a> {
    fn get_nodes(&self, key_index: usize) -> &[MemberRef<'a>] {
        &self.nodes[key_index * self.replica_count..][..self.replica_count]
    }
}

impl<'a> Comparison<'a> {
    /// Replaces the fractions of all keys in `reports` with fractions of the requests at `path`,
    /// reading the file once.
    pub(super) fn recount_with_requests(
        &self,
        path: &Path,
        reports: &mut [(PercentPair, Report<'a>)],
    ) -> Result<()> {
        let displaced_names: HashSet<_> =
            self.diffs.values().flat_map(|diff| &diff.displaced).collect();
        let is_same_node = |a: MemberRef, b: MemberRef| {
            a.id() == b.id() || (a.name() == b.name() && !displaced_names.contains(&a.name()))
        };
        let hashers = self.fleets.map(|fleet| fleet.current().scheme().hasher);
        // Indexed by fleet (old, new), then by ring (current, next).
        let mut replica_batches: [[ReplicaBatch; 2]; 2] = Default::default();
        let mut move_counts = vec![MoveCounts::default(); reports.len()];

        let request_count = keys::read_file(path, |keys| {
            for fleet_index in [0, 1] {
                for is_next in [false, true] {
                    if self.diffs.keys().any(|sides| sides[fleet_index] == is_next) {
                        let batch = &mut replica_batches[fleet_index][usize::from(is_next)];
                        self.look_up_replicas(self.get_class(fleet_index, is_next), keys, batch);
                    }
                }
            }
            for (key_index, &key) in keys.iter().enumerate() {
                let hashes = hashers.map(|hasher| hasher.hash(key));
                for ((percents, _), counts) in reports.iter().zip(&mut move_counts) {
                    let replica_sets = [0, 1].map(|fleet_index| {
                        let is_next = Percent::includes(percents[fleet_index], hashes[fleet_index]);
                        replica_batches[fleet_index][usize::from(is_next)].get_nodes(key_index)
                    });
                    counts.record_request(replica_sets, is_same_node);
                }
            }
        })?;

        for ((_, report), counts) in reports.iter_mut().zip(move_counts) {
            counts.write_to(report, request_count);
        }
        Ok(())
    }

    fn look_up_replicas(
        &self,
        class: Class<'a, String>,
        keys: &[&[u8]],
        batch: &mut ReplicaBatch<'a>,
    ) {
        batch.nodes.clear();
        traffic::for_each_replica_set(class, self.copies, keys, |_, nodes| {
            batch.replica_count = nodes.len();
            batch.nodes.extend(nodes);
        });
    }
}

impl<'a> MoveCounts<'a> {
    fn record_request(
        &mut self,
        [old, new]: [&[MemberRef<'a>]; 2],
        is_same_node: impl Fn(MemberRef, MemberRef) -> bool,
    ) {
        let mut has_moved = false;
        for node in new.iter().filter(|node| !old.iter().any(|other| is_same_node(node, other))) {
            self.get_node_counts(node).gained_count += 1;
            has_moved = true;
        }
        for node in old.iter().filter(|node| !new.iter().any(|other| is_same_node(node, other))) {
            self.get_node_counts(node).lost_count += 1;
            has_moved = true;
        }
        if has_moved {
            self.moved_count += 1;
        }
    }

    fn get_node_counts(&mut self, node: MemberRef<'a>) -> &mut NodeMoveCounts<'a> {
        let create_counts = || NodeMoveCounts { name: node.name(), gained_count: 0, lost_count: 0 };
        self.nodes.entry(node.id()).or_insert_with(create_counts)
    }

    fn write_to(self, report: &mut Report<'a>, request_count: u64) {
        let to_fraction = |count: u64| count as f64 / request_count as f64;
        report.moved = to_fraction(self.moved_count);
        report.sampling = None;
        report.requests = Some(request_count);
        for node in &mut report.nodes {
            node.gained = 0.0;
            node.lost = 0.0;
        }
        for NodeMoveCounts { name, gained_count, lost_count } in self.nodes.into_values() {
            if let Ok(index) = report.nodes.binary_search_by_key(&name, |node| node.name) {
                report.nodes[index].gained += to_fraction(gained_count);
                report.nodes[index].lost += to_fraction(lost_count);
            }
        }
    }
}
