//! A client that leaves, or is told "unknown", and sends the same actions again.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkweir_loadtest::node::Fault;
use serde_json::json;

use crate::bodies::{bulk, documents};
use crate::rig::{HOLDS, ONE_SLOT, Rig, assert_unknown, rejection};
use crate::support::Request;

const BORROWED: &str = "bulkweir_borrowed_ids_total";
const REMEMBERED: &str = "bulkweir_remembered_ids";

/// The node stores the request, and its client leaves before the reply.
pub async fn abandon(rig: &Rig, request: &Request) {
    let pending = rig.stall(Fault::HoldReply, request).await;
    rig.leave(pending).await;
    rig.node.release();
    rig.proxy.until_metric("bulkweir_batches_in_flight", |batches| batches == 0.0).await;
}

#[tokio::test]
async fn a_client_that_keeps_timing_out_gets_one_copy_of_each() {
    let rig = Rig::start().await;
    let request = documents("a", 3);
    let mut pending = rig.stall(Fault::HoldReply, &request).await;
    for _ in 0..3 {
        rig.leave(pending).await;
        pending = rig.submit(&request).await;
    }
    rig.node.release();

    let reply = pending.reply().await;
    reply.assert_items(&[201; 3]);
    assert_eq!(rig.node.count("t"), 3);
    assert!(reply.item_ids().iter().all(|id| rig.node.document("t", id).is_some()));
    assert_eq!(rig.proxy.metric(REMEMBERED).await, 0.0);
}

#[tokio::test]
async fn the_unsent_actions_of_a_client_that_left_are_withdrawn() {
    let rig = Rig::with(ONE_SLOT).await;
    let ahead = rig.stall(Fault::HoldReply, &documents("ahead", 1)).await;
    let leaving = rig.submit(&documents("withdrawn", 1)).await;
    let behind = rig.submit(&documents("behind", 1)).await;
    rig.leave(leaving).await;
    rig.node.release();

    ahead.reply().await.assert_items(&[201]);
    behind.reply().await.assert_items(&[201]);
    assert_eq!(rig.batches_with(&["withdrawn"]), 0);
}

#[tokio::test]
async fn nothing_is_retried_for_a_client_that_left() {
    let rig = Rig::start().await;
    let rejected_late = Fault::All(vec![rejection(), Fault::HoldReply]);
    let pending = rig.stall(rejected_late, &documents("a", 1)).await;
    rig.leave(pending).await;
    rig.node.release();

    // A lane lives as long as any request that could be retried in it.
    rig.proxy.until_metric("bulkweir_lanes", |lanes| lanes == 0.0).await;
    assert_eq!((rig.batches().len(), rig.node.count("t")), (1, 0));
}

#[tokio::test]
async fn a_resend_to_one_index_does_not_wait_for_that_to_another() {
    let rig = Rig::start().await;
    let to = |index| [json!({"index": {"_index": index}}), json!({})];
    abandon(&rig, &bulk([to("stalled"), to("t")].concat())).await;
    let stalled = rig.stall(Fault::HoldWrite, &bulk(to("stalled"))).await;

    rig.send(&bulk(to("t"))).await.assert_items(&[201]);
    assert!(!stalled.is_answered());
    rig.node.release();
    stalled.reply().await.assert_items(&[201]);
    assert_eq!((rig.node.count("t"), rig.node.count("stalled")), (1, 1));
}

#[tokio::test]
async fn a_resend_may_regroup_its_actions() {
    let rig = Rig::start().await;
    let numbered = |numbers: &[u32]| {
        bulk(numbers.iter().flat_map(|n| [json!({"index": {}}), json!({"n": n})]))
    };
    abandon(&rig, &numbered(&[1, 2, 3])).await;
    rig.send(&numbered(&[3, 4])).await.assert_items(&[201; 2]);
    rig.send(&numbered(&[2, 1]).gzipped()).await.assert_items(&[201; 2]);
    assert_eq!((rig.node.count("t"), rig.proxy.metric(BORROWED).await), (4, 3.0));
}

#[tokio::test]
async fn identical_documents_that_are_sent_on_purpose_stay_distinct() {
    let rig = Rig::start().await;
    let twins = bulk([json!({"index": {}}), json!({}), json!({"index": {}}), json!({})]);
    abandon(&rig, &twins).await;
    for stored in [2, 4] {
        rig.send(&twins).await.assert_items(&[201; 2]);
        assert_eq!(rig.node.count("t"), stored);
    }
}

#[tokio::test]
async fn ids_are_lent_only_to_the_same_client_and_user_whatever_the_password_and_other_headers() {
    let rig = Rig::start().await;
    let request = |client, login: &str, trip: usize| {
        let authorization = format!("Basic {}", STANDARD.encode(login));
        let request = documents("a", 1).header("X-Bulkweir-Client", client);
        request.header("Authorization", &authorization).header("X-Trip", &trip.to_string())
    };
    abandon(&rig, &request("a", "u:old", 0)).await;
    for (client, login, stored) in [("b", "u:old", 2), ("a", "v:old", 3), ("a", "u:new", 3)] {
        rig.send(&request(client, login, stored as usize)).await.assert_items(&[201]);
        assert_eq!(rig.node.count("t"), stored, "{client} {login}");
    }
}

#[tokio::test]
async fn a_resend_after_an_unknown_answer_borrows_its_ids() {
    let rig = Rig::with(HOLDS).await;
    // So that the short hold need not cover a look-up.
    assert!(rig.gives_ids(&documents("first", 1)).await);
    rig.node.set_fault_hook(|_| Some(Fault::Close));
    let request = documents("a", 2).agent("hasty");
    rig.send(&request).await.items().iter().for_each(assert_unknown);

    rig.node.clear_faults();
    rig.send(&request).await.assert_items(&[201; 2]);
    assert_eq!(rig.node.count("t"), 3);
}

#[tokio::test]
async fn deleting_an_index_ends_its_loans_by_whatever_name_it_was_written() {
    for written_as in ["/t/_bulk", "/alias/_bulk"] {
        let rig = Rig::start().await;
        let create = || rig.put("/t", json!({"aliases": {"alias": {}}}));
        let delete = async |path| rig.send(&Request::new("DELETE", path)).await.status;
        create();
        rig.put("/other", json!({}));
        let request = documents("a", 2).at(written_as);
        abandon(&rig, &request).await;

        assert_eq!((delete("/other").await, delete("/t,absent").await), (200, 404));
        assert_eq!(rig.proxy.metric(REMEMBERED).await, 2.0);
        assert_eq!(delete("/t").await, 200);
        assert_eq!(rig.proxy.metric(REMEMBERED).await, 0.0, "{written_as}");

        create();
        rig.send(&request).await.assert_items(&[201; 2]);
        assert_eq!((rig.node.count("t"), rig.proxy.metric(BORROWED).await), (2, 0.0));
    }
}
