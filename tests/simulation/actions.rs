//! What clients write. Every action bears a tag, by which it is known on the wire and in the node.

use std::sync::LazyLock;

use bulkweir_loadtest::node::{
    self, COUNTER_SCRIPT, MAPPING_ERROR_MARK, PIPELINE_DROP_MARK, PIPELINE_FAIL_MARK,
};
use fastrand::Rng;
use memchr::memmem::Finder;

use crate::cluster;
use crate::seeds::{one_in, pick};

/// An id-less action keeps its tag when it is sent again, and shares it with its twins, because
/// their bytes must be the same. Any other action gets a new tag for each send.
pub type Tag = u32;

/// The size limits of a run lie below this, and above every other action.
pub const OVERSIZED_BYTES: usize = 2500;
/// Stands in the source of an action that the security plug-in forbids.
pub const FORBIDDEN_MARK: &str = "forbidden";

/// A delete has no source, so tags go into a number that means nothing to the node.
pub const TAG_KEY: &str = r#""retry_on_conflict":"#;
static TAGS: LazyLock<Finder> = LazyLock::new(|| Finder::new(TAG_KEY));

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Kind {
    Index,
    Create,
    Delete,
    Merge,
    Upsert,
    Script,
    Versioned(u8),
    CompareAndSet(u8),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Flaw {
    /// Fails its own item.
    Unmappable,
    Oversized,
    /// Fails every item of its batch.
    Forbidden,
    /// The proxy can read it, and the node refuses its whole batch.
    Poison,
    /// Likewise on OpenSearch, with a 500.
    Unrouted,
    /// Neither can read it.
    Malformed,
    /// A pipeline drops it, which is no error.
    Dropped,
    /// A pipeline fails it, with an error that quotes it.
    PipelineFails,
}

#[derive(Clone, Copy, Debug)]
pub struct Action {
    /// The same for every send of what the client means as one write.
    pub event: u32,
    pub tag: Tag,
    pub target: &'static str,
    pub id: Option<u8>,
    pub kind: Kind,
    pub flaw: Option<Flaw>,
}

/// What one client tends to write.
pub struct Habits {
    pub targets: Vec<&'static str>,
    pub own_id_share: f64,
    pub documents: u8,
    /// Does nothing with its own ids but index, as a crawler does. Such actions are repeated.
    pub only_overwrites: bool,
    pub flaws: Vec<Flaw>,
    /// Its targets have a pipeline that ends many of its documents.
    pub meets_pipelines: bool,
}

impl Habits {
    pub fn invent(&self, rng: &mut Rng, event: u32) -> Action {
        let flaw = match self.meets_pipelines && one_in(rng, 2) {
            true => Some(pick(rng, &[Flaw::Dropped, Flaw::PipelineFails])),
            false => (!self.flaws.is_empty() && one_in(rng, 10)).then(|| pick(rng, &self.flaws)),
        };
        let target = match flaw {
            Some(Flaw::Unrouted) => cluster::ROUTED,
            _ => pick(rng, &self.targets),
        };
        let has_id = cluster::takes_own_ids(target) && rng.f64() < self.own_id_share;
        let number = rng.u8(1..20);
        let kind = match rng.u8(..if has_id && flaw.is_none() { 12 } else { 4 }) {
            _ if has_id && self.only_overwrites => Kind::Index,
            0..2 => Kind::Index,
            2 if has_id => Kind::Index,
            2 | 3 => Kind::Create,
            4..6 => Kind::Delete,
            6 => Kind::Merge,
            7 => Kind::Upsert,
            8..10 => Kind::Script,
            10 => Kind::Versioned(number),
            _ => Kind::CompareAndSet(number / 4),
        };
        let id = has_id.then(|| rng.u8(..self.documents));
        Action { event, tag: event, target, id, kind, flaw }
    }
}

impl Action {
    pub fn op(&self) -> &'static str {
        match self.kind {
            Kind::Index | Kind::Versioned(_) | Kind::CompareAndSet(_) => "index",
            Kind::Create => "create",
            Kind::Delete => "delete",
            Kind::Merge | Kind::Upsert | Kind::Script => "update",
        }
    }

    /// Whether an action with an id can run twice in a row and leave what one run would.
    pub fn is_idempotent(&self) -> bool {
        matches!(self.kind, Kind::Index | Kind::Delete | Kind::Merge | Kind::Upsert)
    }

    pub fn write(&self, default_index: Option<&str>, body: &mut String) {
        let mut keys = Vec::new();
        if default_index != Some(self.target) {
            keys.push(format!(r#""_index":"{}""#, self.target));
        }
        match self.id {
            Some(id) => keys.push(format!(r#""_id":"{id}",{TAG_KEY}{}"#, self.tag)),
            None if self.tag.is_multiple_of(3) => keys.push(r#""_id":null"#.into()),
            None => {}
        }
        match (self.kind, self.flaw) {
            (_, Some(Flaw::Poison)) => keys.push(r#""_type":"_doc""#.into()),
            (_, Some(Flaw::Malformed)) => keys.push(r#""_routing":"r""#.into()),
            (Kind::Versioned(version), _) => {
                keys.push(format!(r#""version":{version},"version_type":"external_gte""#));
            }
            (Kind::CompareAndSet(seq_no), _) => {
                keys.push(format!(r#""if_seq_no":{seq_no},"if_primary_term":1"#));
            }
            _ => {}
        }
        body.extend(["{\"", self.op(), "\":{", &keys.join(","), "}}\n"]);
        if self.kind != Kind::Delete {
            body.extend([&self.source(), "\n"]);
        }
    }

    pub fn source(&self) -> String {
        let tag = self.tag;
        let text = match self.flaw {
            Some(Flaw::Unmappable) => MAPPING_ERROR_MARK.into(),
            Some(Flaw::Oversized) => "x".repeat(OVERSIZED_BYTES),
            Some(Flaw::Forbidden) => FORBIDDEN_MARK.into(),
            Some(Flaw::Dropped) => PIPELINE_DROP_MARK.into(),
            Some(Flaw::PipelineFails) => PIPELINE_FAIL_MARK.into(),
            _ => String::new(),
        };
        match self.kind {
            Kind::Delete => String::new(),
            Kind::Merge => format!(r#"{{"doc":{{"by":{tag}}}}}"#),
            Kind::Upsert => format!(r#"{{"doc":{{"n":0,"by":{tag}}},"doc_as_upsert":true}}"#),
            Kind::Script => format!(r#"{{"script":"{COUNTER_SCRIPT}","upsert":{{"n":1}}}}"#),
            _ if self.id.is_some() => format!(r#"{{"n":0, "by":{tag},"text":"{text}"}}"#),
            _ => format!(r#"{{{TAG_KEY}{tag}, "text":"{text}"}}"#),
        }
    }
}

/// The tags in a body, in order, even if it is malformed.
pub fn tags_in(body: &[u8]) -> impl Iterator<Item = Tag> {
    TAGS.find_iter(body).map(|at| {
        let digits = body[at + TAG_KEY.len()..].iter().take_while(|byte| byte.is_ascii_digit());
        digits.fold(0, |tag, digit| tag * 10 + Tag::from(digit - b'0'))
    })
}

pub fn tag_of(action: &node::Action) -> Tag {
    tags_in(&action.source).next().unwrap_or(action.retry_on_conflict as Tag)
}
