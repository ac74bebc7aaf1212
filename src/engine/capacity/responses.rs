//! What a batch's return means for the pools and for its targets: whose limit is cut, and who
//! backs off.

use std::time::{Duration, Instant};

use super::in_flight::InFlightBatch;
use super::pool::PoolKey;
use super::{Capacity, SHARED, open_pool};
use crate::engine::retry::{Report, TargetResult};
use crate::engine::verdict::{RetryCause, Verdict};
use crate::stats::{AdjustReason, TroubleCause};

/// For this long after a batch was served, its credentials count as getting through.
const GETTING_THROUGH_MEMORY: Duration = Duration::from_secs(1);

impl Capacity {
    /// Frees the permit of a batch that is back, and learns from how it went. Returns how long its
    /// lane may linger, which is half a round trip, and the slots of its pool.
    pub fn on_response(&mut self, now: Instant, report: &Report) -> (Duration, usize) {
        let Some(batch) = self.batches.remove(report.batch) else { return (Duration::ZERO, 1) };
        let (key, permit) = (batch.pool.unwrap_or(PoolKey::Unmerged), &batch.permit);
        match batch.pool {
            Some(_) => self.pool_mut(key).batches -= 1,
            None => self.refreshing -= 1,
        }
        if batch.has_slot {
            self.pool_mut(key).limiter.free_slot(now, permit);
        }
        let latency = now.duration_since(permit.sent_at);
        if !self.is_over_quota(now, &batch, report.verdict) {
            let is_general = self.note_targets(now, &batch, &report.targets);
            if let Some(verdict) = report.verdict {
                let pool = self.pool_mut(key);
                let is_served = verdict == Verdict::Stored;
                if is_served && batch.pool.is_some() {
                    // One stalled batch must not make stalls look usual, but a slower cluster has to.
                    pool.limiter.note_latency(latency.min(pool.late_after() * 2));
                }
                if batch.has_slot && (is_served || verdict.is_rejection()) {
                    pool.limiter.measure(now, permit, report.served);
                }
                self.react(now, &batch, verdict, is_general, report.sent_bytes);
            }
        }
        let limiter = &self.pool(key).limiter;
        (latency.min(limiter.latency()) / 2, limiter.slots())
    }

    /// A gateway's 429 is about one client's quota if other credentials are getting through.
    fn is_over_quota(
        &mut self,
        now: Instant,
        batch: &InFlightBatch,
        verdict: Option<Verdict>,
    ) -> bool {
        let credentials = batch.first().route.credentials;
        let other = self.served_credentials.into_iter().flatten().find(|it| it.0 != credentials);
        if verdict == Some(Verdict::Stored) {
            self.served_credentials = [Some((credentials, now)), other];
        }
        verdict == Some(Verdict::NotWritten(RetryCause::Throttled))
            && other.is_some_and(|(_, at)| now < at + GETTING_THROUGH_MEMORY)
    }

    /// Gives each target in trouble its pool, and cuts that pool's limit or has it back off.
    /// Returns whether the batch met rejections that are the cluster's and not a few targets'.
    fn note_targets(
        &mut self,
        now: Instant,
        batch: &InFlightBatch,
        targets: &[TargetResult],
    ) -> bool {
        let (permit, sent_at) = (&batch.permit, batch.permit.sent_at);
        let mut was_rejected = false;
        for &TargetResult { target, is_served, setback } in targets {
            if is_served {
                self.health.note_served(target, sent_at);
                if let Some(pool) = self.pools.get_mut(&PoolKey::Target(target)) {
                    pool.end_backoff();
                }
            }
            if setback.is_some_and(|cause| Verdict::NotWritten(cause).is_rejection()) {
                self.health.note_rejected(now, target);
                was_rejected = true;
            }
        }
        let is_general = was_rejected && self.health.is_rejection_general(now);
        for &TargetResult { target, is_served, setback } in targets {
            let Some(setback) = setback else { continue };
            let cause = match setback {
                RetryCause::IndexBlocked => TroubleCause::Blocked,
                RetryCause::Unavailable => TroubleCause::DeadShard,
                _ => TroubleCause::Rejecting,
            };
            let is_its_own = !(cause == TroubleCause::Rejecting && is_general)
                && self.health.note_trouble(now, target, cause, || batch.name_of(target));
            if !is_its_own && !self.health.is_troubled(target) {
                continue;
            }
            let pool = open_pool(&mut self.pools, now, &self.limits, target, batch);
            if cause == TroubleCause::Rejecting {
                pool.react(now, permit, Verdict::NotWritten(setback));
            }
            if !is_served {
                pool.back_off(now, sent_at, setback);
            }
            if is_its_own && self.cut_for.take_if(|it| *it == target).is_some() {
                SHARED.into_iter().for_each(|pool| self.pool_mut(pool).forget_rejections(now));
            }
        }
        is_general
    }

    fn react(
        &mut self,
        now: Instant,
        batch: &InFlightBatch,
        verdict: Verdict,
        is_general: bool,
        sent_bytes: usize,
    ) {
        let (key, route) = (batch.pool.unwrap_or(PoolKey::Unmerged), batch.first().route.key);
        if verdict.is_rejection() {
            self.rejected_batches.increment(1);
            self.last_rejection = Some(now);
        }
        let is_shared = SHARED.contains(&key);
        if verdict == Verdict::TooLarge {
            if sent_bytes / 2 < self.batch_bytes(now, key, route, usize::MAX) {
                self.route_limits.note_too_large(now, route, sent_bytes);
                self.pool_mut(key).limiter.note_change(now, AdjustReason::TooLarge);
            }
        } else if !is_shared && matches!(verdict, Verdict::Unknown(_)) {
            // A batch for a target that hangs is expected to time out.
            self.pool_mut(key).react(now, &batch.permit, verdict);
        } else if verdict.is_outage() || (is_shared && is_general) {
            if is_general {
                self.cut_for = self.health.only_rejecting();
            }
            SHARED.into_iter().for_each(|it| self.pool_mut(it).react(now, &batch.permit, verdict));
        }
    }
}
