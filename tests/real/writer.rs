//! Clients that send id-less documents and note what is acknowledged.

use std::net::SocketAddr;

use serde_json::json;
use tokio::task::JoinSet;

use crate::support::{Connection, Request, ndjson};

pub const DOCUMENTS_PER_REQUEST: usize = 10;

/// Starts `writers` that each send `requests`, or stop when the connection breaks. Each returns
/// the ids that it was given.
pub fn start(to: SocketAddr, index: &str, writers: usize, requests: usize) -> JoinSet<Vec<String>> {
    let lines = (0..DOCUMENTS_PER_REQUEST).flat_map(|n| [json!({"index": {}}), json!({"n": n})]);
    let request = Request::bulk(format!("/{index}/_bulk"), ndjson(lines));
    (0..writers).map(|_| write(to, request.clone(), requests)).collect()
}

async fn write(to: SocketAddr, request: Request, requests: usize) -> Vec<String> {
    let mut connection = Connection::open(to).await.unwrap();
    let mut ids = Vec::new();
    for _ in 0..requests {
        let Ok(reply) = connection.send(&request).await else { break };
        reply.assert_items(&[201; DOCUMENTS_PER_REQUEST]);
        ids.extend(reply.item_ids());
    }
    ids
}
