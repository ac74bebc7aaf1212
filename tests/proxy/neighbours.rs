//! One client's trouble stays its own.

use std::time::{Duration, Instant};

use bulkweir_loadtest::message;
use bulkweir_loadtest::node::{Fault, IndexState, Keep, Settings};
use serde_json::json;

use crate::bodies::{MIB, bulk, documents, index, sized};
use crate::rig::{HOLDS, RETRIED, Rig, elasticsearch};
use crate::support::{Connection, eventually};

#[tokio::test]
async fn a_request_held_for_a_blocked_index_lets_go_of_its_stored_documents() {
    let rig = Rig::with(HOLDS).await;
    rig.node.set_index_state("full", IndexState::Blocked);
    let blocked = [json!({"index": {"_index": "full", "_id": "1"}}), json!({})];
    let held = rig.submit(&bulk([blocked, index("1", json!({"v": 1}))].concat())).await;
    rig.proxy.until_metric(RETRIED, |retried| retried > 0.0).await;

    rig.send(&bulk(index("1", json!({"v": 2})))).await.assert_items(&[200]);
    rig.node.set_index_state("full", IndexState::Healthy);
    held.reply().await.assert_items(&[201, 201]);
    assert_eq!(rig.node.document("t", "1").unwrap().json()["v"], 2);
}

#[tokio::test]
async fn an_error_that_quotes_a_refusal_of_ids_does_not_switch_them_off() {
    let rig = Rig::start().await;
    let quoting =
        Fault::items([0], 400, "mapper_parsing_exception", "'_id must be unset or set to'");
    rig.node.push_fault(quoting.clone());
    rig.node.push_fault(quoting);
    rig.send(&documents("a", 1)).await.assert_items(&[400]);
    assert!(rig.gives_ids(&documents("b", 1)).await);
}

#[tokio::test]
async fn a_gateways_quota_for_one_key_leaves_the_limit_to_the_others() {
    // A 429 is put down to a quota for 1 s after another key's success. A slower run shows nothing.
    eventually("a run fits into that second", async || {
        let rig = Rig::with(HOLDS).await;
        rig.node.set_fault_hook(|view| {
            let is_over = view.request.header("authorization").is_some();
            is_over.then(|| Fault::Refuse(message::Reply::new(429, "quota exceeded")))
        });
        let began = Instant::now();
        rig.send(&documents("a", 1)).await.assert_items(&[201]);
        let _held = rig.submit(&documents("b", 1).header("Authorization", "ApiKey over")).await;
        rig.proxy.until_metric(RETRIED, |retried| retried > 0.0).await;
        let limit = rig.proxy.metric("bulkweir_limit").await;
        (began.elapsed() < Duration::from_secs(1)).then(|| assert_eq!(limit, 2.0)).is_some()
    })
    .await;
}

#[tokio::test]
async fn a_paused_upload_does_not_hold_up_another_large_one() {
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    let rig = Rig::on(node, "memory = '64MiB'").await;
    let wire = sized([MIB; 20]).agent("slow").encode(rig.proxy.addr);
    let mut slow = Connection::open(rig.proxy.addr).await.unwrap();
    slow.write(&wire[..18 * MIB]).await.unwrap();
    rig.proxy.until_metric("bulkweir_memory_used_bytes", |used| used > (17 * MIB) as f64).await;

    rig.send(&sized([MIB; 18]).at("/other/_bulk")).await.assert_items(&[201; 18]);
    slow.write(&wire[18 * MIB..]).await.unwrap();
    slow.reply().await.unwrap().assert_items(&[201; 20]);
}

#[tokio::test]
async fn a_header_that_keeps_changing_is_named_and_its_look_ups_are_bounded() {
    // Look-ups are rationed by periods of 30 s. A slower run shows nothing.
    eventually("a run fits into one period", async || {
        let (began, rig) = (Instant::now(), Rig::start().await);
        for n in 0..400 {
            let request = documents("a", 1).header("X-Trip-Number", &n.to_string());
            rig.send(&request).await.assert_items(&[201]);
        }
        let fits = began.elapsed() < Duration::from_secs(30);
        assert_eq!(rig.proxy.status().await["splitting_headers"], json!({"x-trip-number": 399}));
        let requests = rig.node.requests();
        let look_ups = requests
            .iter()
            .filter(|it| it.path().starts_with("/_cluster/state/version") || it.path() == "/t")
            .count();
        fits.then(|| assert!((1..400).contains(&look_ups), "{look_ups}")).is_some()
    })
    .await;
}
