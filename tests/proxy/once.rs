//! Re-sends and repeats that meet a gateway which hides a leaving, a rollover, or ids from content.

use std::time::Duration;

use bulkweir_loadtest::node::{Fault, Node, Role, Settings};
use futures_util::future::join_all;
use http::Method;
use serde_json::json;

use crate::bodies::{bulk, create_in, documents, increment};
use crate::resends::abandon;
use crate::rig::{HOLDS, Rig, assert_unknown, elasticsearch};
use crate::support::{Gateway, Proxy, Request, Serve, eventually};

const STREAM: &str = "logs-app-default";
const CONTENT: &str = "[[index]]\npattern = '*'\nids = 'content'\n";

/// Returns once a request of the client `hasty` that has just arrived has outlived its hold.
async fn until_overdue() {
    tokio::time::sleep(Duration::from_millis(500)).await;
}

fn roll_over(rig: &Rig, name: &str) {
    rig.set_up(Method::POST, &format!("/{name}/_rollover"), json!({}));
}

fn of(role: Role, request: Request) -> Request {
    request.header("Authorization", &role.authorization())
}

async fn secured() -> Rig {
    Rig::on(Settings { security: true, ..elasticsearch() }, "").await
}

#[tokio::test]
async fn a_resend_takes_the_ids_of_an_open_request_that_has_outlived_its_hold() {
    let rig = Rig::with(HOLDS).await;
    assert!(rig.gives_ids(&documents("first", 1)).await);
    let request = documents("a", 3).agent("hasty");
    let hidden = rig.stall(Fault::HoldReply, &request).await;
    until_overdue().await;
    // A part is enough. This one is refused at its own hold, since its client hides its leaving too.
    let reply = rig.send(&documents("a", 2).agent("hasty")).await;
    reply.items().iter().for_each(assert_unknown);
    hidden.reply().await.items().iter().for_each(assert_unknown);

    rig.node.release();
    let is_stored = async || rig.send(&request).await.json()["errors"] == false;
    eventually("the re-send succeeds", is_stored).await;
    assert_eq!(rig.node.count("t"), 1 + 3);
}

#[tokio::test]
async fn a_twin_within_the_hold_or_from_another_client_refuses_nobody() {
    for (first_agent, twin_agent) in [("patient", "patient"), ("hasty", "patient")] {
        let rig = Rig::with(HOLDS).await;
        assert!(rig.gives_ids(&documents("first", 1)).await);
        let first = rig.stall(Fault::HoldReply, &documents("a", 2).agent(first_agent)).await;
        until_overdue().await;
        let twin = rig.submit(&documents("a", 2).agent(twin_agent)).await;
        rig.node.release();
        first.reply().await.assert_items(&[201; 2]);
        twin.reply().await.assert_items(&[201; 2]);
        assert_eq!(rig.node.count("t"), 1 + 4);
    }
}

#[tokio::test]
async fn an_open_request_whose_script_may_have_run_keeps_its_ids() {
    let rig = Rig::with(HOLDS).await;
    assert!(rig.gives_ids(&documents("first", 1)).await);
    let document = || [json!({"index": {}}), json!({"n": 1})];
    let scripted = bulk([document(), increment()].concat()).agent("hasty");
    let first = rig.stall(Fault::HoldReply, &scripted).await;
    until_overdue().await;
    let _twin = rig.submit(&bulk(document()).agent("hasty")).await;
    rig.node.release();
    assert_eq!(first.reply().await.json()["errors"], false);
}

#[tokio::test]
async fn a_repeat_finds_its_first_copy_behind_a_rollover() {
    // The stream is made by the write that is lost, the others before it.
    for target in [STREAM, "logs-new-default", "alias"] {
        let rig = Rig::start().await;
        rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
        rig.put("/r-000001", json!({"aliases": {"alias": {"is_write_index": true}}}));
        let to = |n| [json!({"create": {"_index": target, "routing": "r"}}), json!({"n": n})];
        let unwritten = Fault::items([1], 429, "es_rejected_execution_exception", "queue");
        let lost = Fault::All(vec![unwritten, Fault::Close, Fault::HoldReply]);
        let pending = rig.stall(lost, &bulk((0..3).flat_map(to))).await;
        roll_over(&rig, target);
        rig.node.release();

        let reply = pending.reply().await;
        reply.assert_items(&[201; 3]);
        let index = |n: usize| reply.items()[n]["_index"].as_str().unwrap().to_owned();
        assert_eq!([0, 1].map(|n| rig.node.count(&index(n))), [2, 1], "{target}");
        assert_eq!(rig.node.count(target), 3, "{target}");
        assert_eq!(rig.proxy.metric("bulkweir_rollover_repeats_total").await, 0.0);
    }
}

