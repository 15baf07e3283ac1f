//! A router's whole status, for a debug page or for metrics.

use std::collections::HashMap;
use std::time::Duration;

use super::dial::{Dial, Percent};
use super::{Router, side::Side};
use crate::digest::Fingerprint;
use crate::health::clock::Millis;
use crate::health::events::{Ejection, Health};
use crate::placement::kind::Scheme;
use crate::request::policy::Policy;
use crate::ring::member::Member;

/// A router at one moment, from [`Router::get_status`]. With the `serde` feature it serializes.
///
/// ```
/// use std::time::Duration;
/// use compact_ketama::{Health, Kind, Node, Policy, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b"].map(Node::new))?);
/// router.begin(Kind::Rendezvous, [])?;
/// let status = router.get_status(Policy::default(), Duration::ZERO);
/// assert_eq!(status.rings.len(), 2);
/// assert_eq!(status.nodes.len(), 2);
/// assert!(status.nodes.iter().all(|node| node.health == Health::Up && node.ejection.is_none()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RouterStatus {
    /// The [fingerprint](crate::Snapshot::fingerprint) of the router's snapshot.
    pub fingerprint: Fingerprint,
    /// The router's site, if it has one.
    pub site: Option<String>,
    /// The dial, if a migration is under way.
    pub dial: Option<Dial>,
    /// The share of this router's keys that is on the next ring.
    pub percent_here: Percent,
    /// The current ring, and the next if there is one.
    pub rings: Vec<RingStatus>,
    /// The size of earlier rings that requests still keep alive.
    pub retired_memory_bytes: usize,
    /// The nodes of both rings, without duplicates.
    pub nodes: Vec<NodeStatus>,
    /// The names that an operator has [kept out](crate::Snapshot::kept_out).
    pub kept_out: Vec<String>,
}

/// One ring of a [`RouterStatus`], which has an example.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RingStatus {
    /// Whether this is the current ring or the next.
    pub side: Side,
    /// How the ring hashes and places keys.
    pub scheme: Scheme,
    /// The number of nodes, including drained ones.
    pub node_count: usize,
    /// The ring's [memory usage](crate::Ring::memory_usage).
    pub memory_bytes: usize,
    /// The number of routes to this side since the router was created.
    pub route_count: u64,
}

/// One node of a [`RouterStatus`], which has an example. A node whose settings differ between the
/// rings has those of the current one here.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct NodeStatus {
    /// The node's name.
    pub name: String,
    /// The node's address.
    pub addr: String,
    /// The rings that contain the node.
    pub sides: Vec<Side>,
    /// The node's weight.
    pub weight: u32,
    /// The node's capabilities.
    pub capabilities: Vec<String>,
    /// The node's health.
    pub health: Health,
    /// The cause and time of the ejection, or `None` if the node is not ejected.
    pub ejection: Option<Ejection>,
    /// The number of requests in flight.
    pub in_flight: u32,
    /// The cap on requests in flight, if there is one.
    pub max_in_flight: Option<u32>,
    /// The node's warm-up progress, from 0 to 1.
    pub warmth: f64,
}

impl<T> Router<T> {
    /// The rings, the dial and every node. It changes nothing. `policy` gives the length of a
    /// warm-up, and `now` is as for [`Attempts`](crate::Attempts).
    pub fn get_status(&self, policy: Policy, now: Duration) -> RouterStatus {
        let snapshot = self.snapshot();
        let mut rings = Vec::new();
        let mut nodes: Vec<NodeStatus> = Vec::new();
        let mut node_indexes = HashMap::new();
        for (side, ring) in snapshot.rings() {
            rings.push(RingStatus {
                side,
                scheme: ring.scheme(),
                node_count: ring.nodes().len(),
                memory_bytes: ring.memory_usage(),
                route_count: self.requests(side),
            });
            for member in ring.nodes() {
                let index = *node_indexes.entry(member.id()).or_insert_with(|| {
                    nodes.push(NodeStatus::new(member, policy, now.into()));
                    nodes.len() - 1
                });
                nodes[index].sides.push(side);
            }
        }
        RouterStatus {
            fingerprint: snapshot.fingerprint(),
            site: self.site.as_deref().map(String::from),
            dial: snapshot.migration().map(|migration| migration.dial.clone()),
            percent_here: snapshot.percent_here(),
            rings,
            retired_memory_bytes: self.retired_memory_usage(),
            nodes,
            kept_out: snapshot.kept_out().map(String::from).collect(),
        }
    }
}

impl NodeStatus {
    fn new<T>(member: &Member<T>, policy: Policy, now: Millis) -> Self {
        let period_ms = policy.warm_up().map_or(0, |period| period.as_millis() as u32);
        let progress_ms = member.state.ramp.get_progress_ms(period_ms, now);
        Self {
            name: member.name().into(),
            addr: member.addr().into(),
            sides: Vec::new(),
            weight: member.weight(),
            capabilities: member.capabilities().map(String::from).collect(),
            health: member.health(),
            ejection: member.state.get_ejection(),
            in_flight: member.in_flight(),
            max_in_flight: member.max_in_flight(),
            warmth: if period_ms == 0 {
                1.0
            } else {
                f64::from(progress_ms) / f64::from(period_ms)
            },
        }
    }
}
