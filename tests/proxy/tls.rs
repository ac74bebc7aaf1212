//! An HTTPS upstream is always verified.

use std::net::SocketAddr;
use std::sync::Arc;

use bulkweir_loadtest::node::Node;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tempfile::NamedTempFile;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::bodies::documents;
use crate::rig::{HOLDS, Rig, elasticsearch};
use crate::support::{Request, Serve};

struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    file: NamedTempFile,
}

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, issuer.pem()).unwrap();
        Self { issuer, file }
    }

    /// Serves `node` over TLS with a certificate for `name`, and returns the URL.
    async fn front(&self, node: SocketAddr, name: &str) -> String {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([name.to_owned()]).unwrap();
        let chain = vec![params.signed_by(&key, &self.issuer).unwrap().into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let config = ServerConfig::builder_with_provider(default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_no_client_auth().with_single_cert(chain, key);
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let handshake = acceptor.accept(stream);
                tokio::spawn(async move {
                    let (mut outer, mut inner) =
                        (handshake.await?, TcpStream::connect(node).await?);
                    tokio::io::copy_bidirectional(&mut outer, &mut inner).await
                });
            }
        });
        url
    }
}

/// The node shows a certificate for `name` from `signer`, and the proxy's `ca_file` is `trusted`.
async fn rig(signer: &Authority, name: &str, trusted: &Authority) -> Rig {
    let node = Node::start(elasticsearch()).unwrap();
    let serve = Serve::upstream(&signer.front(node.address(), name).await).config(HOLDS);
    Rig { proxy: serve.env("BULKWEIR_CA_FILE", trusted.file.path()).start().await, node }
}

async fn assert_refuses_certificate(rig: Rig) {
    for (request, status) in [(Request::get("/"), 502), (documents("a", 1).agent("hasty"), 429)] {
        let reply = rig.send(&request).await;
        assert_eq!(reply.status, status, "{reply:?}");
        assert!(reply.text().contains("certificate"), "{reply:?}");
    }
    assert!(rig.node.requests().is_empty());
}

#[tokio::test]
async fn a_certificate_from_the_ca_file_is_accepted() {
    let authority = Authority::new();
    let rig = rig(&authority, "127.0.0.1", &authority).await;
    assert!(rig.gives_ids(&documents("a", 2)).await);
    assert_eq!(rig.send(&Request::get("/t/_count")).await.json()["count"], 2);
}

#[tokio::test]
async fn a_certificate_from_another_authority_is_refused() {
    assert_refuses_certificate(rig(&Authority::new(), "127.0.0.1", &Authority::new()).await).await;
}

#[tokio::test]
async fn a_certificate_for_another_name_is_refused() {
    let authority = Authority::new();
    assert_refuses_certificate(rig(&authority, "other.example", &authority).await).await;
}

#[tokio::test]
async fn without_a_ca_file_the_systems_roots_decide() {
    let (signer, other) = (Authority::new(), Authority::new());
    let node = Node::start(elasticsearch()).unwrap();
    let url = signer.front(node.address(), "127.0.0.1").await;
    for (root, status) in [(&signer, 200), (&other, 502)] {
        let proxy = Serve::upstream(&url).env("SSL_CERT_FILE", root.file.path()).start().await;
        assert_eq!(Request::get("/").send(proxy.addr).await.status, status);
    }
}
