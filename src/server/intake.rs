//! Reads and inflates a write's body, reserving memory before each step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::future::poll_immediate;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{timeout, timeout_at};

use super::caller::Caller;
use crate::bulk::{
    Action, Actions, Digest, Encoding, InflateError, Inflated, Inflater, Route, Target,
    count_lines, first_target, inflate_start,
};
use crate::memory::{ALLOWANCE_PER_ACTION, Ask, Grant, Memory, MemoryPermit, Rest};
use crate::offload::run_heavy;
use crate::request::Kind;

/// A body up to this size is in the connection's read buffer anyway.
const UNRESERVED_BYTES: usize = 16 * 1024;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that sends less than this in [`STALL_TIMEOUT`] has stalled.
const MIN_PROGRESS_BYTES: usize = 16 * 1024;
/// Once an upload has waited this long for its client, only what it has sent counts against others.
const SLOW_AFTER: Duration = Duration::from_millis(100);
/// What a compressed body is expected to take, as a multiple of its size.
const USUAL_INFLATION: usize = 16;
/// Enough of a body for its first action line.
const PEEK_BYTES: usize = 2048;
/// No deflate stream grows more.
const MAX_INFLATION: usize = 1032;

/// Why a request was turned away. In each case nothing of it was written.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error(
        "this request and its reply need at least {needed} of memory, and bulkweir's `memory` \
         setting leaves {allowed} for one request: send smaller requests or raise it"
    )]
    OverBudget { needed: ByteSize, allowed: ByteSize },
    #[error("not written: bulkweir's `memory` budget had no room within this client's hold")]
    NoMemory,
    #[error(
        "not written: bulkweir's `memory` budget is full, and other requests need this one's part"
    )]
    Evicted,
    #[error("the body arrived slower than 16 KiB in 30 s")]
    Stalled,
    #[error("the body could not be read: {0}")]
    Broken(#[from] hyper::Error),
    #[error(transparent)]
    Corrupt(#[from] InflateError),
}

/// A body as it was read.
pub(super) struct Parsed {
    pub route: Arc<Route>,
    pub actions: Actions,
    pub kind: Kind,
}

pub(super) struct Intake<'a> {
    pub caller: &'a Caller,
    encoding: Encoding,
    memory: &'a Memory,
    permit: MemoryPermit,
    has_reserved: bool,
    /// The size of the compressed body, which is kept until the plain one has been understood.
    compressed_bytes: usize,
    hold_ends: Instant,
}

impl<'a> Intake<'a> {
    pub fn new(
        memory: &'a Memory,
        caller: &'a Caller,
        encoding: Encoding,
        arrived: Instant,
    ) -> Self {
        let (permit, hold_ends) =
            (memory.permit(caller.client.key), arrived + caller.client.profile.hold);
        Self {
            caller,
            encoding,
            memory,
            permit,
            has_reserved: false,
            compressed_bytes: 0,
            hold_ends,
        }
    }

    pub async fn read(&mut self, body: &mut Incoming) -> Result<Vec<u8>, Refusal> {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        self.check_budget(announced)?;
        let mut whole = Vec::with_capacity(announced.min(UNRESERVED_BYTES));
        // Only time spent waiting for the client counts against it.
        let (mut waited, mut progress) = (Duration::ZERO, (0, Duration::ZERO));
        let (mut is_slow, mut rest) = (false, None);
        while !body.is_end_stream() {
            // Most frames are there already, and need no clock.
            let frame = match poll_immediate(body.frame()).await {
                Some(frame) => Ok(frame),
                None => {
                    let since = Instant::now();
                    let until = if is_slow { progress.1 + STALL_TIMEOUT } else { SLOW_AFTER };
                    let frame = Box::pin(timeout(until.saturating_sub(waited), body.frame())).await;
                    waited += since.elapsed();
                    frame
                }
            };
            if waited >= SLOW_AFTER && !std::mem::replace(&mut is_slow, true) {
                self.permit.note_slow();
            }
            match frame {
                Ok(Some(frame)) => {
                    whole.extend_from_slice(frame?.data_ref().map_or(&[], |data| data))
                }
                Ok(None) => break,
                Err(_) => {}
            }
            if whole.len() > progress.0 + MIN_PROGRESS_BYTES {
                progress = (whole.len(), waited);
                self.check_budget(whole.len())?;
                let rest = *rest.get_or_insert_with(|| self.estimate(announced, &whole));
                self.reserve(Ask { bytes: whole.len(), rest }, &whole, self.encoding).await?;
                // Allocate the announced size, whose untouched pages are not resident. Doing so before
                // the first reservation would keep a waiting upload from reusing freed memory.
                whole.reserve_exact(announced.saturating_sub(whole.len()));
            } else if waited >= progress.1 + STALL_TIMEOUT {
                return Err(Refusal::Stalled);
            }
        }
        self.check_budget(whole.len())?;
        whole.shrink_to_fit();
        Ok(whole)
    }

    /// What the request will take in all, if the rest of its body is like `start`.
    fn estimate(&self, announced: usize, start: &[u8]) -> Rest {
        if announced == 0 {
            return Rest::Unknown;
        }
        if self.encoding != Encoding::Plain {
            let inflated =
                announced.saturating_mul(USUAL_INFLATION).min(self.memory.max_request / 8);
            return Rest::UpTo(inflated.max(announced));
        }
        let actions = count_lines(&start[..UNRESERVED_BYTES]) / 2;
        Rest::UpTo(
            announced + announced.div_ceil(UNRESERVED_BYTES) * actions * ALLOWANCE_PER_ACTION,
        )
    }

