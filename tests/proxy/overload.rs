//! Rejections for load and for size are absorbed by the proxy.

use std::time::Duration;

use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::load::Load;
use bulkweir_loadtest::message::Reply;
use bulkweir_loadtest::node::{Fault, IndexState, Settings};
use serde_json::json;

use crate::bodies::{KIB, MIB, bulk, create_in, documents, index, sized, unmappable};
use crate::rig::{HOLDS, ONE_SLOT, RETRIED, Rig, elasticsearch, rejected_items};
use crate::support::{PATIENCE, Request};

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
async fn amazons_throttling_403_is_a_rejection_for_every_kind_of_write() {
    let rig = Rig::with(HOLDS).await;
    let limit = rig.proxy.metric(LIMIT).await;
    let throttle =
        || Fault::Refuse(Reply::new(403, "403 Request throttled due to too many requests /_bulk"));
    let single = Request::new("POST", "/t/_doc").json(&json!({}));
    let passthrough = documents("b", 1).header("Authorization", "AWS4-HMAC-SHA256 Signature=0");
    for (request, status) in [(documents("a", 1), 200), (single, 201), (passthrough, 200)] {
        (0..3).for_each(|_| rig.node.push_fault(throttle()));
        assert_eq!(rig.send(&request).await.status, status, "{request:?}");
    }
    assert_eq!(rig.node.count("t"), 3);
    assert!(rig.proxy.metric(LIMIT).await < limit);

    rig.node.set_fault_hook(move |_| Some(throttle()));
    assert_eq!(rig.send(&documents("c", 1).agent("hasty")).await.status, 429);
}

#[tokio::test]
async fn a_models_429_is_retried_and_troubles_only_its_own_target() {
    let rig = Rig::start().await;
    let limits =
        async || [rig.proxy.metric(LIMIT).await, rig.proxy.metric("bulkweir_unmerged_limit").await];
    let before = limits().await;
    rig.node.push_fault(Fault::items(
        [0],
        429,
        "inference_exception",
        "Exception when running inference id [e5]",
    ));
    rig.node.push_fault(Fault::HoldReply);
    let pending = rig.submit(&create_in("embedded")).await;
    rig.node.until(|model| model.stats().held > 0).await.unwrap();

    assert_eq!(limits().await, before);
    assert_eq!(rig.proxy.status().await["troubled_targets"], json!({"embedded": "rejecting"}));
    rig.node.release();
    pending.reply().await.assert_items(&[201]);
    assert_eq!(rig.node.count("embedded"), 1);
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
