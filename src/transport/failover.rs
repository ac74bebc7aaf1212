//! Layer: tries another node with a call that was never sent. Whether any other call may be
//! repeated is for the caller to decide.

use std::sync::Arc;

use super::call::{Call, Next, Outcome};
use super::nodes::Nodes;
use crate::bulk::CallError;

pub async fn call(nodes: Arc<Nodes>, call: Call, next: impl Next) -> Outcome {
    for _ in 1..nodes.all.len() {
        match next.run(call.clone()).await {
            Err(CallError::NeverSent(_)) if nodes.has_healthy() => {}
            outcome => return outcome,
        }
    }
    next.run(call).await
}
