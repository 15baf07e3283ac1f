//! One ring with capabilities, beside a pingora-ketama ring for each class.

mod common;

use common::*;
use compact_ketama::{Needs, Ring};

const CAPABILITIES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// One class for each subset of `CAPABILITIES`.
const CLASS_COUNT: usize = 1 << CAPABILITIES.len();

fn main() {
    pin_to_one_core();
    print_header();
    let keys = generate_default_keys();
    for fleet in FLEETS {
        compare_one_capability(fleet, &keys);
    }
    compare_all_classes(&keys);
}

/// Times lookups in classes of 50%, 10% and 1% of the nodes, all on one ring.
fn compare_one_capability(fleet: Fleet, keys: &[&[u8]]) {
    let servers = fleet.servers();
    let mut rng = fastrand::Rng::with_seed(4);
    let classes = [50, 10, 1].map(|percent| {
        let eligible_count = (servers.len() * percent / 100).max(1);
        (format!("{percent}%"), rng.choose_multiple(servers.iter().copied(), eligible_count))
    });
    let create_labelled_node = |server| {
        let member_classes =
            classes.iter().filter(|(_, eligible_servers)| eligible_servers.contains(server));
        create_node(server).with_capabilities(member_classes.map(|(name, _)| name))
    };
    let ring = Ring::new(v3(fleet.multiple), servers.iter().map(create_labelled_node)).unwrap();

    for (capability, eligible_servers) in &classes {
        let name = format!("{} capability on {capability} of nodes", fleet.name);
        let needs = Needs::new([capability]);
        let peers = create_peer_lookup_jobs(eligible_servers, fleet.multiple, keys);
        let find_owner = |key: &[u8]| ring.class(&needs).owner(key).map(|node| *node.payload());
        let ours = Job::per_key(keys, find_owner);
        compare_jobs(&name, &ours, &peers, Some(1.0));
    }
}

/// `class` is a bit mask over `CAPABILITIES`.
fn list_capabilities(class: usize) -> impl Iterator<Item = &'static str> {
    (0..CAPABILITIES.len()).filter(move |bit| class >> bit & 1 == 1).map(|bit| CAPABILITIES[bit])
}

fn compare_all_classes(keys: &[&[u8]]) {
    let servers = DC.servers();
    let mut rng = fastrand::Rng::with_seed(5);
    let mut draw_mask =
        |_| (0..CAPABILITIES.len()).map(|bit| usize::from(rng.f64() < 0.7) << bit).sum();
    let server_masks: Vec<(Server, usize)> =
        servers.iter().map(|&server| (server, draw_mask(server))).collect();
    let build = || {
        let nodes = server_masks
            .iter()
            .map(|(server, mask)| create_node(server).with_capabilities(list_capabilities(*mask)));
        Ring::new(v3(DC.multiple), nodes).unwrap()
    };
    let list_eligible = |class: usize| -> Vec<Server> {
        server_masks
            .iter()
            .filter(|(_, mask)| class & !mask == 0)
            .map(|(server, _)| *server)
            .collect()
    };
    let build_peers = || -> Vec<_> {
        (0..CLASS_COUNT).map(|class| Peer::v2(&list_eligible(class), DC.multiple).build()).collect()
    };

    let name = "dc, 32 classes, build";
    let ours = Job::per_call(build);
    let rival = Job::per_call(build_peers);
    compare_jobs(name, &ours, &[rival], Some(30.0));

    let shared_ring = build();
    let mut peers = Vec::new();
    let peer_bytes = allocation_counter::measure(|| peers = build_peers()).bytes_current as f64;
    let needs: Vec<_> =
        (0..CLASS_COUNT).map(|class| Needs::new(list_capabilities(class))).collect();
    // Random key bytes choose the class, so that consecutive lookups use different classes.
    let get_class =
        |key: &[u8]| usize::from(key[0] ^ key[1] << 1 ^ key[2] >> 1 ^ key[3]) % CLASS_COUNT;

    let name = "dc, 32 classes, mixed traffic";
    let ours = Job::per_key(keys, |key| {
        shared_ring.class(&needs[get_class(key)]).owner(key).map(|node| *node.payload())
    });
    let rival = Job::per_key(keys, |key| peers[get_class(key)].node(key));
    compare_jobs(name, &ours, &[rival], Some(5.0));

    let bytes = shared_ring.memory_usage() as f64;
    let plain_ring_bytes = create_ring(v3(DC.multiple), &servers).memory_usage() as f64;
    // Each node has weight 625, and v1 has 160 points of 8 bytes per unit of weight.
    let v1_bytes: f64 =
        (0..CLASS_COUNT).map(|class| (list_eligible(class).len() * 625 * 160 * 8) as f64).sum();
    let summary = format!(
        "{:.0} MB: {:.3}× one ring, {:.1}× less than the rival, {:.0}× less than v1 (computed)",
        bytes / 1e6,
        bytes / plain_ring_bytes,
        peer_bytes / bytes,
        v1_bytes / bytes,
    );
    print_value("dc, 32 classes, memory", summary);
}
