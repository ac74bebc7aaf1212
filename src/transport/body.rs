//! The bodies of calls to the cluster.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::Either;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tower::BoxError;
use tower_http::timeout::TimeoutBody;

use crate::message;

/// How long the client of a forwarded call may pause in its body.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub type Pieces = Box<dyn Iterator<Item = Bytes> + Send>;
type Stream = Arc<Mutex<Pin<Box<TimeoutBody<message::Body>>>>>;
/// Holds a body back until it ends. `None` means that the body is no longer wanted.
pub type Gate = BoxFuture<'static, Option<()>>;

#[derive(Clone, Default)]
pub enum RequestBody {
    #[default]
    Empty,
    /// Can be sent any number of times: `pieces` yields it afresh.
    Replayable { bytes: usize, pieces: Arc<dyn Fn() -> Pieces + Send + Sync> },
    /// Clones share one stream. A failed connect reads none of it, so another node can be tried.
    Streamed(Stream),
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

    pub(super) fn open(self, gate: Option<Gate>) -> OpenBody {
        let source = match self {
            Self::Empty => Either::Left((0, Box::new(std::iter::empty()) as Pieces)),
            Self::Replayable { bytes, pieces } => Either::Left((bytes, pieces())),
            Self::Streamed(stream) => Either::Right(stream),
        };
        OpenBody { gate, source }
    }
}

impl From<message::Body> for RequestBody {
    fn from(body: message::Body) -> Self {
        if body.is_end_stream() {
            return Self::Empty;
        }
        Self::Streamed(Arc::new(Box::pin(TimeoutBody::new(STALL_TIMEOUT, body)).into()))
    }
}

/// A body on its way to one node.
pub struct OpenBody {
    gate: Option<Gate>,
    /// Pieces come with the number of bytes that are left.
    source: Either<(usize, Pieces), Stream>,
}

impl Body for OpenBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(gate) = &mut self.gate {
            let opened = ready!(gate.as_mut().poll(context));
            self.gate = None;
            opened.ok_or("answered before it was sent")?;
        }
        match &mut self.source {
            Either::Left((bytes, pieces)) => {
                let piece = pieces.next().inspect(|piece| *bytes -= piece.len());
                Poll::Ready(piece.map(|piece| Ok(Frame::data(piece))))
            }
            Either::Right(stream) => stream.lock().as_mut().poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            // With a length, a body that is too large is refused before any of it is written.
            Either::Left((bytes, _)) => SizeHint::with_exact(*bytes as u64),
            Either::Right(stream) => stream.lock().size_hint(),
        }
    }
}
