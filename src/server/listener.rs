//! Accepts connections, until told to stop.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::handshake::Handshakes;
use super::session::{self, Handler};
use crate::observe::Summarised;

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
    pub async fn serve<S: Handler>(
        self,
        tls: Option<Arc<Handshakes>>,
        stop: &CancellationToken,
        connect: impl Fn(IpAddr) -> S,
    ) {
        let connections = TaskTracker::new();
        let open = gauge!("bulkweir_connections", "port" => self.name);
        let failures = Summarised::default();
        let accept =
            async || (self.places.clone().acquire_owned().await, self.socket.accept().await);
        while let Some((place, accepted)) = stop.run_until_cancelled(accept()).await {
            match accepted {
                Ok((stream, peer)) => {
                    let (handler, stop, open) = (connect(peer.ip()), stop.clone(), open.clone());
                    open.increment(1);
                    let tls = tls.clone();
                    connections.spawn(async move {
                        match tls {
                            None => session::run(stream, &handler, &stop).await,
                            // Boxed, so that a plain connection does not carry the room for it.
                            Some(tls) => Box::pin(run_secured(&tls, stream, &handler, &stop)).await,
                        }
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
        connections.close();
        connections.wait().await;
    }
}

async fn run_secured(
    tls: &Handshakes,
    stream: TcpStream,
    handler: &impl Handler,
    stop: &CancellationToken,
) {
    if let Some(Some(stream)) = stop.run_until_cancelled(tls.accept(stream)).await {
        session::run(stream, handler, stop).await;
    }
}
