//! HTTP bodies, and the replies that the proxy generates itself.

mod body;
mod window;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

pub use self::body::{Body, inflate};
use crate::bulk::{Shape, error_body, error_object};

const JSON: HeaderValue = HeaderValue::from_static("application/json; charset=UTF-8");
const ECHOED: [HeaderName; 2] =
    [HeaderName::from_static("x-opaque-id"), HeaderName::from_static("x-request-id")];

/// In a reply's extensions: the connection is closed instead of sending it.
#[derive(Clone, Copy)]
pub struct HangUp;

/// The headers that the cluster returns to whoever sent them.
pub struct EchoedHeaders([Option<HeaderValue>; 2]);

impl EchoedHeaders {
    pub fn of(headers: &HeaderMap) -> Self {
        // Comparing a few names is cheaper than hashing one.
        Self(ECHOED.map(|name| Some(headers.iter().find(|it| *it.0 == name)?.1.clone())))
    }

    /// Sets them on a reply, and removes any that belong to another client's request.
    pub fn apply(self, headers: &mut HeaderMap) {
        for (name, value) in ECHOED.into_iter().zip(self.0) {
            match value {
                Some(value) => _ = headers.insert(name, value),
                None if headers.keys().any(|it| *it == name) => _ = headers.remove(name),
                None => {}
            }
        }
    }
}

pub fn own_failure(status: StatusCode, kind: &str, reason: &str) -> Response<Body> {
    failure(status, &error_object(kind, reason, None), &Shape::default())
}

pub fn failure(status: StatusCode, error: &str, shape: &Shape) -> Response<Body> {
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, JSON)]);
    if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    let body = error_body(status.as_u16(), error);
    build(status, headers, shape.render_error(body.as_bytes()).into_owned().into())
}

pub fn build(status: StatusCode, mut headers: HeaderMap, body: Body) -> Response<Body> {
    // Items that the proxy generated have no upstream reply to take a content type from.
    if status == StatusCode::OK && !headers.contains_key(CONTENT_TYPE) {
        headers.insert(CONTENT_TYPE, JSON);
    }
    let mut response = Response::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}
