//! The route of one request: its key, resolved against one snapshot.

use std::{fmt, marker::PhantomData, ops::Deref, sync::Arc, time::Duration};

use super::side::Side;
use super::snapshot::{ResolvedKey, Snapshot, SnapshotGuard};
use crate::key::Key;
use crate::request::attempts::Attempts;
use crate::request::holder::{RingHolder, sealed::Sealed};
use crate::request::{explanation::Explanation, policy::Policy};
use crate::ring::class::ClassCursor;
use crate::ring::walk::{Walk, WalkState};
use crate::ring::{
    Ring,
    class::Class,
    member::Member,
    needs::{NO_NEEDS, Needs},
    node_set::NodeSet,
};

/// A key, resolved against one snapshot of a [`Router`](crate::Router).
///
/// Later changes to the router do not affect it, and it keeps its rings alive. It may be held
/// across an `await`; [`detach`](Self::detach) it first, to keep other requests fast. `S` is the
/// guard of the snapshot, or a reference if the route comes from a [`Reader`](crate::Reader).
///
/// ```
/// use compact_ketama::{Change, Kind, Node, Percent, Ring, Router, Side};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("old")])?);
/// router.begin(Kind::V1, [Change::remove("old"), Change::add(Node::new("new"))])?;
/// router.set_percent(Percent::FULL)?;
///
/// let route = router.route("/logo.png");
/// assert_eq!(route.side(), Side::Next);
/// assert_eq!(route.owner().unwrap().name(), "new");
/// assert_eq!(route.previous().unwrap().name(), "old");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Route<T = (), S = SnapshotGuard<T>> {
    snapshot: S,
    side: Side,
    /// The key, resolved against the ring of `side`.
    resolved_key: ResolvedKey,
    /// The key, resolved against the other ring.
    other_resolved_key: ResolvedKey,
    payload: PhantomData<fn() -> T>,
}

impl<T> Snapshot<T> {
    /// As [`Router::route`](crate::Router::route), on this snapshot. The router does not count it.
    #[inline]
    pub fn route(self: &Arc<Self>, key: impl Key) -> Route<T> {
        self.route_needing(key, NO_NEEDS)
    }

    /// As [`Router::route_needing`](crate::Router::route_needing), on this snapshot.
    #[inline]
    pub fn route_needing(self: &Arc<Self>, key: impl Key, needs: &Needs) -> Route<T> {
        Route::new(self.create_guard(), &key, needs)
    }
}

impl<T, S: Deref<Target = Arc<Snapshot<T>>>> Route<T, S> {
    #[inline(always)]
    pub(super) fn new(snapshot: S, key: &impl Key, needs: &Needs) -> Self {
        let (side, [resolved_key, other_resolved_key]) = snapshot.resolve_key(key, needs);
        Self { snapshot, side, resolved_key, other_resolved_key, payload: PhantomData }
    }

    /// The side whose ring serves this key.
    #[inline]
    pub fn side(&self) -> Side {
        self.side
    }

    /// The node that the key belongs to, whatever its health; `None` if no node is eligible.
    ///
    /// Like every lookup, this skips [drained](crate::Node::with_drained) nodes.
    #[inline(always)]
    pub fn owner(&self) -> Option<&Member<T>> {
        self.get_class(self.side).find_owner(self.resolved_key.hash)
    }

    /// The key's owner in the current ring, if the migration has moved it to another node.
    ///
    /// To find a node to fill a cache from, use [`Attempts::peer`], which covers more than this.
    pub fn previous(&self) -> Option<&Member<T>> {
        if self.side != Side::Next {
            return None;
        }
        let owner = self.owner()?;
        let previous =
            self.get_class(Side::Current).find_owner(self.get_resolved_key(Side::Current).hash);
        previous.filter(|previous| previous.id() != owner.id())
    }

    /// The key's owners in both rings, regardless of the dial. Each follows any drained nodes that
    /// precede it in the key's order. A purge must reach at least these nodes.
    ///
    /// The current ring's nodes come first. Purge in this order, or the next ring's owner may
    /// refill from them.
    pub fn owners(&self) -> impl Iterator<Item = &Member<T>> {
        let mut owners = smallvec::SmallVec::<&Member<T>, 4>::new();
        for (side, ring) in self.snapshot.rings() {
            let class = self.get_class(side);
            let mut cursor = ClassCursor::default();
            let mut seen_ids = NodeSet::default();
            while let Some(id) = class
                .find(self.get_resolved_key(side).hash, &mut cursor, |id| !seen_ids.contains(id))
            {
                seen_ids.insert(id);
                let node = ring.get_member(id);
                if owners.iter().all(|other| other.id() != node.id()) {
                    owners.push(node);
                }
                if !node.profile.is_drained {
                    break;
                }
            }
        }
        owners.into_iter()
    }

