//! Remembers which credentials the cluster accepts. Only those may spool, or a stranger would be
//! told of successes, and could have documents delivered later in another's name.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::bulk::{Digest, Reply, Route, is_throttled};
use crate::transport::{Call, MayAbandon, ReplyLimit, Transport};

const MAX_LOGINS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Credentials are tried again when nothing has been heard of them for so long.
const MAX_AGE: Duration = Duration::from_secs(5);
/// A first login is slow, for the password's hash.
const FIRST_TIMEOUT: Duration = Duration::from_secs(3);
/// A cluster that hangs must not hold up a client that it has accepted before.
const RENEWAL_TIMEOUT: Duration = Duration::from_millis(250);
const OFFER_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REPLY_BYTES: usize = 8 * 1024;

#[derive(Clone, Default)]
pub enum Login {
    #[default]
    Unproven,
    Accepted,
    Rejected(Arc<Reply>),
}

#[derive(Default)]
struct Entry {
    /// With when it was last asked for or heard of.
    known: Mutex<(Login, Option<Instant>)>,
    /// Held while the cluster is asked (single flight).
    asking: tokio::sync::Mutex<()>,
    offered: Mutex<Option<Instant>>,
}

pub struct Logins {
    upstream: Arc<Transport>,
    entries: Mutex<LruCache<Digest, Arc<Entry>>>,
    /// Nothing suggests that the cluster turns away a client that sends no credentials.
    seems_open: AtomicBool,
}

impl Entry {
    fn current(&self) -> Option<Login> {
        let (login, since) = &*self.known.lock();
        since.is_some_and(|it| it.elapsed() < MAX_AGE).then(|| login.clone())
    }
}

impl Logins {
    pub fn new(upstream: Arc<Transport>, seems_open: bool) -> Self {
        Self {
            upstream,
            entries: LruCache::sparse(MAX_LOGINS).into(),
            seems_open: seems_open.into(),
        }
    }

    fn entry(&self, credentials: Digest) -> Arc<Entry> {
        self.entries.lock().get_or_insert(credentials, Arc::default).clone()
    }

    /// Takes in what a write has shown.
    pub fn note(&self, route: &Route, login: Login) {
        self.note_openness(&route.headers, &login);
        *self.entry(route.credentials).known.lock() = (login, Some(Instant::now()));
    }

    fn note_openness(&self, headers: &HeaderMap, login: &Login) {
        if !headers.contains_key(AUTHORIZATION) {
            self.seems_open.store(matches!(login, Login::Accepted), Relaxed);
        }
    }

    /// Asks the cluster afresh.
    pub async fn is_rejected_now(&self, route: &Route) -> bool {
        let login = self.ask(&route.headers, &route.endpoint.path_and_query).await;
        login
            .inspect(|it| self.note(route, it.clone()))
            .is_some_and(|it| matches!(it, Login::Rejected(_)))
    }

    /// Whether accepted credentials are due to be offered to their owner's queues. There may be
    /// thousands of those, so this is not done for every write.
    pub fn take_offer(&self, credentials: Digest) -> bool {
        let entry = self.entry(credentials);
        let offered = &mut *entry.offered.lock();
        offered
            .is_none_or(|at| at.elapsed() >= OFFER_INTERVAL)
            .then(|| *offered = Some(Instant::now()))
            .is_some()
    }

    /// `credentials` stand for `headers`, and `url` is that of a bulk.
    pub async fn check(&self, credentials: Digest, headers: &HeaderMap, url: &str) -> Login {
        let entry = self.entry(credentials);
        if let Some(login) = entry.current() {
            return login;
        }
        let _asking = entry.asking.lock().await;
        if let Some(login) = entry.current() {
            return login;
        }
        let before = entry.known.lock().0.clone();
        let limit = if matches!(before, Login::Accepted) { RENEWAL_TIMEOUT } else { FIRST_TIMEOUT };
        let login = match (timeout(limit, Box::pin(self.ask(headers, url))).await, before) {
            (Ok(Some(login)), _) => {
                self.note_openness(headers, &login);
                login
            }
            // It uses the proxy's own login or none, so there is nobody whose name it could take.
            (_, Login::Unproven)
                if !headers.contains_key(AUTHORIZATION) && self.seems_open.load(Relaxed) =>
            {
                Login::Accepted
            }
            (_, before) => before,
        };
        *entry.known.lock() = (login.clone(), Some(Instant::now()));
        login
    }

    /// Sends a bulk with no body. It passes the same gateways as a write, and the cluster complains
    /// of the body only after it has checked the credentials.
    async fn ask(&self, headers: &HeaderMap, url: &str) -> Option<Login> {
        let mut call = Call {
            method: Method::POST,
            path_and_query: url.into(),
            headers: headers.clone(),
            may_abandon: MayAbandon::when(|| true),
            reply_limit: ReplyLimit::Bytes(MAX_REPLY_BYTES),
            ..Call::default()
        };
        call.headers
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static("application/x-ndjson"));
        let reply = self.upstream.fetch(call, 2 * FIRST_TIMEOUT).await.ok()?;
        let is_forbidden =
            reply.status == StatusCode::FORBIDDEN && !is_throttled(reply.status, &reply.body);
        if reply.refuses_credentials() || is_forbidden {
            return Some(Login::Rejected(reply.into()));
        }
        (reply.status == StatusCode::BAD_REQUEST && reply.error().is_some())
            .then_some(Login::Accepted)
    }
}
