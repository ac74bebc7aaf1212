//! What the cluster takes or sends is not stopped by a limit of the proxy's.

use std::time::Duration;

use bulkweir_loadtest::message;
use bulkweir_loadtest::node::{Fault, Node};
use serde_json::json;

use crate::bodies::{KIB, bulk, documents, increment, sized};
use crate::rig::{Rig, elasticsearch};
use crate::support::{Connection, Gateway, Proxy, Request, Serve};

#[tokio::test]
async fn errors_that_outgrow_the_memory_budget_keep_their_status_and_type() {
    const DOCUMENTS: usize = 12_000;
    let rig = Rig::with("memory = '16MiB'").await;
    let reason = "v".repeat(2 * KIB);
    rig.node.push_fault(Fault::items(0..DOCUMENTS, 400, "mapper_parsing_exception", &reason));
    let reply = rig.send(&documents("a", DOCUMENTS)).await;

    reply.assert_items(&vec![400; DOCUMENTS]);
    let errors: Vec<_> = reply.items().into_iter().map(|item| item["error"].clone()).collect();
    assert!(errors.iter().all(|error| error["type"] == "mapper_parsing_exception"));
    let length = |position: usize| errors[position]["reason"].as_str().unwrap().len();
    assert_eq!((length(0), length(DOCUMENTS - 1)), (reason.len(), 96));
    assert_eq!(rig.batches().len(), 1);
}

#[tokio::test]
async fn a_reply_that_cannot_be_held_is_unknown_at_once_and_names_the_setting() {
    let rig = Rig::with("memory = '16MiB'").await;
    rig.node.push_fault(Fault::Replace(message::Reply::new(200, vec![b' '; 40 * KIB * KIB])));
    let reply = rig.send(&documents("a", 1)).await;
    crate::rig::assert_unknown(&reply.items()[0]);
    assert!(reply.text().contains("`memory`"), "{reply:?}");
    assert_eq!(rig.batches().len(), 1);
}

#[tokio::test]
async fn what_fits_a_gateway_only_compressed_gets_through() {
    let node = Node::start(elasticsearch()).unwrap();
    let gateway = Gateway::start(&node.url());
    gateway.limit_bodies(10 * KIB);
    let proxy = Proxy::start(&gateway.url()).await;
    let large = json!({"text": "x".repeat(100 * KIB)});
    let mut not_understood = sized([100 * KIB]);
    not_understood.body.splice(..0, *b"/* a comment */");
    for (request, documents) in [
        (sized([100 * KIB]), 1),
        (sized([4 * KIB, 50 * KIB, 4 * KIB]), 3),
        (Request::new("POST", "/t/_doc").json(&large), 1),
        (
            Request::new("POST", "/t/_update/u")
                .json(&json!({"doc": large, "doc_as_upsert": true})),
            1,
        ),
        (not_understood, 1),
    ] {
        let (before, request) = (node.count("t"), request.gzipped());
        let reply = request.send(proxy.addr).await;
        assert_eq!(node.count("t") - before, documents, "{reply:?}");
    }
}

#[tokio::test]
async fn a_timeout_in_the_url_is_awaited_on_top_of_the_attempts_own() {
    let rig = Rig::with("attempt_timeout = '100ms'").await;
    for request in [
        bulk(increment()).query("timeout=10m"),
        bulk(increment()).query("format=json&timeout=9223372036854775807d"),
    ] {
        rig.node.push_fault(Fault::DelayReply(Duration::from_millis(500)));
        assert_eq!(rig.send(&request).await.json()["errors"], false);
    }
}

#[tokio::test]
async fn long_heads_and_many_headers_pass_both_ways() {
    let rig = Rig::start().await;
    let token =
        documents("a", 1).header("Authorization", &format!("Bearer {}", "t".repeat(40 * KIB)));
    let url = documents("a", 1).query(&format!("routing={}", "r".repeat(40 * KIB)));
    let harmless = (0..500).map(|n| ("Baggage".to_owned(), n.to_string()));
    let mut many = documents("a", 1);
    many.headers.extend(harmless);
    for request in [token, url, many] {
        rig.send(&request).await.assert_items(&[201]);
    }

    let mut warned = message::Reply::new(400, "{}");
    (0..500).for_each(|n| _ = warned.headers.append("warning", n.into()));
    rig.node.push_fault(Fault::Refuse(warned));
    let reply = rig.send(&documents("a", 1)).await;
    assert_eq!(
        reply.headers.iter().filter(|(name, _)| name.eq_ignore_ascii_case("warning")).count(),
        500
    );
}

#[tokio::test]
async fn a_head_over_the_setting_gets_431() {
    let rig = Rig::with("max_header_size = '8KiB'").await;
    let request = documents("a", 1).header("Authorization", &"t".repeat(40 * KIB));
    assert_eq!(rig.send(&request).await.status, 431);
}

#[tokio::test]
async fn idle_connections_take_no_files_from_calls_or_health_checks() {
    let node = Node::start(elasticsearch()).unwrap();
    let proxy =
        Serve::upstream(&node.url()).under_shell(r#"ulimit -n 128 && exec "$@""#).start().await;
    let (mut connected, mut idle) = (Vec::new(), Vec::new());
    for _ in 0..10 {
        let mut connection = Connection::open(proxy.addr).await.unwrap();
        connection.send(&Request::get("/")).await.unwrap();
        connected.push(connection);
    }
    for port in [proxy.addr, proxy.admin].repeat(150) {
        idle.push(Connection::open(port).await.unwrap());
    }
    assert_eq!(Request::get("/healthz").send(proxy.admin).await.status, 200);

    // Each waits for its refresh at once, on a connection to the node of its own.
    node.set_fault_hook(|_| Some(Fault::HoldReply));
    let request = documents("a", 1).query("refresh=wait_for").encode(proxy.addr);
    for connection in &mut connected {
        connection.write(&request).await.unwrap();
    }
    node.until(|model| model.stats().held == 10).await.unwrap();
    assert_eq!(Request::get("/healthz").send(proxy.admin).await.status, 200);
    node.release();
    for connection in &mut connected {
        connection.reply().await.unwrap().assert_items(&[201]);
    }
}
