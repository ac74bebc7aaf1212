//! The tokio driver: feeds the engine, and carries out what it decides.

mod attempt;
mod batch_log;
mod deliver;
mod red_indices;
mod rollovers;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;

use self::batch_log::BatchLog;
use self::red_indices::RedIndices;
use self::rollovers::Rollovers;
use crate::bulk::{Digest, Op};
use crate::config::{Rules, Settings};
use crate::engine::{Counters, Engine, Epoch, Finished, IdAssigner, RequestId};
use crate::memory::{ALLOWANCE_PER_ACTION, Memory, Shortage};
use crate::metadata::{MetadataCache, Write};
use crate::offload::run_heavy;
use crate::request::{Kind, Payload, Response, UNREAD_TARGET};
use crate::stats::{RequestStats, Snapshot, StatsTable};
use crate::store::{DirectoryError, Journal};
use crate::targets::{AddedRouting, Change, Deletion, RecentWrites};
use crate::transport::Transport;

const MAX_LOOKUP_WAIT: Duration = Duration::from_secs(15);
const ID_EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
const JOURNAL_INTERVAL: Duration = Duration::from_secs(1);
/// The attempts of the process before this one may still be running for so long. A re-send that came
/// sooner could find its first copy before that is on disk.
const SETTLE_TIME: Duration = Duration::from_secs(2);

type Waiter = oneshot::Sender<Finished>;

pub struct Ingest {
    state: Mutex<State>,
    timer_moved: Notify,
    ids: Arc<IdAssigner>,
    red_indices: Arc<RedIndices>,
    rollovers: Rollovers,
    pub journal: Option<Arc<Journal>>,
    /// Until when a request waits if it may borrow an id from the journal.
    settled_at: Option<Instant>,
    /// Held while an overdue request's ids are neither with it nor in the table.
    handing_over: Mutex<()>,
    counters: Counters,
    answered: AtomicU64,
    /// Ends the attempts that are under way, at the end of a drain.
    abandon: CancellationToken,
    /// For spawning from a guard, which may be dropped while the runtime shuts down.
    runtime: Handle,
    pub rules: Arc<ArcSwap<Rules>>,
    pub upstream: Arc<Transport>,
    log: BatchLog,
    pub cache: Arc<MetadataCache>,
    pub memory: Memory,
    pub stats_table: Arc<Mutex<StatsTable>>,
    pub recent_writes: Arc<Mutex<RecentWrites>>,
}

struct State {
    engine: Engine<Waiter>,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
}

impl Ingest {
    /// Fails only if another process has the data directory.
    pub fn start(
        settings: &Settings,
        rules: Arc<ArcSwap<Rules>>,
        upstream: Arc<Transport>,
        memory: Memory,
    ) -> Result<Arc<Self>, DirectoryError> {
        // The journal has the ids of the open requests too.
        let max_ids =
            IdAssigner::capacity(&settings.limits) + settings.request_memory / ALLOWANCE_PER_ACTION;
        let open = |path| Journal::open(path, max_ids);
        let (journal, notes) = settings.data_dir.as_deref().map(open).transpose()?.unzip();
        let since_unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let epoch = Epoch { instant: Instant::now(), since_unix };
        // The standard hasher's keys come from the operating system's random source.
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        let engine = Engine::new(epoch.instant, &settings.limits, seed);
        let ids = Arc::new(IdAssigner::new(&settings.limits, epoch, seed, notes));
        let cache = MetadataCache::new(rules.clone(), upstream.clone());
        let ingest = Arc::new(Self {
            state: Mutex::new(State { engine, alarm: None }),
            timer_moved: Notify::new(),
            red_indices: RedIndices::new(upstream.clone(), ids.clone()),
            rollovers: Rollovers::new(upstream.clone(), cache.clone()),
            journal: journal.map(Arc::new),
            settled_at: (ids.remembered() > 0).then(|| epoch.instant + SETTLE_TIME),
            handing_over: Mutex::default(),
            ids,
            counters: Counters::default(),
            answered: 0.into(),
            abandon: CancellationToken::new(),
            runtime: Handle::current(),
            cache,
            rules,
            upstream,
            log: BatchLog::new(),
            stats_table: Arc::default(),
            recent_writes: Arc::default(),
            memory,
        });
        tokio::spawn(ingest.clone().run_timer());
        tokio::spawn(ingest.clone().expire_ids());
        if let Some(journal) = &ingest.journal {
            tokio::spawn(maintain(journal.clone()));
        }
        Ok(ingest)
    }

