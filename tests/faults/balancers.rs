//! The two balancers that are compared: the router, and a model of Envoy's outlier detection.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use compact_ketama::{Attempts, Health, Outcome, Policy, Route, Router};

use super::fleet::{Reply, SECOND, Scenario, Time};

// The defaults of Envoy's outlier detection.
const CONSECUTIVE_FAILURE_THRESHOLD: u32 = 5;
const BASE_EJECTION_TIME: Time = 30 * SECOND;
const MAX_EJECTION_TIME: Time = 300 * SECOND;
const CHECK_INTERVAL: Time = 10 * SECOND;

pub struct HealthChange {
    pub node_index: usize,
    pub is_ejected: bool,
}

pub trait Balancer {
    /// The state of one request, over all of its attempts.
    type Attempts;

    fn new(router: &Router<usize>, scenario: &Scenario) -> Self;
    fn start_request(&self, route: Route<usize>) -> Self::Attempts;
    fn acquire(&mut self, attempts: &mut Self::Attempts, now: Time) -> Option<usize>;
    fn has_alternative(&self, attempts: &Self::Attempts, now: Time) -> bool;
    fn report_reply(&mut self, attempts: &mut Self::Attempts, reply: Reply, now: Time);
    /// Takes the ejections and returns since the last call.
    fn take_health_changes(&mut self, now: Time) -> Vec<HealthChange>;
}

pub struct Ketama {
    pub policy: Policy,
    pub changes: Receiver<HealthChange>,
}

impl Balancer for Ketama {
    type Attempts = Attempts<Route<usize>>;

    fn new(router: &Router<usize>, scenario: &Scenario) -> Self {
        let (sender, changes) = channel();
        router.snapshot().current().on_health_change(move |name, health| {
            let node_index = name.trim_start_matches("cache-").parse().unwrap();
            sender
                .send(HealthChange { node_index, is_ejected: health == Health::Ejected })
                .unwrap();
        });
        let mut policy = scenario.policy;
        if let Some(timeout) = scenario.unresponsive_timeout {
            policy = policy.with_unresponsive_timeout(Duration::from_micros(timeout)).unwrap();
        }
        Self { policy, changes }
    }

    fn start_request(&self, route: Route<usize>) -> Self::Attempts {
        route.attempts(self.policy)
    }

    fn acquire(&mut self, attempts: &mut Self::Attempts, now: Time) -> Option<usize> {
        attempts.acquire(Duration::from_micros(now)).ok().map(|node| *node.payload())
    }

    fn has_alternative(&self, attempts: &Self::Attempts, now: Time) -> bool {
        attempts.has_alternative(Duration::from_micros(now))
    }

    fn report_reply(&mut self, attempts: &mut Self::Attempts, reply: Reply, now: Time) {
        let outcome = match reply {
            Reply::Success => Outcome::Success,
            Reply::Refused => Outcome::ConnectFailure,
            Reply::Error | Reply::Timeout => Outcome::Failure,
        };
        attempts.report_outcome(outcome, Duration::from_micros(now));
    }

    fn take_health_changes(&mut self, _: Time) -> Vec<HealthChange> {
        self.changes.try_iter().collect()
    }
}

/// One node's state under Envoy's outlier detection. Five consecutive failures eject the node, for
/// 30 s times its number of recent ejections, up to 300 s.
#[derive(Clone, Default)]
struct OutlierDetector {
    consecutive_failure_count: u32,
    ejection_count: u64,
    ejected_until: Option<Time>,
}

impl OutlierDetector {
    fn is_ejected(&self) -> bool {
        self.ejected_until.is_some()
    }

    fn record_result(&mut self, is_success: bool, may_eject: bool, now: Time) {
        if is_success || self.is_ejected() {
            self.consecutive_failure_count = 0;
            return;
        }
        self.consecutive_failure_count += 1;
        if self.consecutive_failure_count == CONSECUTIVE_FAILURE_THRESHOLD {
            self.consecutive_failure_count = 0;
            if may_eject {
                self.ejection_count =
                    (self.ejection_count + 1).min(MAX_EJECTION_TIME / BASE_EJECTION_TIME);
                self.ejected_until = Some(now + BASE_EJECTION_TIME * self.ejection_count);
            }
        }
    }

