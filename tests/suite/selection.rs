//! Tiers, candidates and preferred nodes.

use std::collections::{HashMap, HashSet};

use compact_ketama::{
    Attempts, Change, Failover, Health, Kind, Needs, Node, Outcome, Percent, Policy, Ring, Route,
    Router, Unavailable,
};

use crate::model::order::list_names;
use crate::support::*;

/// Creates the local, remote and backup tiers. Each node's payload is its tier's index.
fn create_zoned_nodes(tier_sizes: [u32; 3]) -> impl Iterator<Item = Node<usize>> {
    let tiers = (0..3).flat_map(move |tier| (0..tier_sizes[tier]).map(move |_| tier));
    (0..).zip(tiers).map(|(number, tier)| {
        create_node(number)
            .with_capabilities([["local", "remote", "backup"][tier]])
            .with_payload(tier)
    })
}

fn create_router(kind: Kind, tier_sizes: [u32; 3]) -> Router<usize> {
    Router::new(Ring::new(kind, create_zoned_nodes(tier_sizes)).unwrap())
}

fn create_local_first_needs() -> Needs {
    Needs::NONE.with_tiers(["local", "remote", "backup"].map(|name| Needs::new([name])))
}

fn start_request(
    router: &Router<usize>,
    key: &str,
    policy: Policy,
    now: u64,
) -> Attempts<Route<usize>> {
    let mut attempts =
        router.route_needing(key, &create_local_first_needs()).detach().attempts(policy);
    attempts.acquire(from_millis(now)).unwrap();
    attempts
}

fn get_tier(attempts: &Attempts<Route<usize>>) -> usize {
    *attempts.node().unwrap().payload()
}

fn eject_nodes(router: &Router<usize>, indexes: std::ops::Range<usize>) {
    let snapshot = router.snapshot();
    for node in &snapshot.current().nodes()[indexes] {
        for _ in 0..5 {
            snapshot.current().report(
                Policy::default(),
                from_millis(0),
                [(node, Outcome::ConnectFailure)],
            );
        }
    }
}

#[test]
fn a_healthy_local_tier_serves_every_key_with_the_previous_owner_as_peer() {
    for kind in list_all_kinds() {
        let router = create_router(kind, [10, 20, 5]);
        router.begin(Kind::Rendezvous, []).unwrap();
        router.set_percent(Percent::FULL).unwrap();
        let local_ring = Ring::new(kind, create_nodes(10)).unwrap();
        for key in generate_keys(500) {
            let attempts = start_request(&router, &key, Policy::default(), 0);
            assert_eq!(get_tier(&attempts), 0);
            assert_eq!(attempts.failover(), None);
            let previous_owner = Some(get_owner_name(&local_ring, &key))
                .filter(|&name| name != attempts.node().unwrap().name());
            assert_eq!(attempts.peer().map(|peer| peer.name()), previous_owner);
        }
    }
}

#[test]
fn ejected_local_nodes_come_after_every_tier_and_still_get_their_trials() {
    for kind in list_all_kinds() {
        let router = create_router(kind, [10, 3, 2]);
        eject_nodes(&router, 0..10);
        let mut attempts = start_request(&router, "a", Policy::default(), 0);
        assert_eq!(attempts.failover(), Some(Failover::Ejected));
        let mut tiers = vec![get_tier(&attempts)];
        while let Ok(node) = attempts.acquire(from_millis(0)) {
            tiers.push(*node.payload());
        }
        assert_eq!(tiers, [[1; 3].as_slice(), &[2; 2], &[0; 10]].concat());

        for key in generate_keys(300) {
            start_request(&router, &key, Policy::default(), 1000).succeeded(from_millis(1000));
        }
        assert!(router.snapshot().current().nodes().iter().all(|node| node.health() == Health::Up));
    }
}

