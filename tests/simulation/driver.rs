//! Joins the engine to the simulated node in virtual time, as `ingest` joins it to a real one.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkweir::bulk::{self, CallError};
use bulkweir::config::Limits;
use bulkweir::engine::{
    Batch, Counters, Doubt, Engine, Epoch, Finished, Found, IdAssigner, RequestId, classify,
    classify_found,
};
use bulkweir::request::{Note, Payload, Record, Response};
use bulkweir::stats::Snapshot;
use bulkweir::store::journal::format::Frame;
use bulkweir::store::journal::replay::Replay;
use bulkweir_loadtest::message::{Outcome, Reply, Request};
use bulkweir_loadtest::node::{self, Fault, Model};
use http::StatusCode;

use crate::metrics::Metrics;

const CONNECT_TIME: Duration = Duration::from_millis(1);

/// What goes wrong with one batch.
pub enum Mishap {
    NeverSent,
    AtNode(Fault),
}

/// One batch, as seen on the wire.
pub struct Trip {
    pub request: Request,
    /// What the engine says the batch holds.
    pub requests: usize,
    pub actions: usize,
    pub sent: Instant,
    /// `None` if it never got there.
    pub at_node: Option<node::RequestId>,
    pub back: Option<(Instant, Return)>,
}

impl Trip {
    /// Whether what came back tells for each action that it was written, or that it was not.
    pub fn is_certain(&self) -> bool {
        match &self.back {
            Some((_, Return::Replied(reply))) if reply.status == 200 => {
                let items = reply.json()["items"].as_array().map_or(0, Vec::len);
                items == self.actions && reply.item_statuses().iter().all(|status| *status < 500)
            }
            Some((_, Return::Replied(reply))) => {
                reply.status < 500 && memchr::memmem::find(&reply.body, b"shard_detail").is_none()
            }
            back => matches!(back, Some((_, Return::NeverSent))),
        }
    }

    /// For its credentials or by a gateway, which waiting does not mend.
    pub fn is_turned_down(&self) -> bool {
        matches!(self.status(), Some(401 | 404))
    }

    pub fn status(&self) -> Option<u16> {
        match &self.back {
            Some((_, Return::Replied(reply))) => Some(reply.status),
            _ => None,
        }
    }
}

#[derive(PartialEq)]
pub enum Return {
    NeverSent,
    Lost,
    TimedOut,
    Replied(Reply),
}

impl fmt::Display for Return {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NeverSent => out.write_str("never sent"),
            Self::Lost => out.write_str("lost"),
            Self::TimedOut => out.write_str("timed out"),
            Self::Replied(reply) => match reply.status {
                200 => write!(out, "200 {:?}", reply.item_statuses()),
                status => write!(out, "{status} {:.160}", String::from_utf8_lossy(&reply.body)),
            },
        }
    }
}

pub struct Answer {
    pub finished: Arc<Finished>,
    pub response: Response,
}

pub struct Driver<W> {
    pub engine: Engine<W>,
    pub node: Model,
    pub trips: Vec<Trip>,
    pub metrics: Metrics,
    /// The bytes of the journal, if there is one.
    pub journal: Option<Vec<u8>>,
    /// The proxy may look for documents in old indices.
    pub may_read: bool,
    /// How many documents were not sent again, since they were known to be stored.
    pub found: usize,
    limits: Limits,
    epoch: Epoch,
    ids: IdAssigner,
    counters: Counters,
    ids_expire: Option<Instant>,
    attempt_timeout: Duration,
    /// By position in `trips`, each with the time at which the driver stops waiting.
    out: BTreeMap<usize, (Batch, Instant)>,
}

impl<W> Driver<W> {
    pub fn new(
        now: Instant,
        limits: &Limits,
        seed: u64,
        node: Model,
        attempt_timeout: Duration,
    ) -> Self {
        let epoch = Epoch { instant: now, since_unix: Duration::from_secs(1_800_000_000) };
        let metrics = Metrics::default();
        let (ids, counters) = ::metrics::with_local_recorder(&metrics, || {
            (IdAssigner::new(limits, epoch, seed, None), Counters::default())
        });
        let (engine, trips, out) = (Engine::new(now, limits, seed), Vec::new(), BTreeMap::new());
        Self {
            engine,
            node,
            trips,
            metrics,
            journal: None,
            may_read: true,
            found: 0,
            limits: limits.clone(),
            epoch,
            ids,
            counters,
            ids_expire: None,
            attempt_timeout,
            out,
        }
    }

