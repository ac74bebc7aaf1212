//! Asks the cluster about a target, with the proxy's credentials or those of a client that writes
//! to it.
//!
//! Shippers' roles may read the cluster state and little else. So indices are read from there, and
//! templates and pipelines too when their own APIs are refused.

mod resolve;
mod shards;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::sync::Mutex;

pub use self::resolve::TargetMetadata;
use crate::bulk::CallError;
use crate::targets::{
    Definition, Index, Pipeline, SETTINGS, Takes, TemplateCache, UnprotectedReason,
};
use crate::transport::{Call, Sender, Transport};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Reading the whole metadata loads the master.
const TEMPLATES_LIFETIME: Duration = Duration::from_secs(5 * 60);
const MAX_PIPELINES: usize = 256;
const STATE: &str = "the cluster state";
const TEMPLATES_PATH: &str = "/_cluster/state/metadata?filter_path=metadata.ingest,metadata.templates,\
    metadata.index_template,metadata.component_template";

#[derive(Clone, Debug)]
pub enum Miss {
    /// An answer of its own kind, which stands until the next look-up.
    Denied(UnprotectedReason),
    /// A timeout, a rejection or a 5xx. Earlier facts stand.
    NoAnswer,
    Unreachable,
}

impl From<UnprotectedReason> for Miss {
    fn from(reason: UnprotectedReason) -> Self {
        Self::Denied(reason)
    }
}

/// One credential's copy of the library, with the time at which it was asked for.
pub type SharedTemplates = Mutex<Option<(Instant, Result<Arc<TemplateCache>, UnprotectedReason>)>>;

pub struct Lookup<'a> {
    pub upstream: &'a Transport,
    /// The client's, for where the proxy has none of its own.
    pub credentials: Option<&'a HeaderMap>,
    pub templates: &'a SharedTemplates,
    /// A library from before this is out of date.
    pub templates_changed: Instant,
}

enum Found {
    Indices(Vec<Index>),
    /// The name that a write would create, with its date math worked out.
    Missing(String),
}

impl Lookup<'_> {
    async fn find(&self, target: &str) -> Result<Found, Miss> {
        if target.is_empty()
            || target.contains(['*', ','])
            || target.starts_with('_')
            || matches!(target, "." | "..")
        {
            return Err(UnprotectedReason::InvalidName.into());
        }
        let settings = SETTINGS.map(|name| format!("settings.index.{name}"));
        let parts = settings.iter().map(String::as_str).chain([
            "aliases",
            "routing_num_shards",
            "rollover_info",
            "mappings.*._routing",
        ]);
        let filter: Vec<_> = parts.map(|part| format!("metadata.indices.*.{part}")).collect();
        let path = format!(
            "/_cluster/state/metadata/{}?ignore_unavailable=false&filter_path={}",
            encode(target),
            filter.join(",")
        );
        let (status, state) = self.call(Method::GET, &path, STATE).await?;
        if status == StatusCode::NOT_FOUND && state["error"]["type"] == "index_not_found_exception"
        {
            return Ok(Found::Missing(state["error"]["index"].as_str().unwrap_or(target).into()));
        }
        Ok(Found::Indices(
            Index::candidates(&state, target).ok_or(UnprotectedReason::Unreadable(STATE))?,
        ))
    }

    /// `pipeline` is the one that the client asked for.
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
        let (_, simulated) = self.call(Method::POST, &path, TEMPLATES).await?;
        if let Some(template) = simulated.get("template") {
            return Ok(Definition::read(template));
        }
        // The simulation knows nothing of legacy templates.
        let (_, legacy) = self.call(Method::GET, "/_template", TEMPLATES).await?;
        let templates =
            TemplateCache::from_legacy(&legacy).filter(|_| simulated.get("error").is_none());
        Ok(templates.ok_or(UnprotectedReason::Unreadable(TEMPLATES))?.definition_for(index))
    }

    /// Follows the calls from `names`, which grows as they are found.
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
                let may_route = pipeline.is_some_and(|pipeline| pipeline.may_route);
                return Err(
                    UnprotectedReason::Pipeline { pipeline: name, hazard, may_route }.into()
                );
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
        match self
            .call(Method::GET, &format!("/_ingest/pipeline/{}", encode(name)), "the pipelines")
            .await
        {
            Ok((_, found)) => Ok(found.get(name).map(Pipeline::read)),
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
        let templates = match self.call(Method::GET, TEMPLATES_PATH, STATE).await {
            Ok((_, state)) => TemplateCache::from_state(&state["metadata"])
                .map(Arc::new)
                .ok_or(UnprotectedReason::Unreadable(STATE)),
            Err(Miss::Denied(reason)) => Err(reason),
            Err(miss) => return Err(miss),
        };
        Ok(cache.insert((asked, templates)).1.clone()?)
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        what: &'static str,
    ) -> Result<(StatusCode, Value), Miss> {
        self.upstream.ask(method, path, self.credentials, what).await
    }
}

impl Transport {
    /// Asks with the proxy's own login, or if it has none in the name of `client`. Succeeds for a
    /// JSON object under a 200 or a 404.
    pub async fn ask(
        &self,
        method: Method,
        path_and_query: &str,
        client: Option<&HeaderMap>,
        what: &'static str,
    ) -> Result<(StatusCode, Value), Miss> {
        let (sender, headers) = match client.filter(|_| !self.has_own_login()) {
            Some(client) => (Sender::Client, client.clone()),
            None => (Sender::Proxy, HeaderMap::new()),
        };
        let call = Call {
            method,
            path_and_query,
            headers,
            sender,
            waits_for_peers: true,
            ..Call::default()
        };
        let reply = match self.fetch(call, CALL_TIMEOUT).await {
            Ok(reply) => reply,
            Err(CallError::NeverSent(_)) => return Err(Miss::Unreachable),
            _ => return Err(Miss::NoAnswer),
        };
        let json = || serde_json::from_slice(&reply.body).ok().filter(Value::is_object);
        match reply.status.as_u16() {
            200 | 404 => Ok((reply.status, json().ok_or(UnprotectedReason::Unreadable(what))?)),
            401 | 403 => Err(UnprotectedReason::Forbidden(what).into()),
            408 | 429 | 500.. => Err(Miss::NoAnswer),
            _ => Err(UnprotectedReason::Unreadable(what).into()),
        }
    }
}

pub fn encode(name: &str) -> impl std::fmt::Display {
    utf8_percent_encode(name, NON_ALPHANUMERIC)
}
