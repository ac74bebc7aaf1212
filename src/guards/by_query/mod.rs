//! A layer that counts `_update_by_query`, `_delete_by_query` and `_reindex` calls, and holds them
//! to a number and a rate where a rule says so.

mod board;
mod call;
mod follow;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response, StatusCode};
use serde_json::Value;
use tokio::time::timeout;
use tower::Service;

use self::board::Owner;
use self::call::Call;
use self::follow::Place;
pub use self::follow::Tasks;
use super::{Origin, read_small};
use crate::accounts::Count;
use crate::engine::UNKNOWN_OUTCOME;
use crate::message::{Body, Responding, own_failure};

const NO_PLACE: &str = "not started: no place came free under bulkweir's `by_query_tasks` for this \
    index within this client's hold";

#[derive(Clone)]
pub struct ByQuery<S> {
    pub inner: S,
    pub tasks: Arc<Tasks>,
}

impl<S> Service<Request<Body>> for ByQuery<S>
where
    S: Service<Request<Body>, Error = Infallible, Future = Responding> + Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Responding;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Responding {
        let Some(call) = Call::read(request.method(), request.uri()) else {
            return self.inner.call(request);
        };
        let Some(origin) = request.extensions_mut().remove() else {
            return self.inner.call(request);
        };
        let layer = self.clone();
        Box::pin(async move { Ok(layer.serve(call, &origin, request).await) })
    }
}

impl<S> ByQuery<S>
where
    S: Service<Request<Body>, Error = Infallible, Future = Responding>,
{
    async fn serve(
        mut self,
        mut call: Call,
        origin: &Origin,
        request: Request<Body>,
    ) -> Response<Body> {
        let (mut head, mut body) = request.into_parts();
        let plain = match read_small(&head.headers, &mut body).await {
            Ok(plain) => plain,
            Err(failure) => return *failure,
        };
        call.read_body(plain.as_deref().unwrap_or_default());
        let account = origin.account(&call.indices);
        account.add(Count::ByQueryCalls, 1);
        let credentials = origin.rules.harmless.credential_headers(&head.headers).into();
        let owner = Owner { account: account.clone(), credentials };
        let place = if origin.rules.by_query(&call.indices).is_some() {
            let (place, turn) = self.tasks.queue(call.clone(), owner);
            let Ok(Ok(rate)) = timeout(origin.client.profile.hold, turn).await else {
                place.end();
                account.add(Count::ByQueryRefused, 1);
                return own_failure(
                    StatusCode::TOO_MANY_REQUESTS,
                    "bulkweir_overloaded_exception",
                    NO_PLACE,
                );
            };
            if let Some(rate) = rate {
                call.throttle(rate, &mut head, &mut body, plain.as_deref());
            }
            Some(place)
        } else {
            self.tasks.note(call.clone(), owner)
        };
        let Ok(mut reply) = self.inner.call(Request::from_parts(head, body)).await;
        if let Some(place) = place {
            conclude(place, &call, &mut reply).await;
        }
        reply
    }
}

async fn conclude(mut place: Place, call: &Call, reply: &mut Response<Body>) {
    match reply.status().as_u16() {
        // A gateway gave up, or the connection broke. The task may be running.
        502..=504 => {}
        200 if call.is_detached => {
            let headers = reply.headers().clone();
            match read_small(&headers, reply.body_mut()).await {
                Ok(plain) => {
                    let json: Option<Value> = plain.and_then(|it| serde_json::from_slice(&it).ok());
                    place.task_id = json.and_then(|json| json["task"].as_str().map(Into::into));
                }
                Err(_) => {
                    let reason = "the task may have started: the cluster's reply broke off";
                    *reply = own_failure(StatusCode::BAD_GATEWAY, UNKNOWN_OUTCOME, reason);
                }
            }
        }
        _ => place.end(),
    }
}
