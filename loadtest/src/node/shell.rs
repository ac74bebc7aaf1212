//! The model behind a socket, in real time.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::member::{Condition, Member};
use super::{
    BulkView, Document, Fault, Flavour, IndexState, Model, RequestId, Settings, Stats, discard,
};
use crate::Error;
use crate::message::{Outcome, Reply, Request};
use crate::server::Server;

/// A running simulated node. It needs a tokio runtime, and stops when dropped.
///
/// The methods that change or inspect it are those of [`Model`], at the current time.
pub struct Node {
    shared: Arc<Shared>,
    member: Arc<Member>,
    address: SocketAddr,
    server: Option<Server>,
}

struct Shared {
    state: Mutex<State>,
    timer_moved: Condvar,
    /// Set when bulks bypass the model.
    discarding: Option<Flavour>,
}

struct State {
    model: Model,
    waiting: HashMap<RequestId, oneshot::Sender<Outcome>>,
    /// The nodes that share the model. It ends with the last.
    members: Vec<Arc<Member>>,
}

impl Node {
    /// Listens on a free loopback port.
    pub fn start(settings: Settings) -> Result<Self, Error> {
        Self::bind((Ipv4Addr::LOCALHOST, 0).into(), settings)
    }

    pub fn bind(address: SocketAddr, settings: Settings) -> Result<Self, Error> {
        Self::launch(address, settings, None)
    }

    /// A node that acknowledges every bulk at once and stores nothing. Other calls work as usual.
    pub fn discarding(address: SocketAddr, flavour: Flavour) -> Result<Self, Error> {
        Self::launch(address, Settings { flavour, ..Settings::default() }, Some(flavour))
    }

    fn launch(
        address: SocketAddr,
        settings: Settings,
        discarding: Option<Flavour>,
    ) -> Result<Self, Error> {
        let state =
            State { model: Model::new(settings, 0), waiting: HashMap::new(), members: Vec::new() };
        let shared =
            Arc::new(Shared { state: Mutex::new(state), timer_moved: Condvar::new(), discarding });
        let node = Self::listen(shared.clone(), address, Member::new(false))?;
        // A thread of its own, because tokio's timers tick in milliseconds and a write takes less.
        std::thread::spawn(move || shared.keep_time());
        Ok(node)
    }

    fn listen(
        shared: Arc<Shared>,
        address: SocketAddr,
        member: Arc<Member>,
    ) -> Result<Self, Error> {
        shared.state.lock().members.push(member.clone());
        let mut node = Self { shared, member, address, server: None };
        node.resume()?;
        Ok(node)
    }

    /// Another node of this one's cluster, on a free port. They share the model, and so their
    /// documents, queue, settings and faults.
    pub fn add_node(&self) -> Result<Self, Error> {
        Self::listen(self.shared.clone(), (self.address.ip(), 0).into(), Member::new(false))
    }

    /// The same, but `_nodes/http` lists it as a dedicated cluster manager.
    pub fn add_manager(&self) -> Result<Self, Error> {
        Self::listen(self.shared.clone(), (self.address.ip(), 0).into(), Member::new(true))
    }

    pub fn set_condition(&self, condition: Condition) {
        self.member.condition.send_replace(condition);
    }

