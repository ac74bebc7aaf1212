//! Holds the engine behind its lock, runs its timer, and carries out what it decides.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;

use super::batch_log::BatchLog;
use super::red_indices::RedIndices;
use super::rollovers::Rollovers;
use crate::bulk::Digest;
use crate::config::{Rules, Settings};
use crate::engine::{Counters, Engine, Epoch, Finished, IdAssigner, SETTLE_TIME};
use crate::memory::{ALLOWANCE_PER_ACTION, Memory, Shortage};
use crate::metadata::MetadataCache;
use crate::offload::run_heavy;
use crate::request::Payload;
use crate::stats::{Snapshot, StatsTable};
use crate::store::{DirectoryError, Journal};
use crate::targets::{Change, Deletion, RecentWrites};
use crate::transport::Transport;

const ID_EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
const JOURNAL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) type Waiter = oneshot::Sender<Finished>;

pub struct Ingest {
    state: Mutex<State>,
    timer_moved: Notify,
    pub(super) ids: Arc<IdAssigner>,
    pub(super) red_indices: Arc<RedIndices>,
    pub(super) rollovers: Rollovers,
    pub journal: Option<Arc<Journal>>,
    /// Until when a request waits if it may borrow an id from the journal. The attempts of the process
    /// before this one may be running until then, and a re-send could find a copy that is not on disk.
    pub(super) settled_at: Option<Instant>,
    /// Held while an overdue request's ids are neither with it nor in the table.
    pub(super) handing_over: Mutex<()>,
    pub(super) counters: Counters,
    pub(super) answered: AtomicU64,
    /// Ends the attempts that are under way, at the end of a drain.
    pub(super) abandon: ArcSwap<CancellationToken>,
    /// For spawning from a guard, which may be dropped while the runtime shuts down.
    runtime: Handle,
    pub rules: Arc<ArcSwap<Rules>>,
    pub upstream: Arc<Transport>,
    pub(super) log: BatchLog,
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
            abandon: ArcSwap::default(),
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
        self.abandon.swap(Arc::default()).cancel();
    }

    /// The clients are gone, and the spool is delivered until `deadline`.
    pub fn prolong_drain(self: &Arc<Self>, deadline: Instant) {
        self.drive(|engine, _| engine.handle_drain(deadline));
    }

    /// Makes one call to the engine, under its lock, and carries out all that follows from it.
    pub(super) fn drive<T>(
        self: &Arc<Self>,
        call: impl FnOnce(&mut Engine<Waiter>, Instant) -> T,
    ) -> T {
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
    pub(super) fn remember_ids(self: &Arc<Self>, finished: &Arc<Finished>, got_items: bool) {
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
    pub(super) fn write_journal(&self) {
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
