//! Hands a batch to the cluster, compressed where that is set or needed.

use http::StatusCode;

use super::Ingest;
use crate::bulk::{CallError, Reply, WORTH_GZIP_BYTES, count_lines, gzip, gzip_tightly};
use crate::engine::{Batch, BatchBody};
use crate::memory::ALLOWANCE_PER_ACTION;
use crate::offload::{GZIP_WORK, run_heavy};

const TIGHT_GZIP_WORK: usize = 64;

impl Ingest {
    pub(super) async fn deliver(&self, batch: &Batch) -> Result<Reply, CallError> {
        let body = (self.compresses && !batch.route().is_passthrough).then(|| batch.body());
        let delivery = match body.filter(|body| body.remaining_bytes() >= WORTH_GZIP_BYTES) {
            Some(body) => self.deliver_compressed(batch, body, GZIP_WORK, gzip).await,
            None => self.upstream.deliver(batch, None, expected_reply_bytes(batch)).await,
        };
        // A gateway may count compressed bytes. A batch with more actions is cut instead.
        let is_too_large =
            matches!(&delivery, Ok(it) if it.status == StatusCode::PAYLOAD_TOO_LARGE);
        if is_too_large && batch.actions() == 1 && batch.payloads().all(|it| it.was_inflated) {
            return self
                .deliver_compressed(batch, batch.body(), TIGHT_GZIP_WORK, gzip_tightly)
                .await;
        }
        delivery
    }

    async fn deliver_compressed(
        &self,
        batch: &Batch,
        body: BatchBody,
        work: usize,
        compress: fn(BatchBody) -> Vec<u8>,
    ) -> Result<Reply, CallError> {
        let gzipped = run_heavy(body.remaining_bytes() * work, move || compress(body)).await;
        let size = gzipped.len();
        let gzipped = self.memory.charge(gzipped.into(), size);
        self.upstream.deliver(batch, Some(gzipped), expected_reply_bytes(batch)).await
    }
}

/// What a reply without errors takes. A bulk that is not understood mostly has two lines
/// for each action.
fn expected_reply_bytes(batch: &Batch) -> usize {
    let actions = match batch.actions() {
        0 => batch.payloads().map(|payload| count_lines(&payload.body)).sum::<usize>() / 2,
        actions => actions,
    };
    actions * ALLOWANCE_PER_ACTION
}
