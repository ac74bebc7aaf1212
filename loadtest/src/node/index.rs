//! One concrete index: its metadata and its shards.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use serde_json::Value;

use super::routing::Formula;
use super::templates::Definition;

/// A stored document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    pub index: String,
    pub id: String,
    /// The bytes that were sent, unless an update has rewritten them.
    pub source: Bytes,
    pub version: i64,
    pub seq_no: i64,
    pub shard: u32,
    pub routing: Option<String>,
}

impl Document {
    /// The source as JSON, or null if it does not fit a [`Value`].
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.source).unwrap_or_default()
    }
}

pub(super) struct Entry {
    /// `None` is a tombstone, which keeps the version counting.
    pub source: Option<Bytes>,
    pub version: i64,
    pub seq_no: i64,
    pub routing: Option<String>,
}

#[derive(Default)]
pub(super) struct Shard {
    pub entries: BTreeMap<String, Entry>,
    pub live: u64,
    pub next_seq_no: i64,
    /// How many of the sequence numbers went to deletes.
    pub deletes: i64,
    /// Set while it has no primary: since when, by the catalog's clock.
    pub unassigned_at: Option<SystemTime>,
}

pub(super) struct Index {
    pub name: Arc<str>,
    pub uuid: String,
    pub definition: Definition,
    /// The data stream that it backs.
    pub stream: Option<String>,
    /// The alias or data stream that has rolled over from it.
    pub rolled_over: Option<String>,
    pub formula: Formula,
    pub routing_shards: u32,
    pub shards: Vec<Shard>,
}

impl Index {
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.definition.settings.get(name)?.as_str()
    }

    pub fn shard_of(&self, key: &str) -> u32 {
        self.formula.shard(key, self.shards.len() as u32, self.routing_shards)
    }

    pub fn count(&self) -> u64 {
        self.shards.iter().map(|shard| shard.live).sum()
    }

    pub fn get(&self, id: &str, routing: Option<&str>) -> Option<Document> {
        let shard = self.shard_of(routing.unwrap_or(id));
        self.document(shard, id, self.shards[shard as usize].entries.get(id)?)
    }

    /// In order of shard, then id.
    pub fn documents(&self) -> impl Iterator<Item = Document> {
        (0..).zip(&self.shards).flat_map(move |(number, shard)| {
            shard.entries.iter().filter_map(move |(id, entry)| self.document(number, id, entry))
        })
    }

    pub fn document(&self, shard: u32, id: &str, entry: &Entry) -> Option<Document> {
        Some(Document {
            source: entry.source.clone()?,
            index: self.name.to_string(),
            id: id.to_owned(),
            version: entry.version,
            seq_no: entry.seq_no,
            shard,
            routing: entry.routing.clone(),
        })
    }
}
