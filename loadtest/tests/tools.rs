//! The load generator, injector and chaos workloads, over sockets against the simulated node.

use std::time::Duration;

use bulkweir_loadtest::Error;
use bulkweir_loadtest::chaos::{Chaos, Findings, Workload};
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::cluster::IndexPlan;
use bulkweir_loadtest::compare::{Side, compare};
use bulkweir_loadtest::inject::{Faults, Injector};
use bulkweir_loadtest::load::Load;
use bulkweir_loadtest::message::{Reply, Request};
use bulkweir_loadtest::node::{Fault, Flavour, Node, Settings};
use bulkweir_loadtest::process::Proxy;
use bulkweir_loadtest::shipper::{Api, Backoff, Behaviour};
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

fn small_load() -> Load {
    Load {
        writers: 4,
        batch: 10,
        count: Some(205),
        duration: Duration::from_secs(120),
        ..Load::default()
    }
}

fn small_chaos(workload: Workload) -> Chaos {
    let index = IndexPlan { shards: 3, ..IndexPlan::default() };
    Chaos { writers: 1, batch: 10, behaviour: retrying(), index, ..Chaos::new(workload, 500) }
}

fn lie() -> Fault {
    Fault::Refuse(Reply::new(200, r#"{"took":1,"errors":false,"items":[]}"#))
}

#[tokio::test]
async fn a_load_retries_only_failed_items_and_deletes_its_index() {
    for (own_ids, gzip) in [(false, false), (false, true), (true, false)] {
        let (node, endpoint) = start();
        node.push_fault(Fault::items([0, 3], 429, "busy", ""));
        node.push_fault(Fault::items([1], 400, "bad", ""));
        let load = Load {
            writers: 1,
            own_ids,
            behaviour: Behaviour { gzip, ..retrying() },
            ..small_load()
        };
        let report = load.run(&endpoint, None).await.unwrap();
        assert_eq!((report.acknowledged, report.failed, report.stored), (204, 1, Some(204)));
        assert_eq!(report.errors, [("item 400 bad".into(), 1), ("item 429 busy".into(), 2)].into());
        assert_eq!((report.problem(), report.simulated), (None, true));
        assert_eq!(node.bulks()[0].header("content-encoding").is_some(), gzip);
        assert_eq!(node.call(Method::GET, "/_all", "").body, "{}");
    }
}

#[tokio::test]
async fn single_document_writers_use_that_api() {
    for (own_ids, method, end) in [(false, Method::POST, "/_doc"), (true, Method::PUT, "/doc-204")]
    {
        let (node, endpoint) = start();
        let load = Load { api: Api::Document, writers: 1, batch: 1, own_ids, ..small_load() };
        let report = load.run(&endpoint, None).await.unwrap();
        assert_eq!((report.acknowledged, report.stored), (205, Some(205)));
        let last = node.requests().into_iter().rfind(|call| call.target.contains("/_doc")).unwrap();
        assert!(last.method == method && last.target.ends_with(end), "{last:?}");
        assert!(!last.body.contains(&b'\n'));
    }
}

#[tokio::test]
async fn a_load_notices_lost_and_duplicated_documents() {
    for (fault, stored) in [(lie(), 195), (Fault::Close, 215), (Fault::CutOff, 215)] {
        let (node, endpoint) = start();
        node.push_fault(fault);
        let report =
            Load { behaviour: retrying(), ..small_load() }.run(&endpoint, None).await.unwrap();
        assert_eq!((report.acknowledged, report.stored), (205, Some(stored)));
        assert!(report.problem().is_some());
    }
}

#[tokio::test]
async fn a_prefix_that_could_name_other_indices_is_refused() {
    let (node, endpoint) = start();
    let index = IndexPlan { prefix: "logs*,".into(), shards: 1 };
    assert!(matches!(
        Load { index, ..small_load() }.run(&endpoint, None).await,
        Err(Error::Setting(_))
    ));
    assert!(node.requests().iter().all(|request| request.method == Method::GET));
}

#[tokio::test]
async fn compare_loads_both_sides_and_names_the_one_at_fault() {
    let [(direct_node, direct), (proxy_node, proxy)] = [start(), start()];
    proxy_node.push_fault(lie());
    let [direct, proxy] = [direct, proxy].map(|endpoint| Side { endpoint, pid: None });
    let comparison = compare(&small_load(), &direct, &proxy, 2, Duration::ZERO).await.unwrap();
    assert_eq!((direct_node.stats().actions, proxy_node.stats().actions), (410, 410));
    assert!(comparison.problem().unwrap().starts_with("proxied:"));
    assert!(comparison.to_string().contains("simulated"));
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
