//! Reads a bulk body as leniently, and as strictly, as the servers do.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::action::{Action, Op, Update, VersionType};
use super::failure::Failure;
use super::{Flavour, Settings};
use crate::message::{Reply, Request};

pub(super) const BOM: &[u8] = b"\xef\xbb\xbf";

/// How the node reads an uncompressed bulk: its actions, or the reply that refuses it whole.
pub fn read_bulk(request: &Request, flavour: Flavour) -> Result<Vec<Action>, Box<Reply>> {
    bulk(request, &request.body, flavour).map_err(|failure| Box::new(failure.reply()))
}

/// The actions of a bulk whose inflated body is `body`, or the error that refuses it whole.
pub(crate) fn bulk(
    request: &Request,
    body: &Bytes,
    flavour: Flavour,
) -> Result<Vec<Action>, Failure> {
    bulk_under(request, body, &Settings { flavour, ..Settings::default() })
}

pub(super) fn bulk_under(
    request: &Request,
    body: &Bytes,
    settings: &Settings,
) -> Result<Vec<Action>, Failure> {
    if body.is_empty() {
        return Err(Failure::new(400, "parse_exception", "request body is required"));
    }
    if !body.ends_with(b"\n") {
        return Err(Failure::argument("The bulk request must be terminated by a newline [\\n]"));
    }
    let mut defaults = Action {
        index: request.default_index().map(Arc::from),
        routing: request.param("routing"),
        pipeline: request.param("pipeline"),
        require_alias: request.param("require_alias").is_some_and(|value| value != "false"),
        ..Action::default()
    };
    defaults.routing.take_if(|routing| routing.is_empty());
    let mut actions: Vec<Action> = Vec::new();
    let mut ends = memchr::memchr_iter(b'\n', body);
    let (mut start, mut number) = (0, 0);
    let mut previous_line: &[u8] = &[];
    while let Some(end) = ends.next() {
        let (first, line) = (start, &body[start..end]);
        start = end + 1;
        number += 1;
        // Id-less shippers repeat one action line, so most need no second reading.
        let mut action = match actions.last().filter(|last| last.op != Op::Update) {
            Some(last) if line == previous_line => last.clone(),
            _ => match Line::new(line, number, settings).action(&defaults)? {
                Some(action) => action,
                None => continue,
            },
        };
        previous_line = line;
        if action.op != Op::Delete {
            // The servers silently drop a last action that has no source line.
            let Some(end) = ends.next() else { break };
            let carriage_return = usize::from(body[start..end].ends_with(b"\r"));
            action.source = body.slice(start..end - carriage_return);
            start = end + 1;
            number += 1;
        }
        if action.op == Op::Update {
            read_update(&mut action)?;
        }
        action.span = first..start;
        actions.push(action);
    }
    validate(&actions)?;
    Ok(actions)
}

pub(super) fn validate(actions: &[Action]) -> Result<(), Failure> {
    let mut problems = Vec::new();
    if actions.is_empty() {
        problems.push("no requests added".to_owned());
    }
    for action in actions {
        action.validate(&mut problems);
    }
    if problems.is_empty() {
        return Ok(());
    }
    let listed: String = (1..).zip(problems).map(|(n, text)| format!("{n}: {text};")).collect();
    Err(Failure::new(
        400,
        "action_request_validation_exception",
        format!("Validation Failed: {listed}"),
    ))
}

pub(super) fn version_type(name: &str) -> Result<VersionType, Failure> {
    match name {
        "internal" => Ok(VersionType::Internal),
        "external" | "external_gt" => Ok(VersionType::External),
        "external_gte" => Ok(VersionType::ExternalGte),
        _ => Err(Failure::argument(format!("No version type match [{name}]"))),
    }
}

