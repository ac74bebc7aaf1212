//! What the spool's tasks share: the queues, the room on the disk, and the dead letters.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use metrics::Counter;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tracing::{error, warn};

use super::logins::Logins;
use super::owner::Owner;
use super::queue::Queue;
use super::room::{Reservations, Room};
use super::round::MAX_PART_BYTES;
use super::writer::Writer;
use crate::bulk::Digest;
use crate::config::Settings;
use crate::ingest::Ingest;
use crate::offload::run_blocking;
use crate::stats::{RateLimitedLog, counter};
use crate::store::spool::{DataDirectory, Log, MAX_SEGMENT_BYTES, QueueKey, Volume};
use crate::store::{DeadLetters, DirectoryError, Letter};

/// Space comes back a segment at a time, so the size limit has room for at least this many.
const LEAST_SEGMENTS: u64 = 16;
pub const MAX_QUEUES: usize = 4096;
/// The rounds of all queues together take this part of the memory budget.
const ROUNDS_DIVISOR: usize = 4;
/// One document is listed for each so many bytes of the budget. Its entry takes about 32.
const BUDGET_PER_DOCUMENT: usize = 1024;

pub struct Spool {
    pub(super) ingest: Arc<Ingest>,
    pub(super) volume: Arc<Volume>,
    pub(super) writer: Writer,
    pub(super) logins: Logins,
    pub(super) queues: Mutex<BTreeMap<QueueKey, Arc<Queue>>>,
    list_room: Arc<AtomicUsize>,
    /// The most that segments and dead letters may take together.
    pub(super) max_bytes: u64,
    reservations: Reservations,
    /// Some queue has been delivered further, or has given up its files.
    pub(super) progress: Notify,
    /// In KiB, of which it has `round_kib`.
    pub(super) round_memory: Semaphore,
    pub(super) round_kib: usize,
    pub(super) part_bytes: usize,
    /// Locked so that only one thread waits while a command has the file.
    letters: Arc<tokio::sync::Mutex<DeadLetters>>,
    pub(super) letter_bytes: AtomicU64,
    /// For [`DeadLetters::note_cluster`].
    cluster: Arc<str>,
    /// When a write last found no room.
    pub(super) last_full: Mutex<Option<Instant>>,
    /// When the disk last failed and how, unless it has worked since.
    pub(super) last_failure: Mutex<Option<(Instant, String)>>,
    pub(super) counters: Counters,
    pub(super) logs: Logs,
}

pub(super) struct Counters {
    pub letters: Counter,
    pub dropped_letters: Counter,
    pub damaged: Counter,
}

#[derive(Default)]
pub(super) struct Logs {
    disk: RateLimitedLog,
    letters: RateLimitedLog,
    pub dropped_letters: RateLimitedLog,
    pub header: RateLimitedLog,
}

pub fn since_unix() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The spool's files, found and locked.
pub struct Opened {
    volume: Arc<Volume>,
    logs: Vec<Log>,
    letters: DeadLetters,
    writer: Writer,
}

impl Opened {
    /// `None` without a data directory. It must be called before the journal has locked the directory.
    pub fn open(settings: &Settings) -> Result<Option<Self>, DirectoryError> {
        let Some(path) = &settings.data_dir else { return Ok(None) };
        let disk = match DataDirectory::open(path) {
            Ok(disk) => disk,
            Err(cause @ DirectoryError::Locked) => return Err(cause),
            Err(cause) if settings.rules.needs_data_dir() => return Err(cause),
            // The journal goes on without the directory, and says why.
            Err(_) => return Ok(None),
        };
        let segment_bytes = (settings.spool_bytes / LEAST_SEGMENTS).min(MAX_SEGMENT_BYTES);
        let (volume, logs) = Volume::open(Box::new(disk), segment_bytes)?;
        Ok(Some(Self { volume, logs, letters: DeadLetters::at(path), writer: Writer::start()? }))
    }
}

