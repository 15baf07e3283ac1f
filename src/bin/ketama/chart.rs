//! The SVG charts that `--svg` writes.

use std::path::Path;

use anyhow::{Context, Result};
use compact_ketama::Kind;
use compact_ketama::analysis::{Balance, Forecast, NodeShare, Plan};
use plotters::coord::Shift;
use plotters::coord::combinators::WithKeyPoints;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::output::{self, escape_and_truncate, escape_path};

const FONT: &str = "sans-serif";
const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];
const GRID_COLOUR: RGBColor = RGBColor(225, 225, 225);
/// The maximum number of markers per series. More would overlap at the chart's width.
const MAX_MARKER_COUNT: usize = 1000;

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn write_svg(path: &Path, draw: impl FnOnce(&Canvas) -> Result<()>) -> Result<()> {
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (760, 400)).into_drawing_area();
        canvas.fill(&WHITE)?;
        draw(&canvas)?;
        canvas.present()?;
    }
    std::fs::write(path, svg).with_context(|| escape_path(path).to_string())
}

fn create_chart_builder<'a, 'b, 'c>(
    canvas: &'a Canvas<'c>,
    title: &str,
) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut builder = ChartBuilder::on(canvas);
    builder.caption(title, (FONT, 22)).margin(18).x_label_area_size(44).y_label_area_size(64);
    builder
}

fn create_legend_swatch(colour: RGBColor) -> impl Fn((i32, i32)) -> Rectangle<(i32, i32)> {
    move |(x, y)| Rectangle::new([(x, y - 2), (x + 16, y + 2)], colour.filled())
}

/// A logarithmic axis with ticks at 1, 2 and 5 in each decade.
fn create_log_axis(low: f64, high: f64) -> WithKeyPoints<LogCoord<f64>> {
    let ticks = (-4..10).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    (low..high)
        .log_scale()
        .with_key_points(ticks.filter(|tick| (low..high).contains(tick)).collect())
}

/// Draws the load of each ring's nodes, from the least loaded to the most.
pub fn draw_loads(path: &Path, rings: &[(String, &Balance)]) -> Result<()> {
    let compute_excess = |balance: &Balance| {
        let mut excess: Vec<_> =
            balance.nodes.iter().map(|node| 100.0 * (node.load() - 1.0)).collect();
        excess.sort_by(f64::total_cmp);
        excess
    };
    let series: Vec<_> =
        rings.iter().map(|(label, balance)| (label, compute_excess(balance))).collect();
    let all_excess = series.iter().flat_map(|(_, excess)| excess);
    // The floor of 0.1% gives the axis a range even if every node is at its fair share.
    let max_excess = all_excess.map(|excess| excess.abs()).fold(0.1, f64::max);
    let y_limit = 1.5 * max_excess;

    write_svg(path, |canvas| {
        let mut chart = create_chart_builder(canvas, "Each node's load against its weight")
            .build_cartesian_2d(0.0..100.0, -y_limit..y_limit)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(GRID_COLOUR).label_style((FONT, 15));
        mesh.x_desc("nodes, from least to most loaded").x_label_formatter(&|x| format!("{x:.0}%"));
        mesh.y_desc("over or under its fair share")
            .y_label_formatter(&|y| format!("{y:+.1}%"))
            .draw()?;
        for ((label, excess), colour) in series.into_iter().zip(COLOURS) {
            let node_count = excess.len();
            let radius = if node_count > 100 { 2 } else { 4 };
            let is_drawn = |&(rank, _): &(usize, f64)| {
                rank % node_count.div_ceil(MAX_MARKER_COUNT) == 0 || rank + 1 == node_count
            };
            let to_marker = |(rank, excess)| {
                Circle::new(
                    (100.0 * (rank as f64 + 0.5) / node_count as f64, excess),
                    radius,
                    colour.filled(),
                )
            };
            chart
                .draw_series(excess.into_iter().enumerate().filter(is_drawn).map(to_marker))?
                .label(label)
                .legend(create_legend_swatch(colour));
        }
        // Label each ring's least and most loaded nodes in the empty corners, one line per ring.
        for ((line, (_, balance)), colour) in (0..).zip(rings).zip(COLOURS) {
            if balance.cv > 0.0 {
                let label_y = y_limit * (0.93 - 0.14 * f64::from(line));
                let most = (balance.most_loaded(), "most", (99.5, label_y), HPos::Right);
                let least = (balance.least_loaded(), "least", (0.5, -label_y), HPos::Left);
                for (node, label, position, alignment) in [most, least] {
                    let style = (FONT, 15)
                        .into_font()
                        .color(&colour)
                        .pos(Pos::new(alignment, VPos::Center));
                    let format_label = |node: &NodeShare| {
                        format!(
                            "{label}: {} ({:+.1}%)",
                            escape_and_truncate(node.name),
                            100.0 * (node.load() - 1.0)
                        )
                    };
                    chart.draw_series(
                        node.map(|node| Text::new(format_label(node), position, style)),
                    )?;
                }
            }
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend
            .position(SeriesLabelPosition::LowerRight)
            .label_font((FONT, 16))
            .background_style(WHITE)
            .draw()?)
    })
}

