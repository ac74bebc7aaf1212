//! Typed settings: defaults, under the file, under the environment, under the flags.

mod amazon;
mod error;
mod forward_proxy;
mod gateways;
mod keys;
mod layer;
mod limits;
mod node_url;
mod profiles;
mod rules;
mod upstream;
mod values;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::ArgMatches;
use http::uri::Authority;
use tracing::level_filters::LevelFilter;

pub use self::amazon::SigningScope;
pub use self::error::ConfigError;
pub use self::gateways::Gateways;
pub use self::keys::{Certificate, KeyFile, KeySources, Login, Secret};
pub use self::layer::Layer;
pub use self::limits::Limits;
pub use self::node_url::NodeUrl;
pub use self::rules::{ByQueryRule, Ids, LeaseRule, Rules, SpoolMode};
pub use self::upstream::Upstream;
use self::values::{Count, Region};
pub use self::values::{File, Pattern};
use crate::bulk::{Harmless, is_credential};

const MIB: usize = 1024 * 1024;
/// The limiter leaves batches at least this large. Only a rejection takes them lower.
const SMALLEST_USEFUL_BATCH: usize = 128 * 1024;
/// The ids that are remembered for re-sends get this part of the memory budget.
const RESEND_DIVISOR: usize = 16;
/// The settings that make up [`Rules`] and [`Upstream`]. Any other needs a restart.
const RELOADED: [&str; 8] =
    ["upstream", "discover", "harmless_header", "steer", "spool", "index", "profile", "share"];
/// The settings that say how the cluster is reached, and as whom. None of them is a secret.
const OF_CLUSTER: [&str; 12] = [
    "upstream",
    "upstream_host",
    "upstream_tls_name",
    "ca_file",
    "upstream_cert_file",
    "upstream_key_file",
    "upstream_cert_always",
    "username",
    "password_file",
    "api_key_file",
    "aws_service",
    "aws_region",
];

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub upstream: Upstream,
    pub gateways: Gateways,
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
    pub data_dir: Option<PathBuf>,
    pub spool_bytes: u64,
    pub spool_drain: Duration,
    pub threads: usize,
    pub log: LevelFilter,
    pub rules: Arc<Rules>,
    /// All of the above, as a settings file would have them.
    pub(crate) table: toml::Table,
}

impl Settings {
    /// `flags` were parsed by a command that includes the arguments of [`Layer`].
    pub fn load(flags: &ArgMatches, variables: &[(String, String)]) -> Result<Self, ConfigError> {
        Self::from_layer(Layer::load(|layer| layer.set_flags(flags), variables, None)?)
    }

