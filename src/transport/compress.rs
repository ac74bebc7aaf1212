//! Layer: compresses a replayable body, if `upstream_gzip` is set or the body fits no other way.

use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderValue, StatusCode};

use super::body::{Pieces, RequestBody};
use super::call::{Call, Next, Outcome};
use crate::bulk::{WORTH_GZIP_BYTES, gzip, gzip_tightly};
use crate::memory::Memory;
use crate::offload::{GZIP_WORK, run_heavy};

const GZIP: HeaderValue = HeaderValue::from_static("gzip");
/// Compressing a byte tightly takes about as long as scanning this many.
const TIGHT_GZIP_WORK: usize = 64;

pub async fn call((is_on, memory): (bool, Memory), mut call: Call, next: impl Next) -> Outcome {
    let retry = call.gzips_if_too_large.then(|| call.clone());
    if is_on && !call.is_relayed && call.body.replayable_bytes() >= Some(WORTH_GZIP_BYTES) {
        compress(&mut call, &memory, GZIP_WORK, gzip).await;
    }
    let response = next.run(call).await?;
    let is_too_large = response.status() == StatusCode::PAYLOAD_TOO_LARGE;
    let Some(mut call) = retry.filter(|_| is_too_large) else { return Ok(response) };
    // A gateway may count compressed bytes.
    compress(&mut call, &memory, TIGHT_GZIP_WORK, gzip_tightly).await;
    next.run(call).await
}

async fn compress(call: &mut Call, memory: &Memory, work: usize, gzip: fn(Pieces) -> Vec<u8>) {
    let RequestBody::Replayable { bytes, pieces } = call.body.clone() else { return };
    let gzipped = run_heavy(bytes * work, move || gzip(pieces())).await;
    let bytes = gzipped.len();
    let gzipped = memory.charge(gzipped.into(), bytes);
    call.body = RequestBody::replayable(bytes, move || std::iter::once(gzipped.clone()));
    call.headers.insert(CONTENT_ENCODING, GZIP);
    call.headers.extend((!call.is_relayed).then_some((ACCEPT_ENCODING, GZIP)));
}
