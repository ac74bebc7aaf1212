//! Forward proxies, and gateways that route by host.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::message::{self, Outcome};
use bulkweir_loadtest::node::Node;
use bulkweir_loadtest::server::Server;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::bodies::documents;
use crate::certificates::Authority;
use crate::rig::{HOLDS, Rig, elasticsearch};
use crate::support::{Request, Serve, eventually};

/// No resolver knows this name, and only the forward proxy is asked for it.
const CLUSTER: &str = "cluster.invalid:9200";
const LOGIN: &str = "user:hush%40hush";
const ENCODED_LOGIN: &str = "dXNlcjpodXNoQGh1c2g=";

/// Wants [`LOGIN`], and takes every call and tunnel to one address, whichever it names.
#[derive(Clone)]
struct ForwardProxy {
    address: SocketAddr,
    request_lines: Arc<Mutex<Vec<String>>>,
    refuses: Arc<AtomicBool>,
}

impl ForwardProxy {
    async fn start(to: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (request_lines, refuses) = Default::default();
        let proxy = Self { address: listener.local_addr().unwrap(), request_lines, refuses };
        let shared = proxy.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(shared.clone().serve(BufReader::new(stream), to));
            }
        });
        proxy
    }

    /// Serves one call, or one tunnel.
    async fn serve(self, mut client: BufReader<TcpStream>, to: SocketAddr) -> std::io::Result<()> {
        let mut head = String::new();
        while client.read_line(&mut head).await? > 2 {}
        let line = head.lines().next().unwrap_or_default();
        self.request_lines.lock().unwrap().push(line.into());
        if self.refuses.load(Relaxed) || !head.contains(&format!(": Basic {ENCODED_LOGIN}\r\n")) {
            let refusal = "HTTP/1.1 407 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
            client.write_all(refusal.as_bytes()).await?;
            return client.read_to_end(&mut Vec::new()).await.map(drop);
        }
        let mut node = TcpStream::connect(to).await?;
        if line.starts_with("CONNECT ") {
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        } else if let Some((method, rest)) = head.split_once("http://") {
            let rest = rest[rest.find('/').unwrap()..].trim_end();
            node.write_all(format!("{method}{rest}\r\nconnection: close\r\n\r\n").as_bytes())
                .await?;
        }
        copy_bidirectional(&mut client, &mut node).await.map(drop)
    }

    fn url(&self) -> String {
        format!("http://{LOGIN}@{}", self.address)
    }

    fn has_seen(&self, start: &str) -> bool {
        self.request_lines.lock().unwrap().iter().any(|line| line.starts_with(start))
    }
}

/// An empty variable counts as unset, so this hides those of the developer's shell.
fn without_variables(serve: Serve) -> Serve {
    let names = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"].into_iter();
    names.fold(serve, |serve, name| serve.env(name, "").env(&name.to_uppercase(), ""))
}

/// A node that only a forward proxy reaches, which `variable` names.
async fn behind_proxy(scheme: &str, variable: &str, toml: &str) -> (Rig, ForwardProxy) {
    let (node, authority) = (Node::start(elasticsearch()).unwrap(), Authority::new());
    let front = authority.sign("cluster.invalid").front(node.address(), None).await;
    let secured = front.strip_prefix("https://").unwrap().parse().unwrap();
    let forward =
        ForwardProxy::start(if scheme == "https" { secured } else { node.address() }).await;
    let serve = without_variables(Serve::upstream(&format!("{scheme}://{CLUSTER}")))
        .env(variable, forward.url())
        .env("SSL_CERT_FILE", &authority.file)
        .config(&format!("log = 'debug'\n{toml}"));
    (Rig { proxy: serve.start().await, node }, forward)
}

#[track_caller]
fn assert_keeps_secret(text: &str) {
    assert!(!text.contains("hush") && !text.contains(ENCODED_LOGIN), "{text}");
}

#[tokio::test]
async fn plain_calls_pings_and_discovery_go_to_the_forward_proxy_as_whole_urls() {
    let toml = "discover = '*.invalid'";
    let (rig, forward) = behind_proxy("http", "BULKWEIR_UPSTREAM_PROXY", toml).await;
    assert!(rig.gives_ids(&documents("a", 2)).await);
    assert_eq!(rig.send(&Request::get("/t/_count")).await.json()["count"], 2);
    for (method, path) in [("POST", "/t/_bulk"), ("OPTIONS", "/ "), ("GET", "/_nodes/http")] {
        let line = format!("{method} http://{CLUSTER}{path}");
        eventually(&line, async || forward.has_seen(&line)).await;
    }
    assert_keeps_secret(&format!("{}{}", rig.proxy.log(), rig.proxy.status().await));
}

#[tokio::test]
async fn https_goes_through_a_tunnel_that_hides_the_proxys_login_from_the_cluster() {
    let (rig, forward) = behind_proxy("https", "https_proxy", "").await;
    assert!(rig.gives_ids(&documents("a", 2)).await);
    assert!(forward.has_seen(&format!("CONNECT {CLUSTER} ")) && !forward.has_seen("POST"));
    assert!(rig.node.requests().iter().all(|it| it.header("proxy-authorization").is_none()));
    assert!(rig.proxy.log().contains(&format!("proxy={}", forward.address)));
    assert_keeps_secret(&rig.proxy.log());
}

