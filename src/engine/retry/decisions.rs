//! Which actions of a batch may be sent again without running twice or out of order.

use foldhash::{HashMap, HashSet};

use self::RetryDecision::{End, Retry, Superseded};
use super::attempt::Attempt;
use crate::bulk::{Action, Document, Effect, Id, Identity, Item};
use crate::engine::batch::BatchEntry;
use crate::engine::progress::ActionRef;
use crate::engine::verdict::Verdict;
use crate::request::{Payload, hash};

/// One action as it was sent.
pub struct Sent<'a> {
    /// A position in the batch's requests.
    pub part: usize,
    pub payload: &'a Payload,
    /// A position in its request.
    pub position: usize,
    /// It carried an id of the proxy's.
    pub with_id: bool,
    pub verdict: Verdict,
    pub item: Option<&'a Item<'a>>,
    /// `item` may be another action's.
    pub is_unmatched: bool,
    pub decision: RetryDecision,
    /// A later action on its document has, or may have, taken effect.
    pub is_overtaken: bool,
}

/// Whether an action is sent again.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum RetryDecision {
    End,
    Retry,
    /// Not written, and a later action has replaced the document.
    Superseded,
}

impl<'a> Sent<'a> {
    pub fn all(entries: &'a [BatchEntry], verdict: Verdict) -> Vec<Self> {
        let of_entry = |(part, entry): (usize, &'a BatchEntry)| {
            let payload = &*entry.payload;
            (entry.action_refs()).map(move |ActionRef { position, with_id }| Self {
                part,
                payload,
                position,
                with_id,
                verdict,
                item: None,
                is_unmatched: false,
                decision: End,
                is_overtaken: false,
            })
        };
        entries.iter().enumerate().flat_map(of_entry).collect()
    }

    pub fn action(&self) -> &'a Action {
        &self.payload.actions.list[self.position]
    }

    /// The document as the client named it, and as the cluster did. Either can hide that two
    /// actions meet: the first behind an alias, the second where an action failed early.
    fn keys(&self) -> impl Iterator<Item = u64> + Clone + use<> {
        let named = match self.action().identity {
            Identity::Named(id) => Some(hash((&self.payload.target_of(self.action()).name, id))),
            Identity::Unnamed { .. } => None,
        };
        named.into_iter().chain(self.concrete().map(hash))
    }

    fn concrete(&self) -> Option<(&'a str, &'a str)> {
        let item = self.item.filter(|item| !self.is_unmatched && !item.is_dropped())?;
        Some((item.index?.get(), item.id?.get()))
    }

    /// The id that the proxy sent it with.
    pub fn assigned_id(&self) -> Option<Id> {
        self.with_id.then(|| self.payload.id(self.position)).flatten()
    }

    /// The keys of a document with the proxy's id, under its target's name and its index's.
    pub fn order_keys(&self, index: Option<&str>) -> Vec<u64> {
        let Some(id) = self.assigned_id() else { return Vec::new() };
        let id = Identity::hash_of_assigned(&id);
        let names = [&*self.payload.target_of(self.action()).name].into_iter().chain(index);
        names.map(|name| self.payload.order_key(name, id)).collect()
    }

    pub fn document(&self) -> Option<Document<'a>> {
        Document::of(&self.payload.body[self.action().span()])
    }

    /// A refused single-document call is made again for the sake of its error.
    fn may_go_again(&self) -> bool {
        self.decision == Retry
            || (self.verdict != Verdict::Stored && self.payload.original().is_some())
    }

    fn may_have_taken_effect(&self) -> bool {
        match self.verdict {
            Verdict::Stored => !self.item.is_some_and(Item::is_dropped),
            verdict => matches!(verdict, Verdict::Unknown(_)),
        }
    }

    fn replaced_its_document(&self) -> bool {
        self.verdict == Verdict::Stored
            && self.action().effect == Effect::Replaces
            && self.item.is_some_and(|item| item.result != Some("noop"))
    }

    fn is_superseded_by(&self, later: &Self) -> bool {
        self.action().effect != Effect::Versioned
            && self.concrete().is_some_and(|concrete| Some(concrete) == later.concrete())
            && self.document().is_some_and(|document| Some(document) == later.document())
    }
}

/// Retries each action for which that is both of use and safe, and those that order calls for.
pub fn decide_retries(sent: &mut [Sent], attempts: &[Attempt]) {
    for it in sent.iter_mut().filter(|it| attempts[it.part].is_worth_retrying(it.verdict)) {
        it.decision = Retry;
    }
    if sent.iter().any(|it| it.decision == Retry && matches!(it.verdict, Verdict::Unknown(_))) {
        forbid_unsafe_repeats(sent);
    }
    // Without items every action has the same verdict, so none can have overtaken another.
    if sent.iter().any(|it| it.item.is_some() && it.may_go_again()) {
        forbid_overtaken(sent);
        retry_dependants(sent);
    }
}

/// An action with the client's id is repeated only if it is the batch's one action on its
/// document. Two targets can be names for one index, so any other action with that id counts, unless
/// both are repeatable and in different requests: nothing orders those.
fn forbid_unsafe_repeats(sent: &mut [Sent]) {
    let mut ids = HashSet::default();
    let mut unsafe_ids = HashSet::default();
    for it in &*sent {
        let Identity::Named(id) = it.action().identity else { continue };
        let name = &it.payload.target_of(it.action()).name;
        let is_first = [hash((id, it.part)), hash((id, name))].map(|key| ids.insert(key));
        if is_first != [true; 2] || !it.action().effect.is_repeatable() {
            unsafe_ids.insert(id);
        }
    }
    for it in sent.iter_mut().filter(|it| matches!(it.verdict, Verdict::Unknown(_))) {
        let is_safe = match it.action().identity {
            Identity::Named(id) => !unsafe_ids.contains(&id),
            Identity::Unnamed { .. } => it.with_id,
        };
        if !is_safe {
            it.decision = End;
        }
    }
}

/// An action is never retried once a later one on its document has, or may have, taken effect.
fn forbid_overtaken(sent: &mut [Sent]) {
    // For each such document, a later action that replaced it, if there is one.
    let mut overtaken: HashMap<u64, Option<usize>> = HashMap::default();
    for at in (0..sent.len()).rev() {
        let it = &sent[at];
        if it.may_go_again() {
            let mut later = it.keys().filter_map(|key| overtaken.get(&key).copied()).peekable();
            if later.peek().is_some() {
                let is_superseded = later.flatten().any(|later| it.is_superseded_by(&sent[later]));
                let it = &mut sent[at];
                it.is_overtaken = true;
                if it.decision == Retry {
                    it.decision = if is_superseded { Superseded } else { End };
                }
            }
        }
        let it = &sent[at];
        if it.decision != Retry && it.may_have_taken_effect() {
            for key in it.keys() {
                let replacer = overtaken.entry(key).or_default();
                *replacer = it.replaced_its_document().then_some(at).or(*replacer);
            }
        }
    }
}

/// An update can fail only because the create before it was rejected. It wrote nothing, so it
/// goes again behind that create.
fn retry_dependants(sent: &mut [Sent]) {
    let mut retried = HashSet::default();
    for it in sent {
        if it.verdict == Verdict::Refused && it.keys().any(|key| retried.contains(&key)) {
            it.decision = Retry;
        }
        if it.decision == Retry {
            retried.extend(it.keys());
        }
    }
}
