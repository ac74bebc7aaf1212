//! Serves HTTP/2 on one connection.
//!
//! Its streams run in the connection's own task, each time after the socket has been read. So a
//! stream knows of every reset that has arrived, and ends when its connection does.

mod head;
mod stream;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, Either, ready};
use futures_util::stream::FuturesUnordered;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::handler::Handler;
use super::socket::Socket;
use crate::message::own_failure;

/// How every HTTP/2 connection begins. No HTTP/1.1 method has this name.
pub(super) const PREFACE_START: &[u8; 4] = b"PRI ";
const MAX_STREAMS: u32 = 128;
/// What a stream may send ahead of being read. A client may send this much before it has heard the
/// proxy's settings, so less would save nothing.
const STREAM_WINDOW_BYTES: u32 = 64 * 1024;
/// How long a closing connection waits for its client to react.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Limits {
    pub max_head_bytes: usize,
    /// For the streams beyond each connection's first. Shared by all connections of a listener.
    pub further_streams: Arc<Semaphore>,
    pub idle_timeout: Duration,
    pub unread_timeout: Duration,
}

/// After `stop`, sends GOAWAY, and returns once the streams under way have been answered.
pub(super) async fn serve(
    socket: &Socket<impl AsyncRead + AsyncWrite + Unpin>,
    handler: &impl Handler,
    limits: Limits,
    stop: &CancellationToken,
) {
    let (mut streams, first_stream) = (Streams::new(&limits), Arc::new(Semaphore::new(1)));
    let unsent = stream::Unsent::default();
    let service = service_fn(|mut request: Request<Incoming>| {
        let permit = take(&first_stream).or_else(|| take(&limits.further_streams));
        let is_head = request.method() == Method::HEAD;
        let responding = match head::to_http1(&mut request) {
            Ok(()) if permit.is_some() => Either::Left(handler.call(request)),
            Ok(()) => Either::Right(ready(Ok(own_failure(
                StatusCode::TOO_MANY_REQUESTS,
                "bulkweir_overloaded_exception",
                "not carried out: as many HTTP/2 streams are open as bulkweir's \
                 `max_connections` allows",
            )))),
            Err(it) => Either::Right(ready(Ok(own_failure(
                it.status(),
                "bulkweir_head_exception",
                &it.to_string(),
            )))),
        };
        stream::respond(responding, is_head, permit, unsent.clone())
    });
    let mut connection = http2::Builder::new(streams.executor.clone())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        // Room for every stream's window, so that streams which wait unread stop no other.
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_BYTES)
        .max_header_list_size(limits.max_head_bytes.try_into().unwrap_or(u32::MAX))
        .max_send_buf_size(stream::PIECE_BYTES)
        // hyper's default of 20 would end a connection whose client cancels all its calls at once.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .serve_connection(TokioIo::new(socket), service);

    let serving = streams.run_until_idle(&mut connection, limits.idle_timeout);
    let mut end = stop.run_until_cancelled(serving).await.unwrap_or(End::Idle);
    if end == End::Idle {
        Pin::new(&mut connection).graceful_shutdown();
        // hyper would wait for ever for a client to confirm the GOAWAY, which an idle one may not read.
        end = streams.run_until_idle(&mut connection, LINGER).await;
    }
    if end == End::Idle && unsent.is_any() {
        streams.run_until_idle(&mut connection, limits.unread_timeout).await;
    }
    drop((streams, connection));
    // Closing on unread window updates would reset the connection, and lose the end of a reply.
    let mut rest = socket.take(STREAM_WINDOW_BYTES.into());
    _ = timeout(LINGER, tokio::io::copy(&mut rest, &mut tokio::io::sink())).await;
}

fn take(permits: &Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
    permits.clone().try_acquire_owned().ok()
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum End {
    Closed,
    Idle,
}

/// Takes the streams that hyper starts.
#[derive(Clone)]
struct Executor {
    started: Arc<Mutex<Vec<BoxFuture<'static, ()>>>>,
    unread_timeout: Duration,
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        self.started.lock().push(Box::pin(stream::run(future, self.unread_timeout)));
    }
}

/// The open streams of one connection.
struct Streams {
    executor: Executor,
    open: FuturesUnordered<BoxFuture<'static, ()>>,
}

impl Streams {
    fn new(limits: &Limits) -> Self {
        let executor = Executor { started: Arc::default(), unread_timeout: limits.unread_timeout };
        Self { executor, open: FuturesUnordered::new() }
    }

    /// Runs `connection` and its streams until it is closed, or has had no stream for `idle_time`.
    async fn run_until_idle(
        &mut self,
        connection: &mut (impl Future + Unpin),
        idle_time: Duration,
    ) -> End {
        let mut idle = pin!(sleep(idle_time));
        poll_fn(|context| {
            if Pin::new(&mut *connection).poll(context).is_ready() {
                return Poll::Ready(End::Closed);
            }
            self.open.extend(self.executor.started.lock().drain(..));
            if !self.open.is_empty() {
                std::task::ready!(self.poll_all_ended(context));
                idle.as_mut().reset(Instant::now() + idle_time);
            }
            idle.as_mut().poll(context).map(|()| End::Idle)
        })
        .await
    }

    fn poll_all_ended(&mut self, context: &mut Context) -> Poll<()> {
        while std::task::ready!(self.open.poll_next_unpin(context)).is_some() {}
        Poll::Ready(())
    }
}

#[cfg(test)]
mod tests;
