//! A router's status as Prometheus metrics.

use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};

use super::status::RouterStatus;
use crate::health::events::Health;

impl RouterStatus {
    /// The status in Prometheus's text format, to append to a `/metrics` page. It needs the
    /// `prometheus` feature. `docs/observing.md` lists the metrics.
    ///
    /// ```
    /// use std::time::Duration;
    /// use compact_ketama::{Kind, Node, Policy, Ring, Router};
    ///
    /// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
    /// let page = router.get_status(Policy::default(), Duration::ZERO).to_prometheus();
    /// assert!(page.contains(r#"ketama_node_up{node="a"} 1"#));
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    pub fn to_prometheus(&self) -> String {
        self.encode_metrics().expect("the metrics' names are valid and distinct")
    }

    fn encode_metrics(&self) -> prometheus::Result<String> {
        let registry = Registry::new();
        let add_gauge = |name: &str, labels: &[&str], help: &str| {
            let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };

        let info = add_gauge("ketama_fleet_info", &["fingerprint"], "The fleet being served.")?;
        info.with_label_values(&[self.fingerprint.to_string()]).set(1.0);
        let percent =
            add_gauge("ketama_migration_percent", &[], "The share of keys on the next ring.")?;
        percent.with_label_values::<&str>(&[]).set(self.percent_here.into());

        let memory = add_gauge(
            "ketama_ring_memory_bytes",
            &["ring"],
            "The size of the rings that are alive.",
        )?;
        memory.with_label_values(&["retired"]).set(self.retired_memory_bytes as f64);
        let routes =
            IntCounterVec::new(Opts::new("ketama_routes_total", "Keys routed."), &["ring"])?;
        registry.register(Box::new(routes.clone()))?;
        for ring in &self.rings {
            memory.with_label_values(&[ring.side.as_str()]).set(ring.memory_bytes as f64);
            routes.with_label_values(&[ring.side.as_str()]).inc_by(ring.route_count);
        }

        let up_gauge =
            add_gauge("ketama_node_up", &["node"], "0 while a node is ejected or drained.")?;
        let in_flight_gauge =
            add_gauge("ketama_node_in_flight", &["node"], "A node's open requests.")?;
        let warmth_gauge =
            add_gauge("ketama_node_warmth", &["node"], "A node's warm-up, from 0 to 1.")?;
        let ejected_gauge =
            add_gauge("ketama_node_ejected", &["node", "cause"], "1 while a node is ejected.")?;
        // One name may have a different address in each ring. Iterate in reverse, so that the
        // current ring's node sets the gauges last.
        for node in self.nodes.iter().rev() {
            up_gauge.with_label_values(&[&node.name]).set((node.health == Health::Up).into());
            in_flight_gauge.with_label_values(&[&node.name]).add(node.in_flight.into());
            warmth_gauge.with_label_values(&[&node.name]).set(node.warmth);
            if let Some(ejection) = node.ejection {
                ejected_gauge.with_label_values(&[&node.name, ejection.cause.as_str()]).set(1.0);
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
