//! Finds out which item of a reply belongs to which action.
//!
//! An item that reached a shard stands in its action's position. OpenSearch fills the remaining
//! positions with the items that ingest pipelines dropped or failed, in the order in which they
//! ended. Those are matched by their op, id and index. Where that leaves a choice, as among actions
//! without ids, the match is ambiguous.

use std::borrow::Cow;

use foldhash::HashMap;

use super::decisions::Sent;
use super::rules::is_from_shard;
use crate::bulk::{Item, Items, Op};

/// The `_id` of a dropped document that had none.
const NO_ID: &str = "auto-generated";

pub struct Matching {
    /// For each action, a position in the reply.
    pub items: Vec<usize>,
    /// Sets of actions that have different items, with no evidence of which is whose.
    pub ambiguous: Vec<Vec<usize>>,
}

#[derive(Clone, Eq, Hash, PartialEq)]
struct Key<'a> {
    op: Option<Op>,
    id: Option<Cow<'a, str>>,
    index: Option<Cow<'a, str>>,
}

/// Actions and items that are still to be matched, each with its position.
#[derive(Clone, Default)]
struct Group<'a> {
    actions: Vec<(usize, Key<'a>)>,
    items: Vec<(usize, Key<'a>)>,
}

/// `sent` and `reply` have the same length.
pub fn match_items<'a>(sent: &[Sent<'a>], reply: &Items<'a>) -> Matching {
    let mut open = Group::default();
    for (position, (action, item)) in sent.iter().zip(&reply.list).enumerate() {
        if item.error.is_none() && !item.is_dropped() {
            continue;
        }
        let (ours, theirs) = (Key::of_action(action), Key::of_item(item));
        // A shard knows every document by an id, which a pipeline may have set. Only a shard
        // refuses a document's content or version. Other errors need the id as evidence.
        let fits = theirs.id.is_some()
            && (matches!(item.status, 400 | 409) || ours.id.is_none() || ours.id == theirs.id);
        if !(fits && is_from_shard(item)) {
            open.actions.push((position, ours));
            open.items.push((position, theirs));
        }
    }
    let ran_pipeline = reply.summary.ingest_took.is_some();
    let all = open.clone();
    let mut groups = open.split_off(Key::clone);
    // A pipeline can change the index, and a failed upsert is reported under another op.
    groups.extend(open.split_off(|key| Key { op: None, index: None, ..key.clone() }));
    // An id that no action was sent with shows a pipeline that sets ids, so no id is evidence.
    match ran_pipeline && open.items.iter().any(|(_, key)| key.id.is_some()) {
        true => groups = vec![all],
        false => groups.push(open),
    }

    let mut matching = Matching { items: (0..sent.len()).collect(), ambiguous: Vec::new() };
    for Group { actions, items } in groups {
        for ((action, _), (item, _)) in actions.iter().zip(&items) {
            matching.items[*action] = *item;
        }
        let text = |nth: usize| reply.list[items[nth].0].raw;
        if ran_pipeline && (1..items.len()).any(|nth| text(nth) != text(0)) {
            matching.ambiguous.push(actions.into_iter().map(|(action, _)| action).collect());
        }
    }
    matching
}

impl<'a> Group<'a> {
    /// Takes out a group for each value of `part` that as many actions have as items.
    fn split_off(&mut self, part: impl Fn(&Key<'a>) -> Key<'a>) -> Vec<Self> {
        let mut by_part: HashMap<Key, Self> = HashMap::default();
        for action in self.actions.drain(..) {
            by_part.entry(part(&action.1)).or_default().actions.push(action);
        }
        for item in self.items.drain(..) {
            by_part.entry(part(&item.1)).or_default().items.push(item);
        }
        let (even, uneven): (Vec<_>, Vec<_>) =
            by_part.into_values().partition(|it| it.actions.len() == it.items.len());
        for group in uneven {
            self.actions.extend(group.actions);
            self.items.extend(group.items);
        }
        self.actions.sort_unstable_by_key(|(position, _)| *position);
        self.items.sort_unstable_by_key(|(position, _)| *position);
        even
    }
}

impl<'a> Key<'a> {
    fn of_action(sent: &Sent<'a>) -> Self {
        let action = sent.action();
        let assigned = sent.assigned_id().map(|id| String::from_utf8_lossy(&id).into_owned());
        Self {
            op: Some(action.op),
            id: assigned.map(Cow::Owned).or_else(|| Some(sent.document()?.id)),
            index: Some(Cow::Borrowed(&sent.payload.target_of(action).name)),
        }
    }

    fn of_item(item: &Item<'a>) -> Self {
        Self {
            op: Some(item.op),
            id: item.id_text().filter(|id| id != NO_ID).map(Cow::Owned),
            index: item.index_name().map(Cow::Owned),
        }
    }
}
