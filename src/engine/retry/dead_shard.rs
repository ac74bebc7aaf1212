//! What becomes of an action whose shard had no primary.

use std::collections::BTreeSet;
use std::time::Duration;

use super::attempt::Attempt;
use super::decisions::Sent;
use crate::bulk::{ErrorDetail, Identity, Item, Items, Reply};
use crate::engine::batch::Batch;
use crate::engine::verdict::{RetryCause, UnknownCause, Verdict};
use crate::request::hash;
use crate::targets::{RedIndex, minted_at};

/// It follows `[index][shard]` in the error's reason.
const NO_PRIMARY: &str = " primary shard is not active";
/// How often a request tries other ids. Without a shard map, each try is a throw of the dice.
const MAX_MOVES: u32 = 32;
/// A re-send keeps its earlier id for as long as the cluster itself waits for a primary. Writing
/// direct, its client would have got another by then, and a loss is worse than a duplicate.
const KEEPS_BORROWED_ID: Duration = Duration::from_secs(60);

/// The target key, index and shard of each item that found no primary.
pub fn missing_primaries(batch: &Batch, reply: &Reply) -> BTreeSet<(u64, String, u32)> {
    let may_have_any = !batch.first().is_passthrough()
        && memchr::memmem::find(&reply.body, NO_PRIMARY.as_bytes()).is_some();
    let items = may_have_any.then(|| Items::read(&reply.body, batch.actions())).flatten();
    let targets = batch.entries.iter().flat_map(|entry| {
        let payload = &entry.payload;
        entry.action_refs().map(|it| payload.target_key(payload.actions.list[it.position].target()))
    });
    let found = |(item, target)| missing_primary(item).map(|(index, shard)| (target, index, shard));
    items.iter().flat_map(|it| &it.list).zip(targets).filter_map(found).collect()
}

/// The index comes from the reason, since Elasticsearch's item names the alias or data stream.
fn missing_primary(item: &Item) -> Option<(String, u32)> {
    let error =
        ErrorDetail::read(item.error?).filter(|it| it.kind == "unavailable_shards_exception")?;
    // Only its start counts, as the rest may quote a document. No index has a space in its name.
    let reason = error.reason?;
    let (place, rest) = reason.split_at(reason.find(' ')?);
    let (index, shard) = place.strip_prefix('[')?.strip_suffix(']')?.rsplit_once("][")?;
    Some((index.into(), shard.parse().ok().filter(|_| rest.starts_with(NO_PRIMARY))?))
}

/// The index of an item whose shard was dead before its batch was sent, and that shard.
fn known_dead<'a>(item: &Item, attempt: &Attempt<'a>) -> Option<(&'a RedIndex, u32)> {
    let (index, shard) = missing_primary(item)?;
    let red = attempt.terms.dead_shards.as_ref()?.index(&index)?;
    red.was_dead_at(shard, attempt.terms.sent_at).then_some((red, shard))
}

/// For an item whose error is that there was no primary.
pub fn verdict(it: &Sent, item: &Item, attempt: &Attempt) -> Verdict {
    let Some((red, shard)) = known_dead(item, attempt) else {
        return Verdict::Unknown(UnknownCause::NoPrimary);
    };
    let is_free = match (it.action().identity, it.assigned_id()) {
        (Identity::Named(_), _) => false,
        (_, Some(_)) if it.payload.has_fixed_id(it.action()) => false,
        // The cluster makes a new id for each attempt.
        (_, None) => true,
        (_, Some(id)) => {
            red.may_be_routed_by(&id, shard)
                && (it.payload.borrowed_id(it.position).is_none()
                    || attempt.terms.sent_since_unix >= minted_at(&id) + KEEPS_BORROWED_ID)
        }
    };
    let can_move = is_free
        && red.may_have_live_shard()
        && !attempt.progress.states[it.position].maybe_written
        && attempt.progress.moves < MAX_MOVES;
    if can_move { Verdict::DeadShard } else { Verdict::NotWritten(RetryCause::Unavailable) }
}

/// Chooses an id on another shard for an action with the verdict `DeadShard`.
pub fn choose_other_id(it: &Sent, item: &Item, attempt: &mut Attempt) {
    if let Some((id, (red, _))) = it.assigned_id().zip(known_dead(item, attempt)) {
        let other = red.other_id(&id, hash((id, attempt.progress.moves)));
        attempt.progress.other_ids.push((it.position, other));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_dead_shard_is_the_one_that_the_reason_starts_with() {
        let quoting =
            r#"request: [index {[logs][4], source[{"m":"[x][0] primary shard is not active"}]}]"#;
        for (start, expected) in [
            ("[logs][1] primary shard is not active Timeout: [1s]", Some(("logs", 1))),
            ("[.ds-logs-000002][12] primary shard is not active", Some((".ds-logs-000002", 12))),
            ("[a][3][1] primary shard is not active", Some(("a][3", 1))),
            ("[logs][1] Not enough active copies to meet shard count of [2]", None),
            ("primary shard is not active", None),
        ] {
            let reason = format!("{start}, {quoting}");
            let error = json!({"type": "unavailable_shards_exception", "reason": reason});
            let item = json!({"create": {"_index": "logs", "status": 503, "error": error}});
            let found = missing_primary(&Item::read(&item.to_string()).unwrap());
            assert_eq!(found, expected.map(|(index, shard)| (index.into(), shard)), "{start}");
        }
    }
}
