//! A file of documents, an index for them, and the programs that carry one to the other.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cluster::{Cluster, unique_name};
use crate::support::{Proxy, eventually, ndjson};

pub const STORED: &str = r#"bulkweir_actions_total{outcome="stored"}"#;
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real/clients");

/// One of Elastic's clients whose driver takes a [`Mode`].
#[derive(Clone, Copy, Debug)]
pub enum Driver {
    /// Version 8 connects with the legacy transport, and 9 with Rest5.
    Java {
        major: u32,
    },
    Go,
}

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// The bulk helper, then the single-document calls. Any failure fails the driver.
    Calls,
    /// Sends an equal share of the documents to each URL, as one bulk under default settings.
    /// See [`Job::results`].
    Ship,
    /// Java only: the same with a `BackoffPolicy` of three retries, on the ingester for items and,
    /// in version 9, on the transport for whole requests.
    ShipWithBackoff,
}

pub struct Job {
    /// They have no ids, so that a second delivery shows as a second copy.
    pub documents: Vec<Value>,
    cluster: Cluster,
    pub index: String,
    /// Its program finds `SPOOLED` set, and does not expect a delete to say whether it found anything.
    pub is_spooled: bool,
    work: TempDir,
}

impl Job {
    pub async fn new(cluster: Cluster, count: usize) -> Self {
        let document = |n| json!({"n": n, "text": format!("line {n}: \"naïve\" \\ 世界 🙂")});
        let job = Self {
            documents: (0..count).map(document).collect(),
            cluster,
            index: unique_name("client"),
            is_spooled: false,
            work: TempDir::new().unwrap(),
        };
        fs::write(job.file("documents.json"), ndjson(job.documents.clone())).unwrap();
        cluster.create_index(&job.index, 5).await;
        job
    }

    /// Takes the stored documents, in the order of the file, and deletes the index.
    pub async fn collect(&self) -> Vec<Value> {
        let hits = self.cluster.hits(&self.index, json!({})).await;
        self.cluster.delete(&self.index).await;
        let mut stored: Vec<_> = hits.iter().map(|hit| hit["_source"].clone()).collect();
        stored.sort_by_key(|document| document["n"].as_u64());
        stored
    }

    pub async fn assert_delivered_once(&self, proxy: &Proxy) {
        let (stored, count) = (self.collect().await, self.documents.len());
        assert_eq!(stored.len(), count, "documents stored");
        stored.iter().zip(&self.documents).for_each(|(stored, sent)| assert_eq!(stored, sent));
        let carried = proxy.metric(STORED).await;
        assert!(carried >= count as f64, "the proxy wrote only {carried} of {count} documents");
    }

    pub async fn python(&self, script: &str, url: &str) {
        self.python_with(script, url, &self.file("documents.json")).await;
    }

    pub async fn python_with(&self, script: &str, url: &str, source: &str) {
        let group = if script == "benchmark.py" { "benchmark" } else { "python" };
        let mut command = Command::new(install(group).join("bin/python"));
        // Isolated, since PYTHONOPTIMIZE would turn the script's assertions off.
        command.arg("-I").arg(Path::new(HERE).join(script)).args([url, &self.index, source]);
        self.start(&mut command).finish().await;
    }

    pub async fn node(&self, script: &str, url: &str) {
        install("javascript");
        let mut command = Command::new("node");
        command.arg(Path::new(HERE).join(script));
        command.args([url, &self.index, &self.file("documents.json")]);
        self.start(&mut command).finish().await;
    }

    pub async fn drive(&self, driver: Driver, mode: Mode, urls: &[String]) {
        let mut command = match driver {
            Driver::Go => Command::new(install("go").join("elastic")),
            Driver::Java { major } => {
                let folder = install("java").join(major.to_string());
                let mut java = Command::new("java");
                // The run is short, so the optimising compiler only costs time.
                java.args(["-XX:TieredStopAtLevel=1", "-cp"]);
                java.arg(format!("{0}:{0}/*", folder.display())).arg("clients.Elastic");
                java
            }
        };
        command.arg(match mode {
            Mode::Calls => "calls",
            Mode::Ship => "ship",
            Mode::ShipWithBackoff => "ship-with-backoff",
        });
        command.args([&urls.join(","), &self.index, &self.file("documents.json")]);
        self.start(&mut command).finish().await;
    }

