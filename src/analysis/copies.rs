//! The replica count and the failure domain that an analysis uses.

use crate::ring::domains::Spread;

/// The number of nodes that hold each key, and the failure domain that they must not share.
///
/// It describes the nodes that `walk(key).replicas(count).spread(spread).best_effort()` gives.
///
/// ```
/// use compact_ketama::analysis::{Balance, Copies};
/// use compact_ketama::{Kind, Node, Ring, Spread};
///
/// let nodes = [("a", "east"), ("b", "east"), ("c", "west")];
/// let ring = Ring::new(Kind::V1, nodes.map(|(name, zone)| Node::new(name).with_zone(zone)))?;
///
/// // Alone in its zone, c has one of the two copies of every key.
/// let balance = Balance::of_copies(&ring, Copies::new(2).spread(Spread::Zone))?;
/// assert_eq!(balance.nodes[2].share, 0.5);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copies {
    pub(super) count: usize,
    pub(super) spread: Option<Spread>,
}

impl Copies {
    /// One copy of each key, on its owner, as in a cache.
    pub const ONE: Self = Self::new(1);

    /// The first `count` nodes in a key's order.
    pub const fn new(count: usize) -> Self {
        Self { count, spread: None }
    }

    /// Places each copy in a different zone, or on a different host. Copies share one only if
    /// there are fewer zones or hosts than copies.
    #[must_use]
    pub const fn spread(self, spread: Spread) -> Self {
        Self { spread: Some(spread), ..self }
    }
}
