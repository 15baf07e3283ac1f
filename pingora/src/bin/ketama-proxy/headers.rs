//! The headers that this proxy adds and removes.

use std::net::IpAddr;

use http::{HeaderName, HeaderValue, StatusCode, header};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};

/// Tells a cache which peer to fill from.
const PREVIOUS_OWNER: &str = "x-previous-owner";
/// Set by a cache to report the source of its response.
pub const CACHE_ANSWER: &str = "x-cache-answer";
/// Caches trust these headers, so they are removed from client requests.
const RESERVED_HEADERS: [&str; 2] = [PREVIOUS_OWNER, "x-cache-step"];
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// The hop-by-hop headers of RFC 9110, and nginx's internal `X-Accel-Expires`.
const STRIPPED_FROM_RESPONSES: [&str; 6] =
    ["keep-alive", "proxy-connection", "proxy-authenticate", "te", "upgrade", "x-accel-expires"];

/// Removes the reserved headers, appends `client` to `X-Forwarded-For`, and names the `peer` to
/// fill from. Pingora has already removed the hop-by-hop headers.
pub fn rewrite_request(
    request: &mut RequestHeader,
    client: Option<IpAddr>,
    peer: Option<&HeaderValue>,
) -> Result<()> {
    // Some servers treat `_` and `-` in a header name as the same character.
    let is_reserved = |name: &&HeaderName| {
        let normalized_name =
            name.as_str().bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        RESERVED_HEADERS.iter().any(|reserved| {
            name.as_str().len() == reserved.len() && normalized_name.clone().eq(reserved.bytes())
        })
    };
    for name in request.headers.keys().filter(is_reserved).cloned().collect::<Vec<_>>() {
        request.remove_header(&name);
    }
    if let Some(client) = client {
        let existing_values = request.headers.get_all(FORWARDED_FOR).into_iter();
        let mut chain: Vec<u8> = existing_values
            .flat_map(|value| [value.as_bytes(), b", "])
            .flatten()
            .copied()
            .collect();
        chain.extend(client.to_canonical().to_string().bytes());
        request.insert_header(FORWARDED_FOR, chain)?;
    }
    if let Some(peer) = peer {
        request.insert_header(PREVIOUS_OWNER, peer)?;
    }
    Ok(())
}

/// Removes hop-by-hop and internal headers, except from a protocol upgrade.
pub fn rewrite_response(response: &mut ResponseHeader) {
    if response.status == StatusCode::SWITCHING_PROTOCOLS {
        return;
    }
    let connection = response.headers.get_all(header::CONNECTION);
    let is_connection_option = |name: &str| {
        let mut options =
            connection.iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
        options.any(|option| option.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
    };
    let should_strip = |name: &&HeaderName| match name.as_str() {
        // Pingora overwrites `Connection`, and needs the other two to frame the body.
        "connection" | "content-length" | "transfer-encoding" => false,
        name => {
            name == CACHE_ANSWER
                || STRIPPED_FROM_RESPONSES.contains(&name)
                || is_connection_option(name)
        }
    };
    for name in response.headers.keys().filter(should_strip).cloned().collect::<Vec<_>>() {
        response.remove_header(&name);
    }
}
