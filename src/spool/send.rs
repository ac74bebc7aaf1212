//! Takes the parts of a round through the engine, as requests with the ids that they were given.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use tokio::task::yield_now;
use tokio::time::sleep_until;

use super::logins::Login;
use super::queue::{Queue, Wait};
use super::round::{Part, Round};
use super::state::Spool;
use super::tracker::PartResult;
use crate::bulk::{ErrorDetail, Item, Op, Route, UNKNOWN_OUTCOME};
use crate::client::{Client, Profile};
use crate::ingest::{Answer, SETTLE_TIME};
use crate::offload::run_heavy;
use crate::request::{AssignedId, Delivery, FirstSend, Kind, Payload, Response, hash};
use crate::targets::WriteIndices;

/// The engine retries a round for so long. Then its memory is freed for other queues.
const HOLD: Duration = Duration::from_secs(10);
/// How long documents wait for a look-up that a reachable cluster does not answer. They then go
/// without ids.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(60);

pub struct Sender {
    /// Since when a reachable cluster has left the look-up of the target unanswered.
    unanswered_since: Option<Instant>,
    /// An attempt that the engine does not know of may be running until then.
    settled_at: Instant,
}

impl Sender {
    /// An earlier process may have been delivering a queue that `is_recovered`.
    pub fn new(is_recovered: bool) -> Self {
        Self {
            unanswered_since: None,
            settled_at: Instant::now() + SETTLE_TIME * u32::from(is_recovered),
        }
    }

    /// Also returns what the queue waits for, if the results leave some action open.
    pub async fn send(
        &mut self,
        spool: &Spool,
        queue: &Queue,
        round: &mut Round,
    ) -> Result<(Vec<PartResult>, Wait), Wait> {
        let mut payloads = Vec::new();
        for part in &mut round.parts {
            payloads.push(request_of(spool, part).await);
            yield_now().await;
        }
        self.check_look_ups(spool, round, &payloads)?;
        // That attempt could undo a later write, or make a `create` meet a copy that is not on disk yet.
        let has_named = payloads.iter().any(|it| it.actions.has_named);
        if has_named
            || payloads.iter().flat_map(|it| &it.actions.list).any(|it| it.op == Op::Create)
        {
            sleep_until(self.settled_at.into()).await;
        }
        let (is_ordered, mut submitted) = (has_named && payloads.len() > 1, Vec::new());
        for payload in payloads {
            let mut keys = if is_ordered { order_keys(queue, &payload) } else { Vec::new() };
            if !payload.ids.borrowed.is_empty() {
                keys.extend(queue.withdrawn_keys());
            }
            submitted.push(spool.ingest.submit_spooled(payload, keys));
            yield_now().await;
        }
        let (mut results, mut wait) = (Vec::new(), Wait::Cluster(String::new()));
        for mut submitted in submitted {
            let stopping = || Wait::Cluster("bulkweir is stopping".into());
            let receipt = submitted.finished().await.ok_or_else(stopping)?;
            let answer = receipt.into_answer().await.ok_or_else(stopping)?;
            let (payload, mut deliveries) =
                (answer.receipt.payload().clone(), answer.deliveries().await);
            let Answer { receipt, response } = answer;
            receipt.confirm();
            if wait == Wait::Credentials || is_rejected(spool, &payload.route, &response).await {
                deliveries
                    .iter_mut()
                    .filter(|it| !matches!(it, Delivery::Stored))
                    .for_each(|it| *it = Delivery::Open);
                wait = Wait::Credentials;
            } else if let Some(cause) = passing_error(&response) {
                if cause == UNKNOWN_OUTCOME {
                    self.settled_at = Instant::now() + SETTLE_TIME;
                }
                wait = Wait::Cluster(cause);
            }
            results.push(PartResult {
                payload,
                deliveries,
                has_items: matches!(response, Response::Items { .. }),
            });
        }
        Ok((results, wait))
    }

