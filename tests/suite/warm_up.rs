//! Drains, warm-up and peer fill, with simulated caches on a fake clock.

use std::collections::{HashMap, HashSet};

use compact_ketama::{Change, Kind, Needs, Policy, Ring, Router};

use crate::model::order::list_names;
use crate::support::*;

const KEY_COUNT: usize = 3000;
const WARM_UP_MILLIS: u64 = 10_000;

fn create_warm_up_policy() -> Policy {
    Policy::default().with_warm_up(from_millis(WARM_UP_MILLIS)).unwrap()
}

/// Caches that fill from the named peer if it has the key, and else from the origin.
struct CacheTier {
    router: Router,
    caches: HashMap<String, HashSet<String>>,
    /// The node that served each key in the latest call to `request_all_keys`.
    serving_nodes: Vec<String>,
    now_millis: u64,
}

#[derive(Debug, Default, PartialEq)]
struct RequestCounts {
    /// The keys that were served by another node than last time.
    moved_key_count: usize,
    origin_fetch_count: usize,
}

impl CacheTier {
    fn with_warm_caches(kind: Kind) -> Self {
        let mut tier = Self {
            router: Router::new(create_ring(kind, 8)),
            caches: HashMap::new(),
            serving_nodes: Vec::new(),
            now_millis: 0,
        };
        assert_eq!(
            tier.request_all_keys(),
            RequestCounts { moved_key_count: 0, origin_fetch_count: KEY_COUNT }
        );
        tier
    }

    fn request_all_keys(&mut self) -> RequestCounts {
        let mut serving_nodes = Vec::new();
        let mut origin_fetch_count = 0;
        for key in generate_keys(KEY_COUNT) {
            let mut attempts = self.router.route(&key).attempts(create_warm_up_policy());
            let node = attempts.acquire(from_millis(self.now_millis)).unwrap().name().to_owned();
            let is_cached_on =
                |name: &str| self.caches.get(name).is_some_and(|cache| cache.contains(&key));
            let is_peer_hit = attempts.peer().is_some_and(|peer| is_cached_on(peer.name()));
            if !is_cached_on(&node) && !is_peer_hit {
                origin_fetch_count += 1;
            }
            attempts.succeeded(from_millis(self.now_millis));
            self.caches.entry(node.clone()).or_default().insert(key);
            serving_nodes.push(node);
        }
        let moved_key_count =
            serving_nodes.iter().zip(&self.serving_nodes).filter(|(new, old)| new != old).count();
        self.serving_nodes = serving_nodes;
        RequestCounts { moved_key_count, origin_fetch_count }
    }

    /// Advances the clock by an hour, and evicts from each cache the keys that it no longer serves.
    fn expire_unused_keys(&mut self) {
        self.now_millis += 3_600_000;
        self.caches.clear();
        for (key, node) in generate_keys(KEY_COUNT).zip(&self.serving_nodes) {
            self.caches.entry(node.clone()).or_default().insert(key);
        }
    }

    #[track_caller]
    fn assert_keys_move_without_origin_fetch(&mut self) {
        let mut moved_key_count = 0;
        for _ in 0..=4 {
            let counts = self.request_all_keys();
            assert_eq!(counts.origin_fetch_count, 0, "{counts:?}");
            moved_key_count += counts.moved_key_count;
            self.now_millis += WARM_UP_MILLIS / 4;
        }
        assert!(moved_key_count > KEY_COUNT / 20, "{moved_key_count} keys moved");
        self.expire_unused_keys();
    }
}

#[test]
fn joins_drains_returns_and_removals_fetch_nothing_from_the_origin() {
    for kind in list_all_kinds() {
        let mut tier = CacheTier::with_warm_caches(kind);
        let [first_name, second_name] =
            [create_node(1), create_node(2)].map(|node| node.name().to_owned());
        for changes in [
            vec![
                Change::add(create_node(8)),
                Change::add(create_node(9)),
                Change::add(create_node(10)),
            ],
            vec![Change::drain(&first_name), Change::drain(&second_name)],
            vec![Change::resume(&first_name), Change::resume(&second_name)],
            vec![Change::reweight(&first_name, 3)],
            vec![Change::drain(&second_name)],
        ] {
            tier.router.update(changes).unwrap();
            tier.assert_keys_move_without_origin_fetch();
        }
        tier.router.update([Change::remove(second_name)]).unwrap();
        assert_eq!(tier.request_all_keys(), RequestCounts::default());
    }
}

