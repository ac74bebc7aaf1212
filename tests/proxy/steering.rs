//! Ids that are chosen so that a batch touches one shard.

use bulkweir_loadtest::node::routing::Formula;
use bulkweir_loadtest::node::{Role, Settings};
use serde_json::json;

use crate::bodies::{bulk, documents, index};
use crate::rig::{ONE_SLOT, Rig, elasticsearch, opensearch};
use crate::support::Request;

const SHARDS: u32 = 6;

async fn steering_rig(node: Settings) -> Rig {
    let node = Settings { default_shards: SHARDS, ..node };
    Rig::on(node, &format!("{ONE_SLOT}steer = 't*'")).await
}

async fn shards_touched(rig: &Rig, request: &Request) -> u64 {
    let before = rig.node.stats().shard_tasks;
    assert_eq!(rig.send(request).await.json()["errors"], false);
    rig.node.stats().shard_tasks - before
}

#[tokio::test]
async fn a_batch_touches_one_shard_and_shards_fill_evenly_under_either_formula() {
    let modulo = Settings { routing: Formula::Modulo, ..elasticsearch() };
    for node in [opensearch(), elasticsearch(), modulo] {
        let rig = steering_rig(node).await;
        rig.put("/t", json!({}));
        // Later the limiter tries wider batches too, in case the node has idle threads.
        assert_eq!(shards_touched(&rig, &documents("a", 50)).await, 1);
        for _ in 0..SHARDS * 15 {
            shards_touched(&rig, &documents("a", 50)).await;
        }
        let mut counts = rig.node.shard_counts("t");
        counts.sort();
        assert!(counts[counts.len() - 1] * 10 <= counts[0] * 11, "{counts:?}");
        assert!(rig.node.documents("t").iter().all(|document| document.routing.is_none()));
        assert_eq!(rig.proxy.target("t").await["steered"], true);
    }
}

#[tokio::test]
async fn merged_requests_go_to_the_same_shard() {
    let rig = steering_rig(elasticsearch()).await;
    rig.put("/t", json!({}));
    rig.together([&documents("a", 10); 5]).await;
    assert_eq!(rig.node.shard_counts("t").into_iter().max(), Some(50));
}

#[tokio::test]
async fn steering_begins_once_the_index_exists() {
    let rig = steering_rig(elasticsearch()).await;
    assert!(shards_touched(&rig, &documents("a", 50)).await > 1);
    assert_eq!(shards_touched(&rig, &documents("a", 50)).await, 1);
}

#[tokio::test]
async fn other_indices_and_clients_own_ids_are_not_steered() {
    let rig = steering_rig(elasticsearch()).await;
    rig.put("/t", json!({}));
    rig.put("/other", json!({}));
    assert!(shards_touched(&rig, &documents("a", 50).at("/other/_bulk")).await > 1);
    assert_eq!(rig.proxy.target("other").await["steered"], false);
    let named = bulk((0..50).flat_map(|n| index(&n.to_string(), json!({}))));
    assert!(shards_touched(&rig, &named).await > 1);
}

#[tokio::test]
async fn steering_needs_monitor_and_status_says_so_without_it() {
    for (role, is_steered) in [(Role::Logstash, true), (Role::Viewer, false)] {
        let rig = steering_rig(Settings { security: true, ..elasticsearch() }).await;
        rig.put("/t", json!({}));
        let request = documents("a", 1).header("Authorization", &role.authorization());
        assert!(rig.gives_ids(&request).await);

        let status = rig.proxy.target("t").await;
        assert_eq!(status["steered"], is_steered, "{status}");
        assert_eq!(status["cause"].to_string().contains("not steered"), !is_steered, "{status}");
    }
}
