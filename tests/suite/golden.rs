//! Golden routes and fingerprints. The contents of users' caches depend on the key-to-node
//! mapping, so these values must never change.

use compact_ketama::{KeyHasher, Kind, Node, Ring, Router, Side, Sites};

use crate::model::order::list_names;
use crate::support::*;

fn create_fleet() -> Vec<Node> {
    vec![
        Node::new("cache-a:8080")
            .with_weight(3)
            .with_capabilities(["eu", "ssd"])
            .with_zone("rack-1"),
        Node::new("unix:/run/cache.sock").with_host("blade-7").with_pins([5]),
        Node::new("[2001:db8::1]:80").with_weight(2),
        Node::from_addr("[2001:db8::2]:80".parse().unwrap()),
        Node::from_addr("10.0.0.1:80".parse().unwrap()).with_weight(5),
    ]
}

fn compute_checksum(lines: impl Iterator<Item = String>) -> u32 {
    crc32fast::hash(lines.collect::<Vec<_>>().join("\n").as_bytes())
}

#[test]
fn orders_and_fingerprints_are_stable() {
    for (kind, expected) in [
        (Kind::V1, "5a975853 0d7d174a0168091b"),
        #[cfg(feature = "v2")]
        (Kind::V2 { point_multiple: 160 }, "5a975853 0d7d174a0168091b"),
        #[cfg(feature = "v2")]
        (Kind::V2 { point_multiple: 16 }, "0cd1bbda fd86bea3cda1aabc"),
        #[cfg(feature = "v3")]
        (Kind::V3 { point_multiple: 160 }, "5a975853 0d7d174a0168091b"),
        #[cfg(feature = "v3")]
        (Kind::V3 { point_multiple: 16 }, "0cd1bbda fd86bea3cda1aabc"),
        #[cfg(feature = "v3")]
        (Kind::Smooth { point_multiple: 1 }, "856a766e 79106ba02d4e6d0e"),
        #[cfg(feature = "v3")]
        (Kind::Smooth { point_multiple: 160 }, "4467595f 3ae628284ae5ca23"),
        (Kind::Rendezvous, "1395fb79 1e9d2942d4c62b91"),
        (Kind::Partitions { count: 1024 }, "cc6fac2a 46cf06c555b8712a"),
        (Kind::Partitions { count: 100_003 }, "3250de90 e3008cf3daa8098a"),
    ] {
        let ring = Ring::new(kind, create_fleet()).unwrap();
        let order_checksum = compute_checksum(
            generate_keys(20_000).map(|key| list_names(ring.walk(&key)).join(" ")),
        );
        assert_eq!(format!("{order_checksum:08x} {}", ring.fingerprint()), expected, "{kind}");
    }
}

#[test]
fn replicas_are_stable_for_each_spread() {
    use compact_ketama::Spread;

    let zoned_nodes = create_nodes(10).zip(["a", "a", "b", "c"].into_iter().cycle());
    let ring = Ring::new(Kind::V1, zoned_nodes.map(|(node, zone)| node.with_zone(zone))).unwrap();
    let checksum_replicas = |spread| {
        let select_replicas =
            |key: String| ring.walk(&key).replicas(5).spread(spread).best_effort();
        format!(
            "{:08x}",
            compute_checksum(
                generate_keys(5_000)
                    .map(|key| list_names(select_replicas(key).iter().copied()).join(" "))
            )
        )
    };
    assert_eq!(
        [Spread::Zone, Spread::Host, Spread::EvenZones].map(checksum_replicas),
        ["79dbd392", "ee3bc215", "19abf026"]
    );
}

#[test]
fn a_fingerprint_covers_a_named_nodes_address() {
    let get_fingerprint =
        |node| Router::new(Ring::new(Kind::V1, [node]).unwrap()).snapshot().fingerprint();
    let [no_addr, addr_as_name, first_addr, second_addr] =
        ["", "a:80", "10.0.0.1:80", "10.0.0.2:80"]
            .map(|addr| get_fingerprint(Node::new("a:80").with_addr(addr)));
    assert_eq!(no_addr, addr_as_name);
    assert_ne!(no_addr, first_addr);
    assert_ne!(first_addr, second_addr);
}

