//! `run`, `compare` and `scenarios`.

use std::fs::{self, OpenOptions};
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bulkweir_loadtest::compare::{Medians, compare};
use bulkweir_loadtest::html;
use bulkweir_loadtest::load::{Corpus, Load};
use bulkweir_loadtest::scenario::{BUILT_IN, Control, Scenario, Side};
use bulkweir_loadtest::shipper::Api;
use clap::Args;
use humantime::parse_duration;
use indicatif::{ProgressBar, ProgressStyle};
use tokio_util::sync::CancellationToken;

use super::ClientArgs;

/// How long `--count` may take unless `--duration` says.
const TIME_FOR_A_COUNT: Duration = Duration::from_secs(900);
const WARM_UP: Duration = Duration::from_secs(5);

#[derive(Args)]
struct ScenarioArgs {
    /// A built-in scenario or a TOML file; flags replace its values in every load
    #[arg(long, value_name = "NAME|FILE")]
    scenario: Option<String>,
    /// Send the documents of this NDJSON file, which may have action lines
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    /// Length of a run [default: 10s, or 15m with --count]
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// End a run after this many documents
    #[arg(long)]
    count: Option<u64>,
    /// Open loop: send this many documents a second, and count latency from when each was due
    #[arg(long)]
    rate: Option<u64>,
    /// What the writers call [default: bulk]
    #[arg(long, value_enum)]
    api: Option<Api>,
    /// Give every document an id
    #[arg(long)]
    own_ids: bool,
    /// Retry failed items and requests as Logstash does
    #[arg(long)]
    retry: bool,
    /// Replicas of each shard [default: 0]
    #[arg(long)]
    replicas: Option<u32>,
    /// Do not ask the node what it holds
    #[arg(long)]
    no_verify: bool,
    /// Also write a report with plots to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    client: ClientArgs,
}

impl ScenarioArgs {
    fn scenario(&self) -> anyhow::Result<Scenario> {
        let scenario =
            self.scenario.as_deref().map(Scenario::named).transpose()?.unwrap_or_default();
        let corpus = self.corpus.as_deref().map(Corpus::read).transpose()?.map(Arc::new);
        if let Some(corpus) = &corpus {
            eprintln!("corpus: {}", corpus.summary());
        }
        if let Some(path) = &self.html {
            // Better to hear of this before the run than after it.
            let opened = OpenOptions::new().create(true).append(true).open(path);
            opened.with_context(|| format!("cannot write {}", path.display()))?;
        }
        let duration = self.duration.or(self.count.map(|_| TIME_FOR_A_COUNT));
        let apply = |load: Load| Load {
            corpus: corpus.clone(),
            duration: duration.unwrap_or(load.duration),
            count: self.count.or(load.count),
            rate: self.rate.or(load.rate),
            api: self.api.unwrap_or(load.api),
            own_ids: self.own_ids || load.own_ids,
            retry: self.retry || load.retry,
            ..self.client.apply(load)
        };
        let loads: Vec<_> = scenario.loads.into_iter().map(apply).collect();
        for load in &loads {
            let due = load.rate.map(|rate| rate as f64 * load.duration.as_secs_f64());
            let is_too_slow = load.api == Api::Bulk
                && due.is_some_and(|due| due > 0.0 && due < load.batch as f64);
            ensure!(!is_too_slow, "at this rate the run would not fill one bulk: lower --batch");
        }
        Ok(Scenario {
            prefix: self.client.prefix.clone(),
            shards: self.client.shards.unwrap_or(scenario.shards),
            replicas: self.replicas.unwrap_or(scenario.replicas),
            verify: !self.no_verify,
            loads,
            ..scenario
        })
    }

    fn side(&self, url: &str, pid: Option<u32>) -> anyhow::Result<Side> {
        Ok(Side { endpoint: self.client.endpoint(url)?, pid })
    }

    fn save_html(&self, scenario: &Scenario, columns: &[html::Column]) -> anyhow::Result<()> {
        let Some(path) = &self.html else { return Ok(()) };
        fs::write(path, html::page(scenario, columns))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// The bar shows on standard error if that is a terminal, and is cleared when dropped.
fn control(stop: &CancellationToken) -> anyhow::Result<Control> {
    let style = ProgressStyle::with_template("{prefix} [{bar:30}] {percent:>3}%  {msg}")?;
    let progress = ProgressBar::no_length().with_style(style.progress_chars("=> "));
    Ok(Control { stop: stop.clone(), progress })
}

#[derive(Args)]
pub struct RunArgs {
    /// A node or a proxy
    #[arg(long)]
    url: String,
    /// Report this process's CPU time per document
    #[arg(long)]
    pid: Option<u32>,
    #[command(flatten)]
    flags: ScenarioArgs,
}

impl RunArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let Self { url, pid, flags } = &self;
        let (side, scenario) = (flags.side(url, *pid)?, flags.scenario()?);
        let report = scenario.run(&side, &control(stop)?).await?;
        let medians = &Medians::of(vec![report.clone()]);
        let saved = flags.save_html(&scenario, &[html::Column { name: "run", url, medians }]);
        flags.client.conclude(&report, report.problem()).and(saved)
    }
}

#[derive(Args)]
pub struct CompareArgs {
    /// The node, or another proxy to compare with
    #[arg(long, value_name = "URL")]
    direct: String,
    /// The proxy in front of the node
    #[arg(long, value_name = "URL")]
    proxy: String,
    /// Report this process's CPU time per document in the direct runs
    #[arg(long, value_name = "PID")]
    direct_pid: Option<u32>,
    /// Report this process's CPU time per document in the proxied runs
    #[arg(long, value_name = "PID")]
    proxy_pid: Option<u32>,
    /// Runs on each side
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Length of the uncounted first run on each side [default: 5s, or --duration if shorter]
    #[arg(long, value_parser = parse_duration)]
    warm_up: Option<Duration>,
    #[command(flatten)]
    flags: ScenarioArgs,
}

impl CompareArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let Self { flags, rounds, warm_up, .. } = &self;
        let direct = flags.side(&self.direct, self.direct_pid)?;
        let proxy = flags.side(&self.proxy, self.proxy_pid)?;
        let scenario = flags.scenario()?;
        let warm_up = warm_up.unwrap_or(flags.duration.map_or(WARM_UP, |it| it.min(WARM_UP)));
        let comparison =
            compare(&scenario, [&direct, &proxy], *rounds, warm_up, &control(stop)?).await?;
        let columns = [
            html::Column { name: "direct", url: &self.direct, medians: &comparison.direct },
            html::Column { name: "proxied", url: &self.proxy, medians: &comparison.proxied },
        ];
        let saved = flags.save_html(&scenario, &columns);
        flags.client.conclude(&comparison, comparison.problem()).and(saved)
    }
}

#[derive(Args)]
pub struct ScenariosArgs {
    /// Print this one as TOML
    name: Option<String>,
}

impl ScenariosArgs {
    pub fn run(self) -> anyhow::Result<()> {
        if let Some(wanted) = self.name {
            let found = BUILT_IN.iter().find(|(name, _)| *name == wanted);
            print!("{}", found.with_context(|| format!("no scenario `{wanted}` is built in"))?.1);
            return Ok(());
        }
        for (name, _) in BUILT_IN {
            writeln!(stdout(), "{name:<18}{}", Scenario::named(name)?.description)?;
        }
        Ok(())
    }
}
