//! The cluster: its nodes, the connections to them, and what comes back.

mod lookup;
mod tls;

use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::USER_AGENT;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

pub use self::lookup::{Found, LibraryCache, Lookup, Miss};
pub use self::tls::TlsError;
use crate::bulk::Reply;
use crate::config::{NodeUrl, Settings};
use crate::engine::{Batch, BatchBody, Delivery, Doubt};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than the idle timeout of common gateways. A write on a connection that the other side
/// has just closed has an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(30);
/// `refresh=wait_for` is slow by design.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const AGENT: HeaderValue =
    HeaderValue::from_static(concat!("bulkweir/", env!("CARGO_PKG_VERSION")));
const PRODUCT: HeaderName = HeaderName::from_static("x-elastic-product");

pub type RequestBody = UnsyncBoxBody<Bytes, Box<dyn Error + Send + Sync>>;

/// The text is for people, and holds nothing that a client sent.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("cannot reach {0}")]
    NeverSent(String),
    #[error("no whole reply from {0}")]
    MaybeSent(String),
}

/// A call to whichever node is chosen.
pub struct Call<'a> {
    pub method: Method,
    pub path_and_query: &'a str,
    pub headers: HeaderMap,
    pub body: RequestBody,
}

pub struct Upstream {
    client: Client<HttpsConnector<HttpConnector>, RequestBody>,
    nodes: Vec<NodeUrl>,
    attempt_timeout: Duration,
    max_reply_bytes: usize,
    /// From the first reply that names it.
    product: OnceLock<HeaderValue>,
}

impl Upstream {
    pub fn new(settings: &Settings) -> Result<Self, TlsError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = (HttpsConnectorBuilder::new()
            .with_tls_config(tls::client_config(settings)?))
        .https_or_http()
        .enable_http1()
        .wrap_connector(tcp);
        let client = (Client::builder(TokioExecutor::new()))
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(connector);
        Ok(Self {
            client,
            nodes: settings.nodes.clone(),
            attempt_timeout: settings.attempt_timeout,
            max_reply_bytes: settings.request_memory,
            product: OnceLock::new(),
        })
    }

    /// The pool opens a connection when none is idle, so no call ever queues behind another.
    pub async fn stream(&self, call: Call<'_>) -> Result<Response<Incoming>, CallError> {
        let node = &self.nodes[0];
        let mut request = Request::new(call.body);
        *request.uri_mut() = node
            .join(call.path_and_query)
            .map_err(|error| CallError::NeverSent(describe(node, &error)))?;
        *request.method_mut() = call.method;
        *request.headers_mut() = call.headers;
        self.client.request(request).await.map_err(|error| match error.is_connect() {
            true => CallError::NeverSent(describe(node, &error)),
            false => CallError::MaybeSent(describe(node, &error)),
        })
    }

    /// Official clients discard a 200 that lacks the cluster's product header.
    pub fn name_product(&self, headers: &mut HeaderMap) {
        if let Some(product) = self.product.get() {
            headers.entry(PRODUCT).or_insert_with(|| product.clone());
        }
    }

    /// Makes a call in the proxy's own name, and reads its whole reply.
    pub async fn fetch(&self, mut call: Call<'_>) -> Result<Reply, CallError> {
        call.headers.entry(USER_AGENT).or_insert(AGENT);
        let (head, body) = self.stream(call).await?.into_parts();
        if let Some(product) = head.headers.get(PRODUCT) {
            self.product.get_or_init(|| product.clone());
        }
        let body = read_whole(body, self.max_reply_bytes).await;
        let body = body.map_err(|error| CallError::MaybeSent(describe(&"the cluster", &*error)))?;
        Ok(Reply { status: head.status, headers: head.headers, body })
    }

    pub async fn deliver(&self, batch: &Batch) -> Delivery {
        let route = batch.route();
        let mut headers = route.headers.clone();
        headers.extend(batch.tracing_headers().iter().cloned());
        let call = Call {
            method: route.method.clone(),
            path_and_query: &route.endpoint.path_and_query,
            headers,
            body: Pieces(batch.body()).map_err(Into::into).boxed_unsync(),
        };
        let timeout = match route.endpoint.waits_for_refresh {
            true => self.attempt_timeout.max(REFRESH_TIMEOUT),
            false => self.attempt_timeout,
        };
        match tokio::time::timeout(timeout, self.fetch(call)).await {
            Ok(Ok(reply)) => Delivery::Replied(reply),
            Ok(Err(error @ CallError::NeverSent(_))) => Delivery::NeverSent(error.to_string()),
            Ok(Err(error)) => Delivery::MaybeSent(Doubt::ReplyLost, error.to_string()),
            Err(_) => {
                let timeout = humantime::format_duration(timeout);
                Delivery::MaybeSent(
                    Doubt::StillRunning,
                    format!("no reply within `attempt_timeout`, {timeout}"),
                )
            }
        }
    }
}

/// Copies frames as they come, so that a large reply is not held once in frames and once whole.
async fn read_whole(body: Incoming, limit: usize) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
    let mut whole = Vec::with_capacity(limit.min(body.size_hint().lower() as usize));
    let mut body = Limited::new(body, limit);
    while let Some(frame) = body.frame().await {
        whole.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
    }
    Ok(whole.into())
}

/// The outer errors only say that there was one.
fn describe(node: &dyn std::fmt::Display, error: &(dyn Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    format!("{node}: {root}")
}

struct Pieces(BatchBody);

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.remaining_bytes() == 0
    }

    /// With a length, a body that is too large is refused before any of it is written.
    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.remaining_bytes() as u64)
    }
}
