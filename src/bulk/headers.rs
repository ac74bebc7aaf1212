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

const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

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
        let text = name.as_str();
        is_about_message(text)
            || is_tracing(text)
            || HOP_BY_HOP.contains(&text)
            || self.configured.contains(name)
    }
}

/// Whether a header describes how a request is sent, or by which software.
fn is_about_message(name: &str) -> bool {
    matches!(
        name,
        "accept-charset"
            | "accept-encoding"
            | "accept-language"
            | "content-encoding"
            | "content-length"
            | "date"
            | "expect"
            | "host"
            | "priority"
            | "user-agent"
            | "x-bulkweir-client"
            | "x-elastic-client-meta"
            | "x-elastic-event-count"
            | "x-elastic-uncompressed-request-length"
    )
}

/// Whether a header labels one request or attempt, for tracing or timing.
///
/// Names are listed in full, since the same vendors also send headers that say who is calling or
/// from where, such as `x-envoy-external-address`, `l5d-client-id` and `cf-connecting-ip`.
#[rustfmt::skip]
fn is_tracing(name: &str) -> bool {
    matches!(
        name,
        // W3C, Zipkin, Jaeger, OpenTracing and OpenCensus
        "traceparent" | "tracestate" | "baggage" | "correlation-context" | "b3" | "x-b3-flags"
        | "x-b3-parentspanid" | "x-b3-sampled" | "x-b3-spanid" | "x-b3-traceid" | "uber-trace-id"
        | "ot-tracer-sampled" | "ot-tracer-spanid" | "ot-tracer-traceid" | "x-ot-span-context"
        | "grpc-trace-bin"
        // Ids of no one vendor
        | "correlation-id" | "request-id" | "x-correlation-id" | "x-correlationid" | "x-opaque-id"
        | "x-request-id" | "x-span-id" | "x-trace-id"
        // Datadog and New Relic
        | "x-datadog-origin" | "x-datadog-parent-id" | "x-datadog-sampling-priority"
        | "x-datadog-tags" | "x-datadog-trace-id" | "newrelic" | "x-newrelic-id"
        | "x-newrelic-synthetics" | "x-newrelic-transaction"
        // Elastic, Sentry, Dynatrace, AppDynamics, Instana, Honeycomb and SkyWalking
        | "elastic-apm-traceparent" | "sentry-trace" | "x-dynatrace" | "singularityheader"
        | "x-instana-l" | "x-instana-s" | "x-instana-t" | "x-honeycomb-trace" | "sw8"
        | "sw8-correlation" | "sw8-x"
        // Envoy, and so Istio, and Linkerd
        | "x-client-trace-id" | "x-envoy-attempt-count" | "x-envoy-decorator-operation"
        | "x-envoy-expected-rq-timeout-ms" | "x-envoy-force-trace" | "x-envoy-is-timeout-retry"
        | "x-envoy-upstream-stream-duration-ms" | "l5d-ctx-deadline" | "l5d-ctx-trace" | "l5d-reqid"
        // Amazon and Google
        | "amz-sdk-invocation-id" | "amz-sdk-request" | "amz-sdk-retry" | "x-amz-cf-id"
        | "x-amzn-requestid" | "x-amzn-trace-id" | "x-cloud-trace-context"
        // Azure
        | "request-context" | "x-appgw-trace-id" | "x-arr-log-id" | "x-azure-ref"
        | "x-ms-client-request-id" | "x-ms-correlation-request-id" | "x-ms-request-id"
        | "x-ms-request-root-id"
        // Cloudflare, Fastly, Varnish, Kong, Cloud Foundry and Heroku
        | "cf-ray" | "cf-request-id" | "x-timer" | "x-varnish" | "x-kong-request-id"
        | "x-vcap-request-id" | "x-queue-start" | "x-request-start"
    )
}
