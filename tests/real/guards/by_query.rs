//! The cap and the rate for update-by-query, delete-by-query and reindex.

use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::tasks::{self, GLANCE, Task};
use super::{filled, guarded, node_count, post, status, total};
use crate::cluster::{Cluster, report};
use crate::needs::skips;
use crate::support::{Gateway, PATIENCE, Proxy, Request, eventually};

/// So many that a throttled task runs until it is cancelled.
const ENDLESS: u64 = 5_000;
const MINUTE: Duration = Duration::from_secs(60);

fn detached(index: &str, query: &str, body: &Value) -> Request {
    post(
        format!("/{index}/_update_by_query?wait_for_completion=false&conflicts=proceed{query}"),
        body,
    )
}

/// The id of the task that a detached call started. A 429 is retried.
async fn start(call: &Request, to: SocketAddr) -> String {
    let deadline = Instant::now() + 2 * PATIENCE;
    loop {
        let reply = call.send(to).await;
        if reply.status != 429 {
            assert_eq!(reply.status, 200, "{reply:?}");
            return reply.json()["task"].as_str().expect("a task's id").to_owned();
        }
        assert!(Instant::now() < deadline, "never admitted: {reply:?}");
        sleep(Duration::from_secs(1)).await;
    }
}

async fn assert_refused(call: &Request, proxy: &Proxy) {
    let reply = call.clone().header("User-Agent", "hasty").send(proxy.addr).await;
    assert_eq!(reply.status, 429, "{call:?}\ngave {reply:?}");
    assert!(reply.header("Retry-After").is_some(), "{reply:?}");
    assert!(reply.text().contains("by_query_tasks"), "{reply:?}");
}

fn is_about(rate: f64, expected: f64) -> bool {
    (rate / expected - 1.0).abs() < 0.02
}

pub async fn crowd() {
    const CALLS: u64 = 58;
    // 75 s of work, so that it cannot be done within the minute at a rate that passes.
    const EACH: u64 = 65;
    let index = filled("crowd", 1, CALLS * EACH).await;
    let proxy = guarded(&index, "by_query_tasks = 2\nby_query_rate = 50").start().await;
    let updated = async || node_count(&index, "indexing", "index_total").await - CALLS * EACH;

    let began = Instant::now();
    let client = |n| {
        let range = json!({"query": {"range": {"n": {"gte": n * EACH, "lt": (n + 1) * EACH}}}});
        let (call, to) = (detached(&index, "", &range), proxy.addr);
        async move { start(&call, to).await }
    };
    let clients = tokio::spawn((0..CALLS).map(client).collect::<JoinSet<_>>().join_all());
    let (mut most, mut rate) = (0, None);
    loop {
        let all_started = clients.is_finished();
        let running = tasks::running(&index).await;
        assert!(running.len() <= 2, "{running:?}");
        most = most.max(running.len());
        if rate.is_none() && began.elapsed() >= MINUTE {
            rate = Some(updated().await as f64 / began.elapsed().as_secs_f64());
        }
        if all_started && running.is_empty() {
            break;
        }
        assert!(began.elapsed() < 3 * PATIENCE, "still running: {running:?}");
        sleep(GLANCE).await;
    }
    let (took, ids) = (began.elapsed(), clients.await.unwrap());
    let rate = rate.unwrap_or_else(|| panic!("all was done in {took:?}"));
    report(&format!(
        "{CALLS} update-by-query calls: done in {took:.1?}, at most {most} at once, {rate:.1} \
         documents a second over a minute, {} refusals",
        total(&proxy, "by_query_refused").await
    ));

    for id in ids {
        let task = Cluster::shared().call(Request::get(format!("/_tasks/{id}"))).await;
        assert_eq!(task["response"]["updated"], EACH, "{task}");
    }
    assert_eq!(updated().await, CALLS * EACH, "a call ran twice");
    Cluster::shared().delete(&index).await;
    assert_eq!(most, 2);
    assert!((40.0..=60.0).contains(&rate), "{rate}");
    assert!(total(&proxy, "by_query_refused").await > 0, "no client had to retry");
}

