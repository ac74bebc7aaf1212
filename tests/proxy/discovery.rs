//! The list of nodes changes: by SIGHUP, and by discovery.

use bulkweir_loadtest::node::{Condition, Fault, Node, Role, Settings};
use http::Method;
use tempfile::TempDir;

use crate::bodies::documents;
use crate::certificates::{Authority, replace};
use crate::rig::{HOLDS, Pending, elasticsearch};
use crate::support::{Proxy, Request, Serve, eventually};
use crate::three::{arrived, spread, state_of, three_nodes, until_state};

/// A proxy whose settings can be replaced.
struct Reloadable {
    proxy: Proxy,
    folder: TempDir,
}

impl Reloadable {
    async fn start(serve: Serve, toml: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let file = folder.path().join("bulkweir.toml");
        replace(&file, format!("{toml}{HOLDS}"));
        Self { proxy: serve.env("BULKWEIR_CONFIG", file).start().await, folder }
    }

    async fn reload(&self, toml: &str) {
        let before = self.proxy.metric("bulkweir_reloads_total").await;
        replace(&self.folder.path().join("bulkweir.toml"), format!("{toml}{HOLDS}"));
        self.proxy.signal("HUP");
        self.proxy.until_metric("bulkweir_reloads_total", |count| count > before).await;
    }
}

fn upstream(nodes: &[&Node]) -> String {
    format!("upstream = {:?}\n", nodes.iter().map(|node| node.url()).collect::<Vec<_>>())
}

fn write() -> Request {
    documents("a", 1).query("refresh=wait_for")
}

#[tokio::test]
async fn a_reload_adds_and_removes_nodes_and_a_call_under_way_finishes() {
    let nodes = three_nodes(elasticsearch());
    let it = Reloadable::start(Serve::new(), &upstream(&[&nodes[0]])).await;
    nodes[0].push_fault(Fault::HoldReply);
    let held = Pending::send(&write(), it.proxy.addr);
    nodes[0].until(|model| model.stats().held == 1).await.unwrap();

    it.reload(&upstream(&[&nodes[1], &nodes[2]])).await;
    assert_eq!(spread(&it.proxy, &nodes, &write()).await, [0, 3, 3]);
    assert_eq!(it.proxy.metric("bulkweir_node_up").await, 2.0);
    nodes[0].release();
    held.reply().await.assert_items(&[201]);

    it.reload("upstream = 'no url'\n").await;
    assert_eq!(spread(&it.proxy, &nodes, &write()).await, [0, 3, 3]);
    assert!(!it.proxy.log().contains("need a restart"));
}

#[tokio::test]
async fn a_reload_moves_to_another_cluster_only_if_it_keeps_no_node_of_the_old() {
    let other = Settings { cluster_uuid: "other", ..elasticsearch() };
    let nodes = [elasticsearch(), other].map(|settings| Node::start(settings).unwrap());
    let it = Reloadable::start(Serve::new(), &upstream(&[&nodes[0]])).await;
    assert_eq!(spread(&it.proxy, &nodes, &write()).await, [6, 0]);
    it.reload(&upstream(&[&nodes[1], &nodes[0]])).await;
    assert_eq!(spread(&it.proxy, &nodes, &write()).await, [6, 0]);
    assert_eq!(state_of(&it.proxy, &nodes[1]).await.unwrap(), "foreign");
    it.reload(&upstream(&[&nodes[1]])).await;
    assert_eq!(spread(&it.proxy, &nodes, &write()).await, [0, 6]);
}

#[tokio::test]
async fn a_reload_can_bring_the_first_https_node() {
    let (node, authority) = (Node::start(elasticsearch()).unwrap(), Authority::new());
    let serve = Serve::new().env("SSL_CERT_FILE", &authority.file);
    let it = Reloadable::start(serve, &upstream(&[&node])).await;
    let url = authority.sign("127.0.0.1").front(node.address(), None).await;
    it.reload(&format!("upstream = '{url}'\n")).await;
    assert_eq!(it.proxy.status().await["upstream"][0]["url"], url);
    assert_eq!(Request::get("/").send(it.proxy.addr).await.status, 200);
}

