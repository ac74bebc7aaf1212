//! The metrics whose labels come and go. They are written afresh for each scrape, so that an
//! account that has been closed, or a node that has left, leaves no series behind.

use metrics::{Label, counter, describe_counter, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use strum::VariantArray;

use super::diagnosis::State;
use super::status::Status;
use crate::stats::{AccountStatus, Count};

type Family = (Count, &'static str, &'static str);

const WRITES: [Family; 6] = [
    (Count::Requests, "bulkweir_write_requests_total", "Write requests, by their first target"),
    (Count::Bytes, "bulkweir_write_bytes_total", "Their size, after inflating"),
    (Count::Requested, "bulkweir_requested_actions_total", "Actions that clients sent"),
    (
        Count::Offered,
        "bulkweir_offered_actions_total",
        "Actions sent to the cluster, retries included",
    ),
    (Count::Rejected, "bulkweir_rejected_actions_total", "Attempts that met a 429 for load"),
    (Count::Blocked, "bulkweir_blocked_actions_total", "Attempts that met a block on their index"),
];
const SEARCHES: [Family; 5] = [
    (Count::Searches, "bulkweir_searches_total", "Searches and counts that clients sent"),
    (Count::EmptySearches, "bulkweir_empty_searches_total", "Those that found nothing"),
    (Count::ReusedSearches, "bulkweir_reused_searches_total", "Those answered under a lease"),
    (
        Count::PartialSearches,
        "bulkweir_partial_searches_total",
        "Those that timed out or lacked shards",
    ),
    (
        Count::FailedSearches,
        "bulkweir_failed_searches_total",
        "Those that the cluster did not answer with a success",
    ),
];
const BY_QUERY: [Family; 3] = [
    (Count::ByQueryCalls, "bulkweir_by_query_calls_total", "By-query and reindex calls"),
    (Count::ByQueryRefused, "bulkweir_by_query_refused_total", "Those that got no place in time"),
    (
        Count::ByQueryDocuments,
        "bulkweir_by_query_documents_total",
        "Documents that their tasks were seen to handle",
    ),
];
const COMPLETED: &str = "bulkweir_completed_actions_total";
/// Counters of time, which the `metrics` crate can only hold as gauges.
const TIMES: [&str; 2] = ["bulkweir_write_seconds_total", "bulkweir_search_seconds_total"];

pub(super) fn render(status: &Status) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        status.accounts.iter().for_each(publish_account);
        publish_cluster(status);
    });
    let as_counter = |page: String, name| {
        page.replace(&format!("# TYPE {name} gauge"), &format!("# TYPE {name} counter"))
    };
    TIMES.into_iter().fold(recorder.handle().render(), as_counter)
}

/// The exporter takes a backslash for an escape that is there already.
fn label(name: &'static str, text: &str) -> Label {
    Label::new(name, text.replace('\\', "\\\\"))
}

fn publish_account(
    AccountStatus { client, index, totals, errors, oldest_wait_seconds, .. }: &AccountStatus,
) {
    let labels = |more: &[(&'static str, &str)]| -> Vec<Label> {
        let all = [("client", &**client), ("index", index)].into_iter().chain(more.iter().copied());
        all.map(|(name, text)| label(name, text)).collect()
    };
    for families in [&WRITES[..], &SEARCHES, &BY_QUERY] {
        if families.iter().any(|(count, ..)| totals[*count] > 0.0) {
            for (count, name, help) in families {
                counter!(description: *help, *name, labels(&[])).absolute(totals[*count] as u64);
            }
        }
    }
    if totals.sum(&[Count::Requests, Count::Requested]) > 0.0 {
        describe_counter!(COMPLETED, "Actions that have ended, by result");
        for count in
            Count::WRITTEN.into_iter().chain([Count::Noop, Count::Abandoned, Count::Spooled])
        {
            counter!(COMPLETED, labels(&[("result", count.into())])).absolute(totals[count] as u64);
        }
        for (error_type, count) in errors {
            counter!(COMPLETED, labels(&[("result", "failed"), ("error_type", error_type)]))
                .absolute(*count);
        }
        for (place, count) in [("proxy", Count::ProxySeconds), ("cluster", Count::ClusterSeconds)] {
            let help = "Time that answered write requests spent, by place";
            gauge!(description: help, TIMES[0], labels(&[("place", place)])).set(totals[count]);
        }
        let help = "Age of an account's oldest waiting request";
        gauge!(description: help, "bulkweir_account_oldest_wait_seconds", labels(&[]))
            .set(*oldest_wait_seconds);
    }
    if totals[Count::Searches] > 0.0 {
        let help = "Time until the cluster began to answer searches";
        gauge!(description: help, TIMES[1], labels(&[])).set(totals[Count::SearchSeconds]);
    }
}

fn publish_cluster(Status { diagnosis, cluster, tasks, upstream, .. }: &Status) {
    for state in State::VARIANTS {
        let help = "1 for the state of the diagnosis";
        gauge!(description: help, "bulkweir_diagnosis", "state" => <&str>::from(state))
            .set(u8::from(*state == diagnosis.state));
    }
    for node in upstream {
        let help = "0 while a node is ejected, or in another cluster";
        gauge!(description: help, "bulkweir_node_up", vec![label("node", &node.url)])
            .set(u8::from(node.is_up));
    }
    for node in &cluster.nodes {
        for (name, pool) in node.pools() {
            let labels = vec![label("node", &node.name), label("pool", name)];
            let help = "Entries in a node's queue";
            gauge!(description: help, "bulkweir_cluster_queue", labels.clone())
                .set(pool.queue as f64);
            let help = "What a node's pool has rejected, from any client";
            counter!(description: help, "bulkweir_cluster_rejected_total", labels)
                .absolute(pool.rejected);
        }
    }
    if let Some(share) = cluster.bypass_share {
        let help = "Estimated share of the cluster's writes that did not come through this proxy";
        gauge!(description: help, "bulkweir_bypass_ratio").set(share);
    }
    for (origin, is_ours) in [("proxy", true), ("elsewhere", false)] {
        let running = tasks.running.iter().filter(|task| task.client.is_some() == is_ours);
        let help = "Running by-query tasks, by where they were started";
        gauge!(description: help, "bulkweir_by_query_tasks", "origin" => origin)
            .set(running.count() as f64);
    }
    let help = "By-query calls that wait for a place";
    gauge!(description: help, "bulkweir_by_query_waiting").set(tasks.waiting as f64);
}
