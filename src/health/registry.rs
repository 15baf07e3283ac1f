//! Creates, carries over and retires the states of a ring's nodes.
//!
//! Building a registry does not modify the registries of earlier rings. Writes to shared state,
//! such as the start of a warm-up, are deferred until the first request on the new ring.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::clock::Millis;
use super::node_state::NodeState;
use super::slab::{FleetState, StateRef, StateTable};
use crate::heap::measure_arc_bytes;
use crate::node::Profile;

/// How long an idle node's state outlasts its removal.
const RETENTION_MS: u64 = 5 * 60 * 1000;
/// A registry retains up to `max(MIN_DEPARTURE_LIMIT, node count)` idle departed nodes.
const MIN_DEPARTURE_LIMIT: usize = 1024;
/// The value of `Departure::departed_at` until the first request without the node.
const NOT_STAMPED: u64 = u64::MAX;

/// A node of an earlier ring.
#[derive(Clone, Copy)]
pub(crate) struct RegisteredNode<'a> {
    pub(crate) node: &'a Profile,
    pub(crate) state: &'a StateRef,
}

/// A node of the new ring, and the nodes of the same name in earlier rings.
pub(crate) struct Registration<'a> {
    pub(crate) node: &'a Profile,
    /// The node in the ring that was just built for the other side of the same migration.
    pub(crate) sibling: Option<RegisteredNode<'a>>,
    /// The node in a serving ring. If two rings have it, the one with the same address is used.
    pub(crate) serving: Option<RegisteredNode<'a>>,
    /// Whether the node is at a new address that only its payload shows.
    pub(crate) has_moved: bool,
}

pub(crate) struct Registry {
    pub(crate) fleet: Arc<FleetState>,
    /// The states by node index. A node whose profile is drained is not a peer, and has no entry.
    peer_states: StateTable,
    /// Whether `changes` are still to be stamped with the time.
    awaits_first_request: AtomicBool,
    changes: Option<Box<Changes>>,
}

struct Changes {
    arrivals: Vec<PendingArrival>,
    /// Sorted by time, the latest first.
    departures: Vec<Departure>,
}

/// A node that has joined, gained weight or ended its drain.
#[derive(Clone)]
struct PendingArrival {
    state: StateRef,
    /// The value of `state.arrival` when the ring was built. If the two now differ, another ring
    /// has recorded this arrival.
    previous_timestamp: u32,
}

impl PendingArrival {
    fn is_recorded(&self) -> bool {
        self.state.arrival.timestamp() != self.previous_timestamp
    }
}

/// A node that has left, and may come back.
struct Departure {
    node: Profile,
    state: StateRef,
    /// The time of the first request without the node.
    departed_at: AtomicU64,
}

impl Departure {
    fn is_expired(&self, now: Millis) -> bool {
        let departed_at = self.departed_at.load(Relaxed);
        let is_old = departed_at != NOT_STAMPED && now.0.abs_diff(departed_at) > RETENTION_MS;
        is_old && self.state.load.in_flight() == 0
    }
}

