//! The admin port. It is read-only.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;

use bytes::Bytes;
use http::header::{
    ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;
use hyper::service::Service;
use tokio_util::sync::CancellationToken;

use super::exposition::Exposition;
use super::watch::Watch;
use crate::bulk::Filter;
use crate::message::{Body, build};

/// The path, the type and the text of each of the dashboard's files.
const DASHBOARD: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard/dashboard.css")),
    ("/dashboard.js", "text/javascript; charset=utf-8", include_str!("dashboard/dashboard.js")),
];
const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
/// The dashboard shows names that clients chose. Should one ever become markup, it can run nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' data:";

type Page = (StatusCode, &'static str, Bytes);

#[derive(Clone)]
pub struct Admin {
    pub watch: Arc<Watch>,
    pub exposition: Arc<Exposition>,
    pub draining: CancellationToken,
}

impl Admin {
    fn page(&self, uri: &Uri) -> Page {
        match uri.path() {
            "/metrics" => {
                let (status, snapshot) = self.watch.status();
                (StatusCode::OK, PROMETHEUS, self.exposition.render(&snapshot, &status).into())
            }
            "/status" => self.status(uri.query().unwrap_or("")),
            // Readiness ignores the cluster: while that is away, holding clients is the job.
            "/readyz" if self.draining.is_cancelled() => {
                (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".into())
            }
            "/readyz" | "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            path => match DASHBOARD.iter().find(|(own, ..)| *own == path) {
                Some((_, content_type, text)) => (StatusCode::OK, content_type, (*text).into()),
                None => (
                    StatusCode::NOT_FOUND,
                    TEXT,
                    "the pages here are /, /status, /metrics, /healthz and /readyz\n".into(),
                ),
            },
        }
    }

    fn status(&self, query: &str) -> Page {
        let paths =
            form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "filter_path");
        let Ok(filter) = Filter::parse(&paths.unwrap_or_default().1) else {
            return (
                StatusCode::BAD_REQUEST,
                TEXT,
                "expected a filter_path such as diagnosis.state,limit\n".into(),
            );
        };
        let status = self.watch.status().0;
        let mut json = match filter {
            Some(filter) => {
                filter.apply_to_object(&serde_json::to_vec(&status).unwrap_or_default())
            }
            None => serde_json::to_vec_pretty(&status).unwrap_or_default(),
        };
        json.push(b'\n');
        (StatusCode::OK, "application/json", json.into())
    }
}

impl Service<Request<Incoming>> for Admin {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (status, content_type, page) = match *request.method() {
            Method::GET | Method::HEAD => self.page(request.uri()),
            _ => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "the admin port is read-only\n".into()),
        };
        let headers = [
            (CONTENT_TYPE, content_type),
            (ALLOW, "GET, HEAD"),
            (CACHE_CONTROL, "no-cache"),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        let headers = HeaderMap::from_iter(
            headers.map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
        ready(Ok(build(status, headers, page.into())))
    }
}
