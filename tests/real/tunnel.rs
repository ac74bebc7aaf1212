//! A plain port on loopback that leads to a secured cluster. It relays bytes, so that tests can
//! send malformed requests on a bare socket, and put their own relays before the cluster.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{
    self, AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;

use crate::access::Access;

/// With a `login`, requests must be well framed, and those with no `Authorization` get that one.
/// The tunnel has a thread of its own and lasts as long as the process, since tests share it.
pub fn open(access: &'static Access, login: Option<&'static str>) -> SocketAddr {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let (entrance, exit) = (listener.local_addr().unwrap(), access.addr());
    let tls = access.has_tls().then(|| Tls::new(access));
    let serve = async move {
        let listener = TcpListener::from_std(listener).unwrap();
        loop {
            let (client, _) = listener.accept().await.expect("accepting at the tunnel");
            tokio::spawn(connect(client, exit, tls.clone(), login));
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    std::thread::spawn(move || runtime.block_on(serve));
    entrance
}

#[derive(Clone)]
struct Tls {
    connector: TlsConnector,
    name: ServerName<'static>,
}

impl Tls {
    fn new(access: &Access) -> Self {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(match &access.ca_file {
            Some(file) => {
                CertificateDer::pem_file_iter(file).expect("a CA file").flatten().collect()
            }
            None => rustls_native_certs::load_native_certs().certs,
        });
        let config = rustls::ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let host = access.url.host().expect("a host").trim_matches(['[', ']']);
        Self { connector: Arc::new(config).into(), name: host.to_owned().try_into().unwrap() }
    }
}

async fn connect(
    client: TcpStream,
    exit: SocketAddr,
    tls: Option<Tls>,
    login: Option<&str>,
) -> io::Result<()> {
    let node = TcpStream::connect(exit).await?;
    client.set_nodelay(true)?;
    node.set_nodelay(true)?;
    match tls {
        Some(tls) => relay(client, tls.connector.connect(tls.name, node).await?, login).await,
        None => relay(client, node, login).await,
    }
}

/// Ends when the node closes. It may answer and close before it has read a whole request, so a
/// failure to send ends nothing.
async fn relay(
    mut client: TcpStream,
    node: impl AsyncRead + AsyncWrite,
    login: Option<&str>,
) -> io::Result<()> {
    let (from_client, mut to_client) = client.split();
    let mut from_client = io::BufReader::with_capacity(1 << 16, from_client);
    let (mut from_node, mut to_node) = io::split(node);
    let send = async {
        if let Some(login) = login {
            while relay_request(&mut from_client, &mut to_node, login).await.is_ok() {}
        } else {
            let _ = io::copy(&mut from_client, &mut to_node).await;
        }
        let _ = to_node.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        never = send => never,
        received = io::copy(&mut from_node, &mut to_client) => received.map(drop),
    }
}

async fn relay_request(
    from: &mut (impl AsyncBufRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    login: &str,
) -> io::Result<()> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.extend(read_line(from).await?);
    }
    let text = String::from_utf8_lossy(&head).to_ascii_lowercase();
    let header = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    if header("authorization:").is_none() {
        head.truncate(head.len() - 2);
        head.extend(format!("Authorization: {login}\r\n\r\n").bytes());
    }
    to.write_all(&head).await?;
    to.flush().await?;

    if header("transfer-encoding:").is_none() {
        let length = header("content-length:").unwrap_or("0").parse().map_err(io::Error::other)?;
        return io::copy(&mut from.take(length), to).await.map(drop);
    }
    loop {
        let line = read_line(from).await?;
        to.write_all(&line).await?;
        let size = u64::from_str_radix(String::from_utf8_lossy(&line).trim(), 16);
        let size = size.map_err(io::Error::other)?;
        // With the line break that ends the chunk, or the body.
        io::copy(&mut (&mut *from).take(size + 2), to).await?;
        if size == 0 {
            return Ok(());
        }
    }
}

async fn read_line(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    match from.read_until(b'\n', &mut line).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(line),
    }
}
