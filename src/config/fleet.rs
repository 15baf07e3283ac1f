//! The schema of a fleet file.

use std::{collections::BTreeMap, num::NonZeroU32};

use serde::{Deserialize, Serialize};

use crate::placement::kind::Scheme;
use crate::router::{dial::Percent, overrides::Stage};

/// A whole fleet file. The [module](super) has an example.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Fleet {
    /// The maximum number of points in either ring. Default: 2²⁸.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub point_limit: Option<u32>,
    /// The current ring. Default: v1.
    #[serde(default)]
    pub ring: Scheme,
    /// The migration, if one is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub migration: Option<MigrationSpec>,
    /// The nodes of both rings, in any order.
    pub nodes: Vec<NodeSpec>,
}

/// A [`Fleet`]'s `[migration]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MigrationSpec {
    /// The next ring. Default: the same scheme as the current ring.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Scheme>,
    /// The percentage of keys on the next ring. Default: 0.
    #[serde(default)]
    pub percent: Percent,
    /// The sites where the migration applies. Default: all sites.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sites: Option<Vec<String>>,
    /// Per-site overrides of `percent`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub site_percent: BTreeMap<String, Percent>,
}

/// One of a [`Fleet`]'s `[[nodes]]`. It needs a `name` or an `addr`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeSpec {
    /// The name, which is hashed exactly as written. Default: `addr`, which is hashed as by
    /// [`Node::from_addr`](crate::Node::from_addr) if it is a socket address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The address to connect to. Default: `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub addr: Option<String>,
    /// The node's relative weight. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
    /// See [`Node::with_max_in_flight`](crate::Node::with_max_in_flight). Default: no cap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_in_flight: Option<NonZeroU32>,
    /// See [`Node::with_drained`](crate::Node::with_drained).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drained: bool,
    /// See [`Node::with_capabilities`](crate::Node::with_capabilities).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub capabilities: Vec<String>,
    /// See [`Node::with_zone`](crate::Node::with_zone).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// See [`Node::with_host`](crate::Node::with_host).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// See [`Node::with_pins`](crate::Node::with_pins).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pins: Vec<u32>,
    /// Whether the node is joining or leaving in the migration. Default: it is in both rings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
}
