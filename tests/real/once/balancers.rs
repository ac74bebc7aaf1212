//! A client that times out behind haproxy or nginx, while the node's replies stall.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command};
use std::time::Duration;

use tempfile::{TempDir, tempdir};
use tokio::time::{sleep, timeout};

use super::{count, documents};
use crate::clients::install;
use crate::cluster::{Cluster, report, unique_name};
use crate::support::{Gateway, Proxy, Request, Serve, eventually};

const HAPROXY: &str = include_str!("../../../config/haproxy.cfg");
const NGINX: &str = include_str!("../../../config/nginx.conf");
const DOCUMENTS: usize = 42;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(4);
/// With none, the re-send can overtake the closing of the first connection, which is an edge.
const BACKOFF: Duration = Duration::from_millis(250);
const STALL: Duration = Duration::from_secs(20);
/// Only this client's hold ends before its timeout.
const PROFILE: &str = "[[profile]]\nuser_agent = 'known'\nhold = '3s'";

struct Balancer {
    addr: SocketAddr,
    child: Child,
    _directory: TempDir,
}

impl Balancer {
    /// `replicas` are the addresses for clients and for checks.
    async fn start(sample: &str, replicas: [(SocketAddr, SocketAddr); 2]) -> Self {
        let addr = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut text = sample.replace("0.0.0.0:9201", &addr.to_string());
        for (name, (serves, admin)) in ["bulkweir-a:9201", "bulkweir-b:9201"].iter().zip(replicas) {
            let checked = format!("{serves} port {}", admin.port());
            text = text.replace(&format!("{name} port 9202"), &checked);
            text = text.replace(name, &serves.to_string());
        }
        let directory = tempdir().unwrap();
        let path = directory.path().join("config");
        let mut command = match sample == NGINX {
            true => {
                let kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
                let paths = kinds.map(|kind| format!("{kind}_temp_path {kind};")).concat();
                let process =
                    "daemon off; master_process off; pid pid; error_log stderr; events {}";
                text = format!("{process} http {{ access_log off; {paths}\n{text} }}");
                let mut command = program("nginx");
                command.args(["-e", "stderr", "-p"]).arg(directory.path()).arg("-c");
                command
            }
            false => {
                let mut command = program("haproxy");
                command.args(["-db", "-q", "-n", "100", "-f"]);
                command
            }
        };
        fs::write(&path, text).unwrap();
        let child = command.arg(&path).spawn().unwrap();
        let balancer = Self { addr, child, _directory: directory };
        eventually("it listens", async || Request::get("/_nodes").try_send(addr).await.is_ok())
            .await;
        balancer
    }
}

fn program(name: &str) -> Command {
    let home = install(name);
    let libraries = ["usr/lib", "lib"]
        .map(|it| home.join(it).join(format!("{}-linux-gnu", std::env::consts::ARCH)));
    let mut command = Command::new(home.join("usr/sbin").join(name));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command
}

impl Drop for Balancer {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Sends one bulk until it is acknowledged, and returns how many copies too many there are.
async fn duplicates(gateway: &Gateway, balancer: &Balancer, agent: &str) -> usize {
    let (cluster, index) = (Cluster::shared(), unique_name("balanced"));
    cluster.create_index(&index, 1).await;
    let request = documents(&index, DOCUMENTS).header("User-Agent", agent);
    let ship = async {
        loop {
            let reply = timeout(CLIENT_TIMEOUT, request.send(balancer.addr)).await;
            if reply.is_ok_and(|it| it.status == 200 && it.json()["errors"] == false) {
                return;
            }
            sleep(BACKOFF).await;
        }
    };
    gateway.hold_replies(true);
    let stall = async {
        // Between two timeouts. A success that the balancer takes for a client that has just left
        // is an edge.
        sleep(STALL - CLIENT_TIMEOUT / 2).await;
        gateway.hold_replies(false);
    };
    tokio::join!(ship, stall);
    let stored = count(cluster, &index).await;
    cluster.delete(&index).await;
    stored - DOCUMENTS
}

async fn proxied(sample: &str, agent: &str) -> usize {
    let gateway = Gateway::start(&Cluster::shared().url());
    let start = || Serve::upstream(&gateway.url()).config(PROFILE).start();
    let replicas: [Proxy; 2] = [start().await, start().await];
    let balancer = Balancer::start(sample, replicas.each_ref().map(|it| (it.addr, it.admin))).await;
    duplicates(&gateway, &balancer, agent).await
}

#[tokio::test(flavor = "multi_thread")]
async fn no_balancer_turns_a_timeout_into_duplicates() {
    let hiding = HAPROXY.replace("option abortonclose", "");
    assert_ne!(hiding, HAPROXY);
    let direct = async {
        let gateway = Gateway::start(&Cluster::shared().url());
        let addr: SocketAddr = gateway.url().trim_start_matches("http://").parse().unwrap();
        let unchecked = hiding.replace("option httpchk GET /readyz", "");
        duplicates(&gateway, &Balancer::start(&unchecked, [(addr, addr); 2]).await, "known").await
    };
    for name in ["haproxy", "nginx"] {
        tokio::task::block_in_place(|| install(name));
    }
    let (direct, by_default, haproxy, nginx) = tokio::join!(
        direct,
        proxied(&hiding, "known"),
        proxied(HAPROXY, "unknown"),
        proxied(NGINX, "unknown"),
    );
    report(&format!(
        "DUPLICATES direct {direct}; proxied behind default haproxy {by_default}, the haproxy \
         sample {haproxy}, the nginx sample {nginx}"
    ));
    assert!(direct > 0, "the fault makes no duplicates");
    assert_eq!([by_default, haproxy, nginx], [0; 3]);
}
