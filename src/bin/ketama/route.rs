//! `ketama route`.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Result, ensure};
use compact_ketama::{Key, KeyHash, KeyHasher, Member, Needs, Side, Snapshot};
use serde::Serialize;

use crate::output::{self, CheckFailed, write_escaped};
use crate::{args, input, keys};

pub fn run(args: &args::Route, json: bool, out: &mut impl Write) -> Result<()> {
    let snapshot = input::load_router(&args.fleet, args.site.as_deref())?.snapshot();
    let is_plain_crc = snapshot.rings().all(|(_, ring)| ring.scheme().hasher == KeyHasher::CRC32);
    ensure!(
        is_plain_crc || !args.hash_tags,
        "--hash-tags is for rings with no `key_hash` or `hash_tag`; set `hash_tag` in the file"
    );
    let needs = args.class.resolve_needs(&[&snapshot])?;
    let names: HashSet<_> = input::iter_members(&snapshot).map(|node| node.name()).collect();
    let mut down_names = HashSet::new();
    for name in &args.down {
        let node_name = names.get(&**name).or(names.get(name.trim()));
        down_names.insert(
            *node_name.ok_or_else(|| anyhow::anyhow!("--down: no node is named {name:?}"))?,
        );
    }
    input::warn_if_site_unlisted(&[&snapshot], args.site.as_deref());

    let mut printer = Printer {
        args,
        json,
        snapshot: &snapshot,
        needs,
        down_names,
        out,
        unrouted_count: 0,
        shortfall_count: 0,
    };
    if args.keys.is_empty() {
        keys::read_batches(io::stdin().lock(), "standard input", |keys| {
            Ok(printer.print_routes(keys)?)
        })?;
    } else {
        printer
            .print_routes(&Vec::from_iter(args.keys.iter().map(|key| key.as_encoded_bytes())))?;
    }

    let Printer { unrouted_count, shortfall_count, .. } = printer;
    if shortfall_count > 0 {
        output::warn(format_args!(
            "note: too few nodes qualified as replicas for {shortfall_count} of the keys"
        ));
    }
    ensure!(
        unrouted_count == 0,
        CheckFailed(format!(
            "no node for {unrouted_count} of the keys: the eligible nodes are all down or \
             drained, or the key's ring has none"
        ))
    );
    Ok(())
}

struct Printer<'a, W> {
    args: &'a args::Route,
    json: bool,
    snapshot: &'a Arc<Snapshot<String>>,
    needs: Needs,
    down_names: HashSet<&'a str>,
    out: &'a mut W,
    /// The number of keys that were routed to no node.
    unrouted_count: u64,
    /// The number of keys that have nodes, but fewer than `--replicas` and `--spread` require.
    shortfall_count: u64,
}

#[derive(Serialize)]
struct JsonLine<'a> {
    key: Cow<'a, str>,
    /// The exact bytes of a key that is not valid UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    key_bytes: Option<&'a [u8]>,
    nodes: Vec<&'a str>,
    ring: &'a str,
    previous: Option<&'a str>,
    shortfall: bool,
}

impl<W: Write> Printer<'_, W> {
    fn print_routes(&mut self, keys: &[&[u8]]) -> io::Result<()> {
        if self.args.hash_tags {
            self.route_batch(keys, KeyHash::of_tag)?;
        } else {
            self.route_batch(keys, |key| key)?;
        }
        // The next read may block while the consumer waits for this output, so flush it now.
        self.out.flush()
    }

    fn route_batch<'k, K: Key>(
        &mut self,
        keys: &[&'k [u8]],
        to_routing_key: impl Fn(&'k [u8]) -> K,
    ) -> io::Result<()> {
        let Self { args, snapshot, .. } = *self;
        let needs_only_owners = args.copies.replicas.get() == 1
            && self.down_names.is_empty()
            && snapshot.migration().is_none();
        // Even if `owner` goes unused, the batch lookup prefetches each key's points.
        let owners =
            snapshot.owner_of_each_needing(keys.iter().map(|key| to_routing_key(key)), &self.needs);
        for (key, owner) in keys.iter().zip(owners) {
            if needs_only_owners {
                self.print_line(key, owner.as_slice(), owner.is_none(), Side::Current, None)?;
                continue;
            }
            let route = snapshot.route_needing(to_routing_key(key), &self.needs);
            let is_up = |node: &Member<String>| !self.down_names.contains(node.name());
            let request = args.copies.select_replicas(route.walk());
            let request = if self.down_names.is_empty() { request } else { request.among(&is_up) };
            let nodes = request.best_effort();
            self.print_line(
                key,
                &nodes,
                nodes.shortfall().is_some(),
                route.side(),
                route.previous(),
            )?;
        }
        Ok(())
    }

    fn print_line(
        &mut self,
        key: &[u8],
        nodes: &[&Member<String>],
        has_shortfall: bool,
        side: Side,
        previous: Option<&Member<String>>,
    ) -> io::Result<()> {
        if nodes.is_empty() {
            self.unrouted_count += 1;
        } else if has_shortfall {
            self.shortfall_count += 1;
        }
        let ring = side.as_str();
        let previous = previous.map(|node| node.name());
        let out = &mut *self.out;
        if self.json {
            let text = String::from_utf8_lossy(key);
            let key_bytes = matches!(text, Cow::Owned(_)).then_some(key);
            let nodes = nodes.iter().map(|node| node.name()).collect();
            return output::write_json_line(
                out,
                &JsonLine { key: text, key_bytes, nodes, ring, previous, shortfall: has_shortfall },
            );
        }
        write_escaped(out, key)?;
        out.write_all(if nodes.is_empty() { b"\t-" } else { b"\t" })?;
        for (index, node) in nodes.iter().enumerate() {
            if index > 0 {
                out.write_all(b",")?;
            }
            write_escaped(out, node.name().as_bytes())?;
        }
        out.write_all(b"\t")?;
        out.write_all(ring.as_bytes())?;
        out.write_all(b"\t")?;
        write_escaped(out, previous.unwrap_or("-").as_bytes())?;
        out.write_all(b"\n")
    }
}
