//! `ketama inspect`.

use std::collections::BTreeMap;
use std::{fmt, io::Write};

use anyhow::Result;
use compact_ketama::analysis::{Balance, NodeShare};
use compact_ketama::{Needs, Percent, Ring, Scheme};
use serde::Serialize;

use crate::output::{self, escape_and_truncate, format_name_list, format_percent};
use crate::traffic::{self, Traffic};
use crate::{args, chart, input};

/// A ring with more nodes than this is shown as a histogram of [`BIN_COUNT`] rows.
const MAX_ROWS: usize = 16;
const BIN_COUNT: usize = 7;
const BAR_WIDTH: f64 = 30.0;

#[derive(Serialize)]
struct Report<'a> {
    fingerprint: String,
    #[serde(flatten)]
    current: RingReport<'a>,
    next: Option<RingReport<'a>>,
    percent: Option<Percent>,
    /// Each site that the migration names, with the percentage there.
    sites: BTreeMap<&'a str, Percent>,
    /// Each address that several nodes have, with their names.
    shared_addrs: BTreeMap<&'a str, Vec<&'a str>>,
    #[serde(flatten)]
    traffic: Option<Traffic<'a>>,
    #[serde(skip)]
    dial: String,
}

#[derive(Serialize)]
struct RingReport<'a> {
    ring: Scheme,
    memory_bytes: usize,
    #[serde(flatten)]
    balance: Balance<'a>,
    drained: Vec<&'a str>,
    #[serde(skip)]
    list_all_nodes: bool,
}

pub fn run(args: &args::Inspect, json: bool, out: &mut impl Write) -> Result<()> {
    let inputs: Vec<_> = [&*args.fleet].into_iter().chain(args.keys.as_deref()).collect();
    input::check_svg_path(args.svg.as_deref(), &inputs)?;
    let snapshot = input::load_router(&args.fleet, None)?.snapshot();
    let needs = args.class.resolve_needs(&[&snapshot])?;
    args.copies.warn_on_shortfall(&snapshot, &needs);

    let rings = snapshot.rings().map(|(_, ring)| RingReport::new(ring, &needs, args));
    let mut rings = rings.collect::<Result<Vec<_>>>()?;
    let mut traffic = None;
    if let Some(path) = &args.keys {
        let (summary, counts) =
            traffic::count_requests_by_node(path, &snapshot, &needs, &args.copies)?;
        rings = rings
            .into_iter()
            .zip(counts)
            .map(|(ring, counts)| RingReport {
                balance: ring.balance.with_requests(&counts),
                ..ring
            })
            .collect();
        traffic = Some(summary);
    }
    if let Some(path) = &args.svg {
        let series = ["current", "next"].into_iter().zip(&rings).map(|(side, ring)| {
            let label =
                format!("{side}: {}, imbalance {}", ring.ring, format_percent(ring.balance.cv));
            (label, &ring.balance)
        });
        chart::draw_loads(path, &series.collect::<Vec<_>>())?;
    }

    let dial = snapshot.migration().map(|migration| &migration.dial);
    let sites =
        dial.iter().flat_map(|dial| dial.named_sites().map(|site| (site, dial.at(Some(site)))));
    let report = Report {
        fingerprint: snapshot.fingerprint().to_string(),
        current: rings.remove(0),
        next: rings.pop(),
        percent: dial.map(|dial| dial.percent),
        sites: sites.collect(),
        shared_addrs: input::find_shared_addrs(&snapshot),
        traffic,
        dial: dial.map(ToString::to_string).unwrap_or_default(),
    };
    output::write_report(out, json, &report)
}

impl<'a> RingReport<'a> {
    fn new(ring: &'a Ring<String>, needs: &Needs, args: &args::Inspect) -> Result<Self> {
        let class = ring.class(needs);
        let measure = || Balance::of_copies(class, args.copies.to_copies());
        Ok(Self {
            ring: ring.scheme(),
            memory_bytes: ring.memory_usage(),
            balance: output::with_progress("measuring shares", measure)?,
            drained: class
                .nodes()
                .filter(|node| node.is_drained())
                .map(|node| node.name())
                .collect(),
            list_all_nodes: args.all,
        })
    }

