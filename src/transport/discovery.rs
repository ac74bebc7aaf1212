//! Finds the cluster's other nodes, at the addresses that `discover` allows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::warn;

use super::RETRY_FORBIDDEN;
use super::checks::{Checks, Login};
use super::node::Source;
use crate::config::{NodeUrl, Upstream};

/// The node asks all others, and leaves out those that do not answer within the `timeout`.
const NODES: &str =
    "/_nodes/http?timeout=5s&filter_path=_nodes.failed,nodes.*.roles,nodes.*.http.publish_address";
const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES: usize = 1024 * 1024;
const MAX_NODES: usize = 256;
/// Each wait is up to half as long again, so that many proxies do not ask together.
const INTERVAL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(200);

/// `reloaded` makes it ask at once.
pub async fn run(checks: Arc<Checks>, reloaded: Arc<Notify>) {
    let (mut due, mut refused) = (Instant::now(), None);
    loop {
        if checks.nodes.upstream.load().discover.is_empty() {
            reloaded.notified().await;
            (due, refused) = (Instant::now(), None);
        } else if timeout(TICK, reloaded.notified()).await.is_ok() {
            (due, refused) = (Instant::now(), None);
        }
        // Without a login, no node has shown its cluster to anyone, and none would list its nodes.
        let Some(login) = checks.login() else { continue };
        let has_new_login = refused.is_some_and(|refused| refused != login.digest());
        // A node that has not joined would list only itself.
        if (Instant::now() >= due || has_new_login) && checks.nodes.has_healthy() {
            let wait = discover(&checks, &login).await;
            refused = (wait == RETRY_FORBIDDEN).then(|| login.digest());
            due = Instant::now() + wait.mul_f64(1.0 + fastrand::f64() / 2.0);
        }
    }
}

/// Returns how long to wait until the next time.
async fn discover(checks: &Checks, login: &Login) -> Duration {
    let (nodes, upstream) = (&checks.nodes, checks.nodes.upstream.load_full());
    if upstream.discover.is_empty() {
        return INTERVAL;
    }
    match checks.get(&nodes.choose(), login.call(NODES, REPLY_BYTES), TIMEOUT).await {
        Ok((StatusCode::OK, list)) if list["nodes"].is_object() => {
            let all = nodes.all();
            let known = all.iter().filter(|node| node.source == Source::Discovered);
            let found = read_list(&list, &upstream, known.map(|node| node.url.clone()));
            if found.is_empty() {
                warn!("`discover` allows the address of none of the cluster's nodes");
            }
            nodes.set_discovered(&upstream, &found);
            INTERVAL
        }
        Ok((StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)) => {
            warn!("cannot discover nodes: that needs the cluster privilege `monitor`");
            RETRY_FORBIDDEN
        }
        Ok((status, _)) => {
            warn!("cannot discover nodes: the answer, {status}, has no list of them");
            INTERVAL
        }
        Err(error) => {
            warn!("cannot discover nodes: {error}");
            RETRY
        }
    }
}

/// The nodes to use. `known` ones stay if the list is incomplete.
fn read_list(
    list: &Value,
    upstream: &Upstream,
    known: impl Iterator<Item = NodeUrl>,
) -> Vec<NodeUrl> {
    let listed = list["nodes"].as_object().into_iter().flat_map(|nodes| nodes.values());
    let mut found: Vec<_> = (listed.filter(|node| takes_calls(&node["roles"])))
        .filter_map(|node| upstream.url_for(node["http"]["publish_address"].as_str()?))
        .collect();
    // In a larger cluster, each proxy keeps its own sample.
    fastrand::shuffle(&mut found);
    let is_complete = list["_nodes"]["failed"] == 0;
    let mut nodes: Vec<_> = known.filter(|url| !is_complete || found.contains(url)).collect();
    found.retain(|url| !nodes.contains(url));
    nodes.extend(found);
    nodes.truncate(MAX_NODES);
    nodes
}

/// Data, ingest and coordinating nodes do. Those that are set aside for other work do not, least
/// of all a dedicated cluster manager.
fn takes_calls(roles: &Value) -> bool {
    let roles = || roles.as_array().into_iter().flatten().filter_map(Value::as_str);
    let is_manager = roles().any(|role| matches!(role, "master" | "cluster_manager"));
    roles().any(|role| role.starts_with("data"))
        || (!is_manager && roles().any(|role| role == "ingest"))
        || roles().all(|role| role == "remote_cluster_client")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Settings;

    fn upstream(url: &str) -> Upstream {
        let toml = format!("upstream = '{url}'\ndiscover = ['10.0.0.0/24', 'fd00::/8', '*.es']");
        Settings::from_layer(toml::from_str(&toml).unwrap()).unwrap().upstream
    }

    #[test]
    fn only_an_address_that_is_allowed_is_used() {
        for (published, url) in [
            ("10.0.0.7:9200", Some("https://10.0.0.7:9200")),
            ("[fd00::7]:9200", Some("https://[fd00::7]:9200")),
            ("a.es/10.9.9.9:9243", Some("https://a.es:9243")),
            ("a.example/10.0.0.7:9200", Some("https://10.0.0.7:9200")),
            ("10.0.1.7:9200", None),
            ("a.es.example/10.0.1.7:9200", None),
            ("10.0.0.7.example/10.0.1.7:9200", None),
            ("a.example#.es/10.0.1.7:9200", None),
            ("a.example?.es/10.0.1.7:9200", None),
            ("a.es", None),
        ] {
            let found = upstream("https://seed:9200").url_for(published);
            assert_eq!(found.map(|it| it.to_string()).as_deref(), url, "{published}");
        }
    }

    #[test]
    fn nodes_that_are_set_aside_take_no_calls() {
        for (roles, takes) in [
            (json!(["master", "data_hot"]), true),
            (json!(["ingest"]), true),
            (json!([]), true),
            (json!(["master"]), false),
            (json!(["cluster_manager", "ingest"]), false),
            (json!(["ml", "remote_cluster_client"]), false),
        ] {
            assert_eq!(takes_calls(&roles), takes, "{roles}");
        }
    }

    #[test]
    fn a_node_is_dropped_only_by_a_complete_list() {
        let upstream = upstream("http://seed:9200");
        for (failed, count) in [(0, 1), (1, 2)] {
            let node = json!({"roles": ["data"], "http": {"publish_address": "10.0.0.1:9200"}});
            let list = json!({"_nodes": {"failed": failed}, "nodes": {"a": node}});
            let known = ["10.0.0.1:9200", "10.0.0.2:9200"].map(|it| upstream.url_for(it).unwrap());
            assert_eq!(read_list(&list, &upstream, known.into_iter()).len(), count);
        }
    }
}
