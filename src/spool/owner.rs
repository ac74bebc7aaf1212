//! Whose queue a write belongs in, and which of its headers may be put on the disk. Pure.
#![deny(clippy::disallowed_methods)]

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};

use crate::bulk::Digest;
use crate::client::Client;
use crate::store::spool::QueueKey;

/// Headers that the cluster or a gateway may act on, and that are known to hold no secret.
const PLAIN_HEADERS: [&str; 15] = [
    "accept",
    "content-type",
    "elastic-api-version",
    "es-security-runas-user",
    "forwarded",
    "opendistro_security_impersonate_as",
    "securitytenant",
    "via",
    "x-elastic-product-origin",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-proto",
    "x-forwarded-scheme",
    "x-real-ip",
];

/// A user or key id, without its secret. The default stands for all clients that send no credentials.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Owner(pub Digest);

impl Owner {
    pub fn of(client: &Client, headers: &HeaderMap) -> Self {
        let Some(value) = headers.get(AUTHORIZATION) else { return Self::default() };
        let scheme = value.as_bytes().split(|byte| *byte == b' ').next().unwrap_or_default();
        let user = client.user.as_deref().unwrap_or_default();
        Self(Digest::of([&scheme.to_ascii_lowercase()[..], user.as_bytes()]))
    }

    pub fn needs_credentials(self) -> bool {
        self != Self::default()
    }

    pub fn queue_for(self, target: &str) -> QueueKey {
        QueueKey { owner: self.0, target: Digest::of([target.as_bytes()]) }
    }
}

/// A header that could not be sent again after a restart. It may be a secret, and nothing would show
/// which later client has the right to supply it.
pub fn unstorable_header<'a>(client: &Client, headers: &'a HeaderMap) -> Option<&'a HeaderName> {
    let is_storable =
        |(name, value): &(&HeaderName, &http::HeaderValue)| match *name == AUTHORIZATION {
            true => client.has_exact_user(),
            false => PLAIN_HEADERS.contains(&name.as_str()) && value.to_str().is_ok(),
        };
    headers.iter().find(|it| !is_storable(it)).map(|(name, _)| name)
}

pub fn plain_headers(headers: &HeaderMap) -> Vec<(Box<str>, Box<str>)> {
    let plain = headers.iter().filter(|(name, _)| PLAIN_HEADERS.contains(&name.as_str()));
    plain
        .filter_map(|(name, value)| Some((name.as_str().into(), value.to_str().ok()?.into())))
        .collect()
}
