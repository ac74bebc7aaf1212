//! Actions on one document take effect in order, whatever is cut, delayed or retried.

use bulkweir_loadtest::node::{Fault, Settings};
use serde_json::json;

use crate::bodies::{KIB, bulk, index};
use crate::rig::{Rig, elasticsearch, rejected_items, rejection};

/// Free slots, so that only the order can hold a batch back.
const MANY_SLOTS: &str = "min_in_flight = 8";

fn version_of(rig: &Rig, id: &str) -> Option<u64> {
    rig.node.document("t", id)?.json()["v"].as_u64()
}

#[tokio::test]
async fn the_parts_of_a_split_request_land_in_order() {
    let node = Settings { max_content_length: 100 * KIB, ..elasticsearch() };
    let rig = Rig::on(node, MANY_SLOTS).await;
    let write = |v| index("x", json!({"v": v, "text": "x".repeat(60 * KIB)}));
    let pending = rig.stall(Fault::HoldWrite, &bulk([write(1), write(2)].concat())).await;
    rig.send(&bulk(index("other", json!({})))).await.assert_items(&[201]);
    rig.node.release();

    pending.reply().await.assert_items(&[201, 200]);
    assert_eq!(version_of(&rig, "x"), Some(2));
}

#[tokio::test]
async fn a_later_request_waits_for_an_earlier_one_on_its_document() {
    for delay in [Fault::HoldWrite, Fault::All(vec![rejection(), Fault::HoldReply])] {
        let rig = Rig::with(MANY_SLOTS).await;
        let first = rig.stall(delay, &bulk(index("x", json!({"v": 1})))).await;
        let second = rig.submit(&bulk(index("x", json!({"v": 2})))).await;
        rig.send(&bulk(index("other", json!({})))).await.assert_items(&[201]);
        rig.node.release();

        first.reply().await.assert_items(&[201]);
        second.reply().await.assert_items(&[200]);
        assert_eq!(version_of(&rig, "x"), Some(2));
    }
}

#[tokio::test]
async fn a_rejected_index_does_not_overtake_the_delete_after_it() {
    let rig = Rig::start().await;
    rig.node.push_fault(rejected_items([0]));
    let [action, source] = index("x", json!({"v": 1}));
    let reply = rig.send(&bulk([action, source, json!({"delete": {"_id": "x"}})])).await;

    // A 429 would make the shipper send it again, after the delete.
    reply.assert_items(&[409, 404]);
    assert_eq!(version_of(&rig, "x"), None);
}

#[tokio::test]
async fn an_update_is_retried_behind_the_rejected_index_that_it_needs() {
    let rig = Rig::start().await;
    rig.node.push_fault(rejected_items([0]));
    let update = [json!({"update": {"_id": "x"}}), json!({"doc": {"v": 2}})];
    rig.send(&bulk([index("x", json!({"v": 1})), update].concat())).await.assert_items(&[201, 200]);
    assert_eq!(version_of(&rig, "x"), Some(2));
}
