//! One client's bad request gets the cluster's own answer, and its neighbours never notice.

use bulkweir_loadtest::node::{Fault, Role, Settings};
use serde_json::json;

use crate::bodies::{bulk, documents, index, unmappable};
use crate::rig::{ONE_SLOT, RETRIED, Rig, elasticsearch, opensearch};
use crate::support::Request;

/// The node fails any bulk whole that holds this word, which the proxy cannot foresee.
const POISON: &str = "poison";

async fn allergic_rig() -> Rig {
    let rig = Rig::with(ONE_SLOT).await;
    rig.node.set_fault_hook(|bulk| {
        let at = String::from_utf8_lossy(&bulk.request.body).find(POISON)?;
        Some(Fault::error(400, "parse_exception", &format!("at byte {at}")))
    });
    rig
}

#[tokio::test]
async fn a_malformed_request_gets_what_it_would_get_alone() {
    let long_id = format!("{{\"index\":{{\"_id\":\"{}\"}}}}\n{{}}\n", "i".repeat(513));
    for settings in [elasticsearch(), opensearch()] {
        let rig = Rig::on(settings, ONE_SLOT).await;
        for body in [
            &long_id,
            "{\"delete\":{\"_index\":\"t\"}}\n",
            "{\"index\":{}}\n{\"no\":\"last newline\"}",
            "{\"index\":{}}\n",
            "{\"index\":{}}\n{}\n{\"index\":{\"unknown\":1}}\n{}\n",
            "{\"update\":{\"_id\":\"a\"}}\n{\"unknown\":1}\n",
            "\n",
            "",
        ] {
            let stored = rig.node.count("t");
            let (bad, good) = (Request::bulk("/t/_bulk", body), documents("good", 1));
            let [before, reply, after] = rig.together([&good, &bad, &good]).await;

            let direct = rig.direct(&bad).await;
            assert_eq!((reply.status, reply.text()), (400, direct.text()), "{bad:?}");
            before.assert_items(&[201]);
            after.assert_items(&[201]);
            assert_eq!(rig.node.count("t"), stored + 2, "{bad:?}");
        }
    }
}

#[tokio::test]
async fn a_missing_source_or_a_bom_never_shifts_the_next_clients_lines() {
    let rig = Rig::with(ONE_SLOT).await;
    for body in ["{\"index\":{}}\n{}\n{\"index\":{}}\n", "\u{feff}{\"index\":{}}\n{}\n"] {
        let odd = Request::bulk("/t/_bulk", body);
        let [reply, next] = rig.together([&odd, &documents("next", 1)]).await;

        assert_eq!(reply.item_statuses(), rig.direct(&odd).await.item_statuses());
        next.assert_items(&[201]);
        assert_eq!(rig.node.document("t", &next.item_ids()[0]).unwrap().json()["tag"], "next");
    }
}

#[tokio::test]
async fn a_poisoned_batch_is_halved_until_the_guilty_request_is_alone_and_untouched() {
    let rig = allergic_rig().await;
    let (good, bad) = (documents("good", 2), documents(POISON, 1));
    let mut requests = [&good; 16];
    requests[11] = &bad;
    let mut replies = rig.together(requests).await.to_vec();

    assert!(rig.batches_with(&[POISON, "good"]) > 1);
    assert!(rig.batches().len() < requests.len(), "each was retried alone");
    assert_eq!(replies.remove(11).text(), rig.direct(&bad).await.text());
    replies.iter().for_each(|reply| reply.assert_items(&[201; 2]));
    assert_eq!(rig.node.count("t"), 30);
}

#[tokio::test]
async fn a_client_that_keeps_sending_poison_stops_sharing() {
    let rig = allergic_rig().await;
    let (good, bad) = (documents("good", 1), documents(POISON, 1).agent("offender"));
    let shares_a_batch = async || {
        let before = rig.batches_with(&[POISON, "good"]);
        let [good, bad] = rig.together([&good, &bad]).await;
        good.assert_items(&[201]);
        assert_eq!(bad.status, 400);
        rig.batches_with(&[POISON, "good"]) > before
    };
    assert!(shares_a_batch().await);
    for _ in 0..4 {
        shares_a_batch().await;
    }
    assert!(!shares_a_batch().await);
}

#[tokio::test]
async fn a_bad_document_is_tried_once_and_delays_nothing() {
    let rig = Rig::start().await;
    let good = (0..1000).flat_map(|n| index(&n.to_string(), json!({})));
    let reply = rig.send(&bulk(unmappable().into_iter().chain(good))).await;
    reply.assert_items(&[&[400][..], &[201; 1000]].concat());
    assert_eq!(rig.batches().len(), 1);
}

#[tokio::test]
async fn a_pipeline_failure_is_not_retried_for_its_500() {
    let rig = Rig::start().await;
    rig.node.push_fault(Fault::items([0], 500, "fail_processor_exception", "no"));
    let reply = rig.send(&documents("a", 2)).await;
    reply.assert_items(&[500, 201]);
    assert_eq!(reply.items()[0]["error"]["type"], "fail_processor_exception");
    assert_eq!(rig.proxy.metric(RETRIED).await, 0.0);
}

#[tokio::test]
async fn missing_required_routing_fails_only_the_request_that_lacks_it() {
    let rig = Rig::on(opensearch(), ONE_SLOT).await;
    rig.put("/t", json!({"mappings": {"_routing": {"required": true}}}));
    let (routed, bad) = (bulk([json!({"index": {"routing": "r"}}), json!({})]), documents("a", 1));
    let [routed, reply] = rig.together([&routed, &bad]).await;

    routed.assert_items(&[201]);
    assert_eq!((reply.status, reply.text()), (500, rig.direct(&bad).await.text()));
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn wrong_credentials_get_the_clusters_challenge_and_write_nothing() {
    let rig = Rig::on(Settings { security: true, ..elasticsearch() }, ONE_SLOT).await;
    let good = documents("good", 1).header("Authorization", &Role::Logstash.authorization());
    let bad = documents("bad", 1).header("Authorization", "Basic bG9nc3Rhc2g6d3Jvbmc=");
    let [good, wrong, absent] = rig.together([&good, &bad, &documents("bad", 1)]).await;

    good.assert_items(&[201]);
    assert_eq!(wrong.text(), rig.direct(&bad).await.text());
    for reply in [wrong, absent] {
        assert_eq!(reply.status, 401);
        assert!(reply.header("WWW-Authenticate").is_some(), "{reply:?}");
    }
    assert_eq!(rig.node.count("t"), 1);
}
