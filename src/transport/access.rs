//! The connections to the cluster, and in whose name a call goes over them.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Uri};
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::ResponseFuture;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tower::timeout::Timeout;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};

use super::body::RequestBody;
use super::counted::Counted;
use crate::bulk::is_credential;
use crate::keys::Keys;

/// Also the limit on a reply's head.
const BUFFER_BYTES: usize = 256 * 1024;
/// A reply has a `Warning` header for each deprecation that it meets, and the servers set no limit.
const MAX_HEADERS: usize = 4096;
/// For TCP and TLS together.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than the idle timeout of common gateways. A write on a connection that the other side
/// has just closed has an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(30);

type Connector = BoxCloneSyncService<Uri, Counted<MaybeHttpsStream<TokioIo<TcpStream>>>, BoxError>;
type Client = hyper_util::client::legacy::Client<Connector, RequestBody>;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Sender {
    #[default]
    Client,
    Proxy,
}

pub(super) struct Access {
    /// Shows the cluster no certificate.
    anonymous: Client,
    /// Shows the proxy's, which a cluster may take as a login.
    certified: Option<Client>,
    pub authorization: Option<HeaderValue>,
    terms: Terms,
}

/// What stays when keys are renewed.
#[derive(Clone)]
pub(super) struct Terms {
    pub lends: bool,
    pub always_shows_certificate: bool,
    /// A permit for each connection that may be open.
    pub connections: Arc<Semaphore>,
    /// For each node, so that the idle connections to one leave permits for the others.
    pub max_idle: usize,
}

impl Access {
    pub fn new(keys: &Keys, terms: Terms) -> Self {
        let client = |tls: &ClientConfig| client(tls.clone(), &terms);
        Self {
            anonymous: client(&keys.anonymous),
            certified: keys.certified.as_ref().map(client),
            authorization: keys.authorization.clone(),
            terms,
        }
    }

    pub fn renewed(&self, keys: &Keys) -> Self {
        Self::new(keys, self.terms.clone())
    }

    /// Only the proxy's own calls, and those that it lends its login to, go in its name.
    pub fn send(&self, sender: Sender, mut request: Request<RequestBody>) -> ResponseFuture {
        let headers = request.headers_mut();
        let is_ours =
            sender == Sender::Proxy || (self.terms.lends && !headers.keys().any(is_credential));
        if let Some(authorization) = self.authorization.as_ref().filter(|_| is_ours) {
            headers.insert(AUTHORIZATION, authorization.clone());
        }
        let certified =
            self.certified.as_ref().filter(|_| is_ours || self.terms.always_shows_certificate);
        certified.unwrap_or(&self.anonymous).request(request)
    }
}

fn client(tls: ClientConfig, terms: &Terms) -> Client {
    let connections = terms.connections.clone();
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
            Ok::<_, BoxError>(Counted { stream: connector.oneshot(uri).await?, _permit: permit })
        }
    });
    (hyper_util::client::legacy::Client::builder(TokioExecutor::new()))
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(terms.max_idle)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .http1_max_buf_size(BUFFER_BYTES)
        .http1_max_headers(MAX_HEADERS)
        .http1_preserve_header_case(true)
        .build(Connector::new(Timeout::new(connector, CONNECT_TIMEOUT)))
}
