//! Every kind of target stores through the proxy what it would direct, and gets ids only if safe.

use serde_json::{Value, json};

use crate::cluster::{Cluster, unique_name};
use crate::needs::Features;
use crate::support::{Gateway, Proxy, Reply, Request, ndjson};

const TIMESTAMP: &str = "2027-01-01T00:00:00Z";
const HAZARD: &str = "/_ingest/pipeline/$I-hazard";

/// In every text of a case, `$I` stands for a name that is unique to one run.
#[derive(Clone)]
struct Case {
    /// Paths and bodies of PUT calls.
    setup: Vec<(String, Value)>,
    op: &'static str,
    metadata: Value,
    query: &'static str,
    needs: Vec<&'static str>,
}

/// What a client sees, and what the cluster holds afterwards.
#[derive(Debug, PartialEq)]
struct Outcome {
    status: u16,
    answers: Vec<Value>,
    stored: Vec<String>,
}

impl Case {
    fn new(op: &'static str, target: &str) -> Self {
        let metadata = json!({"_index": target});
        Self { setup: Vec::new(), op, metadata, query: "", needs: Vec::new() }
    }

    fn index(settings: Value) -> Self {
        Self::new("index", "$I").put("/$I", json!({"settings": settings}))
    }

    fn stream(op: &'static str, settings: Value) -> Self {
        let template = json!({
            "index_patterns": ["$I"], "data_stream": {}, "template": {"settings": settings},
        });
        Self::new(op, "$I").put("/_index_template/$I", template)
    }

    fn put(mut self, path: &str, body: Value) -> Self {
        self.setup.push((path.into(), body));
        self
    }

    /// Adds the pipeline `$I-{name}`, ahead of whatever uses it.
    fn pipeline(mut self, name: &str, processor: Value) -> Self {
        let path = format!("/_ingest/pipeline/$I-{name}");
        let module = match processor.get("set_security_user") {
            Some(_) => "x-pack-security",
            None => "ingest-common",
        };
        self.setup.insert(0, (path, json!({"processors": [processor]})));
        self.needs(module)
    }

    fn needs(mut self, feature: &'static str) -> Self {
        self.needs.push(feature);
        self
    }

    /// Adds the pipeline `$I-hazard`, whose body is the server's [`hazard`].
    fn with_hazard(mut self) -> Self {
        self.setup.insert(0, (HAZARD.into(), Value::Null));
        self
    }

    fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.metadata[key] = value.into();
        self
    }
}

/// A pipeline that removes duplicates, unless a document comes with an id. Elastic's test
/// distribution has one processor, which can only name `_id`, in a branch that is never taken. That
/// still shows whether the proxy finds the pipeline.
async fn hazard(cluster: Cluster) -> Value {
    let processor = if Features::of(cluster).await.has("ingest-common") {
        json!({"set": {"field": "_id", "value": "key-{{key}}", "override": false}})
    } else {
        let on_failure = json!([{"set_security_user": {"field": "_id"}}]);
        json!({"set_security_user": {"field": "user", "on_failure": on_failure}})
    };
    json!({"processors": [processor]})
}

/// One case, set up under a name of its own.
struct Run<'a> {
    case: &'a Case,
    cluster: Cluster,
    name: String,
}

impl<'a> Run<'a> {
    async fn set_up(case: &'a Case) -> Self {
        let run = Self { case, cluster: Cluster::shared(), name: unique_name("target") };
        for (path, body) in &case.setup {
            let body = if path == HAZARD { &hazard(run.cluster).await } else { body };
            let path = run.fill(path);
            if let Some(stream) = path.strip_prefix("/_data_stream/") {
                run.cluster.create_data_stream(stream).await;
            } else {
                let request = Request::new("PUT", path).json(body);
                run.cluster.call(request.body(run.fill(&body.to_string()))).await;
            }
        }
        run
    }

    fn fill(&self, text: &str) -> String {
        text.replace("$I", &self.name)
    }

    fn target(&self) -> String {
        self.fill(self.case.metadata["_index"].as_str().unwrap())
    }

    fn request(&self, keys: &[u32]) -> Request {
        let action = json!({self.case.op: self.case.metadata});
        let document = |key| json!({"@timestamp": TIMESTAMP, "key": key});
        let body = ndjson(keys.iter().flat_map(|key| [action.clone(), document(key)]));
        let target = self.fill(&format!("/_bulk{}", self.case.query));
        self.cluster.log_in(Request::bulk(target, self.fill(&body)))
    }

    async fn hits(&self) -> Vec<Value> {
        self.cluster.hits(&format!("{}*", self.name), json!({})).await
    }

    /// The second request meets the index that the first may have made.
    async fn outcomes(&self, to: std::net::SocketAddr) -> [Outcome; 2] {
        let first = self.outcome(self.request(&[1, 1, 2]).send(to).await).await;
        [first, self.outcome(self.request(&[2]).send(to).await).await]
    }

