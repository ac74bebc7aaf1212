//! Searches that the node answers with a 200 although it did not finish them.

use std::io::Read;

use flate2::read::GzDecoder;
use serde_json::{Value, json};

use super::{filled, guarded, post, total};
use crate::cluster::{Cluster, report};
use crate::needs::skips;
use crate::support::{Reply, Request};

const LEASE: &str = "search_lease = '10m'";

/// Like a poll for work, it matches nothing, so only being partial keeps it from a lease.
fn scripted(source: &str) -> Value {
    json!({"query": {"script": {"script": format!("{source} return false;")}}})
}

#[tokio::test]
async fn a_search_that_times_out_is_flagged_or_refused_and_never_leased() {
    if skips(&["lang-painless"]).await {
        return;
    }
    // The node looks at its clock, which ticks every 200 ms, at least every 4,096 documents.
    // Waiting 0.2 ms on each takes long enough on any machine.
    let index = filled("timeout", 1, 6_000).await;
    let mut search =
        scripted("long end = System.nanoTime() + 200000; while (System.nanoTime() < end) {}");
    search["timeout"] = json!("10ms");
    assert_partial(&index, &search, "timed_out", |body| body["timed_out"] == true).await;
}

#[tokio::test]
async fn a_search_with_a_failed_shard_is_flagged_or_refused_and_never_leased() {
    if skips(&["lang-painless"]).await {
        return;
    }
    // The script runs only on the shard that has the one document.
    let index = filled("failed-shard", 2, 1).await;
    let search = scripted("if (doc['n'].value == 0) { throw new IllegalStateException(); }");
    assert_partial(&index, &search, "failed_shards", |body| body["_shards"]["failed"] == 1).await;
}

async fn assert_partial(index: &str, search: &Value, flag: &str, shows: fn(&Value) -> bool) {
    let flagging = guarded(index, LEASE).start().await;
    let strict = guarded(index, &format!("{LEASE}\npartial_results = 'error'")).start().await;
    let forms = |search: &Value| {
        let to = |query: &str| post(format!("/{index}/_search{query}"), search);
        let gzip = |request: Request| request.header("Accept-Encoding", "gzip");
        let ids = "?filter_path=hits.hits._id";
        [to(""), gzip(to("")), to(ids), gzip(to(ids))]
    };

    for request in forms(search) {
        // The second would be the reused one.
        for _ in 0..2 {
            let reply = request.send(flagging.addr).await;
            let marks = (reply.header("X-Bulkweir-Partial"), reply.header("X-Bulkweir-Lease"));
            assert_eq!((reply.status, marks), (200, (Some(flag), None)), "{request:?}\n{reply:?}");
            if request.target.contains("filter_path") {
                assert_eq!(body(&reply), json!({}), "more than was asked for");
            } else {
                assert!(shows(&body(&reply)), "{reply:?}");
                let asked = request.headers.iter().any(|(name, _)| name == "Accept-Encoding");
                assert_eq!(reply.header("Content-Encoding").is_some(), asked, "{reply:?}");
            }
        }
        let reply = request.send(strict.addr).await;
        assert_eq!(reply.status, 500, "{request:?}\n{reply:?}");
        assert_eq!(body(&reply)["error"]["type"], "bulkweir_partial_results_exception");
    }
    assert_eq!(total(&flagging, "partial_searches").await, 8);
    assert_eq!(total(&strict, "partial_searches").await, 4);

    // In the same forms, a search that the node finishes passes and is leased.
    for request in forms(&scripted("")) {
        for lease in [None, Some("reused")] {
            let reply = request.send(strict.addr).await;
            let marks = (reply.header("X-Bulkweir-Partial"), reply.header("X-Bulkweir-Lease"));
            assert_eq!((reply.status, marks), (200, (None, lease)), "{request:?}\n{reply:?}");
        }
    }
    report(&format!("{flag}: 8 of 8 flagged, none leased, and 4 of 4 refused in strict mode"));
    Cluster::shared().delete(index).await;
}

fn body(reply: &Reply) -> Value {
    if reply.header("Content-Encoding").is_none() {
        return reply.json();
    }
    let mut plain = Vec::new();
    GzDecoder::new(&*reply.body).read_to_end(&mut plain).unwrap();
    serde_json::from_slice(&plain).unwrap()
}
