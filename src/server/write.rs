//! The way of a write: admit, read its actions, hand it to the engine, answer.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Response};
use hyper::body::Incoming;

use super::caller::Caller;
use super::intake::{Intake, Parsed, Refusal, discard};
use super::proxy::Proxy;
use super::respond;
use super::single::read_single;
use crate::bulk::{Encoding, Route, Single, accepts_gzip, count_lines, read_actions};
use crate::ingest::{Answer, Ingest, Receipt};
use crate::memory::ALLOWANCE_PER_ACTION;
use crate::message::{Body, EchoedHeaders, HangUp};
use crate::request::{Kind, Payload};

/// What a request takes beside its body and its actions.
const ALLOWANCE_PER_REQUEST: usize = 2048;
const ALLOWANCE_PER_TARGET: usize = 256;
const SHORTEST_ACTION: usize = "{\"index\":{}}\n\n".len();
const TRACING_HEADERS: [&str; 3] = ["x-opaque-id", "traceparent", "tracestate"];

pub(super) async fn handle(
    proxy: Arc<Proxy>,
    caller: Arc<Caller>,
    single: Option<Single>,
    head: Parts,
    mut body: Incoming,
) -> Result<Response<Body>, Infallible> {
    let (proxy, caller) = (&*proxy, &caller);
    let arrived = Instant::now();
    let (echoed, wants_gzip) = (EchoedHeaders::of(&head.headers), accepts_gzip(&head.headers));
    let admitted = admit(proxy, caller, single.as_ref(), head, &mut body, arrived).await;
    let (mut receipt, mut answer) = (None, None);
    let mut response = match admitted {
        Ok(mut payload) => {
            proxy.ingest.open_stats(arrived, &mut payload);
            let written = match proxy.spool.as_ref().filter(|it| it.is_in_use()) {
                Some(spool) => Box::pin(spool.write(arrived, payload)).await,
                None => proxy.ingest.write(arrived, payload).await,
            };
            if let Some(Answer { receipt: given, response }) = written {
                answer = Some((receipt.insert(given).payload().clone(), response));
            }
            respond::to_answer(&proxy.ingest.memory, caller, single, answer).await
        }
        Err(refusal) => {
            discard(body);
            respond::to_refusal(caller, &refusal)
        }
    };
    if response.extensions().get::<HangUp>().is_some() {
        return Ok(response);
    }
    if wants_gzip {
        Box::pin(respond::compress(&mut response)).await;
    }
    echoed.apply(response.headers_mut());
    let upstream_headers = &proxy.ingest.upstream.upstream_headers;
    upstream_headers.apply(&mut response);
    if receipt.as_ref().is_some_and(Receipt::is_spooled) {
        upstream_headers.assume_product(response.headers_mut());
    }
    proxy.request_seconds.record(arrived.elapsed());
    if let Some(receipt) = receipt {
        receipt.confirm();
    }
    Ok(response)
}

async fn admit(
    proxy: &Proxy,
    caller: &Caller,
    single: Option<&Single>,
    head: Parts,
    body: &mut Incoming,
    arrived: Instant,
) -> Result<Box<Payload>, Refusal> {
    let encoding = Encoding::of(&head.headers);
    let mut intake = Intake::new(&proxy.ingest.memory, caller, encoding, arrived);
    let mut body = intake.read(body).await?;
    let (mut parsed, mut was_inflated) = (None, false);
    if let Some(route) = caller.route.clone() {
        if encoding == Encoding::Plain {
            parsed = read(&proxy.ingest, &mut intake, route, single, &head, &mut body).await?;
        } else if let Some(mut plain) = intake.inflate(&mut body).await? {
            parsed = read(&proxy.ingest, &mut intake, route, single, &head, &mut plain).await?;
            // What is not understood goes as it came, since a gateway may take it only compressed.
            was_inflated = parsed.is_some();
            if was_inflated {
                body = plain;
            }
        }
    }
    let Parsed { route, actions, kind } = parsed.unwrap_or_else(|| Parsed {
        route: Route::passthrough(&head, caller.credentials).into(),
        actions: single.map(|single| single.as_action(&body)).unwrap_or_default(),
        kind: if single.is_some() { Kind::PassthroughSingle } else { Kind::PassthroughBulk },
    });
    let allowance = ALLOWANCE_PER_REQUEST
        + actions.list.len() * ALLOWANCE_PER_ACTION
        + actions.targets.len() * ALLOWANCE_PER_TARGET;
    let bytes = body.len() + allowance;
    let body = intake.finish(body, bytes, &actions.targets).await?;

    let mut payload = Box::new(Payload::new(caller.client.clone(), route, kind, body, actions));
    payload.was_inflated = was_inflated;
    if !payload.is_passthrough() {
        payload.tracing_headers = tracing_headers(&head);
    }
    Ok(payload)
}

async fn read(
    ingest: &Ingest,
    intake: &mut Intake<'_>,
    route: Arc<Route>,
    single: Option<&Single>,
    head: &Parts,
    body: &mut Vec<u8>,
) -> Result<Option<Parsed>, Refusal> {
    if let Some(single) = single {
        return Ok(read_single(ingest, intake, route, single, head, body).await);
    }
    let most_actions = count_lines(body).min(body.len() / SHORTEST_ACTION);
    intake.reserve_for_plain(body, most_actions).await?;
    let whole = std::mem::take(body);
    let parsed = intake.run_heavy(whole.len(), move || {
        let parsed = read_actions(&whole, route.endpoint.default_index.as_deref())
            .inspect_err(|cause| tracing::debug!("a bulk request is passed through: {cause}"))
            .map(|actions| Parsed { route, actions, kind: Kind::Bulk });
        (whole, parsed.ok())
    });
    let (whole, parsed) = parsed.await;
    *body = whole;
    Ok(parsed)
}

fn tracing_headers(head: &Parts) -> Vec<(HeaderName, HeaderValue)> {
    let headers = head.headers.iter().filter(|(name, _)| TRACING_HEADERS.contains(&name.as_str()));
    headers.map(|(name, value)| (name.clone(), value.clone())).collect()
}
