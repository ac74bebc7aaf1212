//! The way of a bulk request: admit, read its actions, hand it to the engine, answer.

use std::sync::Arc;
use std::time::Instant;

use http::header::CONTENT_ENCODING;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Response};
use hyper::body::Incoming;

use super::Proxy;
use super::body::Body;
use super::caller::Caller;
use super::intake::{Intake, Refusal, discard};
use super::respond::{self, Echo};
use crate::bulk::{Action, Actions, Encoding, Route, count_lines, read_actions};
use crate::engine::Payload;
use crate::ingest::{ALLOWANCE_PER_ACTION, run_heavy};

/// What a request takes beside its body and its actions.
const ALLOWANCE_PER_REQUEST: usize = 2048;
const ALLOWANCE_PER_TARGET: usize = 256;
const SHORTEST_ACTION: usize = "{\"index\":{}}\n\n".len();
const TRACING_HEADERS: [&str; 3] = ["x-opaque-id", "traceparent", "tracestate"];

pub(super) async fn handle(
    proxy: &Proxy,
    caller: &Arc<Caller>,
    head: Parts,
    mut body: Incoming,
) -> Response<Body> {
    let arrived = Instant::now();
    let echo = Echo::of(&head.headers);
    let mut response = match admit(proxy, caller, head, &mut body, arrived).await {
        Ok(payload) => respond::to_answer(caller, proxy.ingest.write(arrived, payload).await).await,
        Err(refusal) => {
            discard(body);
            respond::to_refusal(caller, &refusal)
        }
    };
    echo.apply(response.headers_mut());
    proxy.upstream.name_product(response.headers_mut());
    proxy.request_seconds.record(arrived.elapsed());
    response
}

async fn admit(
    proxy: &Proxy,
    caller: &Caller,
    mut head: Parts,
    body: &mut Incoming,
    arrived: Instant,
) -> Result<Payload, Refusal> {
    let mut intake =
        Intake::new(&proxy.ingest.memory, caller, Encoding::of(&head.headers), arrived);
    let mut body = intake.read(body).await?;
    let mut actions = Actions::default();
    if let Some(route) = caller.route.clone()
        && intake.inflate(&mut body).await?
    {
        head.headers.remove(CONTENT_ENCODING);
        let most_actions = count_lines(&body).min(body.len() / SHORTEST_ACTION);
        intake.reserve_for_plain(&body, most_actions * size_of::<Action>()).await?;
        (body, actions) = run_heavy(body.len(), move || {
            let actions = read_actions(&body, route.endpoint.default_index.as_deref());
            let unread =
                |cause| tracing::debug!("a bulk request goes alone and untouched: {cause}");
            (body, actions.map_err(unread).unwrap_or_default())
        })
        .await;
    }
    let allowance = ALLOWANCE_PER_REQUEST
        + actions.list.len() * ALLOWANCE_PER_ACTION
        + actions.targets.len() * ALLOWANCE_PER_TARGET;
    let bytes = body.len() + allowance;
    let body = intake.finish(body, bytes, actions.targets.first()).await?;

    let (route, tracing_headers) = match caller.route.clone().filter(|_| !actions.list.is_empty()) {
        Some(route) => (route, tracing_headers(&head)),
        None => (Arc::new(Route::verbatim(&head)), Vec::new()),
    };
    let mut payload = Payload::new(caller.client.clone(), route, body, actions);
    payload.share = proxy.shares.of(&caller.client.name, &payload.actions);
    payload.tracing_headers = tracing_headers;
    Ok(payload)
}

fn tracing_headers(head: &Parts) -> Vec<(HeaderName, HeaderValue)> {
    let headers = head.headers.iter().filter(|(name, _)| TRACING_HEADERS.contains(&name.as_str()));
    headers.map(|(name, value)| (name.clone(), value.clone())).collect()
}
