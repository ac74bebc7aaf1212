//! Accepts connections, until told to stop.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::gauge;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::caller::Peer;
use super::connection::{self, Options};
use super::handler::Handler;
use super::handshake::Handshakes;
use crate::stats::RateLimitedLog;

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
    pub address: SocketAddr,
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
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(connection::UNREAD_TIMEOUT))?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        let address = socket.local_addr()?;
        Ok(Self { name, socket, address, max_connections, when_full, max_head_bytes })
    }

    /// After `stop`, returns once every request that was begun has been answered.
    pub async fn serve<S: Handler + Send + Sync + 'static>(
        self,
        tls: Option<Arc<Handshakes>>,
        stop: &CancellationToken,
        connect: impl Fn(Peer) -> S,
    ) {
        let connections = TaskTracker::new();
        let open = gauge!("bulkweir_connections", "port" => self.name);
        let failures = RateLimitedLog::default();
        let permits = Arc::new(Semaphore::new(self.max_connections));
        let further_streams = Arc::new(Semaphore::new(self.max_connections));
        let (mut oldest_first, mut backlog_until) = (VecDeque::<AbortHandle>::new(), None);
        let accept = async || {
            let since = Instant::now();
            (permits.clone().acquire_owned().await, since.elapsed(), self.socket.accept().await)
        };
        while let Some((permit, waited, accepted)) = stop.run_until_cancelled(accept()).await {
            if waited > NOTICEABLE_WAIT {
                backlog_until = Some(Instant::now() + BACKLOG_TIME);
            }
            let (stream, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if let Some(times) = failures.note() {
                        tracing::warn!(times, "cannot accept a connection: {error}");
                    }
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            let options = Options {
                max_head_bytes: self.max_head_bytes,
                was_backlogged: backlog_until.is_some_and(|until| Instant::now() < until),
                is_half_closed: Arc::default(),
                further_streams: further_streams.clone(),
            };
            let peer = Peer { ip: peer.ip(), is_half_closed: options.is_half_closed.clone() };
            let (handler, stop, tls) = (connect(peer), stop.clone(), tls.clone());
            open.increment(1);
            // Uncounts the connection however its task ends.
            let counted = scopeguard::guard(open.clone(), |open| open.decrement(1));
            let task = connections.spawn(async move {
                if let Some(tls) = tls {
                    // Boxed, so that a plain connection does not carry the room for it.
                    let serving = Box::pin(async {
                        if let Some(Some(stream)) =
                            stop.run_until_cancelled(tls.accept(stream)).await
                        {
                            connection::run(stream, &handler, options, &stop).await;
                        }
                    });
                    serving.await;
                } else {
                    connection::run(stream, &handler, options, &stop).await;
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
        drop(self.socket);
        connections.close();
        connections.wait().await;
    }
}