#[test]
fn spilled_keys_grow_monotonically_with_the_ejected_share() {
    let router = create_router(Kind::Rendezvous, [10, 10, 0]);
    let mut previous_spilled_keys = HashSet::new();
    for ejected_count in 1..=10 {
        eject_nodes(&router, ejected_count - 1..ejected_count);
        let spilled_keys: HashSet<_> = generate_keys(4000)
            .filter(|key| get_tier(&start_request(&router, key, Policy::default(), 0)) == 1)
            .collect();
        let expected = (1.0 - 0.14 * (10 - ejected_count) as f64).max(0.0);
        assert_near(spilled_keys.len() as f64 / 4000.0, expected, 0.025);
        assert!(previous_spilled_keys.is_subset(&spilled_keys));
        previous_spilled_keys = spilled_keys;
    }
}

#[test]
fn the_last_local_node_of_ninety_takes_only_its_share() {
    let router = create_router(Kind::V1, [90, 90, 0]);
    eject_nodes(&router, 1..90);
    let policy = Policy::default().with_load_factor(1.25).unwrap();
    let requests: Vec<_> =
        generate_keys(5000).map(|key| start_request(&router, &key, policy, 0)).collect();
    let local_count = requests.iter().filter(|attempts| get_tier(attempts) == 0).count();
    assert_near(local_count as f64, 5000.0 * 1.4 / 90.0, 25.0);
    assert!(requests.iter().any(|attempts| attempts.failover() == Some(Failover::Spilled)));
}

#[test]
fn a_tier_at_its_caps_spills_and_the_last_one_refuses() {
    let nodes = create_zoned_nodes([2, 2, 1]).map(|node| node.with_max_in_flight(2));
    let router = Router::new(Ring::new(Kind::V1, nodes).unwrap());
    let requests: Vec<_> =
        generate_keys(10).map(|key| start_request(&router, &key, Policy::default(), 0)).collect();
    assert_eq!(Vec::from_iter(requests.iter().map(get_tier)), [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]);
    let mut attempts =
        router.route_needing("a", &create_local_first_needs()).attempts(Policy::default());
    assert_eq!(attempts.acquire(from_millis(0)).err(), Some(Unavailable::Overloaded));
}

#[test]
fn a_tier_never_relaxes_the_required_capabilities() {
    let nodes = [("a", &["local"][..]), ("b", &["remote", "gpu"]), ("c", &["gpu"])];
    let ring = Ring::new(
        Kind::V1,
        nodes.map(|(name, capabilities)| Node::new(name).with_capabilities(capabilities)),
    )
    .unwrap();
    let class = ring.class(&Needs::new(["gpu"]).and(&create_local_first_needs()));
    assert_eq!([list_names(class.walk("/")), list_names(class.nodes())], [["b"]; 2]);
    let mut attempts = class.attempts("/", Policy::default());
    let tried_names =
        [(); 2].map(|()| attempts.acquire(from_millis(0)).map(|node| node.name().to_owned()));
    assert_eq!(tried_names, [Ok("b".into()), Err(Unavailable::AllTried)]);
}

#[test]
fn tiers_past_the_limit_are_refused() {
    let create_tiers = |count: u32| (0..count).map(|tier| Needs::new([tier.to_string()]));
    let nodes = (0..8).map(|number| create_node(number).with_capabilities([number.to_string()]));
    let ring = Ring::new(Kind::V1, nodes).unwrap();
    assert_eq!(
        list_names(ring.class(&Needs::NONE.with_tiers(create_tiers(8))).walk("/")),
        list_names(ring.nodes())
    );
    let error = Needs::NONE.try_with_tiers(create_tiers(9)).unwrap_err();
    assert_eq!(error.to_string(), "tiers must name at most 8 capabilities in all, got 9");
}

