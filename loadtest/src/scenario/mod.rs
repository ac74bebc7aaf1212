//! A scenario: indices of its own, and the loads that run on them side by side.

mod files;
mod report;
mod targets;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

pub use self::files::BUILT_IN;
pub use self::report::Report;
use self::targets::Targets;
use crate::client::Endpoint;
use crate::cluster::{Cluster, IndexPlan};
use crate::load::{Destination, Load, Run, Tally};
use crate::shipper::Api;
use crate::{Error, process};

const MAX_INDICES: usize = 10_000;
const REDRAW: Duration = Duration::from_millis(250);
/// The length of a progress bar.
const STEPS: u64 = 1000;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    #[serde(skip)]
    pub name: String,
    pub description: String,
    /// Start of the name of everything that a run creates.
    #[serde(skip)]
    pub prefix: String,
    /// Requests go to each in turn.
    pub indices: usize,
    pub shards: u32,
    pub replicas: u32,
    pub data_stream: bool,
    /// Gives the indices a small default pipeline.
    pub pipeline: bool,
    /// Documents that are written and refreshed before the clock starts.
    pub preload: u64,
    #[serde(rename = "load", default)]
    pub loads: Vec<Load>,
    /// Asks the node how many documents it holds afterwards.
    #[serde(skip)]
    pub verify: bool,
}

impl Default for Scenario {
    fn default() -> Self {
        let IndexPlan { prefix, shards } = IndexPlan::default();
        Self {
            name: String::new(),
            description: String::new(),
            prefix,
            indices: 1,
            shards,
            replicas: 0,
            data_stream: false,
            pipeline: false,
            preload: 0,
            loads: vec![Load::default()],
            verify: true,
        }
    }
}

impl From<Load> for Scenario {
    fn from(load: Load) -> Self {
        Self { loads: vec![load], ..Self::default() }
    }
}

/// Where a scenario is run.
pub struct Side {
    pub endpoint: Endpoint,
    /// The process whose CPU time is reported.
    pub pid: Option<u32>,
}

/// The user's hold on a run.
#[derive(Clone)]
pub struct Control {
    /// Ends a run early; its indices are still checked and deleted.
    pub stop: CancellationToken,
    pub progress: ProgressBar,
}

impl Default for Control {
    fn default() -> Self {
        Self { stop: CancellationToken::new(), progress: ProgressBar::hidden() }
    }
}

impl Control {
    fn show(&self, share: f64, message: impl Into<String>) {
        self.progress.set_length(STEPS);
        self.progress.set_position((share * STEPS as f64) as u64);
        self.progress.set_message(message.into());
    }
}

impl Scenario {
    /// Creates the indices, loads them, checks them and deletes them.
    pub async fn run(&self, side: &Side, control: &Control) -> Result<Report, Error> {
        self.check()?;
        let cluster = Cluster(side.endpoint.clone());
        let simulated = cluster.is_simulated().await?;
        let mut targets = Targets::new(&cluster);
        let checked = async {
            targets.create(self, control).await?;
            let preloaded = self.fill(side, &targets, control).await?;
            let report = self.measure(side, &targets.destination, preloaded, control).await?;
            control.show(1.0, "counting");
            let began = Instant::now();
            let stored = if self.verify { Some(targets.count().await?) } else { None };
            Ok(Report {
                simulated,
                stored,
                counting_seconds: began.elapsed().as_secs_f64(),
                ..report
            })
        };
        let report: Result<Report, Error> = checked.await;
        control.show(1.0, "deleting");
        let deleted = targets.delete().await;
        report.and_then(|report| deleted.map(|()| report))
    }

    /// Its name if it has one, and its indices.
    pub fn title(&self) -> String {
        let some = |count: usize, one: &str, many: &str| {
            format!("{count} {}", if count == 1 { one } else { many })
        };
        let indices = match self.data_stream {
            true => some(self.indices, "data stream", "data streams"),
            false => some(self.indices, "index", "indices"),
        };
        let name = if self.name.is_empty() { String::new() } else { format!("{}: ", self.name) };
        let shards = some(self.shards as usize, "shard", "shards");
        format!(
            "{name}{indices} of {shards}, {}",
            some(self.replicas as usize, "replica", "replicas")
        )
    }

