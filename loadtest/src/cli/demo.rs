use std::net::SocketAddr;
use std::time::Duration;

use anyhow::bail;
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::compare::compare;
use bulkweir_loadtest::load::Load;
use bulkweir_loadtest::node::{Node, Settings};
use bulkweir_loadtest::process::Proxy;
use bulkweir_loadtest::scenario::{Control, Scenario, Side};
use clap::Args;
use humantime::parse_duration;
use tokio_util::sync::CancellationToken;

/// Writers, documents per request, shards.
const LOADS: [(usize, usize, u32); 3] = [(100, 1, 5), (64, 10, 5), (16, 125, 24)];

#[derive(Args)]
pub struct DemoArgs {
    /// Where the proxy takes requests
    #[arg(long, env = "BULKWEIR_LISTEN", default_value = "127.0.0.1:9201")]
    listen: SocketAddr,
    /// The proxy's admin address
    #[arg(long, env = "BULKWEIR_ADMIN", default_value = "127.0.0.1:9202")]
    admin: SocketAddr,
    /// Length of each run
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
    /// Runs the proxy once `serve` and its flags are appended
    #[arg(last = true, required = true, value_name = "PROXY COMMAND")]
    command: Vec<String>,
}

impl DemoArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let node = Node::start(Settings::default())?;
        let upstream = node.url();
        println!(
            "Simulated OpenSearch node on {upstream}. Starting the proxy, which may have to be built first."
        );
        let starting = Proxy::start(&self.command, &[], self.listen, self.admin, &upstream);
        let Some(mut proxy) = stop.run_until_cancelled(starting).await.transpose()? else {
            return Ok(());
        };
        let result = stop.run_until_cancelled(self.show(&upstream, &mut proxy)).await;
        proxy.stop().await;
        // Ctrl-C reaches the proxy too, and its going is then no failure.
        result.filter(|_| !stop.is_cancelled()).unwrap_or(Ok(()))
    }

    async fn show(&self, upstream: &str, proxy: &mut Proxy) -> anyhow::Result<()> {
        let direct = Side { endpoint: Endpoint::new(upstream)?, pid: None };
        let proxied = Side { endpoint: Endpoint::new(&proxy.url)?, pid: None };
        for (writers, batch, shards) in LOADS {
            let load = Load { writers, batch, duration: self.duration, ..Load::default() };
            let scenario = Scenario { shards, ..load.into() };
            let comparison =
                compare(&scenario, [&direct, &proxied], 1, Duration::ZERO, &Control::default())
                    .await?;
            print!("\n{comparison}");
            if let Some(problem) = comparison.problem() {
                bail!(problem);
            }
        }
        let Proxy { url, admin_url, .. } = &*proxy;
        println!(
            r#"
These figures are simulated. In every run the node held what was acknowledged.
The proxy stays up until Ctrl-C. Try:

  printf '{{"index":{{}}}}\n{{"message":"hello"}}\n' | curl -H 'Content-Type: application/x-ndjson' --data-binary @- '{url}/demo/_bulk?pretty'
  curl '{url}/demo/_search?pretty'
  curl {admin_url}/metrics
"#
        );
        bail!("the proxy ended ({})", proxy.exited().await?)
    }
}
