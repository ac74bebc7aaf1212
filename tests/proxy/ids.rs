//! Which targets get ids from the proxy, and what `/status` says about the others.

use bulkweir_loadtest::node::{Fault, IndexState, MAPPING_ERROR_MARK, Role, Settings};
use serde_json::{Value, json};

use crate::bodies::{bulk, create_in, documents};
use crate::rig::{Rig, elasticsearch, opensearch};
use crate::support::Request;

/// With an id from the proxy, this pipeline would no longer remove duplicates.
pub fn fingerprinting() -> Value {
    json!({"processors": [{"set": {"field": "_id", "value": "{{key}}", "override": false}}]})
}

fn calling(name: &str) -> Value {
    json!({"processors": [{"pipeline": {"name": name, "ignore_missing_pipeline": true}}]})
}

/// `request` holds one document for `target`, whose reply is lost.
async fn assert_protected(rig: &Rig, target: &str, request: &Request) {
    let before = rig.node.count(target);
    rig.node.push_fault(Fault::Close);
    let reply = rig.send(request).await;
    let status = rig.proxy.target(target).await;
    assert_eq!(status["protected"], true, "{status}");
    reply.assert_items(&[201]);
    assert_eq!(rig.node.count(target), before + 1, "{target}");
}

async fn assert_exposed(rig: &Rig, target: &str, request: &Request, cause: &str) {
    assert!(!rig.gives_ids(request).await, "{target}");
    let status = rig.proxy.target(target).await;
    assert_eq!(status["protected"], false, "{status}");
    assert!(status["cause"].as_str().unwrap().contains(cause), "{status}");
    assert!(status["remedy"].is_string(), "{status}");
}

#[tokio::test]
async fn assigned_ids_look_like_the_clusters_and_differ_between_proxies() {
    let mut ids = Vec::new();
    for _ in 0..2 {
        let rig = Rig::start().await;
        let reply = rig.send(&documents("a", 100)).await;
        assert_eq!(rig.batches_with(&[&reply.item_ids()[99]]), 1);
        ids.extend(reply.item_ids());
    }
    let is_base64url = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    assert!(ids.iter().all(|id| id.len() == 20 && id.bytes().all(is_base64url)), "{ids:?}");
    ids.sort();
    ids.dedup();
    assert_eq!(ids.len(), 200);
}

#[tokio::test]
async fn indices_aliases_streams_and_date_math_are_judged_by_the_index_behind_them() {
    for flavour in [elasticsearch(), opensearch()] {
        let rig = Rig::on(flavour, "").await;
        rig.put("/_ingest/pipeline/hazard", fingerprinting());
        for (name, pipeline) in [("safe", "_none"), ("risky", "hazard")] {
            let settings = json!({"default_pipeline": pipeline});
            let aliases = json!({format!("{name}-alias"): {}});
            rig.put(&format!("/{name}"), json!({"settings": settings, "aliases": aliases}));
            rig.put(&format!("/{name}-2027.01.01"), json!({"settings": settings}));
            let stream = format!("{name}-stream");
            let template = json!({
                "index_patterns": [stream], "data_stream": {}, "template": {"settings": settings},
            });
            rig.put(&format!("/_index_template/{name}"), template);
            rig.put(&format!("/_data_stream/{stream}"), json!({}));
        }
        for form in ["NAME", "NAME-alias", "NAME-stream", "<NAME-{now/d}>"] {
            let [safe, risky] = ["safe", "risky"].map(|name| form.replace("NAME", name));
            assert_protected(&rig, &safe, &create_in(&safe)).await;
            assert_exposed(&rig, &risky, &create_in(&risky), "\"hazard\" uses `_id`").await;
        }
    }
}

