//! The tokio driver: feeds the engine, and carries out what it decides.

mod batch_log;
mod deliver;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use self::batch_log::BatchLog;
use crate::bulk::{CallError, Op};
use crate::config::{Rules, Settings};
use crate::engine::{
    Answer, Batch, Delivery, Engine, Epoch, Original, Payload, RequestId, Response, TargetFeedback,
    UnknownCause,
};
use crate::memory::{ALLOWANCE_PER_ACTION, Memory};
use crate::metadata::{MetadataCache, Write};
use crate::offload::run_heavy;
use crate::stats::{RequestStats, Snapshot, StatsTable, Wait};
use crate::targets::{AddedRouting, Change, RecentWrites};
use crate::transport::Transport;

/// The index in the account of a bulk that goes untouched.
const UNREAD_TARGET: &str = "(not read)";
const MAX_LOOKUP_WAIT: Duration = Duration::from_secs(15);

pub struct Ingest {
    state: Mutex<State>,
    timer_moved: Notify,
    /// Ends the attempts that are under way, at the end of a drain.
    abandon: CancellationToken,
    rules: Arc<ArcSwap<Rules>>,
    upstream: Arc<Transport>,
    log: BatchLog,
    pub cache: Arc<MetadataCache>,
    pub memory: Memory,
    pub stats_table: Arc<Mutex<StatsTable>>,
    pub recent_writes: Arc<Mutex<RecentWrites>>,
}

struct State {
    engine: Engine<oneshot::Sender<Answer>>,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
}

impl Ingest {
    pub fn start(
        settings: &Settings,
        rules: Arc<ArcSwap<Rules>>,
        upstream: Arc<Transport>,
        memory: Memory,
    ) -> Arc<Self> {
        let since_unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let epoch = Epoch { instant: Instant::now(), since_unix };
        // The standard hasher's keys come from the operating system's random source.
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        let ingest = Arc::new(Self {
            state: Mutex::new(State {
                engine: Engine::new(settings.limits.clone(), epoch, seed),
                alarm: None,
            }),
            timer_moved: Notify::new(),
            abandon: CancellationToken::new(),
            cache: MetadataCache::new(rules.clone(), upstream.clone()),
            rules,
            upstream,
            log: BatchLog::new(),
            stats_table: Arc::default(),
            recent_writes: Arc::default(),
            memory,
        });
        tokio::spawn(ingest.clone().run_timer());
        ingest
    }

    /// Dropping the future, or the receipt before it is confirmed, tells the engine that the client
    /// has left.
    pub async fn write(
        self: &Arc<Self>,
        arrived: Instant,
        mut payload: Box<Payload>,
    ) -> Option<(Receipt<'_>, Response)> {
        payload.stats = self.request_stats(arrived, &payload);
        // Half of the hold is left for the write itself, and a drain is not outlasted.
        let patience = (payload.client.profile.hold / 2).min(MAX_LOOKUP_WAIT);
        if !payload.is_unbatched() {
            let needs_routing =
                payload.original.is_some() && payload.actions.list[0].op != Op::Delete;
            let write = Write {
                client: payload.client.key,
                route: &payload.route,
                actions: &payload.actions,
            };
            let routing;
            (payload.id_policies, routing) =
                self.cache.resolve(write, needs_routing, patience).await;
            if let Some(original) = &mut payload.original {
                original.added_routing = routing;
            }
        }
        let is_routed = |it: &Original| matches!(it.added_routing, AddedRouting::ByPipeline);
        if payload.original.as_ref().is_some_and(is_routed) {
            *payload = payload.to_original()?;
        }
        if payload.actions.has_unnamed && self.state.lock().engine.expects_resend(&payload) {
            payload = run_heavy(payload.body.len(), move || {
                payload.fingerprints();
                payload
            })
            .await;
        }
        payload.share = self.rules.load().share(&payload.client.name, &payload.actions);
        let (sender, receiver) = oneshot::channel();
        let id = self.drive(|engine, now| engine.handle_request(now, arrived, *payload, sender));
        let mut guard = CancelGuard { ingest: self, id: Some(id), receiver };
        let answer = Arc::new((&mut guard.receiver).await.ok()?);
        guard.id = None;
        let receipt = Receipt { ingest: self, answer: answer.clone(), is_delivered: false };
        let work = answer.payload.actions.list.len() * ALLOWANCE_PER_ACTION;
        let conclude = move || {
            let response = answer.response();
            response.record_results(&answer.payload);
            answer.payload.stats.settle(arrived.elapsed());
            response
        };
        Some((receipt, run_heavy(work, conclude).await))
    }

