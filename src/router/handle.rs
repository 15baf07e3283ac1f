//! A router that a balancer shares with its operator.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, time::Duration};

use super::{Router, applied::Applied};
use crate::error::BuildError;
use crate::node::Node;
use crate::placement::kind::Scheme;
use crate::request::policy::{Policy, PolicyError};
use crate::ring::Ring;

/// A [`Router`] that a balancer, such as the Pingora or tower adapter, shares with its operator.
///
/// Give the balancer a clone. The balancer's discovery sets the nodes, and the operator controls
/// migrations through [`router`](Self::router).
///
/// ```
/// use compact_ketama::{Handle, Kind, Node};
///
/// let handle = Handle::new(Kind::V1)?;
/// handle.clone().set_nodes([Node::new("a"), Node::new("b").with_weight(0)], |_| true)?;
/// assert_eq!(handle.router().route("/logo.png").owner().unwrap().name(), "a");
/// assert!(handle.last_error().unwrap().to_string().contains("weight 0"));
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
pub struct Handle<T = ()> {
    shared: Arc<SharedState<T>>,
    policy: Policy,
}

/// The state that all clones of a handle share.
struct SharedState<T> {
    router: Router<T>,
    last_error: Mutex<Option<BuildError>>,
}

impl<T> Handle<T> {
    /// Starts with no nodes. For a site or a point limit, convert an empty [`Router`].
    ///
    /// # Errors
    ///
    /// If the kind's multiple or number of partitions is out of range.
    pub fn new(scheme: impl Into<Scheme>) -> Result<Self, BuildError> {
        Ok(Router::new(Ring::new(scheme, [])?).into())
    }

    /// Warms up each node that joins over `period`. Call this before you clone the handle.
    ///
    /// # Errors
    ///
    /// As [`Policy::with_warm_up`].
    pub fn with_warm_up(self, period: Duration) -> Result<Self, PolicyError> {
        Ok(Self { policy: self.policy.with_warm_up(period)?, ..self })
    }

    /// The default policy, with this handle's warm-up.
    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// The router, to migrate, drain a node or read its health.
    #[inline]
    pub fn router(&self) -> &Router<T> {
        &self.shared.router
    }

    /// As [`Router::set_nodes`], for a balancer that cannot return an error to its caller. A node
    /// that is not listed is removed only if `is_owned` returns true for its name.
    ///
    /// # Errors
    ///
    /// As [`Router::set_nodes`]. The error is also stored for [`last_error`](Self::last_error).
    pub fn set_nodes(
        &self,
        nodes: impl IntoIterator<Item = Node<T>>,
        is_owned: impl Fn(&str) -> bool,
    ) -> Result<Applied, BuildError>
    where
        T: Clone + PartialEq,
    {
        self.record_error(self.router().set_owned_nodes(nodes, is_owned))
    }

    /// As [`set_nodes`](Self::set_nodes), for payloads that may differ although they compare equal,
    /// as Pingora's backends do. Every node gets its listed payload, and any that is not listed is
    /// removed.
    ///
    /// A node keeps its health and load if it has an [address](Node::with_addr), and that is
    /// unchanged.
    ///
    /// ```
    /// use compact_ketama::{Handle, Kind, Node};
    ///
    /// let handle = Handle::new(Kind::V1)?;
    /// for tenant in ["red", "blue"] {
    ///     handle.replace_nodes([Node::new("a").with_addr("10.0.0.1:80").with_payload(tenant)])?;
    /// }
    /// assert_eq!(*handle.router().route("/").owner().unwrap().payload(), "blue");
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`set_nodes`](Self::set_nodes).
    pub fn replace_nodes(
        &self,
        nodes: impl IntoIterator<Item = Node<T>>,
    ) -> Result<Applied, BuildError>
    where
        T: Clone,
    {
        self.record_error(self.router().replace_nodes(nodes))
    }

    fn record_error(&self, result: Result<Applied, BuildError>) -> Result<Applied, BuildError> {
        let error = match &result {
            Ok(applied) => applied.faults.first().cloned(),
            Err(error) => Some(error.clone()),
        };
        *self.lock_last_error() = error;
        result
    }

    /// The error for the latest list of nodes, or for its first invalid entry.
    pub fn last_error(&self) -> Option<BuildError> {
        self.lock_last_error().clone()
    }

    fn lock_last_error(&self) -> MutexGuard<'_, Option<BuildError>> {
        self.shared.last_error.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> From<Router<T>> for Handle<T> {
    fn from(router: Router<T>) -> Self {
        Self {
            shared: Arc::new(SharedState { router, last_error: Mutex::default() }),
            policy: Policy::default(),
        }
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), policy: self.policy }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.router().fmt(f)
    }
}
