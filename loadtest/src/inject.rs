//! A relay in front of any node that spoils a seeded share of the bulks passing through.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::Error;
use crate::client::{Connection, Endpoint};
use crate::message::{Outcome, Reply, Request};
use crate::node::failure::{Failure, quoted};
use crate::node::shape::Shape;
use crate::node::{Action, Flavour, parse};
use crate::server::{MAX_BODY, Server};

const MAX_IDLE_CONNECTIONS: usize = 512;
/// Rejections are worded as Elasticsearch words them, whatever the node is.
const WORDING: Flavour = Flavour::Elasticsearch;

/// Shares of all bulks, from 0 to 1. A bulk suffers one fault at most, so they add up to 1 at most.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Written, then the connection closes with no reply.
    pub drop_reply: f64,
    /// Refused whole with 429 and not written.
    pub reject: f64,
    /// About half of the items, and at least one, get 429 and are not written.
    pub reject_items: f64,
    /// Written, and answered `delay_by` late.
    pub delay: f64,
    pub delay_by: Duration,
    /// Written, then half of the reply is sent.
    pub cut_off: f64,
    /// Written, then answered 504.
    pub gateway_timeout: f64,
}

/// Bulks seen, and how many drew each fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Injected {
    pub bulks: u64,
    pub drop_reply: u64,
    pub reject: u64,
    pub reject_items: u64,
    pub delay: u64,
    pub cut_off: u64,
    pub gateway_timeout: u64,
}

#[derive(Clone, Copy)]
enum Draw {
    DropReply,
    Reject,
    RejectItems { seed: u64 },
    Delay(Duration),
    CutOff,
    GatewayTimeout,
}

/// Needs a tokio runtime, and stops when dropped. While the node is down it closes connections.
pub struct Injector {
    relay: Arc<Relay>,
    server: Server,
}

struct Relay {
    upstream: Endpoint,
    idle: Mutex<Vec<Connection>>,
    dice: Mutex<Dice>,
}

struct Dice {
    faults: Faults,
    rng: fastrand::Rng,
    injected: Injected,
}

impl Injector {
    /// Listens on a free loopback port.
    pub fn start(upstream: Endpoint, faults: Faults, seed: u64) -> Result<Self, Error> {
        Self::bind(([127, 0, 0, 1], 0).into(), upstream, faults, seed)
    }

    pub fn bind(
        address: SocketAddr,
        upstream: Endpoint,
        faults: Faults,
        seed: u64,
    ) -> Result<Self, Error> {
        let dice = Dice {
            faults: faults.checked()?,
            rng: fastrand::Rng::with_seed(seed),
            injected: Injected::default(),
        };
        let relay = Arc::new(Relay { upstream, idle: Mutex::default(), dice: Mutex::new(dice) });
        let shared = relay.clone();
        let server = Server::start(address, move |request| {
            // A task of its own, so that a write goes through even if its client leaves.
            let exchange = tokio::spawn(shared.clone().exchange(request));
            async { exchange.await.ok().and_then(Result::ok).unwrap_or(Outcome::Close) }
        })?;
        Ok(Self { relay, server })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.server.address)
    }

    pub fn set_faults(&self, faults: Faults) -> Result<(), Error> {
        self.relay.dice.lock().faults = faults.checked()?;
        Ok(())
    }

    pub fn injected(&self) -> Injected {
        self.relay.dice.lock().injected
    }
}

impl Faults {
    fn checked(self) -> Result<Self, Error> {
        let shares = [
            self.drop_reply,
            self.reject,
            self.reject_items,
            self.delay,
            self.cut_off,
            self.gateway_timeout,
        ];
        if shares.iter().all(|share| *share >= 0.0) && shares.iter().sum::<f64>() <= 1.0 + 1e-9 {
            return Ok(self);
        }
        Err(Error::Setting("fault shares must be from 0 to 1 and add up to 1 at most".into()))
    }
}

impl Dice {
    fn roll(&mut self) -> Option<Draw> {
        let Self { faults, rng, injected } = self;
        injected.bulks += 1;
        let mut roll = rng.f64();
        for (share, count, draw) in [
            (faults.drop_reply, &mut injected.drop_reply, Draw::DropReply),
            (faults.reject, &mut injected.reject, Draw::Reject),
            (
                faults.reject_items,
                &mut injected.reject_items,
                Draw::RejectItems { seed: rng.u64(..) },
            ),
            (faults.delay, &mut injected.delay, Draw::Delay(faults.delay_by)),
            (faults.cut_off, &mut injected.cut_off, Draw::CutOff),
            (faults.gateway_timeout, &mut injected.gateway_timeout, Draw::GatewayTimeout),
        ] {
            if roll < share {
                *count += 1;
                return Some(draw);
            }
            roll -= share;
        }
        None
    }
}

