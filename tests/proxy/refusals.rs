//! Refusals that are easy to mistake for something else.

use bulkweir_loadtest::node::Fault;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::bodies::{MIB, bulk, documents, index};
use crate::rig::{HOLDS, Rig};
use crate::support::Serve;

#[tokio::test]
async fn a_breaker_that_stays_open_does_not_cut_a_small_request_into_crumbs() {
    let rig = Rig::with(HOLDS).await;
    for _ in 0..6 {
        rig.node.push_fault(Fault::error(429, "circuit_breaking_exception", "Data too large"));
    }
    rig.send(&documents("a", 125)).await.assert_items(&[201; 125]);
    assert_eq!(rig.batches().len(), 7);
}

#[tokio::test]
async fn a_413_is_heard_from_a_node_that_hangs_up_on_the_body() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let node = tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut received = vec![0; MIB];
        let length = socket.read(&mut received).await.unwrap();
        socket.write_all(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n").await.unwrap();
        String::from_utf8_lossy(&received[..length]).into_owned()
    });
    let proxy = Serve::upstream(&url).start().await;
    let reply = bulk(index("a", json!({"text": "x".repeat(20 * MIB)}))).send(proxy.addr).await;
    reply.assert_items(&[400]);
    assert!(node.await.unwrap().ends_with("\r\n\r\n"), "the body has to wait for the go-ahead");
}

#[tokio::test]
async fn a_tls_handshake_that_hangs_has_written_nothing() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", silent.local_addr().unwrap());
    let proxy = Serve::upstream(&url).config(HOLDS).start().await;
    let reply = bulk(index("a", json!({}))).agent("hasty").send(proxy.addr).await;
    assert_eq!(reply.status, 429, "{reply:?}");
}

#[tokio::test]
async fn rsyslog_has_a_profile_although_it_sends_no_user_agent() {
    let mut rig =
        Rig::with("[[profile]]\nuser_agent = 'rsyslog'\nhold = '1ms'\nrefusal = 503").await;
    rig.node.stop().await;
    let request = documents("a", 1).header("Content-Type", "application/json; charset=utf-8");
    assert_eq!(rig.send(&request).await.status, 503);
}

#[tokio::test]
async fn settings_that_would_silently_do_something_else_stop_start_up() {
    for (toml, mentions) in [
        ("steer = 'a-*,b-*'", "without commas"),
        ("batch_size = 5000", "with its unit"),
        ("harmless_header = 'x-api-key'", "credentials"),
        ("password = 'hunter2'", "line 1, `password`"),
    ] {
        let start = Serve::upstream("http://127.0.0.1:1").config(toml).try_start().await;
        let (_, log) = start.err().expect(toml);
        assert!(log.contains(mentions) && !log.contains("hunter2"), "{log}");
    }
}
