//! All that is to be known about one target.

use std::sync::Arc;

use http::Method;

use super::Found;
use super::{Lookup, Miss, encode};
use crate::config::Ids;
use crate::targets::{AddedRouting, IdPolicy, Takes, UnprotectedReason};

#[derive(Clone, Debug)]
pub struct TargetMetadata {
    pub id_policy: Result<IdPolicy, UnprotectedReason>,
    /// Why a target that was to be steered is not.
    pub unsteered: Option<UnprotectedReason>,
    pub routing: AddedRouting,
    /// The concrete indices that these facts are about.
    pub indices: Vec<String>,
    /// Their other names.
    pub aliases: Vec<String>,
}

impl Lookup<'_> {
    /// Fails only if the cluster did not answer.
    pub async fn resolve(
        &self,
        target: &str,
        pipeline: Option<&str>,
        ids: Ids,
        is_steered: impl Fn(&str) -> bool,
    ) -> Result<TargetMetadata, Miss> {
        let found = match ids {
            Ids::Never => Err(UnprotectedReason::SwitchedOff),
            // Steering has the only use for a look-up here.
            Ids::Always if !is_steered(target) => Ok(Found::Indices(Vec::new())),
            Ids::Always | Ids::Auto => answered(self.find(target).await)?,
        };
        let takes = match &found {
            _ if ids == Ids::Always => Ok(Takes::Ids),
            Ok(found) => answered(self.takes(found, pipeline).await)?,
            Err(reason) => Err(reason.clone()),
        };
        let existing = match &found {
            Ok(Found::Indices(indices)) => &indices[..],
            _ => &[],
        };
        let indices: Vec<_> = existing.iter().map(|index| index.name.clone()).collect();
        let aliases: Vec<_> = existing.iter().flat_map(|index| index.aliases.clone()).collect();
        let routing = match &takes {
            Err(UnprotectedReason::Pipeline { may_route: true, .. }) => AddedRouting::ByPipeline,
            _ if aliases.iter().any(|alias| alias == target) => {
                answered(self.alias_routing(target, &indices).await)?.unwrap_or_default()
            }
            _ => AddedRouting::None,
        };
        let is_steered = is_steered(target) || indices.iter().any(|it| is_steered(it));
        let shards = match found {
            _ if !is_steered || takes.is_err() => Ok(None),
            Ok(found) => answered(self.shard_map(&found).await)?,
            Err(reason) => Err(reason),
        };
        let unsteered = shards.as_ref().err().cloned();
        let id_policy =
            takes.map(|takes| IdPolicy { takes, shards: shards.ok().flatten().map(Arc::new) });
        Ok(TargetMetadata { id_policy, unsteered, routing, indices, aliases })
    }

    /// The cluster state has only the names of aliases.
    async fn alias_routing(&self, alias: &str, indices: &[String]) -> Result<AddedRouting, Miss> {
        let (_, found) =
            self.call(Method::GET, &format!("/_alias/{}", encode(alias)), "aliases").await?;
        let entries = indices.iter().map(|index| &found[index]["aliases"][alias]);
        let written = entries.max_by_key(|entry| entry["is_write_index"] == true);
        let routing = written.and_then(|entry| entry["index_routing"].as_str());
        Ok(routing.map_or(AddedRouting::None, |routing| AddedRouting::ByAlias(routing.into())))
    }
}

/// Separates a refusal, which is an answer, from having none.
fn answered<T>(result: Result<T, Miss>) -> Result<Result<T, UnprotectedReason>, Miss> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Miss::Denied(reason)) => Ok(Err(reason)),
        Err(miss) => Err(miss),
    }
}
