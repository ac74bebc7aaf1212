//! The memory budget: the requests that wait, the order in which they go, and who must give way.
//!
//! A request reserves memory as its body arrives, so a client that announces a body and sends
//! nothing holds nothing. [`Ledger`] decides each ask, and one that has to wait holds up no other.
#![deny(clippy::disallowed_methods)]

mod eviction;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use slotmap::{SecondaryMap, SlotMap};

use super::ledger::{Ask, Holding, Ledger, Obstacle, Rest, Targets, post_to};
use crate::bulk::Digest;

/// How often [`Budget::handle_tick`] is due while anyone waits.
pub const TICK: Duration = Duration::from_millis(250);
/// Each event pays for looking at this many waiters, and at one more for each of these bytes.
const WAITERS_PER_EVENT: usize = 32;
const BYTES_PER_WAITER: usize = 512;
/// A waiter is starved once this part of the budget has gone to those behind it.
const STARVED_DIVISOR: u64 = 8;
/// After a barrier that led nowhere, this many budgets are granted before the next.
const BARRIER_BACKOFF_BUDGETS: u64 = 8;

slotmap::new_key_type! {
    pub struct HolderId;
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Grant {
    Given,
    /// Another request cannot go on until this holder lets go.
    Evicted,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Shortage {
    None,
    /// Only requests wait that name a troubled target, or whose targets hold their share.
    Troubled,
    General,
}

struct Holder {
    holding: Holding,
    is_slow: bool,
}

struct Wait<W> {
    ask: Ask,
    /// Whoever holds and needs least goes first. It counts from `granted`, so waiting earns priority.
    position: u64,
    since_tick: u64,
    obstacle: Obstacle,
    is_general: bool,
    waiter: W,
}

/// No new request starts, so that a large one which others keep passing gets room.
#[derive(Clone, Copy)]
struct Barrier {
    starved: HolderId,
    used_at_tick: usize,
}

/// The one reader that may use up the margin, because none could go on.
#[derive(Clone, Copy, PartialEq)]
struct Exempt {
    id: HolderId,
    /// Low estimates had left none able to finish, so it need not be able to either.
    is_forced: bool,
}

/// `W` is whatever the driver needs to wake a waiter. Follow each change with
/// [`Self::poll_grant`] until that has nothing.
pub struct Budget<W> {
    ledger: Ledger,
    holders: SlotMap<HolderId, Holder>,
    waits: SecondaryMap<HolderId, Wait<W>>,
    queue: BTreeSet<(u64, HolderId)>,
    /// All bytes granted so far.
    granted: u64,
    /// How many wait for their share, by set of targets.
    parked: HashMap<u64, usize>,
    general_waiters: usize,
    /// How long a queue the events since the last scan pay for. Keeps the cost of an event constant.
    scan_credit: usize,
    decided: VecDeque<(W, Grant)>,
    barrier: Option<Barrier>,
    /// The value of `granted` before which no barrier is raised.
    next_barrier: u64,
    exempt: Option<Exempt>,
    /// Evicted holders that have not let go yet.
    evicted: BTreeSet<HolderId>,
}

impl<W> Budget<W> {
    pub fn new(total: usize) -> Self {
        Self {
            ledger: Ledger::new(total),
            holders: SlotMap::with_key(),
            waits: SecondaryMap::new(),
            queue: BTreeSet::new(),
            granted: 0,
            parked: HashMap::default(),
            general_waiters: 0,
            scan_credit: 0,
            decided: VecDeque::new(),
            barrier: None,
            next_barrier: 0,
            exempt: None,
            evicted: BTreeSet::new(),
        }
    }

    /// A request that needs more would wait for ever.
    pub fn max_request(&self) -> usize {
        self.ledger.max_request()
    }

    pub fn used(&self) -> usize {
        self.ledger.used()
    }

    pub fn waiters(&self) -> usize {
        self.queue.len()
    }

    pub fn shortage(&self) -> Shortage {
        match (self.waiters(), self.general_waiters) {
            (0, _) => Shortage::None,
            (_, 0) => Shortage::Troubled,
            _ => Shortage::General,
        }
    }

    pub fn holders(&self) -> impl Iterator<Item = (HolderId, Targets)> {
        self.holders.iter().map(|(id, holder)| (id, holder.holding.targets))
    }

    pub fn open(&mut self, client: Digest, targets: Targets) -> HolderId {
        let holding = Holding { client, targets, ..Holding::default() };
        self.holders.insert(Holder { holding, is_slow: false })
    }

    /// For a holder whose body has been read, and that does not wait.
    pub fn set_targets(&mut self, id: HolderId, targets: Targets) {
        self.change(id, |holding| holding.targets = targets);
    }

    /// Does nothing if the holder has gone, or has other targets than `targets.set` by now.
    pub fn set_troubled(&mut self, id: HolderId, targets: Targets) {
        if self.holders.get(id).is_some_and(|it| it.holding.targets.set == targets.set) {
            self.set_targets(id, targets);
            self.scan_credit = usize::MAX;
        }
    }

    /// The holder's client sends slowly, so others need not wait for what it has yet to send.
    pub fn note_slow(&mut self, id: HolderId) {
        self.holders[id].is_slow = true;
        self.earn_scan(self.holders[id].holding.promised);
        self.change(id, |holding| holding.promised = 0);
    }

    /// Counts memory that is in use already, such as a reply, even beyond the total.
    pub fn charge(&mut self, id: HolderId, bytes: usize) {
        self.give(id, Ask { bytes, rest: Rest::Nothing }, 0);
    }

    /// Grants the ask at once if it can.
    pub fn try_ask(&mut self, id: HolderId, ask: Ask) -> bool {
        let Holding { bytes, targets, .. } = self.holders[id].holding;
        // What its set has freed since the last scan is for those that wait.
        let is_behind = bytes == 0 && self.parked.contains_key(&targets.set);
        let obstacle = if is_behind { Some(Obstacle::Share) } else { self.obstacle(id, ask) };
        self.try_give(id, ask, obstacle).is_ok()
    }

    pub fn wait(&mut self, id: HolderId, ask: Ask, waiter: W) {
        self.change(id, |holding| holding.promised = 0);
        let holding = self.holders[id].holding;
        let position = self.granted + (self.ledger.held_by(holding.client) + ask.bytes) as u64;
        let obstacle = self.obstacle(id, ask).unwrap_or(Obstacle::Share);
        let since_tick = self.ledger.tick();
        self.queue.insert((position, id));
        self.enter(id, Wait { ask, position, since_tick, obstacle, is_general: false, waiter });
        self.earn_scan(self.ledger.expected(ask));
    }

    pub fn close(&mut self, id: HolderId) {
        self.stop_waiting(id);
        let Some(Holder { holding, .. }) = self.holders.remove(id) else { return };
        self.ledger.remove(&holding);
        self.exempt = self.exempt.filter(|exempt| exempt.id != id);
        self.earn_scan(holding.bytes);
        if self.evicted.remove(&id) && self.evicted.is_empty() {
            self.scan_credit = usize::MAX;
        }
    }

    pub fn handle_tick(&mut self) {
        self.ledger.advance();
        self.scan_credit = usize::MAX;
        let used = self.used();
        match &mut self.barrier {
            Some(barrier) if used < barrier.used_at_tick => barrier.used_at_tick = used,
            // What is left belongs to stalled requests or slow uploads.
            Some(_) => {
                self.barrier = None;
                self.next_barrier =
                    self.granted + BARRIER_BACKOFF_BUDGETS * self.ledger.total() as u64;
            }
            None => {}
        }
    }

    pub fn poll_grant(&mut self) -> Option<(W, Grant)> {
        while self.decided.is_empty() && (1..=self.scan_credit).contains(&self.queue.len()) {
            self.scan_credit = 0;
            self.scan();
        }
        self.decided.pop_front()
    }

    fn earn_scan(&mut self, bytes: usize) {
        let credit = WAITERS_PER_EVENT + bytes / BYTES_PER_WAITER;
        self.scan_credit = self.scan_credit.saturating_add(credit);
    }

    fn obstacle(&self, id: HolderId, ask: Ask) -> Option<Obstacle> {
        let holding = &self.holders[id].holding;
        let is_troubled = |id: HolderId| self.holders[id].holding.targets.troubled.is_some();
        let is_barred = |Barrier { starved, .. }| {
            starved != id && holding.bytes == 0 && (is_troubled(id) || !is_troubled(starved))
        };
        let may_grow = |exempt: Exempt| {
            let others = self.ledger.reading() - holding.bytes;
            exempt.id == id
                && self.ledger.fits(holding, ask)
                && (exempt.is_forced || self.ledger.can_finish(ask, others))
        };
        match self.ledger.obstacle(holding, ask) {
            Some(Obstacle::Share) => Some(Obstacle::Share),
            _ if self.barrier.is_some_and(is_barred) => Some(Obstacle::Turn),
            Some(Obstacle::Room) if self.exempt.is_some_and(may_grow) => None,
            obstacle => obstacle,
        }
    }

    fn try_give(&mut self, id: HolderId, ask: Ask, by: Option<Obstacle>) -> Result<(), Obstacle> {
        let holding = &self.holders[id].holding;
        let pass = |obstacle| self.ledger.overdraft(holding, ask, obstacle).ok_or(obstacle);
        // A request stays on the reserve, or any number could pass through it.
        let kept = if holding.overdraft > 0 { pass(Obstacle::Room).ok() } else { None };
        let overdraft = match (kept, by) {
            (None, Some(obstacle)) => pass(obstacle)?,
            _ => kept.unwrap_or(0),
        };
        self.give(id, ask, overdraft);
        Ok(())
    }

    fn give(&mut self, id: HolderId, ask: Ask, overdraft: usize) {
        let Holder { holding, is_slow } = self.holders[id];
        let promised = if is_slow { 0 } else { self.ledger.promise(ask) };
        let admitted = (ask.rest == Rest::Nothing).then_some(self.ledger.tick());
        self.granted += ask.bytes.saturating_sub(holding.bytes) as u64;
        self.change(id, |it| {
            *it = Holding { bytes: ask.bytes, promised, admitted, overdraft, ..holding }
        });
        // Other readers may be able to finish without it.
        if holding.bytes > 0 && (admitted.is_some() || ask.bytes < holding.bytes) {
            self.exempt = self.exempt.filter(|exempt| exempt.id != id);
            self.earn_scan(holding.bytes);
        }
    }

    fn change(&mut self, id: HolderId, change: impl FnOnce(&mut Holding)) {
        let holding = &mut self.holders[id].holding;
        let mut new = *holding;
        change(&mut new);
        self.ledger.replace(holding, new);
    }

    /// Grants every ask that can be, in order, and then helps those that would wait for ever.
    fn scan(&mut self) {
        for (position, id) in Vec::from_iter(self.queue.iter().copied()) {
            let ask = self.waits[id].ask;
            let Err(obstacle) = self.try_give(id, ask, self.obstacle(id, ask)) else {
                let ends_barrier = self.barrier.is_some_and(|barrier| barrier.starved == id);
                self.decide(id, Grant::Given);
                // Start over, since the next to be starved may be further up the queue.
                if ends_barrier {
                    return;
                }
                continue;
            };
            self.note_obstacle(id, obstacle);
            let is_starved = self.granted
                > self.next_barrier.max(position + self.ledger.total() as u64 / STARVED_DIVISOR);
            let is_first = self.barrier.is_none_or(|it| position < self.waits[it.starved].position);
            if is_starved && is_first && self.deserves_barrier(id) {
                let used_at_tick = self.barrier.map_or(usize::MAX, |it| it.used_at_tick);
                self.barrier = Some(Barrier { starved: id, used_at_tick });
                // The barrier that it takes over may have been its only obstacle.
                self.scan_credit = usize::MAX;
            }
        }
        if self.evicted.is_empty() {
            self.evict_stuck();
            self.break_deadlock();
        }
    }

    /// Whether it would help the request to stop others for it.
    fn deserves_barrier(&self, id: HolderId) -> bool {
        let (targets, wait) = (self.holders[id].holding.targets, &self.waits[id]);
        // Troubled targets will not let go soon. A troubled request stops only their requests.
        let has_hope = targets.troubled.is_some()
            || self.ledger.troubled() + self.ledger.expected(wait.ask) <= self.max_request();
        let waits_for_its_own =
            self.ledger.is_stuck(targets) || self.ledger.is_dominant(targets, wait.ask);
        has_hope && !(wait.obstacle == Obstacle::Share && waits_for_its_own)
    }

    fn decide(&mut self, id: HolderId, grant: Grant) {
        if grant == Grant::Evicted {
            self.evicted.insert(id);
        }
        let waiter = self.stop_waiting(id);
        self.decided.extend(waiter.map(|waiter| (waiter, grant)));
    }

    fn stop_waiting(&mut self, id: HolderId) -> Option<W> {
        let wait = self.leave(id)?;
        self.queue.remove(&(wait.position, id));
        if self.barrier.take_if(|barrier| barrier.starved == id).is_some() {
            self.scan_credit = usize::MAX;
        }
        Some(wait.waiter)
    }

    fn note_obstacle(&mut self, id: HolderId, obstacle: Obstacle) {
        if let Some(wait) = self.leave(id) {
            self.enter(id, Wait { obstacle, ..wait });
        }
    }

    fn enter(&mut self, id: HolderId, mut wait: Wait<W>) {
        let targets = self.holders[id].holding.targets;
        if wait.obstacle == Obstacle::Share {
            *self.parked.entry(targets.set).or_default() += 1;
        }
        wait.is_general = wait.obstacle != Obstacle::Share && targets.troubled.is_none();
        self.general_waiters += usize::from(wait.is_general);
        self.waits.insert(id, wait);
    }

    fn leave(&mut self, id: HolderId) -> Option<Wait<W>> {
        let wait = self.waits.remove(id)?;
        if wait.obstacle == Obstacle::Share {
            post_to(&mut self.parked, self.holders[id].holding.targets.set, |count| *count -= 1);
        }
        self.general_waiters -= usize::from(wait.is_general);
        Some(wait)
    }
}
