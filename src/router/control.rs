//! An operator's settings for a router, as one value.

use std::collections::BTreeMap;

use super::dial::Dial;
use super::overrides::{NodeOverride, Sides, Stage};
use super::settings::Setting;
use super::side::{PerSide, Side};
use crate::node::{Node, Profile};
use crate::placement::kind::{DEFAULT_POINT_LIMIT, Scheme};
use crate::ring::change::{Change, Edit};

/// A router with no discovery never learns that a kept-out node is no longer listed. Once this many
/// unlisted nodes are kept out, their expiring overrides are dropped.
const MAX_UNLISTED_KEPT_OUT_COUNT: usize = 63;
/// Once this many unlisted nodes have expiring drains, those drains are dropped.
const MAX_UNLISTED_DRAIN_COUNT: usize = 1024;

/// All that an operator has decided: the ring's scheme, the migration and its dial, and the nodes
/// that are staged, added, kept out, reweighted or drained.
///
/// A router's rings depend only on this value and on the latest list from discovery. So save it
/// with [`export_control_state`](crate::Router::export_control_state), or build one, and give it to
/// every router with [`apply_control_state`](crate::Router::apply_control_state). It holds no
/// payloads.
///
/// ```
/// use compact_ketama::{Change, ControlState, Dial, Kind, Node, Percent, Ring, Router};
///
/// let state = ControlState::new(Kind::V1)
///     .with_changes([Change::drain("a")])
///     .with_migration(Kind::Rendezvous, Dial::new(Percent::new(10.0)?), [Change::remove("b")]);
///
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?);
/// router.apply_control_state(state.clone())?;
/// assert_eq!(router.snapshot().migration().unwrap().next.nodes().len(), 2);
/// assert_eq!(router.export_control_state(), state);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// With the `serde` feature it serializes. `docs/control.md` has the format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControlState {
    pub(crate) scheme: Scheme,
    pub(crate) point_limit: u32,
    pub(crate) migration: Option<(Scheme, Dial)>,
    pub(crate) overrides: Overrides,
}

pub(crate) type Overrides = BTreeMap<Box<str>, NodeOverride>;

impl ControlState {
    /// One ring of this scheme, with the nodes just as discovery lists them.
    pub fn new(scheme: impl Into<Scheme>) -> Self {
        Self {
            scheme: scheme.into(),
            point_limit: DEFAULT_POINT_LIMIT,
            migration: None,
            overrides: Overrides::new(),
        }
    }

    /// As [`Ring::with_point_limit`](crate::Ring::with_point_limit).
    #[must_use]
    pub fn with_point_limit(self, point_limit: u32) -> Self {
        Self { point_limit, ..self }
    }

    /// Makes these changes in both rings, whatever discovery lists. A change to a node that is not
    /// listed waits until it is.
    #[must_use]
    pub fn with_changes(mut self, changes: impl IntoIterator<Item = Change>) -> Self {
        for change in changes {
            self.insert_change(change, Side::Current);
        }
        self
    }

    /// Migrates to a ring of `scheme` that has the `staged` changes, in place of any other
    /// migration.
    #[must_use]
    pub fn with_migration(
        mut self,
        scheme: impl Into<Scheme>,
        dial: Dial,
        staged: impl IntoIterator<Item = Change>,
    ) -> Self {
        self.migration = Some((scheme.into(), dial));
        self.overrides.retain(|_, entry| entry.stage != Some(Stage::Joining));
        for entry in self.overrides.values_mut() {
            entry.stage = None;
            entry.staged_settings.clear();
        }
        for change in staged {
            self.insert_change(change, Side::Next);
        }
        self.overrides.retain(|_, entry| !entry.is_empty());
        self
    }

    /// The current ring's scheme.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The next ring's scheme and the dial, if a migration is under way.
    pub fn migration(&self) -> Option<(Scheme, &Dial)> {
        self.migration.as_ref().map(|(scheme, dial)| (*scheme, dial))
    }

    /// The dial, to edit, if a migration is under way.
    pub fn dial_mut(&mut self) -> Option<&mut Dial> {
        self.migration.as_mut().map(|(_, dial)| dial)
    }

