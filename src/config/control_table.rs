//! The serialized form of a [`ControlState`].

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::fleet::MigrationSpec;
use crate::node::{normalize_label, normalize_labels, sorted_set};
use crate::placement::kind::{DEFAULT_POINT_LIMIT, Scheme};
use crate::router::control::ControlState;
use crate::router::dial::{Dial, Percent};
use crate::router::overrides::{NodeOverride, Stage};
use crate::router::settings::Setting;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StateTable {
    #[serde(deserialize_with = "deserialize_version")]
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    point_limit: Option<u32>,
    ring: Scheme,
    #[serde(skip_serializing_if = "Option::is_none")]
    migration: Option<MigrationSpec>,
    /// The percentages of sites that have left the migration. They apply again if the site rejoins.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    suspended_site_percent: BTreeMap<String, Percent>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    nodes: BTreeMap<Box<str>, OverrideTable>,
}

/// The serialized form of a [`NodeOverride`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OverrideTable {
    #[serde(skip_serializing_if = "is_default")]
    kept_out: bool,
    #[serde(skip_serializing_if = "is_default")]
    added: bool,
    #[serde(skip_serializing_if = "is_default")]
    stage: Option<Stage>,
    #[serde(skip_serializing_if = "is_default")]
    expires: bool,
    #[serde(skip_serializing_if = "is_default")]
    set: SettingsTable,
    #[serde(skip_serializing_if = "is_default")]
    staged: SettingsTable,
    #[serde(skip_serializing_if = "is_default")]
    overrules: Vec<SettingsTable>,
}

/// Defines `SettingsTable`, with an optional field for each [`Setting`] and the function that
/// normalizes its value.
macro_rules! define_settings_table {
    ($($field:ident: $value:ty => $variant:ident via $normalize:path,)*) => {
        #[derive(Default, PartialEq, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct SettingsTable {
            $(#[serde(skip_serializing_if = "Option::is_none")] $field: Option<$value>,)*
        }

        impl SettingsTable {
            fn from_settings(settings: &[Setting]) -> Self {
                let mut table = Self::default();
                for setting in settings.iter().cloned() {
                    match setting {
                        $(Setting::$variant(value) => table.$field = Some(value),)*
                    }
                }
                table
            }

            fn into_settings(self) -> Vec<Setting> {
                let settings = [$(self.$field.map($normalize).map(Setting::$variant),)*];
                settings.into_iter().flatten().collect()
            }
        }
    };
}

define_settings_table! {
    weight: u32 => Weight via std::convert::identity,
    max_in_flight: u32 => MaxInFlight via std::convert::identity,
    drained: bool => Drained via std::convert::identity,
    addr: Box<str> => Addr via std::convert::identity,
    named_for_addr: bool => NamedForAddr via std::convert::identity,
    capabilities: Box<[Box<str>]> => Capabilities via normalize_labels,
    zone: Box<str> => Zone via normalize_label,
    host: Box<str> => Host via normalize_label,
    pins: Box<[u32]> => Pins via sorted_set,
}

fn is_default<V: Default + PartialEq>(value: &V) -> bool {
    *value == V::default()
}

fn deserialize_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        FORMAT_VERSION => Ok(FORMAT_VERSION),
        version => {
            Err(D::Error::custom(format!("version must be {FORMAT_VERSION}, got {version}")))
        }
    }
}

impl OverrideTable {
    fn from_override(entry: &NodeOverride) -> Self {
        Self {
            kept_out: entry.is_kept_out,
            added: entry.is_added,
            stage: entry.stage,
            expires: entry.expires,
            set: SettingsTable::from_settings(&entry.settings),
            staged: SettingsTable::from_settings(&entry.staged_settings),
            overrules: entry.overruled.chunks(1).map(SettingsTable::from_settings).collect(),
        }
    }

    fn into_override(self) -> NodeOverride {
        let overruled_settings = self.overrules.into_iter().flat_map(SettingsTable::into_settings);
        NodeOverride {
            is_kept_out: self.kept_out,
            is_added: self.added,
            settings: self.set.into_settings(),
            overruled: sorted_set(overruled_settings).into(),
            stage: self.stage,
            staged_settings: self.staged.into_settings(),
            expires: self.expires,
        }
    }
}

impl StateTable {
    fn from_state(state: &ControlState) -> Self {
        let mut suspended_site_percent = BTreeMap::new();
        let migration = state.migration().map(|(scheme, dial)| {
            let is_suspended = |(site, _): &(&str, Percent)| !dial.sites.includes(Some(site));
            let suspended_entries = dial.iter_site_percents().filter(is_suspended);
            suspended_site_percent
                .extend(suspended_entries.map(|(site, percent)| (site.to_owned(), percent)));
            MigrationSpec { to: Some(scheme), ..MigrationSpec::from_dial(dial) }
        });
        let to_entry = |(name, entry)| (Box::clone(name), OverrideTable::from_override(entry));
        Self {
            version: FORMAT_VERSION,
            point_limit: Some(state.point_limit).filter(|&limit| limit != DEFAULT_POINT_LIMIT),
            ring: state.scheme,
            migration,
            suspended_site_percent,
            nodes: state.overrides.iter().map(to_entry).collect(),
        }
    }

    fn into_state(self) -> Result<ControlState, String> {
        let mut state = ControlState::new(self.ring);
        state.point_limit = self.point_limit.unwrap_or(DEFAULT_POINT_LIMIT);
        if let Some(spec) = self.migration {
            let mut dial = spec.to_dial().map_err(|error| error.to_string())?;
            for (site, percent) in self.suspended_site_percent {
                dial.set_site_percent(&site, Some(percent));
            }
            state.migration = Some((spec.to.unwrap_or(self.ring), dial));
        }
        for (name, table) in self.nodes {
            let entry = table.into_override();
            if entry.is_staged() && state.migration.is_none() {
                return Err(format!(
                    "node {name:?} has `stage` or `staged`, but there is no migration"
                ));
            }
            if !entry.is_empty() {
                state.overrides.insert(name, entry);
            }
        }
        Ok(state)
    }
}

impl MigrationSpec {
    fn from_dial(dial: &Dial) -> Self {
        let site_percents =
            dial.iter_site_percents().filter(|(site, _)| dial.sites.includes(Some(site)));
        Self {
            to: None,
            percent: dial.percent,
            sites: dial.sites.names().map(|names| names.map(String::from).collect()),
            site_percent: site_percents.map(|(site, percent)| (site.to_owned(), percent)).collect(),
        }
    }
}

/// As the fleet file's `[migration]` table, with no `to`.
impl Serialize for Dial {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        MigrationSpec::from_dial(self).serialize(serializer)
    }
}

impl Serialize for ControlState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        StateTable::from_state(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ControlState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        StateTable::deserialize(deserializer)?.into_state().map_err(D::Error::custom)
    }
}
