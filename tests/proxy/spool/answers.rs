//! What is spooled, and what its client is told.

use bulkweir_loadtest::node::IndexState;
use serde_json::json;

use super::{ALWAYS, DEPTH, Spooling, is_spooled, serve};
use crate::bodies::{bulk, create_in, documents, increment, index};
use crate::support::{PATIENCE, Request, Serve};

#[tokio::test]
async fn a_bulk_is_answered_in_an_outage_with_the_ids_that_its_documents_get() {
    let rig = Spooling::with(ALWAYS).await;
    rig.begin_outage();
    let others = [
        json!({"index": {"_id": "a \"b\""}}),
        json!({"n": 1}),
        json!({"update": {"_id": "a \"b\""}}),
        json!({"doc": {"m": 2}}),
        json!({"delete": {"_id": "absent"}}),
    ];
    let named = rig.spool(&bulk(others)).await;
    named.assert_items(&[201, 200, 200]);
    assert_eq!(named.item_ids(), ["a \"b\"", "a \"b\"", "absent"]);
    assert!(named.text().starts_with(r#"{"took":0,"errors":false,"items":[{"#), "{named:?}");
    assert_eq!(named.header("X-Elastic-Product"), Some("Elasticsearch"));
    let ids = rig.spool(&documents("a", 3).gzipped()).await.item_ids();
    assert_eq!((rig.proxy.metric(DEPTH).await, rig.node.count("t")), (6.0, 0));

    rig.node.clear_faults();
    rig.until_delivered().await;
    assert_eq!(rig.source_of("a \"b\""), Some(json!({"n": 1, "m": 2})));
    for (n, id) in ids.iter().enumerate() {
        assert_eq!(rig.source_of(id), Some(json!({"tag": "a", "n": n})));
    }
    assert_eq!((rig.node.count("t"), rig.letters(&[]).await.len()), (4, 0));
    assert_eq!(rig.proxy.metric(r#"bulkweir_actions_total{outcome="spooled"}"#).await, 6.0);
}

#[tokio::test]
async fn single_documents_are_spooled_like_bulks() {
    let rig = Spooling::with(ALWAYS).await;
    rig.begin_outage();
    let created = rig.spool(&Request::new("POST", "/t/_doc").json(&json!({"n": 1}))).await;
    let id = created.json()["_id"].as_str().unwrap().to_owned();
    assert_eq!((created.status, &created.json()["result"]), (201, &json!("created")));
    assert_eq!(created.header("Location"), Some(&*format!("/t/_doc/{id}")));
    assert!(created.header("Content-Type").unwrap().contains("json"));
    rig.spool(&Request::new("PUT", "/t/_doc/kept").json(&json!({})).body("{\r\n  \"n\": 2\r\n}\n"))
        .await;
    // Its client knows the id before the cluster does.
    assert_eq!(rig.spool(&Request::new("DELETE", format!("/t/_doc/{id}"))).await.status, 200);

    rig.node.clear_faults();
    rig.until_delivered().await;
    assert_eq!((rig.source_of("kept"), rig.node.count("t")), (Some(json!({"n": 2})), 1));
}

#[tokio::test]
async fn what_depends_on_the_cluster_gets_its_true_answer() {
    let rig = Spooling::with("spool = 't'").await;
    let versioned = json!({"index": {"_id": "v", "version": 5, "version_type": "external"}});
    for request in [
        bulk(increment()),
        bulk([json!({"create": {"_id": "own"}}), json!({})]),
        bulk([versioned, json!({})]),
        documents("a", 1).query("refresh=true"),
        documents("a", 1).query("refresh=wait_for"),
        documents("a", 1).header("X-Tenant", "one"),
        bulk([index("1", json!({})), [json!({"index": {"_index": "other"}}), json!({})]].concat()),
        documents("a", 1).header("Via", &"x".repeat(5000)),
        create_in("other"),
    ] {
        let before = rig.node.count("t") + rig.node.count("other");
        let reply = rig.send(&request).await;
        assert!(
            !is_spooled(&reply) && reply.json()["errors"] == false,
            "{request:?}\ngave {reply:?}"
        );
        assert!(rig.node.count("t") + rig.node.count("other") > before, "{request:?}");
    }
    rig.proxy.until_logged("x-tenant").await;
    rig.spool(&create_in("t").header("X-Forwarded-For", "192.0.2.1")).await;
}

#[tokio::test]
async fn a_rule_wins_over_the_flag_and_without_either_nothing_is_written() {
    let rig = Spooling::with("spool = '*'\n[[index]]\npattern = 't'\nspool = 'never'").await;
    assert!(!is_spooled(&rig.send(&documents("a", 1)).await));
    assert!(rig.files("spool").is_empty() && rig.files("dead-letters").is_empty());
    rig.spool(&create_in("other")).await;

    let (code, output) = Serve::check().args(["--spool", "t"]).output().await;
    assert!(code == 2 && output.contains("`data_dir`"), "{output}");
    let (code, output) =
        Serve::check().args(["--data-dir", "unused"]).config("spool = 'always'").output().await;
    assert!(code == 2 && output.contains("[[index]]"), "{output}");
    let unusable = rig.directory.path().join("version/below");
    let Err((_, log)) = serve(&rig.node.url(), &unusable, ALWAYS).try_start().await else {
        panic!("it has started without a place for its spool");
    };
    assert!(log.contains("`data_dir`"), "{log}");
}

#[tokio::test]
async fn an_unprotected_target_promises_no_id_and_is_named_in_the_status() {
    let rig = Spooling::with("spool = '*'\n[[index]]\npattern = 't'\nids = 'never'").await;
    rig.node.set_index_state("t", IndexState::RefusesIds);
    assert_eq!(rig.spool(&documents("a", 2)).await.item_ids(), ["", ""]);
    let single = rig.spool(&Request::new("POST", "/t/_doc").json(&json!({}))).await;
    assert_eq!(single.header("Location"), None);
    rig.until_delivered().await;
    assert_eq!((rig.node.count("t"), rig.batches_with(&["_id"])), (3, 0));
    assert_eq!(rig.proxy.status().await["spool"]["at_least_once"], json!(["t"]));
}

#[tokio::test]
async fn a_single_update_is_spooled_unless_a_script_or_a_pipeline_would_run() {
    let rig = Spooling::with(ALWAYS).await;
    rig.put("/t", json!({}));
    rig.put("/_ingest/pipeline/p", json!({"processors": [{"set": {"field": "a", "value": 1}}]}));
    rig.put("/piped", json!({"settings": {"default_pipeline": "p"}}));
    let update = |path: &str, body| Request::new("POST", path).json(body);
    let upsert = json!({"doc": {"n": 1}, "doc_as_upsert": true});
    let reply = rig.spool(&update("/t/_update/counter?retry_on_conflict=3", &upsert)).await;
    assert_eq!((reply.status, &reply.json()["_id"]), (200, &json!("counter")));

    let [_, script] = increment();
    for (request, path) in [
        (update("/t/_update/counter", &script), "/t/_update/counter"),
        (update("/piped/_update/1", &upsert), "/piped/_update/1"),
    ] {
        let reply = rig.send(&request).await;
        assert!(!is_spooled(&reply) && reply.status < 300, "{reply:?}");
        assert!(
            rig.node.requests().iter().any(|it| it.path() == path && it.body == request.body),
            "{path}"
        );
    }
    assert_eq!(
        (rig.source_of("counter"), rig.batches_with(&["retry_on_conflict"])),
        (Some(json!({"n": 2})), 1)
    );
}

#[tokio::test]
async fn a_cluster_that_is_down_from_the_start_does_not_make_each_write_wait_for_its_look_up() {
    let directory = tempfile::tempdir().unwrap();
    // Bound and not listening, so that connections are refused and no other test gets the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let proxy =
        serve(&format!("http://{}", closed.local_addr().unwrap()), directory.path(), ALWAYS)
            .start()
            .await;
    let write_all = async {
        for _ in 0..100 {
            assert!(is_spooled(&documents("a", 1).send(proxy.addr).await));
        }
    };
    tokio::time::timeout(PATIENCE, write_all).await.unwrap();
    assert_eq!(proxy.status().await["spool"]["at_least_once"], json!([]));
}
