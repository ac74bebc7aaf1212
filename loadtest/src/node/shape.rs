//! What a request's query and headers do to its reply.

use std::fmt;

use http::HeaderValue;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::json;
use serde_json::value::RawValue;
use wildmatch::WildMatch;

use super::Flavour;
use super::failure::{Failure, quoted};
use super::single::Single;
use crate::message::{Reply, Request};

const BULK_PARAMETERS: &[&str] = &[
    "index",
    "routing",
    "pipeline",
    "require_alias",
    "_source",
    "_source_includes",
    "_source_excludes",
    "refresh",
    "timeout",
    "wait_for_active_shards",
    "filter_path",
    "pretty",
    "human",
    "error_trace",
    "format",
];
const ELASTIC_BULK_PARAMETERS: &[&str] =
    &["require_data_stream", "list_executed_pipelines", "include_source_on_error"];

/// The refusal that a bulk or a single-document write earns by its content type or parameters.
pub(super) fn check_head(
    request: &Request,
    single: Option<&Single>,
    flavour: Flavour,
) -> Option<Reply> {
    let elastic = flavour == Flavour::Elasticsearch;
    let content_type = request.header("content-type").unwrap_or_default();
    let subtype =
        content_type.split(';').next().unwrap_or_default().trim().strip_prefix("application/");
    let vendor = if elastic { "vnd.elasticsearch+" } else { "vnd.opensearch+" };
    let is_json =
        matches!(subtype.map(|name| name.trim_start_matches(vendor)), Some("json" | "x-ndjson"));
    if !is_json && (single.is_none() || !request.body.is_empty()) {
        let error = format!("Content-Type header [{content_type}] is not supported");
        return Some(Reply::new(406, json!({"error": error, "status": 406}).to_string()));
    }
    let known = |name: &str| match single {
        Some(single) => single.knows_parameter(name),
        None => {
            BULK_PARAMETERS.contains(&name) || (elastic && ELASTIC_BULK_PARAMETERS.contains(&name))
        }
    };
    let (name, _) =
        form_urlencoded::parse(request.query().as_bytes()).find(|(name, _)| !known(name))?;
    Some(
        Failure::argument(format!(
            "request [{}] contains unrecognized parameter: [{name}]",
            request.path()
        ))
        .reply(),
    )
}

#[derive(Clone)]
pub(crate) struct Shape {
    flavour: Flavour,
    filter_path: Option<String>,
    pretty: bool,
    opaque_id: Option<HeaderValue>,
}

impl Shape {
    pub fn of(request: &Request, flavour: Flavour) -> Self {
        Self {
            flavour,
            filter_path: request.param("filter_path").filter(|paths| !paths.is_empty()),
            pretty: request.param("pretty").is_some_and(|value| value != "false"),
            opaque_id: request.headers.get("x-opaque-id").cloned(),
        }
    }

    pub fn apply(&self, mut reply: Reply) -> Reply {
        let (name, value) = match self.flavour {
            Flavour::Elasticsearch => ("x-elastic-product", "Elasticsearch"),
            Flavour::OpenSearch => ("x-opensearch-version", "OpenSearch/3.5.0 (opensearch)"),
        };
        reply.headers.insert(name, HeaderValue::from_static(value));
        if let Some(id) = &self.opaque_id {
            reply.headers.insert("x-opaque-id", id.clone());
        }
        self.apply_to_body(reply)
    }

    pub fn apply_to_body(&self, mut reply: Reply) -> Reply {
        // The 404 of a missing document is an ordinary reply, and is filtered like one.
        let is_error = reply.status >= 400 && !reply.body.starts_with(br#"{"_index":"#);
        if let Some(paths) = self.filter_path.as_ref().filter(|_| !is_error) {
            reply.body = filter_path(&String::from_utf8_lossy(&reply.body), paths).into();
        }
        if self.pretty && reply.body.starts_with(b"{") {
            reply.body = pretty(&reply.body).into();
        }
        reply
    }
}

/// The members of an object in their order, which `serde_json::Map` would lose.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Include,
    Exclude,
}

