//! What an operator does to a router. Each step is an edit of its control state.

use std::any::Any;

use super::dial::{Dial, Percent, Sites};
use super::side::{PerSide, Side};
use super::writer::{Revision, Writer, index_nodes};
use super::{Router, applied::Applied, control::ControlState, error::MigrationError};
use crate::error::BuildError;
use crate::node::Node;
use crate::placement::kind::Scheme;
use crate::ring::change::{Change, ChangedNodes, apply_changes};

impl<T: Clone> Router<T> {
    /// Builds the next ring from the current nodes and `changes`. The migration starts at 0%,
    /// everywhere. The changes are said to be *staged*: they follow the dial.
    ///
    /// # Errors
    ///
    /// If a migration is under way, or the ring cannot be built.
    pub fn begin(
        &self,
        scheme: impl Into<Scheme>,
        changes: impl IntoIterator<Item = Change<T>>,
    ) -> Result<(), MigrationError> {
        let writer = Writer::lock(self);
        if writer.serving.migration().is_some() {
            return Err(MigrationError::AlreadyMigrating);
        }
        let current = writer.serving.current();
        let mut changed_nodes = apply_changes(&[current], changes)?;
        for (name, sides) in &mut changed_nodes {
            sides.insert(0, current.node(name).map(|member| member.node().clone()));
        }
        let mut state = writer.get_control_state();
        state.migration = Some((scheme.into(), Dial::default()));
        Ok(apply_changed_nodes(writer, state, changed_nodes)?)
    }

    /// Changes nodes at once, in both rings and in one swap. A new node joins both; any other
    /// change reaches the rings that have the node. No [list](Self::set_nodes) undoes it.
    ///
    /// # Errors
    ///
    /// As [`Ring::update`](crate::Ring::update).
    pub fn update(&self, changes: impl IntoIterator<Item = Change<T>>) -> Result<(), BuildError> {
        let writer = Writer::lock(self);
        let rings = [Side::Current, Side::Next].map(|side| writer.serving.rings.get_ring(side));
        let changed_nodes = apply_changes(&rings, changes)?;
        let state = writer.get_control_state();
        apply_changed_nodes(writer, state, changed_nodes)
    }

    /// Publishes all of a control state at once, with the latest list from discovery, and says what
    /// changed. A state that changes nothing publishes nothing. [`ControlState`] has an example.
    ///
    /// The state is the authority, so unlike [`commit`](Self::commit) this will move any share of
    /// keys at once. Payloads come from the serving nodes and from the list. Unless they are `()`,
    /// a node that is in neither is left out until it is listed, and named in [`Applied::faults`].
    ///
    /// # Errors
    ///
    /// If a ring cannot be built. The router is then unchanged.
    pub fn apply_control_state(&self, state: ControlState) -> Result<Applied, BuildError>
    where
        T: 'static,
    {
        self.apply_state(state, |_| (&() as &dyn Any).downcast_ref().cloned())
    }

    /// As [`apply_control_state`](Self::apply_control_state), but calls `make` for each node that
    /// has no payload yet. `make` must not change this router.
    ///
    /// ```
    /// use compact_ketama::{Change, ControlState, Kind, Node, Ring, Router};
    ///
    /// let router = Router::new(Ring::new(Kind::V1, [])?);
    /// let state = ControlState::new(Kind::V1).with_changes([Change::add(Node::new("a:80"))]);
    /// router.apply_control_state_with(state, |node| format!("http://{}", node.addr()))?;
    /// assert_eq!(router.route("/logo.png").owner().unwrap().payload(), "http://a:80");
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`apply_control_state`](Self::apply_control_state).
    pub fn apply_control_state_with(
        &self,
        state: ControlState,
        mut make: impl FnMut(&Node) -> T,
    ) -> Result<Applied, BuildError> {
        self.apply_state(state, |node| Some(make(node)))
    }

    fn apply_state(
        &self,
        state: ControlState,
        make_payload: impl FnMut(&Node) -> Option<T>,
    ) -> Result<Applied, BuildError> {
        let writer = Writer::lock(self);
        if state == writer.get_control_state() && !writer.inputs.lacks_payloads() {
            return Ok(Applied::unchanged());
        }
        let revision = Revision::new(writer.get_listing(), state);
        writer.apply(revision, make_payload).map_err(|(_, error)| error)
    }
}

