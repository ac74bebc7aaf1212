//! Every decision about a write: lanes, order, verdicts, re-sends, the limit and fairness.
//!
//! The engine has no socket, task or clock. A driver feeds it through `handle_*`, and after each
//! such call drains `poll_batch` and `poll_answer` and sets its timer by `poll_timeout`.
#![deny(clippy::disallowed_methods)]

mod answer;
mod batch;
mod boarding;
mod budget;
mod caps;
mod client;
mod dispatch;
mod failure;
mod judge;
mod lifecycle;
mod limiter;
mod order;
mod payload;
mod poison;
mod progress;
mod queue;
mod resends;
mod results;
mod shape;
mod tally;
mod timers;
mod verdict;

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

pub use self::answer::{Answer, Response};
pub use self::batch::{Batch, BatchBody};
pub use self::budget::{Ask, Budget, Grant, HolderId};
use self::caps::Caps;
pub use self::caps::{Cap, Share};
pub use self::client::{Client, ItemErrors, Profile};
use self::dispatch::{Seat, Seats};
pub use self::failure::{Failure, UNKNOWN_OUTCOME};
pub use self::judge::{Delivery, Finding, Lesson, Report};
use self::limiter::{Limiter, Ticket};
pub use self::limiter::{Move, Signal};
use self::order::Order;
pub use self::payload::{Original, Payload};
use self::poison::Offenders;
use self::progress::Progress;
use self::queue::{LaneKey, Queue, Turn};
use self::resends::Resends;
pub use self::tally::Tally;
pub use self::verdict::Doubt;
use crate::bulk::Digest;
use crate::targets::{Minter, Steering};

slotmap::new_key_type! {
    pub struct RequestId;
    struct BatchId;
}

#[derive(Clone, Debug)]
pub struct Limits {
    /// The range in which the limiter seeks the number of batches in flight.
    pub in_flight: RangeInclusive<usize>,
    /// Likewise for the size up to which requests are merged. A larger request still goes whole.
    pub batch_bytes: RangeInclusive<usize>,
    /// For the ids that are remembered for re-sends.
    pub resend_bytes: usize,
}

/// Ties the engine's time to the calendar, which ids are ordered by.
#[derive(Clone, Copy, Debug)]
pub struct Epoch {
    pub instant: Instant,
    pub since_unix: Duration,
}

/// `W` is whatever the driver needs to deliver an answer.
pub struct Engine<W> {
    limits: Limits,
    epoch: Epoch,
    rng: fastrand::Rng,
    requests: SlotMap<RequestId, Request<W>>,
    flights: SlotMap<BatchId, Flight>,
    queue: Queue,
    /// Lanes of one request that waits for a refresh.
    refreshing: VecDeque<LaneKey>,
    seats: Seats,
    caps: Caps,
    order: Order,
    limiter: Limiter,
    resends: Resends,
    offenders: Offenders,
    minter: Minter,
    steering: Steering,
    paused: BTreeSet<(Instant, RequestId)>,
    gathering_until: Option<Instant>,
    next_sweep: Option<Instant>,
    /// The last two credentials that had a batch served, and when.
    served: [Option<(Digest, Instant)>; 2],
    last_rejection: Option<Instant>,
    /// When the cluster last rejected a batch or was out of reach, or memory was short.
    last_trouble: Option<Instant>,
    /// Set while draining: no hold lasts longer.
    last_call: Option<Instant>,
    answers: VecDeque<(W, Answer)>,
    tally: Tally,
}

