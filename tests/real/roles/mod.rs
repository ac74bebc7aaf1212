//! Shippers with their least-privilege roles, through a proxy that has no credentials of its own.
//! The `roles` table of the differential test compares their answers with the cluster's.

mod account;

use futures_util::future::join_all;
use serde_json::json;
use strum::IntoEnumIterator;

use crate::cluster::{Cluster, unique_name};
use crate::needs::Features;
use crate::support::{Gateway, Proxy, Reply, Request, Serve, eventually, ndjson};
pub use account::{Account, Role};

/// A shipper's account, and the target that it writes to. That does not exist at first.
struct Shipper {
    cluster: Cluster,
    role: Role,
    account: Account,
    target: String,
    /// Where its template and pipeline are.
    paths: Vec<String>,
}

impl Shipper {
    async fn set_up(role: Role) -> Self {
        let (cluster, target) = (Cluster::shared(), unique_name("beat"));
        let mut setup = Vec::new();
        let mut template = json!({"index_patterns": [target], "data_stream": {}});
        if role == Role::FleetKey {
            // Fleet's final pipeline, too, records who wrote each document.
            let pipeline = json!({"processors": [{"set_security_user": {"field": "writer"}}]});
            setup.push((format!("/_ingest/pipeline/{target}"), pipeline));
            template["template"] = json!({"settings": {"final_pipeline": target}});
        }
        if writes_to_a_stream(role) {
            setup.push((format!("/_index_template/{target}"), template));
        }
        for (path, body) in &setup {
            cluster.call(Request::new("PUT", path).json(body)).await;
        }
        let account = Account::create(cluster, role, &target).await;
        // A first login is slow, for the password's hash. A write waits only briefly for a look-up.
        cluster.call(account.log_in(Request::get("/_cluster/health"))).await;
        let paths = setup.into_iter().map(|(path, _)| path).collect();
        Self { cluster, role, account, target, paths }
    }

    /// Two documents without ids, which name this shipper as their author.
    fn bulk(&self, target: &str) -> Request {
        let op = if writes_to_a_stream(self.role) { "create" } else { "index" };
        let action = json!({op: {"_index": target}});
        let document = json!({"@timestamp": "2027-01-01T00:00:00Z", "author": self.account.name});
        let body = ndjson([action.clone(), document.clone(), action, document]);
        self.account.log_in(Request::bulk("/_bulk", body))
    }

    /// Fails unless its target holds exactly the documents of `replies`, all written by itself.
    async fn assert_stored(&self, replies: &[Reply]) {
        replies.iter().for_each(|reply| reply.assert_items(&[201, 201]));
        let mut acknowledged: Vec<_> = replies.iter().flat_map(Reply::item_ids).collect();
        let hits = self.cluster.hits(&self.target, json!({})).await;
        let mut stored: Vec<_> = hits.iter().filter_map(|hit| hit["_id"].as_str()).collect();
        acknowledged.sort_unstable();
        stored.sort_unstable();
        assert_eq!(stored, acknowledged, "{:?}", self.role);
        for source in hits.iter().map(|hit| &hit["_source"]) {
            assert_eq!(source["author"], self.account.name);
            if self.role == Role::FleetKey {
                assert_eq!(source["writer"]["api_key"]["name"], self.account.name);
            }
        }
    }

    async fn tear_down(self) {
        let paths: Vec<_> = self.paths.iter().map(String::as_str).collect();
        self.cluster.remove_all(&self.target, &paths).await;
        self.account.remove(self.cluster).await;
    }
}

fn writes_to_a_stream(role: Role) -> bool {
    matches!(role, Role::FilebeatWriter | Role::FleetKey)
}

async fn available(suite: &str, roles: impl Iterator<Item = Role>) -> Vec<Role> {
    let features = Features::of(Cluster::shared()).await;
    features.select(&format!("roles {suite}"), roles.collect(), |role| (role.into(), role.needs()))
}

/// A proxy that reaches the cluster at its own URL, and so over TLS if it has that.
async fn proxy_without_a_relay(flags: &[&str]) -> Proxy {
    let access = Cluster::shared().access;
    let mut serve = Serve::upstream(&access.url.to_string()).args(flags);
    if let Some(file) = &access.ca_file {
        serve = serve.args(["--ca-file"]).args([file]);
    }
    serve.start().await
}