    /// Dropping the future, or the receipt before it is confirmed, means that the client has left.
    pub async fn write(
        self: &Arc<Self>,
        arrived: Instant,
        mut payload: Box<Payload>,
    ) -> Option<(Receipt<'_>, Response)> {
        payload.stats = self.request_stats(arrived, &payload);
        self.look_up(&mut payload).await;
        if let Some(at) = self.settled_at.filter(|at| arrived < *at)
            && self.ids.backlog_for(&payload).is_some()
        {
            Box::pin(tokio::time::sleep_until(at.into())).await;
        }
        if let Some(cost) = self.ids.overdue_cost(&payload) {
            payload = Box::pin(self.take_over(payload, cost)).await;
        }
        let work = payload.actions.list.len() * ALLOWANCE_PER_ACTION;
        let (cost, ingest) = (work.max(self.ids.cost(&payload)), self.clone());
        let prepare = move || {
            ingest.ids.prepare(arrived, &mut payload);
            payload
        };
        payload = run_heavy(cost, prepare).await;
        // No await until the guard exists, or a client that left would take borrowed ids with it.
        self.ids.assign(arrived, &mut payload);
        payload.share = self.rules.load().share(&payload.client.name, &payload.actions);
        self.counters.record_request(&payload);
        let (sender, receiver) = oneshot::channel();
        let id = self.drive(|engine, now| engine.handle_request(now, arrived, *payload, sender));
        let mut guard = CancelGuard { ingest: self, id: Some(id), receiver };
        let finished = Arc::new((&mut guard.receiver).await.ok()?);
        guard.id = None;
        let mut receipt = Receipt { ingest: self, finished, has_items: false, is_delivered: false };
        let (ingest, finished) = (self.clone(), receipt.finished.clone());
        let conclude = move || {
            let response = ingest.counters.record_end(&finished)?;
            response.record_results(&finished.payload);
            finished.payload.stats.settle(arrived.elapsed());
            ingest.answered.fetch_add(1, Relaxed);
            Some(response)
        };
        let response = run_heavy(work, conclude).await?;
        receipt.has_items = matches!(response, Response::Items { .. });
        Some((receipt, response))
    }

    /// Refuses the overdue requests that this one repeats, so that it can borrow their ids.
    async fn take_over(self: &Arc<Self>, payload: Box<Payload>, cost: usize) -> Box<Payload> {
        let ids = self.ids.clone();
        let (overdue, payload) =
            run_heavy(cost, move || (ids.find_overdue(Instant::now(), &payload), payload)).await;
        for id in overdue {
            let _handing_over = self.handing_over.lock();
            if let Some(finished) = self.drive(|engine, now| engine.handle_resend(now, id)) {
                self.remember_ids(&finished.into(), false);
            }
        }
        payload
    }

    /// Finds out which of the request's targets take ids, and what routing the cluster adds.
    async fn look_up(&self, payload: &mut Payload) {
        if payload.is_unbatched() {
            return;
        }
        // Half of the hold is left for the write itself, and a drain is not outlasted.
        let patience = (payload.client.profile.hold / 2).min(MAX_LOOKUP_WAIT);
        let needs_routing =
            payload.original().is_some() && payload.actions.list[0].op != Op::Delete;
        let write =
            Write { client: payload.client.key, route: &payload.route, actions: &payload.actions };
        let (id_policies, routing) = self.cache.resolve(write, needs_routing, patience).await;
        payload.id_policies = id_policies;
        // Only the cluster's own reply can show what a pipeline does to the routing.
        if matches!(routing, AddedRouting::ByPipeline)
            && let Some(original) = payload.to_original()
        {
            *payload = original;
        } else if let Kind::Single(original) = &mut payload.kind {
            original.added_routing = routing;
        }
    }

