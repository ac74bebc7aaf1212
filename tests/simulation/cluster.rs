//! The indices of the simulated cluster, and what a look-up would say about each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkweir::targets::{IdPolicy, ShardMap, Takes};
use bulkweir_loadtest::node::routing::Formula;
use bulkweir_loadtest::node::{Flavour, IndexState, Model, Settings};
use fastrand::Rng;
use http::Method;

use crate::seeds::pick;

pub const PLAIN: &str = "plain";
/// A second name for [`PLAIN`], which hides from the proxy that two actions meet.
pub const ALIAS: &str = "alias";
pub const STEERED: &str = "steered";
/// Known not to be safe for ids.
pub const EXPOSED: &str = "exposed";
pub const APPEND_ONLY: &str = "append-only";
/// Refuses ids, though the look-up says that it takes them.
pub const REFUSING: &str = "refusing";
/// Requires routing, which no client gives.
pub const ROUTED: &str = "routed";

const STEERED_SHARDS: u32 = 4;

/// With `has_pipelines`, every index has a default pipeline.
pub fn start(now: Instant, rng: &mut Rng, has_pipelines: bool) -> Model {
    let settings = Settings {
        flavour: pick(rng, &[Flavour::OpenSearch, Flavour::Elasticsearch]),
        write_threads: rng.usize(1..=3),
        shard_cost: Duration::from_micros(pick(rng, &[500, 3_000, 15_000])),
        jitter: 0.8,
        latency: Duration::from_millis(pick(rng, &[0, 1, 20])),
        routing: Formula::Modulo,
        security: true,
        log_writes: true,
        ..Settings::default()
    };
    let mut node = Model::new(settings, rng.u64(..));
    node.call(Method::PUT, "/_ingest/pipeline/p", r#"{"processors":[]}"#);
    let pipeline = if has_pipelines { r#","index.default_pipeline":"p""# } else { "" };
    for (name, shards, setting, more) in [
        (PLAIN, rng.u32(1..=3), "", r#","aliases":{"alias":{}}"#),
        (STEERED, STEERED_SHARDS, "", ""),
        (EXPOSED, 2, "", ""),
        (APPEND_ONLY, 1, r#","index.append_only.enabled":true"#, ""),
        (REFUSING, 1, "", ""),
        (ROUTED, 1, "", r#","mappings":{"_routing":{"required":true}}"#),
    ] {
        let body =
            format!(r#"{{"settings":{{"number_of_shards":{shards}{setting}{pipeline}}}{more}}}"#);
        let reply = node.call(Method::PUT, &format!("/{name}"), &body);
        assert_eq!(reply.status, 200, "{reply:?}");
    }
    node.set_index_state(now, REFUSING, IndexState::RefusesIds);
    node
}

pub fn id_policy(target: &str) -> IdPolicy {
    let takes = match target {
        EXPOSED | ROUTED => Takes::NoIds,
        APPEND_ONLY => Takes::IdsOnCreate,
        _ => Takes::Ids,
    };
    let shards =
        ShardMap::new(target, STEERED_SHARDS, STEERED_SHARDS).filter(|_| target == STEERED);
    IdPolicy { takes, shards: shards.map(Arc::new), ..IdPolicy::default() }
}

pub fn takes_own_ids(target: &str) -> bool {
    matches!(target, PLAIN | ALIAS | STEERED | EXPOSED)
}

pub fn concrete(target: &str) -> &str {
    if target == ALIAS { PLAIN } else { target }
}
