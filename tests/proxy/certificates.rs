//! Certificates, and TLS around the plain sockets that the other helpers use.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tempfile::TempDir;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub file: PathBuf,
    _folder: TempDir,
}

pub struct Leaf {
    pub cert: PathBuf,
    pub key: PathBuf,
    _folder: TempDir,
}

fn write(folder: &TempDir, name: &str, text: String) -> PathBuf {
    let path = folder.path().join(name);
    std::fs::write(&path, text).unwrap();
    path
}

impl Leaf {
    fn read(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let chain = vec![CertificateDer::from_pem_file(&self.cert).unwrap()];
        (chain, PrivateKeyDer::from_pem_file(&self.key).unwrap())
    }

    /// `prefix` is `tls` or `upstream`.
    pub fn settings(&self, prefix: &str) -> String {
        format!("{prefix}_cert_file = {:?}\n{prefix}_key_file = {:?}\n", self.cert, self.key)
    }

    /// Serves `node` over TLS, and returns the URL.
    pub async fn front(&self, node: SocketAddr, clients: Option<&Authority>) -> String {
        let provider = Arc::new(default_provider());
        let verifier = clients.map_or(WebPkiClientVerifier::no_client_auth(), |authority| {
            let roots = authority.roots().into();
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build().unwrap()
        });
        let config = ServerConfig::builder_with_provider(provider);
        let config = config.with_safe_default_protocol_versions().unwrap();
        let (chain, key) = self.read();
        let config = config.with_client_cert_verifier(verifier).with_single_cert(chain, key);
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let address = relay(move |outer| {
            let handshake = acceptor.accept(outer);
            async move {
                copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(node).await?)
                    .await
            }
        });
        format!("https://{}", address.await)
    }
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let folder = TempDir::new().unwrap();
        Self { file: write(&folder, "ca.pem", issuer.pem()), issuer, _folder: folder }
    }

    pub fn sign(&self, name: &str) -> Leaf {
        let (key, folder) = (KeyPair::generate().unwrap(), TempDir::new().unwrap());
        let params = CertificateParams::new([name.to_owned()]).unwrap();
        let cert = write(&folder, "cert.pem", params.signed_by(&key, &self.issuer).unwrap().pem());
        Leaf { cert, key: write(&folder, "key.pem", key.serialize_pem()), _folder: folder }
    }

    fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        roots
    }

    /// A client that trusts this authority.
    pub fn connector(&self, own: Option<&Leaf>) -> TlsConnector {
        let config = ClientConfig::builder_with_provider(default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_root_certificates(self.roots());
        let config = match own.map(Leaf::read) {
            Some((chain, key)) => config.with_client_auth_cert(chain, key).unwrap(),
            None => config.with_no_client_auth(),
        };
        TlsConnector::from(Arc::new(config))
    }

    /// A plain port that leads to `server` over TLS.
    pub async fn tunnel(&self, server: SocketAddr, own: Option<&Leaf>) -> SocketAddr {
        let connector = self.connector(own);
        relay(move |mut outer| {
            let connector = connector.clone();
            async move {
                let inner =
                    connector.connect(server.ip().into(), TcpStream::connect(server).await?);
                copy_bidirectional(&mut outer, &mut inner.await?).await
            }
        })
        .await
    }
}

async fn relay<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = std::io::Result<(u64, u64)>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    address
}

/// In one step, as a secret volume does it.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) {
    let next = path.with_extension("next");
    std::fs::write(&next, content).unwrap();
    std::fs::rename(next, path).unwrap();
}
