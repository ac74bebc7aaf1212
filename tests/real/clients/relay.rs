//! Two relays that give a client the same fault with a proxy and without:
//!
//! ```text
//! client -> front -> [proxy ->] back -> cluster
//! ```
//!
//! The front counts the client's attempts, and the back injects the fault. A fault's length is
//! counted in attempts, so nothing depends on the speed of the machine.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::message::{Outcome, Reply, Request};
use bulkweir_loadtest::server::Server;
use http::HeaderValue;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use serde_json::{Value, json};

use crate::support::{self, Proxy, Serve, ndjson};

/// Added to the `User-Agent` of an attempt whose hold is to run out. Only the hold changes, so the
/// rest comes from the client's built-in profile.
const SHORT_HOLD_MARK: &str = "short-hold";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The whole request gets this status, and nothing is written.
    Refused(u16),
    /// Documents with an odd `n` get an item 429, and the rest are written.
    ItemsRejected,
    ClosedUnwritten,
    ClosedWritten,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    /// Strikes the first bulk that reaches the cluster.
    OneBulk,
    /// Until the client sends again, so it outlasts one hold.
    OneAttempt,
    Forever,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub fault: Fault,
    pub length: Length,
    /// Whether the proxy may assign ids, and so repeat a write that is in doubt.
    pub is_protected: bool,
}

pub struct Route {
    front: Server,
    _proxy: Option<Proxy>,
    _back: Server,
    state: Arc<State>,
}

struct State {
    case: Case,
    attempts: AtomicUsize,
    strikes: AtomicUsize,
    /// How often the client has sent each document, by its `n`.
    sends: Mutex<BTreeMap<u64, usize>>,
}

impl Route {
    pub fn direct(upstream: &str, case: Case) -> Self {
        let (back, state) = start_back(upstream, case);
        let front = start_front(&format!("http://{}", back.address), state.clone());
        Self { front, _proxy: None, _back: back, state }
    }

    pub async fn proxied(upstream: &str, index: &str, case: Case) -> Self {
        let (back, state) = start_back(upstream, case);
        let ids = if case.is_protected { "auto" } else { "never" };
        let rules = format!(
            "profile = [{{ user_agent = '* {SHORT_HOLD_MARK}', hold = '500ms' }}]
            index = [{{ pattern = '*', ids = '{ids}' }}]"
        );
        let serve = Serve::upstream(&format!("http://{}", back.address));
        let proxy = serve.config(&rules).start().await;
        // A malformed document starts the look-ups, so that a short hold need not cover them.
        let primer = support::Request::bulk(format!("/{index}/_bulk"), "{\"index\":{}}\n{\n");
        primer.send(proxy.addr).await.assert_items(&[400]);
        let front = start_front(&proxy.url(), state.clone());
        Self { front, _proxy: Some(proxy), _back: back, state }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.front.address)
    }

    /// The most times that the client sent any one document.
    pub fn sends(&self) -> usize {
        self.state.sends.lock().unwrap().values().copied().max().unwrap_or(0)
    }

    /// The bulks that met the fault.
    pub fn strikes(&self) -> usize {
        self.state.strikes.load(SeqCst)
    }
}

impl State {
    /// Whether the fault lasts for the whole of the client's current attempt.
    fn outlasts_attempt(&self) -> bool {
        let attempts = self.attempts.load(SeqCst);
        match self.case.length {
            Length::OneBulk => false,
            Length::OneAttempt => attempts == 1,
            Length::Forever => attempts >= 1,
        }
    }

    fn takes_strike(&self) -> bool {
        let is_first = self.attempts.load(SeqCst) > 0 && self.strikes.load(SeqCst) == 0;
        let strikes = is_first || self.outlasts_attempt();
        self.strikes.fetch_add(strikes.into(), SeqCst);
        strikes
    }
}

