//! Before a document is sent a second time, looks for its first copy in the index of that time.
//!
//! An id keeps a document single only within one index. If the target has rolled over, the second
//! attempt would land in another.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::bulk::{Route, routing_of};
use crate::engine::{Doubt, Found};
use crate::metadata::copies::{Address, exist};
use crate::metadata::{Api, LEAST_REFUSAL_MEMORY, MetadataCache, Miss, Refusals, expand};
use crate::targets::{AddedRouting, UnprotectedReason, WriteIndices};
use crate::transport::Transport;

/// The most that a batch waits for the search. It is then sent, since a loss is worse than a duplicate.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How many of a target's indices are searched, if it is not known which was written.
const NEWEST_INDICES: usize = 3;

pub(super) struct Rollovers {
    upstream: Arc<Transport>,
    cache: Arc<MetadataCache>,
    refusals: Refusals,
}

#[derive(Default)]
pub(super) struct Search {
    pub found: Found,
    /// The documents that were not found are known not to be in any earlier index.
    pub is_conclusive: bool,
}

/// One document in one index that may have it.
struct Candidate<'a> {
    doubt: &'a Doubt,
    index: Arc<str>,
    routing: Option<Cow<'a, str>>,
}

impl Rollovers {
    pub fn new(upstream: Arc<Transport>, cache: Arc<MetadataCache>) -> Self {
        Self { upstream, cache, refusals: Refusals::new(LEAST_REFUSAL_MEMORY) }
    }

    /// `route` is that of the batch which has the `doubts`.
    pub async fn search(&self, route: &Route, doubts: &[Doubt]) -> Search {
        tokio::time::timeout(TIMEOUT, self.find_copies(route, doubts)).await.unwrap_or_default()
    }

    async fn find_copies(&self, route: &Route, doubts: &[Doubt]) -> Search {
        let credentials = route.credential_headers();
        let own = Api::new(&self.upstream, Some(&credentials));
        let candidates = self.candidates(own, route, doubts).await;
        let addresses: Vec<_> = candidates.iter().map(Candidate::address).collect();
        let ask = |api| self.refusals.call(api, |api| exist(api, &addresses));
        // The client asks first. A re-send may have a new password, and only the cluster can check that.
        let is_accepted = |miss: &Miss| matches!(miss, Miss::Denied(cause) if *cause != UnprotectedReason::Unauthenticated);
        let mut answer = ask(Api::of_client(&self.upstream, &credentials)).await;
        let may_be_told = answer.as_ref().is_err_and(is_accepted);
        if may_be_told && self.upstream.has_own_login() {
            answer = ask(own).await;
        }
        match answer {
            Ok(answers) => {
                let is_conclusive = !answers.contains(&None);
                let hits = candidates.into_iter().zip(answers).filter(|(_, it)| *it == Some(true));
                let found = hits.map(|(it, _)| (place(it.doubt), it.index)).collect();
                Search { found, is_conclusive }
            }
            Err(_) if may_be_told => {
                Search { found: self.confirmed(own, doubts).await, is_conclusive: false }
            }
            Err(_) => Search::default(),
        }
    }

    async fn candidates<'a>(
        &self,
        api: Api<'_>,
        route: &'a Route,
        doubts: &'a [Doubt],
    ) -> Vec<Candidate<'a>> {
        let mut candidates = Vec::new();
        let mut listed = BTreeMap::new();
        let is_alike = |a: &Doubt, b: &Doubt| a.target() == b.target() && a.indices == b.indices;
        for run in doubts.chunk_by(is_alike) {
            let target = run[0].target();
            let (current, added_routing) = self.cache.write_indices(route, target);
            if !current.may_roll_over() {
                continue;
            }
            let mut indices = run[0].indices.and(&current);
            if indices.is_incomplete {
                if !listed.contains_key(&target.name) {
                    listed.insert(&target.name, newest_indices(api, &target.name).await);
                }
                indices = indices.and(&listed[&target.name]);
            }
            let names = indices.names().filter(|name| *name != &*target.name);
            let names: Vec<Arc<str>> = names.map(Into::into).collect();
            for doubt in run {
                let action = &doubt.payload.actions.list[doubt.position];
                let routing = routing_of(&doubt.payload.body[action.span()])
                    .or(route.endpoint.routing.as_deref().map(Cow::from))
                    .or_else(|| match &added_routing {
                        AddedRouting::ByAlias(routing) => Some(routing.to_string().into()),
                        _ => None,
                    });
                let known = doubt.stored_in.as_ref().filter(|index| ***index != *target.name);
                let names = known.map_or(&names[..], std::slice::from_ref);
                let at = |index: &Arc<str>| Candidate {
                    doubt,
                    index: index.clone(),
                    routing: routing.clone(),
                };
                candidates.extend(names.iter().map(at));
            }
        }
        candidates
    }

    /// For credentials that may not read documents: those that the cluster has confirmed, in an index
    /// that still exists but takes the target's writes no more. In any other, writing again is the
    /// better way to be sure.
    async fn confirmed(&self, api: Api<'_>, doubts: &[Doubt]) -> Found {
        let (mut found, mut has_left) = (Found::new(), BTreeMap::new());
        for doubt in doubts {
            let Some(index) = &doubt.stored_in else { continue };
            let key = (&doubt.target().name, index);
            if !has_left.contains_key(&key) {
                has_left.insert(key, self.cache.has_rolled_over(api, key.0, index).await);
            }
            found.extend(has_left[&key].then(|| (place(doubt), index.clone())));
        }
        found
    }
}

impl Candidate<'_> {
    fn address(&self) -> Address<'_> {
        let id = str::from_utf8(&self.doubt.id).unwrap_or_default();
        Address { index: &self.index, id, routing: self.routing.as_deref() }
    }
}

fn place(doubt: &Doubt) -> (usize, usize) {
    (doubt.part, doubt.position)
}

/// A rollover gives an index a name that sorts last.
async fn newest_indices(api: Api<'_>, target: &str) -> WriteIndices {
    let all = expand(api, target).await.unwrap_or_default();
    let newest = &all[all.len().saturating_sub(NEWEST_INDICES)..];
    WriteIndices::new(newest.iter().map(String::as_str), false)
}
