//! Who sent a request, and how that kind of client takes bad news.

use std::time::Duration;

use http::StatusCode;

use crate::bulk::Digest;

#[derive(Debug)]
pub struct Client {
    /// Supplied by the client, so it proves nothing and is never trusted with another's data.
    pub name: Box<str>,
    pub key: Digest,
    pub profile: Profile,
}

impl Client {
    pub fn new(name: &str, profile: Profile) -> Self {
        Self { name: name.into(), key: Digest::of([name.as_bytes()]), profile }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Profile {
    /// How long a request is held under pressure. It has to end before the client's timeout.
    pub hold: Duration,
    /// The status of a whole-request refusal that this client retries.
    pub refusal: StatusCode,
    /// The client loses the items that fail inside a 200.
    pub drops_item_errors: bool,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            hold: Duration::from_secs(25),
            refusal: StatusCode::TOO_MANY_REQUESTS,
            drops_item_errors: false,
        }
    }
}