#[derive(Deserialize)]
struct BulkReply<'a> {
    #[serde(default)]
    took: u64,
    #[serde(borrow)]
    items: Vec<&'a RawValue>,
}

impl Relay {
    async fn exchange(self: Arc<Self>, request: Request) -> Result<Outcome, Error> {
        let draw = if request.is_bulk() { self.dice.lock().roll() } else { None };
        let reply = match draw {
            Some(Draw::Reject) => rejection().reply(),
            Some(Draw::RejectItems { seed }) => self.reject_items(&request, seed).await?,
            _ => self.forward(&request).await?,
        };
        if let Some(Draw::Delay(delay)) = draw {
            tokio::time::sleep(delay).await;
        }
        Ok(match draw {
            Some(Draw::DropReply) => Outcome::Close,
            Some(Draw::CutOff) => Outcome::CutOff(reply),
            Some(Draw::GatewayTimeout) => Outcome::Reply(Reply::gateway_timeout()),
            _ => Outcome::Reply(reply),
        })
    }

    /// Never repeats a request, which would add duplicates of the injector's own making.
    async fn forward(&self, request: &Request) -> Result<Reply, Error> {
        let idle = self.idle.lock().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => self.upstream.connect().await?,
        };
        let reply = connection.send(&self.upstream, request).await;
        let mut idle = self.idle.lock();
        if reply.is_err() {
            // The node has probably restarted, and then the others are dead too.
            idle.clear();
        } else if connection.is_reusable() && idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
        reply
    }

    /// Forwards some actions only, and puts rejections in the others' places in the reply.
    async fn reject_items(&self, request: &Request, seed: u64) -> Result<Reply, Error> {
        let body = request.inflated(MAX_BODY)?;
        let Ok(actions) = parse::bulk(request, &body, WORDING) else {
            return self.forward(request).await;
        };
        let mut rng = fastrand::Rng::with_seed(seed);
        let certain = rng.usize(..actions.len());
        let kept: Vec<bool> = (0..actions.len()).map(|at| at != certain && rng.bool()).collect();
        let lines = actions
            .iter()
            .zip(&kept)
            .filter(|(_, kept)| **kept)
            .map(|(action, _)| &body[action.span.clone()]);
        let rest = plain(request, lines.collect::<Vec<_>>().concat());
        let reply = if rest.body.is_empty() {
            Reply::new(200, r#"{"items":[]}"#)
        } else {
            self.forward(&rest).await?
        };
        let Ok(BulkReply { took, items }) = serde_json::from_slice(&reply.body) else {
            return Ok(reply);
        };
        let mut answered = items.iter().map(|item| item.get().to_owned());
        let item = |(action, kept): (&Action, bool)| {
            if kept { answered.next() } else { Some(rejected_item(action)) }
        };
        let items: Vec<String> = actions.iter().zip(kept).filter_map(item).collect();
        let body =
            format!(r#"{{"took":{took},"errors":true,"items":[{}]}}"#, items.join(",")).into();
        Ok(Shape::of(request, WORDING).apply_to_body(Reply { body, ..reply }))
    }
}

/// The request with another body, and without what would make its reply hard to splice.
fn plain(request: &Request, body: Vec<u8>) -> Request {
    let shapes_reply =
        |pair: &&str| matches!(pair.split('=').next(), Some("filter_path" | "pretty"));
    let query: Vec<_> = request.query().split('&').filter(|pair| !shapes_reply(pair)).collect();
    let target = format!("{}?{}", request.path(), query.join("&")).trim_end_matches('?').to_owned();
    let mut plain = Request { target, body: body.into(), ..request.clone() };
    plain.headers.remove(CONTENT_ENCODING);
    plain.headers.remove(ACCEPT_ENCODING);
    plain
}

fn rejection() -> Failure {
    Failure::queue_full(WORDING, 10_000)
}

fn rejected_item(action: &Action) -> String {
    let [index, id] = [action.index.as_deref(), action.id.as_deref()]
        .map(|text| text.map_or("null".into(), quoted));
    let (op, error) = (action.op.name(), rejection().object());
    format!(r#"{{"{op}":{{"_index":{index},"_id":{id},"status":429,"error":{error}}}}}"#)
}