    /// Records a change for both rings if `side` is `Current`, and otherwise for the next only.
    fn insert_change(&mut self, Change { name, edit }: Change, side: Side) {
        let entry = self.overrides.entry(name.as_str().into()).or_default();
        entry.expires = false;
        entry.overruled.clear();
        let is_staged = side == Side::Next;
        let new_settings = match edit {
            Edit::Add(node) => {
                *entry = NodeOverride {
                    is_added: true,
                    settings: Setting::list_differences(&node.profile, &Node::new(name).profile),
                    stage: is_staged.then_some(Stage::Joining),
                    ..NodeOverride::default()
                };
                return;
            }
            Edit::Remove if is_staged => {
                entry.stage = Some(Stage::Leaving);
                return;
            }
            Edit::Remove => {
                *entry = NodeOverride { is_kept_out: true, ..NodeOverride::default() };
                return;
            }
            Edit::Replace(node) => Setting::list_all(&node.profile).to_vec(),
            Edit::Drain(is_drained) => vec![Setting::Drained(is_drained)],
            Edit::Reweight(weight) => vec![Setting::Weight(weight)],
            Edit::Relabel(names) => vec![Setting::Capabilities(names)],
        };
        let settings = if is_staged { &mut entry.staged_settings } else { &mut entry.settings };
        settings.retain(|old| !new_settings.iter().any(|new| new.is_same_field(old)));
        settings.extend(new_settings);
        settings.sort();
    }

    /// Returns the nodes of each ring. No other function decides a ring's membership.
    pub(super) fn resolve<'a>(
        &self,
        listed: impl Iterator<Item = &'a Profile>,
    ) -> PerSide<Vec<Profile>> {
        let mut unlisted_overrides: BTreeMap<_, _> =
            self.overrides.iter().map(|(name, entry)| (&**name, entry)).collect();
        let mut rings = PerSide::<Vec<Profile>>::default();
        let mut insert = |sides: Sides| {
            rings.current.extend(sides.current);
            rings.next.extend(sides.next);
        };
        for node in listed {
            insert(match unlisted_overrides.remove(node.name()) {
                Some(entry) => entry.resolve(node.name(), Some(node)),
                None => Sides {
                    current: Some(node.clone()),
                    next: self.migration.is_some().then(|| node.clone()),
                },
            });
        }
        for (name, entry) in unlisted_overrides {
            insert(entry.resolve(name, None));
        }
        if self.migration.is_none() {
            rings.next.clear();
        }
        rings
    }

    /// Overrides node `name` so that its `listed` profile resolves to `sides`, until discovery
    /// lists the same settings.
    pub(super) fn set_node(&mut self, name: &str, listed: Option<&Profile>, sides: &Sides) {
        let old_override = self.overrides.remove(name);
        let old_override =
            old_override.unwrap_or(NodeOverride { expires: true, ..NodeOverride::default() });
        let new_override = old_override.with_sides(listed, sides, None);
        if !new_override.is_empty() {
            self.overrides.insert(name.into(), new_override);
        }
    }

    /// Ends the migration with the ring of `kept_side`. Returns the names of the staged nodes.
    pub(super) fn end_migration<'a>(
        &mut self,
        kept_side: Side,
        find_listed: impl Fn(&str) -> Option<&'a Profile>,
    ) -> Vec<Box<str>> {
        if let Some((next_scheme, _)) = self.migration.take()
            && kept_side == Side::Next
        {
            self.scheme = next_scheme;
        }
        self.limit_overrides(MAX_UNLISTED_KEPT_OUT_COUNT, |name, entry| {
            entry.is_kept_out && find_listed(name).is_none()
        });

        let mut staged_names = Vec::new();
        for (name, entry) in self.overrides.iter_mut().filter(|(_, entry)| entry.is_staged()) {
            let listed = find_listed(name);
            let Sides { current, next } = entry.resolve(name, listed);
            let (kept_profile, abandoned_profile) =
                if kept_side == Side::Next { (next, current) } else { (current, next) };
            *entry = if listed.is_none() && !entry.is_added {
                entry.retain_drain()
            } else {
                let sides = Sides { current: kept_profile.clone(), next: kept_profile };
                entry.with_sides(listed, &sides, abandoned_profile.as_ref())
            };
            staged_names.push(name.clone());
        }
        self.overrides.retain(|_, entry| !entry.is_empty());
        staged_names
    }

    /// Drops the overrides that a new list has made redundant. The list resolves to the same nodes
    /// with or without them.
    pub(super) fn expire_overrides<'a>(
        &mut self,
        find_listed: impl Fn(&str) -> Option<&'a Profile>,
    ) {
        for (name, entry) in self.overrides.iter_mut().filter(|(_, entry)| entry.expires) {
            *entry = entry.expire(name, find_listed(name));
        }
        self.overrides.retain(|_, entry| !entry.is_empty());
        self.limit_overrides(MAX_UNLISTED_DRAIN_COUNT, |name, entry| {
            !entry.is_added && !entry.is_staged() && find_listed(name).is_none()
        });
    }

    /// Drops all the expiring overrides that are unused, if there are `limit` or more.
    fn limit_overrides(&mut self, limit: usize, is_unused: impl Fn(&str, &NodeOverride) -> bool) {
        let may_drop = |name: &str, entry: &NodeOverride| entry.expires && is_unused(name, entry);
        if self.overrides.iter().filter(|(name, entry)| may_drop(name, entry)).count() >= limit {
            self.overrides.retain(|name, entry| !may_drop(name, entry));
        }
    }
}
