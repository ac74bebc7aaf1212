//! Reads and changes single parts of a URL, and leaves the rest as the client encoded it.

use std::borrow::Cow;

use http::Uri;
use percent_encoding::percent_decode_str;

/// The indices of a call that names none.
pub(super) const ALL: &str = "_all";

pub(super) fn segments(uri: &Uri) -> Vec<&str> {
    uri.path().split('/').filter(|segment| !segment.is_empty()).collect()
}

pub(super) fn decode(segment: &str) -> Box<str> {
    percent_decode_str(segment).decode_utf8_lossy().into()
}

pub(super) fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<Cow<'a, str>> {
    let pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.filter(|pair| pair.0 == name).last().map(|pair| pair.1)
}

pub(super) fn set_parameter(uri: &mut Uri, name: &str, value: &str) {
    let is_other = |pair: &&str| !pair.is_empty() && pair.split('=').next() != Some(name);
    let others: Vec<_> = uri.query().unwrap_or("").split('&').filter(is_other).collect();
    let query =
        form_urlencoded::Serializer::new(others.join("&")).append_pair(name, value).finish();
    if let Ok(changed) = format!("{}?{query}", uri.path()).parse() {
        *uri = changed;
    }
}
