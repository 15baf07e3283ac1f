//! A consistent-hash ring for load balancers, which can move to another ring while it serves.
//! It places keys as nginx and pingora-ketama do.
//!
//! ```
//! use compact_ketama::{Change, Kind, Node, Percent, Ring, Router};
//!
//! let nodes = ["10.0.0.1:80", "10.0.0.2:80"].map(Node::new);
//! let router = Router::new(Ring::new(Kind::V1, nodes)?);
//!
//! // Bring in a third node, for a tenth of the keys at first.
//! router.begin(Kind::V1, [Change::add(Node::new("10.0.0.3:80"))])?;
//! router.set_percent(Percent::new(10.0)?)?;
//!
//! let route = router.route("/logo.png");
//! println!("{:?}, on the {} ring", route.owner(), route.side().as_str());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A ring turns a key into an order of distinct nodes. Everything else filters that order.
//!
//! | To | Use |
//! |---|---|
//! | Place [`Key`]s on [`Node`]s | [`Ring`], of some [`Kind`] |
//! | Change nodes or rings while serving | [`Router`], and the [`Route`]s that it gives |
//! | Keep a migration through a restart, or drive it from a flag | [`ControlState`] |
//! | Route by capability, or prefer the local zone | [`Needs`] |
//! | Inspect a key's route, or the nodes' status | [`Explanation`], [`RouterStatus`] |
//! | Fail over, with health, warm-up and bounded load | [`Attempts`], under a [`Policy`] |
//! | Choose several nodes | [`Replicas`] |
//! | Measure a ring's evenness, or a change's cost | [`analysis`] |
//! | Replace pingora-ketama | [`Continuum`] |
//!
//! The library does no I/O, starts no thread and reads no clock. A lookup takes no lock, and its
//! first choice allocates nothing.
//!
//! # Features
//!
//! None is on by default, and none changes where a key goes.
//!
//! - `v2`: `Kind::V2`, a ring of 6-byte points with a multiple of your choice.
//! - `v3`: `Kind::V3`, the same ring in 3 to 4 bytes a point, and `Kind::Smooth`, which needs 31
//!   times fewer points. It implies `v2`.
//! - `memcached`: `Kind::Memcached`, the ring of twemproxy and of memcached's clients.
//! - `serde`: the `config` module, which reads and applies fleet files.
//! - `prometheus`: `RouterStatus::to_prometheus`, which turns a router's status into metrics.
//! - `cli`: the `ketama` tool. It implies `v3`, `memcached` and `serde`.
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod analysis;
mod bits;
mod compat;
#[cfg(feature = "serde")]
pub mod config;
mod digest;
mod error;
mod health;
mod heap;
mod key;
mod node;
mod placement;
mod request;
mod ring;
mod router;

pub use compat::{Bucket, Continuum, NodeIterator, Version};
pub use digest::Fingerprint;
pub use error::BuildError;
pub use health::cause::EjectionCause;
pub use health::events::{Ejection, Health, HealthEvent};
pub use health::outcome::Outcome;
pub use key::{Key, KeyHash, hasher::KeyHasher};
pub use node::Node;
pub use placement::jump::jump_hash;
pub use placement::kind::{DEFAULT_PARTITIONS, DEFAULT_POINT_LIMIT, DEFAULT_POINT_MULTIPLE};
pub use placement::kind::{Kind, Scheme};
#[cfg(feature = "memcached")]
pub use placement::memcached::MemcachedClient;
pub use request::attempts::Attempts;
pub use request::explanation::Explanation;
pub use request::holder::RingHolder;
pub use request::policy::{Policy, PolicyError};
pub use request::replica_set::{ReplicaIter, ReplicaSet, Shortfall};
pub use request::replicas::Replicas;
pub use request::{failover::Failover, lease::Lease, unavailable::Unavailable};
pub use ring::member::{Member, MemberId};
pub use ring::needs::{MAX_CAPABILITIES, Needs, NeedsError};
pub use ring::tiers::MAX_TIER_CAPABILITIES;
pub use ring::{Ring, change::Change, class::Class, domains::Spread, walk::Walk};
pub use router::control::ControlState;
pub use router::dial::{Dial, ExcludedSiteError, Percent, PercentError, Sites};
pub use router::handle::Handle;
pub use router::reader::Reader;
pub use router::route::{Route, RouteWalk};
pub use router::side::Side;
pub use router::snapshot::{Snapshot, SnapshotGuard};
pub use router::status::{NodeStatus, RingStatus, RouterStatus};
pub use router::{Router, applied::Applied, error::MigrationError, rings::Migration};

#[cfg(all(doctest, feature = "v3"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/getting-started.md")]
#[doc = include_str!("../docs/routing.md")]
#[doc = include_str!("../docs/choosing.md")]
#[doc = include_str!("../docs/observing.md")]
struct ExamplesInTheManual;
