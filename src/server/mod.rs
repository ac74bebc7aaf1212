//! The HTTP side: listeners, routing, admission and forwarding.

mod admin;
mod body;
mod caller;
mod changes;
mod forward;
mod handshake;
mod intake;
mod listener;
mod respond;
mod session;
mod sniffing;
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

pub use self::admin::Admin;
use self::body::{Body, Responding};
use self::caller::Callers;
use self::changes::NoticeChanges;
use self::forward::Forward;
pub use self::handshake::Handshakes;
pub use self::listener::Listener;
use self::sniffing::KeepSniffers;
use crate::bulk::Single;
use crate::config::{Rules, Settings};
use crate::ingest::Ingest;
use crate::observe::Splits;
use crate::upstream::Upstream;

/// What every connection shares.
pub struct Proxy {
    ingest: Arc<Ingest>,
    upstream: Arc<Upstream>,
    forward: NoticeChanges<KeepSniffers<Forward>>,
    rules: ArcSwap<Rules>,
    pub splits: Arc<Splits>,
    request_seconds: Histogram,
}

impl Proxy {
    pub fn new(settings: &Settings, ingest: Arc<Ingest>, upstream: Arc<Upstream>) -> Arc<Self> {
        Arc::new(Self {
            forward: ServiceBuilder::new()
                .layer_fn(|inner| NoticeChanges { inner, ingest: ingest.clone() })
                .layer_fn(|inner| KeepSniffers {
                    inner,
                    advertise: settings.advertise.clone(),
                    default_port: if settings.keys.listener.is_some() { 443 } else { 80 },
                })
                .service(Forward::new(upstream.clone())),
            ingest,
            upstream,
            rules: settings.rules.clone().into(),
            splits: Arc::default(),
            request_seconds: histogram!("bulkweir_request_duration_seconds"),
        })
    }

    pub fn set_rules(&self, rules: Arc<Rules>) {
        self.ingest.catalog.set_rules(rules.clone());
        self.rules.store(rules);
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
        let (head, body) = request.into_parts();
        let (proxy, single) = (self.proxy.clone(), Single::read(&head.method, &head.uri));
        match self.callers.lock().of_write(&head, single.as_ref(), &proxy) {
            Some(caller) => {
                Box::pin(
                    async move { Ok(write::handle(&proxy, &caller, single, head, body).await) },
                )
            }
            None => proxy.forward.clone().call(Request::from_parts(head, body)),
        }
    }
}
