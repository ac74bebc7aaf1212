//! The cluster's templates and pipelines, for clients that may not call their own APIs.

use foldhash::HashMap;
use serde_json::Value;
use wildmatch::WildMatchPattern;

use super::definition::Definition;
use super::pipeline::Pipeline;

#[derive(Debug)]
struct Template {
    patterns: Vec<WildMatchPattern<'*', '\0'>>,
    rank: i64,
    definition: Definition,
}

#[derive(Debug, Default)]
pub struct TemplateCache {
    composable: Vec<Template>,
    legacy: Vec<Template>,
    pipelines: HashMap<String, Pipeline>,
}

impl TemplateCache {
    /// From the cluster state's `metadata`. `None` for a shape that is not known.
    pub fn from_state(metadata: &Value) -> Option<Self> {
        let components = &metadata["component_template"]["component_template"];
        let composable = |template: &Value| {
            let parts =
                list(&template["composed_of"]).filter_map(|name| components.get(name.as_str()?));
            let layers = parts.chain([template]).map(|part| Definition::read(&part["template"]));
            Template::new(
                template,
                "priority",
                layers.fold(Definition::default(), Definition::under),
            )
        };
        let pipeline = |entry: &Value| {
            Some((entry["id"].as_str()?.to_owned(), Pipeline::read(&entry["config"])))
        };
        Some(Self {
            composable: values(&metadata["index_template"]["index_template"])
                .map(composable)
                .collect::<Option<_>>()?,
            pipelines: list(&metadata["ingest"]["pipeline"])
                .map(pipeline)
                .collect::<Option<_>>()?,
            ..Self::from_legacy(&metadata["templates"])?
        })
    }

    /// From legacy templates by name, as `GET /_template` gives them.
    pub fn from_legacy(templates: &Value) -> Option<Self> {
        let read = |template: &Value| Template::new(template, "order", Definition::read(template));
        let mut legacy: Vec<_> =
            templates.as_object()?.values().map(read).collect::<Option<_>>()?;
        legacy.sort_by_key(|template| template.rank);
        Some(Self { legacy, ..Self::default() })
    }

    /// Only the best composable template applies. Without one, all legacy templates do, in order.
    pub fn definition_for(&self, index: &str) -> Definition {
        let applies =
            |template: &&Template| template.patterns.iter().any(|pattern| pattern.matches(index));
        match self.composable.iter().filter(applies).max_by_key(|template| template.rank) {
            Some(best) => best.definition.clone(),
            None => (self.legacy.iter().filter(applies))
                .fold(Definition::default(), |all, template| {
                    all.under(template.definition.clone())
                }),
        }
    }

    pub fn pipeline(&self, name: &str) -> Option<&Pipeline> {
        self.pipelines.get(name)
    }
}

impl Template {
    fn new(source: &Value, rank: &str, definition: Definition) -> Option<Self> {
        let patterns = source["index_patterns"].as_array()?.iter();
        let patterns =
            patterns.map(|text| text.as_str().map(WildMatchPattern::new)).collect::<Option<_>>()?;
        Some(Self { patterns, rank: source[rank].as_i64().unwrap_or(0), definition })
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn values(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(|fields| fields.values())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn templates_apply_as_in_the_cluster() {
        let with = |key: &str, name: &str| json!({"index": {key: name}});
        let templates = TemplateCache::from_state(&json!({
            "templates": {
                "late": {"order": 2, "index_patterns": ["*"], "settings": with("default_pipeline", "late")},
                "zero": {"index_patterns": ["*"], "settings": {"index": {"default_pipeline": "x", "final_pipeline": "zero"}}},
            },
            "component_template": {"component_template": {"part": {"template": {"settings": with("final_pipeline", "part")}}}},
            "index_template": {"index_template": {
                "best": {"priority": 9, "index_patterns": ["a-*"], "composed_of": ["part", "missing"]},
                "low": {"index_patterns": ["a*"], "template": {"settings": with("default_pipeline", "low")}},
            }},
        }))
        .unwrap();
        for (index, names) in [("a-1", &["part"][..]), ("ab", &["low"]), ("b", &["late", "zero"])] {
            assert_eq!(templates.definition_for(index).pipelines(None).collect::<Vec<_>>(), names);
        }
        assert!(TemplateCache::from_state(&json!({"projects": []})).is_none());
    }
}
