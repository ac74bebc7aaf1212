//! Several nodes: calls are spread over them, and a failed one is left out until it is back.

use bulkweir_loadtest::node::{Fault, Node, Role, Settings};
use serde_json::json;

use crate::bodies::{bulk, documents, increment, index};
use crate::rig::{HOLDS, Pending, assert_unknown, elasticsearch};
use crate::support::{Gateway, Proxy, Request, Serve};

async fn two_nodes() -> (Proxy, [Node; 2]) {
    let nodes = [(); 2].map(|()| Node::start(elasticsearch()).unwrap());
    let serve = Serve::upstream(&nodes[0].url()).args(["--upstream", &nodes[1].url()]);
    (serve.config(HOLDS).start().await, nodes)
}

async fn until_up(proxy: &Proxy, node: &Node, is_up: bool) {
    let series = format!("bulkweir_node_up{{node=\"{}\"}}", node.url());
    proxy.until_metric(&series, |value| value == f64::from(is_up)).await;
}

async fn write(proxy: &Proxy, id: usize) {
    bulk(index(&id.to_string(), json!({}))).send(proxy.addr).await.assert_items(&[201]);
}

#[tokio::test]
async fn idle_nodes_take_turns_and_a_busy_one_is_passed_over() {
    let (proxy, nodes) = two_nodes().await;
    for id in 0..10 {
        write(&proxy, id).await;
    }
    assert_eq!(nodes.each_ref().map(|node| node.count("t")), [5, 5]);

    // Only the first node is told to hold, and it is its turn.
    nodes[0].push_fault(Fault::HoldReply);
    let held = Pending::send(&bulk(index("held", json!({}))), proxy.addr);
    nodes[0].until(|model| model.stats().held == 1).await.unwrap();
    for id in 10..20 {
        write(&proxy, id).await;
    }
    assert_eq!(nodes[1].count("t"), 15);
    nodes[0].release();
    held.reply().await.assert_items(&[201]);
}

#[tokio::test]
async fn a_node_that_is_down_costs_no_call_and_is_used_again_when_it_is_back() {
    let (proxy, mut nodes) = two_nodes().await;
    nodes[0].stop().await;
    let create = Request::new("PUT", "/made").json(&json!({"settings": {"number_of_shards": 3}}));
    assert_eq!(create.send(proxy.addr).await.status, 200);
    assert_eq!(nodes[1].shard_counts("made").len(), 3, "the body must move with the call");
    until_up(&proxy, &nodes[0], false).await;
    documents("a", 4).send(proxy.addr).await.assert_items(&[201; 4]);

    nodes[0].resume().unwrap();
    until_up(&proxy, &nodes[0], true).await;
    for id in 0..2 {
        write(&proxy, id).await;
    }
    assert_eq!(nodes[0].count("t"), 1);
}

#[tokio::test]
async fn only_what_is_safe_to_repeat_fails_over_after_a_lost_reply() {
    let (proxy, nodes) = two_nodes().await;
    nodes[0].push_fault(Fault::Close);
    let reply = bulk([index("a", json!({})), increment()].concat()).send(proxy.addr).await;
    assert_eq!(reply.item_statuses()[0], 201);
    assert_unknown(&reply.items()[1]);
    let repeated = String::from_utf8_lossy(&nodes[1].bulks()[0].body).into_owned();
    assert!(repeated.contains("\"a\"") && !repeated.contains("script"), "{repeated}");
}

#[tokio::test]
async fn a_node_of_another_cluster_gets_no_write_even_when_the_first_is_down() {
    // The proxy has no login, so it learns each node's cluster with the client's.
    let secured = |cluster_uuid| Settings { security: true, cluster_uuid, ..elasticsearch() };
    let mut nodes = ["one", "other"].map(|id| Node::start(secured(id)).unwrap());
    let serve = Serve::upstream(&nodes[0].url()).args(["--upstream", &nodes[1].url()]);
    let proxy = serve.config(HOLDS).start().await;
    assert_eq!(documents("nameless", 1).send(proxy.addr).await.status, 401);
    let request = documents("a", 1).header("Authorization", &Role::Admin.authorization());
    for _ in 0..6 {
        request.send(proxy.addr).await.assert_items(&[201]);
    }
    let diagnosis = &proxy.status().await["diagnosis"];
    assert_eq!(diagnosis["state"], "misconfigured");
    assert!(diagnosis["text"].to_string().contains(&nodes[1].url()), "{diagnosis}");
    until_up(&proxy, &nodes[1], false).await;

    nodes[0].stop().await;
    assert_eq!(request.agent("hasty").send(proxy.addr).await.status, 429);
    assert_eq!(nodes.each_ref().map(|node| node.count("t")), [6, 0]);
    assert_eq!(proxy.status().await["diagnosis"]["state"], "misconfigured");
}

#[tokio::test]
async fn a_rebuilt_cluster_is_followed_while_a_node_of_the_old_one_stays_down() {
    let (proxy, mut nodes) = two_nodes().await;
    write(&proxy, 0).await;
    for node in &mut nodes {
        node.stop().await;
    }
    let held = Pending::send(&documents("held", 1), proxy.addr);
    for node in &nodes {
        until_up(&proxy, node, false).await;
    }
    let settings = Settings { cluster_uuid: "rebuilt", ..elasticsearch() };
    let rebuilt = Node::bind(nodes[1].address(), settings).unwrap();
    proxy.until_logged("answers again").await;
    assert_eq!(proxy.status().await["diagnosis"]["state"], "misconfigured");
    assert_eq!(rebuilt.count("t"), 0, "the old cluster may yet come back");

    held.reply().await.assert_items(&[201]);
    assert_eq!(rebuilt.count("t"), 1);
    assert_ne!(proxy.status().await["diagnosis"]["state"], "misconfigured");
}

#[tokio::test]
async fn a_node_that_hides_its_cluster_is_used_only_while_the_others_are_down() {
    let (mut shown, hidden) =
        (Node::start(elasticsearch()).unwrap(), Node::start(elasticsearch()).unwrap());
    let gateway = Gateway::start(&hidden.url());
    gateway.hide_cluster(403);
    let serve = Serve::upstream(&shown.url()).args(["--upstream", &gateway.url()]);
    let proxy = serve.config(HOLDS).start().await;
    for id in 0..2 {
        write(&proxy, id).await;
    }
    shown.stop().await;
    write(&proxy, 2).await;
    shown.resume().unwrap();
    until_up(&proxy, &shown, true).await;
    for id in 3..5 {
        write(&proxy, id).await;
    }
    assert_eq!([shown.count("t"), hidden.count("t")], [4, 1]);
}
