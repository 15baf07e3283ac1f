//! The kinds of ring, and the limits of each.

use std::{collections::HashMap, fmt};

#[cfg(feature = "memcached")]
use super::memcached::MemcachedClient;
use super::points::{chain::compute_first_point, layout::Packing};
use super::score::compute_seed;
use crate::digest::Digest;
use crate::error::BuildError;
use crate::key::hasher::KeyHasher;
use crate::node::Profile;

/// The number of points per unit of weight in nginx, and therefore in [`Kind::V1`].
pub const DEFAULT_POINT_MULTIPLE: u32 = 160;

/// The maximum number of points in a ring, unless
/// [`Ring::with_point_limit`](crate::Ring::with_point_limit) sets another: 2²⁸, which is 2.2 GB in
/// v1.
pub const DEFAULT_POINT_LIMIT: u32 = 1 << 28;

/// The number of partitions when a fleet file does not specify one.
pub const DEFAULT_PARTITIONS: u32 = 1024;

const MAX_PARTITION_COUNT: u32 = 1 << 24;
/// The number of distinct 16-bit node IDs.
const MAX_COMPACT_NODE_COUNT: usize = 1 << 16;

/// How a [`Ring`](crate::Ring) places keys.
///
/// Under every kind except `Memcached`, adding a node moves keys only to that node, and removing a
/// node moves only that node's keys.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::Partitions { count: 256 }, ["a", "b"].map(Node::new))?;
/// assert_eq!(ring.kind().to_string(), "256 partitions");
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// nginx's ring: 160 points of 8 bytes for each unit of weight.
    #[default]
    V1,
    /// The same ring in 6-byte points, for up to 65,536 nodes. At a multiple of 160 it routes as
    /// v1 does. Needs the `v2` feature.
    #[cfg(feature = "v2")]
    V2 {
        /// The points for each unit of weight. Keep it constant: changing it moves keys.
        point_multiple: u32,
    },
    /// The same ring in 3 to 4 bytes a point, for any number of nodes. It routes as v2 does at the
    /// same multiple. Needs the `v3` feature.
    #[cfg(feature = "v3")]
    V3 {
        /// The points for each unit of weight. Keep it constant: changing it moves keys.
        point_multiple: u32,
    },
    /// A ring that is as even as v3 with 31 times fewer points, of 4 bytes each, for up to 65,536
    /// nodes. Choose it unless keys must match another program. Needs the `v3` feature.
    #[cfg(feature = "v3")]
    Smooth {
        /// The points for each unit of weight. Keep it constant: changing it moves keys.
        point_multiple: u32,
    },
    /// The MD5 ring of a memcached client. A node's number of points depends on the whole fleet, so
    /// a change of nodes can move keys between the others. Needs the `memcached` feature.
    #[cfg(feature = "memcached")]
    Memcached {
        /// The program to match.
        client: MemcachedClient,
    },
    /// Weighted rendezvous hashing: no table and no tuning, but a lookup scores every node.
    Rendezvous,
    /// A table for up to 65,536 nodes. A key falls in a partition, and each partition ranks the
    /// nodes by weighted rendezvous. A partition takes up to 34 bytes, or 2 in tables of over
    /// 65,536 partitions, which do not store backups.
    Partitions {
        /// The number of partitions, from 1 to 2²⁴. Keep it constant: changing it moves keys.
        count: u32,
    },
}

/// How a [`Ring`](crate::Ring) places keys: its [`Kind`], and how it hashes them.
///
/// A `Kind` is accepted wherever a scheme is. It implies its default hasher, which is CRC-32 for
/// all but memcached rings.
///
/// ```
/// use compact_ketama::{KeyHasher, Kind, Node, Ring};
///
/// let scheme = Kind::Partitions { count: 1024 }.hashed_with(KeyHasher::XXH3);
/// let ring = Ring::new(scheme, ["a", "b"].map(Node::new))?;
/// assert_eq!(ring.scheme().to_string(), "1024 partitions, keys by xxh3");
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scheme {
    /// How a hash chooses nodes.
    pub kind: Kind,
    /// How a key becomes a hash.
    pub hasher: KeyHasher,
}

