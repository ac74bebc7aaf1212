//! One source of settings: the file, the environment or the flags. All three have the same names.

use std::path::{Path, PathBuf};

use clap::{Args, CommandFactory, Parser};
use serde::Deserialize;

use super::ConfigError;
use super::index_rules::IndexRule;
use super::keys::Hidden;
use super::rules::{ProfileRule, ShareRule};
use super::values::{
    Address, Count, Header, HostPort, Level, Pattern, Size, Span, Switch, one_or_many,
};

const PREFIX: &str = "BULKWEIR_";

#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// Where clients connect [default: 127.0.0.1:9201]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<Address>,
    /// Where metrics and health checks are served [default: 127.0.0.1:9202]
    #[arg(long, value_name = "ADDRESS")]
    pub admin: Option<Address>,
    /// A node of the cluster; may be repeated [default: http://127.0.0.1:9200]
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub upstream: Option<Vec<String>>,
    /// PEM certificates to trust for the cluster, instead of the system's
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// A PEM certificate that the proxy shows to the cluster
    #[arg(long, value_name = "FILE")]
    pub upstream_cert_file: Option<PathBuf>,
    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE")]
    pub upstream_key_file: Option<PathBuf>,
    /// Show that certificate on every call, for a cluster that requires one but takes none as a login [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub upstream_cert_always: Option<Switch>,
    /// Compress batches and their replies between the proxy and the cluster [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub upstream_gzip: Option<Switch>,
    /// A PEM certificate chain; with it, clients connect over HTTPS
    #[arg(long, value_name = "FILE")]
    pub tls_cert_file: Option<PathBuf>,
    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE")]
    pub tls_key_file: Option<PathBuf>,
    /// PEM certificates, one of which must have signed each client's
    #[arg(long, value_name = "FILE")]
    pub tls_client_ca_file: Option<PathBuf>,
    /// The proxy's own user, for look-ups
    #[arg(long, value_name = "NAME")]
    pub username: Option<String>,
    /// Holds that user's password; or set BULKWEIR_PASSWORD
    #[arg(long, value_name = "FILE")]
    pub password_file: Option<PathBuf>,
    /// Holds the proxy's own API key, instead of a user; or set BULKWEIR_API_KEY
    #[arg(long, value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,
    // Only the environment has these: flags show in the list of processes.
    #[arg(skip)]
    #[serde(skip)]
    pub password: Option<Hidden>,
    #[arg(skip)]
    #[serde(skip)]
    pub api_key: Option<Hidden>,
    /// Make the calls of clients that send no credentials with the proxy's own [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub lend_credentials: Option<Switch>,
    /// The address that sniffing clients are given [default: the one that they called]
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<HostPort>,
    /// The budget for everything that the proxy holds [default: 256MiB]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// Give each batch of id-less documents for these indices to one shard; may be repeated
    #[arg(long, value_name = "INDEX_PATTERN", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub steer: Option<Vec<Pattern>>,
    /// A request header that the cluster does not act on; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub harmless_header: Option<Vec<Header>>,
    /// The limiter merges requests up to this size at most [default: 8MiB]
    #[arg(long, value_name = "SIZE")]
    pub batch_size: Option<Size>,
    /// The limiter keeps at least this many slots for batches [default: 1]
    #[arg(long, value_name = "COUNT")]
    pub min_in_flight: Option<Count>,
    /// The limiter opens at most this many slots for batches [default: 512]
    #[arg(long, value_name = "COUNT")]
    pub max_in_flight: Option<Count>,
    /// How long the reply to one batch is awaited [default: 2m]
    #[arg(long, value_name = "TIME")]
    pub attempt_timeout: Option<Span>,
    /// How often the nodes' queues and tasks are read; 0s for never [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub poll_interval: Option<Span>,
    /// Further clients wait until a connection closes [default: 16384]
    #[arg(long, value_name = "COUNT")]
    pub max_connections: Option<Count>,
    /// The most that a request's URL and headers may take [default: 128KiB]
    #[arg(long, value_name = "SIZE")]
    pub max_header_size: Option<Size>,
    /// Threads that serve clients [default: one for every four cores, from 1 to 4]
    #[arg(long, value_name = "COUNT")]
    pub threads: Option<Count>,
    /// off, error, warn, info or debug [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log: Option<Level>,
    #[arg(skip)]
    pub index: Vec<IndexRule>,
    #[arg(skip)]
    pub profile: Vec<ProfileRule>,
    #[arg(skip)]
    pub share: Vec<ShareRule>,
}

#[derive(Parser)]
#[command(disable_help_flag = true)]
struct Flags {
    #[command(flatten)]
    layer: Layer,
}

impl Layer {
    pub(super) const PASSWORD: &str = "BULKWEIR_PASSWORD";
    pub(super) const API_KEY: &str = "BULKWEIR_API_KEY";

