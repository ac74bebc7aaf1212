//! The state that all connections share, and the middleware of a forwarded call.

use std::sync::Arc;

use http::{Request, Response};
use metrics::{Histogram, histogram};

use super::credential_guard::CredentialGuard;
use super::forward::Forwarder;
use super::sniffing::Sniffing;
use crate::config::Settings;
use crate::guards::search::{self, Leases};
use crate::guards::{Origin, Tasks, by_query};
use crate::ingest::Ingest;
use crate::message::Body;
use crate::spool::Spool;
use crate::stats::HeaderChurn;
use crate::targets::{Change, Deletion};

pub struct Proxy {
    pub(super) ingest: Arc<Ingest>,
    /// `None` without a data directory.
    pub(super) spool: Option<Arc<Spool>>,
    pub(super) credential_guard: Option<CredentialGuard>,
    pub(super) request_seconds: Histogram,
    pub header_churn: Arc<HeaderChurn>,
    leases: Leases,
    tasks: Arc<Tasks>,
    sniffing: Sniffing,
    forwarder: Forwarder,
}

impl Proxy {
    pub fn new(
        settings: &Settings,
        ingest: Arc<Ingest>,
        spool: Option<Arc<Spool>>,
        tasks: Arc<Tasks>,
    ) -> Self {
        Self {
            leases: Leases::new(ingest.recent_writes.clone(), ingest.upstream.clone()),
            tasks,
            sniffing: Sniffing::new(settings),
            forwarder: Forwarder::new(ingest.upstream.clone()),
            ingest,
            spool,
            credential_guard: CredentialGuard::new(settings),
            header_churn: Arc::default(),
            request_seconds: histogram!("bulkweir_request_duration_seconds"),
        }
    }

    /// Sends any call but a write to the cluster. Each step acts on calls of its own kind, and hands
    /// every call to the step on the line above.
    pub(super) async fn forward(&self, origin: &Origin, request: Request<Body>) -> Response<Body> {
        let change = Change::of(request.method(), request.uri().path());
        let credentials =
            change.as_ref().map(|_| origin.rules.harmless.credential_headers(request.headers()));
        let next = |request| self.forwarder.send(request);
        let next = |request| self.sniffing.serve(request, next);
        let next = |request| by_query::serve(&self.tasks, origin, request, next);
        let response = search::serve(&self.leases, origin, request, next).await;
        // Invalidate cached metadata before the client hears of its change, so that its next write
        // sees it. A refused call invalidates nothing, or anyone could empty the caches.
        if let Some((mut change, credentials)) = change.zip(credentials)
            && response.status().is_success()
        {
            change.deletion = response.extensions().get().copied().unwrap_or(change.deletion);
            if change.redefines || change.deletion != Deletion::None {
                self.ingest.cache.expand(&mut change, &credentials).await;
            }
            self.ingest.note_change(change, origin.credentials).await;
        }
        response
    }
}
