//! Where the cluster's nodes are: those that are named, and those that may be discovered.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use wildmatch::WildMatch;

use super::node_url::NodeUrl;

#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    /// Never empty.
    pub nodes: Vec<NodeUrl>,
    pub discover: Vec<Hosts>,
}

impl Upstream {
    pub fn has_https(&self) -> bool {
        self.nodes.iter().any(NodeUrl::is_https)
    }

    /// The URL of a node that publishes `IP:PORT` or `NAME/IP:PORT`, if `discover` allows it. A
    /// network never allows a name, which could resolve to anything.
    pub fn url_for(&self, published: &str) -> Option<NodeUrl> {
        let (name, address) = published.split_once('/').unwrap_or(("", published));
        let address: SocketAddr = address.parse().ok()?;
        let host = if self.discover.iter().any(|hosts| hosts.has_name(name)) {
            format!("{name}:{}", address.port())
        } else if self.discover.iter().any(|hosts| hosts.has_address(address.ip())) {
            address.to_string()
        } else {
            return None;
        };
        NodeUrl::parse(&format!("{}://{host}", if self.has_https() { "https" } else { "http" }))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Hosts {
    /// With the length of its prefix, in bits.
    Network(IpAddr, u32),
    /// In lower case. `*` stands for any text.
    Names(String),
}

impl Hosts {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (host, prefix) = text.split_once('/').map_or((text, None), |it| (it.0, Some(it.1)));
        if let Ok(address) = host.parse() {
            let width = bits(address).1;
            let prefix = prefix.map_or(Some(width), |prefix| prefix.parse().ok())?;
            return (prefix <= width).then_some(Self::Network(address, prefix));
        }
        // `10.0.*` is meant as a network, and would allow `10.0.example.com`.
        let has_letter = text.contains(|it: char| it.is_ascii_alphabetic());
        (has_letter && is_name(&text.replace('*', ""))).then(|| Self::Names(text.to_lowercase()))
    }

    fn has_name(&self, name: &str) -> bool {
        matches!(self, Self::Names(pattern)
            if is_name(name) && WildMatch::new(pattern).matches(&name.to_lowercase()))
    }

    fn has_address(&self, address: IpAddr) -> bool {
        let &Self::Network(network, prefix) = self else { return false };
        let ((network, width), (address, its_width)) = (bits(network), bits(address));
        width == its_width && (network ^ address).unbounded_shr(width - prefix) == 0
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Network(address, prefix) => write!(out, "{address}/{prefix}"),
            Self::Names(pattern) => out.write_str(pattern),
        }
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it))
}

/// An address as a number, and its width.
fn bits(address: IpAddr) -> (u128, u32) {
    match address {
        IpAddr::V4(address) => (address.to_bits().into(), 32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    }
}
