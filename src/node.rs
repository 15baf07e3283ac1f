//! The description of a server.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use smol_str::SmolStr;

use crate::error::BuildError;
use crate::heap::measure_arc_bytes;

/// A server to place keys on, with a user-defined payload.
///
/// The name is what is hashed: an address, a host name, a `unix:` path or any label. The address at
/// which the server is reached is separate, and can change without moving a key. Capabilities, zone
/// and host ignore letter case and surrounding spaces.
///
/// ```
/// use compact_ketama::Node;
///
/// let node = Node::new("cache-a:8080")
///     .with_weight(625)
///     .with_capabilities(["EU", "ssd"])
///     .with_zone("rack-1")
///     .with_payload("10.0.0.1:8080");
/// assert!(node.capabilities().eq(["eu", "ssd"]));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias("backend", "server", "endpoint", "upstream host"))]
pub struct Node<T = ()> {
    payload: T,
    pub(crate) profile: Profile,
}

/// All of a node's attributes except its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Profile {
    /// The name, followed by the address if one was given. Up to 23 bytes are stored inline.
    text: SmolStr,
    name_len: u32,
    pub(crate) weight: u32,
    /// `u32::MAX` means no limit.
    pub(crate) max_in_flight: u32,
    pub(crate) is_drained: bool,
    /// Whether the node was given an address and no name. Each program that this crate matches
    /// hashes such nodes differently.
    pub(crate) is_named_for_addr: bool,
    /// `None` if every detail has its default. That saves memory, since most nodes have no details
    /// and a service mesh holds many nodes.
    details: Option<Arc<Details>>,
}

/// The optional attributes of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Details {
    pub(crate) capabilities: Labels,
    pub(crate) zone: Option<Box<str>>,
    pub(crate) host: Option<Box<str>>,
    pub(crate) pins: Box<[u32]>,
}

impl Node {
    /// A node of weight 1, whose name is hashed as written, as nginx hashes a `server`.
    pub fn new(name: impl Into<String>) -> Self {
        Self::from_name(name.into(), false)
    }

    /// A node of weight 1, named for an address and hashed as pingora-ketama hashes it.
    ///
    /// For IPv4 it is placed as [`Node::new`] would be. For IPv6 it is not: nginx hashes the
    /// brackets of `[::1]:80`, and pingora-ketama leaves them out. On a memcached ring, the node is
    /// hashed as that client hashes a server with no name.
    pub fn from_addr(addr: SocketAddr) -> Self {
        Self::from_name(addr.to_string(), true)
    }

    pub(crate) fn from_name(name: String, is_named_for_addr: bool) -> Self {
        let name_len = name.len() as u32;
        let text = name.into();
        let profile = Profile {
            text,
            name_len,
            weight: 1,
            max_in_flight: u32::MAX,
            is_drained: false,
            is_named_for_addr,
            details: None,
        };
        Self { payload: (), profile }
    }
}

impl<T> Node<T> {
    /// Sets the node's share of the keys, relative to the other nodes. It must be at least 1.
    #[must_use]
    pub fn with_weight(mut self, weight: u32) -> Self {
        self.profile.weight = weight;
        self
    }

    /// Limits the concurrent requests that [`Attempts`](crate::Attempts) in this process send to
    /// the node. Further requests go to the next node, or are
    /// [refused](crate::Unavailable::Overloaded).
    #[must_use]
    #[doc(alias("max_conns", "maxconn", "circuit breaker"))]
    pub fn with_max_in_flight(mut self, requests: u32) -> Self {
        self.profile.max_in_flight = requests;
        self
    }

    /// Drains the node, or ends its drain.
    ///
    /// A drained node keeps its points, but every lookup skips it, so each of its keys goes to the
    /// next node in that key's order. It is still a [peer](crate::Attempts::peer) to fill from, and
    /// a [target of purges](crate::Route::owners).
    #[must_use]
    #[doc(alias("down", "weight 0"))]
    pub fn with_drained(mut self, is_drained: bool) -> Self {
        self.profile.is_drained = is_drained;
        self
    }

