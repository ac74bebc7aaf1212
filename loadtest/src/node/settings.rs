use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::lookups::CLUSTER_UUID;
use super::routing::Formula;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Flavour {
    Elasticsearch,
    OpenSearch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Documents,
    /// Constant memory. Sources and ids are not looked at: every index, create or update counts
    /// as one new document, and every delete finds nothing.
    Counts,
}

/// The default costs are fitted to OpenSearch 3.5 on two cores with 250-byte documents.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The preinstalled templates follow the flavour that the model started with.
    pub flavour: Flavour,
    pub keep: Keep,
    /// What `GET /` reports. Nodes with the same pass for one cluster, though they share no data.
    pub cluster_uuid: &'static str,
    /// Any thread can work on any shard, several on the same one. Zero stalls the node.
    pub write_threads: usize,
    /// Waiting entries. A bulk takes one for each shard that it touches.
    pub queue_size: usize,
    /// Thread time per queue entry, which stands for the fsync.
    pub shard_cost: Duration,
    pub document_cost: Duration,
    /// Thread time per byte of source.
    pub byte_cost: Duration,
    /// Each entry's cost varies by up to this fraction either way.
    pub jitter: f64,
    /// Bytes of unfinished bulks above which the next is refused whole with 429.
    pub pressure_limit: usize,
    /// Bytes of one inflated body above which it gets 413.
    pub max_content_length: usize,
    /// Added to every reply without occupying a thread, as distance would be.
    pub latency: Duration,
    /// Entries of somebody else's that every arriving bulk finds ahead of it in the queue.
    pub foreign_queue: usize,
    /// Thread time per foreign entry.
    pub foreign_cost: Duration,
    /// For an index created without `number_of_shards`.
    pub default_shards: u32,
    /// For indices created from now on.
    pub routing: Formula,
    /// What `_nodes/http` reports. A [`Node`](super::Node) sets it to where it listens.
    pub publish_address: SocketAddr,
    /// Accepts `_type` in action lines and repeats it in items, as Elasticsearch 7 does.
    pub mapping_types: bool,
    /// Demands the credentials of a [`Role`](super::Role).
    pub security: bool,
    /// As Elastic's Serverless: the calls about the cluster get 410, and most settings are hidden.
    pub serverless: bool,
    /// The cluster state's version moves with every reading, as where fields and shards keep changing.
    pub busy: bool,
    /// Keeps every request for [`Model::requests`](super::Model::requests), without bound.
    pub log_requests: bool,
    /// Keeps every write for [`Model::writes`](super::Model::writes), without bound.
    pub log_writes: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            flavour: Flavour::OpenSearch,
            keep: Keep::Documents,
            cluster_uuid: CLUSTER_UUID,
            write_threads: 2,
            queue_size: 10_000,
            shard_cost: Duration::from_micros(560),
            document_cost: Duration::from_micros(15),
            byte_cost: Duration::from_nanos(20),
            jitter: 0.1,
            pressure_limit: (2 << 30) / 10,
            max_content_length: 100 << 20,
            latency: Duration::ZERO,
            foreign_queue: 0,
            foreign_cost: Duration::from_micros(600),
            default_shards: 1,
            routing: Formula::Scaled,
            publish_address: (Ipv4Addr::LOCALHOST, 9200).into(),
            mapping_types: false,
            security: false,
            serverless: false,
            busy: false,
            log_requests: false,
            log_writes: false,
        }
    }
}

impl Settings {
    /// For tests of behaviour: work takes no time and requests are logged.
    pub fn instant(flavour: Flavour) -> Self {
        Self {
            flavour,
            shard_cost: Duration::ZERO,
            document_cost: Duration::ZERO,
            byte_cost: Duration::ZERO,
            log_requests: true,
            ..Self::default()
        }
    }
}
