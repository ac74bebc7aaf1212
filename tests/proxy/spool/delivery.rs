//! The spool is delivered through the engine: merged, steered, capped and in order.

use std::time::{Duration, Instant};

use bulkweir_loadtest::node::{Fault, IndexState, Settings};
use serde_json::json;

use super::{ALWAYS, DEPTH, Spooling, is_spooled};
use crate::bodies::{bulk, create_in, documents, increment, index};
use crate::rig::{Pending, elasticsearch, rejected_items};
use crate::support::{Request, eventually};

#[tokio::test]
async fn one_sequential_writer_is_merged_and_steered() {
    let node = Settings { default_shards: 6, ..elasticsearch() };
    let rig = Spooling::on(node, "spool = '*'\nsteer = 't'").await;
    rig.put("/t", json!({}));
    rig.node.set_index_state("t", IndexState::Stalled);
    for n in 0..100 {
        rig.spool(&documents(&n.to_string(), 5)).await;
    }
    rig.node.set_index_state("t", IndexState::Healthy);
    rig.until_delivered().await;
    assert_eq!(rig.node.count("t"), 500);
    assert!(rig.batches().len() < 20, "{} batches", rig.batches().len());
    // A run of requests shares its shard.
    let shard_of = |tag: &str| {
        let documents = rig.node.documents("t").into_iter();
        let own = documents.filter(|it| String::from_utf8_lossy(&it.source).contains(tag));
        own.map(|it| it.shard).collect::<std::collections::BTreeSet<_>>()
    };
    let shards: Vec<_> = (0..100).map(|n| shard_of(&format!("\"{n}\""))).collect();
    assert!(
        shards.iter().all(|it| it.len() == 1) && shards.chunk_by(|a, b| a == b).count() < 30,
        "{shards:?}"
    );
}

#[tokio::test]
async fn a_rejected_action_is_not_undone_or_outrun_by_later_ones_on_its_document() {
    let rig = Spooling::with(ALWAYS).await;
    let merge =
        |key: &str| [json!({"update": {"_id": "d"}}), json!({"doc": {key: 1, "last": key}})];
    rig.spool(&bulk(index("d", json!({})))).await;
    rig.until_delivered().await;
    for fault in [rejected_items([0]), rejected_items([1]), Fault::Close] {
        let mut fault = Some(fault);
        rig.node.set_fault_hook(move |view| fault.take_if(|_| view.actions.len() == 3));
        rig.spool(&bulk([index("d", json!({"a": 1})), merge("b"), merge("c")].concat())).await;
        rig.until_delivered().await;
        assert_eq!(rig.source_of("d"), Some(json!({"a": 1, "b": 1, "c": 1, "last": "c"})));
    }
    assert_eq!(rig.letters(&[]).await.len(), 0);
}

#[tokio::test]
async fn a_script_waits_for_the_spooled_writes_to_its_document_and_for_no_others() {
    let mut rig = Spooling::with(ALWAYS).await;
    let reject_spooled = || {
        |view: &bulkweir_loadtest::node::BulkView| {
            String::from_utf8_lossy(&view.request.body).contains("41").then_some(Fault::error(
                503,
                "cluster_block_exception",
                "no master",
            ))
        }
    };
    rig.node.set_fault_hook(reject_spooled());
    rig.spool(&bulk(index("counter", json!({"n": 41})))).await;
    let own_create = bulk([json!({"create": {"_id": "other"}}), json!({})]);
    rig.send(&own_create).await.assert_items(&[201]);
    for request in [bulk(increment()), documents("a", 1).query("refresh=true")] {
        let reply = rig.send(&request.agent("hasty")).await;
        assert!(reply.status == 429 && reply.text().contains("spooled writes"), "{reply:?}");
    }

    // A new process does not know which documents its spool has.
    rig.crash().await;
    assert_eq!(rig.send(&bulk(increment()).agent("hasty")).await.status, 429);
    let script = Pending::send(&bulk(increment()), rig.proxy.addr);
    rig.node.clear_faults();
    let reply = script.reply().await;
    assert!(!is_spooled(&reply) && reply.item_statuses() == [200], "{reply:?}");
    // Nor is the spooled write delivered again over the script's.
    rig.crash().await;
    rig.until_delivered().await;
    assert_eq!(rig.source_of("counter"), Some(json!({"n": 42})));
}

