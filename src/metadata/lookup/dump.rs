//! The one copy of all templates and pipelines, for credentials that may read only the cluster state.
//!
//! The state has no filter for a single pipeline, so the cluster has to go through all of its
//! metadata for such a *dump*. That is costly, and so it is rationed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::sync::Mutex;

use crate::metadata::api::{Api, Miss, STATE};
use crate::metadata::pace::{Backoff, TokenBucket};
use crate::metadata::refusals::Refusals;
use crate::metadata::version::{Freshness, ROUND};
use crate::targets::{TemplateCache, UnprotectedReason};

/// How often a copy that may be out of date is replaced in any case.
const PERIOD: Duration = Duration::from_secs(5 * 60);
/// Dumps before their time. One that finds a change is free, and a quick one counts for a part.
const EARLY_DUMPS: u32 = 4;
/// A slower dump shows a large cluster, which many proxies must not ask in the same moment.
const QUICK: Duration = Duration::from_millis(500);
/// So they spread their dumps over this many times the excess.
const SPREAD: f64 = 100.0;
const LEAST_SHARE: f64 = 0.1;
/// The UUID keeps the reply from being empty.
const PATH: &str = "/_cluster/state/metadata?filter_path=metadata.cluster_uuid,metadata.ingest,\
    metadata.templates.*.order,metadata.templates.*.index_patterns,metadata.templates.*.settings,\
    metadata.templates.*.mappings._routing,metadata.templates.*.mappings.*._routing,\
    metadata.*_template.*.*.index_patterns,metadata.*_template.*.*.priority,\
    metadata.*_template.*.*.composed_of,metadata.*_template.*.*.template.settings,\
    metadata.*_template.*.*.template.mappings._routing,\
    metadata.*_template.*.*.template.mappings.*._routing";

#[derive(Default, Deserialize)]
struct State {
    metadata: Option<TemplateCache>,
}

struct Copy {
    templates: Arc<TemplateCache>,
    asked: Instant,
    /// When it was first found to be possibly out of date.
    doubted: Option<Instant>,
    /// How long after that the next dump may begin.
    delay: Duration,
}

struct Dumps {
    latest: Option<Copy>,
    early: TokenBucket,
    backoff: Backoff,
    /// Why the latest dump failed.
    miss: Miss,
}

/// The lock is held during a dump, so that concurrent look-ups make one call.
pub(super) struct SharedDump(Mutex<Dumps>);

/// What a look-up wants of the copy.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    /// An older copy will do for a while.
    Recheck,
    /// Something is likely to be newer than the copy.
    News,
}

impl Default for SharedDump {
    fn default() -> Self {
        let (early, backoff) = (TokenBucket::new(EARLY_DUMPS, PERIOD), Backoff::default());
        Self(Dumps { latest: None, early, backoff, miss: Miss::NoAnswer }.into())
    }
}

impl SharedDump {
    /// The copy, and if it may be out of date, how soon to ask again. One from before
    /// `templates_changed` is known to be.
    pub async fn get(
        &self,
        (api, refusals): (Api<'_>, &Refusals),
        freshness: Freshness,
        templates_changed: Instant,
        need: Need,
    ) -> Result<(Arc<TemplateCache>, Option<Duration>), Miss> {
        let dumps = &mut *self.0.lock().await;
        let (now, current_from) = (Instant::now(), freshness.current_from);
        let is_known_old = |copy: &Copy| copy.asked < templates_changed;
        let is_current = |copy: &Copy| copy.asked >= current_from && !is_known_old(copy);
        let may_be_early = (freshness.is_quiet || need == Need::News) && dumps.early.has_token(now);
        let is_due = |copy: &mut Copy| {
            if is_current(copy) || is_known_old(copy) {
                return is_known_old(copy);
            }
            let has_waited = now >= *copy.doubted.get_or_insert(now) + copy.delay;
            has_waited && (may_be_early || now >= copy.asked + PERIOD)
        };
        if dumps.latest.as_mut().is_none_or(is_due) && dumps.backoff.is_over(now) {
            match refusals.call(api, read).await {
                Ok(templates) => dumps.store(now, templates),
                // Other credentials may do better, and an unreachable cluster was not burdened.
                Err(Miss::Denied(cause)) if cause.is_refusal() => return Err(cause.into()),
                Err(Miss::Unreachable) => return Err(Miss::Unreachable),
                Err(miss) => {
                    dumps.backoff.fail(Instant::now(), PERIOD);
                    dumps.miss = miss;
                }
            }
        }
        let copy = dumps.latest.as_ref().ok_or_else(|| dumps.miss.clone())?;
        let left = copy.doubted.and_then(|at| (at + copy.delay).checked_duration_since(now));
        Ok((copy.templates.clone(), (!is_current(copy)).then(|| left.unwrap_or(ROUND).min(ROUND))))
    }
}

async fn read(api: Api<'_>) -> Result<TemplateCache, Miss> {
    let state: State = api.read(PATH, STATE).await?;
    Ok(state.metadata.ok_or(UnprotectedReason::Unreadable(STATE))?)
}

impl Dumps {
    fn store(&mut self, asked: Instant, templates: TemplateCache) {
        let was_in_vain = |old: &Copy| asked < old.asked + PERIOD && *old.templates == templates;
        if self.latest.as_ref().is_some_and(was_in_vain) {
            self.early.take(asked, asked.elapsed().div_duration_f64(QUICK).clamp(LEAST_SHARE, 1.0));
        }
        let spread = asked.elapsed().saturating_sub(QUICK).mul_f64(SPREAD).min(PERIOD);
        let delay = spread.mul_f64(fastrand::f64());
        self.latest = Some(Copy { templates: templates.into(), asked, doubted: None, delay });
        self.backoff = Backoff::default();
    }
}
