//! The indices behind a target, and which of them take its writes.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::bounded::{HeapSize, Members};
use super::definition::{Definition, Mappings, Settings, flag};

/// The values of `index.version.created` for which Elasticsearch takes an id's hash modulo the
/// shards, from 9.4 on. OpenSearch's numbers lie above. All other indices scale the hash.
const USES_MODULO: std::ops::Range<u32> = 9_064_000..100_000_000;
const BACKING_PREFIX: &str = ".ds-";

/// An index that exists.
#[derive(Clone, Debug)]
pub struct Index {
    pub name: String,
    pub definition: Definition,
    /// The number of shards, and the number that an id's hash is reduced by, if the reply had them.
    pub layout: Option<(u32, u32)>,
    /// The routing that the target adds, if it is an alias.
    pub alias_routing: Option<String>,
}

/// One index in the cluster state, or in the reply to `GET /{target}`.
#[derive(Deserialize)]
#[serde(from = "Body")]
pub struct Described {
    definition: Definition,
    layout: Option<(u32, u32)>,
    is_complete: bool,
    /// The aliases and data streams that have rolled over from it. Only the state has them.
    rolled_over: Vec<String>,
    aliases: Members<Alias>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    settings: Settings,
    mappings: Mappings,
    routing_num_shards: Option<u32>,
    rollover_info: Members<IgnoredAny>,
    aliases: Aliases,
}

/// The state has only a list of their names, which is of no use.
#[derive(Default)]
struct Aliases(Members<Alias>);