    /// Sets the address at which the node is reached, if that differs from its name.
    ///
    /// The payload, health and load are kept for as long as the name and this address are
    /// unchanged. Nodes whose addresses are on one machine share a [host](crate::Spread::Host).
    #[must_use]
    pub fn with_addr(mut self, addr: impl AsRef<str>) -> Self {
        self.profile.set_addr(addr.as_ref());
        self
    }

    /// Sets the capabilities that a request's [`Needs`](crate::Needs) are matched against.
    #[must_use]
    #[doc(alias("labels", "metadata"))]
    pub fn with_capabilities(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.with_details(|details| details.capabilities = normalize_labels(names))
    }

    /// Sets the zone, for [`Spread::Zone`](crate::Spread::Zone).
    #[must_use]
    pub fn with_zone(self, zone: impl AsRef<str>) -> Self {
        self.with_details(|details| details.zone = Some(normalize_label(zone)))
    }

    /// Sets the machine that the node runs on, for [`Spread::Host`](crate::Spread::Host).
    #[must_use]
    pub fn with_host(self, host: impl AsRef<str>) -> Self {
        self.with_details(|details| details.host = Some(normalize_label(host)))
    }

    /// Makes the node the primary of `partitions`. Only
    /// [`Kind::Partitions`](crate::Kind::Partitions) uses pins.
    #[must_use]
    pub fn with_pins(self, partitions: impl IntoIterator<Item = u32>) -> Self {
        self.with_details(|details| details.pins = sorted_set(partitions))
    }

    /// Attaches a value that every lookup returns with the node, such as an address or a client.
    pub fn with_payload<U>(self, payload: U) -> Node<U> {
        Node { payload, profile: self.profile }
    }

    fn with_details(mut self, edit: impl FnOnce(&mut Details)) -> Self {
        self.profile.edit_details(edit);
        self
    }

    /// The name, which is unique in a ring.
    #[inline]
    pub fn name(&self) -> &str {
        self.profile.name()
    }

    /// Where the node is reached: the address that it was given, or else its name.
    pub fn addr(&self) -> &str {
        self.profile.addr()
    }

    /// The weight.
    #[inline]
    pub fn weight(&self) -> u32 {
        self.profile.weight
    }

    /// The limit on concurrent requests, if one was set.
    pub fn max_in_flight(&self) -> Option<u32> {
        Some(self.profile.max_in_flight).filter(|&limit| limit < u32::MAX)
    }

    /// Whether the node is [drained](Self::with_drained).
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.profile.is_drained
    }

    /// The capabilities, in alphabetical order.
    pub fn capabilities(&self) -> impl ExactSizeIterator<Item = &str> {
        self.profile.capabilities().iter().map(|name| &**name)
    }

    /// The zone, if one was set.
    pub fn zone(&self) -> Option<&str> {
        self.profile.zone()
    }

    /// The host, if one was set.
    pub fn host(&self) -> Option<&str> {
        self.profile.host()
    }

    /// The pinned partitions, in ascending order.
    pub fn pins(&self) -> &[u32] {
        self.profile.pins()
    }

    /// The user-defined payload.
    #[inline]
    pub fn payload(&self) -> &T {
        &self.payload
    }

    #[cfg(feature = "serde")]
    pub(crate) fn map_payload<U>(self, convert: impl FnOnce(T) -> U) -> Node<U> {
        Node { payload: convert(self.payload), profile: self.profile }
    }

    pub(crate) fn from_parts(profile: Profile, payload: T) -> Self {
        Self { payload, profile }
    }
}

impl Profile {
    /// Rejects an empty name or a weight of 0.
    pub(crate) fn check(&self) -> Result<(), BuildError> {
        match self {
            Self { name_len: 0, .. } => Err(BuildError::EmptyName),
            Self { weight: 0, .. } => Err(BuildError::ZeroWeight { node: self.name().into() }),
            _ => Ok(()),
        }
    }

