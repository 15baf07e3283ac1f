//! Imports an nginx `upstream` block.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Error, Result, bail, ensure};
use compact_ketama::config::{Fleet, NodeSpec};

use super::dump::Dump;
use super::lexer::{Item, Lexer};
use super::section::{Imported, select_section};
use crate::output::format_name_list;

const BALANCING_METHODS: [&str; 7] =
    ["hash", "ip_hash", "least_conn", "least_time", "random", "fair", "consistent_hash"];
const LUA_BALANCER_PREFIX: &str = "balancer_by_lua";
/// The directives that are known to move no key. Those that start with `check` are Tengine's health
/// checks.
const IGNORED_DIRECTIVES: [&str; 14] = [
    "keepalive",
    "keepalive_requests",
    "keepalive_time",
    "keepalive_timeout",
    "ntlm",
    "queue",
    "resolver",
    "resolver_timeout",
    "zone",
    "check",
    "check_fastcgi_param",
    "check_http_expect_alive",
    "check_http_send",
    "check_keepalive_requests",
];

struct Upstream<'a> {
    /// A lexer positioned at the start of the upstream's block.
    start: Lexer<'a>,
    /// The key expression of `hash … consistent`, or the reason that the upstream has none.
    key: Result<String>,
}

pub fn import_upstream(content: &str, name: Option<&str>) -> Result<Imported> {
    let dump = Dump::new(content);
    let mut upstreams = find_upstreams(&dump)?;
    let mut notes = Vec::new();
    if name.is_none() && upstreams.iter().any(|(_, upstream)| upstream.key.is_ok()) {
        let unhashed_upstreams =
            Vec::from_iter(upstreams.extract_if(.., |(_, upstream)| upstream.key.is_err()));
        let unhashed_names = Vec::from_iter(unhashed_upstreams.iter().map(|(name, _)| &**name));
        if !unhashed_names.is_empty() {
            notes.push(format!(
                "left out the upstreams in which no `hash … consistent` was found: {}",
                format_name_list(&unhashed_names)
            ));
        }
    }

    let (name, Upstream { start, key }) = select_section(upstreams, name, "upstream")?;
    let key = key.with_context(|| format!("upstream {name} is not `hash … consistent`"))?;
    notes.push(format!("upstream {name} hashes {key}; your program must route by the same text"));
    let mut fleet = Fleet::default();
    fleet.nodes =
        read_servers(&dump, &start, &mut notes).with_context(|| format!("upstream {name}"))?;
    Ok(Imported { fleet, notes })
}

/// Finds every upstream. `http` and `stream` may each have one with the same name, so duplicates
/// are renamed to `name@line`.
fn find_upstreams<'a>(dump: &Dump<'a>) -> Result<Vec<(String, Upstream<'a>)>> {
    let mut lexer = dump.whole_input.clone();
    let mut upstreams = Vec::new();
    let mut has_includes = false;
    while let Some(item) = lexer.next_item().map_err(Error::msg)? {
        match item {
            Item::Open(ref words)
                if let [keyword, name] = &words[..]
                    && keyword == "upstream" =>
            {
                upstreams.push((
                    name.clone(),
                    Upstream { key: read_hash_key(dump, &lexer), start: lexer.clone() },
                ));
            }
            Item::Directive(words) => has_includes |= words[0] == "include",
            Item::Open(_) | Item::Close => {}
        }
    }
    ensure!(
        !upstreams.is_empty() || !has_includes,
        "the file has no upstream; if it includes one, import that file, or the output of \
         `nginx -T`"
    );
    upstreams.sort_by(|(a, _), (b, _)| a.cmp(b));
    for (name, upstream) in
        upstreams.chunk_by_mut(|(a, _), (b, _)| a == b).filter(|group| group.len() > 1).flatten()
    {
        *name = format!("{name}@{}", upstream.start.line());
    }
    Ok(upstreams)
}

fn read_hash_key<'a>(dump: &Dump<'a>, start: &Lexer<'a>) -> Result<String> {
    // The last method that the block names is the one that applies.
    let mut method = Vec::new();
    let result = dump.read_block(start, |words| {
        let is_lua_balancer = words[0].starts_with(LUA_BALANCER_PREFIX);
        if BALANCING_METHODS.contains(&&*words[0]) || (is_lua_balancer && method.is_empty()) {
            method = words.to_vec();
        }
        Ok(())
    });
    // If there is a key, `result` can be ignored: `read_servers` reports the same error.
    if let [name, key, option] = &method[..]
        && name == "hash"
        && option == "consistent"
    {
        return Ok(key.clone());
    }
    result?;
    match method.first().map(String::as_str) {
        Some("consistent_hash") => {
            bail!(
                "`consistent_hash` is Tengine's or a third-party module's ring, which places \
                 keys differently"
            )
        }
        Some(_) => bail!("it has `{}`", method.join(" ")),
        None => bail!("it has no `hash` directive"),
    }
}

