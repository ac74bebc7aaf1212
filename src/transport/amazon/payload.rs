//! Layer: hashes the body of a call that will be signed. The hash goes into the head, so a
//! streamed body is first read whole, within the memory budget.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use bytesize::ByteSize;
use http::header::TRANSFER_ENCODING;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::Signer;
use crate::bulk::Digest;
use crate::memory::{Ask, Grant, Memory, MemoryPermit, Rest};
use crate::message::{Body, own_failure};
use crate::offload::run_heavy;
use crate::transport::body::RequestBody;
use crate::transport::call::{Call, Next, Outcome};

/// Hashing a byte takes about as long as scanning this many.
const SHA256_WORK: usize = 4;
/// A body up to this size is in the connection's read buffer anyway.
const UNRESERVED_BYTES: usize = 16 * 1024;
/// For a whole body, so that a slow client cannot keep its memory.
const READ_TIMEOUT: Duration = Duration::from_secs(2 * 60);
const MEMORY_TIMEOUT: Duration = Duration::from_secs(10);
/// Once an upload has taken this long, only what it has sent counts against others.
const SLOW_AFTER: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(
        "a signed call is read whole, and bulkweir's `memory` setting leaves {0} for one request: \
         send a smaller one or raise it"
    )]
    OverBudget(ByteSize),
    #[error("not sent: bulkweir's `memory` budget has no room to sign this call")]
    NoMemory,
    #[error("not sent: the body broke off, or took over 2 minutes to arrive")]
    Broken,
}

pub async fn call(signer: Option<Arc<Signer>>, mut call: Call, next: impl Next) -> Outcome {
    let Some(signer) = signer.filter(|signer| signer.client.is_ours(&call)) else {
        return next.run(call).await;
    };
    if matches!(call.body, RequestBody::Streamed(_)) {
        let reading = timeout(READ_TIMEOUT, read(std::mem::take(&mut call.body), &signer.memory));
        let whole = match Box::pin(reading).await.unwrap_or(Err(Refusal::Broken)) {
            Ok(whole) => whole,
            Err(refusal) => return Ok(refusal.into()),
        };
        call.body = RequestBody::replayable(whole.len(), move || std::iter::once(whole.clone()));
        call.headers.remove(TRANSFER_ENCODING);
    }
    if let RequestBody::Replayable { bytes, pieces } = call.body.clone() {
        call.body_sha256 = Some(run_heavy(bytes * SHA256_WORK, move || hash(pieces())).await);
    }
    next.run(call).await
}

/// In hexadecimal.
fn hash(pieces: impl Iterator<Item = Bytes>) -> String {
    let mut context = Context::new(&SHA256);
    pieces.for_each(|piece| context.update(&piece));
    context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

async fn read(body: RequestBody, memory: &Memory) -> Result<Bytes, Refusal> {
    let (mut body, announced) = body.open(Box::pin(async { Ok(()) }));
    let announced = announced.map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
    let (mut whole, mut permit) = (Vec::new(), memory.permit(Digest::default()));
    let (began, mut is_slow) = (tokio::time::Instant::now(), false);
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            () = tokio::time::sleep_until(began + SLOW_AFTER), if !is_slow => {
                is_slow = true;
                permit.note_slow();
                continue;
            }
        };
        let Some(frame) = frame else { break };
        whole
            .extend_from_slice(frame.map_err(|_| Refusal::Broken)?.data_ref().map_or(&[], |it| it));
        if whole.len().max(announced.unwrap_or(0)) > memory.max_request {
            // Closing on a client that is still sending would reset it before it has read why.
            tokio::spawn(timeout(READ_TIMEOUT, async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
            return Err(Refusal::OverBudget(ByteSize(memory.max_request as u64)));
        }
        let rest = announced.map_or(Rest::Unknown, Rest::UpTo);
        reserve(&mut permit, Ask { bytes: whole.len(), rest }).await?;
    }
    whole.shrink_to_fit();
    reserve(&mut permit, Ask { bytes: whole.len(), rest: Rest::Nothing }).await?;
    Ok(permit.attach(whole))
}

async fn reserve(permit: &mut MemoryPermit, ask: Ask) -> Result<(), Refusal> {
    if ask.bytes <= UNRESERVED_BYTES {
        return Ok(());
    }
    let Some(grant) = permit.ask(ask) else { return Ok(()) };
    match timeout(MEMORY_TIMEOUT, grant).await {
        Ok(Ok(Grant::Given)) => Ok(()),
        _ => Err(Refusal::NoMemory),
    }
}

impl From<Refusal> for Response<Body> {
    fn from(refusal: Refusal) -> Self {
        let (status, kind) = match refusal {
            Refusal::OverBudget(_) => {
                (StatusCode::PAYLOAD_TOO_LARGE, "bulkweir_too_large_exception")
            }
            Refusal::NoMemory => (StatusCode::TOO_MANY_REQUESTS, "bulkweir_overloaded_exception"),
            Refusal::Broken => (StatusCode::BAD_REQUEST, "bulkweir_body_exception"),
        };
        own_failure(status, kind, &refusal.to_string())
    }
}
