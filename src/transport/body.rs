//! The bodies of calls to the cluster.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::{HeaderValue, Request};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use tower::BoxError;
use tower_http::timeout::TimeoutBody;

use crate::bulk::ReplyBuffer;
use crate::engine::BatchBody;
use crate::message;

/// How long a `100 Continue` is awaited. Some gateways never send one.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the client of a forwarded call may pause in its body.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// A clone is the same body, not a copy. A connection that fails reads nothing of it, so the call
/// can then be offered to another node.
#[derive(Clone, Default)]
pub enum RequestBody {
    #[default]
    Empty,
    Batch(Arc<Mutex<BatchPieces>>),
    Streamed(Arc<Mutex<Pin<Box<TimeoutBody<message::Body>>>>>),
}

pub struct BatchPieces {
    body: BatchBody,
    expect: Option<ExpectContinue>,
}

struct ExpectContinue {
    go_ahead: CancellationToken,
    /// Gives `None` if the call has ended meanwhile.
    opened: Pin<Box<dyn Future<Output = Option<()>> + Send>>,
}

impl RequestBody {
    /// With `asks_first`, the body waits for a `100 Continue`, and is never sent once the guard
    /// has been dropped.
    pub(super) fn batch(body: BatchBody, asks_first: bool) -> (Self, Option<DropGuard>) {
        let expect = asks_first.then(|| {
            let (go_ahead, ended) = (CancellationToken::new(), CancellationToken::new());
            let signal = go_ahead.clone();
            let wait =
                async move { _ = tokio::time::timeout(CONTINUE_TIMEOUT, signal.cancelled()).await };
            (
                ExpectContinue {
                    go_ahead,
                    opened: Box::pin(ended.clone().run_until_cancelled_owned(wait)),
                },
                ended.drop_guard(),
            )
        });
        let (expect, guard) = expect.unzip();
        (Self::Batch(Arc::new(BatchPieces { body, expect }.into())), guard)
    }
}

/// Makes the request ask for the go-ahead that its body waits for, if it does.
pub(super) fn ask_first(request: &mut Request<RequestBody>) {
    let RequestBody::Batch(pieces) = request.body() else { return };
    let Some(go_ahead) = pieces.lock().expect.as_ref().map(|expect| expect.go_ahead.clone()) else {
        return;
    };
    request.headers_mut().insert(EXPECT, HeaderValue::from_static("100-continue"));
    hyper::ext::on_informational(request, move |_| go_ahead.cancel());
}

impl From<message::Body> for RequestBody {
    fn from(body: message::Body) -> Self {
        if body.is_end_stream() {
            return Self::Empty;
        }
        Self::Streamed(Arc::new(Box::pin(TimeoutBody::new(STALL_TIMEOUT, body)).into()))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &*self {
            Self::Empty => Poll::Ready(None),
            Self::Batch(pieces) => {
                let BatchPieces { body, expect } = &mut *pieces.lock();
                if let Some(ExpectContinue { opened, .. }) = expect {
                    let is_wanted = ready!(opened.as_mut().poll(context)).is_some();
                    *expect = None;
                    if !is_wanted {
                        return Poll::Ready(Some(Err("answered before it was sent".into())));
                    }
                }
                Poll::Ready(body.next().map(|piece| Ok(Frame::data(piece))))
            }
            Self::Streamed(body) => body.lock().as_mut().poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Empty => SizeHint::with_exact(0),
            // With a length, a batch that is too large is refused before any of it is written.
            Self::Batch(pieces) => {
                SizeHint::with_exact(pieces.lock().body.remaining_bytes() as u64)
            }
            Self::Streamed(body) => body.lock().size_hint(),
        }
    }
}

/// Copies frames as they come, so that a large reply is not held once in frames and once whole.
pub async fn read_whole(
    mut body: message::Body,
    mut whole: ReplyBuffer,
) -> Result<Bytes, BoxError> {
    whole.expect(body.size_hint().lower() as usize);
    while let Some(frame) = body.frame().await {
        whole.push(frame?.data_ref().map_or(&[], |data| data))?;
    }
    Ok(whole.finish())
}
