//! An index with a shard that has no primary.

use std::time::Duration;

use bulkweir_loadtest::node::{COUNTER_SCRIPT, Fault, ItemFault, Settings};
use serde_json::json;

use crate::bodies::{bulk, documents, increment};
use crate::rig::{HOLDS, ONE_SLOT, Pending, RETRIED, Rig, assert_unknown, elasticsearch};
use crate::support::{Request, eventually};

/// The index `t` has two shards.
async fn two_shards(toml: &str) -> Rig {
    let rig = Rig::on(Settings { default_shards: 2, ..elasticsearch() }, toml).await;
    rig.put("/t", json!({}));
    rig
}

#[tokio::test]
async fn idless_documents_go_to_the_live_shard_and_use_the_other_once_it_is_back() {
    for toml in ["", "steer = 't'"] {
        let rig = two_shards(toml).await;
        rig.node.set_primary("t", 1, false);
        for tag in ["a", "b"] {
            let reply = rig.send(&documents(tag, 40)).await;
            reply.assert_items(&[201; 40]);
            assert!(reply.item_ids().iter().all(|id| rig.node.document("t", id).is_some()));
        }
        let retried = rig.proxy.metric(RETRIED).await;
        rig.send(&documents("c", 40)).await.assert_items(&[201; 40]);
        assert_eq!(rig.proxy.metric(RETRIED).await, retried, "new ids avoid the shard");
        assert_eq!(rig.node.shard_counts("t"), [120, 0]);

        rig.node.set_primary("t", 1, true);
        eventually("the shard is used again", async || {
            rig.send(&documents("d", 10)).await.assert_items(&[201; 10]);
            rig.node.shard_counts("t")[1] > 0
        })
        .await;
    }
}

#[tokio::test]
async fn a_shard_that_died_before_the_write_was_sent_is_known_not_to_have_it() {
    let rig = two_shards("").await;
    rig.send(&documents("a", 40)).await.assert_items(&[201; 40]);
    rig.node.set_primary("t", 1, false);
    // Longer than the proxy allows for the clocks of the nodes to differ.
    tokio::time::sleep(Duration::from_millis(1500)).await;
    rig.send(&documents("b", 40)).await.assert_items(&[201; 40]);
    assert_eq!(rig.node.count("t"), 80);
}

#[tokio::test]
async fn a_write_that_the_dying_primary_may_have_stored_keeps_its_id() {
    let rig = two_shards(HOLDS).await;
    rig.send(&documents("a", 40)).await.assert_items(&[201; 40]);
    let lost = |position| ItemFault {
        position,
        status: 503,
        kind: "unavailable_shards_exception".into(),
        reason: "[t][1] primary shard is not active Timeout: [1s]".into(),
        written: true,
    };
    let lost = Fault::FailItems((0..40).map(lost).collect());
    let pending = rig.stall(Fault::All(vec![lost, Fault::HoldReply]), &documents("b", 40)).await;
    rig.node.set_primary("t", 1, false);
    rig.node.release();
    rig.node.until(|model| model.stats().bulks == 3).await.unwrap();
    rig.node.set_primary("t", 1, true);
    pending.reply().await.assert_items(&[201; 40]);
    assert_eq!(rig.node.count("t"), 80);
}

#[tokio::test]
async fn a_document_in_doubt_is_reported_so_when_the_clients_timeout_ends() {
    let rig = two_shards(HOLDS).await;
    rig.send(&documents("a", 40)).await.assert_items(&[201; 40]);
    rig.node.set_primary("t", 1, false);
    let reply = rig.send(&documents("b", 40).query("timeout=11s")).await.json();
    let items = reply["items"].as_array().unwrap().iter().map(|item| &item["index"]);
    let (stored, failed): (Vec<_>, Vec<_>) = items.partition(|item| item["status"] == 201);
    assert!(!failed.is_empty() && rig.node.count("t") == 40 + stored.len() as u64, "{reply}");
    failed.into_iter().for_each(assert_unknown);
}

