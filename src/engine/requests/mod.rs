//! The table of open requests: the state of each, their order per document, and their deadlines.

mod order;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

use self::order::Order;
use super::batch::{BatchEntry, BatchId, RequestId};
use super::finished::{End, Finished};
use super::progress::Progress;
use super::verdict::RetryCause;
use crate::bulk::Failure;
use crate::request::{Payload, Presence};
use crate::stats::Unanswered;

/// How long an attempt that may still be running is given to take effect. A repeat that came
/// sooner could be answered 409 before the first attempt was on disk.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);
/// How long the cluster waits for a shard by default, as it would have for a direct write.
const CLUSTERS_TIMEOUT: Duration = Duration::from_secs(60);
/// The most time that goes into finding out which of a request's own items is whose.
const MAX_MATCHING_TIME: Duration = Duration::from_secs(5);
/// Or identical requests that are sent on purpose to a slow cluster could end each other for ever.
const MAX_INTERRUPTIONS: u8 = 3;

pub struct Request<W> {
    /// `None` once the client has been answered or has left.
    waiter: Option<W>,
    pub payload: Arc<Payload>,
    arrived: Instant,
    state: RequestState,
    /// With the batch while it is in flight, and here too only if it may have to be repeated.
    progress: Option<Arc<Progress>>,
    /// The batch of its latest attempt.
    batch: BatchId,
    /// The batch that hung, if it has been repeated.
    hung_batch: Option<BatchId>,
    /// More than one if it was repeated while a batch hung.
    attempts_out: usize,
    /// An attempt may take effect until then, so later writes to its documents have to wait.
    settled_at: Option<Instant>,
    /// When it was first sent again to tell its items apart.
    matching_since: Option<Instant>,
    /// It has been found to have outlived its hold.
    is_overdue: bool,
    /// Some action has been sent without the id that it had.
    has_lost_ids: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum RequestState {
    /// Held by one of the operator's caps. Every request starts here.
    Capped,
    /// Behind an earlier request on one of its documents.
    Blocked,
    Queued,
    InFlight,
    /// Backing off, or waiting for an earlier attempt to settle.
    PausedUntil(Instant),
}

/// `W` is whatever the driver needs to deliver an answer.
pub struct Requests<W> {
    table: SlotMap<RequestId, Request<W>>,
    order: Order,
    /// Set while `order` has work left.
    order_due: Option<Instant>,
    paused: BTreeSet<(Instant, RequestId)>,
    /// Set while draining: no hold lasts longer.
    last_call: Option<Instant>,
}

impl<W> Requests<W> {
    pub fn new() -> Self {
        let (table, order, paused) = Default::default();
        Self { table, order, order_due: None, paused, last_call: None }
    }

