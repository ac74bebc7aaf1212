//! Every decision about a write: lanes, order, verdicts, re-sends, the limit and fairness.
//!
//! The engine has no socket, task or clock. A driver feeds it through `handle_*`, and after each
//! such call drains `poll_batch` and `poll_answer` and sets its timer by `poll_timeout`.
#![deny(clippy::disallowed_methods)]

mod answer;
mod batch;
mod building;
mod capacity;
mod caps;
mod counters;
mod dispatch;
mod lifecycle;
mod offenders;
mod order;
mod payload;
mod queue;
mod resends;
mod results;
mod retry;
mod timers;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

pub use self::answer::{Answer, Response};
pub use self::batch::{Batch, BatchBody};
pub use self::capacity::Signal;
use self::capacity::{Limiter, Permit};
use self::caps::Caps;
pub use self::counters::Counters;
use self::dispatch::{PermitKind, Permits};
use self::offenders::Offenders;
use self::order::Order;
pub use self::payload::{Original, Payload};
use self::queue::{FinishTime, LaneKey, Queue};
use self::resends::Resends;
use self::retry::Progress;
pub use self::retry::{Delivery, Report, TargetFeedback, UnknownCause};
use crate::bulk::Digest;
use crate::client::Cap;
use crate::config::Limits;
use crate::stats::{Snapshot, Wait};
use crate::targets::{Minter, Steering};

slotmap::new_key_type! {
    pub struct RequestId;
    pub struct BatchId;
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
