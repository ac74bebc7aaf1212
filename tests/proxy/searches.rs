//! Searches are counted, partial results are flagged, and only empty answers are reused.

use std::future::ready;
use std::sync::{Arc, Mutex};

use http::Method;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::bodies::{create_in, documents, gzip};
use crate::canned::Canned;
use crate::rig::{Pending, Rig};
use crate::support::{Proxy, Reply, Request, Serve};

const LEASE: &str = "[[index]]\npattern = 't*'\nsearch_lease = '1h'\n";
const LASTING: &str =
    "[[index]]\npattern = 't*'\nsearch_lease = '1h'\nlease_ends_on_write = false\n";
const EMPTY: &str = r#"{"timed_out":false,"_shards":{"total":1,"successful":1,"failed":0},"hits":{"total":{"value":0,"relation":"eq"},"hits":[]}}"#;

fn search() -> Request {
    Request::new("POST", "/t/_search").json(&json!({"query": {"match_all": {}}}))
}

fn is_reused(reply: &Reply) -> bool {
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.header("x-bulkweir-lease").is_some()
}

async fn with_empty_index(toml: &str) -> Rig {
    let rig = Rig::with(toml).await;
    rig.put("/t", json!({"aliases": {"jobs": {}}}));
    rig
}

fn searches_at_node(rig: &Rig) -> usize {
    rig.node
        .requests()
        .iter()
        .filter(|it| it.method == Method::POST && it.target.contains("_search"))
        .count()
}

#[tokio::test]
async fn without_a_rule_empty_searches_are_only_counted() {
    let rig = with_empty_index("").await;
    for request in [search(), search(), documents("a", 1), search(), search().at("/absent/_search")]
    {
        rig.send(&request).await;
    }
    assert_eq!(searches_at_node(&rig), 4);
    for (kind, count) in [("", 4.0), ("empty_", 2.0), ("failed_", 1.0), ("reused_", 0.0)] {
        assert_eq!(
            rig.proxy.metric(&format!("bulkweir_{kind}searches_total")).await,
            count,
            "{kind}"
        );
    }
}

#[tokio::test]
async fn identical_searches_share_one_call_and_no_other_does() {
    let rig = with_empty_index(LEASE).await;
    let own = |n: usize| search().header("X-Opaque-Id", &n.to_string());
    let together: Vec<_> = (0..20).map(|n| Pending::send(&own(n), rig.proxy.addr)).collect();
    for pending in together {
        assert_eq!(pending.reply().await.json()["hits"]["hits"], json!([]));
    }
    assert_eq!(rig.send(&own(99)).await.header("x-opaque-id"), Some("99"));
    let reply = rig.send(&search().gzipped()).await;
    assert_eq!(
        (is_reused(&reply), reply.header("x-opaque-id"), searches_at_node(&rig)),
        (true, None, 1)
    );

    for other in [
        search().header("Authorization", "Bearer b"),
        search().query("size=1"),
        search().json(&json!({})),
    ] {
        assert_eq!(
            [is_reused(&rig.send(&other).await), is_reused(&rig.send(&other).await)],
            [false, true]
        );
    }
    for never in [search().query("scroll=1m"), search().at("/t,jobs/_search")] {
        assert_eq!(
            [is_reused(&rig.send(&never).await), is_reused(&rig.send(&never).await)],
            [false, false]
        );
    }
}

#[tokio::test]
async fn a_write_to_the_index_by_any_name_ends_the_lease_and_hits_are_never_reused() {
    for write in
        [create_in("t"), create_in("jobs"), Request::new("PUT", "/t/_doc/1").json(&json!({}))]
    {
        let rig = with_empty_index(LEASE).await;
        // The first write to a name may have put a new index behind an alias.
        for request in [create_in("other"), search(), create_in("other")] {
            rig.send(&request).await;
        }
        assert!(is_reused(&rig.send(&search()).await));
        rig.send(&write).await;
        for _ in 0..2 {
            let reply = rig.send(&search()).await;
            assert_eq!(
                (is_reused(&reply), &reply.json()["hits"]["total"]["value"]),
                (false, &json!(1))
            );
        }
    }
}

#[tokio::test]
async fn an_empty_answer_is_not_leased_while_a_write_may_await_its_refresh() {
    let rig = Rig::with(LEASE).await;
    rig.put("/t", json!({"settings": {"refresh_interval": "1h"}}));
    rig.send(&Request::new("DELETE", "/t/_doc/1")).await;
    assert_eq!(
        [is_reused(&rig.send(&search()).await), is_reused(&rig.send(&search()).await)],
        [false, false]
    );
}

#[tokio::test]
async fn a_refresh_interval_too_long_for_the_clock_means_that_a_write_stays_unseen() {
    for interval in ["9223372036854775807s", "18446744073709551615s", "9223372036854775807d"] {
        let rig = Rig::with(LEASE).await;
        rig.put("/t", json!({"settings": {"refresh_interval": interval}}));
        rig.send(&Request::new("DELETE", "/t/_doc/1")).await;
        for _ in 0..2 {
            assert!(!is_reused(&rig.send(&search()).await), "{interval}");
        }
    }
}

