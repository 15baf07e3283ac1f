//! Small pools of names, labels and kinds, so that random choices collide often.

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use compact_ketama::{Change, KeyHash, Kind, Needs, Node};

/// The first four names hash to the same points. 10.0.0.217 and 10.0.0.230
/// share one point.
pub const NAMES: [&str; 20] = [
    "a",
    "a:",
    "unix:a",
    "UNIX:a",
    "10.0.0.9:80",
    "10.0.0.9:080",
    "10.0.0.217:80",
    "10.0.0.230:80",
    "10.0.0.10:80",
    "10.0.0.10:81",
    "9.0.0.1:80",
    "[::1]:80",
    "[0::1]:80",
    "::1:80",
    "b",
    "B",
    "cache-1:8080",
    "cache-2:8080",
    "Cache-2:8081",
    "é",
];
pub const CAPABILITIES: [&str; 4] = ["eu", "ssd", "gpu", "rare"];
pub const ZONES: [Option<&str>; 4] = [None, Some("x"), Some("y"), Some("z")];
pub const SITES: [&str; 2] = ["ams", "lhr"];

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Name(u8);

impl Name {
    pub fn as_str(self) -> &'static str {
        NAMES[usize::from(self.0) % NAMES.len()]
    }
}

/// Returns the items of `pool` whose bit is set in `bits`.
pub fn select_by_bits<const N: usize>(bits: u8, pool: [&'static str; N]) -> Vec<&'static str> {
    (0..N).filter(|bit| bits >> bit & 1 == 1).map(|bit| pool[bit]).collect()
}

/// A set of required capabilities. The byte's halves are ANDed, so that most sets are small.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Need(u8);

impl Need {
    pub fn list_names(self) -> Vec<&'static str> {
        select_by_bits(self.0 & self.0 >> 4, CAPABILITIES)
    }

    pub fn to_needs(self) -> Needs {
        Needs::new(self.list_names().iter().map(|name| name.to_uppercase()))
    }

    /// Whether a lookup may return `node`.
    pub fn is_served_by(self, node: &Node) -> bool {
        self.is_met_by(node) && !node.is_drained()
    }

    /// Whether `node` has every required capability.
    pub fn is_met_by(self, node: &Node) -> bool {
        self.list_names().iter().all(|name| node.capabilities().any(|offered| offered == *name))
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct AnyNode {
    pub name: Name,
    /// Selects the weight, and drains one node in 16.
    weight_draw: u8,
    /// Bits 0 to 3 select the capabilities, and bits 4 and 5 the zone. Bit 6 sets a host, and bit 7
    /// selects `Node::from_addr`.
    label_bits: u8,
}

/// Returns 1, 2 or 3, or rarely 20.
fn to_weight(draw: u8) -> u32 {
    if draw > 250 { 20 } else { u32::from(draw % 3) + 1 }
}

impl AnyNode {
    pub fn to_node(self) -> Node {
        let name = self.name.as_str();
        let mut node = match name.parse::<std::net::SocketAddr>() {
            Ok(addr) if self.label_bits >> 7 == 1 && name == addr.to_string() => {
                Node::from_addr(addr)
            }
            _ => Node::new(name),
        };
        if let Some(zone) = ZONES[usize::from(self.label_bits >> 4 & 3)] {
            node = node.with_zone(zone);
        }
        if self.label_bits >> 6 & 1 == 1 {
            node = node.with_host("Cache-2");
        }
        node.with_drained(self.weight_draw % 16 == 7)
            .with_weight(to_weight(self.weight_draw))
            .with_capabilities(select_by_bits(self.label_bits, CAPABILITIES))
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum AnyKind {
    V1,
    V2(u8),
    V3(u8),
    Smooth(u8),
    Rendezvous,
    Partitions(u8),
}

impl AnyKind {
    pub fn to_kind(self) -> Kind {
        match self {
            #[cfg(feature = "v2")]
            Self::V2(draw) => {
                Kind::V2 { point_multiple: [1, 2, 7, 16, 160][usize::from(draw % 5)] }
            }
            // With these nodes, a point takes 4 or 8 bytes at multiple 1, and 3 or 4 at 600.
            #[cfg(feature = "v3")]
            Self::V3(draw) => {
                Kind::V3 { point_multiple: [1, 7, 16, 160, 600][usize::from(draw % 5)] }
            }
            #[cfg(feature = "v3")]
            Self::Smooth(draw) => {
                Kind::Smooth { point_multiple: [1, 2, 7, 16, 100][usize::from(draw % 5)] }
            }
            Self::Rendezvous => Kind::Rendezvous,
            Self::Partitions(count) => Kind::Partitions { count: u32::from(count) + 1 },
            _ => Kind::V1,
        }
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum AnyKey {
    Hash(u32),
    Lowest,
    Highest,
    /// One of a name's first four points, plus an offset of -1, 0 or 1.
    NearPoint(Name, u8, u8),
}

impl AnyKey {
    pub fn to_key_hash(self) -> KeyHash {
        KeyHash::from_crc32(match self {
            Self::Hash(hash) => hash,
            Self::Lowest => 0,
            Self::Highest => u32::MAX,
            Self::NearPoint(name, index, offset) => {
                let point = super::order::generate_points(&Node::new(name.as_str()))
                    .nth((index % 4).into());
                point.unwrap().wrapping_add((offset % 3).into()).wrapping_sub(1)
            }
        })
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum AnyChange {
    Add(AnyNode),
    Replace(AnyNode),
    Reweight(Name, u8),
    Relabel(Name, u8),
    Drain(Name, bool),
    Remove(Name),
}

pub type Nodes = BTreeMap<String, Node>;

pub fn index_by_name(nodes: impl IntoIterator<Item = Node>) -> Nodes {
    nodes.into_iter().map(|node| (node.name().into(), node)).collect()
}

impl AnyChange {
    pub fn to_change(self) -> Change {
        match self {
            Self::Add(node) => Change::add(node.to_node()),
            Self::Replace(node) => Change::replace(node.to_node()),
            Self::Reweight(name, draw) => Change::reweight(name.as_str(), to_weight(draw)),
            Self::Relabel(name, bits) => {
                Change::relabel(name.as_str(), select_by_bits(bits, CAPABILITIES))
            }
            Self::Drain(name, true) => Change::drain(name.as_str()),
            Self::Drain(name, false) => Change::resume(name.as_str()),
            Self::Remove(name) => Change::remove(name.as_str()),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Add(node) | Self::Replace(node) => node.name.as_str(),
            Self::Reweight(name, _) | Self::Relabel(name, _) | Self::Drain(name, _) => {
                name.as_str()
            }
            Self::Remove(name) => name.as_str(),
        }
    }

    /// Applies the change to each of `rings`, and returns whether it is valid.
    pub fn apply(self, rings: &mut [Nodes]) -> bool {
        let name = self.name();
        let exists = rings.iter().any(|nodes| nodes.contains_key(name));
        for nodes in rings {
            let changed_node = match (self, nodes.remove(name)) {
                (Self::Add(node), _) | (Self::Replace(node), Some(_)) => node.to_node(),
                (Self::Reweight(_, draw), Some(old_node)) => old_node.with_weight(to_weight(draw)),
                (Self::Relabel(_, bits), Some(old_node)) => {
                    old_node.with_capabilities(select_by_bits(bits, CAPABILITIES))
                }
                (Self::Drain(_, is_drained), Some(old_node)) => old_node.with_drained(is_drained),
                _ => continue,
            };
            nodes.insert(name.into(), changed_node);
        }
        // An addition needs a new name, and every other change an existing one.
        exists != matches!(self, Self::Add(_))
    }
}

/// Returns `rings` with `changes` applied, or `None` if a change is invalid.
pub fn apply_changes(changes: &[AnyChange], mut rings: Vec<Nodes>) -> Option<Vec<Nodes>> {
    for change in changes {
        if !change.apply(&mut rings) {
            return None;
        }
    }
    Some(rings)
}
