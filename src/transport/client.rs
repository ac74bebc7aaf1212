//! The bottom of the stack: adds the proxy's credentials where they belong, and sends the call.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use http::header::{
    AUTHORIZATION, CONTENT_LENGTH, EXPECT, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING,
};
use http::{HeaderValue, Method, Request, StatusCode};
use hyper_util::client::legacy::connect::capture_connection;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::body::{Gate, OpenBody};
use super::call::{Call, Outcome, Sender};
use super::connect::{Connector, connector, reading_proxy};
use super::node::Node;
use super::pings::Connection;
use super::stream::SmallReads;
use crate::bulk::{CallError, ReplyBuffer, is_credential};
use crate::config::{Gateways, Settings};
use crate::keys::Keys;
use crate::message::Body;

/// Also the limit on a reply's head.
const BUFFER_BYTES: usize = 256 * 1024;
/// A reply has a `Warning` header for each deprecation that it meets, and the servers set no limit.
const MAX_HEADERS: usize = 4096;
/// Shorter than the idle timeout of common gateways. A write on a connection that the other side
/// has just closed has an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a `100 Continue` is awaited. Some gateways never send one.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

type Pool = hyper_util::client::legacy::Client<Connector, OpenBody>;

pub struct Client {
    keyed: ArcSwap<Keyed>,
    /// Held while `keyed` is replaced.
    recipe: Mutex<Recipe>,
    /// For [`Connection::Kept`] and [`Connection::New`]. Their connections need no permit, so that
    /// a shortage of permits does not pass for a silent node.
    ping_pools: ArcSwap<[Pool; 2]>,
    pub gateways: Gateways,
    /// Whether a layer above signs the calls that are ours.
    signs: bool,
    lends_credentials: bool,
    always_shows_certificate: bool,
}

/// What is replaced when the keys change.
struct Keyed {
    /// Shows the cluster no certificate.
    anonymous: Pool,
    /// Shows the proxy's, which a cluster may take as a login.
    certified: Option<Pool>,
    authorization: Option<HeaderValue>,
}

/// What a [`Keyed`] is made from.
struct Recipe {
    keys: Keys,
    /// A permit for each connection that may be open.
    connections: Arc<Semaphore>,
    max_connections: usize,
    nodes: usize,
}

impl Recipe {
    fn build(&self, gateways: &Gateways) -> Arc<Keyed> {
        // For each node, so that the idle connections to one leave permits for the others.
        let max_idle = (self.max_connections / self.nodes / 2).max(1);
        let pool = |tls| pool(connector(gateways, tls, self.connections.clone()), max_idle);
        Arc::new(Keyed {
            anonymous: pool(self.keys.anonymous.clone()),
            certified: self.keys.certified.clone().map(pool),
            authorization: self.keys.authorization.clone(),
        })
    }
}

impl Client {
    pub fn new(settings: &Settings, keys: &Keys, max_connections: usize) -> Self {
        let connections = Semaphore::new(max_connections).into();
        let recipe = Recipe { keys: keys.clone(), connections, max_connections, nodes: 1 };
        Self {
            keyed: recipe.build(&settings.gateways).into(),
            recipe: recipe.into(),
            ping_pools: ping_pools(&settings.gateways, keys).into(),
            gateways: settings.gateways.clone(),
            signs: settings.keys.signing.is_some(),
            lends_credentials: settings.lends_credentials,
            always_shows_certificate: settings.always_shows_certificate,
        }
    }

    pub fn set_keys(&self, keys: &Keys) {
        self.ping_pools.store(ping_pools(&self.gateways, keys));
        self.rebuild(|recipe| recipe.keys = keys.clone());
    }

    pub fn set_node_count(&self, nodes: usize) {
        if self.recipe.lock().nodes != nodes {
            self.rebuild(|recipe| recipe.nodes = nodes);
        }
    }

    /// Calls that are under way finish on their connections, which are then closed too.
    pub fn close_idle(&self) {
        self.rebuild(|_| {});
    }

    fn rebuild(&self, change: impl FnOnce(&mut Recipe)) {
        let mut recipe = self.recipe.lock();
        change(&mut recipe);
        self.keyed.store(recipe.build(&self.gateways));
    }

    pub fn has_own_login(&self) -> bool {
        self.signs || self.keyed.load().authorization.is_some()
    }

    /// Whether the call is made in the proxy's name: its own, or one that is lent its credentials.
    pub fn is_ours(&self, call: &Call) -> bool {
        call.sender == Sender::Proxy
            || (self.lends_credentials && !call.headers.keys().any(is_credential))
    }

    /// `OPTIONS /`, without credentials. A node answers it before authentication, and off no queue.
    pub async fn ping(&self, node: &Node, connection: Connection) -> Result<StatusCode, CallError> {
        let request = request_to(node, Method::OPTIONS, "/")?.map(|()| OpenBody::default());
        let pool = self.ping_pools.load()[usize::from(connection == Connection::New)].clone();
        let (head, body) = self.exchange(&pool, node, request).await?.into_parts();
        // A connection is kept only once its reply has been read.
        _ = body.read_whole(ReplyBuffer::exact(BUFFER_BYTES)).await;
        Ok(head.status)
    }

