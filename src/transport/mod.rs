//! The cluster: its nodes, the connections to them, and what comes back.

mod access;
mod body;
mod counted;
mod health;
mod membership;
mod nodes;
mod upstream_headers;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Response};
use hyper::body::Incoming;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub use self::access::Sender;
use self::access::{Access, CONNECT_TIMEOUT, Terms};
pub use self::body::{RequestBody, read_whole};
use self::nodes::{Node, Nodes, Pending};
use self::upstream_headers::UpstreamHeaders;
use crate::bulk::{CallError, Endpoint, Reply, ReplyBuffer, ReplyTooLarge};
use crate::config::Settings;
use crate::engine::{Batch, BatchBody};
use crate::keys::Keys;
use crate::message::{Body, inflate};

/// How long the proxy leaves a call alone that it may not make. Each try is an entry in an audit log.
pub const RETRY_FORBIDDEN: Duration = Duration::from_secs(10 * 60);
/// One lost reply is no outage.
const FAILURES_FOR_OUTAGE: usize = 2;
/// A body up to this size fits the socket's buffers, so a refusal of it is always read.
const SAFE_BODY_BYTES: usize = 256 * 1024;
/// `refresh=wait_for` is slow by design.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// A longer `timeout` in a URL is as good as none.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const AGENT: HeaderValue =
    HeaderValue::from_static(concat!("bulkweir/", env!("CARGO_PKG_VERSION")));

/// A call to whichever node is chosen.
#[derive(Clone, Default)]
pub struct Call<'a> {
    pub method: Method,
    pub path_and_query: &'a str,
    pub headers: HeaderMap,
    pub body: RequestBody,
    pub sender: Sender,
    /// It may wait for any node of the cluster, so its timeout says nothing about the one asked.
    pub waits_for_peers: bool,
    /// Its reply goes to a client as it comes, compressed or not.
    pub is_relayed: bool,
}

impl Call<'_> {
    /// It may have no credentials, so a 401 is as good an answer as a 200.
    fn probe() -> Self {
        Self { method: Method::HEAD, path_and_query: "/", sender: Sender::Proxy, ..Self::default() }
    }
}

pub struct Transport {
    nodes: Arc<Nodes>,
    attempt_timeout: Duration,
    max_reply_bytes: usize,
    /// The largest body that the cluster is known to take.
    proven_bytes: AtomicUsize,
    failures_in_a_row: AtomicUsize,
    pub upstream_headers: UpstreamHeaders,
}

impl Transport {
    pub fn new(settings: &Settings, keys: &Keys, max_connections: usize) -> Self {
        let terms = Terms {
            lends: settings.lends_credentials,
            always_shows_certificate: settings.always_shows_certificate,
            connections: Semaphore::new(max_connections).into(),
            max_idle: (max_connections / settings.nodes.len() / 2).max(1),
        };
        let nodes = Nodes::new(&settings.nodes, Access::new(keys, terms));
        nodes.all.iter().for_each(|node| health::publish(node));
        Self {
            nodes: nodes.into(),
            attempt_timeout: settings.attempt_timeout,
            max_reply_bytes: settings.request_memory,
            proven_bytes: SAFE_BODY_BYTES.into(),
            failures_in_a_row: 0.into(),
            upstream_headers: UpstreamHeaders::default(),
        }
    }

    /// Calls that are under way finish on their old connections.
    pub fn set_keys(&self, keys: &Keys) {
        self.nodes.access.store(self.nodes.access.load().renewed(keys).into());
    }

    pub fn has_own_login(&self) -> bool {
        self.nodes.access.load().authorization.is_some()
    }

    /// The nodes that are not used because they belong to another cluster.
    pub fn foreign_nodes(&self) -> Vec<String> {
        let foreign = self.nodes.all.iter().filter(|node| node.is_foreign());
        foreign.map(|node| node.url.to_string()).collect()
    }

