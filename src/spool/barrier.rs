//! Makes a call that goes to the cluster wait for the spooled writes that it has to follow.

use std::sync::Arc;
use std::time::Instant;

use http::request::Parts;
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use tokio::time::timeout_at;

use super::logins::Login;
use super::owner::Owner;
use super::queue::Queue;
use super::state::Spool;
use crate::bulk::{Failure, Identity, Reply};
use crate::client::Client;
use crate::request::Payload;
use crate::targets::{Change, Deletion};

const BEHIND: &str =
    "not done: spooled writes that have to go first were not delivered within this client's hold";

/// Queues of one owner, each with the number up to which it has to be delivered.
pub struct Barrier(Vec<(Arc<Queue>, u64)>);

/// Why a barrier was not passed.
pub enum Stop {
    /// The cluster's answer to the caller's credentials.
    Rejected(Arc<Reply>),
    Late(Failure),
}

impl Barrier {
    fn whole(queues: impl IntoIterator<Item = Arc<Queue>>) -> Self {
        let to_end = |queue: Arc<Queue>| {
            let end = queue.log.backlog().end;
            (queue, end)
        };
        Self(queues.into_iter().map(to_end).collect())
    }

    /// `queues` has the owner's for each target.
    pub fn for_write(
        spool: &Spool,
        owner: Owner,
        payload: &Payload,
        queues: Vec<Option<Arc<Queue>>>,
    ) -> Self {
        // A bulk that was not read may be for any document.
        if queues.is_empty() {
            return Self::whole(spool.queues_of(owner));
        }
        // Its client expects to find all that it has written.
        if payload.route.endpoint.refreshes {
            return Self::whole(queues.into_iter().flatten());
        }
        let mut ends = vec![0; queues.len()];
        for action in payload.actions.list.iter().take_while(|_| payload.actions.has_named) {
            if let (Identity::Named(id), Some(queue)) = (action.identity, &queues[action.target()])
            {
                ends[action.target()] = queue.end_for(id).max(ends[action.target()]);
            }
        }
        Self(queues.into_iter().zip(ends).filter_map(|(queue, end)| Some((queue?, end))).collect())
    }

    /// A read of one document waits for it, and a call that acts on all of a target's for all of them.
    fn for_call(spool: &Spool, owner: Owner, method: &Method, path: &str) -> Option<Self> {
        if let Some(change) = Change::of(method, path) {
            let is_concerned = |queue: &Arc<Queue>| {
                queue.state.lock().names.as_ref().is_none_or(|(target, _)| change.concerns(target))
            };
            return (!change.redefines || change.deletion != Deletion::None)
                .then(|| Self::whole(spool.queues_of(owner).into_iter().filter(is_concerned)));
        }
        let mut segments =
            path.split('/').skip(1).map(|it| percent_decode_str(it).decode_utf8_lossy());
        let (target, api, id) = (segments.next()?, segments.next()?, segments.next()?);
        matches!(&*api, "_doc" | "_source").then_some(())?;
        let queue = spool.queues.lock().get(&owner.queue_for(&target))?.clone();
        // A stale read is better than none for as long as a long backlog takes.
        let end = queue.listed_end_for(Identity::hash_of(&id));
        Some(Self(vec![(queue, end)]))
    }

    /// `headers` are the caller's, and `url` is that of a bulk to which it may write.
    pub async fn pass(
        mut self,
        spool: &Spool,
        headers: &HeaderMap,
        url: &str,
        deadline: Instant,
    ) -> Result<(), Stop> {
        self.0.retain(|(queue, end)| queue.log.backlog().start < *end);
        if let Some((queue, _)) = self.0.iter().find(|(queue, _)| queue.waits_for_credentials())
            && let Login::Rejected(reply) =
                spool.offer_credentials(queue.owner(), headers, url).await
        {
            return Err(Stop::Rejected(reply));
        }
        for (queue, end) in self.0 {
            if timeout_at(deadline.into(), queue.until_delivered(end)).await.is_err() {
                return Err(Stop::Late(Failure::own(
                    429,
                    "bulkweir_overloaded_exception",
                    BEHIND,
                    None,
                )));
            }
        }
        Ok(())
    }
}

impl Spool {
    /// For any call but a write. Fails if the client's hold runs out first.
    pub async fn wait_for_writes(&self, client: &Client, head: &Parts) -> Result<(), Failure> {
        let (headers, deadline) = (&head.headers, Instant::now() + client.profile.hold);
        let owner = Owner::of(client, headers);
        let Some(barrier) = Barrier::for_call(self, owner, &head.method, head.uri.path()) else {
            return Ok(());
        };
        match barrier.pass(self, headers, "/_bulk", deadline).await {
            // The cluster is going to say so itself.
            Ok(()) | Err(Stop::Rejected(_)) => Ok(()),
            Err(Stop::Late(failure)) => Err(failure),
        }
    }
}
