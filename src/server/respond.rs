//! Puts answers and failures into HTTP, in the cluster's own shapes.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, LOCATION};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use metrics::counter;

use super::caller::Caller;
use super::intake::Refusal;
use super::reply_memory::ReplyMemory;
use crate::bulk::{
    Item, Reply, Shape, Single, Summary, UNKNOWN_OUTCOME, WORTH_GZIP_BYTES, error_object, gzip,
    remove_hop_by_hop,
};
use crate::memory::{ALLOWANCE_PER_ACTION, Memory, keeping};
use crate::message::{Body, HangUp, build, failure, own_failure};
use crate::offload::{GZIP_WORK, run_heavy};
use crate::request;
use crate::request::Payload;
use crate::targets::AddedRouting;

/// Items are copied below this size, so that a slow client does not keep a whole batch's reply.
const COPY_BELOW_BYTES: usize = 2 * 1024 * 1024;

pub(super) async fn to_answer(
    memory: &Memory,
    caller: &Arc<Caller>,
    single: Option<Single>,
    answer: Option<(Arc<Payload>, request::Response)>,
) -> Response<Body> {
    let Some((payload, answer)) = answer else {
        let reason = "the write may have happened: bulkweir stopped before it knew";
        return own_failure(StatusCode::INTERNAL_SERVER_ERROR, UNKNOWN_OUTCOME, reason);
    };
    let work = answer.bytes().max(payload.actions.list.len() * ALLOWANCE_PER_ACTION);
    let (memory, caller) = (memory.clone(), caller.clone());
    run_heavy(work, move || render(&memory, &caller, single.as_ref(), &payload, answer)).await
}

fn render(
    memory: &Memory,
    caller: &Caller,
    single: Option<&Single>,
    payload: &Payload,
    mut answer: request::Response,
) -> Response<Body> {
    let mut memory = ReplyMemory::new(memory, payload);
    if let request::Response::Items { summary, items, .. } = &mut answer
        && summary.errors
    {
        memory.fit(items);
    }
    match answer {
        request::Response::Items { ref items, ref headers, .. }
            if let Some(single) = single
                && let Some(item) = str::from_utf8(items).ok().and_then(Item::read) =>
        {
            let response = from_item(single, payload, &caller.shape, &item, (**headers).clone());
            memory.attach_if_large(response)
        }
        request::Response::Items { summary, items, headers } => {
            let body = items_body(&caller.shape, &summary, items, memory);
            build(StatusCode::OK, (*headers).clone(), body)
        }
        // A passthrough request went with its own `pretty`. Its reply was charged when it was read,
        // as far as it exceeds what the request has reserved.
        request::Response::Relayed(reply) if payload.is_passthrough() => {
            relay(&reply, keeping(reply.body.clone(), payload.body.clone()))
        }
        request::Response::Relayed(reply) => {
            let body = caller.shape.render_error(&reply.body).into_owned();
            relay(&reply, memory.attach(body.len(), body))
        }
        _ if answer.closes_connection(payload) => hang_up(),
        request::Response::Refused(cause) => {
            failure(caller.client.profile.refusal, &cause.error, &caller.shape)
        }
        request::Response::Unknown(cause) => {
            failure(StatusCode::INTERNAL_SERVER_ERROR, &cause.error, &caller.shape)
        }
    }
}

fn hang_up() -> Response<Body> {
    let mut response = Response::default();
    response.extensions_mut().insert(HangUp);
    response
}

fn from_item(
    single: &Single,
    payload: &Payload,
    shape: &Shape,
    item: &Item,
    mut headers: HeaderMap,
) -> Response<Body> {
    let status = StatusCode::from_u16(item.status).unwrap_or(StatusCode::BAD_GATEWAY);
    if let Some(error) = item.error {
        let mut response = failure(status, error.get(), shape);
        response.headers_mut().extend(headers);
        return response;
    }
    let alias_routing = match payload.original().map(|it| &it.added_routing) {
        Some(AddedRouting::ByAlias(routing)) => Some(&**routing),
        _ => None,
    };
    if status == StatusCode::CREATED
        && let Some(location) =
            single.location(item, alias_routing).and_then(|it| it.try_into().ok())
    {
        headers.insert(LOCATION, location);
    }
    build(status, headers, shape.render_single(item).into())
}

pub(super) async fn compress(response: &mut Response<Body>) {
    let pieces = response.body().pieces();
    let bytes: usize = pieces.iter().map(Bytes::len).sum();
    if bytes < WORTH_GZIP_BYTES || response.headers().contains_key(CONTENT_ENCODING) {
        return;
    }
    let plain = pieces.clone();
    *response.body_mut() =
        run_heavy(bytes * GZIP_WORK, || keeping(gzip(&plain), plain)).await.into();
    response.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
}

fn items_body(shape: &Shape, summary: &Summary, items: Bytes, memory: ReplyMemory) -> Body {
    if !shape.is_plain() || items.len() < COPY_BELOW_BYTES {
        let reply = shape.render(summary, &items);
        return memory.attach(reply.len(), reply).into();
    }
    let mut head = Vec::new();
    summary.write_head(&mut head);
    let tail = memory.attach(items.len(), Summary::TAIL);
    Body::of_pieces([head.into(), items, tail])
}

fn relay(reply: &Reply, body: Bytes) -> Response<Body> {
    let mut headers = reply.headers.clone();
    remove_hop_by_hop(&mut headers);
    headers.remove(CONTENT_LENGTH);
    build(reply.status, headers, body.into())
}

pub(super) fn to_refusal(caller: &Caller, refusal: &Refusal) -> Response<Body> {
    let (status, kind) = match refusal {
        Refusal::OverBudget { .. } => {
            (StatusCode::PAYLOAD_TOO_LARGE, "bulkweir_too_large_exception")
        }
        Refusal::NoMemory | Refusal::Evicted => {
            (caller.client.profile.refusal, "bulkweir_overloaded_exception")
        }
        Refusal::Stalled => (StatusCode::REQUEST_TIMEOUT, "bulkweir_timeout_exception"),
        Refusal::Broken(_) | Refusal::Corrupt(_) => {
            (StatusCode::BAD_REQUEST, "bulkweir_body_exception")
        }
    };
    counter!("bulkweir_turned_away_total", "status" => status.as_str().to_owned()).increment(1);
    if matches!(refusal, Refusal::NoMemory | Refusal::Evicted)
        && caller.client.profile.drops_refusals
    {
        return hang_up();
    }
    failure(status, &error_object(kind, &refusal.to_string(), None), &caller.shape)
}
