//! What one run creates on the cluster. Only what was created here is ever written to or deleted.

use http::Method;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{Control, Scenario};
use crate::Error;
use crate::cluster::{Cluster, IndexPlan};
use crate::load::Destination;

/// Indices that are created at once, and that fit in one URL.
const AT_ONCE: usize = 40;
/// Above the templates that the servers and their integrations install.
const TEMPLATE_PRIORITY: u32 = 9_999;

pub(super) struct Targets {
    cluster: Cluster,
    pub destination: Destination,
    /// Paths of the pipeline and the template, in the order they were made.
    helpers: Vec<String>,
}

impl Targets {
    pub fn new(cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), destination: Destination::default(), helpers: Vec::new() }
    }

    /// After an error, [`Self::delete`] still removes what was made.
    pub async fn create(&mut self, scenario: &Scenario, control: &Control) -> Result<(), Error> {
        let plan = IndexPlan { prefix: scenario.prefix.clone(), shards: scenario.shards };
        let base = plan.new_name()?;
        let mut definition = plan.definition(scenario.replicas);
        if scenario.pipeline {
            self.create_helper(format!("/_ingest/pipeline/{base}"), pipeline()).await?;
            definition["settings"]["default_pipeline"] = json!(base);
        }
        if scenario.data_stream {
            let template = json!({"index_patterns": [format!("{base}*")], "data_stream": {},
                "priority": TEMPLATE_PRIORITY, "template": definition});
            self.create_helper(format!("/_index_template/{base}"), template).await?;
            self.destination.are_streams = true;
        }
        let body = (!scenario.data_stream).then_some(definition);
        let names: Vec<_> = match scenario.indices {
            1 => vec![base],
            count => (0..count).map(|number| format!("{base}-{number}")).collect(),
        };
        for group in names.chunks(AT_ONCE) {
            control.show(self.destination.indices.len() as f64 / names.len() as f64, "creating");
            self.create_group(group, body.as_ref()).await?;
            if control.stop.is_cancelled() {
                return Err(Error::Interrupted);
            }
        }
        if scenario.replicas > 0 {
            self.await_replicas().await?;
        }
        Ok(())
    }

    async fn create_helper(&mut self, path: String, body: Value) -> Result<(), Error> {
        self.cluster.call(Method::PUT, &path, Some(body)).await?;
        self.helpers.push(path);
        Ok(())
    }

    async fn create_group(&mut self, names: &[String], body: Option<&Value>) -> Result<(), Error> {
        let mut calls = JoinSet::new();
        for name in names.iter().cloned() {
            let (cluster, path, body) = (self.cluster.clone(), self.path(&name), body.cloned());
            calls.spawn(async move { cluster.call(Method::PUT, &path, body).await.map(|_| name) });
        }
        let mut result = Ok(());
        for created in calls.join_all().await {
            result = result.and(created.map(|name| self.destination.indices.push(name)));
        }
        result
    }

    async fn await_replicas(&self) -> Result<(), Error> {
        for list in self.lists() {
            let health = format!("/_cluster/health/{list}?wait_for_status=green&timeout=30s");
            match self.cluster.call(Method::GET, &health, None).await {
                Err(Error::Status { status: 408, .. }) => {
                    return Err(Error::Timeout(
                        "replicas to start; are there enough nodes?".into(),
                    ));
                }
                other => other?,
            };
        }
        Ok(())
    }

    /// Refreshes, then counts.
    pub async fn count(&self) -> Result<u64, Error> {
        let mut count = 0;
        for list in self.lists() {
            count += self.cluster.count(&list).await?;
        }
        Ok(count)
    }

    /// Goes on past a failure, and returns the first.
    pub async fn delete(self) -> Result<(), Error> {
        let indices: Vec<_> = self.lists().map(|list| self.path(&list)).collect();
        let mut result = Ok(());
        for path in indices.iter().chain(self.helpers.iter().rev()) {
            result = result.and(self.cluster.call(Method::DELETE, path, None).await.map(drop));
        }
        result
    }

    /// Names joined by commas, since a cluster may forbid wildcards.
    fn lists(&self) -> impl Iterator<Item = String> {
        self.destination.indices.chunks(AT_ONCE).map(|group| group.join(","))
    }

    fn path(&self, names: &str) -> String {
        format!("{}/{names}", if self.destination.are_streams { "/_data_stream" } else { "" })
    }
}

/// A fixed one, because a pipeline from a file could send documents to any index.
fn pipeline() -> Value {
    json!({"processors": [
        {"set": {"field": "ingested_at", "value": "{{_ingest.timestamp}}"}},
        {"uppercase": {"field": "level", "ignore_failure": true}},
    ]})
}
