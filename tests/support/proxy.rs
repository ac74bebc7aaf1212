//! The built `bulkweir` binary as a child process.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use serde_json::Value;
use tempfile::NamedTempFile;

use super::{PATIENCE, Request, eventually};

/// A `bulkweir serve` command line, on ports that the system picks.
pub struct Serve {
    command: Command,
    /// Kept until the proxy has read it.
    file: Option<NamedTempFile>,
    log_reader: LogReader,
}

/// What the reader of the proxy's log does once the proxy is ready.
#[derive(Clone, Copy, PartialEq)]
pub enum LogReader {
    Drains,
    Stalls,
    Leaves,
}

impl Serve {
    pub fn log_reader(self, log_reader: LogReader) -> Self {
        Self { log_reader, ..self }
    }

    /// Names no upstream: give one by flag, variable or `--config`.
    pub fn new() -> Self {
        let mut serve = Self::command("serve");
        serve
            .command
            .envs(std::env::var_os("TEST_PROXY_THREADS").map(|it| ("BULKWEIR_THREADS", it)));
        serve
            .args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"])
            // Polls would show among the calls that tests count.
            .env("BULKWEIR_POLL_INTERVAL", "0s")
    }

    /// `bulkweir check`, which takes the same settings. Run it with [`Self::output`].
    pub fn check() -> Self {
        Self::command("check")
    }

    /// `bulkweir dead-letters`. Run it with [`Self::output`].
    pub fn dead_letters() -> Self {
        Self::command("dead-letters")
    }

    fn command(name: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bulkweir"));
        // Settings in the developer's shell must not change what is tested.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"BULKWEIR_") {
                command.env_remove(name);
            }
        }
        command.arg(name);
        Self { command, file: None, log_reader: LogReader::Drains }
    }

    pub fn upstream(url: &str) -> Self {
        Self::new().args(["--upstream", url])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs the proxy at the end of a shell `script`, which must `exec "$@"`.
    pub fn under_shell(mut self, script: &str) -> Self {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", script, "sh"])
            .arg(self.command.get_program())
            .args(self.command.get_args());
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        self.command = shell;
        self
    }

    /// Adds `--config` with a file that holds `toml`.
    pub fn config(mut self, toml: &str) -> Self {
        // The variable would override a test that needs a certain number.
        if toml.lines().any(|line| line.starts_with("threads")) {
            self.command.env_remove("BULKWEIR_THREADS");
        }
        let file = self.file.insert(NamedTempFile::new().expect("a temporary file"));
        std::fs::write(&file, toml).expect("writing the settings file");
        self.command.arg("--config").arg(file.path());
        self
    }

    /// The exit code, and all that was printed.
    pub async fn output(self) -> (i32, String) {
        let run = move || {
            let Self { mut command, file: _file, .. } = self;
            command.output().expect("running the bulkweir binary")
        };
        let output = tokio::task::spawn_blocking(run).await.expect("running the command");
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
        (output.status.code().expect("an exit code"), text)
    }

    pub async fn start(self) -> Proxy {
        self.try_start()
            .await
            .unwrap_or_else(|(status, log)| panic!("the proxy did not start ({status}):\n{log}"))
    }

    /// The error holds the exit status and the log of a proxy that refused to start.
    pub async fn try_start(self) -> Result<Proxy, (ExitStatus, String)> {
        // Off the runtime, which may be serving the upstream that the proxy calls at start-up.
        tokio::task::spawn_blocking(|| self.spawn()).await.expect("starting the proxy")
    }

    fn spawn(mut self) -> Result<Proxy, (ExitStatus, String)> {
        let command = self.command.stdin(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().expect("running the bulkweir binary");
        let stderr = BufReader::new(child.stderr.take().expect("stderr is piped"));
        let log = Arc::new(Mutex::new(String::new()));
        let (announce, ready) = mpsc::channel();

        let log_reader = self.log_reader;
        let drain = thread::spawn({
            let log = Arc::clone(&log);
            move || {
                for line in stderr.split(b'\n').map_while(Result::ok) {
                    let line = String::from_utf8_lossy(&line);
                    log.lock().unwrap().extend([&line, "\n"]);
                    if let Some(ports) = address(&line, "listen=").zip(address(&line, "admin=")) {
                        let _ = announce.send(ports);
                        match log_reader {
                            LogReader::Drains => {}
                            LogReader::Stalls => thread::sleep(PATIENCE * 2),
                            LogReader::Leaves => return,
                        }
                    }
                }
            }
        });

        match ready.recv_timeout(PATIENCE) {
            Ok((addr, admin)) => Ok(Proxy { addr, admin, child, log, drain }),
            Err(cause) => {
                if cause == mpsc::RecvTimeoutError::Timeout {
                    let _ = child.kill();
                }
                let status = child.wait().expect("waiting for the proxy");
                Err((status, log.lock().unwrap().clone()))
            }
        }
    }
}

fn address(line: &str, key: &str) -> Option<SocketAddr> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.parse().ok())
}

/// A running proxy. It is killed on drop, and prints its log if the test is failing.
pub struct Proxy {
    pub addr: SocketAddr,
    pub admin: SocketAddr,
    child: Child,
    log: Arc<Mutex<String>>,
    drain: JoinHandle<()>,
}

impl Proxy {
    /// With default settings; [`Serve`] takes others.
    pub async fn start(upstream: &str) -> Self {
        Serve::upstream(upstream).start().await
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.addr)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Everything logged so far. Complete once [`Self::exited`] has returned.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// The sum of a metric's series, or of one series if given with its labels as `/metrics`
    /// prints them. An absent metric reads 0, so a test that expects 0 should also see it rise.
    pub async fn metric(&self, name: &str) -> f64 {
        let reply = Request::get("/metrics").send(self.admin).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        reply
            .text()
            .lines()
            .filter_map(|line| line.strip_prefix(name))
            .filter(|rest| rest.starts_with([' ', '{']))
            .filter_map(|rest| rest.rsplit(' ').next())
            .map(|value| value.parse::<f64>().expect("a metric's value"))
            .fold(0.0, |sum, value| sum + value)
    }

    pub async fn until_metric(&self, name: &str, reached: impl Fn(f64) -> bool) {
        let what = format!("{name} has the awaited value");
        eventually(&what, async || reached(self.metric(name).await)).await;
    }

    pub async fn status(&self) -> Value {
        Request::get("/status").send(self.admin).await.json()
    }

    /// The entry of `/status` for the target `name`, as its latest writer left it.
    pub async fn target(&self, name: &str) -> Value {
        let status = self.status().await;
        let mut targets = status["targets"].as_array().into_iter().flatten();
        let target = targets.find(|target| target["name"] == name).cloned();
        target.unwrap_or_else(|| panic!("{name} is not in {status}"))
    }

    pub async fn until_logged(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), async || self.log().contains(text)).await;
    }

    /// Sends SIGTERM and returns at once.
    pub fn terminate(&self) {
        self.signal("TERM");
    }

    pub fn signal(&self, name: &str) {
        // The shell's builtin: std has no call for it, and `kill(1)` is not on every image.
        let script = format!("kill -{name} {}", self.pid());
        let status = Command::new("sh").args(["-c", &script]).status();
        assert!(status.expect("running sh").success(), "{script}");
    }

    /// Sends SIGKILL and waits until the process is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("asking after the proxy")
    }

    pub async fn exited(&mut self) -> ExitStatus {
        eventually("the proxy exits", async || self.drain.is_finished()).await;
        self.child.wait().expect("waiting for the proxy")
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- log of the proxy on {} ---\n{}", self.addr, self.log());
        }
    }
}