    fn check(&self) -> Result<(), Error> {
        let refuse = |why: &str| Err(Error::Setting(why.into()));
        if self.loads.is_empty() {
            return refuse("a scenario needs at least one [[load]]");
        }
        if !(1..=MAX_INDICES).contains(&self.indices) {
            return refuse(&format!("indices must be from 1 to {MAX_INDICES}"));
        }
        if self.data_stream && self.loads.iter().any(|load| load.upsert || load.keys.is_some()) {
            return refuse("a data stream takes neither `upsert` nor `keys`");
        }
        self.loads.iter().try_for_each(Load::check)
    }

    /// Writes `preload` documents, and returns how many the indices then hold.
    async fn fill(&self, side: &Side, targets: &Targets, control: &Control) -> Result<u64, Error> {
        if self.preload == 0 {
            return Ok(0);
        }
        control.show(0.0, "preloading");
        let load = Load {
            writers: 2,
            count: Some(self.preload),
            duration: Duration::from_secs(3600),
            corpus: self.loads[0].corpus.clone(),
            ..Load::default()
        };
        let run = Run::new(&load, 0, &side.endpoint, &targets.destination)?;
        run.clone().go(control.stop.clone()).await;
        match run.figures().errors.first_key_value() {
            Some((error, _)) => Err(Error::Process(format!("preloading failed: {error}"))),
            None => targets.count().await,
        }
    }

    async fn measure(
        &self,
        side: &Side,
        destination: &Destination,
        preloaded: u64,
        control: &Control,
    ) -> Result<Report, Error> {
        control.show(0.0, "preparing requests");
        let prepare = |(number, load)| Run::new(load, number, &side.endpoint, destination);
        let runs: Vec<_> = self.loads.iter().enumerate().map(prepare).collect::<Result<_, _>>()?;

        let cpu_before = side.pid.map(process::cpu_time).transpose()?;
        run_together(&runs, control).await;
        let cpu = side.pid.map(process::cpu_time).transpose()?.zip(cpu_before);

        // Searches and documents do not add up, so a total leaves out searches beside writes.
        let writes: Vec<_> = runs.iter().filter(|run| run.load.api != Api::Search).collect();
        let counted = if writes.is_empty() { runs.iter().collect() } else { writes.clone() };
        let mut total = Tally::default();
        counted.iter().for_each(|run| total.add(&run.tally.lock()));
        let (least, most) = writes.iter().fold((preloaded, preloaded), |(least, most), run| {
            let stored = self.may_have_stored(run);
            (least + stored.start(), most + stored.end())
        });
        Ok(Report {
            scenario: self.title(),
            simulated: false,
            total: total.figures("total".into(), counted[0].load.api),
            loads: runs.iter().map(|run| run.figures()).collect(),
            stored: None,
            counting_seconds: 0.0,
            expected: least..=most,
            cpu_micros_per_document: cpu.map(|(after, before)| {
                after.saturating_sub(before).as_secs_f64() * 1e6 / total.acknowledged as f64
            }),
        })
    }

    /// How many documents a load has left, going by what its writers were told.
    fn may_have_stored(&self, run: &Run) -> RangeInclusive<u64> {
        let tally = run.tally.lock();
        let (keys, sent) = (run.load.keys.unwrap_or(u64::MAX), tally.ended());
        let least = sent.min(keys).saturating_sub(sent - tally.acknowledged);
        let most = keys.saturating_mul(self.indices as u64).min(tally.acknowledged + tally.unknown);
        least.max(tally.acknowledged.min(1))..=most
    }
}

async fn run_together(runs: &[Arc<Run>], control: &Control) {
    let started = Instant::now();
    let mut running: JoinSet<()> =
        runs.iter().map(|run| run.clone().go(control.stop.clone())).collect();
    while !running.is_empty() {
        if let Ok(Some(ended)) = timeout(REDRAW, running.join_next()).await {
            ended.expect("a load does not panic");
        }
        let elapsed = started.elapsed();
        let share = runs.iter().map(|run| run.progress(elapsed)).fold(1.0, f64::min);
        let acknowledged: u64 = runs.iter().map(|run| run.tally.lock().acknowledged).sum();
        control.show(share, format!("{:.0} a second", acknowledged as f64 / elapsed.as_secs_f64()));
    }
}
