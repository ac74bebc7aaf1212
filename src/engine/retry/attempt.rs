//! Records one attempt in a request's progress, and sets the terms of the next.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;

use super::report::{Next, RequestResult};
use super::shape::{choose_shape, is_safe_in_parts};
use crate::bulk::{Failure, Identity, Item};
use crate::client::ItemErrors;
use crate::engine::batch::{BatchEntry, Terms};
use crate::engine::progress::{ActionOutcome, ActionRef, FailedAs, Progress};
use crate::engine::verdict::{RetryCause, UnknownCause, Verdict};
use crate::request::{Payload, Response};
use crate::stats::Count;

/// How often a request with a batch to itself may meet an unexplained server error.
const MAX_SERVER_ERRORS: u32 = 3;
/// From this many failures in a row, what is in the batch is as likely a cause as the cluster.
const HALVE_FROM_FAILURES: u32 = 3;
/// How often the proxy's short `timeout` may end a request's attempt, as a slow mapping update does.
const MAX_SHORT_TIMEOUTS: u32 = 2;
/// Even with the most jitter, this is as long as such clients pause before their first retry.
const CLIENTS_BACKOFF: Duration = Duration::from_millis(200);
const SMALLEST_PART_BYTES: usize = 256 * 1024;

/// One request's part in one batch.
pub struct Attempt<'a> {
    pub entry: &'a BatchEntry,
    pub terms: &'a Terms,
    pub progress: Progress,
    /// The positions of the actions that are in doubt only because this is a repeat, sorted.
    repeated: Vec<usize>,
    /// The requests in the batch, this one included.
    pub batch_requests: usize,
    /// How many of its actions got no item that is known to be theirs.
    unmatched: usize,
    has_setback: bool,
    waits_out_write_blocks: OnceCell<bool>,
    /// The verdicts that call for another attempt, each once.
    reasons: Vec<Verdict>,
}

impl<'a> Attempt<'a> {
    /// One for each request of a batch.
    pub fn all(
        entries: &'a [BatchEntry],
        terms: &'a Terms,
        progress: Vec<Option<Arc<Progress>>>,
    ) -> Vec<Self> {
        let new = |(entry, progress): (&'a BatchEntry, Option<Arc<Progress>>)| {
            let mut progress =
                progress.map_or_else(|| Progress::new(&entry.payload), Arc::unwrap_or_clone);
            progress.other_ids.clear();
            let mut repeated = Vec::new();
            for ActionRef { position, .. } in entry.action_refs() {
                let state = &mut progress.states[position];
                state.failed_as = None;
                if entry.is_repeat && !std::mem::replace(&mut state.maybe_written, true) {
                    repeated.push(position);
                }
            }
            Self {
                entry,
                terms,
                repeated,
                progress,
                batch_requests: entries.len(),
                unmatched: 0,
                has_setback: false,
                waits_out_write_blocks: OnceCell::new(),
                reasons: Vec::new(),
            }
        };
        entries.iter().zip(progress).map(new).collect()
    }

