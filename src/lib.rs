//! A proxy that merges `_bulk` requests for Elasticsearch and OpenSearch, and answers truthfully.
//!
//! The library exists for the binary and its tests. Its interface is not promised.

pub mod bulk;
mod check;
pub mod client;
pub mod config;
pub mod dead_letters;
pub mod engine;
pub mod guards;
mod ingest;
mod keys;
pub mod memory;
mod message;
pub mod metadata;
mod observe;
mod offload;
mod open_files;
mod reload;
pub mod request;
mod server;
pub mod signals;
mod spool;
pub mod stats;
pub mod store;
pub mod targets;
mod transport;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

pub use self::check::check;
use crate::config::Settings;
use crate::guards::Tasks;
use crate::ingest::Ingest;
use crate::keys::{KeyError, Keys};
use crate::memory::Memory;
use crate::observe::{Admin, Exposition, Watch};
use crate::open_files::ConnectionLimits;
use crate::reload::{Reloader, Reloads};
use crate::server::{Handshakes, Listener, Proxy, WhenFull};
use crate::spool::{Opened, Spool};
use crate::store::DirectoryError;
use crate::transport::Transport;

/// A drain has three steps, which end well within Kubernetes' default grace period of 30 s.
const DRAIN_HOLDS: Duration = Duration::from_secs(20);
const DRAIN_ATTEMPTS: Duration = Duration::from_secs(23);
const DRAIN_REPLIES: Duration = Duration::from_millis(1500);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot use the setting `{name}`, {address}: {cause}")]
    Bind { name: &'static str, address: SocketAddr, cause: std::io::Error },
    #[error("cannot use the setting `data_dir`: {0}")]
    DataDirectory(#[from] DirectoryError),
    #[error(transparent)]
    Keys(#[from] KeyError),
    #[error("cannot read the limit on open files: {0}")]
    OpenFiles(std::io::Error),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] metrics_exporter_prometheus::BuildError),
}

/// Serves until `stop` is cancelled, then answers what was accepted. Returns how many actions are
/// left in the spool.
pub async fn serve(
    settings: Settings,
    reloads: Reloads,
    stop: CancellationToken,
) -> Result<u64, StartError> {
    let exposition = Arc::new(Exposition::install()?);
    let (fingerprint, keys) = (Keys::fingerprint(&settings.keys), Keys::read(&settings)?);
    let limits = connection_limits(&settings)?;
    let memory = Memory::new(settings.request_memory);
    let upstream = Arc::new(Transport::new(&settings, &keys, limits.upstream, memory.clone()));
    upstream.watch_nodes();
    let handshakes = keys.listener.map(Handshakes::new);
    let bind = |name, address, limit| {
        Listener::bind(name, address, limit, settings.max_head_bytes)
            .map_err(|cause| StartError::Bind { name, address, cause })
    };
    let clients = bind("listen", settings.listen, (limits.clients, WhenFull::Wait))?;
    let operators = bind("admin", settings.admin, (limits.admin, WhenFull::CloseOldest))?;
    let rules = Arc::new(ArcSwap::new(settings.rules.clone()));
    let spool = Opened::open(&settings)?;
    let ingest = Ingest::start(&settings, rules.clone(), upstream.clone(), memory)?;
    let spool = spool.map(|opened| Spool::start(opened, &settings, ingest.clone()));
    let tasks = Tasks::start(&settings, rules, upstream.clone());
    let proxy = Arc::new(Proxy::new(&settings, ingest.clone(), spool.clone(), tasks.clone()));
    let watch =
        Watch::start(&settings, ingest.clone(), spool.clone(), tasks, proxy.header_churn.clone());
    let pages = Admin { watch, exposition, draining: stop.clone() };
    log_forward_proxies(&settings);
    let nodes: Vec<_> = settings.upstream.nodes.iter().map(ToString::to_string).collect();
    info!(listen = %clients.address, admin = %operators.address, upstream = %nodes.join(","), "ready");
    let spool_drain = settings.spool_drain;
    let reloader = Reloader {
        settings: settings.into(),
        fingerprint,
        ingest: ingest.clone(),
        handshakes: handshakes.clone(),
    };
    tokio::spawn(reloader.run(reloads));

    let stopped = OnceLock::new();
    let drain = async {
        stop.cancelled().await;
        stopped.get_or_init(Instant::now);
        info!("draining: no new requests, answering those accepted");
        ingest.drain(DRAIN_HOLDS, DRAIN_ATTEMPTS).await;
        tokio::time::sleep(DRAIN_REPLIES).await;
    };
    let work = async {
        tokio::select! {
            () = clients.serve(handshakes, &stop, |peer| proxy.clone().connect(peer)) => info!("drained"),
            () = drain => warn!("closing the connections that are still busy"),
        }
        let Some(spool) = &spool else { return 0 };
        let deadline = *stopped.get_or_init(Instant::now) + spool_drain;
        ingest.prolong_drain(deadline);
        spool.drain(deadline).await
    };
    let never = CancellationToken::new();
    let left = tokio::select! {
        left = work => left,
        () = operators.serve(None, &never, |_| pages.clone()) => 0,
    };
    if let Some(journal) = &ingest.journal {
        journal.close();
    }
    Ok(left)
}

/// A variable can choose a proxy that the operator has not thought of.
fn log_forward_proxies(settings: &Settings) {
    settings.gateways.proxies.warnings.iter().for_each(|warning| warn!("{warning}"));
    for node in &settings.upstream.nodes {
        if let Some(proxy) = settings.gateways.proxy_to(node) {
            info!(%node, %proxy, "calls go through a forward proxy");
        }
    }
}

fn connection_limits(settings: &Settings) -> Result<ConnectionLimits, StartError> {
    // More than this would change nothing, since `max_connections` is at most a million.
    const ENOUGH_FILES: u64 = 1 << 22;
    if let Err(error) = rlimit::increase_nofile_limit(ENOUGH_FILES) {
        warn!("cannot raise the limit on open files: {error}");
    }
    let open_files = rlimit::Resource::NOFILE.get_soft().map_err(StartError::OpenFiles)?;
    let limits =
        ConnectionLimits::within(open_files.min(ENOUGH_FILES) as usize, settings.max_connections);
    if limits.clients < settings.max_connections {
        let clients = limits.clients;
        warn!(open_files, clients, "the limit on open files allows fewer than `max_connections`");
    }
    Ok(limits)
}
