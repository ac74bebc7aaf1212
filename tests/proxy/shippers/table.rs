//! What each shipper sends at its default settings, unless its row says otherwise.

use bulkweir_loadtest::node::{Role, Settings};
use serde_json::json;

use super::needs::Need::{self, *};
use crate::rig::{elasticsearch, opensearch};
use crate::support::Request;

/// In an action line, stands for an id that the shipper chooses.
pub const OWN_ID: &str = "OWN_ID";
/// In place of the status of a refusal: the connection is closed.
pub const CLOSED: u16 = 0;

const JSON: &str = "application/json";
const NDJSON: &str = "application/x-ndjson";
const VENDOR_JSON: &str = "application/vnd.elasticsearch+json; compatible-with=9";
const VENDOR_JSON_8: &str = "application/vnd.elasticsearch+json; compatible-with=8";
const VENDOR_NDJSON: &str = "application/vnd.elasticsearch+x-ndjson; compatible-with=9";

pub struct Shipper {
    pub name: &'static str,
    pub cluster: Settings,
    /// Its other calls, in order, each with the status that it acts on.
    pub start_up: Vec<(Request, u16)>,
    /// A bulk request without its body.
    pub head: Request,
    pub action: &'static str,
    pub after_source: &'static str,
    /// Where its documents are then found.
    pub target: &'static str,
    pub needs: &'static [Need],
    /// Seconds of hold, the refusal that it retries, and what it does with failed items.
    pub profile: (u64, u16, Items),
}

#[derive(Clone, Copy)]
pub enum Items {
    Retried,
    Dropped,
}

pub fn shippers() -> impl Iterator<Item = Shipper> {
    let agents = [logstash(), beats_and_otel(), fluent(), other_agents()];
    agents.into_iter().chain([elastic_clients(), opensearch_clients()]).flatten()
}

/// What most rows have in common.
fn usual() -> Shipper {
    Shipper {
        name: "",
        cluster: elasticsearch(),
        start_up: Vec::new(),
        head: Request::bulk("/_bulk", ""),
        action: r#"{"index":{"_index":"events"}}"#,
        after_source: "\n",
        target: "events",
        needs: &[],
        profile: (25, 429, Items::Retried),
    }
}

fn post(target: &str, content_type: &str, agent: &str) -> Request {
    Request::new("POST", target).header("Content-Type", content_type).agent(agent)
}

fn compressed(head: Request) -> Request {
    head.header("Content-Encoding", "gzip").header("Accept-Encoding", "gzip")
}

fn get(target: &str) -> (Request, u16) {
    (Request::get(target), 200)
}

fn secured() -> Settings {
    Settings { security: true, ..elasticsearch() }
}

fn with_types() -> Settings {
    Settings { mapping_types: true, ..elasticsearch() }
}

fn logstash() -> Vec<Shipper> {
    let agent = "Logstash/9.1.0 (OS=Linux-6.1.0-amd64; JVM=Eclipse Adoptium-21.0.7) \
                 logstash-output-elasticsearch/12.1.6";
    let head = |role: Role| {
        compressed(post("/_bulk?filter_path=errors,items.*.error,items.*.status", JSON, agent))
            .header("Accept-Encoding", "gzip,deflate")
            .header("Authorization", &role.authorization())
            .header("x-elastic-product-origin", "logstash-output-elasticsearch")
            .header("X-Elastic-Event-Count", "3")
            .header("X-Elastic-Uncompressed-Request-Length", "300")
    };
    let exists = |target, status| (Request::new("HEAD", target), status);
    let put = |target, body| (Request::new("PUT", target).json(&body), 200);
    let connect = vec![exists("/", 200), get("/"), get("/_license"), get("/")];
    let lifecycle = json!({"index.lifecycle.name": "logstash-policy",
        "index.lifecycle.rollover_alias": "ecs-logstash"});
    let install = vec![
        exists("/_index_template/ecs-logstash", 404),
        put(
            "/_index_template/ecs-logstash",
            json!({"index_patterns": ["ecs-logstash-*"], "template": {"settings": lifecycle}}),
        ),
        exists("/ecs-logstash", 404),
        put(
            "/%3Cecs-logstash-%7Bnow%2Fd%7D-000001%3E",
            json!({"aliases": {"ecs-logstash": {"is_write_index": true}}}),
        ),
        (Request::get("/_ilm/policy/logstash-policy"), 404),
        put("/_ilm/policy/logstash-policy", json!({"policy": {"phases": {}}})),
        // With `sniffing => true`.
        get("/_nodes/http"),
    ];
    let logstash = || Shipper {
        cluster: secured(),
        needs: &[ErrorsFlag, Only(&["errors", "items"], &["status"])],
        profile: (50, 429, Items::Retried),
        ..usual()
    };
    vec![
        Shipper {
            name: "Logstash with a rollover alias",
            start_up: [connect.clone(), install].concat(),
            head: head(Role::LogstashIlm),
            action: r#"{"index":{"_id":null,"_index":"ecs-logstash","routing":null}}"#,
            target: "ecs-logstash-*-000001",
            ..logstash()
        },
        Shipper {
            name: "Logstash with a data stream and an API key",
            start_up: connect,
            head: head(Role::LogstashApiKey),
            action: r#"{"create":{"_id":null,"_index":"logs-generic-default","routing":null}}"#,
            target: ".ds-logs-generic-default-*",
            ..logstash()
        },
    ]
}

