//! What shippers read from a reply.

use std::net::SocketAddr;

use bulkweir_loadtest::node::Flavour;
use serde_json::Value;

use crate::support::{Reply, Request};

#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// Takes everything for written unless `errors` is true.
    ErrorsFlag,
    /// Vector searches for the flag as text.
    ErrorsAsText,
    /// Fluent Bit before 3.0 searches a reply that overflows its buffer for this text.
    ErrorsBeforeItems,
    /// Refuses a server whose reply does not name Elasticsearch.
    ProductHeader,
    /// Picks its parser by the reply's content type.
    JsonType,
    /// `took`, and each item's `_index` and `_id`.
    WholeItems,
    /// What its `filter_path` asks for and no more: the keys of the reply, and of a success.
    Only(&'static [&'static str], &'static [&'static str]),
}

impl Need {
    pub fn check(self, reply: &Reply, statuses: &[u64]) {
        let errors = statuses.iter().any(|status| *status >= 400);
        let is_met = match self {
            Self::ErrorsFlag => reply.json()["errors"] == errors,
            Self::ErrorsAsText => reply.text().contains(r#""errors":true"#) == errors,
            Self::ErrorsBeforeItems => {
                reply.text().contains(&format!(r#""errors":{errors},"items":["#))
            }
            Self::ProductHeader => names_elasticsearch(reply),
            Self::JsonType => reply.header("Content-Type").is_some_and(|it| it.contains("json")),
            Self::WholeItems => {
                let is_whole = |item: &Value| item["_index"].is_string() && item["_id"].is_string();
                reply.json()["took"].is_u64() && reply.items().iter().all(is_whole)
            }
            Self::Only(top, success) => {
                keys(&reply.json()) == top && keys(&reply.items()[0]) == success
            }
        };
        assert!(is_met, "{self:?} is not met by {reply:?}");
    }
}

/// Exactly 200, an item for each action in order and under its op, and a worded error on failures.
pub fn of_everyone(reply: &Reply, op: &str, statuses: &[u64]) {
    reply.assert_items(statuses);
    for (item, status) in reply.json()["items"].as_array().unwrap().iter().zip(statuses) {
        assert_eq!(keys(item), [op], "{reply:?}");
        let is_worded = ["type", "reason"].map(|key| item[op]["error"][key].is_string());
        assert_eq!(is_worded, [*status >= 400; 2], "{reply:?}");
    }
}

pub fn of_start_up(call: &Request, reply: &Reply, flavour: Flavour, proxy: SocketAddr) {
    assert_eq!(names_elasticsearch(reply), flavour == Flavour::Elasticsearch, "{reply:?}");
    let is_met = match (&*call.method, &*call.target) {
        ("GET", "/") => reply.json()["version"]["number"].is_string(),
        ("GET", "/_license") => reply.json()["license"]["status"] == "active",
        ("GET", "/_nodes/http" | "/_nodes/_all/http") => {
            let json = reply.json();
            let nodes: Vec<_> = json["nodes"].as_object().unwrap().values().collect();
            // Sniffers pass over a node that holds no data.
            let leads_here = |node: &&Value| {
                node["http"]["publish_address"] == proxy.to_string()
                    && node["roles"].to_string().contains("data")
            };
            !nodes.is_empty() && nodes.iter().all(leads_here)
        }
        _ => true,
    };
    assert!(is_met, "{call:?}\ngave {reply:?}");
}

fn names_elasticsearch(reply: &Reply) -> bool {
    reply.header("X-Elastic-Product") == Some("Elasticsearch")
}

fn keys(object: &Value) -> Vec<&str> {
    let mut keys: Vec<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
    keys.sort_unstable();
    keys
}
