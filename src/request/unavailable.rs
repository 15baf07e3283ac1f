//! Why a request got no node.

use std::{error::Error, fmt};

use crate::ring::eligibility::Eligibility;

/// Why a request got no node.
///
/// ```
/// use std::time::Duration;
/// use compact_ketama::{Kind, Needs, Node, Policy, Ring, Unavailable};
///
/// let ring = Ring::new(Kind::V1, [Node::new("a")])?;
/// let mut attempts = ring.class(&Needs::new(["gpu"])).attempts("/a", Policy::default());
/// assert_eq!(attempts.acquire(Duration::ZERO).err(), Some(Unavailable::NoEligibleNode));
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unavailable {
    /// No node has the capabilities needed. [`Snapshot::check_needs`](crate::Snapshot::check_needs)
    /// names one that is mistyped.
    NoEligibleNode,
    /// The key is a [`KeyHash`](crate::KeyHash) that was not made by this ring's hasher.
    ForeignHash,
    /// Every eligible node is drained, or excluded by the caller; without failover, the owner is.
    /// Under [`Policy::failing_fast`](crate::Policy::failing_fast), being ejected counts too.
    AllDown,
    /// This request has tried every node that it may use.
    AllTried,
    /// Every node that the request may use is at its [cap](crate::Node::with_max_in_flight).
    /// Without failover, the owner is at its cap or its load bound.
    Overloaded,
}

impl Unavailable {
    #[inline]
    pub(super) fn for_empty_class(eligibility: Eligibility) -> Self {
        if eligibility.is_foreign_hash() { Self::ForeignHash } else { Self::NoEligibleNode }
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoEligibleNode => "no node is eligible",
            Self::ForeignHash => "the key's hash was made for a ring with another key hash",
            Self::AllDown => "every node that could serve this key is down",
            Self::AllTried => "every node that could serve this key was tried",
            Self::Overloaded => "every node that could serve this key is full",
        })
    }
}

impl Error for Unavailable {}
