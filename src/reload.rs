//! Takes in new rules and nodes on request, and new certificates and secrets when their files change.

use std::sync::Arc;
use std::time::Duration;

use metrics::counter;
use tokio::sync::mpsc;
use tracing::{error, info, warn};

use crate::bulk::Digest;
use crate::config::{ConfigError, Settings, Upstream};
use crate::ingest::Ingest;
use crate::keys::{KeyError, Keys};
use crate::server::Handshakes;

/// Whatever renews a certificate rarely knows whom to signal.
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The settings as they were read again.
pub type Reloads = mpsc::Receiver<Result<Settings, ConfigError>>;

pub struct Reloader {
    pub settings: Arc<Settings>,
    /// Of the files when they were last read.
    pub fingerprint: Digest,
    pub ingest: Arc<Ingest>,
    pub handshakes: Option<Arc<Handshakes>>,
}

impl Reloader {
    pub async fn run(mut self, mut reloads: Reloads) {
        let has_files = self.settings.keys.files().next().is_some();
        loop {
            tokio::select! {
                Some(settings) = reloads.recv() => self.take_rules(settings).await,
                () = tokio::time::sleep(FILE_CHECK_INTERVAL), if has_files => {}
                else => return,
            }
            self.check_files().await;
        }
    }

    async fn take_rules(&mut self, settings: Result<Settings, ConfigError>) {
        let settings = match settings {
            Ok(settings) => settings,
            Err(cause) => {
                error!("keeping the old rules: {cause}");
                return count("rules", "failed");
            }
        };
        if let Err(cause) = self.take_upstream(&settings.upstream).await {
            error!("keeping the old rules: {cause}");
            return count("rules", "failed");
        }
        self.ingest.set_rules(&settings.rules);
        let changed = self.settings.needing_restart(&settings);
        if !changed.is_empty() {
            warn!("these settings have changed, but need a restart: {}", changed.join(", "));
        }
        info!("reloaded the rules");
        count("rules", "applied");
    }

    async fn take_upstream(&mut self, upstream: &Upstream) -> Result<(), KeyError> {
        let settings =
            Arc::new(Settings { upstream: upstream.clone(), ..(*self.settings).clone() });
        // The system's root certificates are read only once a node needs them.
        if upstream.has_https() && !self.settings.upstream.has_https() {
            let settings = settings.clone();
            if let Ok(keys) = tokio::task::spawn_blocking(move || Keys::read(&settings)).await {
                self.ingest.upstream.set_keys(&keys?);
            }
        }
        self.ingest.upstream.set_upstream(upstream);
        self.settings = settings;
        Ok(())
    }

    async fn check_files(&mut self) {
        let (settings, known) = (self.settings.clone(), self.fingerprint);
        let read = tokio::task::spawn_blocking(move || {
            let fingerprint = Keys::fingerprint(&settings.keys);
            (fingerprint != known).then(|| (fingerprint, Keys::read(&settings)))
        });
        let Ok(Some((fingerprint, keys))) = read.await else { return };
        self.fingerprint = fingerprint;
        match keys {
            Ok(keys) => {
                self.ingest.upstream.set_keys(&keys);
                if let Some((handshakes, config)) = self.handshakes.as_ref().zip(keys.listener) {
                    handshakes.config.store(config);
                }
                info!("reloaded certificates and credentials");
                count("keys", "applied");
            }
            Err(cause) => {
                error!("keeping the old certificates and credentials: {cause}");
                count("keys", "failed");
            }
        }
    }
}

fn count(what: &'static str, outcome: &'static str) {
    counter!("bulkweir_reloads_total", "what" => what, "outcome" => outcome).increment(1);
}
