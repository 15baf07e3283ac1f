//! The service, and its settings.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::{borrow::Cow, fmt, hash::Hash, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use compact_ketama::{Lease, Needs, Node, Outcome, Policy, Router};
use event_listener::EventListener;
use tower::{BoxError, Service, discover::Discover};

use crate::backend::{Backend, Handle};
use crate::listing::{Listing, ListingReader, NodeDescriber};
use crate::verdict::Exchange;
use crate::{call::Call, discovery::Discovery, error::Error, future::ResponseFuture};
use crate::{queue::Queue, reporter::Reporter, settings::Settings};

/// Sends each request, an `R`, to the backend that its key belongs to. Backends are services of
/// type `S`, and discovery's keys are of type `K`. The [crate](crate) has an example.
///
/// Clones share their backends and their queue.
pub struct Balance<S: Service<R>, R, K = ()> {
    pub(crate) settings: Arc<Settings<S, R>>,
    describe_node: Option<NodeDescriber<K>>,
    /// Whether `poll_ready` has returned `Ready` since the last call. The `Service` contract
    /// forbids returning `Pending` after that.
    is_ready: bool,
    change_listener: Option<EventListener>,
}

impl<S: Service<R, Error: Into<BoxError>>, R> Balance<S, R> {
    /// As [`new`](Self::new), for nodes that all come through
    /// [`Handle::router`](compact_ketama::Handle::router), as from a fleet file.
    pub fn without_discovery(
        handle: &Handle<S>,
        get_key: impl Fn(&R) -> (Cow<'_, [u8]>, Needs) + Send + Sync + 'static,
    ) -> Self {
        Self::from_listing(handle, None, get_key)
    }
}

impl<S: Service<R, Error: Into<BoxError>>, R, K> Balance<S, R, K> {
    /// `get_key` gives a request's key, and the capabilities that it needs. Requests whose key is
    /// empty are spread over the backends.
    ///
    /// An error from `discover` is logged, and the known backends go on serving.
    pub fn new<D>(
        handle: &Handle<S>,
        discover: D,
        get_key: impl Fn(&R) -> (Cow<'_, [u8]>, Needs) + Send + Sync + 'static,
    ) -> Self
    where
        D: Discover<Key = K, Service = S, Error: Into<BoxError>> + Send + 'static,
        K: fmt::Display + Hash + Eq + Send + 'static,
        S: Send + Sync + 'static,
    {
        let describe_node: NodeDescriber<K> =
            Arc::new(ArcSwap::from_pointee(Box::new(|key: &K| Node::new(key.to_string()))));
        let listing = Box::new(Listing::new(discover, describe_node.clone()));
        Self {
            describe_node: Some(describe_node),
            ..Self::from_listing(handle, Some(listing), get_key)
        }
    }

    fn from_listing(
        handle: &Handle<S>,
        listing: Option<Box<dyn ListingReader<S>>>,
        get_key: impl Fn(&R) -> (Cow<'_, [u8]>, Needs) + Send + Sync + 'static,
    ) -> Self {
        static KEYLESS_COUNT: AtomicU64 = AtomicU64::new(0);
        let find_route = move |request: &R, router: &Router<Backend<S>>, policy: Policy| {
            let (key, needs) = get_key(request);
            let route = if key.is_empty() {
                router.route_needing(KEYLESS_COUNT.fetch_add(1, Relaxed), &needs)
            } else {
                router.route_needing(&key, &needs)
            };
            route.detach().attempts(policy)
        };
        let settings = Settings {
            discovery: Discovery::new(handle, listing).into(),
            find_route: Arc::new(find_route),
            get_preferred_node: None,
            policy: handle.policy(),
            attempt_timeout: None,
            max_retry_count: 0,
            copy_request: None,
            is_failure: None,
            is_busy: None,
            keep_lease: None,
            reporter: Reporter { queue: None, on_attempt_end: None },
            box_error: Into::into,
        };
        Self::from_settings(settings.into())
    }
}

impl<S: Service<R>, R, K> Balance<S, R, K> {
    /// Describes each backend by its discovery key: its name, weight and capabilities.
    #[must_use]
    pub fn with_nodes(self, describe: impl Fn(&K) -> Node + Send + Sync + 'static) -> Self {
        if let Some(describe_node) = &self.describe_node {
            describe_node.store(Arc::new(Box::new(describe)));
        }
        self
    }

    /// Sets the load bound, the warm-up and the health rules. If `policy` has no warm-up, the
    /// handle's applies.
    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        let warm_up = policy.warm_up().or(self.settings.discovery.handle.policy().warm_up());
        let policy = warm_up.and_then(|period| policy.with_warm_up(period).ok()).unwrap_or(policy);
        self.edit_settings(|settings| settings.policy = policy)
    }

    /// Sends a request first to the backend that `get_name` names, as from a session's cookie. See
    /// [`Attempts::with_preferred_node`](compact_ketama::Attempts::with_preferred_node).
    #[must_use]
    pub fn with_preferred_node(
        self,
        get_name: impl Fn(&R) -> Option<&str> + Send + Sync + 'static,
    ) -> Self {
        self.edit_settings(|settings| settings.get_preferred_node = Some(Arc::new(get_name)))
    }

    /// Fails an attempt whose backend has not responded within `timeout`, with
    /// [`ErrorKind::Timeout`](crate::ErrorKind::Timeout). It needs Tokio's timer.
    #[must_use]
    pub fn with_attempt_timeout(self, timeout: Duration) -> Self {
        self.edit_settings(|settings| settings.attempt_timeout = Some(timeout))
    }

    /// Lets up to `max_len` requests wait in order for a slot, each for up to `timeout`, when every
    /// backend that they may use is at its [cap](Node::with_max_in_flight). A retry waits too.
    ///
    /// The balancer is then always ready, and a request waits for a first backend in the same way.
    /// It needs Tokio's timer.
    #[must_use]
    pub fn with_queue(self, max_len: usize, timeout: Duration) -> Self {
        let queue = Arc::new(Queue::new(max_len, timeout));
        self.edit_settings(|settings| settings.reporter.queue = Some(queue))
    }

    /// Retries a request on the next backend after a failure or a busy response, up to `max_count`
    /// times, if `copy` returns a copy of it. Return `None` for a request that must not be sent
    /// twice.
    #[must_use]
    pub fn with_retries(
        self,
        max_count: u32,
        copy: impl Fn(&R) -> Option<R> + Send + Sync + 'static,
    ) -> Self {
        self.edit_settings(|settings| {
            settings.max_retry_count = max_count;
            settings.copy_request = Some(Arc::new(copy));
        })
    }

    /// Counts a response as a backend failure if `test` returns true for it.
    #[must_use]
    pub fn failing_on(self, test: impl Fn(&S::Response) -> bool + Send + Sync + 'static) -> Self {
        self.edit_settings(|settings| settings.is_failure = Some(Arc::new(test)))
    }

    /// Treats a response as a sign that its backend is at capacity if `test` returns true for it. A
    /// busy response does not count as a failure.
    #[must_use]
    pub fn busy_on(self, test: impl Fn(&S::Response) -> bool + Send + Sync + 'static) -> Self {
        self.edit_settings(|settings| settings.is_busy = Some(Arc::new(test)))
    }

    /// Calls `hook` once as each attempt ends, with its backend's name, its outcome and its
    /// duration. With `for_http`, a successful attempt lasts until the end of its response's body.
    #[must_use]
    pub fn on_attempt_end(
        self,
        hook: impl Fn(&str, Outcome, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.edit_settings(|settings| settings.reporter.on_attempt_end = Some(Arc::new(hook)))
    }

    /// Calls `keep` with each response and its request's [`Lease`], which counts as load for as
    /// long as it lives. The queue detects a dropped lease within 50 ms. For HTTP, use `for_http`
    /// instead.
    #[must_use]
    pub fn with_lease(
        self,
        keep: impl Fn(&mut S::Response, Lease<Backend<S>>) + Send + Sync + 'static,
    ) -> Self {
        self.edit_settings(|settings| settings.keep_lease = Some(Arc::new(keep)))
    }

    pub(crate) fn from_settings(settings: Arc<Settings<S, R>>) -> Self {
        Self { settings, describe_node: None, is_ready: false, change_listener: None }
    }

    pub(crate) fn edit_settings(mut self, edit: impl FnOnce(&mut Settings<S, R>)) -> Self {
        edit(Arc::make_mut(&mut self.settings));
        self
    }

    #[inline]
    pub(crate) fn start_call(
        &mut self,
        request: R,
        exchange: Option<Box<dyn Exchange<R, S::Response>>>,
    ) -> ResponseFuture<S, R>
    where
        S: Clone,
    {
        self.is_ready = false;
        ResponseFuture::new(Call::new(self.settings.clone(), request, exchange))
    }
}

impl<S: Service<R> + Clone, R, K> Service<R> for Balance<S, R, K> {
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S, R>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let discovery = &self.settings.discovery;
        discovery.refresh();
        if discovery.awaits_backend() && !self.is_ready && self.settings.reporter.queue.is_none() {
            discovery.watch(&mut self.change_listener, context);
            if discovery.awaits_backend() {
                return Poll::Pending;
            }
        }
        self.is_ready = true;
        self.change_listener = None;
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        self.start_call(request, None)
    }
}

impl<S: Service<R>, R, K> Clone for Balance<S, R, K> {
    fn clone(&self) -> Self {
        Self {
            describe_node: self.describe_node.clone(),
            ..Self::from_settings(self.settings.clone())
        }
    }
}

impl<S: Service<R>, R, K> fmt::Debug for Balance<S, R, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let handle = &self.settings.discovery.handle;
        f.debug_struct("Balance").field("handle", handle).finish_non_exhaustive()
    }
}
