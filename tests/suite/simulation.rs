//! Fleets with random concurrent faults, under the default policy plus a load bound and a warm-up.

use std::collections::BTreeMap;

use compact_ketama::{Attempts, Change, Health, Needs, Policy, Ring, Route, Router};
use fastrand::Rng;

use crate::support::*;

const STEP_MILLIS: u64 = 20;
const TIMEOUT_MILLIS: u64 = 3000;
const FLAP_INTERVAL_MILLIS: u64 = 700;

#[derive(Clone, Copy, PartialEq)]
enum NodeState {
    Healthy,
    Down,
    Flapping,
    Hung,
}

struct Request {
    attempts: Attempts<Route<usize>>,
    /// Whether the request fails on every node.
    always_fails: bool,
    needs_eu: bool,
    tried_nodes: Vec<usize>,
}

struct InFlightRequest {
    request: Request,
    has_responded: bool,
}

struct Simulation {
    router: Router<usize>,
    node_states: Vec<NodeState>,
    rng: Rng,
    now: u64,
    /// Keyed by end time and a random tiebreaker.
    in_flight: BTreeMap<(u64, u64), InFlightRequest>,
    served_count: u32,
}

impl Simulation {
    fn is_responsive(&self, index: usize) -> bool {
        let is_up_now = (self.now / FLAP_INTERVAL_MILLIS + index as u64).is_multiple_of(2);
        self.node_states[index] == NodeState::Healthy
            || (self.node_states[index] == NodeState::Flapping && is_up_now)
    }

    fn inject_random_event(&mut self) {
        let node_count = self.node_states.len();
        let index = self.rng.usize(..node_count);
        let name = create_node(index as u32).name().to_owned();
        match self.rng.u32(..12) {
            0 => self.node_states.fill(NodeState::Down),
            1 | 2 => self.node_states.fill(NodeState::Healthy),
            // A step of a rolling restart.
            3..=5 => {
                let down_index = self
                    .node_states
                    .iter()
                    .position(|&state| state == NodeState::Down)
                    .unwrap_or(0);
                self.node_states[down_index] = NodeState::Healthy;
                self.node_states[(down_index + 1) % node_count] = NodeState::Down;
            }
            6 => self.node_states[index..].fill(NodeState::Down),
            7 => self.node_states[index] = NodeState::Flapping,
            8 => self.node_states[index] = NodeState::Hung,
            9 => self.router.update([Change::drain(name)]).unwrap(),
            _ => self.router.update([Change::resume(name)]).unwrap(),
        }
    }

    fn send_request(&mut self, mut request: Request) {
        let now = from_millis(self.now);
        while let Ok(node) = request.attempts.acquire(now) {
            assert!(!node.is_drained());
            assert!(!request.needs_eu || node.capabilities().len() == 1);
            let index = *node.payload();
            assert!(!request.tried_nodes.contains(&index));
            request.tried_nodes.push(index);
            let has_responded = self.is_responsive(index) && !request.always_fails;
            if has_responded {
                request.attempts.succeeded(now);
                self.served_count += 1;
            } else if self.node_states[index] != NodeState::Hung {
                request.attempts.failed(now);
                continue;
            }
            let duration_millis = if has_responded { self.rng.u64(..400) } else { TIMEOUT_MILLIS };
            self.in_flight.insert(
                (self.now + duration_millis, self.rng.u64(..)),
                InFlightRequest { request, has_responded },
            );
            return;
        }
        // `acquire` failed, which is correct only if the request has tried every eligible node.
        assert_eq!(request.tried_nodes.len(), request.attempts.route().walk().count());
    }

    fn advance_clock(&mut self, policy: Policy, failing_share: f64) {
        self.now += STEP_MILLIS;
        let unfinished_requests = self.in_flight.split_off(&(self.now, 0));
        for InFlightRequest { mut request, has_responded } in
            std::mem::replace(&mut self.in_flight, unfinished_requests).into_values()
        {
            // Half of the clients of a hung node disconnect. The others time out and retry.
            if !has_responded && self.rng.bool() {
                request.attempts.failed(from_millis(self.now));
                self.send_request(request);
            }
        }
        for _ in 0..4 {
            // Key k has a probability near 1 / k.
            let key = 100_000f64.powf(self.rng.f64()) as u64;
            let needs_eu = self.rng.u8(..4) == 0;
            let needs = Needs::new(needs_eu.then_some("eu"));
            let attempts = self.router.route_needing(key, &needs).detach().attempts(policy);
            let always_fails = self.rng.f64() < failing_share;
            self.send_request(Request {
                attempts,
                always_fails,
                needs_eu,
                tried_nodes: Vec::new(),
            });
        }
    }
}

#[test]
fn no_request_is_refused_while_an_untried_node_remains_and_every_node_recovers() {
    let policy =
        Policy::default().with_load_factor(1.25).unwrap().with_warm_up(from_millis(2000)).unwrap();
    let policy = policy.with_backoff(from_millis(500), from_millis(4000)).unwrap();
    let policy = policy.with_unresponsive_timeout(from_millis(2000)).unwrap();
    for (seed, node_count) in (0..).zip([1, 2, 3, 5, 8, 20, 100, 2, 4, 40]) {
        let create_labelled_node = |number: u32| {
            create_node(number)
                .with_capabilities(number.is_multiple_of(3).then_some("eu"))
                .with_payload(number as usize)
        };
        let mut simulation = Simulation {
            router: Router::new(
                Ring::new(
                    list_all_kinds()[seed % list_all_kinds().len()],
                    (0..node_count).map(create_labelled_node),
                )
                .unwrap(),
            ),
            node_states: vec![NodeState::Healthy; node_count as usize],
            rng: Rng::with_seed(seed as u64),
            now: 0,
            in_flight: BTreeMap::new(),
            served_count: 0,
        };
        for _ in 0..40 {
            simulation.inject_random_event();
            let failing_share = [0.0, 0.0, 0.05, 0.9][simulation.rng.usize(..4)];
            for _ in 0..simulation.rng.u32(10..100) {
                simulation.advance_clock(policy, failing_share);
            }
        }

        simulation.node_states.fill(NodeState::Healthy);
        simulation
            .router
            .update(create_nodes(node_count).map(|node| Change::resume(node.name())))
            .unwrap();
        for _ in 0..1500 {
            simulation.advance_clock(policy, 0.0);
        }

        simulation.node_states[0] = NodeState::Down;
        for _ in 0..1000 {
            simulation.advance_clock(policy, 0.0);
        }
        assert!(
            node_count == 1
                || simulation.router.snapshot().current().nodes()[0].health() == Health::Ejected
        );
        simulation.node_states[0] = NodeState::Healthy;
        for _ in 0..1500 {
            simulation.advance_clock(policy, 0.0);
        }
        simulation.in_flight.clear();
        let snapshot = simulation.router.snapshot();
        let is_idle_and_up =
            |node: &compact_ketama::Member<_>| (node.health(), node.in_flight()) == (Health::Up, 0);
        assert!(simulation.served_count > 6000, "{node_count} nodes");
        assert!(snapshot.current().nodes().iter().all(is_idle_and_up), "{node_count} nodes");
    }
}
