//! Memory permits: the budget behind a lock, with guards that free on drop.

mod budget;
mod ledger;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use bytes::Bytes;
use foldhash::HashSet;
use mimalloc::sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay};
use parking_lot::{Mutex, MutexGuard};
use slotmap::SecondaryMap;
use tokio::sync::oneshot;

pub use self::budget::{Budget, Grant, HolderId, Shortage, TICK};
pub use self::ledger::{Ask, Rest, Targets};
use crate::bulk::{Digest, Target};

/// What is reserved for each action: its place in the tables, and its item in the reply.
pub const ALLOWANCE_PER_ACTION: usize = 256;
/// Replies may exceed what was reserved for them by this part of the budget together.
const LONG_REPLIES_DIVISOR: usize = 4;
/// Memory that the allocator keeps for reuse counts beside the budget. So large blocks go back to
/// the system at once, and while memory is short all do, which costs page faults.
const PURGE_AT_ONCE_KIB: std::ffi::c_long = 1024;
const PURGE_DELAY_MS: std::ffi::c_long = 1000;

struct Shared {
    state: Mutex<State>,
    /// The keys of the troubled targets. Replaced under the lock of `state`.
    troubled: ArcSwap<HashSet<u64>>,
    /// Keeps calls of [`Memory::set_troubled`] apart.
    reclassifying: Mutex<()>,
    /// The sum of every [`LongReply`]'s excess.
    long_reply_bytes: AtomicUsize,
}

struct State {
    budget: Budget<oneshot::Sender<Grant>>,
    /// The keys of the targets, for holders that name more than one.
    keys: SecondaryMap<HolderId, Arc<[u64]>>,
    has_trouble: bool,
    is_ticking: bool,
}

#[derive(Clone)]
pub struct Memory {
    shared: Arc<Shared>,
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
    shared: Arc<Shared>,
    account: Digest,
    targets: Targets,
    /// `None` for fewer than two targets. Kept here too, so that it is not freed under the lock.
    keys: Option<Arc<[u64]>>,
    /// The budget has yet to hear of `targets`.
    is_renamed: bool,
    is_slow: bool,
    /// Opened by the first ask, to save a small request one turn at the lock.
    holder: Option<HolderId>,
}

/// A reply's part of the share for those that are longer than was reserved for them.
pub struct LongReply {
    shared: Arc<Shared>,
    excess: usize,
}

impl Drop for LongReply {
    fn drop(&mut self) {
        self.shared.long_reply_bytes.fetch_sub(self.excess, Relaxed);
    }
}

impl Memory {
    pub fn new(total: usize) -> Self {
        mimalloc::option_set(mi_option_arena_purge_immediate_size, PURGE_AT_ONCE_KIB);
        let budget = Budget::new(total);
        let max_request = budget.max_request();
        let state =
            State { budget, keys: SecondaryMap::new(), has_trouble: false, is_ticking: false };
        let shared = Shared {
            state: state.into(),
            troubled: ArcSwap::default(),
            reclassifying: ().into(),
            long_reply_bytes: 0.into(),
        };
        Self { shared: shared.into(), total, max_request }
    }

    pub fn permit(&self, account: Digest) -> MemoryPermit {
        // Where the targets cannot be read, the client stands in for them.
        let set = account.to_bytes().first_chunk().map_or(0, |it| u64::from_le_bytes(*it));
        MemoryPermit {
            shared: self.shared.clone(),
            account,
            targets: Targets { set, first: set, troubled: None },
            keys: None,
            is_renamed: true,
            is_slow: false,
            holder: None,
        }
    }

    /// Counts `excess` bytes for as long as any slice of `bytes` lives.
    pub fn charge(&self, bytes: Bytes, excess: usize) -> Bytes {
        self.charge_to(Digest::default(), &[], excess).attach(bytes)
    }

    /// Counts `bytes` that are in use already, even beyond the budget, until the permit is dropped.
    pub fn charge_to(&self, account: Digest, targets: &[Target], bytes: usize) -> MemoryPermit {
        let mut permit = self.permit(account);
        permit.set_targets(targets);
        let (mut state, troubled) =
            self.shared.lock_for(permit.targets.first, permit.keys.as_deref());
        let holder = state.budget.open(account, Targets { troubled, ..permit.targets });
        permit.holder = Some(holder);
        if let Some(keys) = &permit.keys {
            state.keys.insert(holder, keys.clone());
        }
        state.budget.charge(holder, bytes);
        drop(state);
        permit
    }

    /// `None` if the share for long replies has no room for `excess` bytes. One alone may pass it.
    pub fn admit_long_reply(&self, excess: usize) -> Option<LongReply> {
        let others = self.shared.long_reply_bytes.fetch_add(excess, Relaxed);
        let reply = LongReply { shared: self.shared.clone(), excess };
        (others == 0 || others + excess <= self.total / LONG_REPLIES_DIVISOR).then_some(reply)
    }

    /// Replaces the [`Target::key`]s of the targets that are stalled, rejecting or blocked.
    /// It goes through the targets of every open request, so call it with no lock held.
    pub fn set_troubled(&self, targets: &[u64]) {
        let _only_caller = self.shared.reclassifying.lock();
        let troubled = Arc::new(HashSet::from_iter(targets.iter().copied()));
        let mut state = self.shared.state.lock();
        let _previous = self.shared.troubled.swap(troubled.clone());
        state.has_trouble = !troubled.is_empty();
        let with_keys = |(id, targets)| (id, targets, state.keys.get(id).cloned());
        let mut holders: Vec<_> = state.budget.holders().map(with_keys).collect();
        drop(state);
        holders.retain_mut(|(_, targets, keys)| {
            let now = first_among(&troubled, keys.as_deref().unwrap_or(&[targets.first]));
            std::mem::replace(&mut targets.troubled, now) != now
        });
        let mut state = self.shared.state.lock();
        holders.iter().for_each(|(id, targets, _)| state.budget.set_troubled(*id, *targets));
        state.wake();
    }

