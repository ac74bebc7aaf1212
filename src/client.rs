//! Who sent a request, and how that kind of client takes bad news.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;

use crate::bulk::{Actions, Digest, Op};

/// Long enough to retry a rejection that merging caused, and shorter than a client's timeout.
const HALF_CLOSED_HOLD: Duration = Duration::from_millis(500);
pub const MAX_NAME_CHARS: usize = 200;
pub const RESEND_WINDOW: Duration = Duration::from_secs(10 * 60);

#[derive(Debug)]
pub struct Client {
    /// Supplied by the client, so it proves nothing and is never trusted with another's data.
    pub name: Box<str>,
    pub key: Digest,
    /// Whose re-sends it may be: its name and its user or key id, but not its password.
    pub sender: Digest,
    /// The user or key id in its credentials, which the cluster checks.
    pub user: Option<Box<str>>,
    pub profile: Profile,
    /// Set by the client's connection, possibly after its request has been queued.
    pub is_half_closed: Option<Arc<AtomicBool>>,
}

impl Client {
    pub fn new(name: &str, profile: Profile) -> Self {
        Self {
            name: name.into(),
            key: Digest::of([name.as_bytes()]),
            sender: Digest::of([name.as_bytes()]),
            user: None,
            profile,
            is_half_closed: None,
        }
    }

    /// `acts_for` is the user that it runs as, if that is another.
    pub fn with_user(self, user: &str, acts_for: &[u8]) -> Self {
        let sender = Digest::of([self.name.as_bytes(), user.as_bytes(), acts_for]);
        Self { sender, user: Some(user.into()), ..self }
    }

    /// Whether `user` stands for no other name, as one that was shortened or was not UTF-8 may.
    pub fn has_exact_user(&self) -> bool {
        let is_exact = |user: &str| {
            user.chars().count() < MAX_NAME_CHARS && !user.contains(char::REPLACEMENT_CHARACTER)
        };
        self.user.as_deref().is_some_and(is_exact)
    }

    /// The hold for a request that the cluster has refused. It is short after a half-close, since
    /// TCP then gives no sign when the client leaves, and a late retry would duplicate its re-send.
    pub fn hold_after_refusal(&self) -> Duration {
        let is_half_closed = self.is_half_closed.as_ref().is_some_and(|it| it.load(Relaxed));
        self.profile.hold.min(if is_half_closed { HALF_CLOSED_HOLD } else { Duration::MAX })
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Profile {
    /// How long a request is held under pressure. It has to end before the client's timeout.
    pub hold: Duration,
    /// The status of a whole-request refusal that this client retries.
    pub refusal: StatusCode,
    pub item_errors: ItemErrors,
    /// The client sends one batch as several requests, and all of them again if one is refused.
    pub splits_batches: bool,
    /// The client drops a request that gets any error, but keeps one whose connection closes.
    pub drops_refusals: bool,
    /// How long ids are kept for its re-sends. It has to outlast the longest back-off.
    pub resend_window: Duration,
}

/// What a client does about an item that has failed for a passing reason, inside a 200.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ItemErrors {
    /// Sends that action again.
    Retries,
    /// Sends it again after a 429, and gives it up after any other status.
    Retries429,
    /// Raises an error to its application, although it would retry a whole request.
    Reports,
    /// Takes the request for delivered.
    Drops,
    /// Drops if the actions are creates, and else retries. Fluentd has an output of each kind, and
    /// only their actions tell them apart.
    DropsForCreate,
}

impl ItemErrors {
    /// What the client does in a request with these actions.
    pub fn of(self, actions: &Actions) -> Self {
        let creates = || actions.list.first().is_some_and(|action| action.op == Op::Create);
        if self == Self::DropsForCreate && creates() { Self::Drops } else { self }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            hold: Duration::from_secs(25),
            refusal: StatusCode::TOO_MANY_REQUESTS,
            item_errors: ItemErrors::Retries,
            splits_batches: false,
            drops_refusals: false,
            resend_window: RESEND_WINDOW,
        }
    }
}

/// What the operator's rules say about one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// A client with twice the weight gets twice the bytes when both have work waiting.
    pub weight: u32,
    pub cap: Option<Cap>,
}

impl Default for Share {
    fn default() -> Self {
        Self { weight: 1, cap: None }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Cap {
    /// Stands for what the rule matches, so a rule keeps it across reloads wherever it moves.
    /// Requests under the same rule share its rate.
    pub rule: Digest,
    /// Documents per second. Never 0.
    pub rate: u32,
    /// How many of the request's documents count against it.
    pub documents: u32,
}
