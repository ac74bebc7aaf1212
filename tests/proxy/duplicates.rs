//! When the outcome of an attempt is unknown, only what is harmless to repeat is repeated.

use bulkweir_loadtest::message;
use bulkweir_loadtest::node::{Fault, ItemFault};
use serde_json::json;

use crate::bodies::{bulk, create_in, documents, increment, index};
use crate::rig::{HOLDS, ONE_SLOT, RETRIED, Rig, assert_unknown, rejected_items, rejection};

#[tokio::test]
async fn a_lost_reply_is_retried_under_the_same_ids() {
    for fault in [Fault::Close, Fault::CutOff, Fault::Miscount] {
        let rig = Rig::start().await;
        rig.node.push_fault(fault.clone());
        let request = bulk((0..3).flat_map(|n| [json!({"index": {"_id": null}}), json!({"n": n})]));
        let reply = rig.send(&request).await;

        reply.assert_items(&[201; 3]);
        let batches = rig.batch_texts();
        assert_eq!(batches, [&*batches[0]; 2], "{fault:?}");
        assert_eq!(rig.node.count("t"), 3, "{fault:?}");
        for (n, item) in reply.items().iter().enumerate() {
            assert_eq!(item["result"], "created");
            let stored = rig.node.document("t", item["_id"].as_str().unwrap()).unwrap();
            assert_eq!(stored.json()["n"], n);
        }
    }
}

#[tokio::test]
async fn a_write_that_lands_after_a_gateway_timeout_makes_no_second_copy() {
    let rig = Rig::start().await;
    let timeout = Fault::GatewayTimeout { write_after: Default::default() };
    rig.node.push_fault(Fault::All(vec![timeout, Fault::HoldWrite]));
    rig.send(&documents("a", 3)).await.assert_items(&[201; 3]);

    assert_eq!(rig.node.stats().held, 1);
    rig.node.release();
    rig.node.until(|model| model.stats().in_flight == 0).await.unwrap();
    assert_eq!(rig.node.count("t"), 3);
}

#[tokio::test]
async fn an_attempt_that_times_out_is_repeated_without_a_second_copy() {
    let rig = Rig::with("attempt_timeout = '1s'").await;
    rig.node.push_fault(Fault::HoldReply);
    rig.send(&documents("a", 2)).await.assert_items(&[201; 2]);
    assert!(rig.batches().len() >= 2);
    assert_eq!(rig.node.count("t"), 2);
}

#[tokio::test]
async fn a_conflict_is_a_success_only_under_an_id_that_the_proxy_made() {
    let rig = Rig::start().await;
    rig.node.push_fault(Fault::Close);
    let reply = rig.send(&create_in("t")).await;
    reply.assert_items(&[201]);
    assert_eq!(reply.json()["errors"], false);
    assert_eq!(reply.json()["items"][0]["create"]["result"], "created");
    assert_eq!(rig.node.count("t"), 1);

    let taken = bulk([json!({"create": {"_id": reply.item_ids()[0]}}), json!({})]);
    rig.send(&taken).await.assert_items(&[409]);
}

#[tokio::test]
async fn a_script_is_repeated_after_a_rejection_but_never_after_a_lost_reply() {
    let rig = Rig::start().await;
    let count = || rig.node.document("t", "counter").unwrap().json()["n"].clone();
    rig.node.push_fault(Fault::Close);
    assert_unknown(&rig.send(&bulk(increment())).await.items()[0]);
    assert_eq!((count(), rig.batches().len()), (json!(1), 1));

    rig.node.push_fault(rejection());
    rig.node.push_fault(rejected_items([0]));
    rig.send(&bulk(increment())).await.assert_items(&[200]);
    assert_eq!((count(), rig.batches().len()), (json!(2), 4));
}

