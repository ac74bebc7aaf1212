//! The two ways to the node: direct, and through the engine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bulkweir::bulk::{CallKind, Harmless, Route, Shape, Single, read_actions};
use bulkweir::client::Client;
use bulkweir::config::Settings;
use bulkweir::engine::RequestId;
use bulkweir::request::{Kind, Original, Payload, Response};
use bulkweir_loadtest::message::{Outcome, Reply, Request};
use bulkweir_loadtest::node::{self, Model};

use crate::cluster;
use crate::driver::{Answer, Driver, Mishap};
use crate::told::{Item, Told};

pub type Strike<'a> = &'a dyn Fn(&Request) -> Option<Mishap>;

/// What a shipper gets for a request.
#[derive(Debug)]
pub enum Heard {
    Closed,
    TimedOut,
    Status(u16),
    Items(Vec<Item>),
}

/// Each shipper has one request out at most, so its number stands for that.
pub trait Path {
    fn send(&mut self, now: Instant, shipper: usize, request: Request, strike: Strike);
    fn leave(&mut self, now: Instant, shipper: usize);
    fn advance(&mut self, now: Instant, strike: Strike) -> Vec<(usize, Heard)>;
    fn poll_timeout(&self) -> Option<Instant>;
    fn node(&self) -> &Model;
}

impl Heard {
    fn of(reply: &Reply) -> Self {
        if reply.status >= 300 {
            return Self::Status(reply.status);
        }
        let mut json = reply.json();
        if json.get("items").is_none() {
            json["status"] = reply.status.into();
            json = serde_json::json!({"items": [{"create": json}]});
        }
        let Told::Items { items, .. } = Told::items(&json) else { unreachable!("these are items") };
        Self::Items(items)
    }

    /// As the server words an answer.
    fn of_answer(answer: &Answer) -> Self {
        let payload = &answer.finished.payload;
        match answer.response.clone() {
            _ if answer.response.closes_connection(payload) => Self::Closed,
            Response::Items { summary, items, .. } => {
                match Self::of(&Reply::new(200, Shape::default().render(&summary, &items))) {
                    Self::Items(items)
                        if payload.original().is_some() && items[0].error.is_some() =>
                    {
                        Self::Status(items[0].status)
                    }
                    heard => heard,
                }
            }
            Response::Relayed(reply) => {
                Self::of(&Reply::new(reply.status.as_u16(), reply.body.clone()))
            }
            Response::Refused(_) => Self::Status(payload.client.profile.refusal.as_u16()),
            Response::Unknown(_) => Self::Status(500),
        }
    }
}

pub struct Direct {
    node: Model,
    out: BTreeMap<usize, node::RequestId>,
    unconnected: Vec<usize>,
}

impl Direct {
    pub fn new(node: Model) -> Self {
        Self { node, out: BTreeMap::new(), unconnected: Vec::new() }
    }
}

impl Path for Direct {
    fn send(&mut self, now: Instant, shipper: usize, request: Request, strike: Strike) {
        match strike(&request) {
            Some(Mishap::NeverSent) => return self.unconnected.push(shipper),
            Some(Mishap::AtNode(fault)) => self.node.push_fault(fault),
            None => {}
        }
        self.out.insert(shipper, self.node.handle_request(now, request));
    }

    fn leave(&mut self, _: Instant, shipper: usize) {
        self.out.remove(&shipper);
    }

    fn advance(&mut self, now: Instant, _: Strike) -> Vec<(usize, Heard)> {
        self.node.handle_timeout(now);
        let mut heard: Vec<_> = self.unconnected.drain(..).map(|it| (it, Heard::Closed)).collect();
        while let Some((id, outcome)) = self.node.poll_reply() {
            if let Some((shipper, _)) = self.out.extract_if(.., |_, out| *out == id).next() {
                heard.push(match outcome {
                    Outcome::Reply(reply) => (shipper, Heard::of(&reply)),
                    Outcome::CutOff(_) | Outcome::Close => (shipper, Heard::Closed),
                });
            }
        }
        heard
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.node.poll_timeout()
    }

    fn node(&self) -> &Model {
        &self.node
    }
}

/// A proxy with default settings.
pub struct Proxied {
    settings: Settings,
    driver: Driver<usize>,
    out: BTreeMap<usize, RequestId>,
}

impl Proxied {
    pub fn new(now: Instant, node: Model, seed: u64) -> Self {
        let settings = Settings::from_layer(Default::default()).unwrap();
        let driver = Driver::new(now, &settings.limits, seed, node, settings.attempt_timeout);
        Self { settings, driver, out: BTreeMap::new() }
    }

    /// Does what the server does before it calls the engine.
    fn payload(&self, shipper: usize, request: &Request) -> Payload {
        let (uri, headers) = (request.target.parse().unwrap(), &request.headers);
        let profile = self.settings.rules.profile(request.header("user-agent").unwrap());
        let client = Arc::new(Client::new(&shipper.to_string(), profile));
        let (harmless, mut body) = (Harmless::default(), request.body.to_vec());
        let (route, kind) =
            match (Single::read(&request.method, &uri), CallKind::read(&request.method, &uri)) {
                (Some(single), _) => {
                    let original = Original {
                        method: request.method.clone(),
                        path_and_query: request.target.as_str().into(),
                        source_start: single.put_as_bulk(headers, &mut body).unwrap(),
                        added_routing: Default::default(),
                    };
                    (
                        Route::for_single(
                            single.op,
                            single.endpoint().unwrap().0,
                            headers,
                            &harmless,
                        ),
                        Kind::Single(original),
                    )
                }
                (None, CallKind::Bulk(endpoint, _)) => {
                    (Route::new(endpoint, headers, &harmless), Kind::Bulk)
                }
                _ => {
                    let (mut head, ()) = http::Request::post(uri).body(()).unwrap().into_parts();
                    head.headers = headers.clone();
                    let route = Route::passthrough(&head, Default::default());
                    return Payload::new(
                        client,
                        route.into(),
                        Kind::PassthroughBulk,
                        body.into(),
                        Default::default(),
                    );
                }
            };
        let route = route.unwrap();
        let actions = read_actions(&body, route.endpoint.default_index.as_deref()).unwrap();
        let mut payload = Payload::new(client, route.into(), kind, body.into(), actions);
        if payload.actions.has_unnamed {
            let targets = payload.actions.targets.iter();
            payload.id_policies = targets.map(|target| cluster::id_policy(&target.name)).collect();
        }
        payload
    }
}

impl Path for Proxied {
    fn send(&mut self, now: Instant, shipper: usize, request: Request, _: Strike) {
        let payload = self.payload(shipper, &request);
        self.out.insert(shipper, self.driver.write(now, payload, shipper));
    }

    fn leave(&mut self, now: Instant, shipper: usize) {
        assert!(self.driver.cancel(now, self.out[&shipper]));
    }

    fn advance(&mut self, now: Instant, strike: Strike) -> Vec<(usize, Heard)> {
        self.driver.advance(now, strike);
        let mut heard = Vec::new();
        while let Some((shipper, answer)) = self.driver.poll_answer() {
            self.driver.deliver(now, &answer, true);
            heard.push((shipper, Heard::of_answer(&answer)));
        }
        heard
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.driver.poll_timeout()
    }

    fn node(&self) -> &Model {
        &self.driver.node
    }
}