#[tokio::test]
async fn discovery_follows_the_nodes_that_take_calls_with_a_clients_login() {
    let mut nodes = three_nodes(Settings { security: true, ..elasticsearch() });
    let manager = nodes[0].add_manager().unwrap();
    let toml = upstream(&[&nodes[0]]) + "discover = '127.0.0.1/32'\n";
    let it = Reloadable::start(Serve::new(), &toml).await;
    let write = write().header("Authorization", &Role::Logstash.authorization());
    write.send(it.proxy.addr).await.assert_items(&[201]);
    for node in &nodes {
        until_state(&it.proxy, node, "up").await;
    }
    assert_eq!(spread(&it.proxy, &nodes, &write).await, [2, 2, 2]);

    // A reload makes the proxy ask again at once.
    nodes[1].stop().await;
    let added = nodes[0].add_node().unwrap();
    it.reload(&toml).await;
    until_state(&it.proxy, &added, "up").await;
    assert_eq!(state_of(&it.proxy, &nodes[1]).await, None);

    nodes[0].set_condition(Condition::Hung);
    until_state(&it.proxy, &nodes[0], "silent").await;
    write.send(it.proxy.addr).await.assert_items(&[201]);
    assert_eq!(manager.arrivals(), []);
}

#[tokio::test]
async fn nothing_is_sent_to_an_address_that_discover_does_not_allow() {
    let nodes = three_nodes(elasticsearch());
    let it = Reloadable::start(Serve::new(), &upstream(&[&nodes[0]])).await;
    assert_eq!(spread(&it.proxy, &nodes, &write()).await, [6, 0, 0]);
    assert_eq!(arrived(&nodes[0], Method::GET, "/_nodes"), 0, "discovery is opt-in");

    it.reload(&(upstream(&[&nodes[0]]) + "discover = ['127.0.1.0/24', '*.test']\n")).await;
    it.proxy.until_logged("`discover` allows the address of none").await;
    assert_eq!(spread(&it.proxy, &nodes, &write()).await, [6, 0, 0]);
    assert_eq!([nodes[1].arrivals(), nodes[2].arrivals()], [[], []]);
}

#[tokio::test]
async fn a_refused_discovery_is_logged_and_leaves_the_listed_nodes_in_use() {
    let nodes = three_nodes(Settings { security: true, ..elasticsearch() });
    let serve = Serve::upstream(&nodes[0].url()).args(["--discover", "127.0.0.1"]);
    let proxy = serve.args(["--username", "gone"]).env("BULKWEIR_PASSWORD", "x").start().await;
    let write = write().header("Authorization", &Role::Admin.authorization());
    assert_eq!(spread(&proxy, &nodes, &write).await, [6, 0, 0]);
    proxy.until_logged("cannot discover nodes: that needs the cluster privilege").await;
    let is_pinged_again = async || arrived(&nodes[0], Method::OPTIONS, "/") >= 2;
    eventually("time has passed", is_pinged_again).await;
    assert_eq!(arrived(&nodes[0], Method::GET, "/_nodes"), 1);
}

#[tokio::test]
async fn a_setting_that_would_allow_too_much_is_refused() {
    for hosts in ["*", "10.0.*", "10.0.0.0/33", "es.example:9200"] {
        let (code, text) = Serve::new().args(["--discover", hosts]).output().await;
        assert!(code == 2 && text.contains("a network such as"), "{hosts}: {text}");
    }
    let serve = Serve::upstream("http://127.0.0.1:1/es").args(["--discover", "127.0.0.1"]);
    assert!(serve.output().await.1.contains("an `upstream` without a path"));
}