/// Records `changed_nodes` as overrides in `state`, and publishes the result. Each entry holds the
/// new value of one node in each ring, indexed by [`Side`].
fn apply_changed_nodes<T: Clone>(
    writer: Writer<'_, T>,
    mut state: ControlState,
    changed_nodes: ChangedNodes<T>,
) -> Result<(), BuildError> {
    let mut listing = writer.get_listing();
    let listed_nodes = index_nodes(&listing);
    for (name, sides) in &changed_nodes {
        let profiles =
            PerSide::from_fn(|side| sides[side as usize].as_ref().map(|node| node.profile.clone()));
        state.set_node(name, listed_nodes.get(name.as_str()).map(|node| &node.profile), &profiles);
    }
    release_payloads(&mut listing, |name| changed_nodes.contains_key(name));
    let new_payloads = PerSide::from_fn(|side| {
        changed_nodes.values().filter_map(|sides| sides[side as usize].clone()).collect()
    });
    let revision = Revision { new_payloads, ..Revision::new(listing, state) };
    writer.apply(revision, |_| None).map(drop).map_err(|(_, error)| error)
}

/// Drops the listing's copy of each payload for which `is_released` is true. Only the rings then
/// own it, so a removed node's connections close.
fn release_payloads<T>(listing: &mut [Node<Option<T>>], is_released: impl Fn(&str) -> bool) {
    for node in listing.iter_mut().filter(|node| is_released(node.name())) {
        *node = Node::from_parts(node.profile.clone(), None);
    }
}

impl<T> Router<T> {
    /// All that an operator has decided, to save or to give to another router.
    pub fn export_control_state(&self) -> ControlState {
        Writer::lock(self).get_control_state()
    }

    /// Sets the whole dial in one step. Nothing is rebuilt.
    ///
    /// # Errors
    ///
    /// If no migration is under way.
    pub fn set_dial(&self, dial: Dial) -> Result<(), MigrationError> {
        self.edit_dial(|_| Ok(dial))
    }

    /// Sets the share of keys on the next ring. Nothing is rebuilt.
    ///
    /// # Errors
    ///
    /// If no migration is under way.
    pub fn set_percent(&self, percent: Percent) -> Result<(), MigrationError> {
        self.edit_dial(|mut dial| {
            dial.percent = percent;
            Ok(dial)
        })
    }

    /// Sets the sites that take part. Nothing is rebuilt.
    ///
    /// # Errors
    ///
    /// If no migration is under way.
    pub fn set_sites(&self, sites: Sites) -> Result<(), MigrationError> {
        self.edit_dial(|dial| Ok(dial.with_sites(sites)))
    }

    /// Gives a participating `site` its own percentage. `None` restores the common percentage.
    ///
    /// # Errors
    ///
    /// If no migration is under way, or the site is given a percentage and takes no part.
    pub fn set_site_percent(
        &self,
        site: &str,
        percent: Option<Percent>,
    ) -> Result<(), MigrationError> {
        self.edit_dial(|mut dial| {
            if let Some(percent) = percent {
                return dial.with_site_percent(site, percent).map_err(MigrationError::ExcludedSite);
            }
            dial.set_site_percent(site, None);
            Ok(dial)
        })
    }

    /// Publishes a new dial. The dial affects neither ring's nodes, so none is resolved again.
    fn edit_dial(
        &self,
        edit: impl FnOnce(Dial) -> Result<Dial, MigrationError>,
    ) -> Result<(), MigrationError> {
        let writer = Writer::lock(self);
        let mut rings = writer.serving.rings.clone();
        let migration = rings.migration.as_mut().ok_or(MigrationError::NotMigrating)?;
        migration.dial = edit(migration.dial.clone())?;
        writer.publish(rings);
        Ok(())
    }
}

impl<T: Clone> Router<T> {
    /// Ends the migration, and drops the next ring.
    ///
    /// To roll back with warm caches, set 0% first and leave it for a while: for as long as the
    /// next ring is there, keys that return can fill from it.
    ///
    /// # Errors
    ///
    /// If no migration is under way.
    pub fn roll_back(&self) -> Result<(), MigrationError> {
        self.end_migration(Side::Current)
    }

    /// Ends the migration, and makes the next ring the current one. No key moves.
    ///
    /// # Errors
    ///
    /// Unless all of this router's keys are on the next ring.
    pub fn commit(&self) -> Result<(), MigrationError> {
        self.end_migration(Side::Next)
    }

    fn end_migration(&self, kept_side: Side) -> Result<(), MigrationError> {
        let writer = Writer::lock(self);
        if writer.serving.migration().is_none() {
            return Err(MigrationError::NotMigrating);
        }
        let percent_here = writer.serving.percent_here();
        if kept_side == Side::Next && percent_here != Percent::FULL {
            return Err(MigrationError::Incomplete { percent_here });
        }
        let mut state = writer.get_control_state();
        let find_listed = |name: &str| writer.inputs.find_shadowed(name).map(|node| &node.profile);
        let staged_names = state.end_migration(kept_side, find_listed);
        let mut listing = writer.get_listing();
        release_payloads(&mut listing, |name| {
            staged_names.binary_search_by(|other| (**other).cmp(name)).is_ok()
        });
        let revision = Revision { kept_side, ..Revision::new(listing, state) };
        writer.apply(revision, |_| None).map_err(|(_, error)| error)?;
        Ok(())
    }
}