/// Draws the lightest node's imbalance at each multiple up to `max_multiple`, for plain and smooth
/// rings, with a labelled marker for each of `markers`.
pub fn draw_plan(
    path: &Path,
    plan: &Plan,
    max_multiple: u32,
    target: f64,
    markers: [(&str, Option<Kind>); 2],
) -> Result<()> {
    // Steps of about a sixteenth are evenly spaced on the logarithmic axis.
    let multiples =
        std::iter::successors(Some(1u32), |multiple| multiple.checked_add(1 + multiple / 16));
    let multiples = multiples.take_while(|&multiple| multiple < max_multiple).chain([max_multiple]);
    // A single node has no imbalance, and a logarithmic axis cannot show zero.
    let to_y = |cv: f64| (100.0 * cv).max(0.001);
    let to_point =
        |forecast: Forecast| (f64::from(forecast.point_multiple), to_y(forecast.lightest_cv));
    let curves = [*plan, plan.smooth()].map(|plan| -> Vec<_> {
        multiples.clone().filter_map(|multiple| plan.forecast(multiple)).map(to_point).collect()
    });
    let target = to_y(target);
    let x_max = 1.2 * f64::from(max_multiple);
    let y_values = curves.iter().flatten().map(|&(_, y)| y);
    let y_min = y_values.clone().fold(target, f64::min);
    let y_max = y_values.fold(target, f64::max);

    write_svg(path, |canvas| {
        let mut chart = create_chart_builder(canvas, "Imbalance by point multiple")
            .build_cartesian_2d(
                create_log_axis(0.9, x_max),
                create_log_axis(y_min / 1.3, y_max * 2.5),
            )?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(GRID_COLOUR).label_style((FONT, 15));
        mesh.x_desc("point multiple").x_label_formatter(&|x| format!("{x:.0}"));
        mesh.y_desc("lightest node's imbalance").y_label_formatter(&|y| format!("{}%", *y as f32));
        mesh.draw()?;
        for ((curve, label), colour) in
            curves.into_iter().zip(["plain ring", "smooth ring"]).zip(COLOURS)
        {
            let line = LineSeries::new(curve, colour.stroke_width(3));
            chart.draw_series(line)?.label(label).legend(create_legend_swatch(colour));
        }
        let grey = RGBColor(120, 120, 120);
        let line = LineSeries::new([(0.9, target), (x_max, target)], grey.stroke_width(2));
        chart
            .draw_series(line)?
            .label(format!("target, {target:.2}%"))
            .legend(create_legend_swatch(grey));
        let styles = [BLACK.stroke_width(2), BLACK.filled()];
        for (((label, kind), style), radius) in markers.into_iter().zip(styles).zip([8, 5]) {
            let forecast_kind = |kind: Kind| {
                let plan = if matches!(kind, Kind::Smooth { .. }) { plan.smooth() } else { *plan };
                Some((kind, plan.forecast(kind.point_multiple()?)?, plan.memory_bytes(kind)?))
            };
            let Some((kind, forecast, bytes)) = kind.and_then(forecast_kind) else { continue };
            chart
                .draw_series([Circle::new(to_point(forecast), radius, style)])?
                .label(format!("{label}: {kind}, {}", output::format_bytes(bytes)))
                .legend(move |(x, y)| Circle::new((x + 8, y), 5, style));
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend
            .position(SeriesLabelPosition::UpperRight)
            .label_font((FONT, 16))
            .background_style(WHITE)
            .draw()?)
    })
}
