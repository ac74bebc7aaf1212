//! Loads credentials from AWS's standard chain, one load at a time.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use super::cache::Cache;
use crate::stats::RateLimitedLog;

const LOAD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CAUSE_CHARS: usize = 400;

pub struct Chain {
    region: Region,
    cache: Mutex<Cache<Credentials>>,
    /// Held during a load.
    loading: Arc<tokio::sync::Mutex<()>>,
    failures: RateLimitedLog,
}

impl Chain {
    pub fn new(region: &str) -> Arc<Self> {
        let (region, cache) = (Region::new(region.to_owned()), Cache::new(Instant::now()).into());
        Arc::new(Self { region, cache, loading: Arc::default(), failures: Default::default() })
    }

    /// Waits for a load only if no credentials are usable. The error says why there are none.
    pub async fn credentials(self: &Arc<Self>) -> Result<Credentials, String> {
        let is_due = || self.cache.lock().is_due(Instant::now());
        let cached = || self.cache.lock().get(Instant::now());
        if is_due() {
            // Each load is a task, so that it outlives a caller that leaves.
            if cached().is_err() {
                let loading = self.loading.clone().lock_owned().await;
                _ = tokio::spawn(self.clone().refresh(loading)).await;
            } else if let Ok(loading) = self.loading.clone().try_lock_owned() {
                tokio::spawn(self.clone().refresh(loading));
            }
        }
        cached()
    }

    pub fn note_expired(&self, credentials: &Credentials) {
        self.cache.lock().handle_expired(Instant::now(), credentials);
    }

    async fn refresh(self: Arc<Self>, _loading: OwnedMutexGuard<()>) {
        if !self.cache.lock().is_due(Instant::now()) {
            return;
        }
        let loaded = timeout(LOAD_TIMEOUT, self.load()).await;
        match loaded.unwrap_or_else(|_| Err("their source did not answer in time".into())) {
            Ok(credentials) => {
                let left = |end: SystemTime| end.duration_since(SystemTime::now());
                let life = credentials.expiry().map(|end| left(end).unwrap_or_default());
                self.cache.lock().handle_loaded(Instant::now(), credentials, life);
            }
            Err(cause) => {
                if let Some(times) = self.failures.note() {
                    tracing::warn!(times, "cannot load AWS credentials: {cause}");
                }
                self.cache.lock().handle_failure(Instant::now(), cause);
            }
        }
    }

    /// Builds the chain anew, since a chain reads the profile's files only once.
    async fn load(&self) -> Result<Credentials, String> {
        let config =
            ProviderConfig::without_region().with_behavior_version(Some(BehaviorVersion::latest()));
        let chain =
            DefaultCredentialsChain::builder().configure(config).region(self.region.clone());
        chain.build().await.provide_credentials().await.map_err(|error| describe(&error))
    }
}

fn describe(error: &CredentialsError) -> String {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        return "none were found in the variables, the profile, a web identity token, or the \
            container's or instance's role"
            .into();
    }
    let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    text.replace(char::is_control, " ").chars().take(MAX_CAUSE_CHARS).collect()
}
