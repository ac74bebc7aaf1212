//! The parts of an index's settings and mapping that decide whether it takes our ids.

use serde::Deserialize;
use serde_json::Value;

use super::id_policy::Takes;
use super::reason::UnprotectedReason;

/// What a look-up has to fetch, below `settings.index`.
pub const SETTINGS: [&str; 10] = [
    "append_only",
    "bulk",
    "default_pipeline",
    "dimensions",
    "final_pipeline",
    "logsdb",
    "mode",
    "number_of_shards",
    "routing_path",
    "version",
];

/// Of an index, or of the templates that will create it.
#[derive(Clone, Debug, Default)]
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

impl Definition {
    /// Reads an object with `settings` and `mappings`.
    pub fn read(source: &Value) -> Self {
        let setting = |path: &str| source["settings"]["index"].pointer(path);
        let text = |path| setting(path).and_then(Value::as_str).map(str::to_owned);
        let flag = |value: &Value| value == true || value == "true";
        // The cluster state wraps a mapping in its type's name; other calls do not.
        let mappings = source["mappings"].as_object().into_iter().flat_map(|types| types.values());
        let routing = std::iter::once(&source["mappings"])
            .chain(mappings)
            .find_map(|it| it.pointer("/_routing/required"));
        let is_set = |path| {
            setting(path).is_some_and(|value| value.as_array().is_none_or(|list| !list.is_empty()))
        };
        Self {
            mode: text("/mode"),
            append_only: setting("/append_only/enabled").map(flag),
            adaptive_shards: setting("/bulk/adaptive_shard_selection/enabled").map(flag),
            routes_on_sort_fields: setting("/logsdb/route_on_sort_fields").map(flag),
            has_routing_path: is_set("/routing_path") || is_set("/dimensions"),
            requires_routing: routing.map(flag),
            default_pipeline: text("/default_pipeline"),
            final_pipeline: text("/final_pipeline"),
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
        let is_plain = |mode: &&str| {
            ["standard", "logsdb"].iter().any(|plain| mode.eq_ignore_ascii_case(plain))
        };
        if let Some(mode) = self.mode.as_deref().filter(|mode| !is_plain(mode)) {
            return Err(UnprotectedReason::Mode(mode.into()));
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

/// An index that exists, from the cluster state.
#[derive(Clone, Debug)]
pub struct Index {
    pub name: String,
    pub aliases: Vec<String>,
    pub definition: Definition,
    pub shards: u32,
    pub routing_shards: u32,
    /// A number that grows with the release that created the index.
    pub created_by: u32,
}

impl Index {
    /// The indices that may take the writes to `target`. `None` for a shape that is not known.
    ///
    /// The state does not say which index of an alias or data stream that is, only which have been
    /// rolled over. So all of the rest count.
    pub fn candidates(state: &Value, target: &str) -> Option<Vec<Self>> {
        let all = state["metadata"]["indices"].as_object().filter(|all| !all.is_empty())?;
        let is_current = |index: &Value| index["rollover_info"].get(target).is_none();
        let has_current = all.values().any(is_current);
        let number = |value: &Value| value.as_str()?.parse().ok();
        let read = |(name, index): (&String, &Value)| {
            let settings = &index["settings"]["index"];
            Some(Self {
                name: name.clone(),
                aliases: Vec::deserialize(&index["aliases"]).unwrap_or_default(),
                definition: Definition::read(index),
                shards: number(&settings["number_of_shards"])?,
                routing_shards: index["routing_num_shards"].as_u64()?.try_into().ok()?,
                created_by: number(&settings["version"]["created"]).unwrap_or(u32::MAX),
            })
        };
        all.iter().filter(|(_, index)| !has_current || is_current(index)).map(read).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_plain_indices_take_ids() {
        for (settings, takes) in [
            (json!({}), Ok(Takes::Ids)),
            (json!({"mode": "logsdb", "routing_path": []}), Ok(Takes::Ids)),
            (json!({"append_only": {"enabled": "true"}}), Ok(Takes::IdsOnCreate)),
            (json!({"mode": "time_series"}), Err(UnprotectedReason::Mode("time_series".into()))),
            (
                json!({"logsdb": {"route_on_sort_fields": "true"}}),
                Err(UnprotectedReason::ShardIgnoresId),
            ),
            (
                json!({"bulk": {"adaptive_shard_selection": {"enabled": "true"}}}),
                Err(UnprotectedReason::ShardIgnoresId),
            ),
        ] {
            assert_eq!(Definition::read(&json!({"settings": {"index": settings}})).takes(), takes);
        }
        let required = json!({"_routing": {"required": true}});
        for mappings in [json!({"_doc": required}), required] {
            assert_eq!(
                Definition::read(&json!({"mappings": mappings})).takes(),
                Err(UnprotectedReason::RequiresRouting)
            );
        }
    }

    #[test]
    fn a_requested_pipeline_replaces_the_default_but_not_the_final() {
        let settings =
            json!({"settings": {"index": {"default_pipeline": "d", "final_pipeline": "f"}}});
        let definition = Definition::read(&settings);
        for (requested, names) in
            [(None, &["d", "f"][..]), (Some("r"), &["r", "f"]), (Some("_none"), &["f"])]
        {
            assert_eq!(definition.pipelines(requested).collect::<Vec<_>>(), names);
        }
    }
}
