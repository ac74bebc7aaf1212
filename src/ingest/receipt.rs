//! The steps of a write from the engine on. At each of them its client may leave, so each is a guard.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio::sync::oneshot;

use super::driver::Ingest;
use crate::bulk::Failure;
use crate::engine::{Finished, RequestId};
use crate::memory::ALLOWANCE_PER_ACTION;
use crate::offload::run_heavy;
use crate::request::{Delivery, Payload, Response};

/// A request that the engine has. Dropping it tells the engine that the client has left.
pub struct Submitted<'a> {
    ingest: &'a Arc<Ingest>,
    arrived: Instant,
    /// `None` once the engine has given it back.
    id: Option<RequestId>,
    receiver: oneshot::Receiver<Finished>,
}

/// A request that has ended. Until its reply is handed to the connection, the client can still leave
/// without it, and its re-send then needs the ids.
pub struct Receipt<'a> {
    ingest: &'a Arc<Ingest>,
    arrived: Instant,
    finished: Arc<Finished>,
    is_counted: bool,
    has_items: bool,
    is_delivered: bool,
}

pub struct Answer<'a> {
    pub receipt: Receipt<'a>,
    pub response: Response,
}

impl<'a> Submitted<'a> {
    pub(super) fn new(ingest: &'a Arc<Ingest>, arrived: Instant, payload: Box<Payload>) -> Self {
        ingest.counters.record_request(&payload);
        let (sender, receiver) = oneshot::channel();
        let id = ingest.drive(|engine, now| engine.handle_request(now, arrived, *payload, sender));
        Self { ingest, arrived, id: Some(id), receiver }
    }

    /// It can be awaited again after its future has been dropped. `None` if the proxy is stopping.
    pub async fn finished(&mut self) -> Option<Receipt<'a>> {
        let finished = (&mut self.receiver).await.ok()?;
        self.id = None;
        Some(Receipt::new(self.ingest, self.arrived, finished))
    }

    /// Takes the request back, unless it has become one that the spool cannot take.
    pub fn withdraw_to_spool(&mut self) -> Option<Receipt<'a>> {
        let is_passthrough =
            self.id.is_some_and(|id| self.ingest.drive(|engine, _| engine.is_passthrough(id)));
        if is_passthrough { None } else { self.withdraw() }
    }

    /// Takes the request back as it is now. An attempt that is under way goes on.
    fn withdraw(&mut self) -> Option<Receipt<'a>> {
        let id = self.id.take()?;
        let cancelled = self.ingest.drive(|engine, now| engine.handle_cancel(now, id));
        let finished = cancelled.or_else(|| self.receiver.try_recv().ok())?;
        Some(Receipt::new(self.ingest, self.arrived, finished))
    }
}

impl Drop for Submitted<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl<'a> Receipt<'a> {
    pub(super) fn new(ingest: &'a Arc<Ingest>, arrived: Instant, finished: Finished) -> Self {
        let (finished, (is_counted, has_items, is_delivered)) =
            (finished.into(), Default::default());
        Self { ingest, arrived, finished, is_counted, has_items, is_delivered }
    }

    pub fn payload(&self) -> &Arc<Payload> {
        &self.finished.payload
    }

    fn work(&self) -> usize {
        self.payload().actions.list.len() * ALLOWANCE_PER_ACTION
    }

    /// Words the response, and counts the request's end. `None` if the request was withdrawn.
    pub async fn into_answer(mut self) -> Option<Answer<'a>> {
        let (ingest, finished, arrived) =
            (self.ingest.clone(), self.finished.clone(), self.arrived);
        let conclude = move || {
            let response = ingest.counters.record_end(&finished)?;
            finished.record_results(&response);
            finished.payload.stats.settle(arrived.elapsed());
            ingest.answered.fetch_add(1, Relaxed);
            Some(response)
        };
        self.is_counted = true;
        let response = run_heavy(self.work(), conclude).await?;
        self.has_items = matches!(response, Response::Items { .. });
        Some(Answer { receipt: self, response })
    }

    /// The reply has been handed to the connection.
    pub fn confirm(mut self) {
        self.is_delivered = true;
    }

    /// See [`Finished::is_unfinished`].
    pub fn is_unfinished(&self) -> bool {
        self.finished.is_unfinished()
    }

    pub fn is_spooled(&self) -> bool {
        self.finished.is_spooled()
    }

    /// Fixes the request's ids and notes them in the journal, as before an attempt. Returns the
    /// positions of the actions to spool, each with whether it may be stored already.
    pub fn begin_spooling(&mut self) -> Vec<(usize, bool)> {
        self.ingest.ids.steer_ahead(Instant::now(), &self.finished);
        self.ingest.write_journal();
        Arc::make_mut(&mut self.finished).begin_spooling()
    }

    pub async fn end_spooling(&mut self, result: Result<(), Failure>) {
        let mut finished = Finished::clone(&self.finished);
        let end = move || {
            finished.end_spooling(result);
            finished.into()
        };
        self.finished = run_heavy(self.work(), end).await;
    }
}

impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        self.ingest.remember_ids(&self.finished, self.has_items && self.is_delivered);
        if !self.is_counted {
            self.ingest.counters.record_end(&self.finished);
        }
    }
}

impl Answer<'_> {
    /// What has become of each action.
    pub async fn deliveries(&self) -> Vec<Delivery> {
        let (finished, response) = (self.receipt.finished.clone(), self.response.clone());
        run_heavy(self.receipt.work(), move || finished.deliveries(&response)).await
    }
}
