//! Names the headers that keep one client's requests from merging.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use crate::bulk::{Digest, Route};

const MAX_CLIENTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_HEADERS: usize = 32;
/// Fewer changes than this are a token being renewed.
const WORTH_NAMING: u64 = 100;

pub struct HeaderChurn {
    last_routes: Mutex<LruCache<Digest, Arc<Route>>>,
    changes: Mutex<BTreeMap<String, u64>>,
}

impl Default for HeaderChurn {
    fn default() -> Self {
        Self { last_routes: LruCache::new(MAX_CLIENTS).into(), changes: Mutex::default() }
    }
}

impl HeaderChurn {
    pub fn note(&self, client: Digest, route: &Arc<Route>) {
        let Some(last) = self.last_routes.lock().put(client, route.clone()) else { return };
        for name in
            route.headers.keys().filter(|name| route.headers.get(*name) != last.headers.get(*name))
        {
            let mut changes = self.changes.lock();
            if changes.len() < MAX_HEADERS || changes.contains_key(name.as_str()) {
                let count = changes.entry(name.to_string()).or_default();
                *count += 1;
                if *count == WORTH_NAMING {
                    tracing::warn!(header = %name, "a header keeps changing, so requests cannot merge; if the cluster does not act on it, add it to `harmless_header`");
                }
            }
        }
    }

    /// How often each has differed from the same client's request before.
    pub fn headers(&self) -> BTreeMap<String, u64> {
        let mut changes = self.changes.lock().clone();
        changes.retain(|_, count| *count >= WORTH_NAMING);
        changes
    }
}
