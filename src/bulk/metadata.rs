//! Reads one action line, and the top level of an update's body.
//!
//! This is stricter than any server. What it does not understand is passed through, so a
//! needless `None` costs a merge, while a wrong `Some` could fail a neighbour's request.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::action::{Effect, Gap, Keyed, Op};

const BOM: &[u8] = b"\xEF\xBB\xBF";
const MAX_ID_BYTES: usize = 512;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    #[serde(borrow, rename = "_index")]
    index: Option<Text<'a>>,
    #[serde(default, rename = "_id", deserialize_with = "even_if_null")]
    id: Option<&'a RawValue>,
    routing: Option<&'a RawValue>,
    pipeline: Option<Text<'a>>,
    op_type: Option<Text<'a>>,
    version: Option<&'a RawValue>,
    version_type: Option<Text<'a>>,
    if_seq_no: Option<&'a RawValue>,
    if_primary_term: Option<&'a RawValue>,
    retry_on_conflict: Option<&'a RawValue>,
    #[serde(rename = "require_alias")]
    _require_alias: Option<bool>,
    #[serde(rename = "_source")]
    source: Option<IgnoredAny>,
    #[serde(rename = "_type")]
    mapping_type: Option<Text<'a>>,
    dynamic_templates: Option<IgnoredAny>,
    require_data_stream: Option<bool>,
    list_executed_pipelines: Option<bool>,
}

/// Serde borrows a `Cow` only when it is a field's whole type.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn even_if_null<'de, D: Deserializer<'de>>(json: D) -> Result<Option<&'de RawValue>, D::Error> {
    <&RawValue>::deserialize(json).map(Some)
}

pub(super) enum LineId<'a> {
    Given(Cow<'a, str>),
    Absent { at: usize, gap: Gap },
}

pub(super) struct ActionLine<'a> {
    pub op: Op,
    pub index: Option<Cow<'a, str>>,
    pub id: LineId<'a>,
    pub routing: Option<Cow<'a, str>>,
    pub pipeline: Option<Cow<'a, str>>,
    pub is_versioned: bool,
    pub returns_source: bool,
    pub has_dialect_key: bool,
}

pub(super) fn read_action_line(line: &[u8]) -> Option<ActionLine<'_>> {
    let json = str::from_utf8(line.strip_prefix(BOM).unwrap_or(line)).ok()?;
    let (mut op, fields) = serde_json::from_str::<Keyed<Fields>>(json).ok()?.into_parts();
    if op == Op::Index && fields.op_type.as_ref().is_some_and(|op| op.0 == "create") {
        op = Op::Create;
    }
    let id = read_id(line, fields.id)?;
    let is_versioned = read_versioning(op, &fields)?;
    let id_is_valid = match &id {
        LineId::Given(id) => !id.is_empty() && id.len() <= MAX_ID_BYTES,
        LineId::Absent { .. } => matches!(op, Op::Index | Op::Create) && !is_versioned,
    };
    if !id_is_valid || fields.pipeline.as_ref().is_some_and(|name| name.0.is_empty()) {
        return None;
    }
    Some(ActionLine {
        op,
        id,
        routing: optional(fields.routing, scalar)?,
        is_versioned,
        returns_source: fields.source.is_some(),
        has_dialect_key: fields.mapping_type.is_some()
            || fields.dynamic_templates.is_some()
            || fields.require_data_stream.is_some()
            || fields.list_executed_pipelines.is_some(),
        index: fields.index.map(|name| name.0),
        pipeline: fields.pipeline.map(|name| name.0),
    })
}

fn read_id<'a>(line: &'a [u8], id: Option<&'a RawValue>) -> Option<LineId<'a>> {
    // Serde also takes an array for a struct; the servers do not.
    let after_colon = memchr::memchr(b':', line)? + 1;
    let keys = line[after_colon..].trim_ascii_start().strip_prefix(b"{")?;
    let (place, gap) = match id {
        Some(id) if id.get() == "null" => (id.get().as_bytes(), Gap::Null),
        Some(id) => return scalar(id).map(LineId::Given),
        None if keys.trim_ascii_start().starts_with(b"}") => (keys, Gap::EmptyObject),
        None => (keys, Gap::BeforeOtherKeys),
    };
    Some(LineId::Absent { at: place.as_ptr() as usize - line.as_ptr() as usize, gap })
}

