//! The simulated node in virtual time.

use std::time::{Duration, Instant};

use bulkweir_loadtest::message::{Outcome, Reply, Request};
use bulkweir_loadtest::node::{
    COUNTER_SCRIPT, Fault, Flavour, IndexState, Keep, MAPPING_ERROR_MARK, Model, Role, Settings,
};
use http::Method;
use serde_json::{Value, json};

const MS: Duration = Duration::from_millis(1);
const ONE: &str = "{\"index\":{}}\n{}\n";

struct Sim {
    model: Model,
    start: Instant,
    now: Instant,
}

impl Sim {
    fn new(settings: Settings, seed: u64) -> Self {
        let now = Instant::now();
        Self { model: Model::new(settings, seed), start: now, now }
    }

    fn instant(flavour: Flavour) -> Self {
        Self::new(Settings::instant(flavour), 7)
    }

    /// A queue entry takes 10 ms and nothing else takes any time.
    fn timed(change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings =
            Settings { shard_cost: 10 * MS, jitter: 0.0, ..Settings::instant(Flavour::OpenSearch) };
        change(&mut settings);
        Self::new(settings, 7)
    }

    fn send(&mut self, index: &str, body: &str) {
        self.model.handle_request(
            self.now,
            Request::new(Method::POST, format!("/{index}/_bulk"), body.to_owned()),
        );
    }

    /// Runs until nothing is left to happen. Outcomes come with their time in milliseconds.
    fn drain(&mut self) -> Vec<(u128, Outcome)> {
        let mut outcomes = Vec::new();
        loop {
            while let Some((_, outcome)) = self.model.poll_reply() {
                outcomes.push(((self.now - self.start).as_millis(), outcome));
            }
            let Some(next) = self.model.poll_timeout() else {
                return outcomes;
            };
            self.now = next;
            self.model.handle_timeout(next);
        }
    }

    fn replies(&mut self) -> Vec<Reply> {
        let reply = |(_, outcome)| match outcome {
            Outcome::Reply(reply) => reply,
            other => panic!("{other:?}"),
        };
        self.drain().into_iter().map(reply).collect()
    }

    fn times(&mut self) -> Vec<u128> {
        self.drain().into_iter().map(|(at, _)| at).collect()
    }

    fn bulk(&mut self, index: &str, body: &str) -> Reply {
        self.send(index, body);
        self.replies().remove(0)
    }

    fn ask(&mut self, request: Request) -> Reply {
        self.model.handle_request(self.now, request);
        self.replies().remove(0)
    }

    fn put(&mut self, target: &str, body: Value) {
        assert_eq!(self.model.call(Method::PUT, target, &body.to_string()).status, 200);
    }

    fn get(&mut self, target: &str) -> Value {
        self.model.call(Method::GET, target, "").json()
    }
}

#[test]
fn time_goes_by_shards_touched_and_threads_share_a_shard() {
    let mut sim = Sim::timed(|_| {});
    (0..3).for_each(|_| sim.send("t", ONE));
    assert_eq!(sim.model.count("t"), 0, "written only when a thread has done the work");
    assert_eq!(sim.times(), [10, 10, 20]);

    let mut sim = Sim::timed(|settings| (settings.default_shards, settings.latency) = (6, 5 * MS));
    sim.send("t", &ONE.repeat(200));
    assert_eq!(sim.times(), [35]);
    assert_eq!(sim.model.stats().shard_tasks, 6);
}

#[test]
fn a_foreign_queue_is_latency_without_rejections() {
    let mut sim =
        Sim::timed(|settings| (settings.foreign_queue, settings.foreign_cost) = (100, MS));
    sim.send("t", ONE);
    assert_eq!(sim.times(), [60]);
    assert_eq!(sim.model.count("t"), 1);
}

