//! Finds the indices behind a name: from the index API, or else from the cluster state.

use http::Method;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::context::Lookup;
use crate::metadata::api::{Api, Miss, NotFound, STATE, encode};
use crate::targets::{
    Described, Index, Members, SETTINGS, ShardMap, StateIndices, UnprotectedReason, WriteIndices,
};

const INDEX: &str = "the index";
const LAYOUT: &str = "the shard layout";

pub(super) enum Found {
    Indices {
        /// Those that may take the target's writes.
        indices: Vec<Index>,
        /// The target is a data stream whose next write makes a new index from its template.
        rolls_over: bool,
    },
    /// The name that a write would create, with its date math worked out.
    Missing(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State<T> {
    metadata: T,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    indices: Members<IgnoredAny>,
}

impl Found {
    pub fn existing(&self) -> &[Index] {
        match self {
            Self::Indices { indices, .. } => indices,
            Self::Missing(_) => &[],
        }
    }

    pub fn write_indices(&self, target: &str) -> WriteIndices {
        match self {
            Self::Indices { indices, rolls_over } => {
                let others = indices.iter().map(|it| &*it.name).filter(|name| *name != target);
                let routing = indices.last().and_then(|it| it.alias_routing.as_deref());
                WriteIndices::new(others, *rolls_over).with_routing(routing)
            }
            Self::Missing(name) if name != target => WriteIndices::new([&**name], false),
            // It may become a data stream.
            Self::Missing(_) => WriteIndices::UNKNOWN,
        }
    }

    fn missing(target: &str, reply: &NotFound, what: &'static str) -> Result<Self, Miss> {
        match reply.error["type"] == "index_not_found_exception" {
            true => Ok(Self::Missing(reply.error["index"].as_str().unwrap_or(target).into())),
            false => Err(UnprotectedReason::Unreadable(what).into()),
        }
    }
}

impl Lookup<'_> {
    pub(super) async fn find(&self, target: &str) -> Result<Found, Miss> {
        if matches!(target, "" | "." | "..")
            || target.contains(['*', ','])
            || target.starts_with('_')
        {
            return Err(UnprotectedReason::InvalidName.into());
        }
        let (api, sources) = (self.api, self.sources);
        let public = match sources.state.recent(api) {
            None => sources.indices.call(api, |api| from_index_api(api, target)).await,
            // A refusal may have been about another index, and there is nowhere else to ask.
            Some(_) => from_index_api(api, target).await,
        };
        match public {
            Err(Miss::Denied(_)) => sources.state.call(api, |api| from_state(api, target)).await,
            other => other,
        }
    }

    /// `None` if there is nothing to steer between, yet.
    pub(super) async fn shard_map(
        &self,
        target: &str,
        indices: &[Index],
    ) -> Result<Option<ShardMap>, Miss> {
        let Some(index) = indices.last() else { return Ok(None) };
        let mut layouts: Vec<_> = indices.iter().map(|index| index.layout).collect();
        // Only the cluster state has the number of routing shards.
        if layouts.contains(&None) {
            let name = if indices.len() == 1 { &index.name } else { target };
            let found = self.sources.state.call(self.api, |api| from_state(api, name)).await?;
            layouts = found.existing().iter().map(|index| index.layout).collect();
        }
        layouts.dedup();
        let map = match layouts[..] {
            [Some((1, _))] => return Ok(None),
            [Some((shards, slots))] => ShardMap::new(&index.name, shards, slots),
            _ => None,
        };
        Ok(Some(map.ok_or(UnprotectedReason::Unreadable(LAYOUT))?))
    }
}

/// How a concrete index turns an id into a shard.
pub async fn layout(api: Api<'_>, index: &str) -> Option<ShardMap> {
    let (shards, slots) = from_state(api, index).await.ok()?.existing().first()?.layout?;
    ShardMap::new(index, shards, slots)
}

/// The concrete indices behind a list of names and patterns, if the credentials may read them.
pub async fn expand(api: Api<'_>, names: &str) -> Option<Vec<String>> {
    let names = encode(names);
    let public = format!("/{names}?ignore_unavailable=true&filter_path=*.aliases");
    let state = format!("/_cluster/state/metadata/{names}?filter_path=metadata.indices.*.state");
    let found: Members<IgnoredAny> = match api.read::<Members<IgnoredAny>>(&public, INDEX).await {
        Ok(found) if !found.0.is_empty() => found,
        _ => api.read::<State<Names>>(&state, STATE).await.ok()?.metadata.indices,
    };
    Some(found.0.into_iter().map(|(name, _)| name).collect())
}

async fn get<T: DeserializeOwned + Send + 'static>(
    api: Api<'_>,
    path: &str,
    parts: impl Iterator<Item = String>,
    what: &'static str,
) -> Result<Result<T, NotFound>, Miss> {
    let filter = parts.collect::<Vec<_>>().join(",");
    api.find(Method::GET, &format!("{path}filter_path={filter}"), what).await
}

fn settings() -> impl Iterator<Item = String> {
    SETTINGS.into_iter().map(|name| format!("settings.index.{name}"))
}

async fn from_index_api(api: Api<'_>, target: &str) -> Result<Found, Miss> {
    let path = format!("/{}?", encode(target));
    // An index may have thousands of aliases. In a filter, a dot would start the next level.
    let own_alias = format!("aliases.{}", encode(&target.replace(['.', '\\'], "*")));
    // Serverless hides most settings, and a filter drops an index of which nothing is left.
    for aliases in [own_alias, "aliases".into()] {
        let others = ["mappings._routing".into(), "data_stream".into(), aliases];
        let parts = settings().chain(others).map(|part| format!("*.{part}"));
        let all: Members<Described> = match get(api, &path, parts, INDEX).await? {
            Ok(all) => all,
            Err(reply) => return Found::missing(target, &reply, INDEX),
        };
        let indices = Index::candidates(&all, target);
        if let Some(index) = indices.first() {
            // If that is refused, the caller turns to the cluster state, which knows it too.
            let rolls_over =
                index.may_roll_over_lazily(target) && rolls_over_on_write(api, target).await?;
            return Ok(Found::Indices { indices, rolls_over });
        }
    }
    Err(UnprotectedReason::Unreadable(INDEX).into())
}

/// Fleet asks for that after it has changed a template.
async fn rolls_over_on_write(api: Api<'_>, stream: &str) -> Result<bool, Miss> {
    let path = format!("/_data_stream/{}?filter_path=*.rollover_on_write", encode(stream));
    Ok(api.get(&path, INDEX).await?["data_streams"][0]["rollover_on_write"] == true)
}

async fn from_state(api: Api<'_>, target: &str) -> Result<Found, Miss> {
    let path = format!("/_cluster/state/metadata/{}?ignore_unavailable=false&", encode(target));
    let others = ["routing_num_shards", "rollover_info", "mappings.*._routing"].map(String::from);
    let parts = (settings().chain(others).map(|part| format!("metadata.indices.*.{part}")))
        .chain(["metadata.data_stream.*.*.rollover_on_write".into()]);
    let state: StateIndices = match get::<State<_>>(api, &path, parts, STATE).await? {
        Ok(state) => state.metadata,
        Err(reply) => return Found::missing(target, &reply, STATE),
    };
    let indices = Index::candidates(&state.indices, target);
    match indices.is_empty() {
        true => Err(UnprotectedReason::Unreadable(STATE).into()),
        false => Ok(Found::Indices { indices, rolls_over: state.rolls_over_on_write(target) }),
    }
}
