//! What is known about the credentials that look-ups are made with, each of which is a *reader*.
//!
//! A new reader is checked with one call for the cluster state's version. Any answer but a 401 lets
//! it use what others have looked up.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use lru::LruCache;
use tokio::sync::watch;

use super::entry::Wait;
use crate::bulk::Digest;
use crate::metadata::pace::Backoff;
use crate::metadata::refusals::{LEAST_REFUSAL_MEMORY, memory};
use crate::targets::UnprotectedReason;

const MAX_READERS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
const MAX_CLIENTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_NEWCOMERS: usize = 256;
const NEWCOMER_PERIOD: Duration = Duration::from_secs(30);
/// A check that takes longer counts as passed, since ids matter most under overload.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);
/// A reader that has never had an answer is not tried on more targets than this.
const MAX_FRUITLESS: u8 = 4;

/// What a call for the version has shown about its credentials.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    ReadsVersion,
    /// They are accepted, or at least not known not to be.
    Accepted,
    Rejected,
}

#[derive(Default)]
pub struct Reader {
    /// `None` until the first check has ended.
    access: Option<Access>,
    checking: Option<Wait>,
    /// Until the next call for the version, after one has failed.
    backoff: Backoff,
    has_had_answer: bool,
    /// How many look-ups have been refused, until when that counts, and why the latest was.
    fruitless: Option<(u8, Instant, UnprotectedReason)>,
}

pub struct Readers {
    readers: LruCache<Digest, Reader>,
    /// For each client, since when it has brought how many new credentials.
    newcomers: LruCache<Digest, (Instant, usize)>,
    /// Until when a reader does not ask about the target in a slot.
    refused: LruCache<(Digest, u64), Instant>,
}

impl Reader {
    pub fn is_rejected(&self) -> bool {
        self.access == Some(Access::Rejected)
    }

    /// Why its look-ups are all refused, if they are.
    pub fn hopeless(&self, now: Instant) -> Option<&UnprotectedReason> {
        match &self.fruitless {
            _ if self.is_rejected() => Some(&UnprotectedReason::Unauthenticated),
            Some((MAX_FRUITLESS.., until, cause)) if now < *until => Some(cause),
            _ => None,
        }
    }

    pub fn reads_version(&self) -> bool {
        self.access == Some(Access::ReadsVersion)
    }

    pub fn may_ask_version(&self, now: Instant) -> bool {
        self.backoff.is_over(now)
    }

    /// Begins a check, if one is due. It ends when the sender is dropped. With `is_wanted` one is
    /// due for an accepted reader too.
    pub fn begin_check(&mut self, now: Instant, is_wanted: bool) -> Option<watch::Sender<()>> {
        let is_due = match self.access {
            None => true,
            Some(Access::Rejected) => self.backoff.is_over(now),
            Some(_) => is_wanted,
        };
        (is_due && self.checking.is_none()).then(|| {
            let (done, checking) = watch::channel(());
            self.checking = Some((checking, now + CHECK_PATIENCE));
            done
        })
    }

    pub fn wait(&self, now: Instant) -> Option<Wait> {
        self.checking.clone().filter(|(_, until)| now < *until)
    }
}

impl Default for Readers {
    fn default() -> Self {
        let (readers, refused) = (LruCache::sparse(MAX_READERS), LruCache::sparse(MAX_READERS));
        Self { readers, newcomers: LruCache::sparse(MAX_CLIENTS), refused }
    }
}

impl Readers {
    /// The reader for a client's credentials. A header that changes with each request makes new
    /// ones without end, so past a limit a client's new credentials all count as one reader.
    pub fn key(&mut self, now: Instant, credentials: Digest, client: Digest) -> Digest {
        if self.readers.contains(&credentials) {
            return credentials;
        }
        let (since, count) = self.newcomers.get_or_insert_mut(client, || (now, 0));
        if now >= *since + NEWCOMER_PERIOD {
            (*since, *count) = (now, 0);
        }
        *count += 1;
        if *count <= MAX_NEWCOMERS { credentials } else { client }
    }

    pub fn get(&mut self, key: Digest) -> &mut Reader {
        self.readers.get_or_insert_mut(key, Reader::default)
    }

    fn memory(&self) -> Duration {
        memory(LEAST_REFUSAL_MEMORY, self.readers.len())
    }

    /// `access` is `None` if the cluster did not answer.
    pub fn note_access(&mut self, now: Instant, key: Digest, access: Option<Access>) {
        let memory = self.memory();
        let reader = self.get(key);
        reader.checking = None;
        match access {
            Some(Access::ReadsVersion) => reader.backoff = Backoff::default(),
            Some(Access::Accepted) => reader.backoff = Backoff::until(now + memory),
            Some(Access::Rejected) | None => reader.backoff.fail(now, LEAST_REFUSAL_MEMORY),
        }
        reader.access = access.or(reader.access).or(Some(Access::Accepted));
    }

    pub fn note_answer(&mut self, key: Digest) {
        let reader = self.get(key);
        reader.has_had_answer = true;
        reader.fruitless = None;
    }

    pub fn note_refusal(&mut self, now: Instant, key: Digest, slot: u64, cause: UnprotectedReason) {
        let until = now + self.memory();
        self.refused.put((key, slot), until);
        // That may as well be about the name, which says nothing of other targets.
        if !cause.is_refusal() {
            return;
        }
        let reader = self.get(key);
        let count =
            reader.fruitless.take().filter(|(_, until, _)| now < *until).map_or(0, |it| it.0);
        reader.fruitless =
            (!reader.has_had_answer).then_some((count.saturating_add(1), until, cause));
    }

    /// Whether a look-up of the target in `slot` would most likely be refused again.
    pub fn is_refused(&mut self, now: Instant, key: Digest, slot: u64) -> bool {
        self.get(key).hopeless(now).is_some()
            || self.refused.peek(&(key, slot)).is_some_and(|until| now < *until)
    }

    /// The target has been created, so the refusal may have been about its template.
    pub fn forget_refusal(&mut self, key: Digest, slot: u64) {
        self.refused.pop(&(key, slot));
    }

    pub fn forget_refusals(&mut self) {
        self.refused.clear();
        for (_, reader) in &mut self.readers {
            reader.fruitless = None;
            reader.backoff = Backoff::default();
        }
    }
}
