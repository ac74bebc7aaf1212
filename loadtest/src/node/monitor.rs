//! What a monitor polls: thread pools, indexing counts and tasks.

use serde_json::{Value, json};

use super::catalog::Catalog;
use super::lookups::NODE_ID;
use super::pool::Pool;
use super::{CLUSTER_NAME, Flavour, Settings};

/// Searches and coordination take no time here, so their pools are always idle.
pub(super) fn thread_pools(pool: &Pool, settings: &Settings) -> Value {
    let write = json!({"threads": settings.write_threads, "active": pool.busy(),
        "queue": pool.waiting(settings), "rejected": pool.rejected});
    let idle = json!({"threads": 1, "active": 0, "queue": 0, "rejected": 0});
    let mut pools = json!({"search": idle, "write": write});
    if settings.flavour == Flavour::Elasticsearch {
        pools["write_coordination"] = idle;
    }
    json!({"cluster_name": CLUSTER_NAME, "nodes": {NODE_ID: {"name": "simulated",
        "thread_pool": pools}}})
}

/// As on a real node, no-ops and failures are not counted, and an index takes its counts with it.
pub(super) fn indexing(catalog: &Catalog) -> Value {
    let shards = || catalog.indices.values().flat_map(|index| &index.shards);
    let operations: i64 = shards().map(|shard| shard.next_seq_no).sum();
    let deletes: i64 = shards().map(|shard| shard.deletes).sum();
    let counts =
        json!({"indexing": {"index_total": operations - deletes, "delete_total": deletes}});
    json!({"_all": {"primaries": counts, "total": counts}})
}

/// The node runs no by-query calls.
pub(super) fn tasks(group_by: Option<&str>) -> Value {
    match group_by {
        Some("none") => json!({"tasks": []}),
        Some("parents") => json!({"tasks": {}}),
        _ => json!({"nodes": {}}),
    }
}
