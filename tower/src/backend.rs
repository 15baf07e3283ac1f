//! A service as a node's payload, and the router that holds them.

use std::sync::Arc;

use arc_swap::ArcSwap;

/// Migrates a [`Balance`](crate::Balance), or drains its backends, while it serves.
///
/// Use each handle for one balancer, and its clones.
///
/// ```
/// use compact_ketama::{Kind, Percent};
///
/// let handle = compact_ketama_tower::Handle::<()>::new(Kind::V1)?;
/// handle.router().begin(Kind::V3 { point_multiple: 16 }, [])?;
/// handle.router().set_percent(Percent::new(10.0)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub type Handle<S> = compact_ketama::Handle<Backend<S>>;

/// A service, as a node's payload. Two are equal if one is a clone of the other.
///
/// ```
/// use compact_ketama::{Change, Kind, Node};
/// use compact_ketama_tower::{Backend, Handle};
/// # let service = ();
///
/// // Stage a backend before discovery announces it, so that the migration percentage applies.
/// let new_node = Node::new("10.0.0.9:80").with_payload(Backend::new(service));
/// Handle::new(Kind::V1)?.router().begin(Kind::V1, [Change::add(new_node)])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Backend<S>(pub(crate) Arc<ArcSwap<S>>);

impl<S> Backend<S> {
    /// Wraps a service.
    pub fn new(service: S) -> Self {
        Self(ArcSwap::from_pointee(service).into())
    }

    #[inline]
    pub(crate) fn clone_service(&self) -> S
    where
        S: Clone,
    {
        S::clone(&self.0.load())
    }
}

impl<S> Clone for Backend<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> PartialEq for Backend<S> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
