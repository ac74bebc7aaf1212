//! What the proxy learns by asking the nodes.

use std::time::{Duration, Instant};

use serde_json::json;

use super::status;
use crate::cluster::{Node, Port, report};
use crate::support::{PATIENCE, Request, Serve, ndjson};

#[tokio::test]
async fn queues_appear_and_the_share_of_writes_that_bypass_is_about_right() {
    // The estimate is over the whole cluster, so no other test may write to it.
    let settings = &["node.name=polled", "thread_pool.write.size=1"];
    let node = Node::start(Port::Polling, settings);
    let cluster = node.cluster;
    cluster.create_index("t", 2).await;
    let new = |count| {
        let lines = (0..count).flat_map(|n| [json!({"index": {}}), json!({"n": n})]);
        Request::bulk("/t/_bulk", ndjson(lines))
    };
    // Writes from before the proxy's time, and no-ops, which the node does not count, must not
    // move the estimate.
    cluster.call(new(5_000)).await;
    let upsert = [json!({"update": {"_id": "a"}}), json!({"doc": {}, "doc_as_upsert": true})];
    let noops = Request::bulk("/t/_bulk", ndjson(upsert).repeat(20));
    let proxy = Serve::upstream(&cluster.url()).env("BULKWEIR_POLL_INTERVAL", "1s").start().await;

    let began = Instant::now();
    let mut rounds = 0;
    let polled = loop {
        new(14).send(proxy.addr).await.assert_items(&[201; 14]);
        assert_eq!(noops.send(proxy.addr).await.json()["errors"], false);
        new(6).send(cluster.addr).await.assert_items(&[201; 6]);
        rounds += 1;
        let polled = status(&proxy).await["cluster"].take();
        let has_settled = rounds >= 100 && began.elapsed() > Duration::from_secs(10);
        if has_settled && !polled["bypass_share"].is_null() {
            break polled;
        }
        assert!(began.elapsed() < PATIENCE, "{polled}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    };

    let share = polled["bypass_share"].as_f64().unwrap();
    report(&format!("30% of writes bypassed the proxy, which estimated {:.1}%", 100.0 * share));
    assert!((0.25..=0.35).contains(&share), "{polled}");
    assert_eq!(polled["polling"], "on");
    let [seen] = &polled["nodes"].as_array().unwrap()[..] else { panic!("{polled}") };
    assert_eq!(seen["name"], "polled");
    let page = Request::get("/metrics").send(proxy.admin).await.text();
    // A pool starts its threads as work comes.
    for (pool, threads) in [("write", 1), ("search", 0)] {
        assert_eq!((&seen[pool]["threads"], &seen[pool]["rejected"]), (&json!(threads), &json!(0)));
        assert!(seen[pool]["queue"].is_u64(), "{seen}");
        let series = format!(r#"bulkweir_cluster_queue{{node="polled",pool="{pool}"}}"#);
        assert!(page.contains(&series), "{page}");
    }
}
