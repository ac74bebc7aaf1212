//! The bottom of the stack: adds the proxy's credentials where they belong, and sends the call.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tower::timeout::Timeout;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};

use super::body::{Gate, OpenBody};
use super::call::{Call, Outcome, Sender};
use super::counted::Counted;
use super::node::Node;
use super::pings::Connection;
use crate::bulk::{CallError, ReplyBuffer, is_credential};
use crate::config::Settings;
use crate::keys::Keys;
use crate::message::Body;

/// Also the limit on a reply's head.
const BUFFER_BYTES: usize = 256 * 1024;
/// A reply has a `Warning` header for each deprecation that it meets, and the servers set no limit.
const MAX_HEADERS: usize = 4096;
/// For TCP and TLS together.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than the idle timeout of common gateways. A write on a connection that the other side
/// has just closed has an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a `100 Continue` is awaited. Some gateways never send one.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);
const KEEPALIVE: Duration = Duration::from_secs(30);

type Stream = Pin<Counted<MaybeHttpsStream<TokioIo<TcpStream>>>>;
type Connector = BoxCloneSyncService<Uri, Stream, BoxError>;
type Pool = hyper_util::client::legacy::Client<Connector, OpenBody>;

pub struct Client {
    keyed: ArcSwap<Keyed>,
    /// Held while `keyed` is replaced.
    recipe: Mutex<Recipe>,
    /// For [`Connection::Kept`] and [`Connection::New`]. Their connections need no permit, so that
    /// a shortage of permits does not pass for a silent node.
    ping_pools: ArcSwap<[Pool; 2]>,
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
    fn build(&self) -> Arc<Keyed> {
        // For each node, so that the idle connections to one leave permits for the others.
        let max_idle = (self.max_connections / self.nodes / 2).max(1);
        let pool = |tls| pool(tls, self.connections.clone(), max_idle);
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
            keyed: recipe.build().into(),
            recipe: recipe.into(),
            ping_pools: ping_pools(keys).into(),
            lends_credentials: settings.lends_credentials,
            always_shows_certificate: settings.always_shows_certificate,
        }
    }

    pub fn set_keys(&self, keys: &Keys) {
        self.ping_pools.store(ping_pools(keys));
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
        self.keyed.store(recipe.build());
    }

    pub fn has_own_login(&self) -> bool {
        self.keyed.load().authorization.is_some()
    }

    /// `OPTIONS /`, without credentials. A node answers it before authentication, and off no queue.
    pub async fn ping(&self, node: &Node, connection: Connection) -> Result<StatusCode, CallError> {
        let request = request_to(node, Method::OPTIONS, "/")?.map(|()| OpenBody::default());
        let pool = self.ping_pools.load()[usize::from(connection == Connection::New)].clone();
        let (head, body) = exchange(&pool, node, request).await?.into_parts();
        // A connection is kept only once its reply has been read.
        _ = body.read_whole(ReplyBuffer::exact(BUFFER_BYTES)).await;
        Ok(head.status)
    }

    /// The pool opens a connection when none is idle, so no call ever queues behind another. Each
    /// new connection resolves the node's name again.
    pub async fn send(self: Arc<Self>, node: Arc<Node>, mut call: Call) -> Outcome {
        let keyed = self.keyed.load_full();
        let is_ours = call.sender == Sender::Proxy
            || (self.lends_credentials && !call.headers.keys().any(is_credential));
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
        exchange(certified.unwrap_or(&keyed.anonymous), &node, request.map(|()| body)).await
    }
}

fn request_to(node: &Node, method: Method, path_and_query: &str) -> Result<Request<()>, CallError> {
    let mut request = Request::new(());
    let uri = node.url.join(path_and_query);
    *request.uri_mut() = uri.map_err(|error| CallError::NeverSent(node.describe(&error)))?;
    *request.method_mut() = method;
    Ok(request)
}

async fn exchange(pool: &Pool, node: &Node, request: Request<OpenBody>) -> Outcome {
    match pool.request(request).await {
        Ok(response) => Ok(response.map(Body::streamed)),
        Err(error) if error.is_connect() => Err(CallError::NeverSent(node.describe(&error))),
        Err(error) => Err(CallError::MaybeSent(node.describe(&error))),
    }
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

fn ping_pools(keys: &Keys) -> Arc<[Pool; 2]> {
    let tls = keys.certified.as_ref().unwrap_or(&keys.anonymous);
    let unlimited = Arc::new(Semaphore::new(Semaphore::MAX_PERMITS));
    Arc::new([1, 0].map(|max_idle| pool(tls.clone(), unlimited.clone(), max_idle)))
}

fn pool(tls: ClientConfig, connections: Arc<Semaphore>, max_idle: usize) -> Pool {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    let connector = connector.enable_http1().wrap_connector(tcp);
    let connector = service_fn(move |uri| {
        let (connector, connections) = (connector.clone(), connections.clone());
        async move {
            let permit = connections.acquire_owned().await?;
            let stream = connector.oneshot(uri).await?;
            Ok::<_, BoxError>(Pin::new(Counted { stream, _permit: permit }))
        }
    });
    (hyper_util::client::legacy::Client::builder(TokioExecutor::new()))
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(max_idle)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .http1_max_buf_size(BUFFER_BYTES)
        .http1_max_headers(MAX_HEADERS)
        .http1_preserve_header_case(true)
        .build(Connector::new(Timeout::new(connector, CONNECT_TIMEOUT)))
}
