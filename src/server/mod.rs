//! The HTTP side: listeners, routing, admission and forwarding.

mod admin;
mod body;
mod caller;
mod changes;
mod forward;
mod intake;
mod listener;
mod respond;
mod session;
mod write;

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::Service;
use metrics::{Histogram, histogram};
use parking_lot::Mutex;
use tower::{ServiceBuilder, ServiceExt};

pub use self::admin::Admin;
use self::body::Body;
use self::caller::Callers;
use self::changes::NoticeChanges;
use self::forward::Forward;
pub use self::listener::Listener;
use crate::bulk::Harmless;
use crate::config::{Profiles, Settings, Shares};
use crate::ingest::Ingest;
use crate::observe::Splits;
use crate::upstream::Upstream;

/// What every connection shares.
pub struct Proxy {
    ingest: Arc<Ingest>,
    upstream: Arc<Upstream>,
    forward: NoticeChanges<Forward>,
    harmless: Harmless,
    profiles: Profiles,
    shares: Shares,
    pub splits: Arc<Splits>,
    request_seconds: Histogram,
}

impl Proxy {
    pub fn new(settings: &Settings, ingest: Arc<Ingest>, upstream: Arc<Upstream>) -> Arc<Self> {
        Arc::new(Self {
            forward: ServiceBuilder::new()
                .layer_fn(|inner| NoticeChanges { inner, ingest: ingest.clone() })
                .service(Forward::new(upstream.clone())),
            ingest,
            upstream,
            harmless: Harmless { configured: settings.harmless_headers.clone() },
            profiles: settings.profiles.clone(),
            shares: settings.shares.clone(),
            splits: Arc::default(),
            request_seconds: histogram!("bulkweir_request_duration_seconds"),
        })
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
    // Boxed, so that an idle connection does not carry the room for a request's state.
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (head, body) = request.into_parts();
        let proxy = self.proxy.clone();
        match self.callers.lock().of_bulk(&head, &self.proxy) {
            Some(caller) => {
                Box::pin(async move { Ok(write::handle(&proxy, &caller, head, body).await) })
            }
            None => Box::pin(proxy.forward.clone().oneshot(Request::from_parts(head, body))),
        }
    }
}
