//! [compact-ketama](compact_ketama) as a backend selection for Pingora's `LoadBalancer`.
//!
//! Put [`Ketama`] where `selection::Consistent` was. Keys keep their first choice, except on
//! points that two backends share. Each backend is offered once, Unix sockets are included, and a
//! change of backends is merged into the ring instead of rebuilding it.
//!
//! ```
//! use compact_ketama_pingora::Ketama;
//! use pingora_load_balancing::LoadBalancer;
//!
//! let balancer = LoadBalancer::<Ketama>::try_from_iter(["10.0.0.1:80", "10.0.0.2:80"])?;
//! assert!(balancer.select(b"/logo.png", 256).is_some());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A [`Handle`] chooses another kind of ring, migrates to it, drains backends and warms them up.
//! With the `v3` feature, which is on by default, the default ring takes 3 to 4 bytes a point.
//!
//! # Stable names
//!
//! A backend is hashed by its address, so a pod that gets a new address loses its keys. To keep
//! them, put a [`Node`](compact_ketama::Node) in the backend's `ext`. It gives the name that is
//! hashed, and any capabilities; the address and the weight are still the backend's.
//!
//! ```
//! use compact_ketama::Node;
//! use pingora_load_balancing::Backend;
//!
//! let mut backend = Backend::new("10.0.0.1:80")?;
//! backend.ext.insert(Node::new("cache-0").with_capabilities(["ssd"]));
//! # Ok::<(), Box<pingora_core::Error>>(())
//! ```
//!
//! Pingora ignores a list in which only an `ext` has changed, until an address or a weight does
//! too.
//!
//! # The direct route
//!
//! Pingora passes a selection only the key, and accepts only backends from it. To route by
//! capability, or for previous owners or bounded loads, call a [`Router`] from `upstream_peer`
//! instead, such as the one in a [`Handle`]. Keep the request's
//! [`Attempts`](compact_ketama::Attempts) in its context, as this package's `ketama-proxy` does.
//!
//! ```
//! use std::{net::SocketAddr, time::Duration};
//! use compact_ketama::{Attempts, Needs, Policy, Route, Router};
//! use pingora_core::{ErrorType::HTTPStatus, OrErr, Result, upstreams::peer::HttpPeer};
//!
//! type Context = Option<Attempts<Route<SocketAddr>>>;
//!
//! // Pingora calls this again for each retry, which then gets the next node.
//! fn upstream_peer(
//!     router: &Router<SocketAddr>,
//!     (url, needs): (&str, &Needs),
//!     context: &mut Context,
//!     now: Duration,
//! ) -> Result<Box<HttpPeer>> {
//!     let route_url = || router.route_needing(url, needs).detach().attempts(Policy::default());
//!     let attempts = context.get_or_insert_with(route_url);
//!     let node = attempts.acquire(now).or_err(HTTPStatus(503), "no node")?;
//!     Ok(Box::new(HttpPeer::new(node.payload(), false, String::new())?))
//! }
//! ```

mod selection;

#[cfg(doc)]
use compact_ketama::Router;
pub use selection::{Candidates, Handle, Ketama};