fn beats_and_otel() -> Vec<Shipper> {
    let beats = "/_bulk?filter_path=errors%2Citems.%2A.error%2Citems.%2A.status";
    let otel = "/_bulk?filter_path=items.*._index,items.*.status,items.*.failure_store,\
                items.*.error.type,items.*.error.reason&require_data_stream=true\
                &include_source_on_error=false";
    let filebeat = "Elastic-filebeat/9.1.0 (linux; amd64; Standalone)";
    let collector = "OpenTelemetry Collector Contrib/0.130.0 (linux/amd64)";
    vec![
        Shipper {
            name: "Filebeat",
            cluster: secured(),
            start_up: vec![get("/"), get("/_license")],
            head: compressed(post(beats, "application/json; charset=UTF-8", filebeat))
                .header("Accept", JSON)
                .header("Authorization", &Role::Filebeat.authorization())
                .header("X-Elastic-Product-Origin", "beats"),
            action: r#"{"create":{"_index":"logs-system-default"}}"#,
            after_source: "\n\n",
            target: ".ds-logs-system-default-*",
            needs: &[Only(&["errors", "items"], &["status"])],
            profile: (80, 429, Items::Retried),
        },
        Shipper {
            name: "OpenTelemetry Collector",
            head: compressed(post(otel, JSON, collector)),
            action: r#"{"create":{"_index":"logs-app.otel-default","dynamic_templates":{"n":"long"}}}"#,
            target: ".ds-logs-app.otel-default-*",
            needs: &[ProductHeader, Only(&["items"], &["_index", "status"])],
            profile: (80, 429, Items::Retried),
            ..usual()
        },
    ]
}

fn fluent() -> Vec<Shipper> {
    let fluent_bit =
        || Shipper { needs: &[ErrorsBeforeItems], profile: (600, 429, Items::Dropped), ..usual() };
    let fluentd = || Shipper {
        start_up: vec![get("/"), get("/_nodes/http")],
        needs: &[ErrorsFlag],
        profile: (4, 429, Items::Retried),
        ..usual()
    };
    let ruby = "elastic-transport-ruby/8.4.0 (RUBY_VERSION: 3.3.8; linux x86_64; Faraday v2.13.1)";
    vec![
        Shipper {
            name: "Fluent Bit with a pipeline",
            cluster: with_types(),
            head: post("/_bulk/?pipeline=tidy", NDJSON, "Fluent-Bit"),
            action: r#"{"create":{"_index":"events","_type":"_doc"}}"#,
            ..fluent_bit()
        },
        Shipper {
            name: "Fluent Bit with Suppress_Type_Name",
            cluster: opensearch(),
            head: post("/_bulk", NDJSON, "Fluent-Bit"),
            action: r#"{"create":{"_index":"events"}}"#,
            ..fluent_bit()
        },
        Shipper {
            name: "Fluentd",
            head: post("/_bulk", VENDOR_NDJSON, ruby).header("Accept", VENDOR_JSON),
            ..fluentd()
        },
        Shipper {
            name: "Fluentd for OpenSearch",
            cluster: opensearch(),
            head: post("/_bulk", NDJSON, "opensearch-ruby/3.4.0 (RUBY_VERSION: 3.3.8)"),
            ..fluentd()
        },
    ]
}

