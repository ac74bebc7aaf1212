//! How long a client is held under pressure, and how it is told when the proxy gives up.

use bulkweir_loadtest::node::{Fault, IndexState};
use serde_json::json;

use crate::bodies::{KIB, bulk, documents, increment};
use crate::rig::{HOLDS, ONE_SLOT, Rig, rejection};
use crate::support::{Failure, Reply, Request};

/// Only the hold is changed, so the rest comes from the built-in profiles.
const ALL_HASTY: &str = r#"
    [[profile]]
    user_agent = "patient"
    hold = "10m"
    [[profile]]
    user_agent = "own-shipper/*"
    hold = "200ms"
    refusal = 503
    [[profile]]
    user_agent = "*"
    hold = "200ms"
"#;

#[track_caller]
fn assert_refused(reply: &Reply, status: u16) {
    assert_eq!((reply.status, &reply.json()["status"]), (status, &json!(status)), "{reply:?}");
    let seconds = reply.header("Retry-After").and_then(|value| value.parse::<u32>().ok());
    assert!(seconds > Some(0), "{reply:?}");
}

/// A rig whose index `full` rejects everything, and a request that writes there and to `t`.
async fn half_blocked(agent: &str) -> (Rig, Request) {
    let rig = Rig::with(ALL_HASTY).await;
    let to = |index| [json!({"index": {"_index": index}}), json!({})];
    let request = bulk([to("t"), to("full")].concat());
    // So that the short hold need not cover the look-ups.
    assert!(rig.gives_ids(&request.clone().agent("patient")).await);
    rig.node.set_index_state("full", IndexState::Blocked);
    (rig, request.agent(agent))
}

#[tokio::test]
async fn an_unwritten_request_is_refused_whole_with_the_status_that_its_client_retries() {
    let rig = Rig::with(ALL_HASTY).await;
    rig.node.set_fault_hook(|_| Some(rejection()));
    let patient = rig.submit(&documents("patient", 1).agent("patient")).await;
    for (agent, status) in [
        ("Logstash/9.0.0", 429),
        ("opensearch-py/3.0.0", 503),
        ("own-shipper/1", 503),
        ("never-heard-of", 429),
    ] {
        assert_refused(&rig.send(&documents("a", 2).agent(agent)).await, status);
    }
    rig.node.clear_faults();
    patient.reply().await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn an_unreachable_cluster_is_a_refusal_and_not_an_unknown_outcome() {
    let mut rig = Rig::with(HOLDS).await;
    rig.direct(&Request::get("/")).await;
    rig.node.stop().await;
    for request in [documents("a", 1), bulk(increment())] {
        assert_refused(&rig.send(&request.agent("hasty")).await, 429);
    }
}

#[tokio::test]
async fn a_partly_written_request_is_answered_item_by_item() {
    let (rig, request) = half_blocked("Logstash/9.0.0").await;
    let reply = rig.send(&request).await;
    reply.assert_items(&[201, 429]);
    assert_eq!(reply.json()["errors"], true);
    assert_eq!(reply.items()[1]["error"]["type"], "cluster_block_exception");
}

#[tokio::test]
async fn a_client_that_drops_item_errors_is_refused_whole_and_its_resend_adds_no_copy() {
    let (rig, request) = half_blocked("Fluent-Bit").await;
    for _ in 0..2 {
        assert_refused(&rig.send(&request).await, 429);
    }
    rig.node.set_index_state("full", IndexState::Healthy);
    rig.send(&request).await.assert_items(&[201; 2]);
    assert_eq!((rig.node.count("t"), rig.node.count("full")), (2, 2));
}

#[tokio::test]
async fn even_that_client_gets_items_if_a_resend_would_run_a_script_twice() {
    let (rig, mut request) = half_blocked("Fluent-Bit").await;
    request.body.extend(bulk(increment()).body);
    rig.send(&request).await.assert_items(&[201, 429, 201]);
}

#[tokio::test]
async fn a_cluster_that_is_merely_slow_is_waited_for_beyond_the_hold() {
    let rig = Rig::with(&format!("{ONE_SLOT}{HOLDS}")).await;
    let request = documents("a", 1).agent("hasty");
    let in_flight = rig.stall(Fault::HoldWrite, &request).await;
    let queued = rig.submit(&request).await;
    rig.proxy.until_metric("bulkweir_oldest_wait_seconds", |seconds| seconds > 0.5).await;
    rig.node.release();

    in_flight.reply().await.assert_items(&[201]);
    queued.reply().await.assert_items(&[201]);
}

#[tokio::test]
async fn a_client_that_sends_a_batch_in_parts_gets_the_clusters_items() {
    for agent in ["Logstash/9.0.0", "elastic-transport-ruby/8.3.0"] {
        let (rig, _) = half_blocked(agent).await;
        let reply = rig.send(&documents("a", 2).at("/full/_bulk").agent(agent)).await;
        reply.assert_items(&[429; 2]);
        assert_eq!(reply.items()[0]["error"]["type"], "cluster_block_exception");
    }
}

/// As Fluent Bit sends with `Generate_ID On`.
fn own_creates(indices: [&str; 2], text_bytes: usize) -> Request {
    let create = |n: usize| {
        [
            json!({"create": {"_index": indices[n / 2], "_id": n}}),
            json!({"text": "x".repeat(text_bytes)}),
        ]
    };
    bulk((0..4).flat_map(create)).agent("Fluent-Bit")
}

#[tokio::test]
async fn creates_beside_a_blocked_index_are_refused_whole_for_a_client_that_drops_items() {
    let (rig, _) = half_blocked("Fluent-Bit").await;
    let request = own_creates(["t", "full"], 1);
    assert_refused(&rig.send(&request).await, 429);

    rig.node.set_index_state("full", IndexState::Healthy);
    rig.send(&request).await.assert_items(&[409, 409, 201, 201]);
}

#[tokio::test]
async fn a_cut_request_that_loses_a_part_is_refused_whole_for_a_client_that_drops_items() {
    let rig = Rig::start().await;
    for _ in 0..3 {
        rig.node.push_fault(Fault::error(429, "circuit_breaking_exception", "Data too large"));
    }
    rig.node.push_fault(Fault::Pass);
    rig.node.push_fault(Fault::CloseUnwritten);
    let request = own_creates(["t", "t"], 200 * KIB);
    let reply = rig.send(&request).await;
    assert_refused(&reply, 429);
    assert_eq!(reply.json()["error"]["type"], "bulkweir_unknown_outcome_exception");
    assert!((1..4).contains(&rig.node.count("t")));

    assert_eq!(rig.send(&request).await.status, 200);
    assert_eq!(rig.node.count("t"), 4);
}

#[tokio::test]
async fn rsyslog_gets_a_closed_connection_in_place_of_a_refusal() {
    let mut rig = Rig::with(ALL_HASTY).await;
    rig.node.stop().await;
    let outcome = documents("a", 1).agent("rsyslog").try_send(rig.proxy.addr).await;
    assert!(matches!(outcome, Err(Failure::NoReply)), "{outcome:?}");
}