#[test]
fn migrated_keys_and_router_fingerprints_are_stable() {
    let router = Router::at_site(Ring::new(Kind::V1, create_fleet()).unwrap(), "ams");
    let summarize_state = || {
        let moved_key_checksum = compute_checksum(
            generate_keys(50_000).filter(|key| router.route(key).side() == Side::Next),
        );
        format!("{moved_key_checksum:08x} {}", router.snapshot().fingerprint())
    };
    assert_eq!(summarize_state(), "00000000 9572f27567496b39");
    router.begin(Kind::Rendezvous, []).unwrap();
    router.set_percent(to_percent(0.01)).unwrap();
    assert_eq!(summarize_state(), "849e15c1 4d2a7918d17fd312");
    router.set_percent(to_percent(12.5)).unwrap();
    router.set_sites(Sites::only(["lhr", "ams"])).unwrap();
    assert_eq!(summarize_state(), "98780497 57f42b1b3b3fb476");
}

#[cfg(all(feature = "serde", feature = "v2"))]
#[test]
fn routes_of_a_fleet_file_with_every_field_are_stable() {
    use compact_ketama::config::{Fleet, Format};

    let fleet = Fleet::parse(include_str!("../data/every-field.toml"), Format::Toml).unwrap();
    let router = fleet.router::<String>(Some("ams")).unwrap();
    let addr_checksum = compute_checksum(
        generate_keys(20_000).map(|key| router.route(&key).owner().unwrap().payload().clone()),
    );
    assert_eq!(
        format!("{addr_checksum:08x} {}", router.snapshot().fingerprint()),
        "f933d752 deb221e55eddb932"
    );
}

#[test]
fn routes_are_stable_for_each_key_hash_and_with_a_drain() {
    let create_fleet_with_drain = || {
        create_fleet().into_iter().enumerate().map(|(index, node)| node.with_drained(index == 2))
    };
    let cases = [
        Ring::new(Kind::V1, create_fleet_with_drain()),
        Ring::new(Kind::V1.hashed_with(KeyHasher::XXH3), create_fleet()),
        Ring::new(Kind::V1.hashed_with(KeyHasher::MD5), create_fleet()),
        Ring::new(Kind::V1.hashed_with(KeyHasher::FNV1A_64), create_fleet()),
        Ring::new(Kind::Rendezvous.hashed_with(KeyHasher::XXH3.with_tag(*b"{}")), create_fleet()),
    ];
    assert_eq!(
        cases.map(|ring| summarize_routes(&ring.unwrap())),
        [
            "ccd2db97 104f86ddd7182965",
            "907a369b ad52a5e30a7d7971",
            "af926122 5c8af3e4b7bcce10",
            "17c1f56a 2361f0e449f82f2f",
            "4e3b50b7 59d3e6825892f9aa"
        ]
    );
}

#[cfg(feature = "memcached")]
#[test]
fn routes_are_stable_for_each_memcached_client() {
    use compact_ketama::MemcachedClient::*;

    let create_unit_weight_nodes = || create_fleet().into_iter().map(|node| node.with_weight(1));
    let create_client_ring =
        |client| Ring::new(Kind::Memcached { client }, create_unit_weight_nodes()).unwrap();
    assert_eq!(
        [Libmemcached, Twemproxy, Spymemcached]
            .map(|client| summarize_routes(&create_client_ring(client))),
        ["074561be b117a612c6940124", "da1efe02 61ecedd56dfb99e1", "9d84a6c1 ce2b52dca3f4a52d"]
    );
}

#[test]
fn migrated_keys_are_stable_with_a_site_percentage() {
    let router = Router::at_site(Ring::new(Kind::V1, create_fleet()).unwrap(), "ams");
    router.begin(Kind::V1.hashed_with(KeyHasher::XXH3), []).unwrap();
    router.set_percent(to_percent(5.0)).unwrap();
    router.set_site_percent("ams", Some(to_percent(40.0))).unwrap();
    let moved_key_checksum = compute_checksum(
        generate_keys(50_000).filter(|key| router.route(key).side() == Side::Next),
    );
    assert_eq!(
        format!("{moved_key_checksum:08x} {}", router.snapshot().fingerprint()),
        "07eab47e 6f4b6713b292bf72"
    );
}

/// Formats a checksum of the walks of plain, tagged and numeric keys, and the ring's fingerprint.
fn summarize_routes(ring: &Ring) -> String {
    let walks = generate_keys(5_000).zip(0u64..).flat_map(|(key, number)| {
        [ring.walk(&key), ring.walk(&format!("{{{key}}}:tail")), ring.walk(number)]
    });
    format!(
        "{:08x} {}",
        compute_checksum(walks.map(|walk| list_names(walk).join(" "))),
        ring.fingerprint()
    )
}
