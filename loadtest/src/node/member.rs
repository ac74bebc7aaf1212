//! One of several nodes over one model: its own condition, and what it says of the cluster's nodes.

use std::net::SocketAddr;
use std::sync::Arc;

use http::Method;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use super::failure::Failure;
use super::lookups::NODE_ID;
use crate::message::{Reply, Request};

/// How one node behaves. The others of its cluster are not affected.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Healthy,
    /// Accepts requests and answers none, as under SIGSTOP. They take effect once the condition
    /// changes, even if their clients have left.
    Hung,
    /// Answers everything with this, at once.
    Failing(Reply),
    /// Has just started: `GET /` shows no cluster, and all else gets a 503.
    Unjoined,
    /// Shows its cluster and serves reads. Writes wait until the condition changes.
    NoManager,
}

pub(super) struct Member {
    pub condition: watch::Sender<Condition>,
    /// Where it listens, and `None` while it is stopped.
    pub address: Mutex<Option<SocketAddr>>,
    pub is_dedicated_manager: bool,
    /// The method and target of each request as it arrived, if the model logs requests.
    pub arrivals: Mutex<Vec<(Method, String)>>,
}

impl Member {
    pub fn new(is_dedicated_manager: bool) -> Arc<Self> {
        let (condition, address, arrivals) = Default::default();
        Arc::new(Self { condition, address, is_dedicated_manager, arrivals })
    }

    pub fn is_healthy(&self) -> bool {
        *self.condition.borrow() == Condition::Healthy
    }

    /// Waits while the node would. Returns the reply if the request does not reach the model.
    pub async fn admit(&self, request: &Request) -> Option<Reply> {
        let is_write = request.is_bulk() || matches!(request.method, Method::PUT | Method::DELETE);
        let goes_on = |it: &Condition| match it {
            Condition::Hung => false,
            Condition::NoManager => !is_write,
            _ => true,
        };
        let condition = self.condition.subscribe().wait_for(goes_on).await.ok()?.clone();
        match condition {
            Condition::Failing(reply) => Some(reply),
            // As on a real node, this needs no credentials.
            _ if request.method == Method::OPTIONS => Some(Reply::new(200, "")),
            Condition::Unjoined if request.path() != "/" => {
                let reason =
                    "blocked by: [SERVICE_UNAVAILABLE/1/state not recovered / initialized];";
                Some(Failure::new(503, "cluster_block_exception", reason).reply())
            }
            _ => None,
        }
    }

    /// Turns the model's 200, which knows of one healthy node, into this node's.
    pub fn amend(&self, path: &str, reply: &mut Reply, cluster: &[Arc<Self>]) {
        let condition = self.condition.borrow().clone();
        let amended = match (path, path.strip_prefix("/_cluster/state/")) {
            ("/", _) if condition == Condition::Unjoined => {
                let mut root = reply.json();
                root["cluster_uuid"] = json!("_na_");
                root
            }
            (_, Some(metric @ ("master_node" | "cluster_manager_node"))) => {
                json!({metric: (condition == Condition::Healthy).then_some(NODE_ID)})
            }
            ("/_nodes/http" | "/_nodes/_all/http", _) if cluster.len() > 1 => {
                list_nodes(reply.json(), cluster)
            }
            _ => return,
        };
        reply.body = amended.to_string().into();
    }
}

/// A hung node is still in the cluster, and counts as failed.
fn list_nodes(mut list: Value, cluster: &[Arc<Member>]) -> Value {
    let mut nodes = Map::new();
    for (position, member) in cluster.iter().enumerate().filter(|(_, it)| it.is_healthy()) {
        let Some(address) = *member.address.lock() else { continue };
        let mut node = list["nodes"][NODE_ID].clone();
        node["http"]["publish_address"] = json!(address);
        node["http"]["bound_address"] = json!([address]);
        if let Some(roles) = node["roles"].as_array_mut().filter(|_| member.is_dedicated_manager) {
            roles.retain(|role| role == "master" || role == "cluster_manager");
        }
        nodes.insert(format!("{NODE_ID}-{position}"), node);
    }
    let failed = cluster.iter().filter(|it| *it.condition.borrow() == Condition::Hung).count();
    list["_nodes"] =
        json!({"total": nodes.len() + failed, "successful": nodes.len(), "failed": failed});
    list["nodes"] = nodes.into();
    list
}