    /// The pool opens a connection when none is idle, so no call ever queues behind another. Each
    /// new connection resolves the node's name again.
    pub async fn send(self: Arc<Self>, node: Arc<Node>, mut call: Call) -> Outcome {
        let keyed = self.keyed.load_full();
        let is_ours = self.is_ours(&call);
        if let Some(authorization) = keyed.authorization.as_ref().filter(|_| is_ours) {
            call.headers.insert(AUTHORIZATION, authorization.clone());
        }
        let certified =
            keyed.certified.as_ref().filter(|_| is_ours || self.always_shows_certificate);
        let mut request = request_to(&node, call.method, &call.path_and_query)?;
        *request.headers_mut() = call.headers;
        let gate = expect_continue(&mut request, call.expect_continue);
        let (body, bytes) = call.body.open(gate);
        // With a length, a body that is too large is refused before any of it is written.
        if let Some(bytes) = bytes.filter(|_| !request.headers().contains_key(TRANSFER_ENCODING)) {
            request.headers_mut().entry(CONTENT_LENGTH).or_insert(bytes.into());
        }
        let pool = certified.unwrap_or(&keyed.anonymous);
        let mut response = self.exchange(pool, &node, request.map(|()| body)).await?;
        if let Some(small_reads) = response.extensions_mut().remove::<SmallReads>() {
            // The pieces of a streamed reply wait for its client, outside the memory budget.
            small_reads.set(call.timeout.is_none());
        }
        Ok(response)
    }

    async fn exchange(&self, pool: &Pool, node: &Node, mut request: Request<OpenBody>) -> Outcome {
        let proxy = reading_proxy(&self.gateways, request.uri());
        if let Some(login) = proxy.as_ref().and_then(|proxy| proxy.basic_auth()) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, login.clone());
        }
        if let Some(host) = &self.gateways.host {
            // A signed call keeps the `Host` that it was signed for.
            request.headers_mut().entry(HOST).or_insert_with(|| host.clone());
        }
        let never_sent = |cause| match self.gateways.proxy_to(&node.url) {
            Some(proxy) => {
                CallError::NeverSent(format!("{cause}, through the forward proxy {proxy}"))
            }
            None => CallError::NeverSent(cause),
        };
        let connection = capture_connection(&mut request);
        let result = pool.request(request).await;
        // After a head that it cannot read, such as one over its limit, a node answers 400, keeps
        // the connection open, and discards all that follows. That would be another client's call.
        if result.as_ref().is_ok_and(|response| response.status() == StatusCode::BAD_REQUEST)
            && let Some(connection) = &*connection.connection_metadata()
        {
            connection.poison();
        }
        match result {
            Ok(response)
                if proxy.is_some()
                    && response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED =>
            {
                Err(never_sent(format!("{}: proxy authorization required", node.url)))
            }
            Ok(response) => Ok(response.map(Body::streamed)),
            Err(error) if error.is_connect() => Err(never_sent(node.describe(&error))),
            Err(error) => Err(CallError::MaybeSent(node.describe(&error))),
        }
    }
}

fn request_to(node: &Node, method: Method, path_and_query: &str) -> Result<Request<()>, CallError> {
    let mut request = Request::new(());
    let uri = node.url.join(path_and_query);
    *request.uri_mut() = uri.map_err(|error| CallError::NeverSent(node.describe(&error)))?;
    *request.method_mut() = method;
    Ok(request)
}

/// With `ended`, makes the request ask for `100 Continue`, and returns the wait for it.
fn expect_continue(request: &mut Request<()>, ended: Option<CancellationToken>) -> Gate {
    let Some(ended) = ended else { return Box::pin(async { Ok(()) }) };
    let go_ahead = CancellationToken::new();
    let signal = go_ahead.clone().cancelled_owned();
    request.headers_mut().insert(EXPECT, HeaderValue::from_static("100-continue"));
    hyper::ext::on_informational(request, move |_| go_ahead.cancel());
    let wait = ended.run_until_cancelled_owned(async { timeout(CONTINUE_TIMEOUT, signal).await });
    Box::pin(async { wait.await.map(drop).ok_or("answered before it was sent".into()) })
}

fn ping_pools(gateways: &Gateways, keys: &Keys) -> Arc<[Pool; 2]> {
    let tls = keys.certified.as_ref().unwrap_or(&keys.anonymous);
    let unlimited = Arc::new(Semaphore::new(Semaphore::MAX_PERMITS));
    let connector = connector(gateways, tls.clone(), unlimited);
    Arc::new([1, 0].map(|max_idle| pool(connector.clone(), max_idle)))
}

fn pool(connector: Connector, max_idle: usize) -> Pool {
    (hyper_util::client::legacy::Client::builder(TokioExecutor::new()))
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(max_idle)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .http1_max_buf_size(BUFFER_BYTES)
        .http1_max_headers(MAX_HEADERS)
        .http1_preserve_header_case(true)
        .build(connector)
}
