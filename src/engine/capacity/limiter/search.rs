//! Hill climbing, one parameter at a time, towards the smallest settings with the best goodput.
//!
//! A trial compares a neighbouring value, the probe, with the settled one. A probe that wins becomes
//! the settled value. After one that loses, that kind of trial has a cooldown.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::meter::Reading;
use super::trial::Direction::{Down, Up};
use super::trial::Parameter::{BatchBytes, Slots, Spread};
use super::trial::{Conclusion, Direction, Parameter, PerParameter, Step, Trial};
use crate::stats::AdjustReason;

/// The kinds of trial, in order of precedence. The second half reverses the first.
const KINDS: [(Parameter, Direction); 6] = [
    (Slots, Up),
    (Spread, Up),
    (BatchBytes, Up),
    (Slots, Down),
    (Spread, Down),
    (BatchBytes, Down),
];
const MORE_SLOTS: usize = 0;
const MORE_SPREAD: usize = 1;
/// A trial that failed is not repeated until it has cost at most this share of goodput, and has
/// taken at most this share of the time.
const LOSS_SHARE: f64 = 0.01;
const TIME_SHARE: f64 = 0.2;
const COOLDOWN: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(60);
/// A change in goodput of this much, beyond the noise, means a different load or cluster.
const SURPRISE: f64 = 0.2;
/// A rise in goodput of this much since more slots last failed makes them worth another trial.
const RELIEF: f64 = 0.05;
/// A drop in goodput for up to this long is a dip, as from a refresh, a flush or a GC pause.
const LONGEST_DIP: Duration = Duration::from_secs(1);

/// Goodput under the settled values, apart from dips.
#[derive(Clone, Copy)]
struct Baseline {
    usual: f64,
    latest: f64,
    dip_began: Option<Instant>,
}

impl Baseline {
    fn new(goodput: f64) -> Self {
        Self { usual: goodput, latest: goodput, dip_began: None }
    }
}

#[derive(Clone, Copy)]
struct Probe {
    value: usize,
    baseline: f64,
}

struct Running {
    /// A position in [`KINDS`].
    kind: usize,
    trial: Trial,
    began: Instant,
    probe: Option<Probe>,
}

pub struct Search {
    bounds: PerParameter<RangeInclusive<usize>>,
    settled: PerParameter<usize>,
    running: Option<Running>,
    /// When each kind of trial may next run.
    due: [Instant; KINDS.len()],
    max_step_due: Instant,
    last_run: [Instant; KINDS.len()],
    /// The usual difference between two readings of the same settings.
    noise: f64,
    /// The length of that moving average, in readings. It starts short, to forget the first guess.
    noise_memory: f64,
    baseline: Option<Baseline>,
    /// The goodput at which more slots last did not help.
    plateau: Option<f64>,
    /// After a full queue, slots and spread grow by at most this much at a time.
    growth_cap: usize,
}

impl Search {
    pub fn new(
        now: Instant,
        start: PerParameter<usize>,
        bounds: PerParameter<RangeInclusive<usize>>,
    ) -> Self {
        Self {
            settled: std::array::from_fn(|at| {
                start[at].clamp(*bounds[at].start(), *bounds[at].end())
            }),
            bounds,
            running: None,
            due: [now; KINDS.len()],
            max_step_due: now,
            last_run: [now; KINDS.len()],
            noise: 0.06,
            noise_memory: 2.0,
            baseline: None,
            plateau: None,
            growth_cap: usize::MAX,
        }
    }

    pub fn value(&self, parameter: Parameter) -> usize {
        let running = self.running.as_ref().filter(|it| it.trial.parameter == parameter);
        running.and_then(|it| it.probe).map_or(self.settled[parameter as usize], |it| it.value)
    }

    pub fn values(&self) -> PerParameter<usize> {
        [Slots, Spread, BatchBytes].map(|parameter| self.value(parameter))
    }

    /// How many times longer than the shortest the next reading should be.
    pub fn reading_length(&self) -> u32 {
        self.running.as_ref().map_or(1, |it| it.trial.length())
    }

    /// Forgets the trial under way, whose readings no longer compare.
    pub fn interrupt(&mut self) {
        (self.running, self.baseline) = (None, None);
    }

    /// Ends every cooldown, and the trial under way.
    pub fn reconsider(&mut self, now: Instant) {
        (self.running, self.due) = (None, [now; KINDS.len()]);
    }

