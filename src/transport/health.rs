//! Keeps calls off the nodes that have failed, and off those of another cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderMap;
use metrics::gauge;
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::AGENT;
use super::Call;
use super::access::{CONNECT_TIMEOUT, Sender};
use super::body::read_whole;
use super::membership::{Check, Told};
use super::nodes::{Node, Nodes};
use crate::bulk::{Digest, Harmless, ReplyBuffer, is_credential};
use crate::message::{Body, inflate};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// For a check that calls are waiting for, since some clients leave after 5 s.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_GREETING_BYTES: usize = 64 * 1024;
/// The id that a node shows before it has joined a cluster.
const NO_CLUSTER: &str = "_na_";

impl Nodes {
    /// Keeps calls off a node until it answers a probe. No write is risked on finding out.
    pub fn eject(self: &Arc<Self>, node: &Arc<Node>, cause: &dyn std::fmt::Display) {
        if self.all.len() == 1 || !node.eject() {
            return;
        }
        tracing::warn!(node = %node.url, "ejected: {cause}");
        publish(node);
        let (nodes, node) = (self.clone(), node.clone());
        tokio::spawn(async move {
            loop {
                sleep(PROBE_INTERVAL).await;
                let login = nodes.known_login.lock().clone().unwrap_or_else(Login::own);
                if let Ok(told) = nodes.identify(&node, login, CONNECT_TIMEOUT).await {
                    nodes.membership.lock().learn([(node.position, told)]);
                    break;
                }
            }
            nodes.apply_membership();
            node.readmit();
            publish(&node);
            tracing::info!(node = %node.url, "answers again");
        });
    }

    /// Makes sure that the nodes which may get `call` are known to be in one cluster.
    pub async fn confirm_cluster(self: &Arc<Self>, call: &Call<'_>) {
        if self.all.len() == 1 {
            return;
        }
        if !self.has_healthy() && self.has_ejected_member() {
            // The call will go to an ejected node, which may be back as something else.
            self.membership.lock().outdate();
        }
        let login = || self.login_for(call);
        let due = || self.membership.lock().check_for(Instant::now(), || login().digest());
        match due() {
            Check::NotDue => {}
            Check::InBackground => {
                if let Ok(turn) = self.checking.clone().try_lock_owned() {
                    let (nodes, login) = (self.clone(), login());
                    tokio::spawn(async move {
                        nodes.identify_all(login, CONNECT_TIMEOUT).await;
                        drop(turn);
                    });
                }
            }
            Check::BeforeCall => {
                let since = Instant::now();
                let mut last_unanswered = self.checking.lock().await;
                // If no node answered the check that this call has waited for, none will now.
                if due() == Check::BeforeCall && last_unanswered.is_none_or(|at| at < since) {
                    let is_answered = self.identify_all(login(), IDENTIFY_TIMEOUT).await;
                    *last_unanswered = (!is_answered).then(Instant::now);
                }
            }
        }
    }

    /// The proxy's own login if it has one, else one that has worked, else that of the call.
    fn login_for(&self, call: &Call) -> Login {
        if self.access.load().authorization.is_some() {
            return Login::own();
        }
        self.known_login.lock().clone().unwrap_or_else(|| {
            let credentials = call.headers.iter().filter(|(name, _)| is_credential(name));
            let headers = credentials.map(|(name, value)| (name.clone(), value.clone())).collect();
            Login { sender: call.sender, headers }
        })
    }

    /// Tells whether any node answered.
    async fn identify_all(self: &Arc<Self>, login: Login, patience: Duration) -> bool {
        let (asked, has_healthy) = (Instant::now(), self.has_healthy());
        let mut questions = JoinSet::new();
        for node in self.all.iter().filter(|node| !(has_healthy && node.is_ejected())) {
            let (nodes, node, login) = (self.clone(), node.clone(), login.clone());
            questions.spawn(async move {
                let told = nodes.identify(&node, login, patience).await;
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
        self.membership.lock().record(asked, login.digest(), answers);
        self.apply_membership();
        is_answered
    }

    fn apply_membership(&self) {
        let membership = self.membership.lock();
        for node in &self.all {
            let is_foreign = membership.is_foreign(node.position);
            if is_foreign && !node.is_foreign() {
                tracing::error!(node = %node.url, "not used: it belongs to another cluster than the other nodes in `upstream`");
            }
            node.set_membership(membership.is_member(node.position), is_foreign);
            publish(node);
        }
    }

    /// Asks a node for its cluster. The error says why it counts as failed.
    async fn identify(
        &self,
        node: &Node,
        login: Login,
        patience: Duration,
    ) -> Result<Told, String> {
        #[derive(Deserialize)]
        struct Greeting {
            cluster_uuid: String,
        }
        let Login { sender, mut headers } = login;
        headers.insert(http::header::USER_AGENT, AGENT);
        let ask = async {
            let call = Call { path_and_query: "/", headers, sender, ..Call::default() };
            let response = self.request(node, call).await.map_err(|error| error.to_string())?;
            if response.status().is_server_error() {
                return Err(response.status().to_string());
            }
            let body = inflate(response.map(Body::streamed)).await.into_body();
            let text = read_whole(body, ReplyBuffer::exact(MAX_GREETING_BYTES)).await;
            Ok(match serde_json::from_slice(&text.unwrap_or_default()) {
                Ok(Greeting { cluster_uuid }) if cluster_uuid == NO_CLUSTER => Told::Nothing,
                Ok(Greeting { cluster_uuid }) => Told::Cluster(cluster_uuid),
                Err(_) => Told::Hidden,
            })
        };
        timeout(patience, ask).await.map_err(|_| "it did not tell its cluster in time")?
    }
}

/// In whose name the nodes are asked.
#[derive(Clone)]
pub(super) struct Login {
    sender: Sender,
    headers: HeaderMap,
}

impl Login {
    fn own() -> Self {
        Self { sender: Sender::Proxy, headers: HeaderMap::new() }
    }

    fn digest(&self) -> Digest {
        Harmless::default().credentials(&self.headers)
    }
}

pub(super) fn publish(node: &Node) {
    let is_up = !node.is_ejected() && !node.is_foreign();
    gauge!("bulkweir_node_up", "node" => node.url.to_string()).set(u8::from(is_up));
}
