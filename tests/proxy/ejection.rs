//! Probes eject a node that hangs, fails or has not joined, and nothing that a client does can.

use bulkweir_loadtest::message::Reply;
use bulkweir_loadtest::node::{Condition, Fault, Node, Role, Settings};
use http::Method;
use serde_json::json;

use crate::bodies::{bulk, documents, index};
use crate::rig::{elasticsearch, opensearch};
use crate::support::{Gateway, Request, Serve};
use crate::three::{
    arrived, pings_at, proxy_before, spread, state_of, three_nodes, until_pinged, until_state,
    warm_cluster,
};

fn text(status: u16, content_type: &str) -> Reply {
    let mut reply = Reply::new(status, "It works!");
    reply.headers.insert("content-type", content_type.parse().unwrap());
    reply
}

fn sick() -> [(Condition, &'static str); 6] {
    [
        (Condition::Failing(Reply::new(503, r#"{"status":503}"#)), "failing"),
        (Condition::Failing(text(200, "text/html")), "failing"),
        (Condition::Failing(text(404, "text/plain")), "failing"),
        (Condition::Unjoined, "unjoined"),
        (Condition::NoManager, "unjoined"),
        (Condition::Hung, "silent"),
    ]
}

/// Its request needs no look-up, which would take a turn.
fn write() -> Request {
    documents("a", 1).query("refresh=wait_for")
}

#[tokio::test]
async fn a_node_that_is_sick_from_the_start_gets_no_call_until_it_is_well() {
    for (settings, (condition, state)) in sick()
        .into_iter()
        .map(|it| (elasticsearch(), it))
        .chain([(opensearch(), sick()[4].clone())])
    {
        let nodes = three_nodes(settings);
        nodes[0].set_condition(condition.clone());
        let proxy = proxy_before(&nodes).await;
        assert_eq!(spread(&proxy, &nodes, &write()).await[0], 0, "{condition:?}");
        assert_eq!(state_of(&proxy, &nodes[0]).await.unwrap(), state, "{condition:?}");

        nodes[0].set_condition(Condition::Healthy);
        until_state(&proxy, &nodes[0], "up").await;
        assert_eq!(spread(&proxy, &nodes, &write()).await, [2, 2, 2], "{condition:?}");
    }
}

#[tokio::test]
async fn a_node_that_starts_to_fail_fast_costs_one_call() {
    for (condition, state) in &sick()[..4] {
        let (proxy, nodes) = warm_cluster().await;
        nodes[1].set_condition(condition.clone());
        let mut failed = 0;
        for _ in 0..30 {
            let reply = Request::get("/t/_count").send(proxy.addr).await;
            failed += usize::from(!reply.text().contains("\"count\""));
        }
        assert_eq!(failed, 1, "{condition:?}");
        until_state(&proxy, &nodes[1], state).await;
    }
}

#[tokio::test]
async fn a_hung_node_is_found_with_no_call_and_no_login_and_without_filling_the_audit_log() {
    let nodes = three_nodes(Settings { security: true, ..elasticsearch() });
    let proxy = proxy_before(&nodes).await;
    assert_eq!(Request::get("/t/_count").send(proxy.addr).await.status, 401);
    until_pinged(&nodes[2], 2).await;
    nodes[2].set_condition(Condition::Hung);
    until_state(&proxy, &nodes[2], "silent").await;
    assert_eq!(arrived(&nodes[1], Method::GET, "/"), 1, "each is a failed login");

    let write = write().header("Authorization", &Role::Admin.authorization());
    assert_eq!(spread(&proxy, &nodes, &write).await[2], 0);
    nodes[2].set_condition(Condition::Healthy);
    until_state(&proxy, &nodes[2], "up").await;
}

#[tokio::test]
async fn nodes_that_all_lack_a_manager_still_serve_reads_in_preference_to_one_that_fails() {
    let nodes = three_nodes(elasticsearch());
    nodes[0].set_condition(sick()[0].0.clone());
    nodes[1..].iter().for_each(|node| node.set_condition(Condition::NoManager));
    let proxy = proxy_before(&nodes).await;
    for _ in 0..6 {
        assert_eq!(Request::get("/_count").send(proxy.addr).await.status, 200);
    }
    assert_eq!(state_of(&proxy, &nodes[1]).await.unwrap(), "unjoined");
}

#[tokio::test]
async fn one_clients_errors_eject_no_node() {
    let (proxy, nodes) = warm_cluster().await;
    let faults = [
        Fault::error(500, "null_pointer_exception", "a bad script"),
        Fault::error(503, "unavailable_shards_exception", "a red index"),
        Fault::Refuse(Reply::gateway_timeout()),
        Fault::CloseUnwritten,
    ];
    for fault in faults.iter().cycle().take(24) {
        nodes[0].push_fault(fault.clone());
        let update = Request::new("POST", "/t/_update/1").json(&json!({"doc": {}}));
        assert!(update.send(proxy.addr).await.status >= 500);
    }
    until_pinged(&nodes[0], pings_at(&nodes[0]) + 1).await;
    bulk(index("1", json!({}))).send(proxy.addr).await.assert_items(&[201]);
    assert!(!proxy.log().contains("ejected"));
}

#[tokio::test]
async fn gateways_that_do_not_serve_the_root_are_all_used() {
    let first = Node::start(elasticsearch()).unwrap();
    let second = first.add_node().unwrap();
    let nodes = [first, second];
    let gateways = nodes.each_ref().map(|node| Gateway::start(&node.url()));
    gateways.iter().for_each(|gateway| gateway.hide_cluster(404));
    let urls = gateways.each_ref().map(Gateway::url).join(",");
    let proxy = Serve::upstream(&urls).start().await;
    assert_eq!(spread(&proxy, &nodes, &write()).await, [3, 3]);
    assert_eq!(proxy.metric("bulkweir_node_up").await, 2.0);
}
