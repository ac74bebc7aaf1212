//! Which headers concern only one hop, which are harmless, and which may be credentials.

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::digest::Digest;

const CREDENTIAL_WORDS: [&str; 8] =
    ["auth", "cookie", "api-key", "apikey", "token", "security", "impersonate", "proxy-user"];

pub(super) fn header_bytes<'a>(
    headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>,
) -> impl Iterator<Item = &'a [u8]> {
    headers.into_iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()])
}

/// Copies a value. A received one is a slice of the read buffer, and would keep all of it alive.
pub(super) fn secret_copy(value: &HeaderValue) -> Option<HeaderValue> {
    let mut copy = HeaderValue::from_bytes(value.as_bytes()).ok()?;
    copy.set_sensitive(true);
    Some(copy)
}

/// A SigV4 signature covers the body and the host, so such a request must stay as it is.
pub fn is_signed(headers: &HeaderMap) -> bool {
    headers.get(AUTHORIZATION).is_some_and(|value| value.as_bytes().starts_with(b"AWS4-"))
}

/// Whether a header's name suggests that it says who is calling.
pub fn is_credential(name: &HeaderName) -> bool {
    CREDENTIAL_WORDS.iter().any(|word| name.as_str().contains(word))
}

const HOP_BY_HOP: [&str; 6] =
    ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if headers.keys().any(|name| HOP_BY_HOP.contains(&name.as_str())) {
        for name in HOP_BY_HOP {
            headers.remove(name);
        }
    }
}

/// The request headers that cannot change what the cluster does with a write.
#[derive(Clone, Debug, Default)]
pub struct Harmless {
    pub configured: Vec<HeaderName>,
}

impl Harmless {
    /// Covers every header that may be a credential.
    pub fn credentials(&self, headers: &HeaderMap) -> Digest {
        Digest::of(header_bytes(self.others(headers)))
    }

    pub fn credential_headers(&self, headers: &HeaderMap) -> HeaderMap {
        let copy = |(name, value): (&HeaderName, _)| Some((name.clone(), secret_copy(value)?));
        self.others(headers).into_iter().filter_map(copy).collect()
    }

    /// The headers that are neither harmless nor media types, by name.
    fn others<'a>(&self, headers: &'a HeaderMap) -> Vec<(&'a HeaderName, &'a HeaderValue)> {
        let matters = |name| !self.contains(name) && ![CONTENT_TYPE, ACCEPT].contains(name);
        let mut pairs: Vec<_> = headers.iter().filter(|(name, _)| matters(name)).collect();
        pairs.sort_by_key(|(name, _)| name.as_str());
        pairs
    }

    pub fn contains(&self, name: &HeaderName) -> bool {
        let is_built_in = matches!(
            name.as_str(),
            "accept-charset"
                | "accept-encoding"
                | "accept-language"
                | "b3"
                | "baggage"
                | "content-encoding"
                | "content-length"
                | "date"
                | "elastic-apm-traceparent"
                | "expect"
                | "host"
                | "sentry-trace"
                | "traceparent"
                | "tracestate"
                | "uber-trace-id"
                | "user-agent"
                | "x-amzn-trace-id"
                | "x-b3-flags"
                | "x-b3-parentspanid"
                | "x-b3-sampled"
                | "x-b3-spanid"
                | "x-b3-traceid"
                | "x-bulkweir-client"
                | "x-cloud-trace-context"
                | "x-elastic-client-meta"
                | "x-elastic-event-count"
                | "x-elastic-uncompressed-request-length"
                | "x-opaque-id"
                | "x-request-id"
        );
        is_built_in || HOP_BY_HOP.contains(&name.as_str()) || self.configured.contains(name)
    }
}
