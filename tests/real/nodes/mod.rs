//! Three nodes with replicas. Clients write through the proxy and direct, under the same faults.

mod writers;

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::task::JoinSet;

use self::writers::{Kind, Writers};
use crate::cluster::{Cluster, Node, report};
use crate::support::{Failure, Proxy, Request, Serve, eventually};

/// How much longer than direct a client may wait.
const MARGIN: Duration = Duration::from_secs(5);
/// After this, a hung node must get no call.
const EJECTION: Duration = Duration::from_secs(10);
const WHOLE: &str = "/_cluster/health?wait_for_status=green&wait_for_nodes=3&timeout=1s";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Freeze,
    KillManager,
    RollingRestart,
}

/// One test, since a cluster takes long to start. Its own thread blocks while nodes start.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_fault_of_one_node_is_worse_through_the_proxy_than_direct() {
    let nodes = Node::start_three();
    // It is told of one node, and finds the others.
    let serve = Serve::upstream(&nodes[0].cluster.url()).args(["--discover", "127.0.0.1"]);
    let rig = Rig { proxy: serve.start().await, nodes };
    for fault in [Fault::Freeze, Fault::Kill, Fault::KillManager, Fault::RollingRestart] {
        rig.compare_under(fault).await;
    }
}

struct Rig {
    proxy: Proxy,
    nodes: [Node; 3],
}

/// For each kind, the writers through the proxy and those that write direct.
type Pairs = Vec<(Kind, [Writers; 2])>;

impl Rig {
    async fn compare_under(&self, fault: Fault) {
        let (cluster, mut pairs) = (self.nodes[0].cluster, Pairs::new());
        let direct = self.nodes.each_ref().map(|node| node.cluster.addr);
        let manager = self.manager().await;
        let victim = if fault == Fault::KillManager { manager } else { (manager + 1) % 3 };
        for kind in [Kind::Logs, Kind::Revisions] {
            // A frozen primary that thaws passes on writes which the cluster has since repeated
            // elsewhere. That misorders them direct too, and would hide what the proxy does.
            let avoided = (fault == Fault::Freeze && kind == Kind::Revisions).then_some(victim);
            let index = |path| format!("{fault:?}-{kind:?}-{path}").to_lowercase();
            for path in ["proxy", "direct"] {
                create_index(cluster, &index(path), avoided).await;
            }
            let proxied = Writers::start(kind, index("proxy"), &[self.proxy.addr]);
            pairs.push((kind, [proxied, Writers::start(kind, index("direct"), &direct)]));
        }
        self.until_whole(&pairs).await;
        self.inject(fault, victim, &pairs).await;

        for (kind, [proxied, direct]) in &mut pairs {
            let waits = [proxied.stop().await, direct.stop().await];
            let audits = [proxied.audit(cluster).await, direct.audit(cluster).await];
            for ((path, waits), audit) in ["proxy", "direct"].iter().zip(&waits).zip(&audits) {
                let (longest, resends) = (waits.longest, waits.resends);
                report(&format!(
                    "{fault:?}, {kind:?}, {path}: longest wait {longest:.1?}, {resends} re-sends, {audit:?}"
                ));
            }
            let audit = &audits[0];
            assert_eq!(
                [audit.lost, audit.duplicated, audit.misordered],
                [0; 3],
                "{fault:?}, {kind:?}"
            );
            assert!(waits[0].longest <= waits[1].longest + MARGIN, "{fault:?}, {kind:?}");
        }
        cluster.delete(&format!("{fault:?}-*").to_lowercase()).await;
    }

    async fn inject(&self, fault: Fault, victim: usize, pairs: &Pairs) {
        match fault {
            Fault::Kill | Fault::KillManager => self.restart(victim, Node::crash, pairs).await,
            Fault::RollingRestart => {
                for node in 0..3 {
                    self.restart(node, Node::quit, pairs).await;
                }
            }
            Fault::Freeze => self.freeze(&self.nodes[victim], pairs).await,
        }
    }

    async fn restart(&self, node: usize, stop: fn(&Node), pairs: &Pairs) {
        stop(&self.nodes[node]);
        until_progress(pairs).await;
        self.nodes[node].restart();
        self.until_whole(pairs).await;
    }

    async fn freeze(&self, node: &Node, pairs: &Pairs) {
        node.freeze();
        let frozen = Instant::now();
        eventually("the node is ejected", async || self.nodes_up().await < 3).await;
        report(&format!("Freeze: ejected after {:.1?}", frozen.elapsed()));
        tokio::time::sleep_until((frozen + EJECTION).into()).await;
        // A forwarded call is never abandoned, so one that went to the frozen node would hang.
        let proxy = self.proxy.addr;
        let call = |_| async move { Request::get("/").send(proxy).await.status };
        assert_eq!((0..60).map(call).collect::<JoinSet<_>>().join_all().await, [200; 60]);

        // The cluster drops the node after about 30 s. Revisions that it holds wait for the thaw.
        for writers in &pairs[0].1 {
            writers.until_progress().await;
        }
        node.thaw();
        // The server may not survive its thaw, which is no fault of the proxy's.
        let health = Request::get(WHOLE);
        let is_back = async || match health.try_send(node.cluster.addr).await {
            Err(Failure::Connect(_)) => {
                report(&format!("Freeze: the node ended after its thaw:\n{}", node.log()));
                node.crash();
                node.restart();
                true
            }
            reply => reply.is_ok_and(|reply| reply.status == 200),
        };
        eventually("the node is back", is_back).await;
        self.until_whole(pairs).await;
    }

    /// Until every copy is in place, the proxy uses every node, and every writer gets on.
    async fn until_whole(&self, pairs: &Pairs) {
        let health = Request::get(WHOLE);
        for node in &self.nodes {
            let is_green = async || health.send(node.cluster.addr).await.status == 200;
            eventually("the cluster is green", is_green).await;
        }
        eventually("every node is used", async || self.nodes_up().await == 3).await;
        until_progress(pairs).await;
    }

    async fn nodes_up(&self) -> usize {
        let status = self.proxy.status().await;
        status["upstream"].as_array().unwrap().iter().filter(|node| node["state"] == "up").count()
    }

    async fn manager(&self) -> usize {
        let found =
            self.nodes[0].cluster.call(Request::get("/_cat/cluster_manager?format=json")).await;
        found[0]["node"].as_str().unwrap().parse().unwrap()
    }
}

async fn until_progress(pairs: &Pairs) {
    for writers in pairs.iter().flat_map(|(_, both)| both) {
        writers.until_progress().await;
    }
}

/// The node `avoided` gets none of its shards.
async fn create_index(cluster: Cluster, name: &str, avoided: Option<usize>) {
    let properties = json!({"writer": {"type": "integer"}});
    let body = json!({"settings": {"number_of_shards": 3, "number_of_replicas": 1,
        "routing.allocation.exclude._name": avoided.map_or("none".into(), |it| it.to_string())},
        "mappings": {"dynamic": false, "properties": properties}});
    cluster.call(Request::new("PUT", format!("/{name}")).json(&body)).await;
}