    pub fn from_file(path: &Path) -> Result<Self, ConfigError> {
        let failure = |cause: String| ConfigError::File { path: path.into(), cause };
        let text = std::fs::read_to_string(path).map_err(|error| failure(error.to_string()))?;
        let mut layer: Self =
            toml::from_str(&text).map_err(|error| failure(describe(&text, &error)))?;
        let files = [
            &mut layer.ca_file,
            &mut layer.upstream_cert_file,
            &mut layer.upstream_key_file,
            &mut layer.tls_cert_file,
            &mut layer.tls_key_file,
            &mut layer.tls_client_ca_file,
            &mut layer.password_file,
            &mut layer.api_key_file,
        ];
        for file in files.into_iter().flatten() {
            *file = path.parent().unwrap_or(path).join(&file);
        }
        Ok(layer)
    }

    /// Reads `BULKWEIR_CA_FILE=x` as `--ca-file=x`. An empty variable counts as unset.
    pub fn from_variables(
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let command = Flags::command();
        let flags = || command.get_arguments().filter_map(clap::Arg::get_long);
        let variable_for =
            |flag: &str| format!("{PREFIX}{}", flag.to_uppercase().replace('-', "_"));
        let mut layer = Self::default();
        for (name, value) in variables {
            if !name.starts_with(PREFIX) || value.is_empty() || is_service_link(&name) {
                continue;
            }
            if let Some(secret) = layer.secret(&name) {
                *secret = Some(Hidden(value));
                continue;
            }
            let failure = |cause| ConfigError::Variable { name: name.clone(), cause };
            let flag = flags().find(|flag| variable_for(flag) == name).ok_or_else(|| {
                let secrets = [Self::PASSWORD, Self::API_KEY].map(String::from);
                let known: Vec<_> = flags().map(variable_for).chain(secrets).collect();
                failure(format!("not a setting; expected one of {}", known.join(", ")))
            })?;
            let parsed = Flags::try_parse_from(["bulkweir", &format!("--{flag}={value}")]);
            let cause = |error: clap::Error| {
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
            };
            layer = parsed.map_err(|error| failure(cause(error)))?.layer.over(layer);
        }
        Ok(layer)
    }

    fn secret(&mut self, variable: &str) -> Option<&mut Option<Hidden>> {
        match variable {
            Self::PASSWORD => Some(&mut self.password),
            Self::API_KEY => Some(&mut self.api_key),
            _ => None,
        }
    }

    pub fn over(self, lower: Self) -> Self {
        Self {
            config: self.config.or(lower.config),
            listen: self.listen.or(lower.listen),
            admin: self.admin.or(lower.admin),
            upstream: self.upstream.or(lower.upstream),
            ca_file: self.ca_file.or(lower.ca_file),
            upstream_cert_file: self.upstream_cert_file.or(lower.upstream_cert_file),
            upstream_key_file: self.upstream_key_file.or(lower.upstream_key_file),
            upstream_cert_always: self.upstream_cert_always.or(lower.upstream_cert_always),
            upstream_gzip: self.upstream_gzip.or(lower.upstream_gzip),
            tls_cert_file: self.tls_cert_file.or(lower.tls_cert_file),
            tls_key_file: self.tls_key_file.or(lower.tls_key_file),
            tls_client_ca_file: self.tls_client_ca_file.or(lower.tls_client_ca_file),
            username: self.username.or(lower.username),
            password_file: self.password_file.or(lower.password_file),
            api_key_file: self.api_key_file.or(lower.api_key_file),
            password: self.password.or(lower.password),
            api_key: self.api_key.or(lower.api_key),
            lend_credentials: self.lend_credentials.or(lower.lend_credentials),
            advertise: self.advertise.or(lower.advertise),
            memory: self.memory.or(lower.memory),
            steer: self.steer.or(lower.steer),
            harmless_header: self.harmless_header.or(lower.harmless_header),
            batch_size: self.batch_size.or(lower.batch_size),
            min_in_flight: self.min_in_flight.or(lower.min_in_flight),
            max_in_flight: self.max_in_flight.or(lower.max_in_flight),
            attempt_timeout: self.attempt_timeout.or(lower.attempt_timeout),
            poll_interval: self.poll_interval.or(lower.poll_interval),
            max_connections: self.max_connections.or(lower.max_connections),
            max_header_size: self.max_header_size.or(lower.max_header_size),
            threads: self.threads.or(lower.threads),
            log: self.log.or(lower.log),
            // Only the file has rules, and it is the lowest layer.
            ..lower
        }
    }
}

/// Names the line and its key. The library's own text quotes the value, which may be a secret.
fn describe(text: &str, error: &toml::de::Error) -> String {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let number = before.matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default().trim();
    let key =
        line.split_once('=').map(|(key, _)| key.trim()).or(line.starts_with("[[").then_some(line));
    let key = key.map(|key| format!(", `{key}`")).unwrap_or_default();
    format!("line {}{key}: {}", number + 1, error.message())
}

/// Kubernetes sets such variables in every pod, for each Service whose name starts `bulkweir`.
fn is_service_link(name: &str) -> bool {
    name.ends_with("_SERVICE_HOST") || name.ends_with("_PORT") || name.contains("_PORT_")
}
