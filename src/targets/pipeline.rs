//! Whether an ingest pipeline could behave differently for a document that has an id.

use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, IgnoredAny, Visitor};

use super::bounded::HeapSize;

/// A pipeline that names one of these reads the id, or may change which document is written.
const METADATA_FIELDS: [&str; 7] =
    ["_id", "_index", "_routing", "_version", "_version_type", "_if_seq_no", "_if_primary_term"];
const REDIRECTING_PROCESSORS: [&str; 2] = ["reroute", "date_index_name"];
/// How many pipelines one document may be able to reach.
pub const MAX_PIPELINES: usize = 256;

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Pipeline {
    /// Completes the sentence "the pipeline ...".
    pub hazard: Option<String>,
    pub may_route: bool,
    /// The pipelines that it calls.
    pub nested: Vec<String>,
}

impl HeapSize for Pipeline {
    fn heap_bytes(&self) -> usize {
        self.nested.heap_bytes()
    }
}

impl Pipeline {
    fn note(&mut self, hazard: String) {
        self.hazard.get_or_insert(hazard);
    }

    fn note_call(&mut self, name: &str) {
        // A comma or a star would make the look-up ask for other pipelines.
        if name.contains("{{") || name.contains([',', '*']) {
            self.note("calls a pipeline whose name is not fixed".into());
        } else if self.nested.len() >= MAX_PIPELINES {
            self.note("calls too many others to check".into());
        } else if !self.nested.iter().any(|known| known == name) {
            self.nested.push(name.into());
        }
    }

    fn scan_text(&mut self, text: &str) {
        let words = text.split(|c: char| !is_in_word(c));
        for field in words.filter(|word| METADATA_FIELDS.contains(word)) {
            self.may_route |= field == "_routing";
            self.note(format!("uses `{field}`"));
        }
        let mut calls = text.split("metadata").skip(1).filter_map(|rest| after(rest, "("));
        if !calls.all(reads_only_the_clock) {
            self.note("uses `metadata()`".into());
        }
    }
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn after<'a>(text: &'a str, token: &str) -> Option<&'a str> {
    text.trim_start().strip_prefix(token)
}

/// `rest` follows `metadata(`. Fleet's and APM's final pipelines take the time from there.
fn reads_only_the_clock(rest: &str) -> bool {
    let member = after(rest, ")").and_then(|rest| after(rest, ".").or(after(rest, "?.")));
    let name = member.and_then(|rest| rest.trim_start().split(|c| !is_in_word(c)).next());
    matches!(name, Some("now" | "getNow"))
}

/// Reads a pipeline's definition as it streams, and keeps only the findings.
impl<'de> Deserialize<'de> for Pipeline {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Pipeline {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a pipeline")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut has_processors = false;
        while let Some(key) = map.next_key::<String>()? {
            has_processors |= key == "processors";
            if matches!(&*key, "processors" | "on_failure") {
                map.next_value_seed(Scan { pipeline: &mut self, parent: "", key: "" })?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        if !has_processors {
            self.note("is in a form that is not known".into());
        }
        Ok(self)
    }
}

/// Looks at a value and at every level below it, since `on_failure` and `foreach` hold processors
/// of their own. The value is the member `key` of the member `parent`.
struct Scan<'a> {
    pipeline: &'a mut Pipeline,
    parent: &'a str,
    key: &'a str,
}

impl<'de> DeserializeSeed<'de> for Scan<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<(), D::Error> {
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Scan<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match (self.key, &*key) {
                ("script" | "if", "id") => self.pipeline.note("runs a stored script".into()),
                (_, key) if REDIRECTING_PROCESSORS.contains(&key) => {
                    self.pipeline.note(format!("has a `{key}` processor"));
                }
                (_, key) => self.pipeline.scan_text(key),
            }
            map.next_value_seed(Scan { pipeline: self.pipeline, parent: self.key, key: &key })?;
        }
        Ok(())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut seq: A) -> Result<(), A::Error> {
        let pipeline = self.pipeline;
        while seq.next_element_seed(Scan { pipeline, parent: "", key: "" })?.is_some() {}
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        match (self.parent, self.key) {
            (_, "description" | "tag") => {}
            ("pipeline", "name") => self.pipeline.note_call(text),
            _ => self.pipeline.scan_text(text),
        }
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(definition: serde_json::Value) -> Pipeline {
        serde_json::from_value(definition).unwrap()
    }

    #[test]
    fn hazards_are_found_at_any_depth() {
        for processor in [
            json!({"set": {"field": "_id", "value": "x", "override": false}}),
            json!({"set": {"field": "a", "value": "{{_id}}"}}),
            json!({"script": {"source": "ctx['_routing'] = 1"}}),
            json!({"script": {"source": "metadata ().id = 1"}}),
            json!({"script": {"source": "ctx.t = metadata().now; metadata().id = 1"}}),
            json!({"script": {"source": "def m = metadata(); m.now"}}),
            json!({"script": {"source": "metadata().nowhere"}}),
            json!({"script": {"id": "stored"}}),
            json!({"drop": {"if": {"id": "stored"}}}),
            json!({"date_index_name": {"field": "t"}}),
            json!({"pipeline": {"name": "{{next}}"}}),
            json!({"foreach": {"processor": {"json": {"on_failure": [{"reroute": {}}]}}}}),
        ] {
            assert!(read(json!({"processors": [processor]})).hazard.is_some(), "{processor}");
        }
    }

    #[test]
    fn parts_of_words_descriptions_and_the_clock_are_harmless() {
        let pipeline = read(json!({"processors": [
            {"set": {"description": "leaves _id alone", "field": "user_id", "copy_from": "_ingest.timestamp"}},
            {"script": {"source": "ctx.a = metadata().now.withNano(0); ctx.b = metadata() ?. getNow()"}},
            {"pipeline": {"name": "logs@custom", "ignore_missing_pipeline": true}},
        ]}));
        assert_eq!(
            pipeline,
            Pipeline { nested: vec!["logs@custom".into()], ..Pipeline::default() }
        );
    }
}
