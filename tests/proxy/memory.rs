//! One budget covers what is held, and a request that can never fit is told so.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use bulkweir_loadtest::node::{Fault, IndexState, Keep, Settings};
use flate2::Compression;
use flate2::write::GzEncoder;
use tokio::task::JoinSet;

use crate::bodies::{KIB, MIB, documents, gzip, sized};
use crate::resident::assert_peak_resident;
use crate::rig::{HOLDS, PAST_HALF_CLOSE, Pending, Rig, elasticsearch};
use crate::support::{Connection, Reply, Request, eventually};

const USED: &str = "bulkweir_memory_used_bytes";
const WAITERS: &str = "bulkweir_memory_waiters";
const BUDGET: usize = 32 * MIB;
/// The budget, and what the manual allows beside it for the process and for its connections.
const MAX_RESIDENT: usize = BUDGET + 15 * MIB + 100 * 100 * KIB;

async fn small_rig() -> Rig {
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    Rig::on(node, &format!("memory = '32MiB'\n{HOLDS}")).await
}

/// Watches the reserved memory until at least `waiters` requests wait, with a third of it in use.
async fn until_full(rig: &Rig, waiters: usize) {
    eventually("the budget binds", async || {
        let used = rig.proxy.metric(USED).await as usize;
        assert!(used <= BUDGET, "{used} bytes are reserved");
        assert_peak_resident(&rig.proxy, MAX_RESIDENT);
        used > BUDGET / 3 && rig.proxy.metric(WAITERS).await as usize >= waiters
    })
    .await;
}

#[track_caller]
fn assert_too_large(reply: &Reply, mentions: &str) {
    assert_eq!(reply.status, 413, "{reply:?}");
    assert!(reply.json()["error"]["reason"].to_string().contains(mentions), "{reply:?}");
}

#[tokio::test]
async fn an_outage_fills_the_budget_and_no_more_and_sending_resumes_unaided() {
    let rig = small_rig().await;
    rig.node.set_fault_hook(|_| Some(Fault::error(503, "cluster_block_exception", "no master")));
    let request = sized([128 * KIB; 8]);
    let flood: Vec<_> = (0..48).map(|_| Pending::send(&request, rig.proxy.addr)).collect();
    until_full(&rig, 10).await;

    for hasty in [request, documents("small", 1)] {
        let reply = rig.send(&hasty.agent("hasty")).await;
        assert_eq!(reply.status, 429, "{reply:?}");
        assert!(reply.header("Retry-After").is_some(), "{reply:?}");
    }
    until_full(&rig, 10).await;

    rig.node.clear_faults();
    for pending in flood {
        pending.reply().await.assert_items(&[201; 8]);
    }
    assert_eq!(rig.node.count("t"), 48 * 8);
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);
    rig.proxy.until_metric(USED, |used| used == 0.0).await;
}

#[tokio::test]
async fn memory_is_reserved_before_inflating() {
    let rig = small_rig().await;
    rig.node.configure(|node| node.write_threads = 0);
    let request = sized([MIB; 10]).gzipped();
    let mut flood: Vec<_> = (0..200).map(|_| Pending::send(&request, rig.proxy.addr)).collect();
    until_full(&rig, 190).await;
    // Each holds 10 MiB, so a fourth would be outside the budget.
    assert!(rig.proxy.metric("bulkweir_received_requests_total").await <= 3.0);

    // The flood leaves room for a client that asks for little.
    let modest = rig.submit(&documents("a", 1).agent("modest")).await;
    flood.truncate(4);
    rig.node.configure(|node| node.write_threads = 2);
    modest.reply().await.assert_items(&[201]);
    for pending in flood {
        pending.reply().await.assert_items(&[201; 10]);
    }
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);
    rig.proxy.until_metric(USED, |used| used == 0.0).await;
}

#[tokio::test]
async fn clients_that_leave_while_their_bodies_are_inflated_keep_their_memory_reserved() {
    let rig = small_rig().await;
    // No request stays in flight, where it would keep its memory after its client has left.
    rig.node.set_fault_hook(|_| Some(Fault::error(503, "cluster_block_exception", "no master")));
    // Small enough to be read before it waits, so that its client's leaving is seen at once.
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&sized([MIB; 10]).body).unwrap();
    let request = sized([]).gzipped().body(encoder.finish().unwrap()).encode(rig.proxy.addr);
    for pause in [100, 500, 1000].map(Duration::from_micros) {
        let send = |_| {
            let mut stream = TcpStream::connect(rig.proxy.addr).unwrap();
            stream.write_all(&request).unwrap();
            stream
        };
        let flood: Vec<_> = (0..200).map(send).collect();
        rig.proxy.until_metric(WAITERS, |waiters| waiters >= 190.0).await;
        tokio::time::sleep(PAST_HALF_CLOSE).await;
        // In the order in which they get memory, and faster than a body is inflated.
        for stream in flood {
            drop(stream);
            std::thread::sleep(pause);
        }
        rig.proxy.until_metric(WAITERS, |waiters| waiters == 0.0).await;
    }
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);
}

#[tokio::test]
async fn clients_that_announce_a_body_and_send_nothing_pin_no_memory() {
    let rig = small_rig().await;
    let head = sized([]).header("Content-Length", &(20 * MIB).to_string());
    let mut silent = Vec::new();
    for _ in 0..4 {
        let mut connection = Connection::open(rig.proxy.addr).await.unwrap();
        connection.write(&head.encode(rig.proxy.addr)).await.unwrap();
        silent.push(connection);
    }
    rig.send(&sized([MIB; 20]).agent("hasty")).await.assert_items(&[201; 20]);
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);
}

