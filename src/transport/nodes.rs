//! The set of nodes: which one gets the next call, and the probes that tell which may.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::HeaderMap;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;

use super::call::{Call, Next, ReplyLimit, Sender, Stack, ToNode};
use super::client::CONNECT_TIMEOUT;
use super::node::Node;
use super::roster::{Role, Roster, Told};
use crate::bulk::{CallError, Digest, Harmless, is_credential};
use crate::config::NodeUrl;

/// One lost reply is no outage.
const FAILURES_FOR_OUTAGE: usize = 2;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_LIMIT: ReplyLimit = ReplyLimit::Bytes(64 * 1024);
/// The id that a node shows before it has joined a cluster.
const NO_CLUSTER: &str = "_na_";

/// The error says why the node counts as failed.
type Answer = Result<Told, String>;

pub struct Nodes {
    pub all: Vec<Arc<Node>>,
    pub roster: Mutex<Roster>,
    /// The credentials to which a node has last shown its cluster.
    pub known_login: Mutex<Option<Login>>,
    /// Held during a check. Holds the time at which the last one ended, if no node answered it.
    pub checking: Arc<tokio::sync::Mutex<Option<Instant>>>,
    to_node: Stack<ToNode>,
    turn: AtomicUsize,
    pub failures_in_a_row: AtomicUsize,
}

impl Nodes {
    /// `urls` must not be empty.
    pub fn new(urls: &[NodeUrl], to_node: Stack<ToNode>) -> Arc<Self> {
        let role = if urls.len() == 1 { Role::Member } else { Role::Unknown };
        let node = |(position, url): (_, &NodeUrl)| Node::new(position, url.clone(), role);
        Arc::new(Self {
            all: urls.iter().enumerate().map(node).collect(),
            roster: Roster::new(urls.len()).into(),
            known_login: Mutex::default(),
            checking: Arc::default(),
            to_node,
            turn: 0.into(),
            failures_in_a_row: 0.into(),
        })
    }

    /// The usable node of the lowest rank; equals take turns. An ejected one is chosen only if all
    /// are, since trying is then better than waiting. With none usable, it is the first node.
    pub fn choose(&self) -> &Arc<Node> {
        let first = self.turn.fetch_add(1, Relaxed) % self.all.len();
        let best = self.usable().min_by_key(|node| (node.rank(), node.position < first));
        best.unwrap_or(&self.all[0])
    }

    pub fn usable(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.all.iter().filter(|node| matches!(node.role(), Role::Member | Role::Standby))
    }

    pub fn foreign(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.all.iter().filter(|node| node.role() == Role::Foreign)
    }

    pub fn has_healthy(&self) -> bool {
        self.usable().any(|node| !node.is_ejected())
    }

    /// False while a node of another cluster answers, since the list of nodes is then at fault.
    pub fn is_unreachable(&self) -> bool {
        self.failures_in_a_row.load(Relaxed) >= FAILURES_FOR_OUTAGE
            && self.foreign().all(|node| node.is_ejected())
    }

    pub fn fail(self: &Arc<Self>, node: &Arc<Node>, cause: &dyn Display) {
        self.failures_in_a_row.fetch_add(1, Relaxed);
        self.eject(node, cause);
    }

    /// Keeps calls off a node until it answers a probe. No write is risked on finding out.
    fn eject(self: &Arc<Self>, node: &Arc<Node>, cause: &dyn Display) {
        if self.all.len() == 1 || !node.set_ejected(true) {
            return;
        }
        tracing::warn!(node = %node.url, "ejected: {cause}");
        let (nodes, node) = (self.clone(), node.clone());
        tokio::spawn(async move {
            let mut is_back = false;
            while !is_back {
                tokio::time::sleep(PROBE_INTERVAL).await;
                let login = nodes.known_login.lock().clone().unwrap_or_else(Login::own);
                let told = nodes.identify(&node, login, CONNECT_TIMEOUT).await;
                is_back = told.is_ok();
                let answer = (node.position, told.unwrap_or_default());
                nodes.update_roles(|roster| roster.learn(Instant::now(), [answer]));
            }
            node.set_ejected(false);
            tracing::info!(node = %node.url, "answers again");
        });
    }

    /// Asks the nodes for their cluster, and returns whether any answered.
    pub async fn identify_all(self: &Arc<Self>, login: Login, timeout: Duration) -> bool {
        let (asked, has_healthy) = (Instant::now(), self.has_healthy());
        let mut questions = JoinSet::new();
        for node in self.all.iter().filter(|node| !(has_healthy && node.is_ejected())) {
            let (nodes, node, login) = (self.clone(), node.clone(), login.clone());
            questions.spawn(async move {
                let told = nodes.identify(&node, login, timeout).await;
                (node.position, told.inspect_err(|cause| nodes.eject(&node, cause)))
            });
        }
        let mut answers = vec![Told::Nothing; self.all.len()];
        for (position, told) in questions.join_all().await {
            answers[position] = told.unwrap_or_default();
        }
        let is_answered = answers.iter().any(|told| *told != Told::Nothing);
        if is_answered {
            let has_worked = answers.iter().any(|told| matches!(told, Told::Cluster(_)));
            *self.known_login.lock() = has_worked.then(|| login.clone());
        }
        self.update_roles(|roster| roster.record(asked, login.digest(), answers));
        is_answered
    }

    fn update_roles(&self, change: impl FnOnce(&mut Roster)) {
        let mut roster = self.roster.lock();
        change(&mut roster);
        self.all.iter().for_each(|node| node.set_role(roster.role(node.position)));
    }

    /// Asks a node for its cluster.
    async fn identify(&self, node: &Arc<Node>, login: Login, limit: Duration) -> Answer {
        let (Login { sender, headers }, timeout) = (login, Some(limit));
        let call = Call { sender, headers, timeout, reply_limit: PROBE_LIMIT, ..Call::own("/") };
        let response = match self.to_node.run((node.clone(), call)).await {
            Ok(it) if it.status().is_server_error() => return Err(it.status().to_string()),
            Ok(response) => response,
            Err(CallError::TooLarge(_)) => return Ok(Told::Hidden),
            Err(error) => return Err(error.to_string()),
        };
        let root: Value = serde_json::from_slice(&response.body().pieces()[0]).unwrap_or_default();
        Ok(match root["cluster_uuid"].as_str() {
            Some(NO_CLUSTER) => Told::Nothing,
            Some(id) => Told::Cluster(id.into()),
            None => Told::Hidden,
        })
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
}
