//! The cluster: its nodes, the connections to them, and what comes back.

mod body;
mod lookup;
mod nodes;
mod tls;

use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::USER_AGENT;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Uri};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use metrics::gauge;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tower::BoxError;
use tower::timeout::Timeout;
use tower::util::BoxCloneSyncService;

pub use self::body::RequestBody;
pub use self::lookup::{Found, LibraryCache, Lookup, Miss};
use self::nodes::{Lease, Node, Nodes};
pub use self::tls::TlsError;
use crate::bulk::Reply;
use crate::config::Settings;
use crate::engine::{Batch, Delivery, Doubt};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 256 * 1024;
/// A body up to this size fits the socket's buffers, so a refusal of it is always read.
const SAFE_BODY_BYTES: usize = 256 * 1024;
/// For TCP and TLS together.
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

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
type Client = hyper_util::client::legacy::Client<Connector, RequestBody>;

/// The text is for people, and holds nothing that a client sent.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("cannot reach {0}")]
    NeverSent(String),
    #[error("no whole reply from {0}")]
    MaybeSent(String),
    #[error("no reply from {0} in time")]
    TimedOut(String),
}

/// A call to whichever node is chosen.
#[derive(Clone, Default)]
pub struct Call<'a> {
    pub method: Method,
    pub path_and_query: &'a str,
    pub headers: HeaderMap,
    pub body: RequestBody,
}

