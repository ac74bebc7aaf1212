//! The bodies of calls to the cluster.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryFutureExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame};
use parking_lot::Mutex;
use tower::BoxError;
use tower_http::timeout::TimeoutBody;

use crate::message;

/// How long the client of a forwarded call may pause in its body.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub type Pieces = Box<dyn Iterator<Item = Bytes> + Send>;
/// A body on its way to one node.
pub type OpenBody = UnsyncBoxBody<Bytes, BoxError>;
/// Holds a body back until it is ready, or fails it.
pub type Gate = BoxFuture<'static, Result<(), BoxError>>;

#[derive(Clone, Default)]
pub enum RequestBody {
    #[default]
    Empty,
    /// Can be sent any number of times: `pieces` yields it afresh.
    Replayable { bytes: usize, pieces: Arc<dyn Fn() -> Pieces + Send + Sync> },
    /// Clones share one stream. A failed connect reads none of it, so another node can be tried.
    Streamed(Arc<Mutex<SharedStream>>),
}

pub struct SharedStream {
    body: Pin<Box<TimeoutBody<message::Body>>>,
    is_begun: bool,
}

impl SharedStream {
    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.is_begun = true;
        self.body.as_mut().poll_frame(cx)
    }
}

impl RequestBody {
    pub fn replayable<I: Iterator<Item = Bytes> + Send + 'static>(
        bytes: usize,
        pieces: impl Fn() -> I + Send + Sync + 'static,
    ) -> Self {
        Self::Replayable { bytes, pieces: Arc::new(move || Box::new(pieces())) }
    }

    pub(super) fn replayable_bytes(&self) -> Option<usize> {
        if let Self::Replayable { bytes, .. } = self { Some(*bytes) } else { None }
    }

    /// Whether another try would send all of it.
    pub(super) fn is_intact(&self) -> bool {
        !matches!(self, Self::Streamed(stream) if stream.lock().is_begun)
    }

    /// Starts to read the body. Also returns its length, if it has one and is not empty.
    pub(super) fn open(self, gate: Gate) -> (OpenBody, Option<u64>) {
        let (frames, bytes) = match self {
            Self::Empty | Self::Replayable { bytes: 0, .. } => return Default::default(),
            Self::Replayable { bytes, pieces } => {
                (stream::iter(pieces().map(Frame::data).map(Ok)).boxed(), Some(bytes as u64))
            }
            Self::Streamed(body) => {
                let bytes = body.lock().body.size_hint().exact();
                (stream::poll_fn(move |cx| body.lock().poll_frame(cx)).boxed(), bytes)
            }
        };
        (StreamBody::new(gate.map_ok(|()| frames).try_flatten_stream()).boxed_unsync(), bytes)
    }
}

impl From<message::Body> for RequestBody {
    fn from(body: message::Body) -> Self {
        if body.is_end_stream() {
            return Self::Empty;
        }
        let body = Box::pin(TimeoutBody::new(STALL_TIMEOUT, body));
        Self::Streamed(Arc::new(SharedStream { body, is_begun: false }.into()))
    }
}
