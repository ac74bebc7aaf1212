//! Look-ups for many credentials, for large clusters, and with only the public APIs.

use std::time::{Duration, Instant};

use bulkweir_loadtest::message::{self, Outcome};
use bulkweir_loadtest::node::{Fault, Keep, Node, Role, Settings};
use bulkweir_loadtest::server::Server;
use futures_util::{StreamExt, stream};
use http::Method;
use serde_json::{Map, Value, json};

use crate::bodies::{MIB, bulk, create_in};
use crate::ids::fingerprinting;
use crate::resident::assert_peak_resident;
use crate::rig::{Rig, elasticsearch};
use crate::support::{Gateway, Proxy, Request, Serve, eventually};

const STREAM: &str = "logs-app-default";
const FINAL: &str = "/_ingest/pipeline/.fleet_final_pipeline-1";
const DUMP: &str = "/_cluster/state/metadata";
const VERSION: &str = "/_cluster/state/version";

/// A secured cluster whose `logs-*-*` streams end in a pipeline like Fleet's.
async fn fleet(settings: Settings) -> Rig {
    let rig = Rig::on(Settings { security: true, ..settings }, "poll_interval = '0s'").await;
    let stamp = "ctx.event.ingested = metadata().now.withNano(0).toString()";
    rig.put(FINAL, json!({"processors": [{"script": {"source": stamp}}]}));
    let settings = json!({"final_pipeline": ".fleet_final_pipeline-1"});
    rig.put("/_component_template/logs@custom", json!({"template": {"settings": settings}}));
    rig
}

fn serverless() -> Settings {
    Settings { serverless: true, ..elasticsearch() }
}

fn write(role: Role, target: &str) -> Request {
    create_in(target).header("Authorization", &role.authorization())
}

fn write_of_agent(number: usize, target: &str) -> Request {
    create_in(target).header("Authorization", &Role::fleet_key(number))
}

fn calls(rig: &Rig, path: &str) -> usize {
    rig.node.requests().iter().filter(|it| it.path() == path).count()
}

/// The proxy's own calls, apart from those for the version and the checks of the node.
fn look_ups(rig: &Rig) -> Vec<String> {
    let is_check = |path: &str| matches!(path, "/" | VERSION) || path.ends_with("_node");
    let requests = rig.node.requests().into_iter().filter(|it| !it.is_bulk());
    requests.map(|it| it.path().to_owned()).filter(|path| !is_check(path)).collect()
}

/// Writes until the version has been read `count` more times.
async fn write_for_polls(rig: &Rig, count: usize, request: &Request) {
    let until = calls(rig, VERSION) + count;
    eventually("the version is read", async || {
        rig.send(request).await.assert_items(&[201]);
        calls(rig, VERSION) >= until
    })
    .await;
}

#[tokio::test]
async fn the_keys_of_a_fleet_share_their_look_ups() {
    let rig = fleet(elasticsearch()).await;
    let streams: Vec<_> = (0..10).map(|n| format!("logs-s{n}-default")).collect();
    streams.iter().for_each(|it| rig.put(&format!("/_data_stream/{it}"), json!({})));
    let agent = async |number| {
        let lines = |name| [json!({"create": {"_index": name}}), json!({})];
        let request = bulk(streams.iter().flat_map(lines));
        let reply = rig.send(&request.header("Authorization", &Role::fleet_key(number))).await;
        reply.assert_items(&[201; 10]);
    };
    agent(0).await;
    let first = look_ups(&rig);
    stream::iter(1..500).for_each_concurrent(4, agent).await;

    assert_eq!((calls(&rig, DUMP), look_ups(&rig)), (1, first.clone()));
    // Beside one call for each stream, those that were refused while they were under way together.
    assert!(first.len() <= 1 + 10 + 2 * 4, "{first:?}");
    let ids = |batch: &String| batch.matches("\"_id\"").count();
    assert_eq!(rig.batch_texts().iter().map(ids).sum::<usize>(), 500 * 10);
}

