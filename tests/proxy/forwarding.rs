//! Every call but a bulk passes through unchanged.

use bulkweir_loadtest::node::{Fault, Node};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::bodies::documents;
use crate::rig::{ONE_SLOT, Rig, elasticsearch, rejection};
use crate::support::{Gateway, PATIENCE, Proxy, Request, Serve};

#[tokio::test]
async fn paths_and_queries_are_not_decoded_or_tidied() {
    let rig = Rig::start().await;
    for target in [
        "/t/_doc/a%2Fb+c%20d%25",
        "/%3Clogs-%7Bnow%2Fd%7D%3E/_search?q=a%3Ab+c&&pretty&q=%zz",
        "//t/./../u/",
        "/t/_doc/_bulk",
        "/_bulk",
    ] {
        let request = Request::get(target).header("X-Own", "kept").header("X-Opaque-Id", "mine");
        let reply = rig.send(&request).await;
        let seen = rig.node.requests().pop().unwrap();
        assert_eq!((&*seen.target, seen.header("x-own")), (target, Some("kept")));
        assert_eq!(seen.header("host"), Some(&*rig.node.address().to_string()));

        let direct = rig.direct(&request).await;
        assert_eq!((reply.status, reply.text()), (direct.status, direct.text()));
        assert!(direct.headers.iter().all(|header| reply.headers.contains(header)), "{reply:?}");
    }
}

#[tokio::test]
async fn a_get_keeps_its_body_whether_sized_or_chunked() {
    let rig = Rig::start().await;
    let search = Request::get("/_search").json(&json!({"query": {"match_all": {}}}));
    for request in [search.clone(), search.clone().chunked(5), search.gzipped().chunked(5)] {
        assert_eq!(rig.send(&request).await.status, 200);
        assert_eq!(rig.node.requests().pop().unwrap().body, request.body);
    }
}

#[tokio::test]
async fn head_gets_the_clusters_status_and_length() {
    let rig = Rig::start().await;
    for (target, status) in [("/", 200), ("/absent", 404)] {
        let head = Request::new("HEAD", target);
        let (reply, direct) = (rig.send(&head).await, rig.direct(&head).await);
        assert_eq!(reply.status, status);
        assert!(direct.header("Content-Length").is_some());
        assert_eq!(reply.header("Content-Length"), direct.header("Content-Length"));
    }
}

async fn read_until(stream: &mut TcpStream, text: &str) {
    let mut seen = Vec::new();
    while !seen.ends_with(text.as_bytes()) {
        let byte = timeout(PATIENCE, stream.read_u8()).await;
        seen.push(byte.unwrap_or_else(|_| panic!("{text:?} was held back")).unwrap());
    }
}

#[tokio::test]
async fn bodies_are_streamed_both_ways() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::start(&format!("http://{}", listener.local_addr().unwrap())).await;
    let mut client = TcpStream::connect(proxy.addr).await.unwrap();

    // Each half is sent only when the one before it has arrived.
    let head = "POST /_mget HTTP/1.1\r\nHost: proxy\r\nContent-Length: 10\r\n\r\n";
    client.write_all(format!("{head}first").as_bytes()).await.unwrap();
    let (mut node, _) = timeout(PATIENCE, listener.accept()).await.unwrap().unwrap();
    read_until(&mut node, "first").await;
    client.write_all(b"later").await.unwrap();
    read_until(&mut node, "later").await;

    node.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nearly").await.unwrap();
    read_until(&mut client, "early").await;
    node.write_all(b"final").await.unwrap();
    read_until(&mut client, "final").await;
}

#[tokio::test]
async fn calls_do_not_queue_behind_stalled_writes() {
    let rig = Rig::with(ONE_SLOT).await;
    let in_flight = rig.stall(Fault::HoldWrite, &documents("a", 1)).await;
    let queued = rig.submit(&documents("b", 1)).await;
    assert_eq!(rig.send(&Request::get("/_cluster/health")).await.json()["status"], "green");
    assert!(!in_flight.is_answered() && !queued.is_answered());
}

