//! When the proxy looks at a target again, and what it does while it cannot.

use bulkweir_loadtest::node::{Fault, Node, Role, Settings};
use http::Method;
use serde_json::{Value, json};

use crate::bodies::{create_in, documents};
use crate::ids::fingerprinting;
use crate::rig::{HOLDS, Pending, Rig, elasticsearch};
use crate::support::{Gateway, Proxy, Request, eventually};

const REPEATS: &str = "bulkweir_rollover_repeats_total";
const STREAM: &str = "logs-app-default";

fn is_look_up(target: &str) -> bool {
    target.starts_with("/t?filter_path=")
}

fn look_ups(rig: &Rig) -> usize {
    rig.node.requests().iter().filter(|request| is_look_up(&request.target)).count()
}

async fn forward(rig: &Rig, method: &str, target: &str, body: Value) {
    let request =
        Request::new(method, target).header("Authorization", &Role::Admin.authorization());
    let reply = rig.send(&request.json(&body)).await;
    assert_eq!(reply.status, 200, "{target}: {reply:?}");
}

async fn rig_behind_gateway() -> (Rig, Gateway) {
    let node = Node::start(elasticsearch()).unwrap();
    let gateway = Gateway::start(&node.url());
    (Rig { proxy: Proxy::start(&gateway.url()).await, node }, gateway)
}

#[tokio::test]
async fn writers_to_a_cold_target_share_one_look_up() {
    let rig = Rig::start().await;
    rig.put("/t", json!({}));
    let writers: Vec<_> =
        (0..20).map(|_| Pending::send(&documents("a", 1), rig.proxy.addr)).collect();
    for writer in writers {
        assert_eq!(rig.batches_with(&[&writer.reply().await.item_ids()[0]]), 1);
    }
    assert_eq!(look_ups(&rig), 1);
}

#[tokio::test]
async fn the_write_after_a_forwarded_change_is_judged_by_the_new_facts() {
    let risky = json!({"default_pipeline": "hazard"});
    let moved = json!({"actions": [
        {"remove": {"index": "t", "alias": "alias"}},
        {"add": {"index": "risky", "alias": "alias"}},
    ]});
    let successor = json!({"settings": risky, "aliases": {"alias": {"is_write_index": true}}});
    for (method, path, body) in [
        ("PUT", "/t/_settings", risky.clone()),
        ("PUT", "/alias/_settings", risky.clone()),
        ("PUT", "/_ingest/pipeline/first", fingerprinting()),
        ("POST", "/_aliases", moved),
        ("PUT", "/successor", successor),
    ] {
        // This role reads pipelines from the cluster state, which is cached apart.
        let rig = Rig::on(Settings { security: true, ..elasticsearch() }, "").await;
        rig.put("/_ingest/pipeline/hazard", fingerprinting());
        rig.put("/_ingest/pipeline/first", json!({"processors": []}));
        rig.put("/t", json!({"settings": {"default_pipeline": "first"}, "aliases": {"alias": {}}}));
        rig.put("/risky", json!({"settings": risky}));
        let write = create_in("alias").header("Authorization", &Role::Filebeat.authorization());

        assert!(rig.gives_ids(&write).await);
        forward(&rig, method, path, body).await;
        assert!(!rig.gives_ids(&write).await, "{method} {path}");
    }
}

#[tokio::test]
async fn a_change_made_through_an_alias_reaches_writers_to_its_index() {
    let rig = Rig::start().await;
    rig.put("/_ingest/pipeline/hazard", fingerprinting());
    rig.put("/t", json!({"aliases": {"alias": {}}}));
    assert!(rig.gives_ids(&documents("a", 1)).await);
    forward(&rig, "PUT", "/alias/_settings", json!({"default_pipeline": "hazard"})).await;
    assert!(!rig.gives_ids(&documents("a", 1)).await);
}

