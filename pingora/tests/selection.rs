//! The adapter, inside Pingora's `LoadBalancer`.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use compact_ketama::{BuildError, Change, Kind, Percent};
use compact_ketama_pingora::{Handle, Ketama};
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_load_balancing::health_check::TcpHealthCheck;
use pingora_load_balancing::selection::consistent::KetamaConfig;
use pingora_load_balancing::selection::{BackendIter, BackendSelection, Consistent};
use pingora_load_balancing::{Backend, Backends, LoadBalancer, discovery::ServiceDiscovery};

/// The addresses are only hashed. Nothing connects to them.
fn create_backends(numbers: std::ops::Range<usize>) -> BTreeSet<Backend> {
    numbers
        .map(|n| Backend::new_with_weight(&format!("10.0.0.{n}:80"), 1 + n % 3).unwrap())
        .collect()
}

fn generate_keys() -> impl Iterator<Item = Vec<u8>> {
    (0..2000).map(|number| format!("/static/{number}.jpg").into())
}

fn get_first_choices<S: BackendSelection<Iter: BackendIter>>(selector: S) -> Vec<Option<Backend>> {
    let selector = Arc::new(selector);
    generate_keys().map(|key| selector.iter(&key).next().cloned()).collect()
}

#[derive(Clone, Default)]
struct Discovery(Arc<Mutex<BTreeSet<Backend>>>);

#[async_trait]
impl ServiceDiscovery for Discovery {
    async fn discover(&self) -> pingora_core::Result<(BTreeSet<Backend>, HashMap<u64, bool>)> {
        Ok((self.0.lock().unwrap().clone(), HashMap::new()))
    }
}

impl Discovery {
    fn create_balancer(&self, handle: &Handle) -> LoadBalancer<Ketama> {
        LoadBalancer::from_backends_with_config(
            Backends::new(Box::new(self.clone())),
            Some(handle.clone()),
        )
    }

    /// Publishes `backends`, updates `balancer`, and returns each key's first choice.
    async fn update_backends(
        &self,
        balancer: &LoadBalancer<Ketama>,
        backends: BTreeSet<Backend>,
    ) -> Vec<Option<Backend>> {
        *self.0.lock().unwrap() = backends;
        balancer.update().await.unwrap();
        generate_keys().map(|key| balancer.select(&key, 256)).collect()
    }
}

#[test]
fn the_first_choice_matches_consistent_also_after_a_merge() {
    let mut initial_backends = create_backends(0..30);
    initial_backends.insert(Backend::new("[2001:db8::1]:80").unwrap());
    let _predecessor = Ketama::build(&initial_backends);
    for backends in [initial_backends, create_backends(1..31), BTreeSet::new()] {
        assert_eq!(
            get_first_choices(Ketama::build(&backends)),
            get_first_choices(Consistent::build(&backends))
        );
    }
}

#[test]
fn each_backend_is_offered_once() {
    let path = std::os::unix::net::SocketAddr::from_pathname("/run/cache.sock").unwrap();
    let mut expected = create_backends(0..5);
    expected.insert(Backend { addr: SocketAddr::Unix(path), weight: 1, ext: Default::default() });
    let mut input = expected.clone();
    input.extend(
        [("10.0.0.2:80", 1), ("10.0.0.9:80", 0)]
            .map(|(addr, weight)| Backend::new_with_weight(addr, weight).unwrap()),
    );

    let mut candidates = Arc::new(Ketama::build(&input)).iter(b"key");
    let mut offered_backends: Vec<_> = std::iter::from_fn(|| candidates.next().cloned()).collect();
    offered_backends.sort();
    assert_eq!(offered_backends, Vec::from_iter(expected));
}

