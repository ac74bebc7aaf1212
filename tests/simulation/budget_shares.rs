//! What stalled targets and slow uploads leave of the memory budget.

use std::collections::BTreeMap;

use bulkweir::bulk::Digest;
use bulkweir::memory::{Ask, Budget, Grant, HolderId, Rest, Shortage, Targets};

use crate::seeds::{self, pick};

const TOTAL: usize = 1 << 26;
/// Too large for the reserve.
const BULK: usize = TOTAL / 40;
const GREEN: u64 = 1;
const OTHER_GREEN: u64 = 2;
/// This target and all above it are stalled.
const RED: u64 = 100;

struct Request {
    targets: Vec<u64>,
    /// The next one last.
    asks: Vec<Ask>,
    is_waiting: bool,
}

/// Clients that send as fast as they may, and a cluster that answers only when a test says so.
struct World {
    budget: Budget<HolderId>,
    requests: BTreeMap<HolderId, Request>,
    troubled: Vec<u64>,
    evicted: Vec<Vec<u64>>,
}

fn key(target: u64) -> u64 {
    target.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(23)
}

impl World {
    fn new() -> Self {
        let budget = Budget::new(TOTAL);
        Self { budget, requests: BTreeMap::new(), troubled: Vec::new(), evicted: Vec::new() }
    }

    fn known(&self, request: &Request) -> Targets {
        let is_read = request.asks.len() <= usize::from(request.is_waiting);
        let targets = if is_read { &request.targets[..] } else { &request.targets[..1] };
        Targets {
            set: targets.iter().map(|it| key(*it)).fold(0, u64::wrapping_add),
            first: key(targets[0]),
            troubled: targets.iter().find(|it| self.troubled.contains(it)).map(|it| key(*it)),
        }
    }

    /// Takes effect with the next [`Self::run`], so that a burst is read side by side.
    fn arrive(&mut self, client: u64, targets: &[u64], bytes: usize) -> HolderId {
        let part = |n| Ask { bytes: bytes / 4 * n, rest: Rest::UpTo(bytes) };
        let asks = vec![Ask { bytes, rest: Rest::Nothing }, part(3), part(2), part(1)];
        let request = Request { targets: targets.into(), asks, is_waiting: false };
        let id = self.budget.open(Digest::of([&client.to_le_bytes()[..]]), self.known(&request));
        self.requests.insert(id, request);
        id
    }

    fn send(&mut self, client: u64, targets: &[u64], bytes: usize) -> HolderId {
        let id = self.arrive(client, targets, bytes);
        self.run();
        id
    }

    fn run(&mut self) {
        loop {
            while let Some((id, grant)) = self.budget.poll_grant() {
                let request = self.requests.get_mut(&id).unwrap();
                request.is_waiting = false;
                request.asks.pop();
                if grant == Grant::Evicted {
                    self.evicted.extend(self.requests.remove(&id).map(|it| it.targets));
                    self.budget.close(id);
                }
            }
            assert!(self.budget.used() <= TOTAL);
            let active =
                self.requests.iter().filter(|(_, it)| !it.is_waiting && !it.asks.is_empty());
            let Some((&id, _)) = active.max_by_key(|(_, it)| it.asks.len()) else { return };
            let ask = self.requests.get_mut(&id).unwrap().asks.pop().unwrap();
            if ask.rest == Rest::Nothing {
                self.budget.set_targets(id, self.known(&self.requests[&id]));
            }
            if !self.budget.try_ask(id, ask) {
                self.budget.wait(id, ask, id);
                let request = self.requests.get_mut(&id).unwrap();
                request.is_waiting = true;
                request.asks.push(ask);
            }
        }
    }

    fn is_admitted(&self, id: HolderId) -> bool {
        self.requests.get(&id).is_some_and(|it| it.asks.is_empty())
    }

    fn answer(&mut self, id: HolderId) {
        self.requests.remove(&id);
        self.budget.close(id);
        self.run();
    }

    fn tick(&mut self) {
        if self.budget.waiters() > 0 {
            self.budget.handle_tick();
            self.run();
        }
    }

    /// As the engine does, it knows only of targets that it has been given a request for.
    fn report_trouble(&mut self) {
        let admitted = self.requests.values().filter(|it| it.asks.is_empty());
        self.troubled =
            admitted.flat_map(|it| it.targets.clone()).filter(|it| *it >= RED).collect();
        for (id, request) in &self.requests {
            self.budget.set_troubled(*id, self.known(request));
        }
        self.run();
    }
}