fn filter_path(json: &str, list: &str) -> String {
    let mut json = json.to_owned();
    for mode in [Mode::Exclude, Mode::Include] {
        let paths: Vec<Vec<&str>> = list
            .split(',')
            .filter(|path| path.starts_with('-') == (mode == Mode::Exclude))
            .map(|path| path.trim_start_matches('-').split('.').collect())
            .collect();
        if !paths.is_empty() {
            let paths: Vec<_> = paths.iter().map(Vec::as_slice).collect();
            json = filter(&json, &paths, mode).unwrap_or_else(|| "{}".to_owned());
        }
    }
    json
}

/// What is left of a value, given the rest of each path that leads into it.
fn filter(json: &str, paths: &[&[&str]], mode: Mode) -> Option<String> {
    if paths.iter().any(|path| matches!(path, [] | ["**"])) {
        return (mode == Mode::Include).then(|| json.to_owned());
    }
    let (open, kept, close): (_, Vec<_>, _) = match json.as_bytes().first() {
        Some(b'[') if !paths.is_empty() => {
            let entries: Vec<&RawValue> = serde_json::from_str(json).ok()?;
            (
                '[',
                entries.iter().filter_map(|entry| filter(entry.get(), paths, mode)).collect(),
                ']',
            )
        }
        Some(b'{') if !paths.is_empty() => {
            let Members(members) = serde_json::from_str(json).ok()?;
            let member = |(name, value): &(String, &RawValue)| {
                let mut rest = Vec::new();
                paths.iter().for_each(|path| step(path, name, &mut rest));
                Some(format!("{}:{}", quoted(name), filter(value.get(), &rest, mode)?))
            };
            ('{', members.iter().filter_map(member).collect(), '}')
        }
        _ => return (mode == Mode::Exclude).then(|| json.to_owned()),
    };
    (!kept.is_empty()).then(|| format!("{open}{}{close}", kept.join(",")))
}

fn step<'a>(path: &'a [&'a str], name: &str, out: &mut Vec<&'a [&'a str]>) {
    match path {
        ["**", rest @ ..] => {
            out.push(path);
            step(rest, name, out);
        }
        [first, rest @ ..]
            if *first == name || (first.contains('*') && WildMatch::new(first).matches(name)) =>
        {
            out.push(rest);
        }
        _ => {}
    }
}

/// Two spaces a level, `" : "` and a final newline, as the servers print it.
fn pretty(json: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(json.len() * 2);
    let mut open = Vec::new();
    let (mut in_string, mut escaped) = (false, false);
    let new_line = |out: &mut Vec<u8>, depth: usize| {
        out.push(b'\n');
        out.resize(out.len() + 2 * depth, b' ');
    };
    for (at, &byte) in json.iter().enumerate() {
        if in_string {
            in_string = escaped || byte != b'"';
            escaped = !escaped && byte == b'\\';
            out.push(byte);
            continue;
        }
        match byte {
            b'{' | b'[' => {
                out.push(byte);
                open.push(matches!(json.get(at + 1), Some(b'}' | b']')));
                if open.last() == Some(&false) {
                    new_line(&mut out, open.len());
                }
            }
            b'}' | b']' => {
                match open.pop() {
                    Some(true) => out.push(b' '),
                    _ => new_line(&mut out, open.len()),
                }
                out.push(byte);
            }
            b',' => {
                out.push(byte);
                new_line(&mut out, open.len());
            }
            b':' => out.extend_from_slice(b" : "),
            _ => {
                in_string = byte == b'"';
                out.push(byte);
            }
        }
    }
    out.push(b'\n');
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_keep_order_and_drop_emptied_entries() {
        let json = r#"{"took":1,"errors":true,"items":[{"index":{"status":201}},{"create":{"status":409,"error":{"type":"x"}}}]}"#;
        for (paths, expected) in [
            ("errors,took", r#"{"took":1,"errors":true}"#),
            ("items.*.error", r#"{"items":[{"create":{"error":{"type":"x"}}}]}"#),
            ("**.type", r#"{"items":[{"create":{"error":{"type":"x"}}}]}"#),
            ("-items,-t*", r#"{"errors":true}"#),
            ("nothing", "{}"),
        ] {
            assert_eq!(filter_path(json, paths), expected, "{paths}");
        }
    }

    #[test]
    fn pretty_leaves_strings_alone() {
        let out = pretty(br#"{"a":"x\",{","b":[]}"#);
        assert_eq!(String::from_utf8_lossy(&out), "{\n  \"a\" : \"x\\\",{\",\n  \"b\" : [ ]\n}\n");
    }
}
