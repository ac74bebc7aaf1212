//! Runs a test over many seeds. `TEST_SEED=N` replays one, and `TEST_SEEDS=N` sets how many run.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

/// Past this many panics, more would only bury the first.
const MAX_PANICS: u64 = 5;

/// What the runs of one test have found.
#[derive(Default)]
pub struct Findings {
    seed: u64,
    reached: BTreeMap<&'static str, u64>,
    broken: BTreeMap<&'static str, Breach>,
}

/// How often a rule was broken, and how under the lowest seed that did so.
struct Breach {
    count: u64,
    seed: u64,
    detail: String,
}

impl Findings {
    /// Counts a branch. Naming it is enough to fail the test if no seed ever takes it.
    pub fn reach(&mut self, branch: &'static str, is_taken: bool) {
        *self.reached.entry(branch).or_default() += u64::from(is_taken);
    }

    pub fn require(&mut self, rule: &'static str, holds: bool, detail: impl FnOnce() -> String) {
        if !holds {
            let first = || Breach { count: 0, seed: self.seed, detail: detail() };
            self.broken.entry(rule).or_insert_with(first).count += 1;
        }
    }

    fn absorb(&mut self, other: Self) {
        for (branch, count) in other.reached {
            *self.reached.entry(branch).or_default() += count;
        }
        for (rule, breach) in other.broken {
            let known = self.broken.remove(rule);
            let count = breach.count + known.as_ref().map_or(0, |known| known.count);
            let first = known.filter(|known| known.seed < breach.seed).unwrap_or(breach);
            self.broken.insert(rule, Breach { count, ..first });
        }
    }
}

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

pub fn explore(default_count: u64, run: impl Fn(&mut fastrand::Rng, &mut Findings) + Sync) {
    let seeds = match variable("TEST_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..variable("TEST_SEEDS").unwrap_or(default_count),
    };
    let (next, panics) = (AtomicU64::new(seeds.start), AtomicU64::new(0));
    let all = Mutex::new(Findings::default());
    let work = || {
        let mut findings = Findings::default();
        while panics.load(Ordering::Relaxed) < MAX_PANICS {
            findings.seed = next.fetch_add(1, Ordering::Relaxed);
            if !seeds.contains(&findings.seed) {
                break;
            }
            let mut rng = fastrand::Rng::with_seed(findings.seed);
            let ended = catch_unwind(AssertUnwindSafe(|| run(&mut rng, &mut findings)));
            panics.fetch_add(u64::from(ended.is_err()), Ordering::Relaxed);
            findings.require("nothing panics", ended.is_ok(), || "see the output above".into());
        }
        all.lock().unwrap().absorb(findings);
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });

    let Findings { reached, broken, .. } = all.into_inner().unwrap();
    let mut report = String::new();
    for (rule, Breach { count, seed, detail }) in broken {
        writeln!(report, "BROKEN {count} times, first with TEST_SEED={seed}: {rule}\n  {detail}")
            .unwrap();
    }
    for (branch, count) in reached {
        println!("{count:>9}  {branch}");
        if count == 0 && seeds.end - seeds.start >= default_count {
            writeln!(report, "NEVER REACHED: {branch}").unwrap();
        }
    }
    assert!(report.is_empty(), "\n{report}");
}

/// One of `choices`, each as likely as the next.
pub fn pick<T: Copy>(rng: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut fastrand::Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}
