//! The connections to the cluster, and in whose name a call goes over them.

use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, Uri};
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::BoxError;
use tower::timeout::Timeout;
use tower::util::BoxCloneSyncService;

use super::RequestBody;
use crate::bulk::is_credential;
use crate::keys::Keys;

const BUFFER_BYTES: usize = 256 * 1024;
/// For TCP and TLS together.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Shorter than the idle timeout of common gateways. A write on a connection that the other side
/// has just closed has an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(30);

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
type Client = hyper_util::client::legacy::Client<Connector, RequestBody>;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Sender {
    #[default]
    Client,
    Proxy,
}

pub(super) struct Access {
    pub client: Client,
    pub authorization: Option<HeaderValue>,
    pub lends: bool,
}

impl Access {
    pub fn new(keys: &Keys, lends: bool) -> Self {
        let client = client(keys.towards_cluster.clone());
        Self { client, authorization: keys.authorization.clone(), lends }
    }

    /// Adds the proxy's credentials where they are due.
    pub fn add_credentials(&self, sender: Sender, headers: &mut HeaderMap) {
        if let Some(authorization) = &self.authorization
            && (sender == Sender::Proxy || (self.lends && !headers.keys().any(is_credential)))
        {
            headers.insert(AUTHORIZATION, authorization.clone());
        }
    }
}

fn client(tls: ClientConfig) -> Client {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    let connector = connector.enable_http1().wrap_connector(tcp);
    (hyper_util::client::legacy::Client::builder(TokioExecutor::new()))
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .http1_max_buf_size(BUFFER_BYTES)
        .http1_preserve_header_case(true)
        .build(Connector::new(Timeout::new(connector, CONNECT_TIMEOUT)))
}
