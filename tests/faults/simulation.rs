//! Runs a scenario against a balancer.

use std::collections::BTreeMap;
use std::ops::Range;

use compact_ketama::{Kind, Needs, Percent, Ring, Route, Router};

use super::balancers::{Balancer, HealthChange};
use super::fleet::{Fault, NEVER, Reply, Request, Rng, RouterActivity, SECOND, Scenario, Time};

const CHURN_INTERVAL: Time = 5 * SECOND;

/// An attempt whose reply has not arrived yet.
pub struct PendingAttempt<B: Balancer> {
    pub request: Request,
    pub attempts: B::Attempts,
    pub node_index: usize,
    pub reply: Reply,
    /// Whether the attempt is counted in `loads`, which is false if the node was at capacity.
    pub uses_capacity: bool,
}

#[derive(Default)]
pub struct SimulationStats {
    pub request_count: u64,
    pub failed_request_count: u64,
    /// Requests that took longer than `3 * scenario.latency + SECOND`.
    pub slow_request_count: u64,
    pub failed_attempt_count: u64,
    /// Requests that were not first sent to their owner, though it had no fault.
    pub needless_failover_count: u64,
    /// Ejections of a node that had no fault.
    pub false_ejection_count: u64,
    /// The number of nodes that are ejected now.
    pub ejected_count: u64,
    /// The maximum of `ejected_count`.
    pub max_ejected_count: u64,
    /// The periods in which each node was ejected, keyed by the node's index.
    pub ejection_periods: BTreeMap<usize, Vec<Range<Time>>>,
}

pub struct Simulation<'a, B: Balancer> {
    pub scenario: &'a Scenario,
    pub balancer: B,
    /// Keyed by the time of the reply, and then by the request's number.
    pub pending_attempts: BTreeMap<(Time, u64), PendingAttempt<B>>,
    /// The number of requests in flight on each node.
    pub loads: Vec<u32>,
    pub stats: SimulationStats,
}

pub fn simulate<B: Balancer>(
    scenario: &Scenario,
    router_activity: RouterActivity,
    seed: u64,
) -> SimulationStats {
    assert!(
        scenario.burst_size == 1 || scenario.hot_key.share == 0.0,
        "{}: a hot key requires a burst_size of 1",
        scenario.name
    );
    let router =
        Router::new(Ring::new(Kind::V1, scenario.create_nodes(scenario.node_count)).unwrap());
    if router_activity == RouterActivity::Migrating {
        router.begin(crate::get_compact_kind(64), []).unwrap();
        router.set_percent(Percent::new(50.0).unwrap()).unwrap();
    }
    let needs = Needs::new((scenario.class_size > 0).then_some("rare"));
    let get_owner = |route: &Route<usize>| *route.owner().unwrap().payload();
    let mut rng = Rng(seed);
    let mut keys = std::iter::repeat_with(|| rng.next());
    let hot_key = keys.find(|&key| get_owner(&router.route_needing(key, &needs)) == 0).unwrap();

    let mut simulation = Simulation {
        scenario,
        balancer: B::new(&router, scenario),
        pending_attempts: BTreeMap::new(),
        // `RouterActivity::Churning` adds one node.
        loads: vec![0; scenario.node_count + 1],
        stats: SimulationStats::default(),
    };
    let mut now = 0;
    let mut has_extra_node = false;
    let mut key = 0;
    while now < scenario.duration {
        simulation.run_until(now);
        let is_odd_interval = now / CHURN_INTERVAL % 2 == 1;
        if router_activity == RouterActivity::Churning && has_extra_node != is_odd_interval {
            has_extra_node = !has_extra_node;
            let extra_node_count = if has_extra_node { 1 } else { 0 };
            router
                .set_nodes(scenario.create_nodes(scenario.node_count + extra_node_count))
                .unwrap();
        }
        let is_hot =
            rng.next_fraction() < scenario.hot_key.share && scenario.hot_key_period.contains(&now);
        if simulation.stats.request_count.is_multiple_of(scenario.burst_size) {
            key = if is_hot { hot_key } else { rng.next() };
        }
        let route = router.route_needing(key, &needs).detach();
        let owner = get_owner(&route);
        let attempts = simulation.balancer.start_request(route);
        let request = Request {
            number: simulation.stats.request_count,
            started_at: now,
            seed: rng.next(),
            is_hot,
            has_bad_url: rng.next_fraction() < scenario.bad_url_share,
            has_slow_url: rng.next_fraction() < scenario.slow_url_share,
            cached_on: (rng.next_fraction() < scenario.cached_share).then_some(owner),
            has_used_retry: false,
        };
        let has_skipped_owner = simulation.start_attempt(request, attempts, now) != Some(owner);
        if has_skipped_owner && scenario.find_symptom(owner, now).is_none() {
            simulation.stats.needless_failover_count += 1;
        }
        simulation.stats.request_count += 1;
        // Bursts arrive as a Poisson process, so their intervals are exponentially distributed.
        if simulation.stats.request_count.is_multiple_of(scenario.burst_size) {
            let multiplier = if scenario.surge.period.contains(&now) {
                scenario.surge.rate_multiplier
            } else {
                1
            };
            let mean_interval = (SECOND * scenario.burst_size) as f64
                / (scenario.requests_per_second * multiplier) as f64;
            now += rng.sample_exponential(mean_interval) as Time;
        }
    }
    simulation.run_until(NEVER);

    let snapshot = router.snapshot();
    for node in snapshot.rings().flat_map(|(_, ring)| ring.nodes()) {
        assert_eq!(node.in_flight(), 0, "{}: requests in flight on {}", scenario.name, node.name());
    }
    simulation.stats
}