fn serve<F>(
    next: &str,
    handler: impl Fn(Arc<Endpoint>, Request) -> F + Clone + Send + Sync + 'static,
) -> Server
where
    F: Future<Output = Outcome> + Send + 'static,
{
    let next = Arc::new(Endpoint::new(next).unwrap());
    Server::start(([127, 0, 0, 1], 0).into(), move |request| handler(next.clone(), request))
        .unwrap()
}

async fn forward(next: Arc<Endpoint>, request: Request) -> Outcome {
    next.send(&request).await.map_or(Outcome::Close, Outcome::Reply)
}

fn start_front(next: &str, state: Arc<State>) -> Server {
    serve(next, move |next, mut request| {
        state.attempts.fetch_add(1, SeqCst);
        for pair in lines(&request).chunks(2) {
            *state.sends.lock().unwrap().entry(number(pair)).or_default() += 1;
        }
        if state.outlasts_attempt() {
            let agent = format!("{} {SHORT_HOLD_MARK}", request.header("user-agent").unwrap());
            request.headers.insert("user-agent", agent.parse().unwrap());
        }
        // Without a name of its own, a client is known by its `User-Agent`.
        forward(next, request.with_header("x-bulkweir-client", "driver"))
    })
}

fn start_back(upstream: &str, case: Case) -> (Server, Arc<State>) {
    let state =
        Arc::new(State { case, attempts: 0.into(), strikes: 0.into(), sends: Mutex::default() });
    let shared = state.clone();
    let server = serve(upstream, move |cluster, request| {
        let fault = (request.is_bulk() && shared.takes_strike()).then_some(shared.case.fault);
        async move {
            match fault {
                None => forward(cluster, request).await,
                Some(Fault::Refused(status)) => {
                    answer(status, &json!({"error": error(status), "status": status}))
                }
                Some(Fault::ItemsRejected) => reject_items(&cluster, request).await,
                Some(Fault::ClosedUnwritten) => Outcome::Close,
                Some(Fault::ClosedWritten) => {
                    forward(cluster, request).await;
                    Outcome::Close
                }
            }
        }
    });
    (server, state)
}

fn error(status: u16) -> Value {
    let kind = match status {
        429 => "es_rejected_execution_exception",
        _ => "master_not_discovered_exception",
    };
    json!({"type": kind, "reason": "injected"})
}

fn answer(status: u16, body: &Value) -> Outcome {
    let mut reply = Reply::new(status, body.to_string());
    reply.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply.headers.insert("x-elastic-product", HeaderValue::from_static("Elasticsearch"));
    Outcome::Reply(reply)
}

fn lines(bulk: &Request) -> Vec<Value> {
    let body = bulk.inflated(1 << 20).unwrap();
    serde_json::Deserializer::from_slice(&body).into_iter().map(Result::unwrap).collect()
}

/// The `n` of an action and its source.
fn number(pair: &[Value]) -> u64 {
    pair[1]["n"].as_u64().unwrap()
}

async fn reject_items(cluster: &Endpoint, mut request: Request) -> Outcome {
    let lines = lines(&request);
    let is_taken = |pair: &&[Value]| number(pair).is_multiple_of(2);

    request.body = ndjson(lines.chunks(2).filter(is_taken).flatten().cloned()).into();
    for name in [ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH] {
        request.headers.remove(name);
    }
    let mut written = match request.body.is_empty() {
        true => Vec::new(),
        false => cluster.send(&request).await.unwrap().json()["items"].as_array().unwrap().clone(),
    };
    let default_index = request.path().split('/').nth(1).unwrap();
    let item = |pair: &[Value]| {
        if is_taken(&pair) {
            return written.remove(0);
        }
        let (op, action) = pair[0].as_object().unwrap().iter().next().unwrap();
        let index = action["_index"].as_str().unwrap_or(default_index);
        json!({op: {"_index": index, "_id": action["_id"], "status": 429, "error": error(429)}})
    };
    let items: Vec<_> = lines.chunks(2).map(item).collect();
    answer(200, &json!({"errors": true, "took": 1, "items": items}))
}
