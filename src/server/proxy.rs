//! The state that all connections share, and the middleware of a forwarded call.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::{Request, Response};
use metrics::{Histogram, histogram};

use super::credential_guard::CredentialGuard;
use super::forward::Forwarder;
use super::sniffing::Sniffing;
use crate::config::{Rules, Settings};
use crate::guards::search::{Leases, Searches};
use crate::guards::{Origin, Tasks, by_query};
use crate::ingest::Ingest;
use crate::message::Body;
use crate::stats::HeaderChurn;
use crate::targets::Change;
use crate::transport::Transport;

pub struct Proxy {
    pub(super) ingest: Arc<Ingest>,
    pub(super) upstream: Arc<Transport>,
    pub(super) credential_guard: Option<CredentialGuard>,
    pub(super) rules: Arc<ArcSwap<Rules>>,
    pub(super) request_seconds: Histogram,
    pub header_churn: Arc<HeaderChurn>,
    searches: Searches,
    tasks: Arc<Tasks>,
    sniffing: Sniffing,
    forwarder: Forwarder,
}

impl Proxy {
    pub fn new(
        settings: &Settings,
        rules: Arc<ArcSwap<Rules>>,
        ingest: Arc<Ingest>,
        upstream: Arc<Transport>,
        tasks: &Arc<Tasks>,
    ) -> Arc<Self> {
        let leases = Leases::new(ingest.recent_writes.clone(), upstream.clone());
        Arc::new(Self {
            searches: Searches { leases, upstream: upstream.clone() },
            tasks: tasks.clone(),
            sniffing: Sniffing::new(settings),
            forwarder: Forwarder::new(upstream.clone()),
            ingest,
            upstream,
            credential_guard: CredentialGuard::new(settings),
            rules,
            header_churn: Arc::default(),
            request_seconds: histogram!("bulkweir_request_duration_seconds"),
        })
    }

    pub fn set_rules(&self, rules: Arc<Rules>) {
        self.ingest.set_rules(&rules);
    }

    /// Sends any call but a write to the cluster. Each step acts on calls of its own kind, and hands
    /// every call to the step on the line above.
    pub(super) async fn forward(&self, origin: &Origin, request: Request<Body>) -> Response<Body> {
        let change = Change::of(request.method(), request.uri().path());
        let next = |request| self.forwarder.send(request);
        let next = |request| self.sniffing.serve(request, next);
        let next = |request| by_query::serve(&self.tasks, origin, request, next);
        let response = self.searches.serve(origin, request, next).await;
        // Invalidate cached metadata before the client hears of its change, so that its next write
        // sees it. A refused call invalidates nothing, or anyone could empty the caches.
        if let Some(change) = change.filter(|_| response.status().is_success()) {
            self.ingest.note_change(change).await;
        }
        response
    }
}
