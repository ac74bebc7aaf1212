//! Finds the cluster's other nodes, at the addresses that `discover` allows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::warn;

use super::call::RETRY_FORBIDDEN;
use super::checks::{Checks, Login};
use super::node::Source;
use crate::bulk::Digest;
use crate::config::{NodeUrl, Upstream};

/// The node asks all others, and leaves out those that do not answer within the `timeout`.
const NODES: &str =
    "/_nodes/http?timeout=5s&filter_path=_nodes.failed,nodes.*.roles,nodes.*.http.publish_address";
const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES: usize = 1024 * 1024;
const MAX_NODES: usize = 256;
const INTERVAL: Duration = Duration::from_secs(60);
/// After a failure, and for [`UNSETTLED`] after an ejection. In a rolling restart, a node that is
/// back must be found before the last one that is known goes down.
const SHORT_INTERVAL: Duration = Duration::from_secs(10);
const UNSETTLED: Duration = Duration::from_secs(5 * 60);
const TICK: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
enum Answer {
    Given,
    Missing,
    /// To these credentials.
    Refused(Digest),
}

/// When to ask next.
#[derive(Default)]
struct Schedule {
    /// With a factor for the wait, so that many proxies do not ask together.
    last: Option<(Instant, Answer, f64)>,
    ejected: usize,
    last_ejection: Option<Instant>,
}

impl Schedule {
    /// `ejected` is how many nodes are ejected now.
    fn is_due(&mut self, now: Instant, ejected: usize, login: Digest) -> bool {
        if ejected > std::mem::replace(&mut self.ejected, ejected) {
            self.last_ejection = Some(now);
        }
        let Some((asked, answer, jitter)) = self.last else { return true };
        let is_settled = self.last_ejection.is_none_or(|at| now >= at + UNSETTLED);
        let wait = match answer {
            Answer::Refused(refused) if refused == login => RETRY_FORBIDDEN,
            Answer::Given if is_settled => INTERVAL,
            _ => SHORT_INTERVAL,
        };
        now >= asked + wait.mul_f64(jitter)
    }
}

/// `reloaded` makes it ask at once.
pub async fn run(checks: Arc<Checks>, reloaded: Arc<Notify>) {
    let (nodes, mut schedule) = (&checks.nodes, Schedule::default());
    loop {
        if timeout(TICK, reloaded.notified()).await.is_ok() {
            schedule.last = None;
        }
        let upstream = nodes.upstream.load_full();
        // A node that has not joined would list only itself.
        if upstream.discover.is_empty() || !nodes.has_healthy() {
            continue;
        }
        // Without a login, no node has shown its cluster to anyone, and none would list its nodes.
        let Some(login) = checks.login() else { continue };
        let ejected = nodes.all().iter().filter(|node| node.is_ejected()).count();
        if schedule.is_due(Instant::now(), ejected, login.digest()) {
            let answer = discover(&checks, &upstream, &login).await;
            schedule.last = Some((Instant::now(), answer, 1.0 + fastrand::f64() / 2.0));
        }
    }
}

async fn discover(checks: &Checks, upstream: &Upstream, login: &Login) -> Answer {
    let nodes = &checks.nodes;
    match checks.get(&nodes.choose(), login.call(NODES, REPLY_BYTES), TIMEOUT).await {
        Ok((StatusCode::OK, list)) if list["nodes"].is_object() => {
            let all = nodes.all();
            let known = all.iter().filter(|node| node.source == Source::Discovered);
            let found = read_list(&list, upstream, known.map(|node| node.url.clone()));
            if found.is_empty() {
                warn!("`discover` allows the address of none of the cluster's nodes");
            }
            nodes.set_discovered(upstream, &found);
            Answer::Given
        }
        Ok((StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)) => {
            warn!("cannot discover nodes: that needs the cluster privilege `monitor`");
            Answer::Refused(login.digest())
        }
        Ok((status, _)) => {
            warn!("cannot discover nodes: the answer, {status}, has no list of them");
            Answer::Given
        }
        Err(error) => {
            warn!("cannot discover nodes: {error}");
            Answer::Missing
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
    fn the_list_is_read_more_often_for_a_while_after_an_ejection() {
        let (start, login, mut schedule) = (Instant::now(), Digest::default(), Schedule::default());
        let asks = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            let is_due = schedule.is_due(now, usize::from(*second >= 85), login);
            if is_due {
                schedule.last = Some((now, Answer::Given, 1.0));
            }
            is_due
        };
        let asked: Vec<_> = (0..500).filter(asks).collect();
        assert_eq!(asked[..4], [0, 60, 85, 95]);
        assert_eq!(asked[asked.len() - 3..], [375, 435, 495]);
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