    /// Tells who is waiting for memory, and sets the allocator to match.
    pub fn check_shortage(&self) -> Shortage {
        let shortage = self.shared.state.lock().budget.shortage();
        let delay = if shortage == Shortage::None { PURGE_DELAY_MS } else { 0 };
        mimalloc::option_set(mi_option_purge_delay, delay);
        shortage
    }

    pub fn usage(&self) -> MemoryUsage {
        let budget = &self.shared.state.lock().budget;
        MemoryUsage { budget: self.total, used: budget.used(), waiters: budget.waiters() }
    }
}

impl Shared {
    /// Takes the lock, and finds a troubled target among `first` or `keys` as of that moment.
    fn lock_for(&self, first: u64, keys: Option<&[u64]>) -> (MutexGuard<'_, State>, Option<u64>) {
        let Some(keys) = keys else {
            let state = self.state.lock();
            let is_troubled = state.has_trouble && self.troubled.load().contains(&first);
            return (state, is_troubled.then_some(first));
        };
        loop {
            let troubled = self.troubled.load();
            let found = first_among(&troubled, keys);
            let state = self.state.lock();
            if Arc::ptr_eq(&troubled, &self.troubled.load()) {
                return (state, found);
            }
        }
    }

    /// Gives the budget its time, for as long as anyone waits.
    async fn tick(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            let mut state = self.state.lock();
            state.budget.handle_tick();
            state.wake();
            if state.budget.waiters() == 0 {
                state.is_ticking = false;
                return;
            }
        }
    }
}

impl State {
    fn wake(&mut self) {
        while let Some((waiter, grant)) = self.budget.poll_grant() {
            // A waiter that has gone is about to drop its permit.
            _ = waiter.send(grant);
        }
    }
}

impl MemoryPermit {
    /// Names the request's targets, as far as they are known, for its next ask.
    pub fn set_targets(&mut self, targets: &[Target]) {
        let Some(first) = targets.first().map(Target::key) else { return };
        self.keys = (targets.len() > 1).then(|| targets.iter().map(Target::key).collect());
        let sum = |keys: &[u64]| keys.iter().copied().fold(0, u64::wrapping_add);
        self.targets =
            Targets { set: self.keys.as_deref().map_or(first, sum), first, troubled: None };
        self.is_renamed = true;
    }

    /// `None` if the ask is granted at once. A caller that stops waiting must drop the permit.
    pub fn ask(&mut self, ask: Ask) -> Option<oneshot::Receiver<Grant>> {
        let (mut state, troubled) = self.shared.lock_for(self.targets.first, self.keys.as_deref());
        let targets = Targets { troubled, ..self.targets };
        let is_renamed = std::mem::take(&mut self.is_renamed);
        let holder = match self.holder {
            Some(holder) if is_renamed => {
                state.budget.set_targets(holder, targets);
                holder
            }
            Some(holder) => holder,
            None => {
                let holder = *self.holder.insert(state.budget.open(self.account, targets));
                if self.is_slow {
                    state.budget.note_slow(holder);
                }
                holder
            }
        };
        if let Some(keys) = &self.keys {
            state.keys.insert(holder, keys.clone());
        }
        let wait = (!state.budget.try_ask(holder, ask)).then(|| {
            let (sender, receiver) = oneshot::channel();
            state.budget.wait(holder, ask, sender);
            receiver
        });
        state.wake();
        let starts_ticking = wait.is_some() && !std::mem::replace(&mut state.is_ticking, true);
        drop(state);
        if starts_ticking {
            tokio::spawn(self.shared.clone().tick());
        }
        wait
    }

    /// Others need not wait for what this request's client has yet to send.
    pub fn note_slow(&mut self) {
        self.is_slow = true;
        if let Some(holder) = self.holder {
            let mut state = self.shared.state.lock();
            state.budget.note_slow(holder);
            state.wake();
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
            let mut state = self.shared.state.lock();
            state.budget.close(holder);
            state.keys.remove(holder);
            state.wake();
        }
    }
}

fn first_among(troubled: &HashSet<u64>, keys: &[u64]) -> Option<u64> {
    if troubled.is_empty() {
        return None;
    }
    keys.iter().copied().find(|key| troubled.contains(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_troubled_target_counts_wherever_it_is_named_and_whenever_it_is_reported() {
        let memory = Memory::new(1000);
        let target = |name: &str| Target { name: name.into(), pipeline: None };
        let ask = |names: &[&str], bytes| {
            let mut permit = memory.permit(Digest::of(names.iter().map(|it| it.as_bytes())));
            permit.set_targets(&Vec::from_iter(names.iter().map(|name| target(name))));
            (permit.ask(Ask { bytes, rest: Rest::Nothing }), permit)
        };
        let before = [ask(&["a", "red"], 270), ask(&["red"], 270)];
        assert!(before.iter().all(|(wait, _)| wait.is_none()));

        memory.set_troubled(&[target("red").key()]);
        let (wait, _permit) = ask(&["b", "c", "red"], 100);
        assert_eq!(memory.check_shortage(), Shortage::Troubled);
        assert!(ask(&["a", "b"], 100).0.is_none());

        memory.set_troubled(&[]);
        assert_eq!(wait.unwrap().try_recv(), Ok(Grant::Given));
        assert_eq!(memory.check_shortage(), Shortage::None);
    }
}
