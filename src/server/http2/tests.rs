//! What needs a short timeout, or two events in one turn of the connection's task.

use std::convert::Infallible;

use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::oneshot;

use super::*;
use crate::memory::keeping;
use crate::message::Body;

const SHORT: Duration = Duration::from_millis(50);
const LONG: Duration = Duration::from_secs(600);
/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

const PREFACE_AND_SETTINGS: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// `GET /` on stream 1.
const GET: &[u8] = b"\0\0\x03\x01\x05\0\0\0\x01\x82\x86\x84";
const RESET: &[u8] = b"\0\0\x04\x03\0\0\0\0\x01\0\0\0\x08";

/// Serves a connection on which `respond` answers the only request.
fn connect(
    idle_timeout: Duration,
    unread_timeout: Duration,
    respond: impl Future<Output = Body> + Send + 'static,
) -> (DuplexStream, impl Future<Output = ()>) {
    let (client, server) = duplex(1024 * 1024);
    let respond = Mutex::new(Some(respond));
    let handler = service_fn(move |_: Request<Incoming>| {
        let respond = respond.lock().take().unwrap();
        async { Ok::<_, Infallible>(Response::new(respond.await)) }
    });
    let further_streams = Arc::new(Semaphore::new(0));
    let limits = Limits { max_head_bytes: 8192, further_streams, idle_timeout, unread_timeout };
    let serving = async move {
        let socket = Socket::new(server, false, Arc::default());
        serve(&socket, &handler, limits, &CancellationToken::new()).await;
    };
    (client, serving)
}

async fn get(client: DuplexStream) -> (Response<Incoming>, SendRequest<Empty<Bytes>>) {
    let mut builder = Builder::new(TokioExecutor::new());
    let handshake = builder.initial_stream_window_size(1024).handshake(TokioIo::new(client));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let request = Request::get("http://proxy/").body(Empty::new()).unwrap();
    (sender.send_request(request).await.unwrap(), sender)
}

#[tokio::test]
async fn an_answer_that_comes_together_with_a_reset_is_not_taken() {
    let ((answer, answered), (start, started)) = (oneshot::channel(), oneshot::channel());
    let (confirm, confirmed) = oneshot::channel();
    let (mut client, serving) = connect(LONG, LONG, async {
        start.send(()).unwrap();
        answered.await.unwrap();
        confirm.send(()).unwrap();
        Body::default()
    });
    tokio::spawn(serving);
    client.write_all(&[PREFACE_AND_SETTINGS, GET].concat()).await.unwrap();
    started.await.unwrap();
    answer.send(()).unwrap();
    client.write_all(RESET).await.unwrap();
    assert!(timeout(PATIENCE, confirmed).await.unwrap().is_err());
}

#[tokio::test]
async fn a_reply_that_gets_no_window_is_reset_and_freed() {
    let (kept, freed) = oneshot::channel::<()>();
    let (client, serving) = connect(LONG, SHORT, async { keeping(vec![0; 1 << 20], kept).into() });
    tokio::spawn(serving);
    let (reply, sender) = get(client).await;
    assert!(timeout(PATIENCE, freed).await.is_ok());
    assert!(reply.into_body().collect().await.is_err());
    assert!(!sender.is_closed());
}

#[tokio::test]
async fn a_stream_that_waits_for_its_answer_is_neither_idle_nor_unread() {
    let (client, serving) = connect(SHORT * 10, SHORT, async {
        sleep(SHORT * 10 + LINGER * 2).await;
        "late".into()
    });
    let serving = tokio::spawn(serving);
    let (reply, _sender) = get(client).await;
    assert_eq!(reply.into_body().collect().await.unwrap().to_bytes(), "late");
    timeout(PATIENCE, serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn an_idle_connection_is_closed_even_if_its_client_ignores_the_goaway() {
    const GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0";
    let (mut client, serving) = connect(SHORT, LONG, async { Body::default() });
    client.write_all(PREFACE_AND_SETTINGS).await.unwrap();
    timeout(PATIENCE, serving).await.unwrap();
    let mut frames = Vec::new();
    client.read_to_end(&mut frames).await.unwrap();
    assert!(memchr::memmem::find(&frames, GOAWAY).is_some(), "{frames:?}");
}
