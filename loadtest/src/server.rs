//! The HTTP/1.1 listener under the simulated node, the injector and the relays of tests.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;
use crate::message::{Outcome, Reply, Request};

/// Bodies are held whole, so there has to be a ceiling above any configured limit.
pub(crate) const MAX_BODY: usize = 512 << 20;

/// Stops listening and closes its connections when dropped.
pub struct Server {
    pub address: SocketAddr,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Server {
    pub fn start<H, F>(address: SocketAddr, handler: H) -> Result<Self, Error>
    where
        H: Fn(Request) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Outcome> + Send + 'static,
    {
        let (listener, address) =
            bind(address).map_err(|cause| Error::Listen { address, cause })?;
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Some(accepted) = stopped.run_until_cancelled(listener.accept()).await {
                while connections.try_join_next().is_some() {}
                let Ok((stream, _)) = accepted else {
                    // Out of descriptors, most likely; retrying at once would spin.
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    continue;
                };
                stream.set_nodelay(true).ok();
                let handler = handler.clone();
                let service = service_fn(move |request| exchange(request, handler.clone()));
                connections.spawn(
                    http1::Builder::new()
                        .title_case_headers(true)
                        .auto_date_header(false)
                        .serve_connection(TokioIo::new(stream), service),
                );
            }
            drop(listener);
            connections.shutdown().await;
        });
        Ok(Self { address, stop, task: AbortOnDropHandle::new(task) })
    }

    /// Returns once the port is free and every connection is closed.
    pub async fn stop(self) {
        self.stop.cancel();
        self.task.await.ok();
    }
}

fn bind(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let address = socket.local_addr()?;
    Ok((socket.listen(4096)?, address))
}

/// An error from here makes hyper close the connection without a reply.
async fn exchange<F: Future<Output = Outcome>>(
    request: http::Request<Incoming>,
    handler: impl Fn(Request) -> F,
) -> io::Result<Response<Payload>> {
    let (head, body) = request.into_parts();
    let outcome = match Limited::new(body, MAX_BODY).collect().await {
        Ok(body) => {
            let target = head.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned();
            let (method, headers) = (head.method, head.headers);
            handler(Request { method, target, headers, body: body.to_bytes() }).await
        }
        Err(error) if error.is::<LengthLimitError>() => Outcome::Reply(Reply::new(413, "")),
        Err(_) => Outcome::Close,
    };
    let (reply, payload) = match outcome {
        Outcome::Reply(mut reply) => {
            let body = std::mem::take(&mut reply.body);
            (reply, Payload::Whole(body))
        }
        Outcome::CutOff(mut reply) => {
            reply.headers.insert(CONTENT_LENGTH, reply.body.len().into());
            let half = reply.body.slice(..reply.body.len() / 2);
            (reply, Payload::Half(half))
        }
        Outcome::Close => return Err(io::ErrorKind::ConnectionAborted.into()),
    };
    let mut response = Response::new(payload);
    *response.status_mut() = StatusCode::from_u16(reply.status).map_err(io::Error::other)?;
    *response.headers_mut() = reply.headers;
    Ok(response)
}

enum Payload {
    Whole(Bytes),
    Done,
    Half(Bytes),
    /// hyper only flushes what it has buffered when the body is pending.
    Flush,
    Break,
}

impl Body for Payload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match std::mem::replace(&mut *self, Self::Done) {
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(bytes)))),
            Self::Done => Poll::Ready(None),
            Self::Half(bytes) => {
                *self = Self::Flush;
                Poll::Ready(Some(Ok(Frame::data(bytes))))
            }
            Self::Flush => {
                *self = Self::Break;
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Self::Break => Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into()))),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Done)
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            _ => SizeHint::default(),
        }
    }
}
