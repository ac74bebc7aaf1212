//! Calls to the cluster: a tower stack with one file for each layer.

#[cfg(feature = "amazon")]
mod amazon;
mod balance;
mod body;
mod buffer;
mod call;
mod checks;
mod client;
mod compress;
mod connect;
mod discovery;
mod failover;
mod health;
mod membership;
mod node;
mod nodes;
mod pings;
mod probes;
mod roster;
mod signature_refusal;
mod signed_host;
mod size_probe;
mod stream;
mod upstream_headers;

use std::sync::Arc;
use std::time::Duration;

use http::header::USER_AGENT;
use http::{Method, Response};
use tokio::sync::Notify;
use tower::{ServiceBuilder, service_fn};

pub use self::body::RequestBody;
pub use self::call::{Call, MayAbandon, RETRY_FORBIDDEN, ReplyLimit, Sender};
use self::call::{Next, Outcome, Stack, layer};
use self::checks::Checks;
use self::client::Client;
use self::connect::CONNECT_TIMEOUT;
pub use self::node::NodeStatus;
use self::node::Source;
use self::nodes::Nodes;
use self::roster::Role;
pub use self::signature_refusal::SignatureRefusal;
use self::upstream_headers::UpstreamHeaders;
use crate::bulk::{CallError, Reply};
use crate::config::{Settings, Upstream};
use crate::keys::Keys;
use crate::memory::Memory;
use crate::message::inflate;

pub struct Transport {
    stack: Stack<Call>,
    nodes: Arc<Nodes>,
    checks: Arc<Checks>,
    /// Wakes discovery.
    reloaded: Arc<Notify>,
    pub attempt_timeout: Duration,
    pub upstream_headers: UpstreamHeaders,
}

impl Transport {
    pub fn new(settings: &Settings, keys: &Keys, max_connections: usize, memory: Memory) -> Self {
        let client = Arc::new(Client::new(settings, keys, max_connections));
        let sender = client.clone();
        #[cfg(feature = "amazon")]
        let signer = amazon::Signer::new(settings, client.clone(), memory.clone());
        // The lower half calls one given node. Checks and discovery use it too.
        let to_node = ServiceBuilder::new()
            // Above signing, so that it sees only the signatures of clients.
            .layer(layer(client.clone(), signed_host::call));
        // Below the balancer, so that each try is signed afresh for its node. Above the timeout, so
        // that a wait for credentials does not pass for a call that was sent.
        #[cfg(feature = "amazon")]
        let to_node = to_node.layer(layer(signer.clone(), amazon::sign::call));
        let to_node = to_node
            // Below the balancer, so that a late or broken reply counts against its node.
            .layer(layer(settings.request_memory, buffer::call))
            // Last, so that the layers above see only the credentials that the caller gave.
            .service(service_fn(move |(node, call)| sender.clone().send(node, call)));
        let nodes = Nodes::new(&settings.upstream, client);
        let checks = Checks::new(nodes.clone(), Stack::new(to_node.clone()), settings);
        let stack = ServiceBuilder::new()
            // First, so that a body is compressed once, however many nodes are tried.
            .layer(layer((settings.upstream_gzip, memory), compress::call));
        // Below compression, since a signature covers the bytes on the wire.
        #[cfg(feature = "amazon")]
        let stack = stack.layer(layer(signer, amazon::payload::call));
        let stack = stack
            // Below compression, since size limits count the bytes on the wire.
            .layer(layer(Arc::default(), size_probe::call))
            // Above the choice of a node, since it decides which nodes may be chosen.
            .layer(layer(checks.clone(), membership::call))
            // Above the balancer, so that each try gets a new choice.
            .layer(layer(nodes.clone(), failover::call))
            .layer(layer(nodes.clone(), balance::call))
            .service(to_node);
        let (stack, attempt_timeout) = (Stack::new(stack), settings.attempt_timeout);
        let (reloaded, upstream_headers) = Default::default();
        Self { stack, nodes, checks, reloaded, attempt_timeout, upstream_headers }
    }

    /// Starts the probes and discovery. They rest until the first call.
    pub fn watch_nodes(&self) {
        tokio::spawn(probes::run(self.checks.clone()));
        tokio::spawn(discovery::run(self.checks.clone(), self.reloaded.clone()));
    }

    pub fn set_upstream(&self, upstream: &Upstream) {
        self.nodes.set_upstream(upstream);
        self.reloaded.notify_one();
    }

    /// Makes a call whose reply streams back as it comes, with no time limit.
    pub async fn stream(&self, call: Call) -> Outcome {
        self.stack.run(call).await
    }

    /// Makes a call for the proxy's own use, whose reply streams back inflated, with no time limit.
    pub async fn open(&self, mut call: Call) -> Outcome {
        call.headers.entry(USER_AGENT).or_insert(buffer::AGENT);
        let (head, body) = self.stream(call).await?.into_parts();
        self.upstream_headers.learn(&head);
        Ok(inflate(Response::from_parts(head, body)).await)
    }

    /// Makes a call and reads its whole reply, which a node must give within `timeout`.
    pub async fn fetch(&self, call: Call, timeout: Duration) -> Result<Reply, CallError> {
        let (head, body) = self.stream(Call { timeout: Some(timeout), ..call }).await?.into_parts();
        self.upstream_headers.learn(&head);
        Ok(Reply { status: head.status, headers: head.headers, body: body.pieces()[0].clone() })
    }

    /// Calls that are under way finish on their old connections.
    pub fn set_keys(&self, keys: &Keys) {
        self.nodes.client.set_keys(keys);
    }

    /// See [`Checks::local`].
    pub fn local(&self) -> &'static str {
        self.checks.local()
    }

    pub fn has_own_login(&self) -> bool {
        self.nodes.client.has_own_login()
    }

    pub fn nodes(&self) -> Vec<NodeStatus> {
        self.nodes.all().iter().map(|node| node.status()).collect()
    }

    /// The nodes in `upstream` that are not used because they belong to another cluster.
    pub fn foreign_nodes(&self) -> Vec<String> {
        let all = self.nodes.all();
        let configured = all.iter().filter(|node| node.source == Source::Configured);
        configured
            .filter(|node| node.role() == Role::Foreign)
            .map(|it| it.url.to_string())
            .collect()
    }

    pub fn is_unreachable(&self) -> bool {
        self.nodes.is_unreachable()
    }

    /// Brings [`Self::is_unreachable`] up to date. A 401 is as good an answer as a 200.
    pub async fn probe(&self) {
        _ = self.fetch(Call { method: Method::HEAD, ..Call::own("/") }, CONNECT_TIMEOUT).await;
    }
}