fn read_servers<'a>(
    dump: &Dump<'a>,
    start: &Lexer<'a>,
    notes: &mut Vec<String>,
) -> Result<Vec<NodeSpec>> {
    let mut nodes = Vec::<NodeSpec>::new();
    let mut indexes_by_name = HashMap::new();
    let mut ignored_settings = BTreeSet::new();
    dump.read_block(start, |words| {
        match &*words[0] {
            "server" => {
                let Some(node) = parse_server(&words[1..], &mut ignored_settings, notes)? else {
                    return Ok(());
                };
                let index = *indexes_by_name.entry(node.name.clone()).or_insert(nodes.len());
                match nodes.get_mut(index) {
                    Some(first) => merge_repeated_server(first, &node, notes),
                    None => nodes.push(node),
                }
            }
            "include" if words.len() == 2 => notes.push(format!(
                "`include {}` matches no file; if it should, the dump is incomplete",
                words[1]
            )),
            "sticky" => notes.push(
                "left out `sticky`; a session that it holds may be on another server than its \
                 key's"
                    .into(),
            ),
            name if IGNORED_DIRECTIVES.contains(&name) => {
                ignored_settings.insert(name.to_owned());
            }
            name if BALANCING_METHODS.contains(&name) => {}
            name @ ("state" | "upsync" | "jdomain") => {
                bail!("`{name}` takes servers from outside this file; list them as `server` lines")
            }
            name if name.starts_with(LUA_BALANCER_PREFIX) => {
                bail!("`{name}` chooses servers in Lua, so this file does not say where keys go")
            }
            name => bail!(
                "`{name}` is unknown, and may change where keys go; if it does not, delete it"
            ),
        }
        Ok(())
    })?;
    ensure!(!nodes.is_empty(), "it has no servers");
    if !ignored_settings.is_empty() {
        let names = Vec::from_iter(ignored_settings.iter().map(String::as_str));
        notes.push(format!(
            "left out these settings, which move no key: {}",
            format_name_list(&names)
        ));
    }
    Ok(nodes)
}

/// Merges a repeated `server` line into the first. Their points coincide, and any line that is not
/// `down` serves them.
fn merge_repeated_server(first: &mut NodeSpec, repeat: &NodeSpec, notes: &mut Vec<String>) {
    let name = first.name.as_deref().unwrap_or_default();
    notes.push(format!("{name} is listed twice; it counts once, at its larger weight"));
    first.max_in_flight = match (first.drained, repeat.drained) {
        (_, true) => first.max_in_flight,
        (true, false) => repeat.max_in_flight,
        (false, false) => Option::zip(first.max_in_flight, repeat.max_in_flight)
            .map(|(first_limit, repeat_limit)| first_limit.saturating_add(repeat_limit.get())),
    };
    first.weight = first.weight.max(repeat.weight);
    first.drained &= repeat.drained;
}

/// Parses the arguments of a `server` directive. Returns `None` for a backup server.
fn parse_server(
    words: &[String],
    ignored_settings: &mut BTreeSet<String>,
    notes: &mut Vec<String>,
) -> Result<Option<NodeSpec>> {
    let (name, parameters) = words
        .split_first()
        .filter(|(name, _)| !name.is_empty())
        .context("a server needs an address")?;
    let is_template = |word: &String| word.contains(['$', '\u{FFFD}']) || word.contains("{{");
    ensure!(!words.iter().any(is_template), "the server has a variable, or is not UTF-8");
    let mut node = NodeSpec::default();
    let has_port = name.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u32>().is_ok());
    let is_unix = name.to_ascii_lowercase().starts_with("unix:");
    if !has_port && !is_unix {
        node.addr = Some(format!("{name}:80"));
    }
    node.name = Some(name.into());

    for parameter in parameters.iter().map(|parameter| parameter.as_str()) {
        match parameter.split_once('=').unwrap_or((parameter, "")) {
            ("weight", weight) => {
                let weight = weight.parse().ok().filter(|&weight| weight > 0);
                node.weight =
                    Some(weight.with_context(|| format!("`{parameter}` is not a weight"))?);
            }
            ("max_conns", limit) => {
                let limit =
                    limit.parse().with_context(|| format!("`{parameter}` is not a number"))?;
                node.max_in_flight = std::num::NonZeroU32::new(limit);
            }
            ("down" | "drain", _) => node.drained = true,
            ("backup", _) => {
                notes.push(format!("left out the backup server {name}"));
                return Ok(None);
            }
            ("resolve", _) => notes.push(format!(
                "{name} has `resolve`: the pool of addresses behind it becomes one node here; \
                 list them to spread its keys"
            )),
            ("service", _) => {
                bail!("`{parameter}` takes its servers from DNS; list them as `server` lines")
            }
            (setting @ ("max_fails" | "fail_timeout" | "slow_start" | "route" | "sid"), _) => {
                ignored_settings.insert(setting.into());
            }
            _ => bail!("`{parameter}` is an unknown server parameter, or a semicolon is missing"),
        }
    }
    Ok(Some(node))
}
