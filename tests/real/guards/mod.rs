//! The guards and the polling, judged by the node's own task list and counts.

mod by_query;
mod leases;
mod partial;
mod polling;
mod tasks;

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::cluster::{Cluster, unique_name};
use crate::needs::skips;
use crate::support::{Proxy, Request, Serve, ndjson};

/// Both mostly wait, so they share one of the harness's few threads.
#[tokio::test]
async fn a_crowd_of_tasks_and_idle_workers_are_tamed() {
    if skips(&["reindex"]).await {
        return;
    }
    tokio::join!(by_query::crowd(), leases::idle_workers());
}

/// A proxy with `rule` for the names that start with `index`. The client `hasty` is soon refused.
fn guarded(index: &str, rule: &str) -> Serve {
    let profile = "[[profile]]\nuser_agent = 'hasty'\nhold = '500ms'";
    Serve::upstream(&Cluster::shared().url())
        .config(&format!("{profile}\n[[index]]\npattern = '{index}*'\n{rule}"))
        .env("BULKWEIR_POLL_INTERVAL", "10s")
}

/// A new index whose documents are searchable, and have an `n` that counts from 0.
async fn filled(purpose: &str, shards: u32, documents: u64) -> String {
    let (cluster, index) = (Cluster::shared(), unique_name(purpose));
    cluster.create_index(&index, shards).await;
    let lines = (0..documents).flat_map(|n| [json!({"index": {}}), json!({"n": n})]);
    let bulk = Request::bulk(format!("/{index}/_bulk?refresh=true"), ndjson(lines));
    assert_eq!(cluster.call(bulk).await["errors"], false);
    index
}

fn post(target: String, body: &Value) -> Request {
    Request::new("POST", target).json(body)
}

async fn status(proxy: &Proxy) -> Value {
    Request::get("/status").send(proxy.admin).await.json()
}

/// One of the totals of `/status`, over all accounts.
async fn total(proxy: &Proxy, count: &str) -> u64 {
    let status = status(proxy).await;
    let accounts = status["accounts"].as_array().expect("accounts");
    accounts.iter().filter_map(|account| account["totals"][count].as_f64()).sum::<f64>() as u64
}

/// A count of the node's for one index, such as `search` and `query_total`.
async fn node_count(index: &str, group: &str, count: &str) -> u64 {
    let stats = Cluster::shared().call(Request::get(format!("/{index}/_stats/{group}"))).await;
    stats["_all"]["primaries"][group][count].as_u64().expect("a count")
}

async fn write_one(to: SocketAddr, target: &str) {
    let reply = post(format!("/{target}/_doc"), &json!({"n": 1})).send(to).await;
    assert_eq!(reply.status, 201, "{reply:?}");
}
