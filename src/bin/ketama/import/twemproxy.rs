//! Imports a twemproxy pool.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use compact_ketama::config::{Fleet, NodeSpec};
use compact_ketama::{KeyHasher, Kind, MemcachedClient};
use serde::Deserialize;

use super::section::{Imported, select_section};

/// The YAML nesting limit. A valid file needs only three levels.
const MAX_DEPTH: usize = 32;

#[derive(Deserialize)]
struct Pool {
    hash: Option<String>,
    hash_tag: Option<String>,
    distribution: Option<String>,
    /// A string, because twemproxy compares the value with "true", quoted or not.
    auto_eject_hosts: Option<String>,
    servers: Vec<String>,
}

pub fn import_pool(content: &str, name: Option<&str>) -> Result<Imported> {
    // `MAX_FILE_BYTES` already bounds the number of YAML nodes and events.
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: usize::MAX,
            max_events: usize::MAX
        },
        with_snippet: false,
    };
    let pools: BTreeMap<String, Pool> = serde_saphyr::from_str_with_options(content, options)?;
    let (name, pool) = select_section(pools.into_iter().collect(), name, "pool")?;
    let mut notes = Vec::new();
    if pool.auto_eject_hosts.as_deref() == Some("true") {
        notes.push(
            "with auto_eject_hosts, twemproxy rebuilds its ring when a server fails; this ring \
             only skips that server, so the two can differ until it recovers"
                .into(),
        );
    }
    Ok(Imported { fleet: build_fleet(pool).with_context(|| format!("pool {name}"))?, notes })
}

fn build_fleet(pool: Pool) -> Result<Fleet> {
    let distribution = pool.distribution.as_deref().unwrap_or("ketama");
    ensure!(
        distribution == "ketama",
        "distribution {distribution:?} is not supported; only \"ketama\" is a ring"
    );
    let hasher = match pool.hash.as_deref().unwrap_or("fnv1a_64") {
        "fnv1a_64" => KeyHasher::FNV1A_64,
        "md5" => KeyHasher::MD5,
        // twemproxy's "crc32" keeps only 15 bits; "crc32a" is the standard CRC-32.
        "crc32a" => KeyHasher::CRC32,
        other => bail!("hash {other:?} is not supported; expected fnv1a_64, md5 or crc32a"),
    };
    let hasher = match pool.hash_tag {
        Some(tag) => {
            let bytes = tag.as_bytes().try_into().ok();
            hasher.with_tag(bytes.with_context(|| format!("hash_tag {tag:?} is not two bytes"))?)
        }
        None => hasher,
    };

    let mut fleet = Fleet::default();
    fleet.ring = Kind::Memcached { client: MemcachedClient::Twemproxy }.hashed_with(hasher);
    let parse_node = |line: &String| {
        parse_server(line).with_context(|| {
            format!("server {line:?} is not host:port:weight, with an optional name")
        })
    };
    fleet.nodes = pool.servers.iter().map(parse_node).collect::<Result<_>>()?;
    Ok(fleet)
}

fn parse_server(line: &str) -> Option<NodeSpec> {
    let (location, name) =
        line.rsplit_once(' ').map_or((line, None), |(rest, name)| (rest, Some(name)));
    let (addr, weight) = location.rsplit_once(':')?;
    let mut node = NodeSpec::default();
    if addr.starts_with('/') {
        node.addr = Some(format!("unix:{addr}"));
    } else {
        let (_, port) = addr.rsplit_once(':')?;
        if port.parse::<u16>().is_err() {
            return None;
        }
        node.addr = Some(addr.into());
    }
    node.name = name.map(String::from);
    node.weight = Some(weight.parse().ok()?);
    Some(node)
}
