//! Every setting, declared once as a flag, a variable and a key of the file, with its default.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};
use toml::Table;

use super::error::ConfigError;
use super::forward_proxy;
use super::profiles::ProfileRule;
use super::rules::{IndexRule, ShareRule};
use super::values::{
    Address, Allowed, Count, File, Header, Hidden, Host, HostPort, Level, Pattern, Region,
    SecretUrl, Service, Size, Span, Switch, TlsName, one_or_many,
};

const PREFIX: &str = "BULKWEIR_";
pub(super) const REGION_VARIABLES: [&str; 2] = ["AWS_REGION", "AWS_DEFAULT_REGION"];

#[derive(Args, Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// Where clients connect
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9201")]
    pub listen: Address,
    /// Where metrics and health checks are served
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9202")]
    pub admin: Address,
    /// A node of the cluster; may be repeated
    #[arg(
        long,
        value_name = "URL",
        value_delimiter = ',',
        default_value = "http://127.0.0.1:9200"
    )]
    #[serde(deserialize_with = "one_or_many")]
    pub upstream: Vec<String>,
    /// Also use the cluster's other nodes, if they are in this network or have such a name; may be repeated
    #[arg(long, value_name = "NETWORK_OR_PATTERN", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub discover: Vec<Allowed>,
    /// A forward proxy to the cluster, or none [default: from HTTPS_PROXY and the like]
    #[arg(long, value_name = "URL")]
    pub upstream_proxy: Option<SecretUrl>,
    /// The Host header that the cluster is sent [default: that of each node's URL]
    #[arg(long, value_name = "HOST")]
    pub upstream_host: Option<Host>,
    /// The name that the cluster's certificate must have [default: that of the Host header]
    #[arg(long, value_name = "NAME")]
    pub upstream_tls_name: Option<TlsName>,
    /// PEM certificates to trust for the cluster, instead of the system's
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<File>,
    /// A PEM certificate that the proxy shows to the cluster
    #[arg(long, value_name = "FILE")]
    pub upstream_cert_file: Option<File>,
    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE")]
    pub upstream_key_file: Option<File>,
    /// Show that certificate on every call, for a cluster that requires one but takes none as a login
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", default_value = "false")]
    pub upstream_cert_always: Switch,
    /// Compress batches and their replies between the proxy and the cluster
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", default_value = "false")]
    pub upstream_gzip: Switch,
    /// A PEM certificate chain; with it, clients connect over HTTPS
    #[arg(long, value_name = "FILE")]
    pub tls_cert_file: Option<File>,
    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE")]
    pub tls_key_file: Option<File>,
    /// PEM certificates, one of which must have signed each client's
    #[arg(long, value_name = "FILE")]
    pub tls_client_ca_file: Option<File>,
    /// The proxy's own user, for look-ups
    #[arg(long, value_name = "NAME")]
    pub username: Option<String>,
    /// Holds that user's password; or set BULKWEIR_PASSWORD
    #[arg(long, value_name = "FILE")]
    pub password_file: Option<File>,
    /// Holds the proxy's own API key, instead of a user; or set BULKWEIR_API_KEY
    #[arg(long, value_name = "FILE")]
    pub api_key_file: Option<File>,
    /// Sign with AWS credentials instead: es for an Amazon OpenSearch domain, aoss for Serverless
    #[arg(long, value_name = "NAME")]
    pub aws_service: Option<Service>,
    /// The region to sign for [default: from the cluster's name, or AWS_REGION]
    #[arg(long, value_name = "REGION")]
    pub aws_region: Option<Region>,
    // Only the environment has these: flags show in the list of processes.
    #[arg(skip)]
    #[serde(skip)]
    pub password: Option<Hidden>,
    #[arg(skip)]
    #[serde(skip)]
    pub api_key: Option<Hidden>,
    // The variables that other programs read too, by name.
    #[arg(skip)]
    #[serde(skip)]
    pub variables: BTreeMap<String, Hidden>,
    /// Make the calls of clients that send no credentials with the proxy's own
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", default_value = "false")]
    pub lend_credentials: Switch,
    /// The address that sniffing clients are given [default: the one that they called]
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<HostPort>,
    /// The budget for everything that the proxy holds
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    pub memory: Size,
    /// Give each batch of id-less documents for these indices to one shard; may be repeated
    #[arg(long, value_name = "INDEX_PATTERN", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub steer: Vec<Pattern>,
    /// A request header that the cluster does not act on; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub harmless_header: Vec<Header>,
    /// The limiter merges requests up to this size at most
    #[arg(long, value_name = "SIZE", default_value = "8MiB")]
    pub batch_size: Size,
    /// The limiter keeps at least this many slots for batches
    #[arg(long, value_name = "COUNT", default_value = "1")]
    pub min_in_flight: Count,
    /// The limiter opens at most this many slots for batches [default: 512]
    #[arg(long, value_name = "COUNT")]
    pub max_in_flight: Option<Count>,
    /// How long the reply to one batch is awaited
    #[arg(long, value_name = "TIME", default_value = "2m")]
    pub attempt_timeout: Span,
    /// How often the nodes' queues and tasks are read; 0s for never
    #[arg(long, value_name = "TIME", default_value = "10s")]
    pub poll_interval: Span,
    /// Further clients wait until a connection closes
    #[arg(long, value_name = "COUNT", default_value = "16384")]
    pub max_connections: Count,
    /// The most that a request's URL and headers may take
    #[arg(long, value_name = "SIZE", default_value = "128KiB")]
    pub max_header_size: Size,
    /// Where to keep the journal of ids, the spool and the dead letters [default: nothing is written]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<File>,
    /// Answer writes to these indices from the disk, and deliver them later; may be repeated
    #[arg(long, value_name = "INDEX_PATTERN", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub spool: Vec<Pattern>,
    /// The most that the spool and the dead letters may take on the disk
    #[arg(long, value_name = "SIZE", default_value = "10GiB")]
    pub spool_size: Size,
    /// How long the spool is still delivered after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s")]
    pub spool_drain: Span,
    /// Threads that serve clients [default: one for every four cores, from 1 to 4]
    #[arg(long, value_name = "COUNT")]
    pub threads: Option<Count>,
    /// off, error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log: Level,
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub index: Vec<IndexRule>,
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<ProfileRule>,
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub share: Vec<ShareRule>,
}

