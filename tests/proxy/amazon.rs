//! Signing for Amazon's services. The keys are made up, and no test lets the credential chain reach
//! for a metadata address. `tests/signature` has botocore check the same signatures.
#![cfg(feature = "amazon")]

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use aws_lc_rs::{digest, hmac};
use bulkweir_loadtest::client::Endpoint;
use bulkweir_loadtest::message::{self, Outcome};
use bulkweir_loadtest::node::Node;
use bulkweir_loadtest::server::Server;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use tempfile::TempDir;

use crate::bodies::{MIB, documents, sized};
use crate::certificates::replace;
use crate::rig::{HOLDS, ONE_SLOT, Rig, opensearch};
use crate::support::{Request, Serve, eventually};

const SECRET: &str = "made-up-secret";
const KEYS: &str = "AWS_ACCESS_KEY_ID=FIXED AWS_SECRET_ACCESS_KEY=made-up-secret \
    AWS_SESSION_TOKEN=made-up-token";
const LENDING: &str = "lend_credentials = true\n";
const MISMATCH: &str = "The request signature we calculated does not match the signature you \
    provided. Check your AWS Secret Access Key and signing method.";
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Replaces the developer's AWS variables and files with `variables`.
fn with_aws(serve: Serve, variables: &str) -> Serve {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let unset: String =
        names.filter(|name| name.starts_with("AWS_")).map(|it| format!("unset {it};")).collect();
    serve.under_shell(&format!(
        "{unset} export AWS_EC2_METADATA_DISABLED=true AWS_CONFIG_FILE=/dev/null \
         AWS_SHARED_CREDENTIALS_FILE=/dev/null {variables}; exec \"$@\""
    ))
}

fn signing(serve: Serve, service: &str, variables: &str) -> Serve {
    with_aws(serve, variables).args(["--aws-service", service, "--aws-region", "eu-west-1"])
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(digest::digest(&digest::SHA256, bytes.as_ref()))
}

/// The access key that has signed the request as it arrived, if the signature is right.
fn signer_of(request: &message::Request, service: &str) -> Option<String> {
    let fields = request.header("authorization")?.strip_prefix("AWS4-HMAC-SHA256 ")?;
    let field = |name| fields.split(", ").find_map(|field| field.strip_prefix(name));
    let (names, time) = (field("SignedHeaders=")?, request.header("x-amz-date")?);
    let scope = format!("{}/eu-west-1/{service}/aws4_request", &time[..8]);
    let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
    let path: Vec<_> = request.path().split('/').map(encode).collect();
    let pairs = form_urlencoded::parse(request.query().as_bytes());
    let mut pairs: Vec<_> = pairs.map(|(name, value)| [encode(&name), encode(&value)]).collect();
    pairs.sort();
    let query: Vec<_> = pairs.iter().map(|pair| pair.join("=")).collect();
    let line = |name| Some(format!("{name}:{}\n", request.header(name)?));
    let headers: String = names.split(';').map(line).collect::<Option<_>>()?;
    let (method, path, query) = (&request.method, path.join("/"), query.join("&"));
    let body = sha256(&request.body);
    let canonical = format!("{method}\n{path}\n{query}\n{headers}\n{names}\n{body}");
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical));
    let mac = |key: Vec<u8>, part: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
    };
    let signature = scope.split('/').chain([&*text]).fold(format!("AWS4{SECRET}").into(), mac);
    let is_right = field("Signature=")? == hex(signature)
        && names.starts_with("host;")
        && request.header("x-amz-content-sha256") == Some(&body);
    Some(field("Credential=")?.strip_suffix(&format!("/{scope}")).filter(|_| is_right)?.into())
}

/// Stands before a node as Amazon does, and lets only rightly signed calls through.
struct Amazon {
    server: Server,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    expired_key: &'static str,
    forbids_root: bool,
    /// The status of each call that was answered in the node's place, pings apart.
    turned_away: Vec<u16>,
}

impl Amazon {
    fn start(node: &Node, service: &'static str) -> Self {
        let (node, state) = (Endpoint::new(&node.url()).unwrap(), Arc::<Mutex<State>>::default());
        let (shared, node) = (state.clone(), Arc::new(node));
        let handler = move |request: message::Request| {
            let (node, mut state) = (node.clone(), shared.lock().unwrap());
            let forbidden = |text| Some((403, json!({"message": text}).to_string()));
            let answer = match signer_of(&request, service) {
                None => forbidden(MISMATCH),
                Some(key) if key == state.expired_key => {
                    forbidden("The security token included in the request is expired")
                }
                Some(_) if state.forbids_root && request.path() == "/" => forbidden("Forbidden"),
                Some(_) if service == "aoss" && request.path() == "/" => Some((404, String::new())),
                Some(_) => None,
            };
            let counted = answer.as_ref().filter(|_| request.method != "OPTIONS");
            state.turned_away.extend(counted.map(|(status, _)| status));
            async move {
                match answer {
                    Some((status, body)) => Outcome::Reply(message::Reply::new(status, body)),
                    None => node.send(&request).await.map_or(Outcome::Close, Outcome::Reply),
                }
            }
        };
        Self { server: Server::start(([127, 0, 0, 1], 0).into(), handler).unwrap(), state }
    }

