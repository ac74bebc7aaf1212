//! A server that gives every call the same 200, byte for byte, for replies that the simulated node
//! cannot make.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

#[derive(Default)]
struct State {
    reply: Vec<u8>,
    request_lines: Vec<String>,
}

pub struct Canned {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Canned {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let canned = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let state = canned.state.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(BufReader::new(stream), state.clone()));
            }
        });
        canned
    }

    /// Each of `headers` ends with CRLF.
    pub fn answer(&self, headers: &str, body: impl AsRef<[u8]>) {
        let length = body.as_ref().len();
        let head = format!(
            "HTTP/1.1 200 OK\r\nconnection: close\r\n{headers}content-length: {length}\r\n\r\n"
        );
        self.state.lock().unwrap().reply = [head.as_bytes(), body.as_ref()].concat();
    }

    pub fn calls_with(&self, text: &str) -> usize {
        self.state.lock().unwrap().request_lines.iter().filter(|line| line.contains(text)).count()
    }
}

async fn serve(
    mut stream: BufReader<TcpStream>,
    state: Arc<Mutex<State>>,
) -> std::io::Result<usize> {
    let mut line = String::new();
    stream.read_line(&mut line).await?;
    state.lock().unwrap().request_lines.push(line);
    let reply = state.lock().unwrap().reply.clone();
    stream.write_all(&reply).await?;
    stream.read_to_end(&mut Vec::new()).await
}