#[test]
fn stalled_targets_leave_room_for_requests_that_do_not_name_them() {
    seeds::explore(300, |rng, findings| {
        let mut world = World::new();
        let (stalled, clients) = (pick(rng, &[1, 2, 5, 1000]), pick(rng, &[1, 3, 1000]));
        let (is_burst, is_told, is_mixed) = (rng.bool(), rng.bool(), rng.bool());
        let size = pick(rng, &[BULK / 4, BULK, 2 * BULK]);
        // Among a thousand stalled targets, only having been served tells a healthy one apart.
        let (client, target) = (pick(rng, &[0, u64::MAX]), pick(rng, &[GREEN, OTHER_GREEN]));
        let is_new = stalled == 1 && rng.bool();
        if !is_new {
            let first = world.send(client, &[target], BULK);
            world.answer(first);
        }
        let step = |world: &mut World| {
            world.run();
            if is_told {
                world.report_trouble();
            }
            world.tick();
        };
        for n in 0..2 * TOTAL / size {
            let targets = [GREEN, RED + rng.u64(..stalled)];
            world.arrive(rng.u64(..clients), &targets[usize::from(!is_mixed)..], size);
            if !is_burst {
                world.run();
                if n % 8 == 0 {
                    step(&mut world);
                }
            }
        }
        let case = format!(
            "{stalled} stalled, {clients} clients, size {size}, burst {is_burst}, told {is_told}, \
             mixed {is_mixed}; client {client} to {target}, new {is_new}"
        );
        world.run();
        for _ in 0..4 {
            let neighbour = world.send(client, &[target], BULK);
            let ticks = (0..100).find(|_| {
                world.is_admitted(neighbour) || {
                    step(&mut world);
                    false
                }
            });
            // Bulks that were read before their stalled target showed could be for a cluster that is
            // only slow. Unless the budget is told otherwise, they keep their memory for 5 s. It is
            // never told of a target that has had no request admitted, as most of a thousand have not.
            let most = if (is_mixed && !is_told) || stalled == 1000 { 24 } else { 8 };
            let is_prompt = ticks.is_some_and(|ticks| ticks <= most);
            findings.require("a neighbour gets in", is_prompt, || format!("{ticks:?}: {case}"));
            world.answer(neighbour);
            (0..4).for_each(|_| step(&mut world));
        }
        findings.reach("a stuck request is evicted", !world.evicted.is_empty());
        let only_stuck = world.evicted.iter().all(|targets| targets.iter().any(|it| *it >= RED));
        findings.require("only stuck requests are evicted", only_stuck, || case.clone());
        let waits_unread = is_mixed || stalled > 2 || world.evicted.is_empty();
        findings.require("a stalled first target waits unread", waits_unread, || case.clone());
    });
}

#[test]
fn one_troubled_target_leaves_room_for_another_and_all_for_the_rest() {
    let mut world = World::new();
    world.troubled = (RED..RED + 50).collect();
    for target in RED..RED + 50 {
        let sent: Vec<_> = (0..30).map(|_| world.send(0, &[target], BULK)).collect();
        assert!(target > RED + 2 || world.is_admitted(sent[0]), "{target}");
    }
    assert!(world.budget.used() <= TOTAL / 3 * 2 + BULK, "{}", world.budget.used());
    assert_eq!(world.budget.shortage(), Shortage::Troubled);
}

#[test]
fn a_shortage_is_general_only_if_others_wait_than_those_over_their_share() {
    let mut world = World::new();
    assert_eq!(world.budget.shortage(), Shortage::None);
    (0..30).for_each(|_| _ = world.send(0, &[RED], BULK));
    assert_eq!(world.budget.shortage(), Shortage::Troubled);
    let large = world.send(1, &[GREEN], TOTAL / 2);
    assert_eq!(world.budget.shortage(), Shortage::General);
    world.answer(large);
    assert_eq!(world.budget.shortage(), Shortage::Troubled);
}

#[test]
fn a_request_that_cannot_fit_beside_a_stalled_target_stops_others_only_briefly() {
    let mut world = World::new();
    (0..30).for_each(|_| _ = world.send(0, &[RED], BULK));
    let large = world.send(1, &[OTHER_GREEN], TOTAL / 2);
    let mut ticks = 0;
    for _ in 0..8 * TOTAL / BULK {
        let neighbour = world.send(2, &[GREEN], BULK);
        while !world.is_admitted(neighbour) {
            world.tick();
            ticks += 1;
            assert!(ticks <= 2);
        }
        world.answer(neighbour);
    }
    assert!(ticks > 0 && !world.is_admitted(large));
}

#[test]
fn slow_uploads_count_only_for_what_they_have_sent() {
    let mut world = World::new();
    let targets = Targets { set: key(GREEN), first: key(GREEN), troubled: None };
    for client in 0..400_u32 {
        let id = world.budget.open(Digest::of([&client.to_le_bytes()[..]]), targets);
        let ask = Ask { bytes: TOTAL / 800, rest: Rest::UpTo(BULK) };
        assert!(world.budget.try_ask(id, ask), "upload {client}");
        world.budget.note_slow(id);
    }
    for target in [GREEN, OTHER_GREEN] {
        let neighbour = world.send(400, &[target], 4 * BULK);
        assert!(world.is_admitted(neighbour));
        world.answer(neighbour);
    }
}
