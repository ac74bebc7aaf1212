//! What is known about one target, and when to ask again.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

use crate::config::Ids;
use crate::metadata::lookup::TargetMetadata;
use crate::metadata::pace::Backoff;
use crate::metadata::status::TargetStatus;
use crate::metadata::version::{Freshness, ROUND};
use crate::targets::{Change, IdPolicy, Takes, UnprotectedReason};

/// Metadata is fetched again after this long even if the cluster shows no change.
const MAX_AGE: Duration = Duration::from_secs(10 * 60);
/// How long writes wait for a look-up, counted from when it was first needed.
pub const PATIENCE: Duration = Duration::from_secs(3);
const REJECTION_MEMORY: Duration = Duration::from_secs(60 * 60);

/// A channel that is closed when a call ends, and until when that is worth waiting for.
pub type Wait = (watch::Receiver<()>, Instant);

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Key {
    pub target: Box<str>,
    pub pipeline: Option<Box<str>>,
}

pub struct Entry {
    pub key: Key,
    /// False while only writes with ids of their own have asked.
    pub needs_ids: bool,
    pub metadata: TargetMetadata,
    /// The rules alone decide `metadata`.
    pub is_fixed: bool,
    /// When `metadata` was asked for. `None` if it is known to be out of date.
    asked: Option<Instant>,
    /// Counts the changes, so that a look-up which ran during one is not trusted.
    pub generation: u64,
    /// The one look-up under way (single flight). Closed when it ends.
    looking: Option<watch::Receiver<()>>,
    /// Set while writes are waiting, or have given up waiting.
    wait_until: Option<Instant>,
    backoff: Backoff,
    rejects_ids_until: Option<Instant>,
    last_index: Option<String>,
    rolled_over: Option<SystemTime>,
}

impl Entry {
    pub fn new(key: Key, ids: Ids) -> Self {
        Self {
            key,
            metadata: TargetMetadata::unknown(ids, UnprotectedReason::NoAnswer),
            needs_ids: false,
            is_fixed: false,
            asked: None,
            generation: 0,
            looking: None,
            wait_until: None,
            backoff: Backoff::default(),
            rejects_ids_until: None,
            last_index: None,
            rolled_over: None,
        }
    }

    pub fn id_policy(&self, now: Instant) -> Result<&IdPolicy, &UnprotectedReason> {
        match self.rejects_ids_until.is_some_and(|until| now < until) {
            true => Err(&UnprotectedReason::RejectsIds),
            false => self.metadata.id_policy.as_ref(),
        }
    }

    pub fn status(&self, now: Instant) -> TargetStatus {
        let (id_policy, unsteered) = (self.id_policy(now), self.metadata.unsteered.as_ref());
        let (cause, remedy) = match id_policy {
            Err(reason) => (Some(reason.to_string()), Some(reason.remedy())),
            Ok(IdPolicy { takes: Takes::IdsOnCreate, .. }) => (
                Some("it is append-only, so only `create` actions are protected".into()),
                Some("have the shipper send `create`"),
            ),
            Ok(IdPolicy { is_from_content: true, .. }) => {
                (Some("its ids come from content, so identical documents become one".into()), None)
            }
            Ok(_) => (unsteered.map(|cause| format!("not steered: {cause}")), None),
        };
        TargetStatus {
            name: self.key.target.to_string(),
            pipeline: self.key.pipeline.as_deref().map(Into::into),
            protected: id_policy.is_ok(),
            is_unanswered: matches!(id_policy, Err(UnprotectedReason::NoAnswer)),
            steered: id_policy.is_ok_and(|id_policy| id_policy.shards.is_some()),
            cause,
            remedy,
        }
    }

    pub fn is_outdated(&self) -> bool {
        self.asked.is_none() && !self.is_fixed
    }

    /// Whether a write may go by the metadata without waiting for a look-up.
    fn is_trusted(&self, freshness: Freshness) -> bool {
        self.asked >= Some(freshness.trusted_from) && !self.metadata.is_refusal()
    }

