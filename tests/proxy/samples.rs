//! The settings inside the deployment samples are ones that the binary accepts.

use std::fs;
use std::process::Command;

use bulkweir_loadtest::node::Node;
use tempfile::TempDir;

use crate::rig::elasticsearch;

const MINIMAL: &str = include_str!("../../config/minimal.toml");
const UNIT: &str = include_str!("../../config/bulkweir.service");
const DOCKERFILE: &str = include_str!("../../config/Dockerfile");
const SIDECAR: &str = include_str!("../../config/kubernetes/sidecar-job.yaml");
const SPOOLING: &str = include_str!("../../config/kubernetes/spooling-sidecar.yaml");
const SHARED: &str = include_str!("../../config/kubernetes/shared.yaml");

/// Stands in for the machine or container that a sample runs on, and for its cluster.
struct Host {
    root: TempDir,
    node: Node,
}

impl Host {
    fn new() -> Self {
        Self { root: TempDir::new().unwrap(), node: Node::start(elasticsearch()).unwrap() }
    }

    /// Has the files of every secret, and the settings file, wherever the manifest mounts a volume.
    fn for_pod(manifest: &str) -> Self {
        let host = Self::new();
        let identity = rcgen::generate_simple_self_signed(["bulkweir".to_owned()]).unwrap();
        let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
        let block = manifest.lines().skip_while(|line| !line.ends_with(".toml: |")).skip(1);
        let toml = block.take_while(|line| *line != "---").collect::<Vec<_>>().join("\n");
        for directory in values(manifest, "mountPath: ").filter(|it| it.starts_with("/etc/")) {
            for (name, text) in [
                ("ca.crt", &*certificate),
                ("tls.crt", &certificate),
                ("tls.key", &key),
                ("api-key", "aWQ6c2VjcmV0\n"),
                ("bulkweir.toml", &toml),
            ] {
                host.write(&format!("{directory}/{name}"), text);
            }
        }
        host
    }

    fn localised(&self, text: &str) -> String {
        text.replace("/etc/", &format!("{}/", self.root.path().display()))
            .replace("http://127.0.0.1:9200", &self.node.url())
            .replace("https://elasticsearch:9200", &self.node.url())
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.root.path().join(path.strip_prefix("/etc/").unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, self.localised(text)).unwrap();
    }

    /// Runs a `serve` command line as `check`, which reads the same settings and binds no port.
    async fn assert_accepts(&self, arguments: &[&str], variables: &[(&str, &str)]) {
        assert_eq!(arguments[0], "serve");
        let mut command = Command::new(env!("CARGO_BIN_EXE_bulkweir"));
        command.arg("check").args(arguments[1..].iter().map(|word| self.localised(word)));
        command.env_clear().envs(variables.iter().map(|(name, it)| (name, self.localised(it))));
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        let said = [output.stdout, output.stderr].concat();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
        assert!(!self.node.requests().is_empty(), "the sample's upstream was not used");
    }

    /// Runs the image as the Dockerfile defines it, with `variables` over its own.
    async fn assert_image_accepts(&self, variables: &[(&str, &str)]) {
        let own = values(DOCKERFILE, "ENV ").map(|pair| pair.split_once('=').unwrap());
        let variables: Vec<_> = own.chain(variables.iter().copied()).collect();
        let command = values(DOCKERFILE, "CMD ").next().unwrap();
        self.assert_accepts(&serde_json::from_str::<Vec<_>>(command).unwrap(), &variables).await;
    }
}

/// The rest of each line that starts with `key`.
fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| line.trim_start().strip_prefix(key))
}

/// The `env` entries of a manifest, which has to give the proxy its settings in no other way.
fn variables(manifest: &str) -> Vec<(&str, &str)> {
    assert!(!manifest.contains("args:") && !manifest.contains("command:"));
    let pairs = manifest.lines().zip(manifest.lines().skip(1));
    let entry = |(first, second)| {
        let (name, value) = (values(first, "- name: ").next()?, values(second, "value: ").next()?);
        name.starts_with("BULKWEIR_").then(|| (name, value.trim_matches('"')))
    };
    let found: Vec<_> = pairs.filter_map(entry).collect();
    assert_eq!(found.len(), manifest.matches("BULKWEIR_").count());
    found
}

#[tokio::test]
async fn the_systemd_unit_with_the_minimal_file() {
    let host = Host::new();
    host.write("/etc/bulkweir/bulkweir.toml", MINIMAL);
    let words: Vec<_> = values(UNIT, "ExecStart=").flat_map(str::split_whitespace).collect();
    host.assert_accepts(&words[1..], &[]).await;
}

#[tokio::test]
async fn the_image_with_only_an_upstream() {
    let host = Host::new();
    host.assert_image_accepts(&[("BULKWEIR_UPSTREAM", &host.node.url())]).await;
}

#[tokio::test]
async fn the_image_as_a_sidecar() {
    for manifest in [SIDECAR, SPOOLING] {
        Host::for_pod(manifest).assert_image_accepts(&variables(manifest)).await;
    }
}

#[tokio::test]
async fn the_image_as_a_shared_deployment() {
    Host::for_pod(SHARED).assert_image_accepts(&variables(SHARED)).await;
}
