//! The model behind a socket, in real time.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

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
    ended: bool,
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
        let state = State { model: Model::new(settings, 0), waiting: HashMap::new(), ended: false };
        let shared =
            Arc::new(Shared { state: Mutex::new(state), timer_moved: Condvar::new(), discarding });
        let mut node = Self { shared: shared.clone(), address, server: None };
        node.resume()?;
        // A thread of its own, because tokio's timers tick in milliseconds and a write takes less.
        std::thread::spawn(move || shared.keep_time());
        Ok(node)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Closes the port and every connection. Documents stay, and accepted writes carry on.
    pub async fn stop(&mut self) {
        if let Some(server) = self.server.take() {
            server.stop().await;
        }
    }

    /// Listens again on the same port.
    pub fn resume(&mut self) -> Result<(), Error> {
        let shared = self.shared.clone();
        let server = Server::start(self.address, move |request| shared.clone().exchange(request))?;
        self.address = server.address;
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
        self.shared.state.lock().ended = true;
        self.shared.timer_moved.notify_one();
    }
}

impl Shared {
    async fn exchange(self: Arc<Self>, request: Request) -> Outcome {
        if let Some(flavour) = self.discarding.filter(|_| request.is_bulk()) {
            return discard::answer(&request, flavour);
        }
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
        while !state.ended {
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
