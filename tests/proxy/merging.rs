//! Which requests share a batch, and what each of their clients gets back.

use bulkweir_loadtest::node::{Fault, MAPPING_ERROR_MARK};
use serde_json::json;

use crate::bodies::{bulk, create_in, documents, index, sized, unmappable};
use crate::rig::{ONE_SLOT, RETRIED, Rig, rejected_items};
use crate::support::{Request, ndjson};

/// Sends a request of each making at the same time, and tells whether they shared a batch.
async fn share(rig: &Rig, a: impl Fn(Request) -> Request, b: impl Fn(Request) -> Request) -> bool {
    let before = rig.batches_with(&["first", "second"]);
    for reply in rig.together([&a(documents("first", 1)), &b(documents("second", 1))]).await {
        reply.assert_items(&[201]);
    }
    rig.batches_with(&["first", "second"]) > before
}

#[tokio::test]
async fn waiting_requests_share_a_batch_and_get_their_own_items_in_order() {
    let rig = Rig::with(ONE_SLOT).await;
    let tagged = [("a", 3), ("b", 1), ("c", 2)];
    let replies = rig.together(tagged.map(|(tag, count)| documents(tag, count)).each_ref()).await;

    assert_eq!(rig.batches().len(), 1);
    for ((tag, count), reply) in tagged.into_iter().zip(replies) {
        reply.assert_items(&vec![201; count]);
        for (n, id) in reply.item_ids().iter().enumerate() {
            assert_eq!(rig.node.document("t", id).unwrap().json(), json!({"tag": tag, "n": n}));
        }
    }
}

#[tokio::test]
async fn credentials_and_unknown_headers_are_never_shared() {
    let rig = Rig::with(ONE_SLOT).await;
    for name in ["Authorization", "Cookie", "es-security-runas-user", "X-Never-Heard-Of"] {
        let with = |value| move |request: Request| request.header(name, value);
        assert!(!share(&rig, with("first"), with("second")).await, "{name}");
        for (batch, text) in rig.batches().iter().zip(rig.batch_texts()) {
            assert!(batch.header(name).is_none_or(|value| text.contains(value)), "{batch:?}");
        }
        assert!(!share(&rig, with("a"), |bare| bare).await, "{name}");
        assert!(share(&rig, with("a"), with("a")).await, "{name}");
        assert_eq!(rig.batches().last().unwrap().header(name), Some("a"));
    }
}

#[tokio::test]
async fn parameters_that_the_cluster_acts_on_are_never_shared() {
    let rig = Rig::with(ONE_SLOT).await;
    rig.put("/_ingest/pipeline/p", json!({"processors": []}));
    for query in [
        "refresh=true",
        "timeout=5s",
        "wait_for_active_shards=1",
        "error_trace=true",
        "pipeline=p",
        "routing=r",
    ] {
        let with = |request: Request| request.query(query);
        assert!(!share(&rig, with, |bare| bare).await, "{query}");
        assert!(share(&rig, with, with).await, "{query}");
        let keeps_url = query.starts_with("refresh") || query.starts_with("timeout");
        let added = if keeps_url { "" } else { "&timeout=1000ms" };
        assert_eq!(rig.batches().last().unwrap().query(), format!("{query}{added}"));
    }
}

#[tokio::test]
async fn harmless_headers_are_shared_and_the_list_can_grow() {
    let rig = Rig::with(&format!("{ONE_SLOT}harmless_header = 'X-Trace'")).await;
    for name in ["User-Agent", "X-Opaque-Id", "traceparent", "X-Elastic-Client-Meta", "X-Trace"] {
        let with = |value| move |request: Request| request.header(name, value);
        assert!(share(&rig, with("mine"), with("yours")).await, "{name}");
        // It would pin one client's label on the other's writes.
        assert_ne!(rig.batches().last().unwrap().header(name), Some("mine"));
    }
}

#[tokio::test]
async fn headers_that_label_one_request_stop_neither_merging_nor_ids() {
    let rig = Rig::with(ONE_SLOT).await;
    let names = [
        "x-datadog-trace-id",
        "x-datadog-parent-id",
        "newrelic",
        "Request-Id",
        "X-Correlation-Id",
        "x-dynatrace",
        "sw8",
        "x-envoy-attempt-count",
        "x-envoy-expected-rq-timeout-ms",
        "l5d-ctx-trace",
        "x-ms-client-request-id",
        "CF-Ray",
        "amz-sdk-invocation-id",
    ];
    let labelled = |n: usize| {
        move |request| {
            names.iter().fold(request, |it: Request, name| it.header(name, &n.to_string()))
        }
    };
    assert!(share(&rig, labelled(0), labelled(1)).await);
    // More than the new credentials that one client may have looked up.
    for n in 2..300 {
        assert!(rig.gives_ids(&labelled(n)(documents("a", 1))).await, "request {n}");
    }
}

#[tokio::test]
async fn headers_of_the_same_vendors_that_can_decide_access_are_never_shared() {
    let rig = Rig::with(ONE_SLOT).await;
    for name in [
        "X-Forwarded-For",
        "X-Forwarded-Client-Cert",
        "x-envoy-external-address",
        "x-envoy-internal",
        "x-envoy-original-path",
        "x-envoy-peer-metadata-id",
        "l5d-client-id",
        "CF-Connecting-IP",
        "Cf-Access-Jwt-Assertion",
        "X-Azure-FDID",
        "X-MS-Client-Principal",
        "x-amzn-oidc-identity",
        "X-Elastic-Product-Origin",
    ] {
        let with = |value| move |request: Request| request.header(name, value);
        assert!(!share(&rig, with("first"), with("second")).await, "{name}");
        assert!(rig.batches().last().unwrap().header(name).is_some(), "{name}");
    }
}

