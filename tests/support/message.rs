//! HTTP/1.1 requests and replies as plain data. Nothing is validated, encoded or normalised.

use std::fmt;
use std::net::SocketAddr;

use serde_json::Value;

use super::{Connection, Failure};

#[derive(Clone)]
pub struct Request {
    pub method: String,
    /// Path and query, written to the wire as they are.
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// Bytes per chunk; `None` sends a `Content-Length`.
    pub chunk_size: Option<usize>,
}

impl Request {
    pub fn new(method: &str, target: impl Into<String>) -> Self {
        Self {
            method: method.to_owned(),
            target: target.into(),
            headers: Vec::new(),
            body: Vec::new(),
            chunk_size: None,
        }
    }

    pub fn get(target: impl Into<String>) -> Self {
        Self::new("GET", target)
    }

    /// A POST of `application/x-ndjson`.
    pub fn bulk(target: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self::new("POST", target).header("Content-Type", "application/x-ndjson").body(body)
    }

    /// Sets a header, replacing any of the same name. `Host`, `Content-Length` and
    /// `Transfer-Encoding` are supplied unless set here.
    pub fn header(self, name: &str, value: &str) -> Self {
        let mut request = self.without_header(name);
        request.headers.push((name.to_owned(), value.to_owned()));
        request
    }

    pub fn without_header(mut self, name: &str) -> Self {
        self.headers.retain(|(held, _)| !held.eq_ignore_ascii_case(name));
        self
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }

    pub fn json(self, body: &Value) -> Self {
        self.header("Content-Type", "application/json").body(body.to_string())
    }

    pub fn chunked(mut self, chunk_size: usize) -> Self {
        self.chunk_size = Some(chunk_size);
        self
    }

    /// Sends on a connection of its own.
    pub async fn try_send(&self, to: SocketAddr) -> Result<Reply, Failure> {
        Connection::open(to).await?.send(self).await
    }

    /// Like [`Self::try_send`], for when a missing reply fails the test.
    pub async fn send(&self, to: SocketAddr) -> Reply {
        self.try_send(to)
            .await
            .unwrap_or_else(|failure| panic!("{} {to}{}: {failure}", self.method, self.target))
    }

    /// The whole request as it goes on the wire.
    pub fn encode(&self, host: SocketAddr) -> Vec<u8> {
        let mut head = format!("{} {} HTTP/1.1\r\n", self.method, self.target);
        let framing = match self.chunk_size {
            Some(_) => Some(("Transfer-Encoding", "chunked".to_owned())),
            None if self.body.is_empty() && matches!(&*self.method, "GET" | "HEAD") => None,
            None => Some(("Content-Length", self.body.len().to_string())),
        };
        for (name, value) in [("Host", host.to_string())].into_iter().chain(framing) {
            if find_header(&self.headers, name).is_none() {
                head += &format!("{name}: {value}\r\n");
            }
        }
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        head += "\r\n";

        let mut wire = head.into_bytes();
        match self.chunk_size {
            None => wire.extend_from_slice(&self.body),
            Some(size) => {
                for chunk in self.body.chunks(size) {
                    wire.extend_from_slice(format!("{:x}\r\n", chunk.len()).as_bytes());
                    wire.extend_from_slice(chunk);
                    wire.extend_from_slice(b"\r\n");
                }
                wire.extend_from_slice(b"0\r\n\r\n");
            }
        }
        wire
    }
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    /// In wire order, with names in the case they were sent in.
    pub headers: Vec<(String, String)>,
    /// Without chunk framing, but still compressed if it was sent so.
    pub body: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        find_header(&self.headers, name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_slice(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("reply is not JSON ({error}): {self:?}"),
        }
    }

    /// Each bulk item, in order, without the op that wraps it.
    #[track_caller]
    pub fn items(&self) -> Vec<Value> {
        let unwrap = |item: &Value| item.as_object()?.values().next().cloned();
        match self.json()["items"].as_array().and_then(|items| items.iter().map(unwrap).collect()) {
            Some(items) => items,
            None => panic!("not a bulk reply: {self:?}"),
        }
    }

    #[track_caller]
    pub fn item_statuses(&self) -> Vec<u64> {
        self.items().iter().map(|item| item["status"].as_u64().expect("a status")).collect()
    }

    #[track_caller]
    pub fn item_ids(&self) -> Vec<String> {
        self.items().iter().map(|item| item["_id"].as_str().expect("an id").into()).collect()
    }

    /// Checks the status of each item, and shows the whole reply if one differs.
    #[track_caller]
    pub fn assert_items(&self, statuses: &[u64]) {
        assert_eq!((self.status, &*self.item_statuses()), (200, statuses), "{self:?}");
    }
}

pub fn ndjson(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

fn find_header<'a>(headers: &'a [(String, String)], name: &str) -> Option<&'a str> {
    headers
        .iter()
        .find(|(held, _)| held.eq_ignore_ascii_case(name))
        .map(|(_, value)| value.as_str())
}

/// Enough of a body to recognise it in a failure message, on one line.
fn excerpt(body: &[u8]) -> String {
    const SHOWN: usize = 1500;
    let shown = body[..body.len().min(SHOWN)].escape_ascii().to_string();
    let shown = shown.replace("\\\"", "\"");
    if body.len() > SHOWN { format!("{shown}... ({} bytes)", body.len()) } else { shown }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (method, target, headers) = (&self.method, &self.target, &self.headers);
        write!(f, "{method} {target} {headers:?} {}", excerpt(&self.body))
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (status, headers) = (self.status, &self.headers);
        write!(f, "{status} {headers:?} {}", excerpt(&self.body))
    }
}
