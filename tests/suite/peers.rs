//! nginx's captured routes, and pingora-ketama as an oracle.

use std::net::SocketAddr;

use compact_ketama::{Bucket, Continuum, KeyHash, Kind, Node, Ring};
use pingora_ketama as pingora;
use serde_json::Value;

use crate::support::*;

struct Capture {
    /// Each server's node, and whether nginx had it marked `down`.
    servers: Vec<(Node, bool)>,
    /// The key, and the name of the server that nginx chose.
    routes: Vec<(String, String)>,
}

fn load_capture(name: &str) -> Capture {
    let path = format!("{}/tests/data/nginx-routes/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let file: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let get_string = |value: &Value| value.as_str().unwrap().to_owned();
    let parse_server = |server: &Value| {
        let node = Node::new(get_string(&server["server"]))
            .with_weight(server["weight"].as_u64().unwrap() as u32);
        (node, server["down"] == true)
    };
    let parse_route = |route: &Value| {
        (
            get_string(&route[0]),
            get_string(&file["servers"][route[1].as_u64().unwrap() as usize]["server"]),
        )
    };
    let routes: Vec<_> = file["routes"].as_array().unwrap().iter().map(parse_route).collect();
    assert_eq!(routes.len(), 300);
    Capture {
        servers: file["servers"].as_array().unwrap().iter().map(parse_server).collect(),
        routes,
    }
}

impl Capture {
    fn build_ring(&self, kind: Kind) -> Ring<bool> {
        Ring::new(
            kind,
            self.servers.iter().map(|(node, is_down)| node.clone().with_payload(*is_down)),
        )
        .unwrap()
    }
}

#[test]
fn rings_route_as_nginx_did() {
    let capture_names = [
        "1-ipv4-equal",
        "2-mixed-weights",
        "3-hostname-noport",
        "4-ipv6",
        "4b-spellings",
        "5-unix",
        "6-down",
    ];
    for capture in capture_names.map(load_capture) {
        for ring in
            [Kind::V1, get_v2_kind(160), get_compact_kind(160)].map(|kind| capture.build_ring(kind))
        {
            for (key, server) in &capture.routes {
                assert_eq!(
                    ring.walk(key).find(|node| !node.payload()).unwrap().name(),
                    server,
                    "{key}"
                );
            }
        }
    }
}

#[test]
fn a_repeated_address_counts_once_at_its_largest_weight() {
    let capture = load_capture("7-duplicate");
    let create_bucket =
        |(node, _): &(Node, bool)| Bucket::new(node.name().parse().unwrap(), node.weight());
    let continuum = Continuum::new(&capture.servers.iter().map(create_bucket).collect::<Vec<_>>());
    for (key, server) in &capture.routes {
        assert_eq!(continuum.node(key.as_bytes()), server.parse().ok());
    }
}

#[test]
fn a_tie_goes_to_one_of_the_servers_that_nginx_might_pick_in_any_order() {
    let [forward_capture, reversed_capture] =
        ["8-collisions", "8-collisions-reversed"].map(load_capture);
    let [ring, reversed_ring] =
        [&forward_capture, &reversed_capture].map(|capture| capture.build_ring(Kind::V1));
    for ((key, forward_server), (same_key, reversed_server)) in
        forward_capture.routes.iter().zip(&reversed_capture.routes)
    {
        let owner = ring.owner(key).unwrap().name();
        assert_eq!(owner, reversed_ring.owner(same_key).unwrap().name());
        assert!(owner == forward_server || owner == reversed_server, "{key}");
    }
}

/// Generates weighted IPv4 and IPv6 addresses, with duplicates. Two of the addresses differ only in
/// scope ID, and so tie on every point.
fn generate_servers(seed: u64) -> Vec<(SocketAddr, u32)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let fixed_addrs = ["[fe80::1%1]:80", "[fe80::1%2]:80", "[::ffff:10.0.0.1]:80"]
        .map(|addr| addr.parse().unwrap());
    let random_addrs: Vec<_> = (0..rng.usize(1..60)).map(|_| create_addr(rng.u32(..300))).collect();
    random_addrs.into_iter().chain(fixed_addrs).map(|addr| (addr, rng.u32(1..20))).collect()
}

/// Expands the same code against each crate, which also shows that it compiles against both.
macro_rules! collect_routes {
    ($library:ident, $servers:expr, $version:expr) => {{
        use $library::{Bucket, Continuum, DEFAULT_POINT_MULTIPLE, NodeIterator, Version};
        assert_eq!(DEFAULT_POINT_MULTIPLE, 160);
        assert_eq!(Version::default(), Version::V1);
        let mut buckets: Vec<_> =
            $servers.iter().map(|&(addr, weight)| Bucket::new(addr, weight)).collect();
        buckets.sort();
        let continuum = Continuum::new_with_version(&buckets.clone(), $version);
        let route_key = |key: String| {
            let node_iter: NodeIterator<'_> = continuum.node_iter(key.as_bytes());
            let mut cursor = continuum.node_idx(key.as_bytes());
            let by_cursor = [(); 2].map(|()| continuum.get_addr(&mut cursor).copied());
            (
                continuum.node(key.as_bytes()),
                by_cursor,
                node_iter.take(40).copied().collect::<Vec<_>>(),
            )
        };
        assert_eq!(continuum.get_addr(&mut { usize::MAX }), None);
        generate_keys(500).map(route_key).collect::<Vec<_>>()
    }};
}

#[cfg(feature = "v2")]
#[test]
fn v2_routes_exactly_as_pingora_ketama() {
    for (seed, point_multiple) in (0..12).zip([1, 16, 160].into_iter().cycle()) {
        let servers = generate_servers(seed);
        assert_eq!(
            collect_routes!(compact_ketama, servers, Version::V2 { point_multiple }),
            collect_routes!(pingora, servers, Version::V2 { point_multiple })
        );
    }
}

#[test]
fn v1_routes_as_pingora_ketama_and_breaks_ties_as_its_v2() {
    for servers in (0..6).map(generate_servers).chain([Vec::new()]) {
        let actual = collect_routes!(compact_ketama, servers, Version::V1);
        assert_eq!(actual, collect_routes!(pingora, servers, Version::V2 { point_multiple: 160 }));
    }

    let servers: Vec<_> = (200..260).map(|number| (create_addr(number), 30)).collect();
    let ring = Ring::new(
        Kind::V1,
        servers.iter().map(|&(addr, weight)| Node::from_addr(addr).with_weight(weight)),
    )
    .unwrap();
    let model = crate::model::order::Model::new(
        Kind::V1,
        ring.nodes().iter().map(|member| member.node().clone()),
    );
    let pingora_continuum = pingora::Continuum::new(
        &servers
            .iter()
            .map(|&(addr, weight)| pingora::Bucket::new(addr, weight))
            .collect::<Vec<_>>(),
    );
    for key in generate_keys(50_000) {
        let point_index = model.points.partition_point(|point| point.hash < KeyHash::of(&key).0);
        let is_tied =
            matches!(model.points[point_index..], [first, second, ..] if first.hash == second.hash);
        assert!(
            is_tied
                || get_owner_name(&ring, &key)
                    == pingora_continuum.node(key.as_bytes()).unwrap().to_string()
        );
    }
}

#[test]
#[should_panic = "4294967360 points, over the limit of 4294967295"]
fn continuum_panics_where_pingora_ketamas_point_count_overflows() {
    Continuum::new(&[Bucket::new(create_addr(1), 26_843_546)]);
}

#[test]
#[should_panic = "has weight 0"]
fn a_bucket_with_weight_0_panics() {
    Bucket::new(create_addr(1), 0);
}
