//! Single-document writes join batches, and get their own API's reply.

use bulkweir_loadtest::node::{COUNTER_SCRIPT, Fault, MAPPING_ERROR_MARK};
use serde_json::{Value, json};

use crate::bodies::{bulk, documents, index};
use crate::rig::{HOLDS, ONE_SLOT, Rig, assert_unknown, rejected_items, rejection};
use crate::support::{Reply, Request};

fn call(line: &str, body: Value) -> Request {
    let (method, target) = line.split_once(' ').unwrap();
    let request = Request::new(method, target);
    if body.is_null() { request } else { request.json(&body) }
}

fn pretty(line: &str) -> Request {
    call(line, json!({})).body("{\n  \"n\": 1\n}\n")
}

/// The writes that reached the node other than in a bulk.
fn lone_calls(rig: &Rig) -> Vec<String> {
    let calls =
        rig.node.requests().into_iter().filter(|it| it.target.starts_with("/t/_") && !it.is_bulk());
    calls.map(|it| format!("{} {}", it.method, it.target)).collect()
}

fn gist(reply: &Reply) -> (u16, Option<&str>, String) {
    (reply.status, reply.header("location"), reply.text())
}

#[tokio::test]
async fn they_share_a_batch_with_bulks_and_each_gets_what_it_would_direct() {
    let (rig, twin) = (Rig::with(ONE_SLOT).await, Rig::start().await);
    let calls = [
        call("PUT /t/_doc/a%20b%2F?routing=r+1", json!({"n": 1})),
        call("POST /t/_create/c?pretty", json!({"n": 2})),
        call("PUT /t/_create/c", json!({"n": 3})),
        call("PUT /t/_doc/c?filter_path=result,_shards.total", json!({"n": 4})),
        call("DELETE /t/_doc/c", Value::Null),
        call("DELETE /t/_doc/absent", Value::Null),
    ];
    let [a, b, c, d, e, f] = &calls;
    let first = documents("bulk", 1);
    let [neighbour, replies @ ..] = rig.together([&first, a, b, c, d, e, f]).await;
    neighbour.assert_items(&[201]);
    assert_eq!((rig.batches().len(), lone_calls(&rig)), (1, vec![]));
    assert_eq!(replies.each_ref().map(|it| it.status), [201, 201, 409, 200, 200, 404]);
    assert_eq!(replies[0].header("location"), Some("/t/_doc/a+b%2F?routing=r+1"));

    // The same two writes ahead, so that sequence numbers agree.
    twin.direct(&call("DELETE /t/_doc/plug", Value::Null)).await;
    twin.direct(&first).await;
    for (call, reply) in calls.iter().zip(&replies) {
        assert_eq!(gist(reply), gist(&twin.direct(call).await), "{call:?}");
    }
}

#[tokio::test]
async fn an_idless_document_is_stored_once_through_a_rejection_and_a_lost_reply() {
    let rig = Rig::start().await;
    [rejected_items([0]), Fault::Close].into_iter().for_each(|fault| rig.node.push_fault(fault));
    let reply = rig.send(&call("POST /t/_doc", json!({"n": 1}))).await;
    let stored = rig.node.documents("t");
    assert_eq!((reply.status, stored.len(), rig.batches().len()), (201, 1, 3));
    assert_eq!(reply.header("location"), Some(&*format!("/t/_doc/{}", stored[0].id)));
    assert_eq!(
        (&reply.json()["result"], &reply.json()["status"]),
        (&json!("created"), &Value::Null)
    );
}