#[tokio::test]
async fn a_restarted_proxy_counts_the_tasks_that_still_run() {
    if skips(&["reindex"]).await {
        return;
    }
    let index = filled("restart", 1, ENDLESS).await;
    let serve = || guarded(&index, "by_query_tasks = 2\nby_query_rate = 10");
    let call = detached(&index, "", &json!({}));
    let mut first = serve().start().await;
    let ids = [start(&call, first.addr).await, start(&call, first.addr).await];
    first.kill();

    let without_polling = serve().env("BULKWEIR_POLL_INTERVAL", "0s").start().await;
    assert_refused(&call, &without_polling).await;
    drop(without_polling);
    let second = serve().start().await;
    assert_refused(&call, &second).await;
    assert_eq!(tasks::running(&index).await.len(), 2);

    let freed = Instant::now();
    tasks::cancel(&ids[0]).await;
    start(&call, second.addr).await;
    report(&format!("after a restart: a freed place was taken in {:.1?}", freed.elapsed()));
    assert_eq!(tasks::running(&index).await.len(), 2);
    tasks::clear(&index).await;
}

#[tokio::test]
async fn a_task_started_around_the_proxy_is_shown_and_takes_a_place() {
    if skips(&["reindex"]).await {
        return;
    }
    let index = filled("around", 1, ENDLESS).await;
    let serve = guarded(&index, "by_query_tasks = 1").env("BULKWEIR_POLL_INTERVAL", "1s");
    let proxy = serve.start().await;
    let call = detached(&index, "&requests_per_second=5&scroll_size=5", &json!({}));
    let (id, began) = (start(&call, Cluster::shared().addr).await, Instant::now());

    let mut shown = Value::Null;
    eventually("/status shows the task at work", async || {
        let running = status(&proxy).await["tasks"]["running"].take();
        let task = running.as_array().unwrap().iter().find(|task| task["id"] == *id);
        shown = task.cloned().unwrap_or_default();
        shown["done"].as_u64() > Some(0)
    })
    .await;
    report(&format!("a task started around the proxy was shown in {:.1?}", began.elapsed()));
    let expected = json!({"kind": "update_by_query", "indices": [index], "client": null,
        "rate": 5.0, "total": ENDLESS});
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(shown[field], *value, "{field} of {shown}");
    }
    assert_refused(&call, &proxy).await;
    tasks::cancel(&id).await;
    start(&call, proxy.addr).await;
    assert_eq!(tasks::running(&index).await.len(), 1);
    tasks::clear(&index).await;
}

#[tokio::test]
async fn a_task_that_is_left_alone_gets_the_whole_rate() {
    if skips(&["reindex"]).await {
        return;
    }
    let index = filled("alone", 1, ENDLESS).await;
    let proxy = guarded(&index, "by_query_tasks = 2\nby_query_rate = 20").start().await;
    let call = detached(&index, "", &json!({}));
    let ids = [start(&call, proxy.addr).await, start(&call, proxy.addr).await];
    let halves = |all: &[Task]| all.len() == 2 && all.iter().all(|task| is_about(task.rate, 10.0));
    tasks::until("each task has half of the rate", &index, halves).await;

    let left = Instant::now();
    tasks::cancel(&ids[0]).await;
    let whole = |all: &[Task]| matches!(all, [task] if is_about(task.rate, 20.0));
    tasks::until("the other task has the whole rate", &index, whole).await;
    report(&format!("a task left alone had the whole rate in {:.1?}", left.elapsed()));
    tasks::clear(&index).await;
}

#[tokio::test]
async fn every_kind_of_blocking_call_is_capped_and_throttled() {
    if skips(&["reindex"]).await {
        return;
    }
    fn on(index: &str, call: &str) -> Request {
        post(format!("/{index}/{call}"), &json!({"query": {"match_all": {}}}))
    }
    fn reindex(index: &str) -> Request {
        let (source, copy) = (json!({"index": index, "size": 1000}), format!("{index}-copy"));
        post("/_reindex".into(), &json!({"source": source, "dest": {"index": copy}}))
    }
    fn gzipped(request: Request) -> Request {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&request.body).unwrap();
        request.header("Content-Encoding", "gzip").body(encoder.finish().unwrap())
    }
    const GREEDY: &str = "_update_by_query?requests_per_second=-1&scroll_size=1000";
    tokio::join!(
        blocking("update", "updated", 0, |index| on(index, "_update_by_query")),
        blocking("greedy", "updated", 0, |index| on(index, GREEDY)),
        blocking("delete", "deleted", 0, |index| on(index, "_delete_by_query")),
        blocking("reindex", "created", 0, reindex),
        blocking("gzipped-reindex", "created", 0, |index| gzipped(reindex(index))),
        blocking("sliced", "updated", 4, |index| on(index, "_update_by_query?slices=4")),
        blocking("auto-sliced", "deleted", 2, |index| on(index, "_delete_by_query?slices=auto")),
    );
}