    /// What the application was told about each shipped document: `stored`, `item STATUS`,
    /// `request STATUS`, `closed`, `untold`, or `unreadable` and a detail.
    pub fn results(&self) -> Vec<String> {
        fs::read_to_string(self.file("results")).unwrap().lines().map(Into::into).collect()
    }

    /// Returns when rsyslog has had an answer to every line.
    pub async fn rsyslog(&self, url: &str) {
        let (root, mut command) = unpacked("rsyslog", "rsyslogd");
        command.args(["-n", "-i", "NONE", "-f", &self.configure("rsyslog.conf", &root, url)]);
        command.arg("-M").arg(root.join(format!("usr/lib/{}/rsyslog", multiarch())));
        let taken = || fs::metadata(self.file("taken")).map_or(0, |file| file.len() as usize);
        self.start(&mut command).stop_when(async || taken() >= self.documents.len()).await;
    }

    pub async fn syslog_ng(&self, url: &str, is_done: impl AsyncFnMut() -> bool) {
        let (root, mut command) = unpacked("syslog-ng", "syslog-ng");
        command.args(["--foreground", "--stderr", "--no-caps"]);
        command.args(["--cfgfile", &self.configure("syslog-ng.conf", &root, url)]);
        command.arg("--module-path").arg(root.join("usr/lib/syslog-ng/3.38"));
        for option in ["persist-file", "pidfile", "control"] {
            command.arg(format!("--{option}={}", self.file(option)));
        }
        self.start(&mut command).stop_when(is_done).await;
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.work.path().display())
    }

    /// Returns the path of a filled-in copy of a daemon's configuration.
    fn configure(&self, name: &str, root: &Path, url: &str) -> String {
        let text = fs::read_to_string(Path::new(HERE).join(name))
            .unwrap()
            .replace("$URL", url)
            .replace("$INDEX", &self.index)
            .replace("$ROOT", root.to_str().unwrap())
            .replace("$WORK", self.work.path().to_str().unwrap());
        fs::write(self.file(name), text).unwrap();
        self.file(name)
    }

    fn start(&self, command: &mut Command) -> Process {
        let output = self.file("output");
        let file = File::create(&output).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        // libcurl would send even loopback requests to the developer's `http_proxy`.
        command.current_dir(&self.work).env("no_proxy", "*");
        command.envs(self.is_spooled.then_some(("SPOOLED", "1")));
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Process { child, output }
    }
}

/// Blocks the thread until a group of clients is installed, and returns its folder.
pub fn install(group: &str) -> PathBuf {
    let output = Command::new(Path::new(HERE).join("install")).arg(group).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Path::new(HERE).join("installed").join(group)
}

/// The root of some unpacked Debian packages, and a command that runs a daemon from there.
fn unpacked(group: &str, daemon: &str) -> (PathBuf, Command) {
    let (root, multiarch) = (install(group), multiarch());
    let folders =
        [format!("lib/{multiarch}"), format!("usr/lib/{multiarch}"), format!("usr/lib/{group}")];
    let libraries = std::env::join_paths(folders.map(|folder| root.join(folder))).unwrap();
    let mut command = Command::new(root.join("usr/sbin").join(daemon));
    command.env("LD_LIBRARY_PATH", libraries);
    (root, command)
}

fn multiarch() -> String {
    format!("{}-linux-gnu", std::env::consts::ARCH)
}

/// Killed on drop. Its output becomes part of the test's.
struct Process {
    child: Child,
    output: String,
}

impl Process {
    fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    async fn finish(mut self) {
        eventually("the client exits", async || self.has_exited()).await;
        let status = self.child.wait().unwrap();
        assert!(status.success(), "the client ended with {status}");
    }

    async fn stop_when(mut self, mut is_done: impl AsyncFnMut() -> bool) {
        eventually("the daemon has shipped the file", async || {
            assert!(!self.has_exited(), "the daemon exited");
            is_done().await
        })
        .await;
        let script = format!("kill -TERM {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
        self.finish().await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        print!("{}", String::from_utf8_lossy(&fs::read(&self.output).unwrap_or_default()));
    }
}
