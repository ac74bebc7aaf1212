//! The admin port. It is read-only.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;

use http::header::{ALLOW, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::service::Service;
use tokio_util::sync::CancellationToken;

use super::body::Body;
use super::respond::build;
use crate::ingest::Ingest;
use crate::observe::{Exposition, Splits, Status};

const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone)]
pub struct Admin {
    pub ingest: Arc<Ingest>,
    pub exposition: Arc<Exposition>,
    pub splits: Arc<Splits>,
    pub draining: CancellationToken,
}

impl Admin {
    fn page(&self, path: &str) -> (StatusCode, &'static str, String) {
        match path {
            "/metrics" => {
                let page = self.exposition.render(
                    &self.ingest.snapshot(),
                    &self.ingest.memory.usage(),
                    &self.ingest.catalog.targets(),
                );
                (StatusCode::OK, PROMETHEUS, page)
            }
            "/status" => {
                let status = Status::new(
                    &self.ingest.snapshot(),
                    &self.splits,
                    self.ingest.catalog.targets(),
                );
                (
                    StatusCode::OK,
                    "application/json",
                    serde_json::to_string_pretty(&status).unwrap_or_default() + "\n",
                )
            }
            // Readiness ignores the cluster: while that is away, holding clients is the job.
            "/readyz" if self.draining.is_cancelled() => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".into())
            }
            "/readyz" | "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            _ => (
                StatusCode::NOT_FOUND,
                TEXT,
                "the pages here are /status, /metrics, /healthz and /readyz\n".into(),
            ),
        }
    }
}

impl Service<Request<Incoming>> for Admin {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (status, content_type, page) = match *request.method() {
            Method::GET | Method::HEAD => self.page(request.uri().path()),
            _ => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "the admin port is read-only\n".into()),
        };
        let headers = [(CONTENT_TYPE, content_type), (ALLOW, "GET, HEAD")];
        let headers = HeaderMap::from_iter(
            headers.map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
        ready(Ok(build(status, headers, page.into())))
    }
}
