//! The process stays near its budget, as the kernel counts it and not only by its own gauge.

use bulkweir_loadtest::node::{Fault, Keep, Settings};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::bodies::{KIB, MIB, documents};
use crate::rig::{HOLDS, Pending, Rig, elasticsearch, rejected_items};
use crate::support::{PATIENCE, Proxy, Request, eventually};

/// The budget, the process itself, and the copies of one reply while it is being split.
const MAX_RESIDENT: usize = (64 + 15 + 17) * MIB;
const ACTIONS: usize = 4000;
const ERROR_BYTES: usize = 2 * KIB;

/// Checks the most memory that the process has ever had resident, beside its own code. Only Linux
/// tells that.
#[track_caller]
pub fn assert_peak_resident(proxy: &Proxy, max_bytes: usize) {
    if !cfg!(target_os = "linux") {
        return;
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.pid())).unwrap();
    let bytes = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
    };
    let peak = bytes("VmHWM:") - bytes("RssFile:");
    assert!(peak <= max_bytes, "{} MiB were resident, over {}", peak / MIB, max_bytes / MIB);
}

async fn rig() -> Rig {
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    Rig::on(node, &format!("memory = '64MiB'\n{HOLDS}")).await
}

fn long_errors(items: usize) -> Fault {
    Fault::items(0..items, 400, "mapper_parsing_exception", &"v".repeat(ERROR_BYTES))
}

fn bulk_of_client(n: usize) -> Request {
    let request = documents("a", ACTIONS).at(&format!("/i{n}/_bulk"));
    request.header("X-Bulkweir-Client", &n.to_string())
}

/// Reads the status line of the reply, and no more.
async fn start_reading(rig: &Rig, request: &Request) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 * 1024).unwrap();
    let mut stream = socket.connect(rig.proxy.addr).await.unwrap();
    stream.write_all(&request.encode(rig.proxy.addr)).await.unwrap();
    let mut status = [0; 12];
    tokio::time::timeout(PATIENCE, stream.read_exact(&mut status)).await.unwrap().unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    stream
}

#[tokio::test]
async fn slow_readers_of_long_errors_stay_within_the_budget_and_hold_up_nobody() {
    let rig = rig().await;
    rig.node.set_fault_hook(|_| Some(long_errors(ACTIONS)));
    let mut readers = Vec::new();
    for n in 0..24 {
        readers.push(start_reading(&rig, &bulk_of_client(n).agent("hasty")).await);
    }
    let reason_bytes = async || {
        let reply = rig.send(&bulk_of_client(99).agent("hasty")).await;
        reply.assert_items(&[400; ACTIONS]);
        let error = &reply.items()[ACTIONS - 1]["error"];
        assert_eq!(error["type"], "mapper_parsing_exception");
        error["reason"].as_str().unwrap().len()
    };
    assert_eq!(reason_bytes().await, 96);
    assert_peak_resident(&rig.proxy, MAX_RESIDENT);

    drop(readers);
    rig.proxy.until_metric("bulkweir_memory_used_bytes", |used| used == 0.0).await;
    assert_eq!(reason_bytes().await, ERROR_BYTES);
}

#[tokio::test]
async fn long_errors_that_wait_for_a_retried_action_count_against_the_budget() {
    let rig = rig().await;
    let mut held = Vec::new();
    let waiters = async || rig.proxy.metric("bulkweir_memory_waiters").await;
    while waiters().await == 0.0 {
        assert_peak_resident(&rig.proxy, MAX_RESIDENT);
        let before = rig.node.stats().held;
        rig.node
            .push_fault(Fault::All(vec![long_errors(ACTIONS - 1), rejected_items([ACTIONS - 1])]));
        rig.node.push_fault(Fault::HoldWrite);
        held.push(Pending::send(&bulk_of_client(held.len()), rig.proxy.addr));
        let has_settled = async || rig.node.stats().held > before || waiters().await > 0.0;
        eventually("the request is being retried, or waits for memory", has_settled).await;
    }
    assert!(held.len() > 3, "only {} requests were let in", held.len());
}
