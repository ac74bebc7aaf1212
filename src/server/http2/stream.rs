//! One HTTP/2 stream: it ends when its client resets it, or stops reading its reply.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::Response;
use hyper::body::{Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep};
use tower::BoxError;

use crate::memory::keeping;
use crate::message::Body;
use crate::server::handler::unless_hung_up;

/// A reply goes to hyper in pieces of this size, the largest frame that every client takes.
pub(super) const PIECE_BYTES: usize = 16 * 1024;

tokio::task_local! {
    /// What [`run`] shares with the handler and the reply's body, which hyper keeps inside its future.
    static STREAM: State;
}

#[derive(Default)]
struct State {
    /// The handler is to stay pending, so that hyper looks for a reset.
    is_checking_reset: Cell<bool>,
    /// When hyper took the piece that waits for the client's window.
    offered_at: Cell<Option<Instant>>,
}

/// Runs hyper's future for a stream. Dropping that resets the stream.
pub(super) async fn run(stream: impl Future<Output = ()>, unread_timeout: Duration) {
    let (mut stream, mut unread) = (pin!(stream), pin!(sleep(unread_timeout)));
    let running = poll_fn(|context| {
        // hyper looks for a reset only while the handler is pending. Without the first round, an
        // answer that comes together with a reset would count as delivered.
        for is_checking_reset in [true, false] {
            STREAM.with(|it| it.is_checking_reset.set(is_checking_reset));
            if stream.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
        }
        // TCP's own timeout does not see a client that reads its socket but withholds a window.
        let Some(offered_at) = STREAM.with(|it| it.offered_at.get()) else { return Poll::Pending };
        unread.as_mut().reset(offered_at + unread_timeout);
        unread.as_mut().poll(context)
    });
    STREAM.scope(State::default(), running).await;
}

/// Awaits a handler's reply, within [`run`]. An error resets the stream and leaves the others open.
pub(super) async fn respond(
    responding: impl Future<Output = Result<Response<Body>, Infallible>>,
    is_head: bool,
    permit: Option<OwnedSemaphorePermit>,
    unsent: Unsent,
) -> Result<Response<Pieces>, &'static str> {
    let mut responding = pin!(responding);
    let Ok(response) = poll_fn(|context| match STREAM.with(|it| it.is_checking_reset.get()) {
        true => Poll::Pending,
        false => responding.as_mut().poll(context),
    })
    .await;
    Ok(unless_hung_up(response)?.map(|body| Pieces {
        // hyper drops the body of a reply to HEAD only in HTTP/1.1.
        body: if is_head { Body::default() } else { body },
        rest: Bytes::new(),
        kept: Arc::new((permit, unsent)),
    }))
}

/// Tells whether any piece of a connection's replies has yet to be written. Each keeps a clone.
#[derive(Clone, Default)]
pub(super) struct Unsent(Arc<()>);

impl Unsent {
    pub fn is_any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A reply's body, in small copies. hyper queues what it has taken for as long as the client likes,
/// and a slice would keep the whole reply there.
pub(super) struct Pieces {
    body: Body,
    /// What is left of the body's latest frame.
    rest: Bytes,
    /// Kept until the last piece has been written.
    kept: Arc<(Option<OwnedSemaphorePermit>, Unsent)>,
}

impl hyper::body::Body for Pieces {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, rest, kept } = self.get_mut();
        STREAM.with(|it| it.offered_at.set(None));
        if rest.is_empty() {
            match ready!(Pin::new(body).poll_frame(context)?).map(Frame::into_data) {
                Some(Ok(data)) => *rest = data,
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            }
        }
        let piece = rest[..rest.len().min(PIECE_BYTES)].to_vec();
        rest.advance(piece.len());
        STREAM.with(|it| it.offered_at.set(Some(Instant::now())));
        Poll::Ready(Some(Ok(Frame::data(keeping(piece, kept.clone())))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let to_come = self.body.size_hint().exact();
        to_come.map_or_else(SizeHint::new, |it| SizeHint::with_exact(it + self.rest.len() as u64))
    }
}