    fn write_warnings(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.drained.is_empty() {
            writeln!(f, "Drained: {}", format_name_list(&self.drained))?;
        }
        for [winner, loser] in
            self.balance.twins.iter().take(MAX_ROWS).map(|pair| pair.map(escape_and_truncate))
        {
            writeln!(
                f,
                "{winner} and {loser} have the same points, which {winner} wins. Give {loser} \
                 another `name`, and keep its address in `addr`."
            )?;
        }
        let names = &self.balance.without_points;
        if !names.is_empty() {
            writeln!(
                f,
                "No points, and so no keys, for want of weight: {}",
                format_name_list(names)
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Fingerprint {}", self.fingerprint)?;
        output::write_shared_addrs(f, self.shared_addrs.iter().take(MAX_ROWS))?;
        write!(f, "\nCurrent ring: {}", self.current)?;
        if let Some(next) = &self.next {
            write!(f, "\nNext ring, for {}: {next}", self.dial)?;
        }
        if let Some(traffic) = &self.traffic {
            write!(f, "\n{traffic}")?;
        }
        Ok(())
    }
}

impl fmt::Display for RingReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ring, balance, .. } = self;
        let memory = output::format_bytes(self.memory_bytes as u64);
        writeln!(f, "{ring}, {} nodes, {memory}", balance.nodes.len())?;
        self.write_warnings(f)?;
        let (Some(least), Some(most)) = (balance.least_loaded(), balance.most_loaded()) else {
            return writeln!(f, "No node is eligible.");
        };
        let cv = format_percent(balance.cv);
        let list_all_nodes = self.list_all_nodes || balance.nodes.len() <= MAX_ROWS;
        match balance.sampling {
            Some(sampling) if balance.cv == 0.0 => {
                let sample = output::format_sampling(sampling);
                writeln!(f, "Shares follow the weights, as far as a sample can show ({sample}).")?;
                return if list_all_nodes {
                    writeln!(f, "{}", format_share_table(&balance.nodes))
                } else {
                    Ok(())
                };
            }
            Some(sampling) => {
                writeln!(f, "Imbalance {cv} ({})", output::format_sampling(sampling))?
            }
            None if balance.ties == 0 => writeln!(f, "Imbalance {cv}")?,
            None => {
                let tie_count = balance.ties;
                let tied_percent = 100.0 * balance.tied_share;
                writeln!(
                    f,
                    "Imbalance {cv}, tied points: {tie_count}, which decide {tied_percent:.4}% \
                     of keys"
                )?;
            }
        }
        let [most_loaded, least_loaded] = [most, least].map(|node| {
            format!("{} ({})", escape_and_truncate(node.name), format_excess_load(node.load()))
        });
        writeln!(f, "Most loaded {most_loaded}, least {least_loaded}")?;
        if list_all_nodes {
            writeln!(f, "{}", format_share_table(&balance.nodes))
        } else {
            writeln!(f, "{}", format_histogram(&balance.nodes, least.load(), most.load()))
        }
    }
}

/// Formats `load` as a signed percentage above or below the fair share.
fn format_excess_load(load: f64) -> String {
    format!("{:+.1}%", 100.0 * (load - 1.0))
}

fn format_bar(fraction: f64) -> String {
    "█".repeat((fraction * BAR_WIDTH).ceil() as usize)
}

fn format_share_table(nodes: &[NodeShare]) -> String {
    let max_share = nodes.iter().map(|node| node.share).fold(0.0, f64::max);
    let format_row = |node: &NodeShare| {
        let name = escape_and_truncate(node.name);
        [
            name,
            format_percent(node.share),
            format_percent(node.fair_share),
            format_excess_load(node.load()),
            format_bar(node.share / max_share),
        ]
    };
    output::format_table(["node", "share", "fair", "load", ""], 1..4, nodes.iter().map(format_row))
}

fn format_histogram(nodes: &[NodeShare], min_load: f64, max_load: f64) -> String {
    let bin_width = (max_load - min_load) / BIN_COUNT as f64;
    let mut counts = [0u32; BIN_COUNT];
    for node in nodes {
        // The most loaded node is on the upper edge of the last bin, hence the `min`.
        let bin = ((node.load() - min_load) / bin_width) as usize;
        counts[bin.min(BIN_COUNT - 1)] += 1;
    }
    let max_count = f64::from(counts.into_iter().fold(0, u32::max));
    let format_row = |(bin, count): (u32, u32)| {
        let [from, to] =
            [bin, bin + 1].map(|edge| format_excess_load(min_load + bin_width * f64::from(edge)));
        [from, to, count.to_string(), format_bar(f64::from(count) / max_count)]
    };
    output::format_table(["load from", "to", "nodes", ""], 0..3, (0..).zip(counts).map(format_row))
}