#[test]
fn a_monitor_sees_the_write_pool_and_what_was_indexed() {
    let mut sim = Sim::timed(|settings| settings.queue_size = 3);
    (0..9).for_each(|_| sim.send("t", ONE));
    let pools = sim.get("/_nodes/stats/thread_pool?filter_path=nodes.*.thread_pool.write");
    let node = pools["nodes"].as_object().unwrap().values().next().unwrap();
    let write = json!({"threads": 2, "active": 2, "queue": 3, "rejected": 4});
    assert_eq!(*node, json!({"thread_pool": {"write": write}}));

    sim.drain();
    let upsert = "{\"update\":{\"_id\":\"a\"}}\n{\"doc\":{},\"doc_as_upsert\":true}\n";
    sim.bulk("u", &format!("{upsert}{upsert}{{\"delete\":{{\"_id\":\"a\"}}}}\n"));
    let indexing = &sim.get("/_stats/indexing")["_all"]["primaries"]["indexing"];
    assert_eq!(*indexing, json!({"index_total": 6, "delete_total": 1}), "the no-op is left out");
    assert_eq!(sim.get("/_tasks?group_by=none"), json!({"tasks": []}));
}

#[test]
fn a_full_queue_rejects_whole_shards_and_does_not_write_them() {
    let mut sim = Sim::timed(|settings| (settings.default_shards, settings.queue_size) = (8, 1));
    let reply = sim.bulk("t", &ONE.repeat(200));
    let statuses = reply.item_statuses();
    assert_eq!(sim.model.shard_counts("t").iter().filter(|count| **count > 0).count(), 3);
    assert_eq!(
        statuses.iter().filter(|status| **status == 201).count() as u64,
        sim.model.count("t")
    );
    let rejected = statuses.iter().position(|status| *status == 429).unwrap();
    assert_eq!(
        reply.json()["items"][rejected]["index"]["error"]["type"],
        "rejected_execution_exception"
    );
}

#[test]
fn pressure_and_size_refuse_whole_requests() {
    let mut sim =
        Sim::timed(|settings| (settings.pressure_limit, settings.max_content_length) = (20, 40));
    for body in [ONE, ONE, &ONE.repeat(3)] {
        sim.send("t", body);
    }
    let statuses: Vec<_> = sim.replies().iter().map(|reply| reply.status).collect();
    assert_eq!(statuses, [429, 413, 200]);
    assert_eq!(sim.bulk("t", ONE).status, 200, "the bytes are given back");
}

#[test]
fn a_seed_repeats_a_run_and_counting_agrees_with_keeping() {
    let run = |seed, keep| {
        let mut sim = Sim::new(
            Settings { keep, default_shards: 5, queue_size: 9, ..Settings::default() },
            seed,
        );
        (0..10).for_each(|_| sim.send("t", &ONE.repeat(4)));
        (sim.drain(), sim.model.shard_counts("t"))
    };
    assert_eq!(run(1, Keep::Documents), run(1, Keep::Counts));
    assert_ne!(run(1, Keep::Counts), run(2, Keep::Counts));
}

