//! Typed settings: defaults, under the file, under the environment, under the flags.

mod layer;
mod node_url;
mod rules;
mod values;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use tracing::level_filters::LevelFilter;

pub use self::layer::Layer;
pub use self::node_url::NodeUrl;
pub use self::rules::{Ids, IndexRules, Profiles, Shares};
use crate::engine::Limits;

const MIB: usize = 1024 * 1024;
/// The limiter leaves batches at least this large. Only a rejection takes them lower.
const SMALLEST_USEFUL_BATCH: usize = 128 * 1024;
const CREDENTIAL_WORDS: [&str; 8] =
    ["auth", "cookie", "api-key", "apikey", "token", "security", "impersonate", "proxy-user"];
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
    pub ca_file: Option<PathBuf>,
    /// The part of the memory budget that is for requests and replies.
    pub request_memory: usize,
    pub limits: Limits,
    pub attempt_timeout: Duration,
    pub max_connections: usize,
    pub threads: usize,
    pub log: LevelFilter,
    pub harmless_headers: Vec<HeaderName>,
    pub indices: IndexRules,
    pub profiles: Profiles,
    pub shares: Shares,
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
        let require = |holds: bool, name, allowed: &str| match holds {
            true => Ok(()),
            false => Err(ConfigError::Value { name, cause: format!("expected {allowed}") }),
        };
        let memory = layer.memory.map_or(256 * MIB, |size| size.0);
        require(memory >= 16 * MIB, "memory", "at least 16MiB")?;
        let batch_bytes = layer.batch_size.map_or(8 * MIB, |size| size.0);
        require((1024..=100 * MIB).contains(&batch_bytes), "batch_size", "from 1KiB to 100MiB")?;
        let min_in_flight = layer.min_in_flight.map_or(1, |count| count.0);
        let in_flight =
            min_in_flight..=layer.max_in_flight.map_or(min_in_flight.max(512), |count| count.0);
        require(!in_flight.is_empty(), "max_in_flight", "at least `min_in_flight`")?;
        let attempt_timeout = layer.attempt_timeout.map_or(Duration::from_secs(120), |span| span.0);
        require(!attempt_timeout.is_zero(), "attempt_timeout", "more than 0s")?;
        let urls = layer.upstream.unwrap_or_else(|| vec!["http://127.0.0.1:9200".into()]);
        require(!urls.is_empty(), "upstream", "at least one URL")?;
        let harmless_headers: Vec<_> =
            layer.harmless_header.into_iter().flatten().map(|name| name.0).collect();
        let is_credential =
            |name: &HeaderName| CREDENTIAL_WORDS.iter().any(|word| name.as_str().contains(word));
        require(
            !harmless_headers.iter().any(is_credential),
            "harmless_header",
            "no header that holds credentials",
        )?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let resend_bytes = memory / RESEND_DIVISOR;
        let listen = layer.listen.map_or(loopback(9201), |address| address.0);
        let nodes = NodeUrl::parse_all(&urls)?;
        require(
            !nodes.iter().any(|node| node.is_at(listen)),
            "upstream",
            "the cluster's address, not that of `listen`",
        )?;
        Ok(Self {
            listen,
            admin: layer.admin.map_or(loopback(9202), |address| address.0),
            nodes,
            ca_file: layer.ca_file,
            request_memory: memory - resend_bytes,
            limits: Limits {
                in_flight,
                batch_bytes: SMALLEST_USEFUL_BATCH.min(batch_bytes)..=batch_bytes,
                resend_bytes,
            },
            attempt_timeout,
            max_connections: layer.max_connections.map_or(16_384, |count| count.0),
            threads: layer.threads.map_or((cores / 4).clamp(1, 4), |count| count.0),
            log: layer.log.map_or(LevelFilter::INFO, |level| level.0),
            harmless_headers,
            indices: IndexRules { rules: layer.index, steered: layer.steer.unwrap_or_default() },
            profiles: Profiles::new(layer.profile),
            shares: Shares(layer.share),
        })
    }
}