#[tokio::test]
async fn a_resend_after_a_rollover_makes_no_copy_even_if_its_role_may_not_read() {
    for role in [Role::Admin, Role::Fleet] {
        let rig = secured().await;
        rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
        let request = of(role, create_in(STREAM));
        abandon(&rig, &request).await;
        roll_over(&rig, STREAM);
        rig.send(&request).await.assert_items(&[201]);
        assert_eq!(rig.node.count(STREAM), 1, "{role:?}");
        // That was the last of its id.
        rig.send(&request).await.assert_items(&[201]);
        assert_eq!(rig.node.count(STREAM), 2, "{role:?}");
    }
}

#[tokio::test]
async fn a_confirmed_document_whose_stream_was_deleted_behind_the_proxys_back_is_written_again() {
    for role in [Role::Admin, Role::Fleet] {
        let rig = secured().await;
        rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
        roll_over(&rig, STREAM);
        let request = of(role, create_in(STREAM));
        abandon(&rig, &request).await;
        rig.set_up(Method::DELETE, &format!("/_data_stream/{STREAM}"), json!({}));
        rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
        rig.send(&request).await.assert_items(&[201]);
        assert_eq!(rig.node.count(STREAM), 1, "{role:?}");
    }
}

#[tokio::test]
async fn nobody_else_is_answered_for_a_document_that_is_stored() {
    let node = secured().await.node;
    let serve = Serve::upstream(&node.url()).args(["--username", "admin"]);
    let rig = Rig { proxy: serve.env("BULKWEIR_PASSWORD", "simulated").start().await, node };
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    let request = of(Role::Filebeat, create_in(STREAM));
    abandon(&rig, &request).await;
    roll_over(&rig, STREAM);

    // Twice, since the first try hands the id back.
    let filebeat_wrong = create_in(STREAM).header("Authorization", "Basic ZmlsZWJlYXQ6d3Jvbmc=");
    for _ in 0..2 {
        assert_eq!(rig.send(&filebeat_wrong).await.status, 401);
    }
    rig.send(&request).await.assert_items(&[201]);
    assert_eq!(rig.node.count(STREAM), 1);
}

#[tokio::test]
async fn a_token_that_names_no_user_gets_no_answer_without_a_write() {
    let rig = Rig::start().await;
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    abandon(&rig, &create_in(STREAM).header("Authorization", "Bearer a")).await;
    rig.node.push_fault(Fault::error(403, "security_exception", "no"));
    assert_eq!(rig.send(&create_in(STREAM).header("Authorization", "Bearer b")).await.status, 403);
}

#[tokio::test]
async fn an_alias_that_has_been_moved_gets_its_documents_again() {
    for role in [Role::Admin, Role::Fleet] {
        let rig = secured().await;
        rig.put("/blue", json!({"aliases": {"alias": {}}}));
        rig.put("/green", json!({}));
        let request = of(role, create_in("alias"));
        abandon(&rig, &request).await;
        let on = |index| json!({"index": index, "alias": "alias"});
        let actions = json!({"actions": [{"remove": on("blue")}, {"add": on("green")}]});
        rig.set_up(Method::POST, "/_aliases", actions);
        rig.send(&request).await.assert_items(&[201]);
        assert_eq!(rig.node.count("green"), 1, "{role:?}");
    }
}

#[tokio::test]
async fn a_copy_is_found_in_an_index_that_the_proxy_never_heard_of() {
    let rig = Rig::on(Settings { busy: true, ..elasticsearch() }, "").await;
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    assert!(rig.gives_ids(&create_in(STREAM)).await);
    roll_over(&rig, STREAM);
    let lost = Fault::All(vec![Fault::Close, Fault::HoldReply]);
    let pending = rig.stall(lost, &create_in(STREAM)).await;
    roll_over(&rig, STREAM);
    rig.node.release();
    pending.reply().await.assert_items(&[201]);
    assert_eq!(rig.node.count(STREAM), 2);
}

