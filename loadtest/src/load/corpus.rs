//! The user's own documents, from a file of JSON objects or a saved bulk request.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde_json::value::RawValue;

use super::documents::Documents;
use crate::Error;

/// What is read of a longer file. Its documents then repeat.
const MAX_BYTES: usize = 256 << 20;
/// What an action line may hold, beside keys that start with an underscore.
const METADATA: [&str; 12] = [
    "routing",
    "pipeline",
    "version",
    "version_type",
    "if_seq_no",
    "if_primary_term",
    "retry_on_conflict",
    "op_type",
    "require_alias",
    "require_data_stream",
    "dynamic_templates",
    "list_executed_pipelines",
];

type Object<'a> = std::collections::BTreeMap<String, &'a RawValue>;

/// Only sources are kept. Indices, ids and pipelines that the file names are never used.
#[derive(Debug)]
pub struct Corpus {
    pub(super) documents: Documents,
    /// Updates and deletes.
    skipped: usize,
    is_cut: bool,
}

/// What the next value of a file is.
#[derive(Clone, Copy, PartialEq)]
enum Due {
    /// The first value tells which kind of file this is.
    Either,
    PlainDocument,
    Action,
    Source,
    UpdateBody,
}

impl Corpus {
    /// Takes UTF-8, or UTF-16 with a byte order mark, and inflates a file named `*.gz`.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let read = || {
            let mut file: Box<dyn Read> = Box::new(File::open(path)?);
            if path.extension().is_some_and(|extension| extension == "gz") {
                file = Box::new(MultiGzDecoder::new(file));
            }
            let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file);
            let mut bytes = Vec::new();
            text.take(MAX_BYTES as u64).read_to_end(&mut bytes).map(|_| bytes)
        };
        let parsed =
            read().map_err(|error| error.to_string()).and_then(|bytes| Self::parse(&bytes));
        parsed.map_err(|fault| Error::Setting(format!("{}: {fault}", path.display())))
    }

    fn parse(mut bytes: &[u8]) -> Result<Self, String> {
        let is_cut = bytes.len() == MAX_BYTES;
        if is_cut {
            bytes = &bytes[..memchr::memrchr(b'\n', bytes).unwrap_or_default()];
        }
        let at = |offset: usize, fault: &str| {
            format!("line {}: {fault}", 1 + memchr::memchr_iter(b'\n', &bytes[..offset]).count())
        };
        let text = str::from_utf8(bytes)
            .map_err(|error| at(error.valid_up_to(), "not UTF-8; save the file as UTF-8"))?;

        let (mut sources, mut skipped) = (Vec::new(), 0);
        let (mut due, mut rest, mut start) = (Due::Either, text, 0);
        loop {
            // Files that were joined have a byte order mark in the middle.
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            if rest.is_empty() {
                break;
            }
            start = text.len() - rest.len();
            let (value, object) = match first_object(rest) {
                Ok(first) => first,
                Err(error) if is_cut && error.is_eof() => break,
                Err(error) => return Err(at(start, &explain(rest, &error))),
            };
            rest = &rest[value.len()..];
            let op = action(&object);
            skipped += usize::from(matches!(op, Some("update" | "delete")));
            due = advance(due, op).map_err(|fault| at(start, fault))?;
            if op.is_none() && due != Due::UpdateBody {
                let found = sources_in(value, &object).map_err(|fault| at(start, fault))?;
                sources.extend(found.iter().map(|source| source.replace(['\r', '\n'], " ")));
            }
            if op.is_none() && due != Due::PlainDocument {
                due = Due::Action;
            }
        }
        if matches!(due, Due::Source | Due::UpdateBody) && !is_cut {
            return Err(at(start, "this action has no document after it"));
        }
        if sources.is_empty() {
            return Err("no document to index in it".into());
        }
        Ok(Self { documents: sources.into_iter().collect(), skipped, is_cut })
    }

    /// One line on what was read.
    pub fn summary(&self) -> String {
        let (count, size) = (self.documents.len(), self.documents.mean_size());
        let mut summary = format!("{count} documents of {size} bytes on average");
        if self.is_cut {
            summary += &format!(", from the first {} MiB", MAX_BYTES >> 20);
        }
        if self.skipped > 0 {
            summary += &format!("; {} updates and deletes left out", self.skipped);
        }
        summary
    }
}

/// The value itself, unless it is a saved search reply or one of its hits.
fn sources_in<'a>(value: &'a str, object: &Object<'a>) -> Result<Vec<&'a str>, &'static str> {
    let source = |hit: &Object<'a>| hit.get("_source").map(|source| source.get());
    let hits = || {
        let outer: Object = serde_json::from_str(object.get("hits")?.get()).ok()?;
        serde_json::from_str::<Vec<Object>>(outer.get("hits")?.get()).ok()
    };
    match hits() {
        Some(hits) => {
            hits.iter().map(|hit| source(hit).ok_or("a search hit without `_source`")).collect()
        }
        None => Ok(vec![source(object).unwrap_or(value)]),
    }
}

