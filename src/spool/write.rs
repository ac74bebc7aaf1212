//! The way of a write while the spool is in use: to the disk, or to the cluster behind what is on the disk.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::AUTHORIZATION;
use tokio::time::{sleep, timeout_at};
use tracing::warn;

use super::barrier::{Barrier, Stop};
use super::deliver;
use super::logins::Login;
use super::owner::{Owner, unstorable_header};
use super::queue::Queue;
use super::records::{Records, mode_of, size_of, split};
use super::room::Room;
use super::state::{MAX_QUEUES, Spool, since_unix};
use super::writer::{Append, Job};
use crate::bulk::{Failure, Target};
use crate::config::SpoolMode;
use crate::ingest::{Answer, Receipt};
use crate::offload::run_heavy;
use crate::request::{Payload, Response};
use crate::store::spool::QueueKey;

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// The least that the disk is given, as when the hold has gone into trying the cluster.
const DISK_PATIENCE: Duration = Duration::from_secs(2);
const OVERLOADED: &str = "bulkweir_overloaded_exception";
const FULL: &str =
    "not written: the spool has reached `spool_size`, and got no room within this client's hold";

/// One request on its way.
struct Write<'a> {
    spool: &'a Arc<Spool>,
    owner: Owner,
    arrived: Instant,
    hold_ends: Instant,
    /// The queue for each of its targets.
    keys: Vec<QueueKey>,
    /// About its size on the disk.
    bytes: usize,
}

impl Spool {
    /// False while writes can go straight to [`crate::ingest::Ingest::write`].
    pub fn is_in_use(&self) -> bool {
        self.ingest.rules.load().needs_data_dir() || !self.queues.lock().is_empty()
    }

    /// Like [`crate::ingest::Ingest::write`].
    pub async fn write(
        self: &Arc<Self>,
        arrived: Instant,
        payload: Box<Payload>,
    ) -> Option<Answer<'_>> {
        let (owner, actions) =
            (Owner::of(&payload.client, &payload.route.headers), &payload.actions);
        let write = Write {
            spool: self,
            owner,
            arrived,
            hold_ends: arrived + payload.client.profile.hold,
            keys: actions.targets.iter().map(|it| owner.queue_for(&it.name)).collect(),
            bytes: size_of(&payload),
        };
        write.run(payload).await
    }
}

