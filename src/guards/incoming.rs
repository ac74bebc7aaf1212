//! What every guard needs of a call: who makes it, and the start of its body.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use parking_lot::Mutex;
use tower::BoxError;

use crate::bulk::{Digest, Encoding, inflate_start};
use crate::client::Client;
use crate::config::Rules;
use crate::message::{Body, own_failure};
use crate::stats::{Account, StatsTable};

const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Who makes a forwarded call.
pub struct Origin {
    pub client: Arc<Client>,
    pub credentials: Digest,
    pub rules: Arc<Rules>,
    pub stats_table: Arc<Mutex<StatsTable>>,
}

impl Origin {
    pub(super) fn account(&self, index: &str) -> Arc<Account> {
        self.stats_table.lock().account(Instant::now(), &self.client.name, index)
    }
}

/// Up to `limit` bytes of the body, inflated, and whether that is all. `body` can still be sent on.
pub(super) async fn read_start(
    encoding: Encoding,
    body: &mut Body,
    limit: usize,
) -> Result<(Bytes, bool), BoxError> {
    let start = tokio::time::timeout(BODY_TIMEOUT, body.gather(limit)).await??;
    let (plain, is_all) = inflate_start(encoding, &start, limit);
    Ok((plain, is_all && body.is_whole()))
}

/// A call's whole body, inflated, if it has up to `limit` bytes.
pub(super) async fn read_small(
    headers: &HeaderMap,
    body: &mut Body,
    limit: usize,
) -> Result<Option<Bytes>, Box<Response<Body>>> {
    let (plain, is_all) =
        read_start(Encoding::of(headers), body, limit).await.map_err(|cause| {
            let reason = format!("the body could not be read: {cause}");
            own_failure(StatusCode::BAD_REQUEST, "bulkweir_body_exception", &reason)
        })?;
    Ok(is_all.then_some(plain))
}
