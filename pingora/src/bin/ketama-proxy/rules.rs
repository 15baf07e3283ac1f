//! Derives a request's routing key and required capabilities.

use anyhow::{Result, ensure};
use compact_ketama::{Needs, Route, Router};
use http::uri::Authority;
use percent_encoding::percent_decode;
use pingora_http::RequestHeader;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    host: Option<String>,
    path_prefix: Option<String>,
    needs: Needs,
}

/// A validated `Rule`, with its host and path prefix normalized.
struct Matcher {
    host: Option<String>,
    path_prefix: Vec<u8>,
    needs: Needs,
}

impl Matcher {
    fn new(rule: &Rule) -> Result<Self> {
        let prefix = rule.path_prefix.as_deref().unwrap_or("/");
        ensure!(prefix.starts_with('/'), "path_prefix {prefix:?} must start with a slash");
        let host = rule.host.as_deref().and_then(normalize_host).filter(|host| !host.contains('*'));
        ensure!(host.is_some() == rule.host.is_some(), "host {:?} is not a host name", rule.host);
        Ok(Self { host, path_prefix: normalize_path(prefix.as_bytes()), needs: rule.needs.clone() })
    }
}

pub struct Rules {
    matchers: Vec<Matcher>,
    /// The tiers, with no required capability.
    base_needs: Needs,
}

/// A request's host and target, in the form that the caches use.
pub struct Url<'a> {
    pub host: String,
    pub target: &'a [u8],
}

impl<'a> Url<'a> {
    /// `None` unless the request names a host and a path.
    pub fn from_request(request: &'a RequestHeader) -> Option<Self> {
        let get_host_header = || request.headers.get("host")?.to_str().ok();
        let host = normalize_host(request.uri.host().or_else(get_host_header)?)?;
        let target = match request.raw_path() {
            target @ [b'/', ..] => target,
            // The target is an absolute URL. Pingora has checked that it matches `Host`.
            _ => request.uri.path_and_query()?.as_str().as_bytes(),
        };
        target.starts_with(b"/").then_some(Self { host, target })
    }
}

/// Returns the host as nginx's `$host` does: lowercase, with no port and no trailing dot.
fn normalize_host(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok()?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

impl Rules {
    pub fn new(rules: &[Rule], tiers: &[Needs]) -> Result<Self> {
        let matchers = rules.iter().map(Matcher::new).collect::<Result<_>>()?;
        Ok(Self { matchers, base_needs: Needs::NONE.try_with_tiers(tiers.iter().cloned())? })
    }

    /// The key is nginx's `$host$request_uri`.
    pub fn route<T>(&self, router: &Router<T>, url: &Url) -> Route<T> {
        router.route_needing([url.host.as_bytes(), url.target], &self.get_needs(url)).detach()
    }

    pub fn get_needs(&self, url: &Url) -> Needs {
        self.find_matching_rules(url)
            .fold(self.base_needs.clone(), |needs, rule| needs.and(&rule.needs))
    }

    fn find_matching_rules(&self, url: &Url) -> impl Iterator<Item = &Matcher> {
        let path = url.target.split(|&byte| matches!(byte, b'?' | b'#')).next().unwrap_or_default();
        let is_normalized =
            !path.contains(&b'%') && !path.windows(2).any(|pair| matches!(pair, b"//" | b"/."));
        let normalized_path = if is_normalized { None } else { Some(normalize_path(path)) };
        self.matchers.iter().filter(move |rule| {
            let has_prefix = |path: &[u8]| path.starts_with(&rule.path_prefix);
            rule.host.as_ref().is_none_or(|host| *host == url.host)
                && (has_prefix(path) || normalized_path.as_deref().is_some_and(has_prefix))
        })
    }
}

/// Decodes percent escapes and removes empty and dot segments, as a server does. Otherwise
/// `/x/../%65u/` would bypass a rule for `/eu/`.
fn normalize_path(path: &[u8]) -> Vec<u8> {
    let decoded: Vec<u8> = percent_decode(path).collect();
    let mut segments = Vec::new();
    let mut is_directory = false;
    for segment in decoded.split(|&byte| byte == b'/') {
        is_directory = matches!(segment, b"" | b"." | b"..");
        if segment == b".." {
            segments.pop();
        } else if !is_directory {
            segments.push(segment);
        }
    }
    // Empty segments produce the leading and trailing slashes.
    segments.insert(0, b"");
    if is_directory {
        segments.push(b"");
    }
    segments.join(&b'/')
}
