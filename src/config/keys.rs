//! Where certificates and the proxy's own credentials come from.

use std::path::PathBuf;

use super::amazon::SigningScope;
use super::error::ConfigError;
use super::layer::Layer;
use super::node_url::NodeUrl;
use super::values::{AwsService, File, Hidden};

/// A file, with the setting that names it.
#[derive(Clone, Debug)]
pub struct KeyFile {
    pub setting: &'static str,
    pub path: PathBuf,
}

#[derive(Clone, Debug)]
pub enum Secret {
    File(KeyFile),
    Variable(&'static str, Hidden),
}

#[derive(Clone, Debug)]
pub enum Login {
    Password { username: String, password: Secret },
    ApiKey(Secret),
}

#[derive(Clone, Debug)]
pub struct Certificate {
    pub chain: KeyFile,
    pub key: KeyFile,
}

#[derive(Clone, Debug)]
pub struct KeySources {
    pub listener: Option<Certificate>,
    pub client_ca: Option<KeyFile>,
    pub cluster_ca: Option<KeyFile>,
    pub towards_cluster: Option<Certificate>,
    pub login: Option<Login>,
    /// Set in place of `login`, if the proxy signs with AWS credentials.
    pub signing: Option<SigningScope>,
}

impl KeySources {
    pub(super) fn from_layer(layer: &Layer, nodes: &[NodeUrl]) -> Result<Self, ConfigError> {
        let sources = Self {
            listener: certificate(
                ("tls_cert_file", &layer.tls_cert_file),
                ("tls_key_file", &layer.tls_key_file),
            )?,
            client_ca: file(("tls_client_ca_file", &layer.tls_client_ca_file)),
            cluster_ca: file(("ca_file", &layer.ca_file)),
            towards_cluster: certificate(
                ("upstream_cert_file", &layer.upstream_cert_file),
                ("upstream_key_file", &layer.upstream_key_file),
            )?,
            login: login(layer)?,
            signing: SigningScope::from_layer(layer, nodes)?,
        };
        if sources.login.is_some() && sources.signing.is_some() {
            let cause = "the proxy has a user or an API key too; keep one login".into();
            return Err(ConfigError::Value { name: "aws_service", cause });
        }
        if sources.client_ca.is_some() && sources.listener.is_none() {
            return Err(needs("tls_client_ca_file", "`tls_cert_file` and `tls_key_file`"));
        }
        Ok(sources)
    }

    /// Whether the proxy has a user, an API key or AWS credentials.
    pub fn has_login(&self) -> bool {
        self.login.is_some() || self.signing.is_some()
    }

    pub fn is_amazon_serverless(&self) -> bool {
        self.signing.as_ref().is_some_and(|scope| scope.service == AwsService::Serverless)
    }

    pub fn files(&self) -> impl Iterator<Item = &KeyFile> {
        let certificates = self.listener.iter().chain(&self.towards_cluster);
        let secret = match self.login.as_ref().map(Login::secret) {
            Some(Secret::File(file)) => Some(file),
            _ => None,
        };
        (certificates.flat_map(|it| [&it.chain, &it.key]))
            .chain(&self.client_ca)
            .chain(&self.cluster_ca)
            .chain(secret)
    }
}

impl Login {
    pub fn secret(&self) -> &Secret {
        let (Self::Password { password: secret, .. } | Self::ApiKey(secret)) = self;
        secret
    }
}

/// A setting's name and its value.
type Named<'a> = (&'static str, &'a Option<File>);

fn file((setting, path): Named) -> Option<KeyFile> {
    path.clone().map(|File(path)| KeyFile { setting, path })
}

fn needs(name: &'static str, what: &str) -> ConfigError {
    ConfigError::Value { name, cause: format!("it needs {what} too") }
}

fn certificate(chain: Named, key: Named) -> Result<Option<Certificate>, ConfigError> {
    match (file(chain), file(key)) {
        (Some(chain), Some(key)) => Ok(Some(Certificate { chain, key })),
        (Some(_), None) => Err(needs(chain.0, &format!("`{}`", key.0))),
        (None, Some(_)) => Err(needs(key.0, &format!("`{}`", chain.0))),
        (None, None) => Ok(None),
    }
}

fn secret(
    path: Named,
    (variable, text): (&'static str, &Option<Hidden>),
) -> Result<Option<Secret>, ConfigError> {
    match (file(path), text.clone()) {
        (Some(_), Some(_)) => Err(ConfigError::Value {
            name: path.0,
            cause: format!("{variable} is set too; keep one"),
        }),
        (file, text) => {
            Ok(file.map(Secret::File).or(text.map(|it| Secret::Variable(variable, it))))
        }
    }
}

fn login(layer: &Layer) -> Result<Option<Login>, ConfigError> {
    let password =
        secret(("password_file", &layer.password_file), (Layer::PASSWORD, &layer.password))?;
    let api_key = secret(("api_key_file", &layer.api_key_file), (Layer::API_KEY, &layer.api_key))?;
    let invalid = |cause: &str| Err(ConfigError::Value { name: "username", cause: cause.into() });
    match (layer.username.clone(), password, api_key) {
        (None, None, api_key) => Ok(api_key.map(Login::ApiKey)),
        (_, _, Some(_)) => invalid("expected either a user name and a password, or an API key"),
        (Some(username), ..) if username.contains(':') => {
            invalid("expected a name without a colon; the password has settings of its own")
        }
        (Some(username), Some(password), _) => Ok(Some(Login::Password { username, password })),
        (Some(_), None, _) => Err(needs("username", "`password_file` or BULKWEIR_PASSWORD")),
        (None, Some(_), _) => invalid("a password is set, so it is needed"),
    }
}