    /// Fails while ids that no client was told might yet turn out to be allowed.
    fn check_look_ups(
        &mut self,
        spool: &Spool,
        round: &Round,
        payloads: &[Box<Payload>],
    ) -> Result<(), Wait> {
        let is_unanswered = round.parts.iter().zip(payloads).any(|(part, payload)| {
            payload.id_policies.iter().any(|it| it.is_unanswered)
                && part.slots.iter().any(|it| it.marks.id.is_some() && !it.marks.is_promised)
        });
        let since = self.unanswered_since.filter(|_| !spool.ingest.upstream.is_unreachable());
        self.unanswered_since = is_unanswered.then(|| since.unwrap_or_else(Instant::now));
        match self.unanswered_since.is_some_and(|since| since.elapsed() < LOOKUP_PATIENCE) {
            true => Err(Wait::Cluster("it has not answered the look-up of the target".into())),
            false => Ok(()),
        }
    }
}

async fn request_of(spool: &Spool, part: &mut Part) -> Box<Payload> {
    let (body, actions) = run_heavy(part.bytes(), part.take_body()).await;
    let name = &part.envelope.client;
    // As a client of its own, it shares the cluster fairly with the one that spooled it.
    let client =
        Client::new(&format!("{name} (spool)"), Profile { hold: HOLD, ..Profile::default() });
    let mut payload =
        Box::new(Payload::new(client.into(), part.route.clone(), Kind::Bulk, body, actions));
    payload.share = spool.ingest.rules.load().share(name, &payload.actions);
    spool.ingest.look_up(&mut payload).await;
    let first_send = Arc::new(FirstSend {
        order_key: 0,
        indices: WriteIndices::UNKNOWN,
        credentials: Some(part.route.credentials),
        hides_leaving: false,
        interruptions: 0,
    });
    let (mut ids, mut borrowed) = (Vec::with_capacity(part.slots.len()), Vec::new());
    for (position, (slot, action)) in part.slots.iter().zip(&payload.actions.list).enumerate() {
        let id = slot.marks.id.filter(|_| slot.marks.is_promised || payload.allows_id(action));
        ids.push(id);
        // As for a re-send, its first copy is then looked for behind a rollover.
        if let Some(id) = id.filter(|_| slot.marks.may_be_stored) {
            borrowed.push((position, AssignedId { id, first_send: first_send.clone() }));
        }
    }
    payload.ids.from_spool = ids.into();
    payload.ids.borrowed = borrowed;
    payload
}

/// By itself the engine orders only the clients' own ids, and only under the same headers.
fn order_keys(queue: &Queue, payload: &Payload) -> Vec<u64> {
    let actions = payload.actions.list.iter().zip(&payload.ids.from_spool);
    let documents = actions.filter_map(|(action, id)| action.document(id.as_ref()));
    documents.map(|document| hash((queue.log.key.owner, queue.log.key.target, document))).collect()
}

/// Whether a response is about the credentials, and not about the actions. It is also noted.
async fn is_rejected(spool: &Spool, route: &Route, response: &Response) -> bool {
    match response {
        Response::Relayed(reply) if reply.refuses_credentials() => {
            spool.logins.note(route, Login::Rejected(reply.clone()));
            true
        }
        // A gateway says this of an expired signature too.
        Response::Relayed(reply) if reply.status == StatusCode::FORBIDDEN => {
            spool.logins.is_rejected_now(route).await
        }
        Response::Items { summary, .. } if !summary.errors => {
            spool.logins.note(route, Login::Accepted);
            false
        }
        _ => false,
    }
}

/// The type of an error that has left actions open. Its reason is left out, since it can quote a document.
fn passing_error(response: &Response) -> Option<String> {
    let kind = |error: &str| {
        serde_json::from_str::<ErrorDetail>(error).unwrap_or_default().kind.into_owned()
    };
    match response {
        Response::Items { summary, items, .. } => {
            let mut items = Item::read_run(items).take_while(|_| summary.errors);
            Some(kind(items.find(|it| matches!(it.status, 429 | 500..))?.error?.get()))
        }
        Response::Relayed(reply) => Some(format!("status {}", reply.status.as_u16())),
        Response::Refused(failure) | Response::Unknown(failure) => Some(kind(&failure.error)),
    }
}
