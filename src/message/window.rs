//! Flow control for a streamed body: only a few of its frames may be alive at once. hyper would
//! queue far more for a client that reads slowly.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;

use crate::memory::keeping;

/// One is being written while the next is ready.
const FRAMES: usize = 2;

pub(super) struct Window {
    permits: PollSemaphore,
    /// For the frame that is awaited.
    next: Option<OwnedSemaphorePermit>,
}

impl Window {
    pub fn new() -> Self {
        Self { permits: PollSemaphore::new(Semaphore::new(FRAMES).into()), next: None }
    }

    pub fn poll_frame<B: Body<Data = Bytes>>(
        &mut self,
        context: &mut Context,
        body: Pin<&mut B>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if self.next.is_none() {
            self.next = ready!(self.permits.poll_acquire(context));
        }
        let frame = ready!(body.poll_frame(context));
        let permit = self.next.take();
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(|data| keeping(data, permit)))))
    }
}