#[tokio::test]
async fn a_lease_can_outlast_writes_but_not_its_time() {
    let rig = with_empty_index(LASTING).await;
    for request in [search(), documents("a", 1)] {
        rig.send(&request).await;
    }
    assert!(is_reused(&rig.send(&search()).await));

    let rig = with_empty_index(&LASTING.replace("1h", "100ms")).await;
    rig.send(&search()).await;
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    assert!(!is_reused(&rig.send(&search()).await));
}

/// Serves empty searches, starts tasks, and answers `status` to every call of the proxy's own.
async fn refusing_cluster(status: u16) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, paths) = (format!("http://{}", listener.local_addr().unwrap()), Arc::default());
    let seen: Arc<Mutex<Vec<String>>> = Arc::clone(&paths);
    let service = service_fn(move |request: http::Request<Incoming>| {
        let path = request.uri().path();
        seen.lock().unwrap().push(path.into());
        let (status, body) = match path.rsplit('/').next() {
            Some("_search") => (200, EMPTY),
            Some("_update_by_query") => (200, r#"{"updated":0}"#),
            _ => (status, "{}"),
        };
        ready(http::Response::builder().status(status).body(body.to_owned()))
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    (url, paths)
}

#[tokio::test]
async fn an_api_that_is_gone_is_asked_once_and_a_forbidden_one_once_for_each_client() {
    for (status, state_calls) in [(410, 1), (403, 2)] {
        let (url, paths) = refusing_cluster(status).await;
        let serve = Serve::upstream(&url).config(&format!("{LEASE}by_query_tasks = 1"));
        let proxy = serve.env("BULKWEIR_POLL_INTERVAL", "1s").start().await;
        proxy.until_logged("not polled").await;
        proxy.until_logged("not followed").await;
        for n in 0..6 {
            let client = format!("Bearer {}", n % 2);
            let search = search().at(&format!("/t{n}/_search")).header("Authorization", &client);
            search.send(proxy.addr).await;
            assert!(is_reused(&search.send(proxy.addr).await));
        }
        for _ in 0..6 {
            let task = Request::new("POST", "/t/_update_by_query").send(proxy.addr).await;
            assert_eq!(task.status, 200);
        }
        let calls = |start| paths.lock().unwrap().iter().filter(|it| it.starts_with(start)).count();
        assert_eq!(["/_cluster/state", "/_tasks", "/_nodes/stats"].map(calls), [state_calls, 1, 1]);
        assert_eq!(proxy.log().contains("`monitor`"), status == 403, "{}", proxy.log());
    }
}

fn answer(timed_out: bool, failed: u8, hits: Value) -> String {
    let shards = format!(r#"{{"total":2,"successful":{},"failed":{failed}}}"#, 2 - failed);
    format!(r#"{{"timed_out":{timed_out},"_shards":{shards},"hits":{{"hits":{hits}}}}}"#)
}

async fn before_canned(toml: &str) -> (Canned, Proxy) {
    let canned = Canned::start().await;
    let proxy = Serve::upstream(&canned.url).config(toml).start().await;
    (canned, proxy)
}

#[tokio::test]
async fn a_partial_result_is_flagged_passed_on_unchanged_and_never_leased() {
    let (canned, proxy) = before_canned(LASTING).await;
    let large: Vec<_> = (0..50_000).map(|_| json!({"_id": fastrand::u64(..)})).collect();
    let scroll = answer(true, 1, json!([])).replacen(
        '{',
        &format!(r#"{{"_scroll_id":"{}","#, "x".repeat(50_000)),
        1,
    );
    for (headers, body, mark) in [
        ("", answer(true, 0, json!([])).into_bytes(), "timed_out"),
        ("", answer(false, 1, json!(large)).into_bytes(), "failed_shards"),
        ("content-encoding: gzip\r\n", gzip(answer(true, 0, json!(large)).as_bytes()), "timed_out"),
        ("", scroll.into_bytes(), "timed_out, failed_shards"),
    ] {
        canned.answer(headers, &body);
        let reply = search().send(proxy.addr).await;
        assert_eq!((reply.status, reply.header("x-bulkweir-partial")), (200, Some(mark)));
        assert!(reply.body == body);
    }
    assert_eq!(
        (canned.calls_with("_search"), proxy.metric("bulkweir_partial_searches_total").await),
        (4, 4.0)
    );
}

#[tokio::test]
async fn strict_mode_sees_through_a_filter_and_the_client_gets_only_what_it_asked_for() {
    let (canned, proxy) =
        before_canned("[[index]]\npattern = 't'\npartial_results = 'error'").await;
    let filtered = search().query("filter_path=hits.hits._id");
    canned.answer("", answer(false, 0, json!([{"_id": "1"}])));
    assert_eq!(filtered.send(proxy.addr).await.text(), r#"{"hits":{"hits":[{"_id":"1"}]}}"#);
    assert_eq!(canned.calls_with("timed_out"), 1);

    canned.answer("", answer(true, 0, json!([{"_id": "1"}])));
    let reply = filtered.send(proxy.addr).await;
    assert_eq!(
        (reply.status, &reply.json()["error"]["type"]),
        (500, &json!("bulkweir_partial_results_exception"))
    );
    assert_eq!(search().at("/other/_search").send(proxy.addr).await.status, 200);
}
