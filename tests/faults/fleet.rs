//! A simulated fleet, its traffic and its faults.

use std::ops::Range;

use compact_ketama::{Node, Policy};

/// Simulated time, in microseconds.
pub type Time = u64;
pub const MILLISECOND: Time = 1000;
pub const SECOND: Time = 1000 * MILLISECOND;
pub const NEVER: Time = Time::MAX;
/// A period, in seconds, that is longer than any scenario.
pub const WHOLE_RUN: Range<u64> = 0..1_000_000;

/// How the router is reconfigured during a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterActivity {
    Steady,
    /// Half of the keys are on another ring.
    Migrating,
    /// Discovery adds or removes an extra node every five seconds.
    Churning,
}

/// How a faulty node behaves. Each `f64` is the share of its requests that are affected.
#[derive(Clone, Copy)]
pub enum Symptom {
    Refuses,
    Hangs(f64),
    Fails(f64),
    Slow(Time),
}

/// How nodes respond to the hot key, which node 0 owns.
#[derive(Clone, Copy, PartialEq)]
pub enum HotKeyBehavior {
    Succeeds,
    Fails,
    FailsOnOwner,
}

pub struct Fault {
    pub nodes: Range<usize>,
    pub period: Range<Time>,
    pub symptom: Symptom,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reply {
    Success,
    Refused,
    Error,
    Timeout,
}

pub struct Scenario {
    pub name: &'static str,
    pub node_count: usize,
    /// If not 0, every request needs a capability that only this many nodes have.
    pub class_size: usize,
    pub requests_per_second: u64,
    pub duration: Time,
    /// How long the balancer waits for a node that hangs.
    pub timeout: Time,
    /// A healthy node responds in one to three times `latency`.
    pub latency: Time,
    /// The number of requests that arrive together, with one key.
    pub burst_size: u64,
    pub unresponsive_timeout: Option<Time>,
    /// A node responds with 503 while it has this many requests in flight.
    pub capacity: u32,
    pub policy: Policy,
    pub is_bounded: bool,
    /// Whether a request is retried once after a 5xx or a timeout.
    pub retries_failures: bool,
    pub retries_connect_failures: bool,
    pub faults: Vec<Fault>,
    pub origin_outage: OriginOutage,
    /// The share of requests that fail on every node.
    pub bad_url_share: f64,
    /// The share of requests that take five seconds longer on every node.
    pub slow_url_share: f64,
    /// The share of requests that their key's owner can serve without the origin.
    pub cached_share: f64,
    pub hot_key: HotKey,
    pub hot_key_period: Range<Time>,
    pub surge: Surge,
}

/// A failure of the origin server, which all nodes share.
pub struct OriginOutage {
    pub period: Range<Time>,
    /// The share of attempts that fail.
    pub failure_share: f64,
}

pub struct HotKey {
    /// The share of requests that use the key.
    pub share: f64,
    pub behavior: HotKeyBehavior,
}

/// A period with a higher request rate.
pub struct Surge {
    pub period: Range<Time>,
    pub rate_multiplier: u64,
}

impl Scenario {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            node_count: 10,
            class_size: 0,
            requests_per_second: 200,
            duration: 220 * SECOND,
            timeout: 10 * SECOND,
            latency: 10 * MILLISECOND,
            burst_size: 1,
            unresponsive_timeout: Some(2 * SECOND),
            capacity: u32::MAX,
            policy: Policy::default(),
            is_bounded: false,
            retries_failures: true,
            retries_connect_failures: true,
            faults: Vec::new(),
            origin_outage: OriginOutage { period: to_time_range(WHOLE_RUN), failure_share: 0.0 },
            bad_url_share: 0.0,
            slow_url_share: 0.0,
            cached_share: 0.0,
            hot_key: HotKey { share: 0.0, behavior: HotKeyBehavior::Succeeds },
            hot_key_period: to_time_range(WHOLE_RUN),
            surge: Surge { period: to_time_range(WHOLE_RUN), rate_multiplier: 1 },
        }
    }

    pub fn with_node_count(self, node_count: usize) -> Self {
        Self { node_count, ..self }
    }

    pub fn with_class_size(self, class_size: usize) -> Self {
        Self { class_size, ..self }
    }

    pub fn with_request_rate(self, requests_per_second: u64) -> Self {
        Self { requests_per_second, ..self }
    }

    pub fn with_duration(self, seconds: u64) -> Self {
        Self { duration: seconds * SECOND, ..self }
    }

    pub fn with_timeout(self, seconds: u64) -> Self {
        Self { timeout: seconds * SECOND, ..self }
    }

    pub fn with_capacity(self, capacity: u32) -> Self {
        Self { capacity, ..self }
    }

    pub fn with_bounded_load(self) -> Self {
        Self { policy: self.policy.with_load_factor(1.25).unwrap(), is_bounded: true, ..self }
    }

    pub fn without_retry(self) -> Self {
        Self { retries_failures: false, ..self }
    }

    pub fn without_any_retry(self) -> Self {
        Self { retries_connect_failures: false, ..self.without_retry() }
    }

    pub fn with_default_policy(self) -> Self {
        Self { unresponsive_timeout: None, ..self }
    }

    pub fn with_origin_outage(self, period: Range<u64>, failure_share: f64) -> Self {
        Self {
            origin_outage: OriginOutage { period: to_time_range(period), failure_share },
            ..self
        }
    }

    pub fn with_bad_url_share(self, bad_url_share: f64) -> Self {
        Self { bad_url_share, ..self }
    }

    pub fn with_slow_url_share(self, slow_url_share: f64) -> Self {
        Self { slow_url_share, ..self }
    }

    pub fn with_hot_key(self, share: f64, behavior: HotKeyBehavior) -> Self {
        Self { hot_key: HotKey { share, behavior }, ..self }
    }

    pub fn with_hot_key_period(self, period: Range<u64>) -> Self {
        Self { hot_key_period: to_time_range(period), ..self }
    }

    pub fn with_cached_share(self, cached_share: f64) -> Self {
        Self { cached_share, ..self }
    }

    pub fn with_surge(self, period: Range<u64>, rate_multiplier: u64) -> Self {
        Self { surge: Surge { period: to_time_range(period), rate_multiplier }, ..self }
    }

    pub fn with_fault(mut self, nodes: Range<usize>, period: Range<u64>, symptom: Symptom) -> Self {
        self.faults.push(Fault { nodes, period: to_time_range(period), symptom });
        self
    }

    pub fn find_symptom(&self, node: usize, now: Time) -> Option<Symptom> {
        let is_active = |fault: &&Fault| fault.nodes.contains(&node) && fault.period.contains(&now);
        self.faults.iter().find(is_active).map(|fault| fault.symptom)
    }

    /// The first `count` nodes. The payload of each is its index.
    pub fn create_nodes(&self, count: usize) -> impl Iterator<Item = Node<usize>> {
        (0..count).map(|index| {
            let capabilities = (index < self.class_size).then_some("rare");
            Node::new(format!("cache-{index}")).with_capabilities(capabilities).with_payload(index)
        })
    }

    /// Returns the reply of `node`, which has `load` requests in flight, and its latency.
    pub fn simulate_reply(
        &self,
        request: &Request,
        node: usize,
        load: u32,
        now: Time,
    ) -> (Reply, Time) {
        let mut rng = Rng(request.seed ^ Rng(node as u64).next());
        let latency = self.latency + rng.next() % (2 * self.latency);
        let is_hot_key_failure = request.is_hot
            && match self.hot_key.behavior {
                HotKeyBehavior::Succeeds => false,
                HotKeyBehavior::Fails => true,
                HotKeyBehavior::FailsOnOwner => node == 0,
            };
        let is_origin_down = request.cached_on != Some(node)
            && self.origin_outage.period.contains(&now)
            && rng.next_fraction() < self.origin_outage.failure_share;
        let fault_draw = rng.next_fraction();
        match self.find_symptom(node, now) {
            Some(Symptom::Refuses) => (Reply::Refused, MILLISECOND),
            Some(Symptom::Hangs(share)) if fault_draw < share => (Reply::Timeout, self.timeout),
            Some(Symptom::Fails(share)) if fault_draw < share => (Reply::Error, latency),
            _ if load >= self.capacity => (Reply::Error, MILLISECOND),
            _ if is_hot_key_failure || is_origin_down || request.has_bad_url => {
                (Reply::Error, latency)
            }
            Some(Symptom::Slow(delay)) => (Reply::Success, latency + delay),
            _ if request.has_slow_url => (Reply::Success, latency + 5 * SECOND),
            _ => (Reply::Success, latency),
        }
    }
}

/// Converts a range of seconds to simulated time.
pub fn to_time_range(range: Range<u64>) -> Range<Time> {
    range.start * SECOND..range.end * SECOND
}

/// SplitMix64.
pub struct Rng(pub u64);

impl Rng {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        x ^ x >> 31
    }

    /// Returns a uniform value in [0, 1), from the 53 bits that an `f64` can hold.
    pub fn next_fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn sample_exponential(&mut self, mean: f64) -> f64 {
        -(1.0 - self.next_fraction()).ln() * mean
    }
}

pub struct Request {
    pub number: u64,
    pub started_at: Time,
    /// Combined with a node's index to seed the random draws for that node's reply.
    pub seed: u64,
    pub is_hot: bool,
    pub has_bad_url: bool,
    pub has_slow_url: bool,
    /// The node that can serve the request without the origin.
    pub cached_on: Option<usize>,
    /// Whether the one retry after a 5xx or a timeout has been used.
    pub has_used_retry: bool,
}
