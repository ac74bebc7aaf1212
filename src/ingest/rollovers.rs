//! Before a document is sent a second time, looks for its first copy in the index of that time.
//!
//! An id keeps a document single only within one index. If the target has rolled over, the second
//! attempt would land in another. Whenever there is doubt the document is sent, since a loss is worse
//! than a duplicate.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use tokio::time::{sleep, timeout};

use crate::bulk::{Route, routing_of};
use crate::engine::{Doubt, Found};
use crate::metadata::copies::{Address, exist, is_accepted, was_rolled_over};
use crate::metadata::{Api, LEAST_REFUSAL_MEMORY, MetadataCache, Miss, Refusals, expand};
use crate::targets::is_backing_index;
use crate::transport::Transport;

/// For each of a search's three steps: listing indices, asking for documents, and checking the hits.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// Before each further call for the documents, if the cluster is overloaded.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(800)];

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

/// The indices behind each target now, if they could be listed.
type Members<'a> = BTreeMap<&'a str, Option<Vec<String>>>;

/// What the cluster said of the candidates, and whether it said that to the client itself.
type Answers = (Vec<Option<bool>>, bool);

impl Rollovers {
    pub fn new(upstream: Arc<Transport>, cache: Arc<MetadataCache>) -> Self {
        Self { upstream, cache, refusals: Refusals::new(LEAST_REFUSAL_MEMORY) }
    }

    /// `route` is that of the batch which has the `doubts`.
    pub async fn search(&self, route: &Route, doubts: &[Doubt]) -> Search {
        let credentials = route.credential_headers();
        let own = Api::new(&self.upstream, Some(&credentials));
        let client = Api::of_client(&self.upstream, &credentials);
        let mut members = Members::new();
        _ = timeout(STEP_TIMEOUT, self.list(own, route, doubts, &mut members)).await;
        let candidates = self.candidates(route, doubts, &members);
        let answers = timeout(STEP_TIMEOUT, self.ask([client, own], &candidates)).await;
        let answers = answers.ok().flatten();
        let is_read_by_client = answers.as_ref().is_some_and(|(_, by_client)| *by_client);
        let is_complete = members.values().all(Option::is_some)
            && answers.as_ref().is_some_and(|(each, _)| !each.contains(&None));
        let answer = |at: usize| answers.as_ref().and_then(|(each, _)| each[at]);
        let check = async {
            let mut hits = Hits { cache: &self.cache, own, members, checked: BTreeMap::new() };
            let (mut search, mut has_login) =
                (Search::default(), is_read_by_client.then_some(true));
            search.is_conclusive = is_complete;
            for (at, Candidate { doubt, index, .. }) in candidates.into_iter().enumerate() {
                let is_confirmed = answer(at).is_none() && doubt.stored_in.as_ref() == Some(&index);
                if !is_confirmed && answer(at) != Some(true) {
                    continue;
                }
                // An answer without a write skips the cluster's check of the credentials. So if they
                // have changed, it must accept them, and they must be known to be the same user's.
                let is_entitled = doubt.has_same_credentials
                    || match (doubt.payload.client.user.is_some(), has_login) {
                        (true, Some(has_login)) => has_login,
                        (true, None) => *has_login.insert(is_accepted(client).await),
                        (false, _) => is_read_by_client && !credentials.contains_key(AUTHORIZATION),
                    };
                match is_entitled && hits.counts(&doubt.target().name, &index, is_confirmed).await {
                    true => _ = search.found.insert((doubt.part, doubt.position), index),
                    false => search.is_conclusive = false,
                }
            }
            search
        };
        timeout(STEP_TIMEOUT, check).await.unwrap_or_default()
    }

    /// The cache may have missed a rollover, so the indices are listed afresh.
    async fn list<'a>(
        &self,
        api: Api<'_>,
        route: &Route,
        doubts: &'a [Doubt],
        members: &mut Members<'a>,
    ) {
        for run in doubts.chunk_by(|a, b| a.target() == b.target()) {
            let target = run[0].target();
            if self.cache.write_indices(route, target).may_roll_over() {
                members.insert(&target.name, None);
            }
        }
        for (target, indices) in members {
            *indices = expand(api, target).await;
        }
    }

    fn candidates<'a>(
        &self,
        route: &'a Route,
        doubts: &'a [Doubt],
        members: &Members,
    ) -> Vec<Candidate<'a>> {
        let mut candidates = Vec::new();
        for run in doubts.chunk_by(|a, b| a.target() == b.target() && a.indices == b.indices) {
            let target = run[0].target();
            let Some(listed) = members.get(&*target.name) else { continue };
            let current = self.cache.write_indices(route, target);
            let indices = run[0].indices.since(listed.as_deref().unwrap_or_default()).and(&current);
            let names: Vec<Arc<str>> = indices.names().map(Into::into).collect();
            for doubt in run {
                let action = &doubt.payload.actions.list[doubt.position];
                let routing = routing_of(&doubt.payload.body[action.span()])
                    .or(route.endpoint.routing.as_deref().map(Cow::from))
                    .or_else(|| Some(indices.routing.as_deref()?.to_owned().into()));
                let names = doubt.stored_in.as_ref().map_or(&names[..], std::slice::from_ref);
                for index in names.iter().filter(|index| ***index != *target.name) {
                    candidates.push(Candidate {
                        doubt,
                        index: index.clone(),
                        routing: routing.clone(),
                    });
                }
            }
        }
        candidates
    }

    /// Asks as the client, and if that may not read, with the proxy's own login.
    async fn ask(&self, [client, own]: [Api<'_>; 2], all: &[Candidate<'_>]) -> Option<Answers> {
        let addresses: Vec<_> = all.iter().map(Candidate::address).collect();
        let (mut by_client, mut pauses) = (true, PAUSES.into_iter());
        loop {
            let api = if by_client { client } else { own };
            match self.refusals.call(api, |api| exist(api, &addresses)).await {
                Ok(answers) => return Some((answers, by_client)),
                Err(Miss::Denied(_)) if by_client && self.upstream.has_own_login() => {
                    by_client = false;
                }
                Err(Miss::NoAnswer) => sleep(pauses.next()?).await,
                Err(_) => return None,
            }
        }
    }
}

impl Candidate<'_> {
    fn address(&self) -> Address<'_> {
        let id = str::from_utf8(&self.doubt.id).unwrap_or_default();
        Address { index: &self.index, id, routing: self.routing.as_deref() }
    }
}

/// Decides whether the copies in an index stand for a write to a target.
struct Hits<'a> {
    cache: &'a MetadataCache,
    own: Api<'a>,
    members: Members<'a>,
    checked: BTreeMap<(&'a str, Arc<str>, bool), bool>,
}

impl<'a> Hits<'a> {
    /// A copy that `is_unseen` was confirmed earlier, and may be gone. Writing it again is the way to
    /// be sure, unless that would land in another index.
    async fn counts(&mut self, target: &'a str, index: &Arc<str>, is_unseen: bool) -> bool {
        let key = (target, index.clone(), is_unseen);
        if let Some(counts) = self.checked.get(&key) {
            return *counts;
        }
        // An alias that has been moved to another index is waiting for its documents there.
        let is_member = |names: &Vec<String>| names.iter().any(|name| **name == **index);
        let belongs = target.starts_with('<')
            || is_backing_index(index, target)
            || self.members[target].as_ref().is_some_and(is_member)
            || was_rolled_over(self.own, index, target).await;
        let counts =
            belongs && (!is_unseen || self.cache.has_rolled_over(self.own, target, index).await);
        *self.checked.entry(key).or_insert(counts)
    }
}
