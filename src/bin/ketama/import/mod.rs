//! `ketama import`.

mod dump;
mod lexer;
mod nginx;
mod section;
mod twemproxy;

use std::{collections::BTreeMap, io::Write};

use anyhow::{Context, Result, ensure};
use compact_ketama::analysis::Balance;
use compact_ketama::config::{Fleet, MAX_FILE_BYTES};
use compact_ketama::{DEFAULT_POINT_LIMIT, DEFAULT_POINT_MULTIPLE};
use section::Imported;

use crate::output::{self, escape_text, format_name_list};
use crate::{args, input};

/// A ring with more points is not built, since it would take many times the file's memory.
const MAX_BUILT_POINT_COUNT: u64 = 1 << 21;
const MAX_NOTE_COUNT: usize = 20;
const NODES_PER_CHUNK: usize = 1000;

pub fn run(args: &args::Import, json: bool, out: &mut impl Write) -> Result<()> {
    let Imported { mut fleet, mut notes } =
        import_file(args).with_context(|| input::describe_path(&args.file))?;
    if notes.len() > MAX_NOTE_COUNT {
        let omitted_count = notes.drain(MAX_NOTE_COUNT..).count();
        notes.push(format!("and {omitted_count} more notes"));
    }
    for note in &notes {
        output::warn(format_args!("note: {}", escape_text(note)));
    }
    if json {
        output::write_json_line(out, &fleet)?;
    } else {
        // A TOML document needs many times the memory of its text, so serialize the nodes in
        // chunks.
        let nodes = std::mem::take(&mut fleet.nodes);
        out.write_all(toml::to_string(&fleet)?.replace("nodes = []\n\n", "").as_bytes())?;
        for chunk in nodes.chunks(NODES_PER_CHUNK) {
            write!(out, "\n{}", toml::to_string(&BTreeMap::from([("nodes", chunk)]))?)?;
        }
    }
    Ok(out.flush()?)
}

fn import_file(args: &args::Import) -> Result<Imported> {
    let mut content = input::read_file(&args.file)?;
    ensure!(
        content.len() <= MAX_FILE_BYTES,
        "the file is over the limit of {MAX_FILE_BYTES} bytes"
    );
    ensure!(!content.contains(&0), "the file is not UTF-8 text; it may be compressed or UTF-16");
    let name = args.name.as_deref();
    // In nginx only LF ends a comment, so convert a file with CR-only line endings.
    if !content.contains(&b'\n') {
        for byte in &mut content {
            if *byte == b'\r' {
                *byte = b'\n';
            }
        }
    }
    // Decode lossily, so that a comment in another encoding is not an error.
    let content = String::from_utf8_lossy(&content);
    let content = content.trim_start_matches('\u{FEFF}');

    let extension = args.file.extension().unwrap_or_default();
    let is_twemproxy = match args.format {
        Some(format) => format == args::ImportFormat::Twemproxy,
        None => ["yml", "yaml"].iter().any(|yaml| extension.eq_ignore_ascii_case(yaml)),
    };
    let result = if is_twemproxy {
        twemproxy::import_pool(content, name)
    } else {
        nginx::import_upstream(content, name)
    };
    let result = if !is_twemproxy && content.contains("servers:") {
        result.context(
            "read as nginx's; for twemproxy, the name must end in .yml, or add --format twemproxy",
        )
    } else {
        result
    };
    // Parser errors quote the file, so escape any control characters in them.
    let mut imported =
        result.map_err(|error| anyhow::anyhow!("{}", escape_text(&format!("{error:#}"))))?;

    let notes = check_ring(&imported.fleet, is_twemproxy)?;
    imported.notes.splice(..0, notes);
    Ok(imported)
}

/// Fails if the ring exceeds the point limit. Returns notes on nodes without points and on ties.
fn check_ring(fleet: &Fleet, is_twemproxy: bool) -> Result<Vec<String>> {
    // A twemproxy ring's point count depends on its node count, not on its weights.
    let get_weight =
        |weight: Option<u32>| if is_twemproxy { 1 } else { weight.map_or(1, u64::from) };
    let point_count = fleet.nodes.iter().map(|node| get_weight(node.weight)).sum::<u64>()
        * u64::from(DEFAULT_POINT_MULTIPLE);
    ensure!(
        point_count <= DEFAULT_POINT_LIMIT.into(),
        "the ring would have {point_count} points, over the limit of {DEFAULT_POINT_LIMIT}"
    );
    let mut notes = Vec::new();
    // The estimate for a ring that is not built: about point_count² / 2³³ pairs of 32-bit points
    // collide, and each pair decides 1 / point_count of the keys.
    let mut tied_share = point_count as f64 / 2f64.powi(33);
    if point_count <= MAX_BUILT_POINT_COUNT {
        let snapshot = fleet.router::<String>(None)?.snapshot();
        let balance = Balance::of(snapshot.current())?;
        if !balance.without_points.is_empty() {
            notes.push(format!(
                "too light for any point: {}",
                format_name_list(&balance.without_points)
            ));
        }
        tied_share = balance.tied_share;
    }
    if tied_share > 0.0 {
        notes.push(format!(
            "about {:.4}% of keys are on points that two servers share; the other program leaves \
             those to its sort, so they may move",
            100.0 * tied_share
        ));
    }
    Ok(notes)
}