#[tokio::test]
async fn an_index_that_does_not_exist_yet_is_judged_by_its_templates() {
    // The first may call the template APIs, the second only read the cluster state.
    for role in [Role::Admin, Role::Filebeat] {
        let rig = Rig::on(Settings { security: true, ..elasticsearch() }, "").await;
        let risky = json!({"settings": {"default_pipeline": "hazard"}});
        rig.put("/_ingest/pipeline/hazard", fingerprinting());
        rig.put("/_component_template/part", json!({"template": risky}));
        for (path, template) in [
            ("/_index_template/a", json!({"index_patterns": ["inline-*"], "template": risky})),
            ("/_index_template/b", json!({"index_patterns": ["parts-*"], "composed_of": ["part"]})),
            ("/_index_template/c", json!({"index_patterns": ["legacy-overridden"]})),
            (
                "/_template/d",
                json!({"index_patterns": ["legacy-*"], "settings": risky["settings"]}),
            ),
        ] {
            rig.put(path, template);
        }
        let request = |target| create_in(target).header("Authorization", &role.authorization());
        for target in ["no-template", "<plain-{now/d}>", "legacy-overridden"] {
            assert_protected(&rig, target, &request(target)).await;
        }
        for target in ["inline-1", "parts-1", "legacy-1", "<legacy-{now/d}>"] {
            assert_exposed(&rig, target, &request(target), "hazard").await;
        }
    }
}

#[tokio::test]
async fn pipelines_are_followed_wherever_they_are_named() {
    let rig = Rig::start().await;
    for (name, pipeline) in [
        ("hazard", fingerprinting()),
        ("safe", json!({"processors": [{"set": {"field": "user_id", "value": 1}}]})),
        ("calls-safe", calling("safe")),
        ("calls-missing", calling("missing")),
        ("calls-itself", calling("calls-itself")),
        ("calls-hazard", calling("hazard")),
        ("calls-caller", calling("calls-hazard")),
        ("calls-any", calling("{{name}}")),
        ("reroutes", json!({"processors": [{"reroute": {}}]})),
        ("scripted", json!({"processors": [{"script": {"id": "stored"}}]})),
    ] {
        rig.put(&format!("/_ingest/pipeline/{name}"), pipeline);
    }
    for (pipeline, cause) in [
        ("calls-safe", None),
        ("calls-missing", None),
        ("calls-itself", None),
        ("calls-caller", Some("\"hazard\" uses `_id`")),
        ("calls-any", Some("not fixed")),
        ("reroutes", Some("reroute")),
        ("scripted", Some("stored script")),
    ] {
        let on_line = bulk([json!({"index": {"pipeline": pipeline}}), json!({})]);
        let in_url = documents("a", 1).query(&format!("pipeline={pipeline}"));
        let mut ways = vec![("t".to_owned(), on_line), ("t".to_owned(), in_url)];
        for setting in ["default_pipeline", "final_pipeline"] {
            let target = format!("{setting}-{pipeline}");
            rig.put(&format!("/{target}"), json!({"settings": {setting: pipeline}}));
            ways.push((target.clone(), create_in(&target)));
        }
        for (target, request) in ways {
            match cause {
                None => assert_protected(&rig, &target, &request).await,
                Some(cause) => assert_exposed(&rig, &target, &request, cause).await,
            }
        }
    }
}

#[tokio::test]
async fn one_request_gets_ids_only_for_its_safe_targets() {
    let rig = Rig::start().await;
    rig.put("/series", json!({"settings": {"mode": "time_series"}}));
    let to = |index| [json!({"create": {"_index": index}}), json!({})];
    rig.send(&bulk([to("t"), to("series"), to("t")].concat())).await.assert_items(&[201; 3]);

    let batches = rig.batch_texts();
    let has_id: Vec<_> = batches[0].lines().step_by(2).map(|line| line.contains("_id")).collect();
    assert_eq!((&*has_id, batches.len()), (&[true, false, true][..], 1));
}

#[tokio::test]
async fn indices_that_make_or_ignore_ids_get_none() {
    let rig = Rig::start().await;
    for (target, settings, cause) in [
        ("series", json!({"mode": "time_series"}), "time_series"),
        ("sorted", json!({"mode": "logsdb", "logsdb.route_on_sort_fields": true}), "shard"),
        ("adaptive", json!({"bulk.adaptive_shard_selection.enabled": true}), "shard"),
    ] {
        rig.put(&format!("/{target}"), json!({"settings": settings}));
        assert_exposed(&rig, target, &create_in(target), cause).await;
    }
    assert_eq!(rig.batches().len(), 3, "an id was tried first");
    assert_eq!(rig.proxy.metric("bulkweir_unprotected_targets").await, 3.0);

    rig.put("/logsdb", json!({"settings": {"mode": "logsdb"}}));
    assert_protected(&rig, "logsdb", &create_in("logsdb")).await;
}

