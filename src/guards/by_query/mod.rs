//! Counts `_update_by_query`, `_delete_by_query` and `_reindex` calls, and limits their
//! concurrency and rate where a rule says so.

pub mod call;
mod follow;
mod status;
mod table;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, Response, StatusCode};
use serde_json::Value;
use tokio::time::sleep;

use self::call::ByQueryCall;
use self::follow::TaskGuard;
pub use self::follow::Tasks;
pub use self::status::TasksStatus;
use self::table::Owner;
use super::incoming::{Origin, read_small, read_start};
use crate::bulk::{Encoding, UNKNOWN_OUTCOME, members};
use crate::message::{Body, own_failure};
use crate::metadata::{HANDLED, TaskKind};
use crate::stats::Count;
use crate::targets::Deletion;

/// A longer body is streamed on unread.
const BODY_BYTES: usize = 64 * 1024;
/// The counts come before the lists of slices and failures.
const REPLY_HEAD_BYTES: usize = 1024;
const NO_SLOT: &str = "not started: no place came free under bulkweir's `by_query_tasks` for this \
    index within this client's hold, or too many calls are waiting for one";

pub async fn serve<F: Future<Output = Response<Body>>>(
    tasks: &Arc<Tasks>,
    origin: &Origin,
    request: Request<Body>,
    next: impl FnOnce(Request<Body>) -> F,
) -> Response<Body> {
    let Some(mut call) = ByQueryCall::read(request.method(), request.uri()) else {
        return next(request).await;
    };
    let (mut head, mut body) = request.into_parts();
    let plain = match read_small(&head.headers, &mut body, BODY_BYTES).await {
        Ok(plain) => plain,
        Err(failure) => return *failure,
    };
    call.read_body(plain.as_deref().unwrap_or_default());
    let account = origin.account(&call.indices);
    account.add(Count::ByQueryCalls, 1);
    let credentials = origin.rules.harmless.credential_headers(&head.headers).into();
    let owner = Owner { account: account.clone(), credentials };
    let (guard, rate) = if origin.rules.by_query(&call.indices).is_some() {
        let hold = origin.client.profile.hold;
        let Some((guard, rate)) = tasks.wait_for_slot(call.clone(), owner, hold).await else {
            account.add(Count::ByQueryRefused, 1);
            return own_failure(
                StatusCode::TOO_MANY_REQUESTS,
                "bulkweir_overloaded_exception",
                NO_SLOT,
            );
        };
        (Some(guard), rate)
    } else {
        (tasks.note(call.clone(), owner), None)
    };
    if let Some(rate) = rate {
        call.throttle(rate, &mut head, &mut body, plain.as_deref());
    }
    drop(plain);
    let began = Instant::now();
    let mut reply = next(Request::from_parts(head, body)).await;
    // A gateway gave up, or the connection broke. The task may be running.
    if matches!(reply.status().as_u16(), 502..=504) {
        return reply;
    }
    let encoding = Encoding::of(reply.headers());
    let Ok((start, _)) = read_start(encoding, reply.body_mut(), REPLY_HEAD_BYTES).await else {
        let reason = "the task may have started: the cluster's reply broke off";
        return own_failure(StatusCode::BAD_GATEWAY, UNKNOWN_OUTCOME, reason);
    };
    let values = |names: &'static [&str]| {
        let named =
            members(&start).filter(|(key, ..)| names.iter().any(|it| it.as_bytes() == *key));
        named.filter_map(|(_, value, _)| serde_json::from_slice::<Value>(value).ok())
    };
    if call.kind == TaskKind::DeleteByQuery {
        reply.extensions_mut().insert(match values(&["deleted"]).next() {
            _ if call.is_detached => Deletion::Running,
            Some(count) if count == 0 => Deletion::None,
            _ => Deletion::Done,
        });
    }
    if call.is_detached && reply.status() == StatusCode::OK {
        if let Some(mut guard) = guard {
            guard.task_id = values(&["task"]).find_map(|id| id.as_str().map(Into::into));
        }
        return reply;
    }
    let done = values(&HANDLED).filter_map(|count| count.as_u64()).fold(0, u64::saturating_add);
    if let Some(rate) = rate {
        // The cluster does not pause after a batch that reaches `max_docs`.
        let owed = done as f64 / rate - began.elapsed().as_secs_f64();
        sleep(Duration::from_secs_f64(owed.clamp(0.0, 1.0))).await;
    }
    let counted = guard.map_or(0, TaskGuard::end);
    account.add(Count::ByQueryDocuments, done.saturating_sub(counted) as usize);
    reply
}
