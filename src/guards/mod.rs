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

/// A longer body is streamed on unread.
const SMALL_BODY_BYTES: usize = 64 * 1024;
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

/// The whole body, inflated, if it is small. `body` can still be sent on.
async fn read_small(
    headers: &HeaderMap,
    body: &mut Body,
) -> Result<Option<Bytes>, Box<Response<Body>>> {
    let cause = match tokio::time::timeout(BODY_TIMEOUT, body.gather(SMALL_BODY_BYTES)).await {
        Ok(Ok(start)) => {
            let (plain, is_all) = inflate_start(Encoding::of(headers), &start, SMALL_BODY_BYTES);
            return Ok((body.is_whole() && is_all).then_some(plain));
        }
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    let reason = format!("the body could not be read: {cause}");
    Err(own_failure(StatusCode::BAD_REQUEST, "bulkweir_body_exception", &reason).into())
}
