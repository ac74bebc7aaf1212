//! A full spool and a failing disk push back, and space comes back.

use bulkweir_loadtest::node::{IndexState, Keep, MAPPING_ERROR_MARK, Settings};
use serde_json::json;

use super::{ALWAYS, DEPTH, Spooling, is_spooled};
use crate::bodies::{KIB, MIB, bulk, documents, sized};
use crate::resident::assert_peak_resident;
use crate::rig::{Pending, elasticsearch};
use crate::support::eventually;

#[tokio::test]
async fn a_full_spool_holds_its_writers_and_lets_other_indices_through() {
    let rig = Spooling::with("spool = '*'\nspool_size = '1MiB'").await;
    rig.put("/t", json!({}));
    rig.node.set_index_state("t", IndexState::Blocked);
    let request = sized([100 * KIB]);
    for _ in 0..10 {
        rig.spool(&request).await;
    }
    let reply = rig.send(&request.clone().agent("hasty")).await;
    assert!(reply.status == 429 && reply.text().contains("`spool_size`"), "{reply:?}");
    let status = rig.proxy.status().await;
    assert!(status["diagnosis"]["text"].to_string().contains("`spool_size`"), "{status}");
    let other = rig.send(&request.clone().at("/other/_bulk")).await;
    assert!(!is_spooled(&other) && rig.node.count("other") == 1, "{other:?}");

    let held = Pending::send(&request, rig.proxy.addr);
    rig.node.set_index_state("t", IndexState::Healthy);
    held.reply().await.assert_items(&[201]);
    eventually("its files are gone", async || rig.files("spool").is_empty()).await;
    assert_eq!((rig.node.count("t"), rig.proxy.metric("bulkweir_spool_bytes").await), (11, 0.0));
}

#[tokio::test]
async fn a_disk_that_refuses_a_write_loses_nothing_and_a_resend_makes_no_copy() {
    let mut rig = Spooling::with(ALWAYS).await;
    rig.rig.proxy.kill();
    // In blocks of 512 or 1,024 bytes, depending on the shell.
    rig.rig.proxy = rig.serve().under_shell("ulimit -f 64; exec \"$@\"").start().await;
    rig.begin_outage();
    rig.spool(&documents("a", 2)).await;
    // Its part for the other index fits, and is delivered.
    let mut large = sized([100 * KIB]).agent("hasty");
    large.body.extend(b"{\"index\":{\"_index\":\"other\"}}\n{}\n");
    let reply = rig.send(&large).await;
    assert!(reply.status == 429 && reply.text().contains("cannot use its disk"), "{reply:?}");
    assert_eq!(rig.proxy.metric("bulkweir_spool_disk_failing").await, 1.0);
    rig.spool(&documents("b", 2)).await;

    rig.crash().await;
    rig.spool(&large).await;
    rig.node.clear_faults();
    rig.until_delivered().await;
    assert_eq!((rig.node.count("t"), rig.node.count("other")), (5, 1));
}

#[tokio::test]
async fn a_spool_far_larger_than_the_memory_is_delivered_within_it() {
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    let mut rig = Spooling::on(node, "spool = '*'\nmemory = '16MiB'").await;
    rig.begin_outage();
    for n in 0..120 {
        rig.spool(&sized([10 * KIB; 100]).at(&format!("/t{}/_bulk", n % 12))).await;
    }
    assert_peak_resident(&rig.proxy, (16 + 15 + 10) * MIB);
    rig.crash().await;
    assert_eq!(rig.proxy.metric(DEPTH).await, 12_000.0);
    rig.node.clear_faults();
    rig.until_delivered().await;
    assert!((0..12).all(|n| rig.node.count(&format!("t{n}")) == 1000));
    assert_peak_resident(&rig.proxy, (16 + 15 + 10) * MIB);
}

#[tokio::test]
async fn space_comes_back_as_far_as_the_dead_letters_have_room() {
    let mut rig = Spooling::with("spool = '*'\nspool_size = '2MiB'").await;
    rig.begin_outage();
    let refused = bulk([json!({"index": {}}), json!({MAPPING_ERROR_MARK: "x".repeat(50 * KIB)})]);
    for _ in 0..30 {
        rig.spool(&refused).await;
    }
    rig.rig.proxy.kill();
    rig.node.clear_faults();
    // One round has them all, and their file can hold a part of them.
    rig.rig.proxy = rig.serve().under_shell("ulimit -f 1024; exec \"$@\"").start().await;
    rig.until_status("the disk fails", |it| it["spool"]["queues"][0]["waits"]["for"] == "disk")
        .await;
    let (letters, left) = (rig.letters(&[]).await.len(), rig.proxy.metric(DEPTH).await as usize);
    assert!(letters > 0 && letters + left == 30, "{letters} letters, and {left} left");

    rig.crash().await;
    rig.until_delivered().await;
    assert_eq!(rig.letters(&[]).await.len(), 30);
}