    /// Adds this node's pins to `pin_owners`, which maps each partition pinned so far to its node's
    /// name. Fails if a pin is not below `partition_count`, or another node has the same pin.
    pub(crate) fn register_pins(
        &self,
        partition_count: u32,
        pin_owners: &mut HashMap<u32, String>,
    ) -> Result<(), BuildError> {
        for &partition in self.pins() {
            let node = self.name().to_owned();
            if partition >= partition_count {
                return Err(BuildError::PinOutOfRange { node, partition, count: partition_count });
            }
            if let Some(other) = pin_owners.get(&partition).filter(|&other| *other != node) {
                return Err(BuildError::PinConflict { nodes: [other.clone(), node], partition });
            }
            pin_owners.insert(partition, node);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn name(&self) -> &str {
        &self.text[..self.name_len as usize]
    }

    pub(crate) fn set_addr(&mut self, addr: &str) {
        self.text = [self.name(), addr].concat().into();
    }

    pub(crate) fn given_addr(&self) -> Option<&str> {
        Some(&self.text[self.name_len as usize..]).filter(|addr| !addr.is_empty())
    }

    pub(crate) fn addr(&self) -> &str {
        self.given_addr().unwrap_or(self.name())
    }

    pub(crate) fn capabilities(&self) -> &[Box<str>] {
        self.details.as_ref().map_or(&[], |details| &details.capabilities)
    }

    pub(crate) fn zone(&self) -> Option<&str> {
        self.details.as_ref()?.zone.as_deref()
    }

    pub(crate) fn host(&self) -> Option<&str> {
        self.details.as_ref()?.host.as_deref()
    }

    pub(crate) fn pins(&self) -> &[u32] {
        self.details.as_ref().map_or(&[], |details| &details.pins)
    }

    pub(crate) fn edit_details(&mut self, edit: impl FnOnce(&mut Details)) {
        let mut details = self.details.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        edit(&mut details);
        self.details = (details != Details::default()).then(|| Arc::new(details));
    }

    pub(crate) fn is_named_for_addr(&self) -> bool {
        self.is_named_for_addr
    }

    /// Whether `self` and `other` are placed identically by every kind of ring.
    pub(crate) fn has_same_placement(&self, other: &Self) -> bool {
        (self.name(), self.weight, self.is_named_for_addr, self.pins())
            == (other.name(), other.weight, other.is_named_for_addr, other.pins())
    }

    /// Returns the host and the port that a ring hashes. For a node named for an IPv6 address, the
    /// host has no brackets or scope ID, as in pingora-ketama.
    pub(crate) fn split_host_and_port(&self) -> (&str, &str) {
        let (host, port) = split_host_and_port(self.name());
        let is_named_for_ipv6 = self.is_named_for_addr
            && host.starts_with('[')
            && self.name().parse::<SocketAddr>().is_ok();
        if is_named_for_ipv6 && let Some(end) = host.find(['%', ']']) {
            return (&host[1..end], port);
        }
        (host, port)
    }

    pub(crate) fn is_unix(&self) -> bool {
        parse_unix_path(self.name()).is_some()
    }

    /// Returns the host part of the name, or `localhost` for a Unix socket.
    pub(crate) fn parse_host_from_name(&self) -> &str {
        if self.is_unix() {
            LOCALHOST
        } else {
            self.split_host_and_port().0.trim_matches(['[', ']'])
        }
    }

    /// Returns the canonical form of the host in the node's address. Returns `None` if the host in
    /// the name can be used as it is.
    pub(crate) fn get_canonical_host(&self) -> Option<String> {
        let addr = self.addr();
        let colon_count = addr.bytes().filter(|&byte| byte == b':').count();
        // Two or more colons may be an IPv6 address or a URL with a port, which need normalizing.
        if self.given_addr().is_none() && colon_count < 2 && !addr.starts_with("127.0.0.1") {
            return None;
        }
        let host = split_host_and_port(addr.rsplit("://").next().unwrap_or(addr)).0;
        let host = host.trim_matches(['[', ']']).trim_end_matches('.');
        Some(match host.parse().map(|ip: IpAddr| ip.to_canonical().to_string()).as_deref() {
            _ if parse_unix_path(addr).is_some() => LOCALHOST.into(),
            Ok("127.0.0.1" | "::1") => LOCALHOST.into(),
            Ok(ip) => ip.into(),
            Err(_) => host.into(),
        })
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let detail_bytes = self.details.as_ref().map_or(0, |details| {
            let texts = [&details.zone, &details.host].into_iter().flatten();
            let text_bytes: usize = texts.chain(&details.capabilities).map(|text| text.len()).sum();
            let list_bytes = size_of_val(&*details.capabilities) + size_of_val(&*details.pins);
            measure_arc_bytes(details) + text_bytes + list_bytes
        });
        let arc_header_bytes = size_of::<[usize; 2]>();
        let text_bytes = (arc_header_bytes + self.text.len()).next_multiple_of(align_of::<usize>());
        detail_bytes + if self.text.is_heap_allocated() { text_bytes } else { 0 }
    }
}

const LOCALHOST: &str = "localhost";

pub(crate) fn parse_unix_path(addr: &str) -> Option<&str> {
    let (scheme, path) = addr.split_at_checked("unix:".len())?;
    scheme.eq_ignore_ascii_case("unix:").then_some(path)
}

/// Splits `name` into a host and a port, as nginx splits a server's name. The port may be empty.
fn split_host_and_port(name: &str) -> (&str, &str) {
    if let Some(path) = parse_unix_path(name) {
        return (path, "");
    }
    let digit_count = name.bytes().rev().take_while(u8::is_ascii_digit).count();
    let (rest, port) = name.split_at(name.len() - digit_count);
    rest.strip_suffix(':').map_or((name, ""), |host| (host, port))
}

/// The sort key of a ring's nodes: socket addresses first, then other names. When two points have
/// the same hash, the node with the lower key wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeSortKey<'a> {
    is_label: bool,
    addr: Option<SocketAddr>,
    name: &'a str,
}

impl<'a> NodeSortKey<'a> {
    pub(crate) fn from_name(name: &'a str) -> Self {
        let addr = name.parse().ok();
        Self { is_label: addr.is_none(), addr, name }
    }
}

/// Lower-case names, sorted and without repeats.
pub(crate) type Labels = Box<[Box<str>]>;

/// Normalizes a capability, zone, host or site name: trims it and converts it to lower case.
pub(crate) fn normalize_label(name: impl AsRef<str>) -> Box<str> {
    name.as_ref().trim().to_lowercase().into()
}

pub(crate) fn normalize_labels(names: impl IntoIterator<Item: AsRef<str>>) -> Labels {
    sorted_set(names.into_iter().map(normalize_label))
}

/// Sorts `values` and removes duplicates.
pub(crate) fn sorted_set<V: Ord>(values: impl IntoIterator<Item = V>) -> Box<[V]> {
    let mut values: Vec<V> = values.into_iter().collect();
    values.sort_unstable();
    values.dedup();
    values.into()
}

#[cfg(test)]
mod tests {
    use super::Node;

    #[test]
    fn names_split_as_in_nginx() {
        for (name, expected) in [
            ("10.0.0.1:80", ("10.0.0.1", "80")),
            ("cache", ("cache", "")),
            ("cache:", ("cache", "")),
            ("cache:http", ("cache:http", "")),
            ("[::1]", ("[::1]", "")),
            ("[::1]:080", ("[::1]", "080")),
            ("UNIX:/run/a:81", ("/run/a:81", "")),
            ("uniçø:1", ("uniçø", "1")),
        ] {
            assert_eq!(Node::new(name).profile.split_host_and_port(), expected);
        }
    }

    #[test]
    fn ipv6_address_is_hashed_without_brackets_or_scope_id() {
        for addr in ["[fe80::1]:80", "[fe80::1%3]:80"] {
            let node = Node::from_addr(addr.parse().unwrap());
            assert_eq!(node.profile.split_host_and_port(), ("fe80::1", "80"));
        }
    }
}