impl From<Kind> for Scheme {
    fn from(kind: Kind) -> Self {
        kind.hashed_with(match kind.family() {
            #[cfg(feature = "memcached")]
            Family::Memcached(MemcachedClient::Twemproxy) => KeyHasher::FNV1A_64,
            #[cfg(feature = "memcached")]
            Family::Memcached(_) => KeyHasher::MD5,
            Family::Chains(_) | Family::Rendezvous | Family::Partitions(_) => KeyHasher::CRC32,
        })
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == self.kind.into() {
            self.kind.fmt(f)
        } else {
            write!(f, "{}, keys by {}", self.kind, self.hasher)
        }
    }
}

/// The algorithm and parameter from which a kind's table is built. A ring can be built
/// incrementally from another of the same family.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    /// Each unit of weight has this many points of a CRC chain.
    Chains(u32),
    #[cfg(feature = "memcached")]
    Memcached(MemcachedClient),
    Rendezvous,
    Partitions(u32),
}

impl Kind {
    /// Returns the scheme of this kind that hashes keys with `hasher`.
    pub const fn hashed_with(self, hasher: KeyHasher) -> Scheme {
        Scheme { kind: self, hasher }
    }

    /// The points for each unit of weight, if this kind has a fixed number.
    pub fn point_multiple(self) -> Option<u32> {
        if let Family::Chains(multiple) = self.family() { Some(multiple) } else { None }
    }

    /// The number of partitions, if this kind has them.
    pub fn partitions(self) -> Option<u32> {
        if let Family::Partitions(count) = self.family() { Some(count) } else { None }
    }

    pub(crate) fn family(self) -> Family {
        match self {
            Self::V1 => Family::Chains(DEFAULT_POINT_MULTIPLE),
            #[cfg(feature = "v2")]
            Self::V2 { point_multiple } => Family::Chains(point_multiple),
            #[cfg(feature = "v3")]
            Self::V3 { point_multiple } | Self::Smooth { point_multiple } => {
                Family::Chains(point_multiple)
            }
            #[cfg(feature = "memcached")]
            Self::Memcached { client } => Family::Memcached(client),
            Self::Rendezvous => Family::Rendezvous,
            Self::Partitions { count } => Family::Partitions(count),
        }
    }

    pub(crate) fn is_smooth(self) -> bool {
        self.name() == "smooth"
    }

