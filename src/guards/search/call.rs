//! Recognises a search, and makes sure that its reply will tell whether the result is partial.

use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http::{Method, Uri};

use super::head::{NEEDED_PATHS, shows_partial_results};
use crate::bulk::{Digest, Filter, is_signed};
use crate::guards::query::{ALL, decode, parameter, segments, set_parameter};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Kind {
    Plain,
    /// Opens a scroll or reads on in one, so no two calls are alike.
    Scroll,
    /// Its reply is a list of replies, whose heads lie anywhere in it.
    Multiple,
}

pub(super) struct Search {
    /// Separated by commas.
    pub indices: Box<str>,
    pub kind: Kind,
}

impl Search {
    pub fn read(method: &Method, uri: &Uri) -> Option<Self> {
        if !matches!(*method, Method::GET | Method::POST) {
            return None;
        }
        let segments = segments(uri);
        let (indices, api) = match &segments[..] {
            [first, api @ ..] if !first.starts_with('_') || *first == ALL => (*first, api),
            api => (ALL, api),
        };
        let kind = match api {
            ["_search"] | ["_search", "template"] if parameter(uri, "scroll").is_some() => {
                Kind::Scroll
            }
            ["_search" | "_count"] | ["_search", "template"] => Kind::Plain,
            ["_search", "scroll", ..] => Kind::Scroll,
            ["_msearch"] | ["_msearch", "template"] => Kind::Multiple,
            _ => return None,
        };
        Some(Self { indices: decode(indices), kind })
    }
}

/// The key of a lease: equal for calls that the cluster would answer alike.
pub(super) fn identity(head: &Parts, credentials: Digest, body: &[u8]) -> Digest {
    let header = |name| head.headers.get(name).map_or(&[][..], |value| value.as_bytes());
    let url = head.uri.path_and_query().map_or("", |both| both.as_str());
    let parts = [&credentials.to_bytes()[..], url.as_bytes(), body];
    Digest::of(parts.into_iter().chain([CONTENT_TYPE, ACCEPT, ACCEPT_ENCODING].map(header)))
}

/// Widens a `filter_path` that would hide a partial result. Returns the client's own filter, which
/// then has to be applied to the reply's head.
pub(super) fn widen_filter(head: &mut Parts) -> Option<Filter> {
    let paths = parameter(&head.uri, "filter_path")?;
    let own = Filter::parse(&paths).ok()?.filter(|own| !shows_partial_results(own))?;
    let wider = format!("{paths},{NEEDED_PATHS}");
    let is_json = |name| {
        let value = head.headers.get(name).and_then(|value| value.to_str().ok());
        value.is_none_or(|value| value.contains("json") || value.contains("*/*"))
    };
    let can_be_undone = [ACCEPT, CONTENT_TYPE].into_iter().all(is_json)
        && ["format", "pretty"].iter().all(|name| parameter(&head.uri, name).is_none())
        // Some servers take it to separate parameters.
        && !head.uri.query()?.contains(';')
        && !is_signed(&head.headers);
    if !can_be_undone || !shows_partial_results(&Filter::parse(&wider).ok()??) {
        return None;
    }
    set_parameter(&mut head.uri, "filter_path", &wider);
    head.headers.remove(ACCEPT_ENCODING);
    Some(own)
}