pub(super) fn read_update(action: &mut Action) -> Result<(), Failure> {
    if action.version.is_some() || action.version_type != VersionType::Internal {
        return Err(Failure::argument(
            "Update requests do not support versioning. Please use `if_seq_no` and `if_primary_term` instead",
        ));
    }
    let malformed = |text: String| {
        Failure::new(400, "x_content_parse_exception", format!("[1:2] [UpdateRequest] {text}"))
    };
    let source = action.source.strip_prefix(BOM).unwrap_or(&action.source);
    let fields: Map<String, Value> = serde_json::from_slice(source)
        .map_err(|error| malformed(format!("failed to parse: {error}")))?;
    let mut update = Update { detect_noop: true, ..Update::default() };
    for (name, value) in fields {
        match (name.as_str(), value) {
            ("doc", Value::Object(doc)) => update.doc = Some(doc),
            ("upsert", Value::Object(doc)) => update.upsert = Some(doc),
            ("script", Value::String(text)) => update.script = Some(text),
            ("script", script @ Value::Object(_)) => {
                update.script = Some(script["source"].as_str().unwrap_or_default().to_owned());
            }
            ("doc_as_upsert", Value::Bool(on)) => update.doc_as_upsert = on,
            ("scripted_upsert", Value::Bool(on)) => update.scripted_upsert = on,
            ("detect_noop", Value::Bool(on)) => update.detect_noop = on,
            ("if_seq_no", value) => action.if_seq_no = value.as_i64(),
            ("if_primary_term", value) => action.if_primary_term = value.as_i64(),
            ("_source", _) => {}
            _ => return Err(malformed(format!("unknown field [{name}]"))),
        }
    }
    action.update = Some(Box::new(update));
    Ok(())
}

/// A cursor over one action line.
struct Line<'a> {
    rest: &'a [u8],
    number: usize,
    settings: &'a Settings,
}

impl<'a> Line<'a> {
    fn new(line: &'a [u8], number: usize, settings: &'a Settings) -> Self {
        Self { rest: line.strip_prefix(BOM).unwrap_or(line), number, settings }
    }

    /// `None` for a line with nothing on it but blanks and comments.
    fn action(mut self, defaults: &Action) -> Result<Option<Action>, Failure> {
        if self.peek().is_none() {
            return Ok(None);
        }
        if !self.eat(b'{') {
            return Err(self.unexpected("START_OBJECT"));
        }
        if self.peek() != Some(b'"') {
            return Err(self.unexpected("FIELD_NAME"));
        }
        let name = self.key()?;
        let Some(op) = Op::named(name.as_bytes()) else {
            return Err(self.malformed("one of [create, delete, index, update]", &name));
        };
        if !self.eat(b'{') {
            return Err(self.unexpected("START_OBJECT or END_OBJECT"));
        }
        let mut action = Action { op, ..defaults.clone() };
        let mut seen = Vec::new();
        while !self.eat(b'}') {
            if !seen.is_empty() && !self.eat(b',') {
                return Err(syntax("was expecting comma to separate Object entries"));
            }
            let key = self.key()?;
            if seen.contains(&key) {
                return Err(syntax(format!("Duplicate field '{key}'")));
            }
            self.member(&key, &mut action)?;
            seen.push(key);
        }
        // OpenSearch stops reading here, whatever follows.
        if self.settings.flavour == Flavour::Elasticsearch
            && !(self.eat(b'}') && self.peek().is_none())
        {
            return Err(Failure::new(400, "parse_exception", "could not parse bulk request body"));
        }
        Ok(Some(action))
    }

    fn member(&mut self, key: &str, action: &mut Action) -> Result<(), Failure> {
        let elastic = self.settings.flavour == Flavour::Elasticsearch;
        match self.peek() {
            Some(b'{') if key == "_source" || (elastic && key == "dynamic_templates") => {
                let mut values =
                    serde_json::Deserializer::from_slice(self.rest).into_iter::<IgnoredAny>();
                values.next().transpose().map_err(|error| syntax(error.to_string()))?;
                self.rest = &self.rest[values.byte_offset()..];
                return Ok(());
            }
            Some(b'{' | b'[') => {
                return Err(self.unexpected(&format!("a simple value for field [{key}]")));
            }
            _ => {}
        }
        let Some(value) = self.scalar()? else {
            return Ok(());
        };
        let number = || {
            value
                .parse::<i64>()
                .map_err(|_| Failure::argument(format!("For input string: \"{value}\"")))
        };
        match key {
            "_index" => action.index = Some(Arc::from(&*value)),
            "_id" => action.id = Some(value.into_owned()),
            "routing" => action.routing = Some(value.into_owned()).filter(|text| !text.is_empty()),
            "pipeline" => action.pipeline = Some(value.into_owned()),
            "version" => action.version = Some(number()?),
            "if_seq_no" if number()? < 0 => {
                return Err(Failure::argument(format!(
                    "sequence numbers must be non negative. got [{value}]."
                )));
            }
            "if_seq_no" => action.if_seq_no = Some(number()?),
            "if_primary_term" => action.if_primary_term = Some(number()?),
            "retry_on_conflict" => action.retry_on_conflict = number()?,
            "require_alias" => action.require_alias = value == "true",
            "version_type" => action.version_type = version_type(&value)?,
            "op_type" if action.op == Op::Index && value == "create" => action.op = Op::Create,
            "_type" if self.settings.mapping_types => {
                action.mapping_type = Some(Arc::from(&*value))
            }
            "op_type" | "_source" => {}
            "require_data_stream" | "list_executed_pipelines" if elastic => {}
            _ => {
                let line = self.number;
                return Err(Failure::argument(format!(
                    "Action/metadata line [{line}] contains an unknown parameter [{key}]"
                )));
            }
        }
        Ok(())
    }

