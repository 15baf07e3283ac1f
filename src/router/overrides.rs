//! An operator's override of one node, and how it combines with the node's entry from discovery.

use super::settings::Setting;
use super::side::PerSide;
use crate::node::{Node, Profile};

/// Puts a node in only one ring of a migration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase", try_from = "String"))]
#[non_exhaustive]
pub enum Stage {
    /// Only in the next ring.
    Joining,
    /// Only in the current ring.
    Leaving,
}

/// An operator's settings for one node. Each list of settings is sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeOverride {
    /// The node is in neither ring, even if it is listed.
    pub(crate) is_kept_out: bool,
    /// The node is in service even if it is not listed. A list supplies only its address.
    pub(crate) is_added: bool,
    /// The settings that apply in both rings.
    pub(crate) settings: Vec<Setting>,
    /// The listed values that `settings` replace. If a field has values here, any other listed
    /// value of it takes precedence over the override.
    pub(crate) overruled: Vec<Setting>,
    pub(crate) stage: Option<Stage>,
    /// The settings that apply only in the next ring.
    pub(crate) staged_settings: Vec<Setting>,
    /// Whether the override ends once discovery lists the same settings. If false, no list
    /// changes the override.
    pub(crate) expires: bool,
}

/// A node's profile in each ring, or `None` in a ring that lacks the node. Without a migration, the
/// two are equal.
pub(crate) type Sides = PerSide<Option<Profile>>;

impl NodeOverride {
    /// Applies this override to the `listed` profile of node `name`, and returns its profile in
    /// each ring.
    pub(crate) fn resolve(&self, name: &str, listed: Option<&Profile>) -> Sides {
        let mut node = match listed {
            _ if self.is_kept_out => return Sides::default(),
            _ if self.is_added => Node::new(name).profile,
            Some(listed) => listed.clone(),
            None => return Sides::default(),
        };
        let listed_settings = listed.map(Setting::list_all);
        for setting in &self.settings {
            let mut overruled =
                self.overruled.iter().filter(|old| old.is_same_field(setting)).peekable();
            let is_listed =
                |old| listed_settings.as_ref().is_none_or(|listed| listed.contains(old));
            if overruled.peek().is_none() || overruled.any(is_listed) {
                setting.apply_to(&mut node);
            }
        }
        // The operator who added a node may not have known its address.
        if self.is_added
            && let Some(addr) = listed.and_then(Profile::given_addr)
        {
            node.set_addr(addr);
        }

        let mut next = node.clone();
        for setting in &self.staged_settings {
            setting.apply_to(&mut next);
        }
        match self.stage {
            None => Sides { current: Some(node), next: Some(next) },
            Some(Stage::Joining) => Sides { current: None, next: Some(next) },
            Some(Stage::Leaving) => Sides { current: Some(node), next: None },
        }
    }

    pub(crate) fn is_staged(&self) -> bool {
        self.stage.is_some() || !self.staged_settings.is_empty()
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.is_kept_out && !self.is_added && self.settings.is_empty() && !self.is_staged()
    }

    /// Returns the override under which `listed` resolves to `sides`. `abandoned` is the node's
    /// profile in a ring that was just dropped, which discovery may continue to list for a while.
    pub(crate) fn with_sides(
        &self,
        listed: Option<&Profile>,
        sides: &Sides,
        abandoned: Option<&Profile>,
    ) -> Self {
        let mut new_override = Self { expires: self.expires, ..Self::default() };
        let node = match sides {
            Sides { current: None, next: None } => {
                new_override.is_kept_out = listed.is_some() || abandoned.is_some();
                return new_override;
            }
            Sides { current: None, next: Some(next) } => {
                new_override.stage = Some(Stage::Joining);
                next
            }
            Sides { current: Some(current), next: None } => {
                new_override.stage = Some(Stage::Leaving);
                current
            }
            Sides { current: Some(current), next: Some(next) } => {
                new_override.staged_settings = Setting::list_differences(next, current);
                current
            }
        };

        // A staged join keeps its own description, unless it was staged by name alone.
        let is_described_join = new_override.stage == Some(Stage::Joining)
            && (self.is_added || self.stage != Some(Stage::Joining));
        let stays_added = self.is_added && !self.expires;
        match listed {
            Some(listed) if !is_described_join && !stays_added => {
                self.overrule_listing(&mut new_override, node, listed, abandoned);
            }
            _ => {
                new_override.is_added = true;
                new_override.settings =
                    Setting::list_differences(node, &Node::new(node.name()).profile);
            }
        }
        new_override
    }

    /// Gives `new_override` each of `node`'s settings that a list might otherwise change.
    fn overrule_listing(
        &self,
        new_override: &mut Self,
        node: &Profile,
        listed: &Profile,
        abandoned: Option<&Profile>,
    ) {
        let mut other_values = Setting::list_differences(listed, node);
        if self.expires {
            other_values.extend(new_override.staged_settings.iter().cloned());
            other_values
                .extend(abandoned.iter().flat_map(|old| Setting::list_differences(old, node)));
        }
        for setting in Setting::list_all(node) {
            let is_other_value =
                |other: &&Setting| other.is_same_field(&setting) && **other != setting;
            let mut overruled: Vec<_> = other_values.iter().filter(is_other_value).collect();
            let was_set = self.settings.contains(&setting);
            if overruled.is_empty() && was_set {
                overruled.extend(self.overruled.iter().filter(is_other_value));
            }
            if !overruled.is_empty() || (was_set && !self.expires) {
                if self.expires {
                    new_override.overruled.extend(overruled.into_iter().cloned());
                }
                new_override.settings.push(setting);
            }
        }
        new_override.overruled.sort();
        new_override.overruled.dedup();
    }

    /// Returns the part of an expiring override that a new list still needs. The node resolves as
    /// before.
    pub(crate) fn expire(&self, name: &str, listed: Option<&Profile>) -> Self {
        if listed.is_some() {
            // `listed` is the latest profile, so the earlier values in `overruled` are obsolete.
            let pruned_override = Self { overruled: Vec::new(), ..self.clone() };
            return pruned_override.with_sides(listed, &self.resolve(name, listed), None);
        }
        if self.is_added || self.is_staged() {
            return self.clone();
        }
        self.retain_drain()
    }

    /// Keeps only the drain of an unlisted node, so that the node is still drained if it returns.
    pub(crate) fn retain_drain(&self) -> Self {
        let mut remainder = Self { expires: self.expires, ..Self::default() };
        if self.settings.contains(&Setting::Drained(true)) {
            remainder.settings.push(Setting::Drained(true));
        }
        remainder
    }
}
