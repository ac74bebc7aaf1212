//! A proxy before three simulated nodes of one cluster.

use bulkweir_loadtest::node::{Node, Settings};
use http::Method;

use crate::bodies::documents;
use crate::rig::{HOLDS, elasticsearch};
use crate::support::{Proxy, Request, Serve, eventually};

/// Longer than any test may wait, so that only abandoning ends a silent call.
pub const PATIENT: &str = "attempt_timeout = '1h'\n";

pub fn three_nodes(settings: Settings) -> [Node; 3] {
    let first = Node::start(settings).unwrap();
    let [second, third] = [(); 2].map(|()| first.add_node().unwrap());
    [first, second, third]
}

pub async fn proxy_before(nodes: &[Node]) -> Proxy {
    let urls: Vec<_> = nodes.iter().map(Node::url).collect();
    Serve::upstream(&urls.join(",")).config(&format!("{PATIENT}{HOLDS}")).start().await
}

/// Returns once `t` has been looked up, and each node has answered a ping.
pub async fn warm_cluster() -> (Proxy, [Node; 3]) {
    let nodes = three_nodes(elasticsearch());
    nodes[0].call(Method::PUT, "/t", "");
    let proxy = proxy_before(&nodes).await;
    documents("warm", 1).send(proxy.addr).await.assert_items(&[201]);
    for node in &nodes {
        until_pinged(node, 1).await;
    }
    (proxy, nodes)
}

/// How many requests with this method, and with `text` in their target, have reached the node.
pub fn arrived(node: &Node, method: Method, text: &str) -> usize {
    node.arrivals().iter().filter(|it| it.0 == method && it.1.contains(text)).count()
}

pub fn bulks_at(node: &Node) -> usize {
    arrived(node, Method::POST, "_bulk")
}

/// Waits until the node has had `count` pings in all.
pub async fn until_pinged(node: &Node, count: usize) {
    eventually("the node is pinged", async || pings_at(node) >= count).await;
}

pub fn pings_at(node: &Node) -> usize {
    arrived(node, Method::OPTIONS, "/")
}

/// The node's `state` in `/status`, if it is listed.
pub async fn state_of(proxy: &Proxy, node: &Node) -> Option<String> {
    let status = proxy.status().await;
    let entry = status["upstream"].as_array().unwrap().iter().find(|it| it["url"] == node.url())?;
    entry["state"].as_str().map(String::from)
}

pub async fn until_state(proxy: &Proxy, node: &Node, state: &str) {
    let what = format!("{} is {state}", node.url());
    eventually(&what, async || state_of(proxy, node).await.as_deref() == Some(state)).await;
}

/// Sends six bulks, one after the other, and returns how many of them each node got.
pub async fn spread<const N: usize>(
    proxy: &Proxy,
    nodes: &[Node; N],
    bulk: &Request,
) -> [usize; N] {
    let before = nodes.each_ref().map(bulks_at);
    for _ in 0..6 {
        bulk.send(proxy.addr).await.assert_items(&[201]);
    }
    std::array::from_fn(|n| bulks_at(&nodes[n]) - before[n])
}
