//! Requests that many tests send. Unless one names a target, it writes to the index `t`.

use std::io::Write;

use bulkweir_loadtest::node::{COUNTER_SCRIPT, MAPPING_ERROR_MARK};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::support::{Request, ndjson};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

pub fn bulk(lines: impl IntoIterator<Item = Value>) -> Request {
    Request::bulk("/t/_bulk", ndjson(lines))
}

/// `count` different id-less documents that carry `tag`.
pub fn documents(tag: &str, count: usize) -> Request {
    bulk((0..count).flat_map(|n| [json!({"index": {}}), json!({"tag": tag, "n": n})]))
}

/// One id-less document. Data streams take only `create`.
pub fn create_in(target: &str) -> Request {
    Request::bulk("/_bulk", ndjson([json!({"create": {"_index": target}}), json!({"n": 1})]))
}

/// An id-less document of a little over `bytes` for each of `sizes`.
pub fn sized(sizes: impl IntoIterator<Item = usize>) -> Request {
    let action = |bytes| format!("{{\"index\":{{}}}}\n{{\"text\":\"{}\"}}\n", "x".repeat(bytes));
    Request::bulk("/t/_bulk", sizes.into_iter().map(action).collect::<String>())
}

pub fn index(id: &str, source: Value) -> [Value; 2] {
    [json!({"index": {"_id": id}}), source]
}

/// An id-less document that fails its mapping.
pub fn unmappable() -> [Value; 2] {
    [json!({"index": {}}), json!({MAPPING_ERROR_MARK: 1})]
}

/// Adds 1 to `n` of the document `counter`, which starts at 0.
pub fn increment() -> [Value; 2] {
    let update = json!({"script": {"source": COUNTER_SCRIPT}, "upsert": {"n": 1}});
    [json!({"update": {"_id": "counter"}}), update]
}

pub fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

impl Request {
    pub fn query(mut self, query: &str) -> Self {
        self.target = format!("{}?{query}", self.target);
        self
    }

    pub fn at(self, target: &str) -> Self {
        Self { target: target.into(), ..self }
    }

    pub fn agent(self, user_agent: &str) -> Self {
        self.header("User-Agent", user_agent)
    }

    pub fn gzipped(self) -> Self {
        let body = gzip(&self.body);
        self.header("Content-Encoding", "gzip").body(body)
    }
}
