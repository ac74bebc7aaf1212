//! The HTTP side: listeners, routing, admission and forwarding.

mod caller;
mod changes;
mod credential_guard;
mod forward;
mod handshake;
mod intake;
mod listener;
mod respond;
mod session;
mod sniffing;
mod socket;
mod write;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::Service;
use metrics::{Histogram, histogram};
use parking_lot::Mutex;
use tower::{Service as _, ServiceBuilder};

use self::caller::Callers;
use self::changes::NoticeChanges;
use self::credential_guard::CredentialGuard;
use self::forward::Forward;
pub use self::handshake::Handshakes;
pub use self::listener::{Listener, WhenFull};
use self::sniffing::KeepSniffers;
use crate::bulk::Single;
use crate::config::{Rules, Settings};
use crate::guards::{ByQuery, Leases, Origin, Searches, Tasks};
use crate::ingest::Ingest;
use crate::message::{Body, Responding};
use crate::stats::HeaderChurn;
use crate::transport::Transport;

/// What every connection shares.
pub struct Proxy {
    ingest: Arc<Ingest>,
    upstream: Arc<Transport>,
    forward: Searches<NoticeChanges<ByQuery<KeepSniffers<Forward>>>>,
    credential_guard: Option<CredentialGuard>,
    rules: Arc<ArcSwap<Rules>>,
    pub header_churn: Arc<HeaderChurn>,
    request_seconds: Histogram,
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
            // Each layer acts on calls of its own kind. Searches are the commonest, so they come first.
            forward: ServiceBuilder::new()
                .layer_fn(|inner| Searches {
                    inner,
                    leases: leases.clone(),
                    upstream: upstream.clone(),
                })
                .layer_fn(|inner| NoticeChanges { inner, ingest: ingest.clone() })
                .layer_fn(|inner| ByQuery { inner, tasks: tasks.clone() })
                .layer_fn(|inner| KeepSniffers {
                    inner,
                    advertise: settings.advertise.clone(),
                    default_port: if settings.keys.listener.is_some() { 443 } else { 80 },
                })
                .service(Forward::new(upstream.clone())),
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

    pub fn connect(self: &Arc<Self>, peer: IpAddr) -> Connection {
        Connection { proxy: self.clone(), callers: Mutex::new(Callers::new(peer)) }
    }
}

/// Routes the requests of one connection.
pub struct Connection {
    proxy: Arc<Proxy>,
    callers: Mutex<Callers>,
}

impl Service<Request<Incoming>> for Connection {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Responding;

    fn call(&self, request: Request<Incoming>) -> Responding {
        let (mut head, body) = request.into_parts();
        if let Some(refusal) =
            self.proxy.credential_guard.as_ref().and_then(|it| it.refusal(&head.headers))
        {
            intake::discard(body);
            return Box::pin(async { Ok(refusal) });
        }
        let (proxy, single) = (self.proxy.clone(), Single::read(&head.method, &head.uri));
        let caller = self.callers.lock().of(&head, single.as_ref(), &proxy);
        if caller.is_writing {
            return Box::pin(write::handle(proxy, caller, single, head, body));
        }
        head.extensions.insert(Origin {
            client: caller.client.clone(),
            credentials: caller.credentials,
            rules: caller.rules.clone(),
            stats_table: proxy.ingest.stats_table.clone(),
        });
        proxy.forward.clone().call(Request::from_parts(head, Body::streamed(body)))
    }
}
