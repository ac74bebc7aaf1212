//! `node` and `inject`, which listen until they are stopped.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::inject::Injector;
use bulkweir_loadtest::node::{Flavour, Keep, Node, Settings};
use bytesize::ByteSize;
use clap::Args;
use humantime::parse_duration;
use tokio_util::sync::CancellationToken;

use super::FaultArgs;

#[derive(Args)]
pub struct NodeArgs {
    #[arg(long, default_value = "127.0.0.1:9200")]
    listen: SocketAddr,
    #[arg(long, value_enum, default_value = "opensearch")]
    flavour: Flavour,
    /// Acknowledge every bulk at once and store nothing; ignores the flags below
    #[arg(long)]
    discard: bool,
    /// Count documents instead of keeping them, so that memory stays flat
    #[arg(long)]
    count_only: bool,
    /// Demand the credentials of one of the built-in roles
    #[arg(long)]
    security: bool,
    #[arg(long, default_value_t = Settings::default().write_threads)]
    write_threads: usize,
    /// Waiting entries; a bulk takes one for each shard that it touches
    #[arg(long, default_value_t = Settings::default().queue_size)]
    queue_size: usize,
    /// Thread time per queue entry
    #[arg(long, default_value_t = Settings::default().shard_cost.into())]
    shard_cost: humantime::Duration,
    /// Thread time per document
    #[arg(long, default_value_t = Settings::default().document_cost.into())]
    document_cost: humantime::Duration,
    /// Thread time per byte of source
    #[arg(long, default_value_t = Settings::default().byte_cost.into())]
    byte_cost: humantime::Duration,
    /// Bytes of unfinished bulks above which the next gets 429
    #[arg(long, default_value_t = ByteSize(Settings::default().pressure_limit as u64))]
    pressure_limit: ByteSize,
    /// Size above which a request gets 413
    #[arg(long, default_value_t = ByteSize(Settings::default().max_content_length as u64))]
    max_content_length: ByteSize,
    /// Added to every reply
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    latency: Duration,
    /// Entries that somebody else keeps in the write queue
    #[arg(long, default_value_t = 0)]
    foreign_queue: usize,
}

impl NodeArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let settings = Settings {
            flavour: self.flavour,
            keep: if self.count_only { Keep::Counts } else { Keep::Documents },
            security: self.security,
            write_threads: self.write_threads,
            queue_size: self.queue_size,
            shard_cost: self.shard_cost.into(),
            document_cost: self.document_cost.into(),
            byte_cost: self.byte_cost.into(),
            pressure_limit: self.pressure_limit.as_u64().try_into()?,
            max_content_length: self.max_content_length.as_u64().try_into()?,
            latency: self.latency,
            foreign_queue: self.foreign_queue,
            ..Settings::default()
        };
        let node = if self.discard {
            Node::discarding(self.listen, self.flavour)?
        } else {
            Node::bind(self.listen, settings)?
        };
        println!("simulated node listening on {}", node.url());
        stop.cancelled().await;
        Ok(())
    }
}

#[derive(Args)]
pub struct InjectArgs {
    #[arg(long, default_value = "127.0.0.1:9203")]
    listen: SocketAddr,
    /// The node to relay to
    #[arg(long, value_name = "URL")]
    upstream: String,
    /// PEM file of certificates to trust instead of the system's
    #[arg(long, alias = "ca-file", value_name = "FILE")]
    ca: Option<PathBuf>,
    #[command(flatten)]
    faults: FaultArgs,
}

impl InjectArgs {
    pub async fn run(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let upstream = Endpoint::with_ca(&self.upstream, self.ca.as_deref())?;
        let injector =
            Injector::bind(self.listen, upstream, self.faults.faults(), self.faults.seed)?;
        println!("fault injector listening on {}", injector.url());
        stop.cancelled().await;
        println!("{}", serde_json::to_string(&injector.injected())?);
        Ok(())
    }
}
