//! The reference through which a request's attempts keep their ring alive.

use crate::ring::{Ring, walk::Walk};

/// The value that keeps the ring of an [`Attempts`](crate::Attempts) alive: a `&Ring` or a
/// [`Route`](crate::Route). It is a bound for generic code, and cannot be implemented outside this
/// crate.
///
/// ```
/// use compact_ketama::{Attempts, RingHolder};
///
/// fn get_node_name<H: RingHolder>(attempts: &Attempts<H>) -> Option<&str> {
///     attempts.node().map(|node| node.name())
/// }
/// ```
pub trait RingHolder: sealed::Sealed {
    /// The type of the nodes' payloads.
    type Payload;

    /// The ring that serves the key.
    #[doc(hidden)]
    fn ring(&self) -> &Ring<Self::Payload>;

    /// The key's order in the other ring of a migration, if one is under way.
    #[doc(hidden)]
    fn other_order(&self) -> Option<Walk<'_, Self::Payload>> {
        None
    }

    /// Whether a migration has moved the key to its next ring.
    #[doc(hidden)]
    fn is_on_next_ring(&self) -> bool {
        false
    }
}

impl<T> RingHolder for &Ring<T> {
    type Payload = T;

    #[inline]
    fn ring(&self) -> &Ring<T> {
        self
    }
}

pub(crate) mod sealed {
    pub trait Sealed {}
}

impl<T> sealed::Sealed for &Ring<T> {}
