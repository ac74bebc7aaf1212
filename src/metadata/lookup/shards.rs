//! Finds out how a target's index turns an id into a shard.

use crate::metadata::api::{Api, Miss, encode};
use crate::targets::{Index, Minter, ShardMap, UnprotectedReason};

/// The `index.version.created` of Elasticsearch 9, some of whose indices take an id's hash modulo
/// their shards. OpenSearch's numbers lie above, and its indices all scale the hash.
const MAY_USE_MODULO: std::ops::Range<u32> = 9_000_000..100_000_000;
const WHAT: &str = "the shard layout";

/// `None` if there is nothing to steer between, yet.
pub async fn shard_map(api: Api<'_>, indices: &[Index]) -> Result<Option<ShardMap>, Miss> {
    let Some(index) = indices.last() else { return Ok(None) };
    let layout = |index: &Index| (index.shards, index.routing_shards);
    if indices.iter().any(|it| layout(it) != layout(index)) {
        return Err(UnprotectedReason::Unreadable(WHAT).into());
    }
    if index.shards == 1 {
        return Ok(None);
    }
    let map = |slots| {
        ShardMap::new(&index.name, index.shards, slots).ok_or(UnprotectedReason::Unreadable(WHAT))
    };
    let (scaled, modulo) = (map(index.routing_shards)?, map(index.shards)?);
    let ids = Minter::new(0).reserve(0, 0);
    let telling = (0..64).map(|n| ids.id(n)).find(|id| scaled.shard_of(id) != modulo.shard_of(id));
    let Some(id) = telling.filter(|_| MAY_USE_MODULO.contains(&index.created_by)) else {
        return Ok(Some(scaled));
    };
    let path =
        format!("/{}/_search_shards?routing={}", encode(&index.name), String::from_utf8_lossy(&id));
    let reply = api.get(&path, WHAT).await?;
    let in_force = [scaled, modulo]
        .into_iter()
        .find(|map| reply["shards"][0][0]["shard"] == map.shard_of(&id));
    Ok(Some(in_force.ok_or(UnprotectedReason::Unreadable(WHAT))?))
}
