//! Turns a batch into a call to the cluster.

use std::time::Duration;

use crate::bulk::{CallError, Reply, count_lines};
use crate::engine::Batch;
use crate::memory::ALLOWANCE_PER_ACTION;
use crate::transport::{Call, MayAbandon, ReplyLimit, RequestBody, Transport};

/// `refresh=wait_for` is slow by design.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// A longer `timeout` in a URL is as good as none.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) async fn deliver(transport: &Transport, batch: &Batch) -> Result<Reply, CallError> {
    let (route, endpoint) = (&batch.first().route, &batch.first().route.endpoint);
    let mut headers = route.headers.clone();
    if batch.requests() == 1 {
        headers.extend(batch.first().tracing_headers.iter().cloned());
    }
    // A bulk that was not parsed mostly has two lines for each action.
    let actions = match batch.actions() {
        0 => count_lines(&batch.first().body) / 2,
        actions => actions,
    };
    let (bytes, pieces) = batch.body();
    let call = Call {
        method: route.method.clone(),
        path_and_query: batch.path_and_query(),
        headers,
        body: RequestBody::replayable(bytes, pieces),
        is_relayed: batch.first().is_passthrough(),
        // A batch with more actions is split into parts instead.
        gzips_if_too_large: batch.actions() == 1 && batch.first().was_inflated,
        reply_limit: ReplyLimit::Bulk { expected_bytes: actions * ALLOWANCE_PER_ACTION },
        may_abandon: MayAbandon::when(batch.may_land_late()),
        ..Call::default()
    };
    // The waits that the URL asks the cluster for come on top of the attempt's timeout.
    let at_least = if endpoint.waits_for_refresh { REFRESH_TIMEOUT } else { Duration::ZERO };
    let asked_for = endpoint.timeout.unwrap_or_default().min(LONGEST_TIMEOUT);
    transport.fetch(call, transport.attempt_timeout.max(at_least) + asked_for).await
}
