//! A call that has gone silent is abandoned where that is harmless and of use, and else awaited.

use std::net::SocketAddr;
use std::sync::Arc;

use bulkweir_loadtest::node::{Condition, Fault, Node};
use http::Method;
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::bodies::{bulk, create_in, documents, increment, index};
use crate::rig::{HOLDS, Pending, elasticsearch};
use crate::support::{Proxy, Request, Serve, eventually};
use crate::three::{PATIENT, arrived, bulks_at, pings_at, until_pinged, until_state, warm_cluster};

/// Hangs the node whose turn it is, and returns it once it has the request.
async fn send_to_hung<'a>(
    proxy: &Proxy,
    nodes: &'a [Node; 3],
    request: &Request,
) -> (&'a Node, Pending) {
    let before = nodes.each_ref().map(bulks_at);
    nodes.iter().for_each(|node| node.set_condition(Condition::Hung));
    let pending = Pending::send(request, proxy.addr);
    let chosen = || (0..3).find(|&n| bulks_at(&nodes[n]) > before[n]);
    eventually("a node has the request", async || chosen().is_some()).await;
    let hung = chosen().unwrap();
    (0..3).filter(|&n| n != hung).for_each(|n| nodes[n].set_condition(Condition::Healthy));
    (&nodes[hung], pending)
}

#[tokio::test]
async fn documents_with_assigned_ids_leave_a_hung_node_and_are_stored_once() {
    let (proxy, nodes) = warm_cluster().await;
    let (hung, pending) = send_to_hung(&proxy, &nodes, &documents("a", 3)).await;
    pending.reply().await.assert_items(&[201; 3]);

    let bulks = hung.stats().bulks;
    hung.set_condition(Condition::Healthy);
    hung.until(|model| model.stats().bulks > bulks && model.stats().in_flight == 0).await.unwrap();
    assert_eq!(hung.count("t"), 4);
}

#[tokio::test]
async fn documents_with_assigned_ids_leave_a_node_that_has_lost_its_manager() {
    let (proxy, nodes) = warm_cluster().await;
    let (cut_off, pending) = send_to_hung(&proxy, &nodes, &documents("a", 3)).await;
    cut_off.set_condition(Condition::NoManager);
    pending.reply().await.assert_items(&[201; 3]);
    until_state(&proxy, cut_off, "unjoined").await;
}

#[tokio::test]
async fn a_write_that_could_do_harm_if_it_came_late_waits_for_its_hung_node() {
    let (proxy, nodes) = warm_cluster().await;
    let request = bulk([index("a", json!({"n": 1})), increment()].concat());
    let (hung, first) = send_to_hung(&proxy, &nodes, &request).await;
    let later = Pending::send(&bulk(index("a", json!({"n": 2}))), proxy.addr);
    until_state(&proxy, hung, "silent").await;
    documents("other", 1).send(proxy.addr).await.assert_items(&[201]);
    until_pinged(hung, pings_at(hung) + 4).await;
    assert!(!first.is_answered() && !later.is_answered());

    hung.set_condition(Condition::Healthy);
    first.reply().await.assert_items(&[201, 201]);
    later.reply().await.assert_items(&[200]);
    for (id, n) in [("a", 2), ("counter", 1)] {
        let stored = Request::get(format!("/t/_doc/{id}")).send(proxy.addr).await;
        assert_eq!(stored.json()["_source"]["n"], n, "{id}");
    }
}

#[tokio::test]
async fn the_re_send_of_a_client_that_has_left_does_not_wait_for_the_hung_node() {
    let (proxy, nodes) = warm_cluster().await;
    let request = bulk(index("a", json!({})));
    let (hung, first) = send_to_hung(&proxy, &nodes, &request).await;
    until_state(&proxy, hung, "silent").await;
    drop(first);
    request.send(proxy.addr).await.assert_items(&[201]);
}

#[tokio::test]
async fn a_look_up_moves_on_from_a_hung_node() {
    let (proxy, nodes) = warm_cluster().await;
    nodes[0].call(Method::PUT, "/new", "");
    nodes.iter().for_each(|node| node.set_condition(Condition::Hung));
    let pending = Pending::send(&create_in("new"), proxy.addr);
    let is_asked = |node: &Node| arrived(node, Method::GET, "/new") > 0;
    eventually("a node is asked", async || nodes.iter().any(is_asked)).await;
    let others: Vec<_> = nodes.iter().filter(|node| !is_asked(node)).collect();
    others.iter().for_each(|node| node.set_condition(Condition::Healthy));
    pending.reply().await.assert_items(&[201]);
    // Only another write would start another look-up.
    eventually("it has ended", async || proxy.target("new").await["protected"] == true).await;
}

