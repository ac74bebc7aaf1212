//! The bodies of calls to the cluster.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;

use crate::engine::BatchBody;

/// A clone is the same body, not a copy. A connection that fails reads nothing of it, so the call
/// can then be offered to another node.
#[derive(Clone, Default)]
pub enum RequestBody {
    #[default]
    Empty,
    Batch(Arc<Mutex<BatchBody>>),
    Streamed(Arc<Mutex<Incoming>>),
}

impl From<BatchBody> for RequestBody {
    fn from(body: BatchBody) -> Self {
        Self::Batch(Arc::new(body.into()))
    }
}

impl From<Incoming> for RequestBody {
    fn from(body: Incoming) -> Self {
        if body.is_end_stream() { Self::Empty } else { Self::Streamed(Arc::new(body.into())) }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &*self {
            Self::Empty => Poll::Ready(None),
            Self::Batch(body) => {
                Poll::Ready(body.lock().next().map(|piece| Ok(Frame::data(piece))))
            }
            Self::Streamed(body) => Pin::new(&mut *body.lock()).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Empty => SizeHint::with_exact(0),
            // With a length, a batch that is too large is refused before any of it is written.
            Self::Batch(body) => SizeHint::with_exact(body.lock().remaining_bytes() as u64),
            Self::Streamed(body) => body.lock().size_hint(),
        }
    }
}

/// Copies frames as they come, so that a large reply is not held once in frames and once whole.
pub(super) async fn read_whole(
    body: Incoming,
    limit: usize,
) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
    let mut whole = Vec::with_capacity(limit.min(body.size_hint().lower() as usize));
    let mut body = Limited::new(body, limit);
    while let Some(frame) = body.frame().await {
        whole.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
    }
    Ok(whole.into())
}
