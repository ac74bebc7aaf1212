//! A re-send makes no second copy after a restart, a rollover, or a change of headers.

mod balancers;

use std::net::SocketAddr;

use serde_json::json;
use tempfile::{TempDir, tempdir};
use tokio_util::task::AbortOnDropHandle;

use crate::access::basic;
use crate::cluster::{Cluster, unique_name};
use crate::support::{Gateway, Proxy, Request, Serve, eventually, ndjson};

const DOCUMENTS: usize = 125;

/// A proxy with a journal, before a gateway that can keep the node's replies back.
struct Setup {
    cluster: Cluster,
    gateway: Gateway,
    directory: TempDir,
    toml: &'static str,
    proxy: Proxy,
    target: String,
}

fn documents(target: &str, count: usize) -> Request {
    let lines = |n| [json!({"create": {}}), json!({"@timestamp": "2027-01-01T00:00:00Z", "n": n})];
    Request::bulk(format!("/{target}/_bulk"), ndjson((0..count).flat_map(lines)))
}

async fn count(cluster: Cluster, target: &str) -> usize {
    cluster.hits(&format!("{target}*"), json!({"_source": false})).await.len()
}

async fn serve(gateway: &Gateway, directory: &TempDir, toml: &str) -> Proxy {
    let serve = Serve::upstream(&gateway.url()).config(toml);
    serve.env("BULKWEIR_DATA_DIR", directory.path()).start().await
}

/// Returns once the node has stored the request. Dropping the result closes its connection.
async fn stall(gateway: &Gateway, request: &Request, to: SocketAddr) -> AbortOnDropHandle<()> {
    let (before, request) = (gateway.bulk_replies().len(), request.clone());
    gateway.hold_replies(true);
    let sending = tokio::spawn(async move { _ = request.try_send(to).await });
    eventually("the node has answered", async || gateway.bulk_replies().len() > before).await;
    AbortOnDropHandle::new(sending)
}

impl Setup {
    async fn start(toml: &'static str) -> Self {
        let (cluster, directory) = (Cluster::shared(), tempdir().unwrap());
        let gateway = Gateway::start(&cluster.url());
        let proxy = serve(&gateway, &directory, toml).await;
        Self { cluster, gateway, directory, toml, proxy, target: unique_name("once") }
    }

    /// The node stores the request, and its client times out.
    async fn time_out(&self, request: &Request) {
        let sending = stall(&self.gateway, request, self.proxy.addr).await;
        // A connection that ends sooner has only shut its sending side.
        tokio::time::sleep(std::time::Duration::from_millis(150)).await;
        drop(sending);
        self.proxy.until_metric("bulkweir_remembered_ids", |ids| ids > 0.0).await;
    }

    async fn settle(&self) {
        self.gateway.hold_replies(false);
        self.proxy.until_metric("bulkweir_batches_in_flight", |batches| batches == 0.0).await;
    }

    async fn restart(&mut self) {
        self.proxy.kill();
        self.gateway.hold_replies(false);
        self.proxy = serve(&self.gateway, &self.directory, self.toml).await;
    }

    async fn roll_over(&self) {
        self.cluster.call(Request::new("POST", format!("/{}/_rollover", self.target))).await;
    }

    /// The re-send makes no copy, and the same request once more is stored as twins.
    async fn assert_once(self, resend: &Request, paths: &[&str]) {
        for copies in 1..=2 {
            resend.send(self.proxy.addr).await.assert_items(&[201; DOCUMENTS]);
            assert_eq!(count(self.cluster, &self.target).await, copies * DOCUMENTS);
        }
        self.cluster.remove_all(&self.target, paths).await;
    }
}

#[tokio::test]
async fn a_resend_after_a_graceful_restart() {
    let mut setup = Setup::start("").await;
    let request = documents(&setup.target, DOCUMENTS);
    setup.time_out(&request).await;
    setup.proxy.terminate();
    assert!(setup.proxy.exited().await.success());
    setup.restart().await;
    setup.assert_once(&request, &[]).await;
}

#[tokio::test]
async fn a_resend_after_a_kill_under_each_shipper() {
    for agent in ["Logstash/9.1.0", "Fluent-Bit", "elasticsearch-ruby/8.0.0"] {
        let mut setup = Setup::start("").await;
        let request = documents(&setup.target, DOCUMENTS).header("User-Agent", agent);
        let _cut_off = stall(&setup.gateway, &request, setup.proxy.addr).await;
        setup.restart().await;
        setup.assert_once(&request, &[]).await;
    }
}