    fn url(&self) -> String {
        format!("http://{}", self.server.address)
    }

    fn count(&self, status: u16) -> usize {
        self.state.lock().unwrap().turned_away.iter().filter(|it| **it == status).count()
    }
}

async fn rig(service: &'static str, variables: &str, toml: &str) -> (Rig, Amazon) {
    let node = Node::start(opensearch()).unwrap();
    let amazon = Amazon::start(&node, service);
    let serve = signing(Serve::upstream(&amazon.url()), service, variables).config(toml);
    (Rig { proxy: serve.start().await, node }, amazon)
}

/// A profile whose `credential_process` prints a file, and counts its runs.
struct Source(TempDir);

impl Source {
    fn new() -> Self {
        let source = Self(TempDir::new().unwrap());
        let (runs, output) = (source.file("runs"), source.file("output"));
        let process = format!("echo >> {runs:?} && cat {output:?}");
        replace(&source.file("config"), format!("[default]\ncredential_process = {process}\n"));
        source
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn variables(&self) -> String {
        format!("AWS_CONFIG_FILE={:?}", self.file("config"))
    }

    fn offer(&self, key: &str, seconds: u64) {
        let end = humantime::format_rfc3339(SystemTime::now() + Duration::from_secs(seconds));
        let output = json!({
            "Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET,
            "SessionToken": "made-up-token", "Expiration": end.to_string(),
        });
        replace(&self.file("output"), output.to_string());
    }

    fn runs(&self) -> usize {
        std::fs::read(self.file("runs")).map_or(0, |runs| runs.len())
    }
}

fn last_key(rig: &Rig) -> String {
    let header = rig.batches().pop().unwrap().header("authorization").unwrap().to_owned();
    header.split(['=', '/']).nth(1).unwrap().into()
}

#[tokio::test]
async fn merged_batches_look_ups_and_polls_are_signed() {
    for (service, gzip) in [("es", false), ("aoss", true)] {
        let node = Node::start(opensearch()).unwrap();
        let amazon = Amazon::start(&node, service);
        let serve = signing(Serve::upstream(&amazon.url()), service, KEYS)
            .args(["--poll-interval", "1s"])
            .config(&format!("{LENDING}{ONE_SLOT}upstream_gzip = {gzip}\nlog = 'debug'"));
        let rig = Rig { proxy: serve.start().await, node };
        for reply in rig.together([&documents("a", 100), &documents("b", 100)]).await {
            reply.assert_items(&[201; 100]);
        }
        let [batch] = &rig.batches()[..] else { panic!("not merged") };
        assert_eq!(batch.header("content-encoding").is_some(), gzip);
        assert_eq!(batch.header("x-amz-security-token"), Some("made-up-token"));
        rig.send(&sized([2 * MIB])).await.assert_items(&[201]);
        assert_eq!(rig.proxy.target("t").await["protected"], true);
        let is_poll = |it: &message::Request| it.path().starts_with("/_nodes");
        eventually("a poll", async || rig.node.requests().iter().any(is_poll)).await;
        assert_eq!(amazon.count(403), 0);
        assert!(!format!("{}{}", rig.proxy.log(), rig.proxy.status().await).contains("made-up"));
    }
}

#[tokio::test]
async fn forwarded_calls_are_signed_whatever_their_path_and_framing() {
    let (rig, amazon) = rig("es", KEYS, LENDING).await;
    let search = Request::get("/_search").json(&json!({"query": {"match_all": {}}}));
    for request in [
        Request::get("/%3Clogs-%7Bnow%2Fd%7D%3E/_search?q=a%3Ab+c&pretty&a=*"),
        Request::get("/a,b*/_count"),
        Request::new("HEAD", "/t"),
        search.clone(),
        search.clone().gzipped().chunked(5),
        search.body(format!("{{}}{}", " ".repeat(3 * MIB))).chunked(MIB / 3),
    ] {
        rig.send(&request).await;
        assert_eq!(amazon.count(403), 0, "{}", request.target);
        let seen = rig.node.requests().pop().unwrap();
        assert!(seen.target == request.target && seen.body == request.body, "{}", request.target);
    }
}

#[tokio::test]
async fn a_forwarded_body_is_held_within_the_budget() {
    let (rig, _amazon) = rig("es", KEYS, &format!("{LENDING}memory = '16MiB'")).await;
    let of_size = |bytes| Request::get("/_search").json(&json!({})).body(" ".repeat(bytes) + "{}");
    for request in [of_size(17 * MIB), of_size(17 * MIB).chunked(MIB)] {
        let reply = rig.send(&request).await;
        assert!(reply.status == 413 && reply.text().contains("`memory`"), "{reply:?}");
    }
    assert!(rig.node.requests().iter().all(|it| it.body.is_empty()));
    // Together they are more than the budget, so each must give its part back.
    for _ in 0..6 {
        assert_eq!(rig.send(&of_size(3 * MIB)).await.status, 200);
    }
}

#[tokio::test]
async fn the_signature_is_lent_as_any_login_is() {
    let count = || Request::get("/_count");
    let (unlent, _amazon) = rig("es", KEYS, "").await;
    for request in [count(), documents("a", 1)] {
        assert_eq!(unlent.send(&request).await.status, 403);
    }
    assert!(unlent.batches().is_empty() && !unlent.node.requests().is_empty());

    let (lent, _amazon) = rig("es", KEYS, LENDING).await;
    assert_eq!(lent.send(&count()).await.status, 200);
    assert_eq!(lent.send(&count().header("Authorization", "Basic YTpi")).await.status, 403);
    assert_eq!(lent.send(&count().header("Origin", "http://page.example")).await.status, 401);
}

#[tokio::test]
async fn each_try_is_signed_for_its_host_and_no_serverless_endpoint_is_ejected() {
    let node = Node::start(opensearch()).unwrap();
    let [first, second] = ["aoss"; 2].map(|service| Amazon::start(&node, service));
    // Once one address has answered as a node would, a 404 from another usually ejects that one.
    first.state.lock().unwrap().forbids_root = true;
    let serve = Serve::upstream(&format!("{},{}", first.url(), second.url()));
    let rig = Rig { proxy: signing(serve, "aoss", KEYS).config(LENDING).start().await, node };
    for _ in 0..4 {
        rig.send(&documents("a", 1)).await.assert_items(&[201]);
    }
    assert!(first.count(403) > 0 && second.count(404) > 0);
    assert!(!rig.proxy.log().contains("ejected"), "{}", rig.proxy.log());
    first.server.stop().await;
    for _ in 0..4 {
        rig.send(&documents("b", 1)).await.assert_items(&[201]);
    }
    assert_eq!(second.count(403), 0);
}

#[tokio::test]
async fn credentials_are_cached_and_replaced_before_they_expire() {
    let source = Source::new();
    source.offer("OLD", 20);
    let (rig, _amazon) = rig("es", &source.variables(), &format!("{LENDING}{HOLDS}")).await;
    let write = async || {
        rig.send(&documents("a", 1)).await.assert_items(&[201]);
        last_key(&rig)
    };
    assert_eq!(write().await, "OLD");
    source.offer("NEW", 3600);
    eventually("the new key", async || write().await == "NEW").await;
    let runs = source.runs();
    for _ in 0..5 {
        assert_eq!(write().await, "NEW");
    }
    assert_eq!(source.runs(), runs);
}

#[tokio::test]
async fn a_write_waits_out_a_failing_chain_and_a_key_that_amazon_calls_expired() {
    let source = Source::new();
    let (rig, amazon) = rig("es", &source.variables(), &format!("{LENDING}{HOLDS}")).await;
    let held = rig.submit(&documents("a", 1)).await;
    rig.proxy.until_logged("cannot load AWS credentials").await;
    source.offer("OLD", 3600);
    held.reply().await.assert_items(&[201]);

    amazon.state.lock().unwrap().expired_key = "OLD";
    let held = rig.submit(&documents("b", 1)).await;
    eventually("a refusal", async || amazon.count(403) > 0).await;
    source.offer("NEW", 3600);
    held.reply().await.assert_items(&[201]);
    assert_eq!((rig.batches().len(), &*last_key(&rig)), (2, "NEW"));
}

#[tokio::test]
async fn without_credentials_nothing_is_sent_and_the_client_is_told_why() {
    let (rig, amazon) = rig("es", "", &format!("{LENDING}{HOLDS}")).await;
    for (request, status) in [(Request::get("/"), 502), (documents("a", 1).agent("hasty"), 429)] {
        let reply = rig.send(&request).await;
        assert_eq!(reply.status, status, "{reply:?}");
        assert!(
            reply.text().contains("no AWS credentials to sign with: none were found"),
            "{reply:?}"
        );
    }
    assert!(amazon.count(403) == 0 && rig.node.requests().is_empty());
}

fn signed_by_client(request: Request) -> Request {
    (request.header("Authorization", "AWS4-HMAC-SHA256 Credential=CLIENT, Signature=0"))
        .header("X-Amz-Date", "20270101T000000Z")
        .header("X-Amz-Security-Token", "the-clients")
}

#[tokio::test]
async fn a_client_that_signs_for_the_proxys_host_is_told_so() {
    let node = Node::start(opensearch()).unwrap();
    let amazon = Amazon::start(&node, "es");
    let proxy = with_aws(Serve::upstream(&amazon.url()), "").start().await;
    let host = amazon.server.address.to_string();
    for request in [Request::get("/"), documents("a", 1)].map(signed_by_client) {
        let reply = request.send(proxy.addr).await;
        assert!(
            reply.status == 403 && reply.text().contains(&format!("sign for {host}")),
            "{reply:?}"
        );
        // With the right `Host`, the cause is another, and Amazon's words stay.
        let reply = request.header("Host", &host).send(proxy.addr).await;
        assert_eq!(reply.json()["message"], MISMATCH);
    }
}

#[tokio::test]
async fn a_signature_for_the_proxys_host_is_replaced_only_with_lending() {
    let (lent, _amazon) = rig("es", KEYS, &format!("{LENDING}{ONE_SLOT}")).await;
    let [first, second] = ["a", "b"].map(|tag| signed_by_client(documents(tag, 1)));
    for reply in lent.together([&first, &second]).await {
        reply.assert_items(&[201]);
    }
    assert_eq!((lent.batches().len(), &*last_key(&lent)), (1, "FIXED"));
    let count = || signed_by_client(Request::get("/_count"));
    assert_eq!(lent.send(&count()).await.status, 200);
    assert_eq!(lent.send(&count().header("Origin", "http://page.example")).await.status, 401);
    assert_eq!(lent.send(&count().header("Host", "es.example")).await.status, 403);

    let (unlent, _amazon) = rig("es", KEYS, "").await;
    assert_eq!(unlent.send(&count()).await.status, 403);
}

#[tokio::test]
async fn amazons_refusal_of_the_proxys_signature_is_not_quoted_to_a_client() {
    let (rig, _amazon) = rig("es", &format!("{KEYS} AWS_SECRET_ACCESS_KEY=wrong"), LENDING).await;
    for request in [documents("a", 1), Request::get("/_count")] {
        let reply = rig.send(&request).await;
        assert_eq!(reply.status, 403);
        let text = reply.text();
        assert!(text.contains("secret key") && !text.contains(MISMATCH), "{text}");
    }
}

#[tokio::test]
async fn check_takes_serverless_and_names_a_refused_signature() {
    let node = Node::start(opensearch()).unwrap();
    let amazon = Amazon::start(&node, "aoss");
    for (service, variables, expected_code, phrase) in [
        ("aoss", KEYS, 0, "answers as Amazon's Serverless"),
        ("es", KEYS, 1, "refuses the proxy's signature"),
        ("aoss", "", 1, "no AWS credentials"),
    ] {
        let check = signing(Serve::check().args(["--upstream", &amazon.url()]), service, variables);
        let (code, text) = check.output().await;
        assert!(code == expected_code && text.contains(phrase), "{code}: {text}");
        assert!(!text.contains("made-up"), "{text}");
    }
}

#[tokio::test]
async fn the_settings_find_the_region_or_say_what_is_wrong() {
    let node = Node::start(opensearch()).unwrap();
    let named = "aws_service = 'es'\nupstream_host = 'logs.ap-south-1.es.amazonaws.com'";
    for (toml, variables, expected_code, phrase) in [
        ("aws_service = 'es'", "AWS_REGION=us-east-2", 0, "signed for es in us-east-2"),
        (named, "AWS_REGION=us-east-2", 0, "signed for es in ap-south-1"),
        ("aws_service = 'es'", "", 2, "`aws_region`"),
        ("aws_service = 's3'", "", 2, "aoss for Serverless"),
        ("aws_region = 'us-east-2'", "", 2, "needs `aws_service`"),
        (named, "BULKWEIR_API_KEY=key", 2, "keep one login"),
        (&format!("{named}\n{LENDING}listen = '0.0.0.0:0'"), "", 2, "on loopback"),
    ] {
        let check = Serve::check().args(["--upstream", &node.url()]);
        let (code, text) =
            with_aws(check, &format!("{KEYS} {variables}")).config(toml).output().await;
        assert!(code == expected_code && text.contains(phrase), "{toml} gave {code}: {text}");
    }
}