    /// The method and target of every request that has reached this node, in any condition.
    pub fn arrivals(&self) -> Vec<(Method, String)> {
        self.member.arrivals.lock().clone()
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Closes the port and every connection. Documents stay, and accepted writes carry on.
    pub async fn stop(&mut self) {
        *self.member.address.lock() = None;
        if let Some(server) = self.server.take() {
            server.stop().await;
        }
    }

    /// Listens again on the same port.
    pub fn resume(&mut self) -> Result<(), Error> {
        let (shared, member) = (self.shared.clone(), self.member.clone());
        let handler = move |request| shared.clone().receive(member.clone(), request);
        let server = Server::start(self.address, handler)?;
        self.address = server.address;
        *self.member.address.lock() = Some(server.address);
        self.configure(|settings| settings.publish_address = server.address);
        self.server = Some(server);
        Ok(())
    }

    /// Runs `action` on the model, with the current time.
    pub fn with<T>(&self, action: impl FnOnce(&mut Model, Instant) -> T) -> T {
        self.shared.with(|state, now| action(&mut state.model, now))
    }

    /// Waits until `condition` holds, for at most 30 s.
    pub async fn until(&self, mut condition: impl FnMut(&Model) -> bool) -> Result<(), Error> {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !self.with(|model, _| condition(model)) {
            if Instant::now() > deadline {
                return Err(Error::Timeout("a condition on the simulated node".into()));
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        self.with(|model, now| model.configure(now, change));
    }

    pub fn set_index_state(&self, name: &str, state: IndexState) {
        self.with(|model, now| model.set_index_state(now, name, state));
    }

    pub fn set_primary(&self, index: &str, shard: usize, is_active: bool) {
        self.with(|model, now| model.set_primary(now, index, shard, is_active));
    }

    pub fn push_fault(&self, fault: Fault) {
        self.with(|model, _| model.push_fault(fault));
    }

    /// The hook runs under the node's lock, so it must not call the node.
    pub fn set_fault_hook(
        &self,
        hook: impl FnMut(&BulkView<'_>) -> Option<Fault> + Send + 'static,
    ) {
        self.with(|model, _| model.set_fault_hook(hook));
    }

    pub fn clear_faults(&self) {
        self.with(|model, _| model.clear_faults());
    }

    pub fn release(&self) {
        self.with(Model::release);
    }

    pub fn call(&self, method: Method, target: &str, body: &str) -> Reply {
        self.with(|model, _| model.call(method, target, body))
    }

    pub fn documents(&self, name: &str) -> Vec<Document> {
        self.with(|model, _| model.documents(name))
    }

    pub fn document(&self, name: &str, id: &str) -> Option<Document> {
        self.with(|model, _| model.document(name, id))
    }

    pub fn count(&self, name: &str) -> u64 {
        self.with(|model, _| model.count(name))
    }

    pub fn shard_counts(&self, name: &str) -> Vec<u64> {
        self.with(|model, _| model.shard_counts(name))
    }

    pub fn requests(&self) -> Vec<Request> {
        self.with(|model, _| model.requests().to_vec())
    }

    /// The logged requests that are bulks.
    pub fn bulks(&self) -> Vec<Request> {
        self.with(|model, _| {
            model.requests().iter().filter(|request| request.is_bulk()).cloned().collect()
        })
    }

    pub fn stats(&self) -> Stats {
        self.with(|model, _| model.stats())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.shared.state.lock().members.retain(|member| !Arc::ptr_eq(member, &self.member));
        self.shared.timer_moved.notify_one();
    }
}

impl Shared {
    async fn receive(self: Arc<Self>, member: Arc<Member>, request: Request) -> Outcome {
        if let Some(flavour) = self.discarding.filter(|_| request.is_bulk()) {
            return discard::answer(&request, flavour);
        }
        if self.state.lock().model.settings().log_requests {
            member.arrivals.lock().push((request.method.clone(), request.target.clone()));
        }
        if member.is_healthy() {
            return self.serve(member, request).await;
        }
        // A task of its own, so that a request which waits outlives its connection.
        tokio::spawn(self.serve(member, request)).await.unwrap_or(Outcome::Close)
    }

    async fn serve(self: Arc<Self>, member: Arc<Member>, request: Request) -> Outcome {
        if let Some(reply) = member.admit(&request).await {
            return Outcome::Reply(reply);
        }
        let read_path = (request.method == Method::GET).then(|| request.path().to_owned());
        let mut outcome = self.exchange(request).await;
        if let (Some(path), Outcome::Reply(reply @ Reply { status: 200, .. })) =
            (read_path, &mut outcome)
        {
            member.amend(&path, reply, &self.state.lock().members);
        }
        outcome
    }

    async fn exchange(&self, request: Request) -> Outcome {
        let (sender, receiver) = oneshot::channel();
        self.with(|state, now| {
            let id = state.model.handle_request(now, request);
            state.waiting.insert(id, sender);
        });
        receiver.await.unwrap_or(Outcome::Close)
    }

    fn with<T>(&self, action: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let before = state.model.poll_timeout();
        let result = action(&mut state, Instant::now());
        state.send_replies();
        if state.model.poll_timeout().is_some_and(|next| before.is_none_or(|before| next < before))
        {
            self.timer_moved.notify_one();
        }
        result
    }

    fn keep_time(&self) {
        let mut state = self.state.lock();
        while !state.members.is_empty() {
            state.model.handle_timeout(Instant::now());
            state.send_replies();
            match state.model.poll_timeout() {
                Some(next) => drop(self.timer_moved.wait_until(&mut state, next)),
                None => self.timer_moved.wait(&mut state),
            }
        }
    }
}

impl State {
    fn send_replies(&mut self) {
        while let Some((id, outcome)) = self.model.poll_reply() {
            if let Some(sender) = self.waiting.remove(&id) {
                // The client may have left; its writes stand, as on a real node.
                sender.send(outcome).ok();
            }
        }
    }
}