#[tokio::test]
async fn a_migration_continues_across_discovery_updates() {
    let handle = Handle::new(Kind::V1).unwrap();
    let discovery = Discovery::default();
    let balancer = discovery.create_balancer(&handle);
    let router = handle.router();
    discovery.update_backends(&balancer, create_backends(0..20)).await;
    router.begin(Kind::V2 { point_multiple: 16 }, []).unwrap();

    let grown_backends = create_backends(0..21);
    assert_eq!(
        discovery.update_backends(&balancer, grown_backends.clone()).await,
        get_first_choices(Consistent::build(&grown_backends))
    );
    assert_eq!(
        Vec::from_iter(router.snapshot().rings().map(|(_, ring)| ring.nodes().len())),
        [21, 21]
    );

    router.set_percent(Percent::FULL).unwrap();
    router.commit().unwrap();
    let v2 =
        Consistent::build_with_config(&grown_backends, &KetamaConfig { point_multiple: Some(16) });
    assert_eq!(discovery.update_backends(&balancer, grown_backends).await, get_first_choices(v2));
}

#[tokio::test]
async fn refused_backends_leave_the_ring_serving() {
    let handle = Handle::new(Kind::V1).unwrap();
    let discovery = Discovery::default();
    let balancer = discovery.create_balancer(&handle);
    let before = discovery.update_backends(&balancer, create_backends(0..4)).await;
    let mut overweight_backends = create_backends(0..4);
    overweight_backends.insert(Backend::new_with_weight("10.0.0.9:80", usize::MAX).unwrap());
    assert_eq!(discovery.update_backends(&balancer, overweight_backends).await, before);
    assert!(matches!(handle.last_error(), Some(BuildError::TooManyPoints { .. })));
    discovery.update_backends(&balancer, create_backends(0..5)).await;
    assert_eq!(handle.last_error(), None);
}

fn to_addrs(choices: Vec<Option<Backend>>) -> Vec<String> {
    choices.into_iter().map(|backend| backend.unwrap().addr.to_string()).collect()
}

#[tokio::test]
async fn every_key_is_served_when_every_backend_is_refused() {
    let create_overweight_backends = |numbers| {
        let set_max_weight = |backend| Backend { weight: usize::MAX, ..backend };
        create_backends(numbers).into_iter().map(set_max_weight).collect::<BTreeSet<_>>()
    };
    let handle = Handle::new(Kind::V1).unwrap();
    let discovery = Discovery::default();
    let balancer = discovery.create_balancer(&handle);
    let before = to_addrs(discovery.update_backends(&balancer, create_backends(0..4)).await);
    assert_eq!(
        to_addrs(discovery.update_backends(&balancer, create_overweight_backends(0..4)).await),
        before
    );
    let new_addrs =
        to_addrs(discovery.update_backends(&balancer, create_overweight_backends(10..14)).await);
    assert_eq!(BTreeSet::from_iter(new_addrs).len(), 4);
    assert_eq!(
        to_addrs(get_first_choices(Ketama::build(&create_overweight_backends(0..4)))).len(),
        2000
    );
}

#[tokio::test]
async fn operator_overrides_persist_across_discovery_updates() {
    let handle = Handle::new(Kind::V1).unwrap();
    let discovery = Discovery::default();
    let balancer = discovery.create_balancer(&handle);
    let router = handle.router();
    let before = to_addrs(discovery.update_backends(&balancer, create_backends(0..4)).await);
    router.begin(Kind::V1, [Change::reweight("10.0.0.0:80", 9)]).unwrap();
    let mut discovered_backends = create_backends(1..4);
    discovered_backends.insert(Backend::new_with_weight("10.0.0.0:80", 9).unwrap());
    assert_eq!(to_addrs(discovery.update_backends(&balancer, discovered_backends).await), before);

    router.update([Change::drain("10.0.0.1:80")]).unwrap();
    router.snapshot().current().node("10.0.0.2:80").unwrap().drain();
    let used_addrs = BTreeSet::from_iter(to_addrs(
        discovery.update_backends(&balancer, create_backends(0..5)).await,
    ));
    assert!(used_addrs.iter().eq(["10.0.0.0:80", "10.0.0.3:80", "10.0.0.4:80"]), "{used_addrs:?}");
}

