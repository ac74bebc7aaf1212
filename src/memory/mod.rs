//! Memory permits: the budget behind a lock, with guards that free on drop.

mod budget;

use std::sync::Arc;

use bytes::Bytes;
use mimalloc::sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay};
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use self::budget::{Ask, Budget, Grant, HolderId};
use crate::bulk::Digest;

/// What is reserved for each action: its place in the tables, and its item in the reply.
pub const ALLOWANCE_PER_ACTION: usize = 256;
/// Memory that the allocator keeps for reuse counts beside the budget. So large blocks go back to
/// the system at once, and while memory is short all do, which costs page faults.
const PURGE_AT_ONCE_KIB: std::ffi::c_long = 1024;
const PURGE_DELAY_MS: std::ffi::c_long = 1000;

type Shared = Arc<Mutex<Budget<oneshot::Sender<Grant>>>>;

#[derive(Clone)]
pub struct Memory {
    budget: Shared,
    total: usize,
    pub max_request: usize,
}

#[derive(serde::Serialize)]
pub struct MemoryUsage {
    pub budget: usize,
    pub used: usize,
    pub waiters: usize,
}

pub struct MemoryPermit {
    budget: Shared,
    account: Digest,
    /// Counts only if it is set before the first ask.
    pub lane: Option<u64>,
    /// Opened by the first ask, to save a small request one turn at the lock.
    holder: Option<HolderId>,
}

impl Memory {
    pub fn new(total: usize) -> Self {
        mimalloc::option_set(mi_option_arena_purge_immediate_size, PURGE_AT_ONCE_KIB);
        let budget = Budget::new(total);
        Self { total, max_request: budget.max_request(), budget: Arc::new(Mutex::new(budget)) }
    }

    pub fn permit(&self, account: Digest) -> MemoryPermit {
        MemoryPermit { budget: self.budget.clone(), account, lane: None, holder: None }
    }

    /// Counts `excess` bytes for as long as any slice of `bytes` lives.
    pub fn charge(&self, bytes: Bytes, excess: usize) -> Bytes {
        let mut permit = self.permit(Digest::default());
        let mut budget = self.budget.lock();
        let holder = *permit.holder.insert(budget.open(permit.account, None));
        budget.charge(holder, excess);
        drop(budget);
        permit.attach(bytes)
    }

    /// Tells whether requests are waiting for memory, and sets the allocator to match.
    pub fn check_shortage(&self) -> bool {
        let is_short = self.budget.lock().waiters() > 0;
        mimalloc::option_set(mi_option_purge_delay, if is_short { 0 } else { PURGE_DELAY_MS });
        is_short
    }

    pub fn usage(&self) -> MemoryUsage {
        let budget = self.budget.lock();
        MemoryUsage { budget: self.total, used: budget.used(), waiters: budget.waiters() }
    }
}

impl MemoryPermit {
    /// `None` if the ask is granted at once. A caller that stops waiting must drop the permit.
    pub fn ask(&mut self, ask: Ask) -> Option<oneshot::Receiver<Grant>> {
        let mut budget = self.budget.lock();
        let holder = *self.holder.get_or_insert_with(|| budget.open(self.account, self.lane));
        let wait = (!budget.try_ask(holder, ask)).then(|| {
            let (sender, receiver) = oneshot::channel();
            budget.wait(holder, ask, sender);
            receiver
        });
        wake(&mut budget);
        wait
    }

    /// Lets other readers go first.
    pub fn step_down(&self) {
        if let Some(holder) = self.holder {
            let mut budget = self.budget.lock();
            budget.step_down(holder);
            wake(&mut budget);
        }
    }

    /// Ties the permit to the bytes that it is for.
    pub fn attach(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        keeping(bytes, self)
    }
}

/// Keeps `kept` for as long as any slice of `bytes` lives.
pub fn keeping(bytes: impl AsRef<[u8]> + Send + 'static, kept: impl Send + 'static) -> Bytes {
    struct Keeping<B, K> {
        bytes: B,
        _kept: K,
    }
    impl<B: AsRef<[u8]>, K> AsRef<[u8]> for Keeping<B, K> {
        fn as_ref(&self) -> &[u8] {
            self.bytes.as_ref()
        }
    }
    Bytes::from_owner(Keeping { bytes, _kept: kept })
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        if let Some(holder) = self.holder {
            let mut budget = self.budget.lock();
            budget.close(holder);
            wake(&mut budget);
        }
    }
}

fn wake(budget: &mut Budget<oneshot::Sender<Grant>>) {
    while let Some((waiter, grant)) = budget.poll_grant() {
        // A waiter that has gone is about to drop its permit.
        _ = waiter.send(grant);
    }
}