    /// Every eligible node once, in the key's order of preference.
    #[inline]
    pub fn walk(&self) -> Walk<'_, T> {
        self.create_walk(self.side)
    }

    /// Starts a request, with failover, health and bounded load.
    #[inline]
    pub fn attempts(self, policy: Policy) -> Attempts<Self> {
        let ResolvedKey { eligibility, hash } = self.resolved_key;
        Attempts::new(self, eligibility, hash, policy)
    }

    /// Returns the node that a request would select now, and why each earlier node is skipped. It
    /// counts no load and claims no trial. [`Explanation`] has an example.
    pub fn explain_selection(&self, policy: Policy, now: Duration) -> Explanation<'_, T> {
        Explanation::new(self.get_class(self.side), self.resolved_key.hash, &policy, now.into())
    }

    /// Makes the route cheap to hold for a long time, at the cost of incrementing a reference
    /// count.
    ///
    /// A fresh route borrows one of eight slots that `arc-swap` gives its thread. While all are
    /// taken, every `arc-swap` load on that thread is slower.
    #[must_use]
    #[inline]
    pub fn detach(self) -> Route<T> {
        let Self { snapshot, side, resolved_key, other_resolved_key, payload } = self;
        Route { snapshot: snapshot.create_guard(), side, resolved_key, other_resolved_key, payload }
    }

    #[inline(always)]
    fn get_resolved_key(&self, side: Side) -> ResolvedKey {
        if side == self.side { self.resolved_key } else { self.other_resolved_key }
    }

    #[inline(always)]
    fn get_class(&self, side: Side) -> Class<'_, T> {
        Class {
            ring: self.snapshot.rings.get_ring(side),
            eligibility: self.get_resolved_key(side).eligibility,
        }
    }

    #[inline]
    fn create_walk(&self, side: Side) -> Walk<'_, T> {
        Walk::new(self.get_class(side), self.get_resolved_key(side).hash)
    }
}

impl<T> Route<T> {
    /// As [`walk`](Self::walk), but the result owns the route instead of borrowing it.
    #[inline]
    pub fn into_walk(self) -> RouteWalk<T> {
        RouteWalk { route: self, state: WalkState::default() }
    }
}

impl<T, S> Sealed for Route<T, S> {}

impl<T, S: Deref<Target = Arc<Snapshot<T>>>> RingHolder for Route<T, S> {
    type Payload = T;

    #[inline]
    fn ring(&self) -> &Ring<T> {
        self.snapshot.rings.get_ring(self.side)
    }

    fn is_on_next_ring(&self) -> bool {
        self.side == Side::Next
    }

    fn other_order(&self) -> Option<Walk<'_, T>> {
        let other_side = if self.side == Side::Next { Side::Current } else { Side::Next };
        self.snapshot.migration().map(|_| self.create_walk(other_side))
    }
}

impl<T, S: Deref<Target = Arc<Snapshot<T>>>> Attempts<Route<T, S>> {
    /// The route that these attempts follow.
    pub fn route(&self) -> &Route<T, S> {
        self.holder()
    }
}

impl<T, S> fmt::Debug for Route<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route")
            .field("hash", &self.resolved_key.hash)
            .field("side", &self.side)
            .finish_non_exhaustive()
    }
}

/// A [`Walk`] that owns its [`Route`]. Its nodes borrow from it, so it cannot implement `Iterator`.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b"].map(Node::new))?);
/// let mut walk = router.route("/logo.png").into_walk();
/// while let Some(node) = walk.next_node() {
///     println!("{}", node.name());
/// }
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Debug)]
pub struct RouteWalk<T = ()> {
    route: Route<T>,
    state: WalkState,
}

impl<T> RouteWalk<T> {
    /// The next eligible node that this walk has not returned yet.
    #[inline]
    pub fn next_node(&mut self) -> Option<&Member<T>> {
        self.find_node(|_| true)
    }

    /// The next eligible node for which `filter` is true. Skipped nodes are not returned later.
    #[inline]
    pub fn find_node(&mut self, filter: impl Fn(&Member<T>) -> bool) -> Option<&Member<T>> {
        let class = self.route.get_class(self.route.side);
        let hash = self.route.resolved_key.hash;
        let mut order = std::iter::from_fn(|| self.state.next(class, hash, |_| true));
        order.find(|&id| filter(class.ring.get_member(id))).map(|id| class.ring.get_member(id))
    }
}
