//! Times jobs in alternation, to cancel drift in machine speed, and prints their medians and
//! ratios.

use std::cell::RefCell;
use std::hint::black_box;
use std::time::{Duration, Instant};

/// The samples per job. Sampling stops early, after at least one, once `TIME_LIMIT` has passed.
const MAX_SAMPLE_COUNT: usize = 15;
const TIME_LIMIT: Duration = Duration::from_secs(4);
const MIN_SAMPLE_DURATION: Duration = Duration::from_millis(10);

/// A workload to time.
pub struct Job<'a> {
    /// Runs one batch of operations, and returns their time in nanoseconds.
    run_batch: RefCell<Box<dyn FnMut() -> f64 + 'a>>,
    batch_len: u64,
}

impl<'a> Job<'a> {
    /// `run_batch` times itself, and returns the nanoseconds for one operation.
    pub fn new(run_batch: impl FnMut() -> f64 + 'a) -> Self {
        Self { run_batch: RefCell::new(Box::new(run_batch)), batch_len: 1 }
    }

    /// The time for each of the `count` operations in a call. Dropping its result is not timed.
    pub fn per_operation<R>(count: usize, mut call: impl FnMut() -> R + 'a) -> Self {
        let job = Self::new(move || {
            let start = Instant::now();
            let _result = black_box(call());
            start.elapsed().as_nanos() as f64
        });
        Self { batch_len: count as u64, ..job }
    }

    pub fn per_call<R>(call: impl FnMut() -> R + 'a) -> Self {
        Self::per_operation(1, call)
    }

    /// The time for each key, when lookups may overlap.
    pub fn per_key<R>(keys: &'a [&'a [u8]], mut look_up: impl FnMut(&[u8]) -> R + 'a) -> Self {
        Self::per_operation(keys.len(), move || {
            keys.iter().for_each(|key| drop(black_box(look_up(key))))
        })
    }

    /// The time for each key, when each lookup depends on the result of the previous one.
    pub fn latency(keys: &'a [&'a [u8]], look_up: impl Fn(&[u8]) -> u16 + 'a) -> Self {
        // Adding `last & zero` makes each index depend on the previous result without changing it.
        let zero = black_box(0);
        Self::per_operation(keys.len(), move || {
            (0..keys.len()).fold(0, |last, i| look_up(keys[i + usize::from(last & zero)]))
        })
    }

    pub fn measure_median(&self) -> f64 {
        measure_medians(&[&|| self.take_sample()])[0]
    }

    /// The time that `count` operations take, from as many whole batches as cover them.
    pub fn time_operations(&self, count: u64) -> Duration {
        let batch_count = count.div_ceil(self.batch_len);
        let nanos: f64 = (0..batch_count).map(|_| self.run_batch.borrow_mut()()).sum();
        // The last batch may overshoot `count`, so scale the time down in proportion.
        let executed_count = batch_count * self.batch_len;
        Duration::from_secs_f64(nanos / 1e9 * count as f64 / executed_count as f64)
    }

    /// Runs batches for at least `MIN_SAMPLE_DURATION`, and returns the nanoseconds per operation.
    fn take_sample(&self) -> f64 {
        let start = Instant::now();
        let mut nanos = 0.0;
        let mut operation_count = 0;
        while operation_count == 0 || start.elapsed() < MIN_SAMPLE_DURATION {
            nanos += self.run_batch.borrow_mut()();
            operation_count += self.batch_len;
        }
        nanos / operation_count as f64
    }
}

fn measure_medians(samplers: &[&dyn Fn() -> f64]) -> Vec<f64> {
    let start = Instant::now();
    let mut times = vec![Vec::new(); samplers.len()];
    for round in 0..MAX_SAMPLE_COUNT {
        if round > 0 && start.elapsed() >= TIME_LIMIT {
            break;
        }
        for (samples, take_sample) in times.iter_mut().zip(samplers) {
            samples.push(take_sample());
        }
    }
    let get_median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[(times.len() - 1) / 2]
    };
    times.into_iter().map(get_median).collect()
}

pub fn print_header() {
    println!("| Case | Ours | Rival | Ratio | Target |\n|---|---|---|---|---|");
}

/// Whether the command line names this group of benchmarks, or names none.
pub fn is_selected(group: &str) -> bool {
    let mut names = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).peekable();
    names.peek().is_none() || names.any(|name| name == group)
}

/// Prints the time of `ours` and of the fastest of `rivals`. `target` is the minimum speedup.
pub fn compare_jobs(label: &str, ours: &Job, rivals: &[Job], target: Option<f64>) {
    let samplers: Vec<_> = rivals.iter().map(|rival| || rival.take_sample()).collect();
    let ours = || ours.take_sample();
    let rivals = samplers.iter().map(|sampler| sampler as &dyn Fn() -> f64);
    let times =
        measure_medians(&Vec::from_iter([&ours as &dyn Fn() -> f64].into_iter().chain(rivals)));
    let best_rival_nanos = times[1..].iter().copied().fold(f64::MAX, f64::min);
    print_comparison(label, times[0], best_rival_nanos, target);
}

pub fn print_comparison(label: &str, ours: f64, rival: f64, target: Option<f64>) {
    print_row(label, [ours, rival].map(format_nanos), rival / ours, target);
}

pub fn print_row(label: &str, [ours, rival]: [String; 2], ratio: f64, target: Option<f64>) {
    let format_target = |target: f64| {
        let rounded = (target * 100.0).round() / 100.0;
        format!("{rounded}×{}", if ratio < target { ", missed" } else { "" })
    };
    let target = target.map(format_target).unwrap_or_default();
    println!("| {label} | {ours} | {rival} | {ratio:.2}× | {target} |");
}

/// Prints a row with a single value and no comparison.
pub fn print_value(label: &str, value: impl std::fmt::Display) {
    println!("| {label} | {value} | | | |");
}

pub fn print_time(label: &str, job: Job) {
    print_value(label, format_nanos(job.measure_median()));
}

pub fn format_nanos(nanos: f64) -> String {
    match nanos {
        ..1e3 => format!("{nanos:.1} ns"),
        ..1e6 => format!("{:.1} µs", nanos / 1e3),
        _ => format!("{:.1} ms", nanos / 1e6),
    }
}