impl<B: Balancer> Simulation<'_, B> {
    pub fn run_until(&mut self, end: Time) {
        while let Some(next) =
            self.pending_attempts.first_entry().filter(|next| next.key().0 <= end)
        {
            let ((now, _), attempt) = next.remove_entry();
            self.handle_reply(attempt, now);
            self.record_health_changes(now);
        }
    }

    /// Starts an attempt, and returns its node.
    pub fn start_attempt(
        &mut self,
        request: Request,
        mut attempts: B::Attempts,
        now: Time,
    ) -> Option<usize> {
        let Some(node_index) = self.balancer.acquire(&mut attempts, now) else {
            self.finish_request(&request, false, now);
            return None;
        };
        let Scenario { name, class_size, capacity, .. } = *self.scenario;
        assert!(
            class_size == 0 || node_index < class_size,
            "{name}: node {node_index} is not eligible"
        );
        let (reply, delay) =
            self.scenario.simulate_reply(&request, node_index, self.loads[node_index], now);
        let uses_capacity = self.loads[node_index] < capacity;
        if uses_capacity {
            self.loads[node_index] += 1;
        }
        let queue_key = (now + delay, request.number);
        self.pending_attempts.insert(
            queue_key,
            PendingAttempt { request, attempts, node_index, reply, uses_capacity },
        );
        Some(node_index)
    }

    pub fn handle_reply(&mut self, attempt: PendingAttempt<B>, now: Time) {
        let PendingAttempt { mut request, mut attempts, node_index, reply, uses_capacity } =
            attempt;
        if uses_capacity {
            self.loads[node_index] -= 1;
        }
        self.balancer.report_reply(&mut attempts, reply, now);
        if reply != Reply::Success {
            self.stats.failed_attempt_count += 1;
        }
        let has_retry_left = self.scenario.retries_failures && !request.has_used_retry;
        let should_retry = match reply {
            Reply::Success => false,
            Reply::Refused => self.scenario.retries_connect_failures,
            Reply::Timeout => has_retry_left,
            Reply::Error => has_retry_left && self.balancer.has_alternative(&attempts, now),
        };
        if should_retry {
            request.has_used_retry |= reply != Reply::Refused;
            self.start_attempt(request, attempts, now);
        } else {
            self.finish_request(&request, reply == Reply::Success, now);
        }
    }

    pub fn finish_request(&mut self, request: &Request, is_success: bool, now: Time) {
        if !is_success {
            self.stats.failed_request_count += 1;
        }
        if now - request.started_at > 3 * self.scenario.latency + SECOND {
            self.stats.slow_request_count += 1;
        }
    }

    pub fn record_health_changes(&mut self, now: Time) {
        let stats = &mut self.stats;
        for HealthChange { node_index, is_ejected } in self.balancer.take_health_changes(now) {
            let periods = stats.ejection_periods.entry(node_index).or_default();
            if let Some(period) = periods.last_mut().filter(|period| period.end == NEVER) {
                period.end = now;
                stats.ejected_count -= 1;
            }
            if is_ejected {
                periods.push(now..NEVER);
                stats.ejected_count += 1;
                stats.max_ejected_count = stats.max_ejected_count.max(stats.ejected_count);
                if self.scenario.find_symptom(node_index, now).is_none() {
                    stats.false_ejection_count += 1;
                }
            }
        }
    }
}

impl SimulationStats {
    /// Returns the number of failed requests plus the number of slow ones.
    pub fn count_degraded_requests(&self) -> u64 {
        self.failed_request_count + self.slow_request_count
    }

    /// Returns two sorted lists over all faulty nodes: the delays from a fault's start to the
    /// node's ejection, and from the fault's end to the node's return.
    pub fn compute_delays(&self, scenario: &Scenario) -> (Vec<Time>, Vec<Time>) {
        let mut ejection_delays = Vec::new();
        let mut return_delays = Vec::new();
        for Fault { nodes, period: fault_period, .. } in &scenario.faults {
            for node_index in nodes.clone() {
                let mut periods = self.ejection_periods.get(&node_index).into_iter().flatten();
                let first_ejection = periods.clone().find(|period| {
                    period.end > fault_period.start && period.start < fault_period.end
                });
                ejection_delays.push(
                    first_ejection
                        .map_or(NEVER, |period| period.start.saturating_sub(fault_period.start)),
                );
                if let Some(last_ejection) =
                    periods.find(|period| period.contains(&fault_period.end))
                {
                    return_delays.push(if last_ejection.end == NEVER {
                        NEVER
                    } else {
                        last_ejection.end - fault_period.end
                    });
                }
            }
        }
        ejection_delays.sort_unstable();
        return_delays.sort_unstable();
        (ejection_delays, return_delays)
    }
}
