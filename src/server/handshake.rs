//! TLS on the listener.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::ServerConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::stats::RateLimitedLog;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const HANDSHAKE_RECORD: u8 = 0x16;
const USE_HTTPS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 33\r\n\r\n\
    this port of bulkweir takes HTTPS";
/// In order of preference. rustls refuses a client that offers only others.
const PROTOCOLS: [&[u8]; 3] = [b"h2", b"http/1.1", b"http/1.0"];

/// The listener's certificate and rules, with the protocols that it offers by ALPN.
pub struct TlsConfig(ArcSwap<ServerConfig>);

impl TlsConfig {
    pub fn store(&self, config: Arc<ServerConfig>) {
        self.0.store(with_protocols(config));
    }
}

fn with_protocols(mut config: Arc<ServerConfig>) -> Arc<ServerConfig> {
    Arc::make_mut(&mut config).alpn_protocols = PROTOCOLS.map(Vec::from).into();
    config
}

pub struct Handshakes {
    /// Connections that are open keep the certificate that they began with.
    pub config: TlsConfig,
    failures: RateLimitedLog,
}

impl Handshakes {
    pub fn new(config: Arc<ServerConfig>) -> Arc<Self> {
        let config = TlsConfig(with_protocols(config).into());
        Arc::new(Self { config, failures: RateLimitedLog::default() })
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let peer = stream.peer_addr().ok()?.ip();
        let cause = match timeout(HANDSHAKE_TIMEOUT, self.negotiate(stream)).await {
            Ok(Ok(stream)) => return stream,
            Ok(Err(error)) => error,
            Err(_) => return None,
        };
        if let Some(times) = self.failures.note() {
            tracing::warn!(times, latest = %peer, "a client's TLS handshake failed: {cause}");
        }
        None
    }

    /// `None` for a connection that only tested the port.
    async fn negotiate(
        &self,
        mut stream: TcpStream,
    ) -> std::io::Result<Option<TlsStream<TcpStream>>> {
        let mut first = [0];
        if !matches!(stream.peek(&mut first).await, Ok(1)) {
            return Ok(None);
        }
        if first != [HANDSHAKE_RECORD] {
            stream.write_all(USE_HTTPS).await?;
            stream.shutdown().await?;
            // Closing on unread bytes would reset the connection before the answer is read.
            _ = tokio::io::copy(&mut stream.take(1024 * 1024), &mut tokio::io::sink()).await;
            return Err(std::io::Error::other("it sent plain HTTP"));
        }
        TlsAcceptor::from(self.config.0.load_full()).accept(stream).await.map(Some)
    }
}
