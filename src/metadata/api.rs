//! Calls the cluster's JSON APIs.

use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::bulk::CallError;
use crate::targets::UnprotectedReason;
use crate::transport::{Call, Sender, Transport};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a call gave no result.
#[derive(Clone, Debug)]
pub enum Miss {
    /// The cluster refused it, or its answer is of no use. That holds until the next look-up.
    Denied(UnprotectedReason),
    /// A timeout, a rejection or a 5xx. What was known before stays in use.
    NoAnswer,
    Unreachable,
}

impl From<UnprotectedReason> for Miss {
    fn from(reason: UnprotectedReason) -> Self {
        Self::Denied(reason)
    }
}

/// The cluster's APIs, called with the proxy's own login, or if it has none with a client's.
#[derive(Clone, Copy)]
pub struct Api<'a> {
    transport: &'a Transport,
    client: Option<&'a HeaderMap>,
}

impl<'a> Api<'a> {
    pub fn new(transport: &'a Transport, client: Option<&'a HeaderMap>) -> Self {
        Self { transport, client: client.filter(|_| !transport.has_own_login()) }
    }

    pub(super) async fn get(self, path: &str, what: &'static str) -> Result<Value, Miss> {
        Ok(self.call(Method::GET, path, what).await?.1)
    }

    pub(super) async fn read<T: serde::de::DeserializeOwned>(self, path: &str, what: &'static str) -> Result<T, Miss> {
        Ok(serde_json::from_value(self.get(path, what).await?).map_err(|_| UnprotectedReason::Unreadable(what))?)
    }

    /// Succeeds for a JSON object under a 200 or a 404. `what` names the thing read, for errors.
    pub(super) async fn call(
        self,
        method: Method,
        path: &str,
        what: &'static str,
    ) -> Result<(StatusCode, Value), Miss> {
        let mut call = Call { method, waits_for_peers: true, ..Call::own(path) };
        if let Some(client) = self.client {
            call.sender = Sender::Client;
            call.headers = client.clone();
        }
        let reply = match self.transport.fetch(call, CALL_TIMEOUT).await {
            Ok(reply) => reply,
            Err(CallError::NeverSent(_)) => return Err(Miss::Unreachable),
            _ => return Err(Miss::NoAnswer),
        };
        let json = || serde_json::from_slice(&reply.body).ok().filter(Value::is_object);
        match reply.status.as_u16() {
            200 | 404 => Ok((reply.status, json().ok_or(UnprotectedReason::Unreadable(what))?)),
            401 | 403 => Err(UnprotectedReason::Forbidden(what).into()),
            410 => Err(UnprotectedReason::NotOffered(what).into()),
            408 | 429 | 500.. => Err(Miss::NoAnswer),
            _ => Err(UnprotectedReason::Unreadable(what).into()),
        }
    }
}

pub fn encode(name: &str) -> impl std::fmt::Display {
    utf8_percent_encode(name, NON_ALPHANUMERIC)
}
