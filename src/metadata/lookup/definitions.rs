//! Reads templates and pipelines: from their own APIs, or else from a dump of the cluster state.

use http::Method;
use serde::Deserialize;

use super::context::Lookup;
use super::dump::Need;
use crate::metadata::api::{Api, Miss, encode};
use crate::targets::{
    Definition, MAX_PIPELINES, Members, Pipeline, TemplateCache, UnprotectedReason,
};

const TEMPLATES: &str = "the templates";
const PIPELINES: &str = "the pipelines";
/// That many names fit into the request line.
const PIPELINES_PER_CALL: usize = 8;

#[derive(Default, Deserialize)]
struct Simulated {
    template: Option<Definition>,
}

impl Lookup<'_> {
    /// The definition that a new index or data stream called `name` would get.
    pub(super) async fn template_for(&self, name: &str) -> Result<Definition, Miss> {
        let simulate = |api| simulate_template(api, name);
        match self.sources.templates.call(self.api, simulate).await {
            Err(Miss::Denied(_)) => match self.dump(Need::News).await? {
                (templates, None) => Ok(templates.definition_for(name)),
                // A new name often comes with a new template, which may be for a time series.
                (_, Some(_)) => Err(UnprotectedReason::TemplatesOutdated.into()),
            },
            other => other,
        }
    }

    /// Checks that the pipelines in `names`, and all that they call, are safe with ids.
    pub(super) async fn check_pipelines(&self, mut names: Vec<String>) -> Result<(), Miss> {
        let first_nested = names.len();
        let mut next = 0;
        while next < names.len() {
            let asked = names[next..names.len().min(next + PIPELINES_PER_CALL)].to_vec();
            let required = &asked[..first_nested.saturating_sub(next).min(asked.len())];
            let found = self.pipelines(&asked, required).await?;
            next += asked.len();
            for name in &asked {
                let pipeline = found.get(name);
                let hazard = match pipeline {
                    _ if names.len() > MAX_PIPELINES => Some("is one of too many to check".into()),
                    Some(pipeline) => pipeline.hazard.clone(),
                    // It may be created at any moment, and until then the write fails anyway.
                    None => required.contains(name).then(|| "does not exist".into()),
                };
                if let Some(hazard) = hazard {
                    let may_route = pipeline.is_some_and(|pipeline| pipeline.may_route);
                    Err(UnprotectedReason::Pipeline { pipeline: name.clone(), hazard, may_route })?;
                }
                for nested in pipeline.into_iter().flat_map(|pipeline| &pipeline.nested) {
                    if !names.contains(nested) {
                        names.push(nested.clone());
                    }
                }
            }
        }
        Ok(())
    }

    /// Those of `names` that exist. Of them, `required` are expected to.
    async fn pipelines(
        &self,
        names: &[String],
        required: &[String],
    ) -> Result<Members<Pipeline>, Miss> {
        let list: Vec<_> = names.iter().map(|name| encode(name).to_string()).collect();
        let path = format!("/_ingest/pipeline/{}", list.join(","));
        match self.sources.pipelines.call(self.api, |api| api.read(&path, PIPELINES)).await {
            Err(Miss::Denied(_)) => {}
            other => return other,
        }
        let (mut all, mut lifetime) = self.dump(Need::Recheck).await?;
        if required.iter().any(|name| all.pipeline(name).is_none()) {
            (all, lifetime) = self.dump(Need::News).await?;
        }
        if lifetime.is_some() {
            *self.lifetime.lock() = lifetime;
        }
        Ok(names.iter().filter_map(|it| Some((it.clone(), all.pipeline(it)?.clone()))).collect())
    }
}

async fn simulate_template(api: Api<'_>, name: &str) -> Result<Definition, Miss> {
    let path = format!(
        "/_index_template/_simulate_index/{}?filter_path=template.settings,template.aliases,\
         template.mappings._routing",
        encode(name)
    );
    let simulated = api.find::<Simulated>(Method::POST, &path, TEMPLATES).await?;
    let simulated = simulated.map_err(|_| UnprotectedReason::Unreadable(TEMPLATES))?;
    if let Some(definition) = simulated.template {
        return Ok(definition);
    }
    // The simulation knows nothing of legacy templates, which Serverless does not have.
    let path = "/_template?filter_path=*.order,*.index_patterns,*.settings,*.mappings._routing";
    match api.read(path, TEMPLATES).await {
        Err(Miss::Denied(UnprotectedReason::NotOffered(_))) => Ok(Definition::default()),
        legacy => Ok(TemplateCache::from_legacy(legacy?).definition_for(name)),
    }
}
