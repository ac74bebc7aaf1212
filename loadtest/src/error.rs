use std::io;
use std::net::SocketAddr;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot connect to {url}: {cause}{}", hint(cause.to_string().contains("UnknownIssuer"), "give its CA with --ca"))]
    Connect { url: String, cause: io::Error },
    #[error("connection lost: {0}")]
    Lost(#[from] io::Error),
    #[error("timed out waiting for {0}")]
    Timeout(String),
    #[error("{call} answered {status}: {body}{}", hint(*status == 401, "check --user or --api-key"))]
    Status { call: String, status: u16, body: String },
    #[error("unreadable reply: {0}")]
    Reply(String),
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    Process(String),
    #[error("interrupted")]
    Interrupted,
}

fn hint(applies: bool, remedy: &str) -> String {
    if applies { format!("; {remedy}") } else { String::new() }
}
