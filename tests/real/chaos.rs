//! Nothing is lost, duplicated or misordered when replies, the node or the proxy fail.

use std::time::Duration;

use bulkweir_loadtest::chaos::{Chaos, Findings, Workload};
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::cluster::IndexPlan;
use bulkweir_loadtest::inject::{Faults, Injector};
use bulkweir_loadtest::shipper::{Backoff, Behaviour};
use futures_util::future::join_all;
use serde_json::json;
use tokio::task::{JoinHandle, JoinSet, block_in_place};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Cluster, Node, Port, unique_name};
use crate::needs::Features;
use crate::support::{PATIENCE, Proxy, Request, ndjson};
use crate::writer;

const STORED: &str = r#"bulkweir_actions_total{outcome="stored"}"#;

fn unreliable() -> Faults {
    Faults { drop_reply: 0.1, reject: 0.1, ..Faults::default() }
}

/// Retries as Logstash does, but sooner.
fn workload(workload: Workload, actions: u64) -> Chaos {
    let retry = Some(Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) });
    Chaos {
        writers: 8,
        batch: 50,
        behaviour: Behaviour { timeout: PATIENCE, retry, gzip: false },
        index: IndexPlan { prefix: unique_name("chaos-"), shards: 2 },
        ..Chaos::new(workload, actions)
    }
}

fn endpoint(url: &str) -> Endpoint {
    Endpoint::new(url).unwrap()
}

/// A workload on its way through a proxy and an injector of its own.
struct Run {
    workload: Workload,
    injector: Injector,
    proxy: Proxy,
    stop: CancellationToken,
    task: JoinHandle<Findings>,
}

impl Run {
    async fn start(cluster: Cluster, chaos: Chaos) -> Self {
        let node = endpoint(&cluster.url());
        let injector = Injector::start(endpoint(&cluster.bare_url()), unreliable(), 1).unwrap();
        let proxy = Proxy::start(&injector.url()).await;
        let (workload, stop, mut entry) =
            (chaos.workload, chaos.stop.clone(), endpoint(&proxy.url()));
        if let Some(login) = &cluster.access.login {
            entry = entry.with_header("authorization", login).unwrap();
        }
        let task = tokio::spawn(async move { chaos.run(&entry, &node).await.unwrap() });
        Self { workload, injector, proxy, stop, task }
    }

    async fn store_more(&self, actions: u32) {
        let goal = self.proxy.metric(STORED).await + f64::from(actions);
        self.proxy.until_metric(STORED, |stored| stored >= goal).await;
    }

