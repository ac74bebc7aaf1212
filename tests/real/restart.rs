//! A node that is killed and comes back while the proxy stays up.

use serde_json::json;

use crate::cluster::{Node, Port};
use crate::support::{Proxy, Request};

#[tokio::test]
async fn acknowledged_writes_outlive_a_crash_and_the_proxy_resumes() {
    let node = Node::start(Port::Restart, &[]);
    let cluster = node.cluster;
    cluster.create_index("kept", 1).await;
    let proxy = Proxy::start(&cluster.url()).await;
    let write = async |id: &str| {
        let body = format!("{}\n{{}}\n", json!({"create": {"_id": id}}));
        let reply = Request::bulk("/kept/_bulk", body).send(proxy.addr).await;
        assert_eq!(reply.item_statuses(), [201], "{reply:?}");
    };

    write("before").await;
    node.crash();
    assert!(Request::get("/").try_send(cluster.addr).await.is_err());
    node.restart();
    write("after").await;

    let hits = cluster.hits("kept", json!({})).await;
    let mut ids: Vec<_> = hits.iter().map(|hit| hit["_id"].as_str().unwrap()).collect();
    ids.sort_unstable();
    assert_eq!(ids, ["after", "before"]);
}