    pub fn from_layer(mut layer: Layer) -> Result<Self, ConfigError> {
        // Defaults that depend on something else are written back, so that `check` shows them.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = layer.threads.get_or_insert(Count((cores / 4).clamp(1, 4))).0;
        let fewest = layer.min_in_flight.0;
        let in_flight = fewest..=layer.max_in_flight.get_or_insert(Count(fewest.max(512))).0;
        let nodes = NodeUrl::parse_all(&layer.upstream)?;
        layer.upstream = nodes.iter().map(ToString::to_string).collect();

        let (memory, batch_size) = (layer.memory.0, layer.batch_size.0);
        let max_head_bytes = layer.max_header_size.0;
        let configured: Vec<_> = layer.harmless_header.iter().map(|it| it.0.clone()).collect();
        let has_credential = configured.iter().any(is_credential);
        let is_itself = nodes.iter().any(|node| node.is_at(layer.listen.0));
        require(memory >= 16 * MIB, "memory", "at least 16MiB")?;
        require((1024..=100 * MIB).contains(&batch_size), "batch_size", "from 1KiB to 100MiB")?;
        require(!in_flight.is_empty(), "max_in_flight", "at least `min_in_flight`")?;
        require(!layer.attempt_timeout.0.is_zero(), "attempt_timeout", "more than 0s")?;
        require(!has_credential, "harmless_header", "no header that holds credentials")?;
        let fits = (8192..=16 * MIB).contains(&max_head_bytes);
        require(fits, "max_header_size", "from 8KiB to 16MiB")?;
        let is_mode = |it: &Pattern| ["always", "fallback", "never"].contains(&&*it.0.pattern());
        require(
            !layer.spool.iter().any(is_mode),
            "spool",
            "index patterns; a mode belongs in an [[index]] rule",
        )?;
        require(layer.spool_size.0 >= MIB, "spool_size", "at least 1MiB")?;
        require(!nodes.is_empty(), "upstream", "at least one URL")?;
        require(!is_itself, "upstream", "the cluster's address, not that of `listen`")?;
        let discover: Vec<_> = layer.discover.iter().map(|it| it.0.clone()).collect();
        let is_direct = discover.is_empty() || !nodes.iter().any(NodeUrl::has_prefix);
        require(is_direct, "discover", "an `upstream` without a path, since nodes publish none")?;

        let batch_bytes = SMALLEST_USEFUL_BATCH.min(batch_size)..=batch_size;
        let resend_bytes = memory / RESEND_DIVISOR;
        let keys = KeySources::from_layer(&layer, &nodes)?;
        layer.aws_region = keys.signing.as_ref().map(|scope| Region(scope.region.clone()));
        let settings = Self {
            table: layer.to_table(),
            keys,
            gateways: Gateways::from_layer(&layer)?,
            listen: layer.listen.0,
            admin: layer.admin.0,
            upstream: Upstream { nodes, discover },
            advertise: layer.advertise.map(|address| address.0),
            upstream_gzip: layer.upstream_gzip.0,
            lends_credentials: layer.lend_credentials.0,
            always_shows_certificate: layer.upstream_cert_always.0,
            request_memory: memory - resend_bytes,
            limits: Limits { in_flight, batch_bytes, resend_bytes },
            attempt_timeout: layer.attempt_timeout.0,
            poll_interval: Some(layer.poll_interval.0).filter(|it| !it.is_zero()),
            max_connections: layer.max_connections.0,
            max_head_bytes,
            data_dir: layer.data_dir.as_ref().map(|it| it.0.clone()),
            spool_bytes: layer.spool_size.0 as u64,
            spool_drain: layer.spool_drain.0,
            threads,
            log: layer.log.0,
            rules: Arc::new(Rules {
                harmless: Harmless { configured },
                steer: layer.steer,
                spool: layer.spool,
                index: layer.index,
                profile: layer.profile,
                share: layer.share,
            }),
        };
        settings.check_lending()?;
        let has_place = settings.data_dir.is_some() || !settings.rules.needs_data_dir();
        require(has_place, "data_dir", "a directory, since `spool` or `dead_letters` is set")?;
        Ok(settings)
    }

    /// The settings as they take effect, as a settings file. It holds no secret.
    pub fn to_toml(&self) -> String {
        self.table.to_string()
    }

    /// A settings file by which another process can reach the same cluster, wherever it is run.
    pub fn cluster_toml(&self) -> String {
        let entry = |key: &&str| {
            let value = self.table.get(*key)?;
            let file = value
                .as_str()
                .filter(|_| key.ends_with("_file"))
                .and_then(|it| std::path::absolute(it).ok());
            Some((
                key.to_string(),
                file.map_or(value.clone(), |it| it.to_string_lossy().as_ref().into()),
            ))
        };
        OF_CLUSTER.iter().filter_map(entry).collect::<toml::Table>().to_string()
    }

    /// The names of the settings that differ in `new`, and that a reload cannot apply.
    pub fn needing_restart<'a>(&'a self, new: &'a Self) -> Vec<&'a str> {
        let (old, new) = (&self.table, &new.table);
        let names: BTreeSet<_> = old.keys().chain(new.keys()).map(String::as_str).collect();
        let is_stuck = |name: &&str| old.get(*name) != new.get(*name) && !RELOADED.contains(name);
        names.into_iter().filter(is_stuck).collect()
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
            !self.lends_credentials || has_certificate || self.keys.has_login(),
            "lend_credentials",
            "something to lend: `username`, an API key, `aws_service` or `upstream_cert_file`",
        )
    }
}

fn require(holds: bool, name: &'static str, allowed: &str) -> Result<(), ConfigError> {
    match holds {
        true => Ok(()),
        false => Err(ConfigError::Value { name, cause: format!("expected {allowed}") }),
    }
}
