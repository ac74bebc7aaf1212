//! Every call but bulks and single-document writes: streamed both ways, unchanged.

use std::sync::Arc;

use http::header::{EXPECT, HOST, TRANSFER_ENCODING};
use http::{Request, Response, StatusCode};
use metrics::{Counter, counter};

use crate::bulk::{CallError, UNKNOWN_OUTCOME, is_signed, remove_hop_by_hop};
use crate::message::{Body, own_failure};
use crate::stats::RateLimitedLog;
use crate::transport::{Call, Transport};

pub(super) struct Forwarder {
    upstream: Arc<Transport>,
    calls: Counter,
    failures: RateLimitedLog,
}

impl Forwarder {
    pub fn new(upstream: Arc<Transport>) -> Self {
        let calls = counter!("bulkweir_forwarded_total");
        Self { upstream, calls, failures: RateLimitedLog::default() }
    }

    pub async fn send(&self, request: Request<Body>) -> Response<Body> {
        self.calls.increment(1);
        self.forward(request).await.unwrap_or_else(|error| {
            if let Some(calls) = self.failures.note() {
                tracing::warn!(calls, "forwarded calls failed: {error}");
            }
            let (kind, reason) = match error {
                CallError::NeverSent(_) => ("bulkweir_unreachable_exception", error.to_string()),
                _ => (UNKNOWN_OUTCOME, format!("the call may have taken effect: {error}")),
            };
            own_failure(StatusCode::BAD_GATEWAY, kind, &reason)
        })
    }

    async fn forward(&self, request: Request<Body>) -> Result<Response<Body>, CallError> {
        let (mut head, body) = request.into_parts();
        // Without this header, hyper would send a chunked GET with no body.
        let framing = head.headers.remove(TRANSFER_ENCODING);
        remove_hop_by_hop(&mut head.headers);
        head.headers.extend(framing.map(|framing| (TRANSFER_ENCODING, framing)));
        head.headers.remove(EXPECT);
        if !is_signed(&head.headers) {
            head.headers.remove(HOST);
        }
        let call = Call {
            method: head.method,
            path_and_query: head.uri.path_and_query().map_or("/", |both| both.as_str()).into(),
            headers: head.headers,
            body: body.into(),
            ..Call::default()
        };
        let (mut head, body) = self.upstream.stream(call).await?.into_parts();
        remove_hop_by_hop(&mut head.headers);
        // The version is that of the client's connection, not of the cluster's.
        head.version = Default::default();
        Ok(Response::from_parts(head, body.with_window()))
    }
}
