//! Layer: gives a call to the least busy node, and ejects a node that fails it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use http::Response;
use http::header::CONTENT_TYPE;

use super::call::{Call, Next, Outcome, ToNode};
use super::nodes::Nodes;
use crate::bulk::CallError;

pub async fn call(nodes: Arc<Nodes>, call: Call, next: impl Next<ToNode>) -> Outcome {
    let (is_streamed, waits_for_peers) = (call.timeout.is_none(), call.waits_for_peers);
    let node = nodes.choose();
    let _in_flight = node.count_call();
    let outcome = next.run((node.clone(), call)).await;
    match &outcome {
        // A forwarded call can also break because its client did.
        Err(CallError::MaybeSent(_)) if is_streamed => {}
        Err(CallError::TimedOut(_)) if waits_for_peers => {}
        Ok(response) if is_gateway_failure(response) => nodes.fail(node, &response.status()),
        Ok(_) | Err(CallError::TooLarge(_)) => nodes.failures_in_a_row.store(0, Relaxed),
        Err(error) => nodes.fail(node, error),
    }
    outcome
}

/// The cluster's own 503s are JSON, and may be about one index only.
fn is_gateway_failure<B>(response: &Response<B>) -> bool {
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
    matches!(response.status().as_u16(), 502..=504)
        && !content_type.is_some_and(|it| it.contains("json"))
}
