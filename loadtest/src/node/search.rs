//! Reading documents back. Everything written is visible at once, and there are no queries.

use std::ops::Bound;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Document;
use super::api::ok;
use super::catalog::Catalog;
use super::failure::{Failure, quoted};
use super::index::Index;
use crate::message::{Reply, Request};

/// Travels as the scroll id, so that the node keeps nothing per scroll.
#[derive(Serialize, Deserialize)]
struct Cursor {
    name: String,
    size: usize,
    /// Index, shard and id of the last hit.
    after: Option<(String, u32, String)>,
}

pub(super) fn shards(indices: &[&Index]) -> Value {
    let total: usize = indices.iter().map(|index| index.shards.len()).sum();
    json!({"total": total, "successful": total, "skipped": 0, "failed": 0})
}

pub(super) fn count(catalog: &Catalog, name: &str, body: &Value) -> Result<Reply, Failure> {
    refuse_queries(body)?;
    let indices = catalog.existing(name)?;
    Ok(ok(
        json!({"count": indices.iter().map(|index| index.count()).sum::<u64>(), "_shards": shards(&indices)}),
    ))
}

pub(super) fn get(
    catalog: &Catalog,
    name: &str,
    id: &str,
    routing: Option<&str>,
) -> Result<Reply, Failure> {
    let Some(document) = catalog.existing(name)?.iter().find_map(|index| index.get(id, routing))
    else {
        return Ok(Reply::new(
            404,
            format!(r#"{{"_index":{},"_id":{},"found":false}}"#, quoted(name), quoted(id)),
        ));
    };
    let Document { version, seq_no, .. } = document;
    Ok(Reply::new(
        200,
        hit(
            &document,
            &format!(r#""_version":{version},"_seq_no":{seq_no},"_primary_term":1,"found":true"#),
        ),
    ))
}

/// `_mget`, without sources.
pub(super) fn get_many(catalog: &Catalog, body: &Value) -> Value {
    let get = |doc: &Value| {
        let (name, id) = (&doc["_index"], &doc["_id"]);
        let index = catalog.indices.get(name.as_str().unwrap_or_default());
        match index.map(|it| it.get(id.as_str().unwrap_or_default(), doc["routing"].as_str())) {
            Some(found) => json!({"_index": name, "_id": id, "found": found.is_some()}),
            None => {
                json!({"_index": name, "_id": id, "error": {"type": "index_not_found_exception"}})
            }
        }
    };
    json!({"docs": body["docs"].as_array().into_iter().flatten().map(get).collect::<Vec<_>>()})
}

pub(super) fn first_page(
    catalog: &Catalog,
    name: &str,
    request: &Request,
    body: &Value,
) -> Result<Reply, Failure> {
    refuse_queries(body)?;
    let size = request
        .param("size")
        .and_then(|size| size.parse().ok())
        .or(body["size"].as_u64())
        .unwrap_or(10);
    let cursor = Cursor { name: name.to_owned(), size: size as usize, after: None };
    page(catalog, cursor, request.param("scroll").is_some())
}

pub(super) fn next_page(catalog: &Catalog, body: &Value) -> Result<Reply, Failure> {
    let cursor = body["scroll_id"].as_str().and_then(|id| serde_json::from_str(id).ok());
    page(catalog, cursor.ok_or_else(|| Failure::argument("Cannot parse scroll id"))?, true)
}

fn page(catalog: &Catalog, mut cursor: Cursor, scrolling: bool) -> Result<Reply, Failure> {
    let indices = catalog.existing(&cursor.name)?;
    let mut documents: Vec<Document> = Vec::new();
    for index in &indices {
        for (number, shard) in (0..).zip(&index.shards) {
            let from = match &cursor.after {
                Some((name, at, _)) if (&*index.name, number) < (name, *at) => continue,
                Some((name, at, id)) if (&*index.name, number) == (name, *at) => {
                    Bound::Excluded(id.as_str())
                }
                _ => Bound::Unbounded,
            };
            let rest = shard.entries.range::<str, _>((from, Bound::Unbounded));
            let room = cursor.size - documents.len();
            documents.extend(
                rest.filter_map(|(id, entry)| index.document(number, id, entry)).take(room),
            );
        }
    }
    if let Some(last) = documents.last() {
        cursor.after = Some((last.index.clone(), last.shard, last.id.clone()));
    }
    let scroll_id = if scrolling {
        format!(r#""_scroll_id":{},"#, quoted(&json!(cursor).to_string()))
    } else {
        String::new()
    };
    let hits: Vec<_> = documents.iter().map(|document| hit(document, r#""_score":1.0"#)).collect();
    let total: u64 = indices.iter().map(|index| index.count()).sum();
    let body = format!(
        r#"{{{scroll_id}"took":0,"timed_out":false,"_shards":{},"hits":{{"total":{{"value":{total},"relation":"eq"}},"max_score":1.0,"hits":[{}]}}}}"#,
        shards(&indices),
        hits.join(",")
    );
    Ok(Reply::new(200, body))
}

fn hit(document: &Document, members: &str) -> String {
    let source = String::from_utf8_lossy(&document.source);
    let source = source.trim_start_matches('\u{feff}');
    format!(
        r#"{{"_index":{},"_id":{},{members},"_source":{source}}}"#,
        quoted(&document.index),
        quoted(&document.id)
    )
}

/// Ignoring a query would give a wrong answer that looks right.
fn refuse_queries(body: &Value) -> Result<(), Failure> {
    match body.get("query") {
        Some(query) if query.get("match_all").is_none() => {
            Err(Failure::argument("the simulated node only runs [match_all]"))
        }
        _ => Ok(()),
    }
}