#[tokio::test]
async fn a_pipeline_that_is_changed_behind_the_proxys_back_stops_ids_at_the_second_poll() {
    let case = async |role| {
        let rig = fleet(elasticsearch()).await;
        rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
        let request = write(role, STREAM);
        assert!(rig.gives_ids(&request).await);
        let before = look_ups(&rig);
        write_for_polls(&rig, 2, &request).await;
        assert_eq!(look_ups(&rig), before, "nothing has changed yet");

        rig.put("/_ingest/pipeline/logs@custom", fingerprinting());
        // Nothing is written meanwhile. The third poll shows that the second has been acted on.
        let until = calls(&rig, VERSION) + 3;
        eventually("the version is read", async || calls(&rig, VERSION) >= until).await;
        assert!(!rig.gives_ids(&request).await, "{role:?}");
    };
    tokio::join!(case(Role::Admin), case(Role::Fleet));
}

#[tokio::test]
async fn harmless_changes_on_a_small_cluster_do_not_use_up_its_dumps() {
    let rig = fleet(elasticsearch()).await;
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    let request = write(Role::Fleet, STREAM);
    assert!(rig.gives_ids(&request).await);
    for number in 0..5 {
        rig.put(&format!("/other{number}"), json!({}));
        write_for_polls(&rig, 3, &request).await;
    }
    rig.put("/_ingest/pipeline/logs@custom", fingerprinting());
    write_for_polls(&rig, 3, &request).await;
    assert!(!rig.gives_ids(&request).await);
}

#[tokio::test]
async fn a_rejected_login_of_the_proxys_is_reported() {
    let node = Node::start(Settings { security: true, ..elasticsearch() }).unwrap();
    let serve = Serve::upstream(&node.url()).args(["--username", "admin"]);
    let rig = Rig { proxy: serve.env("BULKWEIR_PASSWORD", "wrong").start().await, node };
    assert!(!rig.gives_ids(&write(Role::Admin, "t")).await);
    assert!(rig.proxy.target("t").await["cause"].to_string().contains("does not accept"));
    rig.proxy.until_logged("unprotected").await;
}

#[tokio::test]
async fn a_stream_gets_no_ids_while_it_is_not_known_whether_it_will_roll_over() {
    let node = Node::start(elasticsearch()).unwrap();
    let gateway = Gateway::start(&node.url());
    gateway.fail_calls(Some(|target| target.starts_with("/_data_stream")));
    let rig = Rig { proxy: Proxy::start(&gateway.url()).await, node };
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    assert!(!rig.gives_ids(&create_in(STREAM)).await);
}

#[tokio::test]
async fn a_busy_cluster_is_not_dumped_for_each_change() {
    let rig = fleet(Settings { busy: true, ..elasticsearch() }).await;
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    write_for_polls(&rig, 4, &write_of_agent(0, STREAM)).await;
    assert_eq!((calls(&rig, DUMP), rig.gives_ids(&write_of_agent(1, STREAM)).await), (1, true));
}