#[test]
fn items_match_those_of_opensearch_byte_for_byte() {
    let reply = Sim::instant(Flavour::OpenSearch).bulk("t", "{\"index\":{\"_id\":1}}\n{}\n");
    let expected = r#"{"took":0,"errors":false,"items":[{"index":{"_index":"t","_id":"1","_version":1,"result":"created","_shards":{"total":1,"successful":1,"failed":0},"_seq_no":0,"_primary_term":1,"status":201}}]}"#;
    assert_eq!(reply.body, expected);
    let reply = Sim::instant(Flavour::Elasticsearch).bulk("t", ONE);
    assert!(reply.body.starts_with(br#"{"errors":false,"took":0,"#));
    assert_eq!(reply.headers["x-elastic-product"], "Elasticsearch");
}

#[test]
fn ops_versions_and_scripts() {
    let script = &format!(r#"{{"script":"{COUNTER_SCRIPT}","upsert":{{"n":1}}}}"#);
    let marked = &format!(r#"{{"{MAPPING_ERROR_MARK}":1}}"#);
    let exact = r#"{"a":9007199254740993, "c":1e400}"#;
    let mut sim = Sim::instant(Flavour::OpenSearch);
    for (action, source, status) in [
        (r#"{"create":{"_id":"a"}}"#, "{}", 201),
        (r#"{"index":{"_id":"a","op_type":"create"}}"#, "{}", 409),
        (r#"{"index":{"_id":"a","if_seq_no":5,"if_primary_term":1}}"#, "{}", 409),
        (r#"{"index":{"_id":"a","if_seq_no":0,"if_primary_term":1}}"#, "{}", 200),
        (r#"{"delete":{"_id":"a"}}"#, "", 200),
        (r#"{"delete":{"_id":"a"}}"#, "", 404),
        (r#"{"update":{"_id":"a"}}"#, r#"{"doc":{"x":1}}"#, 404),
        (r#"{"index":{"_id":"v","version":"9","version_type":"external"}}"#, exact, 201),
        (r#"{"index":{"_id":"v","version":9,"version_type":"external"}}"#, "{}", 409),
        (r#"{"update":{"_id":"n"}}"#, script, 201),
        (r#"{"update":{"_id":"n"}}"#, script, 200),
        (r#"{"update":{"_id":"n"}}"#, r#"{"doc":{"x":1}}"#, 200),
        (r#"{"update":{"_id":"n"}}"#, r#"{"doc":{"x":1}}"#, 200),
        (r#"{"index":{"_id":""}}"#, "{}", 400),
        (r#"{"index":{}}"#, "", 400),
        (r#"{"index":{}}"#, marked, 400),
        (r#"{"index":{"pipeline":"absent"}}"#, "{}", 400),
    ] {
        assert_eq!(
            sim.bulk("t", &format!("{action}\n{source}\n")).item_statuses(),
            [status],
            "{action} {source}"
        );
    }
    assert_eq!(sim.model.count("t"), 2);
    assert_eq!(sim.model.document("t", "v").unwrap().source, exact);
    let counter = sim.model.document("t", "n").unwrap();
    assert_eq!((counter.json(), counter.version), (json!({"n": 2, "x": 1}), 3));
}

#[test]
fn one_malformed_action_refuses_its_neighbours_too() {
    let long_id = &format!("{{\"index\":{{\"_id\":\"{}\"}}}}\n{{}}\n", "x".repeat(513));
    for (bad, reason) in [
        ("{\"index\":{}}\n{}", "terminated by a newline"),
        (
            "{\"index\":null}\n{}\n",
            "line [3], expected START_OBJECT or END_OBJECT but found [VALUE_NULL]",
        ),
        ("{\"upsert\":{}}\n{}\n", "but found [upsert]"),
        ("{\"index\":{\"_routing\":1}}\n{}\n", "unknown parameter [_routing]"),
        ("{\"index\":{\"_id\":null,\"_id\":\"a\"}}\n{}\n", "Duplicate field '_id'"),
        ("{\"index\":{\"_id\":\"a\\\n{}\n", "end-of-input"),
        ("{\"delete\":{}}\n", "1: id is missing;"),
        ("{\"update\":{\"_id\":1}}\n{\"x\":1}\n", "unknown field [x]"),
        ("{\"index\":{\"_id\":1,\"version\":2}}\n{}\n", "internal versioning"),
        (long_id, "but was: 513"),
    ] {
        let mut sim = Sim::instant(Flavour::OpenSearch);
        let reply = sim.bulk("t", &format!("{ONE}{bad}"));
        assert_eq!((reply.status, sim.model.count("t")), (400, 0), "{bad}");
        assert!(reply.json()["error"]["reason"].as_str().unwrap().contains(reason), "{reply:?}");
    }
}

#[test]
fn framing_is_as_lenient_as_opensearch() {
    let mut sim = Sim::instant(Flavour::OpenSearch);
    let body =
        "\n/* c */\n\u{feff}{\"index\":{\"\\u005fid\":1.50,\"x\":null}\r\n{}\r\n{\"index\":{}}\n";
    assert_eq!(sim.bulk("t", body).item_statuses(), [201]);
    assert_eq!(sim.model.document("t", "1.50").unwrap().source, "{}");
}

#[test]
fn faults_strike_before_or_after_the_write() {
    let run = |fault| {
        let mut sim = Sim::instant(Flavour::OpenSearch);
        sim.model.push_fault(fault);
        sim.send("t", &ONE.repeat(2));
        let at_once = sim.model.count("t");
        let [(_, outcome)] = sim.drain().try_into().unwrap();
        let seen = match outcome {
            Outcome::Reply(reply) => format!("{} {:?}", reply.status, reply.item_statuses()),
            Outcome::CutOff(_) => "cut off".into(),
            Outcome::Close => "closed".into(),
        };
        format!("{seen}, stored {at_once} then {}", sim.model.count("t"))
    };
    let second_rejected = Fault::items([1], 429, "circuit_breaking_exception", "");
    assert_eq!(run(Fault::error(503, "x", "y")), "503 [], stored 0 then 0");
    assert_eq!(run(Fault::Close), "closed, stored 2 then 2");
    assert_eq!(run(Fault::Miscount), "200 [201], stored 2 then 2");
    assert_eq!(run(Fault::GatewayTimeout { write_after: MS }), "504 [], stored 0 then 2");
    assert_eq!(run(second_rejected.clone()), "200 [201, 429], stored 1 then 1");
    assert_eq!(run(Fault::All(vec![second_rejected, Fault::CutOff])), "cut off, stored 1 then 1");
}

#[test]
fn held_and_stalled_work_waits_without_holding_up_the_rest() {
    let mut sim = Sim::timed(|settings| settings.write_threads = 1);
    sim.model.set_index_state(sim.now, "stalled", IndexState::Stalled);
    sim.model.set_index_state(sim.now, "blocked", IndexState::Blocked);
    sim.model.push_fault(Fault::HoldWrite);
    sim.send("held", ONE);
    sim.send("stalled", ONE);
    assert_eq!(sim.bulk("blocked", ONE).item_statuses(), [429]);
    assert_eq!(sim.bulk("t", ONE).item_statuses(), [201]);
    assert_eq!(sim.model.count("*"), 1);
    sim.model.release(sim.now);
    sim.model.set_index_state(sim.now, "stalled", IndexState::Healthy);
    assert_eq!(sim.times(), [20, 30]);
    assert_eq!(sim.model.count("*"), 3);
}

#[test]
fn a_rollover_lets_the_same_id_be_created_again() {
    let create = "{\"create\":{\"_id\":\"a\"}}\n{}\n";
    let mut sim = Sim::instant(Flavour::Elasticsearch);
    sim.put("/web-000001", json!({"aliases": {"web": {"is_write_index": true}}}));
    for name in ["web", "logs-app-default"] {
        assert_eq!(sim.bulk(name, &create.repeat(2)).item_statuses(), [201, 409]);
        let new =
            sim.model.call(Method::POST, &format!("/{name}/_rollover"), "").json()["new_index"]
                .take();
        assert_eq!(sim.bulk(name, create).json()["items"][0]["create"]["_index"], new);
        assert_eq!(sim.model.count(name), 2);
        let state = sim.get(&format!("/_cluster/state/metadata/{name}"));
        assert_eq!(state["metadata"]["indices"].as_object().unwrap().len(), 2);
    }
    assert_eq!(
        sim.bulk("logs-app-default", ONE).item_statuses(),
        [400],
        "streams only take create"
    );
}

#[test]
fn time_series_refuses_ids_and_a_failure_store_hides_it() {
    let body = "{\"create\":{\"_id\":\"a\"}}\n{}\n{\"create\":{}}\n{}\n";
    let mut sim = Sim::instant(Flavour::Elasticsearch);
    sim.put("/metrics", json!({"settings": {"index.mode": "time_series"}}));
    assert_eq!(sim.bulk("metrics", body).item_statuses(), [400, 201]);
    sim.put(
        "/_component_template/logs@custom",
        json!({"template": {"settings": {"mode": "time_series"}}}),
    );
    let reply = sim.bulk("logs-a-b", body);
    assert_eq!(reply.item_statuses(), [201, 201]);
    assert_eq!(reply.json()["items"][0]["create"]["failure_store"], "used");
    assert_eq!(sim.model.count("logs-a-b"), 1);
}

#[test]
fn look_ups_show_routing_templates_and_pipelines() {
    let mut sim = Sim::instant(Flavour::Elasticsearch);
    sim.put("/t", json!({"settings": {"number_of_shards": 5}}));
    assert_eq!(
        sim.get("/_cluster/state/metadata/t")["metadata"]["indices"]["t"]["routing_num_shards"],
        640
    );
    assert_eq!(
        sim.get("/t/_search_shards?routing=a&filter_path=shards.shard"),
        json!({"shards": [[{"shard": 1}]]})
    );
    let simulated =
        sim.model.call(Method::POST, "/_index_template/_simulate_index/logs-a-b", "").json();
    assert_eq!(
        simulated["template"]["settings"]["index"]["default_pipeline"],
        "logs@default-pipeline"
    );
    let state = sim.get("/_cluster/state/metadata?filter_path=metadata.ingest.pipeline.id");
    assert_eq!(
        state,
        json!({"metadata": {"ingest": {"pipeline": [{"id": "logs@default-pipeline"}]}}})
    );
}

#[test]
fn each_role_reads_what_its_privileges_allow() {
    let mut sim =
        Sim::new(Settings { security: true, ..Settings::instant(Flavour::Elasticsearch) }, 7);
    sim.put("/t", json!({}));
    assert_eq!(sim.ask(Request::bulk(ONE)).status, 401);
    for (target, expected) in [
        ("/_cluster/state/metadata/t", [200, 200, 200, 200]),
        ("/t/_settings", [200, 403, 200, 403]),
        ("/_resolve/index/t", [200, 403, 200, 403]),
        ("/_index_template/_simulate_index/t", [200, 200, 403, 403]),
        ("/_ingest/pipeline", [403, 403, 403, 403]),
    ] {
        let request = |role: Role| {
            Request::new(Method::GET, target, "")
                .with_header("authorization", &role.authorization())
        };
        assert_eq!(Role::SHIPPERS.map(|role| sim.ask(request(role)).status), expected, "{target}");
    }
    let both = Request::new(Method::POST, "/t/_bulk", format!("{ONE}{{\"create\":{{}}}}\n{{}}\n"));
    assert_eq!(
        sim.ask(both.with_header("authorization", &Role::Filebeat.authorization())).item_statuses(),
        [403, 201]
    );
}

#[test]
fn single_document_calls_get_their_own_status_location_and_error() {
    let mut sim = Sim::instant(Flavour::OpenSearch);
    let upsert = r#"{"doc":{"n":1},"doc_as_upsert":true}"#;
    for (call, body, status, word, location) in [
        ("PUT /t/_doc/a%20b?routing=r%2F", "{}", 201, "created", "/t/_doc/a+b?routing=r%2F"),
        ("PUT /t/_create/c", "{}", 201, "created", "/t/_doc/c"),
        ("PUT /t/_doc/c", "{\n}", 200, "updated", ""),
        ("PUT /t/_doc/c?op_type=create", "{}", 409, "version_conflict_engine_exception", ""),
        ("PUT /t/_doc/c?version=1&version_type=external", "{}", 409, "is higher or equal", ""),
        ("PUT /t/_doc/c?if_seq_no=x", "{}", 400, "Failed to parse long parameter", ""),
        ("PUT /t/_doc/c?colour=red", "{}", 400, "unrecognized parameter: [colour]", ""),
        ("POST /t/_doc", "", 400, "request body is required", ""),
        ("PUT /t/_doc", "{}", 405, "allowed: [POST]", ""),
        ("POST /t/_update/u", r#"{"doc":{}}"#, 404, "document_missing_exception", ""),
        ("POST /t/_update/u", upsert, 201, "created", "/t/_doc/u"),
        ("POST /t/_update/u", upsert, 200, "noop", ""),
        ("DELETE /t/_doc/u", "", 200, "deleted", ""),
        ("DELETE /t/_doc/u?filter_path=result", "", 404, r#"{"result":"not_found"}"#, ""),
    ] {
        let (method, target) = call.split_once(' ').unwrap();
        let reply = sim.ask(Request::new(method.parse().unwrap(), target, body));
        let given = reply.headers.get("location").map_or("", |value| value.to_str().unwrap());
        assert_eq!((reply.status, given), (status, location), "{call}: {reply:?}");
        assert!(String::from_utf8_lossy(&reply.body).contains(word), "{call}: {reply:?}");
    }
    assert_eq!(sim.model.document("t", "c").unwrap().source, "{\n}");
}

#[test]
fn single_document_calls_share_the_queue_and_the_faults_of_bulks() {
    let mut sim = Sim::timed(|_| {});
    let post = || Request::new(Method::POST, "/t/_doc", "{}");
    sim.model.push_fault(Fault::items([0], 429, "circuit_breaking_exception", ""));
    sim.model.push_fault(Fault::Close);
    let refused = sim.ask(post());
    assert_eq!((refused.status, sim.model.count("t")), (429, 0));
    assert_eq!(refused.json()["error"]["root_cause"][0]["type"], "circuit_breaking_exception");
    sim.model.handle_request(sim.now, post());
    assert_eq!((sim.drain(), sim.model.count("t")), (vec![(10, Outcome::Close)], 1));
    assert_eq!((sim.model.stats().single_writes, sim.model.stats().bulks), (2, 0));
}
