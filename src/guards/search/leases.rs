//! Leases: empty search results that are reused for identical searches, for a limited time.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{AGE, DATE, SET_COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::searched::State;
use crate::bulk::Digest;
use crate::config::LeaseRule;
use crate::message::Body;
use crate::metadata::{Api, Refusals, monitor};
use crate::offload::run_heavy;
use crate::targets::{RecentWrites, Scope};
use crate::transport::{RETRY_FORBIDDEN, Transport};

const MAX_LEASES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_SCOPES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const SCOPE_LIFETIME: Duration = Duration::from_secs(30);
/// A scope that is out of date gives no lease, but is not read again sooner than this.
const SCOPE_COOLDOWN: Duration = Duration::from_secs(3);
const SCOPE_TIMEOUT: Duration = Duration::from_secs(1);
/// Putting a name into a scope takes about as long as scanning this many bytes.
const WORK_PER_NAME: usize = 2048;
const LEASE: HeaderName = HeaderName::from_static("x-bulkweir-lease");

pub struct Leases {
    table: Mutex<LruCache<Digest, Lease>>,
    /// By credentials and the names that are searched.
    scopes: Mutex<LruCache<Digest, Arc<Scope>>>,
    writes: Arc<Mutex<RecentWrites>>,
    refusals: Refusals,
    pub(super) transport: Arc<Transport>,
}

enum Lease {
    /// A search is under way, and identical ones wait for it (single flight). Closed when it ends.
    Asking(watch::Receiver<()>),
    Held(Box<Held>),
    /// The last answer could not be reused, so waiting for the next would only add delay.
    Open,
}

struct Held {
    asked: Instant,
    /// The indices in which a write ends the lease. `None` if no write does.
    scope: Option<Arc<Scope>>,
    answer: Response<Bytes>,
}

/// One search under a lease rule.
pub(super) struct Request<'a> {
    pub identity: Digest,
    pub rule: LeaseRule,
    pub indices: &'a str,
    pub credentials: Digest,
    pub credential_headers: HeaderMap,
}

/// The search that goes to the cluster. Dropping it wakes the identical ones that wait.
pub(super) struct Leader {
    asked: Instant,
    _done: Option<watch::Sender<()>>,
}

impl Leases {
    pub fn new(writes: Arc<Mutex<RecentWrites>>, transport: Arc<Transport>) -> Self {
        let (table, scopes) = (LruCache::new(MAX_LEASES).into(), LruCache::new(MAX_SCOPES).into());
        Self { table, scopes, writes, refusals: Refusals::new(RETRY_FORBIDDEN), transport }
    }

    /// An answer to reuse, or else the caller's turn to ask.
    pub(super) async fn consult(&self, request: &Request<'_>) -> Result<Response<Body>, Leader> {
        let mut has_waited = false;
        loop {
            let mut asking = {
                let (mut table, asked) = (self.table.lock(), Instant::now());
                match table.get(&request.identity) {
                    Some(Lease::Held(held))
                        if asked < held.asked + request.rule.time && self.is_current(held) =>
                    {
                        return Ok(reuse(held));
                    }
                    Some(Lease::Open) => return Err(Leader { asked, _done: None }),
                    _ if has_waited => return Err(Leader { asked, _done: None }),
                    Some(Lease::Asking(asking)) if asking.has_changed().is_ok() => asking.clone(),
                    _ => {
                        let (done, asking) = watch::channel(());
                        table.put(request.identity, Lease::Asking(asking));
                        return Err(Leader { asked, _done: Some(done) });
                    }
                }
            };
            _ = timeout(request.rule.time, asking.changed()).await;
            has_waited = true;
        }
    }

    /// Stores the result of the leader's search. `empty` is the reply, if it is complete and holds nothing.
    pub(super) async fn conclude(
        &self,
        request: &Request<'_>,
        leader: Leader,
        empty: Option<&Response<Body>>,
    ) {
        let mut lease = Lease::Open;
        if let Some(answer) = empty.and_then(copy) {
            let scope =
                if request.rule.ends_on_write { Some(self.scope(request).await) } else { None };
            let held = Held { asked: leader.asked, scope, answer };
            if self.is_current(&held) {
                lease = Lease::Held(held.into());
            }
        }
        self.table.lock().put(request.identity, lease);
    }

    fn is_current(&self, held: &Held) -> bool {
        held.scope.as_ref().is_none_or(|scope| self.writes.lock().are_all_seen(scope, held.asked))
    }

    async fn scope(&self, request: &Request<'_>) -> Arc<Scope> {
        let Request { indices, credentials, credential_headers, .. } = request;
        let key = Digest::of([&credentials.to_bytes()[..], indices.as_bytes()]);
        let known = self.scopes.lock().get(&key).cloned();
        let now = Instant::now();
        if let Some(scope) = known
            && now < scope.asked + SCOPE_LIFETIME
            && (now < scope.asked + SCOPE_COOLDOWN || !self.writes.lock().may_have_outgrown(&scope))
        {
            return scope;
        }
        let api = Api::new(&self.transport, Some(credential_headers));
        let read = |api| monitor::refresh_state::<State>(api, indices);
        let state = timeout(SCOPE_TIMEOUT, self.refusals.call(api, read)).await;
        let (state, searched) = (state.ok().and_then(Result::ok), indices.to_string());
        let work = state.as_ref().and_then(State::names).map_or(0, <[_]>::len) * WORK_PER_NAME;
        let build = move || {
            let refresh = state.as_ref().map(State::refresh_interval).unwrap_or_default();
            Scope::new(now, &searched, state.as_ref().and_then(State::names), refresh)
        };
        let scope = Arc::new(run_heavy(work, build).await);
        self.scopes.lock().put(key, scope.clone());
        scope
    }
}

/// A deep copy. The reply is a slice of a connection's read buffer, and would keep all of it alive.
fn copy(reply: &Response<Body>) -> Option<Response<Bytes>> {
    let mut answer = Response::new(reply.body().pieces().concat().into());
    for (name, value) in reply.headers().iter().filter(|it| ![SET_COOKIE, DATE].contains(it.0)) {
        answer.headers_mut().append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?);
    }
    Some(answer)
}

fn reuse(held: &Held) -> Response<Body> {
    let mut reply = held.answer.clone().map(Body::from);
    reply.headers_mut().insert(LEASE, HeaderValue::from_static("reused"));
    reply.headers_mut().insert(AGE, held.asked.elapsed().as_secs().into());
    reply
}
