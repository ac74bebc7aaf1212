//! An HTTP/1.1 connection on a bare socket. A library client would repair or refuse the malformed
//! requests that tests need to send, and would hide how a connection ended.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use super::{PATIENCE, Reply, Request};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("could not connect: {0}")]
    Connect(io::Error),
    /// Closed or reset before the first byte of a reply.
    #[error("closed with no reply")]
    NoReply,
    #[error("the reply was cut off or malformed: {0}")]
    BadReply(#[from] io::Error),
    #[error("no complete reply within {PATIENCE:?}")]
    Hung,
}

/// Kept alive between requests. Dropping it is how a client leaves.
pub struct Connection {
    peer: SocketAddr,
    reader: Reader,
    writer: OwnedWriteHalf,
}

impl Connection {
    pub async fn open(peer: SocketAddr) -> Result<Self, Failure> {
        let stream = TcpStream::connect(peer).await.map_err(Failure::Connect)?;
        stream.set_nodelay(true).map_err(Failure::Connect)?;
        let (reader, writer) = stream.into_split();
        Ok(Self { peer, reader: Reader(BufReader::new(reader)), writer })
    }

    pub async fn send(&mut self, request: &Request) -> Result<Reply, Failure> {
        let wire = request.encode(self.peer);
        // A server may answer and hang up before it has read the body, so the reply is read
        // meanwhile and alone decides the outcome.
        let write = async {
            let _ = self.writer.write_all(&wire).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = write => never,
            reply = self.reader.reply(&request.method) => reply,
        }
    }

    /// Sends any bytes, such as a part of [`Request::encode`], and waits for no reply.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await
    }

    /// Shuts the sending side, as `nc -N` does at the end of its input.
    pub async fn half_close(&mut self) {
        self.writer.shutdown().await.unwrap();
    }

    /// The reply to what [`Self::write`] sent, which must not have been a HEAD request.
    pub async fn reply(&mut self) -> Result<Reply, Failure> {
        self.reader.reply("POST").await
    }
}

struct Reader(BufReader<OwnedReadHalf>);

impl Reader {
    async fn reply(&mut self, method: &str) -> Result<Reply, Failure> {
        tokio::time::timeout(PATIENCE, self.final_reply(method)).await.unwrap_or(Err(Failure::Hung))
    }

    async fn final_reply(&mut self, method: &str) -> Result<Reply, Failure> {
        loop {
            if matches!(self.0.fill_buf().await, Ok([]) | Err(_)) {
                return Err(Failure::NoReply);
            }
            let mut reply = self.head().await?;
            if reply.status < 200 {
                continue;
            }
            if method != "HEAD" && !matches!(reply.status, 204 | 304) {
                reply.body = self.body(&reply).await?;
            }
            return Ok(reply);
        }
    }

    async fn head(&mut self) -> io::Result<Reply> {
        let line = self.line().await?;
        let status = line.split(' ').nth(1).and_then(|code| code.parse().ok());
        let mut reply = Reply {
            status: status.ok_or_else(|| malformed(&line))?,
            headers: Vec::new(),
            body: Vec::new(),
        };
        loop {
            let line = self.line().await?;
            if line.is_empty() {
                return Ok(reply);
            }
            let (name, value) = line.split_once(':').ok_or_else(|| malformed(&line))?;
            reply.headers.push((name.into(), value.trim().into()));
        }
    }

    async fn body(&mut self, head: &Reply) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        if head.header("transfer-encoding").is_some() {
            loop {
                let line = self.line().await?;
                let size = usize::from_str_radix(&line, 16).map_err(|_| malformed(&line))?;
                if size == 0 {
                    break;
                }
                self.append(size, &mut body).await?;
                self.line().await?;
            }
            while !self.line().await?.is_empty() {}
        } else if let Some(length) = head.header("content-length") {
            let size = length.parse().map_err(|_| malformed(length))?;
            self.append(size, &mut body).await?;
        } else {
            self.0.read_to_end(&mut body).await?;
        }
        Ok(body)
    }

    async fn append(&mut self, size: usize, body: &mut Vec<u8>) -> io::Result<()> {
        let start = body.len();
        body.resize(start + size, 0);
        self.0.read_exact(&mut body[start..]).await.map(drop)
    }

    async fn line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).await?;
        let line = line.strip_suffix(b"\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(String::from_utf8_lossy(line).into_owned())
    }
}

fn malformed(text: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("unexpected {text:?}"))
}
