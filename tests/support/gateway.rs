//! A relay before a real or simulated node, for faults that have to hit one particular call, and
//! for clients that talk only to Elasticsearch.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::message::{Outcome, Reply, Request};
use bulkweir_loadtest::server::Server;
use http::HeaderValue;
use http::header::{ACCEPT, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};

type Compress = fn(&[u8]) -> Vec<u8>;

pub struct Gateway {
    server: Server,
    relay: Arc<Relay>,
}

struct Relay {
    node: Endpoint,
    prefix: &'static str,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    drops_next_reply: bool,
    holds_replies: bool,
    fails: Option<fn(&str) -> bool>,
    poses_as_elasticsearch: bool,
    root_status: Option<u16>,
    encoding: Option<(&'static str, Compress)>,
    max_body_bytes: Option<usize>,
    targets: Vec<String>,
    bulk_replies: Vec<Reply>,
}

impl Gateway {
    pub fn start(node_url: &str) -> Self {
        Self::under("", node_url)
    }

    /// Serves the node below `prefix`, and nothing elsewhere.
    pub fn under(prefix: &'static str, node_url: &str) -> Self {
        let node = Endpoint::new(node_url).unwrap();
        let relay = Arc::new(Relay { node, prefix, state: Mutex::default() });
        let shared = relay.clone();
        let handler = move |request| shared.clone().exchange(request);
        Self { server: Server::start(([127, 0, 0, 1], 0).into(), handler).unwrap(), relay }
    }

    /// Gives OpenSearch the product header and the vendor media types that Elastic's clients need.
    pub fn posing_as_elasticsearch(node_url: &str) -> Self {
        let gateway = Self::start(node_url);
        gateway.relay.state.lock().unwrap().poses_as_elasticsearch = true;
        gateway
    }

    pub fn url(&self) -> String {
        format!("http://{}{}", self.server.address, self.relay.prefix)
    }

    /// The next bulk is written, and then its connection closes.
    pub fn drop_next_reply(&self) {
        self.relay.state.lock().unwrap().drops_next_reply = true;
    }

    /// While set, the node's replies to bulks are kept back.
    pub fn hold_replies(&self, holds: bool) {
        self.relay.state.lock().unwrap().holds_replies = holds;
    }

    /// The calls whose path and query `fails` accepts get 503.
    pub fn fail_calls(&self, fails: Option<fn(&str) -> bool>) {
        self.relay.state.lock().unwrap().fails = fails;
    }

    /// From now on, `GET /` gets `status`.
    pub fn hide_cluster(&self, status: u16) {
        self.relay.state.lock().unwrap().root_status = Some(status);
    }

    /// From now on, every reply is compressed, whether or not that was asked for.
    pub fn compress_replies(&self, encoding: &'static str, compress: Compress) {
        self.relay.state.lock().unwrap().encoding = Some((encoding, compress));
    }

    /// From now on, a longer body gets 413. It counts as it is sent, compressed or not.
    pub fn limit_bodies(&self, bytes: usize) {
        self.relay.state.lock().unwrap().max_body_bytes = Some(bytes);
    }

    /// The path and query of every call, as it arrived.
    pub fn targets(&self) -> Vec<String> {
        self.relay.state.lock().unwrap().targets.clone()
    }

    /// What the node answered to each bulk, dropped replies included.
    pub fn bulk_replies(&self) -> Vec<Reply> {
        self.relay.state.lock().unwrap().bulk_replies.clone()
    }
}

impl Relay {
    async fn exchange(self: Arc<Self>, mut request: Request) -> Outcome {
        self.state.lock().unwrap().targets.push(request.target.clone());
        let Some(target) = request.target.strip_prefix(self.prefix) else {
            return Outcome::Reply(Reply::new(404, ""));
        };
        request.target = target.to_owned();
        if self.state.lock().unwrap().fails.is_some_and(|fails| fails(&request.target)) {
            return Outcome::Reply(Reply::new(503, ""));
        }
        if request.target == "/"
            && let Some(status) = self.state.lock().unwrap().root_status
        {
            return Outcome::Reply(Reply::new(status, ""));
        }
        if self.state.lock().unwrap().max_body_bytes.is_some_and(|max| request.body.len() > max) {
            return Outcome::Reply(Reply::new(413, ""));
        }
        let poses = self.state.lock().unwrap().poses_as_elasticsearch;
        let accepted = if poses { make_media_types_plain(&mut request) } else { None };
        let Ok(mut reply) = self.node.send(&request).await else { return Outcome::Close };
        if poses {
            reply.headers.insert("x-elastic-product", HeaderValue::from_static("Elasticsearch"));
            if let Some(vendor_type) = accepted {
                reply.headers.insert(CONTENT_TYPE, vendor_type);
            }
        }
        if request.is_bulk() {
            self.state.lock().unwrap().bulk_replies.push(reply.clone());
            while self.state.lock().unwrap().holds_replies {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
        let mut state = self.state.lock().unwrap();
        if request.is_bulk() && std::mem::take(&mut state.drops_next_reply) {
            return Outcome::Close;
        }
        if let Some((encoding, compress)) = state.encoding
            && !reply.headers.contains_key(CONTENT_ENCODING)
        {
            reply.body = compress(&reply.body).into();
            reply.headers.insert(CONTENT_ENCODING, HeaderValue::from_static(encoding));
            reply.headers.remove(CONTENT_LENGTH);
        }
        Outcome::Reply(reply)
    }
}

/// Returns the vendor type that the request accepted, which Elasticsearch would answer in.
fn make_media_types_plain(request: &mut Request) -> Option<HeaderValue> {
    let mut replace = |name| {
        let value = request.headers.get_mut(name)?;
        let rest = value.to_str().ok()?.strip_prefix("application/vnd.elasticsearch+")?;
        let plain = format!("application/{}", rest.split(';').next()?).parse().ok()?;
        Some(std::mem::replace(value, plain))
    };
    replace(CONTENT_TYPE);
    replace(ACCEPT)
}
