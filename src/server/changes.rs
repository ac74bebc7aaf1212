//! A layer on forwarded calls that notices when one changes a template, a pipeline or an index.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;

use crate::ingest::Ingest;
use crate::message::{Body, Responding};
use crate::targets::Change;

#[derive(Clone)]
pub(super) struct NoticeChanges<S> {
    pub inner: S,
    pub ingest: Arc<Ingest>,
}

impl<S, In> Service<Request<In>> for NoticeChanges<S>
where
    S: Service<Request<In>, Error = Infallible, Future = Responding>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Responding;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Responding {
        let Some(change) = Change::of(request.method(), request.uri().path()) else {
            return self.inner.call(request);
        };
        let (response, ingest) = (self.inner.call(request), self.ingest.clone());
        Box::pin(async move {
            let response = response.await?;
            // Before the client hears of it, so that its next write is judged by the new facts.
            // A refused call counts for nothing, or anyone could empty the caches.
            if response.status().is_success() {
                ingest.note_change(&change);
            }
            Ok(response)
        })
    }
}