impl Default for Layer {
    fn default() -> Self {
        let no_flags = command().get_matches_from([""; 0]);
        Self::from_arg_matches(&no_flags).expect("no flag is required")
    }
}

impl Layer {
    pub(super) const PASSWORD: &str = "BULKWEIR_PASSWORD";
    pub(super) const API_KEY: &str = "BULKWEIR_API_KEY";

    /// Flags win over variables, and those over the file, which is `default_file` unless they name another.
    pub fn load(
        set_flags: impl Fn(&mut Self),
        variables: &[(String, String)],
        default_file: Option<&Path>,
    ) -> Result<Self, ConfigError> {
        let over = |mut layer: Self| {
            variables.iter().try_for_each(|(name, value)| layer.set_variable(name, value))?;
            set_flags(&mut layer);
            Ok(layer)
        };
        let named = over(Self::default())?.config;
        over(
            named.as_deref().or(default_file).map(Self::from_file).transpose()?.unwrap_or_default(),
        )
    }

    /// A key that ends in `_file` is a path, relative to the settings file.
    pub(super) fn from_file(path: &Path) -> Result<Self, ConfigError> {
        let failure = |cause: String| ConfigError::File { path: path.into(), cause };
        let text = std::fs::read_to_string(path).map_err(|error| failure(error.to_string()))?;
        let mut layer: Self =
            toml::from_str(&text).map_err(|error| failure(describe(&text, &error)))?;
        for (key, value) in layer.to_table() {
            if let Some(file) = value.as_str().filter(|_| key.ends_with("_file")) {
                layer.set(&key, path.parent().unwrap_or(path).join(file)).map_err(failure)?;
            }
        }
        Ok(layer)
    }

    /// Reads `BULKWEIR_CA_FILE=x` as `--ca-file=x`. An empty variable counts as unset.
    pub(super) fn set_variable(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        let failure = |cause| ConfigError::Variable { name: name.into(), cause };
        match name {
            _ if is_common(name) && !value.is_empty() => {
                self.variables.insert(name.into(), Hidden(value.into()));
            }
            _ if !name.starts_with(PREFIX) || value.is_empty() || is_service_link(name) => {}
            Self::PASSWORD => self.password = Some(Hidden(value.into())),
            Self::API_KEY => self.api_key = Some(Hidden(value.into())),
            _ => {
                let variable = |it: &clap::Arg| format!("{PREFIX}{}", it.get_id()).to_uppercase();
                let mut known: Vec<_> = command().get_arguments().map(variable).collect();
                known.extend([Self::PASSWORD, Self::API_KEY].map(String::from));
                if !known.iter().any(|known| known == name) {
                    let known = known.join(", ");
                    return Err(failure(format!("not a setting; expected one of {known}")));
                }
                self.set(&name[PREFIX.len()..].to_lowercase(), value).map_err(failure)?;
            }
        }
        Ok(())
    }

    /// Overrides the settings whose flags were given, and leaves the rest.
    pub fn set_flags(&mut self, flags: &ArgMatches) {
        let mut given = flags.clone();
        for id in flags.ids().map(clap::Id::as_str) {
            if flags.value_source(id) == Some(ValueSource::DefaultValue) {
                _ = given.try_clear_id(id);
            }
        }
        self.update_from_arg_matches_mut(&mut given).expect("clap has checked the values");
    }

    /// Overrides one setting, as its flag would.
    fn set(&mut self, key: &str, value: impl Into<OsString>) -> Result<(), String> {
        let flag = [format!("--{}=", key.replace('_', "-")).into(), value.into()];
        let flags = command().try_get_matches_from([OsString::from_iter(flag)]);
        flags.map(|flags| self.set_flags(&flags)).map_err(|error| {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        })
    }

    /// As a settings file would have them, and so without secrets.
    pub(super) fn to_table(&self) -> Table {
        Table::try_from(self).unwrap_or_default()
    }
}

fn command() -> Command {
    Layer::augment_args(Command::new("bulkweir").no_binary_name(true))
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

fn is_common(name: &str) -> bool {
    REGION_VARIABLES.contains(&name)
        || forward_proxy::VARIABLES.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// Kubernetes sets such variables in every pod, for each Service whose name starts `bulkweir`.
fn is_service_link(name: &str) -> bool {
    name.ends_with("_SERVICE_HOST") || name.ends_with("_PORT") || name.contains("_PORT_")
}
