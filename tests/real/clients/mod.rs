//! Real client libraries, shippers and tools deliver every document once through the proxy.

mod faults;
mod job;
mod relay;

use bulkweir_loadtest::message::{Outcome, Reply, Request as Received};
use bulkweir_loadtest::server::Server;
use serde_json::Value;
use tempfile::TempDir;

use crate::cluster::{Cluster, Node, Port, Product, report};
use crate::needs::skips;
use crate::support::{Gateway, Proxy, Serve};
pub use job::install;
use job::{Driver, Job, Mode, STORED};

const DOCUMENTS: usize = 1000;

#[tokio::test]
async fn elasticsearch_py() {
    elastic_client("elasticsearch-py", async |job, url| job.python("elastic.py", url).await).await;
}

#[tokio::test]
async fn elasticsearch_js() {
    elastic_client("elasticsearch-js", async |job, url| job.node("elastic.js", url).await).await;
}

#[tokio::test]
async fn elasticsearch_java_9() {
    driven_client(Driver::Java { major: 9 }).await;
}

#[tokio::test]
async fn elasticsearch_java_8() {
    driven_client(Driver::Java { major: 8 }).await;
}

#[tokio::test]
async fn go_elasticsearch() {
    driven_client(Driver::Go).await;
}

async fn driven_client(driver: Driver) {
    let Some(upstream) = Elasticsearch::for_driver(driver).await else { return };
    upstream.takes(async |job, url| job.drive(driver, Mode::Calls, &[url.into()]).await).await;
}

async fn elastic_client(name: &str, run: impl AsyncFn(&Job, &str)) {
    let Some(upstream) = Elasticsearch::for_client(name, 9).await else { return };
    upstream.takes(run).await;
}

/// The shared cluster as Elastic's clients accept it: OpenSearch stands behind a shim.
struct Elasticsearch {
    shim: Option<Gateway>,
}

impl Elasticsearch {
    /// `None`, with a line in the suite's output, if the cluster is too old for the client.
    async fn for_client(name: &str, oldest_major: u32) -> Option<Self> {
        let cluster = Cluster::shared();
        let shim = match cluster.product().await {
            Product::OpenSearch => Some(Gateway::posing_as_elasticsearch(&cluster.url())),
            Product::Elasticsearch { major } if major >= oldest_major => None,
            Product::Elasticsearch { .. } => {
                report(&format!("SKIPPED {name}: needs Elasticsearch {oldest_major}"));
                return None;
            }
        };
        Some(Self { shim })
    }

    async fn for_driver(driver: Driver) -> Option<Self> {
        match driver {
            Driver::Java { major } => Self::for_client("elasticsearch-java", major).await,
            // It names no version in its media types.
            Driver::Go => Self::for_client("go-elasticsearch", 8).await,
        }
    }

    fn url(&self) -> String {
        self.shim.as_ref().map_or(Cluster::shared().url(), Gateway::url)
    }

    /// Fails unless `run` delivers every document once through a proxy.
    async fn takes(&self, run: impl AsyncFn(&Job, &str)) {
        delivers_once(&self.url(), DOCUMENTS, async |job, proxy| run(job, &proxy.url()).await)
            .await;
    }
}

