//! Chooses one request's backends, and can move the request to a newer snapshot.

use std::time::Duration;

use compact_ketama::{Attempts, Member, MemberId, Route, Unavailable};

use crate::backend::Backend;

pub(crate) type BackendAttempts<S> = Attempts<Route<Backend<S>>>;

pub(crate) struct Selector<S> {
    pub(crate) attempts: BackendAttempts<S>,
    /// The backends that this request has tried. Kept here because a new route resets `attempts`.
    pub(crate) tried_node_ids: Vec<MemberId>,
}

impl<S> Selector<S> {
    /// Frees the current slot, if there is one, and takes a slot on the next backend.
    #[inline]
    pub(crate) fn acquire(&mut self, now: Duration) -> Result<(), Unavailable> {
        if self.tried_node_ids.is_empty() {
            return self.attempts.acquire(now).map(drop);
        }
        self.acquire_untried(now)
    }

    #[cold]
    fn acquire_untried(&mut self, now: Duration) -> Result<(), Unavailable> {
        self.attempts.acquire_if(now, |node| !self.tried_node_ids.contains(&node.id())).map(drop)
    }

    /// The backend whose slot the request holds.
    #[inline]
    pub(crate) fn node(&self) -> &Member<Backend<S>> {
        self.attempts.node().expect("the request has acquired a backend")
    }

    #[inline]
    pub(crate) fn get_node_id(&self) -> Option<MemberId> {
        self.attempts.node().map(Member::id)
    }
}
