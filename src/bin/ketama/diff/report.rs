//! What `ketama diff` reports.

use std::{collections::BTreeMap, fmt};

use anyhow::{Result, ensure};
use compact_ketama::Percent;
use compact_ketama::analysis::{Diff, NodeMove, Sampling};
use serde::Serialize;

use super::edits::Edits;
use crate::output::{self, CheckFailed, escape_and_truncate, format_percent};

const MAX_ROWS: usize = 10;

#[derive(Clone, Default, Serialize)]
pub struct Report<'a> {
    pub moved: f64,
    /// The fraction that would move if both rings were perfectly even.
    pub least: f64,
    /// Whether `--spread` was given. If so, more than `least` may have to move.
    #[serde(skip)]
    pub is_spread: bool,
    pub sampling: Option<Sampling>,
    /// The site at which the files were compared. `None` stands for every site that neither lists.
    pub site: Option<String>,
    /// One entry for each site that either file names, then one for all other sites.
    pub sites: Vec<SiteMove>,
    /// The number of requests in the `--keys` file, if the fractions are of those requests.
    pub requests: Option<u64>,
    /// Whether the rings hash keys differently.
    pub rehashed: bool,
    #[serde(flatten)]
    pub edits: Edits<'a>,
    pub classes: Vec<ClassMove<'a>>,
    pub steps: Vec<Step>,
    pub nodes: Vec<NodeMove<'a>>,
}

#[derive(Clone, Serialize)]
pub struct SiteMove {
    pub site: Option<String>,
    /// The site's migration percentage before and after. For a whole migration, these are 0 and its
    /// current percentage.
    pub percent: [Percent; 2],
    pub moved: f64,
}

/// The keys that move in one capability's class. The overall figure omits them, since it is for
/// keys that need no capability.
#[derive(Clone, Serialize)]
pub struct ClassMove<'a> {
    pub capability: &'a str,
    /// The fraction that moves, of the keys that need `capability`.
    pub moved: f64,
    /// Whether no node in the new file serves `capability`.
    pub is_gone: bool,
}

#[derive(Clone, Serialize)]
pub struct Step {
    pub percent: Percent,
    /// The fraction of all keys that this step gives a new owner.
    pub cold: f64,
    /// The cumulative fraction, including all earlier steps.
    pub moved: f64,
}

impl<'a> Report<'a> {
    /// Fails if a new address is refused, or if a moved fraction exceeds `limit` (`--max-moved`).
    pub fn check_limits(&self, limit: Option<f64>) -> Result<()> {
        self.edits.check_addrs()?;
        let Some(limit) = limit else { return Ok(()) };
        let create_limit_error = |moved, keys: &str| {
            CheckFailed(format!(
                "{} of {keys} move, over --max-moved {}",
                output::format_small_percent(moved),
                output::format_small_percent(limit)
            ))
        };
        ensure!(self.moved <= limit, create_limit_error(self.moved, self.get_unit()));
        for class in &self.classes {
            ensure!(class.moved <= limit, create_limit_error(class.moved, &class.describe_keys()));
        }
        Ok(())
    }

    fn get_unit(&self) -> &'static str {
        if self.requests.is_some() { "requests" } else { "keys" }
    }

    /// Sums diffs, each weighted by the share of keys to which it applies.
    pub fn from_weighted_diffs<'d>(
        parts: impl IntoIterator<Item = (f64, &'d Diff<'a, String>)>,
    ) -> Self
    where
        'a: 'd,
    {
        let mut report = Self::default();
        let mut nodes: BTreeMap<&str, NodeMove> = BTreeMap::new();
        for (share, diff) in parts {
            report.moved += share * diff.moved;
            report.least += share * diff.least;
            let samplings = report.sampling.into_iter().chain(diff.sampling);
            report.sampling = samplings.max_by(|a, b| a.error.total_cmp(&b.error));
            for node in &diff.nodes {
                let sum = nodes.entry(node.name).or_default();
                sum.name = node.name;
                sum.gained += share * node.gained;
                sum.lost += share * node.lost;
            }
        }
        Self { nodes: nodes.into_values().collect(), ..report }
    }
}

impl ClassMove<'_> {
    fn describe_keys(&self) -> String {
        format!("the keys that need {:?}", self.capability)
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sites_differ = self.sites.iter().any(|site| site.percent != self.sites[0].percent);
        let site = match &self.site {
            Some(site) => format!(" at {}", escape_and_truncate(site)),
            None if sites_differ && self.steps.is_empty() && self.moved > 0.0 => {
                " at sites that the migration does not list".into()
            }
            None => String::new(),
        };
        let sampling_clause = self
            .sampling
            .map(|sampling| format!(" ({})", output::format_sampling(sampling)))
            .unwrap_or_default();
        writeln!(
            f,
            "{} of {} move{site}{sampling_clause}.",
            format_percent(self.moved),
            self.get_unit()
        )?;
        if self.rehashed {
            writeln!(f, "The rings hash keys differently, so keys do not move in ranges.")?;
        }
        let spread_clause = if self.is_spread { " and no spread" } else { "" };
        writeln!(
            f,
            "With perfectly even rings{spread_clause}, {} would.",
            format_percent(self.least)
        )?;
        for class in &self.classes {
            let outcome = if class.is_gone { "are left with no node" } else { "move" };
            writeln!(f, "{} of {} {outcome}.", format_percent(class.moved), class.describe_keys())?;
        }
        write!(f, "{}", self.edits)?;

        if self.sites.len() > 1 {
            let format_row = |SiteMove { site, percent: [before, after], moved }: &SiteMove| {
                [
                    site.as_ref().map_or("(any other)".into(), escape_and_truncate),
                    format!("{before} to {after}"),
                    format_percent(*moved),
                ]
            };
            writeln!(
                f,
                "\n{}",
                output::format_table(
                    ["site", "dial", "moved"],
                    1..3,
                    self.sites.iter().map(format_row)
                )
            )?;
        }
        if !self.steps.is_empty() {
            let format_row = |step: &Step| {
                [step.percent.to_string(), format_percent(step.cold), format_percent(step.moved)]
            };
            writeln!(
                f,
                "\n{}",
                output::format_table(
                    ["dial", &format!("{} going cold", self.get_unit()), "so far"],
                    0..3,
                    self.steps.iter().map(format_row)
                )
            )?;
        }
        let mut nodes: Vec<_> =
            self.nodes.iter().filter(|node| node.gained + node.lost > 0.0).collect();
        nodes.sort_by(|a, b| (b.gained - b.lost).abs().total_cmp(&(a.gained - a.lost).abs()));
        if !nodes.is_empty() {
            let format_precise_percent = |fraction: f64| format!("{:.3}%", 100.0 * fraction);
            let format_row = |node: &&NodeMove| {
                [
                    escape_and_truncate(node.name),
                    format_precise_percent(node.gained),
                    format_precise_percent(node.lost),
                ]
            };
            writeln!(
                f,
                "\n{}",
                output::format_table(
                    ["node", "gains", "loses"],
                    1..3,
                    nodes.iter().take(MAX_ROWS).map(format_row)
                )
            )?;
        }
        let omitted_count = nodes.len().saturating_sub(MAX_ROWS);
        if omitted_count > 0 {
            writeln!(f, " and {omitted_count} more; --json lists all")?;
        }
        Ok(())
    }
}
