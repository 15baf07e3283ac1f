//! The result of choosing replicas.

use std::{error::Error, fmt, ops::Deref};

use smallvec::SmallVec;

use crate::ring::member::Member;

pub(super) type ReplicaList<'a, T> = SmallVec<&'a Member<T>, 4>;

/// The nodes that [`Replicas`](crate::Replicas) chose, best first. It dereferences to a slice.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?;
/// let replicas = ring.walk("order:17").replicas(3).best_effort();
/// let (primary, backups) = replicas.split_first().unwrap();
/// assert_eq!(primary.name(), ring.owner("order:17").unwrap().name());
/// assert_eq!(backups.len(), 2);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Debug)]
pub struct ReplicaSet<'a, T = ()> {
    pub(super) nodes: ReplicaList<'a, T>,
    pub(super) requested: usize,
    pub(super) qualified: usize,
}

impl<T> ReplicaSet<'_, T> {
    /// Returns the shortfall, if fewer nodes qualified than were requested. The nodes that
    /// qualified come first in the set.
    #[inline]
    pub fn shortfall(&self) -> Option<Shortfall> {
        let Self { requested, qualified, .. } = *self;
        (qualified < requested).then_some(Shortfall { requested, qualified })
    }
}

impl<'a, T> Deref for ReplicaSet<'a, T> {
    type Target = [&'a Member<T>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.nodes
    }
}

impl<T> Clone for ReplicaSet<'_, T> {
    fn clone(&self) -> Self {
        Self { nodes: self.nodes.clone(), ..*self }
    }
}

impl<'a, T> AsRef<[&'a Member<T>]> for ReplicaSet<'a, T> {
    fn as_ref(&self) -> &[&'a Member<T>] {
        &self.nodes
    }
}

impl<'s, 'a, T> IntoIterator for &'s ReplicaSet<'a, T> {
    type Item = &'s &'a Member<T>;
    type IntoIter = std::slice::Iter<'s, &'a Member<T>>;

    fn into_iter(self) -> Self::IntoIter {
        self.nodes.iter()
    }
}

impl<'a, T> IntoIterator for ReplicaSet<'a, T> {
    type Item = &'a Member<T>;
    type IntoIter = ReplicaIter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        ReplicaIter(self.nodes.into_iter())
    }
}

/// The nodes of a [`ReplicaSet`], by value.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?;
/// assert_eq!(ring.walk("order:17").replicas(2).best_effort().into_iter().len(), 2);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Debug)]
pub struct ReplicaIter<'a, T = ()>(smallvec::IntoIter<&'a Member<T>, 4>);

impl<'a, T> Iterator for ReplicaIter<'a, T> {
    type Item = &'a Member<T>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<T> ExactSizeIterator for ReplicaIter<'_, T> {}

/// Fewer nodes qualified than [`Replicas`](crate::Replicas) asked for.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
/// let shortfall = ring.walk("order:17").replicas(3).strict().unwrap_err();
/// assert_eq!(shortfall.to_string(), "only 2 of 3 replicas qualify");
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    requested: usize,
    qualified: usize,
}

impl Shortfall {
    /// How many replicas were asked for.
    pub fn requested(self) -> usize {
        self.requested
    }

    /// How many nodes qualified.
    pub fn qualified(self) -> usize {
        self.qualified
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "only {} of {} replicas qualify", self.qualified, self.requested)
    }
}

impl Error for Shortfall {}