#[test]
fn a_migration_and_its_late_rollback_fetch_nothing_from_the_origin() {
    let mut tier = CacheTier::with_warm_caches(Kind::V1);
    tier.router.begin(Kind::Rendezvous, []).unwrap();
    for percent in [40.0, 100.0, 50.0, 0.0] {
        tier.router.set_percent(to_percent(percent)).unwrap();
        tier.assert_keys_move_without_origin_fetch();
    }
}

#[test]
fn a_new_node_gains_keys_linearly_and_loses_none() {
    let mut tier = CacheTier::with_warm_caches(Kind::Rendezvous);
    let initial_nodes = tier.serving_nodes.clone();
    tier.router.update([Change::add(create_node(8).with_weight(8))]).unwrap();
    for tenths in 0..=12 {
        let previous_nodes = tier.serving_nodes.clone();
        tier.request_all_keys();
        let is_new = |name: &String| name == "10.0.0.8:80";
        for (index, node) in tier.serving_nodes.iter().enumerate() {
            if !is_new(node) {
                assert_eq!(*node, initial_nodes[index]);
                assert!(!is_new(&previous_nodes[index]), "key {index} left the new node");
            }
        }
        let share =
            tier.serving_nodes.iter().filter(|name| is_new(name)).count() as f64 / KEY_COUNT as f64;
        // The new node ramps up to half of the total weight, in ten equal steps.
        assert_near(share, 0.05 * f64::from(tenths.min(10)), 0.03);
        tier.now_millis += WARM_UP_MILLIS / 10;
    }
}

#[test]
fn a_node_warms_up_after_an_ejection_but_not_at_start_up_nor_when_all_are_new() {
    let router = Router::new(create_ring(Kind::V1, 0));
    let count_non_owner_requests = |now| {
        let is_sent_to_non_owner = |key: &String| {
            let mut attempts = router.route(key).attempts(create_warm_up_policy());
            attempts.acquire(from_millis(now)).unwrap().id()
                != attempts.route().owner().unwrap().id()
        };
        generate_keys(500).filter(is_sent_to_non_owner).count()
    };
    router.set_nodes(create_nodes(4)).unwrap();
    assert_eq!(count_non_owner_requests(0), 0);
    for has_passed in [false, true] {
        report_probes(&router.snapshot().current().nodes()[0], has_passed);
    }
    assert!(count_non_owner_requests(0) > 80);
    router.set_nodes((4..8).map(create_node)).unwrap();
    assert_eq!(count_non_owner_requests(0), 0);
}

#[test]
fn a_drained_node_gets_no_request_through_any_interface_but_gets_purges() {
    for kind in list_all_kinds() {
        let router = Router::new(create_ring(kind, 3));
        router.begin(Kind::Rendezvous, []).unwrap();
        let drained_name = router.route("a").owner().unwrap().name().to_owned();
        let _retained_snapshot = router.snapshot();
        router.update([Change::drain(&drained_name)]).unwrap();
        let snapshot = router.snapshot();
        assert_eq!(router.retired_memory_usage(), 0, "both tables are reused");

        let route = router.route("a");
        let replicas = route.walk().replicas(3).best_effort();
        let mut walk = router.route("a").into_walk();
        let mut attempts = router.route("a").attempts(create_warm_up_policy());
        let mut chosen_names =
            list_names(route.walk().chain(route.owner()).chain(replicas.iter().copied()));
        chosen_names
            .extend(list_names(snapshot.owner_of_each(["a"]).flatten().chain(walk.next_node())));
        chosen_names.push(attempts.acquire(from_millis(0)).unwrap().name());
        assert_eq!(chosen_names.len(), 8, "{chosen_names:?}");
        assert!(!chosen_names.contains(&drained_name.as_str()), "{chosen_names:?}");
        assert_eq!(
            [attempts.peer().unwrap().name(), list_names(route.owners())[0]],
            [&drained_name; 2]
        );
        assert!(
            router
                .route("a")
                .attempts(create_warm_up_policy().without_failover())
                .acquire(from_millis(0))
                .is_err()
        );
    }
}

