//! Layer: gives a call to the least busy node, tells that node's health how it goes, and abandons
//! it at a dead end if it may be abandoned.

use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::Response;
use http::header::CONTENT_TYPE;

use super::call::{Call, MayAbandon, Next, Outcome, ToNode};
use super::health::Condition;
use super::node::Node;
use super::nodes::Nodes;
use crate::bulk::CallError;

/// A call that has waited this long is overdue. It then looks at its node this often.
const OVERDUE: Duration = Duration::from_secs(1);

pub async fn call(nodes: Arc<Nodes>, call: Call, next: impl Next<ToNode>) -> Outcome {
    let (is_streamed, waits_for_peers) = (call.timeout.is_none(), call.waits_for_peers);
    let (node, may_abandon) = (nodes.choose(), call.may_abandon.clone());
    let _in_flight = node.count_call();
    let outcome = tokio::select! {
        biased;
        outcome = next.run((node.clone(), call)) => outcome,
        () = dead_end(&nodes, &node, may_abandon) => {
            return Err(CallError::TimedOut(node.url.to_string()));
        }
    };
    let now = Instant::now();
    let is_outage = match &outcome {
        Ok(response) => {
            let mut health = node.health.lock();
            health.handle_reply(now);
            if is_failure(response) {
                health.handle_failure(now)
            } else {
                health.handle_success()
            }
            is_gateway_failure(response)
        }
        Err(CallError::TooLarge(_)) => false,
        // A forwarded call can also break because its client did.
        Err(CallError::MaybeSent(_)) if is_streamed => return outcome,
        Err(CallError::TimedOut(_)) if waits_for_peers => return outcome,
        Err(error) => {
            node.health.lock().handle_failure(now);
            if matches!(error, CallError::NeverSent(_)) {
                nodes.eject(&node, Condition::Failing, error);
            }
            true
        }
    };
    match is_outage {
        true => _ = nodes.failures_in_a_row.fetch_add(1, Relaxed),
        false => nodes.failures_in_a_row.store(0, Relaxed),
    }
    outcome
}

/// Returns once the call should be abandoned.
async fn dead_end(nodes: &Nodes, node: &Node, may_abandon: MayAbandon) {
    let began = Instant::now();
    loop {
        tokio::time::sleep(OVERDUE).await;
        let (now, may_abandon) = (Instant::now(), may_abandon.now());
        let has_alternative = nodes.has_healthy();
        let mut health = node.health.lock();
        health.handle_overdue(now, began, may_abandon);
        if may_abandon && health.is_dead_end(now, began, has_alternative) {
            return;
        }
    }
}

fn content_type<B>(response: &Response<B>) -> &str {
    response.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default()
}

/// Whether a healthy node would rarely answer so. It may still be the call's own fault.
fn is_failure<B>(response: &Response<B>) -> bool {
    match response.status().as_u16() {
        200..400 => content_type(response).starts_with("text/html"),
        404 => content_type(response).starts_with("text/"),
        status => status >= 500,
    }
}

/// The cluster's own 503s are JSON, and may be about one index only.
fn is_gateway_failure<B>(response: &Response<B>) -> bool {
    matches!(response.status().as_u16(), 502..=504) && !content_type(response).contains("json")
}
