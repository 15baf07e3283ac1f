//! Loads fleet files, and checks the command line against them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::{net::SocketAddr, path::Path};

use anyhow::{Context, Result, ensure};
use compact_ketama::config::{Address, Fleet, Format, MAX_FILE_BYTES, NodeSpec};
use compact_ketama::{Kind, Member, MemcachedClient, Needs, Ring, Router, Snapshot};

use crate::args::{ClassOptions, ReplicaOptions};
use crate::output::{escape_path, warn, with_progress};

/// Runs `work` on the file's fleet. Any error names the file.
pub fn with_fleet<R>(path: &Path, work: impl FnOnce(Fleet) -> Result<R>) -> Result<R> {
    let load = || {
        let format = Format::from_path(path)?;
        let fleet = Fleet::parse(read_file(path)?, format)?;
        warn_about_java_names(&fleet);
        work(fleet)
    };
    with_progress("building rings", load).with_context(|| escape_path(path).to_string())
}

/// Warns about unnamed nodes that spymemcached would hash differently. It hashes an address as Java
/// formats it, which matches the fleet file's text only for IPv4.
fn warn_about_java_names(fleet: &Fleet) {
    const MAX_NOTE_COUNT: usize = 10;
    let target_scheme = fleet.migration.as_ref().and_then(|migration| migration.to);
    let uses_spymemcached = [fleet.ring]
        .into_iter()
        .chain(target_scheme)
        .any(|scheme| scheme.kind == Kind::Memcached { client: MemcachedClient::Spymemcached });
    if !uses_spymemcached {
        return;
    }
    let unnamed_nodes = fleet.nodes.iter().filter(|node| node.name.is_none());
    let java_names = unnamed_nodes.map(NodeSpec::addr).filter_map(|addr| match addr.parse() {
        Ok(Address::Ip(SocketAddr::V6(ip))) => {
            let groups = ip.ip().segments().map(|group| format!("{group:x}"));
            Some((addr, format!("[{}]:{}", groups.join(":"), ip.port())))
        }
        Ok(Address::Host(host, port)) => Some((addr, format!("{host}/ITS_IP_ADDRESS:{port}"))),
        _ => None,
    });
    for (addr, name) in java_names.filter(|(addr, name)| addr != name).take(MAX_NOTE_COUNT) {
        warn(format_args!(
            "note: spymemcached places node {addr:?} elsewhere, by Java's text for it; to \
             match, add name = {name:?}"
        ));
    }
}

/// Opens `path`, or standard input if `path` is `-`.
pub fn open(path: &Path) -> std::io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") {
        Box::new(std::io::stdin().lock())
    } else {
        Box::new(File::open(path)?)
    })
}

/// Returns the name, for messages, of the input that [`open`] opens.
pub fn describe_path(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { escape_path(path).to_string() }
}

/// Reads at most `MAX_FILE_BYTES + 1` bytes, which is enough to detect an oversized file.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut content)?;
    Ok(content)
}

pub fn load_router(path: &Path, site: Option<&str>) -> Result<Router<String>> {
    with_fleet(path, |fleet| Ok(fleet.router(site)?))
}

pub fn iter_members(snapshot: &Snapshot<String>) -> impl Iterator<Item = &Member<String>> {
    snapshot.rings().flat_map(|(_, ring)| ring.nodes())
}

/// Maps each address that several nodes share to the names of those nodes.
pub fn find_shared_addrs(snapshot: &Snapshot<String>) -> BTreeMap<&str, Vec<&str>> {
    let mut names_by_addr = BTreeMap::new();
    for (_, ring) in snapshot.rings() {
        let mut nodes: Vec<_> =
            ring.nodes().iter().map(|node| (node.addr(), node.name())).collect();
        nodes.sort_unstable();
        for group in nodes.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1) {
            names_by_addr.insert(group[0].0, group.iter().map(|&(_, name)| name).collect());
        }
    }
    names_by_addr
}

/// Fails if writing `svg_path` would overwrite one of `inputs`.
pub fn check_svg_path(svg_path: Option<&Path>, inputs: &[&Path]) -> Result<()> {
    let Some(svg_path) = svg_path else { return Ok(()) };
    let is_input =
        inputs.iter().any(|input| same_file::is_same_file(svg_path, input).unwrap_or(false));
    ensure!(
        !is_input,
        "--svg would overwrite {}, which is an input; name another file",
        escape_path(svg_path)
    );
    Ok(())
}

/// Warns if no migration applies at `site`. That is valid, but a misspelled or omitted `--site`
/// would otherwise go unnoticed.
pub fn warn_if_site_unlisted(snapshots: &[&Snapshot<String>], site: Option<&str>) {
    let mut migrations = snapshots.iter().filter_map(|snapshot| snapshot.migration());
    let is_listed = migrations.clone().any(|migration| migration.dial.sites.includes(site));
    if !is_listed && let Some(migration) = migrations.next_back() {
        let site_description =
            site.map_or("no --site was given".into(), |site| format!("not at {site:?}"));
        warn(format_args!(
            "note: the migration applies {}, and {site_description}",
            migration.dial.sites
        ));
    }
}

impl ClassOptions {
    /// Converts `--need` to [`Needs`], and fails if no node satisfies it. A misspelled capability
    /// would otherwise look like an empty class.
    pub fn resolve_needs(&self, snapshots: &[&Snapshot<String>]) -> Result<Needs> {
        let has_eligible_node = |needs: &Needs| {
            let mut rings = snapshots.iter().flat_map(|snapshot| snapshot.rings());
            rings.any(|(_, ring)| ring.class(needs).nodes().next().is_some())
        };
        let names = &self.need;
        for name in names {
            ensure!(
                has_eligible_node(&Needs::new([name])),
                "--need: no node has the capability {name:?}"
            );
        }
        let needs = Needs::new(names);
        ensure!(
            has_eligible_node(&needs),
            "--need: no node is eligible, as none has all of {names:?}"
        );
        Ok(needs)
    }
}

impl ReplicaOptions {
    /// Warns if a ring has too few nodes, zones or hosts for `--replicas` and `--spread`. Such a
    /// shortfall affects every key, so checking one key is enough.
    pub fn warn_on_shortfall(&self, fleet: &Snapshot<String>, needs: &Needs) {
        let find_shortfall = |(_, ring): (_, &Ring<String>)| {
            self.select_replicas(ring.class(needs).walk(0)).strict().err()
        };
        if self.replicas.get() > 1
            && let Some(shortfall) = fleet.rings().find_map(find_shortfall)
        {
            warn(format_args!("note: {shortfall}"));
        }
    }
}
