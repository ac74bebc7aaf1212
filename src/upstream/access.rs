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
/// A page that a crawler or its browser visits can lead it to the sidecar's port.
const SIGNS_OF_A_PAGE: [&str; 3] = ["origin", "referer", "sec-fetch-site"];

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
type Client = hyper_util::client::legacy::Client<Connector, RequestBody>;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Sender {
    #[default]
    Client,
    Proxy,
}

pub(super) struct Access {
    anonymous: Client,
    /// Shows the proxy's certificate, which a cluster may take as a login.
    certified: Option<Client>,
    pub authorization: Option<HeaderValue>,
    pub lends: bool,
}

impl Access {
    pub fn new(keys: &Keys, lends: bool) -> Self {
        Self {
            anonymous: client(keys.anonymous.clone()),
            certified: keys.certified.clone().map(client),
            authorization: keys.authorization.clone(),
            lends,
        }
    }

    /// Adds the proxy's credentials where they are due, and picks the connections to match.
    pub fn prepare(&self, sender: Sender, headers: &mut HeaderMap) -> &Client {
        let is_ours = sender == Sender::Proxy || (self.lends && may_borrow(headers));
        if is_ours && let Some(authorization) = &self.authorization {
            headers.insert(AUTHORIZATION, authorization.clone());
        }
        let certified = self.certified.as_ref();
        certified
            .filter(|_| is_ours || headers.contains_key(AUTHORIZATION))
            .unwrap_or(&self.anonymous)
    }
}

fn may_borrow(headers: &HeaderMap) -> bool {
    !headers.keys().any(|name| is_credential(name) || SIGNS_OF_A_PAGE.contains(&name.as_str()))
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
