//! Where node states are stored, and what all the states of one fleet share.

use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use arc_swap::ArcSwapOption;

use super::clock::Millis;
use super::events::{Health, HealthEvent};
use super::node_state::NodeState;

/// The maximum number of states in a slab. A slab lives while any of its nodes does, so the limit
/// bounds the memory that one node can keep allocated.
const MAX_SLAB_LEN: usize = 64;
/// The [`StateTable`] slot of a node with no state. Its slab index is always out of bounds.
const EMPTY_SLOT: u32 = u32::MAX;
/// The minimum interval between writes of `FleetState::clock`, which all threads share.
const CLOCK_RESOLUTION_MS: u64 = 16;

type Listener = Arc<dyn Fn(HealthEvent<'_>) + Send + Sync>;

#[derive(Clone, Default)]
struct Listeners {
    /// The listener of [`Ring::on_health_change`](crate::Ring::on_health_change). Each call
    /// replaces it.
    ring_listener: Option<Listener>,
    subscribers: Vec<Listener>,
}

/// The state that a ring shares with all the rings derived from it.
#[derive(Default)]
pub(crate) struct FleetState {
    /// Counts changes of health and drains, so that sums over healthy nodes can be cached.
    generation: AtomicU32,
    /// The time at which a request last started. Drops, probes and changes of nodes use it, since
    /// they have no `now` parameter.
    clock: AtomicU64,
    listeners: ArcSwapOption<Listeners>,
}

// A listener is called only once a change is complete, so its panic breaks no invariant.
impl RefUnwindSafe for FleetState {}
impl UnwindSafe for FleetState {}

impl FleetState {
    #[inline]
    pub(crate) fn generation(&self) -> u32 {
        self.generation.load(Acquire)
    }

    pub(super) fn advance_generation(&self) {
        self.generation.fetch_add(1, Release);
    }

    #[inline]
    pub(crate) fn last_request_time(&self) -> Millis {
        Millis(self.clock.load(Relaxed))
    }

    #[inline]
    pub(super) fn advance_clock(&self, now: Millis) {
        if now.0.abs_diff(self.last_request_time().0) >= CLOCK_RESOLUTION_MS {
            self.clock.store(now.0, Relaxed);
        }
    }

    pub(crate) fn set_listener(&self, listener: Listener) {
        self.edit_listeners(|listeners| listeners.ring_listener = Some(listener.clone()));
    }

    pub(crate) fn add_subscriber(&self, listener: Listener) {
        self.edit_listeners(|listeners| listeners.subscribers.push(listener.clone()));
    }

    fn edit_listeners(&self, edit: impl Fn(&mut Listeners)) {
        self.listeners.rcu(|current| {
            let mut listeners = current.as_deref().cloned().unwrap_or_default();
            edit(&mut listeners);
            Some(Arc::new(listeners))
        });
    }
}

/// The states of some nodes that were created together, in one allocation.
struct Slab {
    states: Box<[NodeState]>,
    fleet: Arc<FleetState>,
}

/// A counted reference to one node's state.
#[derive(Clone)]
pub(crate) struct StateRef {
    slab: Arc<Slab>,
    index: u8,
}

impl StateRef {
    pub(super) fn allocate(count: usize, fleet: &Arc<FleetState>) -> impl Iterator<Item = Self> {
        (0..count).step_by(MAX_SLAB_LEN).flat_map(move |start| {
            let len = MAX_SLAB_LEN.min(count - start);
            let states = (0..len).map(|_| NodeState::default()).collect();
            let slab = Arc::new(Slab { states, fleet: fleet.clone() });
            (0..len as u8).map(move |index| Self { slab: slab.clone(), index })
        })
    }

    /// The state's address, which is unique among live states.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref::<NodeState>(self).addr()
    }

    #[inline]
    pub(crate) fn fleet(&self) -> &FleetState {
        &self.slab.fleet
    }

    pub(crate) fn drain(&self) {
        if self.set_drained(true) {
            self.fleet().advance_generation();
        }
    }

    pub(crate) fn resume(&self) {
        if self.set_drained(false) {
            self.arrival.record(self.fleet().last_request_time());
            self.fleet().advance_generation();
        }
    }

    pub(crate) fn record_probe(&self, name: &str, has_passed: bool) {
        if !self.update_probe_flags(has_passed) {
            return;
        }
        if has_passed {
            self.clear_failures();
            self.ramp.schedule();
            self.arrival.record(self.fleet().last_request_time());
        } else if self.status.load().is_healthy() {
            self.ejected_at.store(self.fleet().last_request_time().0, Relaxed);
        }
        self.fleet().advance_generation();
        self.notify_listener(name);
    }

    /// Notifies the listeners if the node's health differs from the last event. A retired node
    /// counts as up. The caller must hold no lock, since a listener may update the router.
    pub(crate) fn notify_listener(&self, name: &str) {
        let deliver = |cause: Option<_>| {
            let Some(listeners) = self.fleet().listeners.load_full() else { return };
            let health = if cause.is_some() { Health::Ejected } else { Health::Up };
            for listener in listeners.ring_listener.iter().chain(&listeners.subscribers) {
                listener(HealthEvent { node: name, health, cause });
            }
        };
        self.notifier.notify(|| self.get_ejection_cause().filter(|_| !self.is_retired()), deliver);
    }
}

/// A compact list of state references: four bytes for each node, plus one pointer for each run of
/// consecutive nodes that share a slab.
pub(super) struct StateTable {
    slabs: Box<[Arc<Slab>]>,
    /// Each is `slab_index * MAX_SLAB_LEN + state_index`, or [`EMPTY_SLOT`].
    slots: Box<[u32]>,
}

impl StateTable {
    pub(super) fn new<'a>(states: impl Iterator<Item = Option<&'a StateRef>>) -> Self {
        let mut slabs: Vec<Arc<Slab>> = Vec::new();
        let to_slot = |state: Option<&StateRef>| {
            let Some(StateRef { slab, index }) = state else { return EMPTY_SLOT };
            if slabs.last().is_none_or(|last| !Arc::ptr_eq(last, slab)) {
                slabs.push(slab.clone());
            }
            ((slabs.len() - 1) * MAX_SLAB_LEN) as u32 + u32::from(*index)
        };
        let slots = states.map(to_slot).collect();
        Self { slabs: slabs.into(), slots }
    }

    pub(super) fn get(&self, index: usize) -> Option<&NodeState> {
        let slot = self.slots[index] as usize;
        Some(&self.slabs.get(slot / MAX_SLAB_LEN)?.states[slot % MAX_SLAB_LEN])
    }

    /// The size of the table and its states, as a fresh build lays them out. Updates may leave
    /// slabs partly used, which is not counted.
    pub(super) fn heap_bytes(&self) -> usize {
        let reference_count_bytes = 2 * size_of::<usize>();
        let slab_bytes = size_of::<Arc<Slab>>() + reference_count_bytes + size_of::<Slab>();
        let node_bytes = size_of::<u32>() + size_of::<NodeState>();
        self.slots.len() * node_bytes + self.slots.len().div_ceil(MAX_SLAB_LEN) * slab_bytes
    }
}

impl Deref for StateRef {
    type Target = NodeState;

    #[inline(always)]
    fn deref(&self) -> &NodeState {
        &self.slab.states[usize::from(self.index)]
    }
}