/// After an action, what must follow it. After any other value, what that value was.
fn advance(due: Due, op: Option<&str>) -> Result<Due, &'static str> {
    match (due, op) {
        (Due::Either | Due::Action, Some("delete")) => Ok(Due::Action),
        (Due::Either | Due::Action, Some("update")) => Ok(Due::UpdateBody),
        (Due::Either | Due::Action, Some(_)) => Ok(Due::Source),
        (Due::Either, None) => Ok(Due::PlainDocument),
        (Due::Action, None) => {
            Err(r#"expected an action such as {"index":{}}, as the file began with one"#)
        }
        (Due::PlainDocument, Some(_)) => Err("an action, in a file that began without one"),
        (_, Some(_)) => Err("an action, where the one before it needs its document"),
        (due, None) => Ok(due),
    }
}

/// The object that `text` starts with, and its text.
fn first_object(text: &str) -> serde_json::Result<(&str, Object<'_>)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Object>();
    let object = values.next().transpose()?.unwrap_or_default();
    Ok((&text[..values.byte_offset()], object))
}

fn explain(text: &str, error: &serde_json::Error) -> String {
    if text.starts_with('[') {
        return "an array; give one object a line, as `jq -c '.[]'` makes".into();
    }
    // The parser counts lines from the start of this value.
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    format!("not a JSON object: {message}")
}

fn action<'a>(object: &'a Object) -> Option<&'a str> {
    let (op, metadata) = object.first_key_value().filter(|_| object.len() == 1)?;
    let metadata: Object = serde_json::from_str(metadata.get()).ok()?;
    let is_metadata = |key: &String| key.starts_with('_') || METADATA.contains(&key.as_str());
    let is_op = matches!(op.as_str(), "index" | "create" | "update" | "delete");
    (is_op && metadata.keys().all(is_metadata)).then_some(op)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_documents() {
        let files = [
            "{\"n\":1}\n{ \"é\":\"日本\" }\n",
            "\u{feff}{\"n\":1} \r\n\r\n\u{feff}\t{ \"é\":\"日本\" }",
            "{\"n\":1}\r{\n\"é\":\"日本\"\n}\r",
            "{\"index\":{\"_index\":\"theirs\"}}\r\n\r\n{\"n\":1}\r\n{\"delete\":{\"_id\":1}}\n\
             {\"update\":{\"_id\":1}}\n{\"doc\":{}}\n{ \"create\" : { } }\n{ \"é\":\"日本\" }\n",
            "{\"_id\":\"a\",\"_source\":{\"n\":1}}\n{\"_source\":{ \"é\":\"日本\" }}\n",
            r#"{"took":1,"hits":{"hits":[{"_source":{"n":1}},{"_source":{ "é":"日本" }}]}}"#,
        ];
        for file in files {
            let documents = Corpus::parse(file.as_bytes()).unwrap().documents;
            let sources: Vec<_> = (0..documents.len()).map(|n| documents.source(n)).collect();
            assert_eq!(sources, [r#"{"n":1}"#, r#"{ "é":"日本" }"#].map(str::as_bytes), "{file}");
        }
    }

    #[test]
    fn a_field_called_index_does_not_make_an_action() {
        let corpus = Corpus::parse(b"{\"index\":{\"name\":\"DAX\"}}\n{\"index\":1}\n").unwrap();
        assert_eq!(corpus.documents.len(), 2);
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        let files: [(&[u8], &str); 9] = [
            (b"{}\r\n\r\n{\"n\":1\r\n{}\r\n", "line 3: not a JSON object"),
            (b"{}\nn,m\n", "line 2: not a JSON object"),
            (b"{}\n{\"n\":\"caf\xe9\"}\n", "line 2: not UTF-8"),
            (b"[{},{}]", "line 1: an array"),
            (b"{}\n{\"index\":{}}\n{}\n", "line 2: an action, in a file"),
            (b"{\"index\":{}}\n{}\n{}\n", "line 3: expected an action"),
            (b"{\"index\":{}}\n{\"index\":{}}\n{}\n", "line 2: an action, where"),
            (b"{\"index\":{}}\n{}\n{\"index\":{}}\n\n", "line 3: this action has no document"),
            (b"\n", "no document"),
        ];
        for (file, expected) in files {
            let fault = Corpus::parse(file).unwrap_err();
            assert!(fault.starts_with(expected), "{fault}");
        }
    }
}