    /// The kind's name in a fleet file.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::V1 => "v1",
            #[cfg(feature = "v2")]
            Self::V2 { .. } => "v2",
            #[cfg(feature = "v3")]
            Self::V3 { .. } => "v3",
            #[cfg(feature = "v3")]
            Self::Smooth { .. } => "smooth",
            #[cfg(feature = "memcached")]
            Self::Memcached { .. } => "memcached",
            Self::Rendezvous => "rendezvous",
            Self::Partitions { .. } => "partitions",
        }
    }

    /// How this kind stores its points, if it has any.
    pub(crate) fn packing(self) -> Option<Packing> {
        match self {
            Self::V1 => Some(Packing::V1),
            #[cfg(feature = "v2")]
            Self::V2 { .. } => Some(Packing::V2),
            #[cfg(feature = "v3")]
            Self::V3 { .. } => Some(Packing::V3),
            #[cfg(feature = "v3")]
            Self::Smooth { .. } => Some(Packing::Smooth),
            #[cfg(all(feature = "memcached", feature = "v3"))]
            Self::Memcached { .. } => Some(Packing::V3),
            #[cfg(all(feature = "memcached", not(feature = "v3")))]
            Self::Memcached { .. } => Some(Packing::V1),
            Self::Rendezvous | Self::Partitions { .. } => None,
        }
    }

    /// Checks every limit, so that nothing large is allocated for a ring that cannot be built. The
    /// caller must already have rejected nodes of weight 0.
    pub(crate) fn check(self, nodes: &[&Profile], point_limit: u32) -> Result<(), BuildError> {
        let has_16_bit_node_ids =
            self.partitions().is_some() || self.is_smooth() || self.packing() == Some(Packing::V2);
        let limit = if has_16_bit_node_ids { MAX_COMPACT_NODE_COUNT } else { u32::MAX as usize };
        if nodes.len() > limit {
            return Err(BuildError::TooManyNodes { nodes: nodes.len(), limit });
        }
        match self.family() {
            Family::Chains(0) => Err(BuildError::ZeroMultiple),
            Family::Partitions(count @ 1..=MAX_PARTITION_COUNT) => {
                let mut pin_owners = HashMap::new();
                nodes.iter().try_for_each(|node| node.register_pins(count, &mut pin_owners))
            }
            Family::Partitions(count) => {
                Err(BuildError::PartitionCount { count, limit: MAX_PARTITION_COUNT })
            }
            _ => self.check_points(nodes, point_limit),
        }
    }

    /// Checks that `nodes` have at most `limit` points in total.
    pub(crate) fn check_points(self, nodes: &[&Profile], limit: u32) -> Result<(), BuildError> {
        let weights = nodes.iter().map(|node| u128::from(node.weight));
        let point_count = match self.family() {
            Family::Chains(multiple) => weights.sum::<u128>() * u128::from(multiple),
            #[cfg(feature = "memcached")]
            Family::Memcached(client) => client.count_points(nodes),
            Family::Rendezvous | Family::Partitions(_) => 0,
        };
        match nodes.iter().max_by_key(|node| node.weight) {
            Some(heaviest_node) if point_count > limit.into() => Err(BuildError::TooManyPoints {
                node: heaviest_node.name().into(),
                weight: heaviest_node.weight,
                points: point_count,
                limit,
            }),
            _ => Ok(()),
        }
    }

    /// Hashes exactly the inputs that determine routing on `nodes`. For example, v1 and v2 with a
    /// multiple of 160 have the same digest.
    pub(crate) fn digest<'a>(self, nodes: impl Iterator<Item = &'a Profile>) -> Digest {
        let family = self.family();
        let start = Digest::default();
        let start = match family {
            Family::Chains(_) => start.add_text(if self.is_smooth() { "smooth" } else { "points" }),
            #[cfg(feature = "memcached")]
            Family::Memcached(client) => start.add_text(&client.to_string()),
            Family::Rendezvous => start.add_text("rendezvous"),
            Family::Partitions(count) => start.add_text("partitions").add_number(count),
        };
        nodes.fold(start, |digest, node| {
            let digest = digest.add_number(compute_seed(node));
            let weight = u64::from(node.weight);
            match family {
                Family::Chains(multiple) => digest
                    .add_number(compute_first_point(node))
                    .add_number(weight * u64::from(multiple)),
                #[cfg(feature = "memcached")]
                Family::Memcached(client) => {
                    digest.add_text(&client.label(node)).add_number(weight)
                }
                // The 0 is the pin count: rendezvous ignores pins.
                Family::Rendezvous => digest.add_number(weight).add_number(0u64),
                Family::Partitions(_) => {
                    let digest = digest.add_number(weight).add_number(node.pins().len() as u64);
                    node.pins().iter().copied().fold(digest, Digest::add_number)
                }
            }
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.family() {
            Family::Chains(multiple) if *self != Self::V1 => {
                write!(f, "{} (multiple {multiple})", self.name())
            }
            #[cfg(feature = "memcached")]
            Family::Memcached(client) => write!(f, "memcached ({client})"),
            Family::Partitions(count) => write!(f, "{count} partitions"),
            _ => f.write_str(self.name()),
        }
    }
}
