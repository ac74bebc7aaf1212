//! The load generator and its reports, over sockets against the simulated node.

use std::collections::HashSet;
use std::time::Duration;

use bulkweir_loadtest::Error;
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::compare::{Medians, compare};
use bulkweir_loadtest::html;
use bulkweir_loadtest::load::Load;
use bulkweir_loadtest::message::Reply;
use bulkweir_loadtest::node::{Fault, Flavour, Node, Settings};
use bulkweir_loadtest::scenario::{BUILT_IN, Control, Report, Scenario, Side};
use bulkweir_loadtest::shipper::Api;
use http::Method;

const AMPLE: Duration = Duration::from_secs(120);

fn start() -> (Node, Side) {
    let node = Node::start(Settings::instant(Flavour::OpenSearch)).unwrap();
    let endpoint = Endpoint::new(&node.url()).unwrap();
    (node, Side { endpoint, pid: None })
}

fn small_load() -> Load {
    let backoff = Duration::from_millis(1);
    Load {
        writers: 1,
        batch: 10,
        count: Some(205),
        duration: AMPLE,
        retry: true,
        backoff,
        ..Load::default()
    }
}

async fn run(scenario: impl Into<Scenario>, side: &Side) -> Report {
    scenario.into().run(side, &Control::default()).await.unwrap()
}

fn lie() -> Fault {
    Fault::Refuse(Reply::new(200, r#"{"took":1,"errors":false,"items":[]}"#))
}

#[tokio::test]
async fn a_load_retries_only_failed_items() {
    for (own_ids, gzip) in [(false, false), (false, true), (true, false)] {
        let (node, side) = start();
        node.push_fault(Fault::items([0, 3], 429, "busy", ""));
        node.push_fault(Fault::items([1], 400, "bad", ""));
        let report = run(Load { own_ids, gzip, ..small_load() }, &side).await;
        let total = &report.total;
        assert_eq!((total.acknowledged, total.failed, report.stored), (204, 1, Some(204)));
        assert_eq!(total.errors, [("item 400 bad".into(), 1), ("item 429 busy".into(), 2)].into());
        assert_eq!((report.problem(), report.simulated), (None, true));
        assert_eq!(node.bulks()[0].header("content-encoding").is_some(), gzip);
    }
}

#[tokio::test]
async fn single_document_writers_use_that_api() {
    for (own_ids, method, end) in [(false, Method::POST, "/_doc"), (true, Method::PUT, "-204")] {
        let (node, side) = start();
        let report = run(Load { api: Api::Document, own_ids, ..small_load() }, &side).await;
        assert_eq!((report.total.acknowledged, report.stored), (205, Some(205)));
        let last = node.requests().into_iter().rfind(|call| call.target.contains("/_doc")).unwrap();
        assert!(last.method == method && last.target.ends_with(end), "{last:?}");
        assert!(!last.body.contains(&b'\n'));
    }
}

#[tokio::test]
async fn a_load_notices_lost_and_duplicated_documents() {
    let cases = [
        (lie(), None, 195),
        (lie(), Some(200), 195),
        (Fault::Close, None, 215),
        (Fault::CutOff, None, 215),
    ];
    for (fault, keys, stored) in cases {
        let (node, side) = start();
        node.push_fault(fault);
        let report = run(Load { keys, ..small_load() }, &side).await;
        assert_eq!((report.total.acknowledged, report.stored), (205, Some(stored)));
        assert!(report.problem().is_some());
    }
}

#[tokio::test]
async fn every_built_in_scenario_runs_and_leaves_only_what_was_there() {
    for (name, _) in BUILT_IN {
        let (node, side) = start();
        node.call(Method::PUT, "/bulkweir-loadtest-theirs", "");
        let state = || {
            ["/_all", "/_index_template", "/_ingest/pipeline"]
                .map(|path| node.call(Method::GET, path, "").body)
        };
        let before = state();
        let mut scenario = Scenario::named(name).unwrap();
        scenario.indices = scenario.indices.min(45);
        scenario.preload = scenario.preload.min(10);
        for load in &mut scenario.loads {
            (load.writers, load.count, load.duration) = (2, Some(3), AMPLE);
        }
        let report = run(scenario, &side).await;
        assert_eq!((report.problem(), report.total.errors), (None, [].into()), "{name}");
        assert_eq!(state(), before, "{name}");
    }
}

#[tokio::test]
async fn requests_take_turns_among_indices_and_credentials() {
    let (node, side) = start();
    let load = Load { credentials: 7, ..small_load() };
    assert_eq!(run(Scenario { indices: 3, ..load.into() }, &side).await.stored, Some(205));
    let bulks = node.bulks();
    let keys: HashSet<_> = bulks.iter().map(|bulk| bulk.header("authorization")).collect();
    let actions: HashSet<_> =
        bulks.iter().map(|bulk| bulk.body.split(|&byte| byte == b'\n').next()).collect();
    assert_eq!((keys.len(), actions.len()), (7, 3));
}

#[tokio::test]
async fn an_open_loop_accounts_for_what_a_stall_kept_it_from_sending() {
    let (node, side) = start();
    node.push_fault(Fault::HoldReply);
    let duration = Duration::from_millis(500);
    let load = Load { rate: Some(200), duration, timeout: duration, retry: false, ..small_load() };
    let total = run(load, &side).await.total;
    assert_eq!((total.acknowledged, total.unknown + total.unsent), (0, 100));
}

#[tokio::test]
async fn a_prefix_that_could_name_other_indices_is_refused() {
    let (node, side) = start();
    let scenario = Scenario { prefix: "logs*,".into(), pipeline: true, ..small_load().into() };
    assert!(matches!(scenario.run(&side, &Control::default()).await, Err(Error::Setting(_))));
    assert!(node.requests().iter().all(|request| request.method == Method::GET));
}

#[tokio::test]
async fn compare_loads_both_sides_and_names_the_one_at_fault() {
    let [(direct_node, direct), (proxy_node, proxy)] = [start(), start()];
    proxy_node.push_fault(lie());
    let (scenario, control) = (small_load().into(), Control::default());
    let comparison =
        compare(&scenario, [&direct, &proxy], 2, Duration::ZERO, &control).await.unwrap();
    assert_eq!((direct_node.stats().actions, proxy_node.stats().actions), (410, 410));
    assert!(comparison.problem().unwrap().starts_with("proxied:"));
    assert!(comparison.to_string().contains("simulated"));
}

#[tokio::test]
async fn the_page_keeps_text_as_text_and_says_that_it_is_simulated() {
    let (node, side) = start();
    let text = "<q>&";
    node.push_fault(Fault::items([0], 400, text, ""));
    let load = Load { name: text.into(), ..small_load() };
    let scenario = Scenario { name: text.into(), description: text.into(), ..load.into() };
    let medians = &Medians::of(vec![run(scenario.clone(), &side).await]);
    let page = html::page(&scenario, &[html::Column { name: "run", url: text, medians }]);
    assert_eq!((page.matches("&lt;q&gt;&amp;").count(), page.matches("<q>").count()), (6, 0));
    assert!(page.contains("simulated node") && !page.contains("NaN"));
}