#[tokio::test]
async fn a_write_that_the_forward_proxy_refuses_is_held_as_never_sent() {
    for (scheme, variable) in [("http", "HTTP_PROXY"), ("https", "ALL_PROXY")] {
        let (rig, forward) = behind_proxy(scheme, variable, HOLDS).await;
        forward.refuses.store(true, Relaxed);
        // With no look-up it has no ids, so it is repeated only if it is known not to have been sent.
        let held = rig.submit(&documents("a", 1)).await;
        let cause =
            format!("authorization required, through the forward proxy {}", forward.address);
        for (request, status) in [(Request::get("/"), 502), (documents("b", 1).agent("hasty"), 429)]
        {
            let reply = rig.send(&request).await;
            assert!(reply.status == status && reply.text().contains(&cause), "{reply:?}");
            assert_keeps_secret(&reply.text());
        }
        forward.refuses.store(false, Relaxed);
        held.reply().await.assert_items(&[201]);
        assert_eq!(rig.batches().len(), 1);
        assert_keeps_secret(&format!("{}{}", rig.proxy.log(), rig.proxy.status().await));
    }
}

#[tokio::test]
async fn what_is_left_of_a_refused_body_goes_to_no_other_node() {
    let node = Node::start(elasticsearch()).unwrap();
    let forward = ForwardProxy::start(node.address()).await;
    let serve = without_variables(Serve::upstream(&format!("http://{CLUSTER},{}", node.url())));
    let proxy = serve.env("HTTP_PROXY", forward.url()).start().await;
    let search = Request::get("/_search").json(&json!({"size": 0})).chunked(5);
    assert_eq!(search.send(proxy.addr).await.status, 200);
    forward.refuses.store(true, Relaxed);
    for _ in 0..4 {
        search.send(proxy.addr).await;
    }
    let mut searches = node.requests().into_iter().filter(|it| it.path() == "/_search");
    assert!(searches.all(|it| it.body == search.body));
}

#[tokio::test]
async fn stray_variables_leave_a_cluster_on_loopback_alone() {
    let node = Node::start(elasticsearch()).unwrap();
    let forward = ForwardProxy::start(node.address()).await;
    let serve = without_variables(Serve::upstream(&node.url()))
        .env("HTTP_PROXY", forward.url())
        .env("ALL_PROXY", format!("socks5://{LOGIN}@{}", forward.address));
    let proxy = serve.start().await;
    documents("a", 1).send(proxy.addr).await.assert_items(&[201]);
    assert!(!forward.has_seen(""));
    assert!(proxy.log().contains("ALL_PROXY is ignored"));
    assert_keeps_secret(&proxy.log());
}

#[tokio::test]
async fn check_names_the_forward_proxy_and_never_its_password() {
    let node = Node::start(elasticsearch()).unwrap();
    let forward = ForwardProxy::start(node.address()).await;
    for (url, expected_code, phrase) in [
        (forward.url(), 0, "reached through the forward proxy"),
        (forward.url().replace("user", "other"), 1, "proxy authorization required"),
        (forward.url().replace("%40", "@"), 2, "percent-encoded"),
        (forward.url().replace("http", "socks5"), 2, "`upstream_proxy`"),
    ] {
        let check = Serve::check().args(["--upstream", &node.url(), "--upstream-proxy", &url]);
        let (code, text) = check.output().await;
        assert!(code == expected_code && text.contains(phrase), "{code}: {text}");
        assert_keeps_secret(&text);
    }
}

#[tokio::test]
async fn a_gateway_that_routes_by_host_gets_it_on_every_call() {
    let node = Node::start(elasticsearch()).unwrap();
    let endpoint = Arc::new(Endpoint::new(&node.url()).unwrap());
    let handler = move |request: message::Request| {
        let endpoint = endpoint.clone();
        async move {
            match request.header("host") {
                Some("es.example") => Outcome::Reply(endpoint.send(&request).await.unwrap()),
                _ => Outcome::Reply(message::Reply::new(404, "no such site")),
            }
        }
    };
    let gateway = Server::start(([127, 0, 0, 1], 0).into(), handler).unwrap();
    let serve = Serve::upstream(&format!("http://{}", gateway.address));
    let rig = Rig { proxy: serve.args(["--upstream-host", "es.example"]).start().await, node };
    assert!(rig.gives_ids(&documents("a", 2)).await);
    rig.send(&documents("b", 1).query("refresh=wait_for")).await.assert_items(&[201]);
    assert_eq!(rig.send(&Request::get("/t/_count")).await.json()["count"], 3);
}

#[tokio::test]
async fn the_certificate_must_have_the_hosts_name_unless_another_is_set() {
    let (node, authority) = (Node::start(elasticsearch()).unwrap(), Authority::new());
    let url = authority.sign("es.example").front(node.address(), None).await;
    for (toml, status) in [
        ("upstream_host = 'es.example:443'", 200),
        ("upstream_host = 'other.example'", 502),
        ("upstream_host = 'other.example'\nupstream_tls_name = 'es.example'", 200),
        ("upstream_host = 'es.example'\nupstream_tls_name = '127.0.0.1'", 502),
    ] {
        let serve = Serve::upstream(&url).env("BULKWEIR_CA_FILE", &authority.file).config(toml);
        let proxy = serve.start().await;
        assert_eq!(Request::get("/").send(proxy.addr).await.status, status, "{toml}");
    }
}
