//! What goes wrong in one run. Each run has a few kinds of fault, so that they strike often enough
//! to meet.

use std::time::{Duration, Instant};

use bulkweir_loadtest::message::{Reply, Request};
use bulkweir_loadtest::node::{Fault, IndexState, ItemFault, Model, Settings};
use fastrand::Rng;

use crate::actions::{FORBIDDEN_MARK, OVERSIZED_BYTES, tags_in};
use crate::cluster::{APPEND_ONLY, EXPOSED, PLAIN, STEERED};
use crate::driver::Mishap;
use crate::seeds::{one_in, pick};

/// Status, type and reason.
pub type Error = (u16, &'static str, &'static str);

pub const QUEUE_FULL: Error = (429, "es_rejected_execution_exception", "queue capacity = 4");
pub const BREAKER: Error = (429, "circuit_breaking_exception", "[parent] Data too large");
const PRESSURE: Error = (429, "rejected_execution_exception", "[primary_operation_bytes=900]");
pub const NO_MASTER: Error = (503, "cluster_block_exception", "[SERVICE_UNAVAILABLE/2/no master]");
const NO_COPIES: Error = (503, "unavailable_shards_exception", "Not enough active copies");
const NO_MAPPING: Error = (429, "process_cluster_event_timeout_exception", "put-mapping");
pub const NO_PRIMARY: Error = (503, "unavailable_shards_exception", "primary shard is not active");
pub const NODE_CLOSED: Error = (500, "node_closed_exception", "node closed");
const DISK_ERROR: Error = (500, "i_o_exception", "fsync failed");
const SHARD_PRESSURE: Error = (429, "rejected_execution_exception", "[shard_detail=[a][0][C]]");
const FORBIDDEN: Error = (403, "security_exception", "no permissions");
/// A 409 that says nothing about the document.
pub const NO_MODEL: Error = (409, "status_exception", "Trained model is not deployed");
const GATEWAY_404: &str = "<html>404 Not Found</html>";
const HUGE_OPERATION: Error =
    (429, "es_rejected_execution_exception", "Request contains an operation of size [2600] bytes");

#[derive(Clone, Copy)]
enum Kind {
    NeverSent,
    ResetUnwritten,
    ResetWritten,
    CutOff,
    Miscount,
    /// A 200 whose body stops short, as behind a gateway that closes to end it.
    Truncated,
    LateReply,
    LateWrite,
    Gateway,
    /// A gateway that has lost its way to the cluster.
    NotFound,
    Whole(Error),
    WholeAfterWriting(Error),
    Items(Error),
    /// Some of the failed items are written all the same.
    ItemsInDoubt(Error),
    ItemsInLostReply,
}

const KINDS: [Kind; 28] = [
    Kind::NeverSent,
    Kind::ResetUnwritten,
    Kind::ResetWritten,
    Kind::CutOff,
    Kind::Miscount,
    Kind::Truncated,
    Kind::LateReply,
    Kind::LateWrite,
    Kind::Gateway,
    Kind::Gateway,
    Kind::Whole(QUEUE_FULL),
    Kind::Whole(BREAKER),
    Kind::Whole(NO_MASTER),
    Kind::WholeAfterWriting(SHARD_PRESSURE),
    Kind::WholeAfterWriting(NODE_CLOSED),
    Kind::WholeAfterWriting(DISK_ERROR),
    Kind::Items(QUEUE_FULL),
    Kind::Items(QUEUE_FULL),
    Kind::Items(BREAKER),
    Kind::Items(PRESSURE),
    Kind::Items(NO_COPIES),
    Kind::Items(NO_MAPPING),
    Kind::Items(NO_MODEL),
    Kind::NotFound,
    Kind::ItemsInDoubt(NO_PRIMARY),
    Kind::ItemsInDoubt(NODE_CLOSED),
    Kind::ItemsInDoubt(DISK_ERROR),
    Kind::ItemsInLostReply,
];

const INDICES: [&str; 4] = [PLAIN, STEERED, EXPOSED, APPEND_ONLY];

pub struct Faults {
    rng: Rng,
    kinds: Vec<Kind>,
    /// The share of batches that meet a fault.
    rate: f64,
    /// While it lasts, every batch meets this.
    outage: Option<Kind>,
    limits_operations: bool,
}

impl Faults {
    /// If `is_mild`, the node has no tight limits, and most batches meet no fault.
    pub fn new(now: Instant, mut rng: Rng, node: &mut Model, is_mild: bool) -> Self {
        // The smallest takes any one action of the usual size, and cuts most requests.
        let size_limit = pick(&mut rng, &[300, 300, 700, OVERSIZED_BYTES - 1]);
        let limit = if is_mild { 5 } else { rng.u8(..6) };
        node.configure(now, |settings| {
            settings.queue_size =
                pick(&mut rng, &[0, 2, 10_000, 10_000][if is_mild { 2.. } else { 0.. }]);
            match limit {
                0 | 1 => settings.max_content_length = size_limit,
                2 => settings.pressure_limit = size_limit,
                _ => {}
            }
        });
        Self {
            kinds: (0..rng.usize(1..=6)).map(|_| pick(&mut rng, &KINDS)).collect(),
            rate: pick(&mut rng, if is_mild { &[0.0, 0.05, 0.2] } else { &[0.05, 0.2, 0.4, 0.7] }),
            outage: None,
            limits_operations: limit == 3,
            rng,
        }
    }

