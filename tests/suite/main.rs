//! The tests of the library's public API, in one binary so that they link once.

#[path = "../faults/mod.rs"]
mod faults;
#[path = "../model/mod.rs"]
mod model;

mod analysis;
mod classes;
mod client;
mod concurrency;
mod control;
mod ejection;
#[cfg(feature = "serde")]
mod fleet_file;
mod golden;
mod health;
mod keys;
mod limits;
mod load;
mod membership;
#[cfg(all(feature = "memcached", feature = "serde"))]
mod memcached;
mod memory;
mod node_state;
mod observing;
mod overload;
mod peers;
mod placements;
mod properties;
mod ring;
mod rollout;
mod selection;
mod simulation;
#[cfg(feature = "v3")]
mod smooth;
mod snapshots;
mod support;
mod warm_up;
mod zones;

// The `faults` module imports this helper from the crate root.
use support::get_compact_kind;
