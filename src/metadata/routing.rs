//! Asks the cluster which shards of an index have no primary, and since when.

use std::time::{Duration, Instant, SystemTime};

use serde_json::Value;

use super::api::{Api, Miss, encode};
use crate::targets::DeadSince;

const WHAT: &str = "the routing table";
const PARTS: [&str; 4] = ["primary", "state", "recovery_source.type", "unassigned_info.at"];
/// How far the clocks of the cluster's nodes may be apart.
const CLOCK_SKEW: Duration = Duration::from_secs(1);

/// The dead shards of `index`. If `needs_times`, one more call finds out how long they have been
/// dead. If not, any node's own copy of the table will do, which spares the cluster manager.
pub async fn dead_shards(
    api: Api<'_>,
    index: &str,
    needs_times: bool,
) -> Result<Vec<(u32, Option<DeadSince>)>, Miss> {
    let filter = PARTS.map(|part| format!("routing_table.indices.*.shards.*.{part}")).join(",");
    let path = format!(
        "/_cluster/state/routing_table/{}?filter_path={filter}&{}",
        encode(index),
        if needs_times { "" } else { api.local() }
    );
    let state = api.get(&path, WHAT).await?;
    let shards =
        state["routing_table"]["indices"][index]["shards"].as_object().into_iter().flatten();
    let dead: Vec<(u32, &Value)> = shards
        .filter_map(|(shard, copies)| {
            let primary = copies.as_array()?.iter().find(|copy| copy["primary"] == true)?;
            let is_dead = matches!(primary["state"].as_str()?, "UNASSIGNED" | "INITIALIZING");
            is_dead.then_some((shard.parse().ok()?, primary))
        })
        .collect();
    let is_new = |primary: &Value| primary["recovery_source"]["type"] == "EMPTY_STORE";
    let clock = match needs_times && !dead.iter().all(|(_, primary)| is_new(primary)) {
        true => cluster_time(api).await,
        false => None,
    };
    let now = Instant::now();
    let since = |primary: &Value| {
        let at = humantime::parse_rfc3339(primary["unassigned_info"]["at"].as_str()?).ok()?;
        now.checked_sub(clock?.duration_since(at).ok()?.saturating_sub(CLOCK_SKEW))
    };
    let read = |(shard, primary)| match is_new(primary) {
        true => (shard, Some(DeadSince::Creation)),
        false => (shard, since(primary).map(DeadSince::At)),
    };
    Ok(dead.into_iter().map(read).collect())
}

/// The proxy's own clock may be far from the cluster's.
async fn cluster_time(api: Api<'_>) -> Option<SystemTime> {
    let stats = api.get("/_nodes/_local/stats/process?filter_path=nodes.*.timestamp", WHAT).await;
    let millis = stats.ok()?["nodes"].as_object()?.values().next()?["timestamp"].as_u64()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
}
