//! Changes to addresses, zones and hosts, which the fraction of moved keys does not show.

use std::collections::{BTreeMap, HashMap};
use std::{fmt, hash::BuildHasher};

use anyhow::{Result, bail};
use compact_ketama::{Member, Snapshot, Spread, config::Address};
use serde::Serialize;

use crate::input;
use crate::output::{self, CheckFailed, escape_and_truncate, format_name_list};

const MAX_ROWS: usize = 10;

#[derive(Clone, Default, Serialize)]
pub struct Edits<'a> {
    addrs: Vec<AddrChange<'a>>,
    /// Each address that several nodes of the new file have, with their names.
    shared_addrs: BTreeMap<&'a str, Vec<&'a str>>,
    /// New addresses that ketama-proxy would refuse, if it accepts all the old ones.
    refused_addrs: Vec<RefusedAddr<'a>>,
    /// The nodes whose zone or host changed. Empty with `--spread`, which counts their moved keys.
    relocated: Vec<&'a str>,
}

#[derive(Clone, Serialize)]
struct AddrChange<'a> {
    name: &'a str,
    from: &'a str,
    to: &'a str,
}

#[derive(Clone, Serialize)]
struct RefusedAddr<'a> {
    name: &'a str,
    addr: &'a str,
    #[serde(rename = "why")]
    reason: String,
}

/// Returns `[old, new]` for each node name that is in both fleets.
pub fn pair_common_nodes<'a>(
    old: &'a Snapshot<String>,
    new: &'a Snapshot<String>,
) -> Vec<[&'a Member<String>; 2]> {
    let index_by_name = |fleet| -> BTreeMap<_, _> {
        input::iter_members(fleet).map(|node| (node.name(), node)).collect()
    };
    let new = index_by_name(new);
    index_by_name(old).into_iter().filter_map(|(name, node)| Some([node, new.get(name)?])).collect()
}

impl<'a> Edits<'a> {
    pub fn between(old: &'a Snapshot<String>, new: &'a Snapshot<String>, has_spread: bool) -> Self {
        let common_nodes = pair_common_nodes(old, new);
        let mut addrs = Vec::new();
        for &[old, new] in &common_nodes {
            if old.addr() != new.addr() {
                addrs.push(AddrChange { name: old.name(), from: old.addr(), to: new.addr() });
            }
        }
        // A new address can change which nodes share a host, even if `host` is unchanged.
        let [old_groups, new_groups] = [old, new].map(map_host_groups);
        let is_relocated = |[old, new]: &&[&Member<String>; 2]| {
            (old.zone(), old.host()) != (new.zone(), new.host())
                || (old.addr() != new.addr() && old_groups[old.name()] != new_groups[new.name()])
        };

        let find_refusal = |node: &'a Member<String>| {
            let reason = node.addr().parse::<Address>().err()?.to_string();
            Some((node.name(), RefusedAddr { name: node.name(), addr: node.addr(), reason }))
        };
        // A fleet with an old address that ketama-proxy refuses must be meant for another program.
        let is_for_proxy = input::iter_members(old).all(|node| find_refusal(node).is_none());
        let refusals_by_name: BTreeMap<_, _> = if is_for_proxy {
            input::iter_members(new).filter_map(find_refusal).collect()
        } else {
            BTreeMap::new()
        };
        let relocated = if has_spread {
            Vec::new()
        } else {
            common_nodes.iter().filter(is_relocated).map(|[old, _]| old.name()).collect()
        };
        Self {
            addrs,
            shared_addrs: input::find_shared_addrs(new),
            refused_addrs: refusals_by_name.into_values().collect(),
            relocated,
        }
    }

    pub fn check_addrs(&self) -> Result<()> {
        if let Some(RefusedAddr { name, addr, reason }) = self.refused_addrs.first() {
            bail!(CheckFailed(format!(
                "ketama-proxy would refuse addr {addr:?} of node {name:?}: {reason}"
            )));
        }
        Ok(())
    }
}

/// For each node's name, a hash of the names of all the nodes on its host.
fn map_host_groups(snapshot: &Snapshot<String>) -> HashMap<&str, u64> {
    let mut hashes_by_name = HashMap::new();
    for group in snapshot.rings().flat_map(|(_, ring)| ring.group_nodes(Spread::Host)) {
        let names = Vec::from_iter(group.iter().map(|node| node.name()));
        let hash = foldhash::quality::FixedState::default().hash_one(&names);
        hashes_by_name.extend(names.into_iter().map(|name| (name, hash)));
    }
    hashes_by_name
}

impl fmt::Display for Edits<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.relocated.is_empty() {
            writeln!(
                f,
                "The zone or host changes for {}. If keys have copies that are kept apart, \
                 those may \
                 move: add --replicas N and --spread zone or host to see how many.",
                format_name_list(&self.relocated)
            )?;
        }
        output::write_shared_addrs(f, self.shared_addrs.iter().take(MAX_ROWS))?;
        if self.addrs.is_empty() {
            return Ok(());
        }
        let rows = self
            .addrs
            .iter()
            .take(MAX_ROWS)
            .map(|change| [change.name, change.from, change.to].map(escape_and_truncate));
        writeln!(
            f,
            "\nAddresses changed: {}. Keys count as moved where an address passes to another \
             name.\n{}",
            self.addrs.len(),
            output::format_table(["node", "from", "to"], 0..0, rows)
        )
    }
}
