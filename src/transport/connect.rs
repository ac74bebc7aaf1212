//! Opens a connection to a node: direct or through a forward proxy, and with TLS if it is HTTPS.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use http::uri::Scheme;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tower::timeout::Timeout;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};

use super::stream::{SmallReads, Stream};
use crate::config::Gateways;

/// For TCP, a tunnel and TLS together.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(30);

pub type Connector = BoxCloneSyncService<Uri, TokioIo<Stream>, BoxError>;

/// Each connection holds a permit of `connections`.
pub fn connector(gateways: &Gateways, tls: ClientConfig, connections: Arc<Semaphore>) -> Connector {
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = gateways.tls_name.clone() {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let proxies = gateways.proxies.clone();
    let tcp = service_fn(move |node: Uri| dial(proxies.to(&node), node));
    let (https, gateways) = (https.enable_http1().wrap_connector(tcp), gateways.clone());
    let connector = service_fn(move |node: Uri| {
        let (https, connections) = (https.clone(), connections.clone());
        let is_proxied = reading_proxy(&gateways, &node).is_some();
        async move {
            let _permit = connections.acquire_owned().await?;
            let (io, small_reads) =
                (TokioIo::new(https.oneshot(node).await?), SmallReads::default());
            Ok::<_, BoxError>(TokioIo::new(Stream { io, is_proxied, small_reads, _permit }))
        }
    });
    Connector::new(Timeout::new(connector, CONNECT_TIMEOUT))
}

/// The forward proxy that reads each call to `node`. One that carries a tunnel reads none.
pub fn reading_proxy(gateways: &Gateways, node: &Uri) -> Option<Intercept> {
    gateways.proxies.to(node).filter(|_| node.scheme() == Some(&Scheme::HTTP))
}

async fn dial(proxy: Option<Intercept>, node: Uri) -> Result<TokioIo<TcpStream>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let Some(proxy) = proxy else { return Ok(tcp.oneshot(node).await?) };
    if node.scheme() == Some(&Scheme::HTTP) {
        return Ok(tcp.oneshot(proxy.uri().clone()).await?);
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(login) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    Ok(tunnel.oneshot(node).await?)
}
