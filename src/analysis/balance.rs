//! Measures how evenly a ring distributes its keys.

use std::collections::HashMap;

use super::copies::Copies;
use super::holders::{HASH_COUNT, Holders, Spans, iter_windows, sum_serving_weight};
use super::sampling::{Sample, Sampling};
use crate::error::BuildError;
use crate::placement::{DRAW_VALUE_COUNT, NodeId, points::chain::compute_first_point};
use crate::ring::class::Class;

/// An imbalance is reported only if it exceeds the expected sampling noise by this many standard
/// deviations of that noise, which noise alone almost never does.
const SIGNIFICANCE_THRESHOLD: f64 = 5.0;
/// On a smooth ring, the probability that a key skips this many points is negligible.
const MAX_SKIPPED_POINT_COUNT: usize = 512;

/// Each node's share of the keys, compared with its share of the total weight.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, analysis::Balance};
///
/// let nodes = [Node::new("a").with_weight(30), Node::new("b").with_weight(10)];
/// let ring = Ring::new(Kind::V1, nodes)?;
/// let balance = Balance::of(&ring)?;
/// assert!((balance.nodes[0].share - 0.75).abs() < 0.03);
/// assert!(balance.most_loaded().unwrap().load() >= 1.0);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Balance<'a> {
    /// The imbalance: the population standard deviation of the nodes' [`load`](NodeShare::load)s.
    pub cv: f64,
    /// The number of points that own no keys, because another node has an equal point and wins the
    /// tie.
    pub ties: usize,
    /// The fraction of the keys whose owner wins them by such a tie.
    pub tied_share: f64,
    /// Pairs of nodes whose names have the same hash, so that the second loses all the points they
    /// share.
    pub twins: Vec<[&'a str; 2]>,
    /// The nodes whose weight is too small for a single point, as it can be on a memcached ring.
    pub without_points: Vec<&'a str>,
    /// Set if the shares are estimates. Sampling noise is then subtracted from `cv`. If the
    /// imbalance is indistinguishable from noise, `cv` is 0 and each share equals the fair share.
    pub sampling: Option<Sampling>,
    /// The eligible nodes that are not drained, in the ring's order.
    pub nodes: Vec<NodeShare<'a>>,
}

/// One node's part in a [`Balance`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct NodeShare<'a> {
    /// The node's name.
    pub name: &'a str,
    /// The node's fraction of the keys, or of all their copies.
    pub share: f64,
    /// The node's fraction of the weight.
    pub fair_share: f64,
}

impl NodeShare<'_> {
    /// The share divided by the fair share: 1.1 means 10% more keys than its weight calls for.
    pub fn load(&self) -> f64 {
        self.share / self.fair_share
    }
}

