//! Writes that are answered from the disk, and the dead letters of those that the cluster refuses.

mod answers;
mod crashes;
mod delivery;
mod fallback;
mod letters;
mod logins;
mod room;

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use bulkweir_loadtest::node::{Fault, Node, Settings};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::rig::{HOLDS, Rig, elasticsearch};
use crate::support::{Reply, Request, Serve, eventually};

const ALWAYS: &str = "spool = '*'\n";
const DEPTH: &str = "bulkweir_spool_actions";

/// A rig with a data directory.
struct Spooling {
    rig: Rig,
    directory: TempDir,
    toml: String,
}

impl Deref for Spooling {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

fn serve(url: &str, directory: &Path, toml: &str) -> Serve {
    let serve = Serve::upstream(url).args([Path::new("--data-dir"), directory]);
    serve.config(&format!("{toml}\n{HOLDS}"))
}

fn is_spooled(reply: &Reply) -> bool {
    reply.header("X-Bulkweir-Ack") == Some("spooled")
}

impl Spooling {
    async fn with(toml: &str) -> Self {
        Self::on(elasticsearch(), toml).await
    }

    async fn on(settings: Settings, toml: &str) -> Self {
        let (node, directory) = (Node::start(settings).unwrap(), tempdir().unwrap());
        let proxy = serve(&node.url(), directory.path(), toml).start().await;
        Self { rig: Rig { proxy, node }, directory, toml: toml.into() }
    }

    fn serve(&self) -> Serve {
        serve(&self.node.url(), self.directory.path(), &self.toml)
    }

    /// SIGKILL, and a new process.
    async fn crash(&mut self) {
        self.rig.proxy.kill();
        self.rig.proxy = self.serve().start().await;
    }

    /// The node takes no write until its faults are cleared.
    fn begin_outage(&self) {
        self.node
            .set_fault_hook(|_| Some(Fault::error(503, "cluster_block_exception", "no master")));
    }

    /// Sends a request that must be answered from the disk.
    async fn spool(&self, request: &Request) -> Reply {
        let reply = self.send(request).await;
        assert!(is_spooled(&reply) && reply.status < 300, "{reply:?}");
        reply
    }

    async fn until_delivered(&self) {
        self.proxy.until_metric(DEPTH, |actions| actions == 0.0).await;
    }

    async fn until_status(&self, what: &str, reached: impl Fn(&Value) -> bool) {
        eventually(what, async || reached(&self.proxy.status().await)).await;
    }

    fn source_of(&self, id: &str) -> Option<Value> {
        Some(serde_json::from_slice(&self.node.document("t", id)?.source).unwrap())
    }

    /// The files whose names start with `prefix`.
    fn files(&self, prefix: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.directory).unwrap().map(Result::unwrap);
        entries
            .filter(|it| it.file_name().to_string_lossy().starts_with(prefix))
            .map(|it| it.path())
            .collect()
    }

    /// The exit code and the output of `bulkweir dead-letters`.
    async fn dead_letters(&self, args: &[&str]) -> (i32, String) {
        Serve::dead_letters()
            .args(args)
            .args([Path::new("--data-dir"), self.directory.path()])
            .output()
            .await
    }

    async fn letters(&self, filter: &[&str]) -> Vec<Value> {
        let (code, output) = self.dead_letters(&[&["list"], filter].concat()).await;
        assert_eq!(code, 0, "{output}");
        output.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}
