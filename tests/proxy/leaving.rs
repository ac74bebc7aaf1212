//! What the end of a client's stream means, by when it comes.

use std::time::Duration;

use bulkweir_loadtest::node::{Fault, IndexState, Keep, Settings};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::bodies::{KIB, MIB, documents, sized};
use crate::certificates::Authority;
use crate::rig::{HOLDS, ONE_SLOT, PAST_HALF_CLOSE, Rig, elasticsearch};
use crate::support::{Connection, Failure, Request};

async fn send_only(rig: &Rig, request: &Request) -> Connection {
    let mut connection = Connection::open(rig.proxy.addr).await.unwrap();
    connection.write(&request.encode(rig.proxy.addr)).await.unwrap();
    connection
}

#[tokio::test]
async fn a_request_that_ends_its_stream_is_carried_out_however_long_it_waits() {
    let rig = Rig::with(ONE_SLOT).await;
    let ahead = rig.stall(Fault::HoldReply, &documents("ahead", 1)).await;
    let mut half_closed = Vec::new();
    for request in [documents("a", 1), documents("b", 1).chunked(7), sized([4 * MIB])] {
        let mut connection = send_only(&rig, &request).await;
        connection.half_close().await;
        half_closed.push(connection);
    }
    // These want no answer, and are the same on purpose.
    for _ in 0..2 {
        drop(send_only(&rig, &documents("twin", 1)).await);
    }
    rig.proxy.until_metric("bulkweir_oldest_wait_seconds", |seconds| seconds > 0.3).await;
    rig.node.release();

    ahead.reply().await;
    for mut connection in half_closed {
        connection.reply().await.unwrap().assert_items(&[201]);
    }
    rig.node.until(|model| model.count("t") == 6).await.unwrap();
}

#[tokio::test]
async fn a_half_closed_client_is_not_held_for_a_blocked_index_so_its_re_send_is_the_only_copy() {
    let (rig, request) = (Rig::with(HOLDS).await, documents("a", 1));
    rig.node.set_index_state("t", IndexState::Blocked);
    for _ in 0..3 {
        let mut connection = send_only(&rig, &request).await;
        connection.half_close().await;
        let reply = connection.reply().await.unwrap();
        assert!(reply.text().contains("cluster_block_exception"), "{reply:?}");
    }
    rig.node.set_index_state("t", IndexState::Healthy);
    rig.send(&request).await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn a_client_that_closes_without_reading_loses_no_request() {
    let (rig, plain) = (Rig::start().await, documents("a", 1));
    let expecting = plain.clone().header("Expect", "100-continue");
    let mut sent = 0;
    for (request, pipelined) in [(&expecting, 1), (&plain, 5), (&expecting, 5)].repeat(4) {
        let mut connection = Connection::open(rig.proxy.addr).await.unwrap();
        connection.write(&request.encode(rig.proxy.addr).repeat(pipelined)).await.unwrap();
        drop(connection);
        sent += pipelined as u64;
        rig.node.until(|model| model.count("t") == sent).await.unwrap();
    }
}

#[tokio::test]
async fn a_tls_client_that_closes_without_reading_loses_no_request() {
    let authority = Authority::new();
    let leaf = authority.sign("127.0.0.1");
    let rig = Rig::with(&leaf.settings("tls")).await;
    for sent in 1..=10 {
        let socket = TcpStream::connect(rig.proxy.addr).await.unwrap();
        let connecting = authority.connector(None).connect(rig.proxy.addr.ip().into(), socket);
        let mut stream = connecting.await.unwrap();
        stream.write_all(&documents("a", 1).encode(rig.proxy.addr)).await.unwrap();
        drop(stream);
        rig.node.until(|model| model.count("t") == sent).await.unwrap();
    }
}

#[tokio::test]
async fn a_stream_that_ends_inside_a_body_or_after_a_wait_stores_nothing() {
    let rig = Rig::with(ONE_SLOT).await;
    let ahead = rig.stall(Fault::HoldReply, &documents("ahead", 1)).await;
    let mut cut = send_only(&rig, &documents("cut", 1).header("Content-Length", "999")).await;
    cut.half_close().await;
    assert!(cut.reply().await.map_or(true, |reply| reply.status == 400));

    let mut late = send_only(&rig, &documents("late", 1)).await;
    rig.proxy.until_metric("bulkweir_waiting_requests", |count| count == 1.0).await;
    tokio::time::sleep(PAST_HALF_CLOSE).await;
    late.half_close().await;
    assert!(matches!(late.reply().await, Err(Failure::NoReply)));
    rig.node.release();
    ahead.reply().await;
    rig.send(&documents("last", 1)).await;
    assert_eq!(rig.node.count("t"), 2);
}

#[tokio::test]
async fn a_client_that_leaves_while_its_reply_is_built_gets_one_copy() {
    const DOCUMENTS: usize = 80_000;
    let node = Settings { keep: Keep::Documents, log_requests: false, ..elasticsearch() };
    let rig = Rig::on(node, "").await;
    // Indenting and compressing this reply take far longer than seeing that they have begun.
    let request = documents("a", DOCUMENTS);
    let slow = request.clone().query("pretty").header("Accept-Encoding", "gzip");
    let connection = send_only(&rig, &slow).await;
    let answered = r#"bulkweir_requests_total{outcome="itemised"}"#;
    rig.proxy.until_metric(answered, |count| count == 1.0).await;
    drop(connection);
    rig.proxy.until_metric(r#"bulkweir_connections{port="listen"}"#, |open| open == 0.0).await;

    rig.send(&request).await.assert_items(&vec![201; DOCUMENTS]);
    assert_eq!(rig.node.count("t"), DOCUMENTS as u64);
}

#[tokio::test]
async fn a_client_that_gave_up_before_it_was_accepted_gets_one_copy() {
    let rig = Rig::with("max_connections = 1").await;
    let (request, mut first) = (documents("a", 1), Connection::open(rig.proxy.addr).await.unwrap());
    first.send(&documents("first", 1)).await.unwrap();
    drop(send_only(&rig, &request).await);
    tokio::time::sleep(PAST_HALF_CLOSE).await;
    drop(first);

    rig.send(&request).await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 2);
}

#[tokio::test]
async fn a_client_that_gave_up_while_it_waited_for_memory_gets_one_copy() {
    let rig = Rig::with(&format!("memory = '16MiB'\n{HOLDS}")).await;
    let ahead = rig.stall(Fault::HoldReply, &sized([13 * MIB + 900 * KIB])).await;
    // Small enough for the sockets to hold what the proxy has not read.
    let request = sized([400 * KIB]);
    let waiting = send_only(&rig, &request).await;
    rig.proxy.until_metric("bulkweir_memory_waiters", |count| count == 1.0).await;
    tokio::time::sleep(Duration::from_millis(1100)).await;
    drop(waiting);
    rig.node.release();
    ahead.reply().await;
    rig.proxy.until_metric(r#"bulkweir_connections{port="listen"}"#, |open| open == 0.0).await;

    rig.send(&request).await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 2);
}
