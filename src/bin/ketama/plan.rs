//! `ketama plan`.

use std::collections::BTreeSet;
use std::{fmt, io::Write, ops::RangeInclusive};

use anyhow::{Context, Result, bail};
use compact_ketama::analysis::{Balance, Forecast, Plan};
use compact_ketama::{DEFAULT_POINT_LIMIT, DEFAULT_POINT_MULTIPLE, Kind, Node, Ring, Side};
use serde::Serialize;

use crate::output::{self, CheckFailed, format_percent};
use crate::{args, chart, input};

const COMMON_MULTIPLES: [u32; 7] = [1, 4, 16, 64, DEFAULT_POINT_MULTIPLE, 640, 2560];

/// Above this predicted point count, the prediction is reported without building the ring.
const MAX_CHECKED_POINT_COUNT: u32 = 1 << 24;
/// The search stops at this many times the predicted multiple. If that misses the target, random
/// variation is not the cause.
const MAX_MULTIPLE_GROWTH: u32 = 8;

#[derive(Serialize)]
struct Report {
    target_cv: f64,
    #[serde(flatten)]
    plain: Curve,
    smooth: Curve,
    #[serde(skip)]
    current: Kind,
    #[serde(skip)]
    has_hash_tag: bool,
}

/// The forecasts for one ring kind over a range of point multiples.
#[derive(Serialize)]
struct Curve {
    /// `None` if no multiple meets the target.
    point_multiple: Option<u32>,
    /// The imbalance of this fleet at that multiple; `None` if the ring was too large to build.
    measured_cv: Option<f64>,
    forecasts: Vec<Row>,
    #[serde(skip)]
    plan: Plan,
    #[serde(skip)]
    kind: fn(u32) -> Kind,
    #[serde(skip)]
    most_even_forecast: Forecast,
}

/// The forecast for one point multiple, compared with the current ring.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    forecast: Forecast,
    #[serde(skip_serializing_if = "Option::is_none")]
    v3_memory_bytes: Option<u64>,
    /// `None` if the current ring has no point multiple.
    saved_bytes: Option<i64>,
    moved: f64,
}

impl Curve {
    /// Returns `None` if even a multiple of 1 exceeds the point limit of `plan`.
    fn new(
        plan: Plan,
        kind: fn(u32) -> Kind,
        target: f64,
        current: Kind,
        nodes: &[Node],
    ) -> Option<Self> {
        let most_even_forecast = plan.forecast(plan.most_even_multiple()?)?;
        let prediction =
            plan.smallest_multiple(target).and_then(|multiple| plan.forecast(multiple));
        let (point_multiple, measured_cv) = match prediction {
            Some(prediction) if prediction.points <= MAX_CHECKED_POINT_COUNT => {
                let max_multiple = most_even_forecast
                    .point_multiple
                    .min(MAX_MULTIPLE_GROWTH * prediction.point_multiple);
                find_passing_multiple(prediction.point_multiple..=max_multiple, kind, target, nodes)
            }
            _ => (prediction.map(|prediction| prediction.point_multiple), None),
        };
        let chosen_multiple = point_multiple.unwrap_or(most_even_forecast.point_multiple);
        let is_plain = matches!(kind(1), Kind::V3 { .. });
        let common_multiples = COMMON_MULTIPLES
            .into_iter()
            .filter(|&multiple| is_plain || multiple <= 4 * chosen_multiple);
        let current_multiple =
            current.point_multiple().filter(|&multiple| is_plain || kind(multiple) == current);
        let multiples: BTreeSet<_> =
            common_multiples.chain([chosen_multiple]).chain(current_multiple).collect();
        let build_row = |multiple| {
            let bytes = plan.memory_bytes(kind(multiple))?;
            Some(Row {
                forecast: plan.forecast(multiple)?,
                v3_memory_bytes: is_plain.then_some(bytes),
                saved_bytes: plan
                    .memory_bytes(current)
                    .map(|current_bytes| current_bytes as i64 - bytes as i64),
                moved: plan.moved(current, multiple),
            })
        };
        let forecasts = multiples.into_iter().filter_map(build_row).collect();
        Some(Self { point_multiple, measured_cv, forecasts, plan, kind, most_even_forecast })
    }
}

/// A prediction is an average over all fleets, and a small fleet can be far from it. Builds rings
/// of `nodes` until one meets `target`, and returns its multiple and its measured imbalance.
fn find_passing_multiple(
    multiples: RangeInclusive<u32>,
    kind: fn(u32) -> Kind,
    target: f64,
    nodes: &[Node],
) -> (Option<u32>, Option<f64>) {
    let mut multiple = *multiples.start();
    while multiples.contains(&multiple) {
        let ring = Ring::with_point_limit(kind(multiple), nodes.iter().cloned(), u32::MAX);
        match ring.and_then(|ring| Ok(Balance::of(&ring)?.cv)) {
            Ok(cv) if cv <= target => return (Some(multiple), Some(cv)),
            // Grow by a sixteenth, and by at least 1.
            Ok(_) => multiple += multiple.div_ceil(16),
            // The ring cannot be built here, so return the multiple without a measurement.
            Err(_) => return (Some(multiple), None),
        }
    }
    (None, None)
}

