//! Whole HTTP messages, free of any connection.

use std::io::{self, Read};

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use percent_encoding::percent_decode_str;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    /// Path and query exactly as sent.
    pub target: String,
    pub headers: HeaderMap,
    /// As sent, so possibly compressed.
    pub body: Bytes,
}

impl Request {
    /// A request labelled as JSON, which the servers also accept for bulks.
    pub fn new(method: Method, target: impl Into<String>, body: impl Into<Bytes>) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Self { method, target: target.into(), headers, body: body.into() }
    }

    /// `POST /_bulk`.
    pub fn bulk(body: impl Into<Bytes>) -> Self {
        Self::new(Method::POST, "/_bulk", body)
    }

    /// Sets a header.
    ///
    /// # Panics
    /// If the name or the value is not allowed in a header.
    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.insert(name, value.parse().expect("a valid header value"));
        self
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn path(&self) -> &str {
        self.target.split_once('?').map_or(&self.target, |(path, _)| path)
    }

    pub fn query(&self) -> &str {
        self.target.split_once('?').map_or("", |(_, query)| query)
    }

    /// The decoded value of a query parameter; the last one wins.
    pub fn param(&self, name: &str) -> Option<String> {
        let pairs = form_urlencoded::parse(self.query().as_bytes());
        pairs.filter(|(key, _)| key == name).last().map(|(_, value)| value.into_owned())
    }

    pub fn is_bulk(&self) -> bool {
        let path = self.path().trim_end_matches('/');
        matches!(self.method, Method::POST | Method::PUT)
            && path.ends_with("/_bulk")
            && path.matches('/').count() <= 2
    }

    pub(crate) fn segments(&self) -> Vec<String> {
        let segments = self.path().split('/').filter(|segment| !segment.is_empty());
        segments.map(|raw| percent_decode_str(raw).decode_utf8_lossy().into_owned()).collect()
    }

    /// The index that a bulk's URL names.
    pub(crate) fn default_index(&self) -> Option<String> {
        let mut segments = self.segments();
        if segments.len() == 2 { Some(segments.swap_remove(0)) } else { self.param("index") }
    }

    /// The body without its content encoding. Inflating stops one byte past `limit`.
    pub fn inflated(&self, limit: usize) -> io::Result<Bytes> {
        let reader: Box<dyn Read> = match self.header(CONTENT_ENCODING.as_str()) {
            Some("gzip" | "x-gzip") => Box::new(MultiGzDecoder::new(&self.body[..])),
            Some("deflate") => Box::new(ZlibDecoder::new(&self.body[..])),
            _ => return Ok(self.body.clone()),
        };
        let mut plain = Vec::new();
        reader.take((limit as u64).saturating_add(1)).read_to_end(&mut plain)?;
        Ok(plain.into())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// A reply labelled as JSON.
    pub fn new(status: u16, body: impl Into<Bytes>) -> Self {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json; charset=UTF-8"));
        Self { status, headers, body: body.into() }
    }

    /// What a load balancer says when it stops waiting for the node.
    pub fn gateway_timeout() -> Self {
        let mut reply = Self::new(504, "<html><body><h1>504 Gateway Time-out</h1></body></html>\n");
        reply.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/html"));
        reply
    }

    /// The body as JSON, or null if it is something else.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The status of each item of a bulk reply, in order.
    pub fn item_statuses(&self) -> Vec<u16> {
        let json = self.json();
        let items = json["items"].as_array().into_iter().flatten();
        items
            .filter_map(|item| item.as_object()?.values().next()?["status"].as_u64())
            .map(|status| status as u16)
            .collect()
    }
}

/// How an exchange ends, as the client sees it.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Reply(Reply),
    /// The head and half of this reply's body arrive, then the connection closes.
    CutOff(Reply),
    /// The connection closes with no reply.
    Close,
}
