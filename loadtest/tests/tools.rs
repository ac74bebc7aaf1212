//! The injector and chaos workloads, over sockets against the simulated node.

use std::time::Duration;

use bulkweir_loadtest::Error;
use bulkweir_loadtest::chaos::{Chaos, Findings, Workload};
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::cluster::IndexPlan;
use bulkweir_loadtest::inject::{Faults, Injector};
use bulkweir_loadtest::message::{Reply, Request};
use bulkweir_loadtest::node::{Fault, Flavour, Node, Settings};
use bulkweir_loadtest::process::Proxy;
use bulkweir_loadtest::shipper::{Backoff, Behaviour};
use http::Method;

fn start() -> (Node, Endpoint) {
    let node = Node::start(Settings::instant(Flavour::OpenSearch)).unwrap();
    let endpoint = Endpoint::new(&node.url()).unwrap();
    (node, endpoint)
}

fn retrying() -> Behaviour {
    let pause = Duration::from_millis(1);
    Behaviour { retry: Some(Backoff { first: pause, longest: pause }), ..Behaviour::default() }
}

fn small_chaos(workload: Workload) -> Chaos {
    let index = IndexPlan { shards: 3, ..IndexPlan::default() };
    Chaos { writers: 1, batch: 10, behaviour: retrying(), index, ..Chaos::new(workload, 500) }
}

fn lie() -> Fault {
    Fault::Refuse(Reply::new(200, r#"{"took":1,"errors":false,"items":[]}"#))
}

#[tokio::test]
async fn the_discarding_node_echoes_ops_and_ids() {
    let node = Node::discarding(Proxy::ANY_PORT, Flavour::OpenSearch).unwrap();
    let body = "{\"delete\":{\"_index\":\"u\",\"_id\":\"a\"}}\n{\"create\":{\"_id\":\"b\"}}\n{\"index\":1}\n";
    let request = Request::new(Method::POST, "/t/_bulk?filter_path=items.*._i*", body);
    let reply = Endpoint::new(&node.url()).unwrap().send(&request).await.unwrap();
    assert_eq!(
        reply.body,
        r#"{"items":[{"delete":{"_index":"u","_id":"a"}},{"create":{"_index":"t","_id":"b"}}]}"#
    );
    assert_eq!(node.count("*"), 0);
}

#[tokio::test]
async fn the_injector_writes_exactly_the_items_that_it_does_not_reject() {
    let (node, endpoint) = start();
    let injector =
        Injector::start(endpoint, Faults { reject_items: 1.0, ..Faults::default() }, 3).unwrap();
    let entry = Endpoint::new(&injector.url()).unwrap();
    let body: String =
        (0..20).map(|id| format!("{{\"index\":{{\"_id\":{id}}}}}\n{{}}\n")).collect();
    let request = Request::new(Method::POST, "/t/_bulk?filter_path=items.*.status", body);
    let statuses = entry.send(&request).await.unwrap().item_statuses();
    let stored: Vec<_> =
        (0..20).map(|id| node.document("t", &id.to_string()).map_or(429, |_| 201)).collect();
    assert_eq!(statuses, stored);
    assert!(statuses.contains(&201) && statuses.contains(&429));

    injector.set_faults(Faults { gateway_timeout: 1.0, ..Faults::default() }).unwrap();
    assert_eq!(entry.send(&request).await.unwrap().status, 504);
    assert_eq!(
        entry.send(&Request::new(Method::GET, "/t/_count", "")).await.unwrap().json()["count"],
        20
    );
    assert!(injector.set_faults(Faults { reject: 0.6, delay: 0.6, ..Faults::default() }).is_err());
}

#[tokio::test]
async fn lost_replies_duplicate_only_id_less_documents() {
    let faults = Faults { drop_reply: 0.1, cut_off: 0.1, reject: 0.1, ..Faults::default() };
    for workload in [Workload::Documents, Workload::Sequences, Workload::Counters] {
        let (_node, endpoint) = start();
        let injector = Injector::start(endpoint.clone(), faults, 1).unwrap();
        let findings = small_chaos(workload)
            .run(&endpoint.at(&injector.url()).unwrap(), &endpoint)
            .await
            .unwrap();
        let injected = injector.injected();
        let unanswered = 10 * (injected.drop_reply + injected.cut_off);
        assert!(injected.drop_reply > 0 && injected.cut_off > 0 && injected.reject > 0);
        let Findings { acknowledged, duplicated, unknown, failed, lost, misordered, .. } = findings;
        let expected = match workload {
            Workload::Documents => (unanswered, 0, 0),
            Workload::Sequences => (0, 0, 0),
            Workload::Counters => (0, unanswered, 10 * injected.reject),
        };
        assert_eq!((duplicated, unknown, failed), expected, "{workload:?}");
        assert_eq!(
            (acknowledged + unknown + failed, lost, misordered),
            (500, 0, 0),
            "{workload:?}"
        );
    }
}

#[tokio::test]
async fn chaos_catches_a_node_that_acknowledges_without_writing() {
    for workload in [Workload::Documents, Workload::Sequences, Workload::Counters] {
        let (node, endpoint) = start();
        // The fifth bulk is the last step of the first sequences.
        (0..4).for_each(|_| node.push_fault(Fault::Pass));
        node.push_fault(lie());
        let findings = small_chaos(workload).run(&endpoint, &endpoint).await.unwrap();
        match workload {
            Workload::Sequences => assert!(findings.misordered > 0),
            _ => assert_eq!(findings.lost, 10),
        }
    }
}

#[tokio::test]
async fn chaos_outlasts_a_restart_and_reads_back_several_pages() {
    let (mut node, endpoint) = start();
    node.push_fault(Fault::HoldReply);
    let chaos = Chaos { actions: 10_500, batch: 500, ..small_chaos(Workload::Documents) };
    let restart = async {
        node.until(|model| model.stats().held == 1).await.unwrap();
        node.stop().await;
        node.resume().unwrap();
    };
    let (findings, ()) = tokio::join!(chaos.run(&endpoint, &endpoint), restart);
    let Findings { acknowledged, stored, duplicated, lost, .. } = findings.unwrap();
    assert_eq!((acknowledged, stored, duplicated, lost), (10_500, 11_000, 500, 0));
}

#[tokio::test]
async fn a_proxy_that_cannot_start_is_reported() {
    let (node, _) = start();
    let (command, url) = (["false".to_owned()], node.url());
    let start = |listen| Proxy::start(&command, &[], listen, Proxy::ANY_PORT, &url);
    assert!(matches!(start(Proxy::ANY_PORT).await, Err(Error::Process(_))));
    assert!(matches!(start(node.address()).await, Err(Error::Listen { .. })));
}
