//! Empty answers are reused, until a write could change them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use super::{guarded, node_count, post, write_one};
use crate::cluster::{Cluster, report, unique_name};
use crate::support::{PATIENCE, Proxy, Reply, Request, eventually};

const WORKERS: u32 = 8;
const PAUSE: Duration = Duration::from_millis(500);

fn poll(target: &str) -> Request {
    post(format!("/{target}/_search"), &json!({"query": {"term": {"n": 1}}}))
}

fn has_hits(reply: &Reply) -> bool {
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.json()["hits"]["hits"] != json!([])
}

/// Each worker polls twice a second, up to `polls` times, and returns when it first got a hit.
fn workers(to: SocketAddr, target: &str, polls: u32) -> JoinSet<Option<Instant>> {
    let worker = |number| {
        let request = poll(target).header("X-Bulkweir-Client", &format!("worker-{number}"));
        async move {
            sleep(PAUSE * number / WORKERS).await;
            let mut ticks = interval(PAUSE);
            for _ in 0..polls {
                ticks.tick().await;
                if has_hits(&request.send(to).await) {
                    return Some(Instant::now());
                }
            }
            None
        }
    };
    (0..WORKERS).map(worker).collect()
}

pub async fn idle_workers() {
    // 42 s, so that the second phase begins early in a lease, which cannot then end by itself.
    const POLLS: u32 = 84;
    let (cluster, index) = (Cluster::shared(), unique_name("idle"));
    cluster.create_index(&index, 1).await;
    let proxy = guarded(&index, "search_lease = '10s'").start().await;

    let found = workers(proxy.addr, &index, POLLS).join_all().await;
    assert!(found.iter().all(Option::is_none));
    let (sent, arrived) = (WORKERS * POLLS, node_count(&index, "search", "query_total").await);
    let saved = 1.0 - arrived as f64 / f64::from(sent);
    report(&format!(
        "idle workers: {arrived} of {sent} searches reached the node, {:.2}% fewer",
        100.0 * saved
    ));
    assert!(saved >= 0.99);
    assert!(arrived >= 4, "leases outlasted their 10 s");

    assert_found_soon("to the index", &proxy, &index, &index).await;
    cluster.delete(&index).await;
}

/// Writes a document during a lease. Every worker has to find it within 2 s, or, where the node
/// itself takes over a second to show it, within a second of that.
async fn assert_found_soon(how: &str, proxy: &Proxy, searched: &str, written: &str) {
    let is_reused =
        async || poll(searched).send(proxy.addr).await.header("X-Bulkweir-Lease") == Some("reused");
    eventually("an answer is reused", is_reused).await;
    let polling = workers(proxy.addr, searched, PATIENCE.div_duration_f32(PAUSE) as u32);
    write_one(proxy.addr, written).await;
    let wrote = Instant::now();
    eventually("the node shows the document", async || {
        sleep(Duration::from_millis(40)).await;
        has_hits(&poll(searched).send(Cluster::shared().addr).await)
    })
    .await;
    let direct = wrote.elapsed();
    let found = polling.join_all().await.into_iter().map(|at| at.expect("a hit"));
    let last = found.max().unwrap() - wrote;
    report(&format!("a write {how}: all workers found it in {last:.2?}; direct, {direct:.2?}"));
    let second = Duration::from_secs(1);
    assert!(last <= direct.max(second) + second, "{how}");
}

#[tokio::test]
async fn a_write_ends_the_lease_under_any_name_and_refresh_interval() {
    enum Name {
        Index,
        Alias,
    }
    let case = async |how, refresh_interval, searched, written| {
        let (cluster, index, alias) = (Cluster::shared(), unique_name("own"), unique_name("alias"));
        let name = |name| match name {
            Name::Index => &index,
            Name::Alias => &alias,
        };
        let (searched, written) = (name(searched), name(written));
        let proxy = guarded(searched, "search_lease = '60s'").start().await;
        let settings = json!({"number_of_replicas": 0, "refresh_interval": refresh_interval});
        let definition = json!({"settings": settings, "aliases": {&alias: {}}});
        cluster.call(Request::new("PUT", format!("/{index}")).json(&definition)).await;
        assert_found_soon(how, &proxy, searched, written).await;
        cluster.delete(&index).await;
    };
    tokio::join!(
        case("through an alias", "1s", Name::Index, Name::Alias),
        case("to the index behind a polled alias", "1s", Name::Alias, Name::Index),
        case("with an 8 s refresh", "8s", Name::Index, Name::Index),
        case("through an alias, with an 8 s refresh", "8s", Name::Index, Name::Alias),
    );
}
