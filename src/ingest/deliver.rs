//! Hands a batch to the cluster, with gzip both ways if that is set.

use http::header::CONTENT_ENCODING;

use super::{Ingest, run_heavy};
use crate::bulk::{Encoding, Inflated, Inflater, Reply, WORTH_GZIP_BYTES, gzip};
use crate::engine::{Batch, Delivery, Doubt};

/// Compressing a byte takes about as long as scanning this many.
pub const GZIP_WORK: usize = 8;

impl Ingest {
    pub(super) async fn deliver(&self, batch: &Batch) -> Delivery {
        let body = (self.compresses && !batch.route().is_verbatim).then(|| batch.body());
        let Some(body) = body.filter(|body| body.remaining_bytes() >= WORTH_GZIP_BYTES) else {
            return self.upstream.deliver(batch, None).await;
        };
        let gzipped = run_heavy(body.remaining_bytes() * GZIP_WORK, || gzip(body)).await;
        let size = gzipped.len();
        match self.upstream.deliver(batch, Some(self.memory.charge(gzipped.into(), size))).await {
            Delivery::Replied(reply) => {
                let limit = self.upstream.max_reply_bytes;
                let plain = run_heavy(reply.body.len() * GZIP_WORK, move || inflate(reply, limit));
                let cause = || "the cluster's compressed reply was damaged or too large".into();
                plain.await.map_or_else(
                    || Delivery::MaybeSent(Doubt::ReplyLost, cause()),
                    Delivery::Replied,
                )
            }
            failed => failed,
        }
    }
}

fn inflate(mut reply: Reply, limit: usize) -> Option<Reply> {
    let Some(mut inflater) = Inflater::new(Encoding::of(&reply.headers), &reply.body) else {
        return Some(reply);
    };
    let (mut plain, room) = (Vec::new(), inflater.size_hint.min(limit) + 1);
    if !matches!(inflater.inflate(&mut plain, room), Ok(Inflated::Whole)) {
        return None;
    }
    reply.headers.remove(CONTENT_ENCODING);
    Some(Reply { body: plain.into(), ..reply })
}
