//! A node that rejects writes, behind a proxy with default settings.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::cluster::{Cluster, Node, Port};
use crate::support::{Connection, Proxy, Request};

const WRITERS: usize = 64;
const REQUESTS_PER_WRITER: usize = 15;
const DOCUMENTS_PER_REQUEST: usize = 10;

#[tokio::test]
async fn a_full_write_queue_costs_writers_no_error_and_no_document() {
    // One batch over 8 shards needs more queue entries than the node has.
    let settings = &["thread_pool.write.size=1", "thread_pool.write.queue_size=4"];
    let node = Node::start(Port::FullQueue, settings);
    write_through_rejections(node.cluster, "/thread_pool/write/rejected").await;
}

#[tokio::test]
async fn indexing_pressure_costs_writers_no_error_and_no_document() {
    // Room for several requests, but not for one from every writer. This 429 refuses a whole batch.
    let node = Node::start(Port::FullMemory, &["indexing_pressure.memory.limit=24kb"]);
    let counter = "/indexing_pressure/memory/total/coordinating_rejections";
    write_through_rejections(node.cluster, counter).await;
}

/// `counter` points at the count of rejections in a node's statistics.
async fn write_through_rejections(cluster: Cluster, counter: &str) {
    cluster.create_index("pressed", 8).await;
    let proxy = Proxy::start(&cluster.url()).await;
    let rejected_before = rejected(cluster, counter).await;

    let writers: JoinSet<_> = (0..WRITERS).map(|n| write(proxy.addr, n)).collect();
    let acknowledged: BTreeMap<_, _> = writers.join_all().await.into_iter().flatten().collect();
    assert_eq!(acknowledged.len(), WRITERS * REQUESTS_PER_WRITER * DOCUMENTS_PER_REQUEST);

    assert!(
        rejected(cluster, counter).await > rejected_before,
        "the node rejected nothing, so nothing was tested"
    );
    assert!(proxy.metric("bulkweir_retried_actions_total").await > 0.0);

    let hits = cluster.hits("pressed", json!({})).await;
    assert_eq!(hits.len(), acknowledged.len());
    for hit in hits {
        let id = hit["_id"].as_str().unwrap();
        assert_eq!(Some(&hit["_source"]), acknowledged.get(id), "{hit}");
        assert_eq!(hit["_version"], 1, "written more than once: {hit}");
    }
}

/// Returns the id and source of every document acknowledged to this writer.
async fn write(proxy: SocketAddr, writer: usize) -> Vec<(String, Value)> {
    let mut connection = Connection::open(proxy).await.unwrap();
    let mut acknowledged = Vec::new();
    for request in 0..REQUESTS_PER_WRITER {
        let documents: Vec<_> = (0..DOCUMENTS_PER_REQUEST)
            .map(|n| {
                let source = json!({"writer": writer, "request": request, "n": n});
                (format!("{writer}-{request}-{n}"), source)
            })
            .collect();
        let body: String = documents
            .iter()
            .map(|(id, source)| format!("{}\n{source}\n", json!({"index": {"_id": id}})))
            .collect();
        let request = Request::bulk("/pressed/_bulk", body);
        let reply = connection.send(&request).await.unwrap();

        assert_eq!(reply.status, 200, "{reply:?}");
        let created = [201; DOCUMENTS_PER_REQUEST];
        assert_eq!(reply.item_statuses(), created, "{reply:?}");
        let answer = reply.json();
        assert_eq!(answer["errors"], false, "{reply:?}");
        for (n, (id, _)) in documents.iter().enumerate() {
            assert_eq!(answer["items"][n]["index"]["_id"], *id, "{reply:?}");
        }
        acknowledged.extend(documents);
    }
    acknowledged
}

async fn rejected(cluster: Cluster, counter: &str) -> u64 {
    let stats = Request::get("/_nodes/stats/thread_pool,indexing_pressure");
    let stats = cluster.call(stats).await;
    let nodes = stats["nodes"].as_object().unwrap().values();
    nodes.map(|node| node.pointer(counter).and_then(Value::as_u64).unwrap()).sum()
}