    /// `None` if the encoding is unknown or the stream unfinished. The cluster may still take it.
    pub async fn inflate(&mut self, body: &mut Vec<u8>) -> Result<Option<Vec<u8>>, Refusal> {
        let compressed = Bytes::from(std::mem::take(body));
        self.compressed_bytes = compressed.len();
        let plain = match Inflater::new(self.encoding, &compressed) {
            Some(inflater) => Box::pin(self.run_inflater(inflater, &compressed)).await?,
            None => None,
        };
        *body = compressed.into();
        Ok(plain)
    }

    async fn run_inflater(
        &mut self,
        mut inflater: Inflater,
        input: &[u8],
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let compressed = input.len();
        let room = self.memory.max_request.saturating_sub(compressed + 1);
        let mut output = Vec::new();
        // A step that is not filled shows that the body has ended.
        let mut step = inflater.size_hint.min(compressed * MAX_INFLATION).max(1024).min(room) + 1;
        loop {
            let bytes = compressed + output.len() + step;
            // Its actions will take more. A second step shows that the hint was wrong.
            let likely = bytes + step.min(self.memory.max_request / 2) / 4;
            let rest = if output.is_empty() { Rest::UpTo(likely) } else { Rest::Unknown };
            self.reserve(Ask { bytes, rest }, input, self.encoding).await?;
            let inflated;
            (inflater, output, inflated) = self
                .run_heavy(step, move || {
                    let inflated = inflater.inflate(&mut output, step);
                    (inflater, output, inflated)
                })
                .await;
            match inflated? {
                Inflated::Partly => self.check_budget(output.len())?,
                Inflated::Unfinished => return Ok(None),
                Inflated::Whole => {
                    output.shrink_to_fit();
                    return Ok(Some(output));
                }
            }
            step = output.len().min(room.saturating_sub(output.len())) + 1;
        }
    }

    /// Runs work on the reserved memory. The work goes on if the client leaves, so it takes the
    /// permit along, or the next request would be given memory that is still in use.
    pub async fn run_heavy<T: Send + 'static>(
        &mut self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = std::mem::replace(&mut self.permit, self.memory.permit(Digest::default()));
        let result;
        (result, self.permit) = run_heavy(bytes, move || (work(), permit)).await;
        result
    }

    /// Reserves room for a list of up to `actions` actions. Most take two lines, and so count twice.
    pub async fn reserve_for_plain(&mut self, body: &[u8], actions: usize) -> Result<(), Refusal> {
        let bytes = self.compressed_bytes + body.len() + actions * size_of::<Action>();
        let rest = Rest::UpTo(body.len() + actions / 2 * ALLOWANCE_PER_ACTION);
        self.reserve(Ask { bytes, rest }, body, Encoding::Plain).await
    }

    /// `start` is the body so far.
    async fn reserve(&mut self, ask: Ask, start: &[u8], encoding: Encoding) -> Result<(), Refusal> {
        if ask.bytes <= UNRESERVED_BYTES {
            return Ok(());
        }
        if !std::mem::replace(&mut self.has_reserved, true) {
            self.permit.set_targets(self.peek(start, encoding).as_slice());
        }
        self.ask(ask).await
    }

    /// The first target is known before any memory is reserved, so a request for a stalled one
    /// can wait unread.
    fn peek(&self, start: &[u8], encoding: Encoding) -> Option<Target> {
        let default_index = self.caller.route.as_ref()?.endpoint.default_index.as_deref();
        let start = Bytes::copy_from_slice(&start[..start.len().min(PEEK_BYTES)]);
        first_target(&inflate_start(encoding, &start, PEEK_BYTES).0, default_index)
    }

    /// Makes the last reservation, of `bytes` in all, which lasts as long as `body` does.
    pub async fn finish(
        mut self,
        body: Vec<u8>,
        bytes: usize,
        targets: &[Target],
    ) -> Result<Bytes, Refusal> {
        self.permit.set_targets(targets);
        self.ask(Ask { bytes, rest: Rest::Nothing }).await?;
        Ok(self.permit.attach(body))
    }

    async fn ask(&mut self, ask: Ask) -> Result<(), Refusal> {
        self.check_budget(ask.bytes)?;
        let Some(grant) = self.permit.ask(ask) else { return Ok(()) };
        // Wait at least a second for memory, even if a long upload has used up the hold.
        let deadline = self.hold_ends.max(Instant::now() + Duration::from_secs(1));
        match Box::pin(timeout_at(deadline.into(), grant)).await {
            Ok(Ok(Grant::Given)) => Ok(()),
            Ok(Ok(Grant::Evicted)) => Err(Refusal::Evicted),
            _ => Err(Refusal::NoMemory),
        }
    }

    fn check_budget(&self, bytes: usize) -> Result<(), Refusal> {
        if bytes > self.memory.max_request {
            let [needed, allowed] =
                [bytes, self.memory.max_request].map(|bytes| ByteSize(bytes as u64));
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