#[tokio::test]
async fn a_deleted_index_is_judged_by_the_template_that_will_make_it_again() {
    let rig = Rig::start().await;
    rig.put("/t", json!({"settings": {"mode": "time_series"}}));
    assert!(!rig.gives_ids(&documents("a", 1)).await);
    forward(&rig, "DELETE", "/t", json!({})).await;
    assert!(rig.gives_ids(&documents("a", 1)).await);
}

#[tokio::test]
async fn reads_and_refused_changes_leave_the_facts_alone() {
    let rig = Rig::start().await;
    rig.put("/t", json!({}));
    assert!(rig.gives_ids(&documents("a", 1)).await);
    forward(&rig, "POST", "/t/_search", json!({})).await;
    assert_eq!(rig.send(&Request::new("PUT", "/t")).await.status, 400);
    assert!(rig.gives_ids(&documents("a", 1)).await);
    assert_eq!(look_ups(&rig), 1);
}

#[tokio::test]
async fn a_rollover_behind_the_proxys_back_is_noticed_in_the_next_reply() {
    let rig = Rig::start().await;
    rig.put("/_ingest/pipeline/hazard", fingerprinting());
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    assert!(rig.gives_ids(&create_in(STREAM)).await);

    let risky = json!({"template": {"settings": {"final_pipeline": "hazard"}}});
    rig.put("/_component_template/logs@custom", risky);
    rig.set_up(Method::POST, &format!("/{STREAM}/_rollover"), json!({}));
    rig.send(&create_in(STREAM)).await.assert_items(&[201]);
    assert!(!rig.gives_ids(&create_in(STREAM)).await);
}

#[tokio::test]
async fn a_repeat_that_may_not_read_is_counted_as_a_possible_copy_only_across_a_rollover() {
    let rig = Rig::on(Settings { security: true, ..elasticsearch() }, "").await;
    let write = create_in(STREAM).header("Authorization", &Role::Fleet.authorization());
    rig.node.push_fault(Fault::CloseUnwritten);
    rig.send(&write).await.assert_items(&[201]);
    assert_eq!(rig.proxy.metric(REPEATS).await, 0.0);

    let lost_late = Fault::All(vec![Fault::Close, Fault::HoldReply]);
    let pending = rig.stall(lost_late, &write).await;
    rig.set_up(Method::POST, &format!("/{STREAM}/_rollover"), json!({}));
    rig.node.release();
    pending.reply().await.assert_items(&[201]);
    assert_eq!((rig.node.count(STREAM), rig.proxy.metric(REPEATS).await), (3, 1.0));
}

#[tokio::test]
async fn facts_are_kept_while_look_ups_fail() {
    let (rig, gateway) = rig_behind_gateway().await;
    rig.put("/t", json!({}));
    assert!(rig.gives_ids(&documents("a", 1)).await);

    gateway.fail_calls(Some(is_look_up));
    forward(&rig, "PUT", "/t/_settings", json!({"refresh_interval": "5s"})).await;
    assert!(rig.gives_ids(&documents("a", 1)).await);
    assert!(gateway.targets().iter().filter(|target| is_look_up(target)).count() > 1);
}

#[tokio::test]
async fn a_cold_target_is_written_without_ids_until_a_look_up_succeeds() {
    let (rig, gateway) = rig_behind_gateway().await;
    gateway.fail_calls(Some(is_look_up));
    assert!(!rig.gives_ids(&documents("a", 1)).await);
    assert!(rig.proxy.target("t").await["cause"].to_string().contains("not answered"));

    gateway.fail_calls(None);
    eventually("the target is protected", async || rig.gives_ids(&documents("a", 1)).await).await;
}

#[tokio::test]
async fn a_write_that_arrives_while_the_node_is_down_still_gets_ids() {
    let mut rig = Rig::with(HOLDS).await;
    rig.direct(&Request::get("/")).await;
    rig.node.stop().await;
    let pending = Pending::send(&documents("a", 1), rig.proxy.addr);
    rig.proxy.until_metric("bulkweir_unprotected_targets", |targets| targets == 1.0).await;
    rig.node.push_fault(Fault::Close);
    rig.node.resume().unwrap();

    pending.reply().await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 1);
}
