//! A proxy before a simulated node, and ways to bring both into a known state.

use std::net::SocketAddr;
use std::time::Duration;

use bulkweir_loadtest::message;
use bulkweir_loadtest::node::{Fault, Flavour, Node, Settings};
use http::Method;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Failure, Proxy, Reply, Request, Serve};

pub const RECEIVED: &str = "bulkweir_received_requests_total";
pub const RETRIED: &str = "bulkweir_retried_actions_total";
/// With this setting, [`Rig::together`] decides what is merged.
pub const ONE_SLOT: &str = "max_in_flight = 1\n";
/// The client `hasty` has a hold that tests can wait out. Others outlast any test.
pub const HOLDS: &str = r#"
    [[profile]]
    user_agent = "hasty"
    hold = "200ms"
    [[profile]]
    user_agent = "*"
    hold = "10m"
"#;
/// A client that closes sooner after its request than 100 ms has not left.
pub const PAST_HALF_CLOSE: Duration = Duration::from_millis(150);
/// Stores nothing.
const PLUG: &str = "{\"delete\":{\"_id\":\"plug\"}}\n";

pub struct Rig {
    pub proxy: Proxy,
    pub node: Node,
}

pub fn elasticsearch() -> Settings {
    Settings::instant(Flavour::Elasticsearch)
}

pub fn opensearch() -> Settings {
    Settings::instant(Flavour::OpenSearch)
}

/// A whole 429 for a full write queue.
pub fn rejection() -> Fault {
    Fault::error(429, "es_rejected_execution_exception", "queue capacity = 4")
}

pub fn rejected_items(positions: impl IntoIterator<Item = usize>) -> Fault {
    Fault::items(positions, 429, "es_rejected_execution_exception", "queue capacity = 4")
}

#[track_caller]
pub fn assert_unknown(item: &Value) {
    assert!(item["status"].as_u64() >= Some(500), "{item}");
    assert!(item["error"]["reason"].to_string().contains("may have happened"), "{item}");
}

impl Rig {
    pub async fn start() -> Self {
        Self::with("").await
    }

    /// `toml` is the proxy's settings file.
    pub async fn with(toml: &str) -> Self {
        Self::on(elasticsearch(), toml).await
    }

    pub async fn on(settings: Settings, toml: &str) -> Self {
        let node = Node::start(settings).unwrap();
        Self { proxy: Serve::upstream(&node.url()).config(toml).start().await, node }
    }

    pub async fn send(&self, request: &Request) -> Reply {
        request.send(self.proxy.addr).await
    }

    pub async fn direct(&self, request: &Request) -> Reply {
        request.send(self.node.address()).await
    }

    /// Changes the node behind the proxy's back.
    #[track_caller]
    pub fn set_up(&self, method: Method, target: &str, body: Value) {
        let reply = self.node.call(method, target, &body.to_string());
        assert_eq!(reply.status, 200, "{target}: {reply:?}");
    }

    #[track_caller]
    pub fn put(&self, target: &str, body: Value) {
        self.set_up(Method::PUT, target, body);
    }

    /// Returns once the proxy has taken the request in.
    pub async fn submit(&self, request: &Request) -> Pending {
        let before = self.proxy.metric(RECEIVED).await;
        let pending = Pending::send(request, self.proxy.addr);
        self.proxy.until_metric(RECEIVED, |received| received > before).await;
        pending
    }

    /// Returns once the node is holding the request's batch, under `hold`.
    pub async fn stall(&self, hold: Fault, request: &Request) -> Pending {
        let before = self.node.stats().held;
        self.node.push_fault(hold);
        let pending = Pending::send(request, self.proxy.addr);
        self.node.until(|model| model.stats().held > before).await.unwrap();
        pending
    }

    /// Closes the request's connection, and returns once the proxy has noticed.
    pub async fn leave(&self, pending: Pending) {
        const DEPARTED: &str = r#"bulkweir_requests_total{outcome="departed"}"#;
        let before = self.proxy.metric(DEPARTED).await;
        tokio::time::sleep(PAST_HALF_CLOSE).await;
        drop(pending);
        self.proxy.until_metric(DEPARTED, |departed| departed > before).await;
    }

    /// Queues the requests, in order, behind a held batch in the first one's lane. So all that may
    /// merge with the first does. Needs [`ONE_SLOT`].
    pub async fn together<const N: usize>(&self, requests: [&Request; N]) -> [Reply; N] {
        self.together_under([], requests).await
    }

    /// `faults` strike the batches that follow the held one.
    pub async fn together_under<const N: usize>(
        &self,
        faults: impl IntoIterator<Item = Fault>,
        requests: [&Request; N],
    ) -> [Reply; N] {
        let plug = requests[0].clone().without_header("Content-Encoding").body(PLUG);
        let plug = self.stall(Fault::HoldReply, &plug).await;
        faults.into_iter().for_each(|fault| self.node.push_fault(fault));
        let mut waiting = Vec::new();
        for request in requests {
            waiting.push(self.submit(request).await);
        }
        self.node.release();
        plug.reply().await;
        let mut replies = Vec::new();
        for pending in waiting {
            replies.push(pending.reply().await);
        }
        replies.try_into().unwrap()
    }

    /// The bulks that the node has received, apart from those that [`Self::together`] adds.
    pub fn batches(&self) -> Vec<message::Request> {
        self.node.bulks().into_iter().filter(|bulk| bulk.body != PLUG).collect()
    }

    pub fn batch_texts(&self) -> Vec<String> {
        self.batches().iter().map(|bulk| String::from_utf8_lossy(&bulk.body).into()).collect()
    }

    /// How many of the node's bulks hold every one of `texts`.
    pub fn batches_with(&self, texts: &[&str]) -> usize {
        let holds_all = |batch: &&String| texts.iter().all(|text| batch.contains(text));
        self.batch_texts().iter().filter(holds_all).count()
    }

    /// Sends id-less documents that must be stored, and tells whether the last attempt had ids.
    pub async fn gives_ids(&self, request: &Request) -> bool {
        let reply = self.send(request).await;
        assert_eq!(reply.json()["errors"], false, "{request:?}\ngave {reply:?}");
        self.batch_texts().last().unwrap().contains("\"_id\"")
    }
}

/// A request whose reply is still to come. Dropping it closes its connection.
pub struct Pending(AbortOnDropHandle<Result<Reply, Failure>>);

impl Pending {
    pub fn send(request: &Request, to: SocketAddr) -> Self {
        let request = request.clone();
        Self(AbortOnDropHandle::new(tokio::spawn(async move { request.try_send(to).await })))
    }

    pub fn is_answered(&self) -> bool {
        self.0.is_finished()
    }

    pub async fn outcome(self) -> Result<Reply, Failure> {
        self.0.await.unwrap()
    }

    pub async fn reply(self) -> Reply {
        self.outcome().await.unwrap()
    }
}
