//! One tenant's calls leave the look-ups and the remembered ids of the others alone.

use bulkweir_loadtest::node::{Fault, Settings};
use serde_json::json;

use crate::bodies::{bulk, documents};
use crate::canned::Canned;
use crate::ids::fingerprinting;
use crate::rig::{Rig, elasticsearch};
use crate::support::{Request, Serve};

const REMEMBERED: &str = "bulkweir_remembered_ids";

fn of(tenant: &str, request: Request) -> Request {
    request.header("X-Tenant", tenant).header("X-Bulkweir-Client", tenant)
}

fn look_ups_of_t(rig: &Rig) -> usize {
    rig.node.requests().iter().filter(|it| it.path() == "/t").count()
}

#[tokio::test]
async fn bulks_for_more_targets_than_are_kept_evict_only_their_own() {
    let rig = Rig::with("[[index]]\npattern = 'many-*'\nids = 'never'").await;
    rig.put("/t", json!({}));
    assert!(rig.gives_ids(&of("a", documents("a", 1))).await);
    let to = |n| [json!({"index": {"_index": format!("many-{n}")}}), json!({})];
    rig.node.set_fault_hook(|_| Some(Fault::error(403, "security_exception", "no")));
    for round in 0..5 {
        assert_eq!(
            rig.send(&of("b", bulk((0..4000).map(|n| n + 4000 * round).flat_map(to)))).await.status,
            403
        );
    }

    let status = rig.proxy.status().await.to_string();
    assert!(status.contains("many-"), "{status}");
    rig.node.clear_faults();
    assert!(rig.gives_ids(&of("a", documents("a", 1))).await);
    assert_eq!(look_ups_of_t(&rig), 1);
}

#[tokio::test]
async fn a_template_outdates_only_targets_that_do_not_exist_yet() {
    let risky = json!({"default_pipeline": "hazard"});
    for (path, template) in [
        ("/_index_template/x", json!({"index_patterns": ["*"], "template": {"settings": risky}})),
        ("/_template/x", json!({"index_patterns": ["*"], "settings": risky})),
    ] {
        // A busy cluster's version does not prompt look-ups of its own.
        let rig = Rig::on(Settings { busy: true, ..elasticsearch() }, "").await;
        rig.put("/_ingest/pipeline/hazard", fingerprinting());
        rig.put("/t", json!({}));
        assert!(rig.gives_ids(&documents("a", 1)).await);
        // This is looked up, and not created.
        let to_new = documents("a", 1).at("/new/_bulk");
        rig.node.push_fault(Fault::error(403, "security_exception", "no"));
        assert_eq!(rig.send(&to_new).await.status, 403);

        assert_eq!(rig.send(&Request::new("PUT", path).json(&template)).await.status, 200);
        assert!(!rig.gives_ids(&to_new).await, "{path}");
        assert!(rig.gives_ids(&documents("a", 1)).await);
        assert_eq!(look_ups_of_t(&rig), 1, "{path}");
    }
}

#[tokio::test]
async fn a_deletion_by_query_drops_only_the_ids_that_it_may_have_made_harmful() {
    const JSON: &str = "content-type: application/json\r\n";
    const DETACHED: &str = "_delete_by_query?wait_for_completion=false";
    let (some, none) = (r#"{"total":3,"deleted":3}"#, r#"{"total":0,"deleted":0}"#);
    for (names, call, reply, left) in [
        ("*", "_delete_by_query", none, 3.0),
        ("t", "_delete_by_query", none, 3.0),
        ("*", "_delete_by_query", some, 2.0),
        ("t*", "_delete_by_query", some, 2.0),
        ("_all", DETACHED, r#"{"task":"n:1"}"#, 2.0),
        ("t*", DETACHED, r#"{"task":"n:1"}"#, 0.0),
        ("t", "_delete_by_query", some, 0.0),
        ("t", "_delete_by_query?filter_path=took", "{}", 0.0),
    ] {
        let cluster = Canned::start().await;
        let rules = "[[index]]\npattern = 't'\nids = 'always'\n[[profile]]\nuser_agent = '*'\nhold = '50ms'";
        let proxy = Serve::upstream(&cluster.url).config(rules).start().await;
        // A reply that proves nothing leaves the outcome unknown, and so the ids remembered.
        cluster.answer(JSON, "{}");
        for (tenant, count) in [("deleter", 1), ("other", 2)] {
            of(tenant, documents("a", count)).agent("x").send(proxy.addr).await;
        }
        proxy.until_metric(REMEMBERED, |ids| ids == 3.0).await;

        cluster.answer(JSON, reply);
        let request = of("deleter", Request::new("POST", format!("/{names}/{call}")));
        assert_eq!(request.json(&json!({})).send(proxy.addr).await.status, 200);
        assert_eq!(proxy.metric(REMEMBERED).await, left, "/{names}/{call} gave {reply}");
    }
}

#[tokio::test]
async fn a_resend_is_stored_after_another_tenant_has_deleted_its_first_copy() {
    let rig = Rig::start().await;
    let request = of("a", bulk([json!({"create": {}}), json!({})]));
    let pending = rig.stall(Fault::HoldReply, &request).await;
    rig.leave(pending).await;
    rig.node.release();
    rig.proxy.until_metric("bulkweir_batches_in_flight", |batches| batches == 0.0).await;

    assert_eq!(rig.send(&of("b", Request::new("DELETE", "/t*"))).await.status, 200);
    assert_eq!((rig.node.count("t"), rig.proxy.metric(REMEMBERED).await), (0, 1.0));
    rig.send(&request).await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 1);
}
