//! What a new list of nodes, or a new version of the fleet file, changed.

use std::collections::BTreeMap;
use std::fmt;

use super::rings::{Draft, Rings};
use super::side::{PerSide, Side};
use crate::error::BuildError;
use crate::node::Profile;
use crate::placement::any::BuildMethod;

/// The changes made by [`Router::set_nodes`](crate::Router::set_nodes), or by applying a control
/// state or a fleet file. It displays as one line for a log.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?);
/// let list = ["a", "b", "c", "d"].map(Node::new);
/// assert_eq!(router.set_nodes(list.clone())?.to_string(), "nodes added: 1 (tables merged)");
/// assert!(router.set_nodes(list)?.is_empty());
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// The names of the nodes that were in neither ring before.
    pub added: Vec<String>,
    /// The names of the nodes that are now in neither ring.
    pub removed: Vec<String>,
    /// The names of the nodes whose weight, address, payload, labels, pins, drain or stage changed.
    pub changed: Vec<String>,
    /// Whether a migration began or ended, or either ring's scheme or point limit changed.
    pub rings_changed: bool,
    /// Whether the dial changed.
    pub dial_changed: bool,
    /// The errors in entries of the list. Those entries were corrected or left out.
    pub faults: Vec<BuildError>,
    /// The most expensive kind of rebuild that either ring needed.
    pub(super) build_method: BuildMethod,
}

/// Maps a node's name to its profile on each [`Side`]. Without a migration, both sides are equal.
type ProfileIndex<'a> = BTreeMap<&'a str, PerSide<Option<&'a Profile>>>;

fn index_profiles<T>(rings: &Rings<T>) -> ProfileIndex<'_> {
    let mut profiles = ProfileIndex::new();
    for side in [Side::Current, Side::Next] {
        for member in rings.get_ring(side).nodes() {
            *profiles.entry(member.name()).or_default().get_mut(side) = Some(&member.profile);
        }
    }
    profiles
}

impl Applied {
    pub(super) fn unchanged() -> Self {
        Self {
            added: Vec::new(),
            removed: Vec::new(),
            changed: Vec::new(),
            rings_changed: false,
            dial_changed: false,
            faults: Vec::new(),
            build_method: BuildMethod::Reused,
        }
    }

    /// Returns the changes from `before` to `after`. The caller sets `build_method`, which is not
    /// known until the draft is built.
    pub(super) fn from_difference<T>(before: &Rings<T>, after: &Draft<T>) -> Self {
        let old_profiles = index_profiles(before);
        let mut new_profiles = ProfileIndex::new();
        let next_draft = after.next.as_ref().map_or(&after.current, |(next, _)| next);
        for (side, draft) in [(Side::Current, &after.current), (Side::Next, next_draft)] {
            for node in &draft.nodes {
                *new_profiles.entry(node.name()).or_default().get_mut(side) = Some(&node.profile);
            }
        }

        let subtract_names = |left: &ProfileIndex, right: &ProfileIndex| {
            let names = left.keys().filter(|name| !right.contains_key(*name));
            names.map(|&name| name.into()).collect()
        };
        let mut changed: Vec<String> = new_profiles
            .iter()
            .filter(|&(name, new)| old_profiles.get(name).is_some_and(|old| old != new))
            .map(|(&name, _)| name.into())
            .collect();
        changed.extend(
            after
                .replaced_names
                .iter()
                .filter(|name| new_profiles.contains_key(name.as_str()))
                .cloned(),
        );
        changed.sort_unstable();
        changed.dedup();

        let old_migration = before.migration.as_deref();
        let new_migration = after.next.as_ref();
        let old_schemes = (before.current.scheme(), old_migration.map(|old| old.next.scheme()));
        let new_schemes = (after.current.scheme, new_migration.map(|(next, _)| next.scheme));
        Self {
            added: subtract_names(&new_profiles, &old_profiles),
            removed: subtract_names(&old_profiles, &new_profiles),
            changed,
            rings_changed: old_schemes != new_schemes
                || before.current.point_limit != after.point_limit,
            dial_changed: old_migration.map(|old| &old.dial) != new_migration.map(|(_, dial)| dial),
            ..Self::unchanged()
        }
    }

    /// Whether nothing changed, so that no snapshot was published.
    pub fn is_empty(&self) -> bool {
        self.count_node_changes().iter().all(|&(count, _)| count == 0)
            && !self.rings_changed
            && !self.dial_changed
    }

    fn count_node_changes(&self) -> [(usize, &str); 3] {
        [
            (self.added.len(), "added"),
            (self.removed.len(), "removed"),
            (self.changed.len(), "changed"),
        ]
    }
}

impl fmt::Display for Applied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return write!(f, "no change");
        }
        let counts = self.count_node_changes().into_iter().filter(|&(count, _)| count > 0);
        let mut parts: Vec<_> =
            counts.map(|(count, action)| format!("nodes {action}: {count}")).collect();
        if self.rings_changed {
            parts.push("rings changed".into());
        }
        if self.dial_changed {
            parts.push("dial changed".into());
        }
        let build_method = match self.build_method {
            BuildMethod::Reused => "reused",
            BuildMethod::Merged => "merged",
            BuildMethod::Built => "built",
        };
        write!(f, "{} (tables {build_method})", parts.join(", "))
    }
}