#[tokio::test]
async fn a_blocked_index_holds_up_no_other() {
    let rig = Spooling::with(ALWAYS).await;
    rig.put("/t", json!({}));
    rig.node.set_index_state("t", IndexState::Blocked);
    let both =
        bulk([index("1", json!({})), [json!({"index": {"_index": "other"}}), json!({})]].concat());
    for count in 1..=3 {
        rig.spool(&both).await;
        eventually("the other index has its document", async || rig.node.count("other") == count)
            .await;
    }
    rig.until_status("the backlog is named", |status| {
        let text = status["diagnosis"]["text"].to_string();
        text.contains("3 actions are in the spool") && status["spool"]["queues"][0]["index"] == "t"
    })
    .await;
    assert!(rig.proxy.metric("bulkweir_spool_oldest_seconds").await >= 5.0);
    rig.node.set_index_state("t", IndexState::Healthy);
    rig.until_delivered().await;
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn a_cap_slows_the_delivery_and_not_the_client() {
    let rig = Spooling::with("spool = 't'\n[[share]]\nclient = 'crawler'\nrate = 100").await;
    let began = Instant::now();
    for n in 0..20 {
        rig.spool(&documents(&n.to_string(), 10).header("X-Bulkweir-Client", "crawler")).await;
    }
    rig.send(&create_in("other")).await.assert_items(&[201]);
    rig.until_delivered().await;
    assert!(began.elapsed() >= Duration::from_millis(1500) && rig.node.count("t") == 200);
    assert!(rig.batch_texts().iter().all(|batch| batch.lines().count() <= 2 * 25));
}

#[tokio::test]
async fn a_request_that_the_cluster_refuses_whole_costs_no_other() {
    let rig = Spooling::with(ALWAYS).await;
    rig.begin_outage();
    for tag in ["a", "b", "unparsable", "c", "crashing", "d"] {
        rig.spool(&documents(tag, 2)).await;
    }
    rig.node.set_fault_hook(|view| match String::from_utf8_lossy(&view.request.body) {
        body if body.contains("unparsable") => Some(Fault::error(400, "parse_exception", "bad")),
        body if body.contains("crashing") => {
            Some(Fault::error(500, "null_pointer_exception", "bug"))
        }
        _ => None,
    });
    rig.until_delivered().await;
    let tags: Vec<_> =
        rig.letters(&[]).await.iter().map(|it| it["source"]["tag"].clone()).collect();
    assert_eq!(tags, ["unparsable", "unparsable", "crashing", "crashing"]);
    assert_eq!(rig.node.count("t"), 8);
}

#[tokio::test]
async fn sigterm_delivers_what_it_can_and_says_what_is_left() {
    let mut rig = Spooling::with("spool = '*'\nspool_drain = '1s'").await;
    rig.begin_outage();
    rig.spool(&documents("a", 3)).await;
    rig.proxy.terminate();
    assert_eq!(rig.rig.proxy.exited().await.code(), Some(3));
    assert!(
        rig.proxy.log().contains("actions are left in the spool")
            && rig.proxy.log().contains("actions=3")
    );

    // What was acknowledged is delivered even if the setting is gone.
    rig.toml = "spool_drain = '10m'".into();
    rig.crash().await;
    assert_eq!(rig.proxy.metric(DEPTH).await, 3.0);
    rig.proxy.terminate();
    rig.proxy.until_logged("drained").await;
    assert_eq!(Request::get("/status").send(rig.proxy.admin).await.json()["spool"]["actions"], 3);
    rig.node.clear_faults();
    assert!(rig.rig.proxy.exited().await.success());
    assert!(rig.proxy.log().contains("the spool is empty"));
    assert_eq!((rig.node.count("t"), rig.files("spool")), (3, Vec::new()));
}

#[tokio::test]
async fn a_refresh_a_deletion_and_a_read_wait_for_what_they_concern() {
    let rig = Spooling::with(ALWAYS).await;
    rig.put("/t", json!({}));
    rig.put("/other", json!({}));
    rig.begin_outage();
    rig.spool(&bulk(index("a b", json!({})))).await;
    for (method, path, waits) in [
        ("POST", "/t/_refresh", true),
        ("POST", "/_refresh", true),
        ("DELETE", "/t*", true),
        ("POST", "/t/_delete_by_query", true),
        ("GET", "/t/_doc/a%20b", true),
        ("GET", "/t/_doc/another", false),
        ("POST", "/other/_refresh", false),
        ("GET", "/t/_count", false),
    ] {
        let reply = rig.send(&Request::new(method, path).agent("hasty")).await;
        assert_eq!(reply.status == 429, waits, "{path}: {reply:?}");
    }
    let read = Pending::send(&Request::get("/t/_doc/a%20b"), rig.proxy.addr);
    rig.node.clear_faults();
    assert_eq!(read.reply().await.json()["found"], true);
}

#[tokio::test]
async fn an_action_that_has_to_wait_lets_later_ones_on_other_documents_pass() {
    let rig = Spooling::with(ALWAYS).await;
    rig.node.set_fault_hook(|view| {
        let lines = view.request.body.split(|byte| *byte == b'\n').step_by(2);
        let stuck = lines.enumerate().filter(|(_, line)| line.ends_with(b"stuck\"}}"));
        Some(rejected_items(stuck.map(|(position, _)| position)))
    });
    rig.spool(&bulk(index("stuck", json!({})))).await;
    rig.until_status("its round has failed", |it| it["spool"]["queues"][0]["waits"].is_object())
        .await;
    rig.spool(&documents("a", 2)).await;
    eventually("the others are stored", async || rig.node.count("t") == 2).await;
    rig.node.clear_faults();
    rig.until_delivered().await;
    assert_eq!(rig.node.count("t"), 3);
}
