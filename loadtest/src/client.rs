//! A minimal HTTP/1.1 client: one write per request, and no allocation for a reply.
//!
//! The load generator shares its cores with what it measures, which rules out a general client.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::Error;
use crate::message::{Reply, Request};
use crate::server::MAX_BODY;

/// Headers that describe one connection and are never copied to another.
const PER_HOP: [HeaderName; 5] = [CONNECTION, CONTENT_LENGTH, EXPECT, HOST, TRANSFER_ENCODING];
const MAX_HEADERS: usize = 100;

/// A base URL, with the headers that every request to it carries.
#[derive(Clone)]
pub struct Endpoint {
    url: String,
    authority: String,
    host: String,
    port: u16,
    prefix: String,
    headers: HeaderMap,
    tls: Option<TlsConnector>,
}

impl Endpoint {
    /// An `https` URL is verified against the system's roots.
    pub fn new(url: &str) -> Result<Self, Error> {
        Self::with_ca(url, None)
    }

    /// Trusts the certificates in the PEM file `ca`, if given, instead of the system's.
    pub fn with_ca(url: &str, ca: Option<&Path>) -> Result<Self, Error> {
        if url.contains('@') {
            return Err(Error::Setting(
                "give credentials with --user or --api-key, not in the URL".into(),
            ));
        }
        let invalid = || Error::Setting(format!("`{url}` is not an http:// or https:// URL"));
        let uri: Uri = url.parse().map_err(|_| invalid())?;
        let (tls, default_port) = match uri.scheme_str() {
            Some("http") => (None, 80),
            Some("https") => (Some(connector(ca)?), 443),
            _ => return Err(invalid()),
        };
        let authority = uri.authority().ok_or_else(invalid)?;
        Ok(Self {
            url: url.trim_end_matches('/').to_owned(),
            authority: authority.to_string(),
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: authority.port_u16().unwrap_or(default_port),
            prefix: uri.path().trim_end_matches('/').to_owned(),
            headers: HeaderMap::new(),
            tls,
        })
    }

    pub fn with_header(mut self, name: &str, value: &str) -> Result<Self, Error> {
        let invalid =
            || Error::Setting(format!("header `{name}` has characters that HTTP does not allow"));
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        self.headers.append(name, HeaderValue::try_from(value).map_err(|_| invalid())?);
        Ok(self)
    }

    pub fn has_header(&self, name: &str) -> bool {
        self.headers.contains_key(name)
    }

    /// Another URL with the same headers.
    pub fn at(&self, url: &str) -> Result<Self, Error> {
        Ok(Self { headers: self.headers.clone(), ..Self::new(url)? })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Sends one request on a connection of its own, with no time limit.
    pub async fn send(&self, request: &Request) -> Result<Reply, Error> {
        self.connect().await?.send(self, request).await
    }

    pub async fn connect(&self) -> Result<Connection, Error> {
        let open = async {
            let tcp = TcpStream::connect((&*self.host, self.port)).await?;
            tcp.set_nodelay(true)?;
            let Some(tls) = &self.tls else {
                return Ok(Box::new(tcp) as Box<dyn Stream>);
            };
            let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
            Ok(Box::new(tls.connect(name, tcp).await?))
        };
        let stream = open.await.map_err(|cause| Error::Connect { url: self.url.clone(), cause })?;
        Ok(Connection { stream, buffer: Vec::new(), reusable: true })
    }

    /// The request as it goes over the wire.
    pub(crate) fn encode(&self, request: &Request) -> Vec<u8> {
        let Request { method, target, headers, body } = request;
        let (prefix, host, length) = (&self.prefix, &self.authority, body.len());
        let mut wire = Vec::with_capacity(256 + length);
        let head = format!(
            "{method} {prefix}{target} HTTP/1.1\r\nhost: {host}\r\ncontent-length: {length}\r\n"
        );
        wire.extend_from_slice(head.as_bytes());
        let own = self.headers.iter().filter(|(name, _)| !headers.contains_key(*name));
        for (name, value) in own.chain(headers).filter(|(name, _)| !PER_HOP.contains(name)) {
            for part in [name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"] {
                wire.extend_from_slice(part);
            }
        }
        wire.extend_from_slice(b"\r\n");
        wire.extend_from_slice(body);
        wire
    }
}

fn connector(ca: Option<&Path>) -> Result<TlsConnector, Error> {
    let certificates = match ca {
        None => rustls_native_certs::load_native_certs().certs,
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| Error::Setting(format!("cannot read {}: {error}", path.display())))?,
    };
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Setting(error.to_string()))?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// One keep-alive connection.
pub struct Connection {
    stream: Box<dyn Stream>,
    buffer: Vec<u8>,
    reusable: bool,
}

pub(crate) struct RawReply<'a> {
    pub status: u16,
    head: &'a [u8],
    pub body: &'a [u8],
}

enum Framing {
    Length(usize),
    Chunked,
    UntilClose,
}

struct Head {
    length: usize,
    status: u16,
    framing: Framing,
    closes: bool,
}

impl Connection {
    /// False after an error, an abandoned exchange or `Connection: close`.
    pub fn is_reusable(&self) -> bool {
        self.reusable
    }

