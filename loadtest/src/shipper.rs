//! One client with one connection, which sends a request and, if told to, retries as Logstash does.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Deserialize;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::Error;
use crate::client::{Connection, Endpoint};
use crate::message::Request;

/// Keeps a client that does not retry from spinning while nothing is listening.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    /// `POST /_bulk`
    #[default]
    Bulk,
    /// `POST /INDEX/_doc`, or `PUT /INDEX/_doc/ID` with ids: one document a request
    Document,
    /// `POST /INDEX/_search`
    Search,
}

#[derive(Clone, Copy, Debug)]
pub struct Behaviour {
    /// For one attempt.
    pub timeout: Duration,
    pub retry: Option<Backoff>,
    pub gzip: bool,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(60), retry: None, gzip: false }
    }
}

/// Doubles from `first` to `longest`, without jitter. The default is Logstash's.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { first: Duration::from_secs(2), longest: Duration::from_secs(64) }
    }
}

/// How often each error was seen, retried or not: per action for items, else per request.
pub type Errors = BTreeMap<String, u64>;

pub(crate) fn add_errors(into: &mut Errors, from: Errors) {
    for (error, count) in from {
        *into.entry(error).or_default() += count;
    }
}

/// What the client knows about an action in the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Acknowledged,
    NotWritten,
    Unknown,
}

enum Attempt {
    AllStored,
    Items(Vec<ItemReply>),
    Failed(Fate, String),
}

#[derive(Deserialize)]
struct BulkReply {
    items: Vec<Keyed>,
}

#[derive(Deserialize)]
struct Keyed {
    #[serde(alias = "create", alias = "update", alias = "delete")]
    index: ItemReply,
}

#[derive(Deserialize)]
struct ItemReply {
    status: u16,
    error: Option<ItemError>,
}

#[derive(Deserialize)]
struct ItemError {
    #[serde(rename = "type", default)]
    kind: String,
}

/// The request as it goes over the wire.
pub(crate) fn encode(endpoint: &Endpoint, behaviour: Behaviour, mut request: Request) -> Vec<u8> {
    if behaviour.gzip {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        let packed = encoder.write_all(&request.body).and_then(|()| encoder.finish());
        request.body = packed.expect("writing to memory").into();
        request = request.with_header("content-encoding", "gzip");
    }
    endpoint.encode(&request)
}

pub(crate) struct Shipper {
    endpoint: Endpoint,
    behaviour: Behaviour,
    connection: Option<Connection>,
    deadline: Instant,
    stop: CancellationToken,
    fates: Vec<Fate>,
    pub errors: Errors,
}

impl Shipper {
    /// After `deadline` or `stop`, an attempt under way is awaited but nothing is retried.
    pub fn new(
        endpoint: &Endpoint,
        behaviour: Behaviour,
        deadline: Instant,
        stop: &CancellationToken,
    ) -> Self {
        let (endpoint, stop) = (endpoint.clone(), stop.clone());
        Self {
            endpoint,
            behaviour,
            connection: None,
            deadline,
            stop,
            fates: Vec::new(),
            errors: Errors::new(),
        }
    }

    pub fn is_due_to_stop(&self) -> bool {
        Instant::now() >= self.deadline || self.stop.is_cancelled()
    }

