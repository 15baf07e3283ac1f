//! The addresses that a proxy can connect to.

use std::net::{Ipv6Addr, SocketAddr};
use std::{path::PathBuf, str::FromStr};

use super::error::FleetError;

/// The size of `sun_path` on Linux, which holds a Unix socket's path and its terminating NUL.
const SUN_PATH_BYTES: usize = 108;
/// The maximum length of one label of a DNS name.
const MAX_LABEL_BYTES: usize = 63;

/// An `addr` in one of the usual forms, as a payload for [`Fleet::router`](super::Fleet::router).
///
/// A fleet file may have any text as an `addr`. These are the ones that `ketama-proxy` accepts.
///
/// ```
/// use compact_ketama::config::Address;
///
/// assert_eq!("cache-a:8080".parse(), Ok(Address::Host("cache-a".into(), 8080)));
/// assert!("http://cache-a:8080".parse::<Address>().is_err());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// `10.0.0.1:80`, or `[::1]:80`.
    Ip(SocketAddr),
    /// `cache-a:80`: a name that is yet to be resolved, and a port.
    Host(String, u16),
    /// `unix:/run/cache.sock`.
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = FleetError;

    fn from_str(addr: &str) -> Result<Self, FleetError> {
        if addr.trim() != addr || addr.contains(char::is_control) {
            return Err(FleetError::new(
                "the address has leading or trailing whitespace, or a control character",
            ));
        }
        if let Some(path) = crate::node::parse_unix_path(addr) {
            if !(1..SUN_PATH_BYTES).contains(&path.len()) {
                return Err(FleetError::new(format!(
                    "a Unix socket's path must have 1 to {} bytes, got {}",
                    SUN_PATH_BYTES - 1,
                    path.len()
                )));
            }
            return Ok(Self::Unix(path.into()));
        }
        if addr.contains("://") {
            return Err(FleetError::new("the address is a URL; write host:port"));
        }
        let Some((host, Ok(port @ 1..))) =
            addr.rsplit_once(':').map(|(host, port)| (host, port.parse()))
        else {
            return Err(FleetError::new("the address does not end in a port from 1 to 65535"));
        };
        let parse_unbracketed_ipv6 =
            |_| host.parse::<Ipv6Addr>().map(|ip| SocketAddr::from((ip, port)));
        match addr.parse().or_else(parse_unbracketed_ipv6) {
            Ok(addr) => Ok(Self::Ip(addr)),
            Err(_) if is_host_name(host) => Ok(Self::Host(host.into(), port)),
            Err(_) => {
                Err(FleetError::new(format!("host {host:?} is not an IP address or a host name")))
            }
        }
    }
}

fn is_host_name(host: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        (1..=MAX_LABEL_BYTES).contains(&label.len()) && label.bytes().all(is_allowed)
    };
    let labels = || host.strip_suffix('.').unwrap_or(host).split('.');
    // Reject all-numeric names, so that a mistyped IP address is not accepted as a host name.
    labels().all(is_label) && !labels().all(|label| label.bytes().all(|byte| byte.is_ascii_digit()))
}
