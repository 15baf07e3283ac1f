//! Helpers that create nodes, rings and keys for tests.

use std::{net::SocketAddr, time::Duration};

use compact_ketama::{Kind, Member, Node, Percent, Ring, Router};

/// Returns the address of node `number`. Tests hash it and never connect to it.
pub fn create_addr(number: u32) -> SocketAddr {
    let [_, high_byte, middle_byte, low_byte] = number.to_be_bytes();
    SocketAddr::from(([10, high_byte, middle_byte, low_byte], 80))
}

pub fn create_node(number: u32) -> Node {
    Node::from_addr(create_addr(number))
}

pub fn create_nodes(count: u32) -> impl Iterator<Item = Node> + Clone {
    (0..count).map(create_node)
}

pub fn create_weighted_nodes(weights: &[u32]) -> impl Iterator<Item = Node> + Clone {
    (0..).zip(weights).map(|(number, &weight)| create_node(number).with_weight(weight))
}

pub fn create_ring(kind: Kind, node_count: u32) -> Ring {
    Ring::new(kind, create_nodes(node_count)).unwrap()
}

pub fn generate_keys(count: usize) -> impl Iterator<Item = String> + Clone {
    (0..count).map(|number| format!("/static/{number}.jpg"))
}

pub fn get_owner_name<'a>(ring: &'a Ring, key: &str) -> &'a str {
    ring.owner(key).unwrap().name()
}

pub fn to_percent(percent: f64) -> Percent {
    Percent::new(percent).unwrap()
}

/// Returns the enabled ring kind with the fewest bytes per point.
pub fn get_compact_kind(point_multiple: u32) -> Kind {
    #[cfg(feature = "v3")]
    return Kind::V3 { point_multiple };
    #[cfg(not(feature = "v3"))]
    return get_v2_kind(point_multiple);
}

/// Returns `Kind::V2`, or `Kind::V1` if the `v2` feature is disabled.
pub fn get_v2_kind(point_multiple: u32) -> Kind {
    #[cfg(feature = "v2")]
    return Kind::V2 { point_multiple };
    #[cfg(not(feature = "v2"))]
    {
        let _ = point_multiple;
        Kind::V1
    }
}

pub fn list_all_kinds() -> Vec<Kind> {
    vec![
        Kind::V1,
        get_v2_kind(100),
        get_compact_kind(100),
        #[cfg(feature = "v3")]
        Kind::Smooth { point_multiple: 100 },
        Kind::Rendezvous,
        Kind::Partitions { count: 4096 },
    ]
}

pub fn from_millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[track_caller]
pub fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!(
        (value - expected).abs() <= tolerance,
        "{value} is not within {tolerance} of {expected}"
    );
}

/// Sets `nodes` on a router that serves `ring`. Returns the new ring, and how the router's log line
/// says that its tables were produced: "reused", "merged" or "built".
pub fn rebuild_ring(ring: &Ring, nodes: impl IntoIterator<Item = Node>) -> (Ring, String) {
    let router = Router::new(ring.clone());
    let log_line = router.set_nodes(nodes).unwrap().to_string();
    let (_, table_action) = log_line.split_once("(tables ").unwrap();
    (router.snapshot().current().clone(), table_action.trim_end_matches(')').into())
}

/// Reports enough consecutive probe results to change the health of `node`.
pub fn report_probes<T>(node: &Member<T>, has_passed: bool) {
    for _ in 0..3 {
        node.report_probe(has_passed);
    }
}

/// A node of weight 1 has 160 points of 8 bytes in a v1 ring.
pub const V1_BYTES_PER_NODE: usize = 160 * 8;
