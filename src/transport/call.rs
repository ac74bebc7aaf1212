//! The request that passes through the stack, and what makes a layer of an `async fn`.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method, Response};
use tokio_util::sync::CancellationToken;
use tower::util::{BoxCloneSyncService, ServiceFn};
use tower::{Layer, Service, ServiceExt, layer::layer_fn, service_fn};

use super::body::RequestBody;
use super::node::Node;
use crate::bulk::CallError;
use crate::message::Body;

/// How long the proxy waits before it repeats a forbidden call. Each try is an entry in an audit log.
pub const RETRY_FORBIDDEN: Duration = Duration::from_secs(10 * 60);

/// A call to whichever node is chosen.
#[derive(Clone, Default)]
pub struct Call {
    pub method: Method,
    pub path_and_query: String,
    pub headers: HeaderMap,
    pub body: RequestBody,
    pub sender: Sender,
    /// It may wait for any node of the cluster, so its timeout says nothing about the one asked.
    pub waits_for_peers: bool,
    pub may_abandon: MayAbandon,
    /// Its reply goes to a client as it comes, compressed or not.
    pub is_relayed: bool,
    /// After a 413 it is sent once more, compressed as tightly as possible.
    pub gzips_if_too_large: bool,
    pub reply_limit: ReplyLimit,
    /// Set by `Transport::fetch`. Without it, the reply is streamed.
    pub timeout: Option<Duration>,
    /// Set by the size probe: the body waits for `100 Continue`, or until this is cancelled.
    pub expect_continue: Option<CancellationToken>,
    /// Set for a call that will be signed and has a body, in hexadecimal.
    #[cfg(feature = "amazon")]
    pub body_sha256: Option<String>,
}

impl Call {
    /// A `GET` in the proxy's own name.
    pub fn own(path_and_query: &str) -> Self {
        let (path_and_query, may_abandon) = (path_and_query.into(), MayAbandon::when(|| true));
        Self { path_and_query, may_abandon, sender: Sender::Proxy, ..Self::default() }
    }
}

/// Whether a call may end as [`CallError::TimedOut`] before its timeout, if its node or connection
/// has gone silent. It can still take effect at any later time, when the node wakes, so this is
/// only for calls where that is harmless. The default is never.
#[derive(Clone, Default)]
pub struct MayAbandon(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl MayAbandon {
    /// `is_harmless` is asked once a second while the call is overdue, so its answer may change.
    pub fn when(is_harmless: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_harmless)))
    }

    pub(super) fn now(&self) -> bool {
        self.0.as_ref().is_some_and(|is_harmless| is_harmless())
    }
}

/// Whose credentials a call carries.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Sender {
    #[default]
    Client,
    Proxy,
}

/// How large a buffered reply may be.
#[derive(Clone, Copy, Default)]
pub enum ReplyLimit {
    #[default]
    MemoryBudget,
    Bytes(usize),
    /// A bulk reply. Its errors are cut short once it is the memory budget over the expected size.
    Bulk {
        expected_bytes: usize,
    },
}

/// The request below the balancer.
pub type ToNode = (Arc<Node>, Call);
pub type Outcome = Result<Response<Body>, CallError>;
pub type Stack<R> = BoxCloneSyncService<R, Response<Body>, CallError>;

/// The layers below the current one.
pub trait Next<R = Call>: Clone + Send + Sync {
    fn run(&self, request: R) -> impl Future<Output = Outcome> + Send;
}

impl<R: Send, S> Next<R> for S
where
    S: Service<R, Response = Response<Body>, Error = CallError, Future: Send> + Clone + Send + Sync,
{
    fn run(&self, request: R) -> impl Future<Output = Outcome> + Send {
        self.clone().oneshot(request)
    }
}

/// Makes a layer of an `async fn(state, request, next)`.
pub fn layer<T: Clone, R, S: Clone, F: Future<Output = Outcome>>(
    state: T,
    call: fn(T, R, S) -> F,
) -> impl Layer<S, Service = ServiceFn<impl FnMut(R) -> F + Clone>> {
    layer_fn(move |next: S| {
        let state = state.clone();
        service_fn(move |request| call(state.clone(), request, next.clone()))
    })
}
