//! Creating, reading back and deleting the tools' own indices, on a real or simulated node.

use std::time::{Duration, Instant, SystemTime};

use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Error;
use crate::client::Endpoint;
use crate::message::{Reply, Request};
use crate::node::CLUSTER_NAME;

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// How long reading back waits for a node that is restarting.
const PATIENCE: Duration = Duration::from_secs(180);

/// The index that a run creates for itself.
#[derive(Clone, Debug)]
pub struct IndexPlan {
    pub prefix: String,
    pub shards: u32,
}

impl Default for IndexPlan {
    fn default() -> Self {
        Self { prefix: "bulkweir-loadtest-".into(), shards: 1 }
    }
}

impl IndexPlan {
    pub(crate) fn new_name(&self) -> Result<String, Error> {
        // The name is later deleted, so it must never be able to act as a pattern or a path.
        let plain =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_.".contains(&byte);
        if !self.prefix.bytes().all(plain) {
            return Err(Error::Setting(
                "the index prefix may only have a-z, 0-9, `-`, `_` and `.`".into(),
            ));
        }
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(format!("{}{seconds:x}{:06x}", self.prefix, fastrand::u32(..1 << 24)))
    }

    pub(crate) fn definition(&self, replicas: u32) -> Value {
        json!({"settings": {"number_of_shards": self.shards, "number_of_replicas": replicas}})
    }
}

#[derive(Clone)]
pub struct Cluster(pub Endpoint);

#[derive(Deserialize)]
struct Page<T> {
    #[serde(rename = "_scroll_id")]
    scroll_id: String,
    #[serde(rename = "_shards")]
    shards: Value,
    hits: Hits<T>,
}

#[derive(Deserialize)]
struct Hits<T> {
    hits: Vec<Hit<T>>,
}

#[derive(Deserialize)]
struct Hit<T> {
    #[serde(rename = "_source")]
    source: T,
}

impl Cluster {
    /// Any status but a 2xx is an error.
    pub async fn call(
        &self,
        method: Method,
        target: &str,
        body: Option<Value>,
    ) -> Result<Reply, Error> {
        let call = format!("{method} {}{target}", self.0.url());
        let request =
            Request::new(method, target, body.map(|body| body.to_string()).unwrap_or_default());
        let sent = tokio::time::timeout(CALL_TIMEOUT, self.0.send(&request)).await;
        let reply = sent.map_err(|_| Error::Timeout(call.clone()))??;
        if (200..300).contains(&reply.status) {
            return Ok(reply);
        }
        let body = String::from_utf8_lossy(&reply.body).chars().take(400).collect();
        Err(Error::Status { call, status: reply.status, body })
    }

    pub async fn is_simulated(&self) -> Result<bool, Error> {
        match self.call(Method::GET, "/", None).await {
            // A user may be allowed to write and not to monitor.
            Err(Error::Status { status: 403, .. }) => Ok(false),
            reply => Ok(reply?.json()["cluster_name"] == CLUSTER_NAME),
        }
    }

    /// Creates an index with no replicas under a new name, and returns the name.
    pub async fn create_index(&self, plan: &IndexPlan) -> Result<String, Error> {
        let name = plan.new_name()?;
        self.call(Method::PUT, &format!("/{name}"), Some(plan.definition(0))).await?;
        Ok(name)
    }

    pub async fn delete_index(&self, name: &str) -> Result<(), Error> {
        self.call(Method::DELETE, &format!("/{name}"), None).await.map(drop)
    }

    /// Refreshes, then counts.
    pub async fn count(&self, index: &str) -> Result<u64, Error> {
        patiently(|| async move {
            self.refresh(index).await?;
            let reply = self.call(Method::GET, &format!("/{index}/_count"), None).await?.json();
            complete(&reply["_shards"])?;
            reply["count"].as_u64().ok_or_else(|| Error::Reply("_count gave no count".into()))
        })
        .await
    }

    /// Refreshes, then reads `fields` of every document. Starts again if the node goes away.
    pub async fn read_all<T: DeserializeOwned>(
        &self,
        index: &str,
        fields: &[&str],
    ) -> Result<Vec<T>, Error> {
        patiently(|| async move {
            self.refresh(index).await?;
            let mut all = Vec::new();
            let mut target = format!("/{index}/_search?scroll=2m");
            let mut body = json!({"size": 10_000, "sort": ["_doc"], "_source": fields});
            loop {
                let reply = self.call(Method::POST, &target, Some(body)).await?;
                let page: Page<T> = serde_json::from_slice(&reply.body)
                    .map_err(|error| Error::Reply(error.to_string()))?;
                complete(&page.shards)?;
                if page.hits.hits.is_empty() {
                    // The scroll expires by itself if this fails.
                    let body = json!({"scroll_id": page.scroll_id});
                    self.call(Method::DELETE, "/_search/scroll", Some(body)).await.ok();
                    return Ok(all);
                }
                all.extend(page.hits.hits.into_iter().map(|hit| hit.source));
                target = "/_search/scroll".into();
                body = json!({"scroll": "2m", "scroll_id": page.scroll_id});
            }
        })
        .await
    }

    async fn refresh(&self, index: &str) -> Result<(), Error> {
        complete(
            &self.call(Method::POST, &format!("/{index}/_refresh"), None).await?.json()["_shards"],
        )
    }
}

/// A reply that leaves out a shard would pass for lost documents.
fn complete(shards: &Value) -> Result<(), Error> {
    if shards["successful"] == shards["total"] {
        return Ok(());
    }
    Err(Error::Status { call: "a shard".into(), status: 503, body: shards.to_string() })
}

async fn patiently<T, F: Future<Output = Result<T, Error>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let result = attempt().await;
        let passing = match &result {
            Err(Error::Status { status, body, .. }) => {
                *status == 429 || *status >= 500 || body.contains("search_context_missing")
            }
            Err(Error::Connect { .. } | Error::Lost(_)) => true,
            _ => false,
        };
        if !passing || Instant::now() > deadline {
            return result;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
