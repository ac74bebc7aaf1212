//! A layer on forwarded calls that notices when one changes a template, a pipeline or an index.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;

use crate::ingest::Ingest;
use crate::targets::Change;

#[derive(Clone)]
pub(super) struct NoticeChanges<S> {
    pub inner: S,
    pub ingest: Arc<Ingest>,
}

impl<S, In, Out> Service<Request<In>> for NoticeChanges<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let change =
            Change::of(request.method(), request.uri().path()).map(|it| (it, self.ingest.clone()));
        let response = self.inner.call(request);
        Box::pin(async move {
            let response = response.await?;
            // Before the client hears of it, so that its next write is judged by the new facts.
            // A refused call counts for nothing, or anyone could empty the caches.
            if let Some((change, ingest)) = change.filter(|_| response.status().is_success()) {
                ingest.note_change(&change);
            }
            Ok(response)
        })
    }
}
