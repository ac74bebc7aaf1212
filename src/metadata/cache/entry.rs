//! What is known about one target for one credential, and when to ask again.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

use crate::bulk::Digest;
use crate::metadata::lookup::TargetMetadata;
use crate::metadata::status::TargetStatus;
use crate::targets::{AddedRouting, IdPolicy, Takes, UnprotectedReason};

/// Older metadata is still used, while it is fetched again.
const FRESH: Duration = Duration::from_secs(30);
/// With older metadata, a write waits for the look-up.
const OUTDATED: Duration = Duration::from_secs(90);
/// How long writes wait for a look-up, counted from when it was first needed.
pub const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const REJECTION_MEMORY: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Key {
    pub credentials: Digest,
    pub target: Box<str>,
    pub pipeline: Option<Box<str>>,
}

pub struct Entry {
    pub key: Key,
    /// False while only writes with ids of their own have asked.
    pub needs_ids: bool,
    pub metadata: TargetMetadata,
    /// When `metadata` was asked for. `None` if it is known to be out of date.
    asked: Option<Instant>,
    /// Counts the changes, so that a look-up which ran during one is not trusted.
    pub generation: u64,
    /// The one look-up under way (single flight). Closed when it ends.
    pub looking: Option<watch::Receiver<()>>,
    /// Set while writes are waiting, or have given up waiting.
    pub wait_until: Option<Instant>,
    next_look: Instant,
    rejects_ids_until: Option<Instant>,
    last_index: Option<String>,
    rolled_over: Option<SystemTime>,
}

impl Entry {
    pub fn new(key: Key, now: Instant) -> Self {
        Self {
            key,
            metadata: TargetMetadata {
                id_policy: Err(UnprotectedReason::NoAnswer),
                unsteered: None,
                routing: AddedRouting::None,
                indices: Vec::new(),
                aliases: Vec::new(),
            },
            needs_ids: false,
            asked: None,
            generation: 0,
            looking: None,
            wait_until: None,
            next_look: now,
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
            Ok(_) => (unsteered.map(|cause| format!("not steered: {cause}")), None),
        };
        TargetStatus {
            name: self.key.target.to_string(),
            pipeline: self.key.pipeline.as_deref().map(Into::into),
            protected: id_policy.is_ok(),
            steered: id_policy.is_ok_and(|id_policy| id_policy.shards.is_some()),
            cause,
            remedy,
        }
    }

    fn is_older_than(&self, now: Instant, age: Duration) -> bool {
        self.asked.is_none_or(|asked| now >= asked + age)
    }

    pub fn needs_look(&self, now: Instant) -> bool {
        self.is_older_than(now, FRESH) && self.looking.is_none() && now >= self.next_look
    }

    /// Until when a write should wait for the look-up under way.
    pub fn wait(&mut self, now: Instant) -> Option<(watch::Receiver<()>, Instant)> {
        let looking = self.looking.clone().filter(|_| self.is_older_than(now, OUTDATED))?;
        let until = *self.wait_until.get_or_insert(now + PATIENCE);
        (now < until).then_some((looking, until))
    }

    /// `metadata` is `None` if the cluster did not answer. The old then stays in use, since ids
    /// matter most under overload.
    pub fn finish_look(
        &mut self,
        now: Instant,
        started: (Instant, u64),
        metadata: Option<TargetMetadata>,
    ) {
        self.looking = None;
        let Some(metadata) = metadata else {
            self.next_look = now + RETRY_AFTER;
            return;
        };
        self.metadata = metadata;
        if started.1 == self.generation {
            (self.asked, self.wait_until) = (Some(started.0), None);
        }
    }

    /// The target's name, and the other names of its indices.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let others = self.metadata.indices.iter().chain(&self.metadata.aliases);
        others.map(String::as_str).chain([&*self.key.target])
    }

    /// A template does nothing to an index that exists. A look-up under way may find none.
    pub fn may_depend_on_templates(&self) -> bool {
        self.metadata.indices.is_empty() || self.looking.is_some()
    }

    pub fn may_be_alias(&self) -> bool {
        self.metadata.indices.is_empty()
            || self.metadata.aliases.iter().any(|it| **it == *self.key.target)
    }

    pub fn outdate(&mut self, now: Instant) {
        (self.asked, self.wait_until, self.next_look) = (None, None, now);
        self.generation += 1;
    }

    /// Also forgets a rejection of ids, since the target may be a different index now.
    pub fn redefine(&mut self, now: Instant) {
        self.rejects_ids_until = None;
        self.outdate(now);
    }

    pub fn note_rejection(&mut self, now: Instant) {
        self.rejects_ids_until = Some(now + REJECTION_MEMORY);
    }

    pub fn note_write(&mut self, now: Instant, index: String) {
        if self.last_index.as_ref() == Some(&index) {
            return;
        }
        let is_described = self.metadata.indices.contains(&index);
        if self.last_index.is_some() || (!is_described && !self.metadata.indices.is_empty()) {
            self.rolled_over = Some(SystemTime::now());
        }
        // Without ids, a pipeline may send every document somewhere else.
        if !is_described && self.asked.is_some() && self.metadata.id_policy.is_ok() {
            self.outdate(now);
        }
        self.last_index = Some(index);
    }

    pub fn has_rolled_over_since(&self, time: SystemTime) -> bool {
        self.rolled_over.is_some_and(|rolled_over| rolled_over >= time)
    }
}
