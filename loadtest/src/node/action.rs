//! One action of a bulk, and the checks that fail the whole request.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Op {
    #[default]
    Index,
    Create,
    Update,
    Delete,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Self::Index => "index",
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }

    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        [Self::Index, Self::Create, Self::Update, Self::Delete]
            .into_iter()
            .find(|op| op.name().as_bytes() == name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VersionType {
    #[default]
    Internal,
    External,
    ExternalGte,
}

/// An action as the node understood it, with the URL's defaults filled in.
#[derive(Clone, Debug, Default)]
pub struct Action {
    pub op: Op,
    pub index: Option<Arc<str>>,
    pub id: Option<String>,
    pub routing: Option<String>,
    pub pipeline: Option<String>,
    pub version: Option<i64>,
    pub version_type: VersionType,
    pub if_seq_no: Option<i64>,
    pub if_primary_term: Option<i64>,
    pub retry_on_conflict: i64,
    pub require_alias: bool,
    /// The line after the action line, without its line ending; empty for a delete.
    pub source: Bytes,
    /// Where both lines lie in the inflated body.
    pub span: Range<usize>,
    pub(crate) mapping_type: Option<Arc<str>>,
    pub(crate) update: Option<Box<Update>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Update {
    pub doc: Option<Map<String, Value>>,
    pub upsert: Option<Map<String, Value>>,
    pub script: Option<String>,
    pub doc_as_upsert: bool,
    pub scripted_upsert: bool,
    pub detect_noop: bool,
}

impl Action {
    /// Adds the server's texts for everything that is wrong with this action.
    pub(crate) fn validate(&self, problems: &mut Vec<String>) {
        let mut check = |wrong: bool, text: &str| {
            if wrong {
                problems.push(text.to_owned());
            }
        };
        let id = self.id.as_deref().unwrap_or_default();
        let external = self.version_type != VersionType::Internal;
        let versioned = self.version.is_some();
        let compares = self.if_seq_no.is_some();
        check(self.index.is_none(), "index is missing");
        check(matches!(self.op, Op::Update | Op::Delete) && id.is_empty(), "id is missing");
        check(self.pipeline.as_deref() == Some(""), "pipeline cannot be an empty string");
        if self.op == Op::Create {
            check(
                external,
                "create operations only support internal versioning. use index instead",
            );
            check(
                versioned && !external,
                "create operations do not support explicit versions. use index instead",
            );
            check(compares, "create operations do not support compare and set. use index instead");
        } else {
            check(
                versioned && !external,
                "internal versioning can not be used for optimistic concurrency control. \
                 Please use `if_seq_no` and `if_primary_term` instead",
            );
            check(external && !versioned, "illegal version value [-3] for version type [EXTERNAL]");
            check(
                self.op == Op::Index && self.id.is_none() && (versioned || external),
                "an id must be provided if version type or value are set",
            );
        }
        check(
            compares && self.if_primary_term.is_none(),
            "ifSeqNo is set, but primary term is [0]",
        );
        if let Some(update) = &self.update {
            let (doc, script) = (update.doc.is_some(), update.script.is_some());
            check(!doc && !script, "script or doc is missing");
            check(doc && script, "can't provide both script and doc");
            check(
                compares && self.retry_on_conflict > 0,
                "compare and write operations can not be retried",
            );
            check(
                compares && (update.doc_as_upsert || update.upsert.is_some()),
                "compare and write operations can not be used with upsert",
            );
        }
        if let (None, Some(term)) = (self.if_seq_no, self.if_primary_term) {
            problems.push(format!("ifSeqNo is unassigned, but primary term is [{term}]"));
        }
        if id.len() > 512 && self.op != Op::Delete {
            let length = id.len();
            problems.push(format!(
                "id [{id}] is too long, must be no longer than 512 bytes but was: {length}"
            ));
        }
    }
}