impl Spool {
    pub(super) fn new(opened: Opened, settings: &Settings, ingest: Arc<Ingest>) -> Self {
        let Opened { volume, logs, letters, writer } = opened;
        let is_secured = settings.keys.has_login()
            || logs.iter().any(|it| Owner(it.key.owner).needs_credentials());
        let seems_open = settings.lends_credentials || !is_secured;
        let list_room = Arc::new(AtomicUsize::new(settings.request_memory / BUDGET_PER_DOCUMENT));
        let queue = |log: Log| (log.key, Arc::new(Queue::new(log, list_room.clone())));
        let round_kib = settings.request_memory / ROUNDS_DIVISOR / 1024;
        let cluster: Arc<str> = settings.cluster_toml().into();
        if letters.bytes() > 0
            && let Err(cause) = letters.note_cluster(&cluster)
        {
            warn!(path = ?letters.cluster_path(), "cannot write the cluster's address: {cause}");
        }
        Self {
            logins: Logins::new(ingest.upstream.clone(), seems_open),
            ingest,
            volume,
            writer,
            queues: Mutex::new(logs.into_iter().map(queue).collect()),
            list_room,
            max_bytes: settings.spool_bytes,
            reservations: Reservations::default(),
            progress: Notify::new(),
            round_memory: Semaphore::new(round_kib),
            round_kib,
            part_bytes: MAX_PART_BYTES.min(*settings.limits.batch_bytes.end()),
            letter_bytes: letters.bytes().into(),
            letters: Arc::new(letters.into()),
            cluster,
            last_full: Mutex::default(),
            last_failure: Mutex::default(),
            counters: Counters {
                letters: counter(
                    "bulkweir_dead_letters_total",
                    "Refused actions that were kept as dead letters",
                ),
                dropped_letters: counter(
                    "bulkweir_dropped_dead_letters_total",
                    "Refused actions of ordinary writes that could not be kept",
                ),
                damaged: counter(
                    "bulkweir_spool_damaged_total",
                    "Damaged places that were found in the spool",
                ),
            },
            logs: Logs::default(),
        }
    }

    /// The queue for `key`, and whether it is new and so has no task yet.
    pub(super) fn open_queue(&self, key: QueueKey) -> (Arc<Queue>, bool) {
        let (queues, mut is_new) = (&mut *self.queues.lock(), false);
        let queue = queues.entry(key).or_insert_with(|| {
            is_new = true;
            Queue::new(Log::new(self.volume.clone(), key), self.list_room.clone()).into()
        });
        (queue.clone(), is_new)
    }

    pub(super) fn all_queues(&self) -> Vec<Arc<Queue>> {
        self.queues.lock().values().cloned().collect()
    }

    pub(super) fn queues_of(&self, Owner(owner): Owner) -> Vec<Arc<Queue>> {
        let (queues, first) = (self.queues.lock(), QueueKey { owner, target: Digest::default() });
        queues
            .range(first..)
            .take_while(|(key, _)| key.owner == owner)
            .map(|(_, it)| it.clone())
            .collect()
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.volume.used_bytes() + self.letter_bytes.load(Relaxed)
    }

    /// `None` if `bytes` more would pass the size limit.
    pub(super) fn reserve(&self, bytes: u64) -> Option<Room> {
        self.reservations.reserve(bytes, self.max_bytes.saturating_sub(self.used_bytes()))
    }

    pub(super) fn note_disk_failure(&self, cause: &io::Error) {
        *self.last_failure.lock() = Some((Instant::now(), cause.to_string()));
        if let Some(count) = self.logs.disk.note() {
            error!(count, "the spool cannot use its disk: {cause}");
        }
    }

    /// Returns once they are durable.
    pub(super) async fn keep_letters(&self, letters: Arc<Vec<Letter>>) -> io::Result<()> {
        let Some(first) = letters.first() else { return Ok(()) };
        let (file, cluster, kept) =
            (self.letters.clone().lock_owned().await, self.cluster.clone(), letters.clone());
        let append = move || {
            file.note_cluster(&cluster).and_then(|()| file.append(&kept)).map(|()| file.bytes())
        };
        self.letter_bytes.store(run_blocking(append).await?, Relaxed);
        self.counters.letters.increment(letters.len() as u64);
        if self.logs.letters.note().is_some() {
            let error = first.error_detail().unwrap_or_default().kind;
            warn!(index = ?first.index, ?error, "refused actions are kept: see `bulkweir dead-letters list`");
        }
        Ok(())
    }

    /// A command may have made their file smaller.
    pub(super) async fn measure_letters(&self) {
        let file = self.letters.clone().lock_owned().await;
        let bytes = run_blocking(move || file.bytes()).await;
        if self.letter_bytes.swap(bytes, Relaxed) > bytes {
            self.progress.notify_waiters();
        }
    }
}