#[tokio::test]
async fn a_body_over_the_budget_gets_413_whether_announced_or_inflated() {
    let rig = small_rig().await;
    let announced = sized([]).header("Content-Length", &BUDGET.to_string());
    assert_too_large(&rig.send(&announced).await, "`memory`");

    // Members of a gzip file inflate to one body.
    let bomb = gzip(&sized([MIB]).body).repeat(1000);
    assert_too_large(&rig.send(&sized([]).gzipped().body(bomb)).await, "`memory`");
    assert_eq!(rig.node.count("t"), 0);
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);
    rig.proxy.until_metric(USED, |used| used == 0.0).await;
}

#[tokio::test]
async fn a_request_that_can_never_fit_gets_413_and_the_name_of_the_setting() {
    let rig = Rig::with("memory = '16MiB'").await;
    let large = sized([MIB; 17]);
    // Its items would not fit, though its body does.
    let numerous = sized([]).body("{\"index\":{}}\n{}\n".repeat(70_000));
    for request in [large.clone(), large.clone().chunked(MIB), large.gzipped(), numerous] {
        assert_too_large(&rig.send(&request).await, "`memory`");
    }
    assert!(rig.batches().is_empty());
    rig.send(&sized([MIB; 12])).await.assert_items(&[201; 12]);
}

#[tokio::test]
async fn bulks_that_end_in_stalled_indices_leave_room_for_the_same_client_and_first_index() {
    let rig = small_rig().await;
    let healthy = sized([128 * KIB; 8]);
    rig.send(&healthy).await.assert_items(&[201; 8]);
    let mut flood = Vec::new();
    for n in 0..48 {
        let (mut request, stalled) = (healthy.clone(), format!("stalled-{}", n % 4));
        rig.node.set_index_state(&stalled, IndexState::Stalled);
        request.body.extend(format!("{{\"index\":{{\"_index\":\"{stalled}\"}}}}\n{{}}\n").bytes());
        flood.push(Pending::send(&request, rig.proxy.addr));
    }
    until_full(&rig, 10).await;

    for _ in 0..3 {
        rig.send(&healthy).await.assert_items(&[201; 8]);
    }
    (0..4).for_each(|n| rig.node.set_index_state(&format!("stalled-{n}"), IndexState::Healthy));
    let mut stored = 0;
    for pending in flood {
        let reply = pending.reply().await;
        if reply.status != 429 {
            reply.assert_items(&[201; 9]);
            stored += 1;
        }
    }
    // Nothing of an evicted request was written.
    assert_eq!(rig.node.count("t"), (4 + stored) * 8);
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);
    rig.proxy.until_metric(USED, |used| used == 0.0).await;
}

#[tokio::test]
async fn uploads_that_outgrow_the_budget_together_are_all_stored() {
    let rig = small_rig().await;
    let wire = Arc::new(sized([MIB; 6]).encode(rig.proxy.addr));
    let mut uploads = JoinSet::new();
    for _ in 0..8 {
        let (mut connection, wire) =
            (Connection::open(rig.proxy.addr).await.unwrap(), wire.clone());
        uploads.spawn(async move {
            for piece in wire.chunks(256 * KIB) {
                connection.write(piece).await.unwrap();
                tokio::time::sleep(Duration::from_millis(60)).await;
            }
            connection.reply().await.unwrap()
        });
    }
    until_full(&rig, 1).await;
    uploads.join_all().await.iter().for_each(|reply| reply.assert_items(&[201; 6]));
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);
}

#[tokio::test]
async fn paused_uploads_hold_up_nobody_while_there_is_room() {
    let rig = small_rig().await;
    let wire = sized([MIB]).encode(rig.proxy.addr);
    let mut paused = Vec::new();
    for _ in 0..100 {
        let mut connection = Connection::open(rig.proxy.addr).await.unwrap();
        connection.write(&wire[..128 * KIB]).await.unwrap();
        paused.push(connection);
    }
    rig.proxy.until_metric(USED, |used| used > (100 * 110 * KIB) as f64).await;
    rig.proxy.until_metric(WAITERS, |waiters| waiters == 0.0).await;
    rig.send(&sized([MIB; 4]).agent("hasty")).await.assert_items(&[201; 4]);
}

#[tokio::test]
async fn a_cluster_that_is_only_slow_has_nobody_evicted() {
    let rig = small_rig().await;
    rig.node.set_fault_hook(|_| Some(Fault::DelayReply(Duration::from_millis(2500))));
    let write = |n: usize| {
        let action = |at: usize| {
            let index = (n + at / 100 % 2) % 3;
            format!(
                "{{\"index\":{{\"_index\":\"i{index}\"}}}}\n{{\"m\":\"{}\"}}\n",
                "x".repeat(5000)
            )
        };
        let body: String = (0..[500, 200][n % 2]).map(action).collect();
        Pending::send(
            &Request::bulk("/_bulk", body).header("X-Bulkweir-Client", &n.to_string()),
            rig.proxy.addr,
        )
    };
    for pending in Vec::from_iter((0..16).map(write)) {
        assert_eq!(pending.reply().await.status, 200);
    }
}