#[test]
fn a_hot_key_is_shared_by_its_candidates_by_weight_until_they_are_full() {
    for kind in list_all_kinds() {
        let ring = Ring::new(
            kind,
            create_weighted_nodes(&[1, 2, 3, 1, 2, 3]).map(|node| {
                let cap = 10 * node.weight();
                node.with_max_in_flight(cap)
            }),
        )
        .unwrap();
        let order: Vec<_> = ring.walk("hot").collect();
        let start_request = |_| {
            let mut attempts =
                ring.attempts("hot", Policy::default().with_candidate_count(3).unwrap());
            attempts.acquire(from_millis(0)).unwrap();
            attempts
        };
        let candidate_weight: u32 = order[..3].iter().map(|node| node.weight()).sum();
        let mut requests: Vec<_> = (0..5 * candidate_weight).map(start_request).collect();
        assert!(order[..3].iter().all(|node| node.in_flight() == 5 * node.weight()), "{kind}");
        assert_eq!(
            [requests[0].failover(), requests[1].failover()],
            [None, Some(Failover::MoreLoaded)]
        );
        requests.extend((0..5 * candidate_weight + 1).map(start_request));
        assert_eq!(
            Vec::from_iter(order[3..].iter().map(|node| node.in_flight())),
            [1, 0, 0],
            "{kind}"
        );
    }
}

#[test]
fn a_session_keeps_its_node_through_a_scale_out_a_drain_and_a_migration() {
    let router = Router::new(create_ring(Kind::V1, 3));
    let policy = Policy::default().with_warm_up(from_millis(1000)).unwrap();
    let get_owner = |key: &String| router.route(key).owner().unwrap().name().to_owned();
    let cookies: HashMap<_, _> =
        generate_keys(200).map(|key| (key.clone(), get_owner(&key))).collect();
    let assert_sessions_stay = || {
        for (key, cookie) in &cookies {
            let mut attempts = router.route(key).attempts(policy).with_preferred_node(cookie);
            assert_eq!(attempts.acquire(from_millis(5000)).unwrap().name(), cookie);
            assert!(attempts.peer().is_none_or(|peer| peer.name() != cookie));
            attempts.succeeded(from_millis(5000));
            assert_eq!(attempts.into_lease().unwrap().node().in_flight(), 1);
        }
    };
    router.set_nodes(create_nodes(9)).unwrap();
    assert_sessions_stay();
    router.update([Change::drain(create_node(0).name())]).unwrap();
    assert_sessions_stay();
    router.begin(Kind::Rendezvous, [Change::remove(create_node(1).name())]).unwrap();
    router.set_percent(Percent::FULL).unwrap();
    assert_sessions_stay();

    let mut attempts =
        router.route("a").attempts(policy).with_preferred_node(create_node(1).name());
    attempts.acquire(from_millis(9000)).unwrap();
    assert_eq!(attempts.failover(), Some(Failover::Preferred));
    assert_eq!(attempts.acquire(from_millis(9000)).unwrap().name(), get_owner(&"a".into()));
    assert_eq!(router.snapshot().current().nodes()[1].in_flight(), 0);
}

#[test]
fn an_unknown_or_unusable_preferred_node_falls_back_to_the_ring() {
    let create_eu_node = |name: &str| Node::new(name).with_capabilities(["eu"]);
    let nodes = [
        create_eu_node("healthy"),
        create_eu_node("ejected"),
        create_eu_node("full").with_max_in_flight(0),
        Node::new("ineligible"),
    ];
    let ring = Ring::new(Kind::V1, nodes).unwrap();
    report_probes(ring.node("ejected").unwrap(), false);
    for name in ["", "unknown", "ejected", "full", "ineligible"] {
        let attempts = ring.class(&Needs::new(["eu"])).attempts("/", Policy::default());
        assert_eq!(
            attempts.with_preferred_node(name).acquire(from_millis(0)).unwrap().name(),
            "healthy"
        );
    }
}

#[test]
fn tiers_and_candidates_allocate_nothing() {
    let needs = create_local_first_needs();
    let policy = Policy::default().with_load_factor(1.25).unwrap().with_candidate_count(2).unwrap();
    for kind in list_all_kinds() {
        let router = create_router(kind, [10, 10, 10]);
        eject_nodes(&router, 0..5);
        let _requests: Vec<_> =
            generate_keys(100).map(|key| start_request(&router, &key, policy, 0)).collect();
        let allocated = allocation_counter::measure(|| {
            for key in 0..500 {
                router.route_needing(key, &needs).attempts(policy).acquire(from_millis(0)).unwrap();
            }
        });
        assert_eq!(allocated.count_total, 0, "{kind}");
    }
}
