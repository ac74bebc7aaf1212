//! The Prometheus page. Counters are kept by those who count. Gauges are set here, on each scrape.

use std::time::Duration;

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use strum::VariantArray;

use super::series;
use super::status::Status;
use crate::spool::SpoolStatus;
use crate::stats::{AdjustReason, Snapshot};

const SECONDS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0];
const ACTIONS: [f64; 8] = [1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0];
const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);

pub struct Exposition(PrometheusHandle);

impl Exposition {
    /// Installs the process's recorder. Call it before any metric is made.
    pub fn install() -> Result<Self, BuildError> {
        let handle = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS)?
            .set_buckets_for_metric(Matcher::Suffix("_actions".into()), &ACTIONS)?
            .install_recorder()?;
        for (name, help) in [
            ("bulkweir_batch_duration_seconds", "Time that a batch was with the cluster"),
            ("bulkweir_batch_actions", "Actions in a batch"),
            ("bulkweir_request_duration_seconds", "Time from a bulk request to its answer"),
        ] {
            describe_histogram!(name, help);
        }
        describe_counter!(
            "bulkweir_turned_away_total",
            "Bulk requests refused before they were read whole"
        );
        describe_counter!("bulkweir_forwarded_total", "Calls that write no documents");
        describe_counter!(
            "bulkweir_rollover_repeats_total",
            "Repeats that a rollover may have turned into second copies"
        );
        describe_counter!("bulkweir_reloads_total", "Reloads of rules or keys, by outcome");
        describe_gauge!("bulkweir_connections", "Open connections from clients");
        let upkeep = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    pub fn render(&self, snapshot: &Snapshot, status: &Status) -> String {
        publish_gauges(snapshot, status);
        status.spool.iter().for_each(publish_spool);
        self.0.render() + &series::render(status)
    }
}

fn publish_gauges(snapshot: &Snapshot, Status { memory, targets, waiting_requests, .. }: &Status) {
    let Snapshot { limit, batch_bytes, batches_in_flight, lanes, remembered_ids, .. } = *snapshot;
    let unprotected = targets.iter().filter(|it| !it.protected).count();
    for (name, help, value) in [
        ("bulkweir_unprotected_targets", "Targets whose id-less actions get no ids", unprotected),
        ("bulkweir_limit", "Merged batches that may be in flight", limit),
        (
            "bulkweir_unmerged_limit",
            "Unmerged requests that may be in flight",
            snapshot.unmerged_limit,
        ),
        (
            "bulkweir_troubled_targets",
            "Targets that are kept apart",
            snapshot.troubled_targets.len(),
        ),
        ("bulkweir_batch_limit_bytes", "Size up to which requests are merged", batch_bytes),
        ("bulkweir_batches_in_flight", "Batches with the cluster", batches_in_flight),
        ("bulkweir_waiting_requests", "Requests that wait in the proxy", *waiting_requests),
        ("bulkweir_lanes", "Groups of requests that may share a batch", lanes),
        ("bulkweir_remembered_ids", "Ids kept for re-sends", remembered_ids),
        ("bulkweir_memory_budget_bytes", "Memory for requests and replies", memory.budget),
        ("bulkweir_memory_used_bytes", "Memory reserved by requests and replies", memory.used),
        ("bulkweir_memory_waiters", "Requests that wait for memory", memory.waiters),
    ] {
        gauge!(description: help, name).set(value as f64);
    }
    describe_gauge!("bulkweir_oldest_wait_seconds", "Age of the oldest waiting request");
    gauge!("bulkweir_oldest_wait_seconds").set(snapshot.oldest_wait());
    describe_gauge!("bulkweir_limit_last_move", "1 for the reason of the limiter's last move");
    for reason in AdjustReason::VARIANTS {
        gauge!("bulkweir_limit_last_move", "reason" => <&str>::from(reason))
            .set(u8::from(*reason == snapshot.last_adjustment));
    }
}

fn publish_spool(spool: &SpoolStatus) {
    let flag = |holds: bool| f64::from(u8::from(holds));
    for (name, help, value) in [
        (
            "bulkweir_spool_actions",
            "Spooled actions that have yet to be delivered",
            spool.actions as f64,
        ),
        ("bulkweir_spool_oldest_seconds", "Age of the oldest of them", spool.oldest_seconds),
        (
            "bulkweir_spool_bytes",
            "What the spool and the dead letters take on the disk",
            spool.bytes as f64,
        ),
        ("bulkweir_spool_limit_bytes", "The most that they may take", spool.max_bytes as f64),
        (
            "bulkweir_spool_disk_failing",
            "1 while the spool cannot use its disk",
            flag(spool.disk_failure.is_some()),
        ),
        (
            "bulkweir_dead_letter_bytes",
            "What the dead letters take on the disk",
            spool.dead_letter_bytes as f64,
        ),
    ] {
        gauge!(description: help, name).set(value);
    }
}