fn other_agents() -> Vec<Shipper> {
    let vector = "Vector/0.49.0 (x86_64-unknown-linux-gnu)";
    vec![
        Shipper {
            name: "Vector",
            start_up: vec![get("/"), get("/_cluster/health")],
            head: post("/_bulk?timeout=60s", NDJSON, vector).header("Accept-Encoding", "identity"),
            needs: &[ErrorsAsText],
            profile: (50, 429, Items::Dropped),
            ..usual()
        },
        Shipper {
            name: "rsyslog with bulkmode",
            cluster: with_types(),
            head: Request::new("POST", "/_bulk")
                .header("Accept", "*/*")
                .header("Content-Type", "application/json; charset=utf-8")
                .header("Expect", "100-continue"),
            action: r#"{"index":{"_index": "events","_type":"events"}}"#,
            profile: (600, CLOSED, Items::Dropped),
            ..usual()
        },
        Shipper {
            name: "syslog-ng",
            head: post("/_bulk", NDJSON, "syslog-ng 3.38.1/libcurl 7.88.1").header("Accept", "*/*"),
            profile: (8, 429, Items::Dropped),
            ..usual()
        },
        Shipper {
            name: "Elastic's crawler",
            start_up: vec![
                get("/"),
                (Request::new("HEAD", "/events"), 404),
                (Request::new("PUT", "/events"), 200),
            ],
            head: compressed(post(
                "/_bulk?pipeline=tidy",
                VENDOR_NDJSON,
                "elastic-web-crawler-0.4.2",
            ))
            .header("Accept", VENDOR_JSON)
            .header("X-elastic-product-origin", "crawler"),
            action: r#"{"index":{"_index":"events","_id":"OWN_ID"}}"#,
            needs: &[ErrorsFlag, ProductHeader],
            profile: (8, 429, Items::Retried),
            ..usual()
        },
    ]
}

/// Those with a node list among their calls have sniffing turned on.
fn elastic_clients() -> Vec<Shipper> {
    let vendor = |target, content_type, agent| {
        post(target, content_type, agent)
            .header("Accept", VENDOR_JSON)
            .header("X-Elastic-Client-Meta", "es=9.1.0,t=9.1.0")
    };
    let python = "elasticsearch-py/9.1.0 (Python/3.11.2; elastic-transport/9.1.0)";
    let js = "elasticsearch-js/9.1.0 (linux 6.1.0-x64; Node.js 22.17.0; Transport 9.1.0)";
    vec![
        Shipper {
            name: "elasticsearch-py",
            start_up: vec![get("/_nodes/_all/http")],
            head: Request {
                method: "PUT".into(),
                ..vendor("/events/_bulk", VENDOR_NDJSON, python)
            },
            action: r#"{"index":{}}"#,
            needs: &[ProductHeader, JsonType],
            profile: (8, 429, Items::Dropped),
            ..usual()
        },
        Shipper {
            name: "@elastic/elasticsearch",
            start_up: vec![get("/_nodes/_all/http")],
            head: vendor("/_bulk", VENDOR_NDJSON, js),
            needs: &[ProductHeader, JsonType],
            profile: (25, 503, Items::Retried),
            ..usual()
        },
        Shipper {
            name: "elasticsearch-java on Rest5",
            head: vendor("/_bulk", VENDOR_JSON, "elastic-java/9.5.3 (Java/17.0.15)")
                .header("Accept-Encoding", "gzip, x-gzip, deflate")
                .chunked(24),
            needs: &[ProductHeader, JsonType, ErrorsFlag, WholeItems],
            ..usual()
        },
        Shipper {
            name: "elasticsearch-java on the legacy transport",
            head: post("/_bulk", VENDOR_JSON_8, "elastic-java/8.19.25 (Java/17.0.15)")
                .header("Accept", VENDOR_JSON_8)
                .chunked(4096),
            needs: &[ProductHeader, JsonType, ErrorsFlag, WholeItems],
            ..usual()
        },
        Shipper {
            name: "go-elasticsearch",
            start_up: vec![get("/_nodes/http")],
            head: post("/events/_bulk", JSON, "go-elasticsearch/9.6.0 (linux amd64; Go 1.26.8)")
                .header("Accept-Encoding", "gzip"),
            action: r#"{"index":{}}"#,
            needs: &[ProductHeader],
            profile: (25, 503, Items::Dropped),
            ..usual()
        },
    ]
}

fn opensearch_clients() -> Vec<Shipper> {
    let client = |name, agent, profile| Shipper {
        name,
        cluster: opensearch(),
        start_up: vec![get("/_nodes/_all/http")],
        head: post("/_bulk", JSON, agent),
        needs: &[ErrorsFlag, JsonType, WholeItems],
        profile,
        ..usual()
    };
    vec![
        client("opensearch-py", "opensearch-py/3.0.0 (Python 3.11.2)", (8, 503, Items::Dropped)),
        client("opensearch-js", "opensearch-js/3.5.1 (linux 6.1.0-x64)", (25, 503, Items::Retried)),
        client("opensearch-go", "opensearch-go/4.5.0 (linux amd64)", (25, 503, Items::Dropped)),
    ]
}
