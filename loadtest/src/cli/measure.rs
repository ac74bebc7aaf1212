//! `run` and `compare`.

use std::time::Duration;

use bulkweir_loadtest::compare::{Side, compare};
use bulkweir_loadtest::load::Load;
use bulkweir_loadtest::shipper::Api;
use clap::Args;
use humantime::parse_duration;
use tokio_util::sync::CancellationToken;

use super::ClientArgs;

#[derive(Args)]
struct LoadArgs {
    /// Length of a run [default: 10s, or 15m with --count]
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,
    /// End a run after this many documents
    #[arg(long)]
    count: Option<u64>,
    /// What the writers call; `document` ignores --batch
    #[arg(long, value_enum, default_value_t)]
    api: Api,
    /// Give every document an id
    #[arg(long)]
    own_ids: bool,
    /// Retry failed items and requests as Logstash does
    #[arg(long)]
    retry: bool,
    /// Do not ask the node what it holds
    #[arg(long)]
    no_verify: bool,
    #[command(flatten)]
    client: ClientArgs,
}

impl LoadArgs {
    fn load(&self, stop: &CancellationToken) -> Load {
        let mut behaviour = self.client.retrying();
        behaviour.retry.take_if(|_| !self.retry);
        Load {
            writers: self.client.writers,
            api: self.api,
            batch: if self.api == Api::Document { 1 } else { self.client.batch },
            duration: self.duration.unwrap_or(Duration::from_secs(if self.count.is_some() {
                900
            } else {
                10
            })),
            count: self.count,
            own_ids: self.own_ids,
            behaviour,
            index: self.client.index(),
            verify: !self.no_verify,
            stop: stop.clone(),
        }
    }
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
    load: LoadArgs,
}

impl RunArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let client = &self.load.client;
        let report = self.load.load(stop).run(&client.endpoint(&self.url)?, self.pid).await?;
        client.conclude(&report, report.problem())
    }
}

#[derive(Args)]
pub struct CompareArgs {
    /// The node, or another proxy to compare with
    #[arg(long, value_name = "URL")]
    direct: String,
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
    /// Length of the uncounted first run on each side
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    warm_up: Duration,
    #[command(flatten)]
    load: LoadArgs,
}

impl CompareArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let client = &self.load.client;
        let direct = Side { endpoint: client.endpoint(&self.direct)?, pid: self.direct_pid };
        let proxy = Side { endpoint: client.endpoint(&self.proxy)?, pid: self.proxy_pid };
        let comparison =
            compare(&self.load.load(stop), &direct, &proxy, self.rounds, self.warm_up).await?;
        client.conclude(&comparison, comparison.problem())
    }
}
