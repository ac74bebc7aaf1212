//! Every call but bulks and single-document writes: streamed both ways, unchanged.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::{EXPECT, HOST, TRANSFER_ENCODING};
use http::{Request, Response, StatusCode};
use metrics::{Counter, counter};

use crate::bulk::{CallError, UNKNOWN_OUTCOME, is_signed, remove_hop_by_hop};
use crate::message::{Body, Responding, own_failure};
use crate::stats::RateLimitedLog;
use crate::transport::{Call, Transport};

#[derive(Clone)]
pub(super) struct Forward(Arc<Shared>);

struct Shared {
    upstream: Arc<Transport>,
    calls: Counter,
    failures: RateLimitedLog,
}

impl Forward {
    pub fn new(upstream: Arc<Transport>) -> Self {
        let calls = counter!("bulkweir_forwarded_total");
        Self(Arc::new(Shared { upstream, calls, failures: RateLimitedLog::default() }))
    }
}

impl tower::Service<Request<Body>> for Forward {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Responding;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let shared = self.0.clone();
        shared.calls.increment(1);
        Box::pin(async move {
            Ok(shared.forward(request).await.unwrap_or_else(|error| shared.fail(&error)))
        })
    }
}

impl Shared {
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
        Ok(Response::from_parts(head, body))
    }

    fn fail(&self, error: &CallError) -> Response<Body> {
        if let Some(calls) = self.failures.note() {
            tracing::warn!(calls, "forwarded calls failed: {error}");
        }
        let (kind, reason) = match error {
            CallError::NeverSent(_) => ("bulkweir_unreachable_exception", error.to_string()),
            CallError::MaybeSent(_) | CallError::TimedOut(_) | CallError::TooLarge(_) => {
                (UNKNOWN_OUTCOME, format!("the call may have taken effect: {error}"))
            }
        };
        own_failure(StatusCode::BAD_GATEWAY, kind, &reason)
    }
}