    /// Ends an expired ejection, or lowers a healthy node's `ejection_count`.
    fn run_interval_check(&mut self, now: Time) {
        match self.ejected_until {
            Some(until) if now >= until => self.ejected_until = None,
            Some(_) => {}
            None => self.ejection_count = self.ejection_count.saturating_sub(1),
        }
    }
}

/// Takes the order of nodes from the router, and their health from Envoy's rules. It ignores
/// health while over half of the eligible nodes are ejected, as Envoy's panic mode does.
pub struct Envoy {
    detectors: Vec<OutlierDetector>,
    pub eligible_count: usize,
    pub ejected_count: usize,
    pub checked_at: Time,
    pub changes: Vec<HealthChange>,
}

pub struct EnvoyAttempts {
    route: Route<usize>,
    tried_nodes: Vec<usize>,
}

impl Envoy {
    fn find_next_node(
        &self,
        EnvoyAttempts { route, tried_nodes }: &EnvoyAttempts,
    ) -> Option<usize> {
        let is_panic_mode = 2 * self.ejected_count > self.eligible_count;
        let mut order = route.walk().map(|node| *node.payload());
        order.find(|node| {
            !tried_nodes.contains(node) && (is_panic_mode || !self.detectors[*node].is_ejected())
        })
    }

    /// Applies `update` to the detector of `node`, and records any change of health.
    fn update_detector(&mut self, node: usize, update: impl FnOnce(&mut OutlierDetector)) {
        let was_ejected = self.detectors[node].is_ejected();
        update(&mut self.detectors[node]);
        if self.detectors[node].is_ejected() != was_ejected {
            self.ejected_count =
                if was_ejected { self.ejected_count - 1 } else { self.ejected_count + 1 };
            self.changes.push(HealthChange { node_index: node, is_ejected: !was_ejected });
        }
    }
}

impl Balancer for Envoy {
    type Attempts = EnvoyAttempts;

    fn new(_: &Router<usize>, scenario: &Scenario) -> Self {
        let eligible_count =
            if scenario.class_size == 0 { scenario.node_count } else { scenario.class_size };
        // `RouterActivity::Churning` adds one node.
        let detectors = vec![OutlierDetector::default(); scenario.node_count + 1];
        Self { detectors, eligible_count, ejected_count: 0, checked_at: 0, changes: Vec::new() }
    }

    fn start_request(&self, route: Route<usize>) -> Self::Attempts {
        EnvoyAttempts { route, tried_nodes: Vec::new() }
    }

    fn acquire(&mut self, attempts: &mut Self::Attempts, _: Time) -> Option<usize> {
        let node = self.find_next_node(attempts)?;
        attempts.tried_nodes.push(node);
        Some(node)
    }

    fn has_alternative(&self, attempts: &Self::Attempts, _: Time) -> bool {
        self.find_next_node(attempts).is_some()
    }

    fn report_reply(&mut self, attempts: &mut Self::Attempts, reply: Reply, now: Time) {
        // At most a tenth of the nodes are ejected, but one always may be.
        let may_eject = self.ejected_count < (self.eligible_count / 10).max(1);
        let node = *attempts.tried_nodes.last().unwrap();
        self.update_detector(node, |detector| {
            detector.record_result(reply == Reply::Success, may_eject, now)
        });
    }

    fn take_health_changes(&mut self, now: Time) -> Vec<HealthChange> {
        if now - self.checked_at >= CHECK_INTERVAL {
            self.checked_at = now;
            for node in 0..self.detectors.len() {
                self.update_detector(node, |detector| detector.run_interval_check(now));
            }
        }
        std::mem::take(&mut self.changes)
    }
}
