//! Shippers: how they group actions into requests, and what they do about an answer.

use std::sync::Arc;
use std::time::Duration;

use bulkweir::bulk::{CallKind, Digest, Harmless, Route, read_actions};
use bulkweir::client::ItemErrors::{Drops, Reports, Retries, Retries429};
use bulkweir::client::{Cap, Client, Profile, Share};
use bulkweir::request::{Kind, Payload};
use bulkweir_loadtest::node::Role;
use fastrand::Rng;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Parts;

use crate::actions::{Action, Flaw, Habits};
use crate::cluster::{self, ALIAS, APPEND_ONLY, EXPOSED, PLAIN, REFUSING, STEERED};
use crate::seeds::{one_in, pick};
use crate::told::Told;

const FLAWS: [Flaw; 6] = [
    Flaw::Unmappable,
    Flaw::Oversized,
    Flaw::Forbidden,
    Flaw::Poison,
    Flaw::Unrouted,
    Flaw::Malformed,
];

pub struct Shipper {
    pub client: Arc<Client>,
    pub head: Parts,
    pub has_valid_credentials: bool,
    /// Sends again whatever failed for a passing reason or got no answer, as Logstash does.
    pub retries: bool,
    pub timeout: Duration,
    pub workers: usize,
    /// The mean time between an answer and the next request.
    pub pause: Duration,
    /// The cap on its actions per second, if one applies.
    pub rate: Option<u32>,
    weight: u32,
    /// `None` if the proxy does not understand its URL.
    route: Option<Arc<Route>>,
    habits: Habits,
    max_actions: usize,
    /// Shared by its workers, so that what failed together does not come back together.
    backlog: Vec<Action>,
    last_unnamed: Option<Action>,
}

/// What the clients of one run have in common, so that they meet in lanes and on documents.
pub struct Fashion {
    targets: Vec<&'static str>,
    own_id_share: f64,
    documents: u8,
    pub has_pipelines: bool,
    /// They share credentials and a URL, are patient, and mostly send what is safe to repeat. So
    /// their batches mix targets, and are split when they hang.
    pub is_uniform: bool,
}

impl Fashion {
    pub fn new(rng: &mut Rng) -> Self {
        let all = [PLAIN, PLAIN, PLAIN, ALIAS, ALIAS, STEERED, EXPOSED, APPEND_ONLY, REFUSING];
        let is_uniform = one_in(rng, 4);
        Self {
            is_uniform,
            targets: match is_uniform {
                true => vec![PLAIN, ALIAS, STEERED, STEERED, EXPOSED],
                false => (0..rng.usize(1..=4)).map(|_| pick(rng, &all)).collect(),
            },
            own_id_share: pick(rng, &[0.0, 0.5, 0.5, 1.0]),
            documents: pick(rng, &[1, 3, 8, 40]),
            has_pipelines: one_in(rng, 4),
        }
    }
}

