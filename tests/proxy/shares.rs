//! Rules that cap a client's rate, and memory that a stalled index has to leave to the others.

use bulkweir_loadtest::node::{IndexState, Keep, Settings};
use serde_json::json;

use crate::bodies::{KIB, MIB, bulk, documents, index, sized};
use crate::rig::{HOLDS, Pending, Rig, elasticsearch};
use crate::support::Request;

const CAP: &str = r#"
    [[share]]
    client = "maintenance"
    index = "t"
    rate = 1
"#;

fn by_maintenance(request: Request) -> Request {
    request.header("X-Bulkweir-Client", "maintenance")
}

#[tokio::test]
async fn a_cap_holds_only_its_own_client_and_index() {
    let rig = Rig::with(&format!("{CAP}{HOLDS}")).await;
    // This goes whole, and uses up a quarter of an hour.
    rig.send(&by_maintenance(documents("a", 900))).await.assert_items(&[201; 900]);
    let update = bulk(index("shared", json!({})));
    let held = rig.submit(&by_maintenance(update.clone())).await;

    rig.send(&update).await.assert_items(&[201]);
    rig.send(&by_maintenance(update.clone().at("/other/_bulk"))).await.assert_items(&[201]);
    let refused = rig.send(&by_maintenance(update).agent("hasty")).await;
    assert_eq!(refused.status, 429, "{refused:?}");
    assert!(refused.text().contains("`rate`"), "{refused:?}");
    assert!(!held.is_answered());
    assert_eq!(rig.node.count("t"), 901);
}

#[tokio::test]
async fn a_stalled_index_leaves_memory_for_a_large_write_to_another() {
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    let rig = Rig::on(node, &format!("memory = '32MiB'\n{HOLDS}")).await;
    rig.node.set_index_state("t", IndexState::Stalled);
    let flood: Vec<_> =
        (0..64).map(|_| Pending::send(&sized([128 * KIB; 4]), rig.proxy.addr)).collect();
    rig.proxy.until_metric("bulkweir_memory_waiters", |waiters| waiters >= 8.0).await;
    rig.proxy.until_metric("bulkweir_received_requests_total", |received| received >= 12.0).await;

    // From the same client, as when a fleet shares one user.
    let large = sized([MIB; 4]).at("/healthy/_bulk");
    rig.send(&large).await.assert_items(&[201; 4]);
    rig.send(&large.gzipped()).await.assert_items(&[201; 4]);
    assert!(!flood.iter().any(Pending::is_answered));
    rig.node.set_index_state("t", IndexState::Healthy);
    for pending in flood {
        pending.reply().await.assert_items(&[201; 4]);
    }
}
