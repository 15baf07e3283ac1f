//! `ketama diff`.

mod edits;
mod report;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::{Result, ensure};
use compact_ketama::analysis::Diff;
use compact_ketama::{Class, Member, Needs, Percent, Snapshot};
use edits::Edits;
use report::{ClassMove, Report, SiteMove, Step};

use crate::output::{self, escape_path};
use crate::{args, input};

/// The migration percentages of the old fleet and the new fleet.
type PercentPair = [Percent; 2];

pub fn run(args: &args::Diff, json: bool, out: &mut impl Write) -> Result<()> {
    let router = input::load_router(&args.old, None)?;
    let old = router.snapshot();
    if let Some(path) = &args.new {
        // Applying the new file to the old router merges points, which is faster than sorting a new
        // ring.
        input::with_fleet(path, |fleet| {
            if let Err(error) = fleet.check_removals(&old) {
                output::warn(format_args!("note: ketama-proxy would hold this back: {error}"));
            }
            Ok(fleet.apply(&router)?)
        })?;
    }
    let fleets = [&*old, &*router.snapshot()];
    let comparison = Comparison::new(fleets, args.class.resolve_needs(&fleets)?, &args.copies);
    args.copies.warn_on_shortfall(fleets[1], &comparison.needs);
    let report = match args.new {
        Some(_) => diff_files(comparison, args)?,
        None => diff_migration(comparison, args)?,
    };
    output::write_report(out, json, &report)?;
    report.check_limits(args.max_moved)
}

/// Compares the old and the new fleet. For a whole migration, both are the same fleet.
struct Comparison<'a> {
    fleets: [&'a Snapshot<String>; 2],
    needs: Needs,
    copies: &'a args::ReplicaOptions,
    max_sample_key_count: u64,
    /// Cached diffs, keyed by whether the old and the new fleet use their next ring.
    diffs: BTreeMap<[bool; 2], Diff<'a, String>>,
}

impl<'a> Comparison<'a> {
    fn new(
        fleets: [&'a Snapshot<String>; 2],
        needs: Needs,
        copies: &'a args::ReplicaOptions,
    ) -> Self {
        Self { fleets, needs, copies, max_sample_key_count: u64::MAX, diffs: BTreeMap::new() }
    }

    fn get_class(&self, fleet_index: usize, is_next: bool) -> Class<'a, String> {
        let next = self.fleets[fleet_index].migration().filter(|_| is_next);
        next.map_or(self.fleets[fleet_index].current(), |migration| &migration.next)
            .class(&self.needs)
    }

    fn get_percents_at(&self, site: Option<&str>) -> PercentPair {
        self.fleets.map(|fleet| {
            fleet.migration().map_or(Percent::ZERO, |migration| migration.dial.at(site))
        })
    }