    async fn outcome(&self, reply: Reply) -> Outcome {
        let answers = if reply.status == 200 { reply.items() } else { vec![reply.json()] };
        let answer = |it: &Value| json!([it["status"], it["result"], it["error"]["type"]]);
        let describe = |hit: &Value| {
            let chosen_id = hit["_id"].as_str().filter(|id| id.len() != 20);
            let parts = json!([hit["_index"], chosen_id, hit["_version"], hit["_source"]]);
            parts.to_string().replace(&self.name, "$I")
        };
        let mut stored: Vec<_> = self.hits().await.iter().map(describe).collect();
        stored.sort();
        Outcome { status: reply.status, answers: answers.iter().map(answer).collect(), stored }
    }

    async fn tear_down(self) {
        let paths: Vec<_> = self.case.setup.iter().map(|(path, _)| self.fill(path)).collect();
        let paths: Vec<_> = paths.iter().map(String::as_str).collect();
        self.cluster.remove_all(&self.name, &paths).await;
    }
}

enum Expect {
    /// A lost reply makes no second copy.
    Protected,
    /// `/status` gives this cause, and a lost reply is not retried.
    Exposed(&'static str),
    /// Only the comparison: these writes fail, or store nothing.
    Same,
}

async fn check(group: &str, cases: impl Into<Vec<(&str, Case, Expect)>>) {
    let cluster = Cluster::shared();
    let suite = format!("targets {group}");
    let cases = Features::of(cluster).await.select(&suite, cases.into(), |it| (it.0, &it.1.needs));
    let gateway = Gateway::start(&cluster.bare_url());
    let proxy = Proxy::start(&gateway.url()).await;
    for (title, case, expect) in cases {
        let (direct, run) = tokio::join!(Run::set_up(&case), Run::set_up(&case));
        let outcomes = tokio::join!(run.outcomes(proxy.addr), direct.outcomes(cluster.addr));
        assert_eq!(outcomes.0, outcomes.1, "{title}");
        println!("{title}: {}", outcomes.0[0].answers[0]);

        let answer = match expect {
            Expect::Protected => Some((201, "")),
            Expect::Exposed(cause) => Some((500, cause)),
            Expect::Same => None,
        };
        if let Some((item_status, cause)) = answer {
            let status = proxy.target(&run.target()).await;
            assert!(status["cause"].to_string().contains(cause), "{title}: {status}");
            assert!(status["protected"] == true || item_status == 500, "{title}: {status}");
            let before = run.hits().await.len();
            gateway.drop_next_reply();
            let reply = run.request(&[3]).send(proxy.addr).await;
            assert_eq!(reply.item_statuses(), [item_status], "{title}: {reply:?}");
            assert_eq!(run.hits().await.len(), before + 1, "{title}");
        }
        tokio::join!(direct.tear_down(), run.tear_down());
    }
}

#[tokio::test]
async fn indices_aliases_and_data_streams() {
    let alias = |is_write: bool| json!({"aliases": {"$I": {"is_write_index": is_write}}});
    let aliased = Case::new("index", "$I").put("/$I-1", alias(false)).put("/$I-2", alias(true));
    let stream = |op| Case::stream(op, json!({})).put("/_data_stream/$I", Value::Null);
    let routed = json!({"mappings": {"_routing": {"required": true}}});
    let routed = Case::new("index", "$I").put("/$I", routed);
    let plain = || Case::index(json!({}));
    check(
        "kinds",
        [
            ("index", plain(), Expect::Protected),
            ("new index", Case::new("create", "$I"), Expect::Protected),
            ("write alias", aliased, Expect::Protected),
            // A format that gives the same name in every run.
            ("date math", Case::new("index", "<$I-{now{'era'}}>"), Expect::Protected),
            ("data stream", stream("create"), Expect::Protected),
            ("new data stream", Case::stream("create", json!({})), Expect::Protected),
            ("index into a data stream", stream("index"), Expect::Same),
            ("routing missing", routed.clone(), Expect::Same),
            ("routing required", routed.with("routing", "r"), Expect::Exposed("requires routing")),
            ("version", plain().with("version", 5).with("version_type", "external"), Expect::Same),
            (
                "compare and set",
                plain().with("if_seq_no", 0).with("if_primary_term", 1),
                Expect::Same,
            ),
        ],
    )
    .await;
}

#[tokio::test]
async fn append_only_and_backing_indices() {
    // Elasticsearch has no such setting, and puts the date in a backing index's name.
    let stream = Case::stream("create", json!({})).put("/_data_stream/$I", Value::Null);
    let stream = stream.needs("opensearch");
    let append_only = Case::index(json!({"append_only.enabled": true})).needs("opensearch");
    check(
        "OpenSearch",
        [
            ("backing index", stream.with("_index", ".ds-$I-000001"), Expect::Same),
            (
                "append-only, create",
                Case { op: "create", ..append_only.clone() },
                Expect::Protected,
            ),
            ("append-only, index", append_only, Expect::Exposed("append-only")),
        ],
    )
    .await;
}

#[tokio::test]
async fn index_modes_of_elasticsearch() {
    let mappings = json!({"properties": {
        "@timestamp": {"type": "date"},
        "key": {"type": "keyword", "time_series_dimension": true},
    }});
    let series = json!({
        "mode": "time_series",
        "routing_path": ["key"],
        "time_series": {"start_time": TIMESTAMP, "end_time": "2027-01-02T00:00:00Z"},
    });
    let series = json!({"settings": series, "mappings": mappings});
    let template = json!({"index_patterns": ["$I"], "template": series});
    let logs = json!({"mode": "logsdb"});
    let is_series = || Expect::Exposed("time_series");
    let cases = [
        ("time series", Case::new("create", "$I").put("/$I", series), is_series()),
        (
            "new time series",
            Case::new("index", "$I").put("/_index_template/$I", template),
            is_series(),
        ),
        ("logsdb", Case::index(logs.clone()), Expect::Protected),
        ("new logsdb stream", Case::stream("create", logs), Expect::Protected),
    ];
    let cases = cases.map(|(title, case, expect)| (title, case.needs("elasticsearch"), expect));
    check("Elasticsearch", cases).await;
}

#[tokio::test]
async fn pipelines() {
    let running = |processor| {
        Case::index(json!({"default_pipeline": "$I-first"})).pipeline("first", processor)
    };
    let set = |field, value| running(json!({"set": {"field": field, "value": value}}));
    let hazard_as = |setting: &str| Case::index(json!({setting: "$I-hazard"})).with_hazard();
    let plain = || Case::index(json!({})).with_hazard();
    let uses_id = || Expect::Exposed("uses `_id`");
    let drops = running(json!({"drop": {"if": "ctx.key == 1"}})).needs("lang-painless");
    let user = json!({"set_security_user": {"field": "user", "properties": ["username"]}});
    check(
        "pipelines",
        [
            ("records the user", running(user), Expect::Protected),
            ("harmless", set("user_id", "u"), Expect::Protected),
            ("sets the id", set("_id", "key-{{key}}"), uses_id()),
            ("reads the id", set("copy", "was {{_id}}"), uses_id()),
            ("sets the index", set("_index", "$I-moved"), Expect::Exposed("uses `_index`")),
            ("drops", drops, Expect::Protected),
            ("default", hazard_as("default_pipeline"), uses_id()),
            ("final", hazard_as("final_pipeline"), uses_id()),
            ("skipped", hazard_as("default_pipeline").with("pipeline", "_none"), Expect::Protected),
            (
                "nested",
                running(json!({"pipeline": {"name": "$I-hazard"}})).with_hazard(),
                uses_id(),
            ),
            ("in the action", plain().with("pipeline", "$I-hazard"), uses_id()),
            ("in the URL", Case { query: "?pipeline=$I-hazard", ..plain() }, uses_id()),
            ("missing", Case::index(json!({})).with("pipeline", "$I-missing"), Expect::Same),
        ],
    )
    .await;
}

#[tokio::test]
async fn templates_of_indices_that_do_not_exist_yet() {
    let risky = json!({"default_pipeline": "$I-hazard"});
    let new = |target| Case::new("index", target).with_hazard();
    let legacy = json!({"index_patterns": ["$I*"], "settings": risky});
    let composed = new("$I")
        .put("/_component_template/$I", json!({"template": {"settings": risky}}))
        .put("/_index_template/$I", json!({"index_patterns": ["$I"], "composed_of": ["$I"]}));
    let dated = json!({"index_patterns": ["$I-era"], "template": {"settings": risky}});
    let dated = new("<$I-{now{'era'}}>").put("/_index_template/$I", dated);
    let uses_id = || Expect::Exposed("uses `_id`");
    check(
        "templates",
        [
            ("composable", composed, uses_id()),
            ("legacy", new("$I").put("/_template/$I", legacy), uses_id()),
            ("date math", dated, uses_id()),
            ("data stream", Case::stream("create", risky).with_hazard(), uses_id()),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_rollover_brings_new_facts() {
    let case = Case::stream("create", json!({})).with_hazard();
    let run = Run::set_up(&case).await;
    let proxy = Proxy::start(&run.cluster.url()).await;
    let is_protected_after_a_write = async |key| {
        run.request(&[key]).send(proxy.addr).await.assert_items(&[201]);
        proxy.target(&run.name).await["protected"] == true
    };
    assert!(is_protected_after_a_write(1).await);

    // Only the write index counts, and not the one that has been rolled over.
    for (key, pipeline) in [(2, "$I-hazard"), (4, "_none")] {
        let (path, template) =
            &Case::stream("create", json!({"default_pipeline": pipeline})).setup[0];
        let change = Request::new("PUT", run.fill(path)).json(template);
        run.cluster.call(change.body(run.fill(&template.to_string()))).await;
        let rollover = Request::new("POST", run.fill("/$I/_rollover")).send(proxy.addr).await;
        assert_eq!(rollover.status, 200, "{rollover:?}");
        assert_eq!(is_protected_after_a_write(key).await, pipeline == "_none");
    }
    run.tear_down().await;
}
