//! Keeps calls off the nodes that have failed, and off those of another cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderMap;
use metrics::gauge;
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::access::CONNECT_TIMEOUT;
use super::membership::{Check, Told};
use super::nodes::{Node, Nodes};
use super::{AGENT, Call, Sender, read_whole};
use crate::bulk::{Digest, Harmless, ReplyBuffer, is_credential};
use crate::message::{Body, inflate};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Calls may be waiting for a node to tell its cluster, and some clients leave after 5 s.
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
                let reply = timeout(CONNECT_TIMEOUT, nodes.request(&node, Call::probe())).await;
                if matches!(reply, Ok(Ok(response)) if !response.status().is_server_error()) {
                    break;
                }
            }
            nodes.membership.lock().outdate();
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
        let due = || self.membership.lock().check_for(Instant::now(), || digest(&login().1));
        match due() {
            Check::NotDue => {}
            Check::InBackground => {
                if let Ok(turn) = self.checking.clone().try_lock_owned() {
                    let (nodes, login) = (self.clone(), login());
                    tokio::spawn(async move {
                        nodes.identify_all(login).await;
                        drop(turn);
                    });
                }
            }
            Check::BeforeCall => {
                let since = Instant::now();
                let mut last_unanswered = self.checking.lock().await;
                // If no node answered the check that this call has waited for, none will now.
                if due() == Check::BeforeCall && last_unanswered.is_none_or(|at| at < since) {
                    let is_answered = self.identify_all(login()).await;
                    *last_unanswered = (!is_answered).then(Instant::now);
                }
            }
        }
    }

    /// The proxy's own login if it has one, and else that of the call.
    fn login_for(&self, call: &Call) -> (Sender, HeaderMap) {
        if call.sender == Sender::Proxy || self.access.load().authorization.is_some() {
            return (Sender::Proxy, HeaderMap::new());
        }
        let credentials = call.headers.iter().filter(|(name, _)| is_credential(name));
        (Sender::Client, credentials.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    /// Tells whether any node answered.
    async fn identify_all(self: &Arc<Self>, (sender, headers): (Sender, HeaderMap)) -> bool {
        let (asked, has_healthy) = (Instant::now(), self.has_healthy());
        let mut questions = JoinSet::new();
        for (number, node) in self.all.iter().enumerate() {
            if !(has_healthy && node.is_ejected()) {
                let (nodes, node, headers) = (self.clone(), node.clone(), headers.clone());
                questions
                    .spawn(async move { (number, nodes.identify(&node, sender, headers).await) });
            }
        }
        let mut answers = vec![Told::Nothing; self.all.len()];
        for (number, told) in questions.join_all().await {
            answers[number] = told;
        }
        let is_answered = answers.iter().any(|told| *told != Told::Nothing);
        let mut membership = self.membership.lock();
        membership.record(asked, digest(&headers), answers);
        for (number, node) in self.all.iter().enumerate() {
            let is_foreign = membership.is_foreign(number);
            if is_foreign && !node.is_foreign() {
                tracing::error!(node = %node.url, "not used: it belongs to another cluster than the other nodes in `upstream`");
            }
            node.set_membership(membership.is_member(number), is_foreign);
            publish(node);
        }
        is_answered
    }

    async fn identify(
        self: &Arc<Self>,
        node: &Arc<Node>,
        sender: Sender,
        mut headers: HeaderMap,
    ) -> Told {
        #[derive(Deserialize)]
        struct Greeting {
            cluster_uuid: String,
        }
        headers.insert(http::header::USER_AGENT, AGENT);
        let ask = async {
            let call = Call { path_and_query: "/", headers, sender, ..Call::default() };
            let response = self.request(node, call).await?.map(Body::streamed);
            let (head, body) = inflate(response).await.into_parts();
            let text = read_whole(body, ReplyBuffer::exact(MAX_GREETING_BYTES)).await;
            Ok::<_, super::CallError>((head.status, text.unwrap_or_default()))
        };
        let cause = match timeout(IDENTIFY_TIMEOUT, ask).await {
            Ok(Ok((status, _))) if status.is_server_error() => status.to_string(),
            Ok(Ok((_, text))) => {
                return match serde_json::from_slice(&text) {
                    Ok(Greeting { cluster_uuid }) if cluster_uuid == NO_CLUSTER => Told::Nothing,
                    Ok(Greeting { cluster_uuid }) => Told::Cluster(cluster_uuid),
                    Err(_) => Told::Hidden,
                };
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it did not tell its cluster in time".into(),
        };
        self.eject(node, &cause);
        Told::Nothing
    }
}

fn digest(credentials: &HeaderMap) -> Digest {
    Harmless::default().credentials(credentials)
}

pub(super) fn publish(node: &Node) {
    let is_up = !node.is_ejected() && !node.is_foreign();
    gauge!("bulkweir_node_up", "node" => node.url.to_string()).set(u8::from(is_up));
}