#[tokio::test]
async fn an_error_that_a_bulk_words_differently_comes_from_the_original_call() {
    let rig = Rig::start().await;
    let bad = call("PUT /t/_doc/1?refresh=true", json!({MAPPING_ERROR_MARK: 1}));
    let reply = rig.send(&bad).await;
    assert_eq!(lone_calls(&rig), ["PUT /t/_doc/1?refresh=true"]);
    assert_eq!(rig.node.requests().last().unwrap().body, bad.body);
    assert_eq!((reply.status, gist(&reply)), (400, gist(&rig.direct(&bad).await)));
    assert_eq!(rig.proxy.metric("bulkweir_received_actions_total").await, 1.0);
    assert_eq!(rig.proxy.metric(r#"bulkweir_actions_total{outcome="refused"}"#).await, 1.0);
}

#[tokio::test]
async fn a_refused_call_is_not_made_again_after_a_later_write_to_its_document() {
    let rig = Rig::with(ONE_SLOT).await;
    let [first, second] = [1, 2].map(|n| call("PUT /t/_doc/1", json!({"n": n})));
    let refusal = Fault::items([1], 403, "cluster_block_exception", "index write (api)");
    let [_, replies @ ..] =
        rig.together_under([refusal], [&documents("a", 1), &first, &second]).await;
    assert_eq!((replies.map(|it| it.status), lone_calls(&rig)), ([403, 201], vec![]));
    assert_eq!(rig.node.document("t", "1").unwrap().json()["n"], 2);
}

#[tokio::test]
async fn wrong_credentials_are_tried_once() {
    let rig = Rig::start().await;
    rig.node.push_fault(Fault::error(401, "security_exception", "unable to authenticate"));
    assert_eq!(rig.send(&call("PUT /t/_doc/1", json!({}))).await.status, 401);
    assert_eq!((rig.batches().len(), lone_calls(&rig)), (1, vec![]));
}

#[tokio::test]
async fn a_call_with_a_timeout_waits_only_once_for_a_primary() {
    let rig = Rig::start().await;
    let no_primary = ("unavailable_shards_exception", "primary shard is not active Timeout: [1s]");
    rig.node.push_fault(Fault::items([0], 503, no_primary.0, no_primary.1));
    assert_unknown(&rig.send(&call("PUT /t/_doc/1?timeout=1s", json!({}))).await.json());
    rig.node.push_fault(Fault::error(503, no_primary.0, no_primary.1));
    assert_eq!(rig.send(&pretty("PUT /t/_doc/1?timeout=1s")).await.status, 503);
    assert_eq!((rig.batches().len(), lone_calls(&rig).len()), (1, 1));
}

#[tokio::test]
async fn a_call_that_goes_alone_is_untouched_and_retried_when_rejected() {
    let rig = Rig::start().await;
    for request in [pretty("PUT /t/_doc/1"), call("POST /t/_update/1", json!({"doc": {"m": 2}}))] {
        rig.node.push_fault(rejection());
        let reply = rig.send(&request).await;
        assert!(matches!(reply.status, 200 | 201), "{reply:?}");
        assert_eq!(rig.node.requests().last().unwrap().body, request.body);
    }
    assert_eq!((lone_calls(&rig).len(), rig.batches().len()), (4, 0));
    assert_eq!(rig.proxy.metric(r#"bulkweir_actions_total{outcome="stored"}"#).await, 2.0);
}

#[tokio::test]
async fn after_a_lost_reply_a_lone_call_is_repeated_only_if_that_is_harmless() {
    let rig = Rig::start().await;
    let script = json!({"script": {"source": COUNTER_SCRIPT}});
    for (request, attempts) in [
        (pretty("PUT /t/_doc/1"), 2),
        (call("POST /t/_update/1", json!({"doc": {"m": 2}})), 1),
        (call("POST /t/_update/1", script), 1),
        (pretty("PUT /t/_create/2"), 1),
        (pretty("POST /t/_doc"), 1),
    ] {
        let before = lone_calls(&rig).len();
        rig.node.push_fault(Fault::Close);
        let reply = rig.send(&request).await;
        assert_eq!(lone_calls(&rig).len() - before, attempts, "{request:?}");
        if attempts == 1 { assert_unknown(&reply.json()) } else { assert_eq!(reply.status, 200) }
    }
    let counter: Value =
        serde_json::from_slice(&rig.node.document("t", "1").unwrap().source).unwrap();
    assert_eq!((&counter["n"], rig.node.count("t")), (&json!(2), 3));
}

#[tokio::test]
async fn a_lone_call_that_was_in_doubt_is_never_answered_as_refused() {
    let rig = Rig::with(HOLDS).await;
    for next in [Fault::error(400, "mapper_parsing_exception", "no"), rejection()] {
        let mut first = Some(Fault::Close);
        rig.node.set_fault_hook(move |_| first.take().or(Some(next.clone())));
        assert_unknown(&rig.send(&pretty("PUT /t/_doc/1").agent("hasty")).await.json());
    }
}

#[tokio::test]
async fn a_lone_call_and_a_bulk_keep_their_order_on_one_document() {
    let rig = Rig::start().await;
    let first = rig.stall(Fault::HoldWrite, &bulk(index("1", json!({"n": 1})))).await;
    let second = rig.submit(&call("POST /t/_update/1", json!({"doc": {"n": 2}}))).await;
    let third = rig.submit(&call("DELETE /t/_doc/1", Value::Null)).await;
    assert_eq!(rig.send(&pretty("PUT /t/_doc/other")).await.status, 201);
    assert_eq!(lone_calls(&rig), ["PUT /t/_doc/other"]);
    rig.node.release();
    first.reply().await.assert_items(&[201]);
    let results = [second.reply().await, third.reply().await].map(|it| it.json()["result"].clone());
    assert_eq!(results, ["updated", "deleted"]);
}