pub struct Upstream {
    client: Client,
    nodes: Nodes,
    attempt_timeout: Duration,
    max_reply_bytes: usize,
    /// The largest body that the cluster is known to take.
    proven_bytes: AtomicUsize,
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
        let client = (hyper_util::client::legacy::Client::builder(TokioExecutor::new()))
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http1_max_buf_size(BUFFER_BYTES)
            .build(Connector::new(Timeout::new(connector, CONNECT_TIMEOUT)));
        settings
            .nodes
            .iter()
            .for_each(|url| gauge!("bulkweir_node_up", "node" => url.to_string()).set(1));
        Ok(Self {
            client,
            nodes: Nodes::new(&settings.nodes),
            attempt_timeout: settings.attempt_timeout,
            max_reply_bytes: settings.request_memory,
            proven_bytes: SAFE_BODY_BYTES.into(),
            product: OnceLock::new(),
        })
    }

    /// The pool opens a connection when none is idle, so no call ever queues behind another.
    pub async fn stream(&self, call: Call<'_>) -> Result<Response<Incoming>, CallError> {
        Ok(self.send(call, None).await?.1)
    }

    /// Official clients discard a 200 that lacks the cluster's product header.
    pub fn name_product(&self, headers: &mut HeaderMap) {
        if let Some(product) = self.product.get() {
            headers.entry(PRODUCT).or_insert_with(|| product.clone());
        }
    }

    /// Makes a call in the proxy's own name, and reads its whole reply.
    pub async fn fetch(&self, mut call: Call<'_>, patience: Duration) -> Result<Reply, CallError> {
        call.headers.entry(USER_AGENT).or_insert(AGENT);
        let deadline = Instant::now() + patience;
        let (lease, response) = self.send(call, Some(deadline)).await?;
        let (head, body) = response.into_parts();
        if let Some(product) = head.headers.get(PRODUCT) {
            self.product.get_or_init(|| product.clone());
        }
        let error = match timeout_at(deadline, body::read_whole(body, self.max_reply_bytes)).await {
            Ok(Ok(body)) => return Ok(Reply { status: head.status, headers: head.headers, body }),
            Ok(Err(error)) => CallError::MaybeSent(describe(&lease.0, &*error)),
            Err(_) => CallError::TimedOut(lease.0.url.to_string()),
        };
        self.eject(&lease.0, &error);
        Err(error)
    }

    pub async fn deliver(&self, batch: &Batch) -> Delivery {
        let route = batch.route();
        let mut headers = route.headers.clone();
        headers.extend(batch.tracing_headers().iter().cloned());
        let body = batch.body();
        let bytes = body.remaining_bytes();
        // Elasticsearch hangs up on a body that is too large, and its 413 is then often lost.
        let (body, _asking) = RequestBody::batch(body, bytes > self.proven_bytes.load(Relaxed));
        let path_and_query = &route.endpoint.path_and_query;
        let call = Call { method: route.method.clone(), path_and_query, headers, body };
        let patience = match route.endpoint.waits_for_refresh {
            true => self.attempt_timeout.max(REFRESH_TIMEOUT),
            false => self.attempt_timeout,
        };
        match self.fetch(call, patience).await {
            Ok(reply) => {
                let proven = match reply.status.as_u16() {
                    200 => self.proven_bytes.load(Relaxed).max(bytes),
                    413 => SAFE_BODY_BYTES,
                    _ => self.proven_bytes.load(Relaxed),
                };
                self.proven_bytes.store(proven, Relaxed);
                Delivery::Replied(reply)
            }
            Err(error @ CallError::NeverSent(_)) => Delivery::NeverSent(error.to_string()),
            Err(error @ CallError::MaybeSent(_)) => {
                Delivery::MaybeSent(Doubt::ReplyLost, error.to_string())
            }
            Err(error @ CallError::TimedOut(_)) => {
                Delivery::MaybeSent(Doubt::StillRunning, error.to_string())
            }
        }
    }

    /// Moves on to another node only with a call that was never sent. What else may be repeated
    /// is for the engine to say.
    async fn send(
        &self,
        call: Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Lease, Response<Incoming>), CallError> {
        for _ in 1..self.nodes.all.len() {
            match self.send_once(call.clone(), deadline).await {
                Err(CallError::NeverSent(_)) if self.nodes.has_healthy() => {}
                result => return result,
            }
        }
        self.send_once(call, deadline).await
    }

    async fn send_once(
        &self,
        call: Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Lease, Response<Incoming>), CallError> {
        let lease = self.nodes.lease();
        let node = &lease.0;
        let response = request(&self.client, node, call);
        let result = match deadline {
            Some(deadline) => timeout_at(deadline, response)
                .await
                .unwrap_or_else(|_| Err(CallError::TimedOut(node.url.to_string()))),
            None => response.await,
        };
        match &result {
            // A forwarded call can also break because its client did.
            Err(CallError::MaybeSent(_)) if deadline.is_none() => {}
            Err(error) => self.eject(node, error),
            Ok(response) if is_gateway_failure(response) => self.eject(node, &response.status()),
            Ok(_) => {}
        }
        Ok((lease, result?))
    }

    /// Keeps calls off a node until it answers a probe. No write is risked on finding out.
    fn eject(&self, node: &Arc<Node>, cause: &dyn std::fmt::Display) {
        if self.nodes.all.len() == 1 || !node.eject() {
            return;
        }
        tracing::warn!(node = %node.url, "ejected: {cause}");
        let is_up = gauge!("bulkweir_node_up", "node" => node.url.to_string());
        is_up.set(0);
        let (client, node) = (self.client.clone(), node.clone());
        tokio::spawn(async move {
            loop {
                sleep(PROBE_INTERVAL).await;
                let probe = Call { method: Method::HEAD, path_and_query: "/", ..Call::default() };
                // It has no credentials, so a 401 is as good as a 200.
                let reply = timeout(CONNECT_TIMEOUT, request(&client, &node, probe)).await;
                if matches!(reply, Ok(Ok(response)) if !response.status().is_server_error()) {
                    break;
                }
            }
            node.readmit();
            is_up.set(1);
            tracing::info!(node = %node.url, "back in use");
        });
    }
}

/// Each new connection resolves the node's name again.
async fn request(
    client: &Client,
    node: &Node,
    call: Call<'_>,
) -> Result<Response<Incoming>, CallError> {
    let mut request = Request::new(call.body);
    *request.uri_mut() = node
        .url
        .join(call.path_and_query)
        .map_err(|error| CallError::NeverSent(describe(node, &error)))?;
    *request.method_mut() = call.method;
    *request.headers_mut() = call.headers;
    body::ask_first(&mut request);
    client.request(request).await.map_err(|error| match error.is_connect() {
        true => CallError::NeverSent(describe(node, &error)),
        false => CallError::MaybeSent(describe(node, &error)),
    })
}

/// The cluster's own 503s are JSON, and may be about one index only.
fn is_gateway_failure(response: &Response<Incoming>) -> bool {
    let content_type =
        response.headers().get(http::header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
    matches!(response.status().as_u16(), 502..=504)
        && !content_type.is_some_and(|it| it.contains("json"))
}

/// The outer errors only say that there was one.
fn describe(node: &Node, error: &(dyn Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    format!("{}: {root}", node.url)
}
