//! What a node with raised limits takes, the proxy takes too. That node is a second cluster as well.

use std::time::Duration;

use serde_json::json;

use crate::cluster::{Cluster, Node, Port, unique_name};
use crate::needs::skips;
use crate::support::{Request, Serve};

const DOCUMENT: &str = "{\"index\":{}}\n{}\n";

#[tokio::test]
async fn long_heads_and_bodies_pass_and_two_clusters_are_never_split() {
    // `GET /` is what tells the proxy which cluster a node is in.
    if skips(&["rest-root"]).await {
        return;
    }
    let node = Node::start(
        Port::RaisedLimits,
        &[
            "http.max_header_size=64kb",
            "http.max_initial_line_length=64kb",
            "http.max_content_length=200mb",
        ],
    );
    let (other, index) = (Cluster::shared(), unique_name("raised"));
    let proxy =
        Serve::upstream(&node.cluster.url()).args(["--upstream", &other.url()]).start().await;
    let bulk = |query: &str| Request::bulk(format!("/{index}/_bulk{query}"), DOCUMENT);
    let long = "a".repeat(40_000);
    let mut requests = vec![bulk(""); 20];
    // A secured node would refuse the token.
    let name = if other.access.login.is_some() { "Cookie" } else { "Authorization" };
    requests.push(bulk("").header(name, &format!("Bearer {long}")));
    requests.push(bulk(&format!("?_source_excludes={long}")));
    // Blank lines, since the node's heap is small.
    requests.push(bulk("").body([DOCUMENT, &" ".repeat(101 << 20), "\n"].concat()));
    for request in &requests {
        request.send(proxy.addr).await.assert_items(&[201]);
    }

    assert_eq!(node.cluster.hits(&index, json!({})).await.len(), requests.len());
    assert_eq!(Request::new("HEAD", format!("/{index}")).send(other.addr).await.status, 404);
    assert_eq!(proxy.status().await["diagnosis"]["state"], "misconfigured");
}

#[tokio::test]
async fn a_head_that_is_too_long_for_the_node_harms_no_later_call() {
    let (cluster, index) = (Cluster::shared(), unique_name("long-head"));
    cluster.create_index(&index, 1).await;
    // With no relay that reads the requests, and with a size that the proxy itself takes.
    let proxy = Serve::upstream(&cluster.bare_url()).start().await;
    let bulk = cluster.log_in(Request::bulk(format!("/{index}/_bulk"), DOCUMENT));
    let count = cluster.log_in(Request::get(format!("/{index}/_count")));
    for request in [&bulk, &count] {
        let long = request.clone().header("Cookie", &"a".repeat(100_000));
        let refusal = long.send(proxy.addr).await;
        assert!(refusal.text().contains("too_long_http_header_exception"), "{refusal:?}");
        assert_eq!(count.send(proxy.addr).await.status, 200);
        bulk.send(proxy.addr).await.assert_items(&[201]);
    }
    cluster.delete(&index).await;
}

#[tokio::test]
async fn a_reply_larger_than_the_memory_budget_gives_the_clusters_errors() {
    const DOCUMENTS: usize = 36_000;
    let (cluster, index) = (Cluster::shared(), unique_name("bad-dates"));
    let mappings = json!({"mappings": {"properties": {"at": {"type": "date"}}}});
    cluster.call(Request::new("PUT", format!("/{index}")).json(&mappings)).await;
    let proxy = Serve::upstream(&cluster.url()).args(["--memory", "16MiB"]).start().await;
    let body = "{\"index\":{}}\n{\"at\":\"not a date\"}\n".repeat(DOCUMENTS);
    let reply = Request::bulk(format!("/{index}/_bulk"), body).send(proxy.addr).await;
    reply.assert_items(&vec![400; DOCUMENTS]);
    assert!(reply.body.len() > 16 << 20, "the reply has only {} bytes", reply.body.len());
    assert_eq!(proxy.metric("bulkweir_batches_total").await, 1.0);
    cluster.delete(&index).await;
}

#[tokio::test]
async fn a_bulk_is_awaited_for_as_long_as_its_own_timeout() {
    let (cluster, index) = (Cluster::shared(), unique_name("awaited"));
    let settings = |allocation| json!({"index.routing.allocation.enable": allocation});
    let create = Request::new("PUT", format!("/{index}?wait_for_active_shards=0"));
    cluster.call(create.json(&json!({"settings": settings("none")}))).await;
    let proxy = Serve::upstream(&cluster.url()).args(["--attempt-timeout", "1s"]).start().await;
    // The client's own `create` is never repeated.
    let bulk =
        Request::bulk(format!("/{index}/_bulk?timeout=10m"), "{\"create\":{\"_id\":1}}\n{}\n");
    let allocate = async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        cluster
            .call(Request::new("PUT", format!("/{index}/_settings")).json(&settings("all")))
            .await
    };
    tokio::join!(bulk.send(proxy.addr), allocate).0.assert_items(&[201]);
    cluster.delete(&index).await;
}
