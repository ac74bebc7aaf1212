use std::io;
use std::net::SocketAddr;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot connect to {url}: {cause}")]
    Connect { url: String, cause: io::Error },
    #[error("connection lost: {0}")]
    Lost(#[from] io::Error),
    #[error("timed out waiting for {0}")]
    Timeout(String),
    #[error("{call} answered {status}: {body}")]
    Status { call: String, status: u16, body: String },
    #[error("unreadable reply: {0}")]
    Reply(String),
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    Process(String),
}
