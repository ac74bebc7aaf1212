//! Reads and inflates a bulk request's body, reserving memory before each step.

use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{timeout, timeout_at};

use crate::bulk::{Encoding, InflateError, Inflated, Inflater};
use crate::engine::{Ask, Client, Grant};
use crate::ingest::{Memory, Permit, run_heavy};

/// The servers' default `http.max_content_length`, which they too count after inflating.
const MAX_BODY_BYTES: usize = 100 * 1024 * 1024;
/// A body up to this size is in the connection's read buffer anyway.
const UNRESERVED_BYTES: usize = 16 * 1024;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that sends less than this in [`STALL_TIMEOUT`] has stalled.
const MIN_PROGRESS_BYTES: usize = 16 * 1024;
/// No deflate stream grows more.
const MAX_INFLATION: usize = 1032;

/// Why a request was turned away. In each case nothing of it was written.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("the body is larger than 100 MiB, counted after inflating")]
    TooLarge,
    #[error(
        "this request and its reply need at least {needed} of memory, and bulkweir's `memory` \
         setting leaves {allowed} for one request: send smaller requests or raise it"
    )]
    OverBudget { needed: ByteSize, allowed: ByteSize },
    #[error("not written: bulkweir's `memory` budget had no room within this client's hold")]
    NoMemory,
    #[error("the body arrived slower than 16 KiB in 30 s")]
    Stalled,
    #[error("the body could not be read: {0}")]
    Broken(#[from] hyper::Error),
    #[error(transparent)]
    Corrupt(#[from] InflateError),
}

pub(super) struct Intake {
    permit: Permit,
    max_request: usize,
    hold_ends: Instant,
}

impl Intake {
    pub fn new(memory: &Memory, client: &Client, arrived: Instant) -> Self {
        let hold_ends = arrived + client.profile.hold;
        Self { permit: memory.permit(client.key), max_request: memory.max_request, hold_ends }
    }

    pub fn set_lane(&mut self, lane: Option<u64>) {
        self.permit.lane = lane;
    }

    pub async fn read(&mut self, body: &mut Incoming) -> Result<Vec<u8>, Refusal> {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        self.check_size(announced)?;
        // Pages that nothing has been written to cost nothing.
        let mut whole = Vec::with_capacity(announced);
        let (mut mark, mut patience) = (0, STALL_TIMEOUT);
        while !body.is_end_stream() {
            let waiting_since = Instant::now();
            let Some(frame) =
                timeout(patience, body.frame()).await.map_err(|_| Refusal::Stalled)?
            else {
                break;
            };
            let Ok(data) = frame?.into_data() else { continue };
            let length = whole.len() + data.len();
            (mark, patience) = match length - mark {
                MIN_PROGRESS_BYTES.. => (length, STALL_TIMEOUT),
                _ => (mark, patience.saturating_sub(waiting_since.elapsed())),
            };
            self.check_size(length)?;
            self.reserve(length).await?;
            whole.extend_from_slice(&data);
        }
        whole.shrink_to_fit();
        Ok(whole)
    }

    /// Replaces `body` with its plain form, or leaves it as it is and returns false.
    pub async fn inflate(
        &mut self,
        encoding: Encoding,
        body: &mut Vec<u8>,
    ) -> Result<bool, Refusal> {
        if encoding == Encoding::Plain {
            return Ok(true);
        }
        let compressed = Bytes::from(std::mem::take(body));
        let plain = match Inflater::new(encoding, &compressed) {
            Some(inflater) => self.run_inflater(inflater, compressed.len()).await?,
            None => None,
        };
        let is_plain = plain.is_some();
        *body = plain.unwrap_or_else(|| compressed.into());
        Ok(is_plain)
    }

    async fn run_inflater(
        &mut self,
        mut inflater: Inflater,
        compressed: usize,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let room = MAX_BODY_BYTES.min(self.max_request.saturating_sub(compressed + 1));
        let mut output = Vec::new();
        // A step that is not filled shows that the body has ended.
        let mut step = inflater.size_hint.min(compressed * MAX_INFLATION).max(1024).min(room) + 1;
        loop {
            self.reserve(compressed + output.len() + step).await?;
            let inflated;
            (inflater, output, inflated) = run_heavy(step, move || {
                let inflated = inflater.inflate(&mut output, step);
                (inflater, output, inflated)
            })
            .await;
            match inflated? {
                Inflated::Partly => self.check_size(output.len())?,
                Inflated::Unfinished => return Ok(None),
                Inflated::Whole => {
                    output.shrink_to_fit();
                    return Ok(Some(output));
                }
            }
            step = output.len().min(room.saturating_sub(output.len())) + 1;
        }
    }

    /// Raises the reservation to `bytes` in all.
    pub async fn reserve(&mut self, bytes: usize) -> Result<(), Refusal> {
        if bytes <= UNRESERVED_BYTES {
            return Ok(());
        }
        self.ask(Ask { bytes, is_last: false }).await
    }

    /// Makes the last reservation, of `bytes` in all, which lasts as long as `body` does.
    pub async fn finish(mut self, body: Vec<u8>, bytes: usize) -> Result<Bytes, Refusal> {
        self.ask(Ask { bytes, is_last: true }).await?;
        Ok(self.permit.attach(body))
    }

    async fn ask(&mut self, ask: Ask) -> Result<(), Refusal> {
        self.check_budget(ask.bytes)?;
        let Some(grant) = self.permit.ask(ask) else { return Ok(()) };
        // A long upload must not use up the time that it has for waiting.
        let deadline = self.hold_ends.max(Instant::now() + Duration::from_secs(1));
        match timeout_at(deadline.into(), grant).await {
            Ok(Ok(Grant::Given)) => Ok(()),
            _ => Err(Refusal::NoMemory),
        }
    }

    fn check_size(&self, body_bytes: usize) -> Result<(), Refusal> {
        if body_bytes > MAX_BODY_BYTES {
            return Err(Refusal::TooLarge);
        }
        self.check_budget(body_bytes)
    }

    fn check_budget(&self, bytes: usize) -> Result<(), Refusal> {
        if bytes > self.max_request {
            let [needed, allowed] = [bytes, self.max_request].map(|bytes| ByteSize(bytes as u64));
            return Err(Refusal::OverBudget { needed, allowed });
        }
        Ok(())
    }
}

/// Reads and drops the rest of a refused body. Closing on a client that is still sending would
/// reset the connection before it has read why.
pub(super) fn discard(mut body: Incoming) {
    if !body.is_end_stream() {
        tokio::spawn(timeout(STALL_TIMEOUT, async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
    }
}
