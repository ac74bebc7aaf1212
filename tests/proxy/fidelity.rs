//! Sources reach the cluster byte for byte, and replies have the shape that clients rely on.

use bulkweir_loadtest::node::Fault;
use serde_json::json;

use crate::bodies::{bulk, documents, increment};
use crate::rig::{ONE_SLOT, Rig, opensearch, rejected_items};
use crate::support::{Reply, Request};

#[tokio::test]
async fn numbers_survive_merging_and_a_retry_unchanged() {
    const SOURCE: &str = r#"{"a":9007199254740993, "b":1.0,"c":1e400,"d":"007"}"#;
    const ACTION: &str =
        r#"{"index":{"_id":"x","version":9223372036854775807,"version_type":"external"}}"#;
    let rig = Rig::with(ONE_SLOT).await;
    let versioned = Request::bulk("/t/_bulk", format!("{ACTION}\n{SOURCE}\n"));
    let unnamed = Request::bulk("/t/_bulk", format!("{{\"index\":{{}}}}\n{SOURCE}\n"));
    let replies = rig.together_under([rejected_items([0, 1])], [&versioned, &unnamed]).await;

    assert_eq!(rig.batches_with(&[ACTION]), 2);
    assert_eq!(replies[0].items()[0]["_version"], i64::MAX);
    for reply in replies {
        assert_eq!(rig.node.document("t", &reply.item_ids()[0]).unwrap().source, SOURCE);
    }
}

#[tokio::test]
async fn invalid_utf8_fails_its_own_item_at_the_cluster() {
    let rig = Rig::start().await;
    let action = |text: &[u8]| [b"{\"index\":{}}\n{\"a\":\"", text, b"\"}\n"].concat();
    let body = [action(b"a"), action(b"\xFF"), action(b"c")].concat();
    rig.send(&Request::bulk("/t/_bulk", body)).await.assert_items(&[201, 400, 201]);
    assert!(rig.batches()[0].body.contains(&0xFF));
}

#[tokio::test]
async fn each_action_gets_one_item_under_its_own_op() {
    let rig = Rig::start().await;
    let request = bulk([
        json!({"index": {}}),
        json!({}),
        json!({"create": {"_id": "a"}}),
        json!({}),
        json!({"update": {"_id": "a"}}),
        json!({"doc": {"n": 1}}),
        json!({"delete": {"_id": "a"}}),
    ]);
    let reply = rig.send(&request).await;

    reply.assert_items(&[201, 201, 200, 200]);
    let json = reply.json();
    assert!(json["took"].is_u64() && json["errors"] == false, "{reply:?}");
    for (at, op) in ["index", "create", "update", "delete"].into_iter().enumerate() {
        assert!(json["items"][at][op].is_object(), "{reply:?}");
    }
}

#[track_caller]
fn assert_names_product(reply: &Reply) {
    // In this case exactly: one release of es-hadoop knows no other.
    let product = ("X-Elastic-Product".into(), "Elasticsearch".into());
    assert!(reply.headers.contains(&product), "{reply:?}");
}

#[tokio::test]
async fn merged_replies_carry_the_clusters_product_header() {
    let rig = Rig::with(ONE_SLOT).await;
    let request = documents("a", 1);
    rig.together([&request; 2]).await.iter().for_each(assert_names_product);
    rig.together_under([rejected_items([0])], [&request; 2])
        .await
        .iter()
        .for_each(assert_names_product);

    let rig = Rig::on(opensearch(), "").await;
    assert_eq!(rig.send(&request).await.header("X-Elastic-Product"), None);
}

#[tokio::test]
async fn items_in_the_proxys_own_words_carry_the_product_header_too() {
    // Official clients discard a 200 that lacks it, and with it the news of an unknown outcome.
    let rig = Rig::start().await;
    rig.send(&bulk(increment())).await.assert_items(&[201]);
    rig.node.push_fault(Fault::Close);
    let reply = rig.send(&bulk(increment())).await;
    reply.assert_items(&[500]);
    assert_names_product(&reply);
}

#[tokio::test]
async fn every_label_of_ndjson_is_accepted_by_post_and_put() {
    const VENDOR: &str = "application/vnd.elasticsearch+x-ndjson; compatible-with=8";
    let rig = Rig::start().await;
    for method in ["POST", "PUT"] {
        for label in ["application/json", "application/x-ndjson; charset=UTF-8", VENDOR] {
            let request = documents("a", 2).header("Content-Type", label);
            assert!(rig.gives_ids(&Request { method: method.into(), ..request }).await, "{label}");
        }
    }
    assert_eq!(rig.node.count("t"), 12);
    assert_eq!(rig.batches().last().unwrap().header("content-type"), Some(VENDOR));
}

#[tokio::test]
async fn a_large_reply_has_a_length_and_is_no_larger_than_direct() {
    let rig = Rig::start().await;
    let request = documents("a", 2000);
    let proxied = rig.send(&request).await;
    let direct = rig.direct(&request.at("/u/_bulk")).await;

    proxied.assert_items(&[201; 2000]);
    assert_eq!(proxied.header("Content-Length"), Some(&*proxied.body.len().to_string()));
    let size = |reply: &Reply| reply.body.len() - reply.json()["took"].to_string().len();
    assert!(size(&proxied) <= size(&direct), "{proxied:?}\n{direct:?}");
}
