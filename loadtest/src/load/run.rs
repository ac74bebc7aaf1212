//! The writers of one load, and when each request is due.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::requests::Requests;
use super::{Destination, Figures, Load, Tally};
use crate::Error;
use crate::client::Endpoint;
use crate::shipper::{Shipper, add_errors};

/// How late tokio's timer may wake an idle writer. That much is not the cluster's doing.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// Requests that were never sent are recorded in at most this many groups.
const UNSENT_GROUPS: u64 = 10_000;

pub(crate) struct Run {
    pub load: Load,
    endpoint: Endpoint,
    requests: Requests,
    next_request: AtomicU64,
    pub tally: Mutex<Tally>,
}

impl Run {
    /// Does the preparing, so that none of it is timed. `number` is unique within a scenario.
    pub fn new(
        load: &Load,
        number: usize,
        endpoint: &Endpoint,
        destination: &Destination,
    ) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            load: load.clone(),
            endpoint: endpoint.clone(),
            requests: Requests::new(load, number, endpoint, destination)?,
            next_request: AtomicU64::new(0),
            tally: Mutex::default(),
        }))
    }

    pub async fn go(self: Arc<Self>, stop: CancellationToken) {
        let started = Instant::now();
        let deadline = started + self.load.duration;
        let mut writers = JoinSet::new();
        for _ in 0..self.load.writers {
            let shipper = Shipper::new(&self.endpoint, self.load.behaviour(), deadline, &stop);
            writers.spawn(self.clone().write(shipper, started, stop.clone()));
        }
        writers.join_all().await;
        self.finish(started.elapsed(), &stop);
    }

    pub fn figures(&self) -> Figures {
        self.tally.lock().figures(self.load.title(), self.load.api)
    }

    /// From 0 to 1, by time or by count, whichever is ahead.
    pub fn progress(&self, elapsed: Duration) -> f64 {
        let by_count =
            self.tally.lock().ended() as f64 / self.load.count.unwrap_or(u64::MAX) as f64;
        elapsed.div_duration_f64(self.load.duration).max(by_count).min(1.0)
    }

    async fn write(
        self: Arc<Self>,
        mut shipper: Shipper,
        started: Instant,
        stop: CancellationToken,
    ) {
        while !shipper.is_due_to_stop() {
            let request = self.next_request.fetch_add(1, Ordering::Relaxed);
            let actions = self.documents_before(request + 1) - self.documents_before(request);
            let due = self.due(request);
            if actions == 0 || due.is_some_and(|due| due >= self.load.duration) {
                break;
            }
            let since = match due.map(|due| started + due) {
                None => Instant::now(),
                // Every writer was busy, and the wait for one counts.
                Some(due) if due <= Instant::now() => due,
                Some(due) => match stop.run_until_cancelled(sleep_until(due)).await {
                    Some(()) => Instant::now().min(due + TIMER_SLACK),
                    None => break,
                },
            };
            let encode = |positions: &[usize]| self.requests.wire(request, positions);
            let fates = shipper.deliver(self.load.api, actions as usize, encode).await;
            let now = Instant::now();
            self.tally.lock().record(now - started, now - since, fates);
        }
        add_errors(&mut self.tally.lock().errors, shipper.errors);
    }

    fn documents_before(&self, request: u64) -> u64 {
        (request * self.load.per_request()).min(self.load.count.unwrap_or(u64::MAX))
    }

    /// Since the start. `None` in a closed loop.
    fn due(&self, request: u64) -> Option<Duration> {
        let rate = self.load.rate?;
        Some(Duration::from_secs_f64(self.documents_before(request) as f64 / rate as f64))
    }

    /// In an open loop, requests that fell due and never got a writer count with their wait so far.
    /// Leaving them out would hide the worst of a stall.
    fn finish(&self, elapsed: Duration, stop: &CancellationToken) {
        let mut tally = self.tally.lock();
        tally.elapsed = elapsed;
        let Some(rate) = self.load.rate else { return };
        let window = match stop.is_cancelled() {
            true => self.load.duration.min(elapsed),
            false => self.load.duration,
        };
        let documents = (window.as_secs_f64() * rate as f64).ceil() as u64;
        let documents = documents.min(self.load.count.unwrap_or(u64::MAX));
        let (sent, owed) = (tally.requests, documents.div_ceil(self.load.per_request()));
        let group = owed.saturating_sub(sent).div_ceil(UNSENT_GROUPS).max(1);
        for request in (sent..owed).step_by(group as usize) {
            let waited = elapsed.saturating_sub(self.due(request).unwrap_or_default());
            tally.record_wait(waited, group.min(owed - request));
        }
        tally.unsent = self.documents_before(owed).saturating_sub(self.documents_before(sent));
        // The last request's share of the schedule runs on after its answer.
        tally.elapsed = elapsed.max(self.due(sent).unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shipper::Fate;

    #[test]
    fn a_stall_in_an_open_loop_shows_in_the_median() {
        let load = Load { batch: 10, rate: Some(100), ..Load::default() };
        let destination = Destination { indices: vec!["t".into()], are_streams: false };
        let endpoint = Endpoint::new("http://127.0.0.1:1").unwrap();
        let run = Run::new(&load, 0, &endpoint, &destination).unwrap();
        let quick = Duration::from_millis(1);
        (0..20).for_each(|_| run.tally.lock().record(quick, quick, &[Fate::Acknowledged; 10]));
        run.finish(load.duration, &CancellationToken::new());

        // 80 of 100 requests have waited 0.1 to 8 s, so the 50th is the 30th of those.
        let Figures { unsent, latency_ms, .. } = run.figures();
        assert_eq!((unsent, (latency_ms.p50 / 100.0).round()), (800, 30.0));
    }
}
