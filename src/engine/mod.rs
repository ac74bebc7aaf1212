//! Every decision about a write: lanes, order, verdicts, re-sends, the limit and fairness.
//!
//! The engine has no socket, task or clock. A driver feeds it through `handle_*`, and after each
//! such call drains `poll_batch` and `poll_answer` and sets its timer by `poll_timeout`.
#![deny(clippy::disallowed_methods)]

mod answer;
mod batch;
mod budget;
mod building;
mod caps;
mod classify;
mod client;
mod counters;
mod dispatch;
mod failure;
mod lifecycle;
mod limiter;
mod offenders;
mod order;
mod payload;
mod progress;
mod queue;
mod resends;
mod results;
mod shape;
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
pub use self::classify::{Delivery, Finding, Report, TargetFeedback};
pub use self::client::{Client, ItemErrors, Profile};
pub use self::counters::Counters;
use self::dispatch::{PermitKind, Permits};
pub use self::failure::{Failure, UNKNOWN_OUTCOME};
pub use self::limiter::{AdjustReason, Signal};
use self::limiter::{Limiter, Permit};
use self::offenders::Offenders;
use self::order::Order;
pub use self::payload::{Original, Payload};
use self::progress::Progress;
use self::queue::{FinishTime, LaneKey, Queue};
use self::resends::Resends;
pub use self::verdict::UnknownCause;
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
    in_flight: SlotMap<BatchId, InFlightBatch>,
    queue: Queue,
    /// Lanes of one request that waits for a refresh.
    refreshing: VecDeque<LaneKey>,
    permits: Permits,
    caps: Caps,
    order: Order,
    limiter: Limiter,
    resends: Resends,
    offenders: Offenders,
    minter: Minter,
    steering: Steering,
    paused: BTreeSet<(Instant, RequestId)>,
    linger_until: Option<Instant>,
    next_sweep: Option<Instant>,
    /// The last two credentials that had a batch served, and when.
    served: [Option<(Digest, Instant)>; 2],
    last_rejection: Option<Instant>,
    /// When the cluster last rejected a batch or was out of reach, or memory was short.
    last_trouble: Option<Instant>,
    /// Set while draining: no hold lasts longer.
    last_call: Option<Instant>,
    answers: VecDeque<(W, Answer)>,
    counters: Counters,
}

struct Request<W> {
    /// `None` once the client has been answered or has left.
    waiter: Option<W>,
    payload: Arc<Payload>,
    lane: LaneKey,
    finish: FinishTime,
    arrived: Instant,
    /// When it had been read, and had passed any cap.
    entered: Instant,
    state: RequestState,
    was_sent: bool,
    /// With the batch while it is in flight.
    progress: Option<Box<Progress>>,
    /// An attempt may land until then, so later writes to its documents have to wait.
    may_land_until: Option<Instant>,
    /// When it was first sent again to tell its items apart.
    matching_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum RequestState {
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

struct InFlightBatch {
    lane: LaneKey,
    permit: Permit,
    kind: PermitKind,
    /// Of its first request.
    client: Digest,
    /// Its client and targets, if it is a request that shares no lane.
    unbatched_target: Option<u64>,
}

/// The engine's state at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub counters: Counters,
    pub limit: usize,
    pub batch_bytes: usize,
    pub last_adjustment: AdjustReason,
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
    Queue,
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
            in_flight: SlotMap::with_key(),
            queue: Queue::default(),
            refreshing: VecDeque::new(),
            permits: Permits::default(),
            caps: Caps::default(),
            order: Order::default(),
            limiter: Limiter::new(epoch.instant, &limits),
            resends: Resends::new(limits.resend_bytes / resends::BYTES_PER_ENTRY),
            offenders: Offenders::default(),
            minter: Minter::new(rng.u64(..)),
            steering: Steering::default(),
            paused: BTreeSet::new(),
            linger_until: None,
            next_sweep: None,
            served: [None; 2],
            last_rejection: None,
            last_trouble: None,
            last_call: None,
            answers: VecDeque::new(),
            counters: Counters::default(),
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
            let wait = match request.state {
                RequestState::Capped(_) => Wait::Cap,
                RequestState::InFlight => Wait::Cluster,
                _ => Wait::Queue,
            };
            (&*request.payload, now.duration_since(request.arrived), wait)
        })
    }

    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let waiting = || self.unanswered(now).filter(|(.., wait)| *wait != Wait::Cluster);
        Snapshot {
            counters: self.counters.clone(),
            limit: self.limiter.slots(),
            batch_bytes: self.limiter.batch_bytes(now),
            last_adjustment: self.limiter.last_adjustment,
            last_rejection: self.last_rejection,
            batches_in_flight: self.in_flight.len(),
            open_requests: self.requests.len(),
            waiting_requests: waiting().count(),
            oldest_wait: waiting().map(|(_, age, _)| age).max().unwrap_or_default(),
            lanes: self.queue.lanes(),
            ordered_documents: self.order.documents(),
            remembered_ids: self.resends.len(),
        }
    }
}