#[tokio::test]
async fn writers_routed_to_the_live_shard_do_not_wait_for_the_dead_one() {
    let indexing = |routing: &str, _| bulk([json!({"index": {"routing": routing}}), json!({})]);
    let script = |routing: &str, id: usize| {
        let update = json!({"script": {"source": COUNTER_SCRIPT}, "upsert": {"n": 1}});
        bulk([json!({"update": {"_id": id.to_string(), "routing": routing}}), update])
    };
    for write in [&indexing as &dyn Fn(&str, usize) -> Request, &script] {
        let rig = two_shards(HOLDS).await;
        rig.send(&write("0", 1000)).await.assert_items(&[201]);
        let live = rig.node.documents("t")[0].shard as usize;
        let mut dead_routing = 0;
        while rig.node.shard_counts("t")[1 - live] == 0 {
            dead_routing += 1;
            rig.send(&write(&dead_routing.to_string(), 1000 + dead_routing)).await;
        }
        rig.node.set_primary("t", 1 - live, false);
        let to_dead = |id| Pending::send(&write(&dead_routing.to_string(), id), rig.proxy.addr);
        let mut stuck = vec![to_dead(0)];
        eventually("the index is seen to be in trouble", async || {
            rig.send(&write("0", 1000)).await;
            rig.proxy.status().await["troubled_targets"]["t"] == "stalled"
        })
        .await;
        for id in 1..30 {
            stuck.extend([to_dead(id), to_dead(100 + id)]);
            rig.send(&write("0", 200 + id)).await.assert_items(&[201]);
            assert!(!stuck.iter().any(Pending::is_answered));
        }
        let before = rig.node.count("t");
        rig.node.set_primary("t", 1 - live, true);
        for pending in stuck {
            pending.reply().await.assert_items(&[201]);
        }
        assert_eq!(rig.node.count("t"), before + 59);
    }
}

#[tokio::test]
async fn a_wait_that_the_proxys_timeout_cut_short_is_made_again_in_full_even_past_the_hold() {
    let rig = two_shards(HOLDS).await;
    let reason = "timed out while waiting for a dynamic mapping update";
    let slow = Fault::DelayReply(Duration::from_millis(300));
    let cut = Fault::All(vec![Fault::items([1], 500, "mapper_exception", reason), slow]);
    rig.node.push_fault(cut);
    rig.node.push_fault(Fault::items([0], 500, "mapper_exception", reason));
    rig.send(&documents("a", 2).agent("hasty").query("timeout=1m")).await.assert_items(&[201; 2]);
    let queries: Vec<_> = rig.batches().iter().map(|it| it.query().to_owned()).collect();
    assert_eq!(queries, ["timeout=1000ms", "timeout=1000ms", "timeout=1m"]);
}

#[tokio::test]
async fn a_write_that_cannot_be_repeated_shares_no_batch_on_an_index_known_to_be_red() {
    let rig = two_shards(ONE_SLOT).await;
    rig.node.set_primary("t", 1, false);
    rig.send(&documents("a", 40)).await.assert_items(&[201; 40]);
    let plug = rig.stall(Fault::HoldReply, &documents("plug", 1)).await;
    let idless = rig.submit(&documents("idless", 1)).await;
    let script = rig.submit(&bulk(increment())).await;
    rig.node.set_primary("t", 1, true);
    rig.node.release();
    for pending in [plug, idless, script] {
        pending.reply().await.assert_items(&[201]);
    }
    assert_eq!(rig.batches_with(&["idless", "counter"]), 0);
}

#[tokio::test]
async fn an_error_that_the_cluster_retries_until_its_timeout_is_not_final_under_the_short_one() {
    for kind in ["shard_not_found_exception", "index_not_found_exception"] {
        let rig = two_shards("").await;
        let late = Fault::DelayWrite(Duration::from_millis(1010));
        rig.node.push_fault(Fault::All(vec![late, Fault::items([0], 404, kind, "no such")]));
        rig.send(&documents("a", 2)).await.assert_items(&[201; 2]);
        assert_eq!(rig.node.count("t"), 2);
    }
}

#[tokio::test]
async fn a_failover_that_outlasts_the_short_timeout_and_the_hold_gets_a_full_attempt() {
    let rig = two_shards(HOLDS).await;
    let failover = Fault::items([0], 500, "node_not_connected_exception", "gone");
    rig.node.push_fault(Fault::All(vec![failover, Fault::DelayReply(Duration::from_millis(300))]));
    rig.send(&documents("a", 2).agent("hasty")).await.assert_items(&[201; 2]);
    assert_eq!(rig.batches().last().unwrap().query(), "");
}
