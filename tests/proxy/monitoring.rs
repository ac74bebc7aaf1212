//! The alert rules and the Grafana dashboard name only what `/metrics` has. `tests/promtool` checks
//! their syntax, and when the alerts fire.

use std::collections::BTreeMap;

use bulkweir_loadtest::node::{Fault, Node};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bodies::{bulk, documents, index, unmappable};
use crate::canned::Canned;
use crate::certificates::replace;
use crate::rig::{Rig, elasticsearch, rejection};
use crate::support::{Request, Serve, eventually};

const ALERTS: &str = include_str!("../../config/prometheus/alerts.yml");
const GRAFANA: &str = include_str!("../../config/grafana.json");
/// Prometheus adds these itself.
const SCRAPE_LABELS: [&str; 2] = ["job", "instance"];

type Labels = BTreeMap<String, String>;

/// The series of a metrics page, by metric.
struct Page(BTreeMap<String, Vec<Labels>>);

impl Page {
    fn parse(text: &str) -> Self {
        let mut metrics = BTreeMap::<_, Vec<_>>::new();
        for (name, labels) in text.lines().filter(|line| !line.starts_with('#')).flat_map(selectors)
        {
            let labels = matchers(labels).map(|(label, value)| (label.into(), value.into()));
            metrics.entry(name.to_owned()).or_default().push(labels.collect());
        }
        Self(metrics)
    }

    /// What the query names that the page lacks. `caption` is its legend or its annotations.
    fn lacks(&self, query: &str, caption: &str) -> Vec<String> {
        let grouped = between(query, "by (", ")").flat_map(|list| list.split(','));
        let shown = between(caption, "{{", "}}").map(|it| it.trim().trim_start_matches("$labels."));
        let named: Vec<_> = grouped.map(str::trim).chain(shown).collect();
        assert!(selectors(query).next().is_some(), "no metric in {query}");

        let mut missing = Vec::new();
        for (name, selector) in selectors(query) {
            let Some(series) = self.0.get(name) else {
                missing.push(name.to_owned());
                continue;
            };
            // A dashboard variable stands for any value.
            let wanted = matchers(selector).chain(named.iter().map(|label| (*label, "$")));
            for (label, values) in wanted.filter(|(label, _)| !SCRAPE_LABELS.contains(label)) {
                for value in values.split('|') {
                    let mut found = series.iter().filter_map(|labels| labels.get(label));
                    if !found.any(|found| value.starts_with('$') || found == value) {
                        missing.push(format!("{name}{{{label}={value}}}"));
                    }
                }
            }
        }
        missing
    }
}

fn between<'a>(text: &'a str, open: &'a str, close: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(open).skip(1).map(move |rest| rest.split_once(close).expect(close).0)
}

/// Each metric's name, and what is between its braces.
fn selectors(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.match_indices("bulkweir_").map(|(at, _)| {
        let is_past_name = |c: char| !c.is_ascii_alphanumeric() && c != '_';
        let text = &text[at..];
        let (name, rest) = text.split_at(text.find(is_past_name).unwrap_or(text.len()));
        let braced = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        (name, braced.map_or("", |(inside, _)| inside))
    })
}

/// Label and value, whatever the operator.
fn matchers(selector: &str) -> impl Iterator<Item = (&str, &str)> {
    let parts = || selector.split('"');
    let labels = parts().step_by(2).map(|it| it.trim_matches(|c| ", \n=!~".contains(c)));
    labels.zip(parts().skip(1).step_by(2))
}

/// The query and the annotations of each rule.
fn alerts() -> Vec<(String, String)> {
    let rule = |text: &str| {
        let query = between(text, "expr:", " for:").next().expect("a query");
        let annotations = text.split_once("annotations:").expect("annotations").1;
        (query.to_owned(), annotations.to_owned())
    };
    ALERTS.split("- alert:").skip(1).map(rule).collect()
}

/// The query and the legend of each plot or column, and the queries of the variables.
fn panels() -> Vec<(String, String)> {
    let dashboard: Value = serde_json::from_str(GRAFANA).unwrap();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let mut found: Vec<_> =
        targets.map(|it| (text(&it["expr"]), text(&it["legendFormat"]))).collect();
    assert_eq!(found.len(), GRAFANA.matches("\"expr\"").count(), "a nested panel is not checked");
    for variable in dashboard["templating"]["list"].as_array().unwrap() {
        if let Some(call) = text(&variable["query"]).strip_prefix("label_values(") {
            let (query, label) = call.trim_end_matches(')').rsplit_once(", ").unwrap();
            // A pattern over all metrics has no one name to check.
            if !query.contains("__name__") {
                found.push((query.to_owned(), format!("{{{{{label}}}}}")));
            }
        }
    }
    found
}