    fn request_stats(&self, now: Instant, payload: &Payload) -> RequestStats {
        let mut table = self.stats_table.lock();
        let mut open = |name: &str| (table.account(now, &payload.client.name, name), 0);
        let mut targets: Vec<_> = payload.actions.targets.iter().map(|it| open(&it.name)).collect();
        targets.extend(targets.is_empty().then(|| open(UNREAD_TARGET)));
        drop(table);
        payload.actions.runs().for_each(|(target, actions)| targets[target].1 += actions);
        RequestStats::open(targets, payload.body.len())
    }

    pub fn snapshot(&self) -> Snapshot {
        let snapshot = self.state.lock().engine.snapshot(Instant::now());
        Snapshot { remembered_ids: self.ids.remembered(), ..snapshot }
    }

    /// How many requests have been answered so far.
    pub fn answered(&self) -> u64 {
        self.answered.load(Relaxed)
    }

    /// Puts new rules in force, also for the requests that wait under a cap.
    pub fn set_rules(self: &Arc<Self>, rules: &Arc<Rules>) {
        self.rules.store(rules.clone());
        self.cache.outdate_all();
        let capped = self.state.lock().engine.capped();
        let cap = |payload: &Payload| rules.share(&payload.client.name, &payload.actions).cap;
        let caps: Vec<_> = capped.iter().map(|(id, payload)| (*id, cap(payload))).collect();
        self.drive(|engine, now| engine.handle_caps(now, caps));
    }

    /// A forwarded call, made with `credentials`, has changed the cluster.
    pub async fn note_change(self: &Arc<Self>, change: Change, credentials: Digest) {
        let now = Instant::now();
        match (change.names(), &mut *self.recent_writes.lock()) {
            (_, writes) if change.redefines => writes.note_redefinition(now),
            (Some(names), writes) => names.for_each(|name| writes.note(now, &name)),
            (None, writes) => writes.note_anywhere(now),
        }
        if change.redefines {
            self.cache.note_change(&change);
        }
        if change.deletion != Deletion::None {
            let own = self.cache.known_as(|name| change.concerns(name));
            let others = self.cache.known_as(|name| change.deletes_for_others(name));
            let ids = self.ids.clone();
            let forget = move || {
                ids.forget(now, |owner, target| match owner == Some(credentials) {
                    true => {
                        change.may_delete_anywhere()
                            || change.concerns(target)
                            || own.contains(target)
                    }
                    false => change.deletes_for_others(target) || others.contains(target),
                });
                ids.forget_outcomes(now, |index| change.may_have_deleted_from(index));
            };
            _ = tokio::task::spawn_blocking(forget).await;
            self.write_journal();
        }
    }

    /// Holds end after `hold`, and attempts that are still out after `limit` end as unknown.
    pub async fn drain(self: &Arc<Self>, hold: Duration, limit: Duration) {
        self.drive(|engine, now| engine.handle_drain(now + hold));
        tokio::time::sleep(limit).await;
        self.abandon.cancel();
    }

