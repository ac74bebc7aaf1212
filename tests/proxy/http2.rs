//! HTTP/2 from clients. Each stream is promised what an HTTP/1.1 connection is.

use std::net::SocketAddr;
use std::sync::Arc;

use bulkweir_loadtest::node::{Fault, IndexState, Keep, Settings};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::bodies::{KIB, MIB, create_in, documents, sized};
use crate::certificates::{Authority, replace};
use crate::resident::assert_peak_resident;
use crate::rig::{HOLDS, ONE_SLOT, RECEIVED, Rig, elasticsearch};
use crate::support::{PATIENCE, Reply, Request, Serve, eventually};

const DEPARTED: &str = r#"bulkweir_requests_total{outcome="departed"}"#;
const AUTHORITY: &str = "weir.example:9200";

type Body = BoxBody<Bytes, std::convert::Infallible>;
/// Dropping it resets the stream.
type Stream = AbortOnDropHandle<hyper::Result<Reply>>;

/// One connection.
struct Client {
    sender: SendRequest<Body>,
}

impl Client {
    async fn open(to: SocketAddr) -> Self {
        Self::over(TcpStream::connect(to).await.unwrap()).await
    }

    async fn over(socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Self {
        let mut builder = Builder::new(TokioExecutor::new());
        let builder = builder.initial_stream_window_size(64 * 1024);
        let (sender, connection) = builder.handshake(TokioIo::new(socket)).await.unwrap();
        tokio::spawn(connection);
        Self { sender }
    }

    /// Gives the reply once its head has come.
    fn call(
        &self,
        request: &Request,
        body: Body,
    ) -> impl Future<Output = hyper::Result<http::Response<Incoming>>> + use<> {
        let uri = format!("http://{AUTHORITY}{}", request.target);
        let mut head = http::Request::builder().method(&*request.method).uri(uri);
        for (name, value) in &request.headers {
            head = head.header(name, value);
        }
        self.sender.clone().send_request(head.body(body).unwrap())
    }

    /// A request that is `chunked` goes without a length.
    fn start(&self, request: &Request) -> Stream {
        let whole = Full::new(Bytes::from(request.body.clone()));
        let body = match request.chunk_size {
            Some(_) => BodyExt::boxed(StreamBody::new(BodyStream::new(whole))),
            None => whole.boxed(),
        };
        let replying = self.call(request, body);
        AbortOnDropHandle::new(tokio::spawn(async { read(replying.await?).await }))
    }

    async fn send(&self, request: &Request) -> Reply {
        finish(self.start(request)).await.unwrap()
    }
}

async fn read(reply: http::Response<Incoming>) -> hyper::Result<Reply> {
    let (head, body) = reply.into_parts();
    let headers = head.headers.iter();
    let headers = headers.map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()));
    let (status, headers) = (head.status.as_u16(), headers.collect());
    Ok(Reply { status, headers, body: body.collect().await?.to_bytes().into() })
}

async fn finish(stream: Stream) -> hyper::Result<Reply> {
    timeout(PATIENCE, stream).await.unwrap().unwrap()
}

/// Returns once the node has stored the request and holds its reply.
async fn stall(rig: &Rig, client: &Client, request: &Request) -> Stream {
    let before = rig.node.stats().held;
    rig.node.push_fault(Fault::HoldReply);
    let stream = client.start(request);
    rig.node.until(|model| model.stats().held > before).await.unwrap();
    stream
}

