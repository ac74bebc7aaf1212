//! What one action does to a shard.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::action::{Action, Op, Update, VersionType};
use super::failure::Failure;
use super::index::{Entry, Index, Shard};
use super::parse::BOM;
use super::{Flavour, Keep, MAPPING_ERROR_MARK, Settings};

/// The one script that the node can run.
pub const COUNTER_SCRIPT: &str = "ctx._source.n += 1";

static MARK: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(MAPPING_ERROR_MARK));

#[derive(Clone, Copy)]
pub(super) struct Written {
    pub result: &'static str,
    pub version: i64,
    pub seq_no: i64,
}

impl Written {
    pub fn status(self) -> u16 {
        match self.result {
            "created" => 201,
            "not_found" => 404,
            _ => 200,
        }
    }
}

/// Runs an action, which has its id by now, on its shard.
pub(super) fn apply(
    index: &mut Index,
    shard: u32,
    action: &Action,
    settings: &Settings,
) -> Result<Written, Failure> {
    let store = &mut index.shards[shard as usize];
    let outcome = match settings.keep {
        Keep::Documents => write(store, action, settings.flavour),
        Keep::Counts => Ok(count(store, action)),
    };
    outcome.map_err(|failure| match failure.status {
        404 | 409 => failure
            .with("index", &*index.name)
            .with("shard", shard.to_string())
            .with("index_uuid", &*index.uuid),
        _ => failure,
    })
}

fn count(shard: &mut Shard, action: &Action) -> Written {
    let created = action.op != Op::Delete;
    shard.live += u64::from(created);
    shard.deletes += i64::from(!created);
    shard.next_seq_no += 1;
    Written {
        result: if created { "created" } else { "not_found" },
        version: 1,
        seq_no: shard.next_seq_no - 1,
    }
}

fn write(shard: &mut Shard, action: &Action, flavour: Flavour) -> Result<Written, Failure> {
    let id = action.id.as_deref().unwrap_or_default();
    let entry = shard.entries.get(id);
    let stored = entry.and_then(|entry| entry.source.as_ref());
    let source = match (&action.update, action.op) {
        (Some(update), _) => Some(updated(id, update, stored)?),
        (None, Op::Delete) => None,
        // A copy, so that a document does not keep its whole request alive.
        (None, _) => Some(Bytes::copy_from_slice(&action.source)),
    };
    if let Some(source) = &source {
        check_source(source, flavour)?;
    }
    let version = next_version(action, entry).map_err(|text| {
        Failure::new(
            409,
            "version_conflict_engine_exception",
            format!("[{id}]: version conflict, {text}"),
        )
    })?;
    let detects_noop = action.update.as_ref().is_some_and(|update| update.detect_noop);
    if let Some(entry) = entry.filter(|entry| detects_noop && entry.source == source) {
        return Ok(Written { result: "noop", version: entry.version, seq_no: entry.seq_no });
    }
    let result = match (stored.is_some(), source.is_some()) {
        (false, true) => "created",
        (true, true) => "updated",
        (true, false) => "deleted",
        (false, false) => "not_found",
    };
    shard.live = shard.live + u64::from(source.is_some()) - u64::from(stored.is_some());
    shard.deletes += i64::from(source.is_none());
    let seq_no = shard.next_seq_no;
    shard.next_seq_no += 1;
    shard
        .entries
        .insert(id.to_owned(), Entry { source, version, seq_no, routing: action.routing.clone() });
    Ok(Written { result, version, seq_no })
}

