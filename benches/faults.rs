//! Failing fleets, under the router's default policy and under our model of Envoy's rules.
//!
//! Usage: `cargo bench -p benches --bench faults -- [PART OF A NAME] [SEED]`. Each cell has the
//! router's figure and then the rival's. A request is *hurt* if it fails or takes over a second.

#[path = "../tests/faults/mod.rs"]
mod faults;

use faults::balancers::{Envoy, Ketama};
use faults::fleet::{NEVER, RouterActivity, SECOND, Time};
use faults::simulation::{SimulationStats, simulate};

fn get_compact_kind(point_multiple: u32) -> compact_ketama::Kind {
    compact_ketama::Kind::V3 { point_multiple }
}

fn main() {
    let mut args = std::env::args().skip(1).filter(|arg| !arg.starts_with('-'));
    let name_filter = args.next().unwrap_or_default();
    let seed =
        args.next().map_or(1, |seed| seed.parse().expect("SEED must be an unsigned integer"));
    println!(
        "| Scenario | Requests | Hurt | Left a healthy owner | Most out | Out after | Back \
         after | |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut verdicts = Vec::new();
    for scenario in faults::scenarios::create_scenarios() {
        for router_activity in
            [RouterActivity::Steady, RouterActivity::Migrating, RouterActivity::Churning]
        {
            let name = format!("{} [{router_activity:?}]", scenario.name);
            if !name.contains(&name_filter) {
                continue;
            }
            let ours = simulate::<Ketama>(&scenario, router_activity, seed);
            let rival = simulate::<Envoy>(&scenario, router_activity, seed);
            let verdict = if is_clearly_worse(&ours, &rival) {
                "BEHIND"
            } else if is_clearly_worse(&rival, &ours) {
                "ahead"
            } else {
                ""
            };
            let format_cell = |format_stat: &dyn Fn(&SimulationStats) -> String| {
                [&ours, &rival].map(format_stat).join("; ")
            };
            let cells = [
                format_cell(&|stats| stats.count_degraded_requests().to_string()),
                format_cell(&|stats| stats.needless_failover_count.to_string()),
                format_cell(&|stats| stats.max_ejected_count.to_string()),
                format_cell(&|stats| format_median(&stats.compute_delays(&scenario).0)),
                format_cell(&|stats| format_median(&stats.compute_delays(&scenario).1)),
            ];
            println!("| {name} | {} | {} | {verdict} |", ours.request_count, cells.join(" | "));
            verdicts.push(verdict);
        }
    }
    let count_verdicts = |verdict| verdicts.iter().filter(|&&other| other == verdict).count();
    println!(
        "\nOf {} runs: ahead in {}, behind in {}.",
        verdicts.len(),
        count_verdicts("ahead"),
        count_verdicts("BEHIND")
    );
}

/// Whether `stats` has over 25% more degraded requests than `baseline`, plus 25 requests for noise.
fn is_clearly_worse(stats: &SimulationStats, baseline: &SimulationStats) -> bool {
    stats.count_degraded_requests() > baseline.count_degraded_requests() * 5 / 4 + 25
}

/// `times` must be sorted.
fn format_median(times: &[Time]) -> String {
    match times.get(times.len() / 2) {
        None => "-".into(),
        Some(&NEVER) => "never".into(),
        Some(&time) => format!("{:.1} s", time as f64 / SECOND as f64),
    }
}
