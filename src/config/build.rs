//! Applies a [`Fleet`] to a router.

use std::collections::HashSet;
use std::{fmt::Display, str::FromStr};

use super::error::FleetError;
use super::fleet::{Fleet, MigrationSpec, NodeSpec};
use crate::error::BuildError;
use crate::node::{Node, normalize_label};
use crate::placement::kind::{DEFAULT_POINT_LIMIT, Kind, Scheme};
use crate::ring::Ring;
use crate::router::applied::Applied;
use crate::router::dial::{Dial, Sites};
use crate::router::overrides::{NodeOverride, Stage};
use crate::router::writer::{Revision, Writer, find_node_by_name};
use crate::router::{Router, control::ControlState, side::Side};

impl Fleet {
    /// Builds a router for the data centre `site`.
    ///
    /// Each node's payload is its `addr`, parsed: use `String`, `SocketAddr` or a type of your own.
    ///
    /// # Errors
    ///
    /// If the fleet is inconsistent, an `addr` does not parse, or a ring cannot be built.
    pub fn router<T>(&self, site: Option<&str>) -> Result<Router<T>, FleetError>
    where
        T: FromStr<Err: Display> + Clone,
    {
        let empty_ring = Ring::new(Kind::V1, []).expect("an empty ring is within every limit");
        let router = Router::with_site(empty_ring, site);
        self.apply(&router)?;
        Ok(router)
    }

    /// Updates a running router to this fleet in one atomic swap, and returns what changed.
    ///
    /// It does only the work needed. A file that changes nothing publishes nothing, a new
    /// percentage or label sorts nothing, a changed node is merged, and a finished migration keeps
    /// the ring that is built. A node keeps its payload for as long as it keeps its name and
    /// `addr`.
    ///
    /// The file is authoritative, so unlike [`Router::commit`] this will move any share of keys at
    /// once.
    ///
    /// # Errors
    ///
    /// As [`router`](Self::router). The router is left unchanged.
    pub fn apply<T>(&self, router: &Router<T>) -> Result<Applied, FleetError>
    where
        T: FromStr<Err: Display> + Clone,
    {
        self.apply_with(router, |spec, _| spec.addr().parse())
    }

    /// As [`apply`](Self::apply), for payloads that cannot be parsed from the address alone.
    ///
    /// `make_payload` is called only for a node with a new name or `addr`, and receives the
    /// previous payload of that name, if any. It must not modify the router. At startup, apply the
    /// first file to an empty router.
    ///
    /// ```
    /// use std::{convert::Infallible, sync::Arc};
    /// use compact_ketama::config::{Fleet, Format};
    /// use compact_ketama::{Kind, Ring, Router};
    ///
    /// struct Pool { addr: String, verifies_tls: bool }
    ///
    /// let router = Router::new(Ring::new(Kind::V1, [])?);
    /// let fleet = Fleet::parse("nodes = [{ addr = '10.0.0.1:443' }]", Format::Toml)?;
    /// fleet.apply_with(&router, |spec, _old| {
    ///     Ok::<_, Infallible>(Arc::new(Pool { addr: spec.addr().into(), verifies_tls: true }))
    /// })?;
    /// assert!(router.route("/logo.png").owner().unwrap().payload().verifies_tls);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`apply`](Self::apply), and if `make_payload` fails.
    pub fn apply_with<T: Clone, E: Display>(
        &self,
        router: &Router<T>,
        mut make_payload: impl FnMut(&NodeSpec, Option<&T>) -> Result<T, E>,
    ) -> Result<Applied, FleetError> {
        let writer = Writer::lock(router);
        let serving = writer.index_serving_nodes();
        let (nodes, state) =
            self.to_router_inputs(|spec, node| match find_node_by_name(&serving, &node.profile) {
                Some(old) if old.addr() == node.addr() => Ok(old.payload().clone()),
                old => make_payload(spec, old.map(Node::payload)),
            })?;
        let listing = nodes.into_iter().map(|node| node.map_payload(Some)).collect();
        writer.apply(Revision::new(listing, state), |_| None).map_err(to_fleet_error)
    }

    /// The nodes, without building a ring of them: enough for a [`Plan`](crate::analysis::Plan).
    /// For [`Side::Next`] and no migration, they are the current ring's.
    ///
    /// # Errors
    ///
    /// If the fleet is inconsistent, or an `addr` does not parse.
    pub fn nodes_of<T>(&self, side: Side) -> Result<Vec<Node<T>>, FleetError>
    where
        T: FromStr<Err: Display> + Clone,
    {
        let (nodes, _) = self.to_router_inputs(|spec, _| spec.addr().parse())?;
        let excluded_stage = if side == Side::Next { Stage::Leaving } else { Stage::Joining };
        let nodes_on_side = nodes
            .into_iter()
            .zip(&self.nodes)
            .filter(|(_, spec)| spec.stage != Some(excluded_stage));
        Ok(nodes_on_side.map(|(node, _)| node).collect())
    }

    fn get_next_scheme(&self) -> Option<Scheme> {
        self.migration.as_ref().map(|migration| migration.to.unwrap_or(self.ring))
    }