#[tokio::test]
async fn the_streams_of_one_connection_share_a_batch_and_get_their_own_items() {
    let rig = Rig::with(ONE_SLOT).await;
    let client = Client::open(rig.proxy.addr).await;
    let plug = stall(&rig, &client, &documents("plug", 1)).await;
    let requests = [documents("a", 3), documents("b", 1).gzipped(), documents("c", 2).chunked(1)];
    let streams = requests.each_ref().map(|request| client.start(request));
    rig.proxy.until_metric(RECEIVED, |received| received == 4.0).await;
    rig.node.release();

    finish(plug).await.unwrap().assert_items(&[201]);
    for (stream, (tag, count)) in streams.into_iter().zip([("a", 3), ("b", 1), ("c", 2)]) {
        let reply = finish(stream).await.unwrap();
        reply.assert_items(&vec![201; count]);
        assert_eq!(reply.header("x-elastic-product"), Some("Elasticsearch"));
        for (n, id) in reply.item_ids().iter().enumerate() {
            assert_eq!(rig.node.document("t", id).unwrap().json(), json!({"tag": tag, "n": n}));
        }
    }
    assert_eq!(rig.batches().len(), 2);

    // Both ways, more than any window.
    client.send(&sized(vec![KIB; 10_000])).await.assert_items(&[201; 10_000]);
}

#[tokio::test]
async fn a_reset_stream_is_a_client_that_left_and_its_neighbours_go_on() {
    let rig = Rig::start().await;
    let client = Client::open(rig.proxy.addr).await;
    let leaving = stall(&rig, &client, &documents("a", 3)).await;
    let staying = client.start(&documents("b", 1));
    rig.proxy.until_metric(RECEIVED, |received| received == 2.0).await;
    drop(leaving);
    rig.proxy.until_metric(DEPARTED, |departed| departed == 1.0).await;
    rig.node.release();

    finish(staying).await.unwrap().assert_items(&[201]);
    client.send(&documents("a", 3)).await.assert_items(&[201; 3]);
    assert_eq!(rig.node.count("t"), 4);
    // That success was delivered, so these are twins.
    client.send(&documents("a", 3)).await.assert_items(&[201; 3]);
    assert_eq!(rig.node.count("t"), 7);
}

#[tokio::test]
async fn a_closed_connection_leaves_the_ids_for_a_re_send_in_either_protocol() {
    let rig = Rig::start().await;
    let socket = TcpStream::connect(rig.proxy.addr).await.unwrap().into_std().unwrap();
    let client = Client::over(TcpStream::from_std(socket.try_clone().unwrap()).unwrap()).await;
    let _stream = stall(&rig, &client, &documents("a", 3)).await;
    socket.shutdown(std::net::Shutdown::Both).unwrap();
    rig.proxy.until_metric(DEPARTED, |departed| departed == 1.0).await;
    rig.node.release();

    rig.send(&documents("a", 3)).await.assert_items(&[201; 3]);
    assert_eq!(rig.node.count("t"), 3);
}

