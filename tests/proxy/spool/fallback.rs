//! With `spool = "fallback"` the disk answers only once the hold has run out.

use bulkweir_loadtest::node::{Fault, IndexState};
use serde_json::json;

use super::{Spooling, is_spooled};
use crate::bodies::{bulk, documents, increment, index, unmappable};
use crate::rig::rejected_items;
use crate::support::Request;

/// The hold of the client `patient` is long enough for a first attempt, even on a busy machine.
const FALLBACK: &str = "[[index]]\npattern = '*'\nspool = 'fallback'\n[[profile]]\nuser_agent = 'patient'\nhold = '2s'";

#[tokio::test]
async fn a_cluster_that_answers_is_believed_and_an_outage_is_spooled() {
    let rig = Spooling::with(FALLBACK).await;
    let reply = rig.send(&bulk([index("d", json!({"v": 1})), unmappable()].concat())).await;
    assert!(!is_spooled(&reply) && reply.item_statuses() == [201, 400], "{reply:?}");
    assert!(rig.files("spool").is_empty());

    rig.begin_outage();
    // The second waits behind the first, and so never reaches the engine.
    for version in [2, 3] {
        rig.spool(&bulk(index("d", json!({"v": version}))).agent("hasty")).await;
    }
    let single = Request::new("POST", "/t/_doc").json(&json!({"v": 4})).agent("hasty");
    let id = rig.spool(&single).await.json()["_id"].as_str().unwrap().to_owned();
    assert_eq!(rig.send(&bulk(increment()).agent("hasty")).await.status, 429);

    rig.node.clear_faults();
    let reply = rig.send(&bulk([json!({"update": {"_id": "d"}}), json!({"doc": {"w": 1}})])).await;
    assert!(!is_spooled(&reply) && reply.item_statuses() == [200], "{reply:?}");
    rig.until_delivered().await;
    assert_eq!(
        (rig.source_of("d"), rig.source_of(&id)),
        (Some(json!({"v": 3, "w": 1})), Some(json!({"v": 4})))
    );
}

#[tokio::test]
async fn only_what_the_cluster_has_not_answered_for_is_spooled() {
    let rig = Spooling::with(FALLBACK).await;
    rig.put("/blocked", json!({}));
    rig.node.set_index_state("blocked", IndexState::Blocked);
    let blocked = [json!({"index": {"_index": "blocked"}}), json!({})];
    let reply = rig
        .spool(&bulk([index("d", json!({})), blocked, unmappable()].concat()).agent("patient"))
        .await;
    reply.assert_items(&[201, 201, 400]);
    assert_eq!((&reply.items()[0]["_version"], &reply.json()["errors"]), (&json!(1), &json!(true)));

    rig.node.set_index_state("blocked", IndexState::Healthy);
    rig.until_delivered().await;
    assert!(rig.node.document("blocked", &reply.item_ids()[1]).is_some());
    assert_eq!(
        (rig.node.document("t", "d").unwrap().version, rig.letters(&[]).await.len()),
        (1, 0)
    );
}

#[tokio::test]
async fn an_attempt_that_hangs_is_spooled_under_its_ids_and_a_twin_gets_others() {
    let rig = Spooling::with(FALLBACK).await;
    rig.send(&documents("first", 1)).await.assert_items(&[201]);
    let request = documents("a", 2).agent("patient");
    let hanging = rig.stall(Fault::HoldReply, &request).await;
    assert!(is_spooled(&hanging.reply().await));
    rig.node.release();
    rig.until_delivered().await;
    assert_eq!(rig.node.count("t"), 3);
    rig.send(&request).await.assert_items(&[201; 2]);
    rig.until_delivered().await;
    assert_eq!(rig.node.count("t"), 5);
}

#[tokio::test]
async fn a_retry_that_hangs_keeps_the_answers_of_the_attempt_before() {
    let rig = Spooling::with(FALLBACK).await;
    rig.node.push_fault(rejected_items([0]));
    rig.node.push_fault(Fault::HoldReply);
    let reply =
        rig.spool(&bulk([index("d", json!({})), unmappable()].concat()).agent("patient")).await;
    reply.assert_items(&[201, 400]);
    rig.node.release();
    rig.until_delivered().await;
    assert_eq!((rig.node.count("t"), rig.letters(&[]).await.len()), (1, 0));
}
