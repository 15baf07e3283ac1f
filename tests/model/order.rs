//! A naive model of the order of nodes for a key.

use std::net::SocketAddr;

use compact_ketama::{KeyHash, Kind, Member, Node, Percent};

pub fn split_host_and_port(node: &Node) -> (String, String) {
    let name = node.name();
    if let Ok(addr) = name.parse::<SocketAddr>()
        && name == addr.to_string()
        && is_from_addr(node, addr)
    {
        return (addr.ip().to_string(), addr.port().to_string());
    }
    if name.to_lowercase().starts_with("unix:") {
        return (name["unix:".len()..].into(), String::new());
    }
    match name.rsplit_once(':') {
        Some((host, port)) if port.chars().all(|c| c.is_ascii_digit()) => {
            (host.into(), port.into())
        }
        _ => (name.into(), String::new()),
    }
}

/// Whether `node` was built by `Node::from_addr`. `Node` has no getter for that, so the nodes are
/// compared with all their other fields overwritten.
fn is_from_addr(node: &Node, addr: SocketAddr) -> bool {
    let normalize = |node: Node| {
        node.with_drained(false)
            .with_addr("")
            .with_weight(1)
            .with_capabilities([""])
            .with_zone("")
            .with_host("")
            .with_pins([])
    };
    normalize(node.clone()) == normalize(Node::from_addr(addr))
}

/// Returns the infinite sequence of the node's points. Each is a CRC-32 of the name and the
/// previous point.
pub fn generate_points(node: &Node) -> impl Iterator<Item = u32> + use<> {
    let (host, port) = split_host_and_port(node);
    let name = format!("{host}\0{port}");
    let compute_next = move |previous: &u32| {
        Some(crc32fast::hash(&[name.as_bytes(), &previous.to_le_bytes()].concat()))
    };
    std::iter::successors(Some(0), compute_next).skip(1)
}

pub fn is_smooth(kind: Kind) -> bool {
    kind.to_string().starts_with("smooth")
}

/// One step of SplitMix64.
pub fn mix(value: u64) -> u64 {
    let mut z = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

/// Returns the sort key of `point` on the smooth ring, as `docs/design.md` defines it: a draw from
/// 0 to 15, and then the clockwise distance from the key's position.
fn compute_smooth_sort_key(key: KeyHash, point: u32) -> (u64, u64) {
    let mixed_key = mix(key.0.into());
    let position = mixed_key >> 32;
    let multiplier = mixed_key & 0xFFFF | 1;
    let increment = mixed_key >> 16 & 0xFFFF;
    let point = u64::from(point);
    let draw = (multiplier * (point % 65_536) + increment) % 65_536 / 4096;
    let distance = (point + (1 << 32) - position) % (1 << 32);
    (draw, distance)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub hash: u32,
    /// An index in `Model::nodes`.
    pub node_index: usize,
}

pub struct Model {
    kind: Kind,
    /// In the order that breaks ties between equal points.
    nodes: Vec<Node>,
    /// Sorted by hash, and then by node index.
    pub points: Vec<Point>,
}

impl Model {
    pub fn new(kind: Kind, nodes: impl IntoIterator<Item = Node>) -> Self {
        let mut nodes: Vec<_> = nodes.into_iter().collect();
        nodes.sort_by_key(|node| {
            let addr = node.name().parse::<SocketAddr>().ok();
            (addr.is_none(), addr, node.name().to_owned())
        });
        let multiple = kind.point_multiple().unwrap_or(0);
        let get_node_points = |(node_index, node): (usize, &Node)| {
            generate_points(node)
                .take((node.weight() * multiple) as usize)
                .map(move |hash| Point { hash, node_index })
        };
        let mut points: Vec<_> = nodes.iter().enumerate().flat_map(get_node_points).collect();
        points.sort_unstable();
        Self { kind, nodes, points }
    }

    pub fn get_order(&self, key: KeyHash) -> Vec<&Node> {
        let mut order: Vec<&Node> = Vec::new();
        if self.kind.point_multiple().is_some() {
            let (before, at_or_after) =
                self.points.split_at(self.points.partition_point(|point| point.hash < key.0));
            let mut smooth_order = Vec::new();
            if is_smooth(self.kind) {
                smooth_order.extend(&self.points);
                smooth_order.sort_by_key(|point: &Point| compute_smooth_sort_key(key, point.hash));
            }
            for &Point { node_index, .. } in smooth_order.iter().chain(at_or_after).chain(before) {
                if order.len() == self.nodes.len() {
                    break;
                }
                if !order.iter().any(|&node| std::ptr::eq(node, &self.nodes[node_index])) {
                    order.push(&self.nodes[node_index]);
                }
            }
            return order;
        }
        let score_node = |node| (super::scores::compute_score(self.kind, node, key.0), node);
        let mut scored_nodes: Vec<_> = self.nodes.iter().map(score_node).collect();
        scored_nodes.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap());
        scored_nodes.into_iter().map(|(_, node)| node).collect()
    }

    pub fn list_names(&self, key: KeyHash) -> Vec<&str> {
        self.get_order(key).into_iter().map(Node::name).collect()
    }
}

pub fn list_names<'a, T: 'a>(members: impl IntoIterator<Item = &'a Member<T>>) -> Vec<&'a str> {
    members.into_iter().map(|member| member.name()).collect()
}

/// Whether a migration at `percent` routes `key` on the next ring. The factor is 2³² / φ, as in
/// Fibonacci hashing.
pub fn is_on_next(key: KeyHash, percent: Percent) -> bool {
    f64::from(key.0.wrapping_mul(2_654_435_769)) / 2f64.powi(32) < percent.fraction()
}
