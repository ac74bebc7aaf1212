//! The two cases in which a request is refused before its hold ends.

use super::{Budget, Exempt, Grant, HolderId, Wait};
use crate::memory::ledger::{Holding, Obstacle};

/// A request is evicted for another once the two have waited this many ticks between them.
const EVICTION_TICKS: u64 = 4;

type Waiting<'a, W> = (HolderId, &'a Holding, &'a Wait<W>);

impl<W> Budget<W> {
    fn waiting(&self) -> impl DoubleEndedIterator<Item = Waiting<'_, W>> + Clone {
        self.queue.iter().map(|&(_, id)| (id, &self.holders[id].holding, &self.waits[id]))
    }

    /// A body must be read before all of its targets are known. Those that turn out to name a
    /// stalled one would fill the budget while they wait, so they give way to others.
    pub(super) fn evict_stuck(&mut self) {
        let needs_room = |(_, holding, wait): &Waiting<W>| {
            wait.obstacle == Obstacle::Room && holding.targets.troubled.is_none()
        };
        let is_stuck = |(_, holding, wait): &Waiting<W>| {
            holding.bytes > 0
                && wait.obstacle == Obstacle::Share
                && (holding.targets.troubled.is_some()
                    || self.ledger.is_long_stuck(holding.targets))
        };
        let stuck = self.waiting().filter(is_stuck);
        let kept = self.used() - stuck.clone().map(|(_, it, _)| it.bytes).sum::<usize>();
        let would_fit = |(_, holding, wait): &Waiting<W>| {
            kept - holding.bytes + self.ledger.expected(wait.ask) <= self.max_request()
        };
        let needy = self.waiting().filter(needs_room).filter(would_fit).map(|(.., wait)| wait);
        let Some(needy) = needy.min_by_key(|wait| wait.since_tick) else { return };
        let age = |wait: &Wait<W>| self.ledger.tick() - wait.since_tick;
        let mut missing = self.ledger.expected(needy.ask);
        let mut victims = Vec::new();
        for (id, holding, wait) in stuck.rev() {
            if missing > 0 && age(wait) + age(needy) >= EVICTION_TICKS {
                missing = missing.saturating_sub(holding.bytes);
                victims.push(id);
            }
        }
        victims.into_iter().for_each(|id| self.decide(id, Grant::Evicted));
    }

    /// If the half-read bodies that wait are all in each other's way, one is made exempt. If even
    /// that one cannot go on, as when bodies outgrow their estimates, the smallest is evicted.
    pub(super) fn break_deadlock(&mut self) {
        let ledger = &self.ledger;
        let readers = || self.waiting().filter(|(_, holding, _)| holding.bytes > 0);
        let held: usize = readers().map(|(_, holding, _)| holding.bytes).sum();
        if let Some(Exempt { id, is_forced }) = self.exempt {
            let Some(wait) = self.waits.get(id) else { return };
            let others = held - self.holders[id].holding.bytes;
            let stalled =
                if ledger.is_long_stalled() { ledger.used() - ledger.reading() } else { 0 };
            if is_forced
                && wait.obstacle == Obstacle::Room
                && stalled + others + wait.ask.bytes > self.max_request()
            {
                let smallest = readers().filter(|it| it.0 != id).min_by_key(|(_, it, _)| it.bytes);
                if let Some((victim, ..)) = smallest {
                    self.decide(victim, Grant::Evicted);
                }
                return;
            }
        }
        let can_finish = |(_, holding, wait): &Waiting<W>, all: usize| {
            ledger.can_finish(wait.ask, all - holding.bytes)
        };
        let is_jammed = |it @ (_, holding, wait): Waiting<W>| {
            wait.obstacle == Obstacle::Share
                || !can_finish(&it, held)
                || !ledger.leaves_margin(holding, wait.ask, held - holding.bytes)
        };
        let has_room = |it @ (_, holding, wait): &Waiting<W>| {
            wait.obstacle == Obstacle::Room
                && can_finish(it, ledger.reading())
                && ledger.used() - holding.bytes + ledger.expected(wait.ask) <= ledger.max_request()
        };
        let is_deadlock = !readers().any(|it| can_finish(&it, held));
        // Beside stalled requests, readers also deadlock on what those have left.
        let is_forced = is_deadlock
            || (ledger.is_stalled()
                && readers().all(|it| it.2.obstacle == Obstacle::Room && !has_room(&it)));
        let is_eligible = |it @ (_, holding, wait): &Waiting<W>| {
            let has_hope = holding.targets.troubled.is_none() && ledger.spare(wait.ask).is_some();
            is_deadlock || has_room(it) || (is_forced && has_hope)
        };
        let largest = readers().filter(is_eligible).max_by_key(|(_, holding, _)| holding.bytes);
        let exempt = largest.filter(|_| readers().all(is_jammed));
        let exempt = exempt.map(|(id, ..)| Exempt { id, is_forced });
        if std::mem::replace(&mut self.exempt, exempt) != exempt {
            self.scan_credit = usize::MAX;
        }
    }
}
