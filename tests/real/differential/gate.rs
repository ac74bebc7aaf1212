//! A TCP relay in front of the cluster that can hold requests back and remembers them. Holding
//! makes the proxy merge on any machine, without the load that would otherwise take.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{RwLock, RwLockWriteGuard};

pub struct Gate {
    addr: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Write-locked while the gate is shut.
    passage: RwLock<()>,
    is_holding: AtomicBool,
    requests: Mutex<Vec<String>>,
}

impl Gate {
    /// Its tasks end with the test's runtime.
    pub async fn open(upstream: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let gate = Self { addr: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = Arc::clone(&gate.shared);
        tokio::spawn(async move {
            while let Ok((proxy, _)) = listener.accept().await {
                tokio::spawn(relay(proxy, upstream, Arc::clone(&shared)));
            }
        });
        gate
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.addr)
    }

    /// No write reaches the cluster until the guard is dropped. Look-ups pass.
    pub async fn shut(&self) -> RwLockWriteGuard<'_, ()> {
        self.shared.is_holding.store(false, Ordering::SeqCst);
        self.shared.passage.write().await
    }

    /// Whether a write has arrived since the gate was shut.
    pub fn is_holding(&self) -> bool {
        self.shared.is_holding.load(Ordering::SeqCst)
    }

    /// The requests that the cluster has answered since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.requests.lock().unwrap())
    }
}

/// `bytes` may be the start of a request.
fn is_look_up(bytes: &[u8]) -> bool {
    let is_for_index = || memchr::memmem::find(bytes, b"filter_path=*.").is_some();
    bytes.starts_with(b"GET /_")
        || bytes.starts_with(b"POST /_index_template")
        || (bytes.starts_with(b"GET /") && is_for_index())
}

async fn relay(mut proxy: TcpStream, upstream: SocketAddr, shared: Arc<Shared>) -> io::Result<()> {
    let mut node = TcpStream::connect(upstream).await?;
    proxy.set_nodelay(true)?;
    node.set_nodelay(true)?;
    let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut request = Vec::new();
    loop {
        tokio::select! {
            read = proxy.read(&mut up) => {
                let bytes = &up[..read?];
                if bytes.is_empty() {
                    return Ok(());
                }
                if !is_look_up(bytes) {
                    shared.is_holding.store(true, Ordering::SeqCst);
                    drop(shared.passage.read().await);
                }
                request.extend_from_slice(bytes);
                node.write_all(bytes).await?;
            }
            read = node.read(&mut down) => {
                let bytes = &down[..read?];
                if bytes.is_empty() {
                    return Ok(());
                }
                // Without pipelining, a reply marks the end of a request.
                if !request.is_empty() {
                    let text = String::from_utf8_lossy(&request).into_owned();
                    shared.requests.lock().unwrap().push(text);
                    request.clear();
                }
                proxy.write_all(bytes).await?;
            }
        }
    }
}