    /// A new process takes over, with `journal`. The node goes on with what it has been sent.
    pub fn restart(&mut self, now: Instant, seed: u64, journal: Option<Vec<u8>>) {
        self.epoch = Epoch { instant: now, since_unix: self.since_unix(now) };
        self.journal = journal;
        self.compact_journal(now);
        self.ids = IdAssigner::new(&self.limits, self.epoch, seed, self.notes(now));
        self.engine = Engine::new(now, &self.limits, seed);
        self.out.clear();
    }

    fn since_unix(&self, now: Instant) -> Duration {
        self.epoch.since_unix + (now - self.epoch.instant)
    }

    fn notes(&self, now: Instant) -> Option<Vec<Note>> {
        let (mut bytes, mut replay) = (&self.journal.as_ref()?[..], Replay::default());
        while let Some(Frame::Record(record)) = Frame::read(&mut bytes).unwrap() {
            replay.apply(record);
        }
        Some(replay.finish(self.since_unix(now), usize::MAX))
    }

    pub fn compact_journal(&mut self, now: Instant) {
        let notes = self.notes(now).unwrap_or_default();
        self.journal.iter_mut().for_each(Vec::clear);
        self.append(notes.into_iter().map(Record::Note).collect());
    }

    fn append(&mut self, records: Vec<Record>) {
        if let Some(journal) = &mut self.journal {
            records.into_iter().for_each(|record| Frame::Record(record).encode(journal));
        }
    }

    pub fn write(&mut self, now: Instant, mut payload: Payload, waiter: W) -> RequestId {
        if self.ids.overdue_cost(&payload).is_some() {
            for id in self.ids.find_overdue(now, &payload) {
                if let Some(finished) = self.engine.handle_resend(now, id) {
                    self.remember(now, &finished.into(), false);
                }
            }
        }
        self.ids.assign(now, &mut payload);
        self.counters.record_request(&payload);
        self.engine.handle_request(now, now, payload, waiter)
    }

    pub fn poll_answer(&mut self) -> Option<(W, Answer)> {
        let (waiter, finished) = self.engine.poll_answer()?;
        let response = self.counters.record_end(&finished).unwrap();
        Some((waiter, Answer { finished: finished.into(), response }))
    }

    /// The client has left. Returns false if its answer had been given out already.
    pub fn cancel(&mut self, now: Instant, id: RequestId) -> bool {
        let Some(finished) = self.engine.handle_cancel(now, id) else { return false };
        self.counters.record_end(&finished);
        self.remember(now, &finished.into(), false);
        true
    }

    pub fn deliver(&mut self, now: Instant, answer: &Answer, was_delivered: bool) {
        let has_items = matches!(answer.response, Response::Items { .. });
        self.remember(now, &answer.finished, was_delivered && has_items);
    }

    fn remember(&mut self, now: Instant, finished: &Arc<Finished>, got_items: bool) {
        if self.ids.remember(finished, got_items) {
            self.ids.update(now);
            let expires = now + finished.payload.client.profile.resend_window;
            self.ids_expire = self.ids_expire.max(Some(expires));
        }
        self.append(self.ids.take_records(self.since_unix(now)));
    }

    pub fn snapshot(&self, now: Instant) -> Snapshot {
        Snapshot { remembered_ids: self.ids.remembered(), ..self.engine.snapshot(now) }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadlines = self.out.values().map(|(_, deadline)| *deadline).chain(self.ids_expire);
        deadlines.chain(self.engine.poll_timeout()).chain(self.node.poll_timeout()).min()
    }

