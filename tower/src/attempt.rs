//! Metadata about the attempt that produced a response.

use compact_ketama::{Failover, Side};

/// The attempt that produced a response. With `for_http`, it is in the response's extensions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// The node's name.
    pub node: String,
    /// The ring that selected the node.
    pub ring: Side,
    /// The attempt's number within its request, starting at 1.
    pub number: u32,
    /// Why the attempt was not a first try of the key's owner; `None` if it was.
    pub reason: Option<Failover>,
}