    /// Sets the slots for a reason other than goodput.
    pub fn set_slots(&mut self, now: Instant, slots: usize) {
        let bounds = &self.bounds[Slots as usize];
        self.settled[Slots as usize] = slots.clamp(*bounds.start(), *bounds.end());
        self.due[MORE_SLOTS] = now;
        self.interrupt();
    }

    /// Multiplicative decrease, after the cluster's queue was full with `in_flight` of our batches.
    /// If a higher value was being probed, ending that probe is enough.
    pub fn cut(&mut self, now: Instant, in_flight: usize, keep_away: Duration) {
        let settled = self.settled[Slots as usize];
        match self.running.take().filter(|it| it.probe.is_some() && it.trial.direction == Up) {
            Some(to_blame) => self.due[to_blame.kind] = now + *COOLDOWN.start(),
            None => self.set_slots(now, settled.min(in_flight) * 7 / 10),
        }
        let halfway = in_flight.saturating_sub(self.settled[Slots as usize]) / 2;
        (self.growth_cap, self.plateau) = (halfway.max(1), None);
        if halfway == 0 {
            (self.due[MORE_SLOTS], self.due[MORE_SPREAD]) = (now + keep_away, now + keep_away);
        }
    }

    pub fn lift_cut(&mut self, now: Instant) {
        self.growth_cap = usize::MAX;
        self.reconsider(now);
    }

    /// Takes the next reading. Returns the reason if a settled value has changed.
    pub fn take(&mut self, now: Instant, reading: &Reading) -> Option<AdjustReason> {
        let goodput = reading.goodput.max(1.0);
        let Some((running, probe)) =
            self.running.as_mut().and_then(|it| it.probe.take().map(|probe| (it, probe)))
        else {
            if let Some(baseline) = self.take_baseline(now, goodput) {
                self.start_probe(now, reading, baseline);
            }
            return None;
        };
        let Running { kind, began, trial: Trial { step, .. }, .. } = *running;
        let change = probe.value as f64 / self.settled[running.trial.parameter as usize] as f64;
        let conclusion = running.trial.weigh((goodput / probe.baseline).ln(), change, self.noise);
        if kind == MORE_SLOTS && matches!(conclusion, Conclusion::Drop(_)) {
            self.plateau = Some(probe.baseline);
        }
        match conclusion {
            Conclusion::Unclear => {}
            Conclusion::Keep(gain) => {
                self.due[opposite(kind)] = now + cooldown(now - began, 0.0);
                return Some(self.keep(now, kind, probe.value, gain, reading));
            }
            Conclusion::Drop(_) if step == Step::Large => self.begin(now, kind, Step::Small),
            Conclusion::Drop(gain) if step == Step::Max => {
                self.max_step_due = now + cooldown(now - began, gain);
                (self.due[kind], self.running) = (now + cooldown(now - began, 0.0), None);
            }
            Conclusion::Drop(gain)
                if gain > 0.0 && kind == MORE_SLOTS && now >= self.max_step_due =>
            {
                self.begin(now, kind, Step::Max)
            }
            Conclusion::Drop(gain) => {
                (self.due[kind], self.running) = (now + cooldown(now - began, gain), None);
                // If more is much worse, less is likely to be better.
                if KINDS[kind].1 == Up && gain < -SURPRISE {
                    self.due[opposite(kind)] = now;
                }
            }
        }
        None
    }

    /// Updates the baseline and the noise, and returns the goodput that a probe has to beat.
    /// `None` during a dip, when any probe would look like a gain.
    fn take_baseline(&mut self, now: Instant, goodput: f64) -> Option<f64> {
        let Some(last) = self.baseline else {
            self.baseline = Some(Baseline::new(goodput));
            return Some(goodput);
        };
        let change = (goodput / last.usual).ln();
        let dip_began = last.dip_began.unwrap_or(now);
        if change < -SURPRISE && now < dip_began + LONGEST_DIP {
            self.baseline = Some(Baseline { dip_began: Some(dip_began), ..last });
            return None;
        }
        let is_new_level = change < -SURPRISE || change > SURPRISE + 3.0 * self.noise;
        let usual = if is_new_level { goodput } else { last.usual.midpoint(goodput) };
        self.baseline = Some(Baseline { usual, ..Baseline::new(goodput) });
        if change.abs() > SURPRISE + 3.0 * self.noise {
            self.reconsider(now);
        }
        let change = (goodput / last.latest).ln().abs();
        let as_if_shortest = change.min(0.5) * f64::from(self.reading_length()).sqrt();
        // More goodput from the same slots means that the cluster has room again: try more.
        let is_capped = self.growth_cap < usize::MAX;
        if (goodput / *self.plateau.get_or_insert(goodput)).ln() > RELIEF + 2.0 * self.noise {
            (self.due[MORE_SLOTS], self.plateau) = (now, None);
            if is_capped {
                self.growth_cap = self.growth_cap.max(self.settled[Slots as usize] / 2);
                self.begin(now, MORE_SLOTS, Step::Small);
            }
        }
        self.noise +=
            (as_if_shortest.min(4.0 * self.noise + 0.05) - self.noise) / self.noise_memory;
        self.noise_memory = (self.noise_memory + 1.0).min(6.0);
        Some(goodput.max(usual))
    }

