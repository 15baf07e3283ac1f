//! gRPC's headers, as gRFC A6 and the protocol's specification define them.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};

pub(super) const TIMEOUT_HEADER: &str = "grpc-timeout";
pub(super) const PREVIOUS_ATTEMPTS_HEADER: &str = "grpc-previous-rpc-attempts";

pub(super) const RESOURCE_EXHAUSTED: u8 = 8;
pub(super) const UNAVAILABLE: u8 = 14;
/// CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE and DATA_LOSS. A
/// client that cancels reads no status, so CANCELLED comes from a server's own timeout.
const SERVER_ERRORS: [u8; 7] = [1, 2, 4, 12, 13, UNAVAILABLE, 15];

/// Each unit of a timeout, and its length in nanoseconds.
const TIMEOUT_UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];
const MAX_TIMEOUT_VALUE: u32 = 99_999_999;

pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

pub(super) fn get_status(headers: &HeaderMap) -> Option<u8> {
    headers.get("grpc-status")?.to_str().ok()?.parse().ok()
}

pub(super) fn has_server_error(headers: &HeaderMap) -> bool {
    get_status(headers).is_some_and(|status| SERVER_ERRORS.contains(&status))
}

/// The delay that a server asks for before a retry; `None` if it asks for no retry.
pub(super) fn get_retry_delay(headers: &HeaderMap) -> Option<Duration> {
    let Some(value) = headers.get("grpc-retry-pushback-ms") else { return Some(Duration::ZERO) };
    value.to_str().ok()?.parse().ok().map(Duration::from_millis)
}

pub(super) fn parse_timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(TIMEOUT_HEADER)?.to_str().ok()?;
    TIMEOUT_UNITS.iter().find_map(|&(unit, unit_nanos)| {
        let value =
            text.strip_suffix(unit)?.parse().ok().filter(|&value| value <= MAX_TIMEOUT_VALUE)?;
        Duration::from_nanos(unit_nanos).checked_mul(value)
    })
}

/// Rounds up, so that a server's copy of the deadline never passes before the balancer's.
pub(super) fn format_timeout(timeout: Duration) -> Option<HeaderValue> {
    TIMEOUT_UNITS.iter().find_map(|&(unit, unit_nanos)| {
        let value = timeout.as_nanos().div_ceil(unit_nanos.into());
        if value > MAX_TIMEOUT_VALUE.into() {
            return None;
        }
        format!("{value}{unit}").parse().ok()
    })
}
