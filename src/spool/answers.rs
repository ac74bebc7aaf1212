//! What the spool takes from the cluster's answers to ordinary writes: which credentials it accepts,
//! and the dead letters of the indices that ask for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::HeaderMap;
use http::header::AUTHORIZATION;
use tokio::time::timeout;
use tracing::warn;

use super::logins::Login;
use super::owner::Owner;
use super::state::{Spool, since_unix};
use crate::bulk::{Digest, Single};
use crate::client::Client;
use crate::ingest::Answer;
use crate::offload::run_heavy;
use crate::request::{Delivery, Payload, Response};
use crate::store::Letter;

/// The most that an answer waits for its dead letters, as while a command has their file.
const LETTER_PATIENCE: Duration = Duration::from_secs(1);

impl Spool {
    /// A client has made a call of any kind. If queues have been waiting for its user, they can go on.
    pub fn note_caller(self: &Arc<Self>, client: &Client, headers: &HeaderMap) {
        let owner = Owner::of(client, headers);
        if client.user.is_some()
            && self.queues_of(owner).iter().any(|it| it.waits_for_credentials())
        {
            let (spool, headers) = (self.clone(), headers.clone());
            tokio::spawn(async move { spool.offer_credentials(owner, &headers, "/_bulk").await });
        }
    }

    /// Lets the owner's queues go on if the cluster accepts the credentials in `headers`.
    pub(super) async fn offer_credentials(
        &self,
        owner: Owner,
        headers: &HeaderMap,
        url: &str,
    ) -> Login {
        let harmless = &self.ingest.rules.load_full().harmless;
        let (credentials, headers) =
            (harmless.credentials(headers), harmless.credential_headers(headers));
        let login = self.logins.check(credentials, &headers, url).await;
        if let Login::Accepted = login {
            self.resume(owner, &headers);
        }
        login
    }

    /// The cluster accepts the credentials of `payload`.
    pub(super) fn note_accepted(&self, payload: &Payload) {
        let route = &payload.route;
        if self.logins.take_offer(route.credentials) {
            self.resume(Owner::of(&payload.client, &route.headers), &route.headers);
        }
    }

    /// The cluster accepts `headers`, which are the owner's.
    fn resume(&self, owner: Owner, headers: &HeaderMap) {
        let queues = self.queues_of(owner).into_iter().filter(|it| it.waits_for_credentials());
        queues.for_each(|it| it.set_authorization(headers.get(AUTHORIZATION)));
    }

    pub(super) async fn note_answer(self: &Arc<Self>, arrived: Instant, answer: &Answer<'_>) {
        let (payload, response) = (answer.receipt.payload(), &answer.response);
        let route = &payload.route;
        match response {
            Response::Items { summary, .. } if !summary.errors && answer.receipt.is_spooled() => {
                return;
            }
            Response::Items { summary, .. } if !summary.errors => {
                self.logins.note(route, Login::Accepted);
                return self.note_accepted(payload);
            }
            Response::Items { .. } | Response::Relayed(_) => {}
            // Its client sends all of it again.
            Response::Refused(_) | Response::Unknown(_) => return,
        }
        let rules = self.ingest.rules.load_full();
        let is_kept: Vec<_> =
            payload.actions.targets.iter().map(|it| rules.keeps_dead_letters(&it.name)).collect();
        if !is_kept.contains(&true) {
            return;
        }
        let (payload, deliveries) = (payload.clone(), answer.deliveries().await);
        let time = since_unix().saturating_sub(arrived.elapsed());
        let letters = run_heavy(payload.body.len(), move || {
            (letters_of(&payload, &deliveries, &is_kept, time), payload)
        });
        // The request keeps its memory, which stands for that of its letters.
        let ((letters, payload), spool) = (letters.await, self.clone());
        let keep = async move {
            spool.keep_or_drop(letters).await;
            drop(payload);
        };
        _ = timeout(LETTER_PATIENCE, tokio::spawn(keep)).await;
    }

    /// Their client has been told the truth, so they must not take the room that the spool needs.
    async fn keep_or_drop(&self, letters: Vec<Letter>) {
        let count = letters.len() as u64;
        let result = match count > 0 && self.letter_bytes.load(Relaxed) > self.max_bytes / 2 {
            true => Err("they take half of `spool_size` already".into()),
            false => self.keep_letters(letters.into()).await.map_err(|cause| cause.to_string()),
        };
        if let Err(cause) = result {
            self.counters.dropped_letters.increment(count);
            if self.logs.dropped_letters.note().is_some() {
                warn!("refused actions are not kept as dead letters: {cause}");
            }
        }
    }
}

/// `is_kept` has one for each target.
fn letters_of(
    payload: &Payload,
    deliveries: &[Delivery],
    is_kept: &[bool],
    time: Duration,
) -> Vec<Letter> {
    let (route, mut letters) = (&payload.route, Vec::new());
    let url = &route.endpoint.path_and_query;
    for (action, delivery) in payload.actions.list.iter().zip(deliveries) {
        let Delivery::Refused(failure) = delivery else { continue };
        if !is_kept[action.target()] {
            continue;
        }
        let id = Digest::from_bytes(fastrand::u128(..).to_be_bytes());
        let letter =
            Letter::new(id, time, &payload.client.name, &payload.target_of(action).name, failure);
        let (letter, bytes) =
            (Letter { user: payload.client.user.clone(), ..letter }, &payload.body[action.span()]);
        letters.push(match payload.is_passthrough_single() {
            true => Letter {
                method: Some(route.method.to_string()),
                url: Single::without_unknown_parameters(url),
                ..letter
            }
            .with_source(bytes),
            false => letter.with_action(url, bytes),
        });
    }
    letters
}
