//! Index, component and legacy templates, ingest pipelines, and what they make of a new index.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use wildmatch::WildMatch;

use super::Flavour;
use super::write::merge;

/// The body of a create-index call, or of a template.
#[derive(Clone, Default)]
pub(super) struct Definition {
    /// Flat, under their full names, with scalars as strings.
    pub settings: Map<String, Value>,
    pub mappings: Map<String, Value>,
    pub aliases: Map<String, Value>,
    pub failure_store: bool,
}

impl Definition {
    /// Lays `body` over what is there.
    pub fn add(&mut self, body: &Value) {
        self.add_settings("", &body["settings"]);
        for (into, name) in [(&mut self.mappings, "mappings"), (&mut self.aliases, "aliases")] {
            if let Some(from) = body[name].as_object() {
                merge(into, from);
            }
        }
        if let Some(enabled) = body["data_stream_options"]["failure_store"]["enabled"].as_bool() {
            self.failure_store = enabled;
        }
    }

    pub fn add_settings(&mut self, path: &str, value: &Value) {
        let name = format!("index.{}", path.strip_prefix("index.").unwrap_or(path));
        match value {
            Value::Object(members) => {
                for (key, value) in members {
                    self.add_settings(format!("{path}.{key}").trim_start_matches('.'), value);
                }
            }
            Value::Null => drop(self.settings.remove(&name)),
            Value::String(_) | Value::Array(_) => drop(self.settings.insert(name, value.clone())),
            _ => drop(self.settings.insert(name, value.to_string().into())),
        }
    }

    /// The settings as replies show them by default.
    pub fn nested_settings(&self) -> Value {
        let mut nested = Map::new();
        for (name, value) in &self.settings {
            let branch = name.rsplit('.').fold(value.clone(), |inner, key| json!({ key: inner }));
            if let Value::Object(branch) = branch {
                merge(&mut nested, &branch);
            }
        }
        nested.into()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Index,
    Component,
    Legacy,
    Pipeline,
    /// Of ILM. It is kept and listed, and does nothing.
    Policy,
}

/// Everything that is stored by name and applies to indices yet to come.
#[derive(Default)]
pub(super) struct Library(BTreeMap<(Kind, String), Value>);

impl Library {
    /// Elasticsearch ships with a template that makes `logs-*-*` a data stream.
    pub fn preinstalled(flavour: Flavour) -> Self {
        let mut library = Self::default();
        if flavour == Flavour::OpenSearch {
            return library;
        }
        let pipeline = json!({"_meta": {"managed": true}, "processors": [
            {"set": {"field": "@timestamp", "copy_from": "_ingest.timestamp", "override": false}},
            {"pipeline": {"name": "logs@custom", "ignore_missing_pipeline": true}},
        ]});
        let settings = json!({"template": {
            "settings": {"default_pipeline": "logs@default-pipeline", "lifecycle.name": "logs"},
            "data_stream_options": {"failure_store": {"enabled": true}},
        }});
        let mappings =
            json!({"template": {"mappings": {"properties": {"@timestamp": {"type": "date"}}}}});
        let template = json!({
            "index_patterns": ["logs-*-*"],
            "priority": 100,
            "data_stream": {"hidden": false, "allow_custom_routing": false},
            "composed_of": ["logs@mappings", "logs@settings", "logs@custom"],
            "ignore_missing_component_templates": ["logs@custom"],
        });
        library.put(Kind::Pipeline, "logs@default-pipeline", pipeline);
        library.put(Kind::Component, "logs@settings", settings);
        library.put(Kind::Component, "logs@mappings", mappings);
        library.put(Kind::Index, "logs", template);
        library
    }

    /// Stores `body` in the normal form in which the servers give it back.
    pub fn put(&mut self, kind: Kind, name: &str, mut body: Value) {
        let path = if kind == Kind::Legacy { "/settings" } else { "/template/settings" };
        if let Some(settings) = body.pointer_mut(path) {
            let mut definition = Definition::default();
            definition.add_settings("", settings);
            *settings = definition.nested_settings();
        }
        if let Some(patterns) =
            body.get_mut("index_patterns").filter(|patterns| patterns.is_string())
        {
            *patterns = json!([patterns.take()]);
        }
        self.0.insert((kind, name.to_owned()), body);
    }

    pub fn get(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.0.get(&(kind, name.to_owned()))
    }

    pub fn remove(&mut self, kind: Kind, name: &str) -> bool {
        self.0.remove(&(kind, name.to_owned())).is_some()
    }

    /// The entries that a comma-separated list of patterns names.
    pub fn list(&self, kind: Kind, patterns: &str) -> Map<String, Value> {
        let wanted = self.0.iter().filter(|((of, name), _)| *of == kind && matches(patterns, name));
        wanted.map(|((_, name), body)| (name.clone(), body.clone())).collect()
    }

    fn covering(&self, kind: Kind, index: &str) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().filter_map(move |((of, name), body)| {
            let mut patterns = body["index_patterns"].as_array()?.iter().filter_map(Value::as_str);
            (*of == kind && patterns.any(|pattern| matches(pattern, index)))
                .then_some((&**name, body))
        })
    }

    /// The index template that wins for `index`.
    pub fn template_for(&self, index: &str) -> Option<(&str, &Value)> {
        self.covering(Kind::Index, index).max_by_key(|(_, body)| body["priority"].as_i64())
    }

    pub fn makes_stream(&self, name: &str) -> bool {
        self.template_for(name).is_some_and(|(_, body)| body["data_stream"].is_object())
    }

    /// Legacy templates count only where no index template matches.
    pub fn definition_for(&self, index: &str) -> Definition {
        let mut definition = Definition::default();
        if let Some((_, template)) = self.template_for(index) {
            let names = template["composed_of"].as_array().into_iter().flatten();
            for part in
                names.filter_map(|name| self.get(Kind::Component, name.as_str()?)).chain([template])
            {
                definition.add(&part["template"]);
            }
        } else {
            let mut legacy: Vec<_> = self.covering(Kind::Legacy, index).collect();
            legacy.sort_by_key(|(_, body)| body["order"].as_i64().unwrap_or(0));
            legacy.iter().for_each(|(_, body)| definition.add(body));
        }
        definition
    }
}

pub(super) fn matches(patterns: &str, name: &str) -> bool {
    patterns.split(',').any(|pattern| pattern == "_all" || WildMatch::new(pattern).matches(name))
}