impl Registry {
    /// Returns the registry, and the state of each of `nodes`. `earlier_registries` belong to the
    /// predecessor rings, and `serving_nodes` are all the nodes of the rings being replaced.
    pub(crate) fn new<'a>(
        nodes: &[Registration<'_>],
        earlier_registries: &[&Self],
        serving_nodes: impl Iterator<Item = RegisteredNode<'a>> + Clone,
    ) -> (Self, Vec<StateRef>) {
        let fleet =
            earlier_registries.first().map(|registry| registry.fleet.clone()).unwrap_or_default();
        let departures = Self::list_departures(earlier_registries, fleet.last_request_time());
        let departed_states: HashMap<_, _> = departures
            .iter()
            .rev()
            .map(|departure| ((departure.node.name(), departure.node.addr()), &departure.state))
            .collect();
        let known_states: Vec<_> =
            nodes.iter().map(|node| node.find_state(&departed_states)).collect();

        let is_start_up = serving_nodes.clone().next().is_none();
        let new_count = known_states.iter().filter(|state| state.is_none()).count();
        let mut new_states = StateRef::allocate(new_count, &fleet);
        let mut states = Vec::with_capacity(nodes.len());
        let mut arrivals = Vec::new();
        for (node, known_state) in nodes.iter().zip(known_states) {
            let state = known_state.cloned().unwrap_or_else(|| {
                let state = new_states.next().expect("each unknown node was allocated a state");
                // Health does not carry over to a new address, but a drain does.
                state.set_drained(
                    node.serving.is_some_and(|old_entry| old_entry.state.is_drained()),
                );
                if !is_start_up {
                    state.ramp.schedule();
                }
                state
            });
            if !is_start_up && node.gains_keys(&state) {
                let previous_timestamp = state.arrival.timestamp();
                arrivals.push(PendingArrival { state: state.clone(), previous_timestamp });
            }
            states.push(state);
        }
        drop(new_states);

        let changes =
            Changes::new(&states, arrivals, earlier_registries, serving_nodes, &departures);
        let entries = nodes.iter().zip(&states);
        let peer_states = StateTable::new(
            entries.map(|(entry, state)| (!entry.node.is_drained).then_some(state)),
        );
        let awaits_first_request = AtomicBool::new(changes.is_some());
        (Self { fleet, peer_states, awaits_first_request, changes }, states)
    }

    /// Returns the departures that have not expired in any of `registries`, the latest first.
    fn list_departures<'a>(registries: &[&'a Self], now: Millis) -> Vec<&'a Departure> {
        let changes = registries.iter().filter_map(|registry| registry.changes.as_ref());
        let mut departures: Vec<_> = changes.flat_map(|changes| &changes.departures).collect();
        // One ring of a migration may get no request, so the earliest stamp is the true one.
        departures.sort_by_key(|departure| departure.departed_at.load(Relaxed));
        let mut seen_ids = HashSet::new();
        departures.retain(|departure| {
            seen_ids.insert(departure.state.id()) && !departure.is_expired(now)
        });
        departures.sort_by_key(|departure| std::cmp::Reverse(departure.departed_at.load(Relaxed)));
        departures
    }

    /// Advances the fleet's clock, and timestamps any pending changes. Every request calls this
    /// first.
    #[inline(always)]
    pub(crate) fn start_request(&self, now: Millis) {
        self.fleet.advance_clock(now);
        if self.awaits_first_request.load(Relaxed) {
            self.stamp_changes(now);
        }
    }

    #[cold]
    fn stamp_changes(&self, now: Millis) {
        let is_first_request = self.awaits_first_request.swap(false, Relaxed);
        if !is_first_request {
            return;
        }
        let Some(changes) = &self.changes else { return };
        for arrival in changes.arrivals.iter().filter(|arrival| !arrival.is_recorded()) {
            arrival.state.ramp.start_if_scheduled(now);
            arrival.state.arrival.record(now);
        }
        for departure in &changes.departures {
            let _ = departure.departed_at.compare_exchange(NOT_STAMPED, now.0, Relaxed, Relaxed);
        }
    }

    /// Marks the nodes that a router has removed as retired, and clears the mark on those that it
    /// has added again. Returns both, so that listeners can be notified once the router's lock is
    /// released.
    pub(crate) fn update_retirement<'a>(
        nodes_before: impl Iterator<Item = RegisteredNode<'a>>,
        nodes_after: impl Iterator<Item = RegisteredNode<'a>> + Clone,
    ) -> Vec<RegisteredNode<'a>> {
        let serving_ids: HashSet<_> = nodes_after.clone().map(|entry| entry.state.id()).collect();
        let removed_nodes = nodes_before.filter(|entry| !serving_ids.contains(&entry.state.id()));
        let retired_nodes = removed_nodes.filter(|entry| entry.state.set_retired(true));
        let restored_nodes =
            nodes_after.filter(|entry| entry.state.is_retired() && entry.state.set_retired(false));
        retired_nodes.chain(restored_nodes).collect()
    }

    pub(crate) fn get_peer_state(&self, index: usize) -> Option<&NodeState> {
        self.peer_states.get(index)
    }

    /// Departed nodes are left out, so that equal rings report equal sizes.
    pub(crate) fn heap_bytes(&self) -> usize {
        measure_arc_bytes(&self.fleet) + self.peer_states.heap_bytes()
    }
}