/// A series appears once its kind of event has happened, so this brings about one of each.
async fn page_after_traffic() -> Page {
    let (node, folder) = (Node::start(elasticsearch()).unwrap(), TempDir::new().unwrap());
    let file = folder.path().join("bulkweir.toml");
    replace(&file, "");
    let serve = Serve::upstream(&node.url()).env("BULKWEIR_CONFIG", &file);
    let serve = serve.env("BULKWEIR_DATA_DIR", folder.path().join("data"));
    let rig = Rig { proxy: serve.env("BULKWEIR_POLL_INTERVAL", "1s").start().await, node };

    let update = [json!({"update": {"_id": "a"}}), json!({"doc": {"n": 2}})];
    let create = [json!({"create": {"_id": "a"}}), json!({})];
    let actions = [index("a", json!({"n": 1})), update.clone(), update, create, unmappable()];
    let each_result = bulk(actions.into_iter().flatten().chain([json!({"delete": {"_id": "a"}})]));
    rig.node.push_fault(rejection());
    rig.send(&each_result).await.assert_items(&[201, 200, 200, 409, 400, 200]);
    rig.node.push_fault(Fault::items([0], 429, "cluster_block_exception", "index [t] blocked"));
    rig.send(&documents("a", 1)).await.assert_items(&[201]);
    assert_eq!(rig.send(&Request::get("/t/_search")).await.status, 200);
    // The node has no such call, but it is counted.
    rig.send(&Request::new("POST", "/t/_update_by_query")).await;

    replace(&file, "no_such_setting = 1");
    rig.proxy.signal("HUP");
    rig.proxy.until_metric("bulkweir_reloads_total", |reloads| reloads > 0.0).await;
    eventually("the proxy has seen writes that bypass it", async || {
        rig.direct(&documents("b", 10)).await;
        rig.proxy.metric("bulkweir_bypass_ratio").await > 0.0
    })
    .await;
    Page::parse(&Request::get("/metrics").send(rig.proxy.admin).await.text())
}

#[tokio::test]
async fn the_rules_and_the_dashboard_name_only_metrics_and_labels_that_exist() {
    let page = page_after_traffic().await;
    for (file, queries) in [("alerts.yml", alerts()), ("grafana.json", panels())] {
        assert!(queries.len() > 5, "{file} was not understood");
        let lacks = |(query, caption): &(String, String)| page.lacks(query, caption);
        let missing: Vec<_> = queries.iter().flat_map(lacks).collect();
        assert!(missing.is_empty(), "{file} names what /metrics lacks: {missing:#?}");
    }

    let misspelt = r#"sum by (stat) (bulkweir_diagnosis{state=~"slow|slo"}) / bulkweir_limits"#;
    assert_eq!(
        page.lacks(misspelt, "{{ $labels.states }}"),
        [
            "bulkweir_diagnosis{state=slo}",
            "bulkweir_diagnosis{stat=$}",
            "bulkweir_diagnosis{states=$}",
            "bulkweir_limits"
        ]
    );
}

#[tokio::test]
async fn the_coordination_pool_is_polled_where_a_node_has_one() {
    let canned = Canned::start().await;
    let write = json!({"threads": 2, "queue": 0});
    let coordination = json!({"threads": 2, "queue": 70, "rejected": 3});
    let nodes = json!({
        "a": {"name": "old", "thread_pool": {"write": write}},
        "b": {"name": "new", "thread_pool": {"write": write, "write_coordination": coordination}},
    });
    canned.answer("", json!({"nodes": nodes}).to_string());
    let proxy = Serve::upstream(&canned.url).env("BULKWEIR_POLL_INTERVAL", "1s").start().await;
    let queue = r#"bulkweir_cluster_queue{node="new",pool="write_coordination"}"#;
    proxy.until_metric(queue, |queue| queue == 70.0).await;

    assert!(canned.calls_with("thread_pool.write_coordination") > 0);
    assert_eq!(proxy.metric("bulkweir_cluster_rejected_total").await, 3.0);
    let page = Request::get("/metrics").send(proxy.admin).await.text();
    assert!(!page.contains(r#"node="old",pool="write_coordination""#));
}
