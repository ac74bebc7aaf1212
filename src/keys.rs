//! Reads certificates and the proxy's own credentials. Certificates are always verified.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::bulk::Digest;
use crate::config::{Certificate, KeyFile, KeySources, Login, Secret, Settings};

/// No message quotes what a file or a variable holds.
#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("cannot use the setting `{}`, {}: {cause}", file.setting, file.path.display())]
    File { file: KeyFile, cause: String },
    /// Without the path, where people put the secret itself by mistake.
    #[error("cannot use the file that `{setting}` names: {cause}")]
    SecretFile { setting: &'static str, cause: String },
    #[error("cannot use the variable {name}: {cause}")]
    Variable { name: &'static str, cause: &'static str },
    #[error("this system has no root certificates: set `ca_file` to the cluster's CA")]
    NoSystemRoots,
    #[error("cannot set up TLS: {0}")]
    Setup(#[from] rustls::Error),
}

#[derive(Clone)]
pub struct Keys {
    pub listener: Option<Arc<ServerConfig>>,
    /// Towards the cluster, without the proxy's certificate and with it. They share no sessions.
    pub anonymous: ClientConfig,
    pub certified: Option<ClientConfig>,
    pub authorization: Option<HeaderValue>,
}

impl Keys {
    pub fn read(settings: &Settings) -> Result<Self, KeyError> {
        let sources = &settings.keys;
        let client = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(cluster_roots(settings)?);
        let certify = |own| {
            with_certificate(own, |chain, key| client.clone().with_client_auth_cert(chain, key))
        };
        let certified = sources.towards_cluster.as_ref().map(certify).transpose()?;
        let listener = |own| server_config(own, sources.client_ca.as_ref());
        Ok(Self {
            listener: sources.listener.as_ref().map(listener).transpose()?,
            anonymous: client.with_no_client_auth(),
            certified,
            authorization: sources.login.as_ref().map(authorization).transpose()?,
        })
    }

    /// Changes whenever one of the files does.
    pub fn fingerprint(sources: &KeySources) -> Digest {
        let read = |file: &KeyFile| std::fs::read(&file.path).unwrap_or_default();
        let contents: Vec<_> = sources.files().map(read).collect();
        Digest::of(contents.iter().map(Vec::as_slice))
    }
}

fn failure(file: &KeyFile, cause: impl ToString) -> KeyError {
    KeyError::File { file: file.clone(), cause: cause.to_string() }
}

fn read_text(file: &KeyFile) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(&file.path)?.trim_start_matches('\u{feff}').into())
}

fn read_pem(file: &KeyFile) -> Result<String, KeyError> {
    read_text(file).map_err(|error| failure(file, error))
}

fn certificates(file: &KeyFile) -> Result<Vec<CertificateDer<'static>>, KeyError> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem(file)?.as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
        failure(file, "expected PEM text with one or more whole -----BEGIN CERTIFICATE----- blocks")
    })
}

fn roots(file: &KeyFile) -> Result<RootCertStore, KeyError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(file)? {
        roots.add(certificate).map_err(|error| failure(file, error))?;
    }
    Ok(roots)
}

fn cluster_roots(settings: &Settings) -> Result<RootCertStore, KeyError> {
    if let Some(file) = &settings.keys.cluster_ca {
        return roots(file);
    }
    let mut roots = RootCertStore::empty();
    if settings.upstream.has_https() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(KeyError::NoSystemRoots);
        }
    }
    Ok(roots)
}

fn with_certificate<T>(
    own: &Certificate,
    build: impl FnOnce(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) -> Result<T, rustls::Error>,
) -> Result<T, KeyError> {
    let chain = certificates(&own.chain)?;
    let key = PrivateKeyDer::from_pem_slice(read_pem(&own.key)?.as_bytes()).map_err(|_| {
        failure(&own.key, "expected PEM text with a private key that is not encrypted")
    })?;
    build(chain, key).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => failure(
            &own.key,
            format!("it is not the key of the first certificate in `{}`", own.chain.setting),
        ),
        rustls::Error::InvalidCertificate(_) => failure(&own.chain, error),
        error => failure(&own.key, error),
    })
}

fn server_config(
    own: &Certificate,
    client_ca: Option<&KeyFile>,
) -> Result<Arc<ServerConfig>, KeyError> {
    let provider = Arc::new(default_provider());
    let verifier = match client_ca {
        Some(file) => {
            WebPkiClientVerifier::builder_with_provider(roots(file)?.into(), provider.clone())
                .build()
                .map_err(|error| failure(file, error))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let server = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier);
    let mut config = with_certificate(own, |chain, key| server.with_single_cert(chain, key))?;
    // A client that closes with tickets unread resets the connection, and drops its unsent bytes.
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

fn authorization(login: &Login) -> Result<HeaderValue, KeyError> {
    let text = match login.secret() {
        Secret::File(file) => read_text(file).map_err(|error| KeyError::SecretFile {
            setting: file.setting,
            cause: error.to_string(),
        })?,
        Secret::Variable(_, hidden) => hidden.0.clone(),
    };
    // Editors end a file with a line break. Spaces may be part of a password.
    let secret = text.trim_matches(['\r', '\n']);
    let header = match login {
        Login::Password { username, .. } => {
            format!("Basic {}", STANDARD.encode(format!("{username}:{secret}")))
        }
        // Logstash and Beats have their keys in this form.
        Login::ApiKey(_) if secret.contains(':') => {
            format!("ApiKey {}", STANDARD.encode(secret.trim()))
        }
        Login::ApiKey(_) => format!("ApiKey {}", secret.trim()),
    };
    let is_one_line = !secret.trim().is_empty() && !secret.contains(char::is_control);
    let cause = "expected the secret alone, on one line";
    let error = || match login.secret() {
        Secret::File(file) => failure(file, cause),
        Secret::Variable(name, _) => KeyError::Variable { name, cause },
    };
    let mut value = HeaderValue::try_from(header).ok().filter(|_| is_one_line).ok_or_else(error)?;
    value.set_sensitive(true);
    Ok(value)
}
