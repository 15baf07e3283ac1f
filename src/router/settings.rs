//! A node's settings one by one, so that an operator can override some and leave the rest.

use crate::node::{Labels, Profile};

/// One of a node's settings, with its value. An empty address, zone or host means that it is unset.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Setting {
    Weight(u32),
    MaxInFlight(u32),
    Drained(bool),
    Addr(Box<str>),
    NamedForAddr(bool),
    Capabilities(Labels),
    Zone(Box<str>),
    Host(Box<str>),
    Pins(Box<[u32]>),
}

impl Setting {
    pub(crate) fn list_all(node: &Profile) -> [Self; 9] {
        [
            Self::Weight(node.weight),
            Self::MaxInFlight(node.max_in_flight),
            Self::Drained(node.is_drained),
            Self::Addr(node.given_addr().unwrap_or_default().into()),
            Self::NamedForAddr(node.is_named_for_addr),
            Self::Capabilities(node.capabilities().into()),
            Self::Zone(node.zone().unwrap_or_default().into()),
            Self::Host(node.host().unwrap_or_default().into()),
            Self::Pins(node.pins().into()),
        ]
    }

    /// The settings of `node` that `base` does not share.
    pub(crate) fn list_differences(node: &Profile, base: &Profile) -> Vec<Self> {
        let base_settings = Self::list_all(base);
        Self::list_all(node)
            .into_iter()
            .filter(|setting| !base_settings.contains(setting))
            .collect()
    }

    /// Whether `self` and `other` set the same field.
    pub(crate) fn is_same_field(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }

    pub(crate) fn apply_to(&self, node: &mut Profile) {
        let to_label = |text: &str| (!text.is_empty()).then(|| text.into());
        match self {
            Self::Weight(weight) => node.weight = *weight,
            Self::MaxInFlight(cap) => node.max_in_flight = *cap,
            Self::Drained(is_drained) => node.is_drained = *is_drained,
            Self::Addr(addr) => node.set_addr(addr),
            Self::NamedForAddr(is_named_for_addr) => node.is_named_for_addr = *is_named_for_addr,
            Self::Capabilities(names) => {
                node.edit_details(|details| details.capabilities = names.clone())
            }
            Self::Zone(zone) => node.edit_details(|details| details.zone = to_label(zone)),
            Self::Host(host) => node.edit_details(|details| details.host = to_label(host)),
            Self::Pins(pins) => node.edit_details(|details| details.pins = pins.clone()),
        }
    }
}
