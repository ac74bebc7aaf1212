//! The cluster under test, reached directly.

use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::Request;

#[derive(Clone, Copy)]
pub struct Cluster {
    pub addr: SocketAddr,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    OpenSearch,
    Elasticsearch { major: u32 },
}

impl Cluster {
    /// The cluster that `tests/real/run` started or was given. It may be somebody's own, so touch
    /// nothing there whose name does not come from [`unique_name`].
    pub fn shared() -> Self {
        let url = std::env::var("REAL_URL").expect("REAL_URL is not set: use tests/real/run");
        Self::at(&url)
    }

    fn at(url: &str) -> Self {
        let addr = url
            .strip_prefix("http://")
            .and_then(|rest| rest.trim_end_matches('/').to_socket_addrs().ok())
            // `localhost` may resolve to ::1 first, where a node often does not listen.
            .and_then(|addrs| addrs.min_by_key(SocketAddr::is_ipv6))
            .unwrap_or_else(|| panic!("{url} is not a resolvable http://HOST:PORT"));
        Self { addr }
    }

    pub fn url(self) -> String {
        format!("http://{}", self.addr)
    }

    /// For calls that must succeed.
    pub async fn call(self, request: Request) -> Value {
        let reply = request.send(self.addr).await;
        assert!(reply.status < 300, "{request:?}\ngave {reply:?}");
        reply.json()
    }

    pub async fn product(self) -> Product {
        let version = &self.call(Request::get("/")).await["version"];
        if version["distribution"] == "opensearch" {
            return Product::OpenSearch;
        }
        let major = version["number"].as_str().and_then(|it| it.split('.').next()?.parse().ok());
        Product::Elasticsearch { major: major.expect("a version number") }
    }

    /// If it is not, the suite's output says that `what` was skipped.
    pub async fn is_opensearch_or_skip(self, what: &str) -> bool {
        let is_opensearch = self.product().await == Product::OpenSearch;
        if !is_opensearch {
            report(&format!("SKIPPED {what}: needs OpenSearch"));
        }
        is_opensearch
    }

    pub async fn create_index(self, name: &str, shards: u32) {
        let settings = json!({"settings": {"number_of_shards": shards, "number_of_replicas": 0}});
        self.call(Request::new("PUT", format!("/{name}")).json(&settings)).await;
    }

    pub async fn delete(self, target: &str) {
        self.call(Request::new("DELETE", format!("/{target}"))).await;
    }

    /// Fails unless a get by id finds every one of `ids`.
    pub async fn assert_holds(self, index: &str, ids: &[String]) {
        let target = format!("/{index}/_mget?_source=false");
        let found = self.call(Request::new("POST", target).json(&json!({"ids": ids}))).await;
        let documents = found["docs"].as_array().expect("documents");
        assert_eq!(documents.len(), ids.len());
        documents.iter().for_each(|document| assert_eq!(document["found"], true, "{document}"));
    }

    /// Every document in the indices that `pattern` matches, as search hits.
    pub async fn hits(self, pattern: &str, mut search: Value) -> Vec<Value> {
        self.call(Request::new("POST", format!("/{pattern}/_refresh"))).await;
        search["size"] = json!(10_000);
        search["version"] = json!(true);
        search["track_total_hits"] = json!(true);
        let target = format!("/{pattern}/_search?allow_partial_search_results=false");
        let found = self.call(Request::new("POST", target).json(&search)).await;
        let hits = found["hits"]["hits"].as_array().expect("search hits");
        assert_eq!(found["hits"]["total"]["value"], hits.len(), "over a page");
        hits.clone()
    }
}

/// Shows a line even if the test passes: the harness captures only the printing macros.
pub fn report(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

pub fn unique_name(purpose: &str) -> String {
    format!("bulkweir-test-{:08x}-{purpose}", fastrand::u32(..))
}

/// Tests run in parallel, so each that starts a node has its own offset from `REAL_BASE_PORT`.
#[derive(Clone, Copy)]
pub enum Port {
    Strict = 1,
    FullQueue = 2,
    FullMemory = 3,
    Restart = 4,
    Chaos = 5,
    ShortQueue = 6,
    Polling = 7,
    Dashboard = 8,
    RaisedLimits = 9,
    /// And the next five: three for HTTP, and three for the nodes' calls to each other.
    Three = 10,
    RedIndices = 16,
}

impl Port {
    fn number(self) -> u16 {
        let base = std::env::var("REAL_BASE_PORT").ok().and_then(|base| base.parse::<u16>().ok());
        base.expect("REAL_BASE_PORT is not a port: use tests/real/run") + self as u16
    }
}

/// An OpenSearch node for one test that needs special settings or kills it. Removed on drop.
pub struct Node {
    pub cluster: Cluster,
    port: u16,
    settings: Vec<String>,
}

impl Node {
    /// Blocks the thread until the node takes writes.
    pub fn start(port: Port, settings: &[&str]) -> Self {
        Self::start_on(port.number(), settings.iter().map(ToString::to_string).collect())
    }

    /// One cluster, whose nodes are named by their positions.
    pub fn start_three() -> [Self; 3] {
        let first = Port::Three.number();
        let seeds = [3, 4, 5].map(|n| format!("127.0.0.1:{}", first + n)).join(",");
        let start = |n: u16| {
            let settings = vec![
                format!("cluster.name=bulkweir-test-{first}"),
                format!("node.name={n}"),
                format!("transport.port={}", first + 3 + n),
                format!("discovery.seed_hosts={seeds}"),
                "discovery.type=zen".into(),
                "cluster.initial_cluster_manager_nodes=0,1,2".into(),
            ];
            std::thread::spawn(move || Self::start_on(first + n, settings))
        };
        [0, 1, 2].map(start).map(|starting| starting.join().unwrap())
    }

    fn start_on(port: u16, settings: Vec<String>) -> Self {
        let url = node_script("start", port, &settings).unwrap();
        Self { cluster: Cluster::at(url.trim()), port, settings }
    }

    /// SIGKILL. The data stays for [`Self::restart`].
    pub fn crash(&self) {
        node_script("crash", self.port, &[]).unwrap();
    }

    /// SIGTERM, and returns once it has shut down.
    pub fn quit(&self) {
        node_script("quit", self.port, &[]).unwrap();
    }

    /// SIGSTOP.
    pub fn freeze(&self) {
        node_script("freeze", self.port, &[]).unwrap();
    }

    pub fn thaw(&self) {
        node_script("thaw", self.port, &[]).unwrap();
    }

    /// The end of it.
    pub fn log(&self) -> String {
        node_script("log", self.port, &[]).unwrap_or_default()
    }

    pub fn restart(&self) {
        node_script("start", self.port, &self.settings).unwrap();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- log of the node on {} ---\n{}", self.port, self.log());
        }
        if let Err(error) = node_script("stop", self.port, &[]) {
            eprintln!("{error}");
        }
    }
}

fn node_script(action: &str, port: u16, settings: &[String]) -> anyhow::Result<String> {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/node"))
        .args([action, &port.to_string()])
        .args(settings)
        .output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(output.status.success(), "node {action}: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}