    /// Makes one call to the engine, under its lock, and carries out all that follows from it.
    fn drive<T>(self: &Arc<Self>, call: impl FnOnce(&mut Engine<Waiter>, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let State { engine, alarm } = &mut *state;
        let now = Instant::now();
        let result = call(engine, now);
        let late = engine.poll_late();
        let has_late = !late.is_empty();
        self.ids.note_late(late);
        // The cluster gets its next batch before the clients get their answers.
        while let Some(batch) = engine.poll_batch(now) {
            self.runtime.spawn(self.clone().attempt(batch));
        }
        // Sent under the lock, so that a client which leaves finds either its request or its answer.
        // Its guard takes the lock before it drops the receiver, so sending cannot fail.
        while let Some((waiter, finished)) = engine.poll_answer() {
            _ = waiter.send(finished);
        }
        if let Some(due) = engine.poll_timeout()
            && alarm.is_none_or(|alarm| due < alarm)
        {
            *alarm = Some(due);
            self.timer_moved.notify_one();
        }
        let _garbage = engine.take_garbage();
        drop(state);
        if has_late && self.ids.has_outcomes() {
            self.update_ids();
        }
        result
    }

    /// Keeps the ids that the client's re-send would need.
    fn remember_ids(self: &Arc<Self>, finished: &Arc<Finished>, got_items: bool) {
        let is_pending = self.ids.remember(finished, got_items);
        self.write_journal();
        if is_pending {
            self.update_ids();
        }
    }

    fn update_ids(&self) {
        let ids = self.ids.clone();
        self.runtime.spawn_blocking(move || ids.update(Instant::now()));
    }

    /// A write to the page cache takes less time than handing it to another thread would.
    fn write_journal(&self) {
        if let Some(journal) = &self.journal {
            journal.append(|| {
                self.ids.take_records(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
            });
        }
    }

    async fn run_timer(self: Arc<Self>) {
        loop {
            let alarm = self.state.lock().alarm;
            let Some(alarm) = alarm else {
                self.timer_moved.notified().await;
                continue;
            };
            // The timer would round an alarm that is due up to its next millisecond.
            tokio::task::yield_now().await;
            let moved = self.timer_moved.notified();
            if alarm <= Instant::now() || timeout_at(alarm.into(), moved).await.is_err() {
                self.state.lock().alarm = None;
                self.handle_timeout();
            }
        }
    }

    /// Also passes on what the engine and the memory budget need to know of each other.
    fn handle_timeout(self: &Arc<Self>) {
        let shortage = self.memory.check_shortage();
        let troubled = self.drive(|engine, now| {
            if shortage != Shortage::None {
                engine.handle_memory_shortage(now, shortage == Shortage::General);
            }
            engine.handle_timeout(now);
            engine.poll_troubled_targets().map(<[u64]>::to_vec)
        });
        if let Some(targets) = troubled {
            self.memory.set_troubled(&targets);
        }
    }

    async fn expire_ids(self: Arc<Self>) {
        loop {
            tokio::time::sleep(ID_EXPIRY_INTERVAL).await;
            let (ingest, work) = (self.clone(), self.ids.remembered() * ALLOWANCE_PER_ACTION);
            run_heavy(work, move || ingest.ids.update(Instant::now())).await;
        }
    }
}

async fn maintain(journal: Arc<Journal>) {
    loop {
        tokio::time::sleep(JOURNAL_INTERVAL).await;
        let journal = journal.clone();
        _ = tokio::task::spawn_blocking(move || journal.maintain()).await;
    }
}

/// Tells the engine if a client leaves while it waits for its answer.
struct CancelGuard<'a> {
    ingest: &'a Arc<Ingest>,
    /// `None` once it has the answer.
    id: Option<RequestId>,
    receiver: oneshot::Receiver<Finished>,
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        let cancelled = self.ingest.drive(|engine, now| engine.handle_cancel(now, id));
        if let Some(finished) = cancelled.or_else(|| self.receiver.try_recv().ok()).map(Arc::new) {
            self.ingest.remember_ids(&finished, false);
            self.ingest.counters.record_end(&finished);
        }
    }
}

/// An answer on its way to its client. Until the reply is handed to the connection, the client can
/// still leave without it, and its re-send then needs the ids.
pub struct Receipt<'a> {
    ingest: &'a Arc<Ingest>,
    finished: Arc<Finished>,
    has_items: bool,
    is_delivered: bool,
}

impl Receipt<'_> {
    pub fn payload(&self) -> &Arc<Payload> {
        &self.finished.payload
    }

    pub fn confirm(mut self) {
        self.is_delivered = true;
    }
}

impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        self.ingest.remember_ids(&self.finished, self.has_items && self.is_delivered);
    }
}
