//! Decides whether a request may be spooled, and turns it into records. Pure.
#![deny(clippy::disallowed_methods)]

use std::collections::BTreeMap;
use std::time::Duration;

use http::header::AUTHORIZATION;

use super::owner::plain_headers;
use crate::bulk::{Action, ID_LEN, Identity};
use crate::config::{Rules, SpoolMode};
use crate::request::Payload;
use crate::store::spool::{Envelope, Frame, Marks};

/// A large request is cut into records of about this size. That is all that one damaged byte costs,
/// and the least that a delivery has to read.
const MAX_RECORD_BYTES: usize = 256 * 1024;
pub const MAX_RECORD_ACTIONS: usize = 1024;
const MAX_ENVELOPE_BYTES: usize = 4096;
/// About what a record takes beside its names, its headers and its actions.
const ALLOWANCE_PER_RECORD: usize = 128;

/// The part of a request that is for one target.
pub struct Records<'a> {
    pub target: &'a str,
    pub frames: Vec<Frame>,
    /// The hashes of the ids that its client knows.
    pub documents: Vec<u64>,
}

/// A request is spooled whole or not at all, so the most cautious of its targets' rules holds. Its
/// answer must not depend on the cluster, and running it twice must do no harm.
pub fn mode_of(rules: &Rules, payload: &Payload) -> SpoolMode {
    let modes = payload.actions.targets.iter().map(|it| rules.spool(&it.name));
    let is_plain = |action: &Action| {
        matches!(action.identity, Identity::Unnamed { .. }) || action.effect.is_repeatable()
    };
    let may_be_spooled = || {
        !payload.is_unbatched()
            // Each target takes a sync, and each record a copy of the envelope.
            && !payload.has_too_many_targets()
            && envelope_bytes(payload) <= MAX_ENVELOPE_BYTES
            && !payload.route.endpoint.refreshes
            && payload.actions.list.iter().all(is_plain)
    };
    modes.min().filter(|it| *it != SpoolMode::Never && may_be_spooled()).unwrap_or_default()
}

/// The target's name is left out, since the body has that too.
fn envelope_bytes(payload: &Payload) -> usize {
    let headers = payload.route.headers.iter().filter(|(name, _)| *name != AUTHORIZATION);
    let headers: usize = headers.map(|(name, value)| name.as_str().len() + value.len()).sum();
    ALLOWANCE_PER_RECORD
        + payload.client.name.len()
        + payload.route.endpoint.path_and_query.len()
        + headers
}

/// About what a request takes on the disk.
pub fn size_of(payload: &Payload) -> usize {
    let (bytes, actions) = (payload.body.len(), payload.actions.list.len());
    let records =
        payload.actions.targets.len() + 2 * bytes / MAX_RECORD_BYTES + actions / MAX_RECORD_ACTIONS;
    bytes + actions * (1 + ID_LEN) + records * envelope_bytes(payload)
}

/// `actions` are the positions of those to spool, each with whether it may be stored already.
pub fn split<'a>(
    payload: &'a Payload,
    actions: &[(usize, bool)],
    time: Duration,
) -> Vec<Records<'a>> {
    let mut targets: BTreeMap<&str, (Vec<_>, Vec<_>)> = BTreeMap::new();
    for &(position, may_be_stored) in actions {
        let action = &payload.actions.list[position];
        let (list, documents) = targets.entry(&payload.target_of(action).name).or_default();
        let promised = payload.promised_id(position);
        documents.extend(action.document(promised.as_ref()));
        let id = promised.or_else(|| payload.reserved_id(position));
        let marks = Marks { id, is_promised: promised.is_some(), may_be_stored };
        list.push((marks, &payload.body[action.span()]));
    }
    let encode = |(target, (list, documents)): (&'a str, (Vec<_>, _))| {
        let envelope = Envelope {
            client: payload.client.name.clone(),
            user: payload.client.user.clone(),
            target: target.into(),
            url: payload.route.endpoint.path_and_query.as_str().into(),
            headers: plain_headers(&payload.route.headers),
        };
        let (mut rest, mut frames) = (&list[..], Vec::new());
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |(_, action): &&(Marks, &[u8])| {
                bytes += action.len();
                bytes <= MAX_RECORD_BYTES
            };
            let count = rest.iter().take(MAX_RECORD_ACTIONS).take_while(fits).count().max(1);
            frames.push(Frame::new(time, &envelope, &rest[..count]));
            rest = &rest[count..];
        }
        Records { target, frames, documents }
    };
    targets.into_iter().map(encode).collect()
}
