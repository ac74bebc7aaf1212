use std::fmt;
use std::time::Duration;

use anyhow::ensure;
use bulkweir_loadtest::chaos::{Chaos, Findings, Workload};
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::cluster::Cluster;
use bulkweir_loadtest::inject::{Injected, Injector};
use bulkweir_loadtest::load::Load;
use bulkweir_loadtest::node::{Node, Settings};
use bulkweir_loadtest::process::Proxy;
use clap::Args;
use humantime::parse_duration;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{ClientArgs, FaultArgs};

#[derive(Args)]
pub struct ChaosArgs {
    /// The node behind the injector [default: a simulated one]
    #[arg(long, value_name = "URL")]
    node: Option<String>,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "documents,sequences,counters")]
    workload: Vec<Workload>,
    /// Actions per run
    #[arg(long, default_value_t = 50_000)]
    count: u64,
    /// Stop writing after this long, finished or not
    #[arg(long, default_value = "15m", value_parser = parse_duration)]
    time_limit: Duration,
    /// Leave out the direct runs
    #[arg(long, requires = "command")]
    no_direct: bool,
    /// One more argument for the proxy's `serve`; repeatable
    #[arg(long, allow_hyphen_values = true, value_name = "ARG")]
    serve_arg: Vec<String>,
    /// Runs the proxy once `serve` and its flags are appended; without it, only direct runs
    #[arg(last = true, value_name = "PROXY COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    faults: FaultArgs,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Route {
    Direct,
    Proxied,
}

#[derive(Serialize)]
struct Row {
    workload: Workload,
    route: Route,
    #[serde(flatten)]
    findings: Findings,
    injected: Injected,
}

#[derive(Serialize)]
struct Table {
    simulated: bool,
    runs: Vec<Row>,
}

impl ChaosArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let own_node;
        let node = match &self.node {
            Some(url) => self.client.endpoint(url)?,
            None => {
                own_node = Node::start(Settings::default())?;
                self.client.endpoint(&own_node.url())?
            }
        };
        let mut table =
            Table { simulated: Cluster(node.clone()).is_simulated().await?, runs: Vec::new() };
        let routes = [
            (!self.no_direct).then_some(Route::Direct),
            (!self.command.is_empty()).then_some(Route::Proxied),
        ];
        for &workload in &self.workload {
            for route in routes.into_iter().flatten() {
                table.runs.push(self.run_one(workload, route, &node, stop).await?);
                ensure!(!stop.is_cancelled(), "interrupted");
            }
        }
        // Damage on the direct route is the point of comparison, not a failure.
        let problem = table.runs.iter().filter(|row| row.route == Route::Proxied).find_map(
            |Row { findings, .. }| {
                if !findings.is_clean() {
                    Some("writes through the proxy were lost, duplicated or misordered".to_owned())
                } else {
                    (findings.unsent > 0 || findings.acknowledged == 0)
                        .then(|| "a proxied run did not get through its actions".to_owned())
                }
            },
        );
        self.client.conclude(&table, problem)
    }

    async fn run_one(
        &self,
        workload: Workload,
        route: Route,
        node: &Endpoint,
        stop: &CancellationToken,
    ) -> anyhow::Result<Row> {
        // Without our headers: requests bring their own.
        let upstream = Endpoint::with_ca(node.url(), self.client.ca.as_deref())?;
        let injector = Injector::start(upstream, self.faults.faults(), self.faults.seed)?;
        let mut url = injector.url();
        let mut proxy = None;
        if route == Route::Proxied {
            let started = Proxy::start(
                &self.command,
                &self.serve_arg,
                Proxy::ANY_PORT,
                Proxy::ANY_PORT,
                &url,
            )
            .await?;
            url = proxy.insert(started).url.clone();
        }
        let load = self.client.apply(Load { retry: true, ..Load::default() });
        let chaos = Chaos {
            writers: load.writers,
            batch: load.batch,
            behaviour: load.behaviour(),
            time_limit: self.time_limit,
            index: self.client.index(),
            seed: self.faults.seed,
            stop: stop.clone(),
            ..Chaos::new(workload, self.count)
        };
        eprintln!("running {}", title(workload, route));
        let findings = chaos.run(&node.at(&url)?, node).await;
        if let Some(proxy) = proxy {
            proxy.stop().await;
        }
        Ok(Row { workload, route, findings: findings?, injected: injector.injected() })
    }
}

fn title(workload: Workload, route: Route) -> String {
    let route = if route == Route::Direct { "direct" } else { "proxied" };
    format!("{workload:?}, {route}").to_lowercase()
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let corner = if self.simulated { "(simulated node)" } else { "" };
        writeln!(
            out,
            "{corner:<19} acknowledged   failed  unknown   unsent    stored  duplicated     lost  misordered"
        )?;
        for Row { workload, route, findings, .. } in &self.runs {
            let Findings {
                acknowledged,
                failed,
                unknown,
                unsent,
                stored,
                duplicated,
                lost,
                misordered,
                ..
            } = findings;
            let title = title(*workload, *route);
            writeln!(
                out,
                "{title:<19}{acknowledged:>13}{failed:>9}{unknown:>9}{unsent:>9}{stored:>10}{duplicated:>12}{lost:>9}{misordered:>12}"
            )?;
        }
        Ok(())
    }
}
