//! Remembers whose calls to one of the cluster's APIs were refused, so that they are not repeated.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use http::HeaderMap;
use lru::LruCache;
use parking_lot::Mutex;

use crate::bulk::Digest;
use crate::metadata::{Api, Miss};
use crate::targets::UnprotectedReason;
use crate::transport::{RETRY_FORBIDDEN, Transport};

const MAX_CREDENTIALS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// The key of a refusal that holds for every caller.
const EVERYONE: Option<Digest> = None;

pub(super) struct Refusals {
    transport: Arc<Transport>,
    /// By credentials.
    refused: Mutex<LruCache<Option<Digest>, (Instant, UnprotectedReason)>>,
}

impl Refusals {
    pub fn new(transport: Arc<Transport>) -> Self {
        Self { transport, refused: LruCache::new(MAX_CREDENTIALS).into() }
    }

    /// Makes `call` as [`Api::new`] would for `client`, unless that has lately been refused.
    pub async fn call<'a, T, F: Future<Output = Result<T, Miss>>>(
        &'a self,
        client: Option<&'a HeaderMap>,
        call: impl FnOnce(Api<'a>) -> F,
    ) -> Result<T, Miss> {
        let headers = client.filter(|_| !self.transport.has_own_login()).into_iter().flatten();
        let own = Some(Digest::of(headers.flat_map(|(name, it)| [name.as_ref(), it.as_bytes()])));
        if let Some(cause) = self.recent(EVERYONE).or_else(|| self.recent(own)) {
            return Err(Miss::Denied(cause));
        }
        let result = call(Api::new(&self.transport, client)).await;
        match &result {
            // That may be about what this one call named.
            Err(Miss::Denied(UnprotectedReason::Unreadable(_))) => {}
            Err(Miss::Denied(cause)) => {
                let is_for_all = matches!(cause, UnprotectedReason::NotOffered(_));
                let key = if is_for_all { EVERYONE } else { own };
                self.refused.lock().put(key, (Instant::now(), cause.clone()));
            }
            _ => {}
        }
        result
    }

    fn recent(&self, key: Option<Digest>) -> Option<UnprotectedReason> {
        let (at, cause) = self.refused.lock().get(&key)?.clone();
        (at.elapsed() < RETRY_FORBIDDEN).then_some(cause)
    }
}
