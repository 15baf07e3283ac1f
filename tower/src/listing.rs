//! Reads a discovery stream, and publishes its nodes to the router.

use std::collections::{HashMap, HashSet};
use std::task::{Context, Poll};
use std::{hash::Hash, pin::Pin, sync::Arc};

use arc_swap::ArcSwap;
use compact_ketama::Node;
use tower::BoxError;
use tower::discover::{Change, Discover};

use crate::backend::{Backend, Handle};

/// Turns a discovery key into a node. It is shared so that a builder can replace it.
pub(crate) type NodeDescriber<K> = Arc<ArcSwap<Box<dyn Fn(&K) -> Node + Send + Sync>>>;

/// A [`Listing`] whose stream's type is erased, so that a balancer's type can be named.
pub(crate) trait ListingReader<S>: Send {
    /// Applies all waiting changes, in one rebuild. Returns whether more may be waiting.
    fn read_changes(&mut self, handle: &Handle<S>, context: &mut Context<'_>) -> bool;

    /// Whether the stream is open and lists no backend.
    fn awaits_backend(&self) -> bool;
}

pub(crate) struct Listing<D: Discover> {
    /// `None` once the stream has ended.
    stream: Option<Pin<Box<D>>>,
    describe_node: NodeDescriber<D::Key>,
    nodes: HashMap<D::Key, Node<Backend<D::Service>>>,
    /// The names that the stream has removed, until the router has removed them too.
    removed_names: HashSet<String>,
}

impl<D: Discover<Key: Hash>> Listing<D> {
    pub(crate) fn new(stream: D, describe_node: NodeDescriber<D::Key>) -> Self {
        let stream = Some(Box::pin(stream));
        Self { stream, describe_node, nodes: HashMap::new(), removed_names: HashSet::new() }
    }

    /// Returns whether the list has changed.
    fn record_change(
        &mut self,
        handle: &Handle<D::Service>,
        change: Change<D::Key, D::Service>,
    ) -> bool {
        let is_insertion = matches!(change, Change::Insert(..));
        let old_node = match change {
            Change::Insert(key, service) => {
                let node = self.describe_node.load()(&key);
                let backend = find_or_create_backend(handle, &node, service);
                self.nodes.insert(key, node.with_payload(backend))
            }
            Change::Remove(key) => self.nodes.remove(&key),
        };
        self.removed_names.extend(old_node.as_ref().map(|node| node.name().to_owned()));
        is_insertion || old_node.is_some()
    }

    fn publish_nodes(&mut self, handle: &Handle<D::Service>) {
        let is_removed = |name: &str| self.removed_names.contains(name);
        if handle.set_nodes(self.nodes.values().cloned(), is_removed).is_ok() {
            self.removed_names.clear();
        }
        if let Some(error) = handle.last_error() {
            tracing::warn!(%error, "not all backends are as discovery lists them");
        }
    }
}

impl<D> ListingReader<D::Service> for Listing<D>
where
    D: Discover<Key: Hash + Send, Service: Send + Sync, Error: Into<BoxError>> + Send,
{
    fn read_changes(&mut self, handle: &Handle<D::Service>, context: &mut Context<'_>) -> bool {
        let mut has_changed = false;
        let mut has_failed = false;
        // Stop at an error, so that a stream that yields only errors cannot block the thread.
        while !has_failed
            && let Some(stream) = &mut self.stream
            && let Poll::Ready(change) = stream.as_mut().poll_discover(context)
        {
            match change {
                Some(Ok(change)) => has_changed |= self.record_change(handle, change),
                Some(Err(error)) => {
                    let error: BoxError = error.into();
                    tracing::warn!(%error, "discovery failed; the known backends go on serving");
                    has_failed = true;
                }
                None => self.stream = None,
            }
        }
        if has_changed {
            self.publish_nodes(handle);
        }
        has_changed || has_failed
    }

    fn awaits_backend(&self) -> bool {
        self.stream.is_some() && self.nodes.is_empty()
    }
}

/// If the router has a node with the same name and address, replaces its service in place, so that
/// its load is preserved.
fn find_or_create_backend<S>(handle: &Handle<S>, node: &Node, service: S) -> Backend<S> {
    let snapshot = handle.router().snapshot();
    let mut nodes_with_same_name = snapshot.rings().filter_map(|(_, ring)| ring.node(node.name()));
    let Some(existing_node) =
        nodes_with_same_name.find(|existing_node| existing_node.addr() == node.addr())
    else {
        return Backend::new(service);
    };
    existing_node.payload().0.store(service.into());
    existing_node.payload().clone()
}
