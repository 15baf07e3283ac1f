//! Concurrent readers and writers of one router.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::scope;

use compact_ketama::{Attempts, Change, Kind, Node, Percent, Policy, Ring, Route, Router, Side};

use crate::model::order::list_names;
use crate::support::*;

const _: fn() = || {
    fn assert_send_sync<T: Send + Sync + 'static>() {}
    assert_send_sync::<(Ring, Router, Route, Attempts<Route>)>();
};

#[test]
fn a_reader_sees_each_change_immediately_is_counted_and_releases_its_snapshot() {
    let router = Router::new(Ring::new(Kind::V1, [Node::new("0")]).unwrap());
    let published_number = AtomicU32::new(0);
    std::thread::scope(|scope| {
        // Use more threads than can have an exclusive shard of the router's counters.
        for mut reader in (0..20).map(|_| router.reader()) {
            let published_number = &published_number;
            scope.spawn(move || {
                for _ in 0..20_000 {
                    let min_expected = published_number.load(SeqCst);
                    let owner_number =
                        reader.route("/").owner().unwrap().name().parse::<u32>().unwrap();
                    assert!(owner_number >= min_expected);
                }
            });
        }
        for next_number in 1..200u32 {
            let addition = Change::add(Node::new(next_number.to_string()));
            router.update([Change::remove((next_number - 1).to_string()), addition]).unwrap();
            published_number.store(next_number, SeqCst);
        }
    });
    assert_eq!(router.requests(Side::Current), 20 * 20_000);

    let mut reader = router.reader();
    let mut attempts = reader.route("/").attempts(Policy::default());
    assert_eq!(attempts.acquire(std::time::Duration::ZERO).unwrap().in_flight(), 1);
    drop(attempts);
    router.update([Change::add(Node::new("last"))]).unwrap();
    assert!(router.retired_memory_usage() > 0);
    reader.release();
    assert_eq!(router.retired_memory_usage(), 0);
    assert_eq!(router.requests(Side::Current), 20 * 20_000 + 1);
}

#[test]
fn readers_see_whole_snapshots_while_a_writer_ramps_swaps_and_rolls_back() {
    // The writer moves between two kinds, with and without a ninth node.
    let kinds = [Kind::V1, Kind::Partitions { count: 256 }];
    let rings = [8, 9].map(|count| kinds.map(|kind| create_ring(kind, count)));
    let router = Router::new(create_ring(kinds[0], 8));
    let is_done = AtomicBool::new(false);
    let start_barrier = Barrier::new(3);
    let next_route_count = AtomicU32::new(0);
    let run_reader = || {
        start_barrier.wait();
        let mut route_count = 0;
        for key in
            generate_keys(1000).cycle().take_while(|_| !is_done.load(SeqCst)).take(50_000_000)
        {
            let route = router.route(&key);
            let walked_names = list_names(route.walk());
            let owners = list_names(route.owners());
            let ring_pair = &rings[walked_names.len() - 8];
            let serving_index = ring_pair
                .iter()
                .position(|ring| list_names(ring.walk(&key)) == walked_names)
                .unwrap();
            let serving_owner = get_owner_name(&ring_pair[serving_index], &key);
            let other_owner = get_owner_name(&ring_pair[1 - serving_index], &key);
            match route.side() {
                Side::Next if serving_owner != other_owner => {
                    assert_eq!(owners, [other_owner, serving_owner])
                }
                _ => assert!(owners == [serving_owner] || owners == [serving_owner, other_owner]),
            }
            if route.side() == Side::Next {
                next_route_count.fetch_add(1, SeqCst);
            }
            route_count += 1;
        }
        route_count
    };
    let route_count: u64 = scope(|scope| {
        let readers = [scope.spawn(run_reader), scope.spawn(run_reader)];
        start_barrier.wait();
        for round in 0..100 {
            let current_kind = router.snapshot().current().kind();
            let next_kind = if current_kind == kinds[0] { kinds[1] } else { kinds[0] };
            router.begin(next_kind, []).unwrap();
            router.set_percent(to_percent(30.0)).unwrap();
            router.update([Change::add(create_node(8))]).unwrap();
            router.set_percent(Percent::FULL).unwrap();
            // Wait until a reader has routed on the next ring, or the round would test nothing.
            let count_before = next_route_count.load(SeqCst);
            let wait_start = std::time::Instant::now();
            while next_route_count.load(SeqCst) == count_before
                && wait_start.elapsed().as_secs() < 5
            {
                std::thread::yield_now();
            }
            is_done.store(next_route_count.load(SeqCst) == count_before, SeqCst);
            assert!(!is_done.load(SeqCst), "the readers routed nothing");
            router.update([Change::remove(create_node(8).name())]).unwrap();
            if round % 3 == 0 { router.roll_back() } else { router.commit() }.unwrap();
            std::thread::yield_now();
        }
        is_done.store(true, SeqCst);
        readers.map(|reader| reader.join().unwrap()).iter().sum()
    });
    assert_eq!(router.requests(Side::Current) + router.requests(Side::Next), route_count);
}

#[test]
fn concurrent_writers_lose_no_update() {
    let router = &Router::new(create_ring(Kind::V1, 1));
    router.begin(Kind::Rendezvous, []).unwrap();
    scope(|scope| {
        for first_number in [100, 200, 300] {
            scope.spawn(move || {
                for number in first_number..first_number + 30 {
                    router.update([Change::add(create_node(number))]).unwrap();
                }
            });
        }
        for percent in 1..=100 {
            router.set_percent(to_percent(percent.into())).unwrap();
        }
    });
    let snapshot = router.snapshot();
    assert_eq!(Vec::from_iter(snapshot.rings().map(|(_, ring)| ring.nodes().len())), [91, 91]);
    assert_eq!(snapshot.percent_here(), Percent::FULL);
}

#[test]
fn requests_are_answered_during_a_rebuild() {
    let router = Router::new(create_ring(Kind::V1, 2));
    // `update` consumes this iterator while it holds the writer lock.
    let change_after_a_request = std::iter::once_with(|| {
        assert_eq!(
            scope(|scope| scope.spawn(|| router.route("a").walk().count()).join().unwrap()),
            2
        );
        Change::add(create_node(2))
    });
    router.update(change_after_a_request).unwrap();
    assert_eq!(router.route("a").walk().count(), 3);
}

#[test]
fn counts_are_exact_with_more_threads_than_shards() {
    let router = Router::new(create_ring(Kind::V1, 2));
    let start_barrier = Barrier::new(600);
    scope(|scope| {
        for _ in 0..600 {
            scope.spawn(|| {
                drop(router.route("a"));
                start_barrier.wait();
                for _ in 0..99 {
                    drop(router.route("a"));
                }
            });
        }
    });
    assert_eq!([Side::Current, Side::Next].map(|side| router.requests(side)), [60_000, 0]);
}
