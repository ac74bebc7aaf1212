//! Asks the cluster whether it has certain documents. The answer needs no refresh.

use serde::{Deserialize, Serialize};

use super::api::{Api, Miss};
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

/// For each address, whether a document is there, or `None` if its shard could not say.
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
