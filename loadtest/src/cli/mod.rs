//! The subcommands, and the flags that several of them share.

pub mod chaos;
pub mod demo;
pub mod measure;
pub mod serve;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::cluster::IndexPlan;
use bulkweir_loadtest::inject::Faults;
use bulkweir_loadtest::load::Load;
use clap::Args;
use humantime::parse_duration;

#[derive(Args)]
struct ClientArgs {
    /// Concurrent writers, each with one connection [default: 16]
    #[arg(long)]
    writers: Option<usize>,
    /// Documents per bulk [default: 125]
    #[arg(long)]
    batch: Option<usize>,
    /// Primary shards of the index that each run creates and deletes [default: 1]
    #[arg(long)]
    shards: Option<u32>,
    /// Start of that index's name
    #[arg(long, default_value_t = IndexPlan::default().prefix)]
    prefix: String,
    /// Compress requests
    #[arg(long)]
    gzip: bool,
    /// Time limit for one attempt [default: 60s]
    #[arg(long, value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Pause before the first retry; it doubles [default: 2s]
    #[arg(long, value_parser = parse_duration)]
    backoff: Option<Duration>,
    /// Longest pause between retries [default: 64s]
    #[arg(long, value_parser = parse_duration)]
    max_backoff: Option<Duration>,
    /// Basic credentials
    #[arg(
        long,
        short,
        value_name = "NAME:PASSWORD",
        env = "LOADTEST_USER",
        hide_env_values = true
    )]
    user: Option<String>,
    /// An API key, encoded as the cluster gave it
    #[arg(long, value_name = "KEY", env = "LOADTEST_API_KEY", hide_env_values = true)]
    #[arg(conflicts_with = "user")]
    api_key: Option<String>,
    /// Extra header; repeatable
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// PEM file of certificates to trust instead of the system's
    #[arg(long, alias = "ca-file", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl ClientArgs {
    fn endpoint(&self, url: &str) -> anyhow::Result<Endpoint> {
        let mut endpoint = Endpoint::with_ca(url, self.ca.as_deref())?;
        for header in &self.header {
            let (name, value) = header.split_once(':').context("--header takes 'Name: value'")?;
            endpoint = endpoint.with_header(name.trim(), value.trim())?;
        }
        let authorization = match (&self.user, &self.api_key) {
            (Some(user), _) => {
                ensure!(user.contains(':'), "--user takes NAME:PASSWORD");
                format!("Basic {}", BASE64_STANDARD.encode(user))
            }
            (None, Some(key)) => format!("ApiKey {}", key.trim()),
            (None, None) => return Ok(endpoint),
        };
        ensure!(!endpoint.has_header("authorization"), "credentials are given twice");
        Ok(endpoint.with_header("authorization", &authorization)?)
    }

    /// `load`, with whatever the flags say instead.
    fn apply(&self, load: Load) -> Load {
        Load {
            writers: self.writers.unwrap_or(load.writers),
            batch: self.batch.unwrap_or(load.batch),
            gzip: self.gzip || load.gzip,
            timeout: self.timeout.unwrap_or(load.timeout),
            backoff: self.backoff.unwrap_or(load.backoff),
            max_backoff: self.max_backoff.unwrap_or(load.max_backoff),
            ..load
        }
    }

    fn index(&self) -> IndexPlan {
        let shards = self.shards.unwrap_or(IndexPlan::default().shards);
        IndexPlan { prefix: self.prefix.clone(), shards }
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