#[test]
fn the_peer_is_a_full_owner_but_never_an_ejected_or_ineligible_node() {
    let unlabelled_ring = create_ring(Kind::V1, 3);
    let [owner_name, _, third_name] = list_names(unlabelled_ring.walk("hot")).try_into().unwrap();
    let ring: Ring = unlabelled_ring
        .update([owner_name, third_name].map(|name| Change::relabel(name, ["eu"])))
        .unwrap();
    let policy = Policy::default().with_exact_load_factor(1.0).unwrap();
    let start_request = || {
        let mut attempts = ring.class(&Needs::new(["eu"])).attempts("hot", policy);
        attempts.acquire(from_millis(0)).unwrap();
        attempts
    };
    let first_request = start_request();
    let overflow_request = start_request();
    assert!(first_request.peer().is_none());
    assert_eq!(overflow_request.peer().unwrap().name(), owner_name);
    report_probes(ring.node(owner_name).unwrap(), false);
    assert!(overflow_request.peer().is_none());
    report_probes(ring.node(owner_name).unwrap(), true);
    assert_eq!(first_request.peer().unwrap().name(), third_name);
}

fn select_name(router: &Router, key: &str, policy: Policy, now: u64) -> String {
    router.route(key).attempts(policy).acquire(from_millis(now)).unwrap().name().to_owned()
}

#[test]
fn a_scale_out_moves_nothing_at_first_and_then_follows_the_ramped_weights() {
    for kind in list_all_kinds() {
        let router = Router::new(create_ring(kind, 2));
        let select_all = |now| {
            Vec::from_iter(
                generate_keys(KEY_COUNT)
                    .map(|key| select_name(&router, &key, create_warm_up_policy(), now)),
            )
        };
        let initial_names = select_all(0);
        router.set_nodes(create_nodes(10)).unwrap();
        assert_eq!(select_all(0), initial_names, "{kind}");
        // At a quarter of their weight, eight new nodes weigh as much as the two old ones.
        let kept_count = select_all(WARM_UP_MILLIS / 4)
            .iter()
            .zip(&initial_names)
            .filter(|(new_name, old_name)| new_name == old_name)
            .count();
        assert_near(kept_count as f64 / KEY_COUNT as f64, 0.5, 0.07);
    }
}

#[test]
fn nodes_that_are_equally_cold_keep_their_own_keys() {
    let router = Router::new(create_ring(Kind::V1, 2));
    router.set_nodes((2..10).map(create_node)).unwrap();
    for (key, now) in generate_keys(KEY_COUNT).zip((0..).step_by(3)) {
        assert_eq!(
            select_name(&router, &key, create_warm_up_policy(), now),
            router.route(&key).owner().unwrap().name()
        );
    }
}

#[test]
fn the_ramp_starts_with_the_first_request_whatever_its_policy_or_its_node() {
    let router = Router::new(create_ring(Kind::V1, 4));
    router.set_nodes(create_nodes(5)).unwrap();
    // A second update before any request must keep the new node's pending warm-up.
    router.update([Change::relabel(create_node(0).name(), ["eu"])]).unwrap();
    let get_owner = |key: &str| router.route(key).owner().unwrap().name().to_owned();
    let other_key = generate_keys(100).find(|key| get_owner(key) != create_node(4).name()).unwrap();
    select_name(&router, &other_key, Policy::default(), 0);
    for key in generate_keys(500) {
        assert_eq!(select_name(&router, &key, create_warm_up_policy(), 3_600_000), get_owner(&key));
    }
}
