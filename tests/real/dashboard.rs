//! The dashboard in headless Chromium, as an operator sees it on a screen of 1280x720.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::{JoinSet, block_in_place};

use crate::clients::install;
use crate::cluster::{Cluster, Node, Port, unique_name};
use crate::support::{Connection, PATIENCE, Proxy, Request, Serve, ndjson};

const CLIENT: &str = "X-Bulkweir-Client";
const PAUSE: Duration = Duration::from_millis(100);

#[tokio::test(flavor = "multi_thread")]
async fn the_first_screen_tells_which_client_does_which() {
    let cluster = Cluster::shared();
    let (pages, jobs) = (unique_name("pages"), unique_name("jobs"));
    cluster.create_index(&pages, 1).await;
    cluster.create_index(&jobs, 1).await;
    let seen = json!({"seen": true});
    cluster.call(Request::new("PUT", format!("/{pages}/_doc/home")).json(&seen)).await;
    let proxy = Serve::upstream(&cluster.url()).env("BULKWEIR_POLL_INTERVAL", "1s").start().await;

    let mut browser = Browser::open(&proxy);
    let idle = browser.until("it is healthy", |page| page.diagnosis.starts_with("Healthy")).await;
    assert!(idle.clients.is_empty() && !idle.plots[0].rises, "{idle:#?}");

    let update = ndjson([json!({"update": {"_id": "home"}}), json!({"doc": seen})]);
    let loads = repeat(
        proxy.addr,
        [
            new_documents(&pages).header(CLIENT, "alpha"),
            Request::bulk(format!("/{pages}/_bulk"), update).header(CLIENT, "beta"),
            Request::get(format!("/{jobs}/_search")).header(CLIENT, "gamma"),
        ],
    );
    // What each is doing, and which of requested, offered, completed and searches has a rate.
    let expected = [
        ("alpha", "Writing new documents 100% created", [true, true, true, false]),
        ("beta", "Making updates that change nothing 100% no-ops", [true, true, true, false]),
        (
            "gamma",
            "Polling with searches that find nothing 100% of searches empty",
            [false, false, false, true],
        ),
    ];
    let is_figure = |cell: &String| cell.starts_with(|first: char| first.is_ascii_digit());
    let page = browser
        .until("each load is told apart, and plotted", |page| {
            let told = expected.iter().all(|(client, doing, rates)| {
                page.row(client).is_some_and(|row| {
                    row[1] == *doing && row[2..6].iter().map(is_figure).eq(*rates)
                })
            });
            told && page.plots[0].rises && page.sections["nodes"].contains("Write queue")
        })
        .await;
    for (plot, legend) in page.plots.iter().zip(["goodput", "limit", "oldest waiter"]) {
        assert!(plot.text.contains(legend) && plot.text.ends_with("now"), "{page:#?}");
    }
    assert!(page.sections["targets"].contains(&format!("{pages}Protected")), "{page:#?}");
    page.assert_is_sound();

    browser.ask(json!(["select", "beta"]));
    let before = browser.look().sections;
    let page = browser.until("it refreshes", |page| page.sections != before).await;
    assert_eq!(page.selection.trim(), "beta");

    drop((loads, proxy));
    cluster.delete(&format!("{pages},{jobs}")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn names_stay_text_and_in_their_columns() {
    let proxy = Proxy::start(&Cluster::shared().url()).await;
    let markup = "<img src=x onerror=alert()>";
    // The cluster refuses this name, so nothing is created.
    let index = "bulkweir-test-<marquee>x";
    let body = ndjson([json!({"index": {"_index": index}}), json!({})]);
    let names = [markup.to_owned(), "W".repeat(300), "\u{202e}לקוח".to_owned()];
    let write = |name: &String| Request::bulk("/_bulk", body.clone()).header(CLIENT, name);
    let _loads = repeat(proxy.addr, names.iter().map(write));

    let mut browser = Browser::open(&proxy);
    let fails = |row: &Vec<String>| row[1] == "Sending writes that fail 100% failed";
    let page = browser
        .until("all three fail", |page| page.clients.iter().filter(|row| fails(row)).count() == 3)
        .await;
    for text in [markup, index, "WWWWWWWW", "לקוח"] {
        assert!(page.sections["clients"].contains(text), "{text}: {page:#?}");
        assert!(page.sections["totals"].contains(text), "{text}: {page:#?}");
    }
    assert!(page.sections["totals"].contains("invalid_index_name_exception"), "{page:#?}");
    assert!(!page.tags.iter().any(|tag| tag == "img" || tag == "marquee"), "{page:#?}");
    page.assert_is_sound();
}

#[tokio::test(flavor = "multi_thread")]
async fn it_shows_overload_and_then_that_the_proxy_is_gone() {
    // One batch over 8 shards needs more queue entries than the node has.
    let settings = &["thread_pool.write.size=1", "thread_pool.write.queue_size=1"];
    let node = block_in_place(|| Node::start(Port::Dashboard, settings));
    node.cluster.create_index("pressed", 8).await;
    let mut proxy = Proxy::start(&node.cluster.url()).await;
    let loads = repeat(proxy.addr, vec![new_documents("pressed").header(CLIENT, "flood"); 8]);

    let mut browser = Browser::open(&proxy);
    let page = browser
        .until("it shows who overloads the node", |page| {
            let pushed_back = page.row("flood").is_some_and(|row| row[1].contains("pushed back"));
            pushed_back
                && page.diagnosis.starts_with("Overloaded")
                && page.diagnosis.contains("flood")
        })
        .await;
    page.assert_is_sound();

    drop(loads);
    proxy.kill();
    let gone = |page: &Page| page.diagnosis.contains("The proxy cannot be reached");
    let page = browser.until("it says that the proxy is gone", gone).await;
    assert!(page.row("flood").is_some(), "the last figures stay: {page:#?}");
}

fn new_documents(index: &str) -> Request {
    let lines = (0..50).flat_map(|n| [json!({"index": {}}), json!({"n": n})]);
    Request::bulk(format!("/{index}/_bulk"), ndjson(lines))
}

/// Sends each request again and again, until the result is dropped.
fn repeat(to: SocketAddr, requests: impl IntoIterator<Item = Request>) -> JoinSet<()> {
    let send = move |request| async move {
        let mut connection = Connection::open(to).await.unwrap();
        while connection.send(&request).await.is_ok() {
            tokio::time::sleep(PAUSE).await;
        }
    };
    requests.into_iter().map(send).collect()
}

/// `diagnosis`, `clients` and the plots' text hold only what is visible without scrolling.
#[derive(Debug, Deserialize)]
struct Page {
    diagnosis: String,
    /// Rows of cells.
    clients: Vec<Vec<String>>,
    plots: Vec<Plot>,
    /// All the text of each section, by its id.
    sections: BTreeMap<String, String>,
    tags: Vec<String>,
    overflows: bool,
    selection: String,
    /// Console messages, exceptions and requests to anything but the admin port, since it opened.
    complaints: Vec<String>,
}

#[derive(Debug, Deserialize)]
struct Plot {
    text: String,
    rises: bool,
}

impl Page {
    fn row(&self, client: &str) -> Option<&Vec<String>> {
        self.clients.iter().find(|row| row[0].split(' ').next() == Some(client))
    }

    fn assert_is_sound(&self) {
        assert!(self.complaints.is_empty() && !self.overflows, "{self:#?}");
    }
}

/// `clients/browser.js`, showing a proxy's dashboard.
struct Browser {
    driver: Child,
    answers: BufReader<ChildStdout>,
}

impl Browser {
    fn open(proxy: &Proxy) -> Self {
        let clients = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/clients");
        block_in_place(|| install("javascript"));
        let mut driver = Command::new("node")
            .args([format!("{clients}/browser.js"), format!("http://{}/", proxy.admin)])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("running node");
        Self { answers: BufReader::new(driver.stdout.take().unwrap()), driver }
    }

    fn ask(&mut self, command: Value) -> Value {
        let mut answer = String::new();
        writeln!(self.driver.stdin.as_mut().unwrap(), "{command}").unwrap();
        block_in_place(|| self.answers.read_line(&mut answer)).unwrap();
        serde_json::from_str(&answer).expect("an answer from the browser")
    }

    fn look(&mut self) -> Page {
        serde_json::from_value(self.ask(json!(["look"]))).unwrap()
    }

    async fn until(&mut self, what: &str, reached: impl Fn(&Page) -> bool) -> Page {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let page = self.look();
            if reached(&page) {
                return page;
            }
            assert!(Instant::now() < deadline, "gave up waiting until {what}: {page:#?}");
            tokio::time::sleep(PAUSE).await;
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // This closes the driver's input, upon which it closes Chromium.
        let _ = self.driver.wait();
    }
}
