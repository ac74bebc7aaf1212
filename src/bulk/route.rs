//! Everything about a request, apart from its body, that the cluster might act on.

use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HOST};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::action::Op;
use super::call::Endpoint;
use super::digest::Digest;
use super::headers::{Harmless, header_bytes, is_signed, remove_hop_by_hop, secret_copy};

const NDJSON: HeaderValue = HeaderValue::from_static("application/x-ndjson");

/// Requests may share a batch only if their routes have the same `key`.
#[derive(Debug)]
pub struct Route {
    pub method: Method,
    pub endpoint: Endpoint,
    /// Sent with every batch. Any of them may be a credential.
    pub headers: HeaderMap,
    pub key: Digest,
    /// Covers the headers that may be credentials, and nothing else.
    pub credentials: Digest,
}

impl Route {
    /// `None` if the body or the reply is in a format other than JSON.
    pub fn new(endpoint: Endpoint, received: &HeaderMap, harmless: &Harmless) -> Option<Self> {
        let mut headers = harmless.credential_headers(received);
        let credentials = harmless.credentials(received);

        headers.insert(CONTENT_TYPE, media_type(only(received, &CONTENT_TYPE)??)?);
        if let Some(accept) = only(received, &ACCEPT)?.filter(|accept| *accept != "*/*") {
            let accept = media_type(accept)?;
            if accept != NDJSON {
                headers.insert(ACCEPT, accept);
            }
        }
        let key = Digest::of(header_bytes(&headers).chain([endpoint.path_and_query.as_bytes()]));
        Some(Self { method: Method::POST, endpoint, headers, key, credentials })
    }

    /// For the bulk that a single-document call joins. A delete has no body, so any JSON type that
    /// it names means nothing. Its bulk needs one that asks for the same version as `Accept`.
    pub fn for_single(
        op: Op,
        endpoint: Endpoint,
        received: &HeaderMap,
        harmless: &Harmless,
    ) -> Option<Self> {
        let mut headers = received.clone();
        if op == Op::Delete
            && received.get_all(CONTENT_TYPE).iter().all(|it| media_type(it).is_some())
        {
            // Elasticsearch ignores a list, as its JavaScript client sends.
            let accept = received.get(ACCEPT).filter(|it| !it.as_bytes().contains(&b','));
            headers.insert(CONTENT_TYPE, accept.and_then(media_type).unwrap_or(NDJSON));
        }
        Self::new(endpoint, &headers, harmless)
    }

    /// The route for sending a single-document call unbatched, after it had joined this bulk.
    pub fn back_to_single(&self, method: Method, path_and_query: &str) -> Self {
        let mut headers = self.headers.clone();
        if headers.get(CONTENT_TYPE) == Some(&NDJSON) {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        Self { method, endpoint: Endpoint::passthrough(path_and_query), headers, ..*self }
    }

    /// The route of a passthrough request. It shares nothing, so it has no key.
    pub fn passthrough(head: &Parts, credentials: Digest) -> Self {
        let mut headers = head.headers.clone();
        remove_hop_by_hop(&mut headers);
        if !is_signed(&headers) {
            // Without `Accept-Encoding` the proxy can read a rejection.
            for name in [HOST, CONTENT_LENGTH, EXPECT, ACCEPT_ENCODING] {
                headers.remove(name);
            }
        }
        let endpoint =
            Endpoint::passthrough(head.uri.path_and_query().map_or("/", |both| both.as_str()));
        let (method, key) = (head.method.clone(), Digest::default());
        Self { method, endpoint, headers, key, credentials }
    }

    /// The headers that make a look-up the client's own call.
    pub fn credential_headers(&self) -> HeaderMap {
        let mut headers = self.headers.clone();
        headers.remove(CONTENT_TYPE);
        headers.remove(ACCEPT);
        headers
    }
}

/// The outer `None` means that the header is repeated.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<Option<&'a HeaderValue>> {
    let mut values = headers.get_all(name).iter();
    let first = values.next();
    values.next().is_none().then_some(first)
}

/// The type to send for `value`. Every spelling of plain JSON becomes [`NDJSON`]. A vendor's type
/// asks for one version's behaviour, so the cluster has to see it unchanged.
fn media_type(value: &HeaderValue) -> Option<HeaderValue> {
    let text = value.to_str().ok()?.to_ascii_lowercase().replace(' ', "");
    let (essence, parameters) = text.split_once(';').unwrap_or((&text, ""));
    let subtype = essence.strip_prefix("application/")?;
    let (vendor, format) = subtype.rsplit_once('+').unwrap_or(("", subtype));
    match (vendor, format, parameters) {
        ("", "json" | "x-ndjson", "" | "charset=utf-8") => Some(NDJSON),
        (_, "json" | "x-ndjson", _) => secret_copy(value),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(headers: &[(&'static str, &'static str)]) -> Option<Digest> {
        let headers = headers
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)))
            .collect();
        Route::new(Endpoint::default(), &headers, &Harmless::default()).map(|route| route.key)
    }

    const JSON: (&str, &str) = ("content-type", "application/json");

    #[test]
    fn harmless_differences_share_a_route() {
        let logstash = key(&[JSON, ("x-a", "1"), ("x-b", "2"), ("user-agent", "Logstash/9")]);
        let ndjson = ("content-type", "application/x-ndjson; charset=UTF-8");
        assert!(logstash.is_some());
        assert_eq!(logstash, key(&[("x-b", "2"), ("accept", "*/*"), ndjson, ("x-a", "1")]));
    }

    #[test]
    fn unknown_headers_and_vendor_types_split_routes() {
        assert_ne!(key(&[JSON, ("x-tenant", "a")]), key(&[JSON, ("x-tenant", "b")]));
        let vendor = ("content-type", "application/vnd.elasticsearch+x-ndjson; compatible-with=8");
        assert!(key(&[vendor]).is_some_and(|vendor| Some(vendor) != key(&[JSON])));
    }

    #[test]
    fn a_delete_gets_a_content_type_that_goes_with_what_it_accepts() {
        const VENDOR: &str = "application/vnd.elasticsearch+json; compatible-with=9";
        for (accept, expected) in
            [(VENDOR.into(), VENDOR), (format!("{VENDOR},text/plain"), "application/x-ndjson")]
        {
            let headers = HeaderMap::from_iter([
                (ACCEPT, accept.parse().unwrap()),
                (CONTENT_TYPE, HeaderValue::from_static(VENDOR)),
            ]);
            let route =
                Route::for_single(Op::Delete, Endpoint::default(), &headers, &Harmless::default());
            assert_eq!(route.unwrap().headers[CONTENT_TYPE], expected);
        }
    }

    #[test]
    fn other_formats_have_no_route() {
        assert_eq!(key(&[]), None);
        assert_eq!(key(&[("content-type", "application/smile")]), None);
        assert_eq!(key(&[JSON, ("accept", "application/yaml")]), None);
        assert_eq!(key(&[JSON, JSON]), None);
    }
}