#[tokio::test]
async fn a_dump_that_fails_is_asked_for_ever_more_seldom() {
    let node = Node::start(Settings { security: true, ..elasticsearch() }).unwrap();
    let gateway = Gateway::start(&node.url());
    gateway.fail_calls(Some(|target| target.starts_with("/_cluster/state/metadata?")));
    let rig = Rig { proxy: Proxy::start(&gateway.url()).await, node };
    let (began, mut number) = (Instant::now(), 0);
    while began.elapsed() < Duration::from_secs(8) {
        number += 1;
        let request = write_of_agent(number % 20, &format!("logs-s{}-default", number % 3));
        assert!(!rig.gives_ids(&request).await);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    // The pauses double from at least half a second.
    let most = 1 + (2 * began.elapsed().as_secs() + 3).ilog2() as usize;
    let dumps = gateway.targets().iter().filter(|it| it.starts_with(&format!("{DUMP}?"))).count();
    assert!((2..=most).contains(&dumps), "{dumps} dumps");
}

#[tokio::test]
async fn a_role_that_may_read_nothing_is_refused_a_few_times_and_takes_nothing_from_others() {
    let rig = fleet(Settings { busy: true, ..elasticsearch() }).await;
    let targets: Vec<_> = (0..20).map(|n| format!("t{n}")).collect();
    targets.iter().for_each(|target| rig.put(&format!("/{target}"), json!({})));
    for target in targets.iter().chain(&targets) {
        assert!(!rig.gives_ids(&write(Role::Writer, target)).await);
    }
    assert!(look_ups(&rig).len() <= 5, "{:?}", look_ups(&rig));
    assert!(rig.proxy.target("t0").await["remedy"].to_string().contains("`monitor`"));

    assert!(rig.gives_ids(&write(Role::Fleet, "t0")).await);
    assert!(rig.gives_ids(&write(Role::Writer, "t0")).await);
}

#[tokio::test]
async fn credentials_that_the_cluster_rejects_get_nothing_of_the_look_ups() {
    let rig = fleet(elasticsearch()).await;
    rig.put("/t", json!({}));
    assert!(rig.gives_ids(&write(Role::Admin, "t")).await);
    let before = look_ups(&rig);
    for target in ["t", "other"] {
        assert_eq!(rig.send(&create_in(target)).await.status, 401);
        assert!(!rig.batch_texts().last().unwrap().contains("\"_id\""));
    }
    assert_eq!(look_ups(&rig), before);
    assert_eq!(rig.proxy.target("t").await["protected"], true);
    assert!(rig.proxy.target("other").await["cause"].to_string().contains("does not accept"));
}

#[tokio::test]
async fn on_serverless_the_public_apis_are_enough() {
    let rig = fleet(serverless()).await;
    rig.put("/plain", json!({}));
    rig.put("/series", json!({"settings": {"mode": "time_series"}}));
    for target in ["plain", "absent", STREAM, STREAM] {
        assert!(rig.gives_ids(&write(Role::Admin, target)).await, "{target}");
    }
    assert!(rig.gives_ids(&write(Role::Viewer, STREAM)).await);
    assert!(!rig.gives_ids(&write(Role::Viewer, "series")).await);
    let remedy = rig.proxy.target("series").await["remedy"].to_string();
    assert!(remedy.contains("none is needed"), "{remedy}");

    // This role may not read templates, so it has to wait for the index.
    assert!(!rig.gives_ids(&write(Role::Viewer, "logs-new-default")).await);
    assert!(rig.gives_ids(&write(Role::Viewer, "logs-new-default")).await);

    rig.put("/_ingest/pipeline/logs@custom", fingerprinting());
    eventually("ids stop", async || !rig.gives_ids(&write(Role::Viewer, STREAM)).await).await;
    assert!(look_ups(&rig).iter().filter(|it| it.starts_with("/_cluster")).count() <= 1);
}

#[tokio::test]
async fn no_remedy_on_serverless_forces_ids() {
    let rig = fleet(serverless()).await;
    assert!(!rig.gives_ids(&write(Role::Fleet, STREAM)).await);
    let remedy = rig.proxy.target(STREAM).await["remedy"].to_string();
    assert!(remedy.contains("view_index_metadata") && !remedy.contains("always"), "{remedy}");
}

#[tokio::test]
async fn a_stream_that_its_next_write_turns_into_a_time_series_gets_no_ids() {
    for role in [Role::Admin, Role::Fleet] {
        let rig = fleet(elasticsearch()).await;
        rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
        let series = json!({"template": {"settings": {"mode": "time_series"}}});
        rig.put("/_component_template/logs@custom", series);
        rig.set_up(Method::POST, &format!("/{STREAM}/_rollover?lazy=true"), json!({}));
        assert!(!rig.gives_ids(&write(role, STREAM)).await);
        assert_eq!(rig.batches().len(), 1, "an id was tried first");
    }
}

#[tokio::test]
async fn a_bulk_for_very_many_new_indices_makes_a_bounded_number_of_look_ups() {
    let rig = Rig::on(Settings { keep: Keep::Counts, ..elasticsearch() }, "memory = '64MiB'").await;
    let to = |n| [json!({"index": {"_index": format!("user-{n}")}}), json!({})];
    rig.node.set_fault_hook(|_| Some(Fault::error(403, "security_exception", "no")));
    assert_eq!(rig.send(&bulk((0..50_000).flat_map(to))).await.status, 403);
    let count = look_ups(&rig).iter().filter(|path| path.starts_with("/user")).count();
    assert!((1..=4096).contains(&count), "{count}");
    assert_peak_resident(&rig.proxy, 110 * MIB);
}

/// A proxy with a small budget before a cluster that ignores filters. It lets only the cluster
/// state be read: `all` without a name, and `named` with one.
async fn before_large_cluster(all: String, named: Value) -> (Proxy, Server) {
    let all = message::Reply::new(200, all);
    let named = message::Reply::new(200, json!({"metadata": {"indices": named}}).to_string());
    let answer = move |request: message::Request| {
        let item = r#"{"create":{"_index":"i0","_id":"x","status":400,"error":{"type":"x"}}}"#;
        let reply = match request.path() {
            DUMP => all.clone(),
            VERSION => message::Reply::new(200, r#"{"version":1}"#),
            path if path.starts_with(DUMP) => named.clone(),
            _ if request.is_bulk() => {
                message::Reply::new(200, format!(r#"{{"took":1,"errors":true,"items":[{item}]}}"#))
            }
            _ => message::Reply::new(403, "{}"),
        };
        async { Outcome::Reply(reply) }
    };
    let cluster = Server::start(([127, 0, 0, 1], 0).into(), answer).unwrap();
    let serve = Serve::upstream(&format!("http://{}", cluster.address));
    (serve.config("memory = '64MiB'").start().await, cluster)
}

async fn assert_protected_within_budget(proxy: &Proxy, targets: usize) {
    let agent = async |number| {
        let target = format!("alias{number}");
        let request = write_of_agent(number, &target);
        eventually("the target is protected", async || {
            request.send(proxy.addr).await;
            proxy.target(&target).await["protected"] == true
        })
        .await;
    };
    stream::iter(0..targets).for_each_concurrent(16, agent).await;
    assert_peak_resident(proxy, 110 * MIB);
}

fn index(aliases: Vec<String>) -> Value {
    let settings = json!({"index": {"number_of_shards": "1", "default_pipeline": "p"}});
    json!({"settings": settings, "routing_num_shards": 1024, "aliases": aliases})
}

fn state_with_templates(count: usize) -> String {
    let fields: Map<_, _> =
        (0..1700).map(|n| (format!("field{n}"), json!({"type": "keyword"}))).collect();
    let body =
        json!({"index_patterns": ["logs-*"], "template": {"mappings": {"properties": fields}}});
    let body = body.to_string();
    let templates: Vec<_> = (0..count).map(|n| format!("\"t{n}\":{body}")).collect();
    let ingest = json!({"pipeline": [{"id": "p", "config": {"processors": []}}]});
    let templates = format!(r#"{{"index_template":{{{}}}}}"#, templates.join(","));
    format!(r#"{{"metadata":{{"index_template":{templates},"ingest":{ingest}}}}}"#)
}

#[tokio::test]
async fn fifty_megabytes_of_templates_fit_into_a_small_budget() {
    let state = state_with_templates(1000);
    assert!(state.len() > 50_000_000);
    let (proxy, _cluster) = before_large_cluster(state, json!({"i0": index(Vec::new())})).await;
    assert_protected_within_budget(&proxy, 100).await;
}

#[tokio::test]
async fn ten_thousand_indices_behind_each_alias_fit_into_a_small_budget() {
    let indices = (0..10_000).map(|n| (format!("i{n}"), index(Vec::new()))).collect();
    let (proxy, _cluster) = before_large_cluster(state_with_templates(1), indices).await;
    assert_protected_within_budget(&proxy, 32).await;
}

#[tokio::test]
async fn five_thousand_aliases_of_one_index_fit_into_a_small_budget() {
    let aliases = (0..5000).map(|n| format!("alias{n}")).collect();
    let indices = json!({"i0": index(aliases)});
    let (proxy, _cluster) = before_large_cluster(state_with_templates(1), indices).await;
    // Keeping the names for each of these would take 140 MiB.
    assert_protected_within_budget(&proxy, 500).await;
}
