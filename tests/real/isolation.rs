//! Merging across indices, and indices in trouble, on a real node.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Node, Port};
use crate::support::{Proxy, Request, Serve, eventually, ndjson};
use crate::writer::{self, DOCUMENTS_PER_REQUEST};

/// On one node, only one of its two primaries is assigned.
fn half_assigned() -> Value {
    json!({"number_of_shards": 2, "number_of_replicas": 0,
        "routing.allocation.total_shards_per_node": 1})
}

async fn create(cluster: Cluster, index: &str, body: Value) {
    let request = Request::new("PUT", format!("/{index}?wait_for_active_shards=0"));
    cluster.call(request.json(&body)).await;
    let is_started = |shard: &Value| shard["state"] == "STARTED";
    let shards = Request::get(format!("/_cat/shards/{index}?format=json"));
    while !cluster.call(shards.clone()).await.as_array().unwrap().iter().any(is_started) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Waits for the index's own refresh, since asking for one would wait a minute for a dead shard.
async fn assert_count(cluster: Cluster, index: &str, expected: usize) {
    let count = async || {
        let found = cluster.call(Request::get(format!("/{index}/_count"))).await;
        found["count"].as_u64().unwrap() as usize
    };
    eventually("the documents are searchable", async || count().await >= expected).await;
    tokio::time::sleep(Duration::from_millis(1500)).await;
    assert_eq!(count().await, expected, "{index}");
}

/// One node for all cases, since a red index would disturb the tests on the shared one.
#[tokio::test]
async fn trouble_stays_with_its_index_or_shard() {
    let node = Node::start(Port::RedIndices, &[]);
    a_red_index_takes_all_idless_documents(node.cluster).await;
    a_rollover_to_a_red_index_fails_no_write(node.cluster).await;
    a_mapping_update_may_outlast_the_short_timeout(node.cluster).await;
    writers_to_other_indices_go_on_beside_one_that_stalls(node.cluster).await;
}

async fn a_red_index_takes_all_idless_documents(cluster: Cluster) {
    for (index, steer) in [("red", "none"), ("red-steered", "red-steered")] {
        create(cluster, index, json!({"settings": half_assigned()})).await;
        let proxy = Serve::upstream(&cluster.url()).args(["--steer", steer]).start().await;
        let ids = writer::start(proxy.addr, index, 8, 20).join_all().await.concat();
        assert_eq!(ids.len(), 8 * 20 * DOCUMENTS_PER_REQUEST);
        cluster.assert_holds(index, &ids).await;
        assert_count(cluster, index, ids.len()).await;
    }
}

async fn a_rollover_to_a_red_index_fails_no_write(cluster: Cluster) {
    create(cluster, "logs-000001", json!({"aliases": {"logs": {"is_write_index": true}}})).await;
    let proxy = Proxy::start(&cluster.url()).await;
    let mut ids = writer::start(proxy.addr, "logs", 8, 5).join_all().await.concat();
    let rollover = Request::new("POST", "/logs/_rollover?wait_for_active_shards=0");
    cluster.call(rollover.json(&json!({"settings": half_assigned()}))).await;
    ids.extend(writer::start(proxy.addr, "logs", 8, 5).join_all().await.concat());
    assert_count(cluster, "logs-*", ids.len()).await;
}

/// The cluster counts the time of all mapping updates for one shard against one `timeout`.
async fn a_mapping_update_may_outlast_the_short_timeout(cluster: Cluster) {
    let proxy =
        Serve::upstream(&cluster.url()).config("[[profile]]\nuser_agent = '*'\nhold = '1s'");
    let proxy = proxy.start().await;
    let lines = (0..80).flat_map(|n| [json!({"index": {}}), json!({format!("field{n}"): n})]);
    let reply = Request::bulk("/fields/_bulk", ndjson(lines)).send(proxy.addr).await;
    reply.assert_items(&[201; 80]);
    assert_count(cluster, "fields", 80).await;
}

async fn writers_to_other_indices_go_on_beside_one_that_stalls(cluster: Cluster) {
    let indices = ["mixed-a", "mixed-b", "mixed-sick"];
    for index in indices {
        create(cluster, index, json!({"settings": {"number_of_replicas": 1}})).await;
    }
    let proxy =
        Serve::upstream(&cluster.url()).config("[[profile]]\nuser_agent = '*'\nhold = '5m'");
    let proxy = proxy.start().await;
    let write = async |index: &str| {
        let request =
            Request::bulk("/_bulk", ndjson([json!({"index": {"_index": index}}), json!({})]));
        for _ in 0..100 {
            request.send(proxy.addr).await.assert_items(&[201]);
        }
    };
    let writers = |indices: &[&'static str]| join_all(indices.repeat(8).into_iter().map(&write));
    // The replica has no node, so writes wait for it while they need two copies.
    let need_copies = |copies: u32| {
        let settings = json!({"index.write.wait_for_active_shards": copies});
        cluster.call(Request::new("PUT", "/mixed-sick/_settings").json(&settings))
    };
    writers(&indices).await;
    need_copies(2).await;
    let others = async {
        writers(&indices[..2]).await;
        assert_count(cluster, "mixed-sick", 800).await;
        need_copies(1).await;
    };
    tokio::join!(writers(&indices[2..]), others);
    for index in indices {
        assert_count(cluster, index, 1600).await;
    }
}
