//! The address of one node of the cluster.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use http::Uri;
use http::uri::{Authority, Scheme};

use super::error::ConfigError;

#[derive(Clone, Debug, PartialEq)]
pub struct NodeUrl {
    scheme: Scheme,
    authority: Authority,
    /// Empty, or a path without its last slash.
    prefix: String,
}

impl NodeUrl {
    pub(super) fn parse_all(texts: &[String]) -> Result<Vec<Self>, ConfigError> {
        let invalid = |cause: String| ConfigError::Value { name: "upstream", cause };
        // Checked before any text is quoted: a comma in a password splits its URL in two.
        if texts.iter().any(|text| text.contains('@')) {
            let cause = "expected a URL without credentials: each client's own are forwarded, and the proxy's go into `username`";
            return Err(invalid(cause.into()));
        }
        let no_url = |text| format!("expected a URL such as https://node:9200, not {text:?}");
        texts.iter().map(|text| Self::parse(text).ok_or_else(|| invalid(no_url(text)))).collect()
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.trim().parse().ok()?;
        let scheme = uri.scheme().filter(|it| [Scheme::HTTP, Scheme::HTTPS].contains(it))?.clone();
        let authority = uri.authority()?.clone();
        let has_bad_port = authority.as_str() != authority.host() && authority.port_u16().is_none();
        let is_plain = uri.query().is_none() && !has_bad_port && !authority.host().is_empty();
        let prefix = uri.path().trim_end_matches('/').into();
        is_plain.then_some(Self { scheme, authority, prefix })
    }

    pub(super) fn has_prefix(&self) -> bool {
        !self.prefix.is_empty()
    }

    pub(super) fn host(&self) -> &str {
        self.authority.host()
    }

    /// Leaves out a default port, as hyper does.
    pub(super) fn host_header(&self) -> &str {
        let default_port = if self.is_https() { 443 } else { 80 };
        match self.authority.port_u16() == Some(default_port) {
            true => self.authority.host(),
            false => self.authority.as_str(),
        }
    }

    pub fn is_https(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    /// Whether calls to it would plainly come back to a listener on `address`.
    pub(super) fn is_at(&self, address: SocketAddr) -> bool {
        let host = match self.authority.host().trim_matches(['[', ']']) {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            host => host.parse::<IpAddr>().ok(),
        };
        let is_served = |host: IpAddr| {
            host == address.ip() || (address.ip().is_unspecified() && host.is_loopback())
        };
        self.authority.port_u16() == Some(address.port()) && host.is_some_and(is_served)
    }

    pub fn join(&self, path_and_query: &str) -> Result<Uri, http::Error> {
        (Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone()))
            .path_and_query([&self.prefix, path_and_query].concat())
            .build()
    }
}

impl fmt::Display for NodeUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}://{}{}", self.scheme, self.authority, self.prefix)
    }
}