    /// The next byte that is neither blank nor in a comment.
    fn peek(&mut self) -> Option<u8> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            match self.rest {
                [b'/', b'/', ..] => self.rest = &[],
                [b'/', b'*', comment @ ..] => match memchr::memmem::find(comment, b"*/") {
                    Some(end) => self.rest = &comment[end + 2..],
                    None => return Some(b'/'),
                },
                _ => return self.rest.first().copied(),
            }
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn key(&mut self) -> Result<Cow<'a, str>, Failure> {
        if self.peek() != Some(b'"') {
            return Err(syntax("was expecting double-quote to start field name"));
        }
        let key = self.string()?;
        if self.eat(b':') {
            Ok(key)
        } else {
            Err(syntax("was expecting a colon to separate field name and value"))
        }
    }

    fn string(&mut self) -> Result<Cow<'a, str>, Failure> {
        let (mut end, mut plain) = (1, true);
        loop {
            match self.rest.get(end) {
                None => return Err(syntax("Unexpected end-of-input in VALUE_STRING")),
                Some(b'"') => break,
                Some(b'\\' | ..b' ') => (end, plain) = (end + 2, false),
                Some(_) => end += 1,
            }
        }
        let (token, rest) = self.rest.split_at(end + 1);
        self.rest = rest;
        if plain {
            str::from_utf8(&token[1..end]).map(Cow::Borrowed).map_err(|_| syntax("Invalid UTF-8"))
        } else {
            serde_json::from_slice(token).map(Cow::Owned).map_err(|error| syntax(error.to_string()))
        }
    }

    /// Numbers and booleans keep their literal text; null is the same as absent.
    fn scalar(&mut self) -> Result<Option<Cow<'a, str>>, Failure> {
        if self.peek() == Some(b'"') {
            return self.string().map(Some);
        }
        let in_token = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let (token, rest) = self.rest.split_at(self.rest.iter().take_while(in_token).count());
        self.rest = rest;
        let text = String::from_utf8_lossy(token);
        if serde_json::from_slice::<IgnoredAny>(token).is_err() {
            return Err(syntax(format!("Unrecognized token '{text}'")));
        }
        Ok(Some(text).filter(|text| text != "null"))
    }

    fn unexpected(&mut self, expected: &str) -> Failure {
        let found = match self.peek() {
            Some(b'{') => "START_OBJECT",
            Some(b'}') => "END_OBJECT",
            Some(b'[') => "START_ARRAY",
            Some(b'"') => "VALUE_STRING",
            _ => match self.scalar() {
                Err(failure) => return failure,
                Ok(None) => "VALUE_NULL",
                Ok(Some(text)) if text == "true" || text == "false" => "VALUE_BOOLEAN",
                Ok(Some(_)) => "VALUE_NUMBER",
            },
        };
        self.malformed(expected, found)
    }

    fn malformed(&self, expected: &str, found: &str) -> Failure {
        let line = self.number;
        Failure::argument(format!(
            "Malformed action/metadata line [{line}], expected {expected} but found [{found}]"
        ))
    }
}

fn syntax(reason: impl Into<String>) -> Failure {
    Failure::new(400, "json_parse_exception", reason)
}