impl<'a> Balance<'a> {
    /// The balance of the owners in a `&Ring`, or in one [`Class`] of it.
    ///
    /// # Errors
    ///
    /// If a memory allocation fails. Analysing a class of a partition ring allocates a table for
    /// that class.
    pub fn of<T: 'a>(class: impl Into<Class<'a, T>>) -> Result<Self, BuildError> {
        Self::of_copies(class, Copies::ONE)
    }

    /// As [`of`](Self::of), but counts every copy of a key.
    ///
    /// # Errors
    ///
    /// As [`of`](Self::of).
    pub fn of_copies<T: 'a>(
        class: impl Into<Class<'a, T>>,
        copies: Copies,
    ) -> Result<Self, BuildError> {
        let class = class.into().get_owning_tier();
        let holders = Holders::new(class, copies)?;
        let sample = Sample::choose_for_shares(class, copies.count);
        let counts = match sample {
            Some(sample) => ShareCounts::from_sample(&holders, sample),
            None => ShareCounts::from_spans(&holders),
        };

        let total_weight = sum_serving_weight(class) as f64;
        let copy_count = holders.copy_count.max(1) as f64;
        let get_name = |id| class.ring.get_member(id).name();
        let to_node_share = |id: NodeId| NodeShare {
            name: get_name(id),
            share: counts.hash_counts[id.index()] as f64 / HASH_COUNT / copy_count,
            fair_share: f64::from(class.ring.get_member(id).weight()) / total_weight,
        };
        let points = class.ring.placement.as_points();
        let has_no_points = |&id: &NodeId| points.is_some_and(|points| points.count(id) == 0);
        let mut balance = Self {
            cv: 0.0,
            ties: counts.tie_count,
            tied_share: counts.tied_hash_count as f64 / HASH_COUNT,
            twins: find_twins(class).into_iter().map(|pair| pair.map(get_name)).collect(),
            without_points: class.iter_serving_ids().filter(has_no_points).map(get_name).collect(),
            sampling: None,
            nodes: class.iter_serving_ids().map(to_node_share).collect(),
        };
        balance.update_cv();
        if let Some(sample) = sample {
            balance.remove_noise(sample.key_count, copy_count);
        }
        Ok(balance)
    }

    /// The balance of real traffic: `requests` has a count for each of [`nodes`](Self::nodes).
    #[must_use]
    pub fn with_requests(mut self, requests: &[u64]) -> Self {
        let total_request_count = requests.iter().sum::<u64>().max(1) as f64;
        for (node, &request_count) in self.nodes.iter_mut().zip(requests) {
            node.share = request_count as f64 / total_request_count;
        }
        self.sampling = None;
        self.update_cv();
        self
    }

    fn update_cv(&mut self) {
        let mean_load = self.compute_mean(NodeShare::load);
        self.cv = self.compute_mean(|node| (node.load() - mean_load).powi(2)).sqrt();
    }

    fn compute_mean(&self, value: impl Fn(&NodeShare<'a>) -> f64) -> f64 {
        self.nodes.iter().map(value).fold(0.0, |sum, value| sum + value)
            / self.nodes.len().max(1) as f64
    }

    /// Subtracts from `cv` the variance that a sample of `key_count` keys adds by itself.
    fn remove_noise(&mut self, key_count: u64, copy_count: f64) {
        // A node holds a key with probability p = copy_count × fair_share, so the binomial variance
        // of its sampled load is (1 / p − 1) / key_count.
        let compute_variance = |node: &NodeShare| {
            (1.0 / (copy_count * node.fair_share) - 1.0).max(0.0) / key_count as f64
        };
        let noise_variance = self.compute_mean(compute_variance);
        // The standard deviation of the observed noise variance from one sample to another.
        let node_count = self.nodes.len().max(1) as f64;
        let noise_deviation =
            (2.0 * self.compute_mean(|node| compute_variance(node).powi(2)) / node_count).sqrt();
        self.sampling = Some(Sampling { keys: key_count, error: noise_variance.sqrt() });
        let excess_variance = self.cv.powi(2) - noise_variance;
        let is_significant = excess_variance > SIGNIFICANCE_THRESHOLD * noise_deviation;
        self.cv = if is_significant { excess_variance.sqrt() } else { 0.0 };
        if self.cv == 0.0 {
            for node in &mut self.nodes {
                node.share = node.fair_share;
            }
        }
    }

    /// The node with the most keys for its weight.
    pub fn most_loaded(&self) -> Option<&NodeShare<'a>> {
        self.nodes.iter().max_by(|a, b| a.load().total_cmp(&b.load()))
    }

    /// The node with the fewest keys for its weight.
    pub fn least_loaded(&self) -> Option<&NodeShare<'a>> {
        self.nodes.iter().min_by(|a, b| a.load().total_cmp(&b.load()))
    }
}

/// The counts from which a [`Balance`] is computed.
pub(super) struct ShareCounts {
    /// The number of hashes that each node holds.
    pub(super) hash_counts: Vec<u64>,
    tie_count: usize,
    tied_hash_count: u64,
}

