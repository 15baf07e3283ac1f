//! Routes that outlive the snapshot that they were made on.

use std::sync::Arc;

use compact_ketama::{Kind, Ring, Router};

use crate::support::*;

#[test]
fn an_owned_walk_stays_on_its_snapshot() {
    let router = Router::new(Ring::new(Kind::V1, create_weighted_nodes(&[100, 1, 1])).unwrap());
    let expected: Vec<_> = router.route("a").walk().map(|node| node.name().to_owned()).collect();
    let mut walk = router.route("a").into_walk();
    router.set_nodes([create_node(7)]).unwrap();
    let walked_names: Vec<_> =
        std::iter::from_fn(|| Some(walk.next_node()?.name().to_owned())).collect();
    assert_eq!(walked_names.len(), 3);
    assert_eq!(walked_names, expected);
}

#[test]
fn a_detached_route_retains_its_ring_without_the_shared_reference_count() {
    let payload = Arc::new(());
    let nodes = [create_node(0).with_payload(payload.clone())];
    let router = Router::new(Ring::new(Kind::V1, nodes).unwrap());
    let count_references = || Arc::strong_count(&router.snapshot());
    let idle_reference_count = count_references();
    // The first thread to detach a route uses the snapshot itself.
    drop(router.route("key").detach());
    let detached_route =
        std::thread::scope(|scope| scope.spawn(|| router.route("key").detach()).join().unwrap());
    assert_eq!(count_references(), idle_reference_count);
    router.set_nodes([]).unwrap();
    assert_eq!(Arc::strong_count(&payload), 2);
    assert!(router.retired_memory_usage() > V1_BYTES_PER_NODE);
    drop(detached_route);
    assert_eq!(router.retired_memory_usage(), 0);
    assert_eq!(Arc::strong_count(&payload), 1);
}