#[tokio::test]
async fn a_call_to_an_unreachable_cluster_gets_502_in_the_clusters_shape() {
    let mut rig = Rig::start().await;
    rig.direct(&Request::get("/")).await;
    rig.node.stop().await;
    let reply = rig.send(&Request::get("/")).await;
    assert_eq!((reply.status, &reply.json()["status"]), (502, &json!(502)), "{reply:?}");
    assert!(reply.json()["error"]["reason"].to_string().contains(&rig.node.url()), "{reply:?}");
}

#[tokio::test]
async fn the_upstreams_path_prefix_is_on_every_call_exactly_once() {
    let node = Node::start(elasticsearch()).unwrap();
    let gateway = Gateway::under("/es", &node.url());
    let proxy = Proxy::start(&format!("{}/", gateway.url())).await;
    (0..3).for_each(|_| node.push_fault(rejection()));
    documents("a", 1).send(proxy.addr).await.assert_items(&[201]);
    assert_eq!(Request::get("/").send(proxy.addr).await.status, 200);

    assert_eq!(proxy.target("t").await["protected"], true);
    let targets = gateway.targets();
    assert_eq!(targets.iter().filter(|target| *target == "/es/t/_bulk?timeout=1000ms").count(), 4);
    for target in targets {
        assert!(target.starts_with("/es/") && target.matches("/es/").count() == 1, "{target}");
    }
}

#[tokio::test]
async fn a_reply_may_have_a_large_head_after_a_streamed_one() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::start(&format!("http://{}", listener.local_addr().unwrap())).await;
    let warning = format!("warning: {}\r\n", "w".repeat(1000));
    tokio::spawn(serve_replies(listener, warning.repeat(200), 1));
    let mut client = TcpStream::connect(proxy.addr).await.unwrap();
    for _ in 0..3 {
        client.write_all(b"GET /t/_mget HTTP/1.1\r\nHost: proxy\r\n\r\n").await.unwrap();
        read_until(&mut client, "HTTP/1.1 200 OK").await;
        read_until(&mut client, "\r\n\r\n").await;
        client.read_exact(&mut vec![0; PIECE.len()]).await.unwrap();
    }
}

static PIECE: [u8; 256 * 1024] = [b'x'; _];

/// Answers every `GET` with `headers` and that many times [`PIECE`].
async fn serve_replies(listener: TcpListener, headers: String, pieces: usize) {
    let length = pieces * PIECE.len();
    let head = format!("HTTP/1.1 200 OK\r\n{headers}content-length: {length}\r\n\r\n");
    while let Ok((mut stream, _)) = listener.accept().await {
        let head = head.clone();
        tokio::spawn(async move {
            let mut request = [0; 4096];
            // Pings get no answer, and go on connections of their own.
            while stream.read(&mut request).await? > 0 && request.starts_with(b"GET") {
                stream.write_all(head.as_bytes()).await?;
                for _ in 0..pieces {
                    stream.write_all(&PIECE).await?;
                }
            }
            std::io::Result::Ok(())
        });
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_slow_reader_of_a_large_reply_keeps_little_memory() {
    const READERS: usize = 100;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    // Each thread has a heap of its own, which would count as the readers'.
    let proxy = Serve::upstream(&url).config("threads = 1").start().await;
    tokio::spawn(serve_replies(listener, String::new(), 256));
    let resident_kib = || -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    };
    let (before, mut readers) = (resident_kib(), Vec::new());
    for _ in 0..READERS {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(16 * 1024).unwrap();
        // The kernel sizes its send buffer by the segment, which is very large on loopback.
        socket2::SockRef::from(&socket).set_tcp_mss(1400).unwrap();
        let mut reader = socket.connect(proxy.addr).await.unwrap();
        reader.write_all(b"GET /t/_search HTTP/1.1\r\nHost: proxy\r\n\r\n").await.unwrap();
        // Buffers grow while a reply flows, so it first does.
        let mut start = vec![0; 2 * PIECE.len()];
        timeout(PATIENCE, reader.read_exact(&mut start)).await.unwrap().unwrap();
        readers.push(reader);
    }
    let each = resident_kib().saturating_sub(before) / READERS;
    assert!(each < 150, "{each} KiB for each reader");
}
