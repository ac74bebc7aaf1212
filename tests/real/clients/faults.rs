//! Never worse than direct: Elastic's Java and Go clients meet each fault both ways.

use std::collections::BTreeSet;

use super::Elasticsearch;
use super::job::{Driver, Job, Mode};
use super::relay::Fault::{self, ClosedUnwritten, ClosedWritten, ItemsRejected, Refused};
use super::relay::{Case, Length, Route};
use crate::cluster::Cluster;

const FAULTS: [Fault; 5] =
    [Refused(429), Refused(503), ItemsRejected, ClosedUnwritten, ClosedWritten];
/// The documents that go by each route.
const SHARE: usize = 10;

/// How often the client sends a document direct while each of [`FAULTS`] lasts. Its profile rests on
/// these figures, so a release that changes them has to fail.
type Sends = [usize; FAULTS.len()];

#[tokio::test]
async fn elasticsearch_java_9() {
    compare(Driver::Java { major: 9 }, Mode::Ship, [1, 1, 1, 1, 1]).await;
}

#[tokio::test]
async fn elasticsearch_java_9_with_backoff() {
    compare(Driver::Java { major: 9 }, Mode::ShipWithBackoff, [4, 4, 4, 4, 4]).await;
}

#[tokio::test]
async fn elasticsearch_java_8() {
    compare(Driver::Java { major: 8 }, Mode::Ship, [1, 1, 1, 1, 1]).await;
}

#[tokio::test]
async fn elasticsearch_java_8_with_backoff() {
    compare(Driver::Java { major: 8 }, Mode::ShipWithBackoff, [1, 1, 4, 1, 1]).await;
}

#[tokio::test]
async fn go_elasticsearch() {
    compare(Driver::Go, Mode::Ship, [1, 4, 1, 4, 4]).await;
}

fn cases(fault: Fault) -> [Case; 4] {
    let protected = |length| Case { fault, length, is_protected: true };
    [
        protected(Length::OneBulk),
        protected(Length::OneAttempt),
        protected(Length::Forever),
        Case { is_protected: false, ..protected(Length::OneAttempt) },
    ]
}

/// How one route's share of the documents ended.
#[derive(Debug)]
struct Delivery {
    sends: usize,
    lost: usize,
    duplicates: usize,
    /// Documents that the application was told are stored, and are not.
    false_successes: usize,
    told: BTreeSet<String>,
}

impl Delivery {
    fn new(route: &Route, copies: &[usize], told: &[String]) -> Self {
        assert!(route.strikes() > 0, "the fault never struck: {told:?}");
        let lost = || copies.iter().zip(told).filter(|(copies, _)| **copies == 0);
        Self {
            sends: route.sends(),
            lost: lost().count(),
            duplicates: copies.iter().map(|copies| copies.saturating_sub(1)).sum(),
            false_successes: lost().filter(|(_, told)| *told == "stored").count(),
            told: told.iter().cloned().collect(),
        }
    }
}

async fn compare(driver: Driver, mode: Mode, sends: Sends) {
    let Some(upstream) = Elasticsearch::for_driver(driver).await else { return };
    let cases: Vec<_> = FAULTS.into_iter().flat_map(cases).collect();
    let job = Job::new(Cluster::shared(), cases.len() * 2 * SHARE).await;
    let mut routes = Vec::new();
    for &case in &cases {
        routes.push(Route::direct(&upstream.url(), case));
        routes.push(Route::proxied(&upstream.url(), &job.index, case).await);
    }
    // All in one process, since a JVM takes seconds to start.
    job.drive(driver, mode, &routes.iter().map(Route::url).collect::<Vec<_>>()).await;

    let mut copies = vec![0; job.documents.len()];
    for document in job.collect().await {
        copies[document["n"].as_u64().unwrap() as usize] += 1;
    }
    let results = job.results();
    assert_eq!(results.len(), copies.len());
    let shares = copies.chunks(SHARE).zip(results.chunks(SHARE));
    let deliveries: Vec<_> = (routes.iter().zip(shares))
        .map(|(route, (copies, told))| Delivery::new(route, copies, told))
        .collect();

    let (mut broken, mut direct_sends) = (Vec::new(), Vec::new());
    for (&case, [direct, proxied]) in cases.iter().zip(deliveries.as_chunks().0) {
        println!("{driver:?} {mode:?} {case:?}\n  {direct:?}\n  {proxied:?}");
        let rules = broken_rules(case, direct, proxied);
        broken.extend(rules.map(|rule| format!("{case:?}: {rule}")));
        direct_sends.extend((case.length == Length::Forever).then_some(direct.sends));
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert_eq!(direct_sends, sends, "sends direct under {FAULTS:?}");
}

fn broken_rules(
    case: Case,
    direct: &Delivery,
    proxied: &Delivery,
) -> impl Iterator<Item = &'static str> {
    let is_readable = |told: &String| !told.starts_with("unreadable") && told != "untold";
    let succeeded = |it: &Delivery| it.told.iter().all(|told| told == "stored");
    let is_hidden = case.is_protected && case.length == Length::OneBulk;
    let rules = [
        ("no more is lost than direct", proxied.lost <= direct.lost),
        ("no more is duplicated than direct", proxied.duplicates <= direct.duplicates),
        ("a protected target gets no duplicate", !case.is_protected || proxied.duplicates == 0),
        ("every success is true", proxied.false_successes == 0),
        ("the client can read every answer", proxied.told.iter().all(is_readable)),
        ("what succeeds direct succeeds", succeeded(proxied) || !succeeded(direct)),
        (
            "a fault within the hold is hidden",
            !is_hidden || (succeeded(proxied) && proxied.sends == 1),
        ),
    ];
    rules.into_iter().filter(|(_, holds)| !holds).map(|(rule, _)| rule)
}
