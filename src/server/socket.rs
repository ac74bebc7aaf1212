//! A client's connection, watched for the client's leaving while hyper is not reading it.
//!
//! The end of a client's stream, by FIN or reset, can mean two things. Straight after a request it is a half-close,
//! as from `nc -N`, or a client that wants no answer, and the cluster would carry that request out.
//! After a wait it is a client that has given up, and will send the request again.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

/// A stream that ends this soon after its last byte has ended with its request.
const HALF_CLOSE_WITHIN: Duration = Duration::from_millis(100);
/// If bytes were left unread for this long, the end behind them may have come at any time.
const LONG_UNREAD: Duration = Duration::from_secs(1);
/// hyper doubles its buffer whenever a read fills it. This keeps it at 32 KiB for a body.
const MAX_READ_BYTES: usize = 31 * 1024;

pub(super) struct Socket<S>(Mutex<State<S>>);

struct State<S> {
    stream: S,
    /// Read from the stream, and not yet by hyper.
    unread: Bytes,
    last_read: Instant,
    /// The request under way has waited to be read, so when its client sent it is not known.
    was_delayed: bool,
    /// hyper is waiting for bytes, and will see the end itself.
    is_reading: bool,
    /// The stream ended straight after a request. Shared with the connection's `Client`.
    is_half_closed: Arc<AtomicBool>,
}

impl<S: AsyncRead + Unpin> Socket<S> {
    /// `was_delayed` if the connection may have waited to be accepted.
    pub fn new(stream: S, was_delayed: bool, is_half_closed: Arc<AtomicBool>) -> Self {
        Self(Mutex::new(State {
            stream,
            unread: Bytes::new(),
            last_read: Instant::now(),
            was_delayed,
            is_reading: false,
            is_half_closed,
        }))
    }

    /// Makes `bytes` the next that are read.
    pub fn put_back(&self, bytes: &[u8]) {
        let state = &mut *self.0.lock();
        state.unread = [bytes, &state.unread].concat().into();
        state.last_read = Instant::now();
        state.is_reading = false;
    }

    /// Tells whether the client has left, and else arranges a wake-up for when it does.
    pub fn has_client_left(&self, context: &mut Context) -> bool {
        let state = &mut *self.0.lock();
        if state.is_reading || state.is_half_closed.load(Relaxed) || !state.unread.is_empty() {
            return false;
        }
        let mut byte = [0];
        let mut buffer = ReadBuf::new(&mut byte);
        match state.poll_stream(context, &mut buffer) {
            Poll::Pending => false,
            Poll::Ready(Ok(())) if buffer.remaining() == 0 => {
                state.unread = Bytes::copy_from_slice(buffer.filled());
                false
            }
            Poll::Ready(_) => !state.note_end(),
        }
    }
}

impl<S> State<S> {
    /// Records that the stream has ended, and tells whether that counts as a half-close.
    fn note_end(&self) -> bool {
        let is_prompt = !self.was_delayed && self.last_read.elapsed() < HALF_CLOSE_WITHIN;
        self.is_half_closed.fetch_or(is_prompt, Relaxed) || is_prompt
    }
}

impl<S: AsyncRead + Unpin> State<S> {
    fn poll_stream(&mut self, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut (&mut self.stream).take(MAX_READ_BYTES as u64))
            .poll_read(context, buffer);
        ready!(result)?;
        if buffer.filled().len() > before {
            self.last_read = Instant::now();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for &Socket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let state = &mut *self.0.lock();
        if state.unread.is_empty() {
            let result = state.poll_stream(context, buffer);
            state.is_reading = result.is_pending();
            return result;
        }
        state.was_delayed |= state.last_read.elapsed() >= LONG_UNREAD;
        let length = state.unread.len().min(buffer.remaining());
        buffer.put_slice(&state.unread[..length]);
        state.unread.advance(length);
        // Otherwise a body that hyper reads with pauses would come one watched byte at a time.
        // An error must not lose the bytes above, and the next read finds the stream ended anyway.
        if buffer.remaining() > 0 {
            _ = state.poll_stream(context, buffer);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for &Socket<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let state = &mut *self.0.lock();
        let result = ready!(Pin::new(&mut state.stream).poll_flush(context));
        Poll::Ready(result.or_else(|error| state.note_end().then_some(()).ok_or(error)))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_shutdown(context)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.lock();
        // A reply ends the request.
        state.was_delayed = false;
        let result = ready!(Pin::new(&mut state.stream).poll_write_vectored(context, slices));
        // Discard what a client that wants no answer cannot take. An error would make hyper drop
        // the request behind a `100 Continue`, or those pipelined behind this reply.
        let length = || slices.iter().map(|slice| slice.len()).sum();
        Poll::Ready(result.or_else(|error| state.note_end().then(length).ok_or(error)))
    }

    fn is_write_vectored(&self) -> bool {
        self.0.lock().stream.is_write_vectored()
    }
}
