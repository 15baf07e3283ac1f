//! Moves a fleet from v1 to a smooth ring while threads route URLs through it.
//!
//! ```sh
//! cargo run --release --features v3 --example migrate [URL_FILE]
//! ```

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use compact_ketama::analysis::Balance;
use compact_ketama::{Kind, Needs, Node, Percent, Ring, Router, Side, Snapshot};

const NODE_COUNT: usize = 256;
const WEIGHT: u32 = 625;
const POINT_MULTIPLE: u32 = 5;
const CAPABILITIES: [&str; 3] = ["eu", "ssd", "video"];

fn main() -> Result<(), Box<dyn Error>> {
    let url_text = match std::env::args_os().nth(1) {
        Some(path) => {
            std::fs::read_to_string(&path).map_err(|error| format!("{path:?}: {error}"))?
        }
        None => (0..1_000_000).map(|n| format!("https://example.com/assets/{n}.jpg\n")).collect(),
    };
    let lines = url_text.trim_start_matches('\u{FEFF}').lines();
    let urls: Vec<&str> = lines.filter(|url| !url.is_empty()).collect();
    if urls.is_empty() {
        return Err("the file has no URLs".into());
    }

    // Each capability is on two nodes in three. A node's payload is its number.
    let nodes = (0..NODE_COUNT).map(|number| {
        // A node lacks capability `digit` if that base-3 digit of its number is 0.
        let has_capability = |&(digit, _): &(u32, _)| number / 3usize.pow(digit) % 3 != 0;
        let capabilities = (0..).zip(CAPABILITIES).filter(has_capability).map(|(_, name)| name);
        Node::new(format!("cache-{number}:8080"))
            .with_weight(WEIGHT)
            .with_capabilities(capabilities)
            .with_payload(number)
    });
    let router = Router::new(Ring::new(Kind::V1, nodes)?);
    println!(
        "{NODE_COUNT} nodes of weight {WEIGHT}, {} URLs, v1 to smooth at multiple \
         {POINT_MULTIPLE}\n",
        urls.len()
    );

    let start = Instant::now();
    let is_done = AtomicBool::new(false);
    let route_requests = || {
        let classes = list_classes();
        for (url, needs) in urls.iter().cycle().zip(classes.iter().cycle()) {
            if is_done.load(Relaxed) {
                break;
            }
            assert!(router.route_needing(url, needs).owner().is_some());
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(route_requests);
        scope.spawn(route_requests);
        let result = migrate(&router, &urls);
        is_done.store(true, Relaxed);
        result
    })?;
    let routed_millions =
        (router.requests(Side::Current) + router.requests(Side::Next)) as f64 / 1e6;
    println!(
        "Routed {routed_millions:.0} million requests in {:.1?}, each to an eligible node.",
        start.elapsed()
    );
    Ok(())
}

fn migrate(router: &Router<usize>, urls: &[&str]) -> Result<(), Box<dyn Error>> {
    let before = router.snapshot();
    let v1_megabytes = get_memory_megabytes(&before);
    let v1_imbalance = compute_imbalance(&before)?;
    let v1_per_class_megabytes = estimate_v1_per_class_megabytes(before.current());
    drop(before);
    let mut table = ProgressTable { router, urls, owners: Vec::new() };
    println!("step          on current    on next      moved   imbalance     memory");
    table.print_row("v1 alone")?;

    let ramp_up = |table: &mut ProgressTable, percents: &[f64]| -> Result<(), Box<dyn Error>> {
        router.begin(Kind::Smooth { point_multiple: POINT_MULTIPLE }, [])?;
        for &percent in percents {
            router.set_percent(Percent::new(percent)?)?;
            table.print_row(&format!("{percent}%"))?;
        }
        Ok(())
    };
    ramp_up(&mut table, &[1.0, 10.0])?;
    router.roll_back()?;
    table.print_row("rolled back")?;

    ramp_up(&mut table, &[10.0, 25.0, 50.0, 75.0, 100.0])?;
    router.commit()?;
    table.print_row("committed")?;

    let after = router.snapshot();
    let megabytes = get_memory_megabytes(&after);
    println!("\nv1:     {v1_megabytes:6.1} MB for an imbalance of {:.2}%", 100.0 * v1_imbalance);
    println!(
        "smooth: {megabytes:6.1} MB for an imbalance of {:.2}%",
        100.0 * compute_imbalance(&after)?
    );
    println!(
        "All {} capability classes share the {megabytes:.1} MB. A v1 ring for each would take \
         {v1_per_class_megabytes:.0} MB.",
        list_classes().len(),
    );
    Ok(())
}

struct ProgressTable<'a> {
    router: &'a Router<usize>,
    urls: &'a [&'a str],
    /// Each URL's owner at the previous step.
    owners: Vec<usize>,
}

impl ProgressTable<'_> {
    fn print_row(&mut self, step: &str) -> Result<(), Box<dyn Error>> {
        let mut next_count = 0;
        let mut owners = Vec::with_capacity(self.urls.len());
        for url in self.urls {
            let route = self.router.route(url);
            if route.side() == Side::Next {
                next_count += 1;
            }
            owners.push(*route.owner().ok_or("the ring is empty")?.payload());
        }
        let moved_count = owners.iter().zip(&self.owners).filter(|(new, old)| new != old).count();
        self.owners = owners;

        let snapshot = self.router.snapshot();
        let current_count = self.urls.len() - next_count;
        let imbalance = 100.0 * compute_imbalance(&snapshot)?;
        println!(
            "{step:12}{current_count:12}{next_count:11}{moved_count:11}{imbalance:11.2}%{:8.1} MB",
            get_memory_megabytes(&snapshot)
        );
        Ok(())
    }
}

/// The root mean square deviation of the nodes' loads from 1, with each ring weighted by its
/// fraction of the keys.
fn compute_imbalance(snapshot: &Snapshot<usize>) -> Result<f64, Box<dyn Error>> {
    let next_fraction = snapshot.percent_here().fraction();
    let mut loads = [0.0; NODE_COUNT];
    for ((_, ring), key_fraction) in snapshot.rings().zip([1.0 - next_fraction, next_fraction]) {
        for (load, node) in loads.iter_mut().zip(Balance::of(ring)?.nodes) {
            *load += key_fraction * node.load();
        }
    }
    Ok((loads.iter().map(|load| (load - 1.0).powi(2)).sum::<f64>() / NODE_COUNT as f64).sqrt())
}

/// Every combination of the capabilities.
fn list_classes() -> Vec<Needs> {
    let select_capabilities =
        |mask: u32| (0..).zip(CAPABILITIES).filter(move |(bit, _)| mask >> bit & 1 == 1);
    (0..1 << CAPABILITIES.len())
        .map(|mask| Needs::new(select_capabilities(mask).map(|(_, name)| name)))
        .collect()
}

fn get_memory_megabytes(snapshot: &Snapshot<usize>) -> f64 {
    snapshot.rings().map(|(_, ring)| ring.memory_usage() as f64 / 1e6).sum()
}

/// The megabytes that the points of one v1 ring per class would take: 160 points of 8 bytes per
/// unit of weight.
fn estimate_v1_per_class_megabytes(ring: &Ring<usize>) -> f64 {
    let node_count: usize =
        list_classes().iter().map(|needs| ring.class(needs).nodes().count()).sum();
    node_count as f64 * f64::from(WEIGHT * 160 * 8) / 1e6
}
