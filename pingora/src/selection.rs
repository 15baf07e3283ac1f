//! Pingora's selection traits, over a router.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use compact_ketama::{
    Attempts, Health, Kind, Node, Policy, Ring, Route, RouteWalk, Router, Snapshot,
};
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_load_balancing::Backend;
use pingora_load_balancing::selection::{BackendIter, BackendSelection};

/// [`Ketama`](crate::Ketama)'s configuration, and the way to migrate it while it serves.
///
/// Pass a clone to one balancer. Its service discovery then sets the nodes, and you set the
/// migration percentage.
///
/// ```
/// use compact_ketama::{Kind, Percent};
/// use compact_ketama_pingora::{Handle, Ketama};
/// use pingora_load_balancing::{Backends, LoadBalancer, discovery::Static};
///
/// let handle = Handle::new(Kind::V1)?;
/// let backends = Backends::new(Static::try_from_iter(["10.0.0.1:80", "10.0.0.2:80"])?);
/// let config = Some(handle.clone());
/// let balancer = LoadBalancer::<Ketama>::from_backends_with_config(backends, config);
///
/// handle.router().begin(Kind::V2 { point_multiple: 16 }, [])?;
/// handle.router().set_percent(Percent::new(10.0)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub type Handle = compact_ketama::Handle<Backend>;

/// The handles of the live selectors that were built without a configuration. Pingora does not say
/// which selector a new one replaces, so the new one starts from the ring with the most nodes in
/// common, and then replaces its node list.
static DEFAULT_HANDLES: Mutex<Vec<Weak<Handle>>> = Mutex::new(Vec::new());
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// nginx's ring, in as little memory as this build allows.
#[cfg(feature = "v3")]
const DEFAULT_KIND: Kind = Kind::V3 { point_multiple: compact_ketama::DEFAULT_POINT_MULTIPLE };
#[cfg(not(feature = "v3"))]
const DEFAULT_KIND: Kind = Kind::V1;

/// Replaces `selection::Consistent`. Without a [`Handle`], it routes as v1 does.
/// The [crate](crate) has an example.
#[derive(Debug)]
pub struct Ketama {
    handle: Arc<Handle>,
    has_warm_up: bool,
    /// If the router rejected this backend list, a rendezvous ring of it, which has no point limit.
    ///
    /// Pingora accepts only backends from its latest list, compared by address and weight. It would
    /// skip the router's outdated backends, so the ones in this ring are returned instead.
    fallback: Option<Arc<Snapshot<Backend>>>,
}

impl BackendSelection for Ketama {
    type Iter = Candidates;
    type Config = Handle;

    fn build_with_config(backends: &BTreeSet<Backend>, handle: &Handle) -> Self {
        let fallback = handle.replace_nodes(to_nodes(backends)).err().and_then(|_| {
            let fallback_handle = Handle::new(Kind::Rendezvous).ok()?;
            fallback_handle
                .replace_nodes(to_nodes(backends))
                .ok()
                .map(|_| fallback_handle.router().snapshot())
        });
        if let Some(error) = handle.last_error() {
            log::warn!("the backend list was not fully applied: {error}");
        }
        let has_warm_up = handle.policy() != Policy::default();
        Self { handle: Arc::new(handle.clone()), has_warm_up, fallback }
    }

    fn build(backends: &BTreeSet<Backend>) -> Self {
        let lock_handles = || DEFAULT_HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
        let live_handles: Vec<_> = lock_handles().iter().filter_map(Weak::upgrade).collect();
        let rings = live_handles.iter().map(|handle| handle.router().snapshot().current().clone());
        // A sample of up to 32 names is enough to find the most similar ring.
        let sample = backends.iter().step_by(backends.len().div_ceil(32).max(1));
        let sample: Vec<_> = sample.filter_map(to_node).collect();
        let count_common_nodes =
            |ring: &Ring<_>| sample.iter().filter(|node| ring.node(node.name()).is_some()).count();
        // As in Pingora's own selector, the only limit on the point count is `u32::MAX`.
        let ring = rings.max_by_key(count_common_nodes).unwrap_or_else(|| {
            Ring::with_point_limit(DEFAULT_KIND, [], u32::MAX)
                .expect("an empty ring is always valid")
        });
        let selector = Self::build_with_config(backends, &Router::new(ring).into());

        let mut handles = lock_handles();
        handles.retain(|handle| handle.strong_count() > 0);
        handles.push(Arc::downgrade(&selector.handle));
        selector
    }

    #[inline]
    fn iter(self: &Arc<Self>, key: &[u8]) -> Candidates {
        let router = self.handle.router();
        let route = router.route(key);
        Candidates(match &self.fallback {
            None if self.has_warm_up => {
                Order::Warming(route.attempts(self.handle.policy()), EPOCH.elapsed())
            }
            None => Order::Plain(route.into_walk()),
            Some(latest) => Order::Fallback(Box::new(FallbackWalk {
                serving: router.snapshot(),
                latest: latest.clone(),
                serving_walk: route.into_walk(),
                latest_walk: latest.route(key).into_walk(),
            })),
        })
    }
}

/// A key's backends, best first, each once.
#[derive(Debug)]
pub struct Candidates(Order);

#[derive(Debug)]
enum Order {
    Plain(RouteWalk<Backend>),
    Warming(Attempts<Route<Backend>>, Duration),
    Fallback(Box<FallbackWalk>),
}

impl BackendIter for Candidates {
    #[inline]
    fn next(&mut self) -> Option<&Backend> {
        match &mut self.0 {
            Order::Plain(walk) => {
                walk.find_node(|node| node.health() != Health::Drained).map(|node| node.payload())
            }
            Order::Warming(attempts, now) => attempts.acquire(*now).ok().map(|node| node.payload()),
            Order::Fallback(walk) => walk.next(),
        }
    }
}

/// Yields the latest backends that are in the serving ring, in its order, and then the new ones.
#[derive(Debug)]
struct FallbackWalk {
    serving: Arc<Snapshot<Backend>>,
    latest: Arc<Snapshot<Backend>>,
    serving_walk: RouteWalk<Backend>,
    latest_walk: RouteWalk<Backend>,
}

impl FallbackWalk {
    fn next(&mut self) -> Option<&Backend> {
        let latest = self.latest.current();
        let known_node = self.serving_walk.find_node(|node| {
            node.health() != Health::Drained && latest.node(node.name()).is_some()
        });
        let is_new = |name: &str| {
            self.serving.rings().all(|(_, ring)| ring.node(name).is_none())
                && self.serving.kept_out().all(|other| other != name)
        };
        let name =
            known_node.or_else(|| self.latest_walk.find_node(|node| is_new(node.name())))?.name();
        latest.node(name).map(|node| node.payload())
    }
}

fn to_nodes(backends: &BTreeSet<Backend>) -> impl Iterator<Item = Node<Backend>> {
    backends.iter().filter_map(to_node)
}

/// `None` for a Unix socket with no path.
fn to_node(backend: &Backend) -> Option<Node<Backend>> {
    let addr_node = match &backend.addr {
        SocketAddr::Inet(addr) => Node::from_addr(*addr),
        #[cfg(unix)]
        SocketAddr::Unix(addr) => {
            let addr = format!("unix:{}", addr.as_pathname()?.display());
            Node::new(&addr).with_addr(addr)
        }
    };
    let node = match backend.ext.get::<Node>() {
        Some(named_node) => named_node.clone().with_addr(addr_node.addr()),
        None => addr_node,
    };
    Some(
        node.with_weight(backend.weight.try_into().unwrap_or(u32::MAX))
            .with_payload(backend.clone()),
    )
}
