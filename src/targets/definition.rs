//! The parts of an index's settings and mapping that decide whether it takes our ids.

use serde::Deserialize;
use serde_json::Value;

use super::bounded::HeapSize;
use super::id_policy::Takes;
use super::reason::UnprotectedReason;

/// What a look-up has to fetch, below `settings.index`.
pub const SETTINGS: [&str; 11] = [
    "append_only",
    "bulk",
    "default_pipeline",
    "dimensions",
    "final_pipeline",
    "lifecycle.indexing_complete",
    "logsdb",
    "mode",
    "number_of_shards",
    "routing_path",
    "version",
];
/// The index modes that store a document under the id that it came with.
const MODES_THAT_KEEP_IDS: [&str; 6] =
    ["standard", "logsdb", "lookup", "columnar", "logsdb_columnar", "vectordb_document"];

/// A `settings` object, as replies nest it. Flags and numbers come as strings.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    pub index: IndexSettings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct IndexSettings {
    append_only: Value,
    bulk: Value,
    default_pipeline: Option<String>,
    dimensions: Value,
    final_pipeline: Option<String>,
    pub lifecycle: Value,
    logsdb: Value,
    mode: Option<String>,
    pub number_of_shards: Value,
    routing_path: Value,
    pub version: Value,
}

/// A `mappings` object. The cluster state wraps it in the name of its type; other calls do not.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Mappings {
    _routing: Value,
    _doc: Option<Box<Mappings>>,
}

/// The body of a template.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    settings: Settings,
    mappings: Mappings,
}

/// Of an index, or of the templates that will create it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Body")]
pub struct Definition {
    mode: Option<String>,
    append_only: Option<bool>,
    adaptive_shards: Option<bool>,
    routes_on_sort_fields: Option<bool>,
    has_routing_path: bool,
    requires_routing: Option<bool>,
    default_pipeline: Option<String>,
    final_pipeline: Option<String>,
}

/// `None` if it is not set.
pub(super) fn flag(value: &Value) -> Option<bool> {
    (!value.is_null()).then(|| value == true || value == "true")
}

impl From<Body> for Definition {
    fn from(body: Body) -> Self {
        Self::new(body.settings, &body.mappings)
    }
}

impl HeapSize for Definition {
    fn heap_bytes(&self) -> usize {
        let texts = [&self.mode, &self.default_pipeline, &self.final_pipeline];
        texts.into_iter().flatten().map(String::len).sum()
    }
}

impl Definition {
    pub(super) fn new(Settings { index }: Settings, mappings: &Mappings) -> Self {
        let is_set =
            |value: &Value| !value.is_null() && value.as_array().is_none_or(|it| !it.is_empty());
        Self {
            mode: index.mode,
            append_only: flag(&index.append_only["enabled"]),
            adaptive_shards: flag(&index.bulk["adaptive_shard_selection"]["enabled"]),
            routes_on_sort_fields: flag(&index.logsdb["route_on_sort_fields"]),
            has_routing_path: is_set(&index.routing_path) || is_set(&index.dimensions),
            requires_routing: flag(
                &mappings._doc.as_deref().unwrap_or(mappings)._routing["required"],
            ),
            default_pipeline: index.default_pipeline,
            final_pipeline: index.final_pipeline,
        }
    }

    /// Merges two definitions, as when a later template overrides an earlier one.
    pub fn under(self, upper: Self) -> Self {
        Self {
            mode: upper.mode.or(self.mode),
            append_only: upper.append_only.or(self.append_only),
            adaptive_shards: upper.adaptive_shards.or(self.adaptive_shards),
            routes_on_sort_fields: upper.routes_on_sort_fields.or(self.routes_on_sort_fields),
            has_routing_path: upper.has_routing_path || self.has_routing_path,
            requires_routing: upper.requires_routing.or(self.requires_routing),
            default_pipeline: upper.default_pipeline.or(self.default_pipeline),
            final_pipeline: upper.final_pipeline.or(self.final_pipeline),
        }
    }

    /// Which actions may be given an id, leaving pipelines aside.
    pub fn takes(&self) -> Result<Takes, UnprotectedReason> {
        match self.mode.as_deref().map(str::to_ascii_lowercase).as_deref() {
            Some("time_series") => return Err(UnprotectedReason::TimeSeries),
            Some(mode) if !MODES_THAT_KEEP_IDS.contains(&mode) => {
                return Err(UnprotectedReason::UnknownMode(mode.into()));
            }
            _ => {}
        }
        if self.has_routing_path
            || [self.routes_on_sort_fields, self.adaptive_shards].contains(&Some(true))
        {
            return Err(UnprotectedReason::ShardIgnoresId);
        }
        if self.requires_routing == Some(true) {
            return Err(UnprotectedReason::RequiresRouting);
        }
        Ok(if self.append_only == Some(true) { Takes::IdsOnCreate } else { Takes::Ids })
    }

    /// The pipelines that a document starts in. One that the client asks for replaces the default.
    pub fn pipelines<'a>(&'a self, requested: Option<&'a str>) -> impl Iterator<Item = &'a str> {
        let both = [requested.or(self.default_pipeline.as_deref()), self.final_pipeline.as_deref()];
        both.into_iter().flatten().filter(|name| *name != "_none")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(body: Value) -> Definition {
        serde_json::from_value(body).unwrap()
    }

    #[test]
    fn only_plain_indices_take_ids() {
        for (settings, takes) in [
            (json!({}), Ok(Takes::Ids)),
            (json!({"mode": "logsdb", "routing_path": []}), Ok(Takes::Ids)),
            (json!({"append_only": {"enabled": "true"}}), Ok(Takes::IdsOnCreate)),
            (json!({"mode": "lookup"}), Ok(Takes::Ids)),
            (json!({"mode": "TIME_SERIES"}), Err(UnprotectedReason::TimeSeries)),
            (json!({"mode": "new"}), Err(UnprotectedReason::UnknownMode("new".into()))),
            (
                json!({"logsdb": {"route_on_sort_fields": "true"}}),
                Err(UnprotectedReason::ShardIgnoresId),
            ),
            (
                json!({"bulk": {"adaptive_shard_selection": {"enabled": "true"}}}),
                Err(UnprotectedReason::ShardIgnoresId),
            ),
        ] {
            assert_eq!(read(json!({"settings": {"index": settings}})).takes(), takes);
        }
        let required = json!({"_routing": {"required": true}});
        for mappings in [json!({"_doc": required}), required] {
            assert_eq!(
                read(json!({"mappings": mappings})).takes(),
                Err(UnprotectedReason::RequiresRouting)
            );
        }
    }

    #[test]
    fn a_requested_pipeline_replaces_the_default_but_not_the_final() {
        let settings =
            json!({"settings": {"index": {"default_pipeline": "d", "final_pipeline": "f"}}});
        let definition = read(settings);
        for (requested, names) in
            [(None, &["d", "f"][..]), (Some("r"), &["r", "f"]), (Some("_none"), &["f"])]
        {
            assert_eq!(definition.pipelines(requested).collect::<Vec<_>>(), names);
        }
    }
}