#[tokio::test]
async fn nothing_is_written_of_a_body_that_is_reset_after_whole_actions() {
    let rig = Rig::start().await;
    let client = Client::open(rig.proxy.addr).await;
    let request = sized([KIB; 40]);
    let start = stream::iter([Ok(Frame::data(Bytes::from(request.body.clone())))]);
    let body = StreamBody::new(start.chain(stream::pending()));
    let replying = client.call(&request, BodyExt::boxed(body));
    rig.proxy.until_metric("bulkweir_memory_used_bytes", |used| used > 0.0).await;
    drop(replying);
    rig.proxy.until_metric("bulkweir_memory_used_bytes", |used| used == 0.0).await;

    client.send(&documents("a", 1)).await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn the_cluster_gets_the_head_that_http1_would_have_given_it() {
    let rig = Rig::start().await;
    let client = Client::open(rig.proxy.addr).await;
    let search = Request::get("/t/_search?size=1").json(&json!({"size": 0})).chunked(1);
    for mut request in [documents("a", 1), search] {
        let headers = [("cookie", "a=1"), ("te", "trailers"), ("cookie", "b=2")];
        request.headers.extend(headers.map(|(name, value)| (name.into(), value.into())));
        assert_eq!(client.send(&request).await.status, 200);

        let path = request.target.split('?').next().unwrap();
        let seen = rig.node.requests().into_iter().rfind(|it| it.path() == path).unwrap();
        assert_eq!((seen.header("cookie"), seen.header("te")), (Some("a=1; b=2"), None));
        assert_eq!(seen.header("host"), Some(&*rig.node.address().to_string()));
        assert!(seen.body.ends_with(&request.body[request.body.len() - 8..]), "{seen:?}");
    }
}

#[tokio::test]
async fn the_authority_stands_for_host_in_sniffing_and_in_the_guard_of_a_lent_login() {
    let rig = Rig::start().await;
    let reply = Client::open(rig.proxy.addr).await.send(&Request::get("/_nodes/http")).await;
    let nodes = reply.json()["nodes"].as_object().unwrap().clone();
    assert_eq!(nodes.values().next().unwrap()["http"]["publish_address"], AUTHORITY);

    let lending = |more| {
        let serve = Serve::upstream(&rig.node.url());
        let serve = serve.config(&format!("lend_credentials = true\n{more}"));
        serve.env("BULKWEIR_API_KEY", "a2V5OnNlY3JldA==").start()
    };
    for (advertise, status) in [("", 401), ("advertise = 'weir.example:9200'", 200)] {
        let proxy = lending(advertise).await;
        let reply = Client::open(proxy.addr).await.send(&Request::get("/")).await;
        assert_eq!(reply.status, status, "{reply:?}");
    }
}

#[tokio::test]
async fn a_hang_up_resets_only_its_own_stream_and_a_failed_head_call_has_no_body() {
    let mut rig =
        Rig::with(&format!("[[profile]]\nuser_agent = 'rsyslog'\nhold = '1ms'\n{HOLDS}")).await;
    rig.node.stop().await;
    let client = Client::open(rig.proxy.addr).await;
    assert!(finish(client.start(&documents("a", 1).agent("rsyslog"))).await.is_err());
    assert_eq!(client.send(&documents("a", 1).agent("hasty")).await.status, 429);
    let reply = client.send(&Request::new("HEAD", "/")).await;
    assert_eq!((reply.status, reply.body.len()), (502, 0));
}

#[tokio::test]
async fn a_head_beyond_the_limits_gets_431() {
    let rig = Rig::with("max_header_size = '64KiB'").await;
    let with_headers = |count: usize, bytes: usize| {
        let headers = (0..count).map(|n| (format!("x-{n}"), "v".repeat(bytes))).collect();
        Request { headers, ..Request::get("/") }
    };
    let client = Client::open(rig.proxy.addr).await;
    for (count, bytes, status) in [(1, 40 * KIB, 200), (1025, 1, 431), (7, 10 * KIB, 431)] {
        let reply = client.send(&with_headers(count, bytes)).await;
        assert_eq!(reply.status, status, "{count} headers of {bytes} bytes");
    }
}

#[tokio::test]
async fn streams_that_wait_for_memory_take_little_and_stop_no_other_stream() {
    const STREAMS: usize = 120;
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    let rig = Rig::on(node, &format!("memory = '32MiB'\n{HOLDS}")).await;
    rig.node.set_index_state("t", IndexState::Stalled);
    let client = Client::open(rig.proxy.addr).await;
    let request = sized([128 * KIB; 8]);
    let flood: Vec<_> = (0..STREAMS).map(|_| client.start(&request)).collect();
    rig.proxy.until_metric("bulkweir_memory_waiters", |waiters| waiters >= 90.0).await;

    let healthy = sized([128 * KIB; 8]).at("/healthy/_bulk");
    client.send(&healthy).await.assert_items(&[201; 8]);
    assert_eq!(client.send(&Request::get("/")).await.status, 200);
    assert_peak_resident(&rig.proxy, 56 * MIB);

    rig.node.set_index_state("t", IndexState::Healthy);
    for stream in flood {
        finish(stream).await.unwrap().assert_items(&[201; 8]);
    }
    assert_eq!(rig.node.count("t"), STREAMS as u64 * 8);
}

#[tokio::test]
async fn a_reply_that_is_not_read_stays_counted_and_stops_no_other_stream() {
    let rig = Rig::start().await;
    let client = Client::open(rig.proxy.addr).await;
    let request = documents("a", 10_000);
    let unread = client.call(&request, Full::from(request.body.clone()).boxed()).await.unwrap();
    client.send(&documents("b", 1)).await.assert_items(&[201]);
    assert!(rig.proxy.metric("bulkweir_memory_used_bytes").await > MIB as f64);

    read(unread).await.unwrap().assert_items(&[201; 10_000]);
    rig.proxy.until_metric("bulkweir_memory_used_bytes", |used| used == 0.0).await;
}

#[tokio::test]
async fn streams_beyond_max_connections_are_refused_but_never_a_connections_first() {
    let rig = Rig::with(&format!("max_connections = 2\n{HOLDS}")).await;
    rig.node.set_index_state("stalled", IndexState::Stalled);
    let greedy = Client::open(rig.proxy.addr).await;
    let held: Vec<_> = (0..3).map(|_| greedy.start(&create_in("stalled"))).collect();
    rig.proxy.until_metric(RECEIVED, |received| received == 3.0).await;

    let refused = greedy.send(&documents("refused", 1)).await;
    assert_eq!((refused.status, refused.header("retry-after")), (429, Some("1")));
    assert!(refused.text().contains("`max_connections`"), "{refused:?}");
    Client::open(rig.proxy.addr).await.send(&documents("a", 1)).await.assert_items(&[201]);

    rig.node.set_index_state("stalled", IndexState::Healthy);
    for stream in held {
        finish(stream).await.unwrap().assert_items(&[201]);
    }
    greedy.send(&documents("b", 1)).await.assert_items(&[201]);
    assert_eq!(rig.node.count("t"), 2);
}

#[tokio::test]
async fn a_drain_sends_goaway_answers_open_streams_and_waits_for_no_idle_client() {
    let mut rig = Rig::start().await;
    let client = Client::open(rig.proxy.addr).await;
    let open = stall(&rig, &client, &documents("a", 5000)).await;
    // This one never confirms a GOAWAY. Its preface comes in two parts.
    let mut deaf = TcpStream::connect(rig.proxy.addr).await.unwrap();
    deaf.write_all(b"PR").await.unwrap();
    rig.send(&Request::get("/")).await;
    deaf.write_all(b"I * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
    let mut frame_head = [0; 4];
    deaf.read_exact(&mut frame_head).await.unwrap();
    assert_eq!(frame_head[3], 4, "the first frame is SETTINGS");

    rig.proxy.terminate();
    let is_refused = async || finish(client.start(&Request::get("/"))).await.is_err();
    eventually("the connection takes no new stream", is_refused).await;
    rig.node.release();
    finish(open).await.unwrap().assert_items(&[201; 5000]);
    assert!(rig.proxy.exited().await.success());
    assert!(!rig.proxy.log().contains("still busy"), "{}", rig.proxy.log());
}

#[tokio::test]
async fn tls_offers_both_protocols_also_after_a_renewal() {
    let authority = Authority::new();
    let leaf = authority.sign("127.0.0.1");
    let rig = Rig::with(&leaf.settings("tls")).await;
    let connect = async |offered: &[&str]| {
        let mut config = (**authority.connector(None).config()).clone();
        config.alpn_protocols = offered.iter().map(|it| it.as_bytes().into()).collect();
        let socket = TcpStream::connect(rig.proxy.addr).await.unwrap();
        let connector = TlsConnector::from(Arc::new(config));
        connector.connect(rig.proxy.addr.ip().into(), socket).await.unwrap()
    };
    let check = async || {
        for only in ["http/1.1", "http/1.0"] {
            assert_eq!(connect(&[only]).await.get_ref().1.alpn_protocol(), Some(only.as_bytes()));
        }
        let secured = connect(&["h2", "http/1.1"]).await;
        assert_eq!(secured.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
        Client::over(secured).await.send(&sized([MIB, 10])).await.assert_items(&[201, 201]);
    };
    check().await;
    let renewed = authority.sign("127.0.0.1");
    replace(&leaf.cert, std::fs::read(&renewed.cert).unwrap());
    replace(&leaf.key, std::fs::read(&renewed.key).unwrap());
    let applied = r#"bulkweir_reloads_total{what="keys",outcome="applied"}"#;
    rig.proxy.until_metric(applied, |applied| applied > 0.0).await;
    check().await;
}
