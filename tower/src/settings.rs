//! The settings that a balancer shares with its requests.

use std::{sync::Arc, time::Duration};

use compact_ketama::{Lease, Outcome, Policy, Router};
use tower::{BoxError, Service};

use crate::selector::BackendAttempts;
use crate::{backend::Backend, discovery::Discovery, reporter::Reporter};

pub(crate) type ResponsePredicate<T> = Arc<dyn Fn(&T) -> bool + Send + Sync>;
type RouteFinder<S, R> =
    Arc<dyn Fn(&R, &Router<Backend<S>>, Policy) -> BackendAttempts<S> + Send + Sync>;
type NameGetter<R> = Arc<dyn Fn(&R) -> Option<&str> + Send + Sync>;
type RequestCopier<R> = Arc<dyn Fn(&R) -> Option<R> + Send + Sync>;
type LeaseKeeper<T, S> = Arc<dyn Fn(&mut T, Lease<Backend<S>>) + Send + Sync>;

pub(crate) struct Settings<S: Service<R>, R> {
    pub(crate) discovery: Arc<Discovery<S>>,
    pub(crate) find_route: RouteFinder<S, R>,
    pub(crate) get_preferred_node: Option<NameGetter<R>>,
    pub(crate) policy: Policy,
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) max_retry_count: u32,
    /// If `None`, a retry replays the request that the `Exchange` has recorded.
    pub(crate) copy_request: Option<RequestCopier<R>>,
    pub(crate) is_failure: Option<ResponsePredicate<S::Response>>,
    pub(crate) is_busy: Option<ResponsePredicate<S::Response>>,
    pub(crate) keep_lease: Option<LeaseKeeper<S::Response, S>>,
    pub(crate) reporter: Reporter<S>,
    /// As a bound on the `Service` impl, this conversion would keep rustc from proving that an
    /// `async fn` that calls the balancer is `Send`.
    pub(crate) box_error: fn(S::Error) -> BoxError,
}

impl<S: Service<R>, R> Settings<S, R> {
    #[inline]
    pub(crate) fn route_request(&self, request: &R) -> BackendAttempts<S> {
        let attempts = (self.find_route)(request, self.discovery.handle.router(), self.policy);
        match self.get_preferred_node.as_ref().and_then(|get_name| get_name(request)) {
            Some(name) => attempts.with_preferred_node(name),
            None => attempts,
        }
    }

    #[inline]
    pub(crate) fn get_outcome(&self, response: &S::Response) -> Outcome {
        let is_match = |predicate: &Option<ResponsePredicate<_>>| {
            predicate.as_ref().is_some_and(|predicate| predicate(response))
        };
        if is_match(&self.is_busy) {
            Outcome::Busy
        } else if is_match(&self.is_failure) {
            Outcome::Failure
        } else {
            Outcome::Success
        }
    }
}

impl<S: Service<R>, R> Clone for Settings<S, R> {
    fn clone(&self) -> Self {
        Self {
            discovery: self.discovery.clone(),
            find_route: self.find_route.clone(),
            get_preferred_node: self.get_preferred_node.clone(),
            copy_request: self.copy_request.clone(),
            is_failure: self.is_failure.clone(),
            is_busy: self.is_busy.clone(),
            keep_lease: self.keep_lease.clone(),
            reporter: self.reporter.clone(),
            ..*self
        }
    }
}