impl<'a> Registration<'a> {
    /// The state that the node has under its name and address, if it has one.
    fn find_state(
        &self,
        departed_states: &HashMap<(&str, &str), &'a StateRef>,
    ) -> Option<&'a StateRef> {
        let has_same_addr =
            |old_entry: &RegisteredNode<'_>| old_entry.node.addr() == self.node.addr();
        if let Some(sibling) = self.sibling.filter(has_same_addr) {
            return Some(sibling.state);
        }
        if self.has_moved {
            return None;
        }
        if let Some(serving) = self.serving.filter(has_same_addr) {
            return Some(serving.state);
        }
        let state = *departed_states.get(&(self.node.name(), self.node.addr()))?;
        // If the node was drained or resumed at another address meanwhile, this state is outdated.
        let is_current =
            self.serving.is_none_or(|serving| serving.state.is_drained() == state.is_drained());
        is_current.then_some(state)
    }

    fn gains_keys(&self, state: &StateRef) -> bool {
        let Some(old_entry) = self.serving.filter(|old_entry| old_entry.state.id() == state.id())
        else {
            return true;
        };
        self.node.weight > old_entry.node.weight
            || (old_entry.node.is_drained && !self.node.is_drained)
    }
}

impl Changes {
    /// Returns `None` if no node has arrived or departed.
    fn new<'a>(
        states: &[StateRef],
        mut arrivals: Vec<PendingArrival>,
        earlier_registries: &[&Registry],
        serving_nodes: impl Iterator<Item = RegisteredNode<'a>>,
        earlier_departures: &[&Departure],
    ) -> Option<Box<Self>> {
        if earlier_registries.is_empty() {
            return None;
        }
        let mut member_ids: Vec<_> = states.iter().map(StateRef::id).collect();
        member_ids.sort();
        let is_member = |state: &StateRef| member_ids.binary_search(&state.id()).is_ok();

        // A ring that was replaced before its first request has not recorded its arrivals.
        let inherited_arrivals = earlier_registries
            .iter()
            .filter(|registry| registry.awaits_first_request.load(Relaxed))
            .flat_map(|registry| &registry.changes)
            .flat_map(|changes| &changes.arrivals)
            .filter(|arrival| is_member(&arrival.state) && !arrival.is_recorded());
        arrivals.extend(inherited_arrivals.cloned());
        arrivals.sort_by_key(|arrival| arrival.state.id());
        arrivals.dedup_by_key(|arrival| arrival.state.id());

        let mut departures = Vec::new();
        let mut seen_ids = HashSet::new();
        let mut idle_count = 0;
        let mut add_departure =
            |node: &Profile, state: &StateRef, departed_at: u64, idle_limit: usize| {
                if is_member(state) || !seen_ids.insert(state.id()) {
                    return;
                }
                let is_idle = state.load.in_flight() == 0;
                if is_idle {
                    idle_count += 1;
                }
                if !is_idle || idle_count <= idle_limit {
                    let departed_at = AtomicU64::new(departed_at);
                    departures.push(Departure {
                        node: node.clone(),
                        state: state.clone(),
                        departed_at,
                    });
                }
            };
        for RegisteredNode { node, state } in serving_nodes {
            add_departure(node, state, NOT_STAMPED, usize::MAX);
        }
        let idle_limit = MIN_DEPARTURE_LIMIT.max(states.len());
        for Departure { node, state, departed_at } in earlier_departures {
            add_departure(node, state, departed_at.load(Relaxed), idle_limit);
        }

        let has_changes = !arrivals.is_empty() || !departures.is_empty();
        has_changes.then(|| Box::new(Self { arrivals, departures }))
    }
}
