//! A router's one or two rings, and the only function that rebuilds them.

use super::dial::Dial;
use super::side::Side;
use crate::error::BuildError;
use crate::node::Node;
use crate::placement::kind::Scheme;
use crate::ring::{Ring, build::Predecessors, member::Member};

/// A migration under way, from [`Snapshot::migration`](crate::Snapshot::migration).
///
/// ```
/// use compact_ketama::{Kind, Node, Percent, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
/// router.begin(Kind::Rendezvous, [])?;
/// assert_eq!(router.snapshot().migration().unwrap().dial.percent, Percent::ZERO);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Migration<T = ()> {
    /// The ring that keys are moving to.
    pub next: Ring<T>,
    /// The share of keys that is on the next ring, at each site.
    pub dial: Dial,
}

impl<T> Clone for Migration<T> {
    fn clone(&self) -> Self {
        Self { next: self.next.clone(), dial: self.dial.clone() }
    }
}

pub(crate) struct Rings<T> {
    pub(crate) current: Ring<T>,
    /// Boxed, since most routers have no migration.
    pub(crate) migration: Option<Box<Migration<T>>>,
}

/// The inputs from which one ring is built.
pub(crate) struct RingDraft<T> {
    pub(crate) scheme: Scheme,
    pub(crate) nodes: Vec<Node<T>>,
}

/// The inputs from which [`Rings`] are built.
pub(crate) struct Draft<T> {
    pub(crate) current: RingDraft<T>,
    pub(crate) next: Option<(RingDraft<T>, Dial)>,
    pub(crate) point_limit: u32,
    /// The names of the nodes whose payload has changed.
    pub(crate) replaced_names: Vec<String>,
    /// The sorted names of the replaced nodes that have no address, so that a new payload implies a
    /// new address.
    pub(crate) moved_names: Vec<String>,
}

impl<T> Rings<T> {
    pub(super) fn from_ring(current: Ring<T>) -> Self {
        Self { current, migration: None }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Side, &Ring<T>)> + Clone {
        let next = self.migration.as_ref().map(|migration| (Side::Next, &migration.next));
        [(Side::Current, &self.current)].into_iter().chain(next)
    }

    /// A node that is in both rings is yielded twice.
    pub(crate) fn iter_members(&self) -> impl Iterator<Item = &Member<T>> + Clone {
        self.iter().flat_map(|(_, ring)| ring.nodes())
    }

    /// Returns the ring of `side`. Without a migration, both sides are the current ring.
    #[inline(always)]
    pub(super) fn get_ring(&self, side: Side) -> &Ring<T> {
        let next = self.migration.as_ref().map_or(&self.current, |migration| &migration.next);
        std::hint::select_unpredictable(side == Side::Next, next, &self.current)
    }
}

impl<T> Draft<T> {
    /// Builds the rings that replace `serving`. An error includes the side whose ring failed.
    ///
    /// Each ring tries to reuse the table of the ring that it replaces, which is likely to be the
    /// most similar. It then tries the other, since a commit makes the next ring the current one.
    pub(crate) fn build(self, serving: &Rings<T>) -> Result<Rings<T>, (Side, BuildError)> {
        let Self { current: RingDraft { scheme, nodes }, next, point_limit, moved_names, .. } =
            self;
        // Validate the next ring first, so that an error in it is returned before the current ring
        // is built.
        if let Some((RingDraft { scheme, nodes }, _)) = &next {
            let profiles: Vec<_> = nodes.iter().map(|node| &node.profile).collect();
            scheme.kind.check(&profiles, point_limit).map_err(|error| (Side::Next, error))?;
        }

        let mut serving: Vec<_> = serving.iter().map(|(_, ring)| ring).collect();
        let predecessors = Predecessors { serving: &serving, sibling: None, moved: &moved_names };
        let current = Ring::build(scheme, nodes, point_limit, predecessors)
            .map_err(|error| (Side::Current, error))?;
        let Some((RingDraft { scheme, nodes }, dial)) = next else {
            return Ok(Rings::from_ring(current));
        };

        serving.reverse();
        let predecessors =
            Predecessors { serving: &serving, sibling: Some(&current), moved: &moved_names };
        let next = Ring::build(scheme, nodes, point_limit, predecessors)
            .map_err(|error| (Side::Next, error))?;
        Ok(Rings { current, migration: Some(Box::new(Migration { next, dial })) })
    }
}

impl<T> Clone for Rings<T> {
    fn clone(&self) -> Self {
        Self { current: self.current.clone(), migration: self.migration.clone() }
    }
}