/// `result` is the member of the reply that counts this kind's documents.
async fn blocking(kind: &str, result: &str, slices: usize, call: fn(&str) -> Request) {
    const DOCUMENTS: u64 = 240;
    const RATE: f64 = 20.0;
    let index = filled(kind, 2, DOCUMENTS).await;
    let proxy =
        guarded(&index, &format!("by_query_tasks = 1\nby_query_rate = {RATE}")).start().await;
    let (call, began) = (call(&index), Instant::now());
    let (reply, ()) = tokio::join!(call.send(proxy.addr), async {
        let throttled = |all: &[Task]| matches!(all, [task] if task.slices == slices && is_about(task.rate, RATE));
        tasks::until(&format!("{kind} runs at the rate"), &index, throttled).await;
        assert_refused(&call, &proxy).await;
    });
    let rate = DOCUMENTS as f64 / began.elapsed().as_secs_f64();
    assert_eq!((reply.status, &reply.json()[result]), (200, &json!(DOCUMENTS)), "{reply:?}");
    let batch = DOCUMENTS as f64 / reply.json()["batches"].as_f64().unwrap();
    report(&format!("blocking {kind}: {rate:.1} documents a second of {RATE}, {batch:.0} a batch"));
    assert!(rate <= 1.2 * RATE, "{kind}: {rate}");
    // The node pauses only between batches, and each slice has a batch of its own.
    assert!(batch * slices.max(1) as f64 <= 2.0 * RATE, "{kind}: bursts of {batch}");

    let counted = async || total(&proxy, "by_query_documents").await == DOCUMENTS;
    eventually(&format!("the documents of {kind} are counted"), counted).await;
    Cluster::shared().call(Request::get(format!("/{index}/_refresh"))).await;
    let mut again = call.clone();
    again.target += if call.target.contains('?') { "&max_docs=4" } else { "?max_docs=4" };
    assert_eq!(again.send(proxy.addr).await.status, 200, "{kind} kept its place");
    Cluster::shared().delete(&format!("{index},{index}-copy?ignore_unavailable=true")).await;
}

#[tokio::test]
async fn without_a_guard_calls_are_only_counted() {
    if skips(&["reindex"]).await {
        return;
    }
    let index = filled("unguarded", 1, 700).await;
    let gateway = Gateway::start(&Cluster::shared().url());
    let proxy = Proxy::start(&gateway.url()).await;

    let copy = format!("{index}-copy");
    let body = json!({"source": {"index": index, "size": 350}, "dest": {"index": copy}});
    let reindex = post("/_reindex".into(), &body);
    let reply = reindex.send(proxy.addr).await.json();
    assert_eq!((&reply["batches"], &reply["requests_per_second"]), (&json!(2), &json!(-1.0)));
    let counted = async || total(&proxy, "by_query_documents").await == 700;
    eventually("the documents are counted", counted).await;

    let slow = detached(&index, "&scroll_size=3&requests_per_second=1.5", &json!({}));
    for _ in 0..4 {
        start(&slow, proxy.addr).await;
    }
    let untouched = |all: &[Task]| all.len() == 4 && all.iter().all(|task| task.rate == 1.5);
    tasks::until("all run at their own rate", &index, untouched).await;
    let mut arrived = gateway.targets();
    arrived.retain(|target| target.contains("_by_query") || target.starts_with("/_reindex"));
    assert_eq!(arrived, [&reindex, &slow, &slow, &slow, &slow].map(|call| call.target.clone()));
    assert_eq!(total(&proxy, "by_query_calls").await, 5);
    report("without a guard: 5 calls arrived unchanged, and 4 tasks ran at once");
    tasks::clear(&index).await;
    Cluster::shared().delete(&copy).await;
}
