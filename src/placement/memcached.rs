//! The points that memcached's clients give a node.

use std::fmt::{self, Write};

use super::{NodeId, enumerate_nodes};
use crate::node::Profile;

/// The number of MD5 digests for a node of average weight. Each digest gives four points.
const DIGESTS_PER_NODE: u16 = 40;
const DEFAULT_PORT: &str = "11211";

/// The program whose placement a [`Kind::Memcached`](crate::Kind::Memcached) ring matches. Needs
/// the `memcached` feature.
///
/// ```
/// use compact_ketama::{KeyHasher, Kind, MemcachedClient, Node, Ring};
///
/// let kind = Kind::Memcached { client: MemcachedClient::Twemproxy };
/// let ring = Ring::new(kind, ["server1", "server2"].map(Node::new))?;
/// assert_eq!(ring.scheme().hasher, KeyHasher::FNV1A_64);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemcachedClient {
    /// libmemcached's weighted ketama, which is PHP's `OPT_LIBKETAMA_COMPATIBLE` and pylibmc's
    /// `ketama_weighted`. Keys are hashed with MD5 by default.
    Libmemcached,
    /// twemproxy's `distribution: ketama`. Keys are hashed with `fnv1a_64` by default.
    Twemproxy,
    /// spymemcached's default ketama locator. Keys are hashed with MD5 by default.
    Spymemcached,
}

impl fmt::Display for MemcachedClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Libmemcached => "libmemcached",
            Self::Twemproxy => "twemproxy",
            Self::Spymemcached => "spymemcached",
        })
    }
}

impl MemcachedClient {
    /// Returns the string that this client hashes to get the points of `node`.
    pub(crate) fn label(self, node: &Profile) -> String {
        let (host, port) = node.split_host_and_port();
        match self {
            _ if !node.is_named_for_addr() => node.name().into(),
            Self::Spymemcached => node.name().into(),
            Self::Libmemcached if node.is_unix() => format!("{host}:0"),
            Self::Twemproxy if node.is_unix() => format!("{host}:"),
            _ if port == DEFAULT_PORT || port.is_empty() => host.into(),
            _ => format!("{host}:{port}"),
        }
    }

    /// Returns each node's digest count. The clients compute it in 32-bit floats, whose rounding
    /// gives 39 digests each to 100 equal nodes, and 40 each to 99.
    fn iter_digest_counts<'a>(self, nodes: &'a [&Profile]) -> impl Iterator<Item = u32> + 'a {
        let total_weight = nodes.iter().map(|node| u64::from(node.weight)).sum::<u64>() as f32;
        let is_unweighted = self == Self::Spymemcached && nodes.iter().all(|node| node.weight == 1);
        nodes.iter().map(move |node| {
            if is_unweighted {
                DIGESTS_PER_NODE.into()
            } else {
                (node.weight as f32 / total_weight
                    * f32::from(DIGESTS_PER_NODE)
                    * nodes.len() as f32) as u32
            }
        })
    }

    pub(super) fn count_points(self, nodes: &[&Profile]) -> u128 {
        self.iter_digest_counts(nodes).map(|digest_count| 4 * u128::from(digest_count)).sum()
    }

    /// Returns each node's points, in the order in which nodes win ties. That order is twemproxy's:
    /// shortest label first, then bytewise. The other clients use the order of their server lists,
    /// which a ring does not keep.
    pub(super) fn generate_points(self, nodes: &[&Profile]) -> Vec<(NodeId, Vec<u32>)> {
        let mut servers: Vec<_> = enumerate_nodes(nodes)
            .zip(self.iter_digest_counts(nodes))
            .map(|((id, node), digest_count)| Server { id, label: self.label(node), digest_count })
            .collect();
        servers.sort_by(|a, b| (a.label.len(), &a.label).cmp(&(b.label.len(), &b.label)));
        servers
            .into_iter()
            .map(|server| (server.id, hash_label(server.label, server.digest_count)))
            .collect()
    }
}

/// The inputs from which one node's points are generated.
struct Server {
    id: NodeId,
    label: String,
    digest_count: u32,
}

/// Returns four points from the MD5 digest of each of `{text}-0`, `{text}-1` and so on.
fn hash_label(mut text: String, digest_count: u32) -> Vec<u32> {
    let label_len = text.len();
    let mut points = Vec::with_capacity(4 * digest_count as usize);
    for digest_index in 0..digest_count {
        text.truncate(label_len);
        write!(text, "-{digest_index}").expect("writing to a String cannot fail");
        let digest = md5::compute(&text);
        points.extend(digest.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
    }
    points
}
