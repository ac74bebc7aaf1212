//! The memory budget: who may take more bytes, and who has to wait.
//!
//! A request reserves memory as its body arrives, so a client that announces a body and sends
//! nothing holds nothing. Readers that each hold a part could then starve one another. So they
//! share a limited pool, except for one, the lead, which goes before all others until it is done.
//!
//! A lane that holds half of the budget gets no more, so that a stalled index leaves the other
//! half to the rest.
#![deny(clippy::disallowed_methods)]

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use slotmap::SlotMap;

use crate::bulk::Digest;

/// The readers other than the lead hold at most this part of the budget.
const POOL_DIVISOR: usize = 4;
/// This part is kept for clients that hold little.
const RESERVE_DIVISOR: usize = 16;
/// A client holds little while it has at most this part.
const LIGHT_DIVISOR: usize = 64;

slotmap::new_key_type! {
    pub struct HolderId;
}

/// A request to raise a reservation to `bytes` in all.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    pub bytes: usize,
    /// The holder will ask for nothing more.
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Grant {
    Given,
    /// The lead cannot finish until this holder lets go.
    Evicted,
}

type Position = (u64, HolderId);

/// Whose total a reservation counts towards.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
enum Owner {
    Client(Digest),
    Lane(u64),
}

#[derive(Clone, Copy, Default)]
struct Balance {
    held: usize,
    /// By requests that are fully read, and so will let go without asking for more.
    complete: usize,
}

impl Balance {
    /// Requests that are still being read never reach this by themselves, or they could deadlock.
    fn is_over_half(self, total: usize) -> bool {
        self.held > total / 2 && self.complete > total / POOL_DIVISOR
    }
}

/// One request's reservation.
struct Holder<W> {
    client: Digest,
    lane: Option<u64>,
    bytes: usize,
    is_pooled: bool,
    is_complete: bool,
    waiting: Option<(Ask, Position, W)>,
}

impl<W> Holder<W> {
    fn owners(&self) -> impl Iterator<Item = Owner> + use<W> {
        self.lane.map(Owner::Lane).into_iter().chain([Owner::Client(self.client)])
    }
}

/// `W` is whatever the driver needs to wake a waiter. Follow each change with
/// [`Self::poll_grant`] until that has nothing.
pub struct Budget<W> {
    total: usize,
    used: usize,
    pooled: usize,
    holders: SlotMap<HolderId, Holder<W>>,
    owners: HashMap<Owner, Balance>,
    lead: Option<HolderId>,
    /// Whoever holds least goes first. Positions count from `granted`, so waiting earns priority.
    queue: BTreeSet<Position>,
    granted: u64,
    /// Out of the queue until their owner is down to half of the budget.
    parked: BTreeMap<Owner, BTreeSet<Position>>,
    /// An evicted holder that has not let go yet.
    evicted: Option<HolderId>,
}

impl<W> Budget<W> {
    pub fn new(total: usize) -> Self {
        Self {
            total,
            used: 0,
            pooled: 0,
            holders: SlotMap::with_key(),
            owners: HashMap::default(),
            lead: None,
            queue: BTreeSet::new(),
            granted: 0,
            parked: BTreeMap::new(),
            evicted: None,
        }
    }

