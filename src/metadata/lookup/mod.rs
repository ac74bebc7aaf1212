//! Asks the cluster about a target, with the proxy's credentials or those of a client that writes
//! to it.
//!
//! Shippers' roles may read the cluster state and little else. So indices are read from there, and
//! templates and pipelines too when their own APIs are refused.

mod shards;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, StatusCode};
use tokio::sync::Mutex;

pub(super) use self::shards::shard_map;
use super::api::{Api, Miss, encode};
use crate::config::Ids;
use crate::targets::{
    AddedRouting, Definition, IdPolicy, Index, Pipeline, SETTINGS, Takes, TemplateCache,
    UnprotectedReason,
};

/// Long, since reading all templates from the cluster state loads the master.
const TEMPLATES_LIFETIME: Duration = Duration::from_secs(5 * 60);
const MAX_PIPELINES: usize = 256;
const STATE: &str = "the cluster state";
const TEMPLATES_PATH: &str = "/_cluster/state/metadata?filter_path=metadata.ingest,metadata.templates,\
    metadata.index_template,metadata.component_template";

/// All that the proxy needs to know about one target.
#[derive(Clone, Debug)]
pub struct TargetMetadata {
    pub id_policy: Result<IdPolicy, UnprotectedReason>,
    /// Why a target that was to be steered is not.
    pub unsteered: Option<UnprotectedReason>,
    pub routing: AddedRouting,
    /// The concrete indices that the target stands for.
    pub indices: Vec<String>,
    /// Their other names.
    pub aliases: Vec<String>,
}

/// The templates and pipelines that one credential has read, and when it asked. The lock is held
/// while they are read, so concurrent look-ups make one call.
pub type SharedTemplates = Mutex<Option<(Instant, Result<Arc<TemplateCache>, UnprotectedReason>)>>;

pub struct Lookup<'a> {
    pub api: Api<'a>,
    pub templates: &'a SharedTemplates,
    /// Templates that were read before this are out of date.
    pub templates_changed: Instant,
}

