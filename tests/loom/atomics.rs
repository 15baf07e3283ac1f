//! Checks the library's own code for in-flight caps, trials, ejections and health events under
//! every thread interleaving.
#![allow(unexpected_cfgs, reason = "the included files name the library's features")]
#![allow(dead_code, reason = "the included files have more than the atomics")]

#[path = "../../src/health/cause.rs"]
mod cause;
#[path = "../../src/health/clock.rs"]
mod clock;
#[path = "../../src/health/detector.rs"]
mod detector;
#[path = "../../src/health/load.rs"]
mod load;
#[path = "../../src/health/notifier.rs"]
mod notifier;
#[path = "../../src/health/rules.rs"]
mod rules;
#[path = "../../src/health/status_word.rs"]
mod status_word;

use clock::Millis;
use detector::{Event, State};
use loom::sync::atomic::{self, AtomicU32, Ordering::SeqCst};
use loom::sync::{Arc, Mutex};
use rules::{MAX_PENALTY, Rules};
use status_word::AtomicStatus;

const RULES: Rules = Rules { failure_threshold: 2, ..Rules::DEFAULT };
const FAILURE: Event =
    Event::Failure { penalty: MAX_PENALTY, may_eject: true, cause: cause::EjectionCause::Failures };

/// Runs `task` on `thread_count` threads, and counts the calls that return true.
fn count_successes<S: 'static>(
    shared: &Arc<S>,
    thread_count: usize,
    task: fn(&S, usize) -> bool,
) -> usize {
    let spawn_task = |index| {
        let shared = shared.clone();
        loom::thread::spawn(move || task(&shared, index))
    };
    let threads: Vec<_> = (1..thread_count).map(spawn_task).collect();
    let main_result = task(shared, 0);
    let results = threads.into_iter().map(|thread| thread.join().unwrap()).chain([main_result]);
    results.filter(|&has_succeeded| has_succeeded).count()
}

fn eject_node(status: &AtomicStatus) {
    for _ in 0..RULES.failure_threshold {
        status.apply(0, FAILURE, &RULES, Millis(0));
    }
}

#[test]
fn exactly_two_of_three_threads_get_a_slot_under_a_cap_of_two() {
    loom::model(|| {
        let load = Arc::new(load::Load::default());
        assert_eq!(count_successes(&load, 3, |load, _| load.try_start(|count| count < 2)), 2);
        assert_eq!(load.in_flight(), 2);
    });
}

#[test]
fn a_cap_holds_while_requests_finish() {
    // With no bound on preemptions, three threads that retry take many minutes.
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let shared = Arc::new((load::Load::default(), AtomicU32::new(0)));
        let served_count = count_successes(&shared, 3, |(load, holder_count), _| {
            let has_slot = load.try_start(|count| count < 1);
            if has_slot {
                assert_eq!(holder_count.fetch_add(1, SeqCst), 0);
                holder_count.fetch_sub(1, SeqCst);
                load.finish();
            }
            has_slot
        });
        assert!(served_count >= 1);
        let (load, _) = &*shared;
        assert_eq!(load.in_flight(), 0);
    });
}

#[test]
fn concurrent_failures_eject_a_node_once() {
    loom::model(|| {
        let status = Arc::new(AtomicStatus::default());
        let ejection_count = count_successes(&status, 3, |status, _| {
            let transition = status.apply(0, FAILURE, &RULES, Millis(0));
            transition.is_some_and(|transition| !transition.after.is_healthy())
        });
        assert_eq!(ejection_count, 1);
        assert_eq!(status.load().state, State::Ejected { trial_at: 1000, pass_count: 0 });
    });
}

#[test]
fn one_thread_claims_a_trial() {
    loom::model(|| {
        let status = Arc::new(AtomicStatus::default());
        eject_node(&status);
        let claim_trial = |status: &AtomicStatus, _| {
            status.apply(1, Event::TrialRequested, &RULES, Millis(1000)).is_some()
        };
        assert_eq!(count_successes(&status, 3, claim_trial), 1);
    });
}

#[test]
fn events_alternate_and_end_with_the_latest_state() {
    loom::model(|| {
        let shared = Arc::new((
            AtomicStatus::default(),
            notifier::Notifier::default(),
            // Whether each event is an ejection. The first entry is the initial, healthy state.
            Mutex::new(vec![false]),
        ));
        count_successes(&shared, 2, |(status, notifier, events), index| {
            if index == 0 {
                eject_node(status);
            } else {
                status.apply(1, Event::TrialCompleted, &RULES, Millis(0));
            }
            let record_event = |cause: Option<()>| events.lock().unwrap().push(cause.is_some());
            notifier.notify(|| (!status.load().is_healthy()).then_some(()), record_event);
            true
        });
        let (status, _, events) = &*shared;
        let events = events.lock().unwrap();
        assert!(events.windows(2).all(|pair| pair[0] != pair[1]));
        assert_eq!(events.last(), Some(&!status.load().is_healthy()));
    });
}
