//! Remembers whose calls to one of the cluster's APIs were refused, so that they are not repeated.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::api::{Api, Miss};
use crate::bulk::Digest;
use crate::targets::UnprotectedReason;
use crate::transport::RETRY_FORBIDDEN;

const MAX_CREDENTIALS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// The key of a refusal that holds for every caller.
const EVERYONE: Option<Digest> = None;
/// For look-ups.
pub const LEAST_REFUSAL_MEMORY: Duration = Duration::from_secs(30);
const MEMORY_PER_CALLER: Duration = Duration::from_secs(2);

pub struct Refusals {
    least_memory: Duration,
    /// By credentials.
    refused: Mutex<LruCache<Option<Digest>, (Instant, UnprotectedReason)>>,
}

/// How long a refusal is remembered. Each refusal is audited, so a fleet must ask seldom, while a
/// lone shipper can soon find that it has been given a privilege.
pub(super) fn memory(least: Duration, callers: usize) -> Duration {
    (MEMORY_PER_CALLER * callers as u32).clamp(least, RETRY_FORBIDDEN)
}

impl Refusals {
    pub fn new(least_memory: Duration) -> Self {
        Self { least_memory, refused: LruCache::sparse(MAX_CREDENTIALS).into() }
    }

    /// Makes `call`, unless the same credentials have lately been refused.
    pub async fn call<'a, T, F: Future<Output = Result<T, Miss>>>(
        &self,
        api: Api<'a>,
        call: impl FnOnce(Api<'a>) -> F,
    ) -> Result<T, Miss> {
        if let Some(cause) = self.recent(api) {
            return Err(Miss::Denied(cause));
        }
        let result = call(api).await;
        if let Err(Miss::Denied(cause)) = &result
            && cause.is_refusal()
        {
            let is_for_all = matches!(cause, UnprotectedReason::NotOffered(_));
            let key = if is_for_all { EVERYONE } else { Some(api.caller()) };
            self.refused.lock().put(key, (Instant::now(), cause.clone()));
        }
        result
    }

    pub(super) fn recent(&self, api: Api<'_>) -> Option<UnprotectedReason> {
        let (caller, mut refused) = (api.caller(), self.refused.lock());
        let memory = memory(self.least_memory, refused.len());
        [EVERYONE, Some(caller)].iter().find_map(|key| {
            let (at, cause) = refused.get(key)?;
            (at.elapsed() < memory).then(|| cause.clone())
        })
    }

    pub(super) fn clear(&self) {
        self.refused.lock().clear();
    }
}
