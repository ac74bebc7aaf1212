//! Accepts connections and serves HTTP/1.1 on them, until told to stop.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use metrics::gauge;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::body::Body;
use crate::observe::Summarised;

/// Caps a connection's read buffer, and so the size of a request's head.
const BUFFER_BYTES: usize = 48 * 1024;
/// For a request's head, and so for an idle connection. Logstash takes a connection that was
/// closed under it for a dead host, so this is long.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// A client that takes nothing of its reply for this long is dropped, which frees its memory.
#[cfg(target_os = "linux")]
const UNREAD_TIMEOUT: Duration = Duration::from_secs(60);
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Listener {
    name: &'static str,
    socket: TcpListener,
    places: Arc<Semaphore>,
}

impl Listener {
    pub fn bind(
        name: &'static str,
        address: SocketAddr,
        max_connections: usize,
    ) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit these.
        socket.set_nodelay(true)?;
        socket.set_keepalive(true)?;
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(UNREAD_TIMEOUT))?;
        socket.bind(address)?;
        Ok(Self {
            name,
            socket: socket.listen(BACKLOG)?,
            places: Arc::new(Semaphore::new(max_connections)),
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// After `stop`, returns once every request that was begun has been answered.
    pub async fn serve<S>(self, stop: &CancellationToken, connect: impl Fn(IpAddr) -> S)
    where
        S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible>
            + Send
            + 'static,
        S::Future: Send,
    {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(BUFFER_BYTES);
        // Some clients look for `X-Elastic-Product` in exactly that case.
        http.title_case_headers(true);
        let connections = GracefulShutdown::new();
        let open = gauge!("bulkweir_connections", "port" => self.name);
        let failures = Summarised::default();
        let accept =
            async || (self.places.clone().acquire_owned().await, self.socket.accept().await);
        while let Some((place, accepted)) = stop.run_until_cancelled(accept()).await {
            match accepted {
                Ok((stream, peer)) => {
                    let connection =
                        http.serve_connection(TokioIo::new(stream), connect(peer.ip()));
                    // Unboxed, the task would have room for it twice.
                    let (connection, open) =
                        (Box::pin(connections.watch(connection)), open.clone());
                    open.increment(1);
                    tokio::spawn(async move {
                        // A client that breaks off is no news to the operator.
                        _ = connection.await;
                        open.decrement(1);
                        drop(place);
                    });
                }
                Err(error) => {
                    if let Some(times) = failures.note() {
                        tracing::warn!(times, "cannot accept a connection: {error}");
                    }
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
        drop(self.socket);
        connections.shutdown().await;
    }
}