    fn keep(
        &mut self,
        now: Instant,
        kind: usize,
        value: usize,
        gain: f64,
        reading: &Reading,
    ) -> AdjustReason {
        let (parameter, direction) = KINDS[kind];
        let before = std::mem::replace(&mut self.settled[parameter as usize], value);
        // Where goodput follows the setting closely, the best one is still far away.
        let is_far = gain > (value as f64 / before as f64).ln().abs() / 2.0;
        self.begin(now, kind, if is_far { Step::Large } else { Step::Small });
        (self.baseline, self.plateau) = (None, None);
        if direction == Up && parameter != BatchBytes {
            self.growth_cap =
                if self.growth_cap > value { usize::MAX } else { self.growth_cap * 2 };
        }
        if is_far {
            self.start_probe(now, reading, reading.goodput.max(1.0));
        }
        if direction == Up || is_far {
            AdjustReason::GoodputRose
        } else {
            AdjustReason::GoodputFlat
        }
    }

    fn begin(&mut self, now: Instant, kind: usize, step: Step) {
        let (parameter, direction) = KINDS[kind];
        let trial = Trial::new(parameter, direction, step);
        self.running = Some(Running { kind, trial, began: now, probe: None });
    }

    /// Goes on with the trial under way, or else begins one that is due and could matter. They take
    /// turns, or on a noisy cluster only growth would ever be tried.
    fn start_probe(&mut self, now: Instant, reading: &Reading, baseline: f64) {
        let mut kinds: [usize; KINDS.len()] = std::array::from_fn(|kind| kind);
        kinds.sort_by_key(|kind| self.last_run[*kind]);
        let mut kinds = kinds.into_iter();
        loop {
            let value = self.running.as_ref().and_then(|it| self.neighbour(&it.trial, reading));
            if let Some((running, value)) = self.running.as_mut().zip(value) {
                running.probe = Some(Probe { value, baseline });
                self.last_run[running.kind] = now;
                return;
            }
            self.running = None;
            let Some(kind) = kinds.find(|kind| self.due[*kind] <= now) else { return };
            self.begin(now, kind, Step::Small);
        }
    }

    /// The value for `trial` to probe. `None` where a change could make no difference.
    fn neighbour(&self, trial: &Trial, reading: &Reading) -> Option<usize> {
        let at = trial.parameter as usize;
        let (settled, bounds, usage) = (self.settled[at], &self.bounds[at], reading.usage[at]);
        let higher = ((settled as f64 * trial.factor()) as usize).max(settled + 1);
        let value = match (trial.direction, trial.parameter) {
            // A limit that nothing reaches says nothing about a higher one.
            (Up, _) | (_, BatchBytes) if !usage.was_limited => return None,
            // While work waits, more slots use idle threads at no cost in shards touched.
            (Up, Spread) if reading.usage[Slots as usize].was_limited => {
                return None;
            }
            (Down, _) if usage.peak == 0 => return None,
            (Down, _) => (settled.min(usage.peak) as f64 / trial.factor()) as usize,
            (Up, BatchBytes) => higher,
            (Up, _) => higher.min(settled.saturating_add(self.growth_cap)),
        };
        Some(value.clamp(*bounds.start(), *bounds.end())).filter(|value| *value != settled)
    }
}

fn opposite(kind: usize) -> usize {
    (kind + KINDS.len() / 2) % KINDS.len()
}

/// The wait before repeating a trial that `took` this long and showed this `gain`.
fn cooldown(took: Duration, gain: f64) -> Duration {
    let loss = 1.0 - gain.min(0.0).exp();
    took.mul_f64((loss / LOSS_SHARE).max(1.0 / TIME_SHARE))
        .clamp(*COOLDOWN.start(), *COOLDOWN.end())
}
