//! Faults that last for a time, so that they strike a writer alike with the proxy and without.

use std::time::Duration;

use bulkweir_loadtest::message::{Reply, Request};
use bulkweir_loadtest::node::{Fault, ItemFault};
use fastrand::Rng;

use super::is_second;
use crate::actions::{Tag, tags_in};
use crate::driver::Mishap;
use crate::faults::{
    BREAKER, Error, NO_MASTER, NO_MODEL, NO_PRIMARY, NODE_CLOSED, QUEUE_FULL, reply,
};
use crate::seeds::{one_in, pick};

/// A breaker rejects bodies over this size, which is under that at which the proxy cuts a request.
const BREAKER_BYTES: usize = 450 * 1024;
const FULL_DISK: Error = (429, "cluster_block_exception", "[TOO_MANY_REQUESTS/12/disk usage]");
const WRITE_BLOCK: Error = (403, "cluster_block_exception", "[FORBIDDEN/8/index write (api)]");

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Unreachable,
    ResetUnwritten,
    ResetWritten,
    Slow,
    /// With this status, and nothing written.
    Gateway(u16),
    GatewayTimeout,
    Whole(Error),
    /// For every third document, as if they were on one shard.
    OneShard(Error),
    SecondIndex(Error),
    /// Large bodies trip a breaker, and a small one is reset if it has the second index's documents.
    BreakerThenReset,
}

const TROUBLES: [Trouble; 19] = [
    Trouble::Unreachable,
    Trouble::ResetUnwritten,
    Trouble::ResetWritten,
    Trouble::Slow,
    Trouble::Gateway(401),
    Trouble::Gateway(404),
    Trouble::Gateway(429),
    Trouble::Gateway(502),
    Trouble::GatewayTimeout,
    Trouble::Whole(QUEUE_FULL),
    Trouble::Whole(BREAKER),
    Trouble::Whole(NO_MASTER),
    Trouble::OneShard(QUEUE_FULL),
    Trouble::OneShard(NODE_CLOSED),
    Trouble::OneShard(NO_MODEL),
    Trouble::SecondIndex(FULL_DISK),
    Trouble::SecondIndex(WRITE_BLOCK),
    Trouble::SecondIndex(NO_PRIMARY),
    Trouble::BreakerThenReset,
];

const FIRST_TROUBLES: [Trouble; 3] =
    [Trouble::ResetUnwritten, Trouble::ResetWritten, Trouble::OneShard(QUEUE_FULL)];

/// One trouble, from the start of a run. Another may take its place for the first attempts.
#[derive(Clone, Copy, Debug)]
pub struct Episode {
    pub first: Option<Trouble>,
    pub trouble: Trouble,
    pub lasts: Duration,
}

impl Episode {
    pub fn new(rng: &mut Rng) -> Self {
        let trouble = pick(rng, &TROUBLES);
        // The longest outlasts every hold.
        let millis: &[u64] = match trouble {
            Trouble::BreakerThenReset => &[1_000, 6_000],
            Trouble::OneShard(NO_MODEL) => &[3_000],
            _ => &[1, 1, 150, 150, 3_000, 3_000, 20_000, 20_000, 100_000, 650_000],
        };
        // Who meets a final refusal that passes is a matter of who retries sooner.
        let is_final =
            matches!(trouble, Trouble::OneShard(NO_MODEL) | Trouble::SecondIndex(WRITE_BLOCK));
        let first = (!is_final && one_in(rng, 4)).then(|| pick(rng, &FIRST_TROUBLES));
        Self { first, trouble, lasts: Duration::from_millis(pick(rng, millis)) }
    }

    /// The one edge: after `attempt_timeout`, a document that has no id is answered as unknown,
    /// where a client with no timeout of its own would have waited on.
    pub fn outlasts_an_attempt(self) -> bool {
        matches!(self.trouble, Trouble::Slow) && self.lasts > Duration::from_secs(120)
    }

    /// The size of a document's text.
    pub fn text_bytes(self) -> usize {
        if matches!(self.trouble, Trouble::BreakerThenReset) { 100 * 1024 } else { 0 }
    }

    /// What happens to a write that arrives `elapsed` into the run.
    pub fn strike(self, elapsed: Duration, request: &Request) -> Option<Mishap> {
        if elapsed >= self.lasts {
            return None;
        }
        Some(Mishap::AtNode(
            match self.first.filter(|_| elapsed.is_zero()).unwrap_or(self.trouble) {
                Trouble::Unreachable => return Some(Mishap::NeverSent),
                Trouble::ResetUnwritten => Fault::CloseUnwritten,
                Trouble::ResetWritten => Fault::Close,
                Trouble::Slow => Fault::DelayReply(self.lasts - elapsed),
                Trouble::Gateway(status) => Fault::Refuse(Reply::new(status, "<html></html>")),
                Trouble::GatewayTimeout => {
                    Fault::GatewayTimeout { write_after: Duration::from_secs(1) }
                }
                Trouble::Whole(error) => Fault::Refuse(reply(error)),
                Trouble::OneShard(error) => fail_items(request, error, |tag| tag.is_multiple_of(3)),
                Trouble::SecondIndex(error) => fail_items(request, error, is_second),
                Trouble::BreakerThenReset if request.body.len() > BREAKER_BYTES => {
                    Fault::Refuse(reply(BREAKER))
                }
                Trouble::BreakerThenReset if tags_in(&request.body).any(is_second) => {
                    Fault::CloseUnwritten
                }
                Trouble::BreakerThenReset => Fault::Pass,
            },
        ))
    }
}

fn fail_items(request: &Request, error: Error, is_hit: impl Fn(Tag) -> bool) -> Fault {
    let (status, kind, reason) = error;
    let hit = tags_in(&request.body).enumerate().filter(|(_, tag)| is_hit(*tag));
    let fault = |(position, _)| ItemFault {
        position,
        status,
        kind: kind.into(),
        reason: reason.into(),
        written: false,
    };
    Fault::FailItems(hit.map(fault).collect())
}
