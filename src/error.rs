//! The error type for building or changing a ring.

use std::{error::Error, fmt};

/// The reason that a ring could not be built or changed. Any ring that was serving is unchanged.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let error = Ring::new(Kind::V1, [Node::new("a").with_weight(0)]).unwrap_err();
/// assert!(error.to_string().starts_with(r#"node "a" has weight 0; it must be at least 1"#));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BuildError {
    /// A node's name is empty.
    EmptyName,
    /// Two nodes have the same name.
    DuplicateName {
        /// The duplicated name.
        node: String,
    },
    /// A change refers to a node that is not in the ring.
    UnknownNode {
        /// The name that was not found.
        node: String,
    },
    /// A node's weight is 0.
    ZeroWeight {
        /// The node's name.
        node: String,
    },
    /// The point multiple is 0.
    ZeroMultiple,
    /// The node count exceeds the limit of this kind of ring.
    TooManyNodes {
        /// The number of nodes.
        nodes: usize,
        /// The maximum number of nodes.
        limit: usize,
    },
    /// The ring would exceed its point limit.
    TooManyPoints {
        /// The heaviest node's name.
        node: String,
        /// The heaviest node's weight.
        weight: u32,
        /// The total number of points of all nodes.
        points: u128,
        /// The maximum number of points.
        limit: u32,
    },
    /// The nodes have too many distinct capabilities in total.
    TooManyCapabilities {
        /// The name of the node that exceeded the limit.
        node: String,
        /// The capability that exceeded the limit.
        capability: String,
        /// The maximum number of distinct capabilities.
        limit: usize,
    },
    /// The number of partitions is 0, or too large.
    PartitionCount {
        /// The requested number of partitions.
        count: u32,
        /// The maximum number of partitions.
        limit: u32,
    },
    /// A node pins a partition that does not exist.
    PinOutOfRange {
        /// The node's name.
        node: String,
        /// The pinned partition.
        partition: u32,
        /// The number of partitions.
        count: u32,
    },
    /// Two nodes pin the same partition.
    PinConflict {
        /// The names of the two nodes.
        nodes: [String; 2],
        /// The pinned partition.
        partition: u32,
    },
    /// A list removes too much of the fleet for a router's
    /// [removal guard](crate::Router::with_removal_guard).
    MassRemoval {
        /// The name of one of the removed nodes.
        node: String,
        /// The number of nodes that the list removes.
        node_count: usize,
        /// The removed nodes' share of the total weight, in percent.
        weight_percent: u32,
    },
    /// A control state has a node for which the router has no payload, so the node is left out.
    MissingPayload {
        /// The node's name.
        node: String,
    },
    /// The allocation of a table failed.
    OutOfMemory {
        /// The size of the table, in bytes.
        bytes: u64,
    },
}

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EmptyName => write!(f, "a node has an empty name"),
            Self::DuplicateName { node } => write!(f, "duplicate node name {node:?}"),
            Self::UnknownNode { node } => write!(f, "no node is named {node:?}"),
            Self::ZeroWeight { node } => write!(
                f,
                "node {node:?} has weight 0; it must be at least 1, and `drained` takes a node out"
            ),
            Self::ZeroMultiple => write!(f, "point_multiple must be at least 1, got 0"),
            Self::TooManyNodes { nodes, limit } => {
                write!(f, "{nodes} nodes are over this kind of ring's limit of {limit}")
            }
            Self::TooManyPoints { node, weight, points, limit } => write!(
                f,
                "the ring would have {points} points, over the limit of {limit}; \
                 the heaviest node is {node:?}, with weight {weight}"
            ),
            Self::TooManyCapabilities { node, capability, limit } => write!(
                f,
                "capability {capability:?} of node {node:?} is over the limit of \
                 {limit} distinct capabilities"
            ),
            Self::PartitionCount { count, limit } => {
                write!(f, "partitions is {count}; it must be from 1 to {limit}")
            }
            Self::PinOutOfRange { node, partition, count } => write!(
                f,
                "node {node:?} pins partition {partition}, but there are only {count}, \
                 numbered from 0"
            ),
            Self::PinConflict { nodes: [first, second], partition } => {
                write!(f, "nodes {first:?} and {second:?} both pin partition {partition}")
            }
            Self::MassRemoval { node, node_count, weight_percent } => write!(
                f,
                "the node list removes {node_count} nodes, with {weight_percent}% of the weight, \
                 that were not drained or leaving, such as {node:?}"
            ),
            Self::MissingPayload { node } => write!(
                f,
                "node {node:?} has no payload; list it, or use `apply_control_state_with`"
            ),
            Self::OutOfMemory { bytes } => {
                write!(f, "out of memory: could not allocate {bytes} bytes for the ring")
            }
        }
    }
}

impl Error for BuildError {}
