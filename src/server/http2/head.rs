//! Gives an HTTP/2 request the head that it would have in HTTP/1.1, which is all that the routes
//! and the cluster know.

use http::header::{CONTENT_LENGTH, COOKIE, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use hyper::body::Body;

use crate::server::handler::MAX_HEADERS;

#[derive(Debug, thiserror::Error)]
pub(super) enum BadHead {
    #[error("the request has more than {MAX_HEADERS} headers")]
    TooManyHeaders,
    #[error("the request has no path")]
    NoPath,
}

impl BadHead {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooManyHeaders => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::NoPath => StatusCode::BAD_REQUEST,
        }
    }
}

pub(super) fn to_http1(request: &mut Request<impl Body>) -> Result<(), BadHead> {
    if request.headers().len() > MAX_HEADERS {
        return Err(BadHead::TooManyHeaders);
    }
    let uri = std::mem::take(request.uri_mut()).into_parts();
    let path = uri.path_and_query.filter(|it| it.as_str().starts_with('/') || it == "*");
    *request.uri_mut() = Uri::from(path.ok_or(BadHead::NoPath)?);

    let has_body = !request.body().is_end_stream();
    let headers = request.headers_mut();
    if let Some(host) = uri.authority.and_then(|it| HeaderValue::from_str(it.as_str()).ok()) {
        headers.insert(HOST, host);
    }
    join_cookies(headers);
    // HTTP/1.1 takes a request with neither header to have no body.
    if has_body && !headers.contains_key(CONTENT_LENGTH) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    Ok(())
}

/// HTTP/2 may split `Cookie` into one header for each pair. HTTP/1.1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    let pairs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if pairs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&pairs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}