    /// Does all that is due. Call it after each call to the engine, then drain its answers.
    pub fn advance(&mut self, now: Instant, mut mishap: impl FnMut(&Request) -> Option<Mishap>) {
        self.node.handle_timeout(now);
        if self.ids_expire.take_if(|due| *due <= now).is_some() {
            self.ids.update(now);
        }
        if self.engine.poll_timeout().is_some_and(|due| due <= now) {
            self.engine.handle_timeout(now);
        }
        loop {
            self.ids.note_late(self.engine.poll_late());
            while let Some(batch) = self.engine.poll_batch(now) {
                self.send(now, batch, &mut mishap);
            }
            let Some((trip, how)) = self.next_return(now) else { break };
            self.land(now, trip, how);
        }
    }

    fn send(
        &mut self,
        now: Instant,
        mut batch: Batch,
        mishap: impl FnOnce(&Request) -> Option<Mishap>,
    ) {
        self.ids.steer(&mut batch);
        self.append(self.ids.take_records(self.since_unix(now)));
        let found: Found =
            self.ids.doubts(now, &batch).iter().filter_map(|it| self.find(it)).collect();
        if !found.is_empty() {
            self.found += found.len();
            return self.engine.handle_report(now, classify_found(batch, &found));
        }
        self.counters.record_batch(&batch);
        let (route, (announced, pieces)) = (&batch.first().route, batch.body());
        let request = Request {
            method: route.method.clone(),
            target: batch.path_and_query(),
            headers: route.headers.clone(),
            body: pieces().collect::<Vec<_>>().concat().into(),
        };
        assert_eq!(request.body.len(), announced, "a batch's Content-Length is wrong");
        // A malformed bulk leaves its fault in the queue.
        self.node.clear_faults();
        let is_sent = match mishap(&request) {
            Some(Mishap::NeverSent) => false,
            Some(Mishap::AtNode(fault)) => {
                self.node.push_fault(fault);
                true
            }
            None => true,
        };
        let at_node = is_sent.then(|| self.node.handle_request(now, request.clone()));
        let (requests, actions) = (batch.requests(), batch.actions());
        let deadline = now + if is_sent { self.attempt_timeout } else { CONNECT_TIME };
        self.out.insert(self.trips.len(), (batch, deadline));
        self.trips.push(Trip { request, requests, actions, sent: now, at_node, back: None });
    }

    /// Where a first copy is, as far as the role lets the proxy know.
    fn find(&self, doubt: &Doubt) -> Option<((usize, usize), Arc<str>)> {
        let id = str::from_utf8(&doubt.id).unwrap();
        let index = match self.may_read {
            true => self.node.document(&doubt.target().name, id).map(|it| it.index.into()),
            false => doubt.stored_in.clone(),
        };
        Some(((doubt.part, doubt.position), index?))
    }

    fn next_return(&mut self, now: Instant) -> Option<(usize, Return)> {
        while let Some((id, outcome)) = self.node.poll_reply() {
            // Nobody listens for the reply to a batch that has timed out.
            if let Some(&trip) = self.out.keys().find(|trip| self.trips[**trip].at_node == Some(id))
            {
                return Some(match outcome {
                    Outcome::Reply(reply) => (trip, Return::Replied(reply)),
                    Outcome::CutOff(_) | Outcome::Close => (trip, Return::Lost),
                });
            }
        }
        let (&trip, _) = self.out.iter().find(|(_, (_, deadline))| *deadline <= now)?;
        Some((trip, self.trips[trip].at_node.map_or(Return::NeverSent, |_| Return::TimedOut)))
    }

    fn land(&mut self, now: Instant, trip: usize, how: Return) {
        let result = match &how {
            Return::NeverSent => Err(CallError::NeverSent("connection refused".into())),
            Return::Lost => Err(CallError::MaybeSent("connection reset".into())),
            Return::TimedOut => Err(CallError::TimedOut("the node".into())),
            Return::Replied(reply) => Ok(bulk::Reply {
                status: StatusCode::from_u16(reply.status).unwrap(),
                headers: reply.headers.clone(),
                body: reply.body.clone(),
            }),
        };
        self.trips[trip].back = Some((now, how));
        let (mut batch, _) = self.out.remove(&trip).unwrap();
        if let Ok(reply) = &result {
            self.ids.note_reply(now, &batch, reply);
            self.ids.attach_dead_shards(now, &mut batch);
        }
        self.engine.handle_report(now, classify(batch, result));
    }
}