#[tokio::test]
async fn a_request_for_an_index_that_has_not_been_served_shares_no_batch_with_other_indices() {
    let rig = Rig::with(ONE_SLOT).await;
    let in_t = create_in("t").query("index=t");
    let in_u = create_in("u").query("index=t");
    rig.together([&in_t, &in_t, &in_u, &in_u]).await;
    assert_eq!(rig.batches_with(&["\"t\"", "\"u\""]), 0);
    assert_eq!(rig.batches().len(), 2);
}

#[tokio::test]
async fn each_client_gets_its_own_errors_and_opaque_id() {
    let rig = Rig::with(ONE_SLOT).await;
    let failing = bulk(unmappable()).header("X-Opaque-Id", "a").header("X-Request-Id", "r");
    let sound = documents("sound", 1).header("X-Opaque-Id", "b");
    let replies = rig.together([&failing, &sound, &documents("sound", 1)]).await;

    assert_eq!(rig.batches_with(&[MAPPING_ERROR_MARK, "sound"]), 1);
    assert_eq!(
        replies.each_ref().map(|reply| reply.json()["errors"] == true),
        [true, false, false]
    );
    let ids = replies.each_ref().map(|reply| reply.header("X-Opaque-Id"));
    assert_eq!(ids, [Some("a"), Some("b"), None]);
    let ids = replies.each_ref().map(|reply| reply.header("X-Request-Id"));
    assert_eq!(ids, [Some("r"), None, None]);
}

#[tokio::test]
async fn each_client_gets_its_own_filter_path_and_pretty() {
    let rig = Rig::with(ONE_SLOT).await;
    let mixed = bulk([index("a", json!({})), unmappable()].concat());
    let filtered = mixed.clone().query("filter_path=items.*.error");
    let pretty = documents("b", 1).query("pretty&filter_path=errors,items.*.status");
    let requests = [&filtered, &pretty, &documents("c", 1)];
    // The filter hides successes, but the proxy has to see this rejection among them.
    let replies = rig.together_under([rejected_items([0])], requests).await;

    assert_eq!(rig.batches_with(&["\"a\"", "\"b\"", "\"c\""]), 1);
    assert!(rig.batches().iter().all(|batch| batch.query() == "timeout=1000ms"));
    assert!(rig.node.document("t", "a").is_some());
    assert_eq!(replies[0].text(), rig.direct(&filtered).await.text());
    assert_eq!(replies[1].text(), rig.direct(&pretty).await.text());
    replies[2].assert_items(&[201]);
    assert!(!replies[2].text().contains('\n'));
}

#[tokio::test]
async fn gzip_in_small_chunks_merges_with_plain_and_truncated_gzip_fails_alone() {
    let rig = Rig::with(ONE_SLOT).await;
    assert!(share(&rig, |request| request.gzipped().chunked(7), |plain| plain).await);
    let batch = rig.batches().pop().unwrap();
    assert_eq!(batch.header("content-encoding"), None);
    assert_eq!(batch.header("content-length"), Some(&*batch.body.len().to_string()));

    let neighbour = rig.stall(Fault::HoldReply, &documents("neighbour", 1)).await;
    let mut truncated = documents("cut", 100).gzipped();
    truncated.body.truncate(truncated.body.len() / 2);
    let reply = rig.send(&truncated).await;
    rig.node.release();
    assert!(reply.status >= 400, "{reply:?}");
    neighbour.reply().await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 3);
}

#[tokio::test]
async fn every_item_gets_one_result_when_a_full_batch_fails_with_500() {
    let rig = Rig::with(&format!("{ONE_SLOT}batch_size = '1KiB'")).await;
    let failure = Fault::error(500, "exception", "unexplained");
    let replies = rig.together_under([failure], [&sized([300]); 4]).await;

    assert_eq!(rig.batch_texts()[0].lines().count(), 6, "three requests fill a batch");
    replies.iter().for_each(|reply| reply.assert_items(&[201]));
    assert_eq!(rig.node.count("t"), 4);
}

#[tokio::test]
async fn counters_count_items_and_keep_retries_apart() {
    let rig = Rig::with(ONE_SLOT).await;
    let a = [index("1", json!({})), unmappable(), index("2", json!({}))];
    let a = Request::bulk("/t/_bulk", ndjson(a.concat()));
    // The batch that holds the slot deletes from it, and so counts as one action stored.
    rig.put("/t", json!({}));
    let [a, b] = rig.together_under([rejected_items([4])], [&a, &documents("b", 5)]).await;

    a.assert_items(&[201, 400, 201]);
    b.assert_items(&[201; 5]);
    for (series, count) in [
        (r#"bulkweir_actions_total{outcome="stored"}"#, 1 + 2 + 5),
        (r#"bulkweir_actions_total{outcome="refused"}"#, 1),
        ("bulkweir_actions_total", 9),
        ("bulkweir_received_actions_total", 9),
        (RETRIED, 1),
    ] {
        assert_eq!(rig.proxy.metric(series).await, f64::from(count), "{series}");
    }
}
