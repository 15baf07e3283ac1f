//! A node as part of a ring.

use std::{fmt, ops::Deref};

use crate::health::{attempt::Monitor, events::Health, registry::RegisteredNode};
use crate::health::{clock::Millis, rules::Rules, slab::StateRef, warm_up::get_admission_ms};
use crate::node::Node;
use crate::placement::score::compute_seed;

/// A [`Node`] in a [`Ring`](crate::Ring), with its health and load. It dereferences to the node.
///
/// A ring passes health and load on to the rings made from it, for as long as the node's name and
/// address stay the same. If the node is removed, both are kept for five minutes, and for as long
/// as it has load.
///
/// ```
/// use compact_ketama::{Change, Health, Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
/// for _ in 0..3 {
///     ring.node("a").unwrap().report_probe(false);
/// }
/// let ring = ring.update([Change::reweight("a", 2)])?;
/// let a = ring.node("a").unwrap();
/// assert_eq!(a.weight(), 2);
/// assert_eq!(a.health(), Health::Ejected);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
pub struct Member<T = ()> {
    pub(super) node: Node<T>,
    pub(crate) state: StateRef,
}

/// Identifies a [`Member`] without comparing names, for example to group keys by node.
///
/// A node has one id in both rings of a migration. Once nothing holds a ring with that node in it,
/// its id may be given to another.
///
/// ```
/// use std::collections::HashMap;
/// use compact_ketama::{Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
/// let keys = ["/1", "/2", "/3"];
/// let mut batches: HashMap<_, Vec<_>> = HashMap::new();
/// for (key, owner) in keys.into_iter().zip(ring.owner_of_each(keys)) {
///     batches.entry(owner.unwrap().id()).or_default().push(key);
/// }
/// assert!(batches.len() <= 2);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(usize);

impl<T> Member<T> {
    /// The underlying [`Node`], which can be cloned into another ring.
    pub fn node(&self) -> &Node<T> {
        &self.node
    }

    /// The node's [`MemberId`].
    #[inline]
    pub fn id(&self) -> MemberId {
        MemberId(self.state.id())
    }

    /// The node's current health.
    #[inline]
    pub fn health(&self) -> Health {
        if self.is_drained() {
            Health::Drained
        } else if self.state.is_ejected() {
            Health::Ejected
        } else {
            Health::Up
        }
    }

    /// Whether the node is out of service: by [`drain`](Self::drain), or because it was built as
    /// [drained](Node::with_drained).
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.profile.is_drained || self.state.is_drained()
    }

    /// The number of [`Attempts`](crate::Attempts) and [`Lease`](crate::Lease)s that currently hold
    /// this node.
    pub fn in_flight(&self) -> u32 {
        self.state.load.in_flight()
    }

    /// Records the result of an active health check.
    ///
    /// After three consecutive failed probes the node is ejected, regardless of request outcomes,
    /// and gets no trial requests. Three consecutive successful probes end that ejection, but not
    /// one that failed requests caused. Probes do not affect a drain.
    #[doc(alias("active health check"))]
    pub fn report_probe(&self, has_passed: bool) {
        self.state.record_probe(self.name(), has_passed);
    }

    /// Gives the node no new attempts until [`resume`](Self::resume), in this process alone.
    ///
    /// It takes effect immediately, in every ring that has the node. But it is part of the node's
    /// health, which `owner` and `walk` ignore. [`Change::drain`](crate::Change::drain) also
    /// applies to `owner` and `walk`.
    #[doc(alias("disable", "maintenance"))]
    pub fn drain(&self) {
        self.state.drain();
    }

    /// Undoes [`drain`](Self::drain).
    pub fn resume(&self) {
        self.state.resume();
    }

    #[inline(always)]
    pub(crate) fn create_monitor<'a>(&'a self, rules: &'a Rules) -> Monitor<'a> {
        Monitor { node: &self.profile, state: &self.state, rules }
    }

    /// Whether the node accepts the key with `hash` at this stage of a warm-up that lasts
    /// `period_ms`. Once its progress reaches `fully_warm_ms`, it accepts all keys.
    pub(crate) fn admits_key(
        &self,
        hash: u32,
        period_ms: u32,
        fully_warm_ms: u32,
        now: Millis,
    ) -> bool {
        let progress_ms = self.state.ramp.get_progress_ms(period_ms, now);
        progress_ms >= fully_warm_ms
            || get_admission_ms(hash, compute_seed(&self.profile), fully_warm_ms) < progress_ms
    }

    pub(crate) fn as_registered(&self) -> RegisteredNode<'_> {
        RegisteredNode { node: &self.profile, state: &self.state }
    }

    /// A copy that shares this one's health and load, and keeps no ring alive.
    pub(crate) fn clone_detached(&self) -> Self
    where
        T: Clone,
    {
        Self { node: self.node.clone(), state: self.state.clone() }
    }
}

impl<T> Deref for Member<T> {
    type Target = Node<T>;

    #[inline]
    fn deref(&self) -> &Node<T> {
        &self.node
    }
}

impl<T: fmt::Debug> fmt::Debug for Member<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member")
            .field("name", &self.name())
            .field("weight", &self.weight())
            .field("payload", self.payload())
            .finish_non_exhaustive()
    }
}