impl ShareCounts {
    fn new<T>(holders: &Holders<'_, T>) -> Self {
        Self {
            hash_counts: vec![0; holders.class.ring.nodes().len()],
            tie_count: 0,
            tied_hash_count: 0,
        }
    }

    fn add(&mut self, nodes: &[NodeId], hash_count: u64) {
        for node in nodes {
            self.hash_counts[node.index()] += hash_count;
        }
    }

    fn from_sample<T>(holders: &Holders<'_, T>, sample: Sample) -> Self {
        let mut counts = Self::new(holders);
        let mut nodes = vec![NodeId::default(); holders.copy_count];
        for [hash, _] in sample.iter_hashes() {
            holders.find_holders(hash, &mut nodes);
            counts.add(&nodes, sample.hashes_per_key());
        }
        counts
    }

    /// Counts exactly, in one pass over the ring. On a smooth ring, each point takes a sixteenth of
    /// the hashes that reach it, and the rest continue to the next point.
    pub(super) fn from_spans<T>(holders: &Holders<'_, T>) -> Self {
        let mut counts = Self::new(holders);
        let mut spans = Spans::default();
        let is_smooth = holders.class.ring.kind().is_smooth();
        let mut span_start = 0;
        // The first hash after the previous point.
        let mut gap_start = 0;
        let mut is_first_point_tied = false;
        // On a smooth ring: the hashes that no point has taken yet, and the nodes of the first
        // points, which take them after the wraparound.
        let mut untaken_count = 0;
        let mut first_nodes = Vec::new();
        for window in iter_windows(holders.estimate_span_count()) {
            holders.read_spans(window, &mut spans);
            if !is_smooth {
                for (span_index, &last_hash) in spans.last_hashes.iter().enumerate() {
                    let end = u64::from(last_hash) + 1;
                    counts.add(spans.get_nodes(span_index), end - span_start);
                    span_start = end;
                }
            }
            for equal_points in spans.points.chunk_by(|a, b| a.hash() == b.hash()) {
                let winner = equal_points[0].node();
                let end = u64::from(equal_points[0].hash()) + 1;
                let gap = end - gap_start;
                gap_start = end;
                counts.tie_count += equal_points.len() - 1;
                if equal_points.iter().any(|loser| loser.node() != winner) {
                    // Only the gap before the first point starts at hash 0.
                    is_first_point_tied |= gap == end;
                    counts.tied_hash_count += gap;
                }
                if is_smooth {
                    untaken_count = counts.add_smooth_point(winner, untaken_count + gap);
                    if first_nodes.len() < MAX_SKIPPED_POINT_COUNT {
                        first_nodes.push(winner);
                    }
                }
            }
        }
        // The hashes after the last point wrap around to the first.
        let wrapped_count = (1 << 32) - gap_start;
        if is_first_point_tied {
            counts.tied_hash_count += wrapped_count;
        }
        untaken_count += wrapped_count;
        for node in first_nodes {
            untaken_count = counts.add_smooth_point(node, untaken_count);
        }
        counts
    }

    /// Credits `node` with its part of the `incoming_count` hashes that reach its point on a smooth
    /// ring, and returns the number that continue.
    fn add_smooth_point(&mut self, node: NodeId, incoming_count: u64) -> u64 {
        let taken_count = incoming_count / u64::from(DRAW_VALUE_COUNT);
        self.add(&[node], taken_count);
        incoming_count - taken_count
    }
}

/// Returns the pairs of nodes that have the same first point, which determines all their other
/// points.
fn find_twins<T>(class: Class<'_, T>) -> Vec<[NodeId; 2]> {
    if class.ring.kind().point_multiple().is_none() {
        return Vec::new();
    }
    let mut ids_by_first_point = HashMap::new();
    let mut twins = Vec::new();
    for id in class.iter_serving_ids() {
        let first_point = compute_first_point(&class.ring.get_member(id).profile);
        let first_id = *ids_by_first_point.entry(first_point).or_insert(id);
        if first_id != id {
            twins.push([first_id, id]);
        }
    }
    twins
}