/// The version that the write gets, or why it conflicts.
fn next_version(action: &Action, entry: Option<&Entry>) -> Result<i64, String> {
    let live = entry.filter(|entry| entry.source.is_some());
    if let (Op::Create, Some(live)) = (action.op, live) {
        return Err(format!("document already exists (current version [{}])", live.version));
    }
    if let (Some(seq_no), Some(term)) = (action.if_seq_no, action.if_primary_term) {
        let required = format!("required seqNo [{seq_no}], primary term [{term}]");
        match live.map(|live| live.seq_no) {
            None => return Err(format!("{required}. but no document was found")),
            Some(current) if (current, 1) != (seq_no, term) => {
                return Err(format!(
                    "{required}. current document has seqNo [{current}] and primary term [1]"
                ));
            }
            Some(_) => {}
        }
    }
    match (action.version, entry.map(|entry| entry.version)) {
        (None, current) => Ok(current.unwrap_or(0).saturating_add(1)),
        (Some(given), Some(current))
            if action.version_type == VersionType::External && current >= given =>
        {
            Err(format!(
                "current version [{current}] is higher or equal to the one provided [{given}]"
            ))
        }
        (Some(given), Some(current)) if current > given => {
            Err(format!("current version [{current}] is higher than the one provided [{given}]"))
        }
        (Some(given), _) => Ok(given),
    }
}

fn check_source(source: &[u8], flavour: Flavour) -> Result<(), Failure> {
    let source = source.strip_prefix(BOM).unwrap_or(source).trim_ascii();
    if source.is_empty() {
        return Err(Failure::mapping(flavour, "failed to parse, document is empty"));
    }
    let unparsable = |reason: String| {
        Failure::mapping(flavour, "failed to parse").caused_by(Failure::new(
            400,
            "json_parse_exception",
            reason,
        ))
    };
    let text = str::from_utf8(source).map_err(|_| unparsable("Invalid UTF-8 start byte".into()))?;
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| unparsable(error.to_string()))?;
    if !text.starts_with('{') {
        return Err(unparsable("Malformed content, must start with an object".into()));
    }
    if MARK.find(source).is_some() {
        let reason = format!("failed to parse field [{MAPPING_ERROR_MARK}] of type [long]");
        return Err(
            Failure::mapping(flavour, reason).caused_by(Failure::argument("For input string"))
        );
    }
    Ok(())
}

/// The source after an update: the stored bytes themselves if nothing changes.
fn updated(id: &str, update: &Update, stored: Option<&Bytes>) -> Result<Bytes, Failure> {
    let before: Map<String, Value> = match stored {
        Some(source) => {
            serde_json::from_slice(source).map_err(|error| Failure::argument(error.to_string()))?
        }
        None => {
            let upsert = if update.doc_as_upsert { &update.doc } else { &update.upsert };
            let missing = || {
                Failure::new(404, "document_missing_exception", format!("[{id}]: document missing"))
            };
            upsert.clone().ok_or_else(missing)?
        }
    };
    let mut after = before.clone();
    match (&update.script, &update.doc) {
        (Some(script), _) if stored.is_some() || update.scripted_upsert => run(script, &mut after)?,
        (None, Some(doc)) if stored.is_some() => merge(&mut after, doc),
        _ => {}
    }
    match stored {
        Some(source) if after == before => Ok(source.clone()),
        _ => Ok(Value::Object(after).to_string().into()),
    }
}

fn run(script: &str, source: &mut Map<String, Value>) -> Result<(), Failure> {
    let failed = |stage| {
        Failure::argument("failed to execute script").caused_by(
            Failure::new(400, "script_exception", stage)
                .with("script", script)
                .with("lang", "painless"),
        )
    };
    if script.trim_end_matches(';').replace(' ', "") != COUNTER_SCRIPT.replace(' ', "") {
        return Err(failed("compile error"));
    }
    let n = source.get("n").and_then(Value::as_i64).ok_or_else(|| failed("runtime error"))?;
    source.insert("n".into(), n.wrapping_add(1).into());
    Ok(())
}

/// Objects merge member by member; anything else is replaced.
pub(super) fn merge(into: &mut Map<String, Value>, from: &Map<String, Value>) {
    for (name, value) in from {
        match (into.get_mut(name), value) {
            (Some(Value::Object(inner)), Value::Object(value)) => merge(inner, value),
            _ => drop(into.insert(name.clone(), value.clone())),
        }
    }
}
