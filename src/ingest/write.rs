//! The steps of a write up to the engine: its account, the look-up of its targets, and its ids.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::driver::Ingest;
use super::receipt::{Answer, Receipt, Submitted};
use crate::bulk::Op;
use crate::engine::Finished;
use crate::memory::ALLOWANCE_PER_ACTION;
use crate::metadata::Write;
use crate::offload::run_heavy;
use crate::request::{Kind, Payload, Response, UNREAD_TARGET};
use crate::stats::RequestStats;
use crate::targets::AddedRouting;

const MAX_LOOKUP_WAIT: Duration = Duration::from_secs(15);
const BRIEF_LOOKUP_WAIT: Duration = Duration::from_secs(3);

impl Ingest {
    /// Takes a request through every step. Dropping the future, or the receipt before it is
    /// confirmed, means that the client has left.
    pub async fn write(
        self: &Arc<Self>,
        arrived: Instant,
        mut payload: Box<Payload>,
    ) -> Option<Answer<'_>> {
        // Only the cluster's own reply can show what a pipeline does to the routing.
        if matches!(self.look_up(&mut payload).await, AddedRouting::ByPipeline)
            && let Some(original) = payload.to_original()
        {
            *payload = original;
        }
        self.settle(arrived, &payload).await;
        let payload = self.prepare(arrived, payload).await;
        let receipt = self.submit(arrived, payload).finished().await?;
        receipt.into_answer().await
    }

    /// Counts a request in the accounts of its targets. It comes before any other step.
    pub fn open_stats(&self, now: Instant, payload: &mut Payload) {
        let mut table = self.stats_table.lock();
        let mut open = |name: &str| (table.account(now, &payload.client.name, name), 0);
        let mut targets: Vec<_> = payload.actions.targets.iter().map(|it| open(&it.name)).collect();
        targets.extend(targets.is_empty().then(|| open(UNREAD_TARGET)));
        drop(table);
        payload.actions.runs().for_each(|(target, actions)| targets[target].1 += actions);
        payload.stats = RequestStats::open(targets, payload.body.len());
    }

    /// Finds out which of the request's targets take ids, and what routing the cluster adds.
    pub async fn look_up(&self, payload: &mut Payload) -> AddedRouting {
        // Half of the hold is left for the write itself, and a drain is not outlasted.
        self.look_up_within(payload, (payload.client.profile.hold / 2).min(MAX_LOOKUP_WAIT)).await
    }

    /// The same for a write that can be spooled without an answer.
    pub async fn look_up_briefly(&self, payload: &mut Payload) {
        self.look_up_within(payload, self.brief_wait()).await;
    }

    /// False unless that is known of the write's one target.
    pub async fn has_no_pipelines(&self, write: Write<'_>) -> bool {
        self.cache.resolve(write, true, self.brief_wait()).await;
        self.cache.has_no_pipelines(write.route, &write.actions.targets[0])
    }

    fn brief_wait(&self) -> Duration {
        if self.upstream.is_unreachable() { Duration::ZERO } else { BRIEF_LOOKUP_WAIT }
    }

    async fn look_up_within(&self, payload: &mut Payload, patience: Duration) -> AddedRouting {
        if payload.is_unbatched() {
            return AddedRouting::None;
        }
        let needs_routing =
            payload.original().is_some() && payload.actions.list[0].op != Op::Delete;
        let write =
            Write { client: payload.client.key, route: &payload.route, actions: &payload.actions };
        let (id_policies, routing) = self.cache.resolve(write, needs_routing, patience).await;
        payload.id_policies = id_policies;
        if let Kind::Single(original) = &mut payload.kind {
            original.added_routing = routing.clone();
        }
        routing
    }

    /// Waits until the attempts of an earlier process, whose ids the request may borrow, have ended.
    pub async fn settle(&self, arrived: Instant, payload: &Payload) {
        if let Some(at) = self.settled_at.filter(|at| arrived < *at)
            && self.ids.backlog_for(payload).is_some()
        {
            Box::pin(tokio::time::sleep_until(at.into())).await;
        }
    }

    /// Does the hashing that the request's ids take.
    pub async fn prepare(
        self: &Arc<Self>,
        arrived: Instant,
        mut payload: Box<Payload>,
    ) -> Box<Payload> {
        if let Some(cost) = self.ids.overdue_cost(&payload) {
            payload = Box::pin(self.take_over(payload, cost)).await;
        }
        let work = payload.actions.list.len() * ALLOWANCE_PER_ACTION;
        let (cost, ingest) = (work.max(self.ids.cost(&payload)), self.clone());
        let prepare = move || {
            ingest.ids.prepare(arrived, &mut payload);
            payload
        };
        run_heavy(cost, prepare).await
    }

    /// Refuses the overdue requests that this one repeats, so that it can borrow their ids.
    async fn take_over(self: &Arc<Self>, payload: Box<Payload>, cost: usize) -> Box<Payload> {
        let ids = self.ids.clone();
        let (overdue, payload) =
            run_heavy(cost, move || (ids.find_overdue(Instant::now(), &payload), payload)).await;
        for id in overdue {
            let _handing_over = self.handing_over.lock();
            if let Some(finished) = self.drive(|engine, now| engine.handle_resend(now, id)) {
                self.remember_ids(&finished.into(), false);
            }
        }
        payload
    }

    /// Gives a prepared request its ids, and hands it to the engine. From here on a guard keeps the ids
    /// that it has borrowed if its client leaves.
    pub fn submit(self: &Arc<Self>, arrived: Instant, mut payload: Box<Payload>) -> Submitted<'_> {
        self.ids.assign(arrived, &mut payload);
        payload.share = self.rules.load().share(&payload.client.name, &payload.actions);
        Submitted::new(self, arrived, payload)
    }

    /// The same for a request from the spool, which has its ids and its share already. It also
    /// waits for earlier requests with one of `order_keys`.
    pub fn submit_spooled(
        self: &Arc<Self>,
        mut payload: Box<Payload>,
        order_keys: Vec<u64>,
    ) -> Submitted<'_> {
        let now = Instant::now();
        self.open_stats(now, &mut payload);
        payload.is_repeatable = Some(payload.has_repeatable_actions());
        payload.order_keys =
            payload.named_documents().map(|(_, key)| key).chain(order_keys).collect();
        Submitted::new(self, now, payload)
    }

    /// Gives a prepared request its ids, and keeps it from the engine so that it can be spooled.
    pub fn withhold(self: &Arc<Self>, arrived: Instant, mut payload: Box<Payload>) -> Receipt<'_> {
        self.ids.assign(arrived, &mut payload);
        self.counters.record_request(&payload);
        Receipt::new(self, arrived, Finished::withheld(*payload))
    }

    /// Ends a request of which nothing has been written.
    pub fn turn_away(
        self: &Arc<Self>,
        arrived: Instant,
        payload: Box<Payload>,
        response: Response,
    ) -> Receipt<'_> {
        self.counters.record_request(&payload);
        Receipt::new(self, arrived, Finished::turned_away(*payload, response))
    }
}
