//! A check asks a node which cluster it is in, and whether it has a cluster manager.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;

use super::call::{Call, Next, RETRY_FORBIDDEN, ReplyLimit, Sender, Stack, ToNode};
use super::connect::CONNECT_TIMEOUT;
use super::health::Condition;
use super::node::Node;
use super::nodes::Nodes;
use super::roster::Told;
use crate::bulk::{CallError, Digest, Harmless, is_credential};
use crate::config::Settings;

/// The call for a node's manager can queue behind other monitoring calls, so its lateness says nothing.
const MANAGER_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_BYTES: usize = 64 * 1024;
/// The id that a node shows before it has joined a cluster.
const NO_CLUSTER: &str = "_na_";

#[derive(Debug, Eq, PartialEq)]
enum Finding {
    Joined(String),
    Unjoined(Told),
    /// It answers as a node or its gateway would, but does not show its cluster.
    Hidden,
    /// It refuses the credentials.
    Refused,
    /// It answers as no node would.
    Stranger(StatusCode),
    Failed(String),
    NoAnswer,
}

pub struct Checks {
    pub nodes: Arc<Nodes>,
    to_node: Stack<ToNode>,
    /// Held during a check of all nodes. Holds the time at which the last one ended, if no node
    /// answered it.
    pub round: Arc<tokio::sync::Mutex<Option<Instant>>>,
    /// The credentials to which a node has last shown its cluster.
    known_login: Mutex<Option<Login>>,
    /// When a node last refused to name its manager.
    manager_refused: Mutex<Option<Instant>>,
    deprecates_local: AtomicBool,
    /// Until one address has answered as a node would, all may be gateways that do not serve `/`.
    has_seen_node: AtomicBool,
    /// False for Amazon's Serverless, where a 404 at `/` is the answer of a healthy endpoint.
    serves_root: bool,
}

impl Checks {
    pub fn new(nodes: Arc<Nodes>, to_node: Stack<ToNode>, settings: &Settings) -> Arc<Self> {
        let serves_root = !settings.keys.is_amazon_serverless();
        let (round, known_login, manager_refused, has_seen_node) = Default::default();
        Arc::new(Self {
            nodes,
            to_node,
            round,
            known_login,
            manager_refused,
            deprecates_local: false.into(),
            has_seen_node,
            serves_root,
        })
    }

    /// The proxy's own credentials, or else a caller's that have worked.
    pub fn login(&self) -> Option<Login> {
        match self.nodes.client.has_own_login() {
            true => Some(Login::own()),
            false => self.known_login.lock().clone(),
        }
    }

    /// Checks the nodes together, and returns whether any answered. The caller holds `round`.
    pub async fn check_all(self: &Arc<Self>, login: Login, timeout: Duration) -> bool {
        let (asked, has_healthy) = (Instant::now(), self.nodes.has_healthy());
        let (mut questions, mut answers) = (JoinSet::new(), Vec::new());
        for node in self.nodes.all().iter().cloned() {
            if has_healthy && node.is_ejected() {
                continue;
            }
            let (checks, login) = (self.clone(), login.clone());
            questions.spawn(async move { (checks.examine(&node, &login, timeout).await, node) });
        }
        let mut strangers = Vec::new();
        while let Some(Ok((finding, node))) = questions.join_next().await {
            match finding {
                // What it means depends on the other answers.
                Finding::Stranger(_) => strangers.push((finding, node)),
                _ => answers.push((node.id, self.apply(&node, asked, finding))),
            }
        }
        for (finding, node) in strangers {
            answers.push((node.id, self.apply(&node, asked, finding)));
        }
        let is_answered = answers.iter().any(|(_, told)| *told != Told::Nothing);
        if is_answered {
            let has_worked = answers.iter().any(|(_, told)| matches!(told, Told::Cluster(_)));
            *self.known_login.lock() = has_worked.then(|| login.clone());
        }
        self.nodes.update_roster(|roster| roster.record(asked, login.digest(), answers));
        is_answered
    }

    /// Checks one node, and returns whether it refused the credentials.
    pub async fn check(self: &Arc<Self>, node: &Arc<Node>) -> bool {
        let login = self.login().unwrap_or_else(Login::own);
        // The first node in the list decides the cluster, not the first that is checked.
        if self.nodes.roster.lock().is_blank() {
            if let Ok(_round) = self.round.try_lock() {
                self.check_all(login, CONNECT_TIMEOUT).await;
            }
            return false;
        }
        let asked = Instant::now();
        let finding = self.examine(node, &login, CONNECT_TIMEOUT).await;
        let was_refused = finding == Finding::Refused;
        let answer = (node.id, self.apply(node, asked, finding));
        self.nodes.update_roster(|roster| roster.learn(Instant::now(), [answer]));
        was_refused
    }