/// Whether the action is versioned, or `None` for a combination that fails the whole request.
fn read_versioning(op: Op, fields: &Fields) -> Option<bool> {
    let version = optional(fields.version, count)?;
    let seq_no = optional(fields.if_seq_no, count)?;
    let primary_term = optional(fields.if_primary_term, count)?;
    let retries = i32::try_from(optional(fields.retry_on_conflict, count)?.unwrap_or(0)).ok()?;
    let is_external = match fields.version_type.as_ref().map(|name| &*name.0) {
        None | Some("internal") => false,
        Some("external" | "external_gt" | "external_gte") => true,
        Some(_) => return None,
    };
    match (op, version, is_external, seq_no, primary_term) {
        (_, None, false, None, None) => Some(false),
        (Op::Index | Op::Delete, Some(_), true, None, None)
        | (Op::Index | Op::Delete, None, false, Some(_), Some(1..)) => Some(true),
        (Op::Update, None, false, Some(_), Some(1..)) if retries == 0 => Some(true),
        _ => None,
    }
}

/// Reads a value that may be absent. The outer `None` means that it is there and unreadable.
fn optional<'a, T>(
    value: Option<&'a RawValue>,
    read: fn(&'a RawValue) -> Option<T>,
) -> Option<Option<T>> {
    value.map_or(Some(None), |value| read(value).map(Some))
}

/// The servers keep the literal text of a number or boolean where they expect a string.
fn scalar(value: &RawValue) -> Option<Cow<'_, str>> {
    let text = value.get();
    match text.as_bytes().first()? {
        b'{' | b'[' => None,
        b'"' if text.contains('\\') => serde_json::from_str(text).ok().map(Cow::Owned),
        b'"' => Some(Cow::Borrowed(&text[1..text.len() - 1])),
        _ => Some(Cow::Borrowed(text)),
    }
}

fn count(value: &RawValue) -> Option<i64> {
    scalar(value)?.parse().ok().filter(|count| *count >= 0)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UpdateFields<'a> {
    #[serde(borrow)]
    doc: Option<&'a RawValue>,
    upsert: Option<&'a RawValue>,
    script: Option<IgnoredAny>,
    doc_as_upsert: Option<bool>,
    #[serde(rename = "detect_noop")]
    _detect_noop: Option<bool>,
    #[serde(rename = "scripted_upsert")]
    _scripted_upsert: Option<bool>,
    #[serde(rename = "_source")]
    source: Option<IgnoredAny>,
}

pub(super) struct UpdateBody {
    pub effect: Effect,
    pub returns_source: bool,
}

pub(super) fn read_update_body(line: &[u8], is_versioned: bool) -> Option<UpdateBody> {
    let json = line.strip_prefix(BOM).unwrap_or(line);
    let fields: UpdateFields = serde_json::from_slice(json).ok()?;
    let is_object = |value: Option<&RawValue>| value.is_none_or(|v| v.get().starts_with('{'));
    let upserts = fields.upsert.is_some() || fields.doc_as_upsert == Some(true);
    let is_valid = json.trim_ascii_start().starts_with(b"{")
        && fields.doc.is_some() != fields.script.is_some()
        && is_object(fields.doc)
        && is_object(fields.upsert)
        && !(is_versioned && upserts);
    let effect = if is_versioned {
        Effect::Versioned
    } else if fields.doc.is_some() && fields.upsert.is_none() {
        Effect::Merges
    } else {
        Effect::Depends
    };
    is_valid.then_some(UpdateBody { effect, returns_source: fields.source.is_some() })
}

/// The routing that the action at the start of `bytes` asks for.
pub fn routing_of(bytes: &[u8]) -> Option<Cow<'_, str>> {
    read_action_line(&bytes[..memchr::memchr(b'\n', bytes)?])?.routing
}

/// The exact id and routing of an action, for decisions that a hash must not make.
#[derive(Debug, Eq, PartialEq)]
pub struct Document<'a> {
    pub id: Cow<'a, str>,
    pub routing: Option<Cow<'a, str>>,
}

impl<'a> Document<'a> {
    /// Reads the action at the start of `bytes`. `None` if it has no id.
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        let line = read_action_line(&bytes[..memchr::memchr(b'\n', bytes)?])?;
        match line.id {
            LineId::Given(id) => Some(Self { id, routing: line.routing }),
            LineId::Absent { .. } => None,
        }
    }
}
