//! Filters over a key's order of nodes: failover, health, bounded load, warm-up and replicas.

pub(crate) mod attempts;
mod bound;
pub(crate) mod explanation;
pub(crate) mod failover;
pub(crate) mod holder;
pub(crate) mod lease;
mod peer;
pub(crate) mod policy;
pub(crate) mod replica_set;
pub(crate) mod replicas;
mod report;
mod scope;
mod selection;
mod selector;
mod spill;
#[cfg(feature = "serde")]
mod table;
pub(crate) mod unavailable;