struct Request<W> {
    /// `None` once the client has been answered or has left.
    waiter: Option<W>,
    payload: Arc<Payload>,
    lane: LaneKey,
    turn: Turn,
    arrived: Instant,
    /// When it had been read, and had passed any cap.
    entered: Instant,
    place: Place,
    was_sent: bool,
    /// With the batch while it is in flight.
    progress: Option<Box<Progress>>,
    /// An attempt may land until then, so later writes to its documents have to wait.
    may_land_until: Option<Instant>,
    /// When it was first sent again to tell its items apart.
    matching_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Place {
    /// Held by one of the operator's caps.
    Capped(Cap),
    /// Behind an earlier request on one of its documents.
    Blocked,
    Queued,
    InFlight,
    Paused {
        until: Instant,
    },
}

struct Flight {
    lane: LaneKey,
    ticket: Ticket,
    seat: Seat,
    /// Of its first request.
    client: Digest,
    /// Its client and targets, if it is a request that shares no lane.
    lone_target: Option<u64>,
}

/// The engine's state at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub tally: Tally,
    pub limit: usize,
    pub batch_bytes: usize,
    pub last_move: Move,
    pub last_rejection: Option<Instant>,
    pub batches_in_flight: usize,
    /// Includes those that are kept, after their answer, only for the order of their documents.
    pub open_requests: usize,
    pub waiting_requests: usize,
    pub oldest_wait: Duration,
    pub lanes: usize,
    pub ordered_documents: usize,
    pub remembered_ids: usize,
}

/// What an unanswered request is waiting for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Wait {
    Cap,
    Turn,
    Cluster,
}

impl<W> Request<W> {
    /// The size of its next attempt.
    fn bytes(&self) -> usize {
        self.progress.as_ref().map_or(self.payload.body.len(), |progress| progress.next_bytes)
    }
}

impl<W> Engine<W> {
    /// `seed` must be random outside tests: it keeps the ids of replicas apart.
    pub fn new(limits: Limits, epoch: Epoch, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            requests: SlotMap::with_key(),
            flights: SlotMap::with_key(),
            queue: Queue::default(),
            refreshing: VecDeque::new(),
            seats: Seats::default(),
            caps: Caps::default(),
            order: Order::default(),
            limiter: Limiter::new(epoch.instant, &limits),
            resends: Resends::new(limits.resend_bytes / resends::BYTES_PER_ENTRY),
            offenders: Offenders::default(),
            minter: Minter::new(rng.u64(..)),
            steering: Steering::default(),
            paused: BTreeSet::new(),
            gathering_until: None,
            next_sweep: None,
            served: [None; 2],
            last_rejection: None,
            last_trouble: None,
            last_call: None,
            answers: VecDeque::new(),
            tally: Tally::default(),
            limits,
            epoch,
            rng,
        }
    }

    pub fn poll_answer(&mut self) -> Option<(W, Answer)> {
        self.answers.pop_front()
    }

    /// If so, [`Payload::fingerprints`] is about to be needed.
    pub fn expects_resend(&self, payload: &Payload) -> bool {
        self.resends.expects(payload)
    }

    /// Documents of these targets have been deleted, so their ids prove nothing any more.
    pub fn handle_deletion(&mut self, is_gone: impl Fn(&str) -> bool) {
        self.resends.forget(is_gone);
    }

    /// With the age of each.
    pub fn unanswered(&self, now: Instant) -> impl Iterator<Item = (&Payload, Duration, Wait)> {
        self.requests.values().filter(|request| request.waiter.is_some()).map(move |request| {
            let wait = match request.place {
                Place::Capped(_) => Wait::Cap,
                Place::InFlight => Wait::Cluster,
                _ => Wait::Turn,
            };
            (&*request.payload, now.duration_since(request.arrived), wait)
        })
    }

    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let waiting = || self.unanswered(now).filter(|(.., wait)| *wait != Wait::Cluster);
        Snapshot {
            tally: self.tally.clone(),
            limit: self.limiter.slots(),
            batch_bytes: self.limiter.batch_bytes(now),
            last_move: self.limiter.last_move,
            last_rejection: self.last_rejection,
            batches_in_flight: self.flights.len(),
            open_requests: self.requests.len(),
            waiting_requests: waiting().count(),
            oldest_wait: waiting().map(|(_, age, _)| age).max().unwrap_or_default(),
            lanes: self.queue.lanes(),
            ordered_documents: self.order.documents(),
            remembered_ids: self.resends.len(),
        }
    }
}