enum Found {
    Indices(Vec<Index>),
    /// The name that a write would create, with its date math worked out.
    Missing(String),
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
            Ids::Always | Ids::Auto => answered(find(self.api, target).await)?,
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
        let shards = match &found {
            _ if !is_steered || takes.is_err() => Ok(None),
            Ok(_) => answered(shard_map(self.api, existing).await)?,
            Err(reason) => Err(reason.clone()),
        };
        let unsteered = shards.as_ref().err().cloned();
        let id_policy =
            takes.map(|takes| IdPolicy { takes, shards: shards.ok().flatten().map(Arc::new) });
        Ok(TargetMetadata { id_policy, unsteered, routing, indices, aliases })
    }

    /// The routing that an alias adds, for `Location`. The cluster state has only aliases' names.
    async fn alias_routing(&self, alias: &str, indices: &[String]) -> Result<AddedRouting, Miss> {
        let found = self.api.get(&format!("/_alias/{}", encode(alias)), "aliases").await?;
        let entries = indices.iter().map(|index| &found[index]["aliases"][alias]);
        let written = entries.max_by_key(|entry| entry["is_write_index"] == true);
        let routing = written.and_then(|entry| entry["index_routing"].as_str());
        Ok(routing.map_or(AddedRouting::None, |routing| AddedRouting::ByAlias(routing.into())))
    }

    /// Which actions may be given ids. `pipeline` is the one that the client asked for.
    async fn takes(&self, found: &Found, pipeline: Option<&str>) -> Result<Takes, Miss> {
        let definitions = match found {
            Found::Indices(indices) => {
                indices.iter().map(|index| index.definition.clone()).collect()
            }
            Found::Missing(name) => vec![self.template_for(name).await?],
        };
        let mut takes = Takes::Ids;
        for definition in &definitions {
            takes = takes.min(definition.takes()?);
        }
        let mut first: Vec<_> =
            definitions.iter().flat_map(|it| it.pipelines(pipeline)).map(str::to_owned).collect();
        first.sort();
        first.dedup();
        self.check_pipelines(first).await?;
        Ok(takes)
    }

    async fn template_for(&self, index: &str) -> Result<Definition, Miss> {
        match self.template_from_apis(index).await {
            Err(Miss::Denied(_)) => Ok(self.templates().await?.definition_for(index)),
            other => other,
        }
    }

    async fn template_from_apis(&self, index: &str) -> Result<Definition, Miss> {
        const TEMPLATES: &str = "the templates";
        let path = format!("/_index_template/_simulate_index/{}", encode(index));
        let (_, simulated) = self.api.call(Method::POST, &path, TEMPLATES).await?;
        if let Some(template) = simulated.get("template") {
            return Ok(Definition::read(template));
        }
        // The simulation knows nothing of legacy templates.
        let legacy = self.api.get("/_template", TEMPLATES).await?;
        let templates =
            TemplateCache::from_legacy(&legacy).filter(|_| simulated.get("error").is_none());
        Ok(templates.ok_or(UnprotectedReason::Unreadable(TEMPLATES))?.definition_for(index))
    }

    /// Checks that the pipelines in `names`, and all that they call, are safe with ids.
    async fn check_pipelines(&self, mut names: Vec<String>) -> Result<(), Miss> {
        let first_nested = names.len();
        let mut next = 0;
        while let Some(name) = names.get(next).cloned() {
            let pipeline = self.pipeline(&name).await?;
            let hazard = match &pipeline {
                _ if names.len() > MAX_PIPELINES => Some("is one of too many to check".into()),
                Some(pipeline) => pipeline.hazard.clone(),
                // It may be created at any moment, and until then the write fails anyway.
                None if next < first_nested => Some("does not exist".into()),
                None => None,
            };
            if let Some(hazard) = hazard {
                let may_route = pipeline.as_ref().is_some_and(|pipeline| pipeline.may_route);
                Err(UnprotectedReason::Pipeline { pipeline: name, hazard, may_route })?;
            }
            for nested in pipeline.into_iter().flat_map(|pipeline| pipeline.nested) {
                if !names.contains(&nested) {
                    names.push(nested);
                }
            }
            next += 1;
        }
        Ok(())
    }

    async fn pipeline(&self, name: &str) -> Result<Option<Pipeline>, Miss> {
        match self.api.get(&format!("/_ingest/pipeline/{}", encode(name)), "the pipelines").await {
            Ok(found) => Ok(found.get(name).map(Pipeline::read)),
            Err(Miss::Denied(_)) => Ok(self.templates().await?.pipeline(name).cloned()),
            Err(miss) => Err(miss),
        }
    }

    async fn templates(&self) -> Result<Arc<TemplateCache>, Miss> {
        let mut cache = self.templates.lock().await;
        let is_fresh = |asked: &Instant| {
            *asked >= self.templates_changed && asked.elapsed() < TEMPLATES_LIFETIME
        };
        if let Some((_, templates)) = cache.as_ref().filter(|(asked, _)| is_fresh(asked)) {
            return Ok(templates.clone()?);
        }
        let asked = Instant::now();
        let templates = answered(self.api.get(TEMPLATES_PATH, STATE).await)?.and_then(|state| {
            let templates = TemplateCache::from_state(&state["metadata"]);
            templates.map(Arc::new).ok_or(UnprotectedReason::Unreadable(STATE))
        });
        Ok(cache.insert((asked, templates)).1.clone()?)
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

async fn find(api: Api<'_>, target: &str) -> Result<Found, Miss> {
    if matches!(target, "" | "." | "..") || target.contains(['*', ',']) || target.starts_with('_') {
        return Err(UnprotectedReason::InvalidName.into());
    }
    let settings = SETTINGS.map(|name| format!("settings.index.{name}"));
    let others = ["aliases", "routing_num_shards", "rollover_info", "mappings.*._routing"];
    let parts = settings.iter().map(String::as_str).chain(others);
    let filter: Vec<_> = parts.map(|part| format!("metadata.indices.*.{part}")).collect();
    let path = format!(
        "/_cluster/state/metadata/{}?ignore_unavailable=false&filter_path={}",
        encode(target),
        filter.join(",")
    );
    let (status, state) = api.call(Method::GET, &path, STATE).await?;
    if status == StatusCode::NOT_FOUND && state["error"]["type"] == "index_not_found_exception" {
        return Ok(Found::Missing(state["error"]["index"].as_str().unwrap_or(target).into()));
    }
    let indices = Index::candidates(&state, target);
    Ok(Found::Indices(indices.ok_or(UnprotectedReason::Unreadable(STATE))?))
}

/// The existing indices that a target stands for.
pub(super) async fn find_indices(api: Api<'_>, target: &str) -> Result<Vec<Index>, Miss> {
    Ok(match find(api, target).await? {
        Found::Indices(indices) => indices,
        Found::Missing(_) => Vec::new(),
    })
}