impl Shipper {
    pub fn new(rng: &mut Rng, name: &str, fashion: &Fashion) -> Self {
        let habits = Habits {
            targets: (0..pick(rng, &[1, 3])).map(|_| pick(rng, &fashion.targets)).collect(),
            own_id_share: if one_in(rng, 4) { rng.f64() } else { fashion.own_id_share },
            documents: fashion.documents,
            only_overwrites: one_in(rng, 3) != fashion.is_uniform,
            flaws: (0..pick(rng, &[0, 0, 1, 2])).map(|_| pick(rng, &FLAWS)).collect(),
            meets_pipelines: fashion.has_pipelines && !one_in(rng, 4),
        };
        let url = match rng.u8(..24) {
            _ if fashion.is_uniform => "/_bulk".into(),
            0 => "/_bulk?refresh=wait_for".into(),
            1 => "/_bulk?timeout=1s".into(),
            2 => "/_bulk?_source=true".into(),
            3 => "/_bulk?format=json".into(),
            4..7 => format!("/{}/_bulk", habits.targets[0]),
            _ => "/_bulk".to_owned(),
        };
        let has_valid_credentials = !one_in(rng, 30);
        let authorization = match has_valid_credentials {
            true if fashion.is_uniform => Role::Admin.authorization(),
            true => {
                pick(rng, &[Role::Admin, Role::Admin, Role::Admin, Role::Logstash]).authorization()
            }
            false => "Basic d3Jvbmc6d3Jvbmc=".into(),
        };
        let request = http::Request::post(url).header(CONTENT_TYPE, "application/x-ndjson");
        let (head, ()) =
            request.header(AUTHORIZATION, authorization).body(()).unwrap().into_parts();
        let route = match CallKind::read(&head.method, &head.uri) {
            CallKind::Bulk(endpoint, _) => {
                Route::new(endpoint, &head.headers, &Harmless::default())
            }
            _ => None,
        };
        let hold = Duration::from_millis(pick(rng, &[100, 400, 1500, 25_000]));
        let item_errors = pick(rng, &[Retries, Retries, Retries, Retries429, Reports, Drops]);
        let splits_batches = item_errors == Retries && one_in(rng, 3);
        let profile = Profile { hold, item_errors, splits_batches, ..Profile::default() };
        Self {
            client: Arc::new(Client::new(name, profile)),
            head,
            has_valid_credentials,
            retries: !one_in(rng, 3),
            timeout: Duration::from_millis(pick(
                rng,
                &[300, 1000, 3000, 60_000][usize::from(fashion.is_uniform) * 2..],
            )),
            workers: rng.usize(1..=3),
            pause: Duration::from_millis(pick(
                rng,
                if fashion.is_uniform { &[2, 2, 2, 300] } else { &[2, 30, 200] },
            )),
            rate: one_in(rng, 10).then(|| pick(rng, &[500, 25])),
            weight: pick(rng, &[1, 1, 5]),
            route: route.map(Arc::new),
            habits,
            max_actions: pick(rng, &[1, 3, 6, 14]),
            backlog: Vec::new(),
            last_unnamed: None,
        }
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Some of the backlog, then new actions if `has_news`. `serial` numbers events and tags.
    pub fn compose(&mut self, rng: &mut Rng, has_news: bool, serial: &mut u32) -> Vec<Action> {
        let size = rng.usize(1..=self.max_actions);
        let resent = if one_in(rng, 2) { size } else { self.max_actions }.min(self.backlog.len());
        let mut actions: Vec<_> = self.backlog.drain(..resent).collect();
        for action in actions.iter_mut().filter(|action| action.id.is_some()) {
            *serial += 1;
            action.tag = *serial;
        }
        while has_news && actions.len() < size {
            *serial += 1;
            let action = match self.last_unnamed.filter(|_| one_in(rng, 10)) {
                Some(twin) => Action { event: *serial, ..twin },
                None => self.habits.invent(rng, *serial),
            };
            self.last_unnamed = Some(action).filter(|it| it.id.is_none());
            actions.push(action);
        }
        actions
    }

    /// Does what the server does before it calls the engine.
    pub fn payload(&self, actions: &[Action], is_looked_up: bool) -> Payload {
        let default_index = self.route.as_ref().and_then(|it| it.endpoint.default_index.as_deref());
        let cap = self.rate.map(|rate| Cap {
            rule: Digest::of([&rate.to_le_bytes()[..]]),
            rate,
            documents: actions.len() as u32,
        });
        let mut body = String::new();
        actions.iter().for_each(|action| action.write(default_index, &mut body));
        let (route, kind, actions) =
            match (&self.route, read_actions(body.as_bytes(), default_index)) {
                (Some(route), Ok(actions)) => (route.clone(), Kind::Bulk, actions),
                _ => (
                    Arc::new(Route::passthrough(&self.head, Default::default())),
                    Kind::PassthroughBulk,
                    Default::default(),
                ),
            };
        let mut payload = Payload::new(self.client.clone(), route, kind, body.into(), actions);
        payload.share = Share { weight: self.weight, cap };
        if is_looked_up && payload.actions.has_unnamed && !payload.is_unbatched() {
            let targets = payload.actions.targets.iter();
            payload.id_policies = targets.map(|target| cluster::id_policy(&target.name)).collect();
        }
        payload
    }

    /// `told` is `None` if the client gave up waiting.
    pub fn take_note(&mut self, actions: &[Action], told: Option<&Told>) {
        let is_worth_retrying = |(position, action): &(usize, &Action)| {
            // No client could tell this 500 or 429 from a passing one, and the run has to end.
            let is_hopeless =
                matches!(action.flaw, Some(Flaw::Unrouted | Flaw::Oversized | Flaw::PipelineFails));
            told.is_none_or(|told| !is_hopeless && matches!(told.status(*position), 429 | 500..))
        };
        if self.retries {
            let retried = actions.iter().enumerate().filter(is_worth_retrying);
            self.backlog.extend(retried.map(|(_, action)| *action));
        }
    }
}