    /// Each site that either fleet names, and then `None` for all the others.
    fn list_sites(&self) -> Vec<Option<&'a str>> {
        let migrations = self.fleets.into_iter().filter_map(Snapshot::migration);
        let named_sites: BTreeSet<_> =
            migrations.flat_map(|migration| migration.dial.named_sites()).collect();
        named_sites.into_iter().map(Some).chain([None]).collect()
    }

    /// Compares the fleets at `percents`. In each fleet a key uses the current or the next ring,
    /// regardless of its position on the ring, so the result is a weighted sum of up to four diffs.
    fn compare_at(&mut self, percents: PercentPair) -> Result<Report<'a>> {
        let [old_next, new_next] = percents.map(Percent::fraction);
        let [old_hasher, new_hasher] = self.fleets.map(|fleet| fleet.current().scheme().hasher);
        // The share of keys on the next ring in both fleets. With the same hasher, the smaller set
        // is a subset of the larger. With different hashers, the two sets are independent.
        let both_next =
            if old_hasher == new_hasher { old_next.min(new_next) } else { old_next * new_next };
        let only_old_next = old_next - both_next;
        let only_new_next = new_next - both_next;
        let neither_next = (1.0 - old_next) - only_new_next;
        // The four shares sum to 1. Each is paired with its key in `self.diffs`.
        let parts = [
            (both_next, [true, true]),
            (only_old_next, [true, false]),
            (only_new_next, [false, true]),
            (neither_next, [false, false]),
        ];
        // Skip the shares that are zero apart from rounding error.
        let parts = parts.into_iter().filter(|&(share, _)| share > 1e-12);

        let mut is_rehashed = false;
        for (_, sides) in parts.clone() {
            let [old, new] =
                [0, 1].map(|fleet_index| self.get_class(fleet_index, sides[fleet_index]));
            let get_hasher = |fleet_index: usize| {
                self.fleets[fleet_index]
                    .rings()
                    .nth(sides[fleet_index].into())
                    .map(|(_, ring)| ring.scheme().hasher)
            };
            is_rehashed |= get_hasher(0) != get_hasher(1);
            if !self.diffs.contains_key(&sides) {
                let compare = || {
                    Diff::between_with_sample_limit(
                        self.max_sample_key_count,
                        old,
                        new,
                        self.copies.to_copies(),
                    )
                };
                self.diffs.insert(sides, output::with_progress("comparing rings", compare)?);
            }
        }
        Ok(Report {
            rehashed: is_rehashed,
            is_spread: self.copies.spread.is_some(),
            ..Report::from_weighted_diffs(parts.map(|(share, sides)| (share, &self.diffs[&sides])))
        })
    }

    /// A report for each distinct pair of percentages, on all keys or on a file's requests.
    fn compare_at_each(
        &mut self,
        percents: impl IntoIterator<Item = PercentPair>,
        args: &args::Diff,
    ) -> Result<BTreeMap<PercentPair, Report<'a>>> {
        let distinct_percents: BTreeSet<_> = percents.into_iter().collect();
        let reports = distinct_percents
            .into_iter()
            .map(|percents| Ok((percents, self.compare_at(percents)?)));
        let mut reports = reports.collect::<Result<Vec<_>>>()?;
        if let Some(path) = &args.keys {
            self.recount_with_requests(path, &mut reports)?;
        }
        Ok(reports.into_iter().collect())
    }
}

fn diff_migration<'a>(mut comparison: Comparison<'a>, args: &args::Diff) -> Result<Report<'a>> {
    let path = escape_path(&args.old);
    let has_migration = comparison.fleets[0].migration().is_some();
    ensure!(has_migration, "{path} has no migration; name a second file to compare it with");
    let from_zero = |percent| [Percent::ZERO, percent];
    let pair_with_percents = |site| (site, from_zero(comparison.get_percents_at(site)[1]));
    let sites: Vec<_> = comparison.list_sites().into_iter().map(pair_with_percents).collect();
    let step_percents: BTreeSet<_> = args.steps.iter().copied().collect();
    let step_pairs = step_percents.iter().copied().chain([Percent::FULL]).map(from_zero);
    let reports = comparison
        .compare_at_each(step_pairs.chain(sites.iter().map(|&(_, percents)| percents)), args)?;

    let mut previous_moved = 0.0;
    let mut steps = Vec::new();
    for percent in step_percents {
        let moved = reports[&from_zero(percent)].moved;
        steps.push(Step { percent, cold: moved - previous_moved, moved });
        previous_moved = moved;
    }
    Ok(Report {
        steps,
        sites: collect_site_moves(&sites, &reports),
        ..reports[&from_zero(Percent::FULL)].clone()
    })
}