    /// Sets the node's condition, and returns what it has told of its cluster.
    fn apply(&self, node: &Node, asked: Instant, finding: Finding) -> Told {
        use Finding::{Failed, Hidden, Joined, NoAnswer, Refused, Stranger, Unjoined};
        if matches!(finding, Joined(_) | Unjoined(_) | Hidden | Refused) {
            self.has_seen_node.store(true, Relaxed);
        }
        let eject = |condition, cause: &str| self.nodes.eject(node, condition, &cause);
        match finding {
            Joined(cluster) => {
                node.restore();
                return Told::Cluster(cluster);
            }
            Unjoined(told) => {
                eject(Condition::Unjoined, "it has not joined a cluster, or has no manager");
                return told;
            }
            Stranger(status) if self.has_seen_node.load(Relaxed) => {
                eject(Condition::Failing, &format!("it answers {status}, and not as a node would"));
            }
            Hidden | Refused | Stranger(_) => {
                node.restore();
                return Told::Hidden;
            }
            Failed(cause) => eject(Condition::Failing, &cause),
            NoAnswer => {
                let is_merely_slow = node.health.lock().has_replied_since(asked);
                if !is_merely_slow {
                    eject(Condition::Silent, "it does not answer");
                }
            }
        }
        Told::Nothing
    }

    async fn examine(&self, node: &Arc<Node>, login: &Login, timeout: Duration) -> Finding {
        let (status, root) = match self.get(node, login.call("/", REPLY_BYTES), timeout).await {
            Ok((StatusCode::NOT_FOUND, _)) if !self.serves_root => return Finding::Hidden,
            Ok(reply) => reply,
            Err(CallError::TooLarge(_)) => return Finding::Hidden,
            Err(CallError::TimedOut(_)) => return Finding::NoAnswer,
            Err(error) => return Finding::Failed(error.to_string()),
        };
        match read_root(status, &root) {
            Finding::Joined(cluster) if self.lacks_manager(node, login, &root).await => {
                Finding::Unjoined(Told::Cluster(cluster))
            }
            finding => finding,
        }
    }

    /// A node that has lost its manager still shows its cluster, but holds every write.
    async fn lacks_manager(&self, node: &Arc<Node>, login: &Login, root: &Value) -> bool {
        self.deprecates_local.store(deprecates_local(root), Relaxed);
        if self.manager_refused.lock().is_some_and(|at| at.elapsed() < RETRY_FORBIDDEN) {
            return false;
        }
        let key = manager_key(root);
        let path = format!("/_cluster/state/{key}?{}", self.local());
        match self.get(node, login.call(&path, REPLY_BYTES), MANAGER_TIMEOUT).await {
            Ok((StatusCode::OK, state)) => state.get(key).is_some_and(Value::is_null),
            Ok((StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)) => {
                *self.manager_refused.lock() = Some(Instant::now());
                false
            }
            _ => false,
        }
    }

    /// The query that has a node answer from its own copy of the cluster state, without the manager.
    pub fn local(&self) -> &'static str {
        if self.deprecates_local.load(Relaxed) { "" } else { "local=true" }
    }

    /// Calls one given node. A reply that is not JSON reads as null.
    pub async fn get(
        &self,
        node: &Arc<Node>,
        call: Call,
        timeout: Duration,
    ) -> Result<(StatusCode, Value), CallError> {
        let call = Call { timeout: Some(timeout), ..call };
        let response = self.to_node.run((node.clone(), call)).await?;
        node.health.lock().handle_reply(Instant::now());
        let json = serde_json::from_slice(&response.body().pieces()[0]).unwrap_or_default();
        Ok((response.status(), json))
    }
}

/// From 9.2 on, Elasticsearch always answers from the node's copy, and logs a deprecation for `local`.
fn deprecates_local(root: &Value) -> bool {
    let version = &root["version"];
    let numbers = version["number"].as_str().unwrap_or_default().split('.');
    version["distribution"] != "opensearch"
        && numbers.map_while(|it| it.parse::<u32>().ok()).ge([9, 2])
}

/// OpenSearch 2 renamed it, and logs a deprecation for the old name.
fn manager_key(root: &Value) -> &'static str {
    let version = &root["version"];
    let is_renamed = version["distribution"] == "opensearch"
        && version["number"].as_str().is_some_and(|number| !number.starts_with("1."));
    if is_renamed { "cluster_manager_node" } else { "master_node" }
}

fn read_root(status: StatusCode, root: &Value) -> Finding {
    match (status.as_u16(), root["cluster_uuid"].as_str()) {
        (500.., _) => Finding::Failed(format!("it answers {status}")),
        (_, Some(NO_CLUSTER)) => Finding::Unjoined(Told::Nothing),
        (_, Some(cluster)) => Finding::Joined(cluster.into()),
        (401 | 403 | 407, _) => Finding::Refused,
        (429, _) => Finding::Hidden,
        _ if root.is_object() => Finding::Hidden,
        _ => Finding::Stranger(status),
    }
}

/// The credentials with which the nodes are asked.
#[derive(Clone)]
pub struct Login {
    sender: Sender,
    headers: HeaderMap,
}

impl Login {
    pub fn own() -> Self {
        Self { sender: Sender::Proxy, headers: HeaderMap::new() }
    }

    pub fn of(call: &Call) -> Self {
        let credentials = call.headers.iter().filter(|(name, _)| is_credential(name));
        let headers = credentials.map(|(name, value)| (name.clone(), value.clone())).collect();
        Self { sender: call.sender, headers }
    }

    pub fn digest(&self) -> Digest {
        Harmless::default().credentials(&self.headers)
    }

    pub fn call(&self, path: &str, max_reply_bytes: usize) -> Call {
        let Self { sender, headers } = self.clone();
        Call { sender, headers, reply_limit: ReplyLimit::Bytes(max_reply_bytes), ..Call::own(path) }
    }
}
