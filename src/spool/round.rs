//! Decides what is read from a queue and sent together, which is a *round*. Pure.
#![deny(clippy::disallowed_methods)]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashSet;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use crate::bulk::{Actions, CallKind, Route, read_actions};
use crate::config::Rules;
use crate::memory::ALLOWANCE_PER_ACTION;
use crate::store::spool::{Content, Entry, Envelope, Marks, Position, Record};

/// A round reaches no further beyond its first record, which bounds what a crash leaves in doubt.
pub const MAX_ROUND_ACTIONS: usize = 64 * 1024;
/// Records are joined into requests of up to this size, or `batch_size`. The limiter would take
/// minutes to find that a slow cluster can take such batches, and a backlog has no client to keep waiting.
pub const MAX_PART_BYTES: usize = 4 << 20;
const ALLOWANCE_PER_PART: usize = 2048;
/// Under a cap a round is this part of a second's documents, so that the cluster gets no bursts.
const CAPPED_ROUNDS_PER_SECOND: usize = 4;

/// One action of a round.
pub struct Slot {
    pub number: u64,
    /// When it was spooled, since the Unix epoch.
    pub time: Duration,
    pub marks: Marks,
}

/// Consecutive records that go to the engine as one request.
pub struct Part {
    pub envelope: Envelope,
    pub route: Arc<Route>,
    pub slots: Vec<Slot>,
    pub records: usize,
    body: Vec<u8>,
}

#[derive(Default)]
pub struct Round {
    pub parts: Vec<Part>,
    /// The numbers of the actions in each damaged entry, and what is left of it.
    pub damaged: Vec<(Range<u64>, Vec<u8>)>,
    /// Where each of its entries ends.
    pub ends: Vec<Position>,
    /// About the memory that it takes until it is settled.
    pub cost: usize,
    /// The queue had more than it could take.
    pub is_full: bool,
    pub records: usize,
    actions: usize,
    /// The cap on its first part, in documents per second.
    rate: Option<usize>,
}

/// What earlier rounds mean for the next.
pub struct History {
    /// The numbers of the actions beyond the cursor that are stored, or are dead letters.
    pub settled: HashSet<u64>,
    /// The actions before this number may have been sent.
    pub sent_until: u64,
    pub max_records: usize,
}

pub struct RoundReader<'a> {
    pub history: &'a History,
    pub rules: &'a Rules,
    pub authorization: Option<&'a HeaderValue>,
    /// Only a single record exceeds either.
    pub max_cost: usize,
    pub part_bytes: usize,
}

impl RoundReader<'_> {
    /// Adds the next entry to a round if it fits. Returns false once the round is full.
    pub fn add(&self, round: &mut Round, Entry { first, end, content }: Entry) -> bool {
        round.is_full =
            round.ends.first().is_some_and(|it| end.number - it.number > MAX_ROUND_ACTIONS as u64);
        let damaged = match content {
            _ if round.is_full => None,
            Content::Damaged(bytes) => Some(bytes),
            Content::Record(record, time) => self.add_record(round, first, time, record).err(),
        };
        if let Some(bytes) = damaged.filter(|_| !self.history.settled.contains(&first)) {
            round.cost += bytes.len();
            round.damaged.push((first..end.number, bytes));
        }
        round.ends.extend((!round.is_full).then_some(end));
        round.is_full |= round.cost >= self.max_cost;
        !round.is_full
    }

    /// Fails with the record's bytes if they cannot be made a request.
    fn add_record(
        &self,
        round: &mut Round,
        first: u64,
        time: Duration,
        record: Record,
    ) -> Result<(), Vec<u8>> {
        let Record { envelope, marks, body } = record;
        let actions = read_actions(&body, Some(&envelope.target))
            .ok()
            .filter(|it| it.list.len() == marks.len());
        let Some(Actions { list, .. }) = actions else { return Err(body) };
        let numbered = (first..).zip(list.iter().zip(marks));
        let open: Vec<_> =
            numbered.filter(|(number, _)| !self.history.settled.contains(number)).collect();
        if open.is_empty() {
            return Ok(());
        }
        let joins = round.parts.last().is_some_and(|it| {
            it.envelope == envelope && it.body.len() + body.len() <= self.part_bytes
        });
        let rate =
            if joins { round.rate } else { self.rules.rate(&envelope.client, &envelope.target) };
        let cost = body.len()
            + open.len() * ALLOWANCE_PER_ACTION
            + usize::from(!joins) * ALLOWANCE_PER_PART;
        // A request under a cap can be overtaken, so it has a round to itself.
        let breaks_cap = rate.or(round.rate).is_some_and(|rate| {
            !joins || round.actions + open.len() > rate / CAPPED_ROUNDS_PER_SECOND
        });
        round.is_full = round.records > 0
            && (round.records >= self.history.max_records
                || round.cost + cost > self.max_cost
                || breaks_cap);
        if round.is_full {
            return Ok(());
        }
        let mut part = match round.parts.pop_if(|_| joins) {
            Some(part) => part,
            None => {
                let Some(route) = self.route_of(&envelope) else { return Err(body) };
                Part {
                    envelope,
                    route: route.into(),
                    slots: Vec::new(),
                    records: 0,
                    body: Vec::new(),
                }
            }
        };
        round.rate = rate;
        round.cost += cost;
        round.records += 1;
        round.actions += open.len();
        part.records += 1;
        for (number, (action, mut marks)) in open {
            marks.may_be_stored |= number < self.history.sent_until;
            part.body.extend_from_slice(&body[action.span()]);
            part.slots.push(Slot { number, time, marks });
        }
        round.parts.push(part);
        Ok(())
    }

    fn route_of(&self, envelope: &Envelope) -> Option<Route> {
        let header = |(name, value): &(Box<str>, Box<str>)| {
            Some((name.parse::<HeaderName>().ok()?, value.parse().ok()?))
        };
        let mut headers: HeaderMap = envelope.headers.iter().map(header).collect::<Option<_>>()?;
        headers.extend(self.authorization.map(|it| (AUTHORIZATION, it.clone())));
        let CallKind::Bulk(endpoint, _) =
            CallKind::read(&Method::POST, &envelope.url.parse().ok()?)
        else {
            return None;
        };
        Route::new(endpoint, &headers, &self.rules.harmless)
    }
}

impl Part {
    /// Returns the work of reading its actions, which has one for each slot.
    pub fn take_body(&mut self) -> impl FnOnce() -> (Bytes, Actions) + use<> {
        let (body, target) = (std::mem::take(&mut self.body), self.envelope.target.clone());
        move || {
            let actions = read_actions(&body, Some(&target)).expect("each record has been read");
            (body.into_boxed_slice().into(), actions)
        }
    }

    pub fn bytes(&self) -> usize {
        self.body.len()
    }
}
