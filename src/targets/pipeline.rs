//! Whether an ingest pipeline could behave differently for a document that has an id.

use serde_json::Value;

/// A pipeline that names one of these reads the id, or may change which document is written.
const METADATA_FIELDS: [&str; 7] =
    ["_id", "_index", "_routing", "_version", "_version_type", "_if_seq_no", "_if_primary_term"];
const REDIRECTING_PROCESSORS: [&str; 2] = ["reroute", "date_index_name"];

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Pipeline {
    /// Completes the sentence "the pipeline ...".
    pub hazard: Option<String>,
    pub may_route: bool,
    /// The pipelines that it calls.
    pub nested: Vec<String>,
}

impl Pipeline {
    pub fn read(config: &Value) -> Self {
        let mut pipeline = Self::default();
        if !config["processors"].is_array() {
            pipeline.note("is in a form that is not known".into());
        }
        pipeline.visit(&config["processors"]);
        pipeline.visit(&config["on_failure"]);
        pipeline
    }

    fn note(&mut self, hazard: String) {
        self.hazard.get_or_insert(hazard);
    }

    /// Looks at every level, since `on_failure` and `foreach` hold processors of their own.
    fn visit(&mut self, value: &Value) {
        match value {
            Value::String(text) => self.visit_text(text),
            Value::Array(values) => values.iter().for_each(|value| self.visit(value)),
            Value::Object(fields) => {
                for (key, value) in fields {
                    self.visit_field(key, value);
                }
            }
            _ => {}
        }
    }

    fn visit_field(&mut self, key: &str, value: &Value) {
        match (key, value["name"].as_str()) {
            ("description" | "tag", _) if value.is_string() => return,
            ("script" | "if", _) if value.get("id").is_some() => {
                self.note("runs a stored script".into())
            }
            // A comma would make the look-up ask for other pipelines.
            ("pipeline", Some(name)) if name.contains("{{") || name.contains(',') => {
                self.note("calls a pipeline whose name is not fixed".into());
            }
            ("pipeline", Some(name)) => self.nested.push(name.into()),
            _ if REDIRECTING_PROCESSORS.contains(&key) => {
                self.note(format!("has a `{key}` processor"))
            }
            _ => self.visit_text(key),
        }
        self.visit(value);
    }

    fn visit_text(&mut self, text: &str) {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        for field in words.filter(|word| METADATA_FIELDS.contains(word)) {
            self.may_route |= field == "_routing";
            self.note(format!("uses `{field}`"));
        }
        if text.split("metadata").skip(1).any(|rest| rest.trim_start().starts_with('(')) {
            self.note("uses `metadata()`".into());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn hazards_are_found_at_any_depth() {
        for processor in [
            json!({"set": {"field": "_id", "value": "x", "override": false}}),
            json!({"set": {"field": "a", "value": "{{_id}}"}}),
            json!({"script": {"source": "ctx['_routing'] = 1"}}),
            json!({"script": {"source": "metadata ().id = 1"}}),
            json!({"script": {"id": "stored"}}),
            json!({"drop": {"if": {"id": "stored"}}}),
            json!({"date_index_name": {"field": "t"}}),
            json!({"pipeline": {"name": "{{next}}"}}),
            json!({"foreach": {"processor": {"json": {"on_failure": [{"reroute": {}}]}}}}),
        ] {
            assert!(
                Pipeline::read(&json!({"processors": [processor]})).hazard.is_some(),
                "{processor}"
            );
        }
    }

    #[test]
    fn parts_of_words_and_descriptions_are_harmless() {
        let pipeline = Pipeline::read(&json!({"processors": [
            {"set": {"description": "leaves _id alone", "field": "user_id", "copy_from": "_ingest.timestamp"}},
            {"pipeline": {"name": "logs@custom", "ignore_missing_pipeline": true}},
        ]}));
        assert_eq!(
            pipeline,
            Pipeline { nested: vec!["logs@custom".into()], ..Pipeline::default() }
        );
    }
}