    /// Starts or ends something that lasts.
    pub fn change_weather(&mut self, now: Instant, node: &mut Model) {
        use IndexState::{Blocked, Healthy, Rejecting, Stalled, Unavailable};
        let rng = &mut self.rng;
        if one_in(rng, 4) {
            node.set_primary(now, pick(rng, &INDICES), 0, one_in(rng, 4));
        } else if !one_in(rng, 3) {
            let state =
                pick(rng, &[Healthy, Healthy, Blocked, Stalled, Stalled, Rejecting, Unavailable]);
            node.set_index_state(now, pick(rng, &INDICES), state);
        } else {
            let kind = pick(rng, &[Kind::NeverSent, Kind::Whole(QUEUE_FULL), self.kinds[0]]);
            self.outage = (self.outage.is_none() && one_in(rng, 2)).then_some(kind);
        }
    }

    /// What a client brings on itself stays: forbidden actions, and limits on size.
    pub fn heal(&mut self, now: Instant, node: &mut Model) {
        (self.rate, self.outage) = (0.0, None);
        for index in INDICES {
            node.set_index_state(now, index, IndexState::Healthy);
            node.set_primary(now, index, 0, true);
        }
        let Settings { queue_size, pressure_limit, .. } = Settings::default();
        node.configure(now, |it| (it.queue_size, it.pressure_limit) = (queue_size, pressure_limit));
    }

    pub fn strike(&mut self, request: &Request) -> Option<Mishap> {
        let actions = tags_in(&request.body).count();
        let holds = |text: &str| memchr::memmem::find(&request.body, text.as_bytes()).is_some();
        let fail_all = |(status, kind, reason)| Fault::items(0..actions, status, kind, reason);
        if self.outage.is_some() || self.rng.f64() < self.rate {
            let kind = self.outage.unwrap_or_else(|| pick(&mut self.rng, &self.kinds));
            Some(self.fault(kind, actions).map_or(Mishap::NeverSent, Mishap::AtNode))
        } else if holds(FORBIDDEN_MARK) {
            Some(Mishap::AtNode(fail_all(FORBIDDEN)))
        } else if self.limits_operations && holds("xxxxxxxxxxxxxxxxxxxxxxxx") {
            Some(Mishap::AtNode(fail_all(HUGE_OPERATION)))
        } else {
            None
        }
    }

    /// `None` if the batch does not reach the node.
    fn fault(&mut self, kind: Kind, actions: usize) -> Option<Fault> {
        let longest = pick(&mut self.rng, &[100, 1500, 4000]);
        let delay = Duration::from_millis(self.rng.u64(..longest));
        Some(match kind {
            Kind::NeverSent => return None,
            Kind::ResetUnwritten => Fault::CloseUnwritten,
            Kind::ResetWritten => Fault::Close,
            Kind::CutOff => Fault::CutOff,
            Kind::Miscount => Fault::Miscount,
            Kind::Truncated => {
                Fault::Replace(Reply::new(200, r#"{"took":1,"errors":false,"items":[{"index":{"#))
            }
            Kind::LateReply => Fault::DelayReply(delay),
            Kind::LateWrite => Fault::DelayWrite(delay),
            Kind::Gateway => Fault::GatewayTimeout { write_after: delay },
            Kind::NotFound => Fault::Refuse(Reply::new(404, GATEWAY_404)),
            Kind::Whole(error) => Fault::Refuse(reply(error)),
            Kind::WholeAfterWriting(error) => Fault::Replace(reply(error)),
            Kind::Items(error) => self.fail_some(actions, error, 0.0),
            Kind::ItemsInDoubt(error) => self.fail_some(actions, error, 0.5),
            Kind::ItemsInLostReply => {
                Fault::All(vec![self.fail_some(actions, QUEUE_FULL, 0.0), Fault::Close])
            }
        })
    }

    fn fail_some(&mut self, actions: usize, error: Error, written_share: f64) -> Fault {
        let (status, kind, reason) = error;
        let share = pick(&mut self.rng, &[0.2, 0.5, 1.0]);
        let faults = (0..actions).filter_map(|position| {
            let written = self.rng.f64() < written_share;
            let fault =
                ItemFault { position, status, kind: kind.into(), reason: reason.into(), written };
            (self.rng.f64() < share).then_some(fault)
        });
        Fault::FailItems(faults.collect())
    }
}

pub fn reply((status, kind, reason): Error) -> Reply {
    let error = format!(r#"{{"type":"{kind}","reason":"{reason}"}}"#);
    Reply::new(status, format!(r#"{{"error":{error},"status":{status}}}"#))
}
