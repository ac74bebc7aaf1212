//! Rejections for load and for size are absorbed by the proxy.

use std::time::Duration;

use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::load::Load;
use bulkweir_loadtest::node::{Fault, IndexState, Settings};
use serde_json::json;

use crate::bodies::{KIB, MIB, bulk, create_in, documents, index, sized, unmappable};
use crate::rig::{HOLDS, ONE_SLOT, RETRIED, Rig, elasticsearch, rejected_items};
use crate::support::PATIENCE;

const LIMIT: &str = "bulkweir_limit";
const BATCH_LIMIT: &str = "bulkweir_batch_limit_bytes";

#[tokio::test]
async fn only_the_rejected_item_of_a_200_is_sent_again_and_the_limit_falls() {
    let rig = Rig::start().await;
    let limit = rig.proxy.metric(LIMIT).await;
    rig.node.push_fault(rejected_items([1]));
    let actions = [index("a", json!({})), index("b", json!({})), unmappable()];
    rig.send(&bulk(actions.concat())).await.assert_items(&[201, 201, 400]);

    assert_eq!(rig.batch_texts()[1..], ["{\"index\":{\"_id\":\"b\"}}\n{}\n"]);
    assert!(rig.proxy.metric(LIMIT).await < limit);
}

#[tokio::test]
async fn every_kind_of_429_is_retried_whole_or_as_an_item() {
    let rig = Rig::start().await;
    for kind in [
        "circuit_breaking_exception",
        "rejected_execution_exception",
        "es_rejected_execution_exception",
    ] {
        rig.node.push_fault(Fault::error(429, kind, "busy"));
        rig.node.push_fault(Fault::items([0], 429, kind, "busy"));
        rig.send(&documents(kind, 2)).await.assert_items(&[201; 2]);
    }
    assert_eq!((rig.node.count("t"), rig.batches().len()), (6, 9));
}

#[tokio::test]
async fn two_hundred_writers_do_not_overrun_a_queue_of_ten() {
    const DOCUMENTS: u64 = 3000;
    let shard_cost = Duration::from_millis(10);
    let node = Settings { queue_size: 10, shard_cost, default_shards: 4, ..elasticsearch() };
    let rig = Rig::on(node, HOLDS).await;
    let count = Some(DOCUMENTS);
    let load = Load { writers: 200, batch: 1, count, duration: PATIENCE, ..Load::default() };
    let run = async |url: String, index| {
        load.write_to(&Endpoint::new(&url).unwrap(), index, None).await.unwrap()
    };

    let proxied = run(rig.proxy.url(), "proxied").await;
    assert_eq!((proxied.acknowledged, proxied.errors.len()), (DOCUMENTS, 0), "{proxied}");
    assert_eq!(rig.node.count("proxied"), DOCUMENTS);
    let retried = rig.proxy.metric(RETRIED).await;
    assert!(retried < DOCUMENTS as f64 / 4.0, "{retried} actions were retried");

    let direct = run(rig.node.url(), "direct").await;
    assert!(direct.failed > 0, "this load does not overrun the node: {direct}");
}

#[tokio::test]
async fn batches_shrink_until_indexing_pressure_lets_them_in() {
    const ROOM: usize = 400 * KIB;
    let rig = Rig::on(Settings { pressure_limit: ROOM, ..elasticsearch() }, ONE_SLOT).await;
    for reply in rig.together([&sized([20 * KIB; 5]); 10]).await {
        reply.assert_items(&[201; 5]);
    }
    assert!(rig.node.stats().pressure_rejections > 0);
    assert!(rig.proxy.metric(BATCH_LIMIT).await <= ROOM as f64);

    // Waiting would never help this one.
    rig.send(&sized([20 * KIB; 30])).await.assert_items(&[201; 30]);
    assert_eq!(rig.node.count("t"), 80);
}

#[tokio::test]
async fn an_oversized_request_is_split_and_an_oversized_document_fails_for_good() {
    let rig = Rig::on(Settings { max_content_length: MIB, ..elasticsearch() }, "").await;
    let mut sizes = vec![100 * KIB; 20];
    sizes.insert(7, 2 * MIB);
    let mut statuses = vec![201; 20];
    // Logstash would retry a 413 for ever.
    statuses.insert(7, 400);
    rig.send(&sized(sizes)).await.assert_items(&statuses);

    assert_eq!(rig.node.count("t"), 20);
    assert!(rig.proxy.metric(BATCH_LIMIT).await < MIB as f64);
}

#[tokio::test]
async fn a_blocked_index_fails_only_its_own_writers() {
    let rig = Rig::with(HOLDS).await;
    let limit = rig.proxy.metric(LIMIT).await;
    rig.node.set_index_state("full", IndexState::Blocked);
    let held = rig.submit(&create_in("full")).await;

    let refused = rig.send(&create_in("full").agent("hasty")).await;
    refused.assert_items(&[429]);
    assert_eq!(refused.items()[0]["error"]["type"], "cluster_block_exception", "{refused:?}");
    rig.send(&documents("b", 2).agent("hasty")).await.assert_items(&[201; 2]);
    assert!(rig.proxy.metric(LIMIT).await >= limit);

    rig.node.set_index_state("full", IndexState::Healthy);
    held.reply().await.assert_items(&[201]);
}

#[tokio::test]
async fn a_stalled_index_does_not_keep_the_slots_from_others() {
    let rig = Rig::with(HOLDS).await;
    rig.node.set_index_state("stalled", IndexState::Stalled);
    let mut stalled = Vec::new();
    for _ in 0..10 {
        stalled.push(rig.submit(&create_in("stalled")).await);
    }
    rig.send(&create_in("healthy")).await.assert_items(&[201]);
    assert!(stalled.iter().all(|pending| !pending.is_answered()));

    rig.node.set_index_state("stalled", IndexState::Healthy);
    for pending in stalled {
        pending.reply().await.assert_items(&[201]);
    }
}
