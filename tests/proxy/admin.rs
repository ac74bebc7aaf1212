//! The admin port.

use bulkweir_loadtest::node::Fault;

use crate::bodies::documents;
use crate::rig::{ONE_SLOT, Rig};
use crate::support::Request;

#[tokio::test]
async fn health_and_readiness_do_not_depend_on_the_cluster() {
    let mut rig = Rig::start().await;
    rig.direct(&Request::get("/")).await;
    rig.node.stop().await;
    for page in ["/healthz", "/readyz", "/metrics", "/status"] {
        for method in ["GET", "HEAD"] {
            assert_eq!(
                Request::new(method, page).send(rig.proxy.admin).await.status,
                200,
                "{page}"
            );
        }
    }
}

#[tokio::test]
async fn the_admin_port_is_read_only_and_forwards_nothing() {
    let rig = Rig::start().await;
    assert_eq!(documents("a", 1).send(rig.proxy.admin).await.status, 405);
    let unknown = Request::get("/_cluster/health").send(rig.proxy.admin).await;
    assert_eq!(unknown.status, 404);
    assert!(unknown.text().contains("/metrics"), "{unknown:?}");
    assert!(rig.node.requests().iter().all(|request| request.target == "/"));
}

#[tokio::test]
async fn status_shows_what_is_in_flight_and_what_waits() {
    let rig = Rig::with(ONE_SLOT).await;
    let _in_flight = rig.stall(Fault::HoldReply, &documents("a", 1)).await;
    let _queued = [rig.submit(&documents("b", 1)).await, rig.submit(&documents("c", 1)).await];

    let status = Request::get("/status").send(rig.proxy.admin).await.json();
    for (field, value) in [("limit", 1), ("batches_in_flight", 1), ("waiting_requests", 2)] {
        assert_eq!(status[field], value, "{status}");
        assert_eq!(rig.proxy.metric(&format!("bulkweir_{field}")).await, f64::from(value));
    }
    assert!(status["oldest_wait_seconds"].as_f64() > Some(0.0), "{status}");
}

#[tokio::test]
async fn every_metric_is_prefixed_and_described() {
    let rig = Rig::start().await;
    rig.send(&documents("a", 1)).await;
    let page = Request::get("/metrics").send(rig.proxy.admin).await;
    assert!(page.header("Content-Type").unwrap().starts_with("text/plain"));

    let text = page.text();
    let types = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let types: Vec<_> = types.collect();
    assert!(types.contains(&("bulkweir_request_duration_seconds", "histogram")), "{text}");
    for (name, kind) in types {
        assert!(name.starts_with("bulkweir_"), "{name}");
        assert!(text.contains(&format!("# HELP {name} ")), "{name} has no help");
        assert_eq!(name.ends_with("_total"), kind == "counter", "{name}");
    }
}
