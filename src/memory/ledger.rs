//! Who holds how much of the budget, and the rules that say whether a request may take more.
//!
//! Shares are dynamic thresholds: a group of requests gets more while it holds no more than a
//! multiple of what is free. So it stops short of the whole budget, however many groups there are.
//!
//! Bodies that are being read follow the banker's algorithm: one may grow only if all of it would
//! fit beside what the others hold. So the one that grew last can always finish.

use foldhash::HashMap;

use crate::bulk::Digest;

/// This part of the budget is kept for clients that hold little.
const RESERVE_DIVISOR: usize = 16;
/// A client holds little while it has at most this part.
const LIGHT_DIVISOR: usize = 64;
/// For this many ticks, it is too early to say whether an admitted request has stalled.
const RECENT_TICKS: usize = 4;
/// After this many ticks in which no request has ended, the cluster is hardly just slow.
const STUCK_TICKS: u64 = 20;
/// How many sets of targets are known to have been served. A collision forgets one.
const SERVED_SLOTS: usize = 4096;

/// A request to raise a reservation to `bytes` in all.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    pub bytes: usize,
    pub rest: Rest,
}

/// What a request will ask for later.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Rest {
    /// It is complete, and the grant admits it.
    Nothing,
    /// About this much in all.
    UpTo(usize),
    Unknown,
}

/// A request's targets. Until its body has been read, the first stands for all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Targets {
    /// The same for requests that name the same targets. For one target, its key.
    pub set: u64,
    pub first: u64,
    /// One of them that is in trouble.
    pub troubled: Option<u64>,
}

/// Why an ask cannot be granted now.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Obstacle {
    /// Requests like this one hold their share.
    Share,
    /// It has to wait its turn, behind a burst or a request that is being starved.
    Turn,
    Room,
}

/// One request's entry in the ledger.
#[derive(Clone, Copy, Default)]
pub struct Holding {
    pub client: Digest,
    pub targets: Targets,
    pub bytes: usize,
    /// The tick at which it was admitted. `None` while it is being read.
    pub admitted: Option<u64>,
    /// What a body that is arriving fast is about to hold.
    pub promised: usize,
    /// What it may take from the reserve.
    pub overdraft: usize,
}

/// The bytes of a group of requests.
#[derive(Clone, Copy, Default, PartialEq)]
struct Balance {
    reading: usize,
    promised: usize,
    admitted: usize,
}

#[derive(Clone, Copy, Default)]
struct SetBalance {
    bytes: Balance,
    /// The tick at which an admitted request last ended, or else at which this entry was made.
    released: u64,
}

pub struct Ledger {
    total: usize,
    tick: u64,
    all: Balance,
    sets: HashMap<u64, SetBalance>,
    clients: HashMap<Digest, usize>,
    /// Admitted bytes that name a troubled target, in all and by that target.
    troubled: usize,
    by_troubled: HashMap<u64, usize>,
    /// The other admitted bytes of the latest ticks, by tick modulo the length.
    recent: [usize; RECENT_TICKS],
    /// The tick at which a request last ended that was troubled or not recent.
    released_old: u64,
    /// What light requests may take from the reserve, and what they have taken.
    overdraft: usize,
    overdrawn: usize,
    served: Box<[u64]>,
}

