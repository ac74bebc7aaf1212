//! Calls the cluster's JSON APIs.

use std::io::{self, BufReader, Read};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::BodyExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::bulk::{CallError, Digest, is_throttled};
use crate::message::Body;
use crate::offload::run_blocking;
use crate::targets::UnprotectedReason;
use crate::transport::{Call, RequestBody, Sender, Transport};

/// What errors call it.
pub(super) const STATE: &str = "the cluster state";
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A reply up to this size is parsed where it arrives.
const INLINE_BYTES: usize = 32 * 1024;
/// A `Value` takes about ten times the memory of its text.
const MAX_UNTYPED_BYTES: u64 = 2 << 20;

/// Each large reply that is being parsed takes a thread, and memory for what is kept of it.
static PARSERS: Semaphore = Semaphore::const_new(3);

/// The body of a 404.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct NotFound {
    pub error: Value,
}

/// Why a call gave no result.
#[derive(Clone, Debug)]
pub enum Miss {
    /// The cluster refused it, or its answer is of no use. Asking again soon would change nothing.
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

    /// With the client's credentials, even if the proxy has a login.
    pub fn of_client(transport: &'a Transport, client: &'a HeaderMap) -> Self {
        Self { transport, client: Some(client) }
    }

    /// The query that has any node answer a call for the cluster state, which spares the manager.
    pub(super) fn local(self) -> &'static str {
        self.transport.local()
    }

    /// Tells one caller's credentials from another's.
    pub(super) fn caller(self) -> Digest {
        let headers = self.client.into_iter().flatten();
        let parts = headers.flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
        let is_own_login = self.client.is_none() && self.transport.has_own_login();
        Digest::of(parts.chain(is_own_login.then_some(&b"the proxy's own"[..])))
    }

    /// For small replies of no fixed shape.
    pub(super) async fn get(self, path: &str, what: &'static str) -> Result<Value, Miss> {
        self.call(Method::GET, path, what).await
    }

    pub(super) async fn call(
        self,
        method: Method,
        path: &str,
        what: &'static str,
    ) -> Result<Value, Miss> {
        let found =
            self.request(Call { method, ..Call::own(path) }, what, MAX_UNTYPED_BYTES).await?;
        Ok(Value::Object(found.unwrap_or_default()))
    }

    /// Reads a reply of any size into `T`, which must bound what it keeps. A 404 gives the default.
    pub(super) async fn read<T: DeserializeOwned + Default + Send + 'static>(
        self,
        path: &str,
        what: &'static str,
    ) -> Result<T, Miss> {
        Ok(self.find(Method::GET, path, what).await?.unwrap_or_default())
    }

    /// As [`Self::read`], but a 404 gives its error.
    pub(super) async fn find<T: DeserializeOwned + Send + 'static>(
        self,
        method: Method,
        path: &str,
        what: &'static str,
    ) -> Result<Result<T, NotFound>, Miss> {
        self.request(Call { method, ..Call::own(path) }, what, u64::MAX).await
    }

    /// For a read that takes a JSON body, and whose reply is small.
    pub(super) async fn post<T: DeserializeOwned + Send + 'static>(
        self,
        path: &str,
        body: Vec<u8>,
        what: &'static str,
    ) -> Result<T, Miss> {
        let body = Bytes::from(body);
        let body = RequestBody::replayable(body.len(), move || std::iter::once(body.clone()));
        let mut call = Call { method: Method::POST, body, ..Call::own(path) };
        call.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let reply = self.request(call, what, MAX_UNTYPED_BYTES).await?;
        Ok(reply.map_err(|_| UnprotectedReason::Unreadable(what))?)
    }

    /// `what` names the thing read, for errors.
    async fn request<T: DeserializeOwned + Send + 'static>(
        self,
        mut call: Call,
        what: &'static str,
        max_bytes: u64,
    ) -> Result<Result<T, NotFound>, Miss> {
        call.waits_for_peers = true;
        if let Some(client) = self.client {
            call.sender = Sender::Client;
            call.headers.extend(client.clone());
        }
        let deadline = Instant::now() + CALL_TIMEOUT;
        let exchange = async {
            let (head, mut body) = match self.transport.open(call).await {
                Ok(response) => response.into_parts(),
                Err(CallError::NeverSent(_)) => return Err(Miss::Unreachable),
                Err(_) => return Err(Miss::NoAnswer),
            };
            let start = body.gather(INLINE_BYTES).await.map_err(|_| Miss::NoAnswer)?;
            let parsed = match head.status.as_u16() {
                200 if body.is_whole() => serde_json::from_slice(&start).map(Ok),
                200 => parse_streaming(body, max_bytes, deadline).await.map(Ok),
                404 => serde_json::from_slice(&start).map(Err),
                403 if is_throttled(head.status, &start) => Err(Miss::NoAnswer)?,
                401 => Err(UnprotectedReason::Unauthenticated)?,
                403 => Err(UnprotectedReason::Forbidden(what))?,
                410 => Err(UnprotectedReason::NotOffered(what))?,
                408 | 429 | 500.. => Err(Miss::NoAnswer)?,
                _ => Err(UnprotectedReason::Unreadable(what))?,
            };
            parsed.map_err(|error| match error.is_io() {
                true => Miss::NoAnswer,
                false => UnprotectedReason::Unreadable(what).into(),
            })
        };
        timeout_at(deadline, exchange).await.unwrap_or(Err(Miss::NoAnswer))
    }
}

/// Parses on a thread that serves no client, as the bytes arrive, so the reply is never held whole.
async fn parse_streaming<T: DeserializeOwned + Send + 'static>(
    body: Body,
    max_bytes: u64,
    deadline: Instant,
) -> serde_json::Result<T> {
    let _turn = PARSERS.acquire().await;
    // The thread cannot be cancelled, so its input has to end by itself.
    let frames =
        body.into_data_stream().map_err(io::Error::other).take_until(sleep_until(deadline));
    let bytes = SyncIoBridge::new(StreamReader::new(Box::pin(frames))).take(max_bytes);
    let parse = move || serde_json::from_reader(BufReader::with_capacity(INLINE_BYTES, bytes));
    let parsed = run_blocking(parse).await;
    match Instant::now() < deadline {
        true => parsed,
        false => Err(serde_json::Error::io(io::ErrorKind::TimedOut.into())),
    }
}

pub fn encode(name: &str) -> impl std::fmt::Display {
    utf8_percent_encode(name, NON_ALPHANUMERIC)
}
