//! What a reply, or the lack of one, says about whether a write happened.

use std::time::Duration;

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// Elasticsearch may run a body larger than this in parts, and fail to parse a later part after
/// it has written an earlier one.
pub const PARSED_WHOLE_BYTES: usize = 512 * 1024;

/// Why nothing was written, where waiting can help.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum RetryCause {
    /// Concerns one index, such as a full disk. It says nothing about load.
    IndexBlocked,
    /// The model that embeds the target's documents is at its limit. The cluster is not.
    Inference,
    /// No connection, no master, or too few active copies.
    Unavailable,
    /// A gateway's rejection, which may be about the load or about one client's quota.
    Throttled,
    QueueFull,
    /// Indexing pressure or a circuit breaker: too many bytes at once.
    Memory,
}

impl RetryCause {
    /// Exponential back-off after `failures` in a row, before jitter.
    pub fn backoff(self, failures: u32) -> Duration {
        let first = match self {
            Self::QueueFull | Self::Memory | Self::Throttled => FIRST_BACKOFF,
            Self::Unavailable => FIRST_BACKOFF * 2,
            // Neither a full disk nor a model's quota goes away in a hurry.
            Self::IndexBlocked | Self::Inference => MAX_BACKOFF / 4,
        };
        first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1))).min(MAX_BACKOFF)
    }
}

/// Why it is not known whether something was written.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum UnknownCause {
    /// The connection broke, or the reply was cut off or miscounted.
    ReplyLost,
    /// A timeout or a gateway's error: the attempt may still take effect.
    StillRunning,
    /// It has met its own earlier attempt, which still hangs and may not be on disk.
    Unconfirmed,
    /// A shard or node went away in the middle.
    Failover,
    /// The cluster gave up waiting for a primary, which may have gone in the middle.
    NoPrimary,
    /// An error that may well come again every time.
    ServerError,
    /// A reply that says nothing the proxy can act on: an item's error of a type that it does not
    /// know, or a reply too large to read. Another attempt would get the same.
    Unexplained,
    /// A rejection in a form that the proxy does not read.
    Illegible,
}

/// What one attempt has shown about one action, or about a whole batch.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Verdict {
    Stored,
    /// Not written, for a reason that another attempt would not change.
    Refused,
    NotWritten(RetryCause),
    Unknown(UnknownCause),
    /// Not written, and another request in the batch may be to blame.
    Suspect,
    /// Not written, and the same bytes never will be.
    TooLarge,
    /// Not written, because the target takes no id from its clients.
    IdRefused,
    /// Not written, because the proxy's own `timeout` ended a wait, as for a mapping update. That
    /// says nothing against the cluster, so it brings no back-off and ends no hold.
    CutShort,
    /// Not written, because its shard has no primary. Under another id it can go to a live one.
    DeadShard,
    /// Not written, but the reply does not show which of its errors, if any, is this action's.
    Unmatched,
}

impl Verdict {
    pub fn retry_cause(self) -> Option<RetryCause> {
        match self {
            Self::NotWritten(cause) => Some(cause),
            _ => None,
        }
    }

    /// Whether the cluster, or a gateway before it, has more work than it can take.
    pub fn is_rejection(self) -> bool {
        use RetryCause::{Memory, QueueFull, Throttled};
        matches!(self, Self::NotWritten(Throttled | QueueFull | Memory))
    }

    /// Whether the cluster was out of reach.
    pub fn is_outage(self) -> bool {
        use UnknownCause::{Failover, ReplyLost, StillRunning};
        matches!(
            self,
            Self::NotWritten(RetryCause::Unavailable)
                | Self::Unknown(ReplyLost | StillRunning | Failover)
        )
    }
}
