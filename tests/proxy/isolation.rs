//! Requests merge across indices, and one index's trouble stays with the requests that name it.

use bulkweir_loadtest::message;
use bulkweir_loadtest::node::{Fault, IndexState, Keep, Settings};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::bodies::{KIB, create_in, increment, index, sized};
use crate::rig::{HOLDS, ONE_SLOT, Pending, Rig, elasticsearch, rejection};
use crate::support::{Request, eventually, ndjson};

fn to(index: &str, [mut action, source]: [Value; 2]) -> Request {
    action.as_object_mut().unwrap().values_mut().for_each(|it| it["_index"] = index.into());
    Request::bulk("/_bulk", ndjson([action, source]))
}

fn tagged(index: &str, tag: &str) -> Request {
    to(index, [json!({"index": {}}), json!({"tag": tag})])
}

/// Writes to each index, so that it counts as served.
async fn warm_up(rig: &Rig, indices: &[&str]) {
    for index in indices {
        rig.send(&create_in(index)).await.assert_items(&[201]);
    }
}

/// Queues the requests behind a held batch for each slot, and then lets them go together.
async fn merge<const N: usize>(
    rig: &Rig,
    slots: usize,
    requests: [Request; N],
    before: impl FnOnce(),
) -> [Pending; N] {
    let mut plugs = Vec::new();
    for _ in 0..slots {
        plugs.push(rig.stall(Fault::HoldReply, &create_in("a")).await);
    }
    let mut waiting = Vec::new();
    for request in &requests {
        waiting.push(rig.submit(request).await);
    }
    before();
    rig.node.release();
    join_all(plugs.into_iter().map(Pending::reply)).await;
    waiting.try_into().ok().unwrap()
}

#[tokio::test]
async fn only_requests_that_are_safe_to_repeat_merge_across_indices_that_are_served() {
    // A batch that is held for long makes its index suspect. A slower run shows nothing.
    eventually("the requests are queued before the held batch is late", async || {
        let rig = Rig::with(ONE_SLOT).await;
        warm_up(&rig, &["a", "b", "c"]).await;
        let requests = [
            tagged("a", "idless"),
            to("b", index("own", json!({}))),
            to("c", increment()),
            tagged("new", "untried"),
        ];
        for pending in merge(&rig, 1, requests, || ()).await {
            pending.reply().await.assert_items(&[201]);
        }
        assert_eq!(["counter", "untried"].map(|it| rig.batches_with(&["idless", it])), [0, 0]);
        assert_eq!(["a", "b", "c", "new"].map(|it| rig.node.count(it)), [3, 2, 2, 1]);
        rig.batches_with(&["idless", "own"]) == 1
    })
    .await;
}

#[tokio::test]
async fn a_request_is_taken_out_of_a_batch_that_hangs_and_its_document_stays_in_order() {
    eventually("the requests are queued before the held batches are late", async || {
        let rig = Rig::with(HOLDS).await;
        warm_up(&rig, &["a", "b", "sick"]).await;
        let requests = [
            tagged("sick", "stuck"),
            tagged("b", "idless"),
            to("b", index("own", json!({"v": 1}))),
        ];
        let stall = || rig.node.set_index_state("sick", IndexState::Stalled);
        let [stuck, idless, own] = merge(&rig, 3, requests, stall).await;
        let idless = idless.reply().await;
        idless.assert_items(&[201]);
        assert_eq!(own.reply().await.json()["errors"], false);
        if rig.batches_with(&["stuck", "idless", "own"]) == 0 {
            return false;
        }
        assert!(!stuck.is_answered());
        eventually("the index is named", async || {
            rig.proxy.status().await["troubled_targets"] == json!({"sick": "stalled"})
        })
        .await;

        // The first attempt is still out, and could undo a later write.
        let overwrite = to("b", index("own", json!({"v": 2}))).query("refresh=wait_for");
        let later = rig.submit(&overwrite).await;
        let delete = json!({"delete": {"_index": "b", "_id": idless.item_ids()[0]}});
        let delete = rig.submit(&Request::bulk("/_bulk", ndjson([delete]))).await;
        rig.send(&tagged("b", "other")).await.assert_items(&[201]);
        assert!(!later.is_answered() && !delete.is_answered());
        rig.node.set_index_state("sick", IndexState::Healthy);
        stuck.reply().await.assert_items(&[201]);
        later.reply().await.assert_items(&[200]);
        delete.reply().await.assert_items(&[200]);
        assert_eq!(rig.node.document("b", "own").unwrap().json()["v"], 2);
        assert_eq!([rig.node.count("b"), rig.node.count("sick")], [3, 2]);
        true
    })
    .await;
}