#[tokio::test]
async fn a_slow_cluster_is_awaited() {
    let (proxy, nodes) = warm_cluster().await;
    nodes[0].push_fault(Fault::HoldWrite);
    let pending = Pending::send(&documents("a", 1), proxy.addr);
    let most_pings = || nodes.iter().map(pings_at).max().unwrap();
    eventually("the call has long been overdue", async || most_pings() >= 10).await;
    assert!(!pending.is_answered());
    nodes[0].release();
    pending.reply().await.assert_items(&[201]);
    assert_eq!(nodes[0].stats().bulks, 2);
    assert!(!proxy.log().contains("ejected"));
}

#[tokio::test]
async fn a_paused_node_is_awaited_when_there_is_no_other() {
    let node = Node::start(elasticsearch()).unwrap();
    let proxy = warm_proxy(node.address(), &node).await;
    node.set_condition(Condition::Hung);
    node.push_fault(Fault::HoldWrite);
    let pending = Pending::send(&documents("a", 1), proxy.addr);
    until_pinged(&node, 9).await;
    // The write is still slow after the pause, when the pings are answered again.
    node.set_condition(Condition::Healthy);
    until_pinged(&node, pings_at(&node) + 4).await;
    node.release();
    pending.reply().await.assert_items(&[201]);
    assert_eq!(bulks_at(&node), 2);
}

#[tokio::test]
async fn connections_that_lead_nowhere_are_given_up_with_a_single_upstream() {
    let node = Node::start(elasticsearch()).unwrap();
    let balancer = Balancer::start(&[&node]).await;
    let proxy = warm_proxy(balancer.address, &node).await;
    // Its answer to the first ping may still be on the way.
    until_pinged(&node, 2).await;
    balancer.forget_connections();
    documents("a", 2).send(proxy.addr).await.assert_items(&[201; 2]);
    assert_eq!(node.count("t"), 3);
}

#[tokio::test]
async fn a_hung_node_behind_a_load_balancer_is_left() {
    let first = Node::start(elasticsearch()).unwrap();
    let second = first.add_node().unwrap();
    // The calls' connection goes to the first node, and that of the pings to the second.
    let balancer = Balancer::start(&[&first, &second, &second]).await;
    let proxy = warm_proxy(balancer.address, &second).await;
    first.set_condition(Condition::Hung);
    let before = bulks_at(&first);
    documents("a", 2).send(proxy.addr).await.assert_items(&[201; 2]);
    assert!(bulks_at(&first) > before);
    assert_eq!(second.count("t"), 3);
}

async fn warm_proxy(upstream: SocketAddr, pinged: &Node) -> Proxy {
    pinged.call(Method::PUT, "/t", "");
    let serve = Serve::upstream(&format!("http://{upstream}"));
    let proxy = serve.config(&format!("{PATIENT}{HOLDS}")).start().await;
    documents("warm", 1).send(proxy.addr).await.assert_items(&[201]);
    until_pinged(pinged, 1).await;
    proxy
}

/// Gives each connection to the next of its nodes, and never checks their health.
struct Balancer {
    address: SocketAddr,
    forgotten: Arc<Mutex<CancellationToken>>,
}

impl Balancer {
    async fn start(nodes: &[&Node]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let balancer = Self { address: listener.local_addr().unwrap(), forgotten: Arc::default() };
        let nodes: Vec<_> = nodes.iter().map(|node| node.address()).collect();
        let (forgotten, mut turns) = (balancer.forgotten.clone(), nodes.into_iter().cycle());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let node = turns.next().unwrap();
                let forgotten = forgotten.lock().clone();
                tokio::spawn(async move {
                    let mut node = TcpStream::connect(node).await.unwrap();
                    let relay = tokio::io::copy_bidirectional(&mut client, &mut node);
                    if forgotten.run_until_cancelled(relay).await.is_none() {
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        balancer
    }

    /// The open connections stay open and carry nothing more. New ones work.
    fn forget_connections(&self) {
        std::mem::take(&mut *self.forgotten.lock()).cancel();
    }
}

/// Both servers answer a head that is over their limit, and then ignore that connection.
#[tokio::test]
async fn a_connection_that_a_long_head_has_left_deaf_is_not_used_again() {
    let serve = async |stream: TcpStream| -> std::io::Result<()> {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut head).await? > 0 {
            if !head.ends_with("\r\n\r\n") {
                continue;
            }
            if std::mem::take(&mut head).len() > 8192 {
                stream
                    .write_all(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 2\r\n\r\n{}")
                    .await?;
                tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
            } else {
                stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}").await?;
            }
        }
        Ok(())
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    let proxy = Serve::upstream(&url).start().await;
    let call = Request::get("/t/_count");
    let long = call.clone().header("Cookie", &"a".repeat(9000));
    for _ in 0..5 {
        assert_eq!(long.send(proxy.addr).await.status, 400);
        assert_eq!(call.send(proxy.addr).await.status, 200);
    }
}
