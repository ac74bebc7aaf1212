//! The bottom of the stack: adds the proxy's credentials where they belong, and sends the call.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::{HeaderValue, Request, Uri};
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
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
use crate::bulk::{CallError, is_credential};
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
    limits: PoolLimits,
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

struct PoolLimits {
    /// A permit for each connection that may be open.
    connections: Arc<Semaphore>,
    /// For each node, so that the idle connections to one leave permits for the others.
    max_idle: usize,
}

impl Client {
    pub fn new(settings: &Settings, keys: &Keys, max_connections: usize) -> Self {
        let limits = PoolLimits {
            connections: Semaphore::new(max_connections).into(),
            max_idle: (max_connections / settings.nodes.len() / 2).max(1),
        };
        let Settings { lends_credentials, always_shows_certificate, .. } = *settings;
        let keyed = keyed(keys, &limits).into();
        Self { keyed, limits, lends_credentials, always_shows_certificate }
    }

    pub fn set_keys(&self, keys: &Keys) {
        self.keyed.store(keyed(keys, &self.limits));
    }

    pub fn has_own_login(&self) -> bool {
        self.keyed.load().authorization.is_some()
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
        let mut request = Request::new(());
        let uri = node.url.join(&call.path_and_query);
        *request.uri_mut() = uri.map_err(|error| CallError::NeverSent(node.describe(&error)))?;
        *request.method_mut() = call.method;
        *request.headers_mut() = call.headers;
        let gate = expect_continue(&mut request, call.expect_continue);
        let (body, bytes) = call.body.open(gate);
        // With a length, a body that is too large is refused before any of it is written.
        if let Some(bytes) = bytes.filter(|_| !request.headers().contains_key(TRANSFER_ENCODING)) {
            request.headers_mut().entry(CONTENT_LENGTH).or_insert(bytes.into());
        }
        let request = request.map(|()| body);
        match certified.unwrap_or(&keyed.anonymous).request(request).await {
            Ok(response) => Ok(response.map(Body::streamed)),
            Err(error) if error.is_connect() => Err(CallError::NeverSent(node.describe(&error))),
            Err(error) => Err(CallError::MaybeSent(node.describe(&error))),
        }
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

fn keyed(keys: &Keys, limits: &PoolLimits) -> Arc<Keyed> {
    Arc::new(Keyed {
        anonymous: pool(keys.anonymous.clone(), limits),
        certified: keys.certified.clone().map(|tls| pool(tls, limits)),
        authorization: keys.authorization.clone(),
    })
}

fn pool(tls: ClientConfig, limits: &PoolLimits) -> Pool {
    let connections = limits.connections.clone();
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
        .pool_max_idle_per_host(limits.max_idle)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .http1_max_buf_size(BUFFER_BYTES)
        .http1_max_headers(MAX_HEADERS)
        .http1_preserve_header_case(true)
        .build(Connector::new(Timeout::new(connector, CONNECT_TIMEOUT)))
}
