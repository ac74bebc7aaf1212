//! A connection to the cluster. It counts against a limit for as long as it is open, and its reads
//! can be kept small.

use std::io::{IoSlice, Result};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use hyper_rustls::MaybeHttpsStream;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

/// hyper doubles its read buffer whenever a read fills it, so this keeps the buffer at 16 KiB. A
/// limit on the buffer itself would also limit a reply's head.
const SMALL_READ_BYTES: u64 = 16 * 1024 - 1;

/// In each reply's extensions: whether its connection reads in small pieces.
#[derive(Clone, Default)]
pub struct SmallReads(Arc<AtomicBool>);

impl SmallReads {
    pub fn set(&self, are_small: bool) {
        self.0.store(are_small, Relaxed);
    }
}

pub struct Stream {
    pub io: TokioIo<MaybeHttpsStream<TokioIo<TcpStream>>>,
    /// It ends at a forward proxy, which wants whole URLs in request lines.
    pub is_proxied: bool,
    pub small_reads: SmallReads,
    pub _permit: OwnedSemaphorePermit,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        self.io.inner().connected().proxy(self.is_proxied).extra(self.small_reads.clone())
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, to: &mut ReadBuf) -> Poll<Result<()>> {
        let limit = if self.small_reads.0.load(Relaxed) { SMALL_READ_BYTES } else { u64::MAX };
        pin!((&mut self.io).take(limit)).poll_read(cx, to)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