#[tokio::test]
async fn a_confirmed_copy_counts_though_the_search_fails_and_another_index_is_deleted() {
    let node = Node::start(elasticsearch()).unwrap();
    let gateway = Gateway::start(&node.url());
    gateway.fail_calls(Some(|target| target.starts_with("/_mget")));
    let rig = Rig { proxy: Proxy::start(&gateway.url()).await, node };
    rig.put(&format!("/_data_stream/{STREAM}"), json!({}));
    rig.put("/other", json!({}));
    abandon(&rig, &create_in(STREAM)).await;
    roll_over(&rig, STREAM);
    assert_eq!(rig.send(&Request::new("DELETE", "/other")).await.status, 200);
    rig.send(&create_in(STREAM)).await.assert_items(&[201]);
    assert_eq!(rig.node.count(STREAM), 1);
}

#[tokio::test]
async fn one_shared_line_refuses_nobody() {
    let rig = Rig::with(HOLDS).await;
    assert!(rig.gives_ids(&documents("first", 1)).await);
    let request =
        |own| bulk(["beat", own].map(|n| [json!({"index": {}}), json!({"n": n})]).concat());
    let first = rig.stall(Fault::HoldReply, &request("a").agent("hasty")).await;
    until_overdue().await;
    let _second = rig.submit(&request("b").agent("hasty")).await;
    rig.node.release();
    first.reply().await.assert_items(&[201; 2]);
}

#[tokio::test]
async fn identical_requests_to_a_cluster_that_is_slower_than_their_hold_all_succeed_in_the_end() {
    let latency = Duration::from_millis(400);
    let rig = Rig::on(Settings { latency, ..elasticsearch() }, HOLDS).await;
    rig.put("/t", json!({}));
    assert!(rig.gives_ids(&documents("first", 1)).await);
    let request = documents("a", 2).agent("hasty");
    let worker = async |number| {
        tokio::time::sleep(latency * number / 3).await;
        for _ in 0..2 {
            eventually("it succeeds", async || rig.send(&request).await.json()["errors"] == false)
                .await;
        }
    };
    join_all((0..4).map(worker)).await;
    assert!(rig.node.count("t") > 4 * 2 * 2);
}

#[tokio::test]
async fn ids_from_content_hold_across_replicas_and_a_repeat_is_a_success() {
    for op in ["index", "create"] {
        let rig = Rig::with(CONTENT).await;
        let other = Serve::upstream(&rig.node.url()).config(CONTENT).start().await;
        let request = bulk([0, 1, 1].into_iter().flat_map(|n| [json!({op: {}}), json!({"n": n})]));
        let mut ids = Vec::new();
        for proxy in [rig.proxy.addr, other.addr] {
            let reply = request.send(proxy).await;
            assert_eq!(reply.json()["errors"], false, "{reply:?}");
            ids.push(reply.item_ids());
        }
        assert_eq!((&ids[0], &ids[0][1], rig.node.count("t")), (&ids[1], &ids[0][2], 2));
        assert!(rig.proxy.target("t").await["cause"].to_string().contains("become one"));
    }
}

#[tokio::test]
async fn an_id_from_content_is_never_steered_nor_given_to_a_time_series() {
    let plain = Rig::with(CONTENT).await;
    let steered = Rig::with(&format!("steer = '*'\n{CONTENT}")).await;
    steered.put("/t", json!({"settings": {"number_of_shards": 8}}));
    let request = documents("a", 20);
    assert_eq!(steered.send(&request).await.item_ids(), plain.send(&request).await.item_ids());

    plain.put("/series", json!({"settings": {"mode": "time_series"}}));
    assert!(!plain.gives_ids(&create_in("series")).await);
    assert_eq!(plain.batches().len(), 2, "an id was tried first");
}

#[tokio::test]
async fn check_says_that_identical_documents_become_one() {
    let rig = Rig::start().await;
    let check = Serve::check().args(["--upstream", &rig.node.url(), "--index", "t"]);
    let (code, output) = check.config(CONTENT).output().await;
    assert_eq!((code, output.matches("documents become one").count()), (0, 2), "{output}");
}

#[tokio::test]
async fn a_profile_sets_how_long_ids_are_kept() {
    let rig = Rig::with("[[profile]]\nuser_agent = 'brief'\nresend_window = '1ms'").await;
    for (agent, copies) in [("brief", 2), ("other", 1)] {
        let request = documents("a", 1).at(&format!("/{agent}/_bulk")).agent(agent);
        abandon(&rig, &request).await;
        rig.send(&request).await.assert_items(&[201]);
        assert_eq!(rig.node.count(agent), copies);
    }
}
