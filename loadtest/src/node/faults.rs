//! Misbehaviour that a test can script.

use std::collections::VecDeque;
use std::time::Duration;

use super::Action;
use super::failure::Failure;
use crate::message::{Outcome, Reply, Request};

/// A source that contains this text fails with the flavour's mapping error.
pub const MAPPING_ERROR_MARK: &str = "simulated_mapping_error";
/// Any pipeline drops a source that contains this text.
pub const PIPELINE_DROP_MARK: &str = "simulated_drop";
/// Any pipeline fails a source that contains this text, with an error that quotes the source.
pub const PIPELINE_FAIL_MARK: &str = "simulated_fail";

/// What happens to one well-formed bulk or single-document write, which is a bulk of one item.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Nothing. Lets a bulk pass ahead of a queued fault.
    Pass,
    /// Answers this and writes nothing.
    Refuse(Reply),
    /// Closes the connection and writes nothing.
    CloseUnwritten,
    /// Writes, then closes the connection.
    Close,
    /// Writes, then sends half of the reply.
    CutOff,
    /// Writes, then answers with the last item missing. Bulks only.
    Miscount,
    /// Writes, then answers this.
    Replace(Reply),
    /// Answers 504 at once and writes later.
    GatewayTimeout {
        write_after: Duration,
    },
    /// Waits before entering the write queue.
    DelayWrite(Duration),
    /// Writes, then waits before answering.
    DelayReply(Duration),
    /// Stays out of the write queue until released.
    HoldWrite,
    /// Writes, then keeps the answer until released.
    HoldReply,
    FailItems(Vec<ItemFault>),
    /// Several at once, such as failed items in a reply that is then lost.
    All(Vec<Fault>),
}

impl Fault {
    /// Refuses the bulk with an error in the servers' shape.
    pub fn error(status: u16, kind: &str, reason: &str) -> Self {
        Self::Refuse(Failure::new(status, kind, reason).reply())
    }

    /// Fails the items at `positions`, counted from 0, without writing them.
    pub fn items(
        positions: impl IntoIterator<Item = usize>,
        status: u16,
        kind: &str,
        reason: &str,
    ) -> Self {
        let fault = |position| ItemFault {
            position,
            status,
            kind: kind.into(),
            reason: reason.into(),
            written: false,
        };
        Self::FailItems(positions.into_iter().map(fault).collect())
    }
}

#[derive(Clone, Debug)]
pub struct ItemFault {
    /// Counted from 0; ignored if the bulk is shorter.
    pub position: usize,
    pub status: u16,
    /// The error's `type`.
    pub kind: String,
    pub reason: String,
    /// The write takes effect all the same, as it can in a failover.
    pub written: bool,
}

/// What a fault hook gets to see.
pub struct BulkView<'a> {
    pub request: &'a Request,
    pub actions: &'a [Action],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IndexState {
    #[default]
    Healthy,
    /// Every item gets 429 `cluster_block_exception`, as on a full disk.
    Blocked,
    /// Its share of each bulk waits, holding no thread, until the state changes.
    Stalled,
    /// Every item gets 503 `unavailable_shards_exception`.
    Unavailable,
    /// Every item gets 429 for a full write queue, as on an overloaded node that has only this index.
    Rejecting,
    /// Index and create with an id get 400, though no look-up says so.
    RefusesIds,
}

pub(super) type Hook = Box<dyn FnMut(&BulkView<'_>) -> Option<Fault> + Send>;

#[derive(Default)]
pub(super) struct Script {
    pub queued: VecDeque<Fault>,
    pub hook: Option<Hook>,
}

impl Script {
    pub fn plan(&mut self, view: &BulkView<'_>) -> Plan {
        let mut plan = Plan::default();
        if let Some(fault) = self.queued.pop_front().or_else(|| self.hook.as_mut()?(view)) {
            plan.add(fault);
        }
        plan
    }
}

/// The faults of one bulk, sorted by the stage at which they strike.
#[derive(Default)]
pub(super) struct Plan {
    pub instead_of_writing: Option<Outcome>,
    pub early_reply: Option<Reply>,
    pub hold_write: bool,
    pub write_delay: Duration,
    pub items: Vec<ItemFault>,
    pub miscount: bool,
    pub cut_off: bool,
    pub instead_of_reply: Option<Outcome>,
    pub hold_reply: bool,
    pub reply_delay: Duration,
}

impl Plan {
    fn add(&mut self, fault: Fault) {
        match fault {
            Fault::Pass => {}
            Fault::Refuse(reply) => self.instead_of_writing = Some(Outcome::Reply(reply)),
            Fault::CloseUnwritten => self.instead_of_writing = Some(Outcome::Close),
            Fault::Close => self.instead_of_reply = Some(Outcome::Close),
            Fault::CutOff => self.cut_off = true,
            Fault::Miscount => self.miscount = true,
            Fault::Replace(reply) => self.instead_of_reply = Some(Outcome::Reply(reply)),
            Fault::GatewayTimeout { write_after } => {
                self.early_reply = Some(Reply::gateway_timeout());
                self.write_delay += write_after;
            }
            Fault::DelayWrite(delay) => self.write_delay += delay,
            Fault::DelayReply(delay) => self.reply_delay += delay,
            Fault::HoldWrite => self.hold_write = true,
            Fault::HoldReply => self.hold_reply = true,
            Fault::FailItems(items) => self.items.extend(items),
            Fault::All(faults) => faults.into_iter().for_each(|fault| self.add(fault)),
        }
    }
}
