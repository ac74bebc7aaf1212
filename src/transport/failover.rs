//! Layer: tries another node with a call that was never sent, or with a read that was abandoned.
//! Whether any other call may be repeated is for the caller to decide.

use std::sync::Arc;
use std::time::Instant;

use http::Method;

use super::call::{Call, Next, Outcome};
use super::nodes::Nodes;
use crate::bulk::CallError;

pub async fn call(nodes: Arc<Nodes>, call: Call, next: impl Next) -> Outcome {
    let began = Instant::now();
    let is_abandoned_read = || {
        call.method == Method::GET
            && call.may_abandon.now()
            && call.timeout.is_none_or(|timeout| began.elapsed() < timeout)
    };
    for _ in 1..nodes.all().len() {
        match next.run(call.clone()).await {
            // A forward proxy can turn a call away after some of its body has gone.
            Err(CallError::NeverSent(_)) if nodes.has_healthy() && call.body.is_intact() => {}
            Err(CallError::TimedOut(_)) if is_abandoned_read() => {}
            outcome => return outcome,
        }
    }
    next.run(call).await
}
