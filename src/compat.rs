//! pingora-ketama's API, as a thin layer over a ring of points.

use std::{fmt, net::SocketAddr, sync::Arc};

use crate::error::BuildError;
use crate::key::KeyHash;
use crate::node::Node;
use crate::placement::{any::Placement, kind::Kind, points::Points};

/// A server's address and weight, for a [`Continuum`].
///
/// ```
/// let bucket = compact_ketama::Bucket::new("10.0.0.1:80".parse()?, 2);
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bucket {
    node: SocketAddr,
    weight: u32,
}

impl Bucket {
    /// A server that gets keys in proportion to `weight`.
    ///
    /// # Panics
    ///
    /// If the weight is 0.
    pub fn new(node: SocketAddr, weight: u32) -> Self {
        assert!(weight > 0, "{}", BuildError::ZeroWeight { node: node.to_string() });
        Self { node, weight }
    }
}

/// The layout of a [`Continuum`]'s points.
///
/// Like pingora-ketama's, this enum is exhaustive and gains a variant with the `v2` feature, so
/// that existing `match`es compile. New code should use [`Kind`].
///
/// ```
/// use compact_ketama::Version;
///
/// assert_eq!(Version::default(), Version::V1);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    /// [`Kind::V1`].
    #[default]
    V1,
    /// [`Kind::V2`]. Needs the `v2` feature.
    #[cfg(feature = "v2")]
    V2 {
        /// The points for each unit of weight.
        point_multiple: u32,
    },
}

/// A ring of socket addresses, with the API of pingora-ketama 0.9.1.
///
/// It routes as that crate does: in v2 exactly, and in v1 everywhere but on points that two
/// servers share. New code should use [`Ring`](crate::Ring). With the `v3` feature, both
/// versions store their points as v3 does.
///
/// ```
/// use compact_ketama::{Bucket, Continuum};
///
/// let addr = "10.0.0.1:80".parse()?;
/// let continuum = Continuum::new(&[Bucket::new(addr, 1)]);
/// assert_eq!(continuum.node(b"/logo.png"), Some(addr));
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone)]
pub struct Continuum {
    points: Arc<Points>,
    /// Indexed by node ID.
    addrs: Box<[SocketAddr]>,
}

impl Continuum {
    /// Builds a v1 ring.
    ///
    /// # Panics
    ///
    /// In the same cases as [`new_with_version`](Self::new_with_version).
    pub fn new(buckets: &[Bucket]) -> Self {
        Self::new_with_version(buckets, Version::V1)
    }

    /// Builds a ring. A repeated address counts once, at its largest weight.
    ///
    /// # Panics
    ///
    /// Panics with the [`BuildError`]'s message in the cases where pingora-ketama would overflow or
    /// build an empty ring: over `u32::MAX` points, a multiple of 0, or, without the `v3` feature,
    /// over 65,536 nodes in v2.
    pub fn new_with_version(buckets: &[Bucket], version: Version) -> Self {
        let kind = match version {
            #[cfg(feature = "v2")]
            Version::V2 { point_multiple } if !buckets.is_empty() => Kind::V2 { point_multiple },
            _ => Kind::V1,
        };
        #[cfg(feature = "v3")]
        let kind = kind.point_multiple().map_or(kind, |point_multiple| Kind::V3 { point_multiple });

        // The IPv6 flow label is not hashed, so addresses that differ only in it are duplicates.
        let clear_flow_label = |mut addr| {
            if let SocketAddr::V6(addr) = &mut addr {
                addr.set_flowinfo(0);
            }
            addr
        };
        let mut buckets: Vec<_> = buckets.iter().collect();
        buckets.sort_by_key(|bucket| {
            (clear_flow_label(bucket.node), std::cmp::Reverse(bucket.weight))
        });
        buckets.dedup_by_key(|bucket| clear_flow_label(bucket.node));

        let to_node = |bucket: &&Bucket| Node::from_addr(bucket.node).with_weight(bucket.weight);
        let nodes: Vec<_> = buckets.iter().map(to_node).collect();
        let profiles: Vec<_> = nodes.iter().map(|node| &node.profile).collect();
        let placement =
            kind.check(&profiles, u32::MAX).and_then(|()| Placement::new(kind, &profiles));
        let placement = placement.unwrap_or_else(|error| panic!("{error}"));
        let points = placement.as_points().expect("every version has points").clone();
        Self { points, addrs: buckets.iter().map(|bucket| bucket.node).collect() }
    }

    /// A cursor at the key's point, for [`get_addr`](Self::get_addr).
    #[inline]
    pub fn node_idx(&self, input: &[u8]) -> usize {
        let position = self.points.position(KeyHash::of(input).0);
        if position < self.points.len() { position } else { 0 }
    }

    /// The key's server; `None` only if there are no buckets.
    #[inline]
    pub fn node(&self, hash_key: &[u8]) -> Option<SocketAddr> {
        let id = self.points.first(KeyHash::of(hash_key).0)?;
        Some(self.addrs[id.index()])
    }

    /// Iterates over the servers of the points, starting at the key's point. It repeats servers and
    /// never ends; [`Ring::walk`](crate::Ring::walk) does neither.
    #[inline]
    pub fn node_iter(&self, hash_key: &[u8]) -> NodeIterator<'_> {
        NodeIterator { continuum: self, cursor: self.node_idx(hash_key) }
    }

    /// Returns the server at the cursor `idx`, and advances `idx` to the next point with a
    /// different hash.
    #[inline]
    pub fn get_addr(&self, idx: &mut usize) -> Option<&SocketAddr> {
        let (id, next_position) = self.points.get_node_and_next_position(*idx)?;
        *idx = next_position;
        Some(&self.addrs[id.index()])
    }
}

impl fmt::Debug for Continuum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Continuum").field("nodes", &self.addrs.len()).finish_non_exhaustive()
    }
}

/// An endless iterator around a [`Continuum`], one point at a time.
///
/// ```
/// use compact_ketama::{Bucket, Continuum};
///
/// let continuum = Continuum::new(&[Bucket::new("10.0.0.1:80".parse()?, 1)]);
/// assert_eq!(continuum.node_iter(b"/logo.png").take(500).count(), 500);
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Debug)]
pub struct NodeIterator<'a> {
    continuum: &'a Continuum,
    cursor: usize,
}

impl<'a> Iterator for NodeIterator<'a> {
    type Item = &'a SocketAddr;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.continuum.get_addr(&mut self.cursor)
    }
}