    pub fn insert(&mut self, arrived: Instant, payload: Payload, waiter: W) -> RequestId {
        self.table.insert(Request {
            waiter: Some(waiter),
            payload: Arc::new(payload),
            arrived,
            state: RequestState::Capped,
            progress: None,
            batch: BatchId::default(),
            hung_batch: None,
            attempts_out: 0,
            settled_at: None,
            matching_since: None,
            is_overdue: false,
            has_lost_ids: false,
        })
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// `None` if the request is gone, or its client is.
    pub fn state(&self, id: RequestId) -> Option<RequestState> {
        self.table.get(id).filter(|request| request.waiter.is_some()).map(|request| request.state)
    }

    pub fn payload(&self, id: RequestId) -> &Arc<Payload> {
        &self.table[id].payload
    }

    pub fn progress(&self, id: RequestId) -> Option<&Progress> {
        self.table[id].progress.as_deref()
    }

    /// Whether its next attempt may run twice at no harm.
    pub fn is_repeatable(&self, id: RequestId) -> bool {
        self.payload(id).is_repeatable == Some(true)
            && self.progress(id).is_none_or(|progress| progress.next_keeps_ids)
    }

    pub fn is_in_flight(&self, id: RequestId) -> bool {
        self.table[id].state == RequestState::InFlight
    }

    pub fn has_attempts_out(&self, id: RequestId) -> bool {
        self.table[id].attempts_out > 0
    }

    /// Whether the request's client waits for the reply to `batch`.
    pub fn waits_for(&self, id: RequestId, batch: BatchId) -> bool {
        self.state(id) == Some(RequestState::InFlight) && self.table[id].batch == batch
    }

    /// The size of its next attempt.
    pub fn next_bytes(&self, id: RequestId) -> usize {
        self.progress(id).map_or(self.payload(id).body.len(), |progress| progress.next_bytes)
    }

    pub fn order(&self) -> &Order {
        &self.order
    }

    pub fn join_order(&mut self, id: RequestId) {
        self.order.join(id, self.table[id].payload.order_keys.clone());
    }

    /// Returns the requests that may no longer wait for a document.
    pub fn step_order(&mut self, now: Instant) -> Vec<RequestId> {
        let freed = self.order.step();
        self.order_due = self.order.has_changes().then_some(now);
        freed
    }

    /// Marks the request as queued, unless it has to wait for a document. Tells which.
    pub fn try_queue(&mut self, id: RequestId) -> bool {
        let is_free = self.order.awaited(id) == 0;
        self.set_state(id, if is_free { RequestState::Queued } else { RequestState::Blocked });
        is_free
    }

    fn set_state(&mut self, id: RequestId, state: RequestState) {
        if let RequestState::PausedUntil(until) =
            std::mem::replace(&mut self.table[id].state, state)
        {
            self.paused.remove(&(until, id));
        }
        if let RequestState::PausedUntil(until) = state {
            self.paused.insert((until, id));
        }
    }

    /// If `may_be_repeated`, the request keeps the progress that a repeat would start from.
    pub fn start_attempt(
        &mut self,
        now: Instant,
        id: RequestId,
        may_be_repeated: bool,
        hangs_on_neighbour: impl FnOnce(BatchId, &Payload) -> bool,
    ) -> (BatchEntry, Option<Arc<Progress>>) {
        let request = &mut self.table[id];
        let is_repeat = request.attempts_out > 0;
        request.hung_batch = is_repeat.then(|| request.hung_batch.unwrap_or(request.batch));
        let trusts_conflicts =
            request.hung_batch.is_none_or(|it| hangs_on_neighbour(it, &request.payload));
        // A wait for a refresh may never end, and would keep its documents from everyone.
        if request.payload.route.endpoint.waits_for_refresh {
            self.order.leave(id);
        }
        // If its client leaves now, the ids that it is about to get have to be remembered. If
        // it is withdrawn to the spool, what has been stored must not go there.
        let keeps_progress = may_be_repeated
            || request.payload.has_fallback
            || request.progress.as_ref().is_some_and(|it| !it.other_ids.is_empty());
        request.has_lost_ids |= request.progress.as_ref().is_some_and(|it| !it.next_keeps_ids);
        request.state = RequestState::InFlight;
        request.attempts_out += 1;
        let progress =
            if keeps_progress { request.progress.clone() } else { request.progress.take() };
        let patience = (request.payload.client.profile.hold / 4).min(MAX_MATCHING_TIME);
        let is_late = progress.as_ref().is_some_and(|it| it.was_unmatched)
            && now >= *request.matching_since.get_or_insert(now) + patience;
        let refs = progress.as_ref().map(|progress| progress.next.clone());
        let payload = request.payload.clone();
        (BatchEntry { request: id, payload, refs, is_late, is_repeat, trusts_conflicts }, progress)
    }

    pub fn set_batch(&mut self, id: RequestId, batch: BatchId) {
        self.table[id].batch = batch;
    }

    /// The request's last attempt may still be running in the cluster.
    pub fn note_unsettled(&mut self, now: Instant, id: RequestId) {
        self.table[id].settled_at = Some(now + SETTLE_TIME);
    }

    /// Returns false for an attempt that a repeat has taken over from.
    pub fn end_attempt(&mut self, id: RequestId, batch: BatchId) -> bool {
        let request = &mut self.table[id];
        request.attempts_out -= 1;
        if request.batch == batch {
            request.state = RequestState::Blocked;
        }
        request.batch == batch
    }

    /// Returns the progress that it had.
    pub fn set_progress(
        &mut self,
        id: RequestId,
        progress: Option<Arc<Progress>>,
    ) -> Option<Arc<Progress>> {
        std::mem::replace(&mut self.table[id].progress, progress)
    }

    /// Makes later writes to these documents wait for the request's attempts that are still out.
    pub fn hold(&mut self, id: RequestId, order_keys: Arc<[u64]>) {
        self.order.join(id, order_keys);
    }

    pub fn release(&mut self, id: RequestId, order_keys: Arc<[u64]>) {
        self.order.release(id, order_keys);
    }

    /// Pauses the request for `backoff`, and until its last attempt has settled, so that the rest
    /// of a split request cannot overtake a part. Returns false if it need not wait at all.
    pub fn pause(&mut self, now: Instant, id: RequestId, backoff: Option<Duration>) -> bool {
        let settled_at = self.table[id].settled_at.filter(|at| now < *at);
        let until = settled_at.max(backoff.map(|backoff| now + backoff));
        until.inspect(|&until| self.set_state(id, RequestState::PausedUntil(until))).is_some()
    }

    /// A request whose pause is over. The caller has to queue or remove it.
    pub fn poll_resumed(&self, now: Instant) -> Option<RequestId> {
        self.paused.first().filter(|(until, _)| *until <= now).map(|(_, id)| *id)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.order_due.or(self.paused.first().map(|(until, _)| *until))
    }

    /// The request keeps its place in the order of its documents.
    pub fn replace(&mut self, id: RequestId, payload: Payload) {
        self.table[id].payload = Arc::new(payload);
        self.table[id].progress = None;
    }

    /// `None` if the request has been answered already.
    pub fn cancel(&mut self, id: RequestId) -> Option<Finished> {
        Some(self.abandon(id, |was_in_flight| End::Cancelled { was_in_flight })?.1)
    }

    /// Tells, once, that a request with ids of the proxy's is still open within `margin` of
    /// the end of its hold.
    pub fn take_overdue(&mut self, now: Instant, id: RequestId, margin: Duration) -> bool {
        let Request { waiter, payload, arrived, is_overdue, .. } = &mut self.table[id];
        let is_news = !*is_overdue
            && now + margin >= *arrived + payload.client.profile.hold
            && waiter.is_some()
            && payload.ids.block.is_some();
        *is_overdue |= is_news;
        is_news
    }

    /// Ends a request as if its client had left. `None` within its hold, or if that client, should it still be
    /// there, could not send all of it again at no harm.
    pub fn give_up(&mut self, now: Instant, id: RequestId) -> Option<(W, Finished)> {
        self.state(id)?;
        let request = &self.table[id];
        let is_untried = request.attempts_out == 0 && request.progress.is_none();
        let is_repeatable = request.payload.is_repeatable == Some(true) && !request.has_lost_ids;
        let is_over = now >= request.arrived + request.payload.client.profile.hold;
        let is_spared = request.state == RequestState::InFlight
            && request.payload.ids.interruptions >= MAX_INTERRUPTIONS;
        (is_over && !is_spared && (is_untried || is_repeatable)).then_some(())?;
        self.abandon(id, |was_in_flight| End::GivenUp { was_in_flight })
    }

    /// `end` is told whether the request is in flight.
    fn abandon(&mut self, id: RequestId, end: fn(bool) -> End) -> Option<(W, Finished)> {
        let was_in_flight = self.state(id)? == RequestState::InFlight;
        self.payload(id).presence.set(Presence::Left);
        let leaders = self.order.leaders(id).filter_map(|it| self.table.get(it));
        for answered in leaders.filter(|it| it.waiter.is_none()) {
            answered.payload.presence.set(Presence::Left);
        }
        if was_in_flight {
            self.hold_own_ids(id);
        }
        self.finish(id, end(was_in_flight))
    }

    /// Takes the request's client from it, if it still has one.
    pub fn finish(&mut self, id: RequestId, end: End) -> Option<(W, Finished)> {
        let Request { waiter, payload, progress, is_overdue, .. } = &mut self.table[id];
        let finished = |waiter| {
            payload.presence.set(Presence::Answered);
            (
                waiter,
                Finished {
                    payload: payload.clone(),
                    progress: progress.take(),
                    end,
                    was_overdue: *is_overdue,
                },
            )
        };
        waiter.take().map(finished)
    }

    /// Makes whoever borrows this request's ids wait until its own attempt is over.
    fn hold_own_ids(&mut self, id: RequestId) {
        self.order.join(id, self.payload(id).ids.order_keys.clone());
    }

    /// Removes a request that has no client any more, unless an attempt may still take effect.
    pub fn try_remove(&mut self, now: Instant, id: RequestId) -> Option<Request<W>> {
        if self.table[id].state == RequestState::InFlight {
            return None;
        }
        self.set_state(id, RequestState::Blocked);
        if self.has_attempts_out(id) || self.pause(now, id, None) {
            self.hold_own_ids(id);
            return None;
        }
        self.order.leave(id);
        self.table.remove(id)
    }

    pub fn drain_by(&mut self, last_call: Instant) {
        self.last_call = Some(last_call);
    }

    /// The failure for a request whose hold has run out. A cluster that is merely slow is no
    /// reason to give up: it has to be under pressure, or to have turned this request down.
    pub fn expiry(
        &self,
        now: Instant,
        id: RequestId,
        is_under_pressure: impl FnOnce(&Payload) -> bool,
    ) -> Option<Failure> {
        let state = self.state(id).filter(|state| *state != RequestState::InFlight)?;
        let (client, cause) =
            (&self.payload(id).client, self.progress(id).and_then(|it| it.retry_cause));
        let hold = match cause {
            None | Some(RetryCause::Unavailable) => client.profile.hold,
            Some(_) => client.hold_after_refusal(),
        };
        let is_capped = state == RequestState::Capped;
        let is_owed_attempt = self.progress(id).is_some_and(|it| it.is_owed_attempt)
            && now < self.table[id].arrived + CLUSTERS_TIMEOUT;
        let was_turned_down = cause.is_some() && !is_owed_attempt;
        let is_over = now >= self.table[id].arrived + hold
            && (is_capped || was_turned_down || is_under_pressure(self.payload(id)));
        let reason = match self.last_call {
            Some(last_call) if is_over || now >= last_call => {
                "not written: bulkweir is shutting down".into()
            }
            _ if !is_over => return None,
            _ => format!(
                "not written: {} no room within this client's hold of {}",
                if is_capped { "a `rate` in bulkweir's settings left" } else { "the cluster had" },
                humantime::format_duration(hold)
            ),
        };
        Some(Failure::own(429, "bulkweir_overloaded_exception", &reason, None))
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.table.keys()
    }

    pub fn unanswered(&self, now: Instant) -> Vec<Unanswered> {
        let describe = |request: &Request<W>| Unanswered {
            account: request.payload.stats.account(0).cloned(),
            age: now.duration_since(request.arrived),
            has_cap: request.payload.share.cap.is_some(),
            is_in_flight: request.state == RequestState::InFlight,
            is_capped: request.state == RequestState::Capped,
        };
        self.table.values().filter(|request| request.waiter.is_some()).map(describe).collect()
    }
}