impl<'a> Write<'a> {
    async fn run(self, payload: Box<Payload>) -> Option<Answer<'a>> {
        let (ingest, arrived) = (&self.spool.ingest, self.arrived);
        let mode = self.mode(&payload).await;
        if mode == SpoolMode::Always {
            match self.wait_for_room().await {
                Ok(Some(room)) => return self.spool_new(payload, room).await,
                Ok(None) => {}
                Err(refusal) => {
                    return ingest.turn_away(arrived, payload, refusal).into_answer().await;
                }
            }
        }
        if let Err(refusal) = self.wait_for_documents(&payload).await {
            return match (mode == SpoolMode::Fallback).then(|| self.try_room()).flatten() {
                Some(room) => self.spool_new(payload, room).await,
                None => ingest.turn_away(arrived, payload, refusal).into_answer().await,
            };
        }
        let answer = match mode {
            SpoolMode::Fallback => self.write_or_spool(payload).await?,
            _ => ingest.write(arrived, payload).await?,
        };
        self.spool.note_answer(arrived, &answer).await;
        Some(answer)
    }

    async fn mode(&self, payload: &Payload) -> SpoolMode {
        let mode = mode_of(&self.spool.ingest.rules.load(), payload);
        if mode == SpoolMode::Never {
            return mode;
        }
        if let Some(header) = unstorable_header(&payload.client, &payload.route.headers) {
            if let Some(count) = self.spool.logs.header.note() {
                warn!(
                    client = ?payload.client.name, %header, count,
                    "writes are not spooled, since this header may be a secret and names no user; \
                     if the cluster does not act on it, add it to `harmless_header`"
                );
            }
            return SpoolMode::Never;
        }
        let route = &payload.route;
        let login = self.spool.logins.check(
            route.credentials,
            &route.headers,
            &route.endpoint.path_and_query,
        );
        let Login::Accepted = login.await else { return SpoolMode::Never };
        self.spool.note_accepted(payload);
        mode
    }

    fn try_room(&self) -> Option<Room> {
        let has_queues = {
            let queues = self.spool.queues.lock();
            queues.len() + self.keys.iter().filter(|key| !queues.contains_key(key)).count()
                <= MAX_QUEUES
        };
        let room = self.spool.reserve(self.bytes as u64).filter(|_| has_queues);
        if room.is_none() {
            *self.spool.last_full.lock() = Some(Instant::now());
        }
        room
    }

    /// `None` if the spool is full only of other queues. The write then goes to the cluster, so that
    /// an index in trouble does not stop the rest.
    async fn wait_for_room(&self) -> Result<Option<Room>, Response> {
        loop {
            let progress = self.spool.progress.notified();
            if let Some(room) = self.try_room() {
                return Ok(Some(room));
            }
            let behind: Vec<_> =
                self.queues().into_iter().flatten().filter(|it| it.has_backlog()).collect();
            if behind.is_empty() {
                return Ok(None);
            }
            behind.into_iter().for_each(|queue| queue.awaited.notify_one());
            timeout_at(self.hold_ends.into(), progress)
                .await
                .map_err(|_| Response::Refused(Failure::own(429, OVERLOADED, FULL, None)))?;
        }
    }

    /// One for each target.
    fn queues(&self) -> Vec<Option<Arc<Queue>>> {
        let queues = self.spool.queues.lock();
        self.keys.iter().map(|key| queues.get(key).cloned()).collect()
    }

    /// Waits until the spooled writes that this one must follow have been delivered.
    async fn wait_for_documents(&self, payload: &Payload) -> Result<(), Response> {
        let (barrier, route) =
            (Barrier::for_write(self.spool, self.owner, payload, self.queues()), &payload.route);
        let url = if payload.is_passthrough() { "/_bulk" } else { &route.endpoint.path_and_query };
        barrier.pass(self.spool, &route.headers, url, self.hold_ends).await.map_err(|stop| {
            match stop {
                Stop::Rejected(reply) => Response::Relayed(reply),
                Stop::Late(failure) => Response::Refused(failure),
            }
        })
    }

    async fn spool_new(&self, mut payload: Box<Payload>, room: Room) -> Option<Answer<'a>> {
        let ingest = &self.spool.ingest;
        ingest.look_up_briefly(&mut payload).await;
        payload.id_policies.iter_mut().for_each(|policy| policy.assume_ids_if_unanswered());
        let payload = ingest.prepare(self.arrived, payload).await;
        self.append(ingest.withhold(self.arrived, payload), room).await
    }

    /// Gives the cluster the client's hold, and the disk what is left to do then.
    async fn write_or_spool(&self, mut payload: Box<Payload>) -> Option<Answer<'a>> {
        let ingest = &self.spool.ingest;
        payload.has_fallback = true;
        ingest.look_up(&mut payload).await;
        ingest.settle(self.arrived, &payload).await;
        let payload = ingest.prepare(self.arrived, payload).await;
        let mut submitted = ingest.submit(self.arrived, payload);
        let (receipt, room) = match timeout_at(self.hold_ends.into(), submitted.finished()).await {
            Ok(receipt) => (receipt?, None),
            Err(_) => match self
                .try_room()
                .and_then(|room| Some((submitted.withdraw_to_spool()?, Some(room))))
            {
                Some(withdrawn) => withdrawn,
                None => (submitted.finished().await?, None),
            },
        };
        match receipt.is_unfinished().then(|| room.or_else(|| self.try_room())).flatten() {
            Some(room) => self.append(receipt, room).await,
            None => receipt.into_answer().await,
        }
    }

    /// Puts the actions that have not ended on the disk, and answers from there.
    async fn append(&self, mut receipt: Receipt<'a>, room: Room) -> Option<Answer<'a>> {
        let (actions, payload) = (receipt.begin_spooling(), receipt.payload().clone());
        let queues =
            self.open_queues(&payload, actions.iter().any(|(_, may_be_stored)| *may_be_stored));
        let memory = self.spool.ingest.memory.charge_to(
            payload.client.key,
            &payload.actions.targets,
            self.bytes,
        );
        let (owner, time) = (self.owner, since_unix());
        let encode = move || {
            let append = |Records { target, frames, documents }| Append {
                queue: queues[&owner.queue_for(target)].clone(),
                frames,
                documents,
                time,
                failure: None,
            };
            let appends = split(&payload, &actions, time).into_iter().map(append).collect();
            Job { appends, _reservations: (room, memory) }
        };
        let result =
            self.write_durably(run_heavy(self.bytes, encode).await).await.map_err(|cause| {
                let reason = format!("the spool cannot use its disk: {cause}");
                Failure::incomplete(Some(&Failure::own(429, OVERLOADED, &reason, None)))
            });
        receipt.end_spooling(result).await;
        receipt.into_answer().await
    }

    fn open_queues(&self, payload: &Payload, was_sent: bool) -> BTreeMap<QueueKey, Arc<Queue>> {
        let open = |(position, (key, target)): (usize, (&QueueKey, &Target))| {
            let (queue, is_new) = self.spool.open_queue(*key);
            queue.set_authorization(payload.route.headers.get(AUTHORIZATION));
            queue
                .state
                .lock()
                .names
                .get_or_insert_with(|| (target.name.clone(), payload.client.user.clone()));
            if let Some(order_key) = payload.ids.order_keys.get(position).filter(|_| was_sent) {
                queue.note_withdrawn(*order_key);
            }
            if is_new {
                tokio::spawn(deliver::run(self.spool.clone(), queue.clone()));
            }
            (*key, queue)
        };
        self.keys.iter().zip(&payload.actions.targets).enumerate().map(open).collect()
    }

    /// Tries until the hold runs out.
    async fn write_durably(&self, mut job: Job) -> Result<(), Arc<io::Error>> {
        loop {
            let deadline = self.hold_ends.max(Instant::now() + DISK_PATIENCE);
            let Ok(Some(left)) = timeout_at(deadline.into(), self.spool.writer.append(job)).await
            else {
                let cause = io::Error::from(io::ErrorKind::TimedOut);
                self.spool.note_disk_failure(&cause);
                return Err(cause.into());
            };
            let Some(cause) = left.appends.first().and_then(|it| it.failure.clone()) else {
                *self.spool.last_failure.lock() = None;
                return Ok(());
            };
            self.spool.note_disk_failure(&cause);
            if Instant::now() + RETRY_INTERVAL > self.hold_ends {
                return Err(cause);
            }
            sleep(RETRY_INTERVAL).await;
            job = left;
        }
    }
}
