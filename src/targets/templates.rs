//! The cluster's templates and pipelines, for clients that may not call their own APIs.

use serde::Deserialize;
use wildmatch::WildMatchPattern;

use super::bounded::{HeapSize, Items, Members};
use super::definition::{Definition, Mappings, Settings};
use super::pipeline::Pipeline;

/// The cluster state's `metadata`, as far as it is kept.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Metadata")]
pub struct TemplateCache {
    composable: Members<Template>,
    components: Members<Template>,
    legacy: Members<Template>,
    pipelines: Members<Pipeline>,
}

/// Of any of the three kinds.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(from = "TemplateBody")]
pub struct Template {
    patterns: Vec<String>,
    rank: i64,
    composed_of: Vec<String>,
    definition: Definition,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateBody {
    index_patterns: Items<String>,
    #[serde(alias = "order")]
    priority: i64,
    composed_of: Items<String>,
    template: Option<Definition>,
    /// A legacy template has these two in place of `template`.
    settings: Settings,
    mappings: Mappings,
}

/// The state wraps each of its optional parts in its name once more.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    templates: Members<Template>,
    index_template: Wrapped,
    component_template: Wrapped,
    ingest: Ingest,
}

#[derive(Default, Deserialize)]
struct Wrapped {
    #[serde(alias = "component_template")]
    index_template: Members<Template>,
}

#[derive(Default, Deserialize)]
struct Ingest {
    pipeline: Items<StoredPipeline>,
}

#[derive(Deserialize)]
struct StoredPipeline {
    id: String,
    config: Pipeline,
}

impl HeapSize for StoredPipeline {
    fn heap_bytes(&self) -> usize {
        self.id.len() + self.config.heap_bytes()
    }
}

impl HeapSize for Template {
    fn heap_bytes(&self) -> usize {
        self.patterns.heap_bytes() + self.composed_of.heap_bytes() + self.definition.heap_bytes()
    }
}

impl From<TemplateBody> for Template {
    fn from(body: TemplateBody) -> Self {
        Self {
            patterns: body.index_patterns.0,
            rank: body.priority,
            composed_of: body.composed_of.0,
            definition: (body.template)
                .unwrap_or_else(|| Definition::new(body.settings, &body.mappings)),
        }
    }
}

impl From<Metadata> for TemplateCache {
    fn from(metadata: Metadata) -> Self {
        let pipelines = metadata.ingest.pipeline.0.into_iter();
        Self {
            composable: metadata.index_template.index_template,
            components: metadata.component_template.index_template,
            legacy: metadata.templates,
            pipelines: pipelines.map(|it| (it.id, it.config)).collect(),
        }
    }
}

impl TemplateCache {
    /// From the reply to `GET /_template`.
    pub fn from_legacy(legacy: Members<Template>) -> Self {
        Self { legacy, ..Self::default() }
    }

    /// Only the best composable template applies. Without one, all legacy templates do, in order.
    pub fn definition_for(&self, index: &str) -> Definition {
        let matches = |pattern: &String| {
            // Most patterns fail on their start, which spares compiling them.
            pattern.split('*').next().is_some_and(|start| index.starts_with(start))
                && WildMatchPattern::<'*', '\0'>::new(pattern).matches(index)
        };
        let applies = |template: &&Template| template.patterns.iter().any(matches);
        let mut layers: Vec<_>;
        if let Some(best) = self.composable.values().filter(applies).max_by_key(|it| it.rank) {
            let parts = best.composed_of.iter().filter_map(|name| self.components.get(name));
            layers = parts.chain([best]).collect();
        } else {
            layers = self.legacy.values().filter(applies).collect();
            layers.sort_by_key(|template| template.rank);
        }
        let definitions = layers.into_iter().map(|layer| layer.definition.clone());
        definitions.fold(Definition::default(), Definition::under)
    }

    pub fn pipeline(&self, name: &str) -> Option<&Pipeline> {
        self.pipelines.get(name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn templates_apply_as_in_the_cluster() {
        let with = |key: &str, name: &str| json!({"index": {key: name}});
        let templates: TemplateCache = serde_json::from_value(json!({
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
        assert!(serde_json::from_value::<TemplateCache>(json!({"ingest": {"all": []}})).is_err());
    }
}
