//! Logs stay short under load, and nothing that the operator sees holds a secret.

use bulkweir_loadtest::node::{Fault, Node};
use serde_json::json;

use crate::bodies::{bulk, documents};
use crate::rig::{HOLDS, Rig, elasticsearch, rejected_items, rejection};
use crate::support::Connection;
use crate::support::{LogReader, Request, Serve, eventually};

async fn whole_log(mut rig: Rig) -> String {
    rig.proxy.terminate();
    rig.proxy.exited().await;
    rig.proxy.log()
}

#[tokio::test]
async fn repeated_trouble_is_summarised() {
    const ROUNDS: usize = 20;
    let rig = Rig::start().await;
    for _ in 0..ROUNDS {
        rig.node.push_fault(rejected_items(0..10));
        rig.node.push_fault(Fault::Close);
        rig.send(&documents("a", 10)).await.assert_items(&[201; 10]);
    }
    let log = whole_log(rig).await;
    assert!(log.contains("rejecting") && log.contains("no reply"), "{log}");
    assert!(log.lines().count() < ROUNDS, "{log}");
}

#[tokio::test]
async fn no_credential_or_document_is_shown_even_at_debug_level() {
    const SECRET: &str = "hunter2";
    /// `user:hunter2`, and `hunter2:`, whose name is the secret.
    const ENCODED: [&str; 2] = ["dXNlcjpodW50ZXIy", "aHVudGVyMjo="];
    let mut rig = Rig::with(&format!("log = 'debug'\n{HOLDS}")).await;
    let document = bulk([json!({"index": {}}), json!({SECRET: SECRET})]);
    let requests = [
        document.clone().header("Authorization", &format!("Basic {}", ENCODED[0])),
        document.clone().header("Authorization", &format!("ApiKey {}", ENCODED[1])),
        document.clone().header("Authorization", &format!("Bearer {SECRET}")),
        document.clone().header("Authorization", &format!("AWS4-HMAC-SHA256 {SECRET}")),
        document.clone().header("Cookie", SECRET).header("X-Api-Key", SECRET),
        document.clone().query(&format!("token={SECRET}")),
        document.clone().header("Content-Encoding", "gzip"),
        bulk([json!({SECRET: SECRET})]),
        bulk([json!({"index": {SECRET: SECRET}}), json!({})]),
        bulk([json!({"update": {"_id": SECRET}}), json!({SECRET: SECRET})]),
        Request::get(format!("/t/_search?q={SECRET}")).header("Authorization", SECRET),
    ];
    // The cluster's errors quote documents.
    let quoting = |status| Fault::error(status, "exception", SECRET);
    let item = Fault::items([0], 400, "mapper_parsing_exception", SECRET);
    for fault in [quoting(400), quoting(500), item, rejection(), Fault::Close] {
        for request in &requests {
            rig.node.clear_faults();
            rig.node.push_fault(fault.clone());
            rig.send(request).await;
        }
    }
    rig.node.stop().await;
    for request in [&requests[0], &requests[5], &requests[10]] {
        rig.send(&request.clone().agent("hasty")).await;
    }

    let mut shown = Vec::new();
    for page in ["/status", "/metrics"] {
        shown.push(Request::get(page).send(rig.proxy.admin).await.text());
    }
    shown.push(whole_log(rig).await);
    assert!(shown[2].contains("DEBUG"));
    for line in shown.iter().flat_map(|text| text.lines()) {
        assert!(!ENCODED.iter().chain(&[SECRET]).any(|secret| line.contains(secret)), "{line}");
    }
}

#[tokio::test]
async fn a_log_reader_that_stalls_or_leaves_neither_stops_nor_ends_the_proxy() {
    for reader in [LogReader::Stalls, LogReader::Leaves] {
        let node = Node::start(elasticsearch()).unwrap();
        let serve = Serve::upstream(&node.url()).args(["--log", "debug"]).log_reader(reader);
        let mut proxy = serve.start().await;
        let mut connection = Connection::open(proxy.addr).await.unwrap();
        // A line for each batch is more than the pipe and the proxy's own buffer hold.
        for _ in 0..6000 {
            connection.send(&documents("a", 1)).await.unwrap().assert_items(&[201]);
        }
        proxy.terminate();
        eventually("the proxy exits", async || proxy.exit_status().is_some()).await;
        assert!(proxy.exit_status().is_some_and(|status| status.success()));
    }
}
