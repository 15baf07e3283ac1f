//! Requests that wait for a slot, in order of arrival.
//!
//! The task that frees a slot acquires it for the first waiter that can use it, and only then wakes
//! that waiter. The order is therefore independent of the scheduler. A waiter that is dropped
//! releases any slot that it was granted.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use compact_ketama::{MemberId, Unavailable};

use crate::clock::now;
use crate::selector::{BackendAttempts, Selector};

/// A request's position in the queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

struct Waiter<S> {
    selector: Selector<S>,
    waker: Waker,
}

struct State<S> {
    next_ticket: u64,
    waiting: BTreeMap<Ticket, Waiter<S>>,
    /// Requests that were given a slot, and have not been polled since.
    granted: BTreeMap<Ticket, Selector<S>>,
}

pub(crate) struct Queue<S> {
    max_len: usize,
    pub(crate) timeout: Duration,
    /// The length of `waiting`. While it is 0, no request takes the lock.
    len: AtomicUsize,
    state: Mutex<State<S>>,
}

impl<S> Queue<S> {
    pub(crate) fn new(max_len: usize, timeout: Duration) -> Self {
        let state = State { next_ticket: 0, waiting: BTreeMap::new(), granted: BTreeMap::new() };
        Self { max_len, timeout, len: 0.into(), state: state.into() }
    }

    /// Returns `None` if the queue is full. Call [`retry`](Self::retry) next, since a slot may
    /// have been freed just before.
    pub(crate) fn push(&self, selector: Selector<S>) -> Option<Ticket> {
        let mut state = self.lock();
        if state.waiting.len() >= self.max_len {
            return None;
        }
        let ticket = Ticket(state.next_ticket);
        state.next_ticket += 1;
        state.waiting.insert(ticket, Waiter { selector, waker: Waker::noop().clone() });
        self.len.store(state.waiting.len(), SeqCst);
        Some(ticket)
    }

    /// Takes a waiter out of the queue once it has a slot.
    pub(crate) fn poll_slot(&self, ticket: Ticket, waker: &Waker) -> Poll<Selector<S>> {
        let mut state = self.lock();
        if let Some(waiter) = state.waiting.get_mut(&ticket) {
            waiter.waker.clone_from(waker);
        }
        state.granted.remove(&ticket).map_or(Poll::Pending, Poll::Ready)
    }

    /// Tries to acquire a slot for `ticket`, after the waiters at the head of the queue.
    /// `new_route`, if given, replaces its route. The error is the reason that no slot is
    /// available.
    pub(crate) fn retry(
        &self,
        ticket: Ticket,
        new_route: Option<BackendAttempts<S>>,
    ) -> Result<(), Unavailable> {
        // Pairs with the fence in `has_waiters`: either `retry` sees the freed slot, or
        // `has_waiters` sees this waiter.
        fence(SeqCst);
        if let Some(attempts) = new_route
            && let Some(waiter) = self.lock().waiting.get_mut(&ticket)
        {
            waiter.selector.attempts = attempts;
        }
        self.grant_slots(None);
        let mut state = self.lock();
        let Some(waiter) = state.waiting.get_mut(&ticket) else { return Ok(()) };
        waiter.selector.acquire(now())?;
        self.grant(&mut state, ticket);
        Ok(())
    }

    /// Takes a waiter out of the queue, with any slot that it was given.
    pub(crate) fn remove(&self, ticket: Ticket) -> Option<Selector<S>> {
        let mut state = self.lock();
        let waiter = state.waiting.remove(&ticket);
        self.len.store(state.waiting.len(), SeqCst);
        waiter.map(|waiter| waiter.selector).or_else(|| state.granted.remove(&ticket))
    }

    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        fence(SeqCst);
        self.len.load(SeqCst) > 0
    }

    /// Grants slots to waiters in order, and stops at the first that cannot acquire one. While the
    /// slot on `freed_node_id` is unclaimed, such waiters are skipped instead, because that node
    /// may lack a capability that they need.
    pub(crate) fn grant_slots(&self, mut freed_node_id: Option<MemberId>) {
        let now = now();
        let mut state = self.lock();
        let mut granted_tickets = Vec::new();
        for (&ticket, waiter) in &mut state.waiting {
            if waiter.selector.acquire(now).is_ok() {
                granted_tickets.push(ticket);
                freed_node_id.take_if(|id| *id == waiter.selector.node().id());
            } else if freed_node_id.is_none() {
                break;
            }
        }
        let wakers: Vec<_> = granted_tickets
            .into_iter()
            .filter_map(|ticket| self.grant(&mut state, ticket))
            .collect();
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    fn grant(&self, state: &mut State<S>, ticket: Ticket) -> Option<Waker> {
        let Waiter { selector, waker } = state.waiting.remove(&ticket)?;
        self.len.store(state.waiting.len(), SeqCst);
        state.granted.insert(ticket, selector);
        Some(waker)
    }

    fn lock(&self) -> MutexGuard<'_, State<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
