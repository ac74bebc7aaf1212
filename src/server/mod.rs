//! The HTTP side: listeners, routing, admission and forwarding.

mod caller;
mod connection;
mod credential_guard;
mod forward;
mod handshake;
mod intake;
mod listener;
mod proxy;
mod respond;
mod sniffing;
mod socket;
mod write;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::Service;
use parking_lot::Mutex;

use self::caller::{Callers, Peer};
pub use self::handshake::Handshakes;
pub use self::listener::{Listener, WhenFull};
pub use self::proxy::Proxy;
use crate::bulk::Single;
use crate::guards::Origin;
use crate::message::Body;

impl Proxy {
    pub fn connect(self: &Arc<Self>, peer: Peer) -> Router {
        Router { proxy: self.clone(), callers: Mutex::new(Callers::new(peer)) }
    }
}

/// Routes the requests of one connection.
pub struct Router {
    proxy: Arc<Proxy>,
    callers: Mutex<Callers>,
}

impl Service<Request<Incoming>> for Router {
    type Response = Response<Body>;
    type Error = Infallible;
    /// Boxed, so that an idle connection does not carry the room for a request's state.
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (head, body) = request.into_parts();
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
        let origin = Origin {
            client: caller.client.clone(),
            credentials: caller.credentials,
            rules: caller.rules.clone(),
            stats_table: proxy.ingest.stats_table.clone(),
        };
        let request = Request::from_parts(head, Body::streamed(body));
        Box::pin(async move { Ok(proxy.forward(&origin, request).await) })
    }
}
