//! The hashes by which a re-sent action is known.
//!
//! A *fingerprint* covers an action's bytes and where they go, and proves a match. A *tag* is ten
//! times cheaper, and only rules matches out.

use crate::bulk::{Action, Digest, Identity, Target};
use crate::request::{Payload, hash};

/// The positions of the actions that may have been sent before under an id of the proxy's.
pub fn candidates(payload: &Payload) -> impl Iterator<Item = usize> {
    let is_candidate = |(_, action): &(usize, &Action)| {
        matches!(action.identity, Identity::Unnamed { .. }) && !payload.has_content_id(action)
    };
    payload.actions.list.iter().enumerate().filter(is_candidate).map(|(position, _)| position)
}

pub fn tag(payload: &Payload, position: usize) -> u64 {
    hash(&payload.body[payload.actions.list[position].span()])
}

/// Makes the fingerprints of one request.
pub struct Fingerprinter<'a> {
    payload: &'a Payload,
    /// For each target.
    keys: Vec<Option<Digest>>,
}

impl<'a> Fingerprinter<'a> {
    pub fn new(payload: &'a Payload) -> Self {
        Self { payload, keys: vec![None; payload.actions.targets.len()] }
    }

    pub fn of(&mut self, position: usize) -> Digest {
        let Self { payload, keys } = self;
        let known = &payload.ids.fingerprints;
        if let Ok(found) = known.binary_search_by_key(&position, |(position, _)| *position) {
            return known[found].1;
        }
        let action = &payload.actions.list[position];
        let key = keys[action.target()].get_or_insert_with(|| {
            let (Target { name, pipeline }, url) =
                (payload.target_of(action), &payload.route.endpoint);
            let pipeline = pipeline.as_deref().or(url.pipeline.as_deref());
            let parts = [Some(&**name), pipeline, url.routing.as_deref()];
            Digest::of(parts.map(|part| part.unwrap_or_default().as_bytes()))
        });
        key.keyed(&payload.body[action.span()])
    }
}
