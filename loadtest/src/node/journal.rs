//! A record of the writes that took effect, whatever the client was told about them.

use std::time::Instant;

use super::bulk::{Bulk, Share};
use super::{Action, RequestId};

#[derive(Clone, Debug)]
pub struct Write {
    pub at: Instant,
    /// The bulk that carried it.
    pub request: RequestId,
    /// With its concrete index and its id.
    pub action: Action,
    /// The action came without an id.
    pub generated_id: bool,
    /// As in an item: `created`, `updated`, `deleted`, `not_found` or `noop`.
    pub result: &'static str,
}

impl Write {
    /// The successes of a share that has just been carried out.
    pub(super) fn all_of(
        at: Instant,
        request: RequestId,
        bulk: &Bulk,
        share: &Share,
    ) -> impl Iterator<Item = Self> {
        share.positions.iter().filter_map(move |&position| {
            let item = &bulk.items[position];
            let result = item.result.as_ref()?.as_ref().ok()?.result;
            let (action, generated_id) = (item.action.clone(), item.generated_id);
            Some(Self { at, request, action, generated_id, result })
        })
    }
}