    pub fn payload(&self) -> &'a Payload {
        &self.entry.payload
    }

    /// Whether the client has said how long it will wait for shards, and the cluster has waited.
    pub fn has_run_to_clients_timeout(&self) -> bool {
        self.payload().route.endpoint.timeout.is_some() && self.terms.short_timeout.is_none()
    }

    /// Whether the action is in doubt only for the attempt that this one repeats.
    pub fn is_first_repeat(&self, position: usize) -> bool {
        self.repeated.binary_search(&position).is_ok()
    }

    /// The action is refused for what it is, so the attempt that this one repeats cannot store it.
    pub fn note_invalid(&mut self, position: usize) {
        if self.is_first_repeat(position) {
            self.progress.states[position].maybe_written = false;
        }
    }

    /// What a reply's verdict means, given that the wait which it ended may have been the proxy's.
    pub fn given_timeout(&self, verdict: Verdict) -> Verdict {
        match (verdict, self.terms.short_timeout) {
            (Verdict::NotWritten(RetryCause::Unavailable), Some(_)) => Verdict::CutShort,
            _ => verdict,
        }
    }

    pub fn waits_out_write_blocks(&self) -> bool {
        let payload = self.payload();
        *self.waits_out_write_blocks.get_or_init(|| {
            payload.client.profile.item_errors.of(&payload.actions) == ItemErrors::Drops
                && is_safe_in_parts(payload)
        })
    }

    /// Whether a smaller or later attempt could end otherwise.
    pub fn is_worth_retrying(&self, verdict: Verdict) -> bool {
        match verdict {
            Verdict::Stored | Verdict::Refused => false,
            Verdict::Suspect => self.batch_requests > 1,
            Verdict::TooLarge => self.batch_requests > 1 || self.entry.len() > 1,
            Verdict::Unknown(UnknownCause::ServerError) => {
                self.batch_requests > 1 || self.progress.server_errors + 1 < MAX_SERVER_ERRORS
            }
            Verdict::Unknown(UnknownCause::NoPrimary) => !self.has_run_to_clients_timeout(),
            Verdict::Unknown(UnknownCause::Unexplained) => false,
            Verdict::NotWritten(_) | Verdict::Unknown(_) => true,
            Verdict::IdRefused | Verdict::CutShort | Verdict::DeadShard | Verdict::Unmatched => {
                true
            }
        }
    }

    pub fn note_reason(&mut self, verdict: Verdict) {
        if !self.reasons.contains(&verdict) {
            self.reasons.push(verdict);
        }
    }

    /// Leaves an action open for another attempt.
    pub fn retry(&mut self, position: usize, verdict: Verdict) {
        self.note_reason(verdict);
        self.unmatched += usize::from(verdict == Verdict::Unmatched);
        if verdict == Verdict::IdRefused {
            let state = &mut self.progress.states[position];
            (state.without_id, state.was_id_refused) = (true, true);
        }
        let Payload { stats, actions, .. } = self.payload();
        let target = actions.list[position].target();
        match verdict {
            Verdict::NotWritten(RetryCause::IndexBlocked) => stats.add(target, Count::Blocked, 1),
            Verdict::NotWritten(RetryCause::Unavailable) => {}
            Verdict::NotWritten(_) => stats.add(target, Count::Rejected, 1),
            _ => {}
        }
    }

    /// Records that an action has failed for a passing reason, whether or not it is retried.
    pub fn note_setback(
        &mut self,
        position: usize,
        shape: FailedAs,
        failure: impl FnOnce() -> Failure,
    ) {
        if !std::mem::replace(&mut self.has_setback, true) {
            self.progress.setbacks.clear();
        }
        self.progress.states[position].failed_as = Some(shape);
        let target = self.payload().actions.list[position].target();
        self.progress.setbacks.entry(target).or_insert_with(failure);
    }

    /// Ends an action with an item in the proxy's words.
    pub fn fail(&mut self, position: usize, verdict: Verdict, failure: &Failure) {
        let payload = self.payload();
        self.progress.states[position].is_suspect = matches!(
            verdict,
            Verdict::Unknown(UnknownCause::ServerError | UnknownCause::Unexplained)
        );
        if verdict == Verdict::TooLarge {
            // Logstash retries a 413 or 429 for ever, and sends a 400 to its dead-letter queue.
            let size = payload.actions.list[position].span().len();
            let reason = format!("the cluster refuses this action of {size} bytes for its size");
            let own = Failure::own(400, "bulkweir_too_large_exception", &reason, Some(failure));
            return self.progress.fail(payload, position, &own);
        }
        self.progress.fail(payload, position, failure);
    }

    pub fn answer(self, response: Response) -> RequestResult {
        let payload = self.payload();
        let is_offence = !payload.is_unbatched()
            && (self.progress.server_errors > 0 || matches!(response, Response::Relayed(_)));
        let original =
            self.lacks_original_error(&response).then(|| payload.to_original()).flatten();
        let next = original.map_or(Next::Answer(response), |it| Next::Restart(it.into()));
        let (request, progress) = (self.entry.request, Some(self.progress.into()));
        RequestResult { request, progress, next, is_offence }
    }

    /// A single-document API words its errors in a way that cannot be told from a bulk's, apart
    /// from a version conflict. Where nothing was written, the original call can fetch them.
    fn lacks_original_error(&self, response: &Response) -> bool {
        if self.payload().original().is_none() || !self.payload().ids.borrowed.is_empty() {
            return false;
        }
        let state = &self.progress.states[0];
        match (response, &state.outcome) {
            // A second try of a wrong password would bring a lock-out nearer.
            (Response::Relayed(reply), _) => !reply.refuses_credentials(),
            // After a 503 the call would wait out its `timeout` a second time.
            (Response::Items { .. }, Some((ActionOutcome::Refused, item)))
                if !state.is_overtaken =>
            {
                Item::read_first(item).is_some_and(|item| !matches!(item.status, 409 | 503))
            }
            _ => false,
        }
    }

    /// Plans the next attempt, or answers if there is none. `shape` is how the batch came back.
    pub fn conclude(mut self, shape: FailedAs) -> RequestResult {
        let retry_cause = |verdict: &Verdict| match verdict {
            Verdict::NotWritten(retry_cause) => Some(*retry_cause),
            Verdict::Unknown(_) => Some(RetryCause::Unavailable),
            _ => None,
        };
        self.progress.retry_cause = self.reasons.iter().filter_map(retry_cause).max();
        self.progress.failures =
            if self.progress.retry_cause.is_some() { self.progress.failures + 1 } else { 0 };
        self.progress.moves += u32::from(self.reasons.contains(&Verdict::DeadShard));
        self.progress.timeouts += u32::from(self.reasons.contains(&Verdict::CutShort));
        self.progress.waits_for_shards |= self.progress.timeouts >= MAX_SHORT_TIMEOUTS;
        self.progress.is_owed_attempt =
            self.progress.waits_for_shards && self.terms.short_timeout.is_some();
        self.progress.was_unmatched |= self.unmatched > 0;
        // Groups grow again for as long as their items can be told apart.
        self.progress.max_actions = self
            .progress
            .max_actions
            .filter(|_| !self.entry.is_late)
            .map(|max| max.saturating_mul(2));
        for verdict in std::mem::take(&mut self.reasons) {
            self.narrow(verdict, shape == FailedAs::Request);
        }
        let payload = self.payload();
        if payload.actions.list.is_empty() || self.progress.plan_next(payload) {
            let backoff = self.progress.retry_cause.map(|it| it.backoff(self.progress.failures));
            let backoff = backoff.map(|it| it.max(self.least_backoff()));
            let next = Next::Retry { backoff, done_with: self.finished_documents() };
            let (request, progress) = (self.entry.request, Some(self.progress.into()));
            return RequestResult { request, progress, next, is_offence: false };
        }
        let response = choose_shape(payload, &self.progress, None);
        self.answer(response)
    }

    /// Each attempt at a document without an id can end in doubt, which costs some clients a re-send
    /// of the whole request. A brief fault must not meet more such attempts than it would direct.
    fn least_backoff(&self) -> Duration {
        let payload = self.payload();
        let lacks_id = |it: &ActionRef| {
            matches!(payload.actions.list[it.position].identity, Identity::Unnamed { .. })
                && !(it.with_id && payload.has_id(it.position))
        };
        let is_at_risk = payload.client.profile.item_errors == ItemErrors::Retries429
            && self.progress.next.iter().any(lacks_id);
        if is_at_risk { CLIENTS_BACKOFF } else { Duration::ZERO }
    }

    /// A request that waits on a blocked index must not keep others from its other documents.
    fn finished_documents(&self) -> Arc<[u64]> {
        let (payload, states) = (self.payload(), &self.progress.states);
        let has_ended = |action_ref: ActionRef| states[action_ref.position].outcome.is_some();
        if self.progress.retry_cause.is_none() || !self.entry.action_refs().any(has_ended) {
            return Arc::default();
        }
        let mut finished: HashSet<u64> = payload.named_documents().map(|(_, key)| key).collect();
        for (position, key) in payload.named_documents() {
            if states[position].outcome.is_none() || states[position].maybe_written {
                finished.remove(&key);
            }
        }
        let keys = payload.named_documents().map(|(_, key)| key);
        keys.filter(|key| finished.remove(key)).collect()
    }

    /// Makes the next batch smaller, where its size or another request in it may be the cause.
    fn narrow(&mut self, verdict: Verdict, failed_whole: bool) {
        let keeps_failing = failed_whole && self.progress.failures >= HALVE_FROM_FAILURES;
        // A breaker that stays open rejects any size, so splitting has to stop somewhere.
        let is_large = self.progress.next_bytes > 2 * SMALLEST_PART_BYTES;
        let may_split = || is_large && is_safe_in_parts(self.payload());
        match verdict {
            Verdict::TooLarge => self.shrink(),
            Verdict::Suspect if failed_whole => self.halve_batch(),
            Verdict::Unmatched if self.batch_requests == 1 => {
                self.progress.max_actions = Some(self.unmatched / 2);
                self.progress.max_batch_requests = Some(1);
            }
            Verdict::Suspect | Verdict::Unmatched => self.progress.max_batch_requests = Some(1),
            Verdict::Unknown(UnknownCause::ServerError) if self.batch_requests == 1 => {
                self.progress.server_errors += 1;
            }
            Verdict::Unknown(UnknownCause::ServerError) => self.halve_batch(),
            Verdict::Unknown(_) if keeps_failing => self.halve_batch(),
            Verdict::NotWritten(RetryCause::Memory) if keeps_failing && may_split() => {
                self.shrink()
            }
            Verdict::NotWritten(RetryCause::Memory) if keeps_failing => self.halve_batch(),
            _ => {}
        }
    }

    fn halve_batch(&mut self) {
        self.progress.max_batch_requests = Some((self.batch_requests / 2).max(1));
    }

    /// A request is split only once it has been refused in a batch of its own.
    fn shrink(&mut self) {
        self.halve_batch();
        if self.batch_requests == 1 {
            self.progress.max_bytes =
                Some(self.entry.encoded_bytes().min(self.progress.next_bytes) / 2);
        }
    }
}
