//! The HTTP side: listeners, routing, admission and forwarding.

mod caller;
mod connection;
mod credential_guard;
mod forward;
mod handler;
mod handshake;
mod http2;
mod intake;
mod listener;
mod proxy;
mod reply_memory;
mod respond;
mod single;
mod sniffing;
mod socket;
mod write;

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use parking_lot::Mutex;

use self::caller::{Callers, Peer};
use self::handler::Handler;
pub use self::handshake::Handshakes;
pub use self::listener::{Listener, WhenFull};
pub use self::proxy::Proxy;
use crate::bulk::Single;
use crate::guards::Origin;
use crate::message::{Body, failure};

/// Boxed, so that an idle connection does not carry the room for a request's state.
type Responding = BoxFuture<'static, Result<Response<Body>, Infallible>>;

impl Proxy {
    /// Routes the requests of one connection.
    pub fn connect(self: Arc<Self>, peer: Peer) -> impl Handler<Future = Responding> {
        let callers = Mutex::new(Callers::new(peer));
        service_fn(move |request| self.route(&callers, request))
    }

    fn route(self: &Arc<Self>, callers: &Mutex<Callers>, request: Request<Incoming>) -> Responding {
        let (mut head, body) = request.into_parts();
        if let Some(refusal) =
            self.credential_guard.as_ref().and_then(|it| it.admit(&mut head.headers))
        {
            intake::discard(body);
            return Box::pin(async { Ok(refusal) });
        }
        let (proxy, single) = (self.clone(), Single::read(&head.method, &head.uri));
        let caller = callers.lock().of(&head, single.as_ref(), &proxy);
        if caller.is_writing {
            return Box::pin(write::handle(proxy, caller, single, head, body));
        }
        let origin = Origin {
            client: caller.client.clone(),
            credentials: caller.credentials,
            rules: caller.rules.clone(),
            stats_table: proxy.ingest.stats_table.clone(),
        };
        Box::pin(async move {
            if let Some(spool) = proxy.spool.as_ref().filter(|it| it.is_in_use())
                && let Err(cause) = Box::pin(spool.wait_for_writes(&caller.client, &head)).await
            {
                intake::discard(body);
                return Ok(failure(caller.client.profile.refusal, &cause.error, &caller.shape));
            }
            Ok(proxy.forward(&origin, Request::from_parts(head, Body::streamed(body))).await)
        })
    }
}