pub fn run(args: &args::Plan, json: bool, out: &mut impl Write) -> Result<()> {
    input::check_svg_path(args.svg.as_deref(), &[&args.fleet])?;
    let report = input::with_fleet(&args.fleet, |fleet| {
        let nodes = fleet.nodes_of::<String>(Side::Next)?.into_iter();
        let nodes = Vec::from_iter(nodes.map(|node| node.with_payload(()).with_pins([])));
        let current = fleet.ring.kind;
        let limit = fleet.point_limit.unwrap_or(DEFAULT_POINT_LIMIT);
        let report = Plan::new(nodes.iter().map(|node| node.weight())).and_then(|plan| {
            let plan = plan.with_point_limit(limit);
            let build_curve = |plan, kind| Curve::new(plan, kind, args.cv, current, &nodes);
            Some(Report {
                target_cv: args.cv,
                plain: build_curve(plan, |point_multiple| Kind::V3 { point_multiple })?,
                smooth: build_curve(plan.smooth(), |point_multiple| Kind::Smooth {
                    point_multiple,
                })?,
                current,
                has_hash_tag: fleet.ring.hasher.tag().is_some(),
            })
        });
        report.with_context(|| format!("even a multiple of 1 is over the limit of {limit} points"))
    })?;

    let Report { plain, smooth, current, .. } = &report;
    if let Some(path) = &args.svg {
        let max_multiple = plain.forecasts.last().map_or(1, |row| row.forecast.point_multiple);
        let markers =
            [("today", Some(*current)), ("recommended", smooth.point_multiple.map(smooth.kind))];
        chart::draw_plan(path, &plain.plan, max_multiple, args.cv, markers)?;
    }
    output::write_report(out, json, &report)?;
    if smooth.point_multiple.is_none() {
        let Forecast { point_multiple, lightest_cv, .. } = smooth.most_even_forecast;
        let target = output::format_small_percent(args.cv);
        let lowest_cv = output::format_small_percent(lightest_cv);
        if lightest_cv <= args.cv {
            bail!(CheckFailed(format!(
                "no ring of these nodes reaches {target}; `ketama inspect` shows whether two of \
                 them have the same points"
            )));
        }
        bail!(CheckFailed(format!(
            "no multiple reaches {target}; the most even is smooth at {point_multiple}, with \
             {lowest_cv}"
        )));
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_current = |row: &Row| {
            Some(row.forecast.point_multiple) == self.current.point_multiple() && row.moved == 0.0
        };
        if let Some(Row { forecast, saved_bytes: Some(saved_bytes @ 1..), .. }) =
            self.plain.forecasts.iter().find(|row| is_current(row))
        {
            let multiple = forecast.point_multiple;
            let saved_size = output::format_bytes(saved_bytes.unsigned_abs());
            writeln!(
                f,
                "First, set kind = \"v3\" and point_multiple = {multiple}. That saves \
                 {saved_size}, and moves no key.\n"
            )?;
        }

        let format_signed_bytes = |bytes: i64| {
            format!(
                "{}{}",
                if bytes < 0 { "-" } else { "" },
                output::format_bytes(bytes.unsigned_abs())
            )
        };
        let curves =
            [("smooth", &self.smooth, "recommended"), ("v3", &self.plain, "meets the target")];
        let rows = curves.into_iter().flat_map(|(name, curve, chosen_label)| {
            curve.forecasts.iter().map(move |row| {
                let Row { forecast, v3_memory_bytes, saved_bytes, moved } = row;
                let is_chosen = curve.point_multiple == Some(forecast.point_multiple);
                let marks = [is_chosen.then_some(chosen_label), is_current(row).then_some("now")];
                [
                    name.to_owned(),
                    forecast.point_multiple.to_string(),
                    format_percent(forecast.cv),
                    format_percent(forecast.lightest_cv),
                    output::format_bytes(v3_memory_bytes.unwrap_or(forecast.memory_bytes)),
                    saved_bytes.map(format_signed_bytes).unwrap_or_default(),
                    format_percent(*moved),
                    marks.into_iter().flatten().collect::<Vec<_>>().join(", "),
                ]
            })
        });
        let header =
            ["kind", "multiple", "imbalance", "lightest node", "memory", "saved", "keys moved", ""];
        writeln!(f, "{}", output::format_table(header, 1..7, rows))?;
        if let Some(multiple) = self.smooth.point_multiple {
            let target = output::format_small_percent(self.target_cv);
            writeln!(
                f,
                "\nUse kind = \"smooth\" and point_multiple = {multiple}, at which even the \
                 lightest node is typically within {target} of its share."
            )?;
            match self.smooth.measured_cv {
                Some(cv) => writeln!(
                    f,
                    "Built from these nodes, that ring has an imbalance of {}.",
                    format_percent(cv)
                )?,
                None => writeln!(f, "That is a prediction; check it with `ketama inspect`.")?,
            }
        }
        if let Some(multiple) = self.plain.point_multiple {
            writeln!(
                f,
                "For a ring that pingora-ketama's v2 can build too, use kind = \"v3\" and \
                 point_multiple = {multiple}."
            )?;
        }
        if self.has_hash_tag {
            writeln!(
                f,
                "Give the new ring the same hash_tag, so that keys with one tag stay together."
            )?;
        }
        Ok(())
    }
}