    pub fn is_unreachable(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) >= FAILURES_FOR_OUTAGE
    }

    /// Brings [`Self::is_unreachable`] up to date.
    pub async fn probe(&self) {
        _ = self.fetch(Call::probe(), CONNECT_TIMEOUT).await;
    }

    /// The pool opens a connection when none is idle, so no call ever queues behind another.
    pub async fn stream(&self, call: Call<'_>) -> Result<Response<Incoming>, CallError> {
        Ok(self.send(call, None).await?.1)
    }

    /// Makes a call that is no client's alone, and reads its whole reply.
    pub async fn fetch(&self, call: Call<'_>, patience: Duration) -> Result<Reply, CallError> {
        self.exchange(call, patience, ReplyBuffer::exact(self.max_reply_bytes)).await
    }

    async fn exchange(
        &self,
        mut call: Call<'_>,
        patience: Duration,
        buffer: ReplyBuffer,
    ) -> Result<Reply, CallError> {
        call.headers.entry(USER_AGENT).or_insert(AGENT);
        let (deadline, is_relayed) = (Instant::now() + patience, call.is_relayed);
        let (pending, response) = self.send(call, Some(deadline)).await?;
        let response = response.map(Body::streamed);
        let (head, body) = if is_relayed { response } else { inflate(response).await }.into_parts();
        self.upstream_headers.learn(&head);
        let error = match timeout_at(deadline, read_whole(body, buffer)).await {
            Ok(Ok(body)) => return Ok(Reply { status: head.status, headers: head.headers, body }),
            // The node has done nothing wrong.
            Ok(Err(error)) if error.is::<ReplyTooLarge>() => {
                return Err(CallError::TooLarge(describe(&pending.0, &*error)));
            }
            Ok(Err(error)) => CallError::MaybeSent(describe(&pending.0, &*error)),
            Err(_) => CallError::TimedOut(pending.0.url.to_string()),
        };
        self.eject(&pending.0, &error);
        Err(error)
    }

    /// With `gzipped`, which is the batch's body, the reply may come compressed too. A reply is
    /// taken whole up to the memory budget beyond `expected_bytes`.
    pub async fn deliver(
        &self,
        batch: &Batch,
        gzipped: Option<Bytes>,
        expected_bytes: usize,
    ) -> Result<Reply, CallError> {
        let route = batch.route();
        let mut headers = route.headers.clone();
        headers.extend(batch.tracing_headers().iter().cloned());
        if gzipped.is_some() {
            let gzip = HeaderValue::from_static("gzip");
            headers.insert(CONTENT_ENCODING, gzip.clone());
            headers.extend((!route.is_passthrough).then_some((ACCEPT_ENCODING, gzip)));
        }
        let body = gzipped.map_or_else(|| batch.body(), BatchBody::from);
        let bytes = body.remaining_bytes();
        // Elasticsearch hangs up on a body that is too large, and its 413 is then often lost.
        let (body, _asking) = RequestBody::batch(body, bytes > self.proven_bytes.load(Relaxed));
        let path_and_query = &route.endpoint.path_and_query;
        let call = Call {
            method: route.method.clone(),
            path_and_query,
            headers,
            body,
            is_relayed: route.is_passthrough,
            ..Call::default()
        };
        let buffer = ReplyBuffer::abridging(self.max_reply_bytes + expected_bytes);
        match self.exchange(call, self.patience(&route.endpoint), buffer).await {
            Ok(reply) => {
                let proven = match reply.status.as_u16() {
                    200 => self.proven_bytes.load(Relaxed).max(bytes),
                    413 => SAFE_BODY_BYTES,
                    _ => self.proven_bytes.load(Relaxed),
                };
                self.proven_bytes.store(proven, Relaxed);
                Ok(reply)
            }
            Err(error) => Err(error),
        }
    }

    /// How long a batch's reply is awaited. The waits that its URL asks the cluster for come on top.
    fn patience(&self, endpoint: &Endpoint) -> Duration {
        let at_least = if endpoint.waits_for_refresh { REFRESH_TIMEOUT } else { Duration::ZERO };
        self.attempt_timeout.max(at_least)
            + endpoint.timeout.unwrap_or_default().min(LONGEST_TIMEOUT)
    }

    /// Moves on to another node only with a call that was never sent. What else may be repeated
    /// is for the engine to say.
    async fn send(
        &self,
        call: Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Pending, Response<Incoming>), CallError> {
        self.nodes.confirm_cluster(&call).await;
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
    ) -> Result<(Pending, Response<Incoming>), CallError> {
        let pending = self.nodes.pending();
        let node = &pending.0;
        let waits_for_peers = call.waits_for_peers;
        let response = self.nodes.request(node, call);
        let result = match deadline {
            Some(deadline) => timeout_at(deadline, response)
                .await
                .unwrap_or_else(|_| Err(CallError::TimedOut(node.url.to_string()))),
            None => response.await,
        };
        match &result {
            // A forwarded call can also break because its client did.
            Err(CallError::MaybeSent(_)) if deadline.is_none() => {}
            Err(CallError::TimedOut(_)) if waits_for_peers => {}
            Err(error) => self.eject(node, error),
            Ok(response) if is_gateway_failure(response) => self.eject(node, &response.status()),
            Ok(_) => self.failures_in_a_row.store(0, Relaxed),
        }
        Ok((pending, result?))
    }

    fn eject(&self, node: &Arc<Node>, cause: &dyn std::fmt::Display) {
        self.failures_in_a_row.fetch_add(1, Relaxed);
        self.nodes.eject(node, cause);
    }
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