    /// Delivers `actions` actions. `encode` makes a request of those at the given positions.
    pub async fn deliver<'a>(
        &mut self,
        api: Api,
        actions: usize,
        encode: impl Fn(&[usize]) -> Cow<'a, [u8]>,
    ) -> &[Fate] {
        self.fates.clear();
        self.fates.resize(actions, Fate::NotWritten);
        let mut pending: Vec<usize> = (0..actions).collect();
        let mut backoff = self.behaviour.retry;
        loop {
            let attempt = self.attempt(api, &encode(&pending), pending.len()).await;
            self.settle(attempt, &mut pending);
            let Some(backoff) = backoff.as_mut().filter(|_| !pending.is_empty()) else {
                break;
            };
            let wake = self.deadline.min(Instant::now() + backoff.first);
            self.stop.run_until_cancelled(tokio::time::sleep_until(wake)).await;
            backoff.first = backoff.longest.min(backoff.first * 2);
            if self.is_due_to_stop() {
                break;
            }
        }
        &self.fates
    }

    /// Leaves in `pending` what Logstash would send again.
    fn settle(&mut self, attempt: Attempt, pending: &mut Vec<usize>) {
        match attempt {
            Attempt::AllStored => {
                pending.drain(..).for_each(|position| self.fates[position] = Fate::Acknowledged)
            }
            Attempt::Failed(fate, error) => {
                *self.errors.entry(error).or_default() += 1;
                if fate == Fate::Unknown {
                    pending.iter().for_each(|&position| self.fates[position] = fate);
                }
            }
            Attempt::Items(items) => {
                for (position, ItemReply { status, error }) in
                    std::mem::take(pending).into_iter().zip(items)
                {
                    let Some(ItemError { kind }) = error else {
                        self.fates[position] = Fate::Acknowledged;
                        continue;
                    };
                    *self.errors.entry(format!("item {status} {kind}")).or_default() += 1;
                    if status >= 500 {
                        self.fates[position] = Fate::Unknown;
                    }
                    if !matches!(status, 400 | 404 | 409) {
                        pending.push(position);
                    }
                }
            }
        }
    }

    async fn attempt(&mut self, api: Api, wire: &[u8], actions: usize) -> Attempt {
        self.connection.take_if(|connection| !connection.is_reusable());
        let connection = match &mut self.connection {
            Some(connection) => connection,
            empty => match timeout(self.behaviour.timeout, self.endpoint.connect()).await {
                Ok(Ok(connection)) => empty.insert(connection),
                _ => {
                    tokio::time::sleep(RECONNECT_PAUSE).await;
                    return Attempt::Failed(Fate::NotWritten, "cannot connect".into());
                }
            },
        };
        match timeout(self.behaviour.timeout, connection.exchange(wire)).await {
            Ok(Ok(reply)) => read_reply(api, reply.status, reply.body, actions),
            Ok(Err(Error::Lost(_))) => Attempt::Failed(Fate::Unknown, "connection lost".into()),
            Ok(Err(_)) => Attempt::Failed(Fate::Unknown, "unreadable reply".into()),
            Err(_) => {
                // At once, as real shippers do: a reply to an open connection counts as delivered.
                self.connection = None;
                Attempt::Failed(Fate::Unknown, "timeout".into())
            }
        }
    }
}

fn read_reply(api: Api, status: u16, body: &[u8], actions: usize) -> Attempt {
    if api != Api::Bulk && matches!(status, 200 | 201) {
        return Attempt::AllStored;
    }
    // Here the status is the document's own, and so is an item's in a bulk.
    if api != Api::Bulk
        && let Ok(ItemReply { error: error @ Some(_), .. }) = serde_json::from_slice(body)
    {
        return Attempt::Items(vec![ItemReply { status, error }]);
    }
    if status != 200 {
        let fate = if status >= 500 { Fate::Unknown } else { Fate::NotWritten };
        return Attempt::Failed(fate, format!("status {status}"));
    }
    // Like Logstash, believe `errors`. Both servers put it ahead of the items.
    const CLEAN: &[u8] = br#""errors":false"#;
    if body[..body.len().min(80)].windows(CLEAN.len()).any(|window| window == CLEAN) {
        return Attempt::AllStored;
    }
    match serde_json::from_slice::<BulkReply>(body) {
        Ok(reply) if reply.items.len() == actions => {
            Attempt::Items(reply.items.into_iter().map(|item| item.index).collect())
        }
        _ => Attempt::Failed(Fate::Unknown, "unreadable reply".into()),
    }
}