    /// Converts the fleet to a router's two inputs: a list of nodes, and a control state.
    fn to_router_inputs<T, E: Display>(
        &self,
        mut make_payload: impl FnMut(&NodeSpec, &Node) -> Result<T, E>,
    ) -> Result<(Vec<Node<T>>, ControlState), FleetError> {
        let point_limit = self.point_limit.unwrap_or(DEFAULT_POINT_LIMIT);
        let mut state = ControlState::new(self.ring).with_point_limit(point_limit);
        let mut names = HashSet::new();
        let mut nodes = Vec::with_capacity(self.nodes.len());
        for (index, spec) in self.nodes.iter().enumerate() {
            let to_error = |reason: String| FleetError::new(format!("nodes[{index}]: {reason}"));
            let node = self.build_node(spec).map_err(to_error)?;
            let name = node.name().to_owned();
            let payload = make_payload(spec, &node).map_err(|error| {
                to_error(format!("node {name:?}: addr {:?}: {error}", spec.addr()))
            })?;
            if let Some(node) = names.replace(name) {
                return Err(to_error(BuildError::DuplicateName { node }.to_string()));
            }
            if spec.stage.is_some() {
                let entry =
                    NodeOverride { stage: spec.stage, expires: true, ..NodeOverride::default() };
                state.overrides.insert(node.name().into(), entry);
            }
            nodes.push(node.with_payload(payload));
        }

        self.check_rings_have_nodes()
            .map_err(|cause| FleetError::new(format!("nodes: {cause}")))?;
        let dial = self.migration.as_ref().map(MigrationSpec::to_dial).transpose()?;
        state.migration = self.get_next_scheme().zip(dial);
        Ok((nodes, state))
    }

    fn check_rings_have_nodes(&self) -> Result<(), &'static str> {
        let all_have_stage = |stage| self.nodes.iter().all(|spec| spec.stage == Some(stage));
        if self.nodes.is_empty() {
            Err("there are no nodes")
        } else if all_have_stage(Stage::Joining) {
            Err("every node is joining, so the current ring has no nodes")
        } else if all_have_stage(Stage::Leaving) {
            Err("every node is leaving, so the next ring has no nodes")
        } else {
            Ok(())
        }
    }

    /// Converts `spec` to a node, and checks it against the rest of the fleet.
    fn build_node(&self, spec: &NodeSpec) -> Result<Node, String> {
        let node = spec.node().ok_or("a node needs a `name` or an `addr`")?;
        node.profile.check().map_err(|error| error.to_string())?;
        let name = node.name();
        if spec.stage.is_some() && self.migration.is_none() {
            return Err(format!("node {name:?} has a `stage`, but there is no migration"));
        }
        let current_scheme = (spec.stage != Some(Stage::Joining)).then_some(self.ring);
        let next_scheme = self.get_next_scheme().filter(|_| spec.stage != Some(Stage::Leaving));
        let has_partitions = current_scheme
            .into_iter()
            .chain(next_scheme)
            .any(|scheme| scheme.kind.partitions().is_some());
        if !spec.pins.is_empty() && !has_partitions {
            return Err(format!("node {name:?} has `pins`, but is in no ring of partitions"));
        }
        Ok(node)
    }
}

fn to_fleet_error((side, error): (Side, BuildError)) -> FleetError {
    let table = if side == Side::Current { "ring" } else { "migration.to" };
    FleetError::new(format!("{table}: {error}"))
}

impl MigrationSpec {
    pub(super) fn to_dial(&self) -> Result<Dial, FleetError> {
        let mut seen_sites = HashSet::new();
        let mut dial = Dial::default();
        dial.percent = self.percent;
        dial.sites = self.sites.as_ref().map_or(Sites::EVERYWHERE, Sites::only);
        for (site, &percent) in &self.site_percent {
            let to_error =
                |reason| FleetError::new(format!("migration.site_percent: site {site:?} {reason}"));
            if !dial.sites.includes(Some(site)) {
                return Err(to_error("is not in `sites`; list it there too, or remove it here"));
            }
            if !seen_sites.insert(normalize_label(site)) {
                return Err(to_error("is there twice, as letter case is ignored"));
            }
            dial.set_site_percent(site, Some(percent));
        }
        Ok(dial)
    }
}

impl NodeSpec {
    /// Where to connect: `addr`, or else `name`.
    pub fn addr(&self) -> &str {
        self.addr.as_deref().or(self.name.as_deref()).unwrap_or_default()
    }

    /// The node that this spec describes, with no payload; `None` without a `name` or an `addr`.
    pub fn node(&self) -> Option<Node> {
        let mut node = match (&self.name, &self.addr) {
            (Some(name), _) => Node::new(name),
            (None, addr) => {
                let addr = addr.as_ref()?;
                addr.parse().map_or_else(|_| Node::from_name(addr.clone(), true), Node::from_addr)
            }
        };
        if node.name() != self.addr() {
            node = node.with_addr(self.addr());
        }
        node.profile.edit_details(|details| {
            details.capabilities = crate::node::normalize_labels(&self.capabilities);
            details.zone = self.zone.as_ref().map(normalize_label);
            details.host = self.host.as_ref().map(normalize_label);
        });
        let node = node.with_weight(self.weight.unwrap_or(1)).with_drained(self.drained);
        let node = node.with_max_in_flight(self.max_in_flight.map_or(u32::MAX, u32::from));
        Some(node.with_pins(self.pins.iter().copied()))
    }
}
