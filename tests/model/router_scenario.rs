//! Checks a router's migrations, updates, health tracking and bounded load against the model.

use std::collections::BTreeMap;
use std::time::Duration;

use arbitrary::Arbitrary;
use compact_ketama::{
    Attempts, Health, KeyHash, Kind, Node, Outcome, Percent, Ring, Route, Router, Side, Sites,
};

use super::discovery::Discovery;
use super::health::{self, NodeState};
use super::inputs::{
    self, AnyChange, AnyKey, AnyKind, AnyNode, Name, Need, Nodes, SITES, index_by_name,
    select_by_bits,
};
use super::order::{Model, is_on_next, list_names};
use super::selection::{Entry, Query};

#[derive(Arbitrary, Debug)]
pub struct Scenario {
    fails_fast: bool,
    kind: AnyKind,
    nodes: [Option<AnyNode>; 12],
    /// Several requests follow each operation.
    steps: [(Operation, [Request; 2]); 30],
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Operation {
    Begin(AnyKind, Option<AnyChange>),
    Percent(u16),
    FullPercent,
    Sites(u8),
    Commit,
    RollBack,
    Update(AnyChange),
    /// Discovery removes nodes by `mask`, if `removal_draw` is a multiple of 4, and adds or changes
    /// `node`.
    EditList {
        removal_draw: u8,
        mask: u16,
        node: Option<AnyNode>,
    },
    RepublishList,
    SitePercent(Option<u16>),
    Drain(Name, bool),
    AdvanceTime(u8),
    EndRequests(u8),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Request {
    key: AnyKey,
    need: Need,
    /// How each attempt ends; the request stops at the first that succeeds or is not reported.
    outcomes: [u8; 3],
    /// An option applies if all bits of its `*_MASK` constant are set.
    options: u8,
    /// `tiers` applies if `tier_draw` is a multiple of 3.
    tier_draw: u8,
    tiers: [Need; 3],
    candidate_count: u8,
}

const BOUNDED_LOAD_MASK: u8 = 0b000_0001;
const NO_FAILOVER_MASK: u8 = 0b000_0110;
const FILTER_MASK: u8 = 0b001_1000;
const WARM_UP_MASK: u8 = 0b110_0000;

/// The router updates its last request time at most once in this interval.
const CLOCK_UPDATE_INTERVAL_MILLIS: u64 = 16;

/// Failures are common, so that nodes are ejected often.
const OUTCOMES: [Option<Outcome>; 10] = [
    None,
    Some(Outcome::Success),
    Some(Outcome::Success),
    Some(Outcome::Success),
    Some(Outcome::Failure),
    Some(Outcome::Failure),
    Some(Outcome::Failure),
    Some(Outcome::ConnectFailure),
    Some(Outcome::Busy),
    Some(Outcome::Cancelled),
];

/// What a router should hold: one ring, or two.
#[derive(Clone, Default)]
pub struct Expected {
    pub kinds: Vec<Kind>,
    pub nodes: Vec<Nodes>,
    pub percent: Percent,
    /// The override of `percent` for this site.
    pub site_percent: Option<Percent>,
    pub applies_here: bool,
}

impl Expected {
    fn get_side(&self, key: KeyHash) -> Side {
        if is_on_next(key, self.get_local_percent()) { Side::Next } else { Side::Current }
    }

    fn get_local_percent(&self) -> Percent {
        let applies = self.kinds.len() == 2 && self.applies_here;
        if applies { self.site_percent.unwrap_or(self.percent) } else { Percent::ZERO }
    }

    fn create_model(&self, side: usize, need: Need) -> Model {
        Model::new(
            self.kinds[side],
            self.nodes[side].values().filter(|node| need.is_met_by(node)).cloned(),
        )
    }

    /// Checks the side, owners and walk of `route`.
    pub fn check_route<T>(&self, route: &Route<T>, key: KeyHash, need: Need) {
        let side = self.get_side(key);
        let models: Vec<_> =
            (0..self.kinds.len()).map(|side| self.create_model(side, need)).collect();
        let mut orders = Vec::new();
        let mut owners = Vec::new();
        for order in models.iter().map(|model| model.get_order(key)) {
            let drained_count = order.iter().take_while(|node| node.is_drained()).count();
            for node in order.iter().take(drained_count + 1) {
                if !owners.contains(&node.name()) {
                    owners.push(node.name());
                }
            }
            orders.push(Vec::from_iter(
                order.iter().filter(|node| !node.is_drained()).map(|node| node.name()),
            ));
        }
        let owner = orders[side as usize].first().copied();
        let previous =
            orders[0].first().copied().filter(|&old| owner.is_some_and(|new| new != old));

        assert_eq!(route.side(), side);
        assert_eq!(route.owner().map(|node| node.name()), owner);
        assert_eq!(route.previous().map(|node| node.name()), previous);
        assert_eq!(list_names(route.owners()), owners);
        assert_eq!(list_names(route.walk()), orders[side as usize]);
    }
}

/// A request that still holds a slot on `node`.
struct OpenRequest {
    attempts: Attempts<Route>,
    node: Node,
    attempt: health::Attempt,
    /// Checked when the request ends, because its route must not change. `None` with tiers.
    route_inputs: Option<RouteInputs>,
}

/// The inputs of `Expected::check_route`, as they were when a request started.
struct RouteInputs {
    expected: Expected,
    key: KeyHash,
    need: Need,
}

struct Harness {
    router: Router,
    expected: Expected,
    states: BTreeMap<String, NodeState>,
    open_requests: Vec<OpenRequest>,
    discovery: Discovery,
    fails_fast: bool,
    now: u64,
    /// The router's copy of `now`, which lags by up to `CLOCK_UPDATE_INTERVAL_MILLIS`.
    last_request_time: u64,
    /// The number of requests routed on each side.
    request_counts: [u64; 2],
}

impl Scenario {
    pub fn run(&self) {
        let kind = self.kind.to_kind();
        let nodes = index_by_name(self.nodes.iter().flatten().map(|node| node.to_node()));
        let mut harness = Harness {
            router: Router::at_site(Ring::new(kind, nodes.values().cloned()).unwrap(), "AMS"),
            discovery: Discovery::new(nodes.clone()),
            expected: Expected { kinds: vec![kind], nodes: vec![nodes], ..Expected::default() },
            states: BTreeMap::new(),
            open_requests: Vec::new(),
            fails_fast: self.fails_fast,
            now: 0,
            last_request_time: 0,
            request_counts: [0; 2],
        };
        harness.check_states(0);
        for (step, (operation, requests)) in (1..).zip(self.steps) {
            harness.apply_operation(operation);
            harness.check_states(step);
            harness.check_restart(requests);
            for request in requests {
                harness.send_request(request);
            }
        }
        assert_eq!(
            [Side::Current, Side::Next].map(|side| harness.router.requests(side)),
            harness.request_counts
        );
    }
}

impl Harness {
    fn apply_operation(&mut self, operation: Operation) {
        let router = &self.router;
        let mut next_expected = self.expected.clone();
        let is_migrating = next_expected.kinds.len() == 2;
        let (has_succeeded, should_succeed) = match operation {
            Operation::Begin(kind, change) => {
                let next =
                    inputs::apply_changes(change.as_slice(), vec![next_expected.nodes[0].clone()]);
                let is_valid = next.is_some() && !is_migrating;
                next_expected.kinds.push(kind.to_kind());
                next_expected.nodes.extend(next.unwrap_or_default());
                next_expected.percent = Percent::ZERO;
                next_expected.site_percent = None;
                next_expected.applies_here = true;
                (router.begin(kind.to_kind(), change.map(AnyChange::to_change)).is_ok(), is_valid)
            }
            Operation::FullPercent => return self.apply_operation(Operation::Percent(10_000)),
            Operation::Percent(draw) => {
                next_expected.percent = Percent::new(f64::from(draw % 10_001) / 100.0).unwrap();
                (router.set_percent(next_expected.percent).is_ok(), is_migrating)
            }
            Operation::SitePercent(draw) => {
                next_expected.site_percent =
                    draw.map(|draw| Percent::nearest(f64::from(draw) / 500.0));
                let is_valid = is_migrating && (next_expected.applies_here || draw.is_none());
                (router.set_site_percent(" Ams", next_expected.site_percent).is_ok(), is_valid)
            }
            Operation::Sites(bits) => {
                // Bit 0 selects this site, and bit 2 selects all sites.
                next_expected.applies_here = bits & 0b101 != 0;
                let sites = if bits & 0b100 == 0 {
                    Sites::only(select_by_bits(bits, SITES))
                } else {
                    Sites::EVERYWHERE
                };
                (router.set_sites(sites).is_ok(), is_migrating)
            }
            Operation::Commit => {
                next_expected.kinds.remove(0);
                next_expected.nodes.remove(0);
                (router.commit().is_ok(), self.expected.get_local_percent() == Percent::FULL)
            }
            Operation::RollBack => {
                next_expected.kinds.pop();
                next_expected.nodes.pop();
                (router.roll_back().is_ok(), is_migrating)
            }
            Operation::Update(change) => (
                router.update([change.to_change()]).is_ok(),
                change.apply(&mut next_expected.nodes),
            ),
            Operation::EditList { removal_draw, mask, node } => {
                // ANDing two parts of the mask removes about one node in four.
                let removal_mask = if removal_draw % 4 == 0 { mask & mask >> 3 } else { 0 };
                self.discovery.edit_list(removal_mask, node);
                return self.apply_operation(Operation::RepublishList);
            }
            Operation::RepublishList => {
                self.expected.nodes = self.discovery.publish_list(router, &self.expected.nodes);
                return;
            }
            Operation::Drain(name, is_drained) => {
                return self.set_drained(name.as_str(), is_drained);
            }
            Operation::AdvanceTime(millis) => {
                self.now += u64::from(millis % 60);
                return;
            }
            Operation::EndRequests(keep_count) => {
                return self.end_requests(usize::from(keep_count % 3));
            }
        };
        assert_eq!(has_succeeded, should_succeed, "{operation:?}");
        if has_succeeded {
            self.discovery.record_operator_change(&self.expected.nodes, &next_expected.nodes);
            self.expected = next_expected;
        }
    }

    /// Checks that a new router routes identically after it gets the saved state and the latest
    /// list, in either order.
    fn check_restart(&self, requests: [Request; 2]) {
        let state = self.router.export_control_state();
        #[cfg(feature = "serde")]
        assert_eq!(state, serde_json::from_value(serde_json::to_value(&state).unwrap()).unwrap());
        for is_list_first in [false, true] {
            let restarted_router = Router::at_site(Ring::new(Kind::V1, []).unwrap(), "AMS");
            if is_list_first {
                restarted_router.set_nodes(self.discovery.iter_listed()).unwrap();
            }
            restarted_router.apply_control_state(state.clone()).unwrap();
            if !is_list_first {
                restarted_router.set_nodes(self.discovery.iter_listed()).unwrap();
            }
            assert_eq!(
                restarted_router.snapshot().fingerprint(),
                self.router.snapshot().fingerprint()
            );
            let Request { key, need, .. } = requests[usize::from(is_list_first)];
            self.expected.check_route(
                &restarted_router.route_needing(key.to_key_hash(), &need.to_needs()),
                key.to_key_hash(),
                need,
            );
        }
    }

    fn set_drained(&mut self, name: &str, is_drained: bool) {
        if let Some(node) = self.router.snapshot().rings().find_map(|(_, ring)| ring.node(name)) {
            if is_drained {
                node.drain()
            } else {
                node.resume()
            }
            self.states.get_mut(name).unwrap().is_drained = is_drained;
        }
    }

    fn end_requests(&mut self, keep_count: usize) {
        for request in self.open_requests.drain(keep_count.min(self.open_requests.len())..) {
            if let Some(RouteInputs { expected, key, need }) = &request.route_inputs {
                expected.check_route(request.attempts.route(), *key, *need);
            }
            let state = self.states.get_mut(request.node.name()).unwrap();
            state.end_attempt(&request.attempt, self.last_request_time);
        }
    }

    fn count_in_flight(&self, name: &str) -> u64 {
        self.open_requests.iter().filter(|request| request.node.name() == name).count() as u64
    }

    /// Checks each node's health and load. The state of a removed node is kept, because a scenario
    /// ends before the router would expire it.
    fn check_states(&mut self, step: usize) {
        for node in self.router.snapshot().rings().flat_map(|(_, ring)| ring.nodes()) {
            let new_state = NodeState::new(self.fails_fast, step > 0);
            let state = self.states.entry(node.name().into()).or_insert(new_state);
            let expected = if node.node().is_drained() { Health::Drained } else { state.health() };
            assert_eq!(node.health(), expected);
            assert_eq!(node.is_drained(), expected == Health::Drained);
            assert_eq!(u64::from(node.in_flight()), self.count_in_flight(node.name()));
        }
    }

    fn send_request(&mut self, request: Request) {
        let Request { key, need, outcomes, options, tier_draw, tiers, candidate_count } = request;
        let key = key.to_key_hash();
        let now = Duration::from_millis(self.now);
        let route = self.router.route_needing(key, &need.to_needs());
        self.expected.check_route(&route, key, need);
        let side = route.side() as usize;
        self.request_counts[side] += 1;
        let model = self.expected.create_model(side, need);
        let eligible_nodes = model.get_order(key);

        let mut tiers = if tier_draw % 3 == 0 { tiers.to_vec() } else { Vec::new() };
        while need.to_needs().try_with_tiers(tiers.iter().map(|tier| tier.to_needs())).is_err() {
            tiers.pop();
        }
        let has_tiers = !tiers.is_empty();
        let needs = need.to_needs().with_tiers(tiers.iter().map(|tier| tier.to_needs()));
        let route = self.router.snapshot().route_needing(key, &needs);
        // A tier gets no index if it requires a capability that no node has.
        let is_offered = |name: &&str| {
            self.expected.nodes[side]
                .values()
                .any(|node| node.capabilities().any(|offered| offered == *name))
        };
        tiers.retain(|tier| tier.list_names().iter().all(is_offered));
        let find_tier = |node: &Node| {
            if has_tiers { tiers.iter().position(|tier| tier.is_met_by(node)) } else { Some(0) }
        };
        let mut order: Vec<_> =
            eligible_nodes.iter().copied().filter(|node| find_tier(node).is_some()).collect();
        order.sort_by_key(|node| find_tier(node));
        let serving_nodes = order.iter().filter(|node| !node.is_drained());
        assert_eq!(list_names(route.walk()), Vec::from_iter(serving_nodes.map(|node| node.name())));
        assert_eq!(route.owner().map(|node| node.id()), route.walk().next().map(|node| node.id()));

        let has_option = |mask: u8| options & mask == mask;
        let is_bounded = has_option(BOUNDED_LOAD_MASK);
        let has_failover = !has_option(NO_FAILOVER_MASK);
        let has_filter = has_option(FILTER_MASK);
        let passes_filter = |node: &Node| !has_filter || node.weight() != 2;
        let mut policy = health::create_policy(self.fails_fast);
        if is_bounded {
            policy = policy.with_exact_load_factor(1.25).unwrap();
        }
        if !has_failover {
            policy = policy.without_failover();
        }
        let has_warm_up = has_option(WARM_UP_MASK) && has_failover && !is_bounded;
        if has_warm_up {
            policy = policy.with_warm_up(Duration::from_millis(90)).unwrap();
        }
        let candidate_count = [1, 1, 2, 3][usize::from(candidate_count % 4)];
        policy = policy.with_candidate_count(candidate_count).unwrap();
        let explained_id = route.explain_selection(policy, now).selected.map(|node| node.id());
        let mut attempts = route.detach().attempts(policy);

        let mut tried_nodes = Vec::new();
        if self.now - self.last_request_time >= CLOCK_UPDATE_INTERVAL_MILLIS {
            self.last_request_time = self.now;
        }
        for outcome in outcomes.map(|draw| OUTCOMES[usize::from(draw) % OUTCOMES.len()]) {
            let to_entry = |&node: &_| Entry {
                node,
                state: &self.states[Node::name(node)],
                in_flight_count: self.count_in_flight(node.name()),
                tier: find_tier(node).unwrap(),
                is_allowed: passes_filter(node) && !tried_nodes.contains(&node),
            };
            let query = Query {
                key,
                now: self.now,
                tier_count: tiers.len().max(1),
                candidate_count,
                is_retry: !tried_nodes.is_empty(),
                is_bounded,
                has_failover,
                fails_fast: self.fails_fast,
            };
            let choice = query.select(&Vec::from_iter(order.iter().map(to_entry)));

            let actual = attempts.acquire_if(now, |node| passes_filter(node));
            if tried_nodes.is_empty() && !has_filter && !has_warm_up {
                assert_eq!(actual.map(|node| node.id()), explained_id);
            }
            let actual = actual
                .map(|actual| *order.iter().find(|node| node.name() == actual.name()).unwrap());
            assert_eq!(actual.err(), choice.as_ref().err().copied());
            let (Ok(node), Ok(choice)) = (actual, choice) else { return };
            let name = node.name();
            let is_last_resort = choice.is_last_resort;
            if node != choice.node {
                // Only a warm-up can differ from the model, and only by skipping nodes that are
                // warming up.
                let index = choice.alternatives.iter().position(|&other| other == node).unwrap();
                let may_be_warming = |node: &&Node| self.states[node.name()].may_be_warming;
                assert!(has_warm_up, "{name}, not {}", choice.node.name());
                match candidate_count {
                    1 => assert!(choice.alternatives[..index].iter().all(may_be_warming)),
                    _ => assert!(choice.alternatives.iter().any(may_be_warming)),
                }
            }

            if let Some(peer) = attempts.peer() {
                assert_ne!(peer.name(), name);
                assert!(need.is_met_by(peer));
                assert!(!self.states[peer.name()].is_ejected());
                assert!(tried_nodes.iter().all(|other| other.name() != peer.name()));
            }
            let is_peer = |peer: &&&Node| {
                peer.name() != name && !peer.is_drained() && !self.states[peer.name()].is_drained
            };
            let peers: Vec<_> = eligible_nodes
                .iter()
                .filter(is_peer)
                .map(|peer| self.states[peer.name()].clone())
                .collect();
            let state = self.states.get_mut(name).unwrap();
            let mut attempt = state.start_attempt(is_last_resort, self.now);
            if let Some(outcome) = outcome {
                state.record_outcome(&mut attempt, outcome, key.0, &peers, self.now);
                attempts.report_outcome(outcome, now);
            }
            if matches!(outcome, None | Some(Outcome::Success)) {
                let route_inputs = if has_tiers {
                    None
                } else {
                    Some(RouteInputs { expected: self.expected.clone(), key, need })
                };
                self.open_requests.push(OpenRequest {
                    attempts,
                    node: node.clone(),
                    attempt,
                    route_inputs,
                });
                return;
            }
            tried_nodes.push(node);
        }
    }
}
