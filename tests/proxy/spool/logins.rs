//! Only a client that the cluster accepts may spool, and no secret reaches the disk.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkweir_loadtest::message::{self, Outcome};
use bulkweir_loadtest::node::{Node, Role, Settings};
use bulkweir_loadtest::server::Server;
use serde_json::json;

use super::{ALWAYS, DEPTH, Spooling, is_spooled, serve};
use crate::bodies::{bulk, documents, increment, index};
use crate::rig::elasticsearch;
use crate::support::{Gateway, Request};

async fn secured(toml: &str) -> Spooling {
    Spooling::on(Settings { security: true, ..elasticsearch() }, toml).await
}

fn as_admin(request: Request) -> Request {
    request.header("Authorization", &Role::Admin.authorization())
}

fn with_wrong_password(request: Request) -> Request {
    request.header("Authorization", &format!("Basic {}", STANDARD.encode("admin:wrong")))
}

#[tokio::test]
async fn a_stranger_gets_the_clusters_refusal() {
    let rig = secured(ALWAYS).await;
    rig.spool(&as_admin(documents("a", 1))).await;
    let token = documents("b", 1).header("Authorization", "Bearer abc");
    for request in [documents("b", 1), with_wrong_password(documents("b", 1)), token] {
        let reply = rig.send(&request).await;
        assert!(reply.status == 401 && !is_spooled(&reply), "{reply:?}");
    }
    rig.until_delivered().await;
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn after_a_restart_records_wait_for_their_user_and_hold_no_secret() {
    let mut rig = secured(ALWAYS).await;
    rig.spool(&as_admin(bulk([json!({"update": {"_id": "absent"}}), json!({"doc": {}})]))).await;
    rig.until_delivered().await;
    let key = Role::LogstashApiKey.authorization();
    rig.begin_outage();
    rig.spool(&as_admin(bulk(index("counter", json!({"n": 1}))))).await;
    rig.spool(&documents("a", 1).at("/logstash-a/_bulk").header("Authorization", &key)).await;
    rig.rig.proxy.kill();
    rig.node.clear_faults();
    for path in rig.files("") {
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
        let secrets = ["simulated", &Role::Admin.authorization()[6..], &key[7..]];
        assert!(!secrets.iter().any(|it| text.contains(it)), "{path:?}");
    }

    rig.crash().await;
    let waits = |queue: &serde_json::Value| {
        queue["user"] == "admin" && queue["waits"]["for"] == "credentials"
    };
    rig.until_status("it waits", |it| it["spool"]["queues"].as_array().unwrap().iter().any(waits))
        .await;
    assert_eq!(rig.send(&with_wrong_password(bulk(increment()))).await.status, 401);
    assert_eq!(rig.proxy.metric(DEPTH).await, 2.0);
    // Any call will do, and frees only that user's records.
    rig.send(&Request::get("/").header("Authorization", &key)).await;
    rig.proxy.until_metric(DEPTH, |actions| actions == 1.0).await;
    assert_eq!((rig.node.count("logstash-a"), rig.source_of("counter")), (1, None));
    rig.send(&as_admin(bulk(increment()))).await.assert_items(&[200]);
    assert_eq!(rig.source_of("counter"), Some(json!({"n": 2})));
}

#[tokio::test]
async fn records_under_the_proxys_login_are_delivered_unaided() {
    let password = tempfile::NamedTempFile::new().unwrap();
    fs::write(&password, "simulated").unwrap();
    let login = format!(
        "username = 'admin'\npassword_file = {:?}\nlend_credentials = true",
        password.path()
    );
    let mut rig = secured(&format!("{ALWAYS}{login}")).await;
    rig.begin_outage();
    rig.spool(&documents("a", 2)).await;
    rig.rig.proxy.kill();
    rig.node.clear_faults();
    rig.crash().await;
    rig.until_delivered().await;
    assert_eq!(rig.node.count("t"), 2);
}

#[tokio::test]
async fn credentials_that_stop_working_lose_nothing_and_end_the_spooling() {
    let rig = Spooling::with(ALWAYS).await;
    rig.begin_outage();
    rig.spool(&with_wrong_password(documents("a", 2))).await;
    rig.node.configure(|node| node.security = true);
    rig.node.clear_faults();
    rig.until_status("it waits", |it| it["spool"]["queues"][0]["waits"]["for"] == "credentials")
        .await;
    assert_eq!(rig.send(&with_wrong_password(documents("b", 1))).await.status, 401);

    rig.spool(&as_admin(documents("c", 1))).await;
    rig.until_delivered().await;
    assert_eq!((rig.node.count("t"), rig.letters(&[]).await.len()), (3, 0));
}

#[tokio::test]
async fn the_records_of_a_user_who_never_returns_can_be_salvaged() {
    let mut rig = secured(ALWAYS).await;
    rig.begin_outage();
    let ids = rig.spool(&as_admin(documents("a", 2))).await.item_ids();
    rig.spool(&as_admin(documents("b", 1).at("/other/_bulk"))).await;
    let (code, output) = rig.dead_letters(&["salvage"]).await;
    assert!(code == 1 && output.contains("running"), "{output}");

    rig.rig.proxy.kill();
    rig.node.clear_faults();
    assert_eq!(
        rig.dead_letters(&["salvage", "--index", "t"]).await,
        (0, "2 taken out of the spool\n".into())
    );
    let password = tempfile::NamedTempFile::new().unwrap();
    fs::write(&password, "simulated").unwrap();
    let url = rig.node.url();
    assert!(rig.dead_letters(&["replay", "--upstream", &url]).await.1.contains("2 not sent"));
    let (code, output) = rig.dead_letters(&["replay", "--force", "--upstream", &url]).await;
    assert!(code == 1 && output.contains("--username"), "{output}");
    let login = ["--username", "admin", "--password-file", password.path().to_str().unwrap()];
    assert_eq!(
        rig.dead_letters(&[&["replay", "--force", "--upstream", &url], &login[..]].concat())
            .await
            .0,
        0
    );
    assert!(ids.iter().all(|id| rig.source_of(id).is_some()));
    rig.crash().await;
    assert_eq!(rig.proxy.metric(DEPTH).await, 1.0);
}

#[tokio::test]
async fn an_outage_does_not_let_a_stranger_spool() {
    let (node, directory) = (
        Node::start(Settings { security: true, ..elasticsearch() }).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let gateway = Gateway::start(&node.url());
    let proxy = serve(&gateway.url(), directory.path(), ALWAYS).start().await;
    assert_eq!(documents("a", 1).send(proxy.addr).await.status, 401);
    assert!(is_spooled(&as_admin(documents("a", 1)).send(proxy.addr).await));
    gateway.fail_calls(Some(|_| true));
    for stranger in [
        documents("b", 1).header("X-Forwarded-For", "192.0.2.1"),
        with_wrong_password(documents("b", 1)),
    ] {
        assert!(!is_spooled(&stranger.agent("hasty").send(proxy.addr).await));
    }
    assert!(is_spooled(&as_admin(documents("c", 1)).send(proxy.addr).await));
}

#[tokio::test]
async fn a_gateway_that_forbids_everything_for_a_while_makes_no_letters() {
    let mut rig = Spooling::with(ALWAYS).await;
    rig.begin_outage();
    rig.spool(&documents("a", 1)).await;
    rig.rig.proxy.kill();
    let refuse = |_| {
        std::future::ready(Outcome::Reply(message::Reply::new(
            403,
            r#"{"message":"token expired"}"#,
        )))
    };
    let gateway = Server::start(([127, 0, 0, 1], 0).into(), refuse).unwrap();
    rig.rig.proxy =
        serve(&format!("http://{}", gateway.address), rig.directory.path(), ALWAYS).start().await;
    rig.until_status("it waits", |it| it["spool"]["queues"][0]["waits"]["for"] == "credentials")
        .await;
    rig.node.clear_faults();
    rig.crash().await;
    rig.until_delivered().await;
    assert_eq!((rig.node.count("t"), rig.letters(&[]).await.len()), (1, 0));
}