    pub async fn send(&mut self, endpoint: &Endpoint, request: &Request) -> Result<Reply, Error> {
        let raw = self.exchange(&endpoint.encode(request)).await?;
        let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut slots);
        parsed.parse(raw.head).map_err(|error| Error::Reply(error.to_string()))?;
        let headers = parsed.headers.iter().filter_map(|header| {
            let name =
                HeaderName::try_from(header.name).ok().filter(|name| !PER_HOP.contains(name))?;
            Some((name, HeaderValue::from_bytes(header.value).ok()?))
        });
        Ok(Reply {
            status: raw.status,
            headers: headers.collect(),
            body: Bytes::copy_from_slice(raw.body),
        })
    }

    pub(crate) async fn exchange(&mut self, wire: &[u8]) -> Result<RawReply<'_>, Error> {
        self.reusable = false;
        self.buffer.clear();
        // A server may refuse a body and close before it is all sent; its reply still counts.
        let sent = self.stream.write_all(wire).await.and(self.stream.flush().await);
        let head = loop {
            self.fill().await?;
            if let Some(head) = read_head(&self.buffer)? {
                break head;
            }
        };
        let bodiless = wire.starts_with(b"HEAD ") || matches!(head.status, 204 | 304);
        let body = match head.framing {
            _ if bodiless => 0..0,
            Framing::Length(length) => {
                self.fill_to(head.length.saturating_add(length)).await?;
                head.length..head.length + length
            }
            Framing::Chunked => self.read_chunks(head.length).await?,
            Framing::UntilClose => {
                (&mut self.stream).take(MAX_BODY as u64).read_to_end(&mut self.buffer).await?;
                head.length..self.buffer.len()
            }
        };
        self.reusable = sent.is_ok()
            && !head.closes
            && (bodiless || !matches!(head.framing, Framing::UntilClose));
        Ok(RawReply {
            status: head.status,
            head: &self.buffer[..head.length],
            body: &self.buffer[body],
        })
    }

    /// Moves the chunks together, so that the body is one slice from `start`.
    async fn read_chunks(&mut self, start: usize) -> Result<Range<usize>, Error> {
        let (mut read, mut end) = (start, start);
        loop {
            let parsed = httparse::parse_chunk_size(&self.buffer[read..]);
            let httparse::Status::Complete((line, size)) =
                parsed.map_err(|error| Error::Reply(error.to_string()))?
            else {
                self.fill().await?;
                continue;
            };
            let (data, size) = (read + line, size.min(MAX_BODY as u64) as usize);
            read = data + size + 2;
            self.fill_to(read).await?;
            if size == 0 {
                return Ok(start..end);
            }
            self.buffer.copy_within(data..data + size, end);
            end += size;
        }
    }

    async fn fill_to(&mut self, length: usize) -> Result<(), Error> {
        if length > MAX_BODY {
            return Err(Error::Reply(format!("longer than {MAX_BODY} bytes")));
        }
        while self.buffer.len() < length {
            self.fill().await?;
        }
        Ok(())
    }

    async fn fill(&mut self) -> io::Result<()> {
        self.buffer.reserve(4096);
        match self.stream.read_buf(&mut self.buffer).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}

fn read_head(buffer: &[u8]) -> Result<Option<Head>, Error> {
    let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut slots);
    let httparse::Status::Complete(length) =
        parsed.parse(buffer).map_err(|error| Error::Reply(error.to_string()))?
    else {
        return Ok(None);
    };
    let header = |name: &str| {
        parsed
            .headers
            .iter()
            .find(|header| header.name.eq_ignore_ascii_case(name))
            .map(|header| header.value)
    };
    let framing = match header("content-length") {
        Some(value) => {
            let length = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
            Framing::Length(length.ok_or_else(|| Error::Reply("bad Content-Length".into()))?)
        }
        None if header("transfer-encoding").is_some() => Framing::Chunked,
        None => Framing::UntilClose,
    };
    let closes = header("connection").is_some_and(|value| value.eq_ignore_ascii_case(b"close"));
    Ok(Some(Head { length, status: parsed.code.unwrap_or_default(), framing, closes }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pipe of three bytes splits the reply at every awkward place.
    async fn body_of(reply: &'static [u8]) -> Result<(Vec<u8>, bool), Error> {
        let (near, mut far) = tokio::io::duplex(3);
        tokio::spawn(async move {
            far.read_u8().await?;
            far.write_all(reply).await
        });
        let mut connection =
            Connection { stream: Box::new(near), buffer: Vec::new(), reusable: true };
        let body = connection.exchange(b"x").await?.body.to_vec();
        Ok((body, connection.is_reusable()))
    }

    #[tokio::test]
    async fn reads_each_framing_and_notices_a_short_body() {
        let chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\na\r\n0123456789\r\n0\r\n\r\n";
        assert_eq!(body_of(chunked).await.unwrap(), (b"ab0123456789".to_vec(), true));
        assert_eq!(body_of(b"HTTP/1.1 200 OK\r\n\r\nabc").await.unwrap(), (b"abc".to_vec(), false));
        let short = body_of(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nabc").await;
        assert!(matches!(short, Err(Error::Lost(_))));
    }
}