    /// Whether a look-up is due. One by a reader that `is_refused` is made only to find out that
    /// nobody can vouch for the old metadata any more.
    pub fn needs_look(
        &self,
        now: Instant,
        freshness: Freshness,
        is_refused: impl FnOnce() -> bool,
    ) -> bool {
        let lifetime = self.metadata.lifetime.unwrap_or(MAX_AGE);
        let is_current = |asked| asked >= freshness.current_from && now < asked + lifetime;
        let is_refusal = self.metadata.is_refusal();
        (is_refusal || !self.asked.is_some_and(is_current))
            && self.looking.is_none()
            && self.backoff.is_over(now)
            && !((is_refusal || self.is_trusted(freshness)) && is_refused())
    }

    /// The look-up ends when the sender is dropped.
    pub fn begin_look(&mut self) -> watch::Sender<()> {
        let (done, looking) = watch::channel(());
        self.looking = Some(looking);
        done
    }

    /// The look-up under way, if a write should wait for it.
    pub fn wait(&mut self, now: Instant, freshness: Freshness) -> Option<Wait> {
        let looking = self.looking.as_ref().filter(|_| !self.is_trusted(freshness))?.clone();
        let until = *self.wait_until.get_or_insert(now + PATIENCE);
        (now < until).then_some((looking, until))
    }

    pub fn prolong_wait(&mut self, now: Instant) {
        self.wait_until = Some(now + PATIENCE);
    }

    /// `metadata` is `None` if the cluster did not answer. The old then stays in use, since ids
    /// matter most under overload.
    pub fn finish_look(
        &mut self,
        now: Instant,
        freshness: Freshness,
        (asked, generation): (Instant, u64),
        metadata: Option<TargetMetadata>,
    ) {
        self.looking = None;
        let Some(metadata) = metadata else { return self.backoff.fail(now, ROUND) };
        // One reader's lack of rights takes nothing from the others.
        if self.is_fixed || (metadata.is_refusal() && self.is_trusted(freshness)) {
            return;
        }
        self.metadata = metadata;
        self.backoff = Backoff::default();
        if generation == self.generation {
            self.asked = Some(asked);
            self.wait_until = self.wait_until.filter(|_| asked < freshness.trusted_from);
        }
    }

    /// Whether `matches` accepts the target's name, or that of one of its indices.
    pub fn is_named(&self, matches: impl Fn(&str) -> bool) -> bool {
        matches(&self.key.target) || self.metadata.indices.iter().any(|name| matches(name))
    }

    pub fn note_change(&mut self, change: &Change) {
        let indices = &self.metadata.indices;
        // A template does nothing to an index that exists. A look-up under way may find none.
        if change.is_template && !indices.is_empty() && self.looking.is_none() {
            return;
        }
        let is_own = |index: &String| **index == *self.key.target || index.starts_with(".ds-");
        let may_be_alias = !indices.iter().any(is_own);
        if self.is_named(|name| change.concerns(name)) {
            // The target may be a different index now.
            self.rejects_ids_until = None;
            self.outdate();
        } else if self.metadata.has_more_indices || (change.creates_index && may_be_alias) {
            self.outdate();
        }
    }

    pub fn outdate(&mut self) {
        self.asked = None;
        self.wait_until = None;
        self.is_fixed = false;
        self.backoff = Backoff::default();
        self.generation += 1;
    }

    pub fn note_rejection(&mut self, now: Instant) {
        self.rejects_ids_until = Some(now + REJECTION_MEMORY);
    }

    /// Tells whether the write shows the metadata to be out of date.
    pub fn note_write(&mut self, index: String) -> bool {
        if self.last_index.as_ref() == Some(&index) {
            return false;
        }
        let TargetMetadata { indices, has_more_indices, is_missing, id_policy, .. } =
            &self.metadata;
        let is_described = *has_more_indices || indices.contains(&index);
        if self.last_index.is_some() || (!is_described && !indices.is_empty()) {
            self.rolled_over = Some(SystemTime::now());
        }
        // Without ids, a pipeline may send every document somewhere else.
        let is_telling = id_policy.is_ok() || (*is_missing && self.last_index.is_none());
        let is_news = !is_described && self.asked.is_some() && is_telling;
        if is_news {
            self.outdate();
        }
        self.last_index = Some(index);
        is_news
    }

    pub fn has_rolled_over_since(&self, time: SystemTime) -> bool {
        self.rolled_over.is_some_and(|rolled_over| rolled_over >= time)
    }
}
