//! The cluster's state around one run of a case. Every run starts afresh.

use serde_json::{Value, json};

use super::case::Case;
use super::neighbours;
use crate::cluster::{Cluster, escape};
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
        match request.target.strip_prefix("/_data_stream/") {
            Some(stream) => cluster.create_data_stream(stream).await,
            None => drop(cluster.call(request.clone()).await),
        }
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
    let made = case.setup.iter().filter(|request| request.method == "PUT");
    let paths: Vec<_> = made.map(|request| request.target.as_str()).collect();
    cluster.remove_all(&case.index, &paths).await;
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

fn text(value: &Value) -> String {
    value.as_str().expect("a string").to_owned()
}
