//! Typed settings: defaults, under the file, under the environment, under the flags.

mod index_rules;
mod keys;
mod layer;
mod limits;
mod node_url;
mod rules;
mod show;
mod values;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::uri::Authority;
use tracing::level_filters::LevelFilter;

pub use self::index_rules::{ByQueryRule, Ids, LeaseRule};
pub use self::keys::{Certificate, KeyFile, KeySources, Login, Secret};
pub use self::layer::Layer;
pub use self::limits::Limits;
pub use self::node_url::NodeUrl;
pub use self::rules::Rules;
use crate::bulk::is_credential;

const MIB: usize = 1024 * 1024;
/// The limiter leaves batches at least this large. Only a rejection takes them lower.
const SMALLEST_USEFUL_BATCH: usize = 128 * 1024;
/// The ids that are remembered for re-sends get this part of the memory budget.
const RESEND_DIVISOR: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot use the settings file {path}: {cause}")]
    File { path: PathBuf, cause: String },
    #[error("cannot use the variable {name}: {cause}")]
    Variable { name: String, cause: String },
    #[error("cannot use the setting `{name}`: {cause}")]
    Value { name: &'static str, cause: String },
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub nodes: Vec<NodeUrl>,
    pub advertise: Option<Authority>,
    pub upstream_gzip: bool,
    pub keys: KeySources,
    pub lends_credentials: bool,
    pub always_shows_certificate: bool,
    /// The part of the memory budget that is for requests and replies.
    pub request_memory: usize,
    pub limits: Limits,
    pub attempt_timeout: Duration,
    pub poll_interval: Option<Duration>,
    pub max_connections: usize,
    pub max_head_bytes: usize,
    pub threads: usize,
    pub log: LevelFilter,
    pub rules: Arc<Rules>,
}

impl Settings {
    pub fn load(
        flags: Layer,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let upper = flags.over(Layer::from_variables(variables)?);
        let file = upper.config.as_deref().map(Layer::from_file).transpose()?;
        Self::from_layer(upper.over(file.unwrap_or_default()))
    }

    pub fn from_layer(layer: Layer) -> Result<Self, ConfigError> {
        let memory = layer.memory.map_or(256 * MIB, |size| size.0);
        require(memory >= 16 * MIB, "memory", "at least 16MiB")?;
        let limits = limits(&layer, memory / RESEND_DIVISOR)?;
        let attempt_timeout = layer.attempt_timeout.map_or(Duration::from_secs(120), |span| span.0);
        require(!attempt_timeout.is_zero(), "attempt_timeout", "more than 0s")?;
        require(
            !layer.harmless_header.iter().flatten().any(|name| is_credential(&name.0)),
            "harmless_header",
            "no header that holds credentials",
        )?;
        let max_head_bytes = layer.max_header_size.map_or(128 * 1024, |size| size.0);
        require(
            (8192..=16 * MIB).contains(&max_head_bytes),
            "max_header_size",
            "from 8KiB to 16MiB",
        )?;
        let poll_interval = layer.poll_interval.map_or(Duration::from_secs(10), |span| span.0);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let listen = layer.listen.map_or(loopback(9201), |address| address.0);
        let settings = Self {
            listen,
            admin: layer.admin.map_or(loopback(9202), |address| address.0),
            nodes: nodes(&layer, listen)?,
            advertise: layer.advertise.clone().map(|address| address.0),
            upstream_gzip: layer.upstream_gzip.is_some_and(|switch| switch.0),
            keys: KeySources::from_layer(&layer)?,
            lends_credentials: layer.lend_credentials.is_some_and(|switch| switch.0),
            always_shows_certificate: layer.upstream_cert_always.is_some_and(|switch| switch.0),
            request_memory: memory - limits.resend_bytes,
            limits,
            attempt_timeout,
            poll_interval: (!poll_interval.is_zero()).then_some(poll_interval),
            max_connections: layer.max_connections.map_or(16_384, |count| count.0),
            max_head_bytes,
            threads: layer.threads.map_or((cores / 4).clamp(1, 4), |count| count.0),
            log: layer.log.map_or(LevelFilter::INFO, |level| level.0),
            rules: Arc::new(Rules::new(layer)),
        };
        settings.check_lending()?;
        Ok(settings)
    }

    /// Whoever reaches the listener gets what is lent, and a cluster may take the proxy's
    /// certificate for that of each client.
    fn check_lending(&self) -> Result<(), ConfigError> {
        const GUARDED: &str = "a `listen` address on loopback, or `tls_client_ca_file`: \
            otherwise anyone who can reach the proxy could act in its name";
        let is_guarded = self.listen.ip().is_loopback() || self.keys.client_ca.is_some();
        let has_certificate = self.keys.towards_cluster.is_some();
        require(is_guarded || !self.lends_credentials, "lend_credentials", GUARDED)?;
        require(is_guarded || !has_certificate, "upstream_cert_file", GUARDED)?;
        require(
            has_certificate || !self.always_shows_certificate,
            "upstream_cert_always",
            "a certificate to show, in `upstream_cert_file`",
        )?;
        require(
            !self.lends_credentials || has_certificate || self.keys.login.is_some(),
            "lend_credentials",
            "something to lend: `username`, an API key or `upstream_cert_file`",
        )
    }
}

fn require(holds: bool, name: &'static str, allowed: &str) -> Result<(), ConfigError> {
    match holds {
        true => Ok(()),
        false => Err(ConfigError::Value { name, cause: format!("expected {allowed}") }),
    }
}

fn limits(layer: &Layer, resend_bytes: usize) -> Result<Limits, ConfigError> {
    let batch_bytes = layer.batch_size.map_or(8 * MIB, |size| size.0);
    require((1024..=100 * MIB).contains(&batch_bytes), "batch_size", "from 1KiB to 100MiB")?;
    let fewest = layer.min_in_flight.map_or(1, |count| count.0);
    let in_flight = fewest..=layer.max_in_flight.map_or(fewest.max(512), |count| count.0);
    require(!in_flight.is_empty(), "max_in_flight", "at least `min_in_flight`")?;
    let batch_bytes = SMALLEST_USEFUL_BATCH.min(batch_bytes)..=batch_bytes;
    Ok(Limits { in_flight, batch_bytes, resend_bytes })
}

fn nodes(layer: &Layer, listen: SocketAddr) -> Result<Vec<NodeUrl>, ConfigError> {
    let default = ["http://127.0.0.1:9200".into()];
    let nodes = NodeUrl::parse_all(layer.upstream.as_deref().unwrap_or(&default))?;
    require(!nodes.is_empty(), "upstream", "at least one URL")?;
    let is_itself = nodes.iter().any(|node| node.is_at(listen));
    require(!is_itself, "upstream", "the cluster's address, not that of `listen`")?;
    Ok(nodes)
}