    /// A request that needs more would wait for ever.
    pub fn max_request(&self) -> usize {
        self.total - self.total / RESERVE_DIVISOR
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn waiters(&self) -> usize {
        let parked: usize = self.parked.values().map(BTreeSet::len).sum();
        parked + self.queue.len() + usize::from(self.lead_ask().is_some())
    }

    /// A holder that is given no lane has its client stand in for it.
    pub fn open(&mut self, client: Digest, lane: Option<u64>) -> HolderId {
        self.holders.insert(Holder {
            client,
            lane,
            bytes: 0,
            is_pooled: false,
            is_complete: false,
            waiting: None,
        })
    }

    /// A lead whose client sends slowly would hold up every other large request.
    pub fn step_down(&mut self, id: HolderId) {
        if self.lead == Some(id) {
            self.lead = None;
            self.set(id, Ask { bytes: self.holders[id].bytes, is_last: false });
        }
    }

    /// Counts memory that is in use already, such as a reply, even beyond the total.
    pub fn charge(&mut self, id: HolderId, bytes: usize) {
        self.set(id, Ask { bytes, is_last: true });
    }

    /// Grants the ask at once if it can.
    pub fn try_ask(&mut self, id: HolderId, ask: Ask) -> bool {
        let holder = &self.holders[id];
        let more = ask.bytes.saturating_sub(holder.bytes);
        let is_light = self.is_light(id, ask);
        let is_first =
            self.lead == Some(id) || (self.queue.is_empty() && self.lead_ask().is_none());
        if more > 0 && self.overdrawn_owner(id, ask).is_some() {
            return false;
        }
        let fits = more == 0
            || (is_light && self.fits(id, ask, self.total / RESERVE_DIVISOR))
            || (is_first && self.fits(id, ask, 0));
        if fits {
            self.set(id, ask);
        }
        fits
    }

    pub fn wait(&mut self, id: HolderId, ask: Ask, waiter: W) {
        let holds = self.held_by(Owner::Client(self.holders[id].client)) + ask.bytes;
        let position = (self.granted + holds as u64, id);
        self.holders[id].waiting = Some((ask, position, waiter));
        if self.lead != Some(id) {
            self.queue.insert(position);
        }
    }

    pub fn close(&mut self, id: HolderId) {
        self.stop_waiting(id);
        self.set(id, Ask { bytes: 0, is_last: true });
        self.holders.remove(id);
        self.evicted = self.evicted.filter(|evicted| *evicted != id);
    }

    pub fn poll_grant(&mut self) -> Option<(W, Grant)> {
        self.sort_out_parked();
        let first = self.queue.first().map(|(_, id)| *id);
        if let (None, Some(first)) = (self.lead, first) {
            self.promote(first);
        }
        let id = self.lead.filter(|_| self.lead_ask().is_some()).or(first)?;
        let ask = self.holders[id].waiting.as_ref()?.0;
        if self.fits(id, ask, 0) {
            let waiter = self.stop_waiting(id)?;
            self.set(id, ask);
            return Some((waiter, Grant::Given));
        }
        // Only a request that needs most of the budget gets here, and only beside a full pool.
        let is_stuck = self.lead == Some(id) && ask.bytes + self.pooled > self.max_request();
        if !is_stuck || self.evicted.is_some() {
            return None;
        }
        let waiting = self.queue.iter().rev().chain(self.parked.values().flatten());
        let victim = waiting.map(|(_, id)| *id).find(|id| self.holders[*id].bytes > 0)?;
        self.evicted = Some(victim);
        Some((self.stop_waiting(victim)?, Grant::Evicted))
    }

    fn lead_ask(&self) -> Option<Ask> {
        Some(self.holders[self.lead?].waiting.as_ref()?.0)
    }

    fn is_light(&self, id: HolderId, ask: Ask) -> bool {
        let holder = &self.holders[id];
        self.held_by(Owner::Client(holder.client)) - holder.bytes + ask.bytes
            <= self.total / LIGHT_DIVISOR
    }

    fn overdrawn_owner(&self, id: HolderId, ask: Ask) -> Option<Owner> {
        let owner = self.holders[id].owners().next().filter(|_| self.lead != Some(id))?;
        let balance = self.owners.get(&owner).filter(|it| it.is_over_half(self.total))?;
        // A small write still passes a bulk load of the same index.
        (balance.held > self.total / 4 * 3 || !self.is_light(id, ask)).then_some(owner)
    }

    /// Lets one holder of each owner that has room back into the queue, and parks whoever is
    /// first in the queue without room.
    fn sort_out_parked(&mut self) {
        self.parked.retain(|owner, positions| {
            if self.owners.get(owner).is_none_or(|balance| !balance.is_over_half(self.total)) {
                self.queue.extend(positions.pop_first());
            }
            !positions.is_empty()
        });
        while let Some(&position @ (_, id)) = self.queue.first()
            && let Some((ask, ..)) = self.holders[id].waiting
            && let Some(owner) = self.overdrawn_owner(id, ask)
        {
            self.queue.remove(&position);
            self.parked.entry(owner).or_default().insert(position);
        }
    }

    fn held_by(&self, owner: Owner) -> usize {
        self.owners.get(&owner).map_or(0, |balance| balance.held)
    }

    fn fits(&self, id: HolderId, ask: Ask, reserve: usize) -> bool {
        let more = ask.bytes.saturating_sub(self.holders[id].bytes);
        let needs_pool = !ask.is_last && self.lead != Some(id);
        self.used + more <= self.max_request() + reserve
            && !(needs_pool && self.pooled + more > self.total / POOL_DIVISOR + reserve)
    }

    fn promote(&mut self, id: HolderId) {
        let holder = &mut self.holders[id];
        if let Some((_, position, _)) = &holder.waiting {
            self.queue.remove(position);
        }
        if std::mem::take(&mut holder.is_pooled) {
            self.pooled -= holder.bytes;
        }
        self.lead = Some(id);
    }

    fn stop_waiting(&mut self, id: HolderId) -> Option<W> {
        let (_, position, waiter) = self.holders[id].waiting.take()?;
        self.queue.remove(&position);
        self.parked.values_mut().for_each(|positions| _ = positions.remove(&position));
        Some(waiter)
    }

    fn set(&mut self, id: HolderId, ask: Ask) {
        if ask.is_last {
            self.lead = self.lead.filter(|lead| *lead != id);
        }
        let holder = &mut self.holders[id];
        let before = std::mem::replace(&mut holder.bytes, ask.bytes);
        self.pooled -= if holder.is_pooled { before } else { 0 };
        holder.is_pooled = !ask.is_last && self.lead != Some(id);
        self.pooled += if holder.is_pooled { ask.bytes } else { 0 };
        self.used = self.used - before + ask.bytes;
        self.granted += ask.bytes.saturating_sub(before) as u64;
        let was_complete = std::mem::replace(&mut holder.is_complete, ask.is_last);
        for owner in holder.owners() {
            let Balance { held, complete } = self.owners.entry(owner).or_default();
            *held = *held - before + ask.bytes;
            *complete -= if was_complete { before } else { 0 };
            *complete += if ask.is_last { ask.bytes } else { 0 };
            if *held == 0 {
                self.owners.remove(&owner);
            }
        }
    }
}
