//! What is recorded about each batch. The cluster's error texts stay out: they quote documents.

use std::time::Duration;

use metrics::{Histogram, histogram};
use tracing::{debug, warn};

use crate::bulk::{CallError, Reply};
use crate::engine::{Batch, Report};
use crate::stats::RateLimitedLog;

pub struct BatchLog {
    seconds: Histogram,
    actions: Histogram,
    undelivered: RateLimitedLog,
    failed_whole: RateLimitedLog,
    rejected: RateLimitedLog,
}

impl BatchLog {
    pub fn new() -> Self {
        Self {
            seconds: histogram!("bulkweir_batch_duration_seconds"),
            actions: histogram!("bulkweir_batch_actions"),
            undelivered: RateLimitedLog::default(),
            failed_whole: RateLimitedLog::default(),
            rejected: RateLimitedLog::default(),
        }
    }

    pub fn note_result(&self, batch: &Batch, result: &Result<Reply, CallError>, took: Duration) {
        let (requests, actions) = (batch.requests(), batch.actions());
        self.seconds.record(took);
        self.actions.record(actions as f64);
        match result {
            Err(cause) => {
                if let Some(batches) = self.undelivered.note() {
                    warn!(batches, "batches got no reply: {cause}");
                }
            }
            Ok(reply) => {
                let status = reply.status.as_u16();
                debug!(requests, actions, status, ?took, "batch");
                // A passthrough single-document call can end in any status.
                let is_single = batch.first().is_passthrough_single();
                if !matches!(status, 200 | 429)
                    && (!is_single || status >= 500)
                    && let Some(batches) = self.failed_whole.note()
                {
                    warn!(batches, latest_status = status, "batches failed whole");
                }
            }
        }
    }

    pub fn note_report(&self, report: &Report) {
        if let Some(verdict) = report.verdict.filter(|it| it.is_rejection())
            && let Some(batches) = self.rejected.note()
        {
            warn!(batches, latest = ?verdict, "the cluster is rejecting writes; holding and retrying");
        }
    }
}
