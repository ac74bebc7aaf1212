//! Accepts connections, until told to stop.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Gauge, gauge};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::caller::Peer;
use super::connection::{self, Handler, Options};
use super::handshake::Handshakes;
use crate::stats::RateLimitedLog;

/// A client that takes nothing of its reply for this long is dropped, which frees its memory.
#[cfg(target_os = "linux")]
const UNREAD_TIMEOUT: Duration = Duration::from_secs(60);
const BACKLOG: u32 = 4096;
/// After the listener has been full for this long, connections are taken to come from the backlog
/// for a while. Their clients may have given up already.
const NOTICEABLE_WAIT: Duration = Duration::from_millis(100);
const BACKLOG_TIME: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// What happens to a new connection when `max_connections` are open.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum WhenFull {
    Wait,
    /// So that a health check always gets in, however many connections others leave open.
    CloseOldest,
}

pub struct Listener {
    name: &'static str,
    socket: TcpListener,
    max_connections: usize,
    when_full: WhenFull,
    max_head_bytes: usize,
}

impl Listener {
    pub fn bind(
        name: &'static str,
        address: SocketAddr,
        (max_connections, when_full): (usize, WhenFull),
        max_head_bytes: usize,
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
            max_connections,
            when_full,
            max_head_bytes,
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
        connect: impl Fn(Peer) -> S,
    ) {
        let connections = TaskTracker::new();
        let open = gauge!("bulkweir_connections", "port" => self.name);
        let failures = RateLimitedLog::default();
        let permits = Arc::new(Semaphore::new(self.max_connections));
        let (mut oldest_first, mut backlog_until) = (VecDeque::<AbortHandle>::new(), None);
        let accept = async || {
            let since = Instant::now();
            (permits.clone().acquire_owned().await, since.elapsed(), self.socket.accept().await)
        };
        while let Some((permit, waited, accepted)) = stop.run_until_cancelled(accept()).await {
            if waited > NOTICEABLE_WAIT {
                backlog_until = Some(Instant::now() + BACKLOG_TIME);
            }
            let options = Options {
                max_head_bytes: self.max_head_bytes,
                was_backlogged: backlog_until.is_some_and(|until| Instant::now() < until),
                is_half_closed: Arc::default(),
            };
            match accepted {
                Ok((stream, peer)) => {
                    let peer =
                        Peer { ip: peer.ip(), is_half_closed: options.is_half_closed.clone() };
                    let (handler, stop, tls) = (connect(peer), stop.clone(), tls.clone());
                    let counted = GaugeGuard::new(open.clone());
                    let task = connections.spawn(async move {
                        match tls {
                            None => connection::run(stream, &handler, options, &stop).await,
                            // Boxed, so that a plain connection does not carry the room for it.
                            Some(tls) => {
                                Box::pin(run_tls(&tls, stream, &handler, options, &stop)).await
                            }
                        }
                        drop((counted, permit));
                    });
                    if self.when_full == WhenFull::CloseOldest {
                        oldest_first.retain(|task| !task.is_finished());
                        oldest_first.push_back(task.abort_handle());
                        if oldest_first.len() >= self.max_connections {
                            oldest_first.pop_front().inspect(|oldest| oldest.abort());
                        }
                    }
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

/// Counts a connection in a gauge, however its task ends.
struct GaugeGuard(Gauge);

impl GaugeGuard {
    fn new(gauge: Gauge) -> Self {
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

async fn run_tls(
    tls: &Handshakes,
    stream: TcpStream,
    handler: &impl Handler,
    options: Options,
    stop: &CancellationToken,
) {
    if let Some(Some(stream)) = stop.run_until_cancelled(tls.accept(stream)).await {
        connection::run(stream, handler, options, stop).await;
    }
}
