//! The list of fault scenarios.

use std::ops::Range;

use super::fleet::{HotKeyBehavior, MILLISECOND, SECOND, Scenario, Symptom};

/// The start and end of most faults, in seconds.
const FAULT_PERIOD: Range<u64> = 20..100;

pub fn create_scenarios() -> Vec<Scenario> {
    use Symptom::{Fails, Hangs, Refuses, Slow};
    let new = Scenario::new;
    let create_one_faulty = |name, symptom| new(name).with_fault(0..1, FAULT_PERIOD, symptom);
    let create_half_faulty =
        |name, symptom| new(name).with_node_count(20).with_fault(0..10, FAULT_PERIOD, symptom);
    let create_low_traffic = |name, symptom| {
        new(name).with_request_rate(1).with_duration(900).with_fault(0..1, 20..620, symptom)
    };
    let create_large_fleet =
        |name| new(name).with_node_count(2000).with_request_rate(2000).with_duration(170);
    // The fleet runs at half of its capacity.
    let create_busy_fleet =
        |name| new(name).with_request_rate(7500).with_capacity(30).with_duration(120);
    // LLM servers, which respond in 10 to 30 seconds.
    let create_llm_fleet = |name| {
        let scenario = new(name)
            .with_node_count(8)
            .with_request_rate(10)
            .with_duration(1800)
            .with_timeout(120)
            .with_default_policy();
        Scenario { latency: 10 * SECOND, ..scenario }
    };
    let create_refusing_fleet = |name, faulty_count, node_count| {
        new(name)
            .with_node_count(node_count)
            .with_fault(0..faulty_count, FAULT_PERIOD, Refuses)
            .without_any_retry()
    };
    // Node 0 alternates between `period` seconds down and `period` seconds up.
    let create_flapping_fleet = |name, period: u64| {
        let mut scenario = new(name);
        for start in (20..140).step_by(2 * period as usize) {
            scenario = scenario.with_fault(0..1, start..start + period, Refuses);
        }
        scenario
    };
    // Each node in turn is faulty for `downtime` seconds, and the next follows after `gap` seconds.
    let create_rolling_restart = |name, node_count: usize, downtime: u64, gap: u64, symptom| {
        let get_start = |node: usize| 20 + node as u64 * (downtime + gap);
        let mut scenario =
            new(name).with_node_count(node_count).with_duration(get_start(node_count) + 70);
        for node in 0..node_count {
            let start = get_start(node);
            scenario = scenario.with_fault(node..node + 1, start..start + downtime, symptom);
        }
        scenario
    };
    vec![
        new("healthy"),
        new("healthy, bounded").with_request_rate(1000).with_bounded_load(),
        create_one_faulty("refuses", Refuses),
        create_one_faulty("hangs", Hangs(1.0)),
        create_one_faulty("hangs 30%", Hangs(0.3)),
        create_one_faulty("fails 100%, no retry", Fails(1.0)).without_retry(),
        create_one_faulty("fails 30%", Fails(0.3)),
        create_one_faulty("fails 5%", Fails(0.05)),
        create_one_faulty("fails 5%, no retry", Fails(0.05)).without_retry(),
        create_one_faulty("slow 0.5 s", Slow(500 * MILLISECOND)),
        create_one_faulty("slow 3 s", Slow(3 * SECOND)),
        new("all slow 3 s").with_fault(0..10, FAULT_PERIOD, Slow(3 * SECOND)),
        new("slow URLs 30%").with_request_rate(20).with_duration(900).with_slow_url_share(0.3),
        new("bad URLs 1%").with_bad_url_share(0.01),
        new("bad URLs 20%").with_bad_url_share(0.2),
        create_one_faulty("hangs 60%", Hangs(0.6)),
        create_one_faulty("hangs 60%, bad URLs 0.1%", Hangs(0.6)).with_bad_url_share(0.001),
        create_one_faulty("fails 30%, bad URLs 5%", Fails(0.3)).with_bad_url_share(0.05),
        new("refuses 5 s, hot bad URL")
            .with_duration(600)
            .with_fault(0..1, 20..25, Refuses)
            .with_hot_key(0.5, HotKeyBehavior::Fails),
        new("hot bad URL, no retry").with_hot_key(0.3, HotKeyBehavior::Fails).without_retry(),
        create_one_faulty("one key, refuses", Refuses).with_hot_key(1.0, HotKeyBehavior::Succeeds),
        new("2 nodes, bad 20%, no retry")
            .with_node_count(2)
            .with_bad_url_share(0.2)
            .without_retry(),
        new("class of 2, bad 20%").with_class_size(2).with_bad_url_share(0.2),
        create_large_fleet("2000 nodes, origin out")
            .with_origin_outage(FAULT_PERIOD, 1.0)
            .with_cached_share(0.5),
        new("origin out").with_origin_outage(FAULT_PERIOD, 1.0),
        new("origin out, 50% cached").with_origin_outage(FAULT_PERIOD, 1.0).with_cached_share(0.5),
        new("refuses 5 s, origin out")
            .with_fault(0..1, 20..25, Refuses)
            .with_origin_outage(24..90, 1.0),
        create_half_faulty("half refuse", Refuses),
        create_half_faulty("half fail", Fails(1.0)),
        new("all refuse").with_fault(0..10, FAULT_PERIOD, Refuses),
        create_flapping_fleet("flaps 2 s", 2),
        create_rolling_restart("rolling restart", 10, 20, 5, Refuses),
        create_low_traffic("1/s, refuses", Refuses),
        create_low_traffic("1/s, fails, no retry", Fails(1.0)).without_retry(),
        create_low_traffic("1/s, hangs, bad URLs 20%", Hangs(1.0)).with_bad_url_share(0.2),
        create_one_faulty("2 nodes, refuses", Refuses).with_node_count(2),
        create_one_faulty("2 nodes, hangs", Hangs(1.0)).with_node_count(2),
        create_rolling_restart("2 nodes, restart", 2, 70, 15, Refuses),
        create_large_fleet("2000 nodes, refuses").with_fault(0..20, FAULT_PERIOD, Refuses),
        create_large_fleet("2000 nodes, hangs").with_fault(0..20, FAULT_PERIOD, Hangs(1.0)),
        create_large_fleet("2000 nodes, half refuse").with_fault(0..1000, FAULT_PERIOD, Refuses),
        create_large_fleet("2000 nodes, slow URLs 30%").with_slow_url_share(0.3),
        create_one_faulty("class of 1, refuses", Refuses).with_class_size(1),
        create_rolling_restart("class of 2, restart, 503s", 2, 70, 15, Fails(1.0))
            .with_node_count(10)
            .with_class_size(2),
        create_busy_fleet("busy"),
        create_busy_fleet("hot key for 10 s")
            .with_hot_key(0.5, HotKeyBehavior::Succeeds)
            .with_hot_key_period(20..30),
        create_busy_fleet("hot key for 10 s, bounded")
            .with_hot_key(0.5, HotKeyBehavior::Succeeds)
            .with_hot_key_period(20..30)
            .with_bounded_load(),
        create_busy_fleet("surge for 10 s").with_surge(20..30, 3),
        create_busy_fleet("busy, half refuse, bounded")
            .with_fault(0..5, 20..30, Refuses)
            .with_bounded_load(),
        new("key wrong on owner, 1%").with_hot_key(0.01, HotKeyBehavior::FailsOnOwner),
        new("key wrong on owner, 10%").with_hot_key(0.1, HotKeyBehavior::FailsOnOwner),
        create_one_faulty("hangs, short timeout", Hangs(1.0)).with_timeout(1),
        create_one_faulty("hangs 10%", Hangs(0.1)),
        create_one_faulty("fails 60%, no retry", Fails(0.6)).without_retry(),
        create_one_faulty("3 nodes, fails 50%", Fails(0.5)).with_node_count(3),
        create_one_faulty("class of 3, hangs", Hangs(1.0)).with_node_count(40).with_class_size(3),
        create_half_faulty("half hang", Hangs(1.0)),
        create_flapping_fleet("flaps 15 s", 15),
        create_rolling_restart("rolling restart, hangs", 10, 15, 5, Hangs(1.0)),
        new("origin fails 30%").with_origin_outage(FAULT_PERIOD, 0.3),
        new("100 nodes, 10 fail 40%").with_node_count(100).with_request_rate(1000).with_fault(
            0..10,
            FAULT_PERIOD,
            Fails(0.4),
        ),
        create_busy_fleet("busy, one hangs").with_fault(0..1, 20..40, Hangs(1.0)),
        create_busy_fleet("surge, bounded").with_surge(20..30, 3).with_bounded_load(),
        new("30 nodes, all slow 3 s").with_node_count(30).with_request_rate(1000).with_fault(
            0..30,
            FAULT_PERIOD,
            Slow(3 * SECOND),
        ),
        create_llm_fleet("LLM, healthy"),
        Scenario { burst_size: 8, ..create_llm_fleet("LLM, bursts of 8").with_request_rate(4) },
        create_llm_fleet("LLM, hangs").with_fault(0..1, 200..1000, Hangs(1.0)),
        create_llm_fleet("LLM, refuses").with_fault(0..1, 200..1000, Refuses),
        create_llm_fleet("LLM, fails, no retry")
            .with_fault(0..1, 200..1000, Fails(1.0))
            .without_retry(),
        create_one_faulty("hangs, default policy", Hangs(1.0)).with_default_policy(),
        create_refusing_fleet("3 of 6 refuse, never retry", 3, 6).with_request_rate(1000),
        create_refusing_fleet("90 of 100 refuse, never retry", 90, 100).with_request_rate(1000),
        create_refusing_fleet("all refuse, never retry", 10, 10),
        create_busy_fleet("busy, all refuse for 40 s").with_fault(0..10, 20..60, Refuses),
    ]
}
