//! What a client is told, and how that is counted in its account.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::HeaderMap;
use memchr::memmem::Finder;

use super::payload::{Kind, Payload};
use crate::bulk::{ErrorDetail, Failure, Item, Reply, Summary};
use crate::client::ItemErrors;
use crate::stats::Count;

const RESULT: &[u8] = b"\"result\":\"";

#[derive(Clone)]
pub enum Response {
    /// One item for each action, joined by commas.
    Items { summary: Summary, items: Bytes, headers: Arc<HeaderMap> },
    /// The cluster's own reply to the whole request.
    Relayed(Arc<Reply>),
    /// The client is to send the whole request again.
    Refused(Failure),
    /// A passthrough request may have been written.
    Unknown(Failure),
}

/// What has become of one action, for whoever has to decide whether to send it again.
#[derive(Clone, Debug)]
pub enum Delivery {
    Stored,
    /// For a reason that another attempt would not change.
    Refused(Failure),
    /// It has met an error that may come every time, or may pass.
    Suspect(Failure),
    /// It has yet to be stored or refused.
    Open,
}

impl Response {
    /// The size of what the cluster has said.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Items { items, .. } => items.len(),
            Self::Relayed(reply) => reply.body.len(),
            Self::Refused(failure) | Self::Unknown(failure) => failure.error.len(),
        }
    }

    /// Whether to close the connection instead, since the client gives its request up on this
    /// error but sends it again after a broken connection. Few clients retry a 500.
    pub fn closes_connection(&self, payload: &Payload) -> bool {
        let profile = &payload.client.profile;
        let is_unknown_bulk =
            matches!((self, &payload.kind), (Self::Unknown(_), Kind::PassthroughBulk));
        (profile.drops_refusals && matches!(self, Self::Refused(_) | Self::Unknown(_)))
            || (is_unknown_bulk && profile.item_errors != ItemErrors::Retries)
    }

    /// Counts exactly one end for each action of `payload`.
    pub fn record_results(&self, payload: &Payload) {
        let fail_all = |error_type: &str| {
            for (target, actions) in payload.actions.runs() {
                fail(payload, target, error_type, actions);
            }
        };
        match self {
            Self::Items { summary, items, .. } if !summary.errors && !payload.is_unbatched() => {
                record_all_stored(payload, items);
            }
            Self::Items { items, .. } => record_each(payload, items),
            Self::Relayed(_) if payload.actions.list.is_empty() => {}
            Self::Relayed(reply) => match reply.error() {
                Some(error) => fail_all(&error_type(error.get())),
                None if reply.is_document_written() => {
                    let count = count_of(reply.result().unwrap_or_default(), reply.status.as_u16());
                    payload.stats.add(0, count, payload.actions.list.len());
                }
                None => fail_all(&format!("http_{}", reply.status.as_u16())),
            },
            Self::Refused(failure) | Self::Unknown(failure) => {
                fail_all(&error_type(&failure.error))
            }
        }
    }
}

/// A quote inside a string is escaped, so each find is an item's own `result`.
fn record_all_stored(payload: &Payload, items: &[u8]) {
    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(RESULT));
    static STATUS_200: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"status\":200"));
    // Without the client's ids, every result but `created` has that status.
    if !payload.actions.has_named && STATUS_200.find(items).is_none() {
        return (payload.actions.runs())
            .for_each(|(target, actions)| payload.stats.add(target, Count::Created, actions));
    }
    let mut results = FINDER.find_iter(items).map(|at| &items[at + RESULT.len()..]);
    for (target, actions) in payload.actions.runs() {
        let mut created = 0;
        for _ in 0..actions {
            match count_of(results.next().unwrap_or_default(), 201) {
                Count::Created => created += 1,
                other => payload.stats.add(target, other, 1),
            }
        }
        payload.stats.add(target, Count::Created, created);
    }
}

fn record_each(payload: &Payload, items: &[u8]) {
    let mut items = Item::read_run(items);
    payload
        .actions
        .list
        .iter()
        .for_each(|action| record_item(payload, action.target(), items.next()));
}

pub fn record_item(payload: &Payload, target: usize, item: Option<Item>) {
    match item {
        Some(Item { error: None, result, status, .. }) => {
            payload.stats.add(target, count_of(result.unwrap_or_default().as_bytes(), status), 1);
        }
        item => {
            let error = item.and_then(|item| item.error).map_or("", |error| error.get());
            fail(payload, target, &error_type(error), 1);
        }
    }
}

fn fail(payload: &Payload, target: usize, error_type: &str, actions: usize) {
    let Some(account) = payload.stats.account(target) else { return };
    account.add_failures(error_type, actions);
    if error_type == "cluster_block_exception" {
        account.add(Count::Blocked, actions);
    }
}

/// `status` decides where a client's filter has hidden the result.
fn count_of(result: &[u8], status: u16) -> Count {
    match (result, status) {
        ([b'c', ..], _) | ([], 201) => Count::Created,
        ([b'd', ..], _) => Count::Deleted,
        ([b'n', b'o', b'o', ..], _) => Count::Noop,
        ([b'n', ..], _) => Count::NotFound,
        _ => Count::Updated,
    }
}

fn error_type(error: &str) -> String {
    serde_json::from_str::<ErrorDetail>(error)
        .map_or("unreadable".into(), |error| error.kind.into())
}
