//! Turns serial numbers into requests, ahead of time wherever they repeat.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Method;

use super::documents::Documents;
use super::{Destination, Load, Zipf};
use crate::Error;
use crate::client::Endpoint;
use crate::message::Request;
use crate::shipper::{self, Api, Behaviour};

/// Enough variety that the node cannot compress or cache its way to a flattering figure.
const DISTINCT_DOCUMENTS: u64 = 32_768;
/// Large documents repeat sooner.
const DISTINCT_BYTES: u64 = 32 << 20;
/// Above this, requests are encoded as they are sent.
const READY_BYTES: u64 = 512 << 20;
/// An action line, roughly.
const ACTION_BYTES: u64 = 80;

pub(super) struct Requests {
    load: Load,
    endpoint: Endpoint,
    behaviour: Behaviour,
    destination: Destination,
    /// For each index, an action line up to where an id would go.
    actions: Vec<String>,
    /// Set if each document picks its index.
    zipf: Option<Zipf>,
    /// Keeps the ids of a scenario's loads apart.
    id_prefix: String,
    /// With its `?`, or empty.
    query: String,
    documents: Documents,
    /// Whole encoded requests. Empty with own ids, which make every request different.
    ready: Vec<Vec<u8>>,
}

impl Requests {
    pub fn new(
        load: &Load,
        number: usize,
        endpoint: &Endpoint,
        destination: &Destination,
    ) -> Result<Self, Error> {
        if load.credentials > 0 && endpoint.has_header("authorization") {
            return Err(Error::Setting(
                "`credentials` makes up API keys, so it needs a cluster without security".into(),
            ));
        }
        let mut headers = load.headers.iter().filter(|(name, _)| !endpoint.has_header(name));
        let endpoint = headers.try_fold(endpoint.clone(), |endpoint, (name, value)| {
            endpoint.with_header(name, value)
        })?;
        let op = match (load.upsert, destination.are_streams) {
            (true, _) => "update",
            (false, true) => "create",
            (false, false) => "index",
        };
        let action = |index: &String| {
            format!(r#"{{"{op}":{{"_index":{}"#, serde_json::Value::from(index.as_str()))
        };
        let query = load.filter_path.as_ref().map(|filter| {
            format!(
                "?filter_path={}",
                form_urlencoded::byte_serialize(filter.as_bytes()).collect::<String>()
            )
        });
        let mut requests = Self {
            load: load.clone(),
            endpoint,
            behaviour: load.behaviour(),
            destination: destination.clone(),
            actions: destination.indices.iter().map(action).collect(),
            zipf: load.mixed.then(|| Zipf::new(destination.indices.len())),
            id_prefix: format!("doc{number}-"),
            query: query.unwrap_or_default(),
            documents: documents(load),
            ready: Vec::new(),
        };
        let all: Vec<_> = (0..load.per_request() as usize).collect();
        requests.ready =
            (0..requests.worth_preparing()).map(|request| requests.encode(request, &all)).collect();
        Ok(requests)
    }

    /// How many requests it takes to use every document, index and credential.
    fn worth_preparing(&self) -> u64 {
        let load = &self.load;
        let batch = load.per_request();
        let turns = self.actions.len().max(load.credentials) as u64;
        let cycle = self.documents.len().div_ceil(batch).next_multiple_of(turns);
        let requests = cycle.min(load.count.map_or(u64::MAX, |count| count / batch));
        let bytes = requests.saturating_mul(batch * (load.mean_size() + ACTION_BYTES));
        if load.has_ids() || bytes > READY_BYTES { 0 } else { requests }
    }

    /// Request number `request`, with only the documents at `positions` in it.
    pub fn wire(&self, request: u64, positions: &[usize]) -> Cow<'_, [u8]> {
        let slot = request.checked_rem(self.ready.len() as u64);
        match slot {
            Some(slot) if positions.len() as u64 == self.load.per_request() => {
                Cow::Borrowed(&self.ready[slot as usize])
            }
            _ => self.encode(slot.unwrap_or(request), positions).into(),
        }
    }

    fn encode(&self, number: u64, positions: &[usize]) -> Vec<u8> {
        let Self { load, query, .. } = self;
        let first = number * load.per_request();
        let turn = (number % self.actions.len() as u64) as usize;
        let index = &self.destination.indices[turn];
        let mut body = Vec::new();
        let (method, path) = match load.api {
            Api::Search => {
                body.extend_from_slice(load.search.as_bytes());
                (Method::POST, format!("/{index}/_search{query}"))
            }
            Api::Document => {
                self.append_source(first, &mut body);
                let (method, api) = match (load.upsert, self.destination.are_streams) {
                    (true, _) => (Method::POST, "_update"),
                    (false, true) => (Method::PUT, "_create"),
                    (false, false) => (Method::PUT, "_doc"),
                };
                match self.key(first) {
                    Some(key) => (method, format!("/{index}/{api}/{}{key}{query}", self.id_prefix)),
                    None => (Method::POST, format!("/{index}/_doc{query}")),
                }
            }
            Api::Bulk => {
                body.reserve(positions.len() * (load.mean_size() + 2 * ACTION_BYTES) as usize);
                for &position in positions {
                    self.append_action(turn, first + position as u64, &mut body);
                }
                (Method::POST, format!("/_bulk{query}"))
            }
        };
        let mut request = Request::new(method, path, body);
        if let Some(user) = number.checked_rem(load.credentials as u64) {
            let key = BASE64_STANDARD.encode(format!("loadtest-{user}:made-up"));
            request = request.with_header("authorization", &format!("ApiKey {key}"));
        }
        shipper::encode(&self.endpoint, self.behaviour, request)
    }

    fn key(&self, serial: u64) -> Option<u64> {
        self.load.has_ids().then(|| serial % self.load.keys.unwrap_or(u64::MAX))
    }

    fn append_action(&self, turn: usize, serial: u64, body: &mut Vec<u8>) {
        let turn =
            self.zipf.as_ref().map_or(turn, |it| it.draw(self.key(serial).unwrap_or(serial)));
        body.extend_from_slice(self.actions[turn].as_bytes());
        if let Some(key) = self.key(serial) {
            body.extend_from_slice(br#","_id":""#);
            body.extend_from_slice(self.id_prefix.as_bytes());
            body.extend_from_slice(itoa::Buffer::new().format(key).as_bytes());
            body.push(b'"');
        }
        body.extend_from_slice(b"}}\n");
        self.append_source(serial, body);
        body.push(b'\n');
    }

    fn append_source(&self, serial: u64, body: &mut Vec<u8>) {
        let source = self.documents.source(serial);
        if self.load.upsert {
            body.extend_from_slice(br#"{"doc_as_upsert":true,"doc":"#);
            body.extend_from_slice(source);
            body.push(b'}');
        } else {
            body.extend_from_slice(source);
        }
    }
}

fn documents(load: &Load) -> Documents {
    let distinct = DISTINCT_DOCUMENTS.min(DISTINCT_BYTES.div_ceil(load.mean_size()));
    let count = distinct.min(load.count.unwrap_or(u64::MAX)) as usize;
    match (&load.corpus, load.document_size) {
        _ if load.api == Api::Search => Documents::logs(1),
        (Some(corpus), _) => corpus.documents.clone(),
        (None, Some(size)) => Documents::of_size(count, size.as_u64() as usize),
        (None, None) => Documents::logs(count),
    }
}
