//! Asks the cluster about a target, with the proxy's credentials or those of a client that writes
//! to it.
//!
//! The APIs for one index, template or pipeline are light, and Serverless has no others. But
//! shippers' roles may often read only the cluster state, so each of the three falls back to that.

mod context;
mod definitions;
mod dump;
mod indices;

use std::sync::Arc;
use std::time::Duration;

pub use self::context::{Lookup, Sources};
use self::indices::Found;
pub use self::indices::{expand, layout};
use super::api::Miss;
use super::version::ROUND;
use crate::config::Ids;
use crate::targets::{AddedRouting, IdPolicy, Takes, UnprotectedReason, WriteIndices};

const MAX_INDICES: usize = 16;

/// All that the proxy needs to know about one target.
#[derive(Clone, Debug)]
pub struct TargetMetadata {
    pub id_policy: Result<IdPolicy, UnprotectedReason>,
    /// Why a target that was to be steered is not.
    pub unsteered: Option<UnprotectedReason>,
    pub routing: AddedRouting,
    /// False if it is not known.
    pub has_no_pipelines: bool,
    /// The concrete indices that may take its writes.
    pub indices: Vec<String>,
    /// There are more of them than are kept.
    pub has_more_indices: bool,
    /// The cluster said that nothing has that name yet.
    pub is_missing: bool,
    /// Set if it has to be looked up again after so long, even if the cluster does not change.
    pub lifetime: Option<Duration>,
}

impl TargetMetadata {
    /// What holds for a target of which nothing is known, for that `cause`.
    pub(super) fn unknown(ids: Ids, cause: UnprotectedReason) -> Self {
        let id_policy = match ids {
            Ids::Always | Ids::Content => Ok(IdPolicy {
                takes: Takes::Ids,
                shards: None,
                is_from_content: ids == Ids::Content,
                write_indices: WriteIndices::UNKNOWN,
                is_unanswered: false,
            }),
            Ids::Never => Err(UnprotectedReason::SwitchedOff),
            Ids::Auto => Err(cause),
        };
        Self {
            id_policy,
            unsteered: None,
            routing: AddedRouting::None,
            has_no_pipelines: false,
            indices: Vec::new(),
            has_more_indices: false,
            is_missing: false,
            lifetime: None,
        }
    }

    /// Whether it tells only that some credentials were refused, and nothing about the target.
    pub(super) fn is_refusal(&self) -> bool {
        self.id_policy.as_ref().is_err_and(UnprotectedReason::may_be_about_caller)
    }
}

impl Lookup<'_> {
    /// Fails only if the cluster did not answer.
    pub async fn resolve(
        self,
        target: &str,
        pipeline: Option<&str>,
        ids: Ids,
        is_steered: impl Fn(&str) -> bool,
    ) -> Result<TargetMetadata, Miss> {
        let found = match ids {
            Ids::Never => Err(UnprotectedReason::SwitchedOff),
            Ids::Always | Ids::Auto | Ids::Content => answered(self.find(target).await)?,
        };
        let takes = match &found {
            _ if ids == Ids::Always => Ok((Takes::Ids, false)),
            Ok(found) => answered(self.takes(target, found, pipeline).await)?,
            Err(reason) => Err(reason.clone()),
        };
        let (has_no_pipelines, takes) =
            (matches!(takes, Ok((_, true))), takes.map(|(takes, _)| takes));
        let is_from_content = ids == Ids::Content;
        let takes = takes.or_else(|cause| match is_from_content && !cause.is_about_index() {
            true => Ok(Takes::Ids),
            false => Err(cause),
        });
        let existing = found.as_ref().map_or(&[][..], Found::existing);
        let routing = match (&takes, existing.last().and_then(|it| it.alias_routing.as_deref())) {
            (Err(UnprotectedReason::Pipeline { may_route: true, .. }), _) => {
                AddedRouting::ByPipeline
            }
            (_, Some(routing)) => AddedRouting::ByAlias(routing.into()),
            _ => AddedRouting::None,
        };
        let is_steered = is_steered(target) || existing.iter().any(|it| is_steered(&it.name));
        let shards = match &found {
            _ if !is_steered || is_from_content || takes.is_err() => Ok(None),
            Ok(_) => answered(self.shard_map(target, existing).await)?,
            Err(reason) => Err(reason.clone()),
        };
        let unsteered = shards.as_ref().err().cloned();
        let mut causes = takes.as_ref().err().into_iter().chain(&unsteered);
        let write_indices =
            found.as_ref().map_or(WriteIndices::UNKNOWN, |it| it.write_indices(target));
        let shards = shards.ok().flatten().map(Arc::new);
        let lifetime = self.lifetime.lock().or(causes.any(|it| it.may_pass()).then_some(ROUND));
        Ok(TargetMetadata {
            id_policy: takes.map(|takes| IdPolicy {
                takes,
                shards,
                is_from_content,
                write_indices,
                is_unanswered: false,
            }),
            unsteered,
            routing,
            has_no_pipelines,
            indices: existing.iter().take(MAX_INDICES).map(|it| it.name.clone()).collect(),
            has_more_indices: existing.len() > MAX_INDICES,
            is_missing: matches!(found, Ok(Found::Missing(_))),
            lifetime,
        })
    }

    /// Whether `index` still exists, and `target` is known to write elsewhere by now.
    pub(super) async fn has_rolled_over(&self, target: &str, index: &str) -> bool {
        let has_left = match self.find(target).await {
            Ok(Found::Indices { indices, rolls_over }) => {
                rolls_over || indices.iter().all(|it| it.name != index)
            }
            Ok(Found::Missing(_)) => target.starts_with('<'),
            Err(_) => false,
        };
        has_left && matches!(self.find(index).await, Ok(Found::Indices { .. }))
    }

    /// Which actions may be given ids, and whether no pipeline runs. `pipeline` is the one that the client asked for.
    async fn takes(
        &self,
        target: &str,
        found: &Found,
        pipeline: Option<&str>,
    ) -> Result<(Takes, bool), Miss> {
        let template = match found {
            Found::Indices { rolls_over: false, .. } => None,
            Found::Indices { rolls_over: true, .. } => Some(self.template_for(target).await?),
            Found::Missing(name) => Some(self.template_for(name).await?),
        };
        let definitions = || found.existing().iter().map(|it| &it.definition).chain(&template);
        let takes =
            definitions().try_fold(Takes::Ids, |least, it| it.takes().map(|it| it.min(least)))?;
        let mut first: Vec<_> = definitions().flat_map(|it| it.pipelines(pipeline)).collect();
        first.sort_unstable();
        first.dedup();
        self.check_pipelines(first.iter().copied().map(str::to_owned).collect()).await?;
        Ok((takes, first.is_empty()))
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
