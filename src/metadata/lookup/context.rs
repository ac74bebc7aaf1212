//! What the steps of a look-up work with.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;

use super::dump::{Need, SharedDump};
use crate::metadata::api::{Api, Miss};
use crate::metadata::refusals::{LEAST_REFUSAL_MEMORY, Refusals};
use crate::metadata::version::Freshness;
use crate::targets::TemplateCache;

/// What all look-ups share: who has been refused by which API, and the dump.
pub struct Sources {
    pub(super) indices: Refusals,
    pub(super) templates: Refusals,
    pub(super) pipelines: Refusals,
    pub(super) state: Refusals,
    pub(super) dump: SharedDump,
}

impl Default for Sources {
    fn default() -> Self {
        let [indices, templates, pipelines, state] =
            std::array::from_fn(|_| Refusals::new(LEAST_REFUSAL_MEMORY));
        Self { indices, templates, pipelines, state, dump: SharedDump::default() }
    }
}

impl Sources {
    pub(crate) fn forget_refusals(&self) {
        for refusals in [&self.indices, &self.templates, &self.pipelines, &self.state] {
            refusals.clear();
        }
    }
}

/// One look-up.
pub struct Lookup<'a> {
    pub(super) api: Api<'a>,
    pub(super) sources: &'a Sources,
    freshness: Freshness,
    /// When a template or a pipeline was last changed through the proxy.
    templates_changed: Instant,
    /// Set if it has relied on a dump that may be out of date.
    pub(super) lifetime: Mutex<Option<Duration>>,
    /// Its place among the look-ups that run at once.
    turn: Mutex<Option<SemaphorePermit<'a>>>,
}

impl<'a> Lookup<'a> {
    /// One that takes nothing from earlier look-ups but the refusals.
    pub fn new(api: Api<'a>, sources: &'a Sources) -> Self {
        let now = Instant::now();
        Self::since(api, sources, Freshness::from(now), now)
    }

    pub(crate) fn since(
        api: Api<'a>,
        sources: &'a Sources,
        freshness: Freshness,
        templates_changed: Instant,
    ) -> Self {
        Self {
            api,
            sources,
            freshness,
            templates_changed,
            lifetime: None.into(),
            turn: None.into(),
        }
    }

    pub(crate) fn in_turn(self, turn: Option<SemaphorePermit<'a>>) -> Self {
        Self { turn: turn.into(), ..self }
    }

    /// All templates and pipelines, and if they may be out of date, how soon to ask again.
    pub(super) async fn dump(
        &self,
        need: Need,
    ) -> Result<(Arc<TemplateCache>, Option<Duration>), Miss> {
        // Waiting for a slow dump must not hold up the look-ups that need none.
        *self.turn.lock() = None;
        let Sources { dump, state, .. } = self.sources;
        dump.get((self.api, state), self.freshness, self.templates_changed, need).await
    }
}