#[tokio::test]
async fn an_append_only_index_gets_ids_only_with_create() {
    let rig = Rig::on(opensearch(), "").await;
    rig.put("/t", json!({"settings": {"append_only.enabled": true}}));
    assert!(!rig.gives_ids(&documents("a", 1)).await);
    assert_eq!(rig.batches().len(), 1);
    assert_protected(&rig, "t", &create_in("t")).await;
    assert!(rig.proxy.target("t").await["remedy"].to_string().contains("`create`"));
}

#[tokio::test]
async fn the_operator_can_force_or_forbid_ids_by_pattern() {
    let rules = r#"index = [
        { pattern = "forced-but-auto", ids = "auto" },
        { pattern = "forced-*", ids = "always" },
        { pattern = "bare-*", ids = "never" },
    ]"#;
    let rig = Rig::with(rules).await;
    rig.put("/_ingest/pipeline/hazard", fingerprinting());
    let risky = |target| create_in(target).query("pipeline=hazard");
    assert_protected(&rig, "forced-1", &risky("forced-1")).await;
    assert_exposed(&rig, "bare-1", &create_in("bare-1"), "`never`").await;
    assert!(rig.node.requests().iter().all(|request| !request.target.contains("/_cluster/state")));
    assert_exposed(&rig, "forced-but-auto", &risky("forced-but-auto"), "hazard").await;
}

#[tokio::test]
async fn a_refusal_that_no_look_up_foretold_is_retried_without_ids_and_remembered() {
    let refuses_ids = |rig: &Rig| rig.node.set_index_state("t", IndexState::RefusesIds);
    let turns_time_series = |rig: &Rig| rig.put("/t/_settings", json!({"mode": "time_series"}));
    for change in [refuses_ids, turns_time_series] {
        let rig = Rig::start().await;
        rig.put("/t", json!({}));
        assert!(rig.gives_ids(&documents("before", 1)).await);
        change(&rig);

        assert!(!rig.gives_ids(&documents("refused", 3)).await);
        assert_exposed(&rig, "t", &documents("after", 1), "refused").await;
        assert_eq!((rig.batches_with(&["refused"]), rig.batches_with(&["after"])), (2, 1));
        assert_eq!(rig.node.count("t"), 5);
    }
}

#[tokio::test]
async fn elastics_logs_streams_are_protected_under_every_shipper_role() {
    for role in Role::SHIPPERS {
        let rig = Rig::on(Settings { security: true, ..elasticsearch() }, "").await;
        rig.put("/_data_stream/logs-old-default", json!({}));
        let request = |target| create_in(target).header("Authorization", &role.authorization());
        // The first write makes the new stream, and the second finds it.
        for target in ["logs-old-default", "logs-new-default", "logs-new-default"] {
            assert_protected(&rig, target, &request(target)).await;
        }
    }
}

#[tokio::test]
async fn a_hazard_in_elastics_custom_hook_is_seen_under_every_shipper_role() {
    let rig = Rig::on(Settings { security: true, ..elasticsearch() }, "").await;
    rig.put("/_ingest/pipeline/logs@custom", fingerprinting());
    for role in Role::SHIPPERS {
        let target = format!("logs-{}-default", role.user());
        let request = create_in(&target).header("Authorization", &role.authorization());
        for _ in 0..2 {
            assert_exposed(&rig, &target, &request, "logs@custom").await;
        }
    }
}

#[tokio::test]
async fn a_document_in_the_failure_store_does_not_end_the_protection() {
    const STREAM: &str = "logs-app-default";
    let rig = Rig::start().await;
    let bad = [json!({"create": {"_index": STREAM}}), json!({MAPPING_ERROR_MARK: 1})];
    assert_eq!(rig.send(&bulk(bad)).await.items()[0]["failure_store"], "used");
    assert_protected(&rig, STREAM, &create_in(STREAM)).await;
}