impl Ledger {
    pub fn new(total: usize) -> Self {
        Self {
            total,
            tick: 0,
            all: Balance::default(),
            sets: HashMap::default(),
            clients: HashMap::default(),
            troubled: 0,
            by_troubled: HashMap::default(),
            recent: [0; RECENT_TICKS],
            released_old: 0,
            overdraft: 0,
            overdrawn: 0,
            served: vec![0; SERVED_SLOTS].into(),
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn max_request(&self) -> usize {
        self.total - self.reserve()
    }

    pub fn used(&self) -> usize {
        self.all.reading + self.all.admitted
    }

    pub fn reading(&self) -> usize {
        self.all.reading
    }

    pub fn troubled(&self) -> usize {
        self.troubled
    }

    pub fn held_by(&self, client: Digest) -> usize {
        self.clients.get(&client).copied().unwrap_or(0)
    }

    pub fn tick(&self) -> u64 {
        self.tick
    }

    pub fn advance(&mut self) {
        self.tick += 1;
        self.recent[self.tick as usize % RECENT_TICKS] = 0;
    }

    /// Whether these targets hold nearly all that they could with the budget to themselves, and
    /// many times this request.
    pub fn is_dominant(&self, targets: Targets, ask: Ask) -> bool {
        let most = (self.total / 5 * 2).max(8 * self.expected(ask));
        self.sets.get(&targets.set).is_some_and(|set| set.bytes.admitted > most)
    }

    /// Whether most of the budget has long been held by requests of which none has ended lately.
    pub fn is_stalled(&self) -> bool {
        let old = self.all.admitted - self.recent.iter().sum::<usize>();
        old > self.total / 2 && !self.is_recent(self.released_old)
    }

    /// Whether these targets wait for requests of which none has ended lately.
    pub fn is_stuck(&self, targets: Targets) -> bool {
        self.is_stuck_for(targets, RECENT_TICKS as u64)
    }

    /// Whether that has lasted so long that the cluster is hardly just slow.
    pub fn is_long_stuck(&self, targets: Targets) -> bool {
        self.is_stuck_for(targets, STUCK_TICKS)
    }

    pub fn is_long_stalled(&self) -> bool {
        self.is_stalled() && self.tick - self.released_old >= STUCK_TICKS
    }

    fn is_stuck_for(&self, targets: Targets, ticks: u64) -> bool {
        let is_long_ago = |tick| self.tick - tick >= ticks;
        (self.is_stalled() && is_long_ago(self.released_old))
            || self.sets.get(&targets.set).is_some_and(|set| is_long_ago(set.released))
    }

    /// The size that a request is known to reach.
    pub fn expected(&self, ask: Ask) -> usize {
        match ask.rest {
            Rest::UpTo(expected) => expected.min(self.max_request()).max(ask.bytes),
            Rest::Nothing | Rest::Unknown => ask.bytes,
        }
    }

    /// The size that it must be able to reach. Half of the budget, if nothing says.
    fn claim(&self, ask: Ask) -> usize {
        self.expected(ask).max(if ask.rest == Rest::Unknown { self.total / 2 } else { 0 })
    }

    /// Capped, so that a few large announcements do not keep everyone else from starting.
    pub fn promise(&self, ask: Ask) -> usize {
        match ask.rest {
            Rest::Nothing => 0,
            Rest::UpTo(expected) => expected.min(self.reserve()).max(ask.bytes),
            Rest::Unknown => ask.bytes,
        }
    }

    pub fn obstacle(&self, holding: &Holding, ask: Ask) -> Option<Obstacle> {
        let set = self.sets.get(&holding.targets.set).map(|it| it.bytes).unwrap_or_default();
        // Promises only keep bodies from starting. Stopping one halfway would save nothing.
        let is_starting = holding.bytes == 0 && ask.rest != Rest::Nothing;
        let promised = |balance: Balance| if is_starting { balance.promised } else { 0 };
        let free = self.total.saturating_sub(self.all.admitted);
        let is_over = set.admitted + 2 * promised(set) > free
            || match holding.targets.troubled {
                // Its own target counts twice, so one that holds less still gets in.
                Some(target) => {
                    self.troubled + self.by_troubled.get(&target).unwrap_or(&0) > 2 * free
                }
                // Targets that nothing is known of may all be stalled. One request each finds out.
                None if self.all.admitted > 2 * free && !self.was_served(holding.targets) => {
                    set.admitted > 0
                        || self.all.admitted + self.held_by(holding.client) / 4 > 4 * free
                }
                None => false,
            };
        if is_over {
            return Some(Obstacle::Share);
        }
        // A burst leaves room for whoever comes once its stalled targets are known.
        let burst = self.recent.iter().sum::<usize>() + promised(self.all);
        if 2 * burst > 3 * free.saturating_sub(promised(self.all)) {
            return Some(Obstacle::Turn);
        }
        let others = self.all.reading - holding.bytes;
        let is_complete = ask.rest == Rest::Nothing;
        if !is_complete && !self.leaves_margin(holding, ask, others) {
            let is_crowded = set.admitted > 0 && set.admitted + set.reading > self.total / 10 * 7;
            return Some(if is_crowded { Obstacle::Share } else { Obstacle::Room });
        }
        let may_grow = (is_complete || self.can_finish(ask, others)) && self.fits(holding, ask);
        (!may_grow).then_some(Obstacle::Room)
    }

    /// Whether the whole request would fit beside `others` bytes of half-read ones.
    pub fn can_finish(&self, ask: Ask, others: usize) -> bool {
        others + self.claim(ask) <= self.max_request()
    }

    /// Whether it would also fit beside the admitted ones, which may have stalled, with a margin.
    /// That covers a low estimate, and leaves room for smaller bodies and other targets.
    pub fn leaves_margin(&self, holding: &Holding, ask: Ask, others: usize) -> bool {
        let set = self.sets.get(&holding.targets.set).map_or(0, |it| it.bytes.reading);
        let claim = self.claim(ask);
        let for_others = (set - holding.bytes).min((self.total / 8 * 3).saturating_sub(claim));
        let margin = claim / 4 + for_others;
        self.spare(ask).is_some_and(|spare| others + margin.min(spare / 2) <= spare)
    }

    /// What the request would leave beside the admitted ones, if it fits there.
    pub fn spare(&self, ask: Ask) -> Option<usize> {
        self.max_request().checked_sub(self.all.admitted + self.expected(ask))
    }

    pub fn fits(&self, holding: &Holding, ask: Ask) -> bool {
        ask.bytes <= holding.bytes
            || self.used() - holding.bytes + ask.bytes <= self.max_request() + self.overdrawn
    }

    /// What a client that holds little takes from the reserve to pass `obstacle`, if it may. Part
    /// is only for complete requests that lack room, or a stalled target's clients would use it up.
    pub fn overdraft(&self, holding: &Holding, ask: Ask, obstacle: Obstacle) -> Option<usize> {
        let size = self.expected(ask);
        let quarters = match (ask.rest, obstacle) {
            (Rest::Nothing, Obstacle::Room) => 4,
            (Rest::Nothing, _) => 3,
            _ => 2,
        };
        let limit = self.overdraft.max(self.reserve() / 4 * quarters);
        let may = self.overdraft - holding.overdraft + size <= limit
            && self.used() - holding.bytes + ask.bytes <= self.total
            && self.held_by(holding.client) - holding.bytes + size <= self.total / LIGHT_DIVISOR;
        may.then_some(size)
    }

    pub fn replace(&mut self, holding: &mut Holding, new: Holding) {
        // Added first, so that a set's entry outlives the change.
        self.post(&new, |sum, bytes| *sum += bytes);
        self.post(holding, |sum, bytes| *sum -= bytes);
        *holding = new;
    }

    /// Takes out a request that has ended, and notes whether its targets served it promptly.
    pub fn remove(&mut self, holding: &Holding) {
        self.post(holding, |sum, bytes| *sum -= bytes);
        let Some(admitted) = holding.admitted else { return };
        let Targets { set, first, troubled } = holding.targets;
        if troubled.is_none() && self.is_recent(admitted) {
            self.served[slot(first)] = first;
            self.served[slot(set)] = set;
        } else {
            self.released_old = self.tick;
        }
        // Only `is_stuck` reads it, which is false anyway until the first tick.
        if self.tick > 0
            && let Some(set) = self.sets.get_mut(&set)
        {
            set.released = self.tick;
        }
    }

    fn post(&mut self, holding: &Holding, apply: impl Fn(&mut usize, usize)) {
        let Holding { client, targets, bytes, admitted, promised, overdraft } = *holding;
        if bytes == 0 {
            return;
        }
        let new_set = SetBalance { released: self.tick, ..SetBalance::default() };
        let set = &mut self.sets.entry(targets.set).or_insert(new_set).bytes;
        for balance in [&mut self.all, &mut *set] {
            apply(&mut balance.promised, promised);
            match admitted {
                Some(_) => apply(&mut balance.admitted, bytes),
                None => apply(&mut balance.reading, bytes),
            }
        }
        if *set == Balance::default() {
            self.sets.remove(&targets.set);
        }
        post_to(&mut self.clients, client, |sum| apply(sum, bytes));
        if overdraft > 0 {
            apply(&mut self.overdraft, overdraft);
            apply(&mut self.overdrawn, bytes);
        }
        match (admitted, targets.troubled) {
            (Some(_), Some(target)) => {
                apply(&mut self.troubled, bytes);
                post_to(&mut self.by_troubled, target, |sum| apply(sum, bytes));
            }
            (Some(tick), None) if self.is_recent(tick) => {
                apply(&mut self.recent[tick as usize % RECENT_TICKS], bytes);
            }
            _ => {}
        }
    }

    fn reserve(&self) -> usize {
        self.total / RESERVE_DIVISOR
    }

    fn is_recent(&self, tick: u64) -> bool {
        self.tick - tick < RECENT_TICKS as u64
    }

    fn was_served(&self, targets: Targets) -> bool {
        self.served[slot(targets.set)] == targets.set
    }
}

fn slot(set: u64) -> usize {
    set as usize % SERVED_SLOTS
}

/// Changes a sum, and drops it once it is 0.
pub fn post_to<K: Copy + Eq + std::hash::Hash>(
    sums: &mut HashMap<K, usize>,
    key: K,
    apply: impl FnOnce(&mut usize),
) {
    let sum = sums.entry(key).or_default();
    apply(sum);
    if *sum == 0 {
        sums.remove(&key);
    }
}
