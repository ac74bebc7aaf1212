//! Asks the cluster whether it has certain documents, and what is needed to rely on that.

use serde::{Deserialize, Serialize};

use super::api::{Api, Miss, STATE, encode};
use super::version::VERSION;
use crate::targets::UnprotectedReason;

const PATH: &str = "/_mget?_source=false&filter_path=docs._id,docs.found,docs.error.type";
const WHAT: &str = "the documents";
const PER_CALL: usize = 4096;

#[derive(Serialize)]
pub struct Address<'a> {
    #[serde(rename = "_index")]
    pub index: &'a str,
    #[serde(rename = "_id")]
    pub id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routing: Option<&'a str>,
}

#[derive(Default, Deserialize, Serialize)]
struct Docs<T> {
    docs: T,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Doc {
    _id: String,
    found: bool,
    error: Option<Error>,
}

#[derive(Deserialize)]
struct Error {
    r#type: String,
}

/// For each address, whether a document is there, or `None` if its shard could not say. The answer
/// needs no refresh.
pub async fn exist(api: Api<'_>, addresses: &[Address<'_>]) -> Result<Vec<Option<bool>>, Miss> {
    let mut all = Vec::with_capacity(addresses.len());
    for asked in addresses.chunks(PER_CALL) {
        let body = serde_json::to_vec(&Docs { docs: asked }).unwrap_or_default();
        let Docs::<Vec<Doc>> { docs } = api.post(PATH, body, WHAT).await?;
        if !docs.iter().map(|doc| &*doc._id).eq(asked.iter().map(|address| address.id)) {
            return Err(UnprotectedReason::Unreadable(WHAT).into());
        }
        for doc in docs {
            all.push(match doc.error.as_ref().map(|error| &*error.r#type) {
                None | Some("index_not_found_exception") => Some(doc.found),
                Some("security_exception") => Err(UnprotectedReason::Forbidden(WHAT))?,
                Some(_) => None,
            });
        }
    }
    Ok(all)
}

/// Whether `alias` has left `index` by a rollover, and not by being moved.
pub async fn was_rolled_over(api: Api<'_>, index: &str, alias: &str) -> bool {
    let filter = "metadata.indices.*.rollover_info";
    let path = format!("/_cluster/state/metadata/{}?filter_path={filter}", encode(index));
    let state = api.get(&path, STATE).await.unwrap_or_default();
    state["metadata"]["indices"][index]["rollover_info"][alias].is_object()
}

/// Whether the cluster is seen to accept the credentials. A refusal may be a gateway's, and proves nothing.
pub async fn is_accepted(api: Api<'_>) -> bool {
    let state = api.get(&format!("{VERSION}?{}", api.local()), STATE).await;
    state.is_ok_and(|state| state["version"].is_number())
}