#[tokio::test]
async fn every_role_is_protected_from_lost_replies() {
    for role in available("lost replies", Role::iter()).await {
        let shipper = Shipper::set_up(role).await;
        let mut replies = Vec::new();
        // The first proxy judges the target by its template, and the second by its index.
        for _ in 0..2 {
            let gateway = Gateway::start(&shipper.cluster.bare_url());
            let proxy = Proxy::start(&gateway.url()).await;
            gateway.drop_next_reply();
            let reply = shipper.bulk(&shipper.target).send(proxy.addr).await;
            let status = proxy.target(&shipper.target).await;
            assert_eq!(status["protected"], true, "{role:?}: {status}");
            assert!(gateway.bulk_replies().len() > 1, "{role:?}: not repeated: {reply:?}");
            replies.push(reply);
        }
        shipper.assert_stored(&replies).await;
        shipper.tear_down().await;
    }
}

#[tokio::test]
async fn the_writes_of_two_users_never_cross() {
    const CLIENTS: usize = 8;
    // OpenSearch's own role has no pattern that would keep two users apart.
    let roles = Role::iter().filter(|role| *role != Role::OpensearchLogstash);
    for role in available("two users", roles).await {
        let pair = [Shipper::set_up(role).await, Shipper::set_up(role).await];
        let proxy = proxy_without_a_relay(&["--max-in-flight", "1"]).await;
        let write = async |own: &Shipper, other: &Shipper| {
            let request = own.bulk(&own.target);
            let intrusion = own.bulk(&other.target).header("User-Agent", "intruder");
            let writes = join_all((0..CLIENTS).map(|_| request.send(proxy.addr)));
            let (replies, refusal) = tokio::join!(writes, intrusion.send(proxy.addr));
            refusal.assert_items(&[403, 403]);
            replies
        };
        let mut replies = [Vec::new(), Vec::new()];
        eventually("many requests have been merged", async || {
            let round = tokio::join!(write(&pair[0], &pair[1]), write(&pair[1], &pair[0]));
            replies[0].extend(round.0);
            replies[1].extend(round.1);
            proxy.metric("bulkweir_merged_requests_total").await >= 50.0
        })
        .await;
        for (shipper, replies) in pair.into_iter().zip(replies) {
            shipper.assert_stored(&replies).await;
            shipper.tear_down().await;
        }
    }
}

#[tokio::test]
async fn a_wrong_secret_is_refused_as_it_is_direct() {
    let seen = |reply: Reply| {
        let headers =
            reply.headers.iter().map(|(name, value)| (name.to_lowercase(), value.clone()));
        let is_telling = |name: &str| matches!(name, "www-authenticate" | "x-elastic-product");
        let headers: Vec<_> = headers.filter(|(name, _)| is_telling(name)).collect();
        (reply.status, headers, reply.text())
    };
    for role in available("wrong secret", Role::iter()).await {
        let shipper = Shipper::set_up(role).await;
        let proxy = proxy_without_a_relay(&[]).await;
        let right = shipper.bulk(&shipper.target);
        let mut replies = vec![right.send(proxy.addr).await];
        let wrong = shipper.account.wrong_login();
        let single = Request::new("POST", format!("/{}/_doc", shipper.target)).json(&json!({}));
        for request in [right.clone(), single, Request::get("/_cluster/health")] {
            let anonymous = request.clone().without_header("Authorization");
            for request in [request.header("Authorization", &wrong), anonymous] {
                let direct = seen(request.send(shipper.cluster.bare).await);
                assert_eq!(direct.0, 401, "{request:?}");
                assert_eq!(seen(request.send(proxy.addr).await), direct, "{request:?}");
            }
        }
        replies.push(right.send(proxy.addr).await);
        shipper.assert_stored(&replies).await;
        shipper.tear_down().await;
    }
}

#[tokio::test]
async fn every_role_spools_and_a_wrong_secret_does_not() {
    for role in available("spool", Role::iter()).await {
        let (shipper, directory) = (Shipper::set_up(role).await, tempfile::tempdir().unwrap());
        let proxy = proxy_without_a_relay(&[
            "--spool",
            "*",
            "--data-dir",
            directory.path().to_str().unwrap(),
        ])
        .await;
        let (request, mut replies) = (shipper.bulk(&shipper.target), Vec::new());
        // On a busy node the first check of the credentials can be too slow.
        eventually("a write is spooled", async || {
            let reply = request.send(proxy.addr).await;
            let is_spooled = reply.header("X-Bulkweir-Ack") == Some("spooled");
            replies.push(reply);
            is_spooled
        })
        .await;
        let wrong = request.header("Authorization", &shipper.account.wrong_login());
        assert_eq!(wrong.send(proxy.addr).await.status, 401, "{role:?}");
        proxy.until_metric("bulkweir_spool_actions", |actions| actions == 0.0).await;
        let stored = shipper.cluster.hits(&shipper.target, json!({})).await;
        assert_eq!(stored.len(), 2 * replies.len(), "{role:?}");
        shipper.tear_down().await;
    }
}