fn diff_files<'a>(mut comparison: Comparison<'a>, args: &'a args::Diff) -> Result<Report<'a>> {
    let [old, new] = comparison.fleets;
    if args.site.is_some() {
        input::warn_if_site_unlisted(&[old, new], args.site.as_deref());
    }
    let sites =
        args.site.as_deref().map_or_else(|| comparison.list_sites(), |site| vec![Some(site)]);
    let sites: Vec<_> =
        sites.into_iter().map(|site| (site, comparison.get_percents_at(site))).collect();
    let percents: Vec<_> = sites.iter().map(|&(_, percents)| percents).collect();
    let reports = comparison.compare_at_each(percents.clone(), args)?;

    // On a tie `max_by` returns the last entry, which stands for all unlisted sites.
    let (site, worst_percents) = sites
        .iter()
        .max_by(|(_, a), (_, b)| reports[a].moved.total_cmp(&reports[b].moved))
        .expect("there is always a site");
    Ok(Report {
        site: site.map(String::from),
        sites: collect_site_moves(&sites, &reports),
        edits: Edits::between(old, new, args.copies.spread.is_some()),
        classes: if args.class.need.is_empty() {
            diff_relabelled_classes(&comparison, &percents)?
        } else {
            Vec::new()
        },
        ..reports[worst_percents].clone()
    })
}

fn collect_site_moves(
    sites: &[(Option<&str>, PercentPair)],
    reports: &BTreeMap<PercentPair, Report>,
) -> Vec<SiteMove> {
    let to_site_move = |&(site, percent): &(Option<&str>, PercentPair)| SiteMove {
        site: site.map(String::from),
        percent,
        moved: reports[&percent].moved,
    };
    sites.iter().map(to_site_move).collect()
}

/// Reports on each capability of the old fleet that a node gained or lost, or that no node serves
/// any more.
fn diff_relabelled_classes<'a>(
    comparison: &Comparison<'a>,
    percents: &[PercentPair],
) -> Result<Vec<ClassMove<'a>>> {
    let [old_capabilities, new_capabilities] = comparison.fleets.map(|fleet| -> BTreeSet<_> {
        input::iter_members(fleet)
            .filter(|node| !node.is_drained())
            .flat_map(|node| node.capabilities())
            .collect()
    });
    let common_nodes = edits::pair_common_nodes(comparison.fleets[0], comparison.fleets[1]);
    let percents = BTreeSet::from_iter(percents);
    let mut classes = Vec::new();
    for capability in old_capabilities {
        let has_capability =
            |node: &Member<String>| node.capabilities().any(|name| name == capability);
        let is_gone = !new_capabilities.contains(capability);
        if is_gone
            || common_nodes
                .iter()
                .any(|[before, after]| has_capability(before) != has_capability(after))
        {
            let class_comparison =
                Comparison::new(comparison.fleets, Needs::new([capability]), comparison.copies);
            classes.push(ClassMove {
                capability,
                moved: measure_max_moved(class_comparison, &percents)?,
                is_gone,
            });
        }
    }
    Ok(classes)
}

/// Returns the largest moved fraction over `percents`. A small first sample estimates it, and the
/// second is sized to see about `TARGET_MOVED_KEY_COUNT` keys move, so that many classes together
/// cost about as much as one full diff.
fn measure_max_moved(mut comparison: Comparison, percents: &BTreeSet<&PercentPair>) -> Result<f64> {
    const INITIAL_SAMPLE_KEY_COUNT: u64 = 1 << 13;
    const TARGET_MOVED_KEY_COUNT: f64 = 2048.0;
    let mut measure_with_sample = |max_sample_key_count| {
        comparison.max_sample_key_count = max_sample_key_count;
        comparison.diffs.retain(|_, diff| {
            diff.sampling.is_none_or(|sample| sample.keys >= max_sample_key_count)
        });
        percents.iter().try_fold(0.0, |max_moved: f64, &&percents| {
            comparison.compare_at(percents).map(|report| max_moved.max(report.moved))
        })
    };
    let estimate = measure_with_sample(INITIAL_SAMPLE_KEY_COUNT)?;
    measure_with_sample((TARGET_MOVED_KEY_COUNT / estimate) as u64)
}
