//! Measures the balance of a ring and the keys that a change moves, and predicts how many points a
//! ring needs.
//!
//! For a class with tiers, only the tier that owns the keys is analysed.
//!
//! Results are exact where possible: they are computed from the hash ranges that nodes own, in time
//! linear in the number of points or partitions. There are no such ranges under rendezvous hashing,
//! on a smooth ring, or across a change of key hash. Those cases are sampled with a fixed seed, and
//! the result's `sampling` field is set. The exception is the balance of a smooth ring's owners,
//! which is computed from its points. Drained nodes hold no keys.
//!
//! ```
//! use compact_ketama::analysis::{Balance, Diff};
//! use compact_ketama::{Change, Kind, Node, Ring};
//!
//! let eight = Ring::new(Kind::V1, (1..=8).map(|n| Node::new(format!("cache-{n}"))))?;
//! let nine = eight.update([Change::add(Node::new("cache-9"))])?;
//! assert!(Balance::of(&nine)?.cv < 0.15);
//! assert!(Diff::between(&eight, &nine)?.moved < 0.15);
//! # Ok::<(), compact_ketama::BuildError>(())
//! ```

mod balance;
mod copies;
mod diff;
mod holders;
mod overlay;
mod plan;
mod ranges;
mod sampling;

pub use balance::{Balance, NodeShare};
pub use copies::Copies;
pub use diff::{Diff, NodeMove};
pub use plan::{Forecast, Plan};
pub use ranges::{MovedRange, RangeError, moved_copies};
pub use sampling::Sampling;
