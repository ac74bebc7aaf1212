//! Layers on forwarded calls that count the loads which nobody watches, and tame them on request.

mod by_query;
mod query;
mod search;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use parking_lot::Mutex;

pub use self::by_query::{ByQuery, Tasks};
pub use self::search::{Leases, Searches};
use crate::accounts::{Account, Book};
use crate::bulk::{Digest, Encoding, inflate_start};
use crate::config::Rules;
use crate::engine::Client;
use crate::message::{Body, own_failure};

const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Who makes a forwarded call. The router puts it into the call's extensions.
#[derive(Clone)]
pub struct Origin {
    pub client: Arc<Client>,
    pub credentials: Digest,
    pub rules: Arc<Rules>,
    pub book: Arc<Mutex<Book>>,
}

impl Origin {
    fn account(&self, index: &str) -> Arc<Account> {
        self.book.lock().account(Instant::now(), &self.client.name, index)
    }
}

/// The whole body, inflated, if it has up to `limit` bytes. `body` can still be sent on.
async fn read_small(
    headers: &HeaderMap,
    body: &mut Body,
    limit: usize,
) -> Result<Option<Bytes>, Box<Response<Body>>> {
    let cause = match tokio::time::timeout(BODY_TIMEOUT, body.gather(limit)).await {
        Ok(Ok(start)) => {
            let (plain, is_all) = inflate_start(Encoding::of(headers), &start, limit);
            return Ok((body.is_whole() && is_all).then_some(plain));
        }
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    let reason = format!("the body could not be read: {cause}");
    Err(own_failure(StatusCode::BAD_REQUEST, "bulkweir_body_exception", &reason).into())
}