#[tokio::test]
async fn a_backend_that_joins_warms_up() {
    let second = std::time::Duration::from_secs(1);
    for (period, expected_moved_range) in [(86_400 * second, 0..10), (second / 20, 100..1000)] {
        let handle = Handle::new(Kind::V1).unwrap().with_warm_up(period).unwrap();
        let discovery = Discovery::default();
        let balancer = discovery.create_balancer(&handle);
        let before = to_addrs(discovery.update_backends(&balancer, create_backends(0..4)).await);
        discovery.update_backends(&balancer, create_backends(0..5)).await;
        std::thread::sleep(second / 10);
        let after = to_addrs(discovery.update_backends(&balancer, create_backends(0..5)).await);
        let moved_count = before.iter().zip(&after).filter(|(old, new)| old != new).count();
        assert!(expected_moved_range.contains(&moved_count));
    }
}

#[tokio::test]
async fn the_one_healthy_backend_is_always_found() {
    let listeners = [(); 8].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let addrs = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
    let mut balancer = LoadBalancer::<Ketama>::try_from_iter(addrs).unwrap();
    let _healthy_listener = listeners.into_iter().next();
    balancer.set_health_check(TcpHealthCheck::new());
    balancer.backends().run_health_check(false).await;
    assert!(
        generate_keys()
            .all(|key| balancer.select(&key, 8).unwrap().addr == SocketAddr::Inet(addrs[0]))
    );
}

#[derive(Clone, Debug, PartialEq)]
struct Tenant(&'static str);

fn label_backends(backends: BTreeSet<Backend>, tenant: &'static str) -> BTreeSet<Backend> {
    let label = |mut backend: Backend| {
        backend.ext.insert(Tenant(tenant));
        backend
    };
    backends.into_iter().map(label).collect()
}

#[test]
fn a_selector_gives_only_the_ext_of_its_own_list() {
    let handle = Handle::new(Kind::V1).unwrap();
    let mut selectors = Vec::new();
    for (tenant, backend_count) in [("red", 8), ("green", 8), ("blue", 9)] {
        let backends = label_backends(create_backends(0..backend_count), tenant);
        selectors.push(Ketama::build(&backends));
        for selector in [Ketama::build(&backends), Ketama::build_with_config(&backends, &handle)] {
            for backend in get_first_choices(selector) {
                assert_eq!(backend.unwrap().ext.get(), Some(&Tenant(tenant)));
            }
        }
    }
    let first = get_first_choices(selectors.remove(0));
    assert!(first.iter().flatten().all(|backend| backend.ext.get() == Some(&Tenant("red"))));
}

#[tokio::test]
async fn a_named_backend_keeps_its_keys_at_a_new_address_and_has_its_capabilities() {
    let list_pods = |subnet: u8, weight: usize| {
        let create_pod = |number: u8| {
            let addr = format!("10.0.{subnet}.{number}:80");
            let mut backend = Backend::new_with_weight(&addr, weight).unwrap();
            let node = compact_ketama::Node::new(format!("pod-{number}"));
            backend.ext.insert(node.with_capabilities((number == 3).then_some("gpu")));
            backend
        };
        (0..6).map(create_pod).collect::<BTreeSet<_>>()
    };
    let discovery = Discovery::default();
    let handle = Handle::new(Kind::V1).unwrap();
    let balancer = discovery.create_balancer(&handle);
    let before = discovery.update_backends(&balancer, list_pods(1, 1)).await;
    let after = discovery.update_backends(&balancer, list_pods(2, 1)).await;
    for (before, after) in before.into_iter().zip(after) {
        let expected = before.unwrap().addr.to_string().replace("10.0.1.", "10.0.2.");
        assert_eq!(after.unwrap().addr.to_string(), expected);
    }

    let reweighted_choices = discovery.update_backends(&balancer, list_pods(2, 5)).await;
    assert!(reweighted_choices.into_iter().all(|backend| backend.unwrap().weight == 5));
    let route = handle.router().route_needing("a", &compact_ketama::Needs::new(["gpu"]));
    assert_eq!(route.owner().unwrap().payload().addr.to_string(), "10.0.2.3:80");
}
