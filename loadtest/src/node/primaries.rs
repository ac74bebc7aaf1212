//! Shards without a primary: how long a write waits for one, and how the cluster reports them.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Map, Value, json};

use super::bulk::Share;
use super::catalog::Catalog;
use super::failure::Failure;
use super::index::{Index, Shard};
use super::lookups::NODE_ID;
use crate::message::Request;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn timeout_of(request: &Request) -> Duration {
    let timeout = request.param("timeout").and_then(|it| humantime::parse_duration(&it).ok());
    timeout.unwrap_or(DEFAULT_TIMEOUT)
}

pub(super) fn is_missing(catalog: &Catalog, share: &Share) -> bool {
    let index = catalog.indices.get(&share.index);
    let shard = index.and_then(|index| index.shards.get(share.shard as usize));
    shard.is_some_and(|shard| shard.unassigned_at.is_some())
}

pub(super) fn failure(Share { index, shard, .. }: &Share, timeout: Duration) -> Failure {
    let timeout = humantime::format_duration(timeout);
    let reason = format!("[{index}][{shard}] primary shard is not active Timeout: [{timeout}]");
    Failure::new(503, "unavailable_shards_exception", reason)
}

/// `_cluster/state/routing_table`. A shard that has had no write counts as never started.
pub(super) fn routing_table(catalog: &Catalog, name: &str) -> Value {
    let primary = |shard: &Shard| match shard.unassigned_at {
        None => json!({"state": "STARTED", "primary": true, "node": NODE_ID}),
        Some(at) => {
            let source = if shard.next_seq_no == 0 { "EMPTY_STORE" } else { "EXISTING_STORE" };
            json!({"state": "UNASSIGNED", "primary": true, "node": null,
                "recovery_source": {"type": source},
                "unassigned_info": {"at": humantime::format_rfc3339_millis(at).to_string()}})
        }
    };
    let describe = |index: &Index| {
        let shards = index.shards.iter().enumerate();
        let shards: Map<_, _> =
            shards.map(|(n, it)| (n.to_string(), json!([primary(it)]))).collect();
        (index.name.to_string(), json!({"shards": shards}))
    };
    let indices: Map<_, _> = catalog.expand(name).into_iter().map(describe).collect();
    json!({"routing_table": {"indices": indices}})
}

/// `_nodes/_local/stats`, of which only the time is modelled.
pub(super) fn node_time(catalog: &Catalog) -> Value {
    let millis = catalog.clock.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    json!({"nodes": {NODE_ID: {"timestamp": millis}}})
}
