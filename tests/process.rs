//! Process-wide memory and thread usage. This binary has one test, so that no other test allocates
//! while it measures.
#![cfg(all(target_os = "linux", feature = "v2"))]

use std::sync::Barrier;

use compact_ketama::{Kind, Node, Percent, Ring, Router};

fn read_status_field(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

fn read_resident_bytes() -> f64 {
    read_status_field("RssAnon:") * 1024.0
}

#[test]
fn a_large_ring_reports_its_memory_starts_no_thread_and_is_freed_after_its_last_request() {
    let [initial_thread_count, initial_peak_rss_kib, initial_peak_virtual_kib] =
        ["Threads:", "VmHWM:", "VmPeak:"].map(read_status_field);
    let oversized_nodes = [Node::new("heavy").with_weight(2_000_000)];
    assert!(Ring::new(Kind::V1, oversized_nodes).is_err());
    assert!(
        read_status_field("VmPeak:") - initial_peak_virtual_kib < 10_000.0,
        "a table was mapped before the refusal"
    );

    // A v3 build must not allocate a scratch copy of its points: the peak limit leaves no room.
    #[cfg(feature = "v3")]
    {
        let nodes = (0..2048).map(|number| Node::new(format!("cache-{number}")).with_weight(625));
        let _ring = Ring::new(Kind::V3 { point_multiple: 16 }, nodes).unwrap();
        let point_count = 2048.0 * 625.0 * 16.0;
        let peak_growth_bytes = (read_status_field("VmHWM:") - initial_peak_rss_kib) * 1024.0;
        assert!(peak_growth_bytes < 4.0 * point_count);
    }

    let baseline_bytes = read_resident_bytes();
    let nodes = (0..256).map(|number| Node::new(format!("cache-{number}")).with_weight(625));
    let ring = Ring::new(Kind::V2 { point_multiple: 100 }, nodes).unwrap();
    let ring_bytes = ring.memory_usage() as f64;
    assert!(((read_resident_bytes() - baseline_bytes) / ring_bytes - 1.0).abs() < 0.02);
    assert!((read_status_field("VmHWM:") - initial_peak_rss_kib) * 1024.0 < 1.1 * ring_bytes);
    // A build leaves no thread running, so a process may fork after it and build again.
    assert_eq!(read_status_field("Threads:"), initial_thread_count);

    let router = Router::new(ring);
    let barrier = Barrier::new(2);
    let policy = compact_ketama::Policy::default();
    let mut attempts = router.route("a").attempts(policy);
    attempts.acquire(std::time::Duration::ZERO).unwrap();
    let websocket_lease = attempts.into_lease().unwrap();
    // The fraction of the old ring that is resident during and after its last request.
    let [fraction_during_request, fraction_after_request] = std::thread::scope(|scope| {
        scope.spawn(|| {
            drop(router.route("a"));
            barrier.wait();
            // This thread has used the old ring and now stays idle, and must not retain the ring.
            barrier.wait();
        });
        barrier.wait();
        let last_request = router.route("a");
        router.begin(Kind::Rendezvous, []).unwrap();
        router.set_percent(Percent::FULL).unwrap();
        router.commit().unwrap();
        let bytes_during_request = read_resident_bytes();
        drop(last_request);
        let bytes_after_request = read_resident_bytes();
        barrier.wait();
        [bytes_during_request, bytes_after_request]
            .map(|resident_bytes| (resident_bytes - baseline_bytes) / ring_bytes)
    });
    assert!(fraction_during_request > 0.98, "{fraction_during_request}");
    assert!(fraction_after_request < 0.02, "{fraction_after_request}");
    assert_eq!(websocket_lease.node().in_flight(), 1);
}
