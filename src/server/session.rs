//! Serves HTTP/1.1 on one connection.
//!
//! hyper keeps 16 KiB of buffers for as long as it has a connection. So it gets one only while
//! that is in use, and an idle connection costs little more than its socket.

use std::convert::Infallible;
use std::io::Cursor;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::message::Body;

/// Caps a connection's read buffer, and so the size of a request's head.
const BUFFER_BYTES: usize = 32 * 1024;
const REST_AFTER: Duration = Duration::from_secs(5);
/// How many times [`REST_AFTER`] a head may take to arrive.
const HEAD_ROUNDS: u32 = 6;
/// Logstash takes a connection that was closed under it for a dead host, so this is long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub trait Handler:
    Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send>
    + Send
    + Sync
    + 'static
{
}

impl<S> Handler for S where
    S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send>
        + Send
        + Sync
        + 'static
{
}

/// After `stop`, returns once the request under way has been answered.
pub(super) async fn run(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    handler: &impl Handler,
    stop: &CancellationToken,
) {
    let (mut head_so_far, mut rounds) = (Bytes::new(), 0);
    while rounds < HEAD_ROUNDS {
        if head_so_far.is_empty() {
            rounds = 0;
            let woken = stop.run_until_cancelled(timeout(IDLE_TIMEOUT, stream.read_u8())).await;
            let Some(Ok(Ok(first))) = woken else { return };
            head_so_far = vec![first].into();
        }
        let Some(unread) =
            Box::pin(serve_until_idle(&mut stream, head_so_far, handler, stop)).await
        else {
            return;
        };
        (head_so_far, rounds) = (unread, rounds + 1);
    }
}

/// Returns what has arrived of the next head, or `None` if the connection is over.
async fn serve_until_idle(
    stream: impl AsyncRead + AsyncWrite,
    head_so_far: Bytes,
    handler: &impl Handler,
    stop: &CancellationToken,
) -> Option<Bytes> {
    let (reader, writer) = tokio::io::split(stream);
    let io = TokioIo::new(tokio::io::join(Cursor::new(head_so_far).chain(reader), writer));
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REST_AFTER)
        .max_buf_size(BUFFER_BYTES)
        // For the names that the cluster has not been seen to write.
        .title_case_headers(true)
        .serve_connection(io, handler);
    match stop.run_until_cancelled(&mut connection).await {
        Some(Err(error)) if error.is_timeout() => {
            Some(Bytes::copy_from_slice(&connection.into_parts().read_buf))
        }
        // A client that breaks off is no news to the operator.
        Some(_) => None,
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            _ = connection.await;
            None
        }
    }
}
