//! `bulkweir check`.

use bulkweir_loadtest::node::{Node, Role, Settings};
use http::Method;
use serde_json::json;

use crate::rig::{elasticsearch, opensearch};
use crate::support::Serve;

fn check(node: &Node) -> Serve {
    Serve::check().args(["--upstream", &node.url()])
}

#[track_caller]
fn assert_says((code, text): &(i32, String), expected_code: i32, phrases: &[&str]) {
    assert_eq!(*code, expected_code, "{text}");
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in: {text}"));
}

#[tokio::test]
async fn it_names_the_product_and_judges_each_index_without_writing() {
    let node = Node::start(opensearch()).unwrap();
    for (name, body) in [
        ("/wide", json!({"settings": {"number_of_shards": 24}})),
        ("/narrow", json!({"settings": {"number_of_shards": 1}})),
        ("/routed", json!({"mappings": {"_routing": {"required": true}}})),
    ] {
        assert_eq!(node.call(Method::PUT, name, &body.to_string()).status, 200);
    }
    for (name, phrases) in [
        ("wide", ["\"wide\" is protected", "24 shards", "--steer would"]),
        ("narrow", ["is OpenSearch 3", "is protected", "would save nothing"]),
        ("routed", ["is not protected", "requires routing", "Remedy: "]),
        ("absent", ["is protected", "does not exist yet", "may read the cluster state"]),
    ] {
        assert_says(&check(&node).args(["--index", name]).output().await, 0, &phrases);
    }
    assert_says(
        &check(&node).args(["--index", "logs-*"]).output().await,
        1,
        &["not the name of one"],
    );
    assert!(node.bulks().is_empty());
}

#[tokio::test]
async fn it_tells_missing_privileges_from_wrong_credentials_and_shows_no_secret() {
    let node = Node::start(Settings { security: true, ..elasticsearch() }).unwrap();
    assert_says(&check(&node).output().await, 0, &["wants credentials"]);
    let login =
        |password| check(&node).args(["--username", "logstash"]).env("BULKWEIR_PASSWORD", password);
    let output = login("simulated").output().await;
    assert_says(
        &output,
        0,
        &["is Elasticsearch", "Missing privilege: it may not read ingest pipelines"],
    );
    assert!(!output.1.contains(&Role::Logstash.authorization()[6..]));
    let output = login("hunter2").output().await;
    assert_says(&output, 1, &["refuses the proxy's credentials"]);
    assert!(!output.1.contains("hunter2"));
    let output = check(&node).args(["--api-key-file", "id:hunter2"]).output().await;
    assert_says(&output, 1, &["`api_key_file`", "No such file"]);
    assert!(!output.1.contains("hunter2"));
}

#[tokio::test]
async fn it_fails_if_any_node_is_out_of_reach() {
    let (node, mut gone) =
        (Node::start(elasticsearch()).unwrap(), Node::start(elasticsearch()).unwrap());
    gone.stop().await;
    let output = check(&node).args(["--upstream", &gone.url()]).output().await;
    assert_says(&output, 1, &["is Elasticsearch", &format!("cannot reach {}", gone.url())]);
}

#[tokio::test]
async fn the_settings_that_it_prints_are_a_file_with_the_same_effect() {
    let node = Node::start(elasticsearch()).unwrap();
    let toml = "memory = '32MiB'\nbatch_size = '1234KB'\nsteer = 'журнал-*'\n\
        [[share]]\nclient = 'a\"b'\nrate = 5\n[[profile]]\nuser_agent = 'x'\nhold = '90s'\nrefusal = 503";
    let first = check(&node).config(toml).env("BULKWEIR_MEMORY", "1GiB").output().await;
    assert_says(&first, 0, &["memory = \"1GiB\"", "журнал-*", "rate = 5", "max_in_flight = 512"]);
    let (settings, _) = first.1.split_once("# What was found").unwrap();
    assert_eq!(Serve::check().config(settings).output().await, first);
}
