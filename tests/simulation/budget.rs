//! The memory budget under random readers, driven as `server::intake` drives it.

use std::collections::BTreeMap;

use bulkweir::bulk::Digest;
use bulkweir::memory::{Ask, Budget, Grant, HolderId, Rest, Targets};
use fastrand::Rng;

use crate::seeds::{self, Findings, one_in, pick};

const TOTAL: usize = 1 << 20;
const SMALL_BYTES: usize = TOTAL / 512;
/// Heavy readers keep coming until this tick, so that whoever can be starved is.
const LAST_ARRIVAL: u64 = 3000;
/// The longest that a reader lets pass between two steps, or keeps its memory once it is done.
const SLOW_TICKS: u64 = 8;
/// While one reader waits for one grant, others take no more than this many budgets.
const MAX_BUDGETS_AHEAD: usize = 8;

struct Reader {
    account: u8,
    holder: HolderId,
    /// The sizes that it has yet to ask for, the next one last.
    steps: Vec<usize>,
    /// What it says that it will ask for.
    rest: Rest,
    holds: usize,
    /// How much all readers had been granted when it began to wait.
    waits_since: Option<usize>,
    /// When it next acts. One that waits acts only to give up.
    wakes: Option<u64>,
    /// Small, and under an account that holds little.
    is_light: bool,
}

struct Run<'a> {
    rng: &'a mut Rng,
    findings: &'a mut Findings,
    budget: Budget<usize>,
    readers: BTreeMap<usize, Reader>,
    opened: usize,
    granted: usize,
    now: u64,
    heavy_accounts: u8,
    /// Without impatient readers, nothing but the budget can end a deadlock.
    has_impatient: bool,
    largest: usize,
}

#[test]
fn the_budget_is_kept_and_serves_everyone() {
    seeds::explore(1000, |rng, findings| {
        let budget = Budget::new(TOTAL);
        let mut run = Run {
            heavy_accounts: rng.u8(1..=4),
            has_impatient: rng.bool(),
            largest: budget.max_request() / pick(rng, &[1, 1, 3, 20]),
            rng,
            findings,
            budget,
            readers: BTreeMap::new(),
            opened: 0,
            granted: 0,
            now: 0,
        };
        for is_light in [vec![false; run.rng.usize(2..=24)], vec![true; 2]].concat() {
            run.open(is_light);
        }
        while let Some((wakes, number)) = run.next_to_wake() {
            run.now = wakes;
            run.wake(number);
            run.hand_out();
            run.check();
        }
        let (stuck, budget) = (run.readers.len(), &run.budget);
        run.findings.require("readers never deadlock", stuck == 0, || format!("{stuck} are stuck"));
        let is_empty = stuck > 0 || (budget.used(), budget.waiters()) == (0, 0);
        run.findings.require("the budget ends empty", is_empty, || budget.used().to_string());
    });
}

