//! The cluster under test, reached directly.

use std::io::Write;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::LazyLock;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::access::Access;
use crate::needs::Features;
use crate::support::Request;
use crate::tunnel;

#[derive(Clone, Copy)]
pub struct Cluster {
    /// Takes plain HTTP. A request without credentials is made as the administrator.
    pub addr: SocketAddr,
    /// Takes plain HTTP, and adds no credentials.
    pub bare: SocketAddr,
    pub access: &'static Access,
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
        static SHARED: LazyLock<Cluster> =
            LazyLock::new(|| Cluster::at(Access::read(|name| std::env::var(name).ok())));
        *SHARED
    }

    fn at(access: Access) -> Self {
        // Leaked, so that a cluster can be copied.
        let access: &Access = Box::leak(Box::new(access));
        let bare = if access.has_tls() { tunnel::open(access, None) } else { access.addr() };
        let addr = access.login.as_deref().map_or(bare, |login| tunnel::open(access, Some(login)));
        Self { addr, bare, access }
    }

    pub fn url(self) -> String {
        format!("http://{}", self.addr)
    }

    pub fn bare_url(self) -> String {
        format!("http://{}", self.bare)
    }

    /// Adds the administrator's credentials, if the cluster needs any.
    pub fn log_in(self, request: Request) -> Request {
        match &self.access.login {
            Some(login) => request.header("Authorization", login),
            None => request,
        }
    }

    /// For calls that must succeed.
    pub async fn call(self, request: Request) -> Value {
        let reply = request.send(self.addr).await;
        assert!(reply.status < 300, "{request:?}\ngave {reply:?}");
        reply.json()
    }

    /// The node's description of itself. `GET /` is in a module that Elasticsearch may lack.
    pub async fn about(self) -> Value {
        let listed = self.call(Request::get("/_nodes/_local/plugins")).await;
        listed["nodes"].as_object().and_then(|nodes| nodes.values().next()).expect("a node").clone()
    }

    pub async fn product(self) -> Product {
        let about = self.about().await;
        // OpenSearch comes in only one flavour, and names none.
        if about["build_flavor"].is_null() {
            return Product::OpenSearch;
        }
        let major = about["version"].as_str().and_then(|it| it.split('.').next()?.parse().ok());
        Product::Elasticsearch { major: major.expect("a version number") }
    }

    pub async fn create_index(self, name: &str, shards: u32) {
        let settings = json!({"settings": {"number_of_shards": shards, "number_of_replicas": 0}});
        self.call(Request::new("PUT", format!("/{name}")).json(&settings)).await;
    }

    /// Makes an empty data stream, whose template must exist.
    pub async fn create_data_stream(self, name: &str) {
        if Features::of(self).await.has("data-streams") {
            self.call(Request::new("PUT", format!("/_data_stream/{name}"))).await;
            return;
        }
        // A write makes the stream, and then fails for having no timestamp.
        let write = Request::bulk(format!("/{name}/_bulk"), "{\"create\":{}}\n{}\n");
        write.send(self.addr).await.assert_items(&[400]);
        let found = self.call(Request::get(format!("/_resolve/index/{name}"))).await;
        assert_eq!(found["data_streams"][0]["name"], name, "{found}");
    }

    /// Deletes the indices and data streams whose names start with `prefix`, and then what PUT
    /// calls made at `paths`, such as templates and pipelines. A server without the data stream
    /// APIs cannot delete a stream, and so keeps whatever one may use.
    pub async fn remove_all(self, prefix: &str, paths: &[&str]) {
        // By name, because a cluster may forbid deleting by wildcard.
        let found =
            self.call(Request::get(format!("/_resolve/index/{prefix}*?expand_wildcards=all")));
        let found = found.await;
        let names = |kind: &str| -> Vec<_> {
            let entries = found[kind].as_array().unwrap().iter();
            let own = entries.filter(|entry| entry["data_stream"].is_null());
            own.map(|entry| escape(entry["name"].as_str().unwrap())).collect()
        };
        let (indices, streams) = (names("indices"), names("data_streams"));
        if !indices.is_empty() {
            self.delete(&indices.join(",")).await;
        }
        if !streams.is_empty() {
            if !Features::of(self).await.has("data-streams") {
                return;
            }
            self.delete(&format!("_data_stream/{}", streams.join(","))).await;
        }
        // Last made first, since one may use another.
        for path in paths.iter().rev() {
            if path.starts_with("/_") && !path.starts_with("/_data_stream") {
                self.delete(&path[1..]).await;
            }
        }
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

pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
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

/// A node of the server that `REAL_SERVER` names, for one test that needs special settings or
/// kills it. Removed on drop.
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
        node_script("start", port, &settings).unwrap();
        let lines = node_script("access", port, &[]).unwrap();
        let access = Access::read(|name| {
            lines.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.into()))
        });
        Self { cluster: Cluster::at(access), port, settings }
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
