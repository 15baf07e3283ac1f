//! A router's rings and dial at one moment.

use std::{fmt, hint::select_unpredictable, ops::Deref, sync::Arc};

use arc_swap::Guard;

use super::dial::Percent;
use super::rings::{Migration, Rings};
use super::shards::{Shards, ThreadNumber};
use super::side::Side;
use crate::digest::{Digest, Fingerprint};
use crate::key::Key;
use crate::ring::{
    Ring,
    batch::prefetch_in_batches,
    eligibility::Eligibility,
    member::Member,
    needs::{NO_NEEDS, Needs, NeedsError},
};

/// A [`Router`](crate::Router)'s rings and dial at one moment. Holding it keeps the rings in
/// memory.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b"].map(Node::new))?);
/// let snapshot = router.snapshot();
/// println!("{} nodes, fingerprint {}", snapshot.current().nodes().len(), snapshot.fingerprint());
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[repr(align(64))]
pub struct Snapshot<T = ()> {
    pub(super) rings: Rings<T>,
    percent_here: Percent,
    /// Whether both rings have the same hasher and capability bits, so that one [`ResolvedKey`]
    /// serves both.
    sides_resolve_equally: bool,
    /// The sorted names of the nodes that are kept out.
    kept_out: Arc<[Box<str>]>,
    /// Per-thread copies of this snapshot. A detached route references its thread's copy, so that
    /// threads do not contend for one reference count. In a copy, this is `None`.
    thread_copies: Option<Shards<Arc<Self>>>,
}

/// A key and its needs, resolved against one ring.
#[derive(Clone, Copy)]
pub(super) struct ResolvedKey {
    pub(super) hash: u32,
    pub(super) eligibility: Eligibility,
}

impl ResolvedKey {
    #[inline(always)]
    fn new<T>(ring: &Ring<T>, key: &impl Key, needs: &Needs) -> Self {
        let (class, hash) = ring.class(needs).resolve_key(key);
        Self { hash, eligibility: class.eligibility }
    }
}

impl<T> Snapshot<T> {
    pub(super) fn new(
        rings: Rings<T>,
        site: Option<&str>,
        kept_out: Arc<[Box<str>]>,
        previous: Option<&Self>,
    ) -> Arc<Self> {
        let percent_here =
            rings.migration.as_ref().map_or(Percent::ZERO, |migration| migration.dial.at(site));
        let current = &rings.current;
        let next = rings.get_ring(Side::Next);
        let sides_resolve_equally = current.scheme().hasher == next.scheme().hasher
            && current.classes().bits == next.classes().bits;
        let mut snapshot =
            Self { rings, percent_here, sides_resolve_equally, kept_out, thread_copies: None };
        let previous_thread_copies = previous.and_then(|previous| previous.thread_copies.as_ref());
        let thread_copies = previous_thread_copies
            .map(|thread_copies| thread_copies.recreate(|| snapshot.create_copy()));
        snapshot.thread_copies = Some(thread_copies.unwrap_or_default());
        Arc::new(snapshot)
    }

    fn create_copy(&self) -> Arc<Self> {
        Arc::new(Self {
            rings: self.rings.clone(),
            kept_out: self.kept_out.clone(),
            thread_copies: None,
            ..*self
        })
    }

    /// As [`Ring::owner_of_each`], with each key on its side of the migration.
    /// [`MemberId`](crate::MemberId) shows how to group the keys by node.
    #[inline]
    pub fn owner_of_each<K: Key>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Iterator<Item = Option<&Member<T>>> {
        self.owner_of_each_needing(keys, NO_NEEDS)
    }

