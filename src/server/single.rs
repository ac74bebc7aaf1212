//! Reads a single-document call as a bulk of one action, so that it can be merged or spooled.

use std::sync::Arc;

use http::request::Parts;
use serde::de::IgnoredAny;

use super::intake::{Intake, Parsed};
use crate::bulk::{Actions, Op, Route, Single, on_one_line, read_actions};
use crate::config::SpoolMode;
use crate::ingest::Ingest;
use crate::metadata::Write;
use crate::request::{Kind, Original};

/// Replaces `body` with that of a bulk, if one does the same.
pub(super) async fn read_single(
    ingest: &Ingest,
    intake: &mut Intake<'_>,
    route: Arc<Route>,
    single: &Single,
    head: &Parts,
    body: &mut Vec<u8>,
) -> Option<Parsed> {
    if route.endpoint.waits_for_refresh {
        return None;
    }
    let (caller, index) = (intake.caller, route.endpoint.default_index.as_deref());
    // Only a bulk can be spooled, so more calls are made one for such a target.
    let is_spooled = index.is_some_and(|it| caller.rules.spool(it) != SpoolMode::Never);
    if is_spooled && memchr::memchr2(b'\n', b'\r', body).is_some() {
        let whole = std::mem::take(body);
        *body = intake.run_heavy(whole.len(), move || joined_if_valid(whole)).await;
    }
    let is_plain_update = is_spooled && single.op == Op::Update && {
        let write =
            Write { client: caller.client.key, route: &route, actions: &single.as_action(body) };
        Box::pin(ingest.has_no_pipelines(write)).await
    };
    let source_start = match is_plain_update {
        true => single.put_as_bulk_without_pipelines(&head.headers, body)?,
        false => single.put_as_bulk(&head.headers, body)?,
    };
    let gains = |it: &Actions| {
        !is_plain_update || (it.list[0].effect.is_repeatable() && !it.returns_source)
    };
    let Some(actions) = read_actions(body, index).ok().filter(gains) else {
        body.drain(..source_start);
        body.pop();
        return None;
    };
    let path_and_query = head.uri.path_and_query().map_or("/", |both| both.as_str()).into();
    let kind = Kind::Single(Original {
        method: head.method.clone(),
        path_and_query,
        source_start,
        added_routing: Default::default(),
    });
    Some(Parsed { route, actions, kind })
}

/// A document in a bulk has to be on one line.
fn joined_if_valid(document: Vec<u8>) -> Vec<u8> {
    match serde_json::from_slice::<IgnoredAny>(&document) {
        Ok(_) => on_one_line(&document).into(),
        Err(_) => document,
    }
}
