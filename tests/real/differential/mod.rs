//! The same request, sent direct and through the proxy among other clients' writes, must give the
//! same status, reply and stored data. The requests are the tables in `tests/real/cases`.

mod case;
mod fixture;
mod gate;
mod neighbours;
mod outcome;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::{Cluster, Node, Port, unique_name};
use crate::needs::Features;
use crate::roles::Account;
use crate::support::{Connection, Failure, Proxy, Reply, Request, Serve, eventually};
use case::Case;
use gate::Gate;
use neighbours::Neighbour;
use outcome::Outcome;

/// The release whose answers the `expect` lines record, unless a case cannot run on it.
const RECORDED_RELEASE: &str = "3.5.";

#[tokio::test]
async fn operations() {
    compare(Cluster::shared(), "operations", Merging::Cases).await;
}

#[tokio::test]
async fn parameters() {
    compare(Cluster::shared(), "parameters", Merging::Cases).await;
}

#[tokio::test]
async fn framing() {
    compare(Cluster::shared(), "framing", Merging::Cases).await;
}

#[tokio::test]
async fn transport() {
    compare(Cluster::shared(), "transport", Merging::Cases).await;
}

#[tokio::test]
async fn request_faults() {
    compare(Cluster::shared(), "request-faults", Merging::Neighbours).await;
}

#[tokio::test]
async fn item_faults() {
    compare(Cluster::shared(), "item-faults", Merging::Cases).await;
}

#[tokio::test]
async fn replies() {
    compare(Cluster::shared(), "replies", Merging::Cases).await;
}

#[tokio::test]
async fn documents() {
    compare(Cluster::shared(), "documents", Merging::Cases).await;
}

#[tokio::test]
async fn elasticsearch() {
    compare(Cluster::shared(), "elasticsearch", Merging::Cases).await;
}

#[tokio::test]
async fn roles() {
    compare(Cluster::shared(), "roles", Merging::Cases).await;
}

#[tokio::test]
async fn strict_node() {
    let settings =
        &["http.max_content_length=100kb", "rest.action.multi.allow_explicit_index=false"];
    let node = Node::start(Port::Strict, settings);
    compare(node.cluster, "strict-node", Merging::Neighbours).await;
}

/// What a table must be seen to merge. A proxy that merged nothing would pass every comparison.
#[derive(Clone, Copy, PartialEq)]
enum Merging {
    /// The cases are bad requests, which the proxy is free to keep out of batches.
    Neighbours,
    Cases,
}

async fn compare(cluster: Cluster, table: &str, merging: Merging) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/real/cases/{table}.txt"));
    // OpenSearch's `logstash` role covers only some names.
    let prefix = unique_name(&format!("{table}-beat"));
    let cases = case::read_table(&path, &prefix);
    let suite = format!("differential {table}");
    let cases = Features::of(cluster).await.select(&suite, cases, |it| (&it.name, &it.needs));
    if cases.is_empty() {
        return;
    }
    let about = cluster.about().await;
    let release = about["version"].as_str().expect("a version");
    let mut routes =
        [Route::open(cluster, &["--max-in-flight", "1"]).await, Route::open(cluster, &[]).await];

    let mut accounts = HashMap::new();
    for role in cases.iter().filter_map(|case| case.role).collect::<HashSet<_>>() {
        accounts.insert(role, Account::create(cluster, role, &prefix).await);
    }
    let mut faults = Vec::new();
    for case in &cases {
        let login =
            case.role.map(|role| &*accounts[&role].login).or(cluster.access.login.as_deref());
        let mut report = |fault: String| {
            faults.push(format!("{}\n  sent: {:?}\n{fault}", case.name, case.request));
        };
        fixture::set_up(cluster, case).await;
        let reply = log_in(&case.request, login).try_send(cluster.bare).await;
        let direct = Outcome::new(reply, &fixture::collect(cluster, case).await, &case.index);
        let is_recorded = release.starts_with(RECORDED_RELEASE) || case.is_for_a_secured_server();
        if is_recorded && !direct.meets(&case.expected) {
            report(format!("  expected: {:?}\n  direct: {direct}", case.expected));
        }
        for (run, route) in (1..).zip(&mut routes) {
            for fault in route.check(cluster, &case.rerun(run), login, &direct).await {
                report(format!("  proxy flags: {:?}\n  {fault}", route.flags));
            }
        }
    }
    for account in accounts.into_values() {
        account.remove(cluster).await;
    }
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n\n"));

    for route in routes {
        let (flags, shared) = (route.flags, route.shared_cases);
        let merged = route.proxy.metric("bulkweir_merged_requests_total").await;
        let total = cases.len();
        println!("{table} {flags:?}: {shared} of {total} cases were seen to share a batch");
        assert!(merged > 0.0, "nothing was merged with flags {flags:?}");
        assert!(
            merging == Merging::Neighbours || shared > 0,
            "no case shared a batch with flags {flags:?}"
        );
    }
}