#[tokio::test]
async fn a_resend_with_other_incidental_headers_or_another_password() {
    let setup = Setup::start("").await;
    let request = |trip: &str| {
        let request = documents(&setup.target, DOCUMENTS).header("X-Mesh-Trip", trip);
        // A cluster without security takes any password.
        match setup.cluster.access.login {
            None => request.header("Authorization", &basic("shipper", trip)),
            Some(_) => request,
        }
    };
    let (first, second) = (request("first"), request("second"));
    setup.time_out(&first).await;
    setup.settle().await;
    setup.assert_once(&second, &[]).await;
}

#[tokio::test]
async fn a_resend_after_a_rollover_of_a_stream_or_an_alias() {
    for (alias, is_killed) in [
        (None, false),
        (None, true),
        (Some(json!({"is_write_index": true, "routing": "r"})), true),
        // The rollover takes this one from the old index.
        (Some(json!({})), true),
    ] {
        let mut setup = Setup::start("").await;
        let (cluster, target) = (setup.cluster, setup.target.clone());
        let template = format!("/_index_template/{target}");
        let settings = json!({"number_of_shards": 3, "number_of_replicas": 0});
        let (path, body) = match &alias {
            None => (template.clone(), json!({"index_patterns": [target], "data_stream": {}})),
            Some(alias) => (
                format!("/{target}-000001"),
                json!({"settings": settings, "aliases": {&target: alias}}),
            ),
        };
        cluster.call(Request::new("PUT", &path).json(&body)).await;
        let request = documents(&target, DOCUMENTS);
        setup.time_out(&request).await;
        setup.roll_over().await;
        match is_killed {
            true => setup.restart().await,
            false => setup.settle().await,
        }
        setup.assert_once(&request, &[&path]).await;
    }
}

#[tokio::test]
async fn a_repeat_by_the_proxy_after_a_rollover() {
    let setup = Setup::start("").await;
    let aliases = json!({"aliases": {&setup.target: {"is_write_index": true}}});
    setup
        .cluster
        .call(Request::new("PUT", format!("/{}-000001", setup.target)).json(&aliases))
        .await;
    setup.gateway.hold_replies(true);
    setup.gateway.drop_next_reply();
    let meanwhile = async {
        eventually("the node has answered", async || !setup.gateway.bulk_replies().is_empty())
            .await;
        setup.roll_over().await;
        setup.gateway.hold_replies(false);
    };
    let request = documents(&setup.target, DOCUMENTS);
    let (reply, ()) = tokio::join!(request.send(setup.proxy.addr), meanwhile);
    reply.assert_items(&[201; DOCUMENTS]);
    assert_eq!(count(setup.cluster, &setup.target).await, DOCUMENTS);
    setup.cluster.remove_all(&setup.target, &[]).await;
}

/// That its ids outlast Fluent Bit's longest back-off is shown in virtual time, by the simulation.
#[tokio::test]
async fn a_chunk_that_was_refused_whole_after_a_part_was_stored() {
    let mut setup = Setup::start("[[profile]]\nuser_agent = 'Fluent-Bit'\nhold = '2s'").await;
    let (cluster, target) = (setup.cluster, setup.target.clone());
    let blocked = format!("{target}-blocked");
    for name in [&target, &blocked] {
        cluster.create_index(name, 1).await;
    }
    let block = |is_on: bool| {
        let settings = json!({"index.blocks.write": is_on});
        cluster.call(Request::new("PUT", format!("/{blocked}/_settings")).json(&settings))
    };
    let to = |n| {
        [json!({"create": {"_index": if n < 100 { &target } else { &blocked }}}), json!({"n": n})]
    };
    let chunk = Request::bulk("/_bulk", ndjson((0..DOCUMENTS).flat_map(to)));
    let chunk = chunk.header("User-Agent", "Fluent-Bit");
    block(true).await;
    assert_eq!(chunk.send(setup.proxy.addr).await.status, 429);
    assert_eq!(count(cluster, &target).await, 100);
    block(false).await;
    setup.restart().await;
    setup.assert_once(&chunk, &[]).await;
}

#[tokio::test]
async fn ids_from_content_make_a_replay_through_another_replica_harmless() {
    const CONTENT: &str = "[[index]]\npattern = '*'\nids = 'content'";
    let (setup, other) = (Setup::start(CONTENT).await, Setup::start(CONTENT).await);
    let request = documents(&setup.target, DOCUMENTS);
    for proxy in [&setup.proxy, &other.proxy] {
        request.send(proxy.addr).await.assert_items(&[201; DOCUMENTS]);
    }
    assert_eq!(count(setup.cluster, &setup.target).await, DOCUMENTS);
    setup.cluster.remove_all(&setup.target, &[]).await;
}