    fn request_stats(&self, now: Instant, payload: &Payload) -> RequestStats {
        let mut names: Vec<_> =
            payload.actions.targets.iter().map(|target| &*target.name).collect();
        names.extend(names.is_empty().then_some(UNREAD_TARGET));
        let mut stats_table = self.stats_table.lock();
        let mut targets: Vec<_> = names
            .iter()
            .map(|name| (stats_table.account(now, &payload.client.name, name), 0))
            .collect();
        drop(stats_table);
        payload.actions.runs().for_each(|(target, actions)| targets[target].1 += actions);
        RequestStats::open(targets, payload.body.len())
    }

    pub fn for_each_open(&self, mut visit: impl FnMut(&Payload, Duration, Wait)) {
        let state = self.state.lock();
        state
            .engine
            .unanswered(Instant::now())
            .for_each(|(payload, age, wait)| visit(payload, age, wait));
    }

    pub fn snapshot(&self) -> Snapshot {
        self.state.lock().engine.snapshot(Instant::now())
    }

    /// Puts new rules in force, also for the requests that wait under a cap.
    pub fn set_rules(self: &Arc<Self>, rules: &Arc<Rules>) {
        self.rules.store(rules.clone());
        self.cache.outdate_all();
        let cap_of = |payload: &Payload| rules.share(&payload.client.name, &payload.actions).cap;
        self.drive(|engine, now| engine.handle_new_rules(now, cap_of));
    }

    /// A forwarded call has changed the cluster.
    pub fn note_change(&self, change: &Change) {
        let (mut writes, now) = (self.recent_writes.lock(), Instant::now());
        match change.names() {
            _ if change.redefines => writes.note_redefinition(now),
            Some(names) => names.for_each(|name| writes.note(now, &name)),
            None => writes.note_anywhere(now),
        }
        drop(writes);
        if change.redefines {
            self.cache.note_change(change);
        }
        if change.deletes_documents {
            let known = self.cache.concerned_by(change);
            let is_gone = |target: &str| change.concerns(target) || known.contains(target);
            self.state.lock().engine.handle_deletion(is_gone);
        }
    }

    /// Holds end after `hold`, and attempts that are still out after `limit` end as unknown.
    pub async fn drain(self: &Arc<Self>, hold: Duration, limit: Duration) {
        self.drive(|engine, now| engine.handle_drain(now + hold));
        tokio::time::sleep(limit).await;
        self.abandon.cancel();
    }

    /// Makes one call to the engine, and carries out all that follows from it.
    fn drive<T>(
        self: &Arc<Self>,
        call: impl FnOnce(&mut Engine<oneshot::Sender<Answer>>, Instant) -> T,
    ) -> T {
        let mut state = self.state.lock();
        let State { engine, alarm } = &mut *state;
        let now = Instant::now();
        let result = call(engine, now);
        // The cluster gets its next batch before the clients get their answers.
        while let Some(batch) = engine.poll_batch(now) {
            tokio::spawn(self.clone().attempt(batch));
        }
        // Sent under the lock, so that a client which leaves finds either its request or its answer.
        while let Some((waiter, answer)) = engine.poll_answer() {
            if let Err(answer) = waiter.send(answer) {
                engine.handle_delivery(now, &answer, false);
            }
        }
        if let Some(due) = engine.poll_timeout()
            && alarm.is_none_or(|alarm| due < alarm)
        {
            *alarm = Some(due);
            self.timer_moved.notify_one();
        }
        result
    }