fn log_in(request: &Request, login: Option<&str>) -> Request {
    login.into_iter().fold(request.clone(), |request, login| request.header("Authorization", login))
}

/// A proxy, with a gate between it and the cluster.
struct Route {
    proxy: Proxy,
    gate: Gate,
    flags: &'static [&'static str],
    shared_cases: usize,
}

impl Route {
    async fn open(cluster: Cluster, flags: &'static [&'static str]) -> Self {
        let gate = Gate::open(cluster.bare).await;
        let proxy = Serve::upstream(&gate.url()).args(flags).start().await;
        Self { proxy, gate, flags, shared_cases: 0 }
    }

    /// Runs the case through the proxy and describes whatever went wrong.
    async fn check(
        &mut self,
        cluster: Cluster,
        case: &Case,
        login: Option<&str>,
        direct: &Outcome,
    ) -> Vec<String> {
        fixture::set_up(cluster, case).await;
        let (reply, neighbours) = self.send_in_a_crowd(case, login).await;
        let stored = fixture::collect(cluster, case).await;
        let proxied = Outcome::new(reply, &stored, &case.index);

        let upstream_requests = self.gate.take_requests();
        let is_shared = |sent: &String| {
            let is_there = |source: &String| sent.contains(source);
            sent.contains(neighbours::FIELD) && case.last_source.as_ref().is_some_and(is_there)
        };
        self.shared_cases += usize::from(upstream_requests.iter().any(is_shared));

        let agrees = match &case.refused_by_proxy {
            Some(refusal) => proxied.meets(refusal) && proxied.stored_nothing(),
            None => proxied.repeats(direct),
        };
        let difference = (!agrees).then(|| format!("direct: {direct}\n  proxied: {proxied}"));
        let harm =
            neighbours.iter().find_map(|(neighbour, reply)| neighbour.check(reply, &stored).err());
        difference.into_iter().chain(harm).collect()
    }

    /// With the gate shut, the first neighbours fill the proxy's slots, and the case queues with
    /// neighbours on both sides of it. The pauses only make that order likely.
    async fn send_in_a_crowd(
        &self,
        case: &Case,
        login: Option<&str>,
    ) -> (Answer, Vec<(Neighbour, Answer)>) {
        const AHEAD: usize = 10;
        const BEHIND: usize = 2;
        const PAUSE: Duration = Duration::from_millis(8);
        let proxy = self.proxy.addr;
        let post = async |request: &Request| {
            let mut connection = Connection::open(proxy).await.unwrap();
            // The proxy may refuse a body before its end. The reply tells.
            let _ = connection.write(&log_in(request, login).encode(proxy)).await;
            connection
        };

        let shut = self.gate.shut().await;
        let mut waiting = Vec::new();
        let mut join = async |numbers| {
            for number in numbers {
                let neighbour = Neighbour::new(case, number);
                waiting.push((post(&neighbour.request).await, neighbour));
            }
            sleep(PAUSE).await;
        };
        join(0..AHEAD).await;
        eventually("a neighbour reaches the gate", async || self.gate.is_holding()).await;
        let mut connection = post(&case.request).await;
        sleep(PAUSE).await;
        join(AHEAD..AHEAD + BEHIND).await;
        drop(shut);

        let mut neighbours = Vec::new();
        for (mut connection, neighbour) in waiting {
            neighbours.push((neighbour, connection.reply().await));
        }
        (connection.reply().await, neighbours)
    }
}

type Answer = Result<Reply, Failure>;