impl Run<'_> {
    fn next_to_wake(&self) -> Option<(u64, usize)> {
        self.readers.iter().filter_map(|(number, reader)| Some((reader.wakes?, *number))).min()
    }

    fn soon(&mut self) -> Option<u64> {
        Some(self.now + self.rng.u64(1..=SLOW_TICKS))
    }

    fn open(&mut self, is_light: bool) {
        let (account, size) = match is_light {
            true => (u8::MAX, self.rng.usize(1..=SMALL_BYTES)),
            false => {
                let largest = self.largest / pick(self.rng, &[1, 4, 4, 30]);
                (
                    self.rng.u8(..self.heavy_accounts),
                    self.rng.usize(TOTAL / 50..=largest.max(TOTAL / 50)),
                )
            }
        };
        let parts = if is_light { 1 } else { self.rng.usize(1..=6) };
        let mut steps: Vec<_> = (1..=parts).rev().map(|part| size * part / parts).collect();
        // The last ask is smaller where a compressed copy has been dropped.
        if parts > 1 && one_in(self.rng, 4) {
            steps[0] /= 3;
        }
        let rest = pick(self.rng, &[Rest::UpTo(size), Rest::UpTo(size), Rest::Unknown]);
        // An estimate that is too low can lead to a deadlock, and so to an eviction.
        let is_low = self.largest > TOTAL / 2 && one_in(self.rng, 4);
        let rest = if is_low { Rest::UpTo(size / 4) } else { rest };
        let set = u64::from(account) + 1;
        let targets = Targets { set, first: set, troubled: None };
        let holder = self.budget.open(Digest::of([&[account][..]]), targets);
        let wakes = self.soon();
        let reader =
            Reader { account, holder, steps, rest, holds: 0, waits_since: None, wakes, is_light };
        self.opened += 1;
        self.readers.insert(self.opened, reader);
    }

    fn wake(&mut self, number: usize) {
        let reader = &self.readers[&number];
        let gives_up = reader.waits_since.is_some();
        let leaves = reader.holds > 0 && !reader.steps.is_empty() && one_in(self.rng, 30);
        self.findings.reach("a reader gives up waiting", gives_up);
        self.findings.reach("a reader leaves halfway", leaves);
        match reader.steps.last().filter(|_| !gives_up && !leaves) {
            Some(&bytes) => {
                let rest = if reader.steps.len() == 1 { Rest::Nothing } else { reader.rest };
                self.ask(number, Ask { bytes, rest });
            }
            None => {
                let Reader { holder, is_light, .. } = self.readers.remove(&number).unwrap();
                self.budget.close(holder);
                if self.now < LAST_ARRIVAL {
                    self.open(is_light);
                }
            }
        }
    }

    fn ask(&mut self, number: usize, ask: Ask) {
        let Reader { holder, is_light, account, .. } = self.readers[&number];
        let others_wait = self.budget.waiters() > 0;
        let is_given = self.budget.try_ask(holder, ask);
        self.findings.reach("a light client passes those that wait", is_light && others_wait);
        self.findings.require(
            "a light client gets in at once beside heavy ones",
            is_given || !is_light,
            || format!("account {account} asks {ask:?} with {} used", self.budget.used()),
        );
        if is_given {
            return self.give(number);
        }
        self.budget.wait(holder, ask, number);
        let is_impatient = self.has_impatient && one_in(self.rng, 3);
        let reader = self.readers.get_mut(&number).unwrap();
        reader.waits_since = Some(self.granted);
        reader.wakes = is_impatient.then(|| self.now + self.rng.u64(1..40));
    }

    fn give(&mut self, number: usize) {
        let stalls = one_in(self.rng, 40);
        self.findings.reach("a reader stalls", stalls);
        let wakes = if stalls { Some(self.now + 10 * SLOW_TICKS) } else { self.soon() };
        let reader = self.readers.get_mut(&number).unwrap();
        let bytes = reader.steps.pop().unwrap();
        self.granted += bytes.saturating_sub(reader.holds);
        (reader.holds, reader.waits_since, reader.wakes) = (bytes, None, wakes);
    }

    fn hand_out(&mut self) {
        while let Some((number, grant)) = self.budget.poll_grant() {
            self.findings.reach("a reader is served after a wait", grant == Grant::Given);
            self.findings.reach("a reader is evicted", grant == Grant::Evicted);
            if grant == Grant::Given {
                self.give(number);
                continue;
            }
            let largest = self.largest;
            self.findings.require(
                "only a request for most of the budget evicts",
                largest > TOTAL / 2,
                || format!("no request is above {largest}"),
            );
            let wakes = self.soon();
            let reader = self.readers.get_mut(&number).unwrap();
            reader.steps.clear();
            (reader.waits_since, reader.wakes) = (None, wakes);
        }
    }

    fn check(&mut self) {
        let held: usize = self.readers.values().map(|reader| reader.holds).sum();
        let waits = || self.readers.values().filter_map(|reader| reader.waits_since);
        let counted = (self.budget.used(), self.budget.waiters());
        self.findings.require("the total is never exceeded", held <= TOTAL, || held.to_string());
        self.findings.require(
            "the budget counts what readers hold",
            counted == (held, waits().count()),
            || format!("{counted:?} counted, {held} held"),
        );
        let ahead = waits().min().map_or(0, |since| self.granted - since);
        self.findings.require("nobody starves", ahead <= MAX_BUDGETS_AHEAD * TOTAL, || {
            format!("others took {ahead} bytes during one wait")
        });
    }
}