#[tokio::test]
async fn a_repeat_that_meets_its_first_attempt_is_a_success_only_if_another_index_is_the_cause() {
    eventually("the requests are queued before the held batches are late", async || {
        let rig = Rig::with(HOLDS).await;
        warm_up(&rig, &["a", "b", "sick"]).await;
        let stall = || rig.node.set_index_state("sick", IndexState::Stalled);
        let [_stuck, beside] = merge(&rig, 3, [create_in("sick"), create_in("b")], stall).await;
        beside.reply().await.assert_items(&[201]);
        assert_eq!(rig.node.count("b"), 2);
        rig.batches_with(&["\"sick\"", "\"b\""]) == 1
    })
    .await;

    eventually("the requests are queued before the held batches are late", async || {
        let rig = Rig::with(HOLDS).await;
        warm_up(&rig, &["a", "b", "c"]).await;
        // Both documents are visible, and the reply waits as it would for a slow disk.
        let hold = || rig.node.push_fault(Fault::HoldReply);
        let both = merge(&rig, 3, [create_in("b"), create_in("c")], hold).await;
        // Or the release below could come before the batch, which would then be held for ever.
        rig.node.until(|model| model.stats().held > 0).await.unwrap();
        eventually("they are repeated again and again, or did not merge", async || {
            rig.batches_with(&["\"b\""]) > 6 || rig.batches_with(&["\"b\"", "\"c\""]) == 0
        })
        .await;
        let has_merged = rig.batches_with(&["\"b\"", "\"c\""]) > 0;
        assert!(!has_merged || !both.iter().any(Pending::is_answered));
        rig.node.release();
        for pending in both {
            pending.reply().await.assert_items(&[201]);
        }
        has_merged
    })
    .await;
}

#[tokio::test]
async fn a_repeat_whose_id_is_refused_goes_again_without_it() {
    eventually("the requests are queued before the held batches are late", async || {
        let rig = Rig::with(HOLDS).await;
        warm_up(&rig, &["a", "b", "c"]).await;
        let change = || {
            rig.node.push_fault(Fault::HoldWrite);
            rig.node.set_index_state("b", IndexState::RefusesIds);
        };
        let [refused, _] =
            merge(&rig, 3, [tagged("b", "first"), tagged("c", "second")], change).await;
        eventually("the batch is sent", async || rig.batches_with(&["first"]) > 0).await;
        let has_merged = rig.batches_with(&["first", "second"]) > 0;
        if has_merged {
            refused.reply().await.assert_items(&[201]);
        }
        has_merged
    })
    .await;
}

#[tokio::test]
async fn rejections_cut_the_shared_limit_only_if_most_indices_reject() {
    let rig = Rig::with(HOLDS).await;
    warm_up(&rig, &["a", "b"]).await;
    rig.node.push_fault(rejection());
    rig.send(&create_in("a")).await.assert_items(&[201]);
    let status = rig.proxy.status().await;
    assert_eq!(
        (&status["limit"], &status["troubled_targets"]),
        (&json!(2), &json!({"a": "rejecting"}))
    );

    rig.node.push_fault(rejection());
    rig.send(&create_in("b")).await.assert_items(&[201]);
    assert_eq!(rig.proxy.status().await["limit"], 1);
}

#[tokio::test]
async fn one_tenants_413_leaves_the_others_their_batch_size() {
    let rig = Rig::with(ONE_SLOT).await;
    rig.node.push_fault(Fault::Refuse(message::Reply::new(413, "")));
    let limited = sized([20 * KIB; 2]).header("Authorization", "ApiKey limited");
    rig.send(&limited).await.assert_items(&[201; 2]);
    for (request, batches) in [(limited, 4), (sized([20 * KIB; 2]), 1)] {
        let before = rig.batches().len();
        rig.together([&request; 4]).await;
        assert_eq!(rig.batches().len() - before, batches);
    }
}

#[tokio::test]
async fn stalled_indices_leave_memory_to_the_others() {
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    let rig = Rig::on(node, &format!("memory = '16MiB'\n{HOLDS}")).await;
    let mut stuck = Vec::new();
    for n in 0..60 {
        let index = format!("red{}", n % 6);
        rig.node.set_index_state(&index, IndexState::Stalled);
        let request = sized([400 * KIB]).at(&format!("/{index}/_bulk"));
        stuck.push(Pending::send(&request, rig.proxy.addr));
    }
    rig.proxy.until_metric("bulkweir_memory_waiters", |waiters| waiters > 0.0).await;
    rig.send(&sized([400 * KIB])).await.assert_items(&[201]);
}
