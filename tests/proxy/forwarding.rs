//! Every call but a bulk passes through unchanged.

use bulkweir_loadtest::node::{Fault, Node};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::bodies::documents;
use crate::rig::{ONE_SLOT, Rig, elasticsearch, rejection};
use crate::support::{Gateway, PATIENCE, Proxy, Request};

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
