//! Layer: reads and inflates the whole reply to a call that has a timeout, within that time.

use http::header::USER_AGENT;
use http::{HeaderValue, Response};

use super::call::{Next, Outcome, ReplyLimit, ToNode};
use crate::bulk::{CallError, ReplyBuffer, ReplyTooLarge};
use crate::message::inflate;

pub const AGENT: HeaderValue =
    HeaderValue::from_static(concat!("bulkweir/", env!("CARGO_PKG_VERSION")));

pub async fn call(budget: usize, (node, mut call): ToNode, next: impl Next<ToNode>) -> Outcome {
    let Some(timeout) = call.timeout else { return next.run((node, call)).await };
    call.headers.entry(USER_AGENT).or_insert(AGENT);
    let buffer = match call.reply_limit {
        ReplyLimit::MemoryBudget => ReplyBuffer::exact(budget),
        ReplyLimit::Bytes(bytes) => ReplyBuffer::exact(bytes),
        ReplyLimit::Bulk { expected_bytes } => ReplyBuffer::abridging(budget + expected_bytes),
    };
    let exchange = async {
        let is_relayed = call.is_relayed;
        let response = next.run((node.clone(), call)).await?;
        let (head, body) = if is_relayed { response } else { inflate(response).await }.into_parts();
        match body.read_whole(buffer).await {
            Ok(body) => Ok(Response::from_parts(head, body.into())),
            Err(it) if it.is::<ReplyTooLarge>() => Err(CallError::TooLarge(node.describe(&*it))),
            Err(it) => Err(CallError::MaybeSent(node.describe(&*it))),
        }
    };
    let outcome = tokio::time::timeout(timeout, exchange).await;
    outcome.map_err(|_| CallError::TimedOut(node.url.to_string()))?
}
