//! Which certificates the cluster may show. They are always verified.

use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::config::{NodeUrl, Settings};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot use the setting `ca_file`, {path}: {cause}")]
    CaFile { path: PathBuf, cause: String },
    #[error("this system has no root certificates: set `ca_file` to the cluster's CA")]
    NoSystemRoots,
    #[error("cannot set up TLS: {0}")]
    Setup(#[from] rustls::Error),
}

pub(super) fn client_config(settings: &Settings) -> Result<ClientConfig, TlsError> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = &settings.ca_file {
        add_file(&mut roots, path)
            .map_err(|cause| TlsError::CaFile { path: path.clone(), cause })?;
    } else if settings.nodes.iter().any(NodeUrl::is_https) {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(TlsError::NoSystemRoots);
        }
    }
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

fn add_file(roots: &mut RootCertStore, path: &Path) -> Result<(), String> {
    for certificate in CertificateDer::pem_file_iter(path).map_err(|error| error.to_string())? {
        roots
            .add(certificate.map_err(|error| error.to_string())?)
            .map_err(|error| error.to_string())?;
    }
    if roots.is_empty() {
        return Err("expected PEM text with at least one -----BEGIN CERTIFICATE----- block".into());
    }
    Ok(())
}
