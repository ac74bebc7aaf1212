//! What stands between the proxy and the nodes: forward proxies, and gateways that route by name.

use http::HeaderValue;
use rustls::pki_types::ServerName;

use super::error::ConfigError;
use super::forward_proxy::ForwardProxies;
use super::layer::Layer;
use super::node_url::NodeUrl;
use super::values::TlsName;

#[derive(Clone, Debug)]
pub struct Gateways {
    pub proxies: ForwardProxies,
    /// The `Host` header, if not that of each node's URL.
    pub host: Option<HeaderValue>,
    /// The name that TLS asks for and verifies, if not that of each node's URL.
    pub tls_name: Option<ServerName<'static>>,
}

impl Gateways {
    pub(super) fn from_layer(layer: &Layer) -> Result<Self, ConfigError> {
        let host = layer.upstream_host.as_ref().map(|host| &host.0);
        let tls_name = layer.upstream_tls_name.clone();
        Ok(Self {
            proxies: ForwardProxies::new(layer.upstream_proxy.as_ref(), &layer.variables)?,
            host: host.and_then(|host| host.as_str().parse().ok()),
            tls_name: tls_name.or_else(|| host?.host().parse::<TlsName>().ok()).map(|name| name.0),
        })
    }

    /// The `Host` of calls to `node`.
    pub fn host_of<'a>(&'a self, node: &'a NodeUrl) -> &'a str {
        self.host.as_ref().and_then(|host| host.to_str().ok()).unwrap_or_else(|| node.host_header())
    }

    /// The address of the forward proxy that leads to `node`, without its credentials.
    pub fn proxy_to(&self, node: &NodeUrl) -> Option<String> {
        Some(self.proxies.to(&node.join("/").ok()?)?.uri().authority()?.to_string())
    }
}