    async fn finish(self) -> Findings {
        let findings = self.task.await.unwrap();
        let Findings { acknowledged, unknown, stored, duplicated, lost, misordered, .. } = findings;
        println!(
            "{:?}: {acknowledged} acknowledged, {unknown} unknown, {stored} stored, {duplicated} \
             duplicated, {lost} lost, {misordered} misordered; {:?}",
            self.workload,
            self.injector.injected(),
        );
        assert!(findings.is_clean(), "{findings:?}");
        findings
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_replies_rejections_and_a_crash_of_the_node_damage_nothing() {
    /// Before the crash, and again after it.
    const ACTIONS: u32 = 8000;
    /// More than a run gets through, so that each is under way when the node dies.
    const SUPPLY: u64 = 2_000_000;
    let node = block_in_place(|| Node::start(Port::Chaos, &[]));
    let mut runs = Vec::new();
    let kinds: Vec<(_, _, &[&str])> = vec![
        ("documents", Workload::Documents, &[]),
        ("sequences", Workload::Sequences, &[]),
        ("counters", Workload::Counters, &["lang-painless"]),
    ];
    for (_, kind, _) in Features::of(node.cluster).await.select("chaos", kinds, |it| (it.0, it.2)) {
        runs.push(Run::start(node.cluster, workload(kind, SUPPLY)).await);
    }
    for run in &runs {
        run.proxy.until_metric(STORED, |stored| stored >= ACTIONS.into()).await;
    }

    block_in_place(|| node.crash());
    // To a dead node the injector answers by hanging up, which would leave every script unknown.
    let set_faults_of_counters = |faults| {
        if let Some(run) = runs.iter().find(|run| run.workload == Workload::Counters) {
            run.injector.set_faults(faults).unwrap();
        }
    };
    set_faults_of_counters(Faults { reject: 1.0, ..Faults::default() });
    block_in_place(|| node.restart());
    set_faults_of_counters(unreliable());

    let resume = async |run: &Run| {
        run.store_more(ACTIONS).await;
        // A client that is stopped between two retries would leave its actions unknown.
        run.injector.set_faults(Faults::default()).unwrap();
        run.store_more(ACTIONS / 4).await;
        run.stop.cancel();
    };
    join_all(runs.iter().map(resume)).await;
    for run in runs {
        assert!(run.injector.injected().drop_reply > 0);
        let kind = run.workload;
        let findings = run.finish().await;
        // Only the client that does not retry may be left with anything but successes.
        let is_complete = findings.unknown + findings.failed == 0;
        assert!(is_complete || kind == Workload::Counters, "{findings:?}");
    }
}

#[tokio::test]
async fn without_the_proxy_lost_replies_make_duplicates() {
    let node = endpoint(&Cluster::shared().url());
    let injector = Injector::start(node.clone(), unreliable(), 1).unwrap();
    let chaos = workload(Workload::Documents, 10_000);
    let findings = chaos.run(&endpoint(&injector.url()), &node).await.unwrap();
    println!("direct: {} acknowledged, {} duplicated", findings.acknowledged, findings.duplicated);
    assert!(findings.duplicated > 0, "{findings:?}");
}

#[tokio::test]
async fn clients_that_time_out_and_resend_get_one_copy_of_each() {
    const WRITERS: usize = 8;
    const DOCUMENTS: usize = 50;
    let (cluster, index) = (Cluster::shared(), unique_name("resent"));
    cluster.create_index(&index, 2).await;
    let late = Faults { delay: 1.0, delay_by: Duration::from_secs(3), ..Faults::default() };
    let injector = Injector::start(endpoint(&cluster.bare_url()), late, 1).unwrap();
    let proxy = Proxy::start(&injector.url()).await;
    // Every document is there twice, on purpose.
    let request = |writer| {
        let action = |n| [json!({"index": {}}), json!({"writer": writer, "n": n / 2})];
        let body = ndjson((0..DOCUMENTS).flat_map(action));
        cluster.log_in(Request::bulk(format!("/{index}/_bulk"), body))
    };
    let send_all = |patience| {
        let send = |(request, to): (Request, _)| async move {
            timeout(patience, request.send(to)).await.ok()
        };
        (0..WRITERS).map(|n| send((request(n), proxy.addr))).collect::<JoinSet<_>>().join_all()
    };

    for _ in 0..5 {
        send_all(Duration::from_secs(1))
            .await
            .iter()
            .for_each(|it| assert!(it.is_none(), "{it:?}"));
        proxy.until_metric(r#"bulkweir_connections{port="listen"}"#, |open| open == 0.0).await;
    }
    injector.set_faults(Faults::default()).unwrap();

    // First as a re-send, then as new documents.
    for copies in [1, 2] {
        for reply in send_all(PATIENCE).await {
            reply.unwrap().assert_items(&[201; DOCUMENTS]);
        }
        assert_eq!(cluster.hits(&index, json!({})).await.len(), copies * WRITERS * DOCUMENTS);
    }
    let borrowed = proxy.metric("bulkweir_borrowed_ids_total").await;
    println!("re-sends borrowed {borrowed} ids");
    assert!(borrowed > 0.0);
    cluster.delete(&index).await;
}

#[tokio::test]
async fn everything_acknowledged_before_a_sigkill_of_the_proxy_is_stored() {
    const WRITERS: usize = 32;
    const REQUESTS: usize = 2000;
    let (cluster, index) = (Cluster::shared(), unique_name("killed"));
    cluster.create_index(&index, 2).await;
    let mut proxy = Proxy::start(&cluster.url()).await;
    let writers = writer::start(proxy.addr, &index, WRITERS, REQUESTS);
    proxy.until_metric(STORED, |stored| stored >= 10_000.0).await;
    proxy.kill();

    let ids = writers.join_all().await.concat();
    println!("{} documents acknowledged before the kill", ids.len());
    assert!(ids.len() < WRITERS * REQUESTS * writer::DOCUMENTS_PER_REQUEST, "not under load");
    cluster.assert_holds(&index, &ids).await;
    // Its last batches may still be on their way, and would make the index again.
    cluster.call(Request::new("PUT", format!("/{index}/_block/write"))).await;
    cluster.delete(&index).await;
}
