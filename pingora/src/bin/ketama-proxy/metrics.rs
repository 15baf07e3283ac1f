//! Prometheus metrics.

use compact_ketama::{HealthEvent, Member, RouterStatus, Side, Snapshot};
use http::StatusCode;
use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    Result, TextEncoder,
};

use crate::endpoint::{self, SharedEndpoint};
use crate::store::Position;

const ANSWER_SOURCES: [&str; 4] = ["hit", "fill", "origin", "error"];
const SIDES: [Side; 2] = [Side::Current, Side::Next];

pub struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    /// One counter for each status class, from 1xx to 5xx.
    responses: [IntCounter; 5],
    /// One counter for each entry of `ANSWER_SOURCES`.
    answers: [IntCounter; 4],
    pub purges_missed: IntCounterVec,
    pub latency: Histogram,
    ejections: IntCounterVec,
    pub failovers: IntCounterVec,
    pub unavailable: IntCounter,
    pub state_damaged: IntCounter,
    pub fleet_errors: IntCounter,
    pub fleet_stale: IntGauge,
}

fn register_metric<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: Result<M>,
) -> Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let register_counter =
            |name: &str, help: &str| register_metric(&registry, IntCounter::new(name, help));
        let register_counter_vec = |labels: &[&str], name: &str, help: &str| {
            register_metric(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let stale_gauge = IntGauge::new(
            "ketama_fleet_stale",
            "1 while the latest fleet is invalid or unreadable.",
        );
        let responses = register_counter_vec(
            &["class"],
            "ketama_responses_total",
            "Responses sent to clients.",
        )?;
        let answers = register_counter_vec(
            &["source"],
            "ketama_answers_total",
            "Where the caches got their answers.",
        )?;
        let latency =
            HistogramOpts::new("ketama_latency_seconds", "Time until the response header arrives.")
                .buckets(prometheus::exponential_buckets(0.00025, 4.0, 10)?);
        Ok(Self {
            responses: ["1xx", "2xx", "3xx", "4xx", "5xx"]
                .map(|class| responses.with_label_values(&[class])),
            answers: ANSWER_SOURCES.map(|source| answers.with_label_values(&[source])),
            latency: register_metric(&registry, Histogram::with_opts(latency))?,
            ejections: register_counter_vec(
                &["node"],
                "ketama_ejections_total",
                "Times that a node was ejected.",
            )?,
            requests: register_counter_vec(
                &["ring", "node"],
                "ketama_requests_total",
                "Attempts sent to a node.",
            )?,
            failovers: register_counter_vec(
                &["reason"],
                "ketama_failovers_total",
                "Attempts that were not a first try of the owner.",
            )?,
            purges_missed: register_counter_vec(
                &["node"],
                "ketama_purges_missed_total",
                "Purges that a node will never get. If nonzero, empty its cache.",
            )?,
            unavailable: register_counter(
                "ketama_unavailable_total",
                "Requests that ran out of nodes.",
            )?,
            state_damaged: register_counter(
                "ketama_state_damaged_total",
                "Times that a damaged state.sqlite was set aside.",
            )?,
            fleet_errors: register_counter(
                "ketama_fleet_errors_total",
                "Times that the fleet was refused or unreadable.",
            )?,
            fleet_stale: register_metric(&registry, stale_gauge)?,
            registry,
        })
    }

    /// Returns the request counters of `node`, indexed by `Side`. The first call registers them.
    pub fn get_request_counters<'a>(
        &self,
        node: &'a Member<SharedEndpoint>,
    ) -> &'a [IntCounter; 2] {
        let get_counter =
            |side: Side| self.requests.with_label_values(&[side.as_str(), node.name()]);
        node.payload().request_counters.get_or_init(|| SIDES.map(get_counter))
    }

    pub fn count_response(&self, status: StatusCode) {
        // A status code is from 100 to 999. Codes above 599 count as 5xx.
        let class_index = usize::from(status.as_u16() / 100 - 1).min(4);
        self.responses[class_index].inc();
    }

    pub fn count_answer(&self, source: &[u8]) {
        if let Some(index) = ANSWER_SOURCES.iter().position(|known| known.as_bytes() == source) {
            self.answers[index].inc();
        }
    }

    pub fn create_health_listener(&self) -> impl Fn(HealthEvent<'_>) + Send + Sync + 'static {
        let ejections = self.ejections.clone();
        move |HealthEvent { node, cause, .. }| match cause {
            Some(cause) => {
                log::warn!("node {node:?} is ejected: {}", cause.as_str());
                ejections.with_label_values(&[node]).inc();
            }
            None => log::info!("node {node:?} is back"),
        }
    }

    /// Removes the request and ejection series of the node `name`, if they exist.
    pub fn remove_node(&self, name: &str) {
        let _ = self.ejections.remove_label_values(&[name]);
        for side in SIDES {
            let _ = self.requests.remove_label_values(&[side.as_str(), name]);
        }
    }

    pub fn render(
        &self,
        status: &RouterStatus,
        snapshot: &Snapshot<SharedEndpoint>,
        last_purge_id: Position,
    ) -> Result<String> {
        let scrape_registry = Registry::new();
        let options = Opts::new("ketama_purges_pending", "The purges that a node has yet to get.");
        let pending_gauge = register_metric(&scrape_registry, GaugeVec::new(options, &["node"]))?;
        for node in endpoint::iter_nodes(snapshot) {
            let destination = node.payload().get_destination();
            let pending_count =
                destination.map_or(0, |destination| destination.count_pending(last_purge_id));
            pending_gauge.with_label_values(&[node.name()]).set(pending_count as f64);
        }
        let proxy_metrics = TextEncoder::new()
            .encode_to_string(&[self.registry.gather(), scrape_registry.gather()].concat())?;
        Ok(proxy_metrics + &status.to_prometheus())
    }
}