/// Fails unless `run` delivers every document once through a proxy, and again through one that spools.
async fn delivers_once(upstream: &str, documents: usize, run: impl AsyncFn(&Job, &Proxy)) {
    for spools in [false, true] {
        let (mut job, directory) =
            (Job::new(Cluster::shared(), documents).await, TempDir::new().unwrap());
        job.is_spooled = spools;
        let flags = ["--spool", &job.index, "--data-dir", directory.path().to_str().unwrap()];
        let proxy = Serve::upstream(upstream).args(flags.iter().filter(|_| spools)).start().await;
        run(&job, &proxy).await;
        proxy.until_metric("bulkweir_spool_actions", |actions| actions == 0.0).await;
        let spooled = proxy.metric(r#"bulkweir_actions_total{outcome="spooled"}"#).await;
        // Some programs write one of the documents with `create` and `_update`.
        assert_eq!(spooled >= documents as f64 - 1.0, spools, "{spooled} actions were spooled");
        job.assert_delivered_once(&proxy).await;
    }
}

#[tokio::test]
async fn opensearch_py_stays_on_the_proxy_when_it_sniffs() {
    let gateway = Gateway::start(&Cluster::shared().url());
    delivers_once(&gateway.url(), DOCUMENTS, async |job, proxy| {
        job.python("sniffing.py", &proxy.url()).await
    })
    .await;
    let calls = gateway.targets();
    assert!(calls.iter().any(|it| it.starts_with("/_nodes/_all/http")), "no sniff in {calls:?}");
}

#[tokio::test]
async fn scrapy() {
    delivers_once(&Cluster::shared().url(), 200, async |job, proxy| {
        let documents = job.documents.clone();
        let serve = move |request: Received| std::future::ready(page(&documents, request.path()));
        let site = Server::start(([127, 0, 0, 1], 0).into(), serve).unwrap();
        job.python_with("crawl.py", &proxy.url(), &format!("http://{}/", site.address)).await;
    })
    .await;
}

/// `/N` shows document N and links to the next ten. Any other page links to the first.
fn page(documents: &[Value], path: &str) -> Outcome {
    let link = |n| format!(r#"<a href="/{n}">next</a>"#);
    let html = match path[1..].parse::<usize>() {
        Ok(n) => {
            let links: String = (n + 1..documents.len()).take(10).map(link).collect();
            format!("<h1>{n}</h1><p>{}</p>{links}", documents[n]["text"].as_str().unwrap())
        }
        Err(_) => link(0),
    };
    let mut reply = Reply::new(200, html);
    reply.headers.insert("content-type", "text/html; charset=utf-8".parse().unwrap());
    Outcome::Reply(reply)
}

#[tokio::test]
async fn opensearch_benchmark() {
    if skips(&["opensearch"]).await {
        return;
    }
    delivers_once(&Cluster::shared().url(), DOCUMENTS, async |job, proxy| {
        job.python("benchmark.py", &proxy.url()).await
    })
    .await;
}

#[tokio::test]
async fn syslog_ng() {
    delivers_once(&Cluster::shared().url(), DOCUMENTS, async |job, proxy| {
        job.syslog_ng(&proxy.url(), async || proxy.metric(STORED).await >= DOCUMENTS as f64).await;
    })
    .await;
}

#[tokio::test]
async fn rsyslog() {
    delivers_once(&Cluster::shared().url(), DOCUMENTS, async |job, proxy| {
        job.rsyslog(&proxy.url()).await
    })
    .await;
}

#[tokio::test]
async fn rsyslog_loses_nothing_to_a_write_queue_of_one() {
    const LINES: usize = 10_000;
    // The pool is sized by the machine's cores unless it is set.
    let settings = &["thread_pool.write.size=2", "thread_pool.write.queue_size=1"];
    let node = Node::start(Port::ShortQueue, settings);
    let cluster = node.cluster;

    let job = Job::new(cluster, LINES).await;
    let proxy = Proxy::start(&cluster.url()).await;
    job.rsyslog(&proxy.url()).await;
    job.assert_delivered_once(&proxy).await;
    let retried = proxy.metric("bulkweir_retried_actions_total").await;
    assert!(retried > 0.0, "the node rejected nothing, so nothing was tested");

    // Second, so that it has the advantage of a warm node.
    let job = Job::new(cluster, LINES).await;
    job.rsyslog(&cluster.url()).await;
    let lost = LINES - job.collect().await.len();
    report(&format!(
        "rsyslog, {LINES} lines, queue_size=1: {lost} lost direct, none through the proxy \
         ({retried} actions retried)"
    ));
}
