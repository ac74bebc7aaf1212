//! Layer: asks with `Expect: 100-continue` before it sends a body larger than any accepted so far.
//! Elasticsearch hangs up on a body that is too large, and its 413 is then often lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio_util::sync::CancellationToken;

use super::call::{Call, Next, Outcome};

/// A body up to this size fits the socket's buffers, so a refusal of it is always read.
const SAFE_BODY_BYTES: usize = 256 * 1024;

pub async fn call(largest_accepted: Arc<AtomicUsize>, mut call: Call, next: impl Next) -> Outcome {
    let Some(bytes) = call.body.replayable_bytes() else { return next.run(call).await };
    let is_unproven = bytes > largest_accepted.load(Relaxed).max(SAFE_BODY_BYTES);
    call.expect_continue = is_unproven.then(CancellationToken::new);
    // A body that is still waiting when the call ends must never be sent.
    let _ended = call.expect_continue.clone().map(CancellationToken::drop_guard);
    let response = next.run(call).await?;
    match response.status().as_u16() {
        200 => _ = largest_accepted.fetch_max(bytes, Relaxed),
        413 => largest_accepted.store(0, Relaxed),
        _ => {}
    }
    Ok(response)
}