    /// As [`owner_of_each`](Self::owner_of_each), among the nodes that satisfy `needs`.
    #[inline]
    pub fn owner_of_each_needing<'a, K: Key, I: IntoIterator<Item = K>>(
        &'a self,
        keys: I,
        needs: &Needs,
    ) -> impl Iterator<Item = Option<&'a Member<T>>> + use<'a, T, K, I> {
        let classes =
            [Side::Current, Side::Next].map(|side| self.rings.get_ring(side).class(needs));
        // A lookup is a key's side and hash, or `None` if the key has a foreign hash.
        let lookups = keys.into_iter().map(|key| {
            let (side, [resolved_key, _]) = self.resolve_key(&key, NO_NEEDS);
            resolved_key.eligibility.required_mask().map(|_| (side, resolved_key.hash))
        });
        let prefetch = move |batch: &[Option<(Side, u32)>]| {
            for (side, _) in self.rings() {
                let side_lookups =
                    batch.iter().flatten().filter(|&&(key_side, _)| key_side == side);
                classes[side as usize].prefetch(side_lookups.map(|&(_, hash)| hash));
            }
        };
        prefetch_in_batches(lookups, prefetch).map(move |lookup| {
            let (side, hash) = lookup?;
            classes[side as usize].find_owner(hash)
        })
    }

    /// The ring that keys are leaving, or the only ring.
    #[inline]
    pub fn current(&self) -> &Ring<T> {
        &self.rings.current
    }

    /// The migration, if one is under way.
    #[inline]
    pub fn migration(&self) -> Option<&Migration<T>> {
        self.rings.migration.as_deref()
    }

    /// The current ring, and the next if there is one.
    pub fn rings(&self) -> impl Iterator<Item = (Side, &Ring<T>)> {
        self.rings.iter()
    }

    /// The share of keys that this router sends to the next ring: 0 unless its site takes part.
    pub fn percent_here(&self) -> Percent {
        self.percent_here
    }

    /// The names that [`Router::set_nodes`](crate::Router::set_nodes) leaves out, since their join
    /// was rolled back or an operator removed them.
    ///
    /// [`Change::add`](crate::Change::add) readmits such a node. A list without the node also ends
    /// its exclusion, unless that was written into a [`ControlState`](crate::ControlState).
    pub fn kept_out(&self) -> impl ExactSizeIterator<Item = &str> {
        self.kept_out.iter().map(|name| &**name)
    }

    /// Checks that some node has each capability that `needs` names. [`NeedsError`] has an example.
    ///
    /// # Errors
    ///
    /// With the first capability that no node has, and those that the nodes do have.
    pub fn check_needs(&self, needs: &Needs) -> Result<(), NeedsError> {
        needs.check_names(self.rings.iter_members().map(Member::node))
    }

    /// Identifies both rings, their nodes' labels and addresses, and the dial. Payloads and the
    /// router's own site are excluded, so all routers that follow one fleet file have the same
    /// fingerprint.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut digest = Digest::default();
        for (_, ring) in self.rings() {
            digest = digest.add_number(ring.fingerprint().0);
            for node in ring.nodes() {
                digest = digest.add_texts(node.capabilities());
                digest =
                    digest.add_texts(node.zone().into_iter()).add_texts(node.host().into_iter());
                if !node.profile.is_named_for_addr() && node.addr() != node.name() {
                    digest = digest.add_text("addr").add_text(node.addr());
                }
                if let Some(cap) = node.max_in_flight() {
                    digest = digest.add_text("cap").add_number(cap);
                }
            }
        }
        if let Some(migration) = self.migration() {
            digest = migration.dial.add_to_digest(digest);
        }
        Fingerprint(digest.0)
    }

    /// Returns the side of `key`, and `key` resolved against that side's ring and then the other.
    ///
    /// The side comes from the current ring's hash, so it is the same whatever the next ring is.
    #[inline(always)]
    pub(super) fn resolve_key(&self, key: &impl Key, needs: &Needs) -> (Side, [ResolvedKey; 2]) {
        let resolved_key = ResolvedKey::new(self.current(), key, needs);
        // The side is unpredictable during a migration, so `&` and the select avoid a branch.
        let is_on_next = !resolved_key.eligibility.is_foreign_hash()
            & self.percent_here.includes_hash(resolved_key.hash);
        let side = select_unpredictable(is_on_next, Side::Next, Side::Current);
        if self.sides_resolve_equally {
            return (side, [resolved_key; 2]);
        }
        let next = self.resolve_key_on_next(key, needs);
        (side, if is_on_next { [next, resolved_key] } else { [resolved_key, next] })
    }

    /// Kept out of line, so that the inlined route contains only one copy of the hash function.
    #[cold]
    fn resolve_key_on_next(&self, key: &impl Key, needs: &Needs) -> ResolvedKey {
        ResolvedKey::new(self.rings.get_ring(Side::Next), key, needs)
    }

    /// Returns a guard that may be held for a long time, since it occupies no `arc-swap` slot.
    #[inline]
    pub(super) fn create_guard(self: &Arc<Self>) -> SnapshotGuard<T> {
        let thread_copies = self.thread_copies.as_ref();
        let copy = thread_copies.and_then(|thread_copies| {
            thread_copies.get_or_create(ThreadNumber::current(), || self.create_copy())
        });
        SnapshotGuard(Guard::from_inner(copy.unwrap_or(self).clone()))
    }
}

impl<T> fmt::Debug for Snapshot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot")
            .field("current", self.current())
            .field("next", &self.migration().map(|migration| &migration.next))
            .field("percent_here", &self.percent_here)
            .finish()
    }
}

/// Keeps the [`Snapshot`] of a [`Route`](crate::Route) alive. A route from a
/// [`Reader`](crate::Reader) borrows its snapshot instead.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, Route, Router, SnapshotGuard};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
/// let route: Route<(), SnapshotGuard> = router.route("/logo.png");
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
pub struct SnapshotGuard<T = ()>(pub(super) Guard<Arc<Snapshot<T>>>);

impl<T> Deref for SnapshotGuard<T> {
    type Target = Arc<Snapshot<T>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> fmt::Debug for SnapshotGuard<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
