//! Serves HTTP/1.1 on one connection, or hands it to `http2` if it begins with that preface.
//!
//! hyper keeps 16 KiB of buffers for as long as it has a connection. So an idle connection is
//! parked: taken from hyper until its next byte arrives, which leaves little more than its socket.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::handler::{Handler, MAX_HEADERS, unless_hung_up};
use super::http2::{self, PREFACE_START};
use super::socket::Socket;

const PARK_AFTER: Duration = Duration::from_secs(5);
/// How many times [`PARK_AFTER`] a head may take to arrive.
const HEAD_ROUNDS: u32 = 6;
/// Logstash takes a connection that was closed under it for a dead host, so this is long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// A client that takes nothing of its reply for this long is dropped, which frees its memory.
pub(super) const UNREAD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Options {
    pub max_head_bytes: usize,
    /// The connection may have waited for the listener to have room.
    pub was_backlogged: bool,
    pub is_half_closed: Arc<AtomicBool>,
    /// See [`http2::Limits`].
    pub further_streams: Arc<Semaphore>,
}

/// After `stop`, returns once the request under way has been answered.
pub(super) async fn run(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    handler: &impl Handler,
    Options { max_head_bytes, was_backlogged, is_half_closed, further_streams }: Options,
    stop: &CancellationToken,
) {
    let (socket, mut rounds) = (Socket::new(stream, was_backlogged, is_half_closed), 0);
    let mut is_new = true;
    while rounds < HEAD_ROUNDS {
        if rounds == 0 {
            let woken = stop.run_until_cancelled(timeout(IDLE_TIMEOUT, (&socket).read_u8())).await;
            let Some(Ok(Ok(first))) = woken else { return };
            socket.put_back(&[first]);
        }
        if std::mem::take(&mut is_new) {
            // Both boxed, so that an idle HTTP/1.1 connection does not carry the room for them.
            let Some(is_http2) = Box::pin(is_http2(&socket, stop)).await else { return };
            if is_http2 {
                let limits = http2::Limits {
                    max_head_bytes,
                    further_streams,
                    idle_timeout: IDLE_TIMEOUT,
                    unread_timeout: UNREAD_TIMEOUT,
                };
                return Box::pin(http2::serve(&socket, handler, limits, stop)).await;
            }
        }
        let serving = serve_until_idle(&socket, handler, max_head_bytes, stop);
        let Some(head_so_far) = Box::pin(serving).await else { return };
        tracing::debug!(unread = head_so_far.len(), "parked an idle connection");
        socket.put_back(&head_so_far);
        rounds = if head_so_far.is_empty() { 0 } else { rounds + 1 };
    }
}

/// Looks at a connection's first bytes, and leaves them unread. `None` if they do not come.
async fn is_http2(
    mut socket: &Socket<impl AsyncRead + Unpin>,
    stop: &CancellationToken,
) -> Option<bool> {
    let (mut start, mut length) = ([0; PREFACE_START.len()], 0);
    while length < start.len() && PREFACE_START.starts_with(&start[..length]) {
        let read = timeout(PARK_AFTER * HEAD_ROUNDS, socket.read(&mut start[length..]));
        length += stop.run_until_cancelled(read).await?.ok()?.ok().filter(|bytes| *bytes > 0)?;
    }
    socket.put_back(&start[..length]);
    Some(&start == PREFACE_START)
}

/// Returns what has arrived of the next head, or `None` if the connection is over.
async fn serve_until_idle(
    socket: &Socket<impl AsyncRead + AsyncWrite + Unpin>,
    handler: &impl Handler,
    max_head_bytes: usize,
    stop: &CancellationToken,
) -> Option<Bytes> {
    let service = service_fn(|request| {
        let responding = handler.call(request);
        async move {
            let Ok(response) = responding.await;
            unless_hung_up(response)
        }
    });
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(PARK_AFTER)
        .max_buf_size(max_head_bytes)
        .max_headers(MAX_HEADERS)
        // The socket tells a half-close from a client's leaving.
        .half_close(true)
        // The fallback for header names whose spelling has not been learned from the cluster.
        .title_case_headers(true)
        .serve_connection(TokioIo::new(socket), service);
    match stop.run_until_cancelled(until_left(socket, &mut connection)).await {
        Some(Some(Err(error))) if error.is_timeout() => Some(connection.into_parts().read_buf),
        // Other errors are clients that broke off, which is not worth logging.
        Some(_) => None,
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            until_left(socket, &mut connection).await;
            None
        }
    }
}

/// Runs `connection` to its end, or gives `None` once its client has left.
async fn until_left<F: Future + Unpin>(
    socket: &Socket<impl AsyncRead + Unpin>,
    connection: &mut F,
) -> Option<F::Output> {
    poll_fn(|context| {
        // Check before polling, so that no answer counts as delivered to a client that is gone, and
        // again after, since hyper may have stopped reading.
        if socket.has_client_left(context) {
            return Poll::Ready(None);
        }
        match Pin::new(&mut *connection).poll(context) {
            Poll::Pending if socket.has_client_left(context) => Poll::Ready(None),
            ended => ended.map(Some),
        }
    })
    .await
}
