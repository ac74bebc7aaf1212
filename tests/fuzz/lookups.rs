//! The cluster's replies to the proxy's own calls.

use std::time::{Duration, Instant};

use bulkweir::guards::search::searched::State;
use bulkweir::metadata::monitor::{read_listing, read_node_loads, read_writes};
use bulkweir::targets::{
    Index, Minter, Pipeline, RecentWrites, Scope, ShardMap, StateIndices, Steering, TemplateCache,
};
use serde::Deserialize;

use crate::mutate;
use crate::seeds::{explore, pick};

const STATES: [&str; 2] = [
    r#"{"metadata":{"indices":{"a-1":{"routing_num_shards":768,"aliases":["a"],"settings":{"index":
    {"number_of_shards":"24","refresh_interval":"30s","version":{"created":"9000000"}}}}}}}"#,
    r#"{"metadata":{"indices":{".ds-a-1":{"rollover_info":{"a":{}}},".ds-a-2":{"routing_num_shards":2,
    "mappings":{"_doc":{"_routing":{"required":true}}},"settings":{"index":{"number_of_shards":"2",
    "mode":"logsdb","routing_path":[],"append_only":{"enabled":"true"},"final_pipeline":"p"}}}}}}"#,
];
const LIBRARY: &str = r#"{"templates":{"old":{"order":2,"index_patterns":["*"],"settings":{"index":
    {"default_pipeline":"p"}}}},"component_template":{"component_template":{"part":{"template":
    {"settings":{"index":{"mode":"time_series"}}}}}},"index_template":{"index_template":{"new":
    {"priority":9,"index_patterns":["a-*"],"composed_of":["part"]}}},"ingest":{"pipeline":[{"id":"p",
    "config":{"processors":[{"pipeline":{"name":"q"}},{"set":{"field":"a","on_failure":[]}}]}}]}}"#;
const PIPELINE: &str = r#"{"processors":[{"foreach":{"processor":{"set":{"field":"_routing"}}}},
    {"script":{"source":"metadata ().id"}}],"on_failure":[{"drop":{"if":{"id":"s"}}}]}"#;
const TASKS: &str = r#"{"tasks":[{"node":"n","id":1,"action":"indices:data/write/update/byquery",
    "description":"update-by-query [a, b]","running_time_in_nanos":5,"status":{"slices":[],"total":9,
    "updated":4}},{"node":"n","id":2,"parent_task_id":"n:1","status":{"total":7,"created":1,"noops":2,
    "requests_per_second":2.5}},{"node":"n","id":3,"action":"indices:data/write/reindex",
    "description":"reindex from [a] to [b]","status":{"deleted":1,"requests_per_second":-1.0}}]}"#;
const QUEUES: &str = r#"{"nodes":{"n":{"name":"a","thread_pool":{"write":{"threads":2,"queue":1,
    "rejected":3},"search":{"active":1,"rejected":1}}}}}"#;
const WRITES: &str = r#"{"_all":{"primaries":{"indexing":{"index_total":5,"delete_total":1}}}}"#;

#[test]
fn any_index_that_is_read_can_be_steered_or_is_refused() {
    explore(5_000, |rng, findings| {
        let input = mutate::json(rng, &STATES);
        let Some(state) = input.object() else { return };
        let state = StateIndices::deserialize(&state["metadata"]).ok();
        findings.reach("a state is refused", state.is_none());
        for index in state.iter().flat_map(|state| Index::candidates(&state.indices, "a")) {
            findings.reach("an index takes ids", index.definition.takes().is_ok());
            let (shards, slots) = index.layout.unwrap_or_default();
            let map = ShardMap::new(&index.name, shards, slots);
            findings.reach("a layout is refused", map.is_none());
            let Some(map) = map else { continue };
            let select = Steering::default().select(
                &map,
                rng.usize(..1 << 30),
                rng.usize(..3),
                |it| it % 3 == 0,
                rng,
            );
            let minted = Minter::new(rng.u64(..)).reserve(rng.u64(..), 1).id(0);
            let mut id = minted;
            select.bend(&mut id, rng.usize(..));
            findings.reach("an id is bent", id != minted);
            let is_a_shard = map.shard_of(&id) < shards;
            findings.require("an id has a shard", is_a_shard, || input.to_string());
        }
    });
}

#[test]
fn a_write_is_unseen_at_first_whatever_the_refresh_interval() {
    explore(20_000, |rng, findings| {
        let input = mutate::json(rng, &STATES);
        let (written, mut writes) = (Instant::now(), RecentWrites::default());
        writes.note(written, "a");
        let read = written + Duration::from_secs(1);
        let state = input.object().and_then(|it| serde_json::from_value::<State>(it).ok());
        let refresh = state.as_ref().map(State::refresh_interval).unwrap_or_default();
        let names = state.as_ref().and_then(State::names);
        let scope = Scope::new(read, pick(rng, &["a", "b,a*", "_all"]), names, refresh);
        let is_seen = |time| writes.are_all_seen(&scope, time);
        findings.require("a new write is unseen", !is_seen(read), || input.to_string());
        let is_seen_later = is_seen(read + Duration::from_secs(3600));
        findings.reach("a write is seen within an hour", is_seen_later);
        findings.reach("a write is unseen after an hour", !is_seen_later);
    });
}

#[test]
fn templates_and_pipelines_of_any_shape_are_read() {
    explore(10_000, |rng, findings| {
        let input = mutate::json(rng, &[LIBRARY, PIPELINE]);
        let Some(metadata) = input.object() else { return };
        findings.reach(
            "a pipeline may route",
            Pipeline::deserialize(&metadata).is_ok_and(|it| it.may_route),
        );
        let Ok(library) = TemplateCache::deserialize(&metadata) else { return };
        let definition = library.definition_for(pick(rng, &["a-1", "b"]));
        findings.reach("a template forbids ids", definition.takes().is_err());
        let mut pipelines = definition.pipelines(None).filter_map(|name| library.pipeline(name));
        findings.reach("a pipeline calls another", pipelines.any(|it| !it.nested.is_empty()));
    });
}

#[test]
fn tasks_and_statistics_of_any_size_are_read() {
    explore(20_000, |rng, findings| {
        let input = mutate::json(rng, &[TASKS, TASKS, QUEUES, WRITES]);
        let Some(reply) = input.object() else { return };
        findings.reach("a node is read", read_node_loads(&reply).is_some_and(|it| !it.is_empty()));
        findings.reach("the writes are the most that fit", read_writes(&reply) == u64::MAX);
        for task in read_listing(&reply).into_iter().flat_map(|listing| listing.tasks) {
            findings.reach("a task has slices", task.slices > Some(0));
            findings.reach("a task has done the most that fits", task.done == u64::MAX);
            let is_positive = task.rate.is_none_or(|rate| rate > 0.0);
            findings.require("a rate is positive", is_positive, || input.to_string());
        }
    });
}