impl<'de> Deserialize<'de> for Aliases {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Aliases {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("aliases")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        Members::deserialize(MapAccessDeserializer::new(map)).map(Self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(names).map(|_| self)
    }
}

#[derive(Deserialize)]
struct Alias {
    is_write_index: Option<bool>,
    index_routing: Option<String>,
}

/// The cluster state's `metadata`, for one target.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StateIndices {
    pub indices: Members<Described>,
    data_stream: Streams,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Streams {
    data_stream: Members<Stream>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stream {
    rollover_on_write: bool,
}

impl HeapSize for Stream {}

impl HeapSize for Alias {
    fn heap_bytes(&self) -> usize {
        self.index_routing.as_ref().map_or(0, String::len)
    }
}

impl HeapSize for Described {
    fn heap_bytes(&self) -> usize {
        self.definition.heap_bytes() + self.rolled_over.heap_bytes() + self.aliases.0.heap_bytes()
    }
}

impl From<Body> for Described {
    fn from(body: Body) -> Self {
        let number = |value: &Value| value.as_str()?.parse::<u32>().ok();
        let settings = &body.settings.index;
        let is_modulo =
            number(&settings.version["created"]).is_some_and(|it| USES_MODULO.contains(&it));
        let layout = |shards| match is_modulo || shards == 1 {
            true => Some((shards, shards)),
            false => Some((shards, body.routing_num_shards?)),
        };
        Self {
            layout: number(&settings.number_of_shards).and_then(layout),
            is_complete: flag(&settings.lifecycle["indexing_complete"]) == Some(true),
            rolled_over: body.rollover_info.0.into_iter().map(|(name, _)| name).collect(),
            aliases: body.aliases.0,
            definition: Definition::new(body.settings, &body.mappings),
        }
    }
}

impl StateIndices {
    /// Whether the next write to the data stream `name` makes a new index from its template.
    pub fn rolls_over_on_write(&self, name: &str) -> bool {
        self.data_stream.data_stream.get(name).is_some_and(|stream| stream.rollover_on_write)
    }
}

impl Index {
    /// Whether it is named like Elasticsearch's backing indices for the data stream `name`. OpenSearch's
    /// have no date, and it has no lazy rollovers.
    pub fn may_roll_over_lazily(&self, name: &str) -> bool {
        let has_date = self.name.rsplit_once('-').is_some_and(|(rest, _)| !rest.ends_with(name));
        has_date && is_backing_index(&self.name, name)
    }

    /// The indices that may take the writes to `target`. The cluster state does not say which index
    /// of an alias that is, so all count that are not known to be done with.
    pub fn candidates(all: &Members<Described>, target: &str) -> Vec<Self> {
        let mut generations = foldhash::HashMap::default();
        for (stream, generation) in all.0.iter().filter_map(|(name, _)| backing(name)) {
            let latest = generations.entry(stream).or_insert(generation);
            *latest = generation.max(*latest);
        }
        let rank = |(name, index): &(String, Described)| {
            let is_write_index = index.aliases.get(target).and_then(|it| it.is_write_index);
            let is_old = match backing(name) {
                Some((stream, generation)) => generation < generations[stream],
                // A shrunk, mounted or downsampled copy of a backing index has a prefix.
                None => name.contains(BACKING_PREFIX) || index.is_complete,
            };
            let is_current = !is_old && !index.rolled_over.iter().any(|it| it == target);
            (is_write_index == Some(true), is_current)
        };
        let best = all.0.iter().map(rank).max();
        let read = |(name, index): &(String, Described)| Self {
            name: name.clone(),
            definition: index.definition.clone(),
            layout: index.layout,
            alias_routing: index.aliases.get(target).and_then(|it| it.index_routing.clone()),
        };
        all.0.iter().filter(|member| Some(rank(member)) == best).map(read).collect()
    }
}

/// Whether `index` is named like a backing index of `stream`.
pub fn is_backing_index(index: &str, stream: &str) -> bool {
    backing(index).is_some_and(|(name, _)| name == stream)
}

/// The data stream and the generation in `.ds-{stream}-{generation}`. Elasticsearch puts a date
/// between the two.
fn backing(name: &str) -> Option<(&str, u64)> {
    let (rest, generation) = name.strip_prefix(BACKING_PREFIX)?.rsplit_once('-')?;
    let is_date = |text: &str| text.len() == 10 && text.split('.').map(str::len).eq([4, 2, 2]);
    let stream = rest.rsplit_once('-').filter(|(_, last)| is_date(last)).map_or(rest, |it| it.0);
    Some((stream, generation.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn candidates(all: Value, target: &str) -> Vec<Index> {
        Index::candidates(&serde_json::from_value(all).unwrap(), target)
    }

    #[test]
    fn only_indices_that_can_take_the_writes_count() {
        let complete = json!({"settings": {"index": {"lifecycle": {"indexing_complete": "true"}}}});
        let written = json!({"aliases": {"t": {"is_write_index": true}}});
        for (all, expected) in [
            (json!({"shrink-x-.ds-t-000001": {}, ".ds-t-000002": {}}), ".ds-t-000002"),
            (
                json!({"migrated": complete, ".ds-t-999999": {}, ".ds-t-1000000": {}}),
                ".ds-t-1000000",
            ),
            (
                json!({".ds-a-2026.12.31-000001": {}, ".ds-a-2027.01.01-000002": {}, ".ds-b-000001": {}}),
                ".ds-a-2027.01.01-000002 .ds-b-000001",
            ),
            (
                json!({"shrink-t-1": complete, "t-2": {"rollover_info": {"t": {}}}, "t-3": {}}),
                "t-3",
            ),
            (json!({"a": {"aliases": ["t"]}, "b": {"aliases": ["t"]}}), "a b"),
            (json!({"a": written, "b": {"aliases": {"t": {}}}}), "a"),
            (json!({"t": complete}), "t"),
        ] {
            let names: Vec<_> = candidates(all, "t").into_iter().map(|it| it.name).collect();
            assert_eq!(names.join(" "), expected);
        }
    }

    #[test]
    fn the_release_that_made_an_index_decides_how_it_reduces_a_hash() {
        for (created, layout) in
            [("9063000", (6, 768)), ("9064000", (6, 6)), ("137267827", (6, 768))]
        {
            let index = json!({"number_of_shards": "6", "version": {"created": created}});
            let all = json!({"t": {"settings": {"index": index}, "routing_num_shards": 768}});
            assert_eq!(candidates(all, "t")[0].layout, Some(layout));
        }
    }
}