#[tokio::test]
async fn after_a_lost_reply_each_action_is_repeated_or_unknown_by_its_kind() {
    let rig = Rig::start().await;
    rig.node.push_fault(Fault::Close);
    let request = bulk([
        json!({"index": {"_id": "plain"}}),
        json!({}),
        json!({"delete": {"_id": "absent"}}),
        json!({"update": {"_id": "merged"}}),
        json!({"doc": {"n": 1}, "doc_as_upsert": true}),
        json!({"create": {"_id": "own"}}),
        json!({}),
        json!({"index": {"_id": "versioned", "version": 7, "version_type": "external"}}),
        json!({}),
    ]);
    let reply = rig.send(&request).await;

    assert_eq!(reply.item_statuses()[..3], [200, 404, 200], "{reply:?}");
    reply.items()[3..].iter().for_each(assert_unknown);
    assert_eq!(rig.proxy.metric(RETRIED).await, 3.0);
}

#[tokio::test]
async fn a_document_without_an_id_is_never_repeated() {
    let rig = Rig::with("[[index]]\npattern = 't'\nids = 'never'").await;
    rig.node.push_fault(Fault::Close);
    assert_unknown(&rig.send(&documents("a", 1)).await.items()[0]);
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn an_item_that_a_failover_may_have_written_is_stored_once() {
    let rig = Rig::start().await;
    let (kind, reason) = ("unavailable_shards_exception", "primary shard is not active");
    let (kind, reason) = (kind.into(), reason.into());
    let failover = ItemFault { position: 1, status: 503, kind, reason, written: true };
    rig.node.push_fault(Fault::FailItems(vec![failover]));
    rig.send(&documents("a", 3)).await.assert_items(&[201; 3]);
    assert_eq!((rig.node.count("t"), rig.proxy.metric(RETRIED).await), (3, 1.0));
}

#[tokio::test]
async fn an_unknown_outcome_is_never_turned_into_a_refusal() {
    let rig = Rig::start().await;
    rig.node.push_fault(Fault::Close);
    rig.node.push_fault(Fault::items([0], 403, "cluster_block_exception", "FORBIDDEN/8"));
    assert_unknown(&rig.send(&documents("a", 1)).await.items()[0]);
}

#[tokio::test]
async fn a_200_that_is_no_bulk_reply_is_not_passed_off_as_success() {
    let rig = Rig::start().await;
    rig.node.push_fault(Fault::Refuse(message::Reply::new(200, "{}")));
    rig.send(&documents("a", 2)).await.assert_items(&[201; 2]);
    assert_eq!(rig.node.count("t"), 2);
}

#[tokio::test]
async fn a_pooled_connection_that_the_node_has_closed_costs_nothing() {
    // One thread sees the close before the next request, because it arrived first.
    let mut rig = Rig::with("threads = 1").await;
    rig.send(&bulk(increment())).await.assert_items(&[201]);
    rig.node.stop().await;
    rig.node.resume().unwrap();
    rig.send(&bulk(increment())).await.assert_items(&[200]);
    assert_eq!(rig.node.document("t", "counter").unwrap().json()["n"], 2);
}

#[tokio::test]
async fn a_pooled_connection_that_closes_under_a_batch_leaves_only_scripts_unknown() {
    let rig = Rig::with(ONE_SLOT).await;
    let (plain, script) = (documents("a", 1), bulk(increment()));
    let [plain, script] = rig.together_under([Fault::CloseUnwritten], [&plain, &script]).await;
    plain.assert_items(&[201]);
    assert_unknown(&script.items()[0]);
    assert_eq!(rig.batches_with(&["counter"]), 1);
}

#[tokio::test]
async fn clients_are_held_while_the_node_restarts() {
    let mut rig = Rig::with(HOLDS).await;
    let written = rig.stall(Fault::HoldReply, &documents("written", 2)).await;
    rig.node.stop().await;
    let unsent = rig.submit(&documents("unsent", 2)).await;
    let own_id = rig.submit(&bulk(index("own", json!({})))).await;
    rig.proxy.until_metric(RETRIED, |retried| retried >= 10.0).await;
    rig.node.resume().unwrap();

    written.reply().await.assert_items(&[201; 2]);
    unsent.reply().await.assert_items(&[201; 2]);
    own_id.reply().await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 5);
}
