//! The cluster's state around one run of a case. Every run starts afresh under the same names, so
//! that replies can be compared without rewriting them.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::case::Case;
use super::neighbours;
use crate::cluster::Cluster;
use crate::support::Request;

#[derive(Default)]
pub struct Stored {
    pub documents: Vec<Document>,
    /// Document id and the tag of the neighbour who wrote it.
    pub by_neighbours: Vec<(String, String)>,
}

pub struct Document {
    pub index: String,
    pub id: String,
    pub routing: Option<String>,
    pub version: u64,
    pub source: Vec<u8>,
}

pub async fn set_up(cluster: Cluster, case: &Case) {
    let index = &case.index;
    // Fixed mappings and no fsync keep several hundred runs quick.
    let definition = json!({
        "settings": {"number_of_shards": 1, "number_of_replicas": 0, "translog.durability": "async"},
        "mappings": {
            "dynamic": false,
            "properties": {"n": {"type": "long"}, neighbours::FIELD: {"type": "keyword"}},
        },
        "aliases": {format!("{index}-alias"): {}},
    });
    cluster.call(Request::new("PUT", format!("/{index}")).json(&definition)).await;
    for request in &case.setup {
        cluster.call(request.clone()).await;
    }
}

/// Reads what the run stored, and removes everything that it made.
pub async fn collect(cluster: Cluster, case: &Case) -> Stored {
    let search = json!({"_source": false, "docvalue_fields": [neighbours::FIELD]});
    let mut stored = Stored::default();
    for hit in cluster.hits(&format!("{}*", case.index), search).await {
        match hit["fields"][neighbours::FIELD][0].as_str() {
            Some(tag) => stored.by_neighbours.push((text(&hit["_id"]), tag.into())),
            None => stored.documents.push(document(cluster, &hit).await),
        }
    }
    tear_down(cluster, case).await;
    stored
}

/// Fetches the source by itself: an odd one would make a whole search reply unparsable.
async fn document(cluster: Cluster, hit: &Value) -> Document {
    let (index, id) = (text(&hit["_index"]), text(&hit["_id"]));
    let routing = hit["_routing"].as_str().map(str::to_owned);
    let mut target = format!("/{}/_source/{}", escape(&index), escape(&id));
    if let Some(routing) = &routing {
        target += &format!("?routing={}", escape(routing));
    }
    let reply = Request::get(&target).send(cluster.addr).await;
    assert_eq!(reply.status, 200, "{target}: {reply:?}");
    Document { index, id, routing, version: hit["_version"].as_u64().unwrap(), source: reply.body }
}

async fn tear_down(cluster: Cluster, case: &Case) {
    let delete = async |target: &str| cluster.call(Request::new("DELETE", target)).await;
    // Data streams, templates and pipelines; last made first, since one may use another.
    for request in case.setup.iter().rev() {
        if request.method == "PUT" && request.target.starts_with("/_") {
            delete(&request.target).await;
        }
    }
    // By name, because a cluster may forbid deleting by wildcard.
    let list = format!("/_resolve/index/{}*?expand_wildcards=all", case.index);
    let list = cluster.call(Request::get(list)).await;
    let indices = list["indices"].as_array().unwrap().iter();
    let names: Vec<_> = indices.map(|index| escape(&text(&index["name"]))).collect();
    assert!(!names.is_empty(), "{} has vanished", case.index);
    delete(&format!("/{}", names.join(","))).await;
}

fn text(value: &Value) -> String {
    value.as_str().expect("a string").to_owned()
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
