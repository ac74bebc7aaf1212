//! Which node gets the next call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use arc_swap::ArcSwap;
use http::{Request, Response};
use hyper::body::Incoming;
use parking_lot::Mutex;

use super::Call;
use super::access::Access;
use super::body;
use super::describe;
use super::health::Login;
use super::membership::Membership;
use crate::bulk::CallError;
use crate::config::NodeUrl;

pub(super) struct Node {
    pub url: NodeUrl,
    /// In the list of nodes.
    pub position: usize,
    calls: AtomicUsize,
    is_ejected: AtomicBool,
    /// Known to be in the cluster that is served, or known to be in another. At first, neither.
    is_member: AtomicBool,
    is_foreign: AtomicBool,
}

impl Node {
    /// Tells whether it was in use until now.
    pub fn eject(&self) -> bool {
        !self.is_ejected.swap(true, Relaxed)
    }

    pub fn readmit(&self) {
        self.is_ejected.store(false, Relaxed);
    }

    pub fn is_ejected(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }

    pub fn set_membership(&self, is_member: bool, is_foreign: bool) {
        self.is_member.store(is_member, Relaxed);
        self.is_foreign.store(is_foreign, Relaxed);
    }

    pub fn is_foreign(&self) -> bool {
        self.is_foreign.load(Relaxed)
    }
}

/// Counts one call against a node for as long as it lives.
pub(super) struct Pending(pub Arc<Node>);

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

pub(super) struct Nodes {
    pub all: Vec<Arc<Node>>,
    pub access: ArcSwap<Access>,
    pub membership: Mutex<Membership>,
    /// The credentials to which a node has last shown its cluster.
    pub known_login: Mutex<Option<Login>>,
    /// Held while the nodes are asked for their cluster. It has the time when that last ended
    /// without any answer.
    pub checking: Arc<tokio::sync::Mutex<Option<Instant>>>,
    next: AtomicUsize,
}

impl Nodes {
    /// `urls` must not be empty.
    pub fn new(urls: &[NodeUrl], access: Access) -> Self {
        let node = |(position, url): (usize, &NodeUrl)| Node {
            position,
            url: url.clone(),
            calls: 0.into(),
            is_ejected: false.into(),
            is_member: (urls.len() == 1).into(),
            is_foreign: false.into(),
        };
        Self {
            all: urls.iter().enumerate().map(node).map(Arc::new).collect(),
            access: ArcSwap::from_pointee(access),
            membership: Mutex::new(Membership::new(urls.len())),
            known_login: Mutex::default(),
            checking: Arc::default(),
            next: 0.into(),
        }
    }

    /// The member with the fewest calls under way; equals take turns. An ejected one is chosen only
    /// if all are, since trying is then better than waiting. With no member, it is the first node.
    pub fn pending(&self) -> Pending {
        let first = self.next.fetch_add(1, Relaxed) % self.all.len();
        let in_turn = self.all[first..].iter().chain(&self.all[..first]);
        let node = (in_turn.filter(|node| node.is_member.load(Relaxed)))
            .min_by_key(|node| (node.is_ejected(), node.calls.load(Relaxed)))
            .unwrap_or(&self.all[0]);
        node.calls.fetch_add(1, Relaxed);
        Pending(node.clone())
    }

    fn members(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.all.iter().filter(|node| node.is_member.load(Relaxed))
    }

    pub fn has_healthy(&self) -> bool {
        self.members().any(|node| !node.is_ejected())
    }

    pub fn has_ejected_member(&self) -> bool {
        self.members().any(|node| node.is_ejected())
    }

    /// Each new connection resolves the node's name again.
    pub async fn request(
        &self,
        node: &Node,
        call: Call<'_>,
    ) -> Result<Response<Incoming>, CallError> {
        let mut request = Request::new(call.body);
        *request.uri_mut() = node
            .url
            .join(call.path_and_query)
            .map_err(|error| CallError::NeverSent(describe(node, &error)))?;
        *request.method_mut() = call.method;
        *request.headers_mut() = call.headers;
        body::ask_first(&mut request);
        let response = self.access.load().send(call.sender, request);
        response.await.map_err(|error| match error.is_connect() {
            true => CallError::NeverSent(describe(node, &error)),
            false => CallError::MaybeSent(describe(node, &error)),
        })
    }
}