    async fn attempt(self: Arc<Self>, batch: Batch) {
        let started = Instant::now();
        batch.record_offered();
        let delivery =
            self.abandon.run_until_cancelled(deliver::deliver(&self.upstream, &batch)).await;
        let delivery = delivery.map(|result| match result {
            Ok(reply) => Delivery::Replied(reply),
            Err(error @ CallError::NeverSent(_)) => Delivery::NeverSent(error.to_string()),
            Err(error @ CallError::MaybeSent(_)) => {
                Delivery::MaybeSent(UnknownCause::ReplyLost, error.to_string())
            }
            Err(error @ CallError::TimedOut(_)) => {
                Delivery::MaybeSent(UnknownCause::StillRunning, error.to_string())
            }
            Err(error) => Delivery::MaybeSent(UnknownCause::Unexplained, error.to_string()),
        });
        let mut delivery = delivery.unwrap_or_else(|| {
            Delivery::MaybeSent(
                UnknownCause::StillRunning,
                "bulkweir shut down before the reply came".into(),
            )
        });
        let mut reply_bytes = 0;
        if let Delivery::Replied(reply) = &mut delivery {
            reply_bytes = reply.body.len();
            if let Some(excess) = reply_bytes.checked_sub(batch.actions() * ALLOWANCE_PER_ACTION) {
                reply.body = self.memory.charge(std::mem::take(&mut reply.body), excess);
            }
        }
        let took = started.elapsed();
        batch.payloads().for_each(|payload| payload.stats.note_attempt(took));
        self.log.note_delivery(&batch, &delivery, took);
        self.note_writes(&batch, &delivery);
        let work = reply_bytes.max(batch.actions() * ALLOWANCE_PER_ACTION);
        let mut report = run_heavy(work, move || batch.classify(delivery)).await;
        for TargetFeedback { payload, target, finding } in report.target_feedback.drain(..) {
            self.cache.learn(&payload.route, &payload.actions.targets[target], finding);
        }
        self.log.note_signal(report.signal());
        self.drive(|engine, now| engine.handle_report(now, report));
    }

    /// The requests of a batch all have the same targets.
    fn note_writes(&self, batch: &Batch, delivery: &Delivery) {
        let was_kept_out = match delivery {
            Delivery::NeverSent(_) => true,
            Delivery::MaybeSent(..) => false,
            Delivery::Replied(reply) => {
                reply.refuses_credentials() || reply.status == StatusCode::FORBIDDEN
            }
        };
        // Or anyone could end the leases of others.
        if was_kept_out {
            return;
        }
        let (mut writes, now) = (self.recent_writes.lock(), Instant::now());
        match batch.payloads().next().map(|payload| &payload.actions.targets[..]) {
            None | Some([]) => writes.note_anywhere(now),
            Some(targets) => targets.iter().for_each(|target| writes.note(now, &target.name)),
        }
    }

    async fn run_timer(self: Arc<Self>) {
        loop {
            let alarm = self.state.lock().alarm;
            let Some(alarm) = alarm else {
                self.timer_moved.notified().await;
                continue;
            };
            if tokio::time::timeout_at(alarm.into(), self.timer_moved.notified()).await.is_err() {
                self.state.lock().alarm = None;
                let is_short = self.memory.check_shortage();
                self.drive(|engine, now| {
                    if is_short {
                        engine.handle_memory_shortage(now);
                    }
                    engine.handle_timeout(now);
                });
            }
        }
    }
}

/// A client's wait for its answer.
struct CancelGuard<'a> {
    ingest: &'a Arc<Ingest>,
    /// `None` once it has the answer.
    id: Option<RequestId>,
    receiver: oneshot::Receiver<Answer>,
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        self.ingest.drive(|engine, now| {
            if !engine.handle_cancel(now, id)
                && let Ok(answer) = self.receiver.try_recv()
            {
                engine.handle_delivery(now, &answer, false);
            }
        });
    }
}

/// An answer on its way to its client. Until the reply is handed to the connection, the client can
/// still leave without it, and its re-send then needs the ids.
pub struct Receipt<'a> {
    ingest: &'a Arc<Ingest>,
    answer: Arc<Answer>,
    is_delivered: bool,
}

impl Receipt<'_> {
    pub fn payload(&self) -> &Arc<Payload> {
        &self.answer.payload
    }

    pub fn confirm(mut self) {
        self.is_delivered = true;
    }
}

impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        let Self { ingest, answer, is_delivered } = self;
        if !(*is_delivered && answer.is_all_stored()) {
            ingest.drive(|engine, now| engine.handle_delivery(now, answer, *is_delivered));
        }
    }
}
