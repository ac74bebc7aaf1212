//! The subcommands, and the flags that several of them share.

pub mod chaos;
pub mod demo;
pub mod measure;
pub mod serve;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::cluster::IndexPlan;
use bulkweir_loadtest::inject::Faults;
use bulkweir_loadtest::shipper::{Backoff, Behaviour};
use clap::Args;
use humantime::parse_duration;

#[derive(Args)]
struct ClientArgs {
    /// Concurrent writers, each with one connection
    #[arg(long, default_value_t = 16)]
    writers: usize,
    /// Documents per request
    #[arg(long, default_value_t = 125)]
    batch: usize,
    /// Primary shards of the index that each run creates and deletes
    #[arg(long, default_value_t = 1)]
    shards: u32,
    /// Start of that index's name
    #[arg(long, default_value = "bulkweir-loadtest-")]
    prefix: String,
    /// Compress requests
    #[arg(long)]
    gzip: bool,
    /// Time limit for one attempt
    #[arg(long, default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
    /// Pause before the first retry; it doubles
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    backoff: Duration,
    /// Longest pause between retries
    #[arg(long, default_value = "64s", value_parser = parse_duration)]
    max_backoff: Duration,
    /// Extra header, such as 'Authorization: ApiKey ...'; repeatable
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// PEM file of certificates to trust instead of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl ClientArgs {
    fn endpoint(&self, url: &str) -> anyhow::Result<Endpoint> {
        self.header.iter().try_fold(
            Endpoint::with_ca(url, self.ca.as_deref())?,
            |endpoint, header| {
                let (name, value) =
                    header.split_once(':').context("--header takes 'Name: value'")?;
                Ok(endpoint.with_header(name.trim(), value.trim())?)
            },
        )
    }

    fn retrying(&self) -> Behaviour {
        let retry = Some(Backoff { first: self.backoff, longest: self.max_backoff });
        Behaviour { timeout: self.timeout, retry, gzip: self.gzip }
    }

    fn index(&self) -> IndexPlan {
        IndexPlan { prefix: self.prefix.clone(), shards: self.shards }
    }

    /// Prints a result, then fails if there is a problem with it.
    fn conclude(
        &self,
        result: &(impl serde::Serialize + std::fmt::Display),
        problem: Option<String>,
    ) -> anyhow::Result<()> {
        if self.json {
            println!("{}", serde_json::to_string_pretty(result)?);
        } else {
            print!("{result}");
        }
        problem.map_or(Ok(()), |problem| Err(anyhow::Error::msg(problem)))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Faults, as shares of all bulks from 0 to 1")]
struct FaultArgs {
    /// Write, then close the connection with no reply
    #[arg(long, default_value_t = 0.1, value_name = "SHARE")]
    drop_reply: f64,
    /// Refuse whole with 429
    #[arg(long, default_value_t = 0.1, value_name = "SHARE")]
    reject: f64,
    /// Refuse about half of the items with 429
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    reject_items: f64,
    /// Write, then answer late
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    delay: f64,
    /// How late
    #[arg(long, default_value = "3s", value_parser = parse_duration)]
    delay_by: Duration,
    /// Write, then send half of the reply
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    cut_off: f64,
    /// Write, then answer 504
    #[arg(long, default_value_t = 0.0, value_name = "SHARE")]
    gateway_timeout: f64,
    /// Decides which bulks are hit, by their order of arrival
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl FaultArgs {
    fn faults(&self) -> Faults {
        let Self {
            drop_reply,
            reject,
            reject_items,
            delay,
            delay_by,
            cut_off,
            gateway_timeout,
            ..
        } = *self;
        Faults { drop_reply, reject, reject_items, delay, delay_by, cut_off, gateway_timeout }
    }
}
